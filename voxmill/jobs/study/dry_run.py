"""What a study would compute, what the store has of it, and the memory and disk that it needs."""

import heapq
import logging
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Unpack

from voxmill.errors import FatalError, VoxmillError
from voxmill.jobs.commands import Command, Evaluate, Predict, Train
from voxmill.jobs.model_selection.sweep import Sweep
from voxmill.jobs.options import Options
from voxmill.jobs.plan import Planner, Steps
from voxmill.jobs.runner import open_runner
from voxmill.jobs.study.dry_planner import (
    DryPlanner,
    MissingStore,
    ReadOnlyStore,
    Requirements,
    WouldCompute,
)
from voxmill.jobs.study.manifests import JobSnapshot, hash_inputs, query_snapshot
from voxmill.jobs.study.parsing import Job, Study, to_study
from voxmill.jobs.study.paths import resolve_study_paths
from voxmill.jobs.study.running import MAX_CONCURRENT_JOBS
from voxmill.storage.filesystem import to_path
from voxmill.validation import validate_arguments

# These are fitted to the results of `python -m benchmarks.projection`.
_MB = 10**6
# The client with a local cluster's scheduler, and the process from which workers are forked.
_CLIENT_BYTES = 400 * _MB
_WORKER_BYTES = 250 * _MB
_MIN_TRAINING_THREAD_BYTES = 130 * _MB
_REPORT_BYTES = 1 * _MB

_ASSUMED_FOLD_COUNT = 5


@dataclass(frozen=True)
class JobProjection:
    """The result of one job's dry run."""

    name: str
    command: str
    cases: int = 0
    unchanged: bool = False
    """Whether it has finished with these inputs, and would not run."""
    needs: Requirements = field(default_factory=Requirements)
    stored: dict[str, list[int]] = field(default_factory=dict)
    """By stage, how many results the store has and of how many, up to the first that it lacks."""
    error: str = ""
    """Why it would fail."""
    failures: list[str] = field(default_factory=list)
    """Why cases would fail, as far as is known without computing anything."""
    waits_for: str = ""
    """The job whose model it needs, without which nothing can be looked up."""


@dataclass(frozen=True)
class StudyProjection:
    """The result of a dry run."""

    jobs: list[JobProjection]
    threads: int
    memory_bytes: int
    """The projected peak, summed over the cluster's processes."""
    disk_bytes: int
    """The projected growth of the store and the outputs."""


@validate_arguments
def dry_run(
    study: str | Path | Study, out: str | Path, **options: Unpack[Options]
) -> StudyProjection:
    """Project what `run` would do, without computing a result or writing a file.

    Parameters
    ----------
    study : str, Path or Study
        The study file.
    out : str or Path
        The output directory that `run` would get.
    **options
        Those of `run`.

    Returns
    -------
    StudyProjection
        The peak `memory_bytes` on the cluster's `threads`, the `disk_bytes`, and for each of its
        `jobs` the tasks, the stored results and the foreseeable failures.

    Examples
    --------
    >>> from voxmill import study
    >>> projection = study.dry_run("study.toml", "results")
    >>> pending_jobs = [job.name for job in projection.jobs if not job.unchanged]
    """
    study, options = to_study(study), options | Options(progress=False)
    with open_runner(**options, create_store=False) as runner, _suppress_info_messages():
        jobs = runner.run(_project_study(runner.planner, study, to_path(out)))
        thread_count = runner.connection.thread_count
        memory_bytes = (
            _CLIENT_BYTES
            + _WORKER_BYTES * len(runner.connection.get_workers())
            + thread_count * max(job.needs.thread_bytes for job in jobs)
            + sum(heapq.nlargest(MAX_CONCURRENT_JOBS, (job.needs.held_bytes for job in jobs)))
        )
    disk_bytes = sum(job.needs.disk_bytes for job in jobs)
    return StudyProjection(jobs, thread_count, memory_bytes, disk_bytes)


def _project_study(planner: Planner, study: Study, directory: Path) -> Steps[list[JobProjection]]:
    study = yield from planner.query("check study", resolve_study_paths, study, directory)
    has_store = yield from planner.query("look up", planner.store.exists)
    store = (ReadOnlyStore if has_store else MissingStore)(planner.store.url)
    projections: dict[str, JobProjection] = {}
    disk_per_input_byte: dict[str, float] = {}

    def project_job(job: Job) -> Steps[JobProjection]:
        trainer = projections.get(job.model_from)
        if trainer and trainer.error:
            raise VoxmillError(f"has no model, since {trainer.name} would fail")
        snapshot = yield from query_snapshot(planner, job, directory)
        projection = JobProjection(job.name, str(job.command), snapshot.case_count)
        command = replace(job.create_command(directory), options={})
        if trainer and not trainer.unchanged:
            yield from planner.query("find inputs", command.list_and_check)
            # Without its model it has no plan. Its cases are assumed to be like the trainer's.
            disk_bytes = snapshot.input_bytes * disk_per_input_byte[trainer.name]
            needs = Requirements(disk_bytes=int(disk_bytes))
            projection = replace(projection, needs=needs, waits_for=trainer.name)
        elif (yield from _is_unchanged(planner, snapshot)):
            return replace(projection, unchanged=True)
        else:
            dry_planner = DryPlanner(**vars(replace(planner.create_job_planner(), store=store)))
            projection = yield from _read_plans(dry_planner, command, projection)
        disk_per_input_byte[job.name] = projection.needs.disk_bytes / max(1, snapshot.input_bytes)
        repeat_count = job.get_parameters().get("repeats", 1)
        _add_later_steps(projection.needs, command, snapshot.case_count, repeat_count)
        return projection

    for job in sorted(study.jobs, key=lambda job: bool(job.model_from)):
        try:
            projections[job.name] = yield from project_job(job)
        except FatalError:
            raise
        except VoxmillError as error:
            projections[job.name] = JobProjection(job.name, str(job.command), error=str(error))
    return [projections[job.name] for job in study.jobs]


def _is_unchanged(planner: Planner, snapshot: JobSnapshot) -> Steps[bool]:
    if snapshot.manifest is None:
        return False
    read_only_planner = replace(planner, store=ReadOnlyStore(planner.store.url))
    return snapshot.is_unchanged((yield from hash_inputs(read_only_planner, snapshot)))


def _read_plans(
    planner: DryPlanner, command: Command, projection: JobProjection
) -> Steps[JobProjection]:
    with suppress(WouldCompute):
        yield from command.plan_job(planner)
    return replace(
        projection,
        needs=planner.requirements,
        stored={bar.name: [bar.done, bar.total] for bar in planner.progress.stored.get_bars()},
        failures=sorted({*planner.failures.values(), *planner.failure_messages}),
    )


def _add_later_steps(
    needs: Requirements, command: Command, case_count: int, repeat_count: int
) -> None:
    """Add the steps whose plans depend on results. A default fold count depends on the data."""
    match command:
        case Train():
            needs.tasks["train a model"] = 1
        case Predict():
            needs.tasks["predict"] = case_count
        case Evaluate(folds=fold_count):
            needs.tasks["train a model"] = (fold_count or _ASSUMED_FOLD_COUNT) * repeat_count
            needs.tasks["predict"] = case_count
        case Sweep(candidates=candidates):
            fold_count = command.folds or _ASSUMED_FOLD_COUNT
            # A model trained without two folds serves the inner validation of both.
            inner_count = command.inner_folds or (fold_count - 1) / 2
            needs.tasks["try a candidate"] = len(candidates)
            needs.tasks["train a model"] = len(candidates) * int(fold_count * (inner_count + 1)) + 1
    if command.is_labelled:
        needs.thread_bytes = max(needs.thread_bytes, _MIN_TRAINING_THREAD_BYTES)
        needs.held_bytes = command.pipeline.fit_memory_bytes
        needs.disk_bytes += command.pipeline.fit_disk_bytes * needs.tasks.get("train a model", 1)
    needs.disk_bytes += _REPORT_BYTES


@contextmanager
def _suppress_info_messages() -> Iterator[None]:
    """Jobs log what they are about to do, such as training a fold."""

    def is_not_info(record: logging.LogRecord) -> bool:
        return record.levelno != logging.INFO

    log = logging.getLogger("voxmill")
    log.addFilter(is_not_info)
    try:
        yield
    finally:
        log.removeFilter(is_not_info)
