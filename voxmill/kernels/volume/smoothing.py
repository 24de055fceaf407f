"""Gaussian smoothing whose result at a voxel does not depend on the block that contains it."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from voxmill.kernels.arrays import Array, Float1D, Float2D, get_array_module, upload_constant
from voxmill.kernels.backends.dispatch import kernel
from voxmill.kernels.backends.simd import SIMD_WIDTH, simd_broadcast, simd_load, simd_store
from voxmill.kernels.loops import (
    BLOCK_COUNT,
    BLOCK_INDEX,
    COLUMN,
    COLUMNS,
    ON_GPU,
    ROW,
    ROWS,
    helper,
    multiply_add,
)
from voxmill.kernels.volume.boxes import Box, Index, to_index

# On the CPU, the three passes work through this many voxels at a time, so as to stay in cache.
_SLAB_VOXELS = 1 << 18


def compute_gaussian_taps(sigma_voxels: float) -> Array:
    radius = int(3 * sigma_voxels + 0.5)
    if radius == 0:
        return np.ones(1, np.float32)
    taps = np.exp(-0.5 * (np.arange(-radius, radius + 1) / sigma_voxels) ** 2)
    return np.asarray(taps / taps.sum(), np.float32)


def compute_smoothing_halo(sigma_mm: float, spacing_mm: Sequence[float]) -> Index:
    """Return the halo (z, y, x) in voxels on which a smoothed value depends."""
    return to_index([len(compute_gaussian_taps(sigma_mm / step)) // 2 for step in spacing_mm])


def build_filters(sigmas_voxels: Sequence[float] | Array) -> Array:
    """A float32 row for each Gaussian: its radius, and then its taps."""
    filters = [compute_gaussian_taps(sigma) for sigma in sigmas_voxels]
    table = np.zeros((len(filters), 1 + max(map(len, filters))), np.float32)
    for row, taps in zip(table, filters, strict=True):
        row[0], row[1 : 1 + len(taps)] = len(taps) // 2, taps
    return table


@helper
def _convolve(source: Any, start: Any, stride: Any, position: Any, length: Any, taps: Any) -> Any:
    """The filtered value at `position` on a line of `length` values with repeated ends."""
    radius = np.int32(taps[0])
    total = np.float32(0)
    for tap in range(2 * radius + 1):
        clamped = min(max(position + tap - radius, 0), length - 1)
        total = multiply_add(
            taps[np.uintp(tap + 1)], source[np.uintp(start + clamped * stride)], total
        )
    return total


@helper
def filter_across_rows(
    source: Any,
    start: Any,
    stride: Any,
    position: Any,
    length: Any,
    taps: Any,
    out: Any,
    out_start: Any,
    width: Any,
) -> None:
    """`_convolve` for `width` neighbouring lines. `taps` is a row of `build_filters`."""
    if ON_GPU or width < SIMD_WIDTH:
        for x in range(COLUMN, width, COLUMNS):
            out[np.uintp(out_start + x)] = _convolve(
                source, start + x, stride, position, length, taps
            )
        return
    radius = np.int32(taps[0])
    # Four independent sums hide the latency. At the row's end the vectors overlap.
    for first in range(0, width, 4 * SIMD_WIDTH):
        x0 = min(first, width - SIMD_WIDTH)
        x1 = min(first + SIMD_WIDTH, width - SIMD_WIDTH)
        x2 = min(first + 2 * SIMD_WIDTH, width - SIMD_WIDTH)
        x3 = min(first + 3 * SIMD_WIDTH, width - SIMD_WIDTH)
        total0 = simd_broadcast(np.float32(0))
        total1 = total0
        total2 = total0
        total3 = total0
        for tap in range(2 * radius + 1):
            row = start + min(max(position + tap - radius, 0), length - 1) * stride
            weight = simd_broadcast(taps[np.uintp(tap + 1)])
            total0 = multiply_add(weight, simd_load(source, row + x0), total0)
            total1 = multiply_add(weight, simd_load(source, row + x1), total1)
            total2 = multiply_add(weight, simd_load(source, row + x2), total2)
            total3 = multiply_add(weight, simd_load(source, row + x3), total3)
        simd_store(out, out_start + x0, total0)
        simd_store(out, out_start + x1, total1)
        simd_store(out, out_start + x2, total2)
        simd_store(out, out_start + x3, total3)


@helper
def filter_along_row(
    source: Any,
    start: Any,
    first: Any,
    step: Any,
    length: Any,
    taps: Any,
    out: Any,
    out_start: Any,
    width: Any,
) -> None:
    """Filter a row of `length` values at `width` positions, from `first` in steps of `step`."""
    radius = np.int32(taps[0])
    low = np.int32(min(max(radius - first, 0), width))
    high = np.int32(max(min(length - radius - first, width), low))
    if ON_GPU or step > 1:
        high = low
    else:
        interior = start + first + low - radius
        filter_across_rows(
            source, interior, 1, radius, 2 * radius + 1, taps, out, out_start + low, high - low
        )
    for i in range(COLUMN, width - (high - low), COLUMNS):
        x = i + (high - low) * np.int32(i >= low)
        out[np.uintp(out_start + x)] = _convolve(source, start, 1, first + x * step, length, taps)


@kernel
def _filter_middle_axis(
    source: Float1D,
    outer_stride: int,
    stride: int,
    length: int,
    inner_stride: int,
    filters: Float2D,
    axis: int,
    first: int,
    step: int,
    outer_count: int,
    count: int,
    inner_count: int,
    width: int,
    out: Float1D,
) -> None:
    """Filter `source[outer, :, inner, x]` into a contiguous `out[outer, count, inner, x]`."""
    for row in range(
        BLOCK_INDEX * ROWS + ROW, outer_count * count * inner_count, BLOCK_COUNT * ROWS
    ):
        line = row // inner_count
        outer = line // count
        start = np.int64(outer) * outer_stride + np.int64(row - line * inner_count) * inner_stride
        position = first + (line - outer * count) * step
        filter_across_rows(
            source,
            start,
            np.int64(stride),
            position,
            length,
            filters[axis],
            out,
            np.int64(row) * width,
            width,
        )


@kernel
def _filter_last_axis(
    source: Float1D,
    length: int,
    filters: Float2D,
    first: int,
    step: int,
    row_count: int,
    width: int,
    out: Float1D,
) -> None:
    for row in range(BLOCK_INDEX * ROWS + ROW, row_count, BLOCK_COUNT * ROWS):
        start = np.int64(row) * length
        filter_along_row(
            source, start, first, step, length, filters[2], out, np.int64(row) * width, width
        )


def smooth_volume(
    volume: Array,
    sigma_mm: float,
    spacing_mm: Sequence[float],
    region: Box | None = None,
    steps: Index = (1, 1, 1),
    out: Array | None = None,
) -> Array:
    """Smooth a contiguous float32 volume, with its edges repeated.

    Returns `smoothed[region.slices][::steps]`, without computing the rest.
    `region` may extend past the volume, into the repeated edges, as long as it overlaps it.
    """
    xp = get_array_module(volume)
    region = region or Box.from_shape(volume.shape)
    host_filters = build_filters([sigma_mm / step for step in spacing_mm])
    filters = upload_constant(xp, host_filters)
    depth, height, width = (math.ceil(n / s) for n, s in zip(region.shape, steps, strict=True))
    result: Array = xp.empty((depth, height, width), np.float32) if out is None else out

    rows = region.expand(int(host_filters[1, 0]), volume.shape)
    length, row_count, row_length = len(volume), rows.shape[1], volume.shape[2]
    plane_size = volume.shape[1] * row_length
    source = volume.reshape(-1)[rows.start[1] * row_length :]
    slab = min(depth, max(1, _SLAB_VOXELS // plane_size)) if xp is np else depth
    along_z = xp.empty(slab * row_count * row_length, np.float32)
    along_y = xp.empty(slab * height * row_length, np.float32)
    for z in range(0, depth, slab):
        count = min(slab, depth - z)
        _filter_middle_axis(
            *(source, 0, plane_size, length, row_length),
            *(filters, 0, region.start[0] + z * steps[0], steps[0]),
            *(1, count, row_count, row_length, along_z),
        )
        _filter_middle_axis(
            *(along_z, row_count * row_length, row_length, row_count, 0),
            *(filters, 1, region.start[1] - rows.start[1], steps[1]),
            *(count, height, 1, row_length, along_y),
        )
        target = result[z : z + count].reshape(-1)
        _filter_last_axis(
            along_y, row_length, filters, region.start[2], steps[2], count * height, width, target
        )
    return result
