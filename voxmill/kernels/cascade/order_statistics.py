"""Statistics that need each packed map in sorted order.

One sort serves all maps. A key holds the box index, 32 bits that order the value, and a weight.
"""

from typing import Any

import numpy as np

from voxmill.kernels.arrays import Array, Float1D, Float3D, Int2D, Sum1D, to_host
from voxmill.kernels.backends.dispatch import kernel
from voxmill.kernels.cascade.packing import (
    BOX,
    DEPTH,
    HEIGHT,
    OFFSET,
    WIDTH,
    X0,
    Y0,
    Z0,
    Packing,
    Z,
)
from voxmill.kernels.loops import (
    BLOCK_COUNT,
    BLOCK_INDEX,
    COLUMN,
    COLUMNS,
    GLOBAL_INDEX,
    GRID_SIZE,
    ROW,
    ROWS,
    bits_to_float,
    float_to_bits,
    helper,
)

_WEIGHT_BITS = 20
_MAX_WEIGHT = (1 << _WEIGHT_BITS) - 1
MAX_BOXES = 1 << 64 - 32 - _WEIGHT_BITS
_SIGN_BIT = 1 << 31
_MAGNITUDE_BITS = _SIGN_BIT - 1
# Voxels below this fraction of the peak do not count towards the median.
_MIN_PEAK_FRACTION = 0.2
# Lower probabilities do not count towards the expected Dice.
_MIN_PROBABILITY = 0.01


def find_typical_values(
    packing: Packing, probabilities: Array, peaks: Array, image: Array, window: tuple[int, int]
) -> Array:
    """On the device, each map's median of the clipped image, weighted by cubed probability."""
    xp, keys = packing.xp, packing.allocate(np.uint64)
    _make_median_keys(packing.slice_table, probabilities, xp.asarray(peaks), image, *window, keys)
    medians: Array = xp.empty(len(packing.boxes), np.float32)
    _select_medians(packing.box_table, keys, _sort_and_accumulate(packing, keys), medians)
    return medians


def find_best_thresholds(packing: Packing, probabilities: Array) -> Array:
    """On the host, the lowest probability in each map's set of highest expected Dice."""
    keys = packing.allocate(np.uint64)
    _make_threshold_keys(packing.slice_table, probabilities, keys)
    thresholds = packing.xp.empty(len(packing.boxes), np.float32)
    _select_thresholds(packing.box_table, keys, _sort_and_accumulate(packing, keys), thresholds)
    return to_host(thresholds)


def _sort_and_accumulate(packing: Packing, keys: Array) -> Array:
    keys.sort()
    cumulative: Array = packing.xp.cumsum(keys & np.uint64(_MAX_WEIGHT))
    return cumulative


@helper
def _make_key(box: Any, value: Any, weight: Any) -> Any:
    """`weight` is from 0 to 1."""
    bits = float_to_bits(value)
    order = np.int64(bits ^ (bits >> 31 & _MAGNITUDE_BITS)) + _SIGN_BIT
    fixed = np.int64(np.rint(min(weight, np.float32(1)) * np.float32(_MAX_WEIGHT)))
    return np.uint64((np.int64(box) << 32) + order) << np.uint64(_WEIGHT_BITS) | np.uint64(fixed)


@helper
def _get_key_value(key: Any) -> Any:
    bits = np.int32(np.int64(key >> np.uint64(_WEIGHT_BITS)) - _SIGN_BIT)
    return bits_to_float(np.int32(bits ^ (bits >> 31 & _MAGNITUDE_BITS)))


@helper
def _sum_weights(cumulative: Any, start: Any, stop: Any) -> Any:
    total = np.int64(0)
    if stop > start:
        total = np.int64(cumulative[stop - 1])
        if start > 0:
            total -= np.int64(cumulative[start - 1])
    return total


@kernel
def _make_median_keys(
    slices: Int2D,
    probabilities: Float1D,
    peaks: Float1D,
    image: Float3D,
    low: float,
    high: float,
    keys: Sum1D,
) -> None:
    for item in range(BLOCK_INDEX, slices.shape[0], BLOCK_COUNT):
        plane = slices[item]
        peak = peaks[plane[BOX]]
        for y in range(ROW, plane[HEIGHT], ROWS):
            intensities = image[plane[Z0] + plane[Z], plane[Y0] + y]
            for x in range(COLUMN, plane[WIDTH], COLUMNS):
                voxel = np.uintp(plane[OFFSET] + y * plane[WIDTH] + x)
                value = np.float32(0)
                ratio = np.float32(0)
                if probabilities[voxel] >= np.float32(_MIN_PEAK_FRACTION) * peak:
                    value = np.float32(min(max(intensities[np.uintp(plane[X0] + x)], low), high))
                    ratio = probabilities[voxel] / peak
                keys[voxel] = _make_key(plane[BOX], value, ratio * ratio * ratio)


@kernel
def _select_medians(boxes: Int2D, keys: Sum1D, cumulative: Sum1D, medians: Float1D) -> None:
    for box_index in range(GLOBAL_INDEX, boxes.shape[0], GRID_SIZE):
        box = boxes[box_index]
        low = box[OFFSET]
        high = np.int32(low + box[DEPTH] * box[HEIGHT] * box[WIDTH] - 1)
        total = _sum_weights(cumulative, low, high + 1)
        while low < high:
            middle = np.int32(low + (high - low >> 1))
            if 2 * _sum_weights(cumulative, box[OFFSET], middle + 1) >= total:
                high = middle
            else:
                low = np.int32(middle + 1)
        medians[box_index] = _get_key_value(keys[low])


@kernel
def _make_threshold_keys(slices: Int2D, probabilities: Float1D, keys: Sum1D) -> None:
    for item in range(BLOCK_INDEX, slices.shape[0], BLOCK_COUNT):
        plane = slices[item]
        for y in range(ROW, plane[HEIGHT], ROWS):
            for x in range(COLUMN, plane[WIDTH], COLUMNS):
                voxel = np.uintp(plane[OFFSET] + y * plane[WIDTH] + x)
                value = probabilities[voxel]
                value = value if value > np.float32(_MIN_PROBABILITY) else np.float32(0)
                keys[voxel] = _make_key(plane[BOX], value, value)


@kernel
def _select_thresholds(boxes: Int2D, keys: Sum1D, cumulative: Sum1D, thresholds: Float1D) -> None:
    """A voxel raises the expected Dice if its probability is above half of that Dice so far."""
    for box_index in range(GLOBAL_INDEX, boxes.shape[0], GRID_SIZE):
        box = boxes[box_index]
        stop = np.int32(box[OFFSET] + box[DEPTH] * box[HEIGHT] * box[WIDTH])
        low = box[OFFSET]
        high = np.int32(stop - 1)
        total = _sum_weights(cumulative, low, stop)
        while low < high:
            middle = np.int32(low + (high - low >> 1))
            sizes = np.float32(np.int64(stop - middle - 1) * _MAX_WEIGHT + total)
            overlap = np.float32(_sum_weights(cumulative, middle + 1, stop))
            if _get_key_value(keys[middle]) * sizes > overlap:
                high = middle
            else:
                low = np.int32(middle + 1)
        thresholds[box_index] = _get_key_value(keys[low])
