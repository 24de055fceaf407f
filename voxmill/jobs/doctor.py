"""A full check of a cluster: versions, devices, workers, and what each can read and write."""

from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from voxmill.cluster.client import get_current_client, local_cluster
from voxmill.cluster.connection import Connection, SchedulerMismatchError, open_connection
from voxmill.cluster.devices import NoGpuError, list_local_gpus
from voxmill.cluster.versions import (
    Versions,
    find_mismatch,
    get_versions,
    get_worker_versions,
    list_version_differences,
)
from voxmill.jobs.gpu_workers import Gpu, choose_gpus, get_gpu_reports
from voxmill.jobs.options import Paths, resolve_paths
from voxmill.jobs.worker_checks import AccessCheck, run_access_check
from voxmill.limits import Device
from voxmill.storage.access_checks import is_marker_visible
from voxmill.storage.filesystem import is_local
from voxmill.storage.store import DEFAULT_STORE, Store
from voxmill.validation import validate_arguments

if TYPE_CHECKING:
    from distributed import Client

_UNRESPONSIVE = "does not respond: the scheduler must be able to connect to the worker's port"


@dataclass
class WorkerCheck:
    """The results for one worker."""

    address: str
    threads: int
    memory_bytes: int
    """Dask's limit for the worker, or 0 for none."""
    gpu: str | None = None
    software: Versions = field(default_factory=dict)
    access: dict[str, bool] = field(default_factory=dict)
    """By path. Empty if the worker's software prevents the check."""
    faults: list[str] = field(default_factory=list)


@dataclass
class Diagnosis:
    """The results for a cluster."""

    scheduler: str
    software: Versions
    """The client's."""
    device: str
    """The device that a CT job would use."""
    store: str
    inputs: list[str]
    out: str | None
    workers: list[WorkerCheck]
    faults: list[str] = field(default_factory=list)
    """What prevents any job from starting, whichever workers it has."""
    notes: list[str] = field(default_factory=list)

    @property
    def healthy(self) -> bool:
        """Whether neither the cluster nor any worker has a fault."""
        return not self.faults and not any(worker.faults for worker in self.workers)


@validate_arguments
def doctor(
    inputs: Paths = (),
    out: str | Path | None = None,
    *,
    client: "Client | None" = None,
    store: str | Path = DEFAULT_STORE,
    device: Device = "auto",
) -> Diagnosis:
    """Check versions, devices, workers, and their access to files.

    It submits no task, creates neither the store nor `out`, and removes the files that it writes.

    Parameters
    ----------
    inputs : path or sequence of paths
        Files or directories that every worker must be able to read.
    out : path, optional
        A directory that every worker must be able to write in.
    client, store, device
        As for any job.

    Examples
    --------
    >>> doctor("/data/scans", "/data/maps", client=client, store="/data/store").healthy
    True
    """
    check = AccessCheck.from_paths(resolve_paths(inputs) if inputs else [], store, out)
    with ExitStack() as stack:
        client = client or get_current_client()
        client = client or stack.enter_context(local_cluster(processes=False, device=device))
        diagnosis = _create_diagnosis(client, check, bool(out))
        try:
            connection = stack.enter_context(open_connection(client))
        except SchedulerMismatchError as error:
            # The GPU check may add a plugin, which this scheduler could not load.
            connection, device = Connection(client), "cpu"
            diagnosis.faults.insert(0, str(error))
        _add_cluster_notes(connection, diagnosis)
        workers = _check_versions(client, diagnosis)
        _check_access(connection, diagnosis, workers, check)
        if device != "cpu":
            _check_gpus(connection, diagnosis, workers, device)
    return diagnosis


def _create_diagnosis(client: "Client", check: AccessCheck, has_out: bool) -> Diagnosis:
    identity, directories = client.scheduler_info(n_workers=-1), list(check.markers)
    workers = [
        WorkerCheck(address, info["nthreads"], info["memory_limit"] or 0)
        for address, info in sorted(identity["workers"].items())
    ]
    store, out = directories[0], directories[-1] if has_out else None
    faults = [] if workers else ["the cluster has no workers"]
    address = identity["address"]
    return Diagnosis(address, get_versions(), "cpu", store, check.inputs, out, workers, faults)


def _add_cluster_notes(connection: Connection, diagnosis: Diagnosis) -> None:
    if connection.is_local:
        try:
            list_local_gpus("gpu")
        except NoGpuError as error:
            diagnosis.notes.append(f"No GPU is used: {error.args[0]}.")
    elif not diagnosis.scheduler.startswith(("tls://", "wss://")):
        note = "The cluster has no TLS: whoever can reach its ports can run code on it."
        diagnosis.notes.append(note)


def _check_versions(client: "Client", diagnosis: Diagnosis) -> dict[str, WorkerCheck]:
    """Return the workers that can run the other checks, by address."""
    versions = get_worker_versions(client, [worker.address for worker in diagnosis.workers])
    for worker in diagnosis.workers:
        worker.software = versions.get(worker.address, {})
        if fault := find_mismatch(worker.software) if worker.address in versions else _UNRESPONSIVE:
            worker.faults.append(fault)
    workers = {worker.address: worker for worker in diagnosis.workers if not worker.faults}
    if differences := list_version_differences(
        [get_versions(), *map(versions.__getitem__, workers)]
    ):
        diagnosis.notes.append(f"The machines have {'; '.join(differences)}, so results may vary.")
    return workers


def _check_access(
    connection: Connection,
    diagnosis: Diagnosis,
    workers: dict[str, WorkerCheck],
    check: AccessCheck,
) -> None:
    check, faults = run_access_check(connection, list(workers), check)
    try:
        # A client needs no access, but its user may expect to find the outputs.
        diagnosis.notes += [
            f"This machine does not share {path} with the workers, whose files will not show here."
            for path, marker in check.markers.items()
            if marker and is_local(marker) and not _can_read_marker(marker)
        ]
    finally:
        check.remove_markers(connection)
    for address, worker in workers.items():
        if address in faults:
            paths = (*check.markers, *check.inputs)
            worker.access = {path: path not in faults[address] for path in paths}
        worker.faults += faults[address].values() if address in faults else [_UNRESPONSIVE]
    if readers := [key for key, worker in workers.items() if worker.access.get(diagnosis.store)]:
        errors = connection.client.run(
            _check_store_format, diagnosis.store, workers=readers[:1], on_error="return"
        )
        diagnosis.faults += [str(error) for error in errors.values() if error]


def _check_gpus(
    connection: Connection, diagnosis: Diagnosis, workers: dict[str, WorkerCheck], device: str
) -> None:
    reports = get_gpu_reports(connection, list(workers))
    for address, report in reports.items():
        if isinstance(report, Gpu):
            workers[address].gpu = report.name
        elif report:
            workers[address].faults.append(f"cannot use its GPU: {report}")
    try:
        diagnosis.device = "gpu" if choose_gpus(reports, device) else "cpu"
    except NoGpuError as error:
        diagnosis.faults.append(str(error))


def _can_read_marker(marker: str) -> bool:
    with suppress(OSError):
        return is_marker_visible(marker)
    return False


def _check_store_format(url: str) -> None:
    store = Store.from_location(url)
    if store.exists():
        store.initialize()
