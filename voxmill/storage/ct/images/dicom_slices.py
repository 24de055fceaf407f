"""The geometry and the pixel location of the slices in one DICOM file.

Only the elements named here are parsed, so no patient field is ever loaded.
"""

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import pydicom
from pydicom import uid
from pydicom.dataelem import RawDataElement
from pydicom.tag import Tag

from voxmill.errors import InputError
from voxmill.storage.ct.images.dicom_frames import (
    STACK_TAGS,
    has_frame_positions,
    place_stacked_frames,
)
from voxmill.storage.ct.images.dicom_headers import (
    POSITION_ELEMENT,
    FrameGeometry,
    get_frame_element,
    locate_compressed_frames,
    open_header,
    parse_decimal,
    read_frame_count,
    read_frame_geometry,
    require_numbers,
)
from voxmill.storage.ct.images.dicom_pixels import DEFLATED_SYNTAX, PixelSource
from voxmill.storage.ct.images.payload import Payload
from voxmill.storage.ct.images.volume import DEFAULT_READ_OPTIONS, ReadOptions, Rescale
from voxmill.storage.filesystem import map_files

_TAGS = [
    Tag(keyword)
    for keyword in (
        *("SOPClassUID", "ImageType", "Modality", "SeriesInstanceUID", "SeriesNumber"),
        *("SeriesDescription", "AcquisitionNumber", "ConvolutionKernel", "FrameOfReferenceUID"),
        *("StudyInstanceUID", "TemporalPositionIdentifier", *STACK_TAGS),
        *("ImagePositionPatient", "ImageOrientationPatient", "PixelSpacing", "SliceThickness"),
        *("Rows", "Columns", "NumberOfFrames", "PhotometricInterpretation", "PixelData"),
        *("BitsAllocated", "BitsStored", "HighBit", "PixelRepresentation", "PixelPaddingValue"),
        *("PixelPaddingRangeLimit", "RescaleSlope", "RescaleIntercept", "ModalityLUTSequence"),
        *("SharedFunctionalGroupsSequence", "PerFrameFunctionalGroupsSequence"),
    )
]
_POSITION, _PIXEL_DATA = Tag("ImagePositionPatient"), Tag("PixelData")
_NATIVE_SYNTAXES = (uid.ImplicitVRLittleEndian, uid.ExplicitVRLittleEndian, uid.ExplicitVRBigEndian)
_DEFAULT_GEOMETRY: FrameGeometry = (0, 0, 0), (1, 0, 0, 0, 1, 0), (1, 1)


@dataclass(frozen=True)
class Series:
    """Exists only while a volume is assembled, since UIDs and free text identify the patient."""

    uid: str
    number: str
    description: str
    modality: str
    kernel: str
    frame_of_reference: str
    study: str

    @classmethod
    def from_header(cls, header: pydicom.Dataset) -> Self:
        kernel = header.get("ConvolutionKernel") or ""
        return cls(
            str(header.get("SeriesInstanceUID")),
            str(_get_integer(header, "SeriesNumber")),
            str(header.get("SeriesDescription") or ""),
            str(header.get("Modality")),
            kernel if isinstance(kernel, str) else " ".join(kernel),
            str(header.get("FrameOfReferenceUID") or ""),
            str(header.get("StudyInstanceUID") or ""),
        )


@dataclass(frozen=True)
class Slice:
    series: Series
    acquisition: tuple[int, ...]
    """The temporal position and the acquisition number."""
    position_mm: tuple[float, ...]
    cosines: tuple[float, ...]
    """The direction along a row, then the direction down a column."""
    spacing_mm: tuple[float, ...]
    """Between rows, then between columns."""
    thickness_mm: float
    """0 if the header does not state it."""
    has_rescale: bool
    pixels: PixelSource
    error: InputError | None
    """Why the slice cannot be placed. It is raised only if this series is selected."""


class FileContent(NamedTuple):
    slices: list[Slice]
    other_kind: str = ""
    """What a file without slices is, such as "localizer" or "RT Dose"."""


def read_slices(path: Path) -> list[Slice]:
    """Return the slices, which a localizer, screenshot, report, RTSTRUCT or dose lacks."""
    return read_contents([path])[0].slices


def read_contents(
    files: Sequence[Path], options: ReadOptions = DEFAULT_READ_OPTIONS
) -> list[FileContent]:
    """Parsing values takes as long as reading them, so equal headers are parsed only once."""
    templates: dict[Hashable, Slice] = {}

    def read_content(path: Path) -> FileContent:
        with open_header(path, _TAGS) as header:
            key = _get_template_key(header)
            if template := templates.get(key):
                return FileContent([_copy_template(path, header, template)])
            if other_kind := _get_other_kind(path, header):
                return FileContent([], other_kind)
            slices = _read_frames(path, header, options)
            if key is not None and len(slices) == 1:
                templates[key] = slices[0]
            return FileContent(slices)

    return map_files(read_content, files)


def _get_template_key(header: pydicom.Dataset) -> Hashable:
    """Return the raw values of all elements but position and pixels, or None if some are unread."""
    elements = dict(header.items())
    position, pixels = elements.pop(_POSITION, None), elements.pop(_PIXEL_DATA, None)
    if position is None or not position.value or pixels is None:
        return None
    # Deferred values and parsed sequences cannot be compared as bytes.
    if any(
        element.value is None and element.length
        if isinstance(element, RawDataElement)
        else element.VR == "SQ"
        for element in elements.values()
    ):
        return None
    values = tuple((tag, element.VR, repr(element.value)) for tag, element in elements.items())
    return values, header.file_meta.get("TransferSyntaxUID")


def _copy_template(path: Path, header: pydicom.Dataset, template: Slice) -> Slice:
    pixels = template.pixels
    frame_bytes = math.prod(pixels.shape) * pixels.stored.itemsize
    ((offset, byte_count),) = _locate_frames(path, header, 1, frame_bytes, pixels.compression)
    return replace(
        template,
        position_mm=require_numbers(path, header, 0, *POSITION_ELEMENT),
        pixels=replace(pixels, path=path, offset=offset, byte_count=byte_count),
    )


def _get_other_kind(path: Path, header: pydicom.Dataset) -> str:
    """Return "" for a file with slices of a scan."""
    sop_class = uid.UID(header.get("SOPClassUID") or header.file_meta.MediaStorageSOPClassUID)
    is_image = "Image Storage" in sop_class.name
    # An unknown class is named by its UID, which may identify a site.
    name = sop_class.name.partition(" Storage")[0] if sop_class.keyword else "private SOP class"
    if "PixelData" not in header:
        # With no series either, the file may have ended within the very UID that names its kind.
        is_index = sop_class == uid.MediaStorageDirectoryStorage
        if is_image or not ("SeriesInstanceUID" in header or is_index):
            raise InputError(path, "the file is truncated: it ends before all its pixels")
        return name
    if not is_image:
        return name
    image_type = header.get("ImageType") or ()
    if "LOCALIZER" in image_type:
        return "localizer"
    if header.PhotometricInterpretation not in ("MONOCHROME1", "MONOCHROME2"):
        return "colour image"
    if header.get("ImagePositionPatient") or "PerFrameFunctionalGroupsSequence" in header:
        return ""
    # Some scanners save their protocol and dose pages as CT images.
    is_page = "DERIVED" in image_type and "AXIAL" not in image_type
    if (sop_class == uid.CTImageStorage and not is_page) or read_frame_count(path, header) > 1:
        return ""
    return "image without ImagePositionPatient"


def _read_frames(path: Path, header: pydicom.Dataset, options: ReadOptions) -> list[Slice]:
    series, count = Series.from_header(header), read_frame_count(path, header)
    all_pixels = _describe_pixels(path, header, count)
    error = None
    if count == 1 or has_frame_positions(header, count):
        placements = [read_frame_geometry(path, header, index) for index in range(count)]
    else:
        try:
            placements = place_stacked_frames(path, header, count, options)
        except InputError as caught:
            placements, error = [_DEFAULT_GEOMETRY] * count, caught
    slices = []
    for index, (placement, pixels) in enumerate(zip(placements, all_pixels, strict=True)):
        thickness = get_frame_element(header, index, "PixelMeasuresSequence", "SliceThickness")
        slices.append(
            Slice(
                series,
                _read_acquisition(header, index),
                *placement,
                abs(parse_decimal(thickness or 0)),
                _get_transform_element(header, index, "RescaleIntercept") is not None,
                pixels,
                error,
            )
        )
    return slices


def _read_acquisition(header: pydicom.Dataset, index: int) -> tuple[int, ...]:
    return tuple(
        get_frame_element(header, index, "FrameContentSequence", enhanced)
        or _get_integer(header, classic)
        for enhanced, classic in [
            ("TemporalPositionIndex", "TemporalPositionIdentifier"),
            ("FrameAcquisitionNumber", "AcquisitionNumber"),
        ]
    )


def _describe_pixels(path: Path, header: pydicom.Dataset, count: int) -> list[PixelSource]:
    syntax = header.file_meta.get("TransferSyntaxUID", uid.ImplicitVRLittleEndian)
    bits, used_bits = header.BitsAllocated, header.BitsStored
    if bits not in (8, 16, 32) or used_bits > bits or header.HighBit != used_bits - 1:
        raise InputError(path, f"pixels in {used_bits} of {bits} bits cannot be read")
    order = ">" if syntax == uid.ExplicitVRBigEndian else "<"
    stored = np.dtype(f"{order}{'i' if header.PixelRepresentation else 'u'}{bits // 8}")
    shape = int(header.Rows), int(header.Columns)
    compression = None if syntax in _NATIVE_SYNTAXES else str(syntax)
    spans = _locate_frames(path, header, count, math.prod(shape) * stored.itemsize, compression)
    layout = shape, stored, bits - used_bits
    padding = _read_padding(header, stored)
    return [
        PixelSource(
            path, index, *layout, _read_rescale(path, header, index), padding, compression, *span
        )
        for index, span in enumerate(spans)
    ]


def _locate_frames(
    path: Path, header: pydicom.Dataset, count: int, frame_bytes: int, compression: str | None
) -> list[tuple[int, int]]:
    """Return `PixelSource.offset` and `PixelSource.byte_count` of each frame."""
    if compression not in (None, DEFLATED_SYNTAX):
        return locate_compressed_frames(path, header, count)
    byte_count, is_deflated = count * frame_bytes, compression == DEFLATED_SYNTAX
    element = header.get_item(_PIXEL_DATA, keep_deferred=True)
    assert isinstance(element, RawDataElement)
    if element.length not in (byte_count, byte_count + 1):
        cause = f"the header declares {byte_count:,} bytes of pixels, but has {element.length:,}"
        raise InputError(path, cause)
    start = 0 if is_deflated else element.value_tell
    Payload(path, is_deflated, start).require_size(byte_count)
    return [(start + index * frame_bytes, frame_bytes) for index in range(count)]


def _read_rescale(path: Path, header: pydicom.Dataset, index: int) -> Rescale:
    if _get_transform_element(header, index, "ModalityLUTSequence"):
        raise InputError(path, "values given through a modality look-up table cannot be read")
    slope = parse_decimal(_get_transform_element(header, index, "RescaleSlope") or 1)
    intercept = parse_decimal(_get_transform_element(header, index, "RescaleIntercept") or 0)
    if not math.isfinite(slope + intercept):
        raise InputError(path, "its rescale slope or intercept is not a number")
    return Rescale(slope, intercept)


def _get_transform_element(header: pydicom.Dataset, index: int, keyword: str) -> Any:
    return get_frame_element(header, index, "PixelValueTransformationSequence", keyword)


def _read_padding(header: pydicom.Dataset, stored: np.dtype[Any]) -> tuple[int, int] | None:
    value = header.get("PixelPaddingValue")
    if not isinstance(value, int):
        return None
    limit = header.get("PixelPaddingRangeLimit")
    # Writers mix up the signed and the unsigned form of these elements.
    limits = np.array([value, limit if isinstance(limit, int) else value]).astype(stored)
    return int(limits.min()), int(limits.max())


def _get_integer(header: pydicom.Dataset, keyword: str) -> int:
    """Return 0 for a missing or invalid value, which is no reason to refuse a scan."""
    try:
        return int(header.get(keyword) or 0)
    except (TypeError, ValueError, OverflowError):
        return 0
