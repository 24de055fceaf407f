"""The status file that a study or a job updates in its output directory while it runs."""

import json
import os
import socket
import time
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Self

import psutil

from voxmill.errors import FatalError, InputError
from voxmill.storage.filesystem import remove_file
from voxmill.storage.outputs.atomic import write_atomically

STATE_DIRECTORY = ".voxmill"
HEARTBEAT_SECONDS = 2.0

WAITING, RUNNING, DONE, UNCHANGED = "waiting", "running", "done", "unchanged"
FAILED, INTERRUPTED, KILLED = "failed", "interrupted", "killed"

_HEARTBEAT_TIMEOUT_SECONDS = 30


@dataclass(frozen=True)
class JobStatus:
    """The progress of one job, as an element of `Status.jobs`.

    Parameters
    ----------
    name : str
        The job's name in its study, or else its command.
    command : str
        The command, such as "ct predict".
    state : str
        "waiting", "running", "done", "unchanged", "failed", "interrupted" or "killed".
    error : str
        The cause of the job's failure, or an empty string.
    failures : dict of str to str
        The cause of each failed case, by case name.
    cases : dict of str to list of int
        [finished, total] for each counter, such as cases or folds.
    tasks : dict of str to list of int
        [finished, submitted] by task name.
    stored : dict of str to list of int
        [found in the store, required] by stage.
    seconds : float
        The elapsed wall-clock time in seconds.

    Examples
    --------
    >>> JobStatus("organs", "ct predict", "running", cases={"cases": [3, 8]}).cases["cases"]
    [3, 8]
    """

    name: str
    command: str
    state: str
    error: str = ""
    failures: dict[str, str] = field(default_factory=dict)
    cases: dict[str, list[int]] = field(default_factory=dict)
    tasks: dict[str, list[int]] = field(default_factory=dict)
    stored: dict[str, list[int]] = field(default_factory=dict)
    seconds: float = 0.0


@dataclass(frozen=True)
class Driver:
    """The process that submits the tasks."""

    host: str
    pid: int
    born: float
    """The process's creation time, which distinguishes it from a later one with its pid."""

    @classmethod
    def from_current_process(cls) -> Self:
        return cls(socket.gethostname(), os.getpid(), psutil.Process().create_time())

    def has_exited(self) -> bool:
        """Return False also if the process is on another host."""
        if self.host != socket.gethostname():
            return False
        try:
            process = psutil.Process(self.pid)
            return bool(abs(process.create_time() - self.born) > 5 or process.status() == "zombie")
        except psutil.NoSuchProcess:
            return True


@dataclass(frozen=True)
class Status:
    """The state of a study or a single command, as `voxmill.study.status` returns it.

    Parameters
    ----------
    run : str
        A unique id of the run.
    state : str
        The state of the whole run, with the values of `JobStatus.state`.
    error : str
        The cause of the run's failure, or an empty string.
    jobs : list of JobStatus
        The status of each job.
    driver : Driver
        The host and the process that submit the tasks.
    updated : float
        The time of the last heartbeat, in seconds since the Unix epoch.
    dashboard : str
        The URL of the Dask dashboard, or an empty string.
    workers : int
        The number of workers.
    unresponsive_workers : list of str
        The workers that have stopped responding.
    format : int
        The version of the status file's format.

    Examples
    --------
    >>> from voxmill import study
    >>> [job.state for job in study.status("results").jobs]  # doctest: +SKIP
    ['done', 'running']
    """

    run: str
    state: str
    error: str
    jobs: list[JobStatus]
    driver: Driver
    updated: float
    dashboard: str
    workers: int
    unresponsive_workers: list[str] = field(default_factory=list)
    format: int = 2

    @property
    def is_complete(self) -> bool:
        """Whether every job and every case succeeded."""
        return self.state == DONE and not any(job.error or job.failures for job in self.jobs)


def get_status_path(directory: Path) -> Path:
    return directory / STATE_DIRECTORY / "status.json"


def write_status(directory: Path, status: Status) -> None:
    def write() -> None:
        with write_atomically(path) as temporary_path:
            temporary_path.write_text(json.dumps(asdict(status)), "utf-8")

    path = get_status_path(directory)
    try:
        write()
    except FatalError:
        # On a full disk, deleting the old status frees space for the one that reports the error.
        remove_file(path)
        write()


def read_status(directory: Path) -> Status | None:
    """Return None if there is no valid status. A run without a heartbeat is reported as killed."""
    try:
        fields = json.loads(get_status_path(directory).read_bytes())
        driver = Driver(**fields["driver"])
        jobs = fields["jobs"]
        age_seconds = time.time() - fields["updated"]
        if fields["state"] == RUNNING and (
            driver.has_exited() or age_seconds > _HEARTBEAT_TIMEOUT_SECONDS
        ):
            fields["state"] = KILLED
            fields["error"] = (
                f"process {driver.pid} on {driver.host} was killed, or can no longer write here. "
                "Finished work is in the store: run the command again"
            )
            jobs = [job | {"state": KILLED} if job["state"] == RUNNING else job for job in jobs]
        return Status(**fields | {"driver": driver, "jobs": [JobStatus(**job) for job in jobs]})
    except (FileNotFoundError, NotADirectoryError, ValueError, KeyError, TypeError):
        return None
    except OSError as error:
        raise InputError(directory, f"cannot be read: {error.strerror or error}") from None


def request_stop(directory: Path, run: str) -> None:
    with write_atomically(directory / STATE_DIRECTORY / "stop") as temporary_path:
        temporary_path.write_text(run)


def is_stop_requested(directory: Path, run: str) -> bool:
    with suppress(OSError):
        return (directory / STATE_DIRECTORY / "stop").read_text() == run
    return False
