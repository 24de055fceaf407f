"""Runs a study in a driver process that outlives its client.

The driver runs on the scheduler's host, so it also outlives any worker. Without a scheduler it
runs on this machine, with its own cluster.
"""

import logging
import pickle
import signal
import subprocess
import sys
import threading
import time
import uuid
from contextlib import nullcontext, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from voxmill.cluster.client import connect_to_cluster, get_client_security, local_cluster
from voxmill.cluster.connection import Connection
from voxmill.errors import VoxmillError
from voxmill.jobs.options import Options
from voxmill.jobs.runner import open_runner
from voxmill.jobs.status import call_on_worker_or_locally
from voxmill.jobs.study.parsing import Study, to_study
from voxmill.jobs.study.paths import resolve_study_paths
from voxmill.jobs.study.running import open_and_run_study
from voxmill.limits import Device, WorkerCount
from voxmill.storage.filesystem import to_path
from voxmill.storage.outputs.status import Status, read_status
from voxmill.storage.store import DEFAULT_STORE, Store
from voxmill.validation import validate_arguments

if TYPE_CHECKING:
    from distributed import Client, Scheduler

_POLL_SECONDS = 0.2
# In the parent process, the error message of each driver that has exited, by its run id.
_exit_messages: dict[str, str] = {}


@dataclass(frozen=True)
class _DriverConfig:
    run_id: str
    study: Study
    directory: Path
    store: str
    device: Device
    worker_count: int | None
    scheduler_address: str = ""
    security: Any = None


@validate_arguments
def detach(
    study: str | Path | Study,
    out: str | Path,
    client: "Client | None" = None,
    store: str | Path = DEFAULT_STORE,
    device: Device = "auto",
    workers: WorkerCount | None = None,
) -> Status:
    """Start a study in another process, and return once it is running.

    Parameters
    ----------
    study : str, Path or Study
        The study file.
    out : str or Path
        The output directory, which `status`, `follow` and `stop` take.
    client : distributed.Client, optional
        The cluster. By default the study starts one on this machine.
    store : str or Path, default "voxmill-store"
        The directory or URL where finished work is kept and reused.
    device : {"auto", "cpu", "gpu"}, default "auto"
        "auto" uses GPUs where workers have them.
    workers : int, optional
        The number of worker processes, if there is no `client`.

    Returns
    -------
    Status
        The run's first status, with the address of its `dashboard`.

    Examples
    --------
    >>> from voxmill import study
    >>> study.detach("study.toml", "results", workers=4).state
    'running'
    """
    study, directory, store_url = to_study(study), to_path(out), Store.from_location(store).url
    config = _DriverConfig(uuid.uuid4().hex, study, directory, store_url, device, workers)
    if client:
        reads = study.list_input_paths()
        with open_runner(
            client, store, device, progress=False, reads=reads, writes_in=directory
        ) as runner:
            runner.run(runner.planner.query("check study", resolve_study_paths, study, directory))
        client.run_on_scheduler(_start_driver_on_scheduler, config)
    else:
        _start_driver(config)
    with Connection(client).translate_errors() if client else nullcontext():
        return _wait_for_status(config, client)


def _wait_for_status(config: _DriverConfig, client: "Client | None") -> Status:
    run_id = config.run_id
    while True:
        message = client.run_on_scheduler(_pop_message, run_id) if client else _pop_message(run_id)
        status = call_on_worker_or_locally(client, read_status, config.directory, is_queued=False)
        if status and status.run == run_id:
            return status
        if message is not None:
            raise VoxmillError(message or "the study's process exited before writing a status")
        time.sleep(_POLL_SECONDS)


def _start_driver_on_scheduler(config: _DriverConfig, dask_scheduler: "Scheduler") -> None:
    security = get_client_security(dask_scheduler)
    _start_driver(replace(config, scheduler_address=dask_scheduler.address, security=security))


def _start_driver(config: _DriverConfig) -> None:
    # In a new session, it receives no signals from the parent's terminal.
    driver = subprocess.Popen(
        [sys.executable, "-m", __name__],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
    )

    def wait_for_exit() -> None:
        output, _ = driver.communicate(pickle.dumps(config))
        _exit_messages[config.run_id] = output.decode().strip()

    threading.Thread(target=wait_for_exit, daemon=True).start()


def _pop_message(run_id: str) -> str | None:
    return _exit_messages.pop(run_id, None)


def _run_driver() -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    logging.disable()
    try:
        config: _DriverConfig = pickle.load(sys.stdin.buffer)
        with (
            connect_to_cluster(config.scheduler_address, config.security)
            if config.scheduler_address
            else local_cluster(config.worker_count, device=config.device)
        ) as client:
            options = Options(
                client=client, store=config.store, device=config.device, progress=False
            )
            open_and_run_study(config.study, config.directory, options, config.run_id)
    except Exception as error:
        # The parent reads only errors at start-up. Later ones are in the status file.
        with suppress(OSError):
            print(error, flush=True)


if __name__ == "__main__":
    _run_driver()
