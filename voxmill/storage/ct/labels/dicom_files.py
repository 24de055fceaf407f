"""Opens a DICOM label file with the reader for its SOP class."""

import os
from collections.abc import Collection
from pathlib import Path
from types import ModuleType

import pydicom
from pydicom import uid
from pydicom.dataelem import RawDataElement

from voxmill.errors import InputError
from voxmill.storage.ct.images.dicom_headers import open_header
from voxmill.storage.ct.images.volume import Volume
from voxmill.storage.ct.labels import dicom_seg, rtstruct
from voxmill.storage.ct.labels.dicom_structures import StructureDescription
from voxmill.storage.ct.labels.runs import Structure
from voxmill.storage.filesystem import translate_read_errors

_LABEL_MAP_SEGMENTATION = "1.2.840.10008.5.1.4.1.1.66.7"
_READERS: dict[str, ModuleType] = {
    uid.RTStructureSetStorage: rtstruct,
    uid.SegmentationStorage: dicom_seg,
    _LABEL_MAP_SEGMENTATION: dicom_seg,
}


def list_structures(path: Path) -> list[StructureDescription] | None:
    """Return None for a DICOM file that is neither an RTSTRUCT nor a segmentation."""
    tags = ["SOPClassUID", *rtstruct.NAME_TAGS, *dicom_seg.NAME_TAGS]
    with translate_read_errors(path), open_header(path, tags) as header:
        reader = _get_reader(header)
        return list(reader.describe_structures(path, header).values()) if reader else None


def read_structures(path: Path, selected: Collection[str], scan: Volume) -> list[Structure]:
    tags = ["SOPClassUID", *rtstruct.TAGS, *dicom_seg.TAGS]
    with translate_read_errors(path), open_header(path, tags) as header:
        _require_complete(path, header)
        reader = _get_reader(header)
        assert reader
        return list(reader.read_structures(path, header, selected, scan))


def _require_complete(path: Path, header: pydicom.Dataset) -> None:
    """pydicom takes a sequence that is truncated for a shorter one."""
    size = header.buffer.seek(0, os.SEEK_END)
    for element in header.values():
        if (
            isinstance(element, RawDataElement)
            and size < element.value_tell + element.length < 2**32
        ):
            raise InputError(path, "the file is truncated")


def _get_reader(header: pydicom.Dataset) -> ModuleType | None:
    return _READERS.get(header.get("SOPClassUID") or header.file_meta.MediaStorageSOPClassUID)
