"""Groups CT cases by patient, from the `group` column and from DICOM headers.

PatientID and UIDs exist only inside this module. Groups are named after cases, because a hash of a
short id can be reversed by enumeration.
"""

import re
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from voxmill.errors import InputError
from voxmill.storage.ct.cases import Case
from voxmill.storage.ct.images import file_types
from voxmill.storage.ct.images.readers import list_volume_files
from voxmill.storage.filesystem import has_suffix, translate_read_errors
from voxmill.storage.identifiers import compute_linked_groups, get_id_key
from voxmill.storage.tables.cells import is_missing

_PLACEHOLDER_ID = re.compile(r"anon(ymous|ymi[sz]ed)?|de-?identified|unknown|removed|no.?id")


class _DicomIds(NamedTuple):
    patient: str | None = None
    study: str | None = None
    is_readable: bool = True


def group_by_patient(cases: Sequence[Case]) -> tuple[list[Case], bool]:
    """Give equal `group` to cases that share a group, a PatientID, a study or an image path.

    Also returns whether every case's patient is known: all have a group, or all have a PatientID.
    """
    headers = list(map(_read_dicom_ids, cases))
    patients = _drop_if_constant([header.patient for header in headers], headers)
    studies = _drop_if_constant([header.study for header in headers], headers)
    # Anonymisers reuse study UIDs across patients, so a study only stands in for a missing id.
    studies = [None if patient else study for patient, study in zip(patients, studies, strict=True)]
    groups = [get_id_key(case.group or "") or None for case in cases]
    roots = compute_linked_groups(
        groups, patients, studies, [str(case.image.resolve()) for case in cases]
    )

    names = {root: case.group for root, case in zip(roots, cases, strict=True) if case.group}
    sizes = Counter(roots)
    grouped = [
        replace(case, group=names.get(root, str(cases[root].image) if sizes[root] > 1 else None))
        for root, case in zip(roots, cases, strict=True)
    ]
    have_ids = all(p for p, header in zip(patients, headers, strict=True) if header.is_readable)
    return grouped, have_ids or not any(is_missing(group or "") for group in groups)


def _drop_if_constant(ids: list[str | None], headers: Sequence[_DicomIds]) -> list[str | None]:
    """An id that all readable cases share is an anonymiser's constant."""
    distinct = {value for value, header in zip(ids, headers, strict=True) if header.is_readable}
    return ids if len(distinct) > 1 else [None] * len(ids)


def _read_dicom_ids(case: Case) -> _DicomIds:
    """Read the ids of the scan or, if that was converted from DICOM, of its DICOM label file."""
    with suppress(InputError), translate_read_errors(case.image):
        if not has_suffix(case.image, file_types.VOLUME_SUFFIXES):
            return _read_file_ids(_find_slice_file(case))
        if case.structures and case.labels and file_types.is_dicom(case.labels):
            return _read_file_ids(case.labels)
        return _DicomIds()
    # The case fails with the same error when it is loaded.
    return _DicomIds(is_readable=False)


def _find_slice_file(case: Case) -> Path:
    from voxmill.storage.ct.images.dicom_series import read_ordered_slices
    from voxmill.storage.ct.images.dicom_slices import read_slices

    files = list_volume_files(case.image)
    if case.read_options.series:
        return read_ordered_slices(case.image, files, case.read_options)[0].pixels.path
    return next(filter(read_slices, files), files[0])


def _read_file_ids(file: Path) -> _DicomIds:
    from voxmill.storage.ct.images.dicom_headers import open_header

    with open_header(file, ["PatientID", "StudyInstanceUID"]) as header:
        patient = get_id_key(str(header.get("PatientID") or ""))
        study = str(header.get("StudyInstanceUID") or "")
    is_blank = is_missing(patient) or _PLACEHOLDER_ID.fullmatch(patient)
    return _DicomIds(None if is_blank else patient, study or None)
