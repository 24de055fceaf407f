"""DICOM header access for scans and labels. Only the requested elements are parsed."""

import math
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import pydicom
from pydicom import datadict, encaps
from pydicom.dataelem import RawDataElement
from pydicom.tag import Tag

from voxmill.errors import InputError, VoxmillError
from voxmill.storage.ct.images.codestreams import read_declared_pixel_count
from voxmill.storage.ct.images.volume import check_shape
from voxmill.storage.filesystem import cache_remote_file, open_file
from voxmill.storage.library_errors import is_raised_by

# pydicom warns about every deviation from the standard, and may quote patient data.
warnings.filterwarnings("ignore", module=r"pydicom(\.|$)")

type FrameGeometry = tuple[tuple[float, ...], tuple[float, ...], tuple[float, ...]]
"""A frame's position, cosines and spacing, as in `Slice`."""

# The functional group, the keyword and the number of values.
POSITION_ELEMENT = "PlanePositionSequence", "ImagePositionPatient", 3
ORIENTATION_ELEMENT = "PlaneOrientationSequence", "ImageOrientationPatient", 6
SPACING_ELEMENT = "PixelMeasuresSequence", "PixelSpacing", 2

_PER_FRAME_GROUPS = Tag("PerFrameFunctionalGroupsSequence")
_SHARED_GROUPS = Tag("SharedFunctionalGroupsSequence")
_ITEM_HEADER_BYTES = 8

DAMAGED_HEADER = "the DICOM header is damaged or truncated"
# Elements that the readers use as numbers, and that the standard does not allow to be empty.
_REQUIRED_NUMBERS = frozenset(
    {
        "Rows",
        "Columns",
        "BitsAllocated",
        "BitsStored",
        "HighBit",
        "ROINumber",
        "ReferencedROINumber",
    }
)


@contextmanager
def open_header(path: Path, tags: Sequence[Any]) -> Iterator[pydicom.Dataset]:
    """Yield the elements `tags`. Large ones, such as PixelData, are read on access."""
    with cache_remote_file(path), open_file(path) as file:
        header = None
        try:
            header = pydicom.dcmread(file, defer_size=1024, force=True, specific_tags=list(tags))
            header.buffer, header.filename = header.buffer or file, None
            yield header
        except (VoxmillError, MemoryError):
            raise
        except Exception as error:
            # A malformed value can also fail in the block's own code. Validation parses every
            # element, so it runs only after a failure; with a valid header that failure is a bug.
            if not is_raised_by(error, "pydicom") and (header is None or _is_valid(header)):
                raise
            # pydicom's messages may quote patient data.
            raise InputError(path, DAMAGED_HEADER) from None


def _is_valid(header: pydicom.Dataset) -> bool:
    """Whether every standard element parses, with the VR and multiplicity of its tag."""
    try:
        elements = [*header.file_meta.iterall(), *header.iterall()]
    except Exception as error:
        if not is_raised_by(error, "pydicom"):
            raise
        return False
    return all(_is_valid_element(element) for element in elements if element.keyword)


def _is_valid_element(element: pydicom.DataElement) -> bool:
    if element.VR not in datadict.dictionary_VR(element.tag):
        return False
    if element.is_empty:
        return element.keyword not in _REQUIRED_NUMBERS
    multiplicity = datadict.dictionary_VM(element.tag)
    if multiplicity.isdigit() and int(multiplicity) != element.VM:
        return False
    if element.VR not in ("DS", "IS"):
        return True
    parse = parse_decimal if element.VR == "DS" else int
    values = element.value if element.VM > 1 else [element.value]
    try:
        return all(math.isfinite(parse(value)) for value in values)
    except (TypeError, ValueError, OverflowError):
        return False


def get_frame_element(header: pydicom.Dataset, index: int, group: str, keyword: str) -> Any:
    """Return an element from the per-frame or shared functional groups, or the top level."""
    for tag, item in (_PER_FRAME_GROUPS, index), (_SHARED_GROUPS, 0):
        groups = header[tag].value if tag in header else ()
        macro = groups[item].get(group) if item < len(groups) else None
        if macro and (value := macro[0].get(keyword)) is not None:
            return value
    return header.get(keyword)


def parse_decimal(value: Any) -> float:
    """Some writers use their locale's comma, and pydicom then leaves the number as text."""
    return float(value.replace(",", ".") if isinstance(value, str) else value)


def read_frame_count(path: Path, header: pydicom.Dataset) -> int:
    """Return NumberOfFrames, after checking the size limits."""
    count = int(header.get("NumberOfFrames") or 1)
    check_shape(path, (count, int(header.Rows), int(header.Columns)))
    return count


def read_numbers(
    header: pydicom.Dataset, index: int, group: str, keyword: str, count: int
) -> tuple[float, ...] | None:
    """Return the `count` finite values of a frame's element, or None."""
    values = tuple(map(parse_decimal, get_frame_element(header, index, group, keyword) or ()))
    return values if len(values) == count and math.isfinite(sum(values)) else None


def require_numbers(
    path: Path, header: pydicom.Dataset, index: int, group: str, keyword: str, count: int
) -> tuple[float, ...]:
    if values := read_numbers(header, index, group, keyword, count):
        return values
    raise InputError(path, f"the slice cannot be placed: it has no valid {keyword}")


def read_frame_geometry(path: Path, header: pydicom.Dataset, index: int) -> FrameGeometry:
    position_mm, cosines, spacing_mm = (
        require_numbers(path, header, index, *element)
        for element in (POSITION_ELEMENT, ORIENTATION_ELEMENT, SPACING_ELEMENT)
    )
    if min(spacing_mm) <= 0:
        raise InputError(path, f"PixelSpacing is {spacing_mm}; expected positive values")
    return position_mm, cosines, spacing_mm


def locate_compressed_frames(
    path: Path, header: pydicom.Dataset, count: int
) -> list[tuple[int, int]]:
    """Return the file offset and byte count of each frame's fragments, with their item tags.

    A codestream that claims more pixels than the header is refused, since a decoder would allocate
    them. `header` comes from `open_header`.
    """
    element, file = header.get_item("PixelData", keep_deferred=True), header.buffer
    assert isinstance(element, RawDataElement) and file
    file.seek(element.value_tell)
    encaps.parse_basic_offsets(file)
    offset, spans = file.tell(), []
    file.seek(element.value_tell)
    for fragments in encaps.generate_fragmented_frames(file, number_of_frames=count):
        declared_count = max(map(read_declared_pixel_count, fragments), default=0)
        if declared_count > header.Rows * header.Columns:
            size = f"{header.Rows} x {header.Columns}"
            raise InputError(
                path, f"the compressed data claims {declared_count:,} pixels for {size}"
            )
        spans.append((offset, sum(_ITEM_HEADER_BYTES + len(fragment) for fragment in fragments)))
        offset += spans[-1][1]
    if len(spans) != count:
        raise InputError(path, f"NumberOfFrames is {count}, but PixelData has {len(spans)} frames")
    return spans
