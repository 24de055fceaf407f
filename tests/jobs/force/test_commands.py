import json
import os
from pathlib import Path

import numpy as np
import pytest
from sklearn import metrics as sklearn_metrics

from benchmarks import force_data
from tests.jobs.force.helpers import (
    WRENCH_HEADER,
    read_metrics,
    read_rows,
    run_features,
    write_channels,
    write_noise_recordings,
    write_rows,
)
from voxmill import force
from voxmill.cli.main import main
from voxmill.cluster.clients import local_cluster
from voxmill.errors import InputError, NothingDoneError, VoxmillError
from voxmill.kernels.force import clinical, shape


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    return force.simulate(tmp_path_factory.mktemp("extractions"), 84)


def run_evaluate(dataset, out, *arguments, **options):
    force.evaluate(dataset, out, *arguments, **options)
    return read_metrics(out), read_rows(out / "predictions.csv")


def test_metrics_match_scikit_learn_and_groups_are_not_split(dataset, tmp_path, options):
    metrics, rows = run_evaluate(dataset, tmp_path, repeats=2, permutations=7, **options)
    true, predicted = [row["true"] for row in rows], [row["predicted"] for row in rows]
    classes = list(metrics["classes"])
    assert len(classes) == 8
    assert metrics["accuracy"] == pytest.approx(sklearn_metrics.accuracy_score(true, predicted))
    assert metrics["train_accuracy"] > metrics["accuracy"] > 2 * metrics["majority_accuracy"]
    assert metrics["majority_accuracy"] == 12 / 84
    assert (
        metrics["confusion"]
        == sklearn_metrics.confusion_matrix(true, predicted, labels=classes).tolist()
    )
    expected = sklearn_metrics.precision_recall_fscore_support(
        true, predicted, labels=classes, average=None, zero_division=0
    )
    for name, values in zip(("precision", "recall", "f1"), expected, strict=False):
        assert [metrics["classes"][label][name] for label in classes] == pytest.approx(values)
    is_same_jaw = [a[:5] == b[:5] for a, b in zip(true, predicted, strict=True)]
    assert metrics["right_jaw"] == pytest.approx(np.mean(is_same_jaw))
    assert metrics["accuracy"] < metrics["right_or_neighbour"] <= metrics["right_jaw"]
    assert any(0 < fraction < 1 for fraction in metrics["features_kept"].values())

    group_by_file = {row["file"]: row["group"] for row in read_rows(dataset)}
    assert len({(row["repeat"], group_by_file[row["file"]], row["fold"]) for row in rows}) == 2 * 6
    assert metrics["permutation_test"]["p_value"] == 1 / 8
    assert np.mean(metrics["permutation_test"]["shuffled_accuracies"]) < 0.22
    page = (tmp_path / "report.html").read_text()
    assert page.count("data:image/png") == 2 + 12
    assert "Permutation test" in page


@pytest.mark.parametrize("recipe", ["paper", "auto"])
def test_predict_without_labels_repeats_a_fold_of_evaluate(dataset, tmp_path, options, recipe):
    rows = [
        {**row, **{name: dataset.parent / row[name] for name in ("file", "pose", "calibration")}}
        for row in read_rows(dataset)[:56]
    ]
    recipe = force.Recipe(recipe, tare_s=0.1)
    _, predictions = run_evaluate(
        write_rows(tmp_path / "all.csv", rows), tmp_path, recipe, 2, **options
    )
    held_out = [row["fold"] == "1" for row in predictions]
    training = [row for row, is_test in zip(rows, held_out, strict=True) if not is_test]
    new = [{**row, "tooth": ""} for row, is_test in zip(rows, held_out, strict=True) if is_test]
    force.train(write_rows(tmp_path / "train.csv", training), tmp_path / "model", recipe, **options)
    force.predict(write_rows(tmp_path / "new.csv", new), tmp_path / "model", tmp_path, **options)
    expected = [row for row in predictions if row["fold"] == "1"]
    for row, expected_row in zip(read_rows(tmp_path / "predictions.csv"), expected, strict=True):
        assert row.items() <= expected_row.items()


def test_a_mirrored_recording_and_a_flipped_quaternion_change_nothing(dataset, tmp_path, options):
    wrench = np.loadtxt(dataset.with_name("synthetic_005.csv"), delimiter=",", skiprows=1).T
    pose = np.loadtxt(dataset.with_name("synthetic_005_pose.csv"), delimiter=",", skiprows=1).T
    flips = np.random.default_rng(0).choice([-1, 1], pose.shape[1])
    recordings = {
        "right": (wrench, pose),
        "left": (
            wrench * np.c_[[1, 1, -1, 1, -1, 1, -1]],
            pose * np.c_[[1, 1, -1, 1, 1, -1, 1, -1]],
        ),
        "flipped": (wrench, np.vstack([pose[:4], pose[4:] * flips])),
    }
    for name, (wrench_channels, pose_channels) in recordings.items():
        write_channels(tmp_path / name, WRENCH_HEADER, wrench_channels)
        write_channels(tmp_path / f"{name}-pose", "time,x,y,z,qw,qx,qy,qz", pose_channels)
    (tmp_path / "set.csv").write_text(
        "file,pose,side,tooth\nright,right-pose,right,43\nleft,left-pose,left,33\n"
        "flipped,flipped-pose,,17\nleft,left-pose,right,33\n"
    )
    table = np.array(list(run_features(tmp_path / "set.csv", tmp_path, "auto", **options).values()))
    assert table.shape == (len(clinical.FEATURES) + len(shape.FEATURES), 4)
    np.testing.assert_array_equal(table[:, 0], table[:, 1])
    np.testing.assert_array_equal(table[:, 0], table[:, 2])
    assert (table[:, 0] != table[:, 3]).any()


def test_taring_and_calibration_reach_the_features(tmp_path, options):
    time = np.arange(101) / 50
    # 10 N along the sensor's x, through a tooth 0.1 m below it, on top of an offset.
    write_channels(
        tmp_path / "a.csv", WRENCH_HEADER, time, np.outer([10, 0, 0, 0, -1, 0], time >= 1) + 7
    )
    calibration = {"rotation": [[0, 1, 0], [0, 0, 1], [1, 0, 0]], "tooth_to_sensor_m": [0, 0, 0.1]}
    (tmp_path / "c.json").write_text(json.dumps(calibration))
    options |= {"calibration": tmp_path / "c.json", "recipe": force.Recipe(tare_s=0.5)}
    actual = run_features(tmp_path / "a.csv", tmp_path, **options)
    assert actual["extrusion_force_peak"] == actual["total_force_peak"] == [10]
    assert actual["total_torque_peak"] == pytest.approx([0], abs=1e-9)
    assert "twist_range" not in actual


def test_bad_recordings_fail_alone_and_are_reported(dataset, tmp_path, options):
    rows = [
        {"file": dataset.parent / r["file"], "label": r["tooth"][1]} for r in read_rows(dataset)
    ]
    (tmp_path / "short.csv").write_text("time,Fx,Fy,Fz\n0,1,2,3\n")
    extra_rows = [
        ("short.csv", "1"),
        ("lost.csv", "1"),
        (rows[0]["file"], "1"),
        (rows[40]["file"], "<$^$>"),
    ]
    rows = rows[:28] + [{"file": file, "label": label} for file, label in extra_rows]
    metrics, predictions = run_evaluate(
        write_rows(tmp_path / "set.csv", rows), tmp_path / "out", **options
    )
    assert metrics["recordings"] == len(predictions) == 30
    assert "right_jaw" not in metrics
    assert "short.csv: no tx, ty, tz" in metrics["failures"]["short"]
    assert "lost.csv: cannot be read" in metrics["failures"]["lost"]
    assert predictions[0]["fold"] == predictions[28]["fold"]
    page = (tmp_path / "out" / "report.html").read_text()
    for text in ("short.csv", "is a copy of", "Class &lt;$^$&gt; has 1 recording"):
        assert text in page


def test_a_model_requires_the_pose_that_it_was_trained_on(dataset, tmp_path, options):
    without_pose, model = dataset.with_name("synthetic_000.csv"), tmp_path / "model"
    force.train(dataset, model, **options)
    with pytest.raises(NothingDoneError, match=r"synthetic_000\.csv: has no orientation"):
        force.predict(without_pose, model, tmp_path, **options)
    force.train(dataset, model, reading=force.Reading(pose=False), **options)
    assert not force.predict(without_pose, model, tmp_path, **options).failures
    model.write_bytes(model.read_bytes()[:-200])
    with pytest.raises(InputError, match="damaged"):
        force.predict(without_pose, model, tmp_path, **options)
    with pytest.raises(InputError, match="would be overwritten"):
        force.train(dataset, without_pose, **options)


def test_predict_notes_recordings_unlike_the_training_set(dataset, tmp_path, options, caplog):
    recipe, model = force.Recipe("auto", classifier="ridge"), tmp_path / "model"
    force.train(dataset, model, recipe, reading=force.Reading(pose=False), **options)
    force.predict(dataset, model, tmp_path / "out", **options)
    assert "unlike" not in caplog.text
    write_channels(tmp_path / "slow.csv", WRENCH_HEADER, np.arange(9) / 5, np.ones((6, 9)))
    assert not force.predict(tmp_path / "slow.csv", model, tmp_path / "out", **options).failures
    for difference in ("has no side", "has no calibration", "is sampled at 5 Hz"):
        assert f"slow.csv: {difference}, unlike" in caplog.text


def test_results_are_the_same_on_any_cluster(dataset, tmp_path, options):
    force.train(dataset, tmp_path / "two", "auto", **options)
    with local_cluster(workers=1, processes=False) as client:
        force.train(dataset, tmp_path / "one", "auto", client=client, store=tmp_path / "other")
    assert (tmp_path / "one").read_bytes() == (tmp_path / "two").read_bytes()


def test_auto_is_robust_to_offsets_and_paper_is_not(tmp_path, options):
    table = force_data.write_dataset(
        tmp_path / "in", force_data.simulate_grasps(64, 2), force_data.GRASP_RATE_HZ
    )
    paper, auto = (run_evaluate(table, tmp_path, r, 2, **options)[0] for r in ("paper", "auto"))
    assert auto["accuracy"] > 0.65 > 0.45 > paper["accuracy"]


def test_real_contours_and_pegs_from_the_command_line(data, scheduler_address, tmp_path, capsys):
    files = sorted((data / "force" / "contour-peg").glob("*/*.dat"))
    table = write_rows(tmp_path / "set.csv", [{"file": f, "label": f.parent.name} for f in files])
    placement = ["--scheduler", scheduler_address, "--store", str(tmp_path / "store")]
    command = ["force", "evaluate", str(table), "--out", str(tmp_path), *placement]
    assert main(command) == 2
    assert "give --quaternion wxyz" in capsys.readouterr().err
    assert main([*command, "--quaternion", "wxyz"]) == 0
    assert read_metrics(tmp_path)["accuracy"] > 0.9
    command = ["force", "features", str(files[0]), "lost.csv", "--csv", "--no-pose", *placement]
    assert main([*command, "--out", str(tmp_path)]) == 1
    assert [row["case"] for row in read_rows(tmp_path / "features.csv")] == [files[0].stem]


@pytest.mark.parametrize("features", [clinical.FEATURES, shape.SIGNALS, shape.MEASURES])
def test_the_manual_lists_the_features_as_the_code_has_them(features):
    manual = (Path(__file__).parents[3] / "docs" / "force-features.md").read_text("utf-8")
    lines = "".join(f"| `{f.name}` | {f.unit} | {f.definition} |\n" for f in features)
    assert f"--- |\n{lines}\n" in manual + "\n", f"The page should hold this table:\n{lines}"


def test_a_model_without_movement_leaves_poses_unread(tmp_path, options):
    force.train(
        write_rows(tmp_path / "set.csv", write_noise_recordings(tmp_path, 4)),
        tmp_path / "m",
        **options,
    )
    write_channels(
        tmp_path / "new.csv", WRENCH_HEADER + ",q0,q1,q2,q3", np.arange(9) / 50, np.ones((10, 9))
    )
    assert not force.predict(tmp_path / "new.csv", tmp_path / "m", tmp_path, **options).failures


def test_an_overflowing_clock_or_an_undecodable_name_does_not_end_the_job(tmp_path, options):
    write_noise_recordings(tmp_path, 2)
    (tmp_path / "1.csv").rename(tmp_path / os.fsdecode(b"M\xfcller.csv"))
    write_channels(tmp_path / "bad.csv", WRENCH_HEADER, np.arange(-9, 0) * 1e40, np.ones((6, 9)))
    outcome = force.features(tmp_path, tmp_path, csv=True, **options)
    assert list(outcome.failures) == ["bad"]
    assert [row["case"] for row in read_rows(tmp_path / "features.csv")] == ["0", "M_ller"]


def test_leakage_between_folds_is_prevented_or_noted(tmp_path, options):
    rows = write_noise_recordings(tmp_path, 9)
    rows.append({**rows[0], "side": "left", "calibration": "sensor.json"})
    (tmp_path / "sensor.json").write_text('{"tooth_to_sensor_m": [0, 0, 1]}')
    rows = [{"side": "", "calibration": "", **row} for row in rows]
    # Three groups: "c" and "d" share a file, and each of the others has several spellings.
    groups = ["c", "x 1", "X\u00a01", "x 1\u200b", "x  1", "x 1", "y", "Y", "y", "d"]
    for row, group in zip(rows, groups, strict=True):
        row["group"] = group
    table = write_rows(tmp_path / "set.csv", rows)
    with pytest.raises(VoxmillError, match="3 were read"):
        force.evaluate(table, tmp_path, **options)
    notes = "\n".join(run_evaluate(table, tmp_path, folds=3, repeats=2, **options)[0]["notes"])
    assert "9 of 10 recordings have no calibration" in notes
    assert "2 repeats gave only 1 different" in notes


@pytest.mark.parametrize("name", ["dataset.csv", "calibration.json"])
def test_the_simulator_replaces_only_its_own_files(tmp_path, name):
    for seed in (0, 1):
        force.simulate(tmp_path, 1, seed)
    (tmp_path / name).write_text("mine")
    with pytest.raises(InputError, match=f"{name}: .* would be overwritten"):
        force.simulate(tmp_path, 1)
    assert (tmp_path / name).read_text() == "mine"
