"""Prints results as text or JSON, and gives their exit status."""

import dataclasses
import json
from collections.abc import Iterable, Mapping, Sequence
from enum import IntEnum
from typing import TYPE_CHECKING, Any

from rich.filesize import decimal as format_size

if TYPE_CHECKING:
    from voxmill.jobs.doctor import Diagnosis, WorkerCheck
    from voxmill.jobs.options import Outcome
    from voxmill.jobs.study.dry_run import StudyProjection
    from voxmill.storage.outputs.status import JobStatus, Status
    from voxmill.storage.store.pruning import Usage

_MAX_PRINTED_FAILURES = 20
# Rows are not wrapped for a file or a pipe, which a script may parse.
_UNWRAPPED_WIDTH = 100_000


class ExitStatus(IntEnum):
    DONE = 0
    SOME_FAILED = 1
    NOTHING_DONE = 2
    INTERRUPTED = 130


def print_json(value: Any) -> None:
    """Print `value`, which may hold dataclasses, as one line of JSON."""
    print(json.dumps(value, default=dataclasses.asdict))


def print_table(rows: Iterable[Sequence[object]], indent: int = 0) -> None:
    """Print `rows` in left-aligned columns."""
    from rich.console import Console
    from rich.table import Table

    console = Console(markup=False, emoji=False, highlight=False)
    console.width = (console.width if console.is_terminal else _UNWRAPPED_WIDTH) - indent
    table = Table.grid(padding=(0, 2))
    for row in rows:
        table.add_row(*map(str, row))
    for column in table.columns:
        column.overflow = "fold"
    with console.capture() as capture:
        console.print(table)
    for line in capture.get().splitlines():
        print(" " * indent + line.rstrip())


def print_outcome(outcome: "Outcome", as_json: bool) -> ExitStatus:
    """Print the paths that a job wrote."""
    outputs = list(map(str, outcome.outputs))
    if as_json:
        print_json({"outputs": outputs, "failures": outcome.failures, "device": outcome.device})
    else:
        print("\n".join(outputs))
    return ExitStatus.SOME_FAILED if outcome.failures else ExitStatus.DONE


def print_usage(heading: str, stages: Mapping[str, "Usage"], as_json: bool) -> None:
    """Print the number and size of each stage's results."""
    if as_json:
        print_json({stage: usage._asdict() for stage, usage in stages.items()})
        return
    rows = [(stage, count, size) for stage, (count, size) in stages.items()]
    rows.append(("total", sum(row[1] for row in rows), sum(row[2] for row in rows)))
    formatted = [(stage, count, format_size(size)) for stage, count, size in rows]
    print_table([(heading, "Results", "Size"), *formatted])


def print_plan(plan: "StudyProjection", as_json: bool) -> ExitStatus:
    """Print the result of a dry run."""
    if as_json:
        print_json(plan)
    else:
        for job in plan.jobs:
            _print_job_plan(job)
        print(
            f"Projected: {format_size(plan.memory_bytes)} of memory in all on {plan.threads} "
            f"threads, and up to {format_size(plan.disk_bytes)} of disk."
        )
    would_fail = any(job.error or job.failures for job in plan.jobs)
    return ExitStatus.SOME_FAILED if would_fail else ExitStatus.DONE


def _print_job_plan(job: Any) -> None:
    title, cases = f"{job.name} ({job.command})", f"{job.cases} case{'s' * (job.cases != 1)}"
    if job.error:
        print(f"{title} would fail: {job.error}")
        return
    if job.unchanged:
        print(f"{title}, {cases}: cached whole, so it would not run")
        return
    print(f"{title}, {cases}")
    tasks = [f"{name} x {count}" for name, count in job.needs.tasks.items()]
    cached = [
        f"{count} of {total} {stage}" for stage, (count, total) in job.stored.items() if count
    ]
    unknown = job.waits_for and f"not known until {job.waits_for} has left its model"
    rows = [
        ("tasks", ", ".join(tasks)),
        ("cached", ", ".join(cached) or unknown or "nothing"),
        ("disk", format_size(job.needs.disk_bytes)),
        *(("would fail", cause) for cause in job.failures[:_MAX_PRINTED_FAILURES]),
    ]
    print_table(rows, indent=2)


def show_status_progress(latest: "Status", updates: Iterable["Status"]) -> "Status":
    """Show a progress bar for each job until `updates` ends, and return the last status."""
    from voxmill.cluster.progress import show_progress
    from voxmill.jobs.status_writer import get_job_bar

    with show_progress(lambda: map(get_job_bar, latest.jobs)):
        for update in updates:
            latest = update
    return latest


def print_status(status: "Status", as_json: bool) -> None:
    """Print the state of a study or a job, with its failures."""
    if as_json:
        print_json(status)
        return
    if status.state == "running":
        workers = f"{status.workers or 'no'} worker{'s' * (status.workers != 1)}"
        print(f"Running, with {workers}. Dashboard: {status.dashboard}")
        for address in status.unresponsive_workers:
            print(f"Worker {address} has stopped answering.")
    elif status.state == "done":
        print("Done." if status.is_complete else "Done, with failures.")
    else:
        print(f"{status.state.capitalize()}: {status.error}")
    header = ["Job", "Command", "State", "Progress", "Failed", "Reused", "Seconds"]
    print_table([header, *map(_get_job_row, status.jobs)])
    causes = [
        f"{job.name}: {cause}"
        for job in status.jobs
        for cause in dict.fromkeys(filter(None, [job.error, *job.failures.values()]))
    ]
    for cause in causes[:_MAX_PRINTED_FAILURES]:
        print(f"Failed: {cause}")
    if len(causes) > _MAX_PRINTED_FAILURES:
        print(f"--json lists all {len(causes)} failures.")


def _get_job_row(job: "JobStatus") -> list[object]:
    remaining = [
        f"{total - done} of {total} {unit} left"
        for unit, (done, total) in job.cases.items()
        if done < total
    ]
    task_count = sum(done for done, _ in job.tasks.values())
    reused_count = sum(count for count, _ in job.stored.values())
    progress = ", ".join([f"{task_count} tasks done", *remaining])
    seconds = round(job.seconds)
    return [job.name, job.command, job.state, progress, len(job.failures), reused_count, seconds]


def print_diagnosis(diagnosis: "Diagnosis", as_json: bool) -> ExitStatus:
    """Print the result of `voxmill doctor`."""
    if as_json:
        print_json(diagnosis)
    else:
        _print_diagnosis_text(diagnosis)
    if diagnosis.faults or all(worker.faults for worker in diagnosis.workers):
        return ExitStatus.NOTHING_DONE
    return ExitStatus.DONE if diagnosis.healthy else ExitStatus.SOME_FAILED


def _print_diagnosis_text(diagnosis: "Diagnosis") -> None:
    (_, voxmill_version), (_, python_version), *libraries = diagnosis.software.items()
    outputs = [diagnosis.out] if diagnosis.out else []
    settings = [
        ("voxmill", f"{voxmill_version} on Python {python_version}"),
        ("libraries", ", ".join(f"{name} {version or 'missing'}" for name, version in libraries)),
        ("scheduler", diagnosis.scheduler),
        ("device", diagnosis.device),
        ("store", diagnosis.store),
        *(("input", path) for path in diagnosis.inputs),
        *(("out", path) for path in outputs),
    ]
    print_table(settings)
    print()
    if diagnosis.workers:
        columns = {"store": [diagnosis.store], "inputs": diagnosis.inputs, "out": outputs}
        columns = {name: paths for name, paths in columns.items() if paths}
        rows = [_get_worker_row(worker, columns.values()) for worker in diagnosis.workers]
        print_table([["worker", "threads", "memory", "GPU", "voxmill", *columns], *rows])
        print()
    for note in diagnosis.notes:
        print(f"Note: {note}")
    faults = list(diagnosis.faults)
    for worker in diagnosis.workers:
        faults += [f"worker {worker.address} {fault}" for fault in worker.faults]
    print("\n".join(f"Fault: {fault}" for fault in faults) or "No faults.")


def _get_worker_row(worker: "WorkerCheck", columns: Iterable[Sequence[str]]) -> list[object]:
    def format_access(paths: Sequence[str]) -> str:
        if not worker.access:
            return "-"
        return "ok" if all(worker.access[path] for path in paths) else "FAULT"

    memory = f"{worker.memory_bytes / 2**30:.1f} GiB" if worker.memory_bytes else "-"
    version = worker.software.get("voxmill", "-")
    access = map(format_access, columns)
    return [worker.address, worker.threads, memory, worker.gpu or "-", version, *access]
