import numpy as np
import pytest
import SimpleITK as sitk
from skimage import measure

from voxmill.errors import ParameterError
from voxmill.kernels.volume.body import compute_body_mask
from voxmill.kernels.volume.intensity import IntensityLevels
from voxmill.kernels.volume.phantoms import phantom
from voxmill.kernels.volume.regions import (
    Histogram,
    compute_extents,
    count_class_voxels,
    histogram,
    position,
)

SPACING = (2.5, 0.7, 1.1)


@pytest.fixture
def regions():
    return np.random.default_rng(0).integers(-1, 6, (5, 9, 7)).repeat(2, axis=2).astype(np.int32)


def test_position_matches_scikit_image(regions):
    actual = position(regions, 7, SPACING)
    middle = (np.array(regions.shape) - 1) / 2 * SPACING
    for region in measure.regionprops(regions + 1, spacing=SPACING):
        np.testing.assert_allclose(
            actual[region.label - 1], [*(region.centroid - middle), region.area], atol=1e-4
        )
    assert not actual[6].any()


def test_position_in_a_block_is_that_in_the_scan(regions):
    scan = np.pad(regions, ((3, 0), (1, 4), (0, 2)), constant_values=-1)
    assert np.array_equal(
        position(regions, 6, SPACING, (3, 1, 0), scan.shape), position(scan, 6, SPACING)
    )


def test_histogram_matches_plain_float64(regions):
    volume = np.random.default_rng(1).integers(-1100 * 4, 1500 * 4, regions.shape) / 4
    actual = histogram(volume, regions, 7)
    for region in range(6):
        values = volume[regions == region]
        fractions = np.histogram(values, [-np.inf, *Histogram().edges_hu, np.inf])[0] / values.size
        expected = [values.mean(), values.var(), values.min(), values.max(), *fractions]
        np.testing.assert_allclose(actual[region], expected, rtol=1e-6)
    assert actual.shape[1] == len(Histogram().names())
    assert not actual[6].any()


def test_histogram_of_a_ramp_and_of_a_constant():
    whole = np.zeros((1, 2, 100), np.int32)
    ramp = np.broadcast_to(np.arange(100), whole.shape)
    np.testing.assert_allclose(
        histogram(ramp, whole, 1, Histogram((25,)))[0], [49.5, 833.25, 0, 99, 0.25, 0.75]
    )
    assert histogram(whole - 3000, whole, 1, Histogram((25,))).tolist() == [
        [-3000, 0, -3000, -3000, 1, 0]
    ]


def test_class_counts_and_extents_include_every_voxel(regions):
    classes = np.zeros(regions.shape, np.int32)
    classes[1:3, 2:7, 4:5] = 2
    expected = [[np.sum((regions == r) & (classes == c)) for c in range(3)] for r in range(6)]
    assert count_class_voxels(regions, 6, classes, 3).tolist() == expected
    assert compute_extents(classes, (10, 0, 1)) == {2: (10, ((11, 2, 5), (13, 7, 6)))}


def test_a_region_beyond_the_count_is_rejected(regions):
    with pytest.raises(ParameterError, match="below 3, got 5"):
        position(regions, 3, SPACING)


def test_the_body_mask_includes_truncated_lungs_and_excludes_the_couch():
    means = np.full((1, 16, 20), -1000.0)
    means[0, 2:11, 3:] = 30
    means[0, 4:9, 5:9] = means[0, 4:9, 14:] = -850
    means[0, 14, 1:] = 200
    expected = np.zeros(means.shape, bool)
    expected[0, 2:11, 3:] = True
    assert np.array_equal(compute_body_mask(means), expected)


@pytest.mark.parametrize(("gain", "offset"), [(1, 1024), (0.1, 110), (0.001, 0), (7, 9000)])
def test_normalised_scans_do_not_depend_on_gain_and_offset(gain, offset):
    hu = phantom(0)[0].astype(np.float32)
    other = hu * gain + offset
    levels, other_levels = IntensityLevels.from_sample(hu), IntensityLevels.from_sample(other)
    assert levels.in_hu
    assert not other_levels.in_hu
    normalised = other_levels.to_hu(other)
    assert np.abs(normalised - hu).mean() < 60
    np.testing.assert_allclose(normalised, levels.to_hu(hu), atol=0.05)


@pytest.mark.parametrize(
    "name",
    ["formats/slicer/CTChest4.nrrd", "chest/cxr.nii.gz", "head-neck/imagesTr/pt_004_0000.nii.gz"],
)
def test_levels_of_real_scans_ignore_padding(data, name):
    voxels = sitk.GetArrayFromImage(sitk.ReadImage(data / "ct" / name))
    step = voxels.shape[2] // 64
    levels = IntensityLevels.from_sample(voxels[:, ::step, ::step])
    assert levels.in_hu
    assert -1100 < levels.air < -800
    assert -60 < levels.tissue < 80


@pytest.mark.parametrize("margin", [2, 12])
def test_a_body_in_flat_air_with_none_inside_is_in_hu(margin):
    body = np.random.default_rng(0).normal(40, 10, (30, 30, 30))
    body[5:12, 5:12] = 900
    assert IntensityLevels.from_sample(np.pad(body, margin, constant_values=-1000)).in_hu
    shifted = IntensityLevels.from_sample(np.pad(body, 12, constant_values=-1000) + 1000)
    assert (shifted.in_hu, shifted.air, round(shifted.tissue, -1)) == (False, 0, 1040)
