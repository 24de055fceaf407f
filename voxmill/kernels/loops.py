"""Hot loops written once, for Numba on the CPU and for `cupyx.jit` on the GPU.

A kernel is a plain function that fills arrays which its caller allocated, with a decorator from
`backends.dispatch`. It distributes its work in one of three ways::

    for item in range(GLOBAL_INDEX, count, GRID_SIZE):    # a thread for each item

    for row in range(BLOCK_INDEX, rows, BLOCK_COUNT):     # a block of threads for each row
        for x in range(THREAD_INDEX, width, BLOCK_SIZE):

    for z in range(BLOCK_INDEX, depth, BLOCK_COUNT):      # a block for each plane
        for y in range(ROW, height, ROWS):                # a warp for each row
            for x in range(COLUMN, width, COLUMNS):

On the CPU each pair is the constants 0 and 1, which leaves serial loops that LLVM vectorises. On
the GPU they are thread indices. In global memory a thread reads back only what it wrote itself,
and what several threads write goes through `atomic_add`, `atomic_min` or `atomic_max`. A block can
exchange values through `shared_array` and `sync_threads`. Where the devices need different loop
orders, an `if ON_GPU:` statement selects one at compile time, and both call the same helpers.

`cupyx.jit` sets the limits of the language. There are no slices (`array[z, y]` does give a row),
no allocation and no chained comparisons, a variable keeps one type, and a variable that is first
set by unpacking must not be set again at the top level. Numba widens to 64 bits, so float
constants are written `np.float32(0.5)`. It also tests signed indices for wrap-around, which stops
vectorisation, so computed indices in inner loops are written `np.uintp(start + x)`.
Loops that LLVM cannot vectorise by itself use `backends.simd`.
"""

import inspect
from collections.abc import Callable, Mapping
from types import FunctionType
from typing import Any, TypeVar, get_args

import numpy as np
from numpy.typing import DTypeLike

from voxmill.kernels.arrays import Array, get_array_module

GLOBAL_INDEX, GRID_SIZE = 0, 1
BLOCK_INDEX, BLOCK_COUNT = 0, 1
THREAD_INDEX, BLOCK_SIZE = 0, 1
ROW, ROWS = 0, 1
COLUMN, COLUMNS = 0, 1
ON_GPU: bool = False

# A cast whose result mypy accepts as an index. Shapes are 64-bit, which a GPU divides slowly.
to_int32: Callable[[Any], int] = np.int32  # type: ignore[assignment]

_SCALAR_TYPES = {int: (np.int32, 0), float: (np.float32, 0)}
_GPU_SEGMENT_LENGTH = 16

F = TypeVar("F", bound=Callable[..., Any])

_HELPERS: set[Callable[..., Any]] = set()


class KernelSource:
    """A kernel's Python function, and the one signature for which it is compiled."""

    def __init__(self, function: Callable[..., None], reorder_sums: bool, dtype: Any) -> None:
        """`dtype` is the element type of parameters that are annotated `Generic3D`."""
        self.function = function
        self.reorder_sums = reorder_sums
        annotations = (
            _SCALAR_TYPES.get(parameter.annotation) or get_args(parameter.annotation)[1:]
            for parameter in inspect.signature(function).parameters.values()
        )
        # (dtype, ndim) for each parameter. A scalar has an ndim of 0.
        self.signature: list[tuple[type, int]] = [
            (element or dtype, ndim) for element, ndim in annotations
        ]


def helper(function: F) -> F:
    """Mark a function that kernels call. Numba's cache sees edits only in the kernel's file."""
    _HELPERS.add(function)
    return function


def atomic_add(array: Array, index: Any, value: Any) -> Any:
    """`array[index] += value` on a row that other threads may update. Returns the old value."""
    previous = array[index]
    array[index] = previous + value
    return previous


def atomic_min(array: Array, index: Any, value: Any) -> Any:
    """Atomically set `array[index] = min(array[index], value)`. Returns the old value."""
    previous = array[index]
    array[index] = min(previous, value)
    return previous


def atomic_max(array: Array, index: Any, value: Any) -> None:
    """`array[index] = max(array[index], value)`, on integers that other threads may update."""
    array[index] = max(array[index], value)


def float_to_bits(value: Any) -> Any:
    """A float32's bit pattern as int32. For values that are not negative, it keeps their order."""
    return np.float32(value).view(np.int32)


def bits_to_float(bits: Any) -> Any:
    """The inverse of `float_to_bits`."""
    return np.int32(bits).view(np.float32)


def local_array(dtype: DTypeLike, size: int) -> Array:
    """An uninitialised 1D array for one thread. `size` is a literal or a module's constant."""
    return np.empty(size, dtype)


def shared_array(dtype: DTypeLike, size: int) -> Array:
    """Like `local_array`, but in a GPU's shared memory: one array for the whole block."""
    return np.empty(size, dtype)


def sync_threads() -> None:
    """A barrier that every thread of the block must reach. It has no effect on the CPU."""


def multiply_add(a: Any, b: Any, c: Any) -> Any:
    """`a * b + c` in float32, as one instruction."""
    return np.float32(a * b + c)


def get_segment_length(like: Array, row_length: int) -> int:
    """Return the number of voxels of a row per thread, for kernels that sum runs of equal labels.

    Short segments give a GPU enough threads, and keep their reads in adjacent sectors.
    """
    return row_length if get_array_module(like) is np else min(row_length, _GPU_SEGMENT_LENGTH)


def rebind_globals(
    function: Callable[..., Any],
    names: Mapping[str, object],
    compile_helper: Callable[[Callable[..., Any]], object],
) -> FunctionType:
    """Copy `function`, with its globals replaced by a device's `names` and by compiled helpers."""
    scope = dict(function.__globals__)
    for name in scope.keys() & set(function.__code__.co_names):
        if name in names:
            scope[name] = names[name]
        elif isinstance(scope[name], FunctionType) and scope[name] in _HELPERS:
            scope[name] = compile_helper(rebind_globals(scope[name], names, compile_helper))
    return FunctionType(function.__code__, scope, function.__name__)
