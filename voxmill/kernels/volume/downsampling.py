"""One value for each block of voxels. A block that the volume truncates repeats its last voxel."""

import math
from collections.abc import Callable, Iterator

import numpy as np

from voxmill.kernels.arrays import (
    Array,
    Float2D,
    Float3D,
    Generic3D,
    get_array_module,
    upload_constant,
)
from voxmill.kernels.backends.dispatch import kernel, overload_kernel
from voxmill.kernels.loops import (
    BLOCK_COUNT,
    BLOCK_INDEX,
    COLUMN,
    COLUMNS,
    ON_GPU,
    ROW,
    ROWS,
    to_int32,
)
from voxmill.kernels.volume.boxes import Box, BoxReader, Index, to_index

# On the CPU, the three passes work through this many voxels at a time, so as to stay in cache.
_CACHED_VOXELS = 1 << 18
# The pass along z treats a plane as rows of this length, which gives a GPU enough threads.
_CHUNK_LENGTH = 1024


def count_blocks(shape: Index, block: Index) -> Index:
    return to_index([math.ceil(length / step) for length, step in zip(shape, block, strict=True)])


def average_blocks(read: BoxReader, voxels: Box, block: Index, max_voxels: int) -> Array:
    """Return the float32 mean of each block in `voxels`, read in slabs of about `max_voxels`."""
    return _reduce_slabs(read, voxels, block, max_voxels, _average_slab)


def sample_blocks(read: BoxReader, voxels: Box, block: Index, max_voxels: int) -> Array:
    """Return the central voxel of each block in `voxels`, read in slabs of about `max_voxels`."""
    return _reduce_slabs(read, voxels, block, max_voxels, _sample_slab)


def split_into_slabs(voxels: Box, max_voxels: int, multiple: int = 1) -> Iterator[Box]:
    """Yield axial slabs of up to `max_voxels`, with a depth that is a multiple of `multiple`."""
    depth = max(1, max_voxels // (multiple * math.prod(voxels.shape[1:]))) * multiple
    if voxels.size <= max_voxels:
        depth = voxels.shape[0]
    for z in range(voxels.start[0], voxels.stop[0], depth):
        yield Box((z, *voxels.start[1:]), (min(z + depth, voxels.stop[0]), *voxels.stop[1:]))


def _reduce_slabs(
    read: BoxReader,
    voxels: Box,
    block: Index,
    max_voxels: int,
    reduce: Callable[[Array, Index], Array],
) -> Array:
    parts = [reduce(read(slab), block) for slab in split_into_slabs(voxels, max_voxels, block[0])]
    result: Array = parts[0] if len(parts) == 1 else get_array_module(*parts).concatenate(parts)
    return result


def _sample_slab(values: Array, block: Index) -> Array:
    xp = get_array_module(values)
    for axis, (length, step) in enumerate(zip(values.shape, block, strict=True)):
        if step > 1:
            middles = np.minimum(np.arange(0, length, step) + step // 2, length - 1)
            values = values.take(upload_constant(xp, middles), axis)
    return values


def _average_slab(values: Array, block: Index) -> Array:
    xp = get_array_module(values)
    dtype = values.dtype if values.dtype in _AVERAGE_ROWS else np.dtype(np.float32)
    if block == (1, 1, 1):
        converted: Array = xp.ascontiguousarray(values, dtype=np.float32)
        return converted
    out: Array = xp.empty(count_blocks(to_index(values.shape), block), np.float32)
    _, height, width = values.shape
    step = max(1, _CACHED_VOXELS // (block[0] * height * width)) if xp is np else len(out)
    for z in range(0, len(out), step):
        slab = xp.ascontiguousarray(values[z * block[0] : (z + step) * block[0]], dtype=dtype)
        target = out[z : z + step]
        planes = xp.empty((1, len(target), height * width), np.float32)
        _AVERAGE_ROWS[dtype](slab.reshape(1, len(slab), -1), block[0], planes)
        rows = xp.empty((len(target), out.shape[1], width), np.float32)
        _AVERAGE_ROWS[rows.dtype](planes.reshape(-1, height, width), block[1], rows)
        _average_columns(rows.reshape(-1, width), block[2], target.reshape(-1, out.shape[2]))
    return out


def _average_rows(source: Generic3D, step: int, out: Float3D) -> None:
    count = to_int32(out.shape[1])
    width = to_int32(out.shape[2])
    last = to_int32(source.shape[1] - 1)
    chunks = (width + _CHUNK_LENGTH - 1) // _CHUNK_LENGTH
    for item in range(
        BLOCK_INDEX * ROWS + ROW, to_int32(out.shape[0]) * count * chunks, BLOCK_COUNT * ROWS
    ):
        line = item // chunks
        outer = line // count
        first = (line - outer * count) * step
        start = (item - line * chunks) * _CHUNK_LENGTH
        length = min(width - start, _CHUNK_LENGTH)
        means = out[outer, line - outer * count]
        if ON_GPU:
            for i in range(COLUMN, length, COLUMNS):
                total = np.float32(0)
                for offset in range(step):
                    total += np.float32(source[outer, min(first + offset, last), start + i])
                means[start + i] = total / np.float32(step)
        else:
            for i in range(length):
                means[np.uintp(start + i)] = 0
            for offset in range(step):
                row = source[outer, min(first + offset, last)]
                for i in range(length):
                    means[np.uintp(start + i)] += np.float32(row[np.uintp(start + i)])
            for i in range(length):
                means[np.uintp(start + i)] /= np.float32(step)


_AVERAGE_ROWS = overload_kernel(_average_rows, np.int16, np.float32)


@kernel
def _average_columns(source: Float2D, step: int, out: Float2D) -> None:
    last = to_int32(source.shape[1] - 1)
    for y in range(BLOCK_INDEX * ROWS + ROW, out.shape[0], BLOCK_COUNT * ROWS):
        for x in range(COLUMN, to_int32(out.shape[1]), COLUMNS):
            total = np.float32(0)
            for offset in range(step):
                total += source[y, np.uintp(min(x * step + offset, last))]
            out[y, x] = total / np.float32(step)
