"""Checks that every worker has the client's voxmill, and the same files as the other workers."""

import asyncio
import logging
import os
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Self

from voxmill.cluster.connection import Connection
from voxmill.cluster.devices import GPU
from voxmill.cluster.versions import find_mismatch, get_worker_versions, list_version_differences
from voxmill.errors import VoxmillError
from voxmill.jobs.gpu_workers import get_gpu_reports
from voxmill.storage.access_checks import (
    check_readable,
    create_marker,
    is_marker_visible,
    remove_markers,
)
from voxmill.storage.filesystem import to_path

log = logging.getLogger("voxmill")

# A disconnected network drive or object store may never respond.
_ACCESS_TIMEOUT_SECONDS = 60
_MAX_MARKER_WRITERS = 3
_MAX_CHECKED_INPUTS = 8
_MAX_NAMED_WORKERS = 3

type Faults = dict[str, str]
"""One worker's error messages, by path."""


@dataclass(frozen=True)
class AccessCheck:
    """The paths that workers must read, and the directories that they must write in and share."""

    inputs: list[str]
    markers: dict[str, str | None]
    """By directory, the file that `writer` created there, if it could."""
    writer: str = ""

    @classmethod
    def from_paths(
        cls, inputs: Sequence[str | Path], store: str | Path, out: str | Path | None
    ) -> Self:
        directories = [store, out] if out else [store]
        markers = dict.fromkeys(str(to_path(directory)) for directory in directories)
        return cls([str(to_path(path)) for path in inputs], markers)

    def exclude(self, paths: Collection[str]) -> Self:
        markers = {path: marker for path, marker in self.markers.items() if path not in paths}
        inputs = [path for path in self.inputs if path not in paths]
        return replace(self, inputs=inputs, markers=markers)

    def list_markers(self) -> list[str]:
        return list(filter(None, self.markers.values()))

    def remove_markers(self, connection: Connection) -> None:
        if markers := self.list_markers():
            connection.client.run(remove_markers, markers, workers=[self.writer], on_error="ignore")


def check_workers(
    connection: Connection,
    store: str | Path,
    inputs: Sequence[str | Path] = (),
    out: str | Path | None = None,
    device: str = "cpu",
) -> None:
    """Raise if the workers differ, and check each that joins until `connection` closes.

    A path that no worker can access is left for the job to report, so that a missing input fails
    alone. Unless `device` is "cpu", a worker that joins with a GPU must be able to use it.
    """
    from voxmill.cluster.admission import start_admission, wait_for_admitted_workers

    if connection.is_local:
        return
    client = connection.client
    while not (versions := get_worker_versions(client, wait_for_admitted_workers(connection))):
        log.warning("No worker answers: trying again.")
    _raise_if_unfit({worker: find_mismatch(actual) for worker, actual in versions.items()})
    if differences := list_version_differences(list(versions.values())):
        log.warning("The workers have %s, so results may vary.", "; ".join(differences))

    check = AccessCheck.from_paths(_sample_inputs(inputs), store, out)
    check, faults = run_access_check(connection, list(versions), check)
    unreachable = set.intersection(*map(set, faults.values())) if faults else set()
    causes = {worker: _join_faults(faults[worker], unreachable) for worker in faults}
    if any(causes.values()):
        check.remove_markers(connection)
        _raise_if_unfit(causes)
    check_new_workers = partial(_check_new_workers, connection, check.exclude(unreachable), device)
    cleanup_callback = partial(remove_markers, check.list_markers())
    start_admission(connection, causes, check_new_workers, cleanup_callback)


def run_access_check(
    connection: Connection, workers: list[str], check: AccessCheck
) -> tuple[AccessCheck, dict[str, Faults]]:
    """Return `check` with markers, which the caller must remove, and each worker's faults."""
    run = partial(connection.client.run, on_error="ignore")
    attempts: list[tuple[AccessCheck, dict[str, Faults]]] = []
    writers = list(workers)
    # The writer may itself be the faulty worker, so one whose faults differ writes next.
    while writers and len(attempts) < _MAX_MARKER_WRITERS:
        writer = writers.pop(0)
        markers = run(_create_markers, list(check.markers), workers=[writer])
        marked = replace(check, markers=markers.get(writer, check.markers), writer=writer)
        faults = run(_find_faults, marked, workers=workers)
        attempts.append((marked, faults))
        writers = [worker for worker in writers if faults.get(worker) != faults.get(writer)]
    attempts.sort(key=lambda pair: (-len(pair[0].list_markers()), sum(map(len, pair[1].values()))))
    for discarded, _ in attempts[1:]:
        discarded.remove_markers(connection)
    return attempts[0] if attempts else (check, {})


def _sample_inputs(inputs: Sequence[str | Path]) -> list[Path]:
    """Thousands of inputs are on a few drives, so one for each directory represents them."""
    paths = list(map(to_path, inputs))
    if len(paths) > _MAX_CHECKED_INPUTS:
        paths = list({path.parent: path for path in paths}.values())
    return paths[:: -(-len(paths) // _MAX_CHECKED_INPUTS) or 1]


def _join_faults(faults: Faults, ignored_paths: Collection[str] = ()) -> str | None:
    return "; ".join(text for path, text in faults.items() if path not in ignored_paths) or None


def _raise_if_unfit(causes: dict[str, str | None]) -> None:
    if lines := [f"worker {worker} {cause}" for worker, cause in causes.items() if cause]:
        summary = f"{len(lines)} of {len(causes)} workers are unfit: voxmill doctor shows them all"
        raise VoxmillError("\n".join([*lines[:_MAX_NAMED_WORKERS], summary]))


def _check_new_workers(
    connection: Connection, check: AccessCheck, device: str, workers: Sequence[str]
) -> dict[str, str | None]:
    versions = get_worker_versions(connection.client, workers)
    mismatches = {
        key: cause for key, actual in versions.items() if (cause := find_mismatch(actual))
    }
    matching = [worker for worker in versions if worker not in mismatches]
    faults = connection.client.run(_find_faults, check, workers=matching, on_error="ignore")
    reports = get_gpu_reports(connection, list(faults)) if device != "cpu" else {}
    for worker, report in reports.items():
        if isinstance(report, str):
            faults[worker][GPU] = f"cannot use its GPU: {report}"
    return {**mismatches, **{worker: _join_faults(faults[worker]) for worker in faults}}


async def _create_markers(directories: list[str]) -> dict[str, str | None]:
    outcomes = await _call_in_threads({path: partial(create_marker, path) for path in directories})
    return {path: value if isinstance(value, str) else None for path, value in outcomes.items()}


async def _find_faults(check: AccessCheck) -> Faults:
    calls = {path: partial(check_readable, path) for path in check.inputs}
    calls |= {path: partial(_check_directory, check, path) for path in check.markers}
    return {
        path: f"cannot {'use' if path in check.markers else 'read'} {path}: {_format_error(error)}"
        for path, error in (await _call_in_threads(calls)).items()
        if isinstance(error, Exception)
    }


def _check_directory(check: AccessCheck, directory: str) -> None:
    remove_markers([create_marker(directory)])
    if (marker := check.markers[directory]) and not is_marker_visible(marker):
        raise OSError(f"the directory is not shared: it lacks what {check.writer} wrote there")


async def _call_in_threads(calls: Mapping[str, Callable[[], object]]) -> dict[str, object]:
    """Return each call's result or error, while the worker stays responsive."""
    threads = map(asyncio.to_thread, calls.values())
    waits = (asyncio.wait_for(thread, _ACCESS_TIMEOUT_SECONDS) for thread in threads)
    return dict(zip(calls, await asyncio.gather(*waits, return_exceptions=True), strict=True))


def _format_error(error: Exception) -> str:
    if isinstance(error, TimeoutError):
        return f"no response within {_ACCESS_TIMEOUT_SECONDS} s"
    if isinstance(error, FileNotFoundError):
        return "it does not exist"
    if isinstance(error, OSError) and error.errno:
        return error.strerror or os.strerror(error.errno)
    return " ".join(str(error).split()) or type(error).__name__
