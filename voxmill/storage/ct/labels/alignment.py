"""Decides where a label file's voxels lie on its scan, and refuses a header that looks wrong."""

from dataclasses import replace
from itertools import product
from pathlib import Path

import numpy as np

from voxmill.errors import InputError
from voxmill.storage.ct.geometry import Grid, Orientation, compute_overlap_fraction
from voxmill.storage.ct.images.header_geometry import format_spacing
from voxmill.storage.ct.images.volume import ReadOptions, Volume

# Below this displacement, nearest-neighbour resampling maps each index to itself.
_SAME_INDEX_VOXELS = 0.49
_MIN_OVERLAP = 0.5


def get_label_options(options: ReadOptions) -> ReadOptions:
    """Return the options with which to open the label files of a scan that has `options`."""
    options = replace(options, series=None, allow_gaps=False)
    if options.align_labels == "index":
        # The scan's grid replaces the header's, so any placeholder will do.
        return replace(options, orientation="LPS", spacing_mm=(1.0, 1.0, 1.0))
    return options


def align_grid(path: Path, grid: Grid, scan: Volume, mode: str | None) -> Grid:
    """Return the grid of the label file at `path`, whose header states `grid`.

    `mode` is `ReadOptions.align_labels`.
    """
    if mode == "index":
        if grid.shape != scan.grid.shape or scan.slice_corners is not None:
            shapes = f"{_format_shape(grid)} and {_format_shape(scan.grid)}"
            requirement = "equal shapes and a scan without gantry tilt or uneven steps"
            raise InputError(path, f"align_labels = index needs {requirement}; got {shapes}")
        return scan.grid
    if mode is None and (cause := _find_header_mismatch(grid, scan)):
        raise InputError(
            path,
            f"{cause} (scan: {scan.path}). Set align_labels, as a column of the table or a key of "
            "dataset.json, to index to match the arrays voxel by voxel, or to space to trust the "
            "headers",
        )
    require_overlap(path, grid, scan)
    return grid


def require_untruncated_organs(labels: Volume, scan: Volume) -> None:
    """Refuse a label map that covers only some of the scan's slices, and ends within an organ.

    The rest of the scan would be background. A crop on several axes is a bounding box.
    """
    to_labels = np.linalg.solve(labels.grid.affine, scan.grid.affine)[:3]
    corners = to_labels @ np.array(list(product(*((0, n - 1) for n in scan.grid.shape), [1]))).T
    is_short = np.array([corners.min(axis=1) < -1, corners.max(axis=1) > labels.grid.shape]).T
    if np.count_nonzero(is_short.any(axis=1)) != 1:
        return
    axis = int(is_short.any(axis=1).argmax())
    faces = np.array([0, labels.grid.shape[axis] - 1])[is_short[axis]]
    for index, slab in enumerate(labels.read_slabs(range(labels.grid.shape[0] + 1))):
        if (index in faces and slab.any()) if axis == 0 else slab.take(faces, axis).any():
            raise InputError(
                labels.path,
                f"the label map ends within an organ, before the scan {scan.path} does. If the "
                "rest is background, set align_labels to space, as a column of the table or a key "
                "of dataset.json; otherwise crop the scan",
            )


def require_overlap(path: Path, grid: Grid, scan: Volume) -> None:
    overlap = compute_overlap_fraction(grid, scan.grid)
    if overlap < _MIN_OVERLAP:
        cause = f"only {overlap:.0%} of their grid overlaps" if overlap else "they do not overlap"
        raise InputError(path, f"the labels lie elsewhere in space: {cause} the scan {scan.path}")


def _find_header_mismatch(grid: Grid, scan: Volume) -> str | None:
    oriented, scan_oriented = (
        Orientation.from_grid(grid).grid,
        Orientation.from_grid(scan.grid).grid,
    )
    if oriented.matches(scan_oriented, _SAME_INDEX_VOXELS):
        return None
    if _ignores_slice_positions(grid, scan):
        return (
            "the labels have the shape of the DICOM series, but their header lacks its gantry tilt "
            "or its uneven steps"
        )
    if grid.shape == scan.grid.shape or oriented.shape == scan_oriented.shape:
        differences = ", ".join(_describe_differences(grid, scan.grid))
        cause = f"the shapes of labels and scan are equal, but the headers differ in {differences}"
        is_disjoint = compute_overlap_fraction(grid, scan.grid) < _MIN_OVERLAP
        return f"the labels lie elsewhere in space: {cause}" if is_disjoint else cause
    same_affine = Grid(scan.grid.shape, grid.affine).matches(scan.grid, _SAME_INDEX_VOXELS)
    if sorted(grid.shape) == sorted(scan.grid.shape) and (same_affine or _is_default(grid)):
        return f"the label array, {_format_shape(grid)}, is a transpose of the scan's"
    if _is_default(grid) and scan.grid.affine[:3, 3].any():
        return "the labels have a default header (1 mm voxels at the origin), unlike the scan"
    return None


def _ignores_slice_positions(grid: Grid, scan: Volume) -> bool:
    """Whether `grid` has a plane for each slice of a resampled scan, but in other positions."""
    corners = scan.slice_corners
    if corners is None or sorted(grid.shape) != sorted(scan.acquired_shape):
        return False
    to_labels = np.linalg.solve(grid.affine, scan.grid.affine)[:3, :3]
    offsets = np.abs((corners - corners[0]) @ to_labels.T)
    offsets[:, offsets[-1].argmax()] -= np.arange(len(offsets))
    return bool(np.abs(offsets).max() > _SAME_INDEX_VOXELS)


def _is_default(grid: Grid) -> bool:
    return bool(np.allclose(np.abs(grid.affine), np.eye(4)[:, [2, 1, 0, 3]]))


def _describe_differences(grid: Grid, scan_grid: Grid) -> list[str]:
    spacing, scan_spacing = np.array(grid.spacing_mm), np.array(scan_grid.spacing_mm)
    differences = []
    if not np.allclose(spacing, scan_spacing, rtol=1e-4):
        sizes = f"{format_spacing(spacing[::-1])} and {format_spacing(scan_spacing[::-1])}"
        differences.append(f"voxel size ({sizes} mm)")
    cosines = (grid.affine * scan_grid.affine)[:3, :3].sum(axis=0) / (spacing * scan_spacing)
    if (degrees := np.degrees(np.arccos(cosines.clip(-1, 1))).max()) > 0.005:
        differences.append(f"direction (by {degrees:.3g} degrees)")
    if (shift_mm := np.linalg.norm((grid.affine - scan_grid.affine)[:3, 3])) > 0.001:
        differences.append(f"origin (by {shift_mm:.4g} mm)")
    return differences


def _format_shape(grid: Grid) -> str:
    return " x ".join(map(str, grid.shape[::-1]))
