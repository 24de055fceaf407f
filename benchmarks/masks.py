"""Merging a case's 117 masks, as TotalSegmentator's data set has them, against a nibabel loop."""

import tempfile
from pathlib import Path

import nibabel
import numpy as np

from benchmarks.timing import get_data_directory, measure_core_seconds, report_result
from voxmill.storage.ct.images.readers import open_volume
from voxmill.storage.ct.labels.readers import open_structures

MASKS = 117


def main() -> None:
    chest = get_data_directory() / "ct/chest"
    source = nibabel.load(chest / "mask.nii.gz")
    labels, scan = np.asarray(source.dataobj), open_volume(chest / "cxr.nii.gz")
    present_ids = np.flatnonzero(np.bincount(labels.ravel()))[1:].tolist()
    # The organs that the chest lacks have empty masks.
    ids = {
        f"organ_{label}": label
        for label in [*present_ids, *range(256, 256 + MASKS - len(present_ids))]
    }
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = Path(temporary_directory)
        for name, label in ids.items():
            mask = nibabel.Nifti1Image((labels == label).view(np.uint8), source.affine)
            mask.to_filename(directory / f"{name}.nii.gz")

        def merge_with_voxmill() -> np.ndarray:
            return next(open_structures(directory, ids, scan).read_slabs([0, scan.grid.shape[0]])).T

        def merge_with_nibabel() -> np.ndarray:
            merged = np.zeros(labels.shape, np.int16, order="F")
            for name, label in ids.items():
                merged[np.asanyarray(nibabel.load(directory / f"{name}.nii.gz").dataobj) > 0] = (
                    label
                )
            return merged

        assert np.array_equal(merge_with_voxmill(), labels)
        seconds = measure_core_seconds(merge_with_voxmill)
        report_result(f"Merging {MASKS} masks of 512 x 512 x 133", seconds, "core-seconds")
        report_result(
            "  against a loop over nibabel.load",
            measure_core_seconds(merge_with_nibabel, 1) / seconds,
            "times",
        )


if __name__ == "__main__":
    main()
