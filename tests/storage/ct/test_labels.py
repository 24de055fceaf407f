"""Masks, Slicer segmentations, and the matching of names. DICOM labels have their own file."""

import nibabel
import nrrd
import numpy as np
import pytest
import SimpleITK as sitk
import slicerio
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from tests.jobs.files import write_image
from tests.storage.ct.reading import read_labels
from tests.storage.ct.test_geometry import grids
from voxmill.errors import InputError
from voxmill.storage.ct.images.readers import open_volume, round_to_labels
from voxmill.storage.ct.labels.names import OrganNames, assign_label_ids, get_name_key
from voxmill.storage.ct.labels.readers import list_structure_entries
from voxmill.storage.ct.labels.slicer import Organ, read_segments, write_segments

SHAPE = (5, 6, 7)


def merge_masks(masks):
    """Merge `masks`, keyed by id. The smaller mask wins, and for equal sizes the higher id."""
    labels = np.zeros(next(iter(masks.values())).shape, int)
    for label in sorted(masks, key=lambda label: (-masks[label].sum(), label)):
        labels[masks[label]] = label
    return labels


def test_masks_in_any_format_type_and_axis_order_make_one_map(tmp_path_factory):
    scan = write_image(tmp_path_factory.mktemp("scan") / "ct.nii", np.zeros(SHAPE, np.int16))
    forms = st.tuples(
        arrays(bool, SHAPE),
        st.sampled_from([".nii.gz", ".nii", ".nrrd", ".mhd"]),
        st.sampled_from([np.uint8(1), np.uint8(255), np.int16(-1), np.float32(1)]),
        st.sampled_from(["LPS", "RAS", "IAL"]),
    )

    @given(st.lists(forms, min_size=1, max_size=4))
    def check(masks):
        directory = tmp_path_factory.mktemp("masks")
        for label, (mask, suffix, value, order) in enumerate(masks, 1):
            write_image(directory / f"organ {label}{suffix}", mask * value, order)
        ids = {f"organ {label}": label for label in range(1, len(masks) + 1)}
        expected = merge_masks({label: item[0] for label, item in enumerate(masks, 1)})
        np.testing.assert_array_equal(read_labels(directory, scan, ids), expected)

    check()


def test_cropped_scaled_and_nan_masks_beside_their_scan(tmp_path):
    scan = write_image(tmp_path / "ct.nii.gz", np.arange(210, dtype=np.int16).reshape(SHAPE))
    expected = np.zeros(SHAPE, int)
    expected[1:3, 2:4, 3:5], expected[4, :3], expected[0, 0] = 1, 2, 3
    write_image(tmp_path / "cropped.nrrd", np.ones((2, 2, 2), np.uint8), origin=(9, 6, 4))
    write_image(tmp_path / "nan.mha", np.where(expected == 2, 1, np.nan))
    image = nibabel.Nifti1Image((expected == 3).T * 1.0, nibabel.load(scan).affine, dtype=np.int16)
    image.to_filename(tmp_path / "scaled.nii")
    assert nibabel.load(tmp_path / "scaled.nii").dataobj.slope != 1
    ids = {"cropped": 1, "nan": 2, "scaled": 3}
    assert [entry.name for entry in list_structure_entries(tmp_path, scan)] == list(ids)
    np.testing.assert_array_equal(read_labels(tmp_path, scan, ids), expected)


@pytest.mark.parametrize(
    ("name", "voxels", "origin", "cause"),
    [
        ("b.nii", np.arange(210.0).reshape(SHAPE) / 210, 0, "b.nii: not the mask of one organ"),
        ("b.nii", np.indices(SHAPE, np.uint8)[0], 0, "0 and one other value, got 1 and 4"),
        ("b.nii", np.ones(SHAPE), 900, "b.nii: the labels lie elsewhere"),
        ("a.nii", np.ones(SHAPE), 0, "a.nii and a.nii.gz both have a"),
    ],
)
def test_a_bad_mask_is_named(tmp_path, name, voxels, origin, cause):
    scan = write_image(tmp_path / "masks/a.nii.gz", np.ones(SHAPE, np.uint8))
    scan = write_image(tmp_path / "ct.nii", np.ones(SHAPE, np.uint8))
    write_image(tmp_path / "masks" / name, voxels, origin=(origin, 0, 0))
    with pytest.raises(InputError, match=cause):
        read_labels(tmp_path / "masks", scan, {"a": 1, "b": 2})


@pytest.mark.parametrize("name", ["Segmentation", "SegmentationOverlapping"])
def test_real_slicer_files_read_as_in_slicerio(data, name):
    path, scan = (data / "ct/formats/slicer" / f for f in (f"{name}.seg.nrrd", "CTChest4.nrrd"))
    reference = slicerio.read_segmentation(str(path))
    layers = reference["voxels"].reshape(-1, *reference["voxels"].shape[-3:])
    masks = {
        label: segment["labelValue"] == layers[segment["layer"]].T
        for label, segment in enumerate(reference["segments"], 300)
    }
    ids = {segment["name"]: label for label, segment in enumerate(reference["segments"], 300)}
    assert [entry.name for entry in list_structure_entries(path, scan)] == list(ids)
    np.testing.assert_array_equal(read_labels(path, scan, ids), merge_masks(masks))
    np.testing.assert_array_equal(read_labels(path, scan, {"left lung": 1}), masks[305])


def test_an_old_slicer_file_has_a_layer_for_each_segment(tmp_path):
    masks = np.random.default_rng(0).random((2, *SHAPE)) < [[[[0.6]]], [[[0.2]]]]
    header = {
        "space": "right-anterior-superior",
        "space directions": [[np.nan] * 3, [-3, 0, 0], [0, -3, 0], [0, 0, 4]],
        "kinds": ["list", "domain", "domain", "domain"],
        "space origin": [0, 0, 0],
        "Segment0_Name": "large",
        "Segment1_Name": "small",
    }
    nrrd.write(str(tmp_path / "a.seg.nrrd"), masks.transpose(0, 3, 2, 1).astype("u1"), header)
    scan = write_image(tmp_path / "ct.nii", np.zeros(SHAPE, np.int16))
    actual = read_labels(tmp_path / "a.seg.nrrd", scan, {"small": 1, "large": 2})
    np.testing.assert_array_equal(actual, merge_masks({2: masks[0], 1: masks[1]}))


def test_written_segments_round_trip_and_read_in_simpleitk(tmp_path):
    path = tmp_path / "a.seg.nrrd"
    names = st.text("aZ09 :=#\\é肝", min_size=1, max_size=9).map(lambda name: f"<{name.strip()}>")

    @given(grids, st.lists(names, min_size=2, max_size=2, unique_by=lambda n: str(n.split())))
    def check(grid, names):
        voxels = np.random.default_rng(0).choice([0, 7, 40_000], grid.shape).astype(np.uint16)
        organs = [Organ(7, names[0], (1, 2, 3)), Organ(40_000, names[1], (255, 0, 9))]
        write_segments(path, grid, np.uint16, [voxels[:1], voxels[1:]], organs)
        np.testing.assert_array_equal(sitk.GetArrayFromImage(sitk.ReadImage(path)), voxels)
        assert open_volume(path).grid.matches(grid)
        ids = {" ".join(organ.name.split()): organ.label for organ in organs}
        assert [item.name for item in read_segments(path, ids)] == list(ids)
        np.testing.assert_array_equal(read_labels(path, path, ids), voxels)

    check()


def test_spellings_of_one_organ_match_and_other_organs_do_not():
    organs = [
        ["Lung_L", "left lung", "LUNG-Lt", "L Lung", "Lung (left)"],
        ["Lung_R", "rt.lung"],
        ["lung"],
        ["SpinalCord", "spinal_cord", " Spinal  Cord"],
        ["\u0152sophage \u00e9", "\u0153sophage e\u0301"],
        ["rib_1_2"],
        ["rib 12", "Rib12"],
        ["vertebrae_L1"],
        ["vertebrae_1_left"],
        ["PTV+5"],
        ["PTV5"],
    ]
    keys = [set(map(get_name_key, spellings)) for spellings in organs]
    assert all(len(item) == 1 for item in keys)
    assert len(set().union(*keys)) == len(organs)


def test_organ_name_takes_precedence_over_an_alias():
    naming = OrganNames({1: "esophagus", 2: "Eso PRV"}, {1: ["oesophagus", "eso*", "[old]*"]})
    names = ["OESOPHAGUS", "Eso_c40", "eso_prv", "[old] gullet", "o"]
    assert list(map(naming.find_ids, names)) == [[1], [1], [2], [1], []]


@given(st.permutations([("rib 10", 1), ("Rib_2", 2), ("rib 2", 2), ("rib 2", 2), ("aorta", 5)]))
def test_consistent_file_ids_are_kept_and_case_order_is_irrelevant(actual):
    assert assign_label_ids(actual, {}) == {1: "rib 10", 2: "rib 2", 5: "aorta"}
    assert assign_label_ids([*actual, ("aorta", 1)], {}) == {1: "aorta", 2: "rib 2", 3: "rib 10"}
    assert assign_label_ids(actual, {2: "Aorta"}) == {3: "rib 2", 4: "rib 10"}


def test_a_side_needs_no_space_around_it():
    assert len(set(map(get_name_key, ["Parotid_L", "ParotidL", "LeftParotid", "parotidleft"]))) == 1
    assert get_name_key("LeftParotid") != get_name_key("ParotidR")


def test_scaled_probability_map_is_not_rounded_to_labels(tmp_path):
    probabilities = np.array([0, 0.3, 0.9, 1]).reshape(4, 1, 1)
    nibabel.Nifti1Image(probabilities, np.eye(4), dtype=np.uint8).to_filename(tmp_path / "a.nii")
    (values,) = round_to_labels(open_volume(tmp_path / "a.nii", 0)).read_slabs([0, 1])
    np.testing.assert_allclose(values.ravel(), probabilities.ravel(), atol=0.003)
