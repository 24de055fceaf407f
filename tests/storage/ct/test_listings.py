"""What dataset.json lists, and the notes on files that a CT job does not read."""

import json

import numpy as np
import pytest

from tests.jobs.files import write_image
from tests.storage.ct.dicom_writer import write_series
from tests.storage.ct.test_inputs import AFFINE, VOXELS, touch
from voxmill.errors import InputError
from voxmill.storage.ct.datasets import read_datasets
from voxmill.storage.ct.images.readers import open_volume
from voxmill.storage.ct.inputs import find_scans
from voxmill.storage.notes import call_collecting_notes

LABELS = {"background": 0, "liver": 1}


def read_described(directory, files, **fields):
    """Return the data set and the text of its notes."""
    touch(directory, files)
    (directory / "dataset.json").write_text(json.dumps({"labels": LABELS} | fields))
    dataset, notes = call_collecting_notes(read_datasets, [directory])
    return dataset, "\n".join(map(str, notes))


def list_files(dataset, directory):
    return {
        case.name: [path.relative_to(directory).as_posix() for path in (case.image, case.labels)]
        for case in dataset.cases
    }


@pytest.mark.parametrize(
    ("image", "fields"),
    [
        ("imagesTr/a.nii", {"training": [{"image": "./imagesTr/a.nii", "label": "./new/x.nii"}]}),
        ("scans/a.nii", {"training": [{"image": ["scans\\a.nii"], "label": "new\\x.nii"}]}),
        (
            "imagesTr/a_0000.nii",
            {"training": [{"image": "imagesTr/a.nii.gz", "label": "new/x.nii"}]},
        ),
        ("scans/7.nii", {"dataset": {"a": {"images": ["scans/7.nii"], "label": "new/x.nii"}}}),
        (
            "imagesTr/a_0001.nii",
            {
                "modality": {"0": "PET", "1": "CT"},
                "training": [{"image": "imagesTr/a.nii", "label": "new/x.nii"}],
            },
        ),
    ],
)
def test_listed_cases_replace_the_directory_layout(tmp_path, image, fields):
    unlisted = image.replace(".nii", "b.nii")
    dataset, notes = read_described(
        tmp_path, f"{image} {unlisted} labelsTr/a.nii new/x.nii", **fields
    )
    assert list_files(dataset, tmp_path) == {"a": [image, "new/x.nii"]}
    assert "2 file(s) are skipped" in notes and unlisted in notes and "labelsTr/a.nii" in notes


def test_file_ending_selects_among_files_of_one_case(tmp_path):
    files = "imagesTr/a_0000.mha imagesTr/a_0000.nii labelsTr/a.mha labelsTr/a.nii labelsTr/b.mha"
    dataset, notes = read_described(tmp_path, files, file_ending=".mha", align_labels="index")
    assert list_files(dataset, tmp_path) == {"a": ["imagesTr/a_0000.mha", "labelsTr/a.mha"]}
    assert "imagesTr/a_0000.nii, labelsTr/a.nii, labelsTr/b.mha" in notes
    assert dataset.cases[0].read_options.align_labels == "index"


@pytest.mark.parametrize(
    ("regions", "expected"),
    [
        (
            {"kidney": [1, 2, 3], "mass": [2, 3], "tumour": 2},
            ["kidney_without_mass", "tumour", "mass_without_tumour"],
        ),
        (
            {"liver": [1, 2, 3], "cyst": [2], "vessel": 3},
            ["liver_without_cyst_and_vessel", "cyst", "vessel"],
        ),
        ({"lung": [1, 2, 3], "nodule": 3}, ["lung_part_1", "lung_part_2", "nodule"]),
    ],
)
def test_part_of_a_region_is_not_named_as_the_whole(tmp_path, regions, expected):
    fields = {"labels": regions, "regions_class_order": list(range(1, len(regions) + 1))}
    dataset, _ = read_described(tmp_path, "imagesTr/a_0000.nii labelsTr/a.nii", **fields)
    assert dataset.label_names == dict(enumerate(expected, 1))


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"labels": {"liver": 0, "Background": 1}}, "the background must be 0"),
        ({"training": [{"image": "imagesTr/a_0000.nii"}]}, 'expected "training"'),
        ({"channel_names": {"0": "PET", "1": "MR"}}, "second channel"),
        ({"spacing_mm": [1, 2]}, "spacing_mm: expected 1 or 3"),
    ],
)
def test_ambiguous_description_is_refused(tmp_path, fields, cause):
    with pytest.raises(InputError, match=cause):
        read_described(tmp_path, "imagesTr/a_0000.nii labelsTr/a.nii", **fields)


def test_unreadable_mask_format_is_reported(tmp_path):
    files = "s1/ct.nii.gz s1/segmentations/liver.nii s1/segmentations/spleen.stl s2/CT.nii"
    assert "s1/segmentations/spleen.stl, s2/CT.nii." in read_described(tmp_path, files)[1]


def test_every_visible_file_of_an_input_directory_is_read_or_reported(tmp_path):
    touch(tmp_path, "a.nii b.hdr b.img c.vtk d.raw e.seg.nrrd .hidden masks/a.nii p/old/f.nii.gz")
    touch(tmp_path, "q/g.nii.bz2 store/voxmill-store.json store/x.nii out/a.nii.gz")
    write_series(tmp_path / "p", VOXELS, AFFINE)
    cases, notes = call_collecting_notes(find_scans, [tmp_path], tmp_path / "out")
    assert [case.name for case in cases] == ["a", "b", "p"]
    assert [note.path for note in notes] == [str(tmp_path / "masks"), str(tmp_path)]
    assert "skipped: c.vtk, d.raw, e.seg.nrrd, p/old/f.nii.gz, q/g.nii.bz2." in notes[1].text


def test_label_map_in_a_directory_of_scans_is_refused_unless_named(tmp_path):
    mask = np.pad(np.full((4, 8, 8), 3, np.uint8), 4)
    write_image(tmp_path / "labels.nii", mask)
    write_image(
        tmp_path / "scan.nii", mask * np.random.default_rng(0).integers(1, 80, mask.shape, "u1")
    )
    labels, scan = find_scans([tmp_path])
    with pytest.raises(InputError, match="is a label map, not a scan"):
        open_volume(labels.image, options=labels.read_options)
    for case in scan, *find_scans([tmp_path, labels.image]):
        assert open_volume(case.image, options=case.read_options).grid.shape == mask.shape


def test_real_label_map_is_distinguished_from_its_scan(data):
    scan, labels = find_scans([data / "ct/chest"])
    assert open_volume(scan.image, options=scan.read_options).grid.shape == (133, 512, 512)
    with pytest.raises(InputError, match="is a label map"):
        open_volume(labels.image, options=labels.read_options)


def test_scan_that_a_directorys_table_omits_is_reported(tmp_path):
    touch(tmp_path, "a.nii a-labels.nii b.nii")
    (tmp_path / "cases.csv").write_text("image,labels\na.nii,a-labels.nii\n")
    for read in find_scans, read_datasets:
        (note,) = call_collecting_notes(read, [tmp_path])[1]
        assert "1 file(s) are skipped: b.nii." in note.text
