import shutil

import numpy as np
import pytest

from tests.storage.ct.dicom_writer import write_series
from voxmill.errors import InputError
from voxmill.storage.ct.cases import Case
from voxmill.storage.ct.images.readers import open_volume
from voxmill.storage.ct.inputs import find_scans

VOXELS = np.arange(24, dtype=np.int16).reshape(4, 2, 3)
AFFINE = np.eye(4)[:, [2, 1, 0, 3]]


def touch(directory, names):
    for name in names.split():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).touch()


def list_cases(root, *inputs):
    cases = find_scans([root / name for name in inputs])
    return {case.name: case.image.relative_to(root).as_posix() for case in cases}


@pytest.mark.parametrize(
    ("name", "count", "first"),
    [
        ("head-neck", 40, "pt_004"),
        ("head-neck-partial", 15, "pt_001"),
        ("head-neck-partial/cases.csv", 15, "pt_001"),
        ("lung-dicom", 1, "lung-dicom"),
        ("lung-dicom/ct", 1, "ct"),
        ("chest", 2, "cxr"),
    ],
)
def test_real_inputs(data, name, count, first):
    cases = find_scans([data / "ct" / name])
    assert (len(cases), cases[0].name) == (count, first)
    assert not any("labels" in case.image.parent.name for case in cases)


def test_directory_of_cases(tmp_path):
    touch(tmp_path, "a.nii.gz ._a.nii.gz b.mhd b.raw b.seg.nrrd notes.csv labels/a.nii.gz")
    touch(tmp_path, "p3/ct.nrrd p4/ct.nrrd s01/ct.nii.gz s01/segmentations/liver.nii.gz")
    write_series(tmp_path / "p1", VOXELS, AFFINE)
    write_series(tmp_path / "p2/study/series", VOXELS + 1, AFFINE)
    assert list_cases(tmp_path, ".", "a.nii.gz") == {
        "a": "a.nii.gz",
        "b": "b.mhd",
        "p1": "p1",
        "p2": "p2",
        "p3_ct": "p3/ct.nrrd",
        "p4_ct": "p4/ct.nrrd",
        "s01": "s01/ct.nii.gz",
    }


def test_parts_of_a_series_are_one_case_but_copies_are_two(tmp_path):
    paths = write_series(tmp_path / "parts/a", VOXELS, AFFINE)
    for name in "ab":
        shutil.copytree(tmp_path / "parts/a", tmp_path / "copies" / name)
    (tmp_path / "parts/b").mkdir()
    for path in paths[2:]:
        shutil.move(path, tmp_path / "parts/b")
    assert list_cases(tmp_path, "parts", "copies") == {
        "parts": "parts",
        "a": "copies/a",
        "b": "copies/b",
    }


def test_series_option_makes_each_study_one_case(tmp_path):
    for patient in 1, 2:
        for kernel in "soft", "bone":
            directory = tmp_path / f"p{patient}/study/{kernel}"
            write_series(directory, VOXELS + patient, AFFINE, prefix=kernel)
    assert len(find_scans([tmp_path])) == 4
    cases = find_scans([tmp_path], series=2)
    assert [(case.name, case.image) for case in cases] == [(n, tmp_path / n) for n in ("p1", "p2")]


def test_series_of_one_patient_in_subdirectories_are_listed(tmp_path):
    for number in 2, 3:
        write_series(
            tmp_path / f"p/DICOM/se{number}",
            VOXELS,
            AFFINE,
            prefix=str(number),
            edit=lambda dataset, _, number=number: dataset.update({"SeriesNumber": number}),
        )
    touch(tmp_path, "p/viewer/start.exe")
    assert list_cases(tmp_path, "p") == {"p": "p"}
    with pytest.raises(InputError, match=r"series 2, .*series 3, .*--series"):
        open_volume(tmp_path / "p")
    assert list(list_cases(tmp_path, "p/DICOM/se2", "p/DICOM/se3")) == ["se2", "se3"]

    touch(tmp_path, "p/DICOM/out/a.nii.gz")
    (case,) = find_scans(
        [tmp_path / "p/DICOM"], output_directory=tmp_path / "p/DICOM/out", series=3
    )
    assert case.image == tmp_path / "p/DICOM"
    (tmp_path / "p/cases.csv").write_text("image\nDICOM/se2\nDICOM/se3\n")
    assert list(list_cases(tmp_path, "p")) == ["se2", "se3"]


def test_patients_with_one_anonymised_study_stay_cases(tmp_path):
    for name in "ab":
        write_series(tmp_path / name, VOXELS, AFFINE, prefix=name)
    assert list(list_cases(tmp_path, ".")) == ["a", "b"]


def test_inputs_that_will_fail_are_still_cases(tmp_path):
    (tmp_path / "empty").mkdir()
    assert list(list_cases(tmp_path, "gone.nii.gz", "gone.csv", "empty")) == [
        "gone",
        "gone.csv",
        "empty",
    ]


def test_symlink_to_an_ancestor_is_not_followed(tmp_path):
    touch(tmp_path, "p/a.nii")
    (tmp_path / "p/up").symlink_to(tmp_path)
    assert list_cases(tmp_path, ".") == {"a": "p/a.nii"}


def test_table_needs_no_labels_and_case_names_are_sanitized(tmp_path):
    (tmp_path / "t.csv").write_text("image,case\na.nii,../../x\nb.nii,\n")
    assert find_scans([tmp_path / "t.csv"]) == [
        Case("_.._x", tmp_path / "a.nii"),
        Case("b", tmp_path / "b.nii"),
    ]
