"""RTSTRUCT against PS3.3 C.8.8.5, C.8.8.6 and C.8.8.8."""

import numpy as np
import pydicom
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydicom.sr.codedict import codes

from tests.jobs.files import write_image
from tests.storage.ct.dicom_writer import make_code, make_item, write_rtstruct, write_series
from tests.storage.ct.reading import read_labels
from tests.storage.ct.test_dicom_labels import AFFINE, make_square
from voxmill.errors import InputError
from voxmill.storage.ct.images.readers import open_volume
from voxmill.storage.ct.labels.polygons import fill_contours
from voxmill.storage.ct.labels.readers import list_structure_entries, open_structures
from voxmill.storage.ct.labels.runs import fill_runs

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

SHAPE = (24, 16, 18)


@pytest.fixture(scope="module")
def scan(tmp_path_factory):
    directory = tmp_path_factory.mktemp("scan")
    write_series(directory, np.zeros(SHAPE, np.int16), AFFINE)
    return directory


def make_contour(vertices, affine=AFFINE):
    """Convert (row, column) vertices on slice 1 to mm."""
    return [(affine @ (1, *vertex, 1))[:3] for vertex in vertices]


def make_centre_square(top, left, side, affine=AFFINE):
    """Return a contour through the centres of the border pixels of a square on slice 1."""
    return make_square(1, top + 0.5, left + 0.5, side - 1, affine)


def read_roi(scan, directory, contours, edit=None):
    path = write_rtstruct(directory / "rs.dcm", {"a": contours}, edit=edit)
    return read_labels(path, scan, {"a": 1})


def update_contours(**elements):
    def edit(dataset):
        for contour in dataset.ROIContourSequence[0].ContourSequence:
            contour.update(elements)

    return edit


def get_slice_indices(labels):
    return np.flatnonzero(labels.any(axis=(1, 2))).tolist()


@given(st.lists(st.tuples(st.integers(-3, 12), st.integers(-3, 12)), min_size=3, max_size=3))
def test_triangle_on_centres_has_exactly_the_pixels_of_its_closed_region(vertices):
    triangle, points = np.array(vertices), np.indices((9, 11)).reshape(2, -1).T
    edges, offsets = np.roll(triangle, -1, axis=0) - triangle, points[:, None] - triangle
    sides = edges[:, 0] * offsets[..., 1] - edges[:, 1] * offsets[..., 0]
    expected = (sides >= 0).all(axis=1) | (sides <= 0).all(axis=1)
    expected &= ((triangle.min(axis=0) <= points) & (points <= triangle.max(axis=0))).all(axis=1)
    actual = np.zeros(9 * 11, bool)
    fill_runs(actual, fill_contours([triangle.astype(float)], (9, 11), is_xor=False), True)
    np.testing.assert_array_equal(actual, expected)


DIAMOND = [(4, 5), (5, 6), (6, 5), (5, 4)]


@pytest.mark.parametrize(
    ("contours", "expected"),
    [
        ([make_centre_square(2, 3, 5)], 25),
        ([make_centre_square(2, 3, 7), make_centre_square(4, 5, 3)], 48),
        ([make_contour(DIAMOND), make_contour(DIAMOND[::-1])], 4),
        ([make_contour([(2, 2), (2, 6)]), make_contour([(9, 9)] * 2)], 6),
        ([make_contour([(1.7, 2), (1.7, 6), (4.3, 6), (4.3, 2)])], 15),
        ([make_square(1, 0, 0, 10), make_square(1, 5, 5, 10)], 175),
        ([make_square(1, 0, 0, 6), make_square(1, 0, 0, 6)[::-1]], 36),
        ([make_square(1, 0, 0, 10), make_square(1, 2, 2, 10), make_square(1, 4, 4, 2)], 136 - 4),
        ([make_square(1, 0, 0, 10), make_square(1, 1, 1, 4), make_square(1, 3, 3, 4)], 100 - 28),
    ],
    ids=[
        *("centres", "hole on centres", "thin ring", "line and pixel", "edges on centres"),
        *("crossing", "reversed duplicate", "hole in overlap", "crossing holes"),
    ],
)
def test_voxel_count_of_contours(scan, tmp_path, contours, expected):
    assert read_roi(scan, tmp_path, contours).sum() == expected


def test_xor_contours_cancel_where_they_cross(scan, tmp_path):
    edit = update_contours(ContourGeometricType="CLOSEDPLANAR_XOR")
    assert (
        read_roi(scan, tmp_path, [make_square(1, 0, 0, 10), make_square(1, 5, 5, 10)], edit).sum()
        == 150
    )


def test_centres_rounded_to_two_decimals_are_included(tmp_path):
    affine = AFFINE * [1, 0.651, 0.977, 1]
    write_series(tmp_path / "ct", np.zeros((3, 16, 18), np.int16), affine)
    for top in range(8):
        contour = np.round(make_centre_square(top, top + 1, 5, affine), 2)
        assert read_roi(tmp_path / "ct", tmp_path, [contour]).sum() == 25


def test_centres_of_tilted_slices_are_included(tmp_path):
    affine = AFFINE.copy()
    affine[1, 0] = 0.97
    write_series(tmp_path / "ct", np.zeros((6, 16, 18), np.int16), affine)
    contours = [make_square(z, 2.5, 3.5, 4, affine) for z in range(6)]
    assert read_roi(tmp_path / "ct", tmp_path, contours).sum(axis=(1, 2)).tolist() == [25] * 6


def test_real_structure_set_keeps_its_voxel_counts(data):
    directory = data / "ct/lung-dicom"
    ids = {
        entry.name: index
        for index, entry in enumerate(list_structure_entries(directory, directory), 1)
    }
    labels = read_labels(directory / "rtstruct", directory, ids)
    assert np.bincount(labels.ravel())[1:].tolist() == [23669, 2247, 170, 3411]


@pytest.mark.parametrize(
    ("drawn", "expected"),
    [
        ([2, 4, 6, 8], range(1, 9)),
        ([2, 4, 6, 7], range(1, 8)),
        ([2, 4, 7, 9, 12], range(1, 14)),
        ([2, 4, 6, 16, 18], [*range(1, 7), *range(15, 19)]),
        ([2, 3, 6, 7, 10, 11], [2, 3, 6, 7, 10, 11]),
        ([5], [5]),
    ],
)
def test_sparse_roi_is_independent_of_the_selection(scan, tmp_path, drawn, expected):
    structures = {
        "sparse": [make_square(z, 1, 1, 4) for z in drawn],
        "dense": [make_square(z, 8, 8, 4) for z in range(20)],
    }
    path = write_rtstruct(tmp_path / "rs.dcm", structures)
    for ids in {"sparse": 1}, {"sparse": 1, "dense": 2}:
        assert get_slice_indices(read_labels(path, scan, ids) == 1) == list(expected)


def test_small_roi_takes_the_slice_step_of_its_file(scan, tmp_path):
    structures = {
        "small": [make_square(7, 1, 1, 4)],
        "large": [make_square(z, 8, 8, 4) for z in (4, 7, 10)],
    }
    path = write_rtstruct(tmp_path / "rs.dcm", structures)
    assert get_slice_indices(read_labels(path, scan, {"small": 1})) == [6, 7, 8]


def test_stated_source_planes_keep_gaps_empty(scan, tmp_path):
    def edit(dataset):
        source = make_item(SpacingBetweenSlices=2.5)
        dataset.ROIContourSequence[0].SourcePixelPlanesCharacteristicsSequence = [source]

    labels = read_roi(scan, tmp_path, [make_square(z, 1, 1, 4) for z in (2, 4, 6)], edit)
    assert get_slice_indices(labels) == [2, 4, 6]


def test_contour_slab_is_offset_and_thick(scan, tmp_path):
    edit = update_contours(ContourSlabThickness=7.5, ContourOffsetVector=[0, 0, 5])
    assert get_slice_indices(read_roi(scan, tmp_path, [make_square(3, 1, 1, 4)], edit)) == [4, 5, 6]


def test_open_contour_counts_if_it_ends_at_its_start(scan, tmp_path):
    loop = [*make_square(1, 1, 1, 4), make_square(1, 1, 1, 4)[0]]
    edit = update_contours(ContourGeometricType="OPEN_PLANAR")
    assert read_roi(scan, tmp_path, [loop, make_square(2, 1, 1, 4)], edit).sum() == 16
    (note,) = open_structures(tmp_path / "rs.dcm", {"a": 1}, open_volume(scan)).notes
    assert "1 open contour" in note


@pytest.mark.parametrize(
    ("contours", "frame_uid", "cause"),
    [
        ([make_square(1, 8, 8, 4)], "1.2.3", "frame of reference is not the scan's"),
        ([make_square(99, 8, 8, 4)], None, "no voxel centre"),
        ([make_square(z, 8, 8, 4) for z in (1, 7, 13, 19)], None, "over 10 mm apart"),
    ],
)
def test_unusable_roi_is_left_out_with_a_note(scan, tmp_path, contours, frame_uid, cause):
    def edit(dataset):
        dataset.StructureSetROISequence[1].ReferencedFrameOfReferenceUID = frame_uid

    scan_frame = pydicom.dcmread(scan / "0000.dcm").FrameOfReferenceUID
    structures, ids = {"a": [make_square(1, 1, 1, 4)], "b": contours}, {"a": 1, "b": 2}
    path = write_rtstruct(tmp_path / "rs.dcm", structures, scan_frame, edit=edit)
    assert np.bincount(read_labels(path, scan, ids).ravel())[1:].tolist() == [16]
    (note,) = open_structures(path, ids, open_volume(scan)).notes
    assert note.startswith("ROI b is left out") and cause in note


def test_two_frames_of_reference_are_refused_for_a_converted_scan(tmp_path):
    def edit(dataset):
        dataset.StructureSetROISequence[1].ReferencedFrameOfReferenceUID = "1.3"

    structures = dict.fromkeys("ab", (make_square(1, 1, 1, 4),))
    path = write_rtstruct(tmp_path / "rs.dcm", structures, "1.2", edit=edit)
    with pytest.raises(InputError, match="a and b are in different frames of reference"):
        read_labels(path, write_image(tmp_path / "ct.nii", np.zeros(SHAPE)), {"a": 1, "b": 2})


def test_interpreted_types(scan, tmp_path):
    organs = ["ORGAN", "OAR", "AVOIDANCE", "CAVITY", "ORGAN_AT_RISK", "NONE"]
    types = {term: term for term in [*organs, "PTV", "EXTERNAL", "BRACHY_CHANNEL", "DEVICE"]}
    path = write_rtstruct(tmp_path / "rs.dcm", dict.fromkeys(types, ()), types=types)
    assert [entry.name for entry in list_structure_entries(path, scan) if entry.is_organ] == organs


def test_rois_with_one_name_are_separated_by_laterality_or_refused(scan, tmp_path):
    structures = {"Kidney": [make_square(1, 1, 1, 4)], "kidney ": [make_square(1, 8, 8, 3)]}
    path = write_rtstruct(tmp_path / "rs.dcm", structures)
    ids = {"Kidney": 1, "kidney": 1}
    with pytest.raises(InputError, match=r"2 structures are named Kidney.*dataset\.json"):
        read_labels(path, scan, ids)
    merged = open_structures(path, ids, open_volume(scan), merge_equal_names=True)
    assert next(merged.read_slabs([0, SHAPE[0]])).sum() == 25

    def edit(dataset):
        sides = codes.SCT.Left, codes.SCT.Right
        for observation, side in zip(dataset.RTROIObservationsSequence, sides, strict=True):
            modifier = {"SegmentedPropertyTypeModifierCodeSequence": [make_code(side)]}
            observation.RTROIIdentificationCodeSequence = [make_code(codes.SCT.Kidney, **modifier)]

    write_rtstruct(path, structures, edit=edit)
    labels = read_labels(path, scan, {"Kidney left": 1, "kidney right": 2})
    assert np.bincount(labels.ravel())[1:].tolist() == [16, 9]


@pytest.mark.parametrize(
    ("number", "cause"), [(11, "two ROIs have ROINumber 11"), (5, "no ROI has")]
)
def test_inconsistent_roi_numbers_are_refused(scan, tmp_path, number, cause):
    def edit(dataset):
        dataset.StructureSetROISequence[1].ROINumber = number

    path = write_rtstruct(
        tmp_path / "rs.dcm", dict.fromkeys("ab", (make_square(1, 1, 1, 4),)), edit=edit
    )
    with pytest.raises(InputError, match=cause):
        read_labels(path, scan, {"a": 1})
