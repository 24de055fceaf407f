"""Finds the workers whose GPU a job can use, which requires that it agrees with the CPU."""

import asyncio
import logging
import os
import threading
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from voxmill.cluster.connection import Connection
from voxmill.cluster.devices import GPU, NO_CUPY, NoGpuError
from voxmill.cluster.versions import get_versions
from voxmill.kernels.arrays import get_free_gpu_bytes
from voxmill.storage.store import digest

if TYPE_CHECKING:
    from distributed import Worker

log = logging.getLogger("voxmill")

_NOTICE_SECONDS = 5

_self_check_lock = threading.Lock()
_self_check_errors: dict[str, str | None] = {}


@dataclass(frozen=True)
class Gpu:
    name: str
    free_bytes: int


def select_gpus(connection: Connection, device: str) -> dict[str, Gpu]:
    """Return the GPUs that a job is to use, by worker. With none, it runs on the CPU."""
    return {} if device == "cpu" else choose_gpus(get_gpu_reports(connection), device)


def get_gpu_reports(
    connection: Connection, workers: list[str] | None = None
) -> dict[str, Gpu | str | None]:
    """Return for each worker its GPU, or why that cannot be used, or None if it declares none."""
    from voxmill.cluster.dask_internals import count_gpu_slots
    from voxmill.cluster.plugins import GpuResourcePlugin, needs_gpu_resource

    client = connection.client
    if any(client.run(needs_gpu_resource, workers=workers, on_error="ignore").values()):
        client.register_plugin(GpuResourcePlugin(), name=connection.plugin_name)
    slots = client.run(count_gpu_slots, workers=workers, on_error="ignore")
    reports: dict[str, Gpu | str | None] = dict.fromkeys(slots)
    if gpu_workers := [address for address, count in slots.items() if count]:
        message = "Checking the GPUs against the CPU. The first check compiles all kernels."
        notice = threading.Timer(_NOTICE_SECONDS, log.info, [message])
        notice.start()
        try:
            responses = client.run(_report_gpu, workers=gpu_workers, on_error="return")
        finally:
            notice.cancel()
        for address in gpu_workers:
            response = responses.get(address)
            is_valid = isinstance(response, Gpu | str)
            reports[address] = response if is_valid else f"it died in the self-check ({response!r})"
    return reports


def choose_gpus(reports: dict[str, Gpu | str | None], device: str) -> dict[str, Gpu]:
    """Return the usable GPUs, or raise `NoGpuError` if `device` is "gpu" and there are none."""
    # Any worker with the resource may be given any GPU task, so one faulty GPU rules out all.
    faults = [
        f"worker {key}: {report}" for key, report in reports.items() if isinstance(report, str)
    ]
    gpus = {address: report for address, report in reports.items() if isinstance(report, Gpu)}
    if device == "gpu" and (faults or not gpus):
        hint = f"no worker has one (start a worker with --resources {GPU}=1, or with dask-cuda)"
        raise NoGpuError("; ".join(faults) or hint)
    if faults:
        log.warning("Running on the CPU, because a GPU cannot be used: %s", "; ".join(faults))
        return {}
    return gpus


def verify_gpu() -> str | None:
    """Return why the current GPU fails the self-check, or None.

    A pass is cached for this GPU, driver, CuPy and voxmill, beside CuPy's compiled kernels.
    """
    import cupy

    runtime = cupy.cuda.runtime
    properties = runtime.getDeviceProperties(runtime.getDevice())
    versions = runtime.driverGetVersion(), runtime.runtimeGetVersion(), cupy.__version__
    key = digest(
        repr(properties["name"]),
        repr(properties["uuid"]),
        _read_driver_build(),
        versions,
        get_versions(),
    )
    directory = Path(os.environ.get("CUPY_CACHE_DIR", "~/.cupy/kernel_cache")).expanduser()
    marker = directory / f"voxmill-{key}.verified"
    with _self_check_lock:
        if key in _self_check_errors or marker.exists():
            return _self_check_errors.get(key)
        from voxmill.kernels.self_check import find_gpu_mismatch

        mismatch = find_gpu_mismatch()
        _self_check_errors[key] = (
            mismatch and f"it failed the self-check on a synthetic phantom: {mismatch}"
        )
    if mismatch:
        return _self_check_errors[key]
    # With a read-only cache, each process repeats the check.
    with suppress(OSError):
        directory.mkdir(parents=True, exist_ok=True)
        marker.touch()
    return None


def _read_driver_build() -> str:
    """CUDA reports only the version of its interface, which many driver builds share."""
    path = Path("/proc/driver/nvidia/version")
    return path.read_text() if path.exists() else ""


async def _report_gpu(dask_worker: "Worker") -> Gpu | str:
    from voxmill.cluster.dask_internals import count_gpu_slots

    # Starting CUDA takes seconds, during which the worker must stay responsive.
    return await asyncio.to_thread(_inspect_gpu, count_gpu_slots(dask_worker))


def _inspect_gpu(task_count: int) -> Gpu | str:
    try:
        import cupy

        # That CuPy imports proves nothing: this needs the driver, a GPU and the compiler.
        int(cupy.arange(2).sum())
        name = cupy.cuda.runtime.getDeviceProperties(cupy.cuda.runtime.getDevice())["name"]
        return verify_gpu() or Gpu(name.decode(), get_free_gpu_bytes() // task_count)
    except Exception as error:
        is_missing = isinstance(error, ModuleNotFoundError) and error.name == "cupy"
        return NO_CUPY if is_missing else " ".join(f"{type(error).__name__}: {error}".split())
