"""What the RTSTRUCT and DICOM-SEG readers share: names, codes and references to the scan."""

from collections.abc import Iterable
from typing import NamedTuple

import pydicom

from voxmill.storage.ct.images.dicom_series import DicomVolume, hash_uid
from voxmill.storage.ct.images.volume import Volume
from voxmill.storage.ct.labels.names import add_side


class StructureDescription(NamedTuple):
    label: str
    """The ROIName or SegmentLabel."""
    name: str
    """The label, with what only its codes state, such as the side."""
    is_organ: bool = True


def add_coded_side(label: str, items: Iterable[pydicom.Dataset]) -> str:
    """Append the laterality that any code sequence nested in `items` states."""
    elements = (element for item in items for element in item.iterall())
    return add_side(label, [str(item.value) for item in elements if item.keyword == "CodeValue"])


def is_scan_series(scan: Volume, series_uids: Iterable[str]) -> bool:
    return isinstance(scan, DicomVolume) and scan.series_hash in map(hash_uid, series_uids)


def is_scan_frame(scan: Volume, frame_uid: str) -> bool:
    return isinstance(scan, DicomVolume) and scan.frame_of_reference_hash == hash_uid(frame_uid)
