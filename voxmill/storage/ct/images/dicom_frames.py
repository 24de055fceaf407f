"""Positions of the frames of a multiframe file without per-frame positions, as in cone-beam CT."""

import math
from pathlib import Path

import numpy as np
import pydicom

from voxmill.errors import InputError
from voxmill.storage.ct.images.dicom_headers import (
    ORIENTATION_ELEMENT,
    POSITION_ELEMENT,
    SPACING_ELEMENT,
    FrameGeometry,
    get_frame_element,
    parse_decimal,
    read_numbers,
)
from voxmill.storage.ct.images.header_geometry import (
    Directions,
    Spacing,
    Unknown,
    check_spacing,
    resolve_geometry,
)
from voxmill.storage.ct.images.volume import ReadOptions

STACK_TAGS = ("SpacingBetweenSlices", "SliceLocationVector", "GridFrameOffsetVector")


def has_frame_positions(header: pydicom.Dataset, frame_count: int) -> bool:
    groups = header.get("PerFrameFunctionalGroupsSequence") or []
    return len(groups) >= frame_count and "PlanePositionSequence" in groups[0]


def place_stacked_frames(
    path: Path, header: pydicom.Dataset, frame_count: int, options: ReadOptions
) -> list[FrameGeometry]:
    """Stack the frames along the normal of the first, from ImagePositionPatient if it is given."""
    cosines = read_numbers(header, 0, *ORIENTATION_ELEMENT)
    directions: Directions = Unknown("its frames have no ImageOrientationPatient")
    if cosines:
        directions = np.column_stack(
            [cosines[:3], cosines[3:], np.cross(*np.reshape(cosines, (2, 3)))]
        )

    pixel_mm = read_numbers(header, 0, *SPACING_ELEMENT)
    offsets_mm = _read_frame_offsets(path, header, frame_count, pixel_mm)
    spacing: Spacing = Unknown(
        f"its frames have no {'SpacingBetweenSlices' if pixel_mm else 'PixelSpacing'}"
    )
    if pixel_mm and offsets_mm is not None:
        spacing = check_spacing(np.array([*pixel_mm[::-1], abs(offsets_mm[1])]), has_unit=True)

    axes, spacing_mm = resolve_geometry(path, directions, spacing, options)
    if offsets_mm is None or isinstance(spacing, Unknown):
        offsets_mm = [index * spacing_mm[2] for index in range(frame_count)]
    elif isinstance(directions, Unknown):
        offsets_mm = list(map(abs, offsets_mm))
    origin = read_numbers(header, 0, *POSITION_ELEMENT)
    positions = np.outer(offsets_mm, axes[:, 2]) + (origin or 0)
    in_plane = tuple(axes.T[:2].ravel().tolist()), tuple(spacing_mm[1::-1].tolist())
    return [(tuple(position), *in_plane) for position in positions.tolist()]


def _read_frame_offsets(
    path: Path, header: pydicom.Dataset, frame_count: int, pixel_mm: tuple[float, ...] | None
) -> list[float] | None:
    """Return each frame's signed distance from the first in mm, or None if that is not stated."""
    for keyword in "GridFrameOffsetVector", "SliceLocationVector":
        if header.get(keyword):
            if frame_count != header[keyword].VM:
                cause = f"{keyword} has {header[keyword].VM} values for {frame_count} frames"
                raise InputError(path, cause)
            locations = list(map(parse_decimal, header[keyword].value))
            if math.isfinite(sum(locations)):
                return [location - locations[0] for location in locations]
    step_mm, thickness_mm = (
        parse_decimal(get_frame_element(header, 0, "PixelMeasuresSequence", keyword) or 0)
        for keyword in ("SpacingBetweenSlices", "SliceThickness")
    )
    # Slices may overlap, so the thickness gives the step only if that makes the voxels cubes.
    if not step_mm and pixel_mm and np.allclose(pixel_mm, thickness_mm, rtol=0.01):
        step_mm = thickness_mm
    return [index * step_mm for index in range(frame_count)] if step_mm else None
