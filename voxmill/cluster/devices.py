"""Detects GPUs. A worker owns one through Dask's `GPU` resource, which tasks request."""

import ctypes
import importlib.util
import os

from voxmill.errors import VoxmillError

GPU = "GPU"

NO_CUPY = "CuPy is not installed (in voxmill's checkout: pip install '.[cuda13]', or cuda12)"


class NoGpuError(VoxmillError):
    """A GPU was requested, and none can be used."""

    def __str__(self) -> str:
        return f"cannot run on a GPU: {self.args[0]}"


def list_local_gpus(device: str) -> list[str]:
    """Return the `CUDA_VISIBLE_DEVICES` value of each GPU that `device` selects on this machine."""
    if device == "cpu":
        return []
    try:
        count = _count_gpus()
    except NoGpuError:
        if device == "gpu":
            raise
        return []
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    names = visible.split(",") if visible else map(str, range(count))
    return [name.strip() for name in names][:count]


def _count_gpus() -> int:
    """Query the driver directly, so that this process need not import CuPy."""
    if importlib.util.find_spec("cupy") is None:
        raise NoGpuError(NO_CUPY)
    driver, count = _load_driver(), ctypes.c_int(0)
    status = driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.pointer(count))
    if not count.value:
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        hint = "" if visible is None else f", and CUDA_VISIBLE_DEVICES is {visible!r}"
        raise NoGpuError(f"NVIDIA's driver shows none (CUDA status {status}){hint}")
    return count.value


def _load_driver() -> ctypes.CDLL:
    try:
        return ctypes.CDLL("nvcuda.dll" if os.name == "nt" else "libcuda.so.1")
    except OSError:
        raise NoGpuError("this machine has no NVIDIA driver") from None
