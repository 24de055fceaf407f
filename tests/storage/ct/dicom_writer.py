"""Writes synthetic CT series and structure sets with pydicom."""

import hashlib
from pathlib import Path

import numpy as np
from pydicom import Dataset, dcmread, uid
from pydicom.dataset import FileMetaDataset

PATIENT_NAME = "Zaphod^Beeblebrox"


def write_series(directory, voxels, affine, *, positions=None, prefix="", edit=None):
    """Write int16 `voxels` (z, y, x) as one file a slice, and return the paths in that order.

    `affine` maps an index (z, y, x, 1) to LPS mm. `positions` replaces the slices' positions,
    and `edit(dataset, index)` may change each slice before it is saved.
    """
    directory, affine = Path(directory), np.asarray(affine, float)
    directory.mkdir(parents=True, exist_ok=True)
    spacing = np.linalg.norm(affine[:3, :3], axis=0)
    directions = affine[:3, :3] / spacing
    digest = hashlib.sha1(voxels[len(voxels) // 2].tobytes() + affine.tobytes()).hexdigest()
    series = uid.generate_uid(entropy_srcs=[digest, prefix])
    paths = []
    for index, plane in enumerate(voxels):
        position = (affine @ [index, 0, 0, 1])[:3] if positions is None else positions[index]
        dataset = Dataset()
        dataset.file_meta = FileMetaDataset()
        dataset.file_meta.TransferSyntaxUID = uid.ExplicitVRLittleEndian
        dataset.SOPClassUID = uid.CTImageStorage
        dataset.SOPInstanceUID = uid.generate_uid(entropy_srcs=[series, str(index)])
        dataset.StudyInstanceUID = uid.generate_uid(entropy_srcs=[digest])
        dataset.SeriesInstanceUID = series
        dataset.FrameOfReferenceUID = uid.generate_uid(entropy_srcs=[digest, "frame"])
        dataset.SeriesNumber = 2
        dataset.InstanceNumber = index + 1
        dataset.PatientName = PATIENT_NAME
        dataset.Modality = "CT"
        dataset.ImageType = ["ORIGINAL", "PRIMARY", "AXIAL"]
        dataset.ImagePositionPatient = _decimals(position)
        dataset.ImageOrientationPatient = _decimals([*directions[:, 2], *directions[:, 1]])
        dataset.PixelSpacing = _decimals(spacing[1:])
        dataset.SliceThickness = _decimals(spacing)[0]
        dataset.RescaleSlope, dataset.RescaleIntercept = 1, -1024
        stored = (plane.astype(np.int32) + 1024).clip(max=32767).astype(np.int16)
        dataset.set_pixel_data(stored, "MONOCHROME2", 16, generate_instance_uid=False)
        if edit:
            edit(dataset, index)
        paths.append(directory / f"{prefix}{index:04}.dcm")
        dataset.save_as(paths[-1], enforce_file_format=True)
    return paths


def write_rtstruct(path, structures, frame_of_reference=None, types=None, edit=None):
    """`structures` maps each name to its contours, which are lists of points in LPS mm.

    `edit(dataset)` may change the data set before it is saved.
    """
    dataset = Dataset()
    dataset.file_meta = FileMetaDataset()
    dataset.file_meta.TransferSyntaxUID = uid.ImplicitVRLittleEndian
    dataset.SpecificCharacterSet = "ISO_IR 100"
    dataset.SOPClassUID, dataset.Modality = uid.RTStructureSetStorage, "RTSTRUCT"
    dataset.SOPInstanceUID = dataset.SeriesInstanceUID = uid.generate_uid(entropy_srcs=["rt"])
    dataset.PatientName = PATIENT_NAME
    dataset.StructureSetROISequence, dataset.ROIContourSequence = [], []
    dataset.RTROIObservationsSequence = []
    for number, (name, contours) in enumerate(structures.items(), 11):
        dataset.StructureSetROISequence.append(
            make_item(
                ROINumber=number, ROIName=name, ReferencedFrameOfReferenceUID=frame_of_reference
            )
        )
        items = [
            make_item(
                ContourGeometricType="CLOSED_PLANAR" if len(points) > 1 else "POINT",
                NumberOfContourPoints=len(points),
                ContourData=_decimals(np.ravel(points)),
            )
            for points in contours
        ]
        dataset.ROIContourSequence.insert(
            0, make_item(ReferencedROINumber=number, ContourSequence=items)
        )
        kind = (types or {}).get(name, "ORGAN")
        dataset.RTROIObservationsSequence.append(
            make_item(ReferencedROINumber=number, RTROIInterpretedType=kind)
        )
    if edit:
        edit(dataset)
    path.parent.mkdir(parents=True, exist_ok=True)
    dataset.save_as(path, enforce_file_format=True)
    return path


def write_seg(path, slices, pixels, names, kind="BINARY", **options):
    """A DICOM-SEG by highdicom, on the slices that `write_series` wrote."""
    import highdicom
    from pydicom.sr.codedict import codes

    sources = list(map(dcmread, slices))
    for source in sources:
        for keyword in [
            "PatientID",
            "PatientBirthDate",
            "PatientSex",
            "AccessionNumber",
            "StudyID",
        ]:
            source.setdefault(keyword, "")
        source.StudyDate = source.StudyTime = ""
    segments = [
        highdicom.seg.SegmentDescription(number, name, codes.SCT.Organ, codes.SCT.Organ, "MANUAL")
        for number, name in enumerate(names, 1)
    ]
    numbers = uid.generate_uid(), 1, uid.generate_uid(), 1
    path.parent.mkdir(parents=True, exist_ok=True)
    highdicom.seg.Segmentation(
        sources, pixels, kind, segments, *numbers, "a", "b", "c", "d", **options
    ).save_as(path)
    return path


def make_item(**elements):
    item = Dataset()
    item.update(elements)
    return item


def make_code(code, **elements):
    """Return a code sequence item for a pydicom `Code`."""
    scheme = {"CodingSchemeDesignator": code.scheme_designator}
    return make_item(CodeValue=code.value, CodeMeaning=code.meaning, **scheme, **elements)


def _decimals(numbers):
    return [f"{number:.9g}" for number in numbers]
