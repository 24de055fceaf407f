"""The decorators that turn a function into a kernel, which runs on its arguments' device."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from voxmill.kernels.arrays import get_array_module
from voxmill.kernels.loops import KernelSource

GPU_BLOCK_COUNT = 2048
GPU_BLOCK_SIZE = 128
# A sized grid has at most this many times `GPU_BLOCK_COUNT` blocks. Beyond that its loops repeat.
_MAX_GRID_FACTOR = 32

GPU_KERNELS: list["Kernel[...]"] = []
CPU_KERNELS: list["Kernel[...]"] = []


class Kernel[**P](KernelSource):
    """A hot loop, compiled on first use for the device that holds its arguments."""

    def __init__(self, function: Callable[P, None], reorder_sums: bool, dtype: Any = None) -> None:
        super().__init__(function, reorder_sums, dtype)

    def __call__(self, *args: P.args, **_: P.kwargs) -> None:
        self._launch(GPU_BLOCK_COUNT, GPU_BLOCK_SIZE, *args)

    def with_thread_count(self, thread_count: int) -> Callable[P, None]:
        """Bind a GPU grid of about `thread_count` threads."""
        return self.with_grid(-(-thread_count // GPU_BLOCK_SIZE), GPU_BLOCK_SIZE)

    def with_grid(self, block_count: int, block_size: int) -> Callable[P, None]:
        """Bind a GPU grid of up to `block_count` blocks of `block_size` threads."""
        block_count = min(max(block_count, 1), _MAX_GRID_FACTOR * GPU_BLOCK_COUNT)
        return functools.partial(self._launch, block_count, block_size)

    @functools.cached_property
    def cpu_function(self) -> Callable[..., None]:
        from voxmill.kernels.backends import numba_backend

        return numba_backend.compile_kernel(self, self._list_related_kernels())

    def _list_related_kernels(self) -> list["Kernel[...]"]:
        """List the kernels likely to be needed next: those of this module, then of its package."""
        module, index = self.function.__module__, CPU_KERNELS.index(self)
        package = module.rpartition(".")[0] or module
        others = CPU_KERNELS[index + 1 :] + CPU_KERNELS[:index]
        related = [other for other in others if other.function.__module__.startswith(package)]
        return sorted(related, key=lambda other: other.function.__module__ != module)

    def _launch(self, block_count: int, block_size: int, *args: Any) -> None:
        if get_array_module(*args) is np:
            try:
                self.cpu_function(*args)
            except TypeError:
                # No signature matched, as for a read-only input from another worker.
                self.cpu_function(*map(_ensure_writable, args))
        else:
            from voxmill.kernels.backends import cupy_backend

            cupy_backend.launch_kernel(self, block_count, block_size, *args)


def _ensure_writable(argument: Any) -> Any:
    read_only = isinstance(argument, np.ndarray) and not argument.flags.writeable
    return argument.copy() if read_only else argument


def kernel[**P](function: Callable[P, None]) -> Kernel[P]:
    """Mark a hot loop. Its arithmetic runs in the order written, whatever the array's size."""
    return _register_for_all_devices(Kernel(function, reorder_sums=False))


def summing_kernel[**P](function: Callable[P, None]) -> Kernel[P]:
    """Mark a hot loop whose float sums may be reordered, so that they vectorise."""
    return _register_for_all_devices(Kernel(function, reorder_sums=True))


def gpu_kernel[**P](function: Callable[P, None]) -> Kernel[P]:
    """Mark a driver that only a GPU runs. A `cpu_kernel` calls the same helpers on the CPU."""
    GPU_KERNELS.append(instance := Kernel(function, reorder_sums=False))
    return instance


def overload_kernel[**P](function: Callable[P, None], *dtypes: type) -> dict[Any, Kernel[P]]:
    """One `kernel` for each element type of the `Generic3D` parameters, keyed by `np.dtype`."""
    return {
        np.dtype(dtype): _register_for_all_devices(Kernel(function, False, dtype))
        for dtype in dtypes
    }


def cpu_kernel[**P](function: Callable[P, None]) -> Kernel[P]:
    """Mark a hot loop that is serial or needs float64, and so is given only NumPy arrays."""
    return _register_for_cpu(Kernel(function, reorder_sums=False))


def summing_cpu_kernel[**P](function: Callable[P, None]) -> Kernel[P]:
    """Mark a `cpu_kernel` whose float sums may be reordered."""
    return _register_for_cpu(Kernel(function, reorder_sums=True))


def _register_for_all_devices[**P](instance: Kernel[P]) -> Kernel[P]:
    GPU_KERNELS.append(instance)
    return _register_for_cpu(instance)


def _register_for_cpu[**P](instance: Kernel[P]) -> Kernel[P]:
    CPU_KERNELS.append(instance)
    return instance
