import pickle
import shutil
import struct

import numpy as np
import pydicom
import pytest
import SimpleITK as sitk
from pydicom import uid

from tests.storage.ct.dicom_writer import PATIENT_NAME, write_series
from tests.storage.ct.reading import assert_same_as_image, read_whole
from voxmill.errors import InputError
from voxmill.storage.ct.geometry import Grid
from voxmill.storage.ct.images.readers import list_volume_files, open_volume
from voxmill.storage.ct.images.volume import ReadOptions

# pytest resets the filter that the reader sets.
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

VOXELS = np.random.default_rng(0).integers(-1000, 2000, (9, 6, 11)).astype(np.int16)
AFFINE = np.array([[0, 0, 0.5, -10], [0, 0.75, 0, 20], [2.5, 0, 0, -30], [0, 0, 0, 1]])


def with_elements(**elements):
    return lambda dataset, index: dataset.update(elements)


def read_with_simpleitk(directory):
    return sitk.ReadImage(sitk.ImageSeriesReader.GetGDCMSeriesFileNames(directory))


def test_a_real_series_beside_its_contours(data):
    directory = data / "ct/lung-dicom"
    assert_same_as_image(directory, read_with_simpleitk(directory / "ct"))
    assert open_volume(directory).dtype == np.int16


def test_every_transfer_syntax_reads_quietly(data, capfd):
    paths = sorted((data / "ct/formats/transfer-syntaxes").glob("*_*.dcm"))
    assert len(paths) == 15
    slices = [read_whole(path) for path in paths]
    assert capfd.readouterr().err == ""
    for path, voxels in zip(paths, slices, strict=True):
        np.testing.assert_allclose(voxels, sitk.GetArrayFromImage(sitk.ReadImage(path)), atol=1e-3)


def test_every_transfer_syntax_is_refused_when_truncated(data, tmp_path, capfd):
    for path in (data / "ct/formats/transfer-syntaxes").glob("*_*.dcm"):
        content = path.read_bytes()
        for length in len(content) // 2, len(content) - 1000:
            (tmp_path / "cut.dcm").write_bytes(content[:length])
            with pytest.raises(InputError, match="truncated"):
                read_whole(tmp_path / "cut.dcm")
    assert capfd.readouterr().err == ""


@pytest.mark.parametrize("compressed", [False, True])
def test_enhanced_multiframe(data, tmp_path, compressed):
    dataset = pydicom.dcmread(data / "ct/formats/multiframe/eCT_Supplemental.dcm")
    frames = dataset.pixel_array.astype(int) - 1024
    if compressed:
        dataset.compress(uid.RLELossless)
    dataset.save_as(tmp_path / "a.dcm")
    voxels, grid = read_whole(tmp_path / "a.dcm"), open_volume(tmp_path / "a.dcm").grid
    for frame, groups in zip(frames, dataset.PerFrameFunctionalGroupsSequence, strict=True):
        position = groups.PlanePositionSequence[0].ImagePositionPatient
        index = np.linalg.solve(grid.affine, [*position, 1])
        np.testing.assert_array_equal(voxels[round(index[0])], frame)


def test_oblique_series_geometry_matches_simpleitk(tmp_path):
    rotation = np.array([[0.6, 0, -0.8, 0], [0, 1, 0, 0], [0.8, 0, 0.6, 0], [0, 0, 0, 1]])
    write_series(tmp_path, VOXELS, rotation @ AFFINE)
    assert_same_as_image(tmp_path, read_with_simpleitk(tmp_path))


def test_unrelated_files_in_a_directory_do_not_change_the_volume(tmp_path):
    paths = write_series(tmp_path, VOXELS, AFFINE)
    shutil.copy(paths[3], tmp_path / "copy of a slice.dcm")
    (tmp_path / "deeper").mkdir()
    for path, name in zip(paths, ["Z", "deeper/IM7", "1.2.840.5", "deeper/A"], strict=False):
        path.rename(tmp_path / name)
    localiser = with_elements(ImageType=["ORIGINAL", "PRIMARY", "LOCALIZER"])
    write_series(tmp_path, VOXELS[:2], AFFINE, prefix="scout", edit=localiser)
    write_series(tmp_path, VOXELS[:1], AFFINE[[2, 1, 0, 3]], prefix="reference")
    write_series(tmp_path, VOXELS, AFFINE, prefix="pet", edit=with_elements(Modality="PT"))
    for name in "notes.txt", "._0005.dcm", "DICOMDIR":
        (tmp_path / name).write_text("not an image")

    np.testing.assert_array_equal(read_whole(tmp_path), VOXELS)
    assert open_volume(tmp_path).grid.matches(Grid(VOXELS.shape, AFFINE))
    assert len(list_volume_files(tmp_path)) == 9 + 1 + 2 + 1 + 9


def test_pickled_volume_is_seekable_and_has_no_patient_data(tmp_path):
    paths = write_series(tmp_path, VOXELS, AFFINE)
    pickled = pickle.dumps(open_volume(tmp_path))
    assert PATIENT_NAME.encode() not in pickled
    assert pydicom.dcmread(paths[0]).SeriesInstanceUID.encode() not in pickled
    paths[0].unlink()
    np.testing.assert_array_equal(next(pickle.loads(pickled).read_slabs([4, 7])), VOXELS[4:7])


@pytest.mark.parametrize(("slope", "dtype"), [(2, np.int16), (0.25, np.float32)])
def test_each_slice_has_its_own_rescale(tmp_path, slope, dtype):
    def edit(dataset, index):
        dataset.RescaleSlope, dataset.RescaleIntercept = slope if index == 4 else 1, -index

    expected = [
        pydicom.pixels.apply_rescale(dataset.pixel_array, dataset)
        for dataset in map(pydicom.dcmread, write_series(tmp_path, VOXELS, AFFINE, edit=edit))
    ]
    np.testing.assert_array_equal(read_whole(tmp_path), expected)
    assert open_volume(tmp_path).dtype == dtype


@pytest.mark.parametrize(
    ("stored", "elements", "expected"),
    [
        ([0x8000, 0x7FFF], {}, [-32768, 31743]),
        ([0xFFFF, 0x8000], {"PixelRepresentation": 0}, [32767, 31744]),
        ([0x0FFF, 0xF001], {"BitsStored": 12, "HighBit": 11}, [-1025, -1023]),
        ([0xFFFF, 5], {"PixelRepresentation": 0, "PixelPaddingValue": 0xFFFF}, [-1024, -1019]),
        ([1024, 5], {"PixelPaddingValue": 1024}, [-1024, -1019]),
    ],
)
def test_extreme_stored_values_never_wrap(tmp_path, stored, elements, expected):
    edit = with_elements(PixelData=np.array(stored, "<u2").tobytes(), **elements)
    write_series(tmp_path, VOXELS[:1, :1, :2], AFFINE, edit=edit)
    assert read_whole(tmp_path).ravel().tolist() == expected


@pytest.mark.parametrize("name", ["0008.dcm", "0008"])
def test_an_end_slice_truncated_anywhere_is_named(tmp_path, name):
    paths = write_series(tmp_path, VOXELS[:3, :2, :3], AFFINE)
    content = paths[-1].read_bytes()
    paths.pop().unlink()
    for path in paths:
        path.rename(path.with_suffix((tmp_path / name).suffix))
    for length in range(0, len(content), 5):
        (tmp_path / name).write_bytes(content[:length])
        with pytest.raises(InputError, match=rf"{name}: .*truncated"):
            open_volume(tmp_path)


def test_several_series_are_listed_and_one_is_chosen(tmp_path):
    soft = with_elements(SeriesDescription="Thorax  3.0 B30f [Zaphod]", ConvolutionKernel="B30f")
    bone = with_elements(SeriesNumber=13, SeriesDescription="Thorax 1.0 B70f")
    write_series(tmp_path / "soft", VOXELS, AFFINE, edit=soft)
    paths = write_series(tmp_path / "bone", VOXELS[:4], AFFINE, edit=bone)
    listed = r"2 series \(series 13, 4 slices.*series 2, 9 slices of 2.5 mm, kernel B30f, such as "
    with pytest.raises(InputError, match=listed + r"soft/0000\.dcm\).*--series") as caught:
        open_volume(tmp_path)
    assert "Zaphod" not in str(caught.value)

    series_uid = pydicom.dcmread(paths[0]).SeriesInstanceUID
    for series, count in [
        (2, 9),
        (" 013", 4),
        (series_uid, 4),
        ("thorax 3.0 b30f [zaphod]", 9),
        ("*B70*", 4),
    ]:
        voxels = read_whole(tmp_path, options=ReadOptions.from_arguments(series, False))
        np.testing.assert_array_equal(voxels, VOXELS[:count])
    with pytest.raises(InputError, match=r"2 series that match 'Thorax\*'"):
        open_volume(tmp_path, options=ReadOptions("Thorax*"))
    with pytest.raises(InputError, match=r"has no series '3', only \(series 2, 9 slices"):
        open_volume(tmp_path / "soft", options=ReadOptions("3"))


def test_phases_of_one_series_are_split_but_rotations_are_not(tmp_path):
    for phase in 0, 1:
        edit = with_elements(SeriesInstanceUID="1.2.3", AcquisitionNumber=5 - phase)
        write_series(tmp_path / "phases", VOXELS + phase, AFFINE, prefix=f"{phase}-", edit=edit)
    with pytest.raises(InputError, match=r"series 2a, .*series 2b, "):
        open_volume(tmp_path / "phases")
    np.testing.assert_array_equal(
        read_whole(tmp_path / "phases", options=ReadOptions("2A")), VOXELS + 1
    )

    def rotations(dataset, index):
        dataset.AcquisitionNumber = index // 3

    write_series(tmp_path / "turns", VOXELS, AFFINE, edit=rotations)
    np.testing.assert_array_equal(read_whole(tmp_path / "turns"), VOXELS)


@pytest.mark.parametrize("start_mm", [1.2, 5.0])
def test_phases_with_offset_positions_are_not_interleaved(tmp_path, start_mm):
    moved = AFFINE.copy()
    moved[2, 3] += start_mm
    for phase, (voxels, affine) in enumerate([(VOXELS, AFFINE), (VOXELS[:6] + 1, moved)]):
        edit = with_elements(SeriesInstanceUID="1.2.3", AcquisitionNumber=phase)
        write_series(tmp_path, voxels, affine, prefix=f"{phase}-", edit=edit)
    with pytest.raises(InputError, match=r"series 2a, 9 slices.*series 2b, 6 slices"):
        open_volume(tmp_path)
    np.testing.assert_array_equal(read_whole(tmp_path, options=ReadOptions("2b")), VOXELS[:6] + 1)


def test_protocol_pages_saved_as_ct_images_are_skipped(tmp_path):
    write_series(tmp_path, VOXELS, AFFINE)
    kind = ["DERIVED", "SECONDARY", "OTHER", "CT_SOM5 PROT"]
    edit = with_elements(ImageType=kind, ImagePositionPatient=None, ImageOrientationPatient=None)
    write_series(tmp_path, VOXELS[:2], AFFINE, prefix="page", edit=edit)
    np.testing.assert_array_equal(read_whole(tmp_path), VOXELS)


def test_decimal_commas_in_a_header(tmp_path):
    paths = write_series(tmp_path, VOXELS, AFFINE)
    grid = open_volume(tmp_path).grid
    for path in paths:
        content = path.read_bytes()
        assert b"0.75\\0.5" in content
        path.write_bytes(content.replace(b"0.75\\0.5", b"0,75\\0,5").replace(b"-27.5", b"-27,5"))
    assert open_volume(tmp_path).grid == grid


def test_the_size_that_a_later_compressed_frame_claims_is_checked(data, tmp_path):
    (path,) = data.glob("ct/formats/transfer-syntaxes/*.4.90.dcm")
    frame = next(pydicom.encaps.generate_frames(pydicom.dcmread(path).PixelData))
    huge = bytearray(frame)
    struct.pack_into(">II", huge, frame.index(b"\xff\x51") + 6, 12_000, 12_000)
    dataset = pydicom.dcmread(data / "ct/formats/multiframe/eCT_Supplemental.dcm")
    dataset.file_meta.TransferSyntaxUID = uid.JPEG2000Lossless
    dataset.PixelData = pydicom.encaps.encapsulate([frame, bytes(huge)], fragments_per_frame=3)
    dataset["PixelData"].VR = "OB"
    dataset.save_as(tmp_path / "a.dcm")
    with pytest.raises(InputError, match="claims 144,000,000 pixels"):
        open_volume(tmp_path / "a.dcm")


@pytest.mark.parametrize(
    ("elements", "cause"),
    [
        ({"ImagePositionPatient": [-10, 20, -30]}, "same position as 0000.dcm"),
        ({"ImagePositionPatient": None}, "no valid ImagePositionPatient"),
        ({"PixelSpacing": [1, 1]}, "pixel spacing differs"),
        ({"Rows": 11, "Columns": 6}, "size or pixel spacing differs"),
        ({"Rows": 6000, "Columns": 6000}, "declares 72,000,000 bytes"),
    ],
)
def test_inconsistent_slice_is_named(tmp_path, elements, cause):
    def edit(dataset, index):
        dataset.update(elements if index == 5 else {})

    write_series(tmp_path, VOXELS, AFFINE, edit=edit)
    with pytest.raises(InputError, match=rf"0005\.dcm: .*{cause}"):
        open_volume(tmp_path)


def test_one_missing_slice_is_interpolated_and_three_are_a_gap(tmp_path):
    paths = write_series(tmp_path, VOXELS, AFFINE)
    paths[3].unlink()
    expected = VOXELS.copy()
    expected[3] = np.rint(VOXELS[[2, 4]].mean(axis=0))
    np.testing.assert_array_equal(read_whole(tmp_path), expected)
    paths[4].unlink()
    paths[5].unlink()
    with pytest.raises(
        InputError, match=r"gap of 10 mm between 0002\.dcm and 0006\.dcm.*--allow-gaps"
    ):
        open_volume(tmp_path)
    for index in 3, 4, 5:
        expected[index] = np.rint(np.average(VOXELS[[2, 6]], 0, [6 - index, index - 2]))
    np.testing.assert_array_equal(
        read_whole(tmp_path, options=ReadOptions(allow_gaps=True)), expected
    )


def test_rounded_positions_do_not_cause_resampling(tmp_path):
    positions = [(-10, 20, round(index * 0.625, 1)) for index in range(9)]
    write_series(tmp_path, VOXELS, AFFINE, positions=positions)
    np.testing.assert_array_equal(read_whole(tmp_path), VOXELS)


def make_sphere(points_mm):
    distance_mm = np.linalg.norm(points_mm - (3, 2, 12), axis=-1)
    return 1000 * np.tanh((14 - distance_mm) / 5) - 24


def compute_centres_mm(shape, affine):
    return np.moveaxis(np.indices(shape), 0, -1) @ affine[:3, :3].T + affine[:3, 3]


@pytest.mark.parametrize("degrees", [20, -20, 0])
@pytest.mark.parametrize("steps_mm", [[1.5], [1, 1.5, 2]])
def test_gantry_tilt_correction_preserves_a_sphere(tmp_path, degrees, steps_mm):
    cos, sin = np.cos(np.radians(degrees)), np.sin(np.radians(degrees))
    affine = np.array([[0, 0, 1.25, -30], [0, cos, 0, -35], [1, sin, 0, -35], [0, 0, 0, 1]])
    heights_mm = np.cumsum(np.resize(steps_mm, 60))
    points = compute_centres_mm((1, 80, 56), affine) + heights_mm[:, None, None, None] * (0, 0, 1)
    write_series(
        tmp_path, make_sphere(points).round().astype("i2"), affine, positions=points[:, 0, 0]
    )

    volume = open_volume(tmp_path)
    axes = volume.grid.affine[:3, :3] / volume.grid.spacing_mm
    np.testing.assert_allclose(axes.T @ axes, np.eye(3), atol=1e-6)
    voxels = read_whole(tmp_path)
    # The edge changes by 200 HU a mm, so this allows 0.1 mm.
    assert (
        np.abs(voxels - make_sphere(compute_centres_mm(voxels.shape, volume.grid.affine))).max()
        < 20
    )
    np.testing.assert_array_equal(next(volume.read_slabs([20, 23])), voxels[20:23])


def test_real_gantry_tilt_preserves_end_slice_positions(data):
    directory = data / "ct/formats/gantry-tilt"
    voxels, grid = read_whole(directory), open_volume(directory).grid
    for index, name in (0, "01.dcm"), (len(voxels) - 1, "28.dcm"):
        image = sitk.ReadImage(directory / name)
        bone = np.argwhere(sitk.GetArrayViewFromImage(image) > 300).mean(axis=0)
        expected = image.TransformContinuousIndexToPhysicalPoint(bone[::-1].tolist())
        actual = grid.affine @ (index, *np.argwhere(voxels[index] > 300).mean(axis=0), 1)
        np.testing.assert_allclose(actual[:3], expected, atol=1)
