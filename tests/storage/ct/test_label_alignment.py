"""Label files whose header disagrees with their scan's."""

import nibabel
import numpy as np
import pytest
import SimpleITK as sitk
from scipy.spatial.transform import Rotation

from tests.storage.ct.dicom_writer import write_series
from voxmill.errors import InputError
from voxmill.storage.ct.geometry import Grid, resample_nearest
from voxmill.storage.ct.images.readers import open_volume
from voxmill.storage.ct.images.volume import ReadOptions
from voxmill.storage.ct.labels.readers import (
    list_structure_entries,
    open_label_map,
    open_structures,
)
from voxmill.storage.ct.labels.slicer import Organ, write_segments

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

MASK = np.zeros((14, 12, 8), np.uint8)
MASK[8:12, 2:5, 3:6] = 1
AFFINE = nibabel.affines.from_matvec(np.diag([2, 2, 3]), [-3, -2, -1])
ROTATION = nibabel.affines.from_matvec(Rotation.from_euler("z", 5, degrees=True).as_matrix())


def write_image(path, voxels, affine):
    path.parent.mkdir(exist_ok=True)
    nibabel.Nifti1Image(voxels, affine).to_filename(path)
    return path


def translate(*offset_voxels):
    return AFFINE @ nibabel.affines.from_matvec(np.eye(3), offset_voxels)


def read_mask(directory, voxels, affine, mode=None, as_directory=False):
    """Return the labels on the grid of a scan with the shape of `MASK`, fastest axis first."""
    scan = open_volume(write_image(directory / "scan.nii", MASK, AFFINE))
    path, choice = (
        write_image(directory / "masks/a.nii", voxels, affine),
        ReadOptions(align_labels=mode),
    )
    if as_directory:
        labels = open_structures(path.parent, {"a": 1}, scan, choice)
    else:
        labels = open_label_map(path, scan, choice)
    (values,) = labels.read_slabs([0, labels.grid.shape[0]])
    return resample_nearest(values.__getitem__, labels.grid, scan.grid, [slice(None)] * 3).T


@pytest.mark.parametrize("as_directory", [False, True])
@pytest.mark.parametrize(
    ("affine", "cause"),
    [
        (np.eye(4), r"voxel size \(1 x 1 x 1 and 2 x 2 x 3 mm\).*align_labels"),
        (ROTATION @ AFFINE, r"direction \(by 5 degrees\).*align_labels"),
        (translate(0, 0, 1), r"origin \(by 3 mm\).*align_labels"),
        (AFFINE * [-1, -1, 1, 1], r"direction \(by 180 degrees\).*align_labels"),
        (None, "neither an sform nor a qform"),
    ],
)
def test_equal_shape_with_another_header_needs_an_option(tmp_path, affine, cause, as_directory):
    with pytest.raises(InputError, match=cause):
        read_mask(tmp_path, MASK, affine, None, as_directory)
    np.testing.assert_array_equal(read_mask(tmp_path, MASK, affine, "index", as_directory), MASK)


def test_space_mode_trusts_the_headers(tmp_path):
    actual = read_mask(tmp_path, MASK, translate(0, 0, 1), "space")
    np.testing.assert_array_equal(actual, np.roll(MASK, 1, axis=2))


@pytest.mark.parametrize(
    ("voxels", "affine"),
    [
        (MASK, translate(0.2, -0.2, 0.2)),
        (MASK[::-1], translate(13, 0, 0) * [-1, 1, 1, 1]),
        (MASK.T, AFFINE[:, [2, 1, 0, 3]]),
        (MASK[8:12, 2:5], translate(8, 2, 0)),
        (MASK[:13, :6], AFFINE),
        (MASK[..., :7], AFFINE),
    ],
    ids=["rounded", "flipped", "reordered", "cropped", "cropped at the origin", "fewer slices"],
)
def test_consistent_headers_need_no_option(tmp_path, voxels, affine):
    np.testing.assert_array_equal(read_mask(tmp_path, voxels, affine), MASK)


@pytest.mark.parametrize(
    ("voxels", "affine", "mode", "cause"),
    [
        (MASK.T, AFFINE, None, "8 x 12 x 14, is a transpose"),
        (MASK[..., :5], AFFINE, None, "ends within an organ.*align_labels to space"),
        (MASK[9:], translate(9, 0, 0), None, "ends within an organ"),
        (MASK[1:], np.eye(4), None, "default header"),
        (MASK[1:], AFFINE, "index", "needs equal shapes.*13 x 12 x 8 and 14 x 12 x 8"),
    ],
)
def test_other_shape_with_a_wrong_header_is_refused(tmp_path, voxels, affine, mode, cause):
    with pytest.raises(InputError, match=cause):
        read_mask(tmp_path, voxels, affine, mode)


def test_labels_of_a_conversion_that_ignored_gantry_tilt_are_refused(tmp_path):
    sheared = np.array([[0, 0, 1, 0], [0.7, 1, 0, 0], [2, 0, 0, 0], [0, 0, 0, 1]])
    paths = write_series(tmp_path / "ct", MASK, sheared)
    scan = open_volume(tmp_path / "ct")
    sitk.WriteImage(sitk.ReadImage(list(map(str, paths))), tmp_path / "upright.nrrd")
    with pytest.raises(InputError, match="lacks its gantry tilt"):
        open_label_map(tmp_path / "upright.nrrd", scan)
    write_image(
        tmp_path / "sheared.nii", MASK.T, np.diag([-1, -1, 1, 1]) @ sheared[:, [2, 1, 0, 3]]
    )
    assert open_label_map(tmp_path / "sheared.nii", scan).grid.matches(Grid(MASK.shape, sheared))


def test_slicer_terminology_gives_the_side(tmp_path):
    path, organs = tmp_path / "a.seg.nrrd", [Organ(n, "kidney", (0, 0, 0)) for n in (1, 2)]
    write_segments(path, Grid(MASK.shape, AFFINE), np.uint8, [MASK], organs)
    tags = "".join(
        f"Segment{index}_Tags:=TerminologyEntry:x~SCT^64033007^Kidney~SCT^{code}~y|\n"
        for index, code in enumerate(["24028007^Right", "7771000^Left"])
    )
    path.write_bytes(path.read_bytes().replace(b"Segment0_ID", tags.encode() + b"Segment0_ID"))
    assert [entry.name for entry in list_structure_entries(path, path)] == [
        "kidney right",
        "kidney left",
    ]
