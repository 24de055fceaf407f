"""DICOM-SEG: a frame for each segment and slice, or frames of segment numbers."""

import math
from collections import defaultdict
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pydicom
from numpy.typing import NDArray
from pydicom.pixels.utils import iter_pixels

from voxmill.errors import InputError
from voxmill.storage.ct.geometry import Grid, resample_nearest
from voxmill.storage.ct.images.dicom_headers import (
    DAMAGED_HEADER,
    get_frame_element,
    locate_compressed_frames,
    parse_decimal,
    read_frame_count,
    read_frame_geometry,
)
from voxmill.storage.ct.images.dicom_series import DicomVolume, build_affine, compute_slice_axes
from voxmill.storage.ct.images.volume import Volume, create_checked_grid
from voxmill.storage.ct.labels.dicom_structures import (
    StructureDescription,
    add_coded_side,
    is_scan_frame,
    is_scan_series,
)
from voxmill.storage.ct.labels.names import get_name_key
from voxmill.storage.ct.labels.runs import NO_RUNS, Runs, Structure, encode_plane
from voxmill.storage.ct.labels.sections import Planes

NAME_TAGS = ("SegmentSequence", "SegmentationType", "PixelPaddingValue")
TAGS = (
    *NAME_TAGS,
    *("FrameOfReferenceUID", "ReferencedSeriesSequence", "MaximumFractionalValue"),
    *("SharedFunctionalGroupsSequence", "PerFrameFunctionalGroupsSequence", "NumberOfFrames"),
    *("Rows", "Columns", "SamplesPerPixel", "PhotometricInterpretation", "PixelRepresentation"),
    *("BitsAllocated", "BitsStored", "HighBit", "PixelData"),
)

_PARALLEL_PLANES = 0.25
_BACKGROUND_CODE = "125040"
_BACKGROUND_NAMES = ("background", "unlabeled", "unlabelled", "clearlabel", "none", "outside")


def describe_structures(path: Path, header: pydicom.Dataset) -> dict[int, StructureDescription]:
    """By SegmentNumber, without the background."""
    segments = {int(item.SegmentNumber): item for item in header.SegmentSequence}
    if len(segments) < len(header.SegmentSequence):
        raise InputError(path, "two segments have the same SegmentNumber")
    labels, types = {}, {}
    for number, item in segments.items():
        code = (item.get("SegmentedPropertyTypeCodeSequence") or [pydicom.Dataset()])[0]
        types[number] = str(code.get("CodeMeaning") or "")
        label = str(item.get("SegmentLabel") or "").strip() or types[number] or f"Segment {number}"
        is_background = (
            number == _get_padding_value(header)
            or code.get("CodeValue") == _BACKGROUND_CODE
            or get_name_key(label) in (_BACKGROUND_NAMES if number == 0 else ("background",))
        )
        if not is_background:
            labels[number] = label

    descriptions = {}
    for number, label in labels.items():
        # Segments with one label and different property types are different structures.
        is_ambiguous = len({types[other] for other in labels if labels[other] == label}) > 1
        name = f"{label} {types[number]}".strip() if is_ambiguous else label
        descriptions[number] = StructureDescription(label, add_coded_side(name, [segments[number]]))
    return descriptions


def read_structures(
    path: Path, header: pydicom.Dataset, selected: Collection[str], scan: Volume
) -> list[Structure]:
    descriptions = describe_structures(path, header)
    names = {number: item.name for number, item in descriptions.items() if item.name in selected}
    _require_reference(path, header, scan)
    frames = [
        _read_frame_grid(path, header, index) for index in range(read_frame_count(path, header))
    ]
    step_mm = _read_step_mm(header, scan)
    planes = _select_planes(path, scan, frames, step_mm)
    heights = planes.to_indices(np.array([frame.affine[:3, 3] for frame in frames]))[:, 0].tolist()
    step = min(
        step_mm / planes.spacing_mm if step_mm else 1.0, *planes.compute_gaps(heights), np.inf
    )
    covered = planes.assign_planes(heights, step)
    if not any(covered):
        raise InputError(path, f"the segments lie elsewhere in space than the scan {scan.path}")

    is_label_map = header.SegmentationType == "LABELMAP"
    described = {int(item.SegmentNumber) for item in header.SegmentSequence}
    if is_label_map:
        described.add(_get_padding_value(header) or 0)
    pixels_per_plane = planes.grid.shape[1] * planes.grid.shape[2]
    runs_by_segment: dict[int, list[Runs]] = defaultdict(list)
    for index, (frame, pixels) in enumerate(zip(frames, _decode_frames(path, header), strict=True)):
        # Values are SegmentNumber + 1, since 0 fills what the frame does not cover.
        if is_label_map:
            pixels, scale = pixels.astype(np.int32) + 1, 1
        else:
            scale = _read_segment_number(path, header, index) + 1
        if not covered[index] or (not is_label_map and scale - 1 in described - names.keys()):
            continue
        runs, values = encode_plane(_resample_frame(pixels, frame, planes.grid, heights[index]))
        for value in np.unique(values).tolist():
            if (number := value * scale - 1) not in described:
                raise InputError(
                    path, f"its pixels are in segment {number}, which is not described"
                )
            if number in names:
                segment_runs = runs[values == value]
                runs_by_segment[number] += [
                    segment_runs + plane * pixels_per_plane for plane in covered[index]
                ]
    return [
        Structure(
            name, planes.grid, _sort_runs(np.concatenate([NO_RUNS, *runs_by_segment[number]]))
        )
        for number, name in names.items()
    ]


def _get_padding_value(header: pydicom.Dataset) -> int | None:
    """A label map's background (PS3.3 C.8.20.2.4)."""
    return header.get("PixelPaddingValue") if header.SegmentationType == "LABELMAP" else None


def _require_reference(path: Path, header: pydicom.Dataset, scan: Volume) -> None:
    items = header.get("ReferencedSeriesSequence") or ()
    series_uids = [str(item.SeriesInstanceUID) for item in items if item.get("SeriesInstanceUID")]
    frame_uid = str(header.get("FrameOfReferenceUID") or "")
    if not isinstance(scan, DicomVolume) or not (frame_uid or series_uids):
        return
    if not is_scan_frame(scan, frame_uid) and not is_scan_series(scan, series_uids):
        cause = "they share neither a series nor a frame of reference"
        raise InputError(path, f"was drawn on another scan than {scan.path}: {cause}")


def _read_segment_number(path: Path, header: pydicom.Dataset, index: int) -> int:
    group = "SegmentIdentificationSequence"
    number = get_frame_element(header, index, group, "ReferencedSegmentNumber")
    if not isinstance(number, int):
        raise InputError(path, DAMAGED_HEADER)
    return number


def _read_step_mm(header: pydicom.Dataset, scan: Volume) -> float | None:
    """Return the distance between the frames' planes, or None if it is that of the scan.

    It is never inferred from the frames' positions, because empty frames may be omitted.
    """
    step_mm, thickness_mm = (
        abs(parse_decimal(get_frame_element(header, 0, "PixelMeasuresSequence", keyword) or 0))
        for keyword in ("SpacingBetweenSlices", "SliceThickness")
    )
    # The scan's own slices may overlap, and then their thickness exceeds their step.
    if isinstance(scan, DicomVolume) and math.isclose(
        thickness_mm, scan.thickness_mm, rel_tol=0.01
    ):
        thickness_mm = 0
    return step_mm or thickness_mm or None


def _read_frame_grid(path: Path, header: pydicom.Dataset, index: int) -> Grid:
    position, cosines, spacing_mm = read_frame_geometry(path, header, index)
    affine = build_affine(compute_slice_axes(path, cosines), (1, *spacing_mm), np.array(position))
    return create_checked_grid(path, (1, header.Rows, header.Columns), affine)


def _select_planes(path: Path, scan: Volume, frames: list[Grid], step_mm: float | None) -> Planes:
    """Return the scan's planes if the frames are parallel to them, or else the frames' own."""
    first = frames[0]
    if any(np.abs(frame.affine[:3, 0] - first.affine[:3, 0]).max() > 1e-3 for frame in frames):
        raise InputError(path, "its frames are not parallel")
    corners = np.array([[0, 0, 0, 1], [0, first.shape[1], 0, 1], [0, 0, first.shape[2], 1]])
    for axis in range(3):
        planes = Planes.from_scan(scan, axis)
        if np.ptp(planes.to_indices(corners @ first.affine[:3].T)[:, 0]) <= _PARALLEL_PLANES:
            return planes
    normal, origin = first.affine[:3, 0], first.affine[:3, 3]
    heights_mm = np.unique(
        [np.round(normal @ (frame.affine[:3, 3] - origin), 2) for frame in frames]
    )
    min_gap_mm = float(min(np.diff(heights_mm), default=step_mm or min(first.spacing_mm[1:])))
    step_mm = step_mm if step_mm and step_mm < 1.1 * min_gap_mm else min_gap_mm
    count = round(np.ptp(heights_mm) / step_mm) + 1
    affine = first.affine * [step_mm, 1, 1, 1]
    affine[:3, 3] += normal * heights_mm[0]
    grid = create_checked_grid(path, (count, *first.shape[1:]), affine)
    return Planes(grid, np.arange(count, dtype=np.float64))


def _resample_frame(pixels: NDArray[Any], frame: Grid, grid: Grid, height: float) -> NDArray[Any]:
    """Resample a frame onto the pixels of `grid`, in a plane at the frame's `height`."""
    affine = grid.affine.copy()
    affine[:3, 3] += height * affine[:3, 0]
    affine[:3, 0] = frame.affine[:3, 0]
    plane = Grid((1, *grid.shape[1:]), affine)
    # A thick source plane, so that a slight tilt between the two loses no pixels.
    source = frame if frame.matches(plane) else Grid(frame.shape, frame.affine * [100, 1, 1, 1])
    return resample_nearest(pixels[None].__getitem__, source, plane, [slice(None)] * 3)


def _decode_frames(path: Path, header: pydicom.Dataset) -> Iterator[NDArray[Any]]:
    count, shape = read_frame_count(path, header), (header.Rows, header.Columns)
    size = shape[0] * shape[1]
    compressed = header.file_meta.TransferSyntaxUID.is_compressed
    if (
        not compressed
        and 8 * len(header.get("PixelData", b"")) < count * size * header.BitsAllocated
    ):
        raise InputError(path, "the file is truncated: it ends before all its pixels")
    if compressed:
        locate_compressed_frames(path, header, count)
    if compressed or header.BitsAllocated > 1:
        maximum = (
            header.get("MaximumFractionalValue") if header.SegmentationType == "FRACTIONAL" else 1
        )
        if not maximum:
            raise InputError(path, "a FRACTIONAL segmentation needs a MaximumFractionalValue")
        for frame in iter_pixels(header, raw=True):
            yield frame if header.SegmentationType == "LABELMAP" else frame >= maximum / 2
        return
    # Frames are packed without padding, which pydicom misreads if one ends within a byte.
    packed = np.frombuffer(header.PixelData, np.uint8)
    # Against the standard, some writers start each frame at a byte boundary.
    is_padded = len(packed) > math.ceil(count * size / 8) + 1 and len(packed) >= count * math.ceil(
        size / 8
    )
    stride = 8 * math.ceil(size / 8) if is_padded else size
    for index in range(count):
        byte, bit = divmod(index * stride, 8)
        bits = np.unpackbits(packed[byte:], count=bit + size, bitorder="little")
        yield bits[bit:].reshape(shape)


def _sort_runs(runs: Runs) -> Runs:
    return runs[np.argsort(runs[:, 0], kind="stable")]
