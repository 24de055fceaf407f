"""Keeps the status file in an output directory current, for `voxmill status` and `voxmill stop`."""

import logging
import threading
import time
import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from voxmill.cluster.connection import Connection
from voxmill.cluster.progress import Bar, ProgressCounter
from voxmill.errors import StoppedError, VoxmillError
from voxmill.jobs.plan import Planner
from voxmill.storage.outputs import status as files
from voxmill.storage.outputs.status import Driver, JobStatus, Status

log = logging.getLogger("voxmill")


@dataclass
class JobMonitor:
    """One job's state, and the planner whose live counts its status shows."""

    name: str
    command: str
    planner: Planner
    state: str = files.WAITING
    error: str = ""
    _change_times: list[float] = field(default_factory=list)

    def set_state(self, state: str, error: str = "") -> None:
        self.state, self.error = state, error
        self._change_times.append(time.monotonic())

    def get_status(self) -> JobStatus:
        times = self._change_times + [time.monotonic()] * (self.state == files.RUNNING)
        progress = self.planner.progress
        return JobStatus(
            self.name,
            self.command,
            self.state,
            self.error,
            dict(sorted(self.planner.failures.copy().items())),
            _get_counts(progress.cases),
            _get_counts(progress.tasks),
            _get_counts(progress.stored),
            times[-1] - times[0] if times else 0.0,
        )


def get_job_bar(job: JobStatus) -> Bar:
    """Return a bar of the job's unfinished cases or, if there are none, of its tasks."""
    task_counts = [sum(counts[index] for counts in job.tasks.values()) for index in (0, 1)]
    for unit, (done, total) in job.cases.items():
        if done < total:
            return Bar(job.name, done, total, f"{unit}, {job.state}")
    return Bar(job.name, task_counts[0], task_counts[1], f"tasks, {job.state}")


@contextmanager
def write_status_periodically(
    connection: Connection, directory: Path, jobs: Sequence[JobMonitor], run_id: str = ""
) -> Iterator[None]:
    """Record the progress of `jobs` every few seconds, and how the block ends.

    Without `run_id`, nothing is written until a job has started on its cases and `directory`
    exists, so that a refused job leaves no file.
    """
    writer = _StatusWriter(connection, directory, jobs, run_id or uuid.uuid4().hex, not run_id)
    has_ended = threading.Event()

    def write_until_ended() -> None:
        while not has_ended.wait(files.HEARTBEAT_SECONDS):
            writer.try_writing(files.RUNNING)

    if run_id:
        writer.try_writing(files.RUNNING)
    thread = threading.Thread(target=write_until_ended, name="voxmill-status", daemon=True)
    thread.start()
    state, cause = files.DONE, ""
    try:
        with connection.translate_errors():
            yield
    except BaseException as error:
        is_by_user = isinstance(error, KeyboardInterrupt | StoppedError)
        state = files.INTERRUPTED if is_by_user else files.FAILED
        cause = str(error) or "interrupted. Finished work is in the store: run the command again"
        raise
    finally:
        has_ended.set()
        thread.join()
        for job in jobs:
            if job.state == files.RUNNING:
                job.set_state(state)
        writer.try_writing(state, cause)


@dataclass
class _StatusWriter:
    connection: Connection
    directory: Path
    jobs: Sequence[JobMonitor]
    run_id: str
    is_deferred: bool
    _is_directory_shared: bool = False
    _worker_count: int = 0

    def try_writing(self, state: str, cause: str = "") -> None:
        has_started = any(job.planner.progress.cases.get_bars() for job in self.jobs)
        try:
            if has_started or not self.is_deferred:
                self._write(self._get_status(state, cause))
        except Exception:
            # The job encounters the same error, and reports it.
            log.debug("The status was not written", exc_info=True)

    def _get_status(self, state: str, cause: str) -> Status:
        connection, previous_count = self.connection, self._worker_count
        self._worker_count = len(connection.get_workers())
        if previous_count and not self._worker_count and not connection.is_lost:
            log.warning("The cluster has no workers left: waiting for one.")
        return Status(
            self.run_id,
            state,
            cause,
            [job.get_status() for job in self.jobs],
            Driver.from_current_process(),
            time.time(),
            "" if connection.is_lost else connection.client.dashboard_link,
            self._worker_count,
            sorted(connection.unresponsive_workers),
        )

    def _write(self, status: Status) -> None:
        """From this process if possible, so that a lost scheduler is recorded too."""
        write = partial(_write_and_check_stop, self.directory, status, self.is_deferred)
        should_stop = None
        if self._is_directory_shared:
            with suppress(VoxmillError):
                should_stop = write()
        if self.connection.run_on_any_worker(write) if should_stop is None else should_stop:
            self.connection.stop(StoppedError())
        if not self._is_directory_shared:
            written = files.read_status(self.directory)
            self._is_directory_shared = written is not None and written.run == self.run_id


def _get_counts(counter: ProgressCounter) -> dict[str, list[int]]:
    return {bar.name: [bar.done, bar.total] for bar in counter.get_bars()}


def _write_and_check_stop(directory: Path, status: Status, only_if_exists: bool) -> bool:
    if directory.exists() or not only_if_exists:
        files.write_status(directory, status)
    return files.is_stop_requested(directory, status.run)
