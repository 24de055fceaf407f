"""Reads the status of a study or a job, and stops it. Neither needs a cluster."""

import logging
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

from voxmill.cluster.connection import Connection
from voxmill.cluster.monitor import monitor_workers
from voxmill.errors import InputError, VoxmillError
from voxmill.jobs.file_access import run_task
from voxmill.storage.filesystem import to_path
from voxmill.storage.outputs.status import RUNNING, Status, read_status, request_stop

if TYPE_CHECKING:
    from distributed import Client

log = logging.getLogger("voxmill")

_POLL_SECONDS = 0.5
_WORKER_TIMEOUT_SECONDS = 120


def status(out: str | Path, client: "Client | None" = None) -> Status:
    """Return what is done, failed or left in an output directory.

    Parameters
    ----------
    out : str or Path
        The output directory of a study or a job.
    client : distributed.Client, optional
        A cluster whose workers read `out`. By default this process does.

    Returns
    -------
    Status
        The run's `state` and `error`, and the state, failures and counts of each of its `jobs`.

    Examples
    --------
    >>> from voxmill import study
    >>> states = {job.name: job.state for job in study.status("results").jobs}
    """
    directory = to_path(out)
    current = _access_status_directory(client, read_status, directory)
    if current is None:
        raise InputError(directory, "has no status file of a study or a job")
    return current


def follow(out: str | Path, client: "Client | None" = None) -> Iterator[Status]:
    """Yield the status twice a second, until the run has ended.

    Parameters
    ----------
    out : str or Path
        The output directory of a study or a job.
    client : distributed.Client, optional
        A cluster whose workers read `out`. By default this process does.

    Examples
    --------
    >>> from voxmill import study
    >>> *_, final_status = study.follow("results")
    """
    while (latest := status(out, client)).state == RUNNING:
        yield latest
        time.sleep(_POLL_SECONDS)
    yield latest


def stop(out: str | Path, client: "Client | None" = None) -> Status:
    """Interrupt the run that writes to an output directory, and wait for it to end.

    Parameters
    ----------
    out : str or Path
        The output directory of a study or a job, which may be running on another machine.
    client : distributed.Client, optional
        A cluster whose workers access `out`. By default this process does.

    Returns
    -------
    Status
        The final status.

    Examples
    --------
    >>> from voxmill import study
    >>> study.stop("results").state
    'interrupted'
    """
    _access_status_directory(client, request_stop, to_path(out), status(out, client).run)
    *_, final_status = follow(out, client)
    return final_status


def call_on_worker_or_locally[T](
    client: "Client | None", function: Callable[..., T], *args: Any, is_queued: bool = True
) -> T:
    """Call `function` on a worker, or in this process if `client` is None.

    A call that `is_queued` is a task, which has no timeout but waits for a free thread.
    """
    if client is None:
        return function(*args)
    connection = Connection(client)
    with connection.translate_errors():
        if not connection.get_workers():
            _request_worker(client)
        elif not is_queued:
            return connection.run_on_any_worker(function, *args)
        with monitor_workers(client):
            return run_task(connection, "access files", function, *args)


def _access_status_directory[T](
    client: "Client | None", function: Callable[..., T], directory: Path, *args: Any
) -> T:
    """Without workers, use the scheduler or this process if it sees a status in `directory`."""
    if client and not client.nthreads():
        if client.run_on_scheduler(read_status, directory):
            return cast(T, client.run_on_scheduler(function, directory, *args))
        if read_status(directory):
            return function(directory, *args)
    return call_on_worker_or_locally(client, function, directory, *args, is_queued=False)


def _request_worker(client: Any) -> None:
    """An adaptive cluster starts a worker only for a waiting task."""
    log.warning("The cluster has no workers: waiting up to %d s for one.", _WORKER_TIMEOUT_SECONDS)
    try:
        client.submit(int, pure=False).result(_WORKER_TIMEOUT_SECONDS)
    except TimeoutError:
        raise VoxmillError(
            f"the cluster started no worker in {_WORKER_TIMEOUT_SECONDS} s to read the files"
        ) from None
