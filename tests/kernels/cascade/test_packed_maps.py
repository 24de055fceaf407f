"""The kernels on packed probability maps, against SciPy and NumPy on each box alone."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage

from voxmill.kernels.cascade.components import filter_components
from voxmill.kernels.cascade.order_statistics import find_best_thresholds, find_typical_values
from voxmill.kernels.cascade.packing import Packing
from voxmill.kernels.cascade.probability_maps import ProbabilityMaps
from voxmill.kernels.cascade.uncertain_voxels import find_uncertain_voxels
from voxmill.kernels.volume.boxes import Box

GRID = (14, 16, 50)


@st.composite
def packed_maps(draw):
    """A packing, its values, and the same values as one array for each box."""
    rng, boxes = np.random.default_rng(draw(st.integers(0, 999))), []
    for _ in range(draw(st.integers(1, 3))):
        shape = draw(st.tuples(st.integers(1, 9), st.integers(1, 11), st.integers(1, 45)))
        boxes.append(Box.from_shape(shape).translate(rng.integers(0, 5, 3)))
    arrays = [
        np.float32(rng.random(box.shape) ** rng.choice([0.02, 2, 20]) + 1e-6) for box in boxes
    ]
    return Packing(np, boxes), np.concatenate([array.ravel() for array in arrays]), arrays


def unpack(packing, values):
    parts = zip(np.split(values, packing.offsets[1:]), packing.boxes, strict=False)
    return [part.reshape(box.shape) for part, box in parts]


@given(packed_maps())
def test_blurring_matches_scipy(maps):
    packing, values, arrays = maps
    sigmas = [0.7, 1.9, 1.2]
    for actual, array in zip(unpack(packing, packing.blur(values, sigmas)), arrays, strict=True):
        expected = ndimage.gaussian_filter(array, sigmas, mode="nearest", truncate=3)
        np.testing.assert_allclose(actual, expected, atol=1e-6)
    along_z = unpack(packing, packing.blur_along_z(values, sigmas[: len(arrays)]))
    for actual, array, sigma in zip(along_z, arrays, sigmas, strict=False):
        expected = ndimage.gaussian_filter1d(array, sigma, axis=0, mode="nearest", truncate=3)
        np.testing.assert_allclose(actual, expected, atol=1e-6)


@given(packed_maps())
def test_slice_sums_match_numpy(maps):
    packing, values, arrays = maps
    by_box = packing.split_slices(packing.measure_slices(values, squared=True))
    for actual, array in zip(by_box, arrays, strict=True):
        _, y, x = np.indices(array.shape)
        terms = np.stack([array, array**2, array**2 * y, array**2 * x], axis=-1)
        np.testing.assert_allclose(actual, terms.sum(axis=(1, 2)), rtol=1e-5, atol=1e-4)


@given(packed_maps(), st.sampled_from([0.1, 1]), st.booleans(), st.booleans(), st.booleans())
def test_filtered_components_match_scipy(maps, fraction, keep_below, join_first, join_last):
    packing, values, arrays = maps
    thresholds = np.float32([np.quantile(array, 0.88, method="lower") for array in arrays])
    ends = np.tile([join_first, join_last], (len(arrays), 1))
    filtered = filter_components(packing, values, thresholds, fraction, keep_below, ends)
    for actual, array, threshold in zip(unpack(packing, filtered), arrays, thresholds, strict=True):
        padding = (int(join_first), int(join_last)), (0, 0), (0, 0)
        mask = np.pad(array > threshold, padding, constant_values=True)
        component_ids = ndimage.label(mask, np.ones((3, 3, 3)))[0][int(join_first) :][: len(array)]
        masses = np.bincount(component_ids[component_ids > 0], array[component_ids > 0], 1)
        is_kept = masses >= fraction * masses.max()
        is_kept[0] = keep_below
        assert np.array_equal(actual, array * is_kept[component_ids])


@given(packed_maps())
def test_typical_values_are_weighted_medians(maps):
    packing, values, arrays = maps
    image = np.random.default_rng(0).normal(0, 150, GRID).astype(np.float32)
    medians = find_typical_values(packing, values, packing.find_peaks(values), image, (-200, 200))
    for actual, array, box in zip(medians, arrays, packing.boxes, strict=True):
        likely = array >= 0.2 * array.max()
        intensities, weights = image[box.slices][likely].clip(-200, 200), array[likely] ** 3
        low, high = np.quantile(
            intensities, [0.4999, 0.5001], weights=weights, method="inverted_cdf"
        )
        assert low <= actual <= high


@given(packed_maps())
def test_best_thresholds_maximise_the_expected_dice(maps):
    packing, values, arrays = maps
    for threshold, array in zip(find_best_thresholds(packing, values), arrays, strict=True):
        if array.max() > 0.01:
            descending = np.sort(array[array > 0.01])[::-1].astype(float)
            dice = np.cumsum(descending) / (np.arange(1, len(descending) + 1) + descending.sum())
            assert dice[np.count_nonzero(descending >= threshold) - 1] == pytest.approx(dice.max())


@given(packed_maps())
def test_trimming_keeps_the_values_within_a_margin_of_the_candidates(maps):
    packing, values, arrays = maps
    organs = range(1, len(arrays) + 1)
    trimmed = ProbabilityMaps.from_packed(organs, packing, values, GRID, min_peaks=0.5)
    assert list(trimmed.organs) == [i for i in organs if arrays[i - 1].max() >= 0.5]
    for organ, box, actual in zip(
        trimmed.organs, trimmed.boxes, unpack(trimmed.packing, trimmed.values), strict=True
    ):
        whole = np.zeros(GRID, np.float32)
        whole[packing.boxes[organ - 1].slices] = arrays[organ - 1]
        assert box == Box.from_points(np.argwhere(whole > 0.05)).expand(4, GRID)
        assert np.array_equal(actual, whole[box.slices])


@given(packed_maps(), st.permutations([0, 1, 3]))
def test_uncertain_voxels_match_scipys_dilation(maps, margins):
    packing, values, arrays = maps
    peaks, margins = packing.find_peaks(values), np.array(margins[: len(arrays)])
    uncertain = find_uncertain_voxels(
        ProbabilityMaps((), tuple(packing.boxes), values, peaks), margins
    )
    for index, (weights, array) in enumerate(
        zip(unpack(packing, uncertain.weights), arrays, strict=True)
    ):
        expected = np.full(array.shape, margins[index] > 0)
        for mask in (array > 0.05 * min(1, 2 * array.max()), array <= 0.95):
            expected &= ndimage.binary_dilation(mask, iterations=max(int(margins[index]), 1))
        assert np.array_equal(weights > 0, expected)
        assert uncertain.counts[index] == expected.sum()
        assert uncertain.weight_sums[index] == weights.sum()
        assert uncertain.peaks[index] == array[expected].max(initial=0)
