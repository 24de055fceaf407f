"""Integral volumes in fixed point, whose box sums do not depend on where the volume starts."""

from typing import Any

import numpy as np

from voxmill.kernels.arrays import Array, Float3D, Sum3D, get_array_module
from voxmill.kernels.backends.dispatch import cpu_kernel, gpu_kernel, kernel
from voxmill.kernels.loops import (
    BLOCK_COUNT,
    BLOCK_INDEX,
    BLOCK_SIZE,
    THREAD_INDEX,
    helper,
    shared_array,
    sync_threads,
)

# Fine enough for intensities in 0..1, and leaves 35 bits for the size of a sum.
FIXED_ONE = float(1 << 28)

# On the CPU, the three passes visit a slab of this many elements while it is in cache.
_CPU_SLAB_ELEMENTS = 1 << 16
_CPU_CHUNK_WIDTH = 1024
_GPU_BLOCK_SIZE = 128
# A tile in shared memory. Its odd pitch puts the elements of a column in different banks.
_TILE_SIZE = 32
_TILE_PITCH = _TILE_SIZE + 1
_TILE_ELEMENTS = _TILE_SIZE * _TILE_PITCH


@helper
def _to_fixed_point(value: Any) -> Any:
    return np.uint64(np.int64(value * np.float32(FIXED_ONE)))


@cpu_kernel
def _sum_rows(volume: Float3D, first_plane: int, out: Sum3D) -> None:
    """Compute the prefix sums along x, with the last plane, row and column repeated."""
    depth, height, width = volume.shape
    for z in range(out.shape[0]):
        for y in range(height + 1):
            row = volume[min(first_plane + z, depth - 1), min(y, height - 1)]
            sums = out[z, y + 1]
            total = np.uint64(0)
            for x in range(width):
                total += _to_fixed_point(row[x])
                sums[x + 1] = total
            sums[width + 1] = total + _to_fixed_point(row[width - 1])


@gpu_kernel
def _sum_rows_by_tile(volume: Float3D, out: Sum3D) -> None:
    """As `_sum_rows`. A block moves a tile along its rows, so that global accesses are coalesced.

    Each row of the tile begins with the total of the tiles to its left.
    """
    tile = shared_array(np.uint64, _TILE_ELEMENTS)
    height, width = np.int32(volume.shape[1]), np.int32(volume.shape[2])
    tiles_per_plane = height // _TILE_SIZE + 1
    for item in range(BLOCK_INDEX, np.int32(out.shape[0]) * tiles_per_plane, BLOCK_COUNT):
        z = item // tiles_per_plane
        y0 = (item - z * tiles_per_plane) * _TILE_SIZE
        plane, sums = volume[min(z, volume.shape[0] - 1)], out[z]
        for x0 in range(0, width + 1, _TILE_SIZE):
            for element in range(THREAD_INDEX, _TILE_SIZE * _TILE_SIZE, BLOCK_SIZE):
                y, x = element // _TILE_SIZE, element % _TILE_SIZE
                value = plane[min(y0 + y, height - 1), min(x0 + x, width - 1)]
                tile[y * _TILE_PITCH + x + 1] = _to_fixed_point(value)
            sync_threads()
            for y in range(THREAD_INDEX, _TILE_SIZE, BLOCK_SIZE):
                total = tile[y * _TILE_PITCH] if x0 > 0 else np.uint64(0)
                for x in range(1, _TILE_PITCH):
                    total += tile[y * _TILE_PITCH + x]
                    tile[y * _TILE_PITCH + x] = total
                tile[y * _TILE_PITCH] = total
            sync_threads()
            for element in range(THREAD_INDEX, _TILE_SIZE * _TILE_SIZE, BLOCK_SIZE):
                y, x = element // _TILE_SIZE, element % _TILE_SIZE
                if (y0 + y <= height) & (x0 + x <= width):
                    sums[y0 + y + 1, x0 + x + 1] = tile[y * _TILE_PITCH + x + 1]
            sync_threads()


@kernel
def _sum_middle_axis(sums: Sum3D, chunk_width: int) -> None:
    """Compute the prefix sums along axis 1 in place. A block takes `chunk_width` columns."""
    width = np.int32(sums.shape[2])
    chunk_count = (width + chunk_width - 1) // chunk_width
    for item in range(BLOCK_INDEX, sums.shape[0] * chunk_count, BLOCK_COUNT):
        outer = item // chunk_count
        start = np.int32(item - outer * chunk_count) * chunk_width
        stop = min(start + chunk_width, width)
        for middle in range(1, sums.shape[1]):
            previous, row = sums[outer, middle - 1], sums[outer, middle]
            for x in range(start + THREAD_INDEX, stop, BLOCK_SIZE):
                row[np.uintp(x)] += previous[np.uintp(x)]


def compute_integral_volume(volume: Array) -> Array:
    """`out[z, y, x]` is the sum of `volume[:z, :y, :x]` in units of 1 / `FIXED_ONE`.

    The float32 volume counts as one voxel longer on each axis, with its edge repeated, so the
    uint64 result is two longer, and its rows end in padding. Sums wrap around: a difference is
    correct if it fits in an int64.
    """
    xp = get_array_module(volume)
    depth, height, width = (n + 2 for n in volume.shape)
    # Rows whose length is near a power of two would all map to the same few cache sets.
    out: Array = xp.zeros((depth, height, width + (40 - width) % 64), np.uint64)
    if xp is np:
        slab_depth = max(1, _CPU_SLAB_ELEMENTS // out[0].size)
        for z in range(0, depth - 1, slab_depth):
            planes = out[z : z + slab_depth + 1]
            _sum_rows(volume, z, planes[1:])
            _sum_middle_axis(planes[1:], _CPU_CHUNK_WIDTH)
            _sum_middle_axis(planes.reshape(1, len(planes), -1), _CPU_CHUNK_WIDTH)
    else:
        tile_count = (depth - 1) * -(-(height - 1) // _TILE_SIZE)
        _sum_rows_by_tile.with_grid(tile_count, _GPU_BLOCK_SIZE)(volume, out[1:])
        for sums in (out[1:], out.reshape(1, depth, -1)):
            chunk_count = len(sums) * -(-sums.shape[2] // _GPU_BLOCK_SIZE)
            _sum_middle_axis.with_grid(chunk_count, _GPU_BLOCK_SIZE)(sums, _GPU_BLOCK_SIZE)
    return out
