"""Attributes of DICOM images that change values or geometry."""

import numpy as np
import pydicom
import pytest
from pydicom import uid

from tests.storage.ct.dicom_writer import make_item, write_series
from tests.storage.ct.reading import read_whole
from tests.storage.ct.test_dicom import AFFINE, with_elements
from voxmill.errors import InputError
from voxmill.storage.ct.geometry import Grid
from voxmill.storage.ct.images.readers import open_volume
from voxmill.storage.ct.images.volume import ReadOptions
from voxmill.storage.ct.inputs import find_scans

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

# With runs, since GDCM fails on an RLE frame that is larger than its pixels.
VOXELS = np.random.default_rng(0).integers(-500, 2000, (9, 12, 3)).astype(np.int16).repeat(8, 2)
SYNTAXES = [
    uid.ExplicitVRLittleEndian,
    uid.DeflatedExplicitVRLittleEndian,
    uid.RLELossless,
    uid.JPEGLSLossless,
]
SECONDARY_CAPTURE = uid.MultiFrameGrayscaleWordSecondaryCaptureImageStorage


def write_multiframe(path, syntax=uid.ExplicitVRLittleEndian, **elements):
    """Write `VOXELS` as one file with the header of their first slice. None deletes an element."""
    (template,) = write_series(path.parent, VOXELS[:1], AFFINE, prefix="template")
    dataset = pydicom.dcmread(template)
    template.unlink()
    dataset.set_pixel_data((VOXELS + 1024).astype(np.uint16), "MONOCHROME2", 12)
    dataset.update(elements)
    for keyword in [keyword for keyword, value in elements.items() if value is None]:
        delattr(dataset, keyword)
    if syntax.is_compressed:
        dataset.compress(syntax)
    dataset.file_meta.TransferSyntaxUID = syntax
    dataset.save_as(path, enforce_file_format=True)
    return path


def make_frame_group(index, **macros):
    position = make_item(ImagePositionPatient=(AFFINE @ (index, 0, 0, 1))[:3].tolist())
    return make_item(PlanePositionSequence=[position], **macros)


def make_rescale(intercept):
    item = make_item(RescaleSlope=1, RescaleIntercept=intercept)
    return {"PixelValueTransformationSequence": [item]}


@pytest.mark.parametrize("syntax", SYNTAXES)
@pytest.mark.parametrize("sop_class", [SECONDARY_CAPTURE, uid.EnhancedCTImageStorage])
@pytest.mark.parametrize("per_frame", [False, True])
def test_rescale_in_functional_groups(tmp_path, syntax, sop_class, per_frame):
    path = write_multiframe(
        tmp_path / "scan.dcm",
        syntax,
        SOPClassUID=sop_class,
        RescaleSlope=None,
        RescaleIntercept=None,
        PhotometricInterpretation="MONOCHROME1" if per_frame else "MONOCHROME2",
        SharedFunctionalGroupsSequence=[make_item(**make_rescale(-1024))],
        PerFrameFunctionalGroupsSequence=[
            make_frame_group(index, **(make_rescale(index - 1024) if per_frame else {}))
            for index in range(9)
        ],
    )
    expected = VOXELS + per_frame * np.arange(9)[:, None, None]
    np.testing.assert_array_equal(read_whole(path), expected)
    np.testing.assert_array_equal(next(open_volume(path).read_slabs([4, 6])), expected[4:6])


@pytest.mark.parametrize("sop_class", [uid.MRImageStorage, uid.SecondaryCaptureImageStorage])
def test_compressed_slices_of_any_class_are_rescaled_once(tmp_path, sop_class):
    def edit(dataset, _index):
        dataset.SOPClassUID = sop_class
        dataset.compress(uid.RLELossless)

    write_series(tmp_path, VOXELS - 500, AFFINE, edit=edit)
    np.testing.assert_array_equal(read_whole(tmp_path), VOXELS - 500)


@pytest.mark.parametrize(
    ("elements", "step_mm"),
    [
        ({"SpacingBetweenSlices": 1.25}, 1.25),
        ({"SpacingBetweenSlices": -1.25, "SOPClassUID": SECONDARY_CAPTURE}, -1.25),
        ({"SliceLocationVector": [7 - 2 * index for index in range(9)]}, -2),
        ({"GridFrameOffsetVector": [3 * index for index in range(9)]}, 3),
        ({"PixelSpacing": [0.25, 0.25], "SliceThickness": 0.25}, 0.25),
    ],
)
@pytest.mark.parametrize("syntax", [uid.ExplicitVRLittleEndian, uid.RLELossless])
def test_frames_without_positions_are_stacked(tmp_path, elements, step_mm, syntax):
    path = write_multiframe(tmp_path / "scan.dcm", syntax, **elements)
    grid = open_volume(path).grid
    assert grid.spacing_mm == (abs(step_mm), *elements.get("PixelSpacing", (0.75, 0.5)))
    assert grid.affine[:3, 3].tolist() == [-10, 20, -30 + min(0, 8 * step_mm)]
    np.testing.assert_array_equal(read_whole(path), VOXELS[:: int(np.sign(step_mm))])


@pytest.mark.parametrize("sop_class", [uid.CTImageStorage, SECONDARY_CAPTURE])
def test_frames_without_orientation_or_step_need_options(tmp_path, sop_class):
    unplaced = {"ImagePositionPatient": None, "ImageOrientationPatient": None}
    path = write_multiframe(tmp_path / "scan.dcm", SOPClassUID=sop_class, **unplaced)
    with pytest.raises(InputError, match=r"no SpacingBetweenSlices.*spacing_mm.*orientation"):
        open_volume(path)
    choice = ReadOptions(orientation="RPS", spacing_mm=(0.5, 0.75, 2))
    volume = open_volume(path, options=choice)
    for index, frame in enumerate(read_whole(path, options=choice)):
        x_mm, y_mm, z_mm, _ = volume.grid.affine @ (index, 1, 1, 1)
        assert (x_mm, y_mm) == (-0.5, 0.75)
        np.testing.assert_array_equal(frame, VOXELS[round(z_mm / 2)])


@pytest.mark.parametrize(("bits", "dtype"), [(16, np.int32), (14, np.int16)])
def test_unsigned_values_without_an_intercept_do_not_saturate(tmp_path, bits, dtype):
    values = np.array([[0, 2**bits - 1]], np.uint16)

    def edit(dataset, _index):
        dataset.set_pixel_data(values, "MONOCHROME2", bits)
        dataset.RescaleIntercept = 0

    write_series(tmp_path, VOXELS[:1], AFFINE, edit=edit)
    np.testing.assert_array_equal(read_whole(tmp_path), values[None].astype(dtype), strict=True)


def test_files_that_are_not_part_of_the_scan_are_reported(tmp_path):
    write_series(tmp_path, VOXELS, AFFINE)[4].unlink()
    write_series(tmp_path, VOXELS[:3], AFFINE, prefix="pet", edit=with_elements(Modality="PT"))
    localizer = with_elements(ImageType=["ORIGINAL", "PRIMARY", "LOCALIZER"])
    write_series(tmp_path, VOXELS[:2], AFFINE, prefix="scout", edit=localizer)
    write_multiframe(tmp_path / "cine.dcm", ImageOrientationPatient=None, SeriesNumber=7)
    assert open_volume(tmp_path).notes == (
        "skipped as not part of the scan: 9 x CT slice of series 7, 3 x PT slice of series 2, "
        "2 x localizer",
        "interpolated across 1 step(s) wider than 2.5 mm",
    )


def test_single_file_scans_of_different_studies_are_separate_cases(tmp_path):
    for index, name in enumerate("ab"):
        write_multiframe(tmp_path / f"{name}.dcm", StudyInstanceUID=f"1.{index}")
    (tmp_path / "c.dcm").write_bytes(b"damaged")
    assert [case.name for case in find_scans([tmp_path])] == ["a", "b", "c"]


def test_temporal_positions_of_an_enhanced_file_are_not_interleaved(tmp_path):
    groups = [
        make_frame_group(
            index, FrameContentSequence=[make_item(TemporalPositionIndex=index % 2 + 1)]
        )
        for index in range(9)
    ]
    path = write_multiframe(tmp_path / "scan.dcm", PerFrameFunctionalGroupsSequence=groups)
    with pytest.raises(InputError, match=r"series 2a, 5 slices.*series 2b, 4 slices"):
        open_volume(path)
    np.testing.assert_array_equal(read_whole(path, options=ReadOptions("2b")), VOXELS[1::2])


@pytest.mark.parametrize("slices_per_frame", [1, 5])
def test_frames_of_reference_split_a_series_unless_each_file_has_one(tmp_path, slices_per_frame):
    def edit(dataset, index):
        dataset.FrameOfReferenceUID = f"1.{index // slices_per_frame}"

    write_series(tmp_path, VOXELS, AFFINE, edit=edit)
    if slices_per_frame == 1:
        assert open_volume(tmp_path).grid.matches(Grid(VOXELS.shape, AFFINE))
    else:
        with pytest.raises(InputError, match="contains 2 series"):
            open_volume(tmp_path)


@pytest.mark.parametrize("compressed", [False, True])
def test_padding_in_the_range_of_tissue_becomes_air_only_at_the_border(tmp_path, compressed):
    voxels = np.full((1, 20, 20), 40, np.int16)
    voxels[0, 0], voxels[0, 1, 0], voxels[0, 3, 3] = 0, 2, 0

    def edit(dataset, _index):
        dataset.add_new("PixelPaddingValue", "SS", 1024)
        dataset.add_new("PixelPaddingRangeLimit", "SS", 1026)
        if compressed:
            dataset.compress(uid.RLELossless)

    write_series(tmp_path, voxels, AFFINE, edit=edit)
    voxels[0, 0] = voxels[0, 1, 0] = -1024
    np.testing.assert_array_equal(read_whole(tmp_path), voxels)


@pytest.mark.parametrize(
    ("count", "elements", "cause"),
    [
        (9, {"RescaleIntercept": None}, "no RescaleIntercept, unlike 0001.dcm"),
        (1, {"SliceThickness": None}, r"no SliceThickness.*spacing_mm"),
        (1, {"PixelSpacing": [-1, 1]}, "expected positive values"),
    ],
)
def test_missing_attribute_is_not_assumed(tmp_path, count, elements, cause):
    def edit(dataset, index):
        dataset.update(elements if index == 0 else {})

    write_series(tmp_path, VOXELS[:count], AFFINE, edit=edit)
    with pytest.raises(InputError, match=cause):
        open_volume(tmp_path)
