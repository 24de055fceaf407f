import dataclasses
import json
import math

import nibabel
import numpy as np
import pytest
import skimage.filters
from hypothesis import given
from hypothesis import strategies as st

from tests.kernels.references import descriptors as reference
from voxmill.errors import ParameterError
from voxmill.kernels.volume.boxes import Box, to_index
from voxmill.kernels.volume.gabor import Gabor, gabor, gabor_response

SHAPE = (19, 22, 31)
SPACING = (2.5, 0.9, 0.7)
FULL_RESOLUTION = 0.01


def make_grid_labels(shape, size):
    """Labels of a regular grid, and their count."""
    cells = tuple(indices // n for indices, n in zip(np.indices(shape), size, strict=True))
    labels = np.ravel_multi_index(cells, [indices.max() + 1 for indices in cells])
    return labels, labels.max() + 1


def test_one_response_matches_the_reference():
    volume = np.random.default_rng(0).normal(100, 300, SHAPE).astype(np.float32)
    expected = reference.gabor_response(volume, SPACING, 7, np.array([2, -3, 6]) / 7, Gabor())
    response = gabor_response(volume, SPACING, 7, (2, -3, 6))
    np.testing.assert_allclose(response, expected, atol=2e-6 * np.abs(expected).max())


@pytest.mark.parametrize("directions", [3, 6, 10])
@pytest.mark.parametrize("scale", [1e-3, 1e4])
def test_regions_match_the_reference_at_full_resolution(directions, scale):
    rng = np.random.default_rng(1)
    volume = rng.normal(0, scale, SHAPE).astype(np.float32)
    labels = rng.integers(-1, 5, SHAPE)
    labels[:2] = labels[:, -3:] = -1
    params = Gabor((2.2, 6), directions, lattice_mm=FULL_RESOLUTION)
    expected = reference.gabor(volume, SPACING, labels, 6, params)
    rows = gabor(volume, SPACING, labels, 6, params)
    assert rows.dtype == np.float32
    np.testing.assert_allclose(rows, expected, rtol=1e-4)


@pytest.mark.parametrize("theta", [0, 0.5, 2.0])
def test_matches_scikit_image_on_a_volume_that_is_constant_along_z(theta):
    image = np.random.default_rng(2).normal(size=(24, 31))
    options = {"sigma_x": 2.5, "sigma_y": 2.5, "n_stds": 6, "mode": "nearest"}
    real, imaginary = skimage.filters.gabor(image, 1 / 5, theta, **options)
    envelope, _ = skimage.filters.gabor(image, 0, **options)
    mean = math.exp(-0.5 * (2 * math.pi * 2.5 / 5) ** 2)

    direction = 0, math.sin(theta), math.cos(theta)
    volume = np.broadcast_to(image, (3, *image.shape))
    response = gabor_response(volume, (1, 1, 1), 5, direction, Gabor(radius_sigmas=6))
    np.testing.assert_allclose(response[1], real + 1j * imaginary - mean * envelope, atol=2e-6)


@pytest.mark.parametrize("spacing", [(1, 1, 1), (2, 0.4, 0.7)])
def test_a_plane_wave_gives_half_its_amplitude_in_its_own_direction(spacing):
    params = Gabor((8,))
    shape = 2 * np.array(params.reach(spacing)) + 6
    labels = np.full(shape, -1)
    labels[tuple(slice(n // 2 - 3, n // 2 + 3) for n in shape)] = 0
    for index, direction in enumerate(params.unit_vectors()):
        phase = np.tensordot(direction * spacing, np.indices(shape), 1) * 2 * np.pi / 8
        row = gabor(40 + 100 * np.cos(phase), spacing, labels, 1, params)[0]
        means, variances = row.reshape(-1, 2).T
        assert means[index] == pytest.approx(50, rel=2e-3)
        assert variances[index] < 1e-2
        assert np.delete(means, index).max() < 0.5


def test_a_ramp_gives_the_first_moment_of_the_filter():
    ramp = np.broadcast_to(3 * 0.7 * np.arange(90), (2, 2, 90))
    response = gabor_response(ramp, SPACING, 8, (0, 0, 1), Gabor(radius_sigmas=6))
    sigma, wave = 4, 2 * math.pi / 8
    expected = -3j * wave * sigma**2 * math.exp(-0.5 * (wave * sigma) ** 2)
    np.testing.assert_allclose(response[..., 40:50], expected, rtol=1e-4)


@pytest.mark.parametrize("step_mm", [0.3, 0.7, 1, 3, 5, 6, 80])
@pytest.mark.parametrize("level", [-1000.3, 0.1, 65535])
def test_a_flat_volume_gives_zeros(level, step_mm):
    labels, count = make_grid_labels((6, 7, 9), (3, 3, 3))
    assert not gabor(np.full(labels.shape, level), (step_mm,) * 3, labels, count).any()


def test_regions_without_voxels_give_zeros():
    for count in (0, 3):
        rows = gabor(np.ones(SHAPE), SPACING, np.full(SHAPE, -1), count)
        np.testing.assert_array_equal(rows, np.zeros((count, 36)))


@given(
    spacing=st.tuples(*[st.floats(0.5, 3)] * 3),
    wavelengths=st.lists(st.floats(1, 7), min_size=1, max_size=2, unique=True),
    directions=st.sampled_from([3, 6, 10]),
    seed=st.integers(0, 999),
)
def test_a_block_is_bit_identical_to_the_whole_scan(spacing, wavelengths, directions, seed):
    params = Gabor(wavelengths, directions, radius_sigmas=2)
    rng = np.random.default_rng(seed)
    volume = rng.uniform(-3000, 65535, (53, 40, 47))
    labels, count = make_grid_labels(volume.shape, (7, 4, 5))
    labels = np.where(rng.random(labels.shape) < 0.3, np.roll(labels, 1, 1), labels)
    whole = gabor(volume, spacing, labels, count, params)

    for region in (0, count - 1, *rng.integers(0, count, 3)):
        voxels = np.argwhere(labels == region)
        box = Box(to_index(voxels.min(axis=0)), to_index(voxels.max(axis=0) + 1))
        box = box.expand(params.reach(spacing), volume.shape)
        region_labels = np.where(labels[box.slices] == region, 0, -1)
        part = gabor(volume[box.slices], spacing, region_labels, 1, params, box.start)
        assert part.tobytes() == whole[region].tobytes()


def test_the_lattice_stays_close_to_full_resolution_on_a_real_scan(data):
    image = nibabel.load(data / "ct/chest/cxr.nii.gz")
    volume = np.asarray(image.dataobj[180:290, 200:310, 50:71]).T
    spacing = image.header.get_zooms()[::-1]
    labels, count = make_grid_labels(volume.shape, (3, 11, 11))
    exact = gabor(volume, spacing, labels, count, Gabor(lattice_mm=FULL_RESOLUTION))
    errors = np.abs(gabor(volume, spacing, labels, count) / exact - 1).reshape(-1, 2)
    means, variances = np.percentile(errors, (50, 95), axis=0).T
    assert (means < (0.003, 0.02)).all()
    assert (variances < (0.015, 0.1)).all()


def test_parameters_round_trip_through_json_and_names_are_unique():
    assert Gabor(**json.loads(json.dumps(dataclasses.asdict(Gabor())))) == Gabor()
    assert len(set(Gabor().names())) == 36


@pytest.mark.parametrize(
    "bad",
    [
        {"wavelengths_mm": ()},
        {"wavelengths_mm": 6},
        {"wavelengths_mm": (6, 6)},
        {"wavelengths_mm": (6, -1)},
        {"directions": 5},
        {"lattice_mm": 0},
    ],
)
def test_bad_parameters_are_named(bad):
    with pytest.raises(ParameterError, match=next(iter(bad))):
        Gabor(**bad)


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        (np.zeros((2, 2, 2), int), "integer labels of shape"),
        (np.zeros(SHAPE), "integer labels of shape"),
        (np.full(SHAPE, 4), "labels from -1 to 3, got 4"),
        (np.full(SHAPE, -2), "labels from -1 to 3, got -2"),
    ],
)
def test_bad_labels_are_named(labels, message):
    with pytest.raises(ParameterError, match=message):
        gabor(np.zeros(SHAPE), SPACING, labels, 4)
