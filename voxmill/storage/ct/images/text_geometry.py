"""The geometry fields of NRRD and MetaImage headers.

SimpleITK ignores their units and AnatomicalOrientation, and fills in missing fields silently.
Field names are in lower case and without spaces.
"""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from voxmill.errors import InputError
from voxmill.storage.ct.geometry import Grid, parse_axis_codes
from voxmill.storage.ct.images.header_geometry import (
    Directions,
    Spacing,
    Unknown,
    build_grid,
    check_spacing,
    parse_length_unit,
)
from voxmill.storage.ct.images.volume import ReadOptions, Rescale

_ANATOMICAL_SPACES = ("LPS", "RAS", "LAS")
# An axis has a cosine of at least 1 / sqrt(3) with the anatomical direction that is nearest to it.
_MIN_NEAREST_COSINE = 0.5


def read_nrrd_grid(
    path: Path, fields: Mapping[str, str], size: Sequence[int], options: ReadOptions
) -> Grid:
    space = fields.get("space", "").upper().removesuffix("TIME").rstrip("-_ ")
    words = re.findall("RIGHT|LEFT|ANTERIOR|POSTERIOR|SUPERIOR", space)
    codes = "".join(word[0] for word in words) or space
    to_lps = parse_axis_codes(codes if codes in _ANATOMICAL_SPACES else "LPS")

    directions: Directions = Unknown('the header has no anatomical "space" with "space directions"')
    spacing: Spacing = Unknown('the header has neither "space directions" nor "spacings"')
    origin = np.zeros(3)
    if vectors := re.findall(r"\(([^)]*)\)", fields.get("spacedirections", "")):
        scale, has_unit = _parse_nrrd_units(path, fields.get("spaceunits") or fields.get("units"))
        columns = [_parse_numbers(path, "space directions", vector, 3) for vector in vectors[:3]]
        if len(columns) < 3:
            raise InputError(path, f"expected 3 space directions, got {len(columns)}")
        axes = to_lps @ (np.array(columns) * scale).T
        lengths = np.linalg.norm(axes, axis=0)
        spacing = check_spacing(lengths, has_unit)
        if codes in _ANATOMICAL_SPACES and lengths.all():
            directions = axes / lengths
        origin_text = fields.get("spaceorigin", "0 0 0")
        origin = to_lps @ (_parse_numbers(path, "space origin", origin_text, 3) * scale)
    elif "spacings" in fields:
        scale, has_unit = _parse_nrrd_units(path, fields.get("units") or fields.get("spaceunits"))
        lengths = np.abs(_parse_numbers(path, "spacings", fields["spacings"], 3))
        spacing = check_spacing(lengths * scale, has_unit)
    return build_grid(path, size, directions, spacing, origin, options)


def read_metaimage_grid(
    path: Path, fields: Mapping[str, str], size: Sequence[int], options: ReadOptions
) -> Grid:
    mm_per_unit = parse_length_unit(path, fields.get("distanceunits", ""))
    directions = _read_metaimage_directions(path, fields, len(size))
    spacing: Spacing = Unknown("the header has no ElementSpacing")
    if text := fields.get("elementspacing") or fields.get("elementsize"):
        steps = _parse_numbers(path, "ElementSpacing", text, 3) * (mm_per_unit or 1)
        spacing = check_spacing(np.abs(steps), has_unit=mm_per_unit is not None)
        if not isinstance(directions, Unknown):
            directions = directions * np.where(steps < 0, -1, 1)
    text = fields.get("origin") or fields.get("offset") or fields.get("position") or "0 0 0"
    origin = _parse_numbers(path, "Offset", text, 3) * (mm_per_unit or 1)
    return build_grid(path, size, directions, spacing, origin, options)


def read_metaimage_rescale(path: Path, fields: Mapping[str, str]) -> Rescale:
    slope, intercept = (
        float(_parse_numbers(path, name, fields.get(name.lower(), default), 1)[0])
        for name, default in [
            ("ElementToIntensityFunctionSlope", "1"),
            ("ElementToIntensityFunctionOffset", "0"),
        ]
    )
    if not np.isfinite(slope + intercept):
        raise InputError(path, f"ElementToIntensityFunction has slope {slope}, offset {intercept}")
    return Rescale(slope or 1.0, intercept)


def _read_metaimage_directions(path: Path, fields: Mapping[str, str], ndim: int) -> Directions:
    codes = fields.get("anatomicalorientation", "").upper()[:3]
    try:
        # MetaImage names the side at which each axis starts: RAI is the identity in LPS.
        anatomical = -parse_axis_codes(codes)
    except ValueError:
        anatomical = None
    text = fields.get("transformmatrix") or fields.get("rotation") or fields.get("orientation")
    if not text:
        cause = "the header has neither TransformMatrix nor AnatomicalOrientation"
        return Unknown(cause) if anatomical is None else anatomical
    matrix = _parse_numbers(path, "TransformMatrix", text, ndim**2).reshape(ndim, ndim)[:3, :3].T
    # Writers leave the default, RAI, beside any matrix.
    if anatomical is None or codes == "RAI":
        return matrix
    if (matrix * anatomical).sum(axis=0).min() < _MIN_NEAREST_COSINE:
        return Unknown(f"AnatomicalOrientation {codes} contradicts TransformMatrix")
    return matrix


def _parse_nrrd_units(path: Path, text: str | None) -> tuple[NDArray[np.float64], bool]:
    """Return mm per unit for three axes, and whether the field states any unit."""
    names = re.findall(r'"([^"]*)"', text or "") or (text or "").split()
    units = [parse_length_unit(path, name) for name in [*names, "", "", ""][:3]]
    stated = set(filter(None, units))
    if None in units and stated - {1.0}:
        raise InputError(path, f"expected a unit for each of 3 axes, got {text}")
    return np.array([unit or 1.0 for unit in units]), bool(stated)


def _parse_numbers(path: Path, name: str, text: str, count: int) -> NDArray[np.float64]:
    """Return the first `count` numbers of a field. Commas separate only in NRRD's vectors."""
    words = re.findall(r"[^\s(),]+" if name.startswith("space ") else r"\S+", text)
    try:
        return np.array(words[:count], np.float64).reshape(count)
    except ValueError:
        raise InputError(path, f"expected {count} number(s) in {name}, got {text!r}") from None
