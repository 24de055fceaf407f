"""Mean and variance, over each region's voxels, of magnitudes interpolated from a lattice.

One thread sums one channel of a region's runs in raster order, so no result depends on the block or
on other regions. Sums are taken about a value at the region's start, for precise variances.
"""

from typing import Any

import numpy as np

from voxmill.kernels.arrays import Array, Float1D, Float2D, Float3D, Int2D, get_array_module
from voxmill.kernels.backends.dispatch import kernel
from voxmill.kernels.backends.simd import (
    SIMD_WIDTH,
    allocate_aligned,
    simd_broadcast,
    simd_load,
    simd_max,
    simd_store,
)
from voxmill.kernels.loops import (
    BLOCK_COUNT,
    BLOCK_INDEX,
    BLOCK_SIZE,
    GLOBAL_INDEX,
    GRID_SIZE,
    THREAD_INDEX,
    helper,
    multiply_add,
)
from voxmill.kernels.volume.boxes import Box, Index, to_index
from voxmill.kernels.volume.label_runs import Runs

_GPU_BLOCK_SIZE = 256


def _compute_margins(steps: Index) -> Array:
    """Sharpening takes one more node on each side, along the axes that are interpolated."""
    return np.minimum(np.subtract(steps, 1), 1)


def compute_interpolation_halo(steps: Index) -> Array:
    """Return the maximum distance, in voxels, from a voxel to the nodes that it depends on."""
    return np.asarray((1 + _compute_margins(steps)) * steps - 1)


def find_enclosing_nodes(voxels: Box, steps: Index) -> Box:
    """The lattice nodes that the voxels are interpolated from."""
    first, last = np.floor_divide(voxels.start, steps), -(-np.subtract(voxels.stop, 1) // steps)
    return Box(
        to_index(first - _compute_margins(steps)), to_index(last + 1 + _compute_margins(steps))
    )


@kernel
def _subtract_second_differences(
    values: Float3D, gain_z: float, gain_y: float, gain_x: float, out: Float3D
) -> None:
    """`out` lacks the margins, and rows hold (x, channel)."""
    dz, dy = (values.shape[0] - out.shape[0]) // 2, (values.shape[1] - out.shape[1]) // 2
    dx, height = np.int32(values.shape[2] - out.shape[2]) // 2, np.int32(out.shape[1])
    for item in range(BLOCK_INDEX, np.int32(out.shape[0]) * height, BLOCK_COUNT):
        z = item // height + dz
        y = item % height + dy
        row, target = values[z, y], out[z - dz, y - dy]
        below, above = values[z - dz, y], values[z + dz, y]
        before, after = values[z, y - dy], values[z, y + dy]
        for x in range(
            dx + THREAD_INDEX * SIMD_WIDTH, dx + np.int32(out.shape[2]), BLOCK_SIZE * SIMD_WIDTH
        ):
            value = simd_load(row, x)
            twice = value + value
            value += simd_broadcast(gain_z) * (twice - simd_load(below, x) - simd_load(above, x))
            value += simd_broadcast(gain_y) * (twice - simd_load(before, x) - simd_load(after, x))
            value += simd_broadcast(gain_x) * (
                twice - simd_load(row, x - dx) - simd_load(row, x + dx)
            )
            simd_store(target, x - dx, simd_max(value, simd_broadcast(np.float32(0))))


def _sharpen_lattice(values: Array, steps: Index) -> Array:
    """Compensate for the blur of linear interpolation, which would lower every variance."""
    if steps == (1, 1, 1):
        return values
    depth, height, width = to_index(values.shape[:3] - 2 * _compute_margins(steps))
    out = allocate_aligned(values, (depth, height, width, values.shape[3]))
    gain_z, gain_y, gain_x = ((1 - 1 / step**2) / 12 for step in steps)
    _subtract_second_differences.with_grid(depth * height, _GPU_BLOCK_SIZE)(
        values.reshape(*values.shape[:2], -1),
        gain_z,
        gain_y,
        gain_x,
        out.reshape(depth, height, -1),
    )
    return out


@helper
def _interpolate_rows(
    values: Any, z0: Any, z1: Any, y0: Any, y1: Any, x: Any, z_fraction: Any, y_fraction: Any
) -> Any:
    """Interpolate bilinearly between the four rows with the given offsets, at offset `x`."""
    z_rest, y_rest = np.float32(1) - z_fraction, np.float32(1) - y_fraction
    total = simd_broadcast(z_rest * y_rest) * simd_load(values, z0 + y0 + x)
    total = multiply_add(simd_broadcast(z_rest * y_fraction), simd_load(values, z0 + y1 + x), total)
    total = multiply_add(simd_broadcast(z_fraction * y_rest), simd_load(values, z1 + y0 + x), total)
    return multiply_add(
        simd_broadcast(z_fraction * y_fraction), simd_load(values, z1 + y1 + x), total
    )


@kernel
def _add_runs(
    values: Float1D,
    lows: Int2D,
    highs: Int2D,
    fractions: Float2D,
    runs: Int2D,
    ranges: Int2D,
    sizes: Int2D,
    sums: Float2D,
) -> None:
    """For each axis and voxel, `lows` and `highs` are the offsets of the adjacent nodes."""
    channels = sizes.shape[1]
    zero = simd_broadcast(np.float32(0))
    for item in range(
        GLOBAL_INDEX * SIMD_WIDTH, ranges.shape[0] * channels, GRID_SIZE * SIMD_WIDTH
    ):
        label = item // channels
        if ranges[label, 1] == 0:
            continue
        channel = np.int32(item - label * channels)
        size, state = sizes[label, channel], sums[label]
        pivot = simd_load(state, channel)
        total = simd_load(state, channels + channel)
        squares = simd_load(state, 2 * channels + channel)
        for run_index in range(ranges[label, 0], ranges[label, 1]):
            run = runs[np.uintp(run_index)]
            z, y, first_x, length = np.uintp(run[0]), np.uintp(run[1]), run[2], run[3]
            z0, z1, y0, y1 = lows[0, z] + channel, highs[0, z] + channel, lows[1, y], highs[1, y]
            fz, fy = fractions[0, z], fractions[1, y]
            if size == 0:
                pivot = _interpolate_rows(values, z0, z1, y0, y1, lows[2, first_x], fz, fy)
            size = np.int32(size + length)
            run_total = zero
            run_squares = zero
            for voxel in range(length):
                x = np.uintp(first_x + voxel)
                left = _interpolate_rows(values, z0, z1, y0, y1, lows[2, x], fz, fy)
                right = _interpolate_rows(values, z0, z1, y0, y1, highs[2, x], fz, fy)
                value = multiply_add(simd_broadcast(fractions[2, x]), right - left, left - pivot)
                run_total += value
                run_squares = multiply_add(value, value, run_squares)
            total += run_total
            squares += run_squares
        sizes[label, channel] = size
        simd_store(state, channel, pivot)
        simd_store(state, channels + channel, total)
        simd_store(state, 2 * channels + channel, squares)


@kernel
def _compute_statistics(sizes: Int2D, sums: Float2D, table: int, out: Float3D) -> None:
    channels, used_channels = sizes.shape[1], out.shape[2] // 2
    for item in range(GLOBAL_INDEX, out.shape[0] * used_channels, GRID_SIZE):
        label = item // used_channels
        channel = item - label * used_channels
        size, state = np.float32(max(sizes[label, 0], 1)), sums[label]
        shift = state[channels + channel] / size
        variance = state[2 * channels + channel] / size - shift * shift
        out[label, table, 2 * channel] = state[channel] + shift
        out[label, table, 2 * channel + 1] = max(variance, np.float32(0))


class RegionMoments:
    """Running sums for `count` regions. Boxes must be added in raster order."""

    def __init__(self, like: Array, count: int, channels: int) -> None:
        self._xp = get_array_module(like)
        self._sizes = self._xp.zeros((count, channels), np.int32)
        self._sums = self._xp.zeros((count, 3 * channels), np.float32)

    def add(self, values: Array, steps: Index, voxels: Box, runs: Runs) -> None:
        """Add the `runs` of `voxels`. `values` is (z, y, x, channel) at its enclosing nodes."""
        values = _sharpen_lattice(values, steps)
        tables = np.zeros((3, 3, max(voxels.shape)), np.int32)
        lows, highs, fractions = tables[0], tables[1], tables[2].view(np.float32)
        for axis, (start, length) in enumerate(zip(voxels.start, voxels.shape, strict=True)):
            node, remainder = np.divmod(start % steps[axis] + np.arange(length), steps[axis])
            stride = values.strides[axis] // values.itemsize
            lows[axis, :length] = node * stride
            highs[axis, :length] = (node + (remainder > 0)) * stride
            fractions[axis, :length] = remainder / steps[axis]
        lows, highs, fractions = self._xp.asarray(tables)
        _add_runs.with_thread_count(self._sizes.size)(
            values.reshape(-1),
            lows,
            highs,
            fractions.view(np.float32),
            *runs,
            self._sizes,
            self._sums,
        )

    def write_statistics(self, out: Array, table: int) -> None:
        """Write the mean and the variance of the first channels to `out[region, table, channel]`.

        A region with no voxels has zeros.
        """
        count, table_count, channels, _ = out.shape
        flat = out.reshape(count, table_count, 2 * channels)
        _compute_statistics.with_thread_count(count * channels)(
            self._sizes, self._sums, table, flat
        )
