"""DICOM RTSTRUCT: closed contours on slices, filled on the scan's grid."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pydicom
from numpy.typing import NDArray

from voxmill.errors import InputError
from voxmill.storage.ct.images.dicom_headers import parse_decimal
from voxmill.storage.ct.images.dicom_series import DicomVolume
from voxmill.storage.ct.images.volume import Volume
from voxmill.storage.ct.labels.dicom_structures import (
    StructureDescription,
    add_coded_side,
    is_scan_frame,
    is_scan_series,
)
from voxmill.storage.ct.labels.polygons import Polygon, fill_contours, snap_vertices
from voxmill.storage.ct.labels.runs import NO_RUNS, Structure
from voxmill.storage.ct.labels.sections import MAX_FILLED_GAP_MM, Planes
from voxmill.storage.notes import add_note

NAME_TAGS = ("StructureSetROISequence", "RTROIObservationsSequence")
TAGS = (*NAME_TAGS, "ROIContourSequence", "ReferencedFrameOfReferenceSequence")

# RTROIInterpretedType has defined terms, which vendors may extend (PS3.3 C.8.8.8.1).
_NON_ORGAN_TYPES = (
    *("EXTERNAL", "BODY", "PTV", "CTV", "GTV", "ITV", "TARGET", "TREATED_VOLUME", "IRRAD_VOLUME"),
    *("BOLUS", "MARKER", "REGISTRATION", "ISOCENTER", "CONTRAST_AGENT", "BRACHY_", "SUPPORT"),
    *("FIXATION", "DOSE_", "CONTROL", "DEVICE"),
)
_XOR = "CLOSEDPLANAR_XOR"
_FLAT_PLANES = 0.5
_MAX_COORDINATE_MM = 1e5


class _Contour(NamedTuple):
    points_mm: NDArray[np.float64]
    is_xor: bool
    rounding_mm: float
    slab_thickness_mm: float


def describe_structures(path: Path, header: pydicom.Dataset) -> dict[int, StructureDescription]:
    """By ROINumber. Targets, the body outline and devices are not organs."""
    observations = defaultdict(list)
    for item in header.get("RTROIObservationsSequence") or ():
        observations[item.get("ReferencedROINumber")].append(item)
    descriptions = {}
    for roi in header.StructureSetROISequence:
        number = int(roi.ROINumber)
        if number in descriptions:
            raise InputError(path, f"two ROIs have ROINumber {number}")
        items = observations[number]
        labels = [roi.get("ROIName"), *(item.get("ROIObservationLabel") for item in items)]
        label = next(filter(None, (str(text or "").strip() for text in labels)), f"ROI {number}")
        types = [str(item.get("RTROIInterpretedType") or "").upper() for item in items]
        is_organ = not types or not all(term.startswith(_NON_ORGAN_TYPES) for term in types)
        descriptions[number] = StructureDescription(label, add_coded_side(label, items), is_organ)
    return descriptions


def read_structures(
    path: Path, header: pydicom.Dataset, selected: Collection[str], scan: Volume
) -> list[Structure]:
    """The result for a ROI does not depend on which others are `selected`."""
    names = {number: roi.name for number, roi in describe_structures(path, header).items()}
    items = defaultdict(list)
    for item in header.ROIContourSequence:
        if (number := int(item.ReferencedROINumber)) not in names and item.get("ContourSequence"):
            raise InputError(path, f"contours refer to ROINumber {number}, which no ROI has")
        items[number].append(item)
    series_by_frame = _read_referenced_series(header)
    on_scan_slices = any(is_scan_series(scan, uids) for uids in series_by_frame.values())
    requested = {number: name for number, name in names.items() if name in selected}
    frames = _read_roi_frames(header, series_by_frame)
    rasterizer = _Rasterizer(path, scan, [] if on_scan_slices else header.ROIContourSequence)

    structures = []
    for number in _select_in_scan_frame(path, requested, frames, series_by_frame, scan):
        if structure := rasterizer.fill_roi(names[number], items[number]):
            structures.append(structure)
    if rasterizer.outside_count and not structures:
        raise InputError(path, f"the contours lie elsewhere in space than the scan {scan.path}")
    return structures


def _read_referenced_series(header: pydicom.Dataset) -> dict[str, set[str]]:
    """Return the SeriesInstanceUIDs under each referenced FrameOfReferenceUID."""
    series_by_frame: dict[str, set[str]] = {}
    for frame in header.get("ReferencedFrameOfReferenceSequence") or ():
        uids = series_by_frame.setdefault(str(frame.get("FrameOfReferenceUID") or ""), set())
        for study in frame.get("RTReferencedStudySequence") or ():
            for series in study.get("RTReferencedSeriesSequence") or ():
                uids.add(str(series.get("SeriesInstanceUID") or ""))
    return {frame: uids - {""} for frame, uids in series_by_frame.items()}


def _read_roi_frames(
    header: pydicom.Dataset, series_by_frame: dict[str, set[str]]
) -> dict[int, str]:
    default = next(iter(series_by_frame)) if len(series_by_frame) == 1 else ""
    return {
        int(roi.ROINumber): str(roi.get("ReferencedFrameOfReferenceUID") or default)
        for roi in header.StructureSetROISequence
    }


def _select_in_scan_frame(
    path: Path,
    names: dict[int, str],
    frames: dict[int, str],
    series_by_frame: dict[str, set[str]],
    scan: Volume,
) -> list[int]:
    """Return the numbers of the ROIs in `names` whose coordinates are the scan's."""
    if not isinstance(scan, DicomVolume):
        by_frame = {frames[number]: name for number, name in names.items() if frames[number]}
        if len(by_frame) > 1:
            raise InputError(
                path,
                f"ROIs {' and '.join(by_frame.values())} are in different frames of reference, and "
                f'{scan.path} states none: use the DICOM scan, or select ROIs under "labels" in '
                "dataset.json",
            )
        return list(names)

    def is_in_scan_frame(frame: str) -> bool:
        series_uids = series_by_frame.get(frame, ())
        if len(set(frames.values())) == len(series_by_frame) == 1:
            # Anonymisers may replace the frame's UID in one sequence and not in the other.
            ((other_frame, series_uids),) = series_by_frame.items()
            frame = other_frame if is_scan_frame(scan, other_frame) else frame
        is_unstated = not frame and not series_uids
        return is_unstated or is_scan_frame(scan, frame) or is_scan_series(scan, series_uids)

    numbers = [number for number in names if is_in_scan_frame(frames[number])]
    if not numbers:
        cause = "they share neither a series nor a frame of reference"
        raise InputError(path, f"was drawn on another scan than {scan.path}: {cause}")
    for number in sorted(names.keys() - numbers):
        add_note(path, f"ROI {names[number]} is left out: its frame of reference is not the scan's")
    return numbers


class _Rasterizer:
    """`step_items` are the ROIContourSequence items from which a slice step may be inferred."""

    def __init__(self, path: Path, scan: Volume, step_items: Sequence[pydicom.Dataset]) -> None:
        self.path, self.scan, self.step_items = path, scan, step_items
        self.outside_count = 0
        self._planes = [Planes.from_scan(scan, axis) for axis in range(3)]
        self._file_points_mm: list[NDArray[np.float64]] | None = None

    def fill_roi(self, name: str, items: Sequence[pydicom.Dataset]) -> Structure | None:
        contours, open_count = _read_contours(self.path, items)
        if open_count:
            add_note(self.path, f"ROI {name}: {open_count} open contour(s) or point(s) are skipped")
        if not contours:
            return None
        planes, outlines = self._project(name, contours)
        heights = [float(outline[:, 0].mean()) for outline in outlines]
        if stated_step_mm := _read_source_step_mm(items):
            covered = planes.assign_planes(heights, stated_step_mm / planes.spacing_mm)
        elif planes.is_too_sparse(heights):
            cause = f"its contours skip slices and are over {MAX_FILLED_GAP_MM:.0f} mm apart"
            add_note(self.path, f"ROI {name} is left out: {cause}")
            return None
        else:
            step = self._infer_step(planes, heights, contours)
            covered = planes.assign_planes(heights, step, fill_sparse=True)

        # Keyed by content, since a contour that was saved twice would cancel itself under XOR.
        by_plane: dict[int, dict[bytes, Polygon]] = defaultdict(dict)
        pixel_mm = np.array(planes.grid.spacing_mm[1:])
        for contour, outline, indices in zip(contours, outlines, covered, strict=True):
            polygon = _snap_outline(planes, outline, contour.rounding_mm / pixel_mm)
            for index in indices:
                by_plane[index][polygon.tobytes()] = polygon
        _, rows, columns = planes.grid.shape
        is_xor = any(contour.is_xor for contour in contours)
        plane_runs = [
            fill_contours(list(polygons.values()), (rows, columns), is_xor) + index * rows * columns
            for index, polygons in sorted(by_plane.items())
        ]
        runs = np.concatenate([NO_RUNS, *plane_runs])
        if not len(runs):
            self.outside_count += 1
            add_note(self.path, f"ROI {name} is left out: it contains no voxel centre of the scan")
            return None
        return Structure(name, planes.grid, runs)

    def _project(self, name: str, contours: list[_Contour]) -> tuple[Planes, list[NDArray[Any]]]:
        """Return the scan's planes that the contours lie flat in, and their points as indices."""
        points = np.concatenate([contour.points_mm for contour in contours])
        starts = np.cumsum([0, *(len(contour.points_mm) for contour in contours[:-1])])
        for planes in self._planes:
            indices = planes.to_indices(points)
            heights = indices[:, 0]
            spread = np.maximum.reduceat(heights, starts) - np.minimum.reduceat(heights, starts)
            if spread.max() <= _FLAT_PLANES:
                return planes, np.split(indices, starts[1:])
        cause = f"the contours of {name} were not drawn on slices like those of {self.scan.path}"
        raise InputError(self.path, cause)

    def _infer_step(self, planes: Planes, heights: list[float], contours: list[_Contour]) -> float:
        """Return the step of the slices that the file was drawn on, in planes."""
        if slab_mm := min(contour.slab_thickness_mm for contour in contours):
            return max(1.0, min(slab_mm / planes.spacing_mm, *planes.compute_gaps(heights), np.inf))
        if not self.step_items or planes.compute_gaps(heights).min(initial=np.inf) <= 1:
            return 1.0
        if self._file_points_mm is None:
            all_contours = _read_contours(self.path, self.step_items)[0]
            self._file_points_mm = [contour.points_mm.mean(axis=0) for contour in all_contours]
        return planes.infer_step(planes.to_indices(np.array(self._file_points_mm))[:, 0].tolist())


def _snap_outline(planes: Planes, outline: NDArray[Any], rounding_pixels: NDArray[Any]) -> Polygon:
    """A contour on the pixel centres of a tilted slice moves to the nearest centres of the grid."""
    if planes.pixel_shifts is not None:
        shift = planes.pixel_shifts[np.abs(planes.slices - outline[0, 0]).argmin()]
        polygon = snap_vertices(outline[:, 1:] - shift, rounding_pixels)
        if not (polygon % 1).any():
            return polygon
    return snap_vertices(outline[:, 1:], rounding_pixels)


def _read_source_step_mm(items: Sequence[pydicom.Dataset]) -> float:
    """Where a ROI states its source planes, it is absent from those without a contour."""
    for item in items:
        for source in item.get("SourcePixelPlanesCharacteristicsSequence") or ():
            return abs(parse_decimal(source.get("SpacingBetweenSlices") or 0))
    return 0.0


def _read_contours(path: Path, items: Sequence[pydicom.Dataset]) -> tuple[list[_Contour], int]:
    """Return the closed contours, and the number of others."""
    contours, open_count = [], 0
    for contour in (entry for item in items for entry in item.get("ContourSequence") or ()):
        points = _read_points(path, contour)
        kind = str(contour.ContourGeometricType).upper()
        is_loop = kind == "OPEN_PLANAR" and len(points) > 3 and (points[0] == points[-1]).all()
        if not (kind in ("CLOSED_PLANAR", _XOR) or is_loop):
            open_count += 1
        elif len(points):
            has_two_decimals = np.abs(100 * points - np.rint(100 * points)).max() < 1e-6
            points = points + list(
                map(parse_decimal, contour.get("ContourOffsetVector") or (0, 0, 0))
            )
            slab_mm = abs(parse_decimal(contour.get("ContourSlabThickness") or 0))
            contours.append(_Contour(points, kind == _XOR, 0.005 * has_two_decimals, slab_mm))
    return contours, open_count


def _read_points(path: Path, contour: pydicom.Dataset) -> NDArray[np.float64]:
    # As text, since pydicom would make an object of each of a million numbers.
    element, cause = contour.get_item("ContourData"), "a contour's points are damaged or truncated"
    if element is None:
        raise InputError(path, cause)
    fields = element.value.strip(b" \0").split(b"\\") if element.value else []
    try:
        numbers = np.array(fields, np.float64)
    except ValueError:
        raise InputError(path, cause) from None
    count = int(contour.get("NumberOfContourPoints") or len(numbers) // 3)
    if len(numbers) != 3 * count or not (np.abs(numbers) < _MAX_COORDINATE_MM).all():
        raise InputError(path, cause)
    return numbers.reshape(-1, 3)
