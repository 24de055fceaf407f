"""Geometry and units of NRRD, MetaImage, NIfTI and Analyze files are stated, never assumed."""

import nibabel
import numpy as np
import pytest
import SimpleITK as sitk

from tests.storage.ct.reading import assert_same_as_image, read_whole
from tests.storage.ct.test_geometry import ALL_ORDERS
from voxmill.errors import InputError
from voxmill.storage.ct.images.nifti import write_nifti
from voxmill.storage.ct.images.readers import get_reader_key, list_volume_files, open_volume
from voxmill.storage.ct.images.volume import ReadOptions
from voxmill.storage.ct.inputs import find_scans

VOXELS = np.arange(-30, 30, dtype=np.int16).reshape(3, 4, 5) * 31
SPACING = np.array([0.5, 0.75, 2])
LPS_TO_RAS = np.diag([-1, -1, 1, 1])
VECTORS = "space directions: (0.5,0,0) (0,0.75,0) (0,0,2)"
IDENTITY = "TransformMatrix = 1 0 0 0 1 0 0 0 1"
ELEMENT_SPACING = "ElementSpacing = 0.5 0.75 2"


def write_text_header(directory, lines, endian="little"):
    """Write an NRRD file if `lines` has NRRD fields, and else a MetaImage file."""
    if "=" in lines:
        path = directory / "scan.mha"
        header = (
            f"NDims = 3;DimSize = 5 4 3;{lines};ElementType = MET_SHORT;ElementDataFile = LOCAL;"
        )
    else:
        path = directory / "scan.nrrd"
        header = f"NRRD0005;type: short;dimension: 3;sizes: 5 4 3;encoding: raw;endian: {endian};"
        header += f"{lines};;"
    dtype = ">i2" if endian.lower() == "big" else "<i2"
    path.write_bytes(header.replace(";", "\n").encode() + VOXELS.astype(dtype).tobytes())
    return path


def assert_geometry(path, steps, origin=(0, 0, 0), **options):
    """`steps` are the signed LPS steps of an axis-aligned grid, fastest axis first."""
    affine = open_volume(path, options=ReadOptions(**options)).grid.affine
    expected = np.column_stack([np.diag(steps)[:, ::-1], origin])
    np.testing.assert_allclose(affine[:3], expected, atol=1e-6)


@pytest.mark.parametrize(
    ("lines", "scale", "origin"),
    [
        (f"space: LPS;{VECTORS};space origin: (1,2,3)", 1, (1, 2, 3)),
        (
            f"space: Right-Anterior-Superior;{VECTORS};space origin: (1,2,3)",
            (-1, -1, 1),
            (-1, -2, 3),
        ),
        (f"space: left-anterior-superior;{VECTORS}", (1, -1, 1), (0, 0, 0)),
        (
            f'space: LPS;{VECTORS};space units: "cm" "cm" "cm";space origin: (1,2,3)',
            10,
            (10, 20, 30),
        ),
        (f'space: LPS;{VECTORS};space units: "microns" "mm" "m"', (0.001, 1, 1000), (0, 0, 0)),
        (f"{IDENTITY};{ELEMENT_SPACING};DistanceUnits = cm;Offset = 1 2 3", 10, (10, 20, 30)),
        (f"{IDENTITY};{ELEMENT_SPACING};DistanceUnits = um;Position = 1000 0 0", 0.001, (1, 0, 0)),
        (f"{IDENTITY};ElementSize = 0.5 0.75 2;DistanceUnits = ?", 1, (0, 0, 0)),
        (f"{IDENTITY};ElementSpacing = -0.5 0.75 2", (-1, 1, 1), (0, 0, 0)),
        (f"AnatomicalOrientation = LPI;{ELEMENT_SPACING}", (-1, -1, 1), (0, 0, 0)),
    ],
)
def test_stated_geometry_is_converted_to_lps_mm(tmp_path, lines, scale, origin):
    assert_geometry(write_text_header(tmp_path, lines), SPACING * scale, origin)


@pytest.mark.parametrize(
    ("lines", "missing_options"),
    [
        ("spacings: 0.5 0.75 2", ["orientation"]),
        ('spacings: 0.05 0.075 0.2;units: "cm" "cm" "cm"', ["orientation"]),
        (f"space dimension: 3;{VECTORS}", ["orientation"]),
        (f"space: scanner-xyz;{VECTORS}", ["orientation"]),
        (f"space: 3D-right-handed;{VECTORS}", ["orientation"]),
        ("spacings: 0.5 nan 2", ["spacing_mm", "orientation"]),
        ("content: none", ["spacing_mm", "orientation"]),
        ("space: RAS;space directions: (5e-4,0,0) (0,75e-5,0) (0,0,2e-3)", ["spacing_mm"]),
        (ELEMENT_SPACING, ["orientation"]),
        (f"{IDENTITY};{ELEMENT_SPACING};AnatomicalOrientation = LAI", ["orientation"]),
        ("AnatomicalOrientation = LPI", ["spacing_mm"]),
        ("AnatomicalOrientation = LPI;ElementSpacing = 500 750 2000", ["spacing_mm"]),
    ],
)
def test_unstated_geometry_is_refused_until_an_option_gives_it(tmp_path, lines, missing_options):
    path = write_text_header(tmp_path, lines)
    with pytest.raises(InputError) as raised:
        open_volume(path)
    values = {"spacing_mm": tuple(SPACING), "orientation": "RAS"}
    assert [name for name in values if f"{name} (such as" in raised.value.cause] == missing_options
    assert_geometry(path, SPACING * (-1, -1, 1), **{name: values[name] for name in missing_options})


def test_options_do_not_override_stated_geometry(tmp_path):
    path = write_text_header(tmp_path, f"space: LPS;{VECTORS}")
    assert_geometry(path, SPACING, orientation="RAS", spacing_mm=(9, 9, 9))


@pytest.mark.parametrize(
    ("lines", "cause"),
    [
        (f'space: LPS;{VECTORS};space units: "px" "px" "px"', "length unit is 'px'"),
        (f"{IDENTITY};ElementSpacing = 0,5 0,75 2", "ElementSpacing|damaged"),
    ],
)
def test_invalid_geometry_field_is_named(tmp_path, lines, cause):
    with pytest.raises(InputError, match=cause):
        open_volume(write_text_header(tmp_path, lines))


@pytest.mark.parametrize("endian", ["BIG", "Big", "LITTLE"])
def test_nrrd_byte_order_ignores_letter_case(tmp_path, endian):
    path = write_text_header(tmp_path, f"space: LPS;{VECTORS}", endian)
    np.testing.assert_array_equal(read_whole(path), VOXELS)


def test_metaimage_intensity_function_is_applied(tmp_path):
    function = "ElementToIntensityFunctionSlope = 2;ElementToIntensityFunctionOffset = -1024"
    path = write_text_header(tmp_path, f"{IDENTITY};{ELEMENT_SPACING};{function}")
    np.testing.assert_array_equal(read_whole(path), 2 * VOXELS - 1024)


@pytest.mark.parametrize("suffix", [".mha", ".nrrd", ".hdr"])
def test_all_48_orientations_of_simpleitk_are_accepted(tmp_path, suffix):
    image = sitk.GetImageFromArray(VOXELS)
    image.SetSpacing(SPACING.tolist())
    for axes, signs in ALL_ORDERS:
        image.SetDirection((np.eye(3)[:, list(axes)] * signs).ravel().tolist())
        sitk.WriteImage(image, tmp_path / f"scan{suffix}")
        assert_same_as_image(tmp_path / f"scan{suffix}", image)


@pytest.mark.parametrize("name", ["scan.hdr", "scan.hdr.gz"])
@pytest.mark.parametrize("image_class", [nibabel.Nifti1Pair, nibabel.Nifti2Pair])
def test_nifti_pair_is_read_by_either_file(tmp_path, name, image_class):
    image_class(VOXELS.T, LPS_TO_RAS @ np.diag([*SPACING, 1])).to_filename(tmp_path / name)
    (case,) = find_scans(sorted(tmp_path.iterdir()))
    assert (case.name, list_volume_files(case.image)) == ("scan", sorted(tmp_path.iterdir()))
    assert_geometry(case.image, SPACING)
    np.testing.assert_array_equal(read_whole(case.image), VOXELS)
    (tmp_path / name.replace("hdr", "img")).unlink()
    with pytest.raises(InputError, match=r"\.img data file is missing"):
        open_volume(case.image)


def test_analyze_needs_an_orientation(tmp_path):
    image = nibabel.Spm99AnalyzeImage(VOXELS.T, np.diag([*SPACING / 10, 1]))
    image.header["vox_units"], image.header["origin"] = b"cm", [3, 3, 3, 0, 0]
    image.to_filename(path := tmp_path / "scan.hdr")
    with pytest.raises(InputError, match=r"Analyze 7\.5.*orientation \(such as"):
        open_volume(path)
    assert_geometry(path, SPACING * (1, -1, 1), orientation="LAS")
    np.testing.assert_array_equal(read_whole(path, options=ReadOptions(orientation="LAS")), VOXELS)


def write_nifti_forms(path, sform_steps, qform_steps, pixdim):
    header = nibabel.Nifti1Header()
    if qform_steps is not None:
        header.set_qform(LPS_TO_RAS @ np.diag([*qform_steps, 1]), "scanner")
    if sform_steps is not None:
        header.set_sform(LPS_TO_RAS @ np.diag([*sform_steps, 1]), "aligned")
    header["pixdim"][1:4] = pixdim
    nibabel.Nifti1Image(VOXELS.T, None, header).to_filename(path)
    return path


@pytest.mark.parametrize(
    ("sform", "qform", "pixdim", "cause", "options"),
    [
        (None, None, SPACING, "neither an sform", {"orientation": "LPS"}),
        (SPACING * (-1, 1, 1), SPACING, SPACING, "mirror image", {"orientation": "LPS"}),
        ((1, 1, 1), None, SPACING, "pixdim has 0.5 x 0.75 x 2", {"spacing_mm": tuple(SPACING)}),
        (SPACING / 1000, None, SPACING / 1000, "no unit", {"spacing_mm": tuple(SPACING)}),
    ],
)
def test_contradictory_nifti_needs_an_option(tmp_path, sform, qform, pixdim, cause, options):
    path = write_nifti_forms(tmp_path / "scan.nii", sform, qform, pixdim)
    for read in open_volume, lambda path: get_reader_key(path, ReadOptions()):
        with pytest.raises(InputError, match=f"{cause}.*{next(iter(options))}"):
            read(path)
    assert_geometry(path, SPACING, **options)
    grid = open_volume(path, options=ReadOptions(**options)).grid
    write_nifti(tmp_path / "labels.nii", grid, np.int16, [VOXELS], reference=path)
    assert_geometry(tmp_path / "labels.nii", SPACING)


def test_sform_is_used_where_pixdim_is_unset(tmp_path):
    assert_geometry(write_nifti_forms(tmp_path / "scan.nii", SPACING, None, 1), SPACING)


def test_key_of_a_nifti_scan_is_only_its_content_unless_options_apply(tmp_path):
    path = write_nifti_forms(tmp_path / "scan.nii", SPACING, SPACING, SPACING)
    assert get_reader_key(path, ReadOptions("3", allow_gaps=True, align_labels="index")) == []
    path = write_nifti_forms(path, None, None, SPACING)
    first, second = (
        get_reader_key(path, ReadOptions(orientation=codes)) for codes in ("LPS", "RPS")
    )
    assert first != second


@pytest.mark.parametrize(
    "cell", ["0.5 0.75 2", "0,5 x 0,75 x 2 mm", "0.5,0.75,2", "[0.5; 0.75; 2]"]
)
def test_table_gives_geometry_options(tmp_path, cell):
    (tmp_path / "t.csv").write_text(
        f'image,Spacing mm,orientation\na.mha,"{cell}",ras\nb.mha,1,NA\n'
    )
    (tmp_path / "dataset.json").write_text('{"orientation": "LPI"}')
    assert [case.read_options for case in find_scans([tmp_path / "t.csv"])] == [
        ReadOptions(orientation="RAS", spacing_mm=(0.5, 0.75, 2)),
        ReadOptions(orientation="LPI", spacing_mm=(1, 1, 1)),
    ]


@pytest.mark.parametrize(
    ("column", "cell"),
    [("orientation", "LRS"), ("spacing_mm", "1 2"), ("spacing_mm", "0"), ("align_labels", "yes")],
)
def test_invalid_option_names_its_row(tmp_path, column, cell):
    (tmp_path / "t.csv").write_text(f"image,{column}\na.mha,{cell}\n")
    with pytest.raises(InputError, match=f"row 2: {column}: expected.*{cell}"):
        find_scans([tmp_path / "t.csv"])
