"""Compiles the kernels of `loops` for the GPU. All use of CuPy's private modules is here."""

import os
import threading
import warnings
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

import cupy
import numpy as np
from cupyx import jit
from cupyx.jit import _compile, _cuda_types
from cupyx.jit._internal_types import BuiltinFunc, Data

from voxmill.kernels import loops
from voxmill.kernels.arrays import get_array_module


class _DeviceNumpy:
    """What `np` means inside a kernel: CuPy's ufuncs and NumPy's scalar types."""

    def __getattr__(self, name: str) -> Any:
        attribute = getattr(np, name)
        return getattr(cupy, name) if isinstance(attribute, np.ufunc) else attribute


class _LocalMemory(_cuda_types.SharedMem):  # type: ignore[misc]
    def declvar(self, name: str, _initial: Any) -> str:
        return f"{self.child_type} {name}[{self._size}]"


class _LocalArray(BuiltinFunc):  # type: ignore[misc]
    def call_const(self, env: Any, dtype: type, size: int) -> Any:
        name, element = env.get_fresh_variable_name(prefix="_local"), _cuda_types.Scalar(dtype)
        env.decls[name] = env.locals[name] = Data(name, _LocalMemory(element, size))
        return Data(name, _cuda_types.Ptr(element))


# The transpiler caches a helper by its argument types, and this type alone defines no hash.
_cuda_types.Tuple.__hash__ = lambda self: hash(str(self))

# A warp, or for an odd block size the largest power of two that divides it.
_COLUMNS = "min(32u, blockDim.x & (0u - blockDim.x))"
_INDICES = {
    "ROW": f"threadIdx.x / {_COLUMNS}",
    "ROWS": f"blockDim.x / {_COLUMNS}",
    "COLUMN": f"threadIdx.x & ({_COLUMNS} - 1u)",
    "COLUMNS": _COLUMNS,
    "GLOBAL_INDEX": "blockIdx.x * blockDim.x + threadIdx.x",
    "GRID_SIZE": "gridDim.x * blockDim.x",
    "BLOCK_INDEX": "blockIdx.x",
    "BLOCK_COUNT": "gridDim.x",
    "THREAD_INDEX": "threadIdx.x",
    "BLOCK_SIZE": "blockDim.x",
}
_INTRINSICS = {
    **{name: Data(f"((int)({code}))", _cuda_types.int32) for name, code in _INDICES.items()},
    "SIMD_WIDTH": 1,
    "ON_GPU": True,
    "np": _DeviceNumpy(),
    "atomic_add": jit.atomic_add,
    "atomic_min": jit.atomic_min,
    "atomic_max": jit.atomic_max,
    "float_to_bits": cupy._core.create_ufunc("to_bits", ("f->i",), "out0 = __float_as_int(in0)"),
    "bits_to_float": cupy._core.create_ufunc("to_float", ("i->f",), "out0 = __int_as_float(in0)"),
    "local_array": _LocalArray(),
    "shared_array": jit.shared_memory,
    "sync_threads": jit.syncthreads,
    "multiply_add": cupy._core.create_ufunc("fma", ("fff->f",), "out0 = fmaf(in0, in1, in2)"),
}
# Multiplies and adds fuse only in `multiply_add`, as on the CPU, so that both round identically.
# CuPy's assertions would test the strides at every row, and fail for an axis of length 1 in a view.
_OPTIONS = ("--fmad=false", "-DNDEBUG")


# Warning filters are global to the process.
_TRANSPILER_LOCK = threading.Lock()


def generate_cuda_source(kernel: loops.KernelSource) -> str:
    """The CUDA C++ that a launch compiles. Generating it needs no GPU."""
    # Offsets are always 64-bit, so that one signature serves arrays of any size.
    types = [
        _cuda_types.CArray(dtype, ndim, is_c_contiguous=True, index_32_bits=False)
        if ndim
        else _cuda_types.Scalar(dtype)
        for dtype, ndim in kernel.signature
    ]
    with _TRANSPILER_LOCK, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Decorator .* may not supported")
        warnings.filterwarnings("ignore", "cupyx.jit.rawkernel is experimental")
        function = loops.rebind_globals(kernel.function, _INTRINSICS, jit.rawkernel(device=True))
        result = _compile.transpile(
            function, ['extern "C"', "__global__"], "cuda", types, _cuda_types.void
        )
    return str(result.code)


def compile_source(source: str) -> Any:
    """Compile transpiled code for the current GPU, through CuPy's cache on disk."""
    return cupy._core.core.compile_with_cache(source, (*_compile.Generated().options, *_OPTIONS))


def load_kernel(kernel: loops.KernelSource) -> Any:
    return compile_source(generate_cuda_source(kernel)).get_function(kernel.function.__name__)


_load_cached = cupy.memoize(for_each_device=True)(load_kernel)


@contextmanager
def compile_in_background(kernels: Iterable[loops.KernelSource]) -> Iterator[None]:
    """Load `kernels` on all cores. NVRTC takes over a second for each."""
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        results = pool.map(_load_cached, kernels)
        yield
        list(results)


def launch_kernel(
    kernel: loops.KernelSource, block_count: int, block_size: int, *args: Any
) -> None:
    typed_arguments = []
    for index, (argument, (dtype, ndim)) in enumerate(zip(args, kernel.signature, strict=True)):
        # A launch passes raw memory, which the kernel interprets by its signature without checks.
        if ndim and (
            get_array_module(argument) is np
            or (argument.dtype, argument.ndim, argument.flags.c_contiguous) != (dtype, ndim, True)
        ):
            raise TypeError(
                f"{kernel.function.__name__} expected argument {index} on the GPU, as a "
                f"contiguous {ndim}D {dtype.__name__} array, got {type(argument).__module__} "
                f"{argument.dtype} {argument.shape} with strides {argument.strides}"
            )
        typed_arguments.append(argument if ndim else dtype(argument))
    _load_cached(kernel)((block_count,), (block_size,), tuple(typed_arguments))
