import numpy as np
import pytest

from tests.kernels.references import descriptors as reference
from voxmill.errors import ParameterError
from voxmill.kernels.volume.sift import Sift, _require_int32_offsets, sift

SHAPE = (13, 21, 30)
SPACING = (2.5, 0.9, 0.7)
MIDDLE = np.array([[10, 10, 10]])


def make_ramp(gradient, spacing=(1, 1, 1)):
    return np.tensordot(np.multiply(gradient, spacing), np.indices((21, 21, 21)), 1)


@pytest.mark.parametrize(
    "params",
    [
        Sift(),
        Sift(5, cells=4, sigma_radii=0.5, clip=0.05),
        Sift(0.3),
        Sift(4, upright=False),
        Sift(6, cells=3, upright=False),
        Sift(0.3, upright=False),
        Sift(13, cells=1, upright=False),
    ],
)
def test_matches_the_reference(params):
    rng = np.random.default_rng(0)
    volume = rng.normal(0, 300, SHAPE).astype(np.float32)
    points = np.vstack([rng.integers(0, SHAPE, (8, 3)), (0, 0, 0), (12, 20, 29)])
    expected = reference.sift(volume, SPACING, points, params)
    np.testing.assert_allclose(sift(volume, SPACING, points, params), expected, atol=1e-6)


def test_directions_on_the_edges_of_bins_match_the_reference():
    volume = np.random.default_rng(1).integers(0, 3, (21, 21, 21))
    expected = reference.sift(volume, (1, 1, 1), MIDDLE, Sift(6))
    np.testing.assert_allclose(sift(volume, (1, 1, 1), MIDDLE, Sift(6)), expected, atol=1e-6)


@pytest.mark.parametrize("spacing", [(1, 1, 1), (3, 0.5, 2)])
def test_a_ramp_fills_the_bin_of_its_direction_in_mm(spacing):
    for elevation, azimuth in np.ndindex(4, 8):
        elevation_radians, azimuth_radians = np.radians(
            [45 * elevation - 67.5, 45 * azimuth + 22.5]
        )
        gradient = (
            np.sin(elevation_radians),
            np.cos(elevation_radians) * np.sin(azimuth_radians),
            np.cos(elevation_radians) * np.cos(azimuth_radians),
        )
        expected = np.zeros((8, 4, 8))
        expected[:, elevation, azimuth] = 8**-0.5
        row = sift(make_ramp(gradient, spacing), spacing, MIDDLE, Sift(4))[0]
        np.testing.assert_allclose(row, expected.ravel(), atol=1e-6)


def test_a_plane_wave_fills_opposite_bins_on_each_side_of_its_crest():
    wave = np.broadcast_to(np.cos((np.arange(21) - 10) * np.pi / 8), (21, 21, 21))
    cells = sift(wave, (1, 1, 1), MIDDLE, Sift(6))[0].reshape(2, 2, 2, 4, 8)
    expected = np.zeros_like(cells)
    expected[:, :, 0, 2, 0] = expected[:, :, 1, 2, 4] = 8**-0.5
    np.testing.assert_allclose(cells, expected, atol=1e-6)


def test_an_isotropic_blob_gives_a_uniform_histogram():
    spacing = (1.13, 1, 0.87)
    radii = np.linalg.norm((np.moveaxis(np.indices((71, 71, 71)), 0, -1) - 35.5) * spacing, axis=-1)
    row = sift(np.exp(-((radii / 12) ** 2)), spacing, np.array([[35, 35, 35]]), Sift(30, 1, 99))
    # Whole voxels fall into a bin, which leaves about 1.6%. Undivided bins differ by 140%.
    np.testing.assert_allclose(row, 32**-0.5, rtol=0.02)


def test_a_rotated_window_follows_the_volume():
    volume = np.random.default_rng(2).normal(size=(21, 21, 21))
    rotated = np.rot90(volume, axes=(1, 2))
    oriented, upright = Sift(4, upright=False), Sift(4)
    rows = [sift(v, (2, 1, 1), MIDDLE, p) for p in (oriented, upright) for v in (volume, rotated)]
    np.testing.assert_allclose(rows[0], rows[1], atol=1e-6)
    assert np.abs(rows[2] - rows[3]).max() > 0.05


@pytest.mark.parametrize("shape", [(1, 9, 14), (7, 1, 14), (7, 9, 1), (1, 1, 1)])
def test_rotated_windows_match_the_reference_on_an_axis_of_length_one(shape):
    rng = np.random.default_rng(3)
    volume, points = (
        rng.normal(0, 300, shape).astype(np.float32),
        rng.integers(0, shape, (5, 3)),
    )
    params = Sift(4, upright=False)
    expected = reference.sift(volume, SPACING, points, params)
    np.testing.assert_allclose(sift(volume, SPACING, points, params), expected, atol=1e-6)


def test_rotated_windows_whose_offsets_exceed_int32_are_rejected():
    shape = (4000, 2048, 2048)
    _require_int32_offsets(shape, (500, 500, 500))
    with pytest.raises(ParameterError, match=r"fewer than 2\*\*31 voxels .* radius_mm"):
        _require_int32_offsets(shape, (512, 500, 500))


def test_column_counts():
    assert [len(Sift(cells=cells).names()) for cells in (2, 4)] == [256, 2048]


@pytest.mark.parametrize("bad", [{"radius_mm": 0}, {"cells": 1.5}, {"upright": "no"}, {"clip": -1}])
def test_bad_parameters_are_named(bad):
    with pytest.raises(ParameterError, match=next(iter(bad))):
        Sift(**bad)
