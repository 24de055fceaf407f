"""Builds a grid from the geometry that a header states, and refuses to assume the rest."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from voxmill.errors import InputError
from voxmill.storage.ct.geometry import Grid, parse_axis_codes
from voxmill.storage.ct.images.volume import ReadOptions, create_checked_grid

_MM_PER_UNIT = {
    **dict.fromkeys(["mm", "millimeter", "millimetre"], 1.0),
    **dict.fromkeys(["cm", "centimeter", "centimetre"], 10.0),
    **dict.fromkeys(["m", "meter", "metre"], 1000.0),
    **dict.fromkeys(["um", "\u03bcm", "micron", "micrometer", "micrometre"], 0.001),
    **dict.fromkeys(["in", "inch", "inche"], 25.4),
}
# Without a unit, sizes are in mm by convention. Outside this range they are in m or in µm.
_UNITLESS_SPACING_RANGE_MM = 0.01, 100.0


@dataclass(frozen=True)
class Unknown:
    """A geometric property that a header omits or contradicts."""

    cause: str


type Directions = NDArray[np.float64] | Unknown
"""(3, 3): an LPS unit vector in each column, for the fastest array axis first."""
type Spacing = NDArray[np.float64] | Unknown
"""(3,): the voxel size in mm, for the fastest array axis first."""


def parse_length_unit(path: Path, unit: str) -> float | None:
    """Return the length of `unit` in mm, or None if `unit` is blank."""
    name = unit.strip().casefold()
    if name in ("", "?", "unknown"):
        return None
    if mm_per_unit := _MM_PER_UNIT.get(name.rstrip(".").removesuffix("s")):
        return mm_per_unit
    raise InputError(path, f"the length unit is {unit!r}; expected mm, cm, m, um or in")


def check_spacing(spacing: NDArray[np.float64], has_unit: bool) -> Spacing:
    """Return `spacing` if it is positive and, for a header without a unit, plausible in mm."""
    text = format_spacing(spacing)
    if not (np.isfinite(spacing) & (spacing > 0)).all():
        return Unknown(f"the header's voxel size is {text}")
    minimum, maximum = _UNITLESS_SPACING_RANGE_MM
    if not has_unit and (spacing.max() <= minimum or spacing.min() >= maximum):
        return Unknown(f"the header's voxel size is {text} with no unit, implausible in mm")
    return spacing


def format_spacing(spacing: NDArray[np.float64]) -> str:
    return " x ".join(f"{length:.4g}" for length in spacing)


def resolve_geometry(
    path: Path, directions: Directions, spacing_mm: Spacing, options: ReadOptions
) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """Return the directions and the spacing, taking each from `options` if it is `Unknown`."""
    if isinstance(directions, Unknown) and options.orientation:
        directions = parse_axis_codes(options.orientation)
    if isinstance(spacing_mm, Unknown) and options.spacing_mm:
        spacing_mm = np.array(options.spacing_mm)
    if not isinstance(directions, Unknown) and not isinstance(spacing_mm, Unknown):
        return directions, spacing_mm
    causes, columns = [], []
    if isinstance(spacing_mm, Unknown):
        causes.append(f"{spacing_mm.cause}, so the voxel size is unknown")
        columns.append("spacing_mm (such as 0.5 0.5 2)")
    if isinstance(directions, Unknown):
        causes.append(f"{directions.cause}, so left and right are unknown")
        columns.append("orientation (such as LPS)")
    raise InputError(
        path,
        f"{'; '.join(causes)}. Convert the scan again, or list it in a table of cases with the "
        f"columns image and {' and '.join(columns)}",
    )


def build_grid(
    path: Path,
    size: Sequence[int],
    directions: Directions,
    spacing_mm: Spacing,
    origin_mm: Any,
    options: ReadOptions,
) -> Grid:
    """`size` is the array's shape with the fastest axis first, and `origin_mm` is in LPS."""
    directions, spacing_mm = resolve_geometry(path, directions, spacing_mm, options)
    affine = np.eye(4)
    affine[:3] = np.column_stack([(directions * spacing_mm)[:, ::-1], origin_mm])
    return create_checked_grid(path, size[2::-1], affine)
