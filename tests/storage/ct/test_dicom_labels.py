"""RTSTRUCT and DICOM-SEG."""

import highdicom
import numpy as np
import pydicom
import pytest
import SimpleITK as sitk
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from matplotlib.path import Path as Outline
from pydicom import uid

from tests.storage.ct.dicom_writer import write_rtstruct, write_seg, write_series
from tests.storage.ct.reading import read_labels
from tests.storage.ct.test_labels import merge_masks
from voxmill.errors import InputError
from voxmill.storage.ct.images.readers import open_volume
from voxmill.storage.ct.labels.polygons import TIE_BREAK_PIXELS, fill_contours
from voxmill.storage.ct.labels.readers import list_structure_entries
from voxmill.storage.ct.labels.runs import fill_runs

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

VOXELS = np.random.default_rng(0).integers(-1000, 2000, (9, 13, 15)).astype(np.int16)
AFFINE = np.array([[0, 0, 0.5, -10], [0, 0.75, 0, 20], [2.5, 0, 0, -30], [0, 0, 0, 1]])
ROTATION = np.array([[0.8, 0, -0.6, 0], [0, 1, 0, 0], [0.6, 0, 0.8, 0], [0, 0, 0, 1]])


def make_square(z, top, left, side, affine=AFFINE):
    """A contour around the pixels [top : top + side, left : left + side] of a slice."""
    corners = np.add([(0, 0), (0, side), (side, side), (side, 0)], (top - 0.5, left - 0.5))
    return [(affine @ (z, *corner, 1))[:3] for corner in corners]


def compute_even_odd_mask(polygons, points):
    return sum(Outline(item).contains_points(points).astype(int) for item in polygons) % 2 == 1


@given(st.integers(0, 10**6), st.lists(st.integers(3, 9), min_size=1, max_size=3))
def test_any_polygons_fill_as_in_matplotlib(seed, corners):
    polygons = [np.random.default_rng([seed, n]).uniform(-9, 30, (n, 2)) for n in corners]
    flat = np.zeros(17 * 23, bool)
    fill_runs(flat, fill_contours(polygons, (17, 23), is_xor=True), True)
    centres = np.indices((17, 23)).reshape(2, -1).T + TIE_BREAK_PIXELS
    np.testing.assert_array_equal(flat, compute_even_odd_mask(polygons, centres))


def test_real_structure_set_matches_its_contour_volumes_and_positions(data):
    directory = data / "ct/lung-dicom"
    dataset, grid = pydicom.dcmread(directory / "rtstruct/1-1.dcm"), open_volume(directory).grid
    names = [entry.name for entry in list_structure_entries(directory, directory)]
    assert names == ["Tumor_c40", "LN_c40", "Carina_c40", "Vertebra_c40"]
    labels = read_labels(directory / "rtstruct", directory, {n: i for i, n in enumerate(names, 1)})
    for label, roi in enumerate(dataset.ROIContourSequence, 1):
        areas, middles = [], []
        for contour in roi.ContourSequence:
            x, y, z = np.reshape(contour.ContourData, (-1, 3)).T
            cross = x * np.roll(y, -1) - y * np.roll(x, -1)
            areas.append(abs(cross.sum()) / 2)
            ends = [np.sum((v + np.roll(v, -1)) * cross) / (3 * cross.sum()) for v in (x, y)]
            middles.append([*ends, z[0]])
        voxels = np.argwhere(labels == label)
        assert len(voxels) * np.prod(grid.spacing_mm[1:]) == pytest.approx(sum(areas), rel=0.03)
        centre = (grid.affine @ (*voxels.mean(axis=0), 1))[:3]
        np.testing.assert_allclose(centre, np.average(middles, 0, areas), atol=0.6)


@pytest.mark.parametrize(
    "affine", [AFFINE, ROTATION @ AFFINE, AFFINE[[2, 0, 1, 3]] * [1, -1, 1, 1]]
)
def test_holes_islands_copies_points_and_overlaps(tmp_path, affine):
    write_series(tmp_path / "ct", VOXELS, affine)
    ring = [(2, 1, 1, 9), (2, 3, 3, 5), (2, 5, 5, 1), (2, 11, 12, 2), (2, 11, 12, 2), (3, 1, 1, 9)]
    structures = {
        "small": [make_square(3, 0, 0, 3, affine), make_square(40, 0, 0, 3, affine)],
        "ring": [make_square(*item, affine) for item in ring],
        "isocentre": [[(0, 0, 0)]],
        "unwanted": [make_square(3, 5, 5, 1, affine)],
    }
    expected = np.zeros(VOXELS.shape, int)
    expected[2:4, 1:10, 1:10], expected[2, 3:8, 3:8], expected[2, 5, 5] = 2, 0, 2
    expected[2, 11:, 12:14], expected[3, :3, :3] = 2, 1
    path = write_rtstruct(tmp_path / "rs", structures)
    actual = read_labels(path, tmp_path / "ct", {"small": 1, "ring": 2, "isocentre": 3})
    # The third affine is left-handed, so its slices are read in the other order.
    np.testing.assert_array_equal(actual[:: int(np.sign(-np.linalg.det(affine)))], expected)


def test_vertices_on_voxel_centres_are_included_however_the_scan_was_converted(tmp_path):
    write_series(tmp_path / "ct", VOXELS, AFFINE)
    image = sitk.ReadImage(sitk.ImageSeriesReader.GetGDCMSeriesFileNames(tmp_path / "ct"))
    sitk.WriteImage(sitk.DICOMOrient(image, "RAI"), tmp_path / "ct.nii")
    noise = np.random.default_rng(0).uniform(-1e-3, 1e-3, (4, 3))
    path = write_rtstruct(tmp_path / "rs.dcm", {"a": [make_square(1, 2.5, 3.5, 4) + noise]})
    actual = read_labels(path, tmp_path / "ct", {"a": 1})
    assert actual.sum() == actual[1].sum() == 25
    np.testing.assert_array_equal(np.flip(read_labels(path, tmp_path / "ct.nii", {"a": 1})), actual)


@pytest.mark.parametrize(
    ("heights", "planes"),
    [
        ([1, 4, 7], range(9)),  # Drawn on slices three times as thick.
        ([1.6, 2, 2.4, 2.8, 3.2], [2, 3]),  # On thinner ones: neighbours must not cancel out.
        ([1, 7], [1, 7]),
        ([1, 2, 3, 6], [1, 2, 3, 6]),
        ([4.3], [4]),
    ],
)
def test_contours_from_other_slices_than_the_scans(tmp_path, heights, planes):
    write_series(tmp_path / "ct", VOXELS, AFFINE)
    path = write_rtstruct(tmp_path / "rs.dcm", {"a": [make_square(z, 1, 1, 4) for z in heights]})
    areas = read_labels(path, tmp_path / "ct", {"a": 1}).sum(axis=(1, 2))
    assert areas.tolist() == [16 * (plane in planes) for plane in range(9)]


def test_contours_on_uneven_slices_leave_no_stripes(tmp_path):
    heights = [0, 1, 2, 3, 4, 5, 8, 11, 14]
    positions = [(AFFINE @ (z, 0, 0, 1))[:3] for z in heights]
    write_series(tmp_path / "ct", VOXELS, AFFINE, positions=positions)
    path = write_rtstruct(
        tmp_path / "rs.dcm", {"a": [make_square(z, 1, 1, 4) for z in (4, 5, 8, 11)]}
    )
    areas = read_labels(path, tmp_path / "ct", {"a": 1}).sum(axis=(1, 2))
    assert areas.tolist() == [0] * 4 + [16] * 9 + [0] * 2


@pytest.mark.parametrize(
    ("contour", "frame", "cause"),
    [
        (make_square(1, 1, 1, 4), "1.2.3", "was drawn on another scan"),
        (make_square(99, 1, 1, 4), None, "lie elsewhere in space"),
        (make_square(1, 1, 1, 12, ROTATION @ AFFINE), None, "not drawn on slices like those"),
        (make_square(1, 1, 1, 1e30), None, "damaged"),
    ],
)
def test_contours_that_do_not_belong_to_the_scan(tmp_path, contour, frame, cause):
    write_series(tmp_path / "ct", VOXELS, AFFINE)
    with pytest.raises(InputError, match=cause):
        read_labels(
            write_rtstruct(tmp_path / "rs", {"a": [contour]}, frame), tmp_path / "ct", {"a": 1}
        )


def test_a_real_segmentation_equals_the_map_that_it_was_made_from(data):
    directory = data / "ct/formats/dicom-seg"
    expected = sitk.GetArrayFromImage(sitk.ReadImage(directory / "liver_seg.nrrd"))
    actual = read_labels(directory / "liver.dcm", directory / "ct-3slice", {"Liver": 1})
    np.testing.assert_array_equal(actual, expected)


def test_real_overlapping_segments_read_as_in_highdicom(data):
    directory = data / "ct/formats/dicom-seg"
    sources = [pydicom.dcmread(directory / f"ct-3slice/0{n}.dcm").SOPInstanceUID for n in (3, 2, 1)]
    masks = highdicom.seg.segread(directory / "partial_overlaps.dcm").get_pixels_by_source_instance(
        sources, ignore_spatial_locations=True
    )
    assert masks.sum(axis=3).max() > 1
    ids = {
        name: i
        for i, name in enumerate(["GREEN", "ORANGE", "PURPLE", "LIGHT_BLUE", "DARK_BLUE"], 1)
    }
    np.testing.assert_array_equal(
        read_labels(directory / "partial_overlaps.dcm", directory / "ct-3slice", ids),
        merge_masks({label: masks[..., label - 1] > 0 for label in ids.values()}),
    )


@pytest.mark.parametrize(
    ("kind", "syntax"),
    [
        ("BINARY", uid.ExplicitVRLittleEndian),
        ("FRACTIONAL", uid.RLELossless),
        ("LABELMAP", uid.ImplicitVRLittleEndian),
        ("LABELMAP", uid.JPEGLSLossless),
    ],
)
def test_highdicom_segmentation_round_trips(tmp_path, kind, syntax):
    slices = write_series(tmp_path / "ct", VOXELS[:5], ROTATION @ AFFINE)

    @settings(max_examples=6)
    @given(arrays(np.uint8, (5, 13, 15), elements=st.integers(0, 2), fill=st.just(0)))
    def check(labels):
        pixels = labels
        if kind == "FRACTIONAL":
            pixels = np.stack([np.where(labels == n, 0.6, 0.3 * (labels > 0)) for n in (1, 2)], -1)
        path = write_seg(tmp_path / "seg", slices, pixels, "ab", kind, transfer_syntax_uid=syntax)
        np.testing.assert_array_equal(read_labels(path, tmp_path / "ct", {"a": 1, "b": 2}), labels)

    check()


@pytest.mark.parametrize("rotation", [np.eye(4), np.eye(4)[[0, 2, 1, 3]], ROTATION])
def test_a_segmentation_of_another_series_is_aligned_in_space(tmp_path, rotation):
    def make_ball(shape, affine):
        positions = np.moveaxis(np.indices(shape), 0, -1) @ affine[:3, :3].T + affine[:3, 3]
        return np.linalg.norm(positions - (2, -1, 1), axis=-1) < 9

    def same_frame(dataset, _index):
        dataset.FrameOfReferenceUID = "1.2.3"

    fine = np.array([[0, 0, 0.7, -14], [0, 0.7, 0, -14], [0.7, 0, 0, -14], [0, 0, 0, 1]])
    other = rotation @ np.array([[0, 0, -1, 15], [0, 1, 0, -15], [1.5, 0, 0, -15], [0, 0, 0, 1]])
    write_series(tmp_path / "ct", np.zeros((41,) * 3, np.int16), fine, edit=same_frame)
    slices = write_series(tmp_path / "mr", np.zeros((21, 31, 31), np.int16), other, edit=same_frame)
    path = write_seg(tmp_path / "seg.dcm", slices, make_ball((21, 31, 31), other), "a")
    actual, expected = read_labels(path, tmp_path / "ct", {"a": 1}), make_ball((41,) * 3, fine)
    assert 2 * (actual * expected).sum() / (actual.sum() + expected.sum()) > 0.94
    np.testing.assert_allclose(*(np.argwhere(x).mean(axis=0) for x in (actual, expected)), atol=0.3)
