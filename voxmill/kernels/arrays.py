"""Array types. In a kernel's annotations they are also its one compiled signature."""

import functools
import importlib
import sys
from types import ModuleType
from typing import Annotated, Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]

Float1D = Annotated[Array, np.float32, 1]
Float2D = Annotated[Array, np.float32, 2]
Float3D = Annotated[Array, np.float32, 3]
Double1D = Annotated[Array, np.float64, 1]
Double2D = Annotated[Array, np.float64, 2]
Double3D = Annotated[Array, np.float64, 3]
Int1D = Annotated[Array, np.int32, 1]
Int2D = Annotated[Array, np.int32, 2]
Int3D = Annotated[Array, np.int32, 3]
Long1D = Annotated[Array, np.int64, 1]
Long2D = Annotated[Array, np.int64, 2]
Byte1D = Annotated[Array, np.uint8, 1]
Byte2D = Annotated[Array, np.uint8, 2]
Byte3D = Annotated[Array, np.uint8, 3]
# The element type is set by `loops.overload_kernel`.
Generic3D = Annotated[Array, None, 3]
# Sums that many threads add to. CUDA has 64-bit atomics only for unsigned integers.
Sum1D = Annotated[Array, np.uint64, 1]
Sum2D = Annotated[Array, np.uint64, 2]
Sum3D = Annotated[Array, np.uint64, 3]


def get_array_module(*arrays: object) -> ModuleType:
    """Return CuPy if any of `arrays` is on a GPU, else NumPy. Never imports CuPy."""
    cupy = sys.modules.get("cupy")
    if cupy is not None and any(isinstance(array, cupy.ndarray) for array in arrays):
        return cupy
    return np


def get_device_module(device: str) -> ModuleType:
    """Return NumPy for "cpu", and CuPy for "gpu"."""
    return importlib.import_module({"cpu": "numpy", "gpu": "cupy"}[device])


def to_device(array: Array, device: str) -> Array:
    device_array: Array = get_device_module(device).asarray(array)
    return device_array


def to_host(array: Array) -> Array:
    xp = get_array_module(array)
    return array if xp is np else np.asarray(xp.asnumpy(array))


def upload_constant(xp: ModuleType, array: Array) -> Array:
    """Copy a small host array to the device of `xp`. The result is cached: do not modify it."""
    if xp is np:
        return array
    return _upload(xp, xp.cuda.runtime.getDevice(), array.tobytes(), array.dtype, array.shape)


@functools.lru_cache(512)
def _upload(
    xp: ModuleType, _device: int, content: bytes, dtype: np.dtype[Any], shape: tuple[int, ...]
) -> Array:
    device_array: Array = xp.asarray(np.frombuffer(content, dtype).reshape(shape))
    return device_array


def clear_constants() -> None:
    _upload.cache_clear()


def get_free_gpu_bytes() -> int:
    """Return the bytes that this process can still allocate on its GPU."""
    cupy = get_device_module("gpu")
    return int(cupy.cuda.runtime.memGetInfo()[0] + cupy.get_default_memory_pool().free_bytes())
