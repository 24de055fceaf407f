"""Writes a label map as DICOM-SEG, on the slices of the series that it was made from.

This is the only module that reads patient fields, which the standard requires in the file.
"""

import logging
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import highdicom
import numpy as np
import pydicom
from numpy.typing import NDArray
from pydicom import uid
from pydicom.sr.codedict import codes

from voxmill import __version__
from voxmill.errors import InputError
from voxmill.storage.ct.geometry import Grid
from voxmill.storage.ct.images.dicom_frames import has_frame_positions
from voxmill.storage.ct.images.dicom_series import compute_slice_grid, read_ordered_slices
from voxmill.storage.ct.images.readers import list_volume_files
from voxmill.storage.ct.images.volume import ReadOptions
from voxmill.storage.ct.labels.slicer import Organ
from voxmill.storage.filesystem import map_files, open_file, translate_read_errors
from voxmill.storage.library_errors import is_raised_by

# highdicom quotes a patient's name that it finds ill-formed.
warnings.filterwarnings("ignore", module=r"highdicom(\.|$)")
logging.getLogger("highdicom").setLevel(logging.ERROR)

_SERIES_NUMBER = 900
_MAX_LABEL_LENGTH = 64
# The standard lets these be empty, and anonymisers drop them.
_TYPE_2_ATTRIBUTES = (
    *("PatientID", "PatientName", "PatientBirthDate", "PatientSex", "AccessionNumber"),
    *("StudyID", "StudyDate", "StudyTime", "ReferringPhysicianName"),
)
_REQUIRED_UIDS = ("StudyInstanceUID", "SeriesInstanceUID", "SOPInstanceUID", "FrameOfReferenceUID")


def write_segmentation(
    path: Path,
    scan: Path,
    series: str | None,
    read_labels: Callable[[Grid], NDArray[Any]],
    organs: Sequence[Organ],
    seed: str,
) -> None:
    """`read_labels` returns the labels on a one-slice grid. The new UIDs derive from `seed`."""
    with translate_read_errors(scan):
        slices = read_ordered_slices(scan, list_volume_files(scan), ReadOptions(series))
        files = list(dict.fromkeys(image.pixels.path for image in slices))
        if len(files) == 1:
            slices.sort(key=lambda image: image.pixels.frame)
        elif len(files) < len(slices):
            raise InputError(scan, "DICOM-SEG cannot be written for several multiframe files")
        sources = map_files(_read_source_header, files)
        if len(files) < len(slices) and not has_frame_positions(sources[0], len(slices)):
            cause = "DICOM-SEG needs a position for each frame of its scan: export seg.nrrd instead"
            raise InputError(scan, cause)

    # DICOM numbers segments from 1 without gaps, so an organ is known by its name.
    numbers = np.zeros(max(organ.label for organ in organs) + 1, np.min_scalar_type(len(organs)))
    numbers[[organ.label for organ in organs]] = np.arange(1, len(organs) + 1)
    pixels = np.empty((len(slices), *slices[0].pixels.shape), numbers.dtype)
    for index, image in enumerate(slices):
        pixels[index] = numbers[read_labels(compute_slice_grid(image))[0]]
    try:
        segmentation = highdicom.seg.Segmentation(
            sources,
            pixels,
            "BINARY",
            [_describe_segment(number, organ) for number, organ in enumerate(organs, 1)],
            series_instance_uid=uid.generate_uid(entropy_srcs=[seed, "series"]),
            series_number=_SERIES_NUMBER,
            sop_instance_uid=uid.generate_uid(entropy_srcs=[seed, "instance"]),
            instance_number=1,
            manufacturer="voxmill",
            manufacturer_model_name="voxmill",
            software_versions=__version__,
            device_serial_number="0",
            series_description="Organs by voxmill, for research only",
            specific_character_set="ISO_IR 192",
        )
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        if not is_raised_by(error, "highdicom"):
            raise
        cause = f"its headers do not allow a DICOM-SEG to be made ({type(error).__name__})"
        raise InputError(scan, cause) from None
    _make_deterministic(segmentation, seed)
    segmentation.save_as(path)


def _make_deterministic(segmentation: pydicom.Dataset, seed: str) -> None:
    """Remove timestamps and random UIDs, so that equal UIDs imply equal content."""
    segmentation.ContentDate = segmentation.StudyDate or "19700101"
    segmentation.ContentTime = segmentation.StudyTime or "000000"
    del segmentation.InstanceCreationDate, segmentation.InstanceCreationTime
    for item in segmentation.get("ContributingEquipmentSequence", ()):
        item.pop("ContributionDateTime", None)
    dimensions = uid.generate_uid(entropy_srcs=[seed, "dimensions"])
    for item in (*segmentation.DimensionOrganizationSequence, *segmentation.DimensionIndexSequence):
        item.DimensionOrganizationUID = dimensions


def _read_source_header(file: Path) -> pydicom.Dataset:
    with open_file(file) as stream:
        source = pydicom.dcmread(stream, stop_before_pixels=True, force=True)
    if missing := [keyword for keyword in _REQUIRED_UIDS if not source.get(keyword)]:
        raise InputError(file, f"has no {missing[0]}, by which a DICOM-SEG refers to its scan")
    for keyword in _TYPE_2_ATTRIBUTES:
        source.setdefault(keyword, "")
    return source


def _describe_segment(number: int, organ: Organ) -> highdicom.seg.SegmentDescription:
    name = " ".join(organ.name.replace("\\", "/").split())[:_MAX_LABEL_LENGTH]
    return highdicom.seg.SegmentDescription(
        segment_number=number,
        segment_label=name,
        segmented_property_category=codes.SCT.AnatomicalStructure,
        segmented_property_type=codes.SCT.Organ,
        algorithm_type="AUTOMATIC",
        algorithm_identification=highdicom.AlgorithmIdentificationSequence(
            "voxmill", codes.DCM.ArtificialIntelligence, __version__
        ),
        display_color=highdicom.color.CIELabColor.from_rgb(*organ.rgb),
    )
