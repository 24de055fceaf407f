"""Normalisation of ids, and grouping of CT cases by patient."""

import json
import pickle
from operator import methodcaller

import numpy as np
import pytest

from tests.storage.ct.dicom_writer import write_rtstruct, write_series
from voxmill.jobs.folds import describe_holdout
from voxmill.storage.audio.datasets import find_recordings
from voxmill.storage.ct.datasets import read_datasets
from voxmill.storage.identifiers import get_id_key

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

AFFINE = np.eye(4)[:, [2, 1, 0, 3]]
SPELLINGS = [
    "Zo\u00e9 p-1",
    "Zoe\u0301\u00a0p-1",
    "ZO\u00c9  P\u20111",
    "\u200bZo\u00e9\u3000p-\uff11\u200e",
    "Zo\u00ad\u00e9\u202fp\u20131",
]


def write_table(directory, header, rows):
    directory.mkdir(exist_ok=True)
    (directory / "cases.csv").write_text("\n".join([header, *rows]))
    return directory / "cases.csv"


def write_scan(directory, seed, **elements):
    voxels = np.full((2, 2, 2), seed, np.int16)
    write_series(directory, voxels, AFFINE, edit=lambda dataset, _: dataset.update(elements))


def get_partition(dataset):
    groups = [case.group or case.name for case in dataset.cases]
    return [groups.index(group) for group in groups]


def test_spellings_of_an_id_have_one_key():
    assert set(map(get_id_key, SPELLINGS)) == {"zo\u00e9 p-1"}
    assert len(set(map(get_id_key, ["p1", "p 1", "p01", "p-1", "\u00e9", "e"]))) == 6


def test_spellings_of_a_group_are_one_group_across_data_sets(tmp_path):
    tables = [
        write_table(tmp_path / str(index), "image,labels,group", [f"a.nii,b.nii,{group}"])
        for index, group in enumerate([*SPELLINGS, "other"])
    ]
    dataset = read_datasets(tables)
    assert get_partition(dataset) == [0, 0, 0, 0, 0, 5]
    assert dataset.patients_known


def test_spellings_of_a_user_are_one_user(tmp_path):
    rows = [f"{index}.wav,{user}" for index, user in enumerate(SPELLINGS)]
    recordings = find_recordings([write_table(tmp_path, "file,user", rows)])
    assert [recording.user for recording in recordings] == ["zo\u00e9 p-1"] * 5


def test_splits_match_normalized_case_names(tmp_path):
    table = write_table(tmp_path, "image,labels,case", ["a.nii,b.nii,p\u00a01", "c.nii,d.nii,q"])
    (tmp_path / "splits_final.json").write_text(json.dumps([{"train": ["p  1"], "val": ["q"]}]))
    assert read_datasets([table]).splits == [(["p 1"], ["q"])]


@pytest.mark.parametrize(
    ("patient_ids", "groups", "expected", "expected_known"),
    [
        (["ID-1", "id-1 ", "ID-2", "ID-3"], "    ", [0, 0, 2, 3], True),
        (["ID-1"] * 4, "    ", [0, 1, 2, 3], False),
        ([""] * 4, "    ", [0, 1, 2, 3], False),
        (["", "ID-1", "", "ID-1"], "    ", [0, 1, 2, 1], False),
        (["Anonymous", "Anonymous", "ID-1", "ID-2"], "    ", [0, 1, 2, 3], False),
        (["ID-1", "ID-1", "ID-2", "ID-3"], "abbc", [0, 0, 0, 3], True),
        ([""] * 4, "aa b", [0, 0, 2, 3], False),
    ],
)
def test_patient_id_groups_cases(tmp_path, patient_ids, groups, expected, expected_known):
    for index, patient_id in enumerate(patient_ids):
        write_scan(tmp_path / str(index), index, PatientID=patient_id)
    rows = [f"{index},labels.nii,{group}" for index, group in enumerate(groups)]
    dataset = read_datasets([write_table(tmp_path, "image,labels,group", rows)])
    assert (get_partition(dataset), dataset.patients_known) == (expected, expected_known)


def test_unreadable_case_does_not_make_a_constant_id_informative(tmp_path):
    for index in range(2):
        write_scan(tmp_path / str(index), index, PatientID="ID-1")
    table = write_table(tmp_path, "image,labels", [f"{index},labels.nii" for index in range(3)])
    assert get_partition(read_datasets([table])) == [0, 1, 2]


def test_data_set_does_not_depend_on_the_value_of_a_patient_id(tmp_path):
    table = write_table(tmp_path, "image,labels", [f"{index},labels.nii" for index in range(3)])
    pickles = []
    for patient_ids in ["7", "7", "8"], ["41", "41", "5"]:
        for index, patient_id in enumerate(patient_ids):
            write_scan(tmp_path / str(index), index, PatientID=patient_id)
        pickles.append(pickle.dumps(read_datasets([table])))
    assert pickles[0] == pickles[1]


def test_patient_id_is_that_of_the_selected_series(tmp_path):
    write_scan(tmp_path / "mixed/a", 0, PatientID="A", SeriesNumber=1)
    write_scan(tmp_path / "mixed/b", 1, PatientID="B", SeriesNumber=2)
    write_scan(tmp_path / "a", 2, PatientID="A")
    write_scan(tmp_path / "b", 3, PatientID="B")
    table = write_table(tmp_path, "image,labels,series", ["mixed,x.nii,2", "a,x.nii,", "b,x.nii,"])
    assert get_partition(read_datasets([table])) == [0, 1, 0]


def test_study_groups_cases_without_a_patient_id(tmp_path):
    for index, study_uid in enumerate(["1.2", "1.3", "1.2"]):
        write_scan(tmp_path / str(index), index, StudyInstanceUID=study_uid)
    table = write_table(tmp_path, "image,labels", [f"{index},x.nii" for index in range(3)])
    dataset = read_datasets([table])
    assert (get_partition(dataset), dataset.patients_known) == ([0, 1, 0], False)


def test_converted_scans_take_the_patient_id_of_their_structure_set(tmp_path):
    for index, patient_id in enumerate("ABA"):
        edit = methodcaller("update", {"PatientID": patient_id})
        write_rtstruct(tmp_path / f"{index}.dcm", {"liver": []}, edit=edit)
    table = write_table(tmp_path, "image,labels", [f"{i}.nii,{i}.dcm" for i in range(3)])
    assert get_partition(read_datasets([table])) == [0, 1, 0]


def test_holdout_claims_an_unseen_patient_only_if_patients_are_known():
    assert describe_holdout("scan", patients_known=True) == "never saw that patient"
    assert "never saw that patient" not in describe_holdout("scan", patients_known=False)
