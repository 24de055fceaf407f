"""A CT sweep agrees with `evaluate` and `train`. The scans are synthetic."""

import json
from dataclasses import replace

import pytest

from tests.jobs.files import write_image
from voxmill import ct
from voxmill.jobs.ct import training
from voxmill.jobs.model_selection.space import candidates
from voxmill.kernels.volume.phantoms import phantom
from voxmill.kernels.volume.supervoxels import ChunkedSlic

CASCADE = ct.Cascade(
    forest=ct.Forest(trees=4, min_leaf_rows=4, extra_trees=True),
    first_voxel_stage=ct.Boosting(2, 0.9, 0.3),
    second_voxel_stage=ct.Boosting(2, 0.9, 0.3),
    supervoxel_rows=2_000,
    voxel_rows=500,
)


@pytest.fixture(scope="module")
def phantoms(tmp_path_factory):
    """Coarse and with two organs, since a sweep trains often. The last has no spine contoured."""
    directory, spacing = tmp_path_factory.mktemp("phantoms"), (8.0, 6.0, 6.0)
    lines = ["image,labels,not_contoured"]
    for seed in range(4):
        scan, labels = phantom(seed, (28, 36, 44), spacing)
        labels *= (labels == 1) | ((labels == 7) & (seed < 3))
        write_image(directory / f"scan{seed}.nii", scan, spacing=spacing)
        write_image(directory / f"labels{seed}.nii", labels, spacing=spacing)
        lines.append(f"scan{seed}.nii,labels{seed}.nii,{'7' * (seed == 3)}")
    (directory / "four.csv").write_text("\n".join(lines))
    (directory / "three.csv").write_text("\n".join([lines[0], *lines[2:]]))
    return directory / "three.csv"


def read_metrics(out):
    return json.loads((out / "metrics.json").read_text())


def test_supervoxels_are_computed_once_and_tree_counts_share_one_forest(
    phantoms, tmp_path, threaded_client, options, record_calls
):
    over = {"slic.size_mm": [12, 18], "forest.trees": [2, 5]}
    volumes, forests = (
        record_calls(ChunkedSlic, "label_volume"),
        record_calls(training, "plan_forest"),
    )
    ct.sweep(phantoms, tmp_path, over, "plain", client=threaded_client, store=tmp_path / "own")
    assert len(volumes) == 3 * 2
    assert len(forests) == 6 * 2 + 1

    metrics, recipes = (
        read_metrics(tmp_path),
        [candidate.recipe for candidate in candidates(ct.Plain(), over)],
    )
    assert metrics["winner"]["settings"] == {"slic.size_mm": 12, "forest.trees": 5}
    first = next(candidate for candidate in metrics["candidates"] if candidate["candidate"] == 1)
    ct.evaluate(phantoms, tmp_path / "alone", recipes[0], **options)
    expected = read_metrics(tmp_path / "alone")["mean_dice"]
    assert first["optimistic"]["mean_dice"] == pytest.approx(expected)
    ct.train(phantoms, tmp_path / "trained", recipes[1], **options)
    assert (tmp_path / "model").read_bytes() == (tmp_path / "trained").read_bytes()


def test_a_sweep_compares_the_two_kinds_of_recipe(phantoms, tmp_path, options):
    over = {"name": ["cascade", "plain"], "slic.size_mm": [18], "forest.trees": [4]}
    assert not ct.sweep(phantoms, tmp_path, over, CASCADE, **options).failures
    scores = {c["settings"]["name"]: c["optimistic"] for c in read_metrics(tmp_path)["candidates"]}
    ct.evaluate(phantoms, tmp_path / "alone", replace(CASCADE, slic=ct.Slic(18)), **options)
    expected = read_metrics(tmp_path / "alone")["mean_dice"]
    assert scores["plain"]["mean_dice"] != scores["cascade"]["mean_dice"] == pytest.approx(expected)
    scan = phantoms.with_name("scan0.nii")
    assert not ct.predict(scan, tmp_path / "model", tmp_path / "maps", **options).failures


def test_a_scan_and_a_candidate_each_fail_alone(phantoms, tmp_path, options, monkeypatch):
    plan_supervoxels = training.plan_supervoxels

    def plan_or_fail(planner, scan, slic):
        if slic.size_mm == 20 or "scan1" in str(scan.path):
            raise MemoryError("allocation failed")
        return plan_supervoxels(planner, scan, slic)

    monkeypatch.setattr(training, "plan_supervoxels", plan_or_fail)
    over = {"slic.size_mm": [20, 24], "forest.trees": [1]}
    outcome = ct.sweep(phantoms.with_name("four.csv"), tmp_path, over, "plain", **options)
    assert list(outcome.failures) == ["candidate 1", "scan1"]
    assert all("MemoryError: allocation failed" in cause for cause in outcome.failures.values())
    test_cases = [fold["test_cases"] for fold in read_metrics(tmp_path)["folds"]]
    assert test_cases == [["scan0"], ["scan2"], ["scan3"]]
