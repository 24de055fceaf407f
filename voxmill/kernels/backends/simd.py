"""SIMD vectors: adjacent floats that a kernel handles as one value.

LLVM vectorises only innermost loops, so it cannot keep a sum over taps or voxels in a vector
register. A kernel that needs this steps through its data one vector at a time::

    for offset in range(GLOBAL_INDEX * SIMD_WIDTH, count, GRID_SIZE * SIMD_WIDTH):
        total = simd_broadcast(np.float32(0))
        for tap in range(taps):
            total += simd_load(row, offset + tap * stride)
        simd_store(out, offset, total)

On the CPU a vector has `SIMD_WIDTH` floats. On the GPU `SIMD_WIDTH` is 1, and the scalar functions
below run. `+ - * /` and `multiply_add` are elementwise on vectors, so the width never changes a
result. Callers pad their rows with `round_up_to_simd_width`.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from voxmill.kernels.arrays import Array, get_array_module
from voxmill.kernels.loops import helper

SIMD_WIDTH = 8
_CACHE_LINE_BYTES = 64


def round_up_to_simd_width(count: int) -> int:
    return -(-count // SIMD_WIDTH) * SIMD_WIDTH


def allocate_aligned(like: Array, shape: Sequence[int]) -> Array:
    """Allocate float32 on the device of `like`, aligned so that no vector spans two cache lines."""
    xp = get_array_module(like)
    size = math.prod(shape)
    buffer: Array = xp.empty(size + _CACHE_LINE_BYTES // 4, np.float32)
    offset = -buffer.ctypes.data % _CACHE_LINE_BYTES // 4 if xp is np else 0
    return buffer[offset : offset + size].reshape(shape)


@helper
def simd_load(row: Array, offset: Any) -> Any:
    return row[offset]


@helper
def simd_store(row: Array, offset: Any, value: Any) -> None:
    row[offset] = value


@helper
def simd_broadcast(value: Any) -> Any:
    """Return a vector with `value` in every lane."""
    return value


@helper
def simd_abs(value: Any) -> Any:
    return np.absolute(value)


@helper
def simd_max(a: Any, b: Any) -> Any:
    return a if a > b else b


@helper
def simd_sqrt(value: Any) -> Any:
    return np.sqrt(value)
