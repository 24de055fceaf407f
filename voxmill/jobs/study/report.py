"""One report for a study: each job's own report, and what is needed to reproduce it."""

import json
import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from voxmill.jobs.reporting import REPORT_FILES, Report, Section, Table
from voxmill.jobs.reporting.page import CodeBlock, EmbeddedPage, Part
from voxmill.jobs.reporting.publishing import write_report_files
from voxmill.jobs.study.manifests import JobManifest
from voxmill.jobs.study.parsing import Job, Study
from voxmill.storage.filesystem import is_local
from voxmill.storage.outputs.ownership import remove_output
from voxmill.storage.outputs.status import JobStatus
from voxmill.storage.store import Record, to_json_value

_MAX_TABLE_ROWS = 200
_MAX_EXPANDED_OUTPUTS = 5


class JobResult(NamedTuple):
    """What the report states about a job that did not fail."""

    case_count: int
    versions: dict[str, str]
    manifest: JobManifest


def remove_study_report(directory: Path) -> None:
    """Delete the report before any job's outputs change, so that it is never out of date."""
    for name in REPORT_FILES:
        with suppress(OSError):
            remove_output(directory / name)


def write_study_report(
    study: Study, directory: Path, statuses: Sequence[JobStatus], results: Mapping[str, JobResult]
) -> list[Path]:
    """Write the report and the metrics. Neither has a timestamp, so both are reproducible."""
    records = {
        job.name: _create_record(study, job, directory, status, results.get(job.name))
        for job, status in zip(study.jobs, statuses, strict=True)
    }
    sections = [
        _create_overview(records),
        *(_create_job_section(directory, name, record) for name, record in records.items()),
        _create_reproduction_section(study, records),
    ]
    report = Report(study.title, _summarize_failures(study, records), sections)
    metrics = {"title": study.title, "study": study.text, "jobs": records}
    return write_report_files(directory, report, metrics)


def _create_record(
    study: Study, job: Job, directory: Path, status: JobStatus, result: JobResult | None
) -> Record:
    def serialize(value: Any) -> Any:
        if hasattr(value, "parent"):
            return _get_relative_path(str(value), study.path.parent)
        # The name of a config's class is not among its fields.
        fields = to_json_value(value)
        return {"name": value.name} | fields if hasattr(value, "name") else fields

    parameters = json.loads(json.dumps(job.get_parameters(), default=serialize))
    record: Record = {
        "command": str(job.command),
        "parameters": parameters | ({"model_from": job.model_from} if job.model_from else {}),
        "error": status.error,
        "failures": status.failures,
    }
    if result is None:
        return record
    manifest, metrics_path = result.manifest, directory / job.name / "metrics.json"
    has_metrics = str(metrics_path) in manifest.outputs
    aliases = {}
    if job.model_from:
        aliases[str(job.resolve_arguments(directory)["model"])] = f"{job.model_from}'s model"
    return record | {
        "cases": result.case_count,
        "device": manifest.device,
        "versions": result.versions,
        "inputs": {
            aliases.get(path) or _get_relative_path(path, study.path.parent): content_hash
            for path, content_hash in manifest.input_hashes.items()
        },
        "outputs": [_get_relative_path(path, directory) for path in manifest.outputs],
        "metrics": json.loads(metrics_path.read_bytes()) if has_metrics else None,
    }


def _get_relative_path(path: str, directory: Path) -> str:
    return path.removeprefix(f"{directory}{os.sep if is_local(directory) else '/'}")


def _summarize_failures(study: Study, records: dict[str, Record]) -> str:
    counts = {
        "job": sum(bool(job["error"]) for job in records.values()),
        "case": sum(len(job["failures"]) for job in records.values() if not job["error"]),
    }
    failed = " and ".join(
        f"{count} {noun}{'s' * (count > 1)}" for noun, count in counts.items() if count
    )
    summary = f"{failed} failed." if failed else "Every job and every case succeeded."
    return f"{study.about} {summary}".strip()


def _create_overview(records: dict[str, Record]) -> Section:
    rows = [
        [name, job["command"], job.get("cases"), len(job["failures"]), _describe_result(job)]
        for name, job in records.items()
    ]
    header = ["Job", "Command", "Cases", "Failed", "Result"]
    return Section("Jobs", [Table(header, ["", "", "d", "d", ""], rows)])


def _describe_result(job: Record) -> str:
    return "failed" if job["error"] else "done, with failures" if job["failures"] else "done"


def _create_job_section(directory: Path, name: str, job: Record) -> Section:
    parts: list[Part] = [f"Failed: {job['error']}"] if job["error"] else []
    if job["failures"]:
        parts.append(_create_table(["Failed case", "Cause"], list(job["failures"].items())))
    outputs = job.get("outputs", [])
    # The job's report is embedded or, if each case has a page, the first of those.
    pages = [path for path in outputs if path.endswith(".html")]
    if outputs and pages != [str(Path(name, "report.html"))]:
        summary = f"{len(outputs)} files" if len(outputs) > _MAX_EXPANDED_OUTPUTS else ""
        parts.append(_create_table(["Written"], [[path] for path in outputs], summary))
    if pages and Path(pages[0]).name != "report.html":
        parts.append(f"This is {pages[0]}:")
    if pages:
        parts.append(EmbeddedPage.from_html((directory / pages[0]).read_text("utf-8")))
    return Section(f"{name}: {job['command']}", parts)


def _create_reproduction_section(study: Study, records: dict[str, Record]) -> Section:
    parts: list[Part] = [
        "The study file, these versions and inputs with these hashes give these results again, on "
        "any number of workers with the same kind of device. metrics.json has all of this in full.",
        CodeBlock(study.text, study.path.name),
    ]
    versions: dict[tuple[str, str], None] = {}
    for name, job in records.items():
        parameters = json.dumps(job["parameters"], indent=1, ensure_ascii=False)
        parts.append(CodeBlock(parameters, f"{name}: parameters and seeds, with the defaults"))
        if inputs := list(job.get("inputs", {}).items()):
            summary = f"{name}: {len(inputs)} input hashes"
            parts.append(_create_table(["Input", "Hash"], inputs, summary))
        versions |= dict.fromkeys(job.get("versions", {}).items())
    parts.append(_create_table(["Software", "Version"], list(versions), "Versions"))
    return Section("Reproducing it", parts)


def _create_table(header: list[str], rows: Sequence[Sequence[str]], summary: str = "") -> Table:
    if (omitted_count := len(rows) - _MAX_TABLE_ROWS) > 0:
        rows = [*rows[:_MAX_TABLE_ROWS], [f"and {omitted_count} more", ""][: len(header)]]
    return Table(header, [""] * len(header), rows, summary)
