"""NIfTI, NRRD and MetaImage. DICOM has its own file."""

import gzip
import pickle
import subprocess
import sys
import tracemalloc

import nibabel as nib
import numpy as np
import pytest
import SimpleITK as sitk
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.transform import Rotation

from tests.storage.ct.reading import assert_same_as_image, read_whole
from tests.storage.ct.test_geometry import ALL_ORDERS
from voxmill.errors import InputError
from voxmill.storage.ct.geometry import Orientation
from voxmill.storage.ct.images.nifti import write_nifti
from voxmill.storage.ct.images.readers import list_volume_files, open_volume

VOXELS = np.random.default_rng(0).integers(-1000, 2000, (7, 11, 13)).astype(np.int16)
ROTATION = Rotation.from_euler("xyz", (10, -20, 100), degrees=True).as_matrix()
RAS = np.vstack([np.column_stack([ROTATION * (0.5, -0.75, 2.5), (10, -20, 30)]), (0, 0, 0, 1)])
FILES = [
    ("a.nii", False),
    ("a.nii.gz", True),
    *(
        (f"a.{suffix}", packed)
        for suffix in ("nrrd", "nhdr", "mha", "mhd")
        for packed in (False, True)
    ),
]


def write_with_simpleitk(path, compressed=False):
    image = sitk.GetImageFromArray(VOXELS)
    image.SetSpacing((0.5, 0.75, 2.5))
    image.SetOrigin((10, -20, 30))
    image.SetDirection(ROTATION.ravel().tolist())
    sitk.WriteImage(image, path, compressed)
    return image


def write_with_nibabel(path, voxels=VOXELS, **fields):
    nib.Nifti1Image(voxels.T, RAS, dtype=voxels.dtype).to_filename(path)
    if fields:
        content = path.read_bytes()
        header = nib.Nifti1Header(content[:348])
        for name, value in fields.items():
            header[name] = value
        path.write_bytes(header.binaryblock + content[348:])
    return path


@pytest.mark.parametrize(
    "name",
    [
        "abdomen-small/example_ct_sm.nii.gz",
        "head-neck/labelsTr/pt_004.nii.gz",
        "formats/slicer/CTChest4.nrrd",
        "formats/slicer/Segmentation.seg.nrrd",
    ],
)
def test_real_files_read_as_in_simpleitk(data, name):
    assert_same_as_image(data / "ct" / name, sitk.ReadImage(data / "ct" / name))


@pytest.mark.parametrize(("name", "compressed"), FILES)
def test_each_format_reads_in_any_slabs(tmp_path, name, compressed):
    assert_same_as_image(tmp_path / name, write_with_simpleitk(tmp_path / name, compressed))
    assert list_volume_files(tmp_path / name) == sorted(tmp_path.iterdir())
    volume = pickle.loads(pickle.dumps(open_volume(tmp_path / name)))
    assert (volume.dtype, volume.is_seekable) == (np.int16, not compressed)

    @given(st.lists(st.integers(0, 7), min_size=1, max_size=5).map(sorted))
    def check(edges):
        slabs = list(volume.read_slabs(edges))
        assert len(slabs) == len(edges) - 1
        for slab, start, stop in zip(slabs, edges, edges[1:], strict=False):
            np.testing.assert_array_equal(slab, VOXELS[start:stop])

    check()


@pytest.mark.parametrize(("name", "compressed"), FILES)
def test_truncation_anywhere_is_refused_quietly(tmp_path, capfd, name, compressed):
    write_with_simpleitk(tmp_path / name, compressed)
    file = max(tmp_path.iterdir(), key=lambda path: path.stat().st_size)
    content = file.read_bytes()
    for length in [*range(0, len(content), 47), len(content) - 1]:
        file.write_bytes(content[:length])
        with pytest.raises(InputError, match=r"truncated|empty|incomplete"):
            read_whole(tmp_path / name)
    assert capfd.readouterr().err == ""


@pytest.mark.parametrize("name", ["a.nii.gz", "a.nrrd", "a.mha"])
def test_bad_checksum_is_detected_before_the_last_slab_is_yielded(tmp_path, name):
    write_with_simpleitk(tmp_path / name, compressed=True)
    content = bytearray((tmp_path / name).read_bytes())
    content[-1 if name == "a.mha" else -6] ^= 1
    (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match="damaged"):
        next(open_volume(tmp_path / name).read_slabs([0, 7]))


@pytest.mark.parametrize("name", ["a.nii", "a.nii.gz", "a.nrrd", "a.mha", "a.dcm", "a.txt"])
def test_missing_and_foreign_files(tmp_path, capfd, name):
    with pytest.raises(InputError, match="no such file"):
        open_volume(tmp_path / name)
    (tmp_path / name).write_text("<html>Please log in</html>" * 50)
    with pytest.raises(InputError, match=r"not a|damaged") as caught:
        open_volume(tmp_path / name)
    assert caught.value.path == str(tmp_path / name)
    assert capfd.readouterr().err == ""


def test_a_metaimage_header_that_would_crash_simpleitk(tmp_path):
    path = tmp_path / "a.mha"
    write_with_simpleitk(path)
    path.write_bytes(path.read_bytes().replace(b"NDims = 3", b"NDims = -3"))
    with pytest.raises(InputError, match="damaged"):
        open_volume(path)


def test_a_missing_data_file_is_named(tmp_path):
    write_with_simpleitk(tmp_path / "a.mhd")
    (tmp_path / "a.raw").unlink()
    with pytest.raises(InputError, match=r"a\.mhd: its data file a\.raw is missing"):
        list_volume_files(tmp_path / "a.mhd")


@pytest.mark.parametrize(
    "header",
    [
        "NRRD0004\ntype: short\ndimension: 3\nspace: RAS\nsizes: 13 11 7\nendian: big\n"
        "space directions: (0,2,0) (1,0,0) (0,0,3)\nspace origin: (1,2,3)\nencoding: raw\n"
        "byte skip: {skip}\ndata file: a.raw\n",
        "NDims = 3\nDimSize = 13 11 7\nElementSpacing = 1 2 3\nElementByteOrderMSB = True\n"
        "TransformMatrix = 1 0 0 0 1 0 0 0 1\n"
        "ElementType = MET_SHORT\nHeaderSize = {skip}\nElementDataFile = a.raw",
    ],
)
@pytest.mark.parametrize("skip", [5, -1])
def test_big_endian_data_behind_a_foreign_header(tmp_path, header, skip):
    path = tmp_path / ("a.nhdr" if header.startswith("NRRD") else "a.mhd")
    path.write_text(header.format(skip=skip))
    (tmp_path / "a.raw").write_bytes(b"12345" + VOXELS.astype(">i2").tobytes())
    np.testing.assert_array_equal(read_whole(path), VOXELS)
    assert_same_as_image(path, sitk.ReadImage(path))


def test_gzip_is_detected_by_content_and_may_have_several_members(tmp_path):
    content = write_with_nibabel(tmp_path / "a.nii").read_bytes()
    (tmp_path / "plain.nii.gz").write_bytes(content)
    members = [gzip.compress(content[start : start + 300]) for start in range(0, len(content), 300)]
    (tmp_path / "PACKED.NII").write_bytes(b"".join(members) + bytes(9))
    for name in "plain.nii.gz", "PACKED.NII":
        np.testing.assert_array_equal(read_whole(tmp_path / name), VOXELS)


@pytest.mark.parametrize(
    ("stored", "slope", "intercept", "expected"),
    [
        ("u1", 1, -100, np.int16),
        ("i2", 0, 55, np.int16),
        ("i2", -2, 7, np.int32),
        ("u2", 1, 0, np.int32),
        ("i2", 1, -1024, np.int16),
        ("i2", 0.5, -1024, np.float32),
        ("f4", 2, 1, np.float32),
    ],
)
def test_nifti_slope_and_intercept(tmp_path, stored, slope, intercept, expected):
    voxels = (VOXELS * 16).astype(stored)
    path = write_with_nibabel(tmp_path / "a.nii", voxels, scl_slope=slope, scl_inter=intercept)
    assert read_whole(path).dtype == expected
    np.testing.assert_array_equal(read_whole(path), nib.load(path).get_fdata().T)


def test_wide_integers_are_read_if_they_fit(tmp_path):
    wide = VOXELS.astype(np.int64) * 100_000
    np.testing.assert_array_equal(read_whole(write_with_nibabel(tmp_path / "a.nii", wide)), wide)
    with pytest.raises(InputError, match="too large"):
        read_whole(write_with_nibabel(tmp_path / "b.nii", wide * 100))


def test_values_are_always_finite(tmp_path):
    path = write_with_nibabel(
        tmp_path / "a.nii", np.array([[[np.nan, -np.inf, np.inf, 1e300, 2.5]]])
    )
    assert read_whole(path).ravel().tolist() == [-1024, -1024, 32767, 32767, 2.5]
    assert read_whole(path, background=0).ravel().tolist() == [0, 0, 32767, 32767, 2.5]


def test_nifti2_big_endian_with_a_fourth_axis_and_an_extension(tmp_path):
    image = nib.Nifti2Image(VOXELS.T[..., None], RAS, nib.Nifti2Header(endianness=">"), dtype="i2")
    image.header.extensions.append(nib.nifti1.Nifti1Extension("comment", b"some text"))
    image.to_filename(tmp_path / "a.nii.gz")
    np.testing.assert_array_equal(read_whole(tmp_path / "a.nii.gz"), VOXELS)


@pytest.mark.parametrize(
    ("fields", "mm_per_unit"),
    [
        ({"sform_code": 0, "qform_code": 1, "srow_x": 9}, 1),
        ({"qform_code": 1, "qoffset_x": 99}, 1),
        ({"xyzt_units": 1 + 8}, 1000),
        ({"xyzt_units": 3}, 0.001),
    ],
)
def test_nifti_geometry(tmp_path, fields, mm_per_unit):
    grid = open_volume(write_with_nibabel(tmp_path / "a.nii", **fields)).grid
    expected = (RAS @ (3, 2, 1, 1))[:3] * (-1, -1, 1) * mm_per_unit
    np.testing.assert_allclose((grid.affine @ (1, 2, 3, 1))[:3], expected, rtol=1e-5)


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"dim": [3, 30000, 30000, 30000, 1, 1, 1, 1]}, "claims 30000 x 30000 x 30000"),
        ({"dim": [3, 2000, 2000, 2000, 1, 1, 1, 1]}, "truncated"),
        ({"dim": [4, 13, 11, 1, 7, 1, 1, 1]}, "expected one 3D volume"),
        ({"dim": [3, 13, -11, 7, 1, 1, 1, 1]}, "impossible"),
        ({"srow_x": 0}, "impossible"),
        ({"sform_code": 0}, "left and right are unknown"),
        ({"datatype": 128}, "colours"),
        ({"datatype": 77}, "damaged"),
    ],
)
def test_bad_nifti_headers_are_refused_on_opening(tmp_path, fields, cause):
    with pytest.raises(InputError, match=cause):
        open_volume(write_with_nibabel(tmp_path / "a.nii", **fields))


@pytest.mark.parametrize("suffix", [".nii", ".nii.gz"])
def test_written_nifti_reads_back_in_other_libraries(tmp_path, suffix):
    write_with_simpleitk(tmp_path / "scan.mha")
    grid = open_volume(tmp_path / "scan.mha").grid
    first, second = tmp_path / f"a{suffix}", tmp_path / f"b{suffix}"
    write_nifti(first, grid, np.int32, [VOXELS], reference=tmp_path / "scan.mha")
    write_nifti(second, grid, np.int32, [VOXELS[:2], np.asfortranarray(VOXELS[2:])])
    assert first.read_bytes() == second.read_bytes()
    assert_same_as_image(tmp_path / "scan.mha", sitk.ReadImage(first))
    np.testing.assert_array_equal(np.asarray(nib.load(first).dataobj).T, VOXELS)
    with pytest.raises(ValueError, match="expected 7 slices, got 6"):
        write_nifti(first, grid, np.int32, [VOXELS[1:]])


@pytest.mark.parametrize("skew", [0, 0.004])
def test_all_48_axis_orders_are_canonicalized_and_round_trip(tmp_path, skew):
    original = nib.Nifti1Image(VOXELS.T, RAS + skew * np.eye(4, k=1) * [0, 1, 1, 0])
    canonical_arrays = []
    for axes, signs in ALL_ORDERS:
        original.as_reoriented(np.column_stack([axes, signs])).to_filename(tmp_path / "a.nii")
        grid = open_volume(tmp_path / "a.nii").grid
        orientation = Orientation.from_grid(grid)
        canonical_arrays.append(
            (orientation.grid, orientation.to_canonical(read_whole(tmp_path / "a.nii")))
        )
        assert orientation.grid.matches(canonical_arrays[0][0])
        np.testing.assert_array_equal(canonical_arrays[-1][1], canonical_arrays[0][1])
        slabs = [orientation.to_file(canonical_arrays[0][1])]
        write_nifti(tmp_path / "b.nii", grid, np.int16, slabs, reference=tmp_path / "a.nii")
        before, after = (nib.load(tmp_path / name, mmap=False) for name in ("a.nii", "b.nii"))
        np.testing.assert_array_equal(after.affine, before.affine)
        np.testing.assert_array_equal(after.dataobj, before.dataobj)


def test_written_nifti_copies_only_the_geometry_of_its_reference(tmp_path):
    fields = {"qform_code": 3, "qoffset_x": 99, "xyzt_units": 1, "scl_slope": 2, "descrip": b"Bob"}
    scan = write_with_nibabel(tmp_path / "scan.nii", scl_inter=5, **fields)
    write_nifti(tmp_path / "out.nii.gz", open_volume(scan).grid, np.int16, [VOXELS], reference=scan)
    before, after = nib.load(scan), nib.load(tmp_path / "out.nii.gz")
    np.testing.assert_equal(after.get_sform(coded=True), before.get_sform(coded=True))
    np.testing.assert_equal(after.get_qform(coded=True), before.get_qform(coded=True))
    assert after.header.get_xyzt_units()[0] == "meter"
    assert after.header["descrip"] == b""
    np.testing.assert_array_equal(after.get_fdata().T, VOXELS)


def test_memory_is_proportional_to_the_slab(tmp_path):
    voxels = np.zeros((400, 128, 128), np.int16)
    volume = open_volume(write_with_nibabel(tmp_path / "a.nii.gz", voxels))
    tracemalloc.start()
    write_nifti(tmp_path / "b.nii.gz", volume.grid, np.int32, volume.read_slabs(range(0, 401, 4)))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < voxels.nbytes / 5


def test_format_libraries_load_only_when_needed():
    script = "import sys, voxmill.storage.ct.inputs; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert not {"nibabel", "pydicom", "SimpleITK", "scipy", "charset_normalizer"} & set(loaded)
