"""Runs a command: validates its options, connects to a cluster, locks the output and executes."""

import functools
import inspect
import logging
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from threadpoolctl import threadpool_limits

from voxmill.cluster.client import get_current_client, local_cluster
from voxmill.cluster.connection import Connection, open_connection
from voxmill.cluster.executor import Executor
from voxmill.cluster.progress import show_progress
from voxmill.errors import ParameterError, failure_lines
from voxmill.jobs import gpu_tasks
from voxmill.jobs.commands import Command
from voxmill.jobs.file_access import access_files
from voxmill.jobs.gpu_workers import select_gpus
from voxmill.jobs.locking import lock_output
from voxmill.jobs.options import OPTIONS_DOC, Options, Outcome
from voxmill.jobs.plan import Planner, Steps
from voxmill.jobs.status_writer import JobMonitor, write_status_periodically
from voxmill.jobs.worker_checks import check_workers
from voxmill.limits import MIN_CHUNK_VOXELS, ChunkShape, Device
from voxmill.storage.filesystem import to_path
from voxmill.storage.outputs.status import RUNNING
from voxmill.storage.store import DEFAULT_STORE, Store
from voxmill.validation import validate, validate_arguments

if TYPE_CHECKING:
    from distributed import Client

log = logging.getLogger("voxmill")


@dataclass(frozen=True)
class Runner:
    """A checked cluster, and the planner for jobs on it."""

    connection: Connection
    planner: Planner

    def run[T](self, steps: Steps[T]) -> T:
        """Execute a job, and return its result."""
        return Executor(self.connection).run(steps)


def public_command[**P](build_command: Callable[P, Command]) -> Callable[P, Outcome]:
    """Make a function that returns a command validate its arguments and run the command.

    `inspect.unwrap` gives the original.
    """
    validate_and_build = validate_arguments(build_command)

    @functools.wraps(build_command)
    def build_and_run(*args: P.args, **kwargs: P.kwargs) -> Outcome:
        return run_command(validate_and_build(*args, **kwargs))

    build_and_run.__signature__ = inspect.signature(build_command).replace(  # type: ignore[attr-defined]
        return_annotation=Outcome
    )
    return document_options(build_and_run)


def document_options[F: Callable[..., Outcome]](function: F) -> F:
    """Add the sections on `Options` and `Outcome` to the docstring of `function`."""
    body, heading, examples = (inspect.getdoc(function) or "").partition("\nExamples\n")
    function.__doc__ = f"{body.rstrip()}\n{OPTIONS_DOC}{heading}{examples}"
    return function


def run_command(command: Command) -> Outcome:
    """Run `command` where its options say, and log its failed cases."""
    options = command.options if command.pipeline.has_gpu_kernels else require_cpu(command.options)
    output_file = command.out if command.writes_one_file else None
    with open_runner(
        **options, reads=command.read_paths, writes_in=command.directory, output_file=output_file
    ) as runner:
        outcome = runner.run(command.plan_job(runner.planner))
    log_failures(outcome)
    return outcome


def log_failures(outcome: Outcome) -> None:
    """Warn of each failed case."""
    for line in failure_lines(outcome.failures):
        log.warning("Failed: %s", line)


def require_cpu(options: Options) -> Options:
    """Return the options of a job that has no GPU kernels."""
    if options.get("device") == "gpu":
        raise ParameterError("only CT jobs run on a GPU: use --device cpu")
    return options | Options(device="cpu")


@contextmanager
def open_runner(
    client: "Client | None" = None,
    store: str | Path = DEFAULT_STORE,
    device: str = "auto",
    chunk: Sequence[int] | None = None,
    progress: bool = True,
    status: tuple[str, str | Path] | None = None,
    started_at: float | None = None,
    *,
    reads: Sequence[str | Path] = (),
    writes_in: Path | None = None,
    output_file: Path | None = None,
    create_store: bool = True,
) -> Iterator[Runner]:
    """Yield a runner whose workers can all access `store`, `reads` and `writes_in`.

    The directory `writes_in` is locked, or only `output_file` if the job writes one file there.
    The other parameters are those of `Options`.
    """
    validate(device, Device, "device")
    chunk = validate(chunk, ChunkShape | None, "chunk")
    if chunk and math.prod(chunk) < MIN_CHUNK_VOXELS:
        raise ParameterError(f"chunk must have at least {MIN_CHUNK_VOXELS:,} voxels, got {chunk}")
    with ExitStack() as stack:
        # For workers that are threads of this process: BLAS rounds differently on more threads.
        stack.enter_context(threadpool_limits(1, "blas"))
        client = client or get_current_client()
        client = client or stack.enter_context(local_cluster(processes=False, device=device))
        connection = stack.enter_context(open_connection(client))
        check_workers(connection, store, reads, writes_in, device)
        planner = Planner(Store.from_location(store), connection, chunk=chunk)
        stack.enter_context(_use_gpus(connection, planner, device))
        log.info("Dashboard: %s", client.dashboard_link)
        if not connection.get_workers():
            log.warning("The cluster has no workers yet: waiting for one.")
        counters = planner.progress.cases, planner.progress.tasks
        stack.enter_context(
            show_progress(lambda: [bar for c in counters for bar in c.get_bars()], progress)
        )
        stack.enter_context(connection.translate_errors())
        if writes_in:
            lock = lock_output(connection, output_file or writes_in, writes_in, started_at)
            stack.enter_context(lock)
        if status:
            job = JobMonitor(status[0], status[0], planner)
            job.set_state(RUNNING)
            stack.enter_context(write_status_periodically(connection, to_path(status[1]), [job]))
        if create_store:
            access_files(connection, planner.store.initialize)
        yield Runner(connection, planner)


@contextmanager
def _use_gpus(connection: Connection, planner: Planner, device: str) -> Iterator[None]:
    if not (gpus := select_gpus(connection, device)):
        yield
        return
    log.info("GPUs: %s", ", ".join(gpu.name for gpu in gpus.values()))
    connection.gpu_workers.update(gpus)
    planner.device, planner.gpu_bytes = "gpu", min(gpu.free_bytes for gpu in gpus.values())
    try:
        yield
    finally:
        gpu_tasks.release_on(connection.client, list(gpus))
