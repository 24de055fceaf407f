"""The grid of a NIfTI or Analyze 7.5 header."""

import math
from pathlib import Path

import numpy as np
from nibabel.nifti1 import Nifti1Header
from numpy.typing import NDArray

from voxmill.errors import InputError
from voxmill.storage.ct.geometry import Grid, parse_axis_codes
from voxmill.storage.ct.images.header_geometry import (
    Directions,
    Unknown,
    build_grid,
    check_spacing,
    format_spacing,
    parse_length_unit,
)
from voxmill.storage.ct.images.volume import ReadOptions, create_checked_grid

SWAP_RAS_AND_LPS = np.diag([-1.0, -1.0, 1.0, 1.0])
REVERSE_AXES = [2, 1, 0, 3]

_MM_PER_UNIT_CODE = {1: 1000.0, 2: 1.0, 3: 0.001}
_SPATIAL_UNIT_BITS = 7
_ANALYZE_UNIT_BYTES = slice(56, 60)
# Higher codes are template spaces, in which the sform scales the voxels.
_ALIGNED_CODE = 2
_SPACING_TOLERANCE = 0.05


def read_grid(path: Path, header: Nifti1Header, options: ReadOptions) -> Grid:
    """Return the grid of the sform, else of the qform, unless the header contradicts it."""
    size = header.get_data_shape()
    if len(size) < 3 or math.prod(size[3:]) != 1:
        raise InputError(path, f"expected one 3D volume, got an array of shape {size}")
    is_analyze = header["magic"] not in (header.single_magic, header.pair_magic)
    if is_analyze:
        unit = header.binaryblock[_ANALYZE_UNIT_BYTES].partition(b"\0")[0].decode("latin-1")
        mm_per_unit = parse_length_unit(path, unit)
    else:
        mm_per_unit = _MM_PER_UNIT_CODE.get(int(header["xyzt_units"]) & _SPATIAL_UNIT_BITS)
    pixdim = np.abs(header["pixdim"][1:4]).astype(np.float64)

    affines = [] if is_analyze else _read_affines(header, mm_per_unit or 1.0)
    if not affines:
        cause = "Analyze 7.5 has no reliable orientation" if is_analyze else None
        unknown = Unknown(cause or "the header has neither an sform nor a qform")
        spacing = check_spacing(pixdim * (mm_per_unit or 1.0), mm_per_unit is not None)
        return build_grid(path, size, unknown, spacing, np.zeros(3), options)

    affine = affines[0]
    grid = create_checked_grid(path, size[2::-1], affine[:, REVERSE_AXES])
    lengths = np.linalg.norm(affine[:3, :3], axis=0)
    directions: Directions = affine[:3, :3] / lengths
    spacing = check_spacing(lengths, mm_per_unit is not None)
    if header["sform_code"] <= _ALIGNED_CODE and pixdim.all() and (pixdim != 1).any():
        spacing = _check_pixdim(affine, pixdim * (mm_per_unit or 1.0)) or spacing
    if np.prod([np.linalg.det(form[:3, :3]) for form in affines]) < 0 and len(affines) == 2:
        directions = Unknown("the sform is a mirror image of the qform")
        if options.orientation:
            axes = parse_axis_codes(options.orientation)
            affine = max(affines, key=lambda form: float((form[:3, :3] * axes).sum()))
            form_directions = affine[:3, :3] / np.linalg.norm(affine[:3, :3], axis=0)
            if (form_directions * axes).sum(axis=0).min() > 0:
                directions = form_directions
    elif not isinstance(spacing, Unknown):
        return grid
    return build_grid(path, size, directions, spacing, affine[:3, 3], options)


def _read_affines(header: Nifti1Header, mm_per_unit: float) -> list[NDArray[np.float64]]:
    """Return those of the sform and the qform that are set, as maps from (i, j, k) to LPS mm."""
    affines = [header.get_sform()] if header["sform_code"] > 0 else []
    quaternion = np.array([header[f"quatern_{part}"] for part in "bcd"], np.float64)
    # An invalid qform beside an sform is not an error.
    if header["qform_code"] > 0 and (not affines or math.hypot(*quaternion) <= 1 + 1e-7):
        repaired = header.copy()
        handedness = -1 if header["pixdim"][0] < 0 else 1
        repaired["pixdim"] = [handedness, *np.abs(header["pixdim"][1:])]
        affines.append(repaired.get_qform())
    with np.errstate(invalid="ignore"):
        for affine in affines:
            affine[:3] *= mm_per_unit
        return [SWAP_RAS_AND_LPS @ affine for affine in affines]


def _check_pixdim(affine: NDArray[np.float64], pixdim_mm: NDArray[np.float64]) -> Unknown | None:
    """Return `Unknown` if `pixdim_mm` contradicts the affine.

    For a sheared grid, pixdim may be either the step along an axis or the distance between planes.
    """
    steps = np.linalg.norm(affine[:3, :3], axis=0)
    plane_distances = 1 / np.linalg.norm(np.linalg.inv(affine[:3, :3]), axis=1)
    too_large = pixdim_mm > steps * (1 + _SPACING_TOLERANCE)
    if not (too_large | (pixdim_mm < plane_distances * (1 - _SPACING_TOLERANCE))).any():
        return None
    sizes = f"{format_spacing(steps)} mm and pixdim has {format_spacing(pixdim_mm)} mm"
    return Unknown(f"the sform has voxels of {sizes}")
