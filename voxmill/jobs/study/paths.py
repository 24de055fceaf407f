"""Checks a study's paths against the file system, and expands its glob patterns."""

import functools
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from voxmill.errors import InputError
from voxmill.jobs.reporting import REPORT_FILES
from voxmill.jobs.study.parsing import Study
from voxmill.storage.filesystem import find_matches, is_local, to_path
from voxmill.storage.outputs.ownership import check_outputs

_GLOB_PATTERN = re.compile(r"[^/]*[*?].*")


def resolve_study_paths(study: Study, directory: Path) -> Study:
    """On a worker, expand patterns such as scans/*.nii.gz, and reject missing and unsafe paths.

    A missing input among others is a case that will fail alone, as on the command line.
    """
    report_paths = [directory / name for name in REPORT_FILES]
    check_outputs(report_paths, [study.path, *study.list_input_paths()])
    outputs, jobs, errors = _OutputDirectories(study, directory), [], []
    for job in study.jobs:
        arguments = dict(job.arguments)
        for key, paths in job.get_input_paths().items():
            matches = {path: [path] if path.exists() else [] for path in paths}
            if key in ("inputs", "datasets"):
                matches = {path: matches[path] or _expand_glob(path, outputs) for path in matches}
                arguments[key] = tuple(match for path in paths for match in matches[path] or [path])
            missing = [path for path in matches if not matches[path]]
            if key == "inputs" and len(missing) < len(matches):
                missing = []
            if error := next(_find_errors(key, paths, missing, outputs), None):
                errors.append(f"jobs.{job.name}.{key}: {error}")
        jobs.append(replace(job, arguments=arguments))
    if errors:
        raise InputError(study.path, f"\n{study.path}: ".join(errors))
    return replace(study, jobs=jobs)


class _OutputDirectories:
    """Where a study writes. A job that read there would find stale or incomplete files."""

    def __init__(self, study: Study, directory: Path) -> None:
        # Thousands of inputs share a few directories.
        self._resolve = functools.cache(lambda path: path.resolve() if is_local(path) else path)
        self._job_names = {self._resolve(directory / job.name): job.name for job in study.jobs}
        self._ancestors = {self._resolve(directory), *self._resolve(directory).parents}
        self.find_writing_job = functools.cache(self._find_writing_job)

    def are_within(self, directory: Path) -> bool:
        return self._resolve(directory) in self._ancestors

    def overlap_with(self, path: Path) -> bool:
        resolved = self._resolve(path.parent) / path.name
        is_inside = self.find_writing_job(path.parent) is not None
        return is_inside or resolved in self._job_names or resolved in self._ancestors

    def _find_writing_job(self, path: Path) -> str | None:
        resolved = self._resolve(path)
        return next(filter(None, map(self._job_names.get, (resolved, *resolved.parents))), None)


def _find_errors(
    key: str, paths: Sequence[Path], missing: Sequence[Path], outputs: _OutputDirectories
) -> Iterator[str]:
    for path in paths:
        if job_name := outputs.find_writing_job(path):
            remedy = f'use model_from = "{job_name}"' if key == "model" else "choose another --out"
            yield f"{path} is in the output directory of job {job_name}: {remedy}"
        if key != "datasets" and outputs.are_within(path):
            yield f"{path} contains --out: choose another"
    for path in missing:
        yield f"{path} {'matches nothing' if _GLOB_PATTERN.search(str(path)) else 'does not exist'}"


def _expand_glob(path: Path, outputs: _OutputDirectories) -> list[Path]:
    """A pattern skips the study's own outputs and, as in a shell, hidden files."""
    if not (pattern := _GLOB_PATTERN.search(str(path))):
        return []
    directory = to_path(str(path)[: pattern.start()])
    return [
        match
        for match in find_matches(directory, pattern[0])
        if not any(part.startswith(".") for part in match.parts[len(directory.parts) :])
        and not outputs.overlap_with(match)
    ]
