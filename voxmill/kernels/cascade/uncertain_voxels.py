"""Which voxels a voxel stage classifies: candidates that are not deep inside the organ."""

from typing import NamedTuple

import numpy as np

from voxmill.kernels.arrays import Array, Byte1D, Float1D, Int1D, Int2D, Sum2D, to_host
from voxmill.kernels.backends.dispatch import kernel
from voxmill.kernels.cascade.packing import BOX, DEPTH, HEIGHT, OFFSET, WIDTH, Z
from voxmill.kernels.cascade.probability_maps import ProbabilityMaps, get_candidate_thresholds
from voxmill.kernels.loops import (
    BLOCK_COUNT,
    BLOCK_INDEX,
    COLUMN,
    COLUMNS,
    ROW,
    ROWS,
    atomic_add,
    atomic_max,
    float_to_bits,
)

# A voxel that is surrounded by higher probabilities keeps its own.
CERTAIN_PROBABILITY = 0.95
_CANDIDATE, _NOT_CERTAIN = 1, 2
_WEIGHT_UNIT = 1024


class UncertainVoxels(NamedTuple):
    """All but `weights` are on the host, with an entry for each map."""

    weights: Array
    """Packed int32: a voxel's sampling weight in training, or 0 if it is not uncertain."""
    counts: Array
    weight_sums: Array
    peaks: Array
    """The highest probability of an uncertain voxel."""


def find_uncertain_voxels(maps: ProbabilityMaps, margins: Array) -> UncertainVoxels:
    """Voxels within `margins[map]` steps of both a candidate and a voxel that is not certain.

    A map with a margin of 0 gets none.
    """
    packing, xp = maps.packing, maps.packing.xp
    slices, device_margins = packing.slice_table, xp.asarray(margins.astype(np.int32))
    flags, scratch = packing.allocate(np.uint8), packing.allocate(np.uint8)
    _set_flags(slices, maps.values, xp.asarray(get_candidate_thresholds(maps.peaks)), flags)
    for step in range(int(margins.max())):
        _dilate(slices, flags, device_margins, step, scratch)
        flags, scratch = scratch, flags
    weights, statistics = packing.allocate(np.int32), xp.zeros((len(margins), 3), np.uint64)
    _weigh_voxels(slices, maps.values, flags, device_margins, weights, statistics)
    counts, weight_sums, peaks = to_host(statistics).astype(np.int64).T
    return UncertainVoxels(weights, counts, weight_sums, peaks.astype(np.int32).view(np.float32))


@kernel
def _set_flags(slices: Int2D, probabilities: Float1D, thresholds: Float1D, flags: Byte1D) -> None:
    for item in range(BLOCK_INDEX, slices.shape[0], BLOCK_COUNT):
        plane = slices[item]
        threshold = thresholds[plane[BOX]]
        for y in range(ROW, plane[HEIGHT], ROWS):
            row = plane[OFFSET] + y * plane[WIDTH]
            for x in range(COLUMN, plane[WIDTH], COLUMNS):
                value = probabilities[np.uintp(row + x)]
                not_certain = _NOT_CERTAIN * np.int32(value <= np.float32(CERTAIN_PROBABILITY))
                flags[np.uintp(row + x)] = np.uint8(
                    _CANDIDATE * np.int32(value > threshold) + not_certain
                )


@kernel
def _dilate(slices: Int2D, flags: Byte1D, margins: Int1D, step: int, out: Byte1D) -> None:
    for item in range(BLOCK_INDEX, slices.shape[0], BLOCK_COUNT):
        plane = slices[item]
        width = plane[WIDTH]
        radius = np.int32(step < margins[plane[BOX]])
        below = radius * np.int32(plane[Z] > 0) * plane[HEIGHT] * width
        above = radius * np.int32(plane[Z] + 1 < plane[DEPTH]) * plane[HEIGHT] * width
        for y in range(ROW, plane[HEIGHT], ROWS):
            row = plane[OFFSET] + y * width
            before = radius * np.int32(y > 0) * width
            after = radius * np.int32(y + 1 < plane[HEIGHT]) * width
            for x in range(COLUMN, width, COLUMNS):
                voxel = row + x
                dilated = flags[np.uintp(voxel)] | flags[np.uintp(row + max(x - radius, 0))]
                dilated |= flags[np.uintp(row + min(x + radius, width - 1))]
                dilated |= flags[np.uintp(voxel - before)] | flags[np.uintp(voxel + after)]
                dilated |= flags[np.uintp(voxel - below)] | flags[np.uintp(voxel + above)]
                out[np.uintp(voxel)] = dilated


@kernel
def _weigh_voxels(
    slices: Int2D,
    probabilities: Float1D,
    flags: Byte1D,
    margins: Int1D,
    weights: Int1D,
    statistics: Sum2D,
) -> None:
    for item in range(BLOCK_INDEX, slices.shape[0], BLOCK_COUNT):
        plane = slices[item]
        count = np.int64(0)
        total = np.int64(0)
        peak = np.int32(0)
        for y in range(ROW, plane[HEIGHT], ROWS):
            for x in range(COLUMN, plane[WIDTH], COLUMNS):
                voxel = np.uintp(plane[OFFSET] + y * plane[WIDTH] + x)
                weight = np.int32(0)
                if flags[voxel] == _CANDIDATE + _NOT_CERTAIN and margins[plane[BOX]] > 0:
                    value = probabilities[voxel]
                    deviation = np.sqrt(max(value * (np.float32(1) - value), np.float32(0)))
                    weight = np.int32((np.float32(0.125) + deviation) * np.float32(_WEIGHT_UNIT))
                    count += 1
                    total += weight
                    peak = max(peak, float_to_bits(value))
                weights[voxel] = weight
        if count > 0:
            atomic_add(statistics[plane[BOX]], 0, np.uint64(count))
            atomic_add(statistics[plane[BOX]], 1, np.uint64(total))
            atomic_max(statistics[plane[BOX]], 2, np.uint64(peak))
