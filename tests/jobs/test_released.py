"""Models and a store that commit c7cadd9 wrote from synthetic data, and its predictions."""

import json
import shutil

import numpy as np
import pytest

from tests.jobs.files import read_image
from tests.jobs.released.generate import (
    CT_EXPECTATIONS,
    PHANTOMS,
    RELEASED,
    predict_audio,
    predict_force,
    write_scan,
)
from voxmill import ct, store
from voxmill.storage.store import Entry, Store


def read_expected(kind):
    return json.loads((RELEASED / f"{kind}_predictions.json").read_text())


def assert_rows_match(actual_rows, expected_rows, text_columns, tolerance):
    """Columns that were added since are ignored."""
    for actual, expected in zip(actual_rows, expected_rows, strict=True):
        for column, value in expected.items():
            if column in text_columns:
                assert actual[column] == value
            else:
                assert float(actual[column]) == pytest.approx(float(value), abs=tolerance), column


@pytest.mark.parametrize(("model", "name"), CT_EXPECTATIONS)
def test_ct_model_gives_the_released_labels(tmp_path, options, model, name):
    scan = write_scan(tmp_path / "scan.nii", *PHANTOMS[name])
    outcome = ct.predict(scan, RELEASED / f"{model}.model", tmp_path / "out", **options)
    with np.load(RELEASED / "ct_labels.npz") as archive:
        expected = archive[f"{model}_{name}"]
    assert len(np.unique(expected)) > 3
    # Another processor may round a few borderline voxels differently: 5 of the native phantom's.
    assert np.mean(read_image(outcome.outputs[0]) != expected) <= 1.5e-5


def test_audio_model_gives_the_released_tracks_and_scores(tmp_path, options):
    actual, expected = predict_audio(tmp_path, options), read_expected("audio")
    assert actual["tracks"] == expected["tracks"]
    assert_rows_match(actual["scores"], expected["scores"], {"case"}, tolerance=0.011)


def test_force_model_gives_the_released_probabilities(tmp_path, options):
    actual, expected = predict_force(tmp_path, options), read_expected("force")
    assert_rows_match(actual, expected, {"case", "predicted"}, tolerance=2e-4)


def test_store_is_complete_and_its_scan_is_reused(tmp_path, options):
    root = shutil.copytree(RELEASED / "store", options["store"])
    usage = store.usage(root)
    assert {stage: usage[stage].results for stage in usage} == {"scans": 1, "supervoxels": 1}
    for directory in root.glob("*/*"):
        assert Entry(Store.from_location(root), str(directory.relative_to(root))).read_record()

    def get_scan_timestamps():
        return {path: path.stat().st_mtime_ns for path in (root / "scans").rglob("*")}

    timestamps = get_scan_timestamps()
    for size_mm in (60, 45):  # The second is not in the store, so it reads the stored voxels.
        output = tmp_path / f"{size_mm}.nii.gz"
        ct.supervoxels(RELEASED / "scan.nii.gz", output, ct.Slic(size_mm=size_mm), **options)
    assert get_scan_timestamps() == timestamps
    expected = read_image(RELEASED / "supervoxels.nii.gz")
    np.testing.assert_array_equal(read_image(tmp_path / "60.nii.gz"), expected)
    assert len(np.unique(read_image(tmp_path / "45.nii.gz"))) > len(np.unique(expected))
