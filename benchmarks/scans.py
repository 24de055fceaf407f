"""Large scans for the benchmarks, made from the real chest scan."""

from pathlib import Path

import nibabel
import numpy as np

from benchmarks.timing import get_data_directory
from tests.storage.ct.dicom_writer import write_series
from voxmill.storage.ct.geometry import Grid
from voxmill.storage.ct.images.nifti import write_nifti

SLICES = 300


def read_chest(name: str = "cxr.nii.gz") -> tuple[np.ndarray, tuple[float, ...]]:
    """Voxels that run superior, posterior and left, and their spacing."""
    image = nibabel.load(get_data_directory() / "ct/chest" / name)
    voxels = np.asanyarray(image.dataobj).T[:, ::-1]
    return np.ascontiguousarray(voxels, np.int16), tuple(map(float, image.header.get_zooms()[::-1]))


def interpolate_chest() -> tuple[np.ndarray, np.ndarray]:
    """The chest interpolated to 512 x 512 x 300, and its affine."""
    voxels, (thickness, *pixel) = read_chest()
    positions = np.linspace(0, len(voxels) - 1, SLICES)
    lower_indices = np.minimum(positions.astype(int), len(voxels) - 2)
    planes = [
        (1 - weight) * voxels[index] + weight * voxels[index + 1]
        for index, weight in zip(lower_indices, positions - lower_indices, strict=True)
    ]
    affine = np.diag([thickness * positions[1], *pixel, 1])[[2, 1, 0, 3]]
    return np.rint(planes).astype(np.int16), affine


def write_scan(path: Path, repeat_count: int = 1) -> Path:
    """The thin chest, repeated with every second copy mirrored, as DICOM or as NIfTI."""
    voxels, affine = interpolate_chest()
    parts = [voxels[:: (-1) ** part] for part in range(repeat_count)]
    if path.name.endswith(".nii.gz"):
        write_nifti(path, Grid((SLICES * repeat_count, *voxels.shape[1:]), affine), np.int16, parts)
    else:
        write_series(path, np.concatenate(parts), affine)
    return path
