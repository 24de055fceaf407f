"""The client's side of worker admission: a worker that joins gets no task until it is checked."""

import logging
import pickle
import threading
import uuid
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import CancelledError

from voxmill.cluster.connection import Connection
from voxmill.cluster.dask_internals import resend_status
from voxmill.cluster.plugins import list_admitted_workers

log = logging.getLogger("voxmill")

type Check = Callable[[Sequence[str]], dict[str, str | None]]
"""Returns, for each of the workers that responds, why it is unfit or None."""


def wait_for_admitted_workers(connection: Connection) -> list[str]:
    """Return the workers that no job keeps paused, waiting until there is one."""
    while not (workers := connection.client.run_on_scheduler(list_admitted_workers)):
        log.warning("The cluster has no workers yet: waiting for one.")
        # An adaptive cluster starts workers only for pending tasks.
        connection.client.submit(int, key=("wait for a worker", uuid.uuid4().hex)).result()
    return list(workers)


def start_admission(
    connection: Connection,
    checked_workers: Collection[str],
    check: Check,
    cleanup_callback: Callable[[], object],
) -> None:
    """Until `connection` closes, admit workers other than `checked_workers` only after `check`.

    Then one worker calls `cleanup_callback`, even if this process is killed.
    """
    connection.call_plugin("start_admission", set(checked_workers), pickle.dumps(cleanup_callback))
    threading.Thread(
        target=_check_new_workers, args=(connection, check), name="voxmill-admission", daemon=True
    ).start()


def _check_new_workers(connection: Connection, check: Check) -> None:
    logged: set[tuple[str, str]] = set()
    try:
        while (workers := connection.call_plugin("wait_for_unchecked_workers")) is not None:
            causes = check(workers) if workers else {}
            if fit_workers := [worker for worker, cause in causes.items() if cause is None]:
                connection.call_plugin("admit_workers", fit_workers)
                connection.client.run(resend_status, workers=fit_workers, on_error="ignore")
            for worker, cause in causes.items():
                if cause and (worker, cause) not in logged:
                    log.warning("Worker %s has joined, but gets no tasks: it %s", worker, cause)
                    logged.add((worker, cause))
    except (Exception, CancelledError):
        # The job encounters a lost scheduler too, and reports it.
        log.debug("Stopped checking the workers that join", exc_info=True)
