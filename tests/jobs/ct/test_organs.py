import json
import shutil
import zipfile
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image
from pyarrow import csv

from tests.jobs.files import (
    SPACING,
    assert_same_grid,
    compute_dice,
    count_tasks,
    read_image,
    write_image,
)
from voxmill import ct
from voxmill.errors import InputError, NothingDoneError, VoxmillError
from voxmill.kernels.volume.phantoms import ORGAN_NAMES, phantom

CASCADE = ct.Cascade(
    forest=ct.Forest(trees=8, min_leaf_rows=4, extra_trees=True),
    first_voxel_stage=ct.Boosting(10, 0.5, 0.3),
    second_voxel_stage=ct.Boosting(15, 0.4, 0.3),
    supervoxel_rows=12_000,
    voxel_rows=2_000,
)
PLAIN = ct.Plain(features=["position", "histogram"], forest=ct.Forest(trees=12))
NEW_SCAN, NEW_LABELS = phantom(50)
LIVER, SPLEEN, LUNG_RIGHT, LUNG_LEFT, KIDNEY_RIGHT, KIDNEY_LEFT, SPINE = ORGAN_NAMES


@pytest.fixture(scope="module")
def options(client, tmp_path_factory):
    """One store for all of these tests, which share scans and supervoxels."""
    return {"client": client, "store": tmp_path_factory.mktemp("store")}


@pytest.fixture(scope="module")
def model(phantoms, options, tmp_path_factory):
    return ct.train(
        phantoms, tmp_path_factory.mktemp("model") / "model", CASCADE, **options
    ).outputs[0]


def predict_labels(model, voxels, directory, options, **geometry):
    ct.predict(
        write_image(directory / "new.nii.gz", voxels, **geometry),
        model,
        directory / "out",
        **options,
    )
    return read_image(directory / "out/new.nii.gz")


def compute_mean_dice(actual, labels=NEW_LABELS):
    return np.mean([compute_dice(actual, labels, label) for label in ORGAN_NAMES])


def write_dataset(directory, rows, extra=""):
    """A data set's CSV from (scan, labels, more columns), with the phantoms' organ names."""
    lines = [f"image,labels{extra}"]
    for index, (scan, labels, *extra_values) in enumerate(rows):
        paths = [
            item
            if isinstance(item, str)
            else write_image(directory / kind / f"c{index}.nii.gz", item)
            for item, kind in ((scan, "images"), (labels, "labels"))
        ]
        lines.append(",".join(map(str, [*paths, *extra_values])))
    (directory / "dataset.json").write_text(
        json.dumps({"labels": {n: i for i, n in ORGAN_NAMES.items()}})
    )
    (directory / "cases.csv").write_text("\n".join(lines))
    return directory / "cases.csv"


def read_description(model):
    return json.loads(zipfile.ZipFile(model).read("model.json"))


def test_predict_writes_a_map_on_the_scans_grid_a_table_and_a_preview(model, tmp_path, options):
    actual = predict_labels(
        model, NEW_SCAN, tmp_path, options, orientation="ASR", origin=(5, -70, 900)
    )
    assert_same_grid(tmp_path / "out/new.nii.gz", tmp_path / "new.nii.gz")
    assert compute_mean_dice(actual) > 0.85
    assert sorted(path.name for path in (tmp_path / "out").glob("[!.]*")) == [
        "new.nii.gz",
        "organs.csv",
        "previews",
    ]
    preview = np.asarray(Image.open(tmp_path / "out/previews/new.png"))
    assert (np.ptp(preview, axis=2) > 30).mean() > 0.05

    liver = csv.read_csv(tmp_path / "out/organs.csv").to_pylist()[0]
    z = np.nonzero(actual == LIVER)[0]
    assert (liver["case"], liver["organ"]) == ("new", "liver")
    assert liver["volume_ml"] == pytest.approx(len(z) * np.prod(SPACING) / 1000, abs=1e-3)
    assert (liver["z_from_mm"], liver["z_to_mm"]) == (898 + 4 * z.min(), 902 + 4 * z.max())
    assert 0.7 < liver["confidence"] <= 1


def test_a_small_scan_takes_two_tasks_and_one_more_scan_recomputes_no_other(
    model, tmp_path, client
):
    def predict(seeds):
        for seed in seeds:
            write_image(tmp_path / f"in/{seed}.nii", phantom(seed)[0])
        with count_tasks(client) as task_counts:
            ct.predict(
                tmp_path / "in", model, tmp_path / "out", client=client, store=tmp_path / "s"
            )
        records = {(path, path.stat().st_mtime_ns) for path in tmp_path.glob("s/*/*/finished.json")}
        return sum(counts.total() for counts in task_counts.values()), records

    first_count, first_records = predict([60, 61])
    second_count, second_records = predict([62])
    assert second_count - first_count == 2
    assert first_records < second_records
    assert sorted(path.parts[-3] for path, _ in second_records - first_records) == [
        "organ-maps",
        "scans",
    ]


def test_a_finer_scan_gets_the_same_organs_for_any_chunks(model, tmp_path, client):
    fine = NEW_SCAN.repeat(2, 0).repeat(3, 1).repeat(2, 2)[:-1]
    labels = NEW_LABELS.repeat(2, 0).repeat(3, 1).repeat(2, 2)[:-1]
    whole, chunked = (
        predict_labels(
            model,
            fine,
            tmp_path,
            {"client": client, "store": tmp_path / name, "chunk": chunk},
            spacing=(2, 1, 1.5),
        )
        for name, chunk in [("a", fine.shape), ("b", (70, 128, 100))]
    )
    assert np.array_equal(whole, chunked)
    assert compute_mean_dice(whole, labels) > 0.8


def test_organs_outside_the_scan_give_no_false_positives(model, tmp_path, options):
    assert set(np.unique(NEW_LABELS[42:])) == {0, LUNG_RIGHT, LUNG_LEFT, SPINE}
    actual = predict_labels(model, NEW_SCAN[42:], tmp_path, options)
    assert set(np.unique(actual)) == {0, LUNG_RIGHT, LUNG_LEFT, SPINE}
    assert not predict_labels(model, np.full((3, 9, 9), -1000, np.int16), tmp_path, options).any()


def test_a_scan_of_one_or_two_slices_fails_alone(model, tmp_path, options):
    for count in (1, 2, 3):
        write_image(tmp_path / f"in/{count}.nii", NEW_SCAN[44 : 44 + count])
    failures = ct.predict(tmp_path / "in", model, tmp_path / "out", **options).failures
    assert list(failures) == ["1", "2"]
    assert "2.nii: is too thin" in failures["2"]
    assert set(np.unique(read_image(tmp_path / "out/3.nii.gz"))) == {
        0,
        LUNG_RIGHT,
        LUNG_LEFT,
        SPINE,
    }


@pytest.mark.parametrize("recipe", [CASCADE, PLAIN], ids=["cascade", "plain"])
def test_a_model_is_the_same_on_one_worker_and_contains_no_pickle(
    recipe, phantoms, tmp_path, options
):
    from voxmill.cluster.clients import local_cluster

    with count_tasks(options["client"]) as task_counts:
        ct.train(phantoms, tmp_path / "two", recipe, **options)
    assert recipe is CASCADE or len(task_counts["fit trees"]) == 2
    with local_cluster(workers=1, processes=False) as single_worker:
        ct.train(phantoms, tmp_path / "one", recipe, client=single_worker, store=tmp_path / "store")
    assert (tmp_path / "one").read_bytes() == (tmp_path / "two").read_bytes()
    with np.load(tmp_path / "one", allow_pickle=False) as archive:
        assert all(
            archive[name].dtype.kind in "if" for name in archive.files if name != "model.json"
        )
    assert compute_mean_dice(predict_labels(tmp_path / "one", NEW_SCAN, tmp_path, options)) > 0.6


def test_one_patient_not_in_hu_with_large_label_ids_is_enough(tmp_path, options):
    scan, labels = phantom(0)
    ids = np.array([0, 300, 2, 3, 4, 5, 6, 40_000], np.uint16)
    table = write_dataset(tmp_path, [((scan * 3 + 4000).astype(np.uint16), ids[labels])])
    (tmp_path / "dataset.json").unlink()
    # From one patient and no names, 8 trees confuse the two lungs for about one seed in 25.
    ct.train(table, tmp_path / "model", replace(CASCADE, forest=ct.Cascade().forest), **options)
    assert read_description(tmp_path / "model")["intensity"] == "normalise"
    actual = predict_labels(
        tmp_path / "model", (NEW_SCAN / 9 + 120).astype(np.float32), tmp_path, options
    )
    assert min(compute_dice(actual, ids[NEW_LABELS], label) for label in (300, 3, 4, 40_000)) > 0.7


def test_a_scan_on_another_scale_than_the_models_fails_alone(model, tmp_path, options):
    write_image(tmp_path / "in/bytes.nii", (NEW_SCAN / 8 + 130).clip(0, 255).astype(np.uint8))
    write_image(tmp_path / "in/hu.nii", NEW_SCAN)
    outcome = ct.predict(tmp_path / "in", model, tmp_path / "out", **options)
    assert "bytes.nii: not in HU" in outcome.failures["bytes"]
    assert [path.name for path in (tmp_path / "out").glob("*.nii.gz")] == ["hu.nii.gz"]
    assert not ct.predict(tmp_path / "in", model, tmp_path / "out", "hu", **options).failures
    outcome = ct.predict(tmp_path / "in", model, tmp_path / "out", **options)
    assert outcome.failures["bytes"].endswith("bytes.nii.gz is from an earlier run)")


@pytest.mark.parametrize("recipe", [CASCADE, PLAIN], ids=["cascade", "plain"])
def test_an_organ_that_was_not_contoured_is_unknown_and_not_background(recipe, tmp_path, options):
    rows = [(*phantom(0), "")]
    for scan, labels in map(phantom, (1, 2, 3)):
        rows.append((scan, labels * (labels != LUNG_LEFT), "lung_left"))
    ct.train(write_dataset(tmp_path, rows, ",not_contoured"), tmp_path / "model", recipe, **options)
    assert (
        compute_dice(
            predict_labels(tmp_path / "model", NEW_SCAN, tmp_path, options), NEW_LABELS, LUNG_LEFT
        )
        > 0.9
    )


def test_a_damaged_training_case_in_the_store_is_computed_again(phantoms, client, tmp_path):
    options = {"client": client, "store": tmp_path / "store"}
    expected = ct.train(phantoms, tmp_path / "first", CASCADE, **options).outputs[0].read_bytes()
    shutil.rmtree(tmp_path / "store/organ-models")
    archive = next((tmp_path / "store").glob("*/*/working-volume.npy"))
    content = bytearray(archive.read_bytes())
    content[content.index(b"'shape': (") + 10] ^= 1
    archive.write_bytes(content)
    outcome = ct.train(phantoms, tmp_path / "second", CASCADE, **options)
    assert not outcome.failures and outcome.outputs[0].read_bytes() == expected


def test_a_missing_organ_must_be_explained_unless_it_is_outside_the_scan(tmp_path, options):
    scan, labels = phantom(1)
    without_kidney = scan, labels * (labels != KIDNEY_LEFT)
    with pytest.raises(InputError, match=r"c1.nii.gz: lacks kidney_left, .*1 of 2 .*not_contoured"):
        ct.train(
            write_dataset(tmp_path, [phantom(0), without_kidney]),
            tmp_path / "model",
            PLAIN,
            **options,
        )
    declared = write_dataset(tmp_path, [(*phantom(0), ""), (*without_kidney, "")], ",not_contoured")
    assert not ct.train(declared, tmp_path / "model", PLAIN, **options).failures
    assert KIDNEY_LEFT not in labels[28:]
    cropped = write_dataset(tmp_path, [phantom(0), (scan[28:], labels[28:])])
    assert not ct.train(cropped, tmp_path / "model", PLAIN, **options).failures


def test_labels_are_aligned_in_space_and_bad_cases_fail_alone(tmp_path, options):
    scan, labels = phantom(0)
    ct.train(
        write_dataset(tmp_path / "clean", [(scan, labels)]),
        tmp_path / "clean/model",
        PLAIN,
        **options,
    )
    finer = labels.repeat(3, 2)[:, 5:]
    flipped = write_image(tmp_path / "flipped.nrrd", finer, "RSA", (4, 3, 1), origin=(-1, 15, 0))
    far = write_image(tmp_path / "far.nii", labels, origin=(0, 0, 2000))
    table = write_dataset(
        tmp_path, [(scan, str(flipped)), (scan, str(far)), (scan, labels * 9), (scan, scan)]
    )
    outcome = ct.train(table, tmp_path / "model", PLAIN, **options)
    assert "far.nii: the labels lie elsewhere in space" in outcome.failures["c1"]
    assert "c2.nii.gz: label id 9 is not among the labels" in outcome.failures["c2"]
    assert "c3.nii.gz: not a label map" in outcome.failures["c3"]
    assert (tmp_path / "model").read_bytes() == (tmp_path / "clean/model").read_bytes()


def test_outputs_replace_earlier_outputs_and_nothing_else(model, phantoms, tmp_path, options):
    directory = shutil.copytree(phantoms, tmp_path / "set")
    write_image(tmp_path / "in/a.nii.gz", NEW_SCAN)
    for job in (
        lambda: ct.predict(tmp_path / "in", model, tmp_path / "in", **options),
        lambda: ct.predict(directory / "imagesTr", model, directory / "labelsTr", **options),
        lambda: ct.train(directory, directory / "dataset.json", PLAIN, **options),
    ):
        with pytest.raises(InputError, match="would be overwritten"):
            job()
    first, second = (
        ct.predict(tmp_path / "in", model, tmp_path / "in/out", **options) for _ in "12"
    )
    assert first == second
    write_image(first.outputs[0], NEW_LABELS)
    with pytest.raises(NothingDoneError, match="was edited"):
        ct.predict(tmp_path / "in", model, tmp_path / "in/out", **options)


def test_an_organ_one_slice_high_is_found_and_empty_cases_fail_alone(tmp_path, options):
    def create_disc_phantom(seed):
        scan, labels = phantom(seed)
        disc = np.s_[8 + seed % 3, 18:26, 40:48]
        scan[disc], labels[:] = 180, 0
        labels[disc] = 1
        return scan, labels

    scan, labels = create_disc_phantom(9)
    rows = [*map(create_disc_phantom, range(4)), (scan * 0 - 1000, labels), (scan, labels * 0)]
    # The default forest: with only 8 trees the disc is missed for about one seed in three.
    recipe = replace(CASCADE, forest=ct.Cascade().forest)
    outcome = ct.train(write_dataset(tmp_path, rows), tmp_path / "model", recipe, **options)
    assert "it is all air" in outcome.failures["c4"]
    assert "is empty" in outcome.failures["c5"]
    assert (
        compute_dice(predict_labels(tmp_path / "model", scan, tmp_path, options), labels, 1) > 0.9
    )


def test_a_stored_model_is_not_reused_for_other_groups(model, tmp_path, options):
    rows = [(*phantom(seed), "ab"[seed // 2]) for seed in range(4)]
    for groups, folds in [("", 4), (",group", 2)]:
        table = write_dataset(tmp_path, [row[: 2 + bool(groups)] for row in rows], groups)
        ct.train(table, tmp_path / "model", CASCADE, **options)
        assert read_description(tmp_path / "model")["learnt"]["folds"]["supervoxels"] == folds


def test_evaluate_scores_what_it_wrote_and_keeps_copies_together(tmp_path, options, caplog):
    cases = [phantom(seed) for seed in (0, 1, 2)]
    copy = write_image(tmp_path / "copy.mha", cases[0][0].astype(np.float32), "RAI")
    rows = [(*cases[0], "", ""), (str(copy), cases[0][1], "", ""), (*cases[1], "x", "")]
    rows.append((cases[2][0], cases[2][1] * (cases[2][1] != SPLEEN), "x", "spleen"))
    ct.evaluate(
        write_dataset(tmp_path, rows, ",group,not_contoured"), tmp_path / "out", PLAIN, **options
    )
    assert "c0 and copy are the same scan" in caplog.text

    metrics = json.loads((tmp_path / "out/metrics.json").read_text())
    by_case = {case["case"]: case for case in metrics["cases"]}
    assert (
        by_case["c0"]["fold"]
        == by_case["copy"]["fold"]
        != by_case["c2"]["fold"]
        == by_case["c3"]["fold"]
    )
    assert "spleen" not in by_case["c3"]["organs"]
    liver = by_case["c2"]["organs"]["liver"]
    assert liver["dice"] == pytest.approx(
        compute_dice(read_image(tmp_path / "out/predictions/c2.nii.gz"), cases[1][1], LIVER)
    )
    assert liver["dice"] < liver["ceiling_dice"] < 1
    assert (
        70
        < metrics["supervoxels_background_percent"]
        < metrics["supervoxels_correct_percent"]
        < 100
    )
    assert sum(metrics["family_gains"]["supervoxels"].values()) == pytest.approx(1)
    page = (tmp_path / "out/report.html").read_text()
    assert page.count("data:image/png") == 3
    assert all(word in page for word in ("Best:", "Median:", "Worst:"))


def test_given_splits_are_honoured_and_held_out_labels_never_reach_the_model(
    phantoms, tmp_path, options
):
    directory = shutil.copytree(phantoms, tmp_path / "set")
    names = [f"phantom_0{seed}" for seed in range(4)]
    (directory / "splits_final.json").write_text(
        json.dumps([{"train": names[1:3], "val": names[:1]}])
    )
    maps = []
    for labels in (phantom(0)[1], phantom(0)[1][::-1]):
        write_image(directory / "labelsTr/phantom_00.nii.gz", labels)
        ct.evaluate(directory, tmp_path / "out", PLAIN, **options)
        (path,) = (tmp_path / "out/predictions").glob("*.nii.gz")
        maps.append(read_image(path))
    assert np.array_equal(*maps)

    shutil.copy(
        directory / "imagesTr/phantom_01_0000.nii.gz", directory / "imagesTr/phantom_00_0000.nii.gz"
    )
    with pytest.raises(VoxmillError, match="trains on phantom_01 and tests on phantom_00"):
        ct.evaluate(directory, tmp_path / "out", PLAIN, **options)


def test_the_experiments_agree_with_evaluate(phantoms, tmp_path, options):
    def run_experiment(varied, **extra_values):
        ct.experiment(varied, phantoms, tmp_path, PLAIN, folds=2, **extra_values, **options)
        assert "Mean Dice" in (tmp_path / "report.html").read_text()
        return json.loads((tmp_path / "metrics.json").read_text())[varied]

    ct.evaluate(phantoms, tmp_path, PLAIN, folds=2, **options)
    expected = json.loads((tmp_path / "metrics.json").read_text())
    with count_tasks(options["client"]) as task_counts:
        trees = run_experiment("trees")
    assert "fit trees" not in task_counts
    patients, features = run_experiment("patients", patients=[1, 2]), run_experiment("features")
    assert list(features) == ["position and histogram", "with sift", "with hog", "with gabor"]
    for settings, setting in [(trees, "12"), (patients, "2"), (features, "position and histogram")]:
        for key in ("mean_dice", "supervoxels_correct_percent"):
            assert settings[setting][key] == pytest.approx(expected[key], abs=1e-4)
        assert len({item["mean_dice"] for item in settings.values()}) > len(settings) / 2


def test_the_cascade_finds_organs_in_real_patients_that_it_never_saw(data, tmp_path, options):
    directory = data / "ct/head-neck"
    images = sorted((directory / "imagesTr").iterdir())[:7]
    labels = [directory / "labelsTr" / image.name.replace("_0000", "") for image in images]
    table = write_dataset(
        tmp_path, [(str(a), str(b)) for a, b in zip(images[1:], labels[1:], strict=True)]
    )
    shutil.copy(directory / "dataset.json", tmp_path / "dataset.json")
    ct.train(table, tmp_path / "model", CASCADE, **options)
    layout = read_description(tmp_path / "model")["learnt"]["layout"]
    assert (layout["mirrored"], layout["partners"]) == (True, [0, 1, 2, 4, 3, 5, 6, 7])
    actual = read_image(ct.predict(images[0], tmp_path / "model", tmp_path, **options).outputs[0])
    assert compute_mean_dice(actual, read_image(labels[0])) > 0.6
