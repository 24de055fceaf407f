"""Creates a Dask client, for a new cluster on this machine or for a running one."""

import copy
import importlib
import json
import logging
import multiprocessing
import os
import signal
import tempfile
import threading
import warnings
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

from voxmill.cluster.devices import GPU, list_local_gpus
from voxmill.errors import VoxmillError
from voxmill.limits import Device, WorkerCount
from voxmill.validation import validate

if TYPE_CHECKING:
    from distributed import Client, LocalCluster, Scheduler, Security

LOOPBACK = "127.0.0.1"
PRELOAD_VARIABLE = "VOXMILL_PRELOAD"

_TLS_FIX = "voxmill.cluster.tls_errors"
_DASHBOARD_PORT = 8787
_CONNECT_TIMEOUT_SECONDS = 10
_START_TIMEOUT_SECONDS = 120
# A worker is restarted after one to two times this long without a heartbeat.
_WORKER_TTL_SECONDS = 40
# What a thread needs for the largest chunk with its halo.
_BYTES_PER_THREAD = 1 << 30
# While one task computes, the others decompress and compress their stored arrays.
_GPU_WORKER_THREADS = 4
_WORKER_ENVIRONMENT = {
    # Tasks are the unit of parallelism, so libraries get one thread each.
    "OMP_NUM_THREADS": "1",
    "ZARR_CODEC_PIPELINE__MAX_WORKERS": "1",
    "MKL_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "ITK_GLOBAL_DEFAULT_NUMBER_OF_THREADS": "1",
    # Dask's own setting makes glibc fetch fresh pages for every array over 128 kB.
    "MALLOC_MMAP_THRESHOLD_": str(8 << 20),
    "MALLOC_TRIM_THRESHOLD_": str(32 << 20),
    "MALLOC_ARENA_MAX": "2",
}
# Explanations of Dask's TLS errors, which differ only in their text.
_TLS_CAUSES = {
    "TLS expects a `ssl_context`": "this client has no certificate: name it in DASK_CONFIG",
    "TLS certificate does not match": "its certificate has expired, or is another cluster's",
    "encryption required": "Dask is set to require TLS, so the address must start with tls://",
    "<TCP (closed)": "it closed the connection. If it uses TLS, the address must start with tls://",
}


@contextmanager
def local_cluster(
    workers: int | None = None,
    processes: bool = True,
    preload: Sequence[str] = (),
    device: str = "auto",
) -> Iterator["Client"]:
    """Start a cluster that fits this machine's cores and memory, cgroup limits included.

    It listens on loopback only, and accepts only the TLS credentials of the client that it yields.

    Parameters
    ----------
    workers : int, optional
        The number of single-threaded CPU workers. By default there is a thread for each core, but
        at most one for each GiB of memory.
    processes : bool, default True
        Run workers as processes, for which a script needs the `if __name__ == "__main__":` guard.
    preload : sequence of str
        Modules to import once for all worker processes. This process imports the first of them.
    device : {"auto", "cpu", "gpu"}, default "auto"
        Unless "cpu", add a worker for each visible GPU (without `processes`, for the first).

    Yields
    ------
    distributed.Client

    Examples
    --------
    >>> with local_cluster(workers=2) as client:
    ...     ct.features("phantoms", "features", ["histogram"], client=client)
    """
    validate(workers, WorkerCount | None, "workers")
    validate(device, Device, "device")
    gpus = list_local_gpus(device)[: None if processes else 1]
    method = _start_fork_server(preload) if processes else "spawn"

    import dask.config
    from dask.system import CPU_COUNT
    from distributed import Client, LocalCluster
    from distributed.deploy.utils import nprocesses_nthreads
    from distributed.system import MEMORY_LIMIT

    from voxmill.cluster.credentials import create_credentials
    from voxmill.cluster.dashboard import HTTP_SETTINGS, PAGES
    from voxmill.cluster.dask_internals import LazyDashboard

    for module in (_TLS_FIX, *preload[:1]):
        importlib.import_module(module)
    cores = max(1, min(CPU_COUNT, MEMORY_LIMIT // _BYTES_PER_THREAD))
    if workers is not None:
        threads = 1
    elif processes:
        workers, threads = nprocesses_nthreads(cores)
    else:
        workers, threads = 1, cores
    settings = {
        "distributed.worker.multiprocessing-method": method,
        "distributed.nanny.pre-spawn-environ": {},
        "distributed.nanny.environ": _WORKER_ENVIRONMENT,
        # Sampling every thread's stack a hundred times a second slows tasks down.
        "distributed.worker.profile.enabled": False,
        # Dask queues all dependents of a task on its worker, and by default spreads them after 1 s.
        "distributed.scheduler.work-stealing-interval": "20ms",
        "distributed.scheduler.worker-ttl": _WORKER_TTL_SECONDS,
        "distributed.worker.preload": [*dask.config.get("distributed.worker.preload"), _TLS_FIX],
        **HTTP_SETTINGS,
    }
    with ExitStack() as stack:
        # Workers spill results here. Dask's default directory is shared by all users.
        settings["temporary-directory"] = stack.enter_context(
            tempfile.TemporaryDirectory(
                prefix="voxmill-",
                dir=dask.config.get("temporary-directory"),
                ignore_cleanup_errors=True,
            )
        )
        stack.enter_context(dask.config.set(settings))
        with _defer_interrupt(), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Port .* is already in use")
            cluster = LocalCluster(
                n_workers=workers,
                threads_per_worker=threads,
                processes=processes,
                memory_limit=MEMORY_LIMIT // (workers + len(gpus)),
                protocol="tls://",
                security=create_credentials(),
                host=LOOPBACK,
                dashboard_address=f"{LOOPBACK}:{_DASHBOARD_PORT}",
                scheduler_kwargs={"dashboard": False},
                silence_logs=logging.CRITICAL,
            )
            stack.enter_context(cluster)
        LazyDashboard(cast("Scheduler", cluster.scheduler), PAGES)
        with Client(cluster, set_as_default=False) as client:
            if gpus:
                _add_gpu_workers(cluster, gpus, processes)
                client.wait_for_workers(workers + len(gpus), timeout=_START_TIMEOUT_SECONDS)
            yield client


@contextmanager
def connect_to_cluster(address: str, security: "Security | None" = None) -> Iterator["Client"]:
    """Connect to the scheduler at `address`, which may also be the path of a scheduler file.

    Without `security`, TLS comes from Dask's own configuration.
    """
    from distributed import Client

    importlib.import_module(_TLS_FIX)
    address = _resolve_address(address)
    try:
        client = Client(
            address, timeout=_CONNECT_TIMEOUT_SECONDS, security=security, set_as_default=False
        )
    except (OSError, ValueError, TypeError, RuntimeError) as error:
        cause = next((cause for text, cause in _TLS_CAUSES.items() if text in str(error)), error)
        raise VoxmillError(f"cannot reach a Dask scheduler at {address}: {cause}") from None
    try:
        yield client
    finally:
        # Closing a client that is trying to reach a lost scheduler logs a long traceback.
        log = logging.getLogger("distributed.client")
        was_disabled, log.disabled = log.disabled, True
        try:
            client.close()
        finally:
            log.disabled = was_disabled


def get_current_client() -> "Client | None":
    """Return Dask's default client, if there is one."""
    from distributed import default_client

    try:
        client: Client = default_client()
    except ValueError:
        return None
    return client


def _resolve_address(address: str) -> str:
    """Dask's `scheduler_file` argument would wait indefinitely for a missing or invalid file."""
    if "://" in address or (":" in address and not Path(address).is_file()):
        return address
    try:
        return str(json.loads(Path(address).read_bytes())["address"])
    except (OSError, ValueError, LookupError, TypeError) as error:
        cause = error.strerror if isinstance(error, OSError) else 'it is not JSON with an "address"'
        raise VoxmillError(
            f"cannot reach a Dask scheduler at {address}: expected an address such as "
            f"tls://HOST:8786, or a scheduler file ({cause})"
        ) from None


def get_client_security(scheduler: "Scheduler") -> "Security":
    """Return the scheduler's credentials for a client on its machine, which may have no others."""
    security: Any = copy.copy(scheduler.security)
    security.tls_client_cert = security.tls_scheduler_cert
    security.tls_client_key = security.tls_scheduler_key
    return cast("Security", security)


@contextmanager
def _defer_interrupt() -> Iterator[None]:
    """The first Ctrl-C takes effect after the block: Dask cannot close a half-started cluster."""
    handler = signal.getsignal(signal.SIGINT)
    if threading.current_thread() is not threading.main_thread() or not callable(handler):
        yield
        return
    signal.signal(signal.SIGINT, lambda *_: signal.signal(signal.SIGINT, handler))
    try:
        yield
    finally:
        if signal.signal(signal.SIGINT, handler) == handler:
            signal.raise_signal(signal.SIGINT)


def _add_gpu_workers(cluster: "LocalCluster", gpus: Sequence[str], processes: bool) -> None:
    for index, gpu in enumerate(gpus):
        threads = _GPU_WORKER_THREADS if processes else 1
        options = {**cluster.new_spec["options"], "nthreads": threads, "resources": {GPU: threads}}
        if processes:
            options["env"] = {"CUDA_VISIBLE_DEVICES": gpu}
        cluster.worker_spec[f"gpu-{index}"] = {**cluster.new_spec, "options": options}
    cluster.scale(len(cluster.worker_spec))


def _start_fork_server(preload: Sequence[str]) -> str:
    """Start the process that workers are forked from. Return the start method to use."""
    if "forkserver" not in multiprocessing.get_all_start_methods():
        return "spawn"
    from multiprocessing import forkserver

    forkserver.set_forkserver_preload(["voxmill.cluster.fork_server"])
    modules = ["distributed", "fsspec", _TLS_FIX, "voxmill.cluster.plugins", *preload]
    environment = {**_WORKER_ENVIRONMENT, PRELOAD_VARIABLE: " ".join(modules)}
    added = environment.keys() - os.environ.keys()
    os.environ.update({name: environment[name] for name in added})
    try:
        forkserver.ensure_running()
    finally:
        for name in added:
            del os.environ[name]
    return "forkserver"
