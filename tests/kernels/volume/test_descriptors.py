"""Properties that SIFT and HOG share."""

import dataclasses
import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from voxmill.errors import ParameterError
from voxmill.kernels.volume.boxes import Box, to_index
from voxmill.kernels.volume.hog import Hog, hog
from voxmill.kernels.volume.sift import Sift, sift

SHAPE = (17, 26, 37)
SPACING = (2.5, 0.9, 0.7)
each_descriptor = pytest.mark.parametrize(("describe", "config_class"), [(sift, Sift), (hog, Hog)])

sifts = st.builds(Sift, st.floats(0.2, 6), st.integers(1, 4), upright=st.booleans())
hogs = st.builds(
    Hog,
    st.floats(0.5, 14),
    st.integers(1, 4),
    st.integers(1, 3),
    st.sampled_from(["icosahedron", "dodecahedron"]),
    st.booleans(),
)


@pytest.mark.parametrize(("describe", "windows"), [(sift, sifts), (hog, hogs)])
@given(
    data=st.data(),
    spacing=st.tuples(*[st.floats(0.5, 5)] * 3),
    intensities=st.sampled_from([(0, 1), (-3000, 65535)]),
    seed=st.integers(0, 999),
)
def test_a_block_is_bit_identical_to_the_whole_scan(
    describe, windows, data, spacing, intensities, seed
):
    params = data.draw(windows)
    rng = np.random.default_rng(seed)
    volume = rng.uniform(*intensities, SHAPE)
    points = np.vstack([rng.integers(0, SHAPE, (60, 3)), (0, 0, 0), np.subtract(SHAPE, 1)])
    whole = describe(volume, spacing, points, params)

    for selected in ([0], [7, 3], [60], [61]):
        subset = points[selected]
        box = Box(to_index(subset.min(axis=0)), to_index(subset.max(axis=0) + 1))
        box = box.expand(params.reach(spacing), SHAPE)
        part = describe(volume[box.slices], spacing, subset - box.start, params)
        assert part.tobytes() == whole[selected].tobytes()


@each_descriptor
def test_a_flat_window_gives_zeros(describe, config_class):
    rows = describe(np.full(SHAPE, -1000.3), SPACING, np.array([[0, 0, 0], [8, 13, 36]]))
    assert rows.shape == (2, len(config_class().names()))
    assert rows.dtype == np.float32
    assert not rows.any()


@each_descriptor
@pytest.mark.parametrize("step_mm", [0.3, 5, 80])
def test_every_cell_is_filled_at_any_spacing(describe, config_class, step_mm):
    volume = np.random.default_rng(0).integers(-1000, 3000, (9, 10, 11), np.int16)
    row = describe(volume, (step_mm,) * 3, np.array([[4, 5, 5]]))[0]
    assert row.reshape(8, -1).any(axis=1).all()
    assert np.linalg.norm(row) == pytest.approx(1, abs=1e-6)


@each_descriptor
def test_brightness_and_contrast_do_not_matter(describe, config_class):
    volume = np.random.default_rng(1).integers(0, 256, SHAPE)
    points = np.array([[8, 13, 18], [1, 2, 35]])
    expected = describe(volume, SPACING, points)
    for changed in (volume / 2**16, volume * 256 - 3000, volume + 65_000):
        np.testing.assert_allclose(describe(changed, SPACING, points), expected, atol=1e-7)


@each_descriptor
def test_no_points_give_no_rows(describe, config_class):
    rows = describe(np.zeros(SHAPE), SPACING, np.zeros((0, 3), int))
    assert rows.shape == (0, len(config_class().names()))


@each_descriptor
def test_parameters_round_trip_through_json_and_names_are_unique(describe, config_class):
    assert (
        config_class(**json.loads(json.dumps(dataclasses.asdict(config_class())))) == config_class()
    )
    assert len(set(config_class().names())) == len(config_class().names())


@each_descriptor
@pytest.mark.parametrize(
    ("volume", "points", "message"),
    [
        (np.zeros(SHAPE), [[0, 26, 0]], r"within a volume of \(17, 26, 37\), got \(0, 26, 0\)"),
        (np.zeros(SHAPE), [[-1, 0, 0]], "within a volume"),
        (np.zeros(SHAPE), [[0.5, 1, 1]], "integers of shape"),
        (np.zeros(SHAPE), [1, 1, 1], "integers of shape"),
        (np.zeros((4, 4)), [[1, 1, 1]], "axes"),
        (np.full(SHAPE, np.nan), [[1, 1, 1]], "finite"),
    ],
)
def test_bad_input_is_named(describe, config_class, volume, points, message):
    with pytest.raises(ParameterError, match=message):
        describe(volume, SPACING, np.array(points))
