import json
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.storage.ct.dicom_writer import write_rtstruct
from voxmill.errors import InputError
from voxmill.storage.ct.cases import Case
from voxmill.storage.ct.datasets import read_datasets
from voxmill.storage.ct.images.volume import ReadOptions
from voxmill.storage.ct.inputs import find_scans

LABELS = {"background": 0, "liver": 1, "left kidney": 2}


def write_dataset(directory, files="", labels=None, table=None):
    directory.mkdir(exist_ok=True)
    for name in files.split():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).touch()
    if labels is not None:
        (directory / "dataset.json").write_text(json.dumps({"labels": labels}))
    if table is not None:
        (directory / "cases.csv").write_text(table)
    return directory


def test_real_data_sets_together(data):
    dataset = read_datasets([data / "ct/head-neck", data / "ct/head-neck-partial"])
    cases = {case.name: case for case in dataset.cases}
    assert len(cases) == 55
    assert (len(dataset.label_names), dataset.label_names[7]) == (7, "mandible")
    assert cases["pt_004"].labels == data / "ct/head-neck/labelsTr/pt_004.nii.gz"
    assert cases["pt_116"].not_contoured == {3, 5, 7}
    assert all(case.image.is_file() and case.labels.is_file() for case in dataset.cases)


def test_decathlon_layout(tmp_path):
    files = (
        "imagesTr/a.nii.gz imagesTr/._a.nii.gz imagesTr/b.nii.gz labelsTr/a.nii.gz imagesTs/c.nii"
    )
    dataset = read_datasets([write_dataset(tmp_path, files, {"0": "background", "1": "spleen"})])
    assert dataset.cases == [
        Case(name, tmp_path / f"imagesTr/{name}.nii.gz", tmp_path / f"labelsTr/{name}.nii.gz")
        for name in "ab"
    ]
    assert (dataset.label_names, dataset.splits) == ({1: "spleen"}, None)


def test_nnunet_ignore_label_is_not_an_organ(tmp_path):
    write_dataset(tmp_path, "imagesTr/a_0000.mha labelsTr/a.mha", LABELS | {"ignore": 3})
    assert read_datasets([tmp_path]).label_names == {1: "liver", 2: "left kidney"}


def test_na_in_series_and_not_contoured_is_missing(tmp_path):
    table = '"","image","labels","case","series","not_contoured"\n"1","a.nii","b.nii",NA,NA,NA\n'
    (case,) = read_datasets([write_dataset(tmp_path, labels=LABELS, table=table)]).cases
    assert (case.name, case.read_options, case.not_contoured) == ("NA", ReadOptions(), frozenset())


def test_splits(tmp_path):
    write_dataset(tmp_path, "imagesTr/a_0000.mha imagesTr/b_0000.mha labelsTr/a.mha labelsTr/b.mha")
    (tmp_path / "splits_final.json").write_text('[{"train": ["a"], "val": ["b"]}]')
    assert read_datasets([tmp_path]).splits == [(["a"], ["b"])]
    (tmp_path / "splits_final.json").write_text('[{"train": ["a"], "val": ["z"]}]')
    with pytest.raises(InputError, match="names z, which is not in the data set"):
        read_datasets([tmp_path])


def test_a_table_with_every_column(tmp_path):
    table = 'case,image,labels,group,not_contoured\n007,a.nii,b.nii,NA,"Left Kidney, 1"\n'
    assert read_datasets([write_dataset(tmp_path, labels=LABELS, table=table)]).cases == [
        Case("007", tmp_path / "a.nii", tmp_path / "b.nii", "NA", frozenset({1, 2}))
    ]


def test_an_organ_that_one_data_set_lacks_is_unknown_there(tmp_path):
    table = "image,labels\nct.nii,seg.nii\n"
    north = write_dataset(tmp_path / "north", labels=LABELS, table=table)
    south = write_dataset(tmp_path / "south", labels={"Liver": 1}, table=table)
    cases = read_datasets([north, south]).cases
    assert {case.name: case.not_contoured for case in cases} == {"north_ct": set(), "south_ct": {2}}


@pytest.mark.parametrize(
    ("labels", "cause"),
    [({"spleen": 1}, "label 1 is both liver and spleen"), ({"liver": 3}, "both label 1 and 3")],
)
def test_data_sets_that_disagree(tmp_path, labels, cause):
    table = "image,labels\nct.nii,seg.nii\n"
    first = write_dataset(tmp_path / "first", labels=LABELS, table=table)
    with pytest.raises(InputError, match=f"second: .*{cause}"):
        read_datasets([first, write_dataset(tmp_path / "second", labels=labels, table=table)])


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ({}, "not a data set"),
        ({"files": "imagesTr/a_0000.nii"}, "labelsTr has no volumes"),
        ({"files": "imagesTr/a_0000.nii imagesTr/a_0001.nii labelsTr/a.nii"}, "second channel"),
        ({"table": "image,labels\n"}, "lists no cases"),
        ({"table": "image,labels\na,\n"}, "row 2: the labels cell is empty"),
        ({"table": "image,labels\na,b\na,c\n"}, "listed twice"),
        ({"table": "case,image,labels\nx,a,b\nx,c,d\n"}, "row 3: case x is already in row 2"),
        ({"table": "image,labels,not_contoured\na,b,lung\n", "labels": LABELS}, "row 2: .*'lung'"),
        ({"table": "image,labels\na,b\n", "labels": {"whole": [1, 2]}}, "one whole-number id"),
    ],
)
def test_refusals(tmp_path, content, cause):
    with pytest.raises(InputError, match=cause):
        read_datasets([write_dataset(tmp_path, **content)])


def get_ids_by_case(dataset):
    return {case.name: dict(case.structures.ids) for case in dataset.cases}


def test_totalsegmentator_layout(tmp_path):
    files = "s1/ct.nii.gz s1/segmentations/rib_10.nii.gz s1/segmentations/rib_2.nii.gz "
    files += "s2/ct.nii.gz s2/segmentations/rib_10.nii.gz s3/ct.nii.gz notes/a.txt"
    (write_dataset(tmp_path, files) / "meta.csv").write_text("image_id;age;split\ns1;60;train\n")
    dataset = read_datasets([tmp_path])
    assert dataset.label_names == {1: "rib_2", 2: "rib_10"}
    assert get_ids_by_case(dataset) == {
        "s1": {"rib_2": 1, "rib_10": 2},
        "s2": {"rib_10": 2},
        "s3": {},
    }
    assert [case.name for case in read_datasets([tmp_path / "s2"]).cases] == ["s2"]


def test_structures_are_matched_by_name_and_targets_need_naming(tmp_path):
    write_rtstruct(
        tmp_path / "a.dcm",
        dict.fromkeys(["Lung_L", "\u00d6sophagus", "PTV"], ()),
        None,
        {"PTV": "PTV"},
    )
    write_rtstruct(tmp_path / "b.dcm", dict.fromkeys(["Eso_old", "left lung"], ()))
    write_dataset(tmp_path, table="image,labels,not_contoured\na,a.dcm,\nb,b.dcm,O\u0308SOPHAGUS\n")
    dataset = read_datasets([tmp_path])
    assert dataset.label_names == {1: "Eso_old", 2: "Lung_L", 3: "\u00d6sophagus"}
    assert get_ids_by_case(dataset)["b"] == {"Eso_old": 1, "left lung": 2}
    assert (dataset.excluded_structures, dataset.cases[1].not_contoured) == (["PTV"], {3})

    fields = {"labels": {"\u00f6sophagus": 7, "ptv": 9}, "aliases": {"\u00d6sophagus": "eso*"}}
    (tmp_path / "dataset.json").write_text(json.dumps(fields))
    expected = {"a": {"\u00d6sophagus": 7, "PTV": 9}, "b": {"Eso_old": 7}}
    assert get_ids_by_case(read_datasets([tmp_path])) == expected
    fields["aliases"]["ptv"] = ["*old"]
    (tmp_path / "dataset.json").write_text(json.dumps(fields))
    with pytest.raises(InputError, match="Eso_old matches both"):
        read_datasets([tmp_path])


def test_names_without_a_description_take_another_data_sets_ids(tmp_path):
    maps = write_dataset(tmp_path / "maps", labels=LABELS, table="image,labels\nct.nii,seg.nii\n")
    masks = write_dataset(
        tmp_path / "s1", "ct.nii.gz segmentations/Kidney_L.nii segmentations/aorta.nii"
    )
    dataset = read_datasets([masks, maps])
    assert dataset.label_names == {1: "liver", 2: "left kidney", 3: "aorta"}
    assert dict(dataset.cases[0].structures.ids) == {"Kidney_L": 2, "aorta": 3}
    assert (dataset.cases[1].structures, dataset.cases[1].not_contoured) == (None, {3})


def test_slicer_files_keep_their_numbers(data, tmp_path):
    named = data / "ct/formats/slicer/Segmentation.seg.nrrd"
    write_dataset(tmp_path, "imagesTr/a_0000.nrrd labelsTr/.keep")
    (tmp_path / "labelsTr/a.seg.nrrd").write_bytes(named.read_bytes())
    assert read_datasets([tmp_path]).label_names[5] == "right lung"
    unnamed = re.sub(rb"(Segment(\d)_Name:=).*", rb"\1Segment_\2", named.read_bytes())
    (tmp_path / "labelsTr/a.seg.nrrd").write_bytes(unnamed)
    assert read_datasets([write_dataset(tmp_path, labels=LABELS)]).cases[0].structures is None


def test_nnunet_regions_channels_and_similarly_named_files(tmp_path):
    write_dataset(
        tmp_path, "imagesTr/a_0000.nii.gz imagesTr/a_0001.nii.gz labelsTr/a.nii labelsTr/a.nii.gz"
    )
    fields = {
        "channel_names": {"0": "SUV", "1": "CT"},
        "labels": {"background": 0, "kidney": [1, 2, 3], "masses": [2, 3], "tumor": 2},
        "regions_class_order": [1, 3, 2],
    }
    (tmp_path / "dataset.json").write_text(json.dumps(fields))
    dataset = read_datasets([tmp_path])
    assert dataset.label_names == {
        1: "kidney_without_masses",
        2: "tumor",
        3: "masses_without_tumor",
    }
    image = tmp_path / "imagesTr/a_0001.nii.gz"
    assert dataset.cases == [Case("a", image, tmp_path / "labelsTr/a.nii.gz")]
    assert find_scans([tmp_path]) == [Case("a", image)]


def test_a_numbered_case_without_labels_is_not_a_second_channel(tmp_path):
    write_dataset(tmp_path, "imagesTr/amos_0001.nii imagesTr/amos_0004.nii labelsTr/amos_0001.nii")
    assert [case.name for case in read_datasets([tmp_path]).cases] == ["amos_0001", "amos_0004"]


def test_row_series_overrides_the_option_and_one_directory_is_one_patient(tmp_path):
    table = "image,labels,series,group\np,a.nii,3,\np,b.nii,4.0,\nq,c.nii,,P1\nr,d.nii,,p1\n"
    cases = read_datasets([write_dataset(tmp_path, table=table)], series=7, allow_gaps=True).cases
    expected = {"p_3": "3", "p_4": "4", "q": "7", "r": "7"}
    assert {c.name: c.read_options for c in cases} == {
        n: ReadOptions(s, True) for n, s in expected.items()
    }
    assert None is not cases[0].group == cases[1].group != cases[2].group == cases[3].group
    assert [case.name for case in find_scans([tmp_path])] == list(expected)


json_values = st.recursive(
    st.none() | st.integers(-1, 70_000) | st.floats() | st.sampled_from(["a", "1", "²", "", "CT"]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from("ab01²"), inner),
    max_leaves=6,
)


def test_any_description_gives_usable_ids_or_a_message(tmp_path):
    write_dataset(tmp_path, "imagesTr/a_0000.nii labelsTr/a.nii")
    others = dict.fromkeys(["aliases", "regions_class_order", "channel_names"], json_values)
    labels = st.dictionaries(st.sampled_from("ab01²"), json_values | st.integers(0, 3), max_size=2)

    @settings(max_examples=100)
    @given(st.fixed_dictionaries({"labels": labels}, optional=others))
    def check(fields):
        (tmp_path / "dataset.json").write_text(json.dumps(fields))
        try:
            assert all(0 < label < 2**16 for label in read_datasets([tmp_path]).label_names)
        except InputError as error:
            assert str(tmp_path) in error.path

    check()
