"""Reads a study file, and validates everything that does not need the data."""

import difflib
import os
import re
import tomllib
from collections.abc import Mapping
from dataclasses import dataclass
from inspect import Parameter
from pathlib import Path
from typing import Any, NoReturn

from voxmill.config import list_paths
from voxmill.errors import InputError, ParameterError, VoxmillError
from voxmill.jobs.commands import Command
from voxmill.jobs.study.commands import KINDS, MODEL_FILE, CommandName, find_functions
from voxmill.limits import MAX_STUDY_CHARACTERS, MAX_STUDY_DEPTH, JobCount
from voxmill.storage.filesystem import is_local, resolve_relative_path, to_path
from voxmill.storage.notes import call_collecting_notes, format_notes, log_notes
from voxmill.storage.text_files import read_text
from voxmill.validation import convert, find_closest_key, get_alternatives, validate, validate_keys

# A job's name is also that of its directory.
_JOB_NAME = re.compile(r"\w([\w -]*\w)?")
_MAX_QUOTED_LENGTH = 300
_BACKSLASH_HINT = "In double quotes a backslash starts an escape, so use single quotes"
_ESCAPES = str.maketrans(dict(zip("\b\t\n\f\r\x1b", [rf"\{c}" for c in "btnfre"], strict=True)))
_TOML_HINTS = {
    "\N{NO-BREAK SPACE}": "Replace the no-break space with an ordinary one",
    "\N{LEFT DOUBLE QUOTATION MARK}": 'Use "straight quotes"',
    ",": "Numbers take a decimal point, and lists [square brackets]",
}


@dataclass(frozen=True)
class Job:
    """One `[jobs.NAME]` table."""

    name: str
    command: CommandName
    arguments: Mapping[str, Any]
    """The keywords of the command's function, with absolute paths."""
    model_from: str = ""
    """The job whose model this one uses."""

    def resolve_arguments(self, study_directory: Path) -> dict[str, Any]:
        """Return `arguments` with the `out` and `model` of a study in `study_directory`."""
        paths = {"out": self.command.get_output_path(study_directory / self.name)}
        if self.model_from:
            paths["model"] = study_directory / self.model_from / MODEL_FILE
        return {**self.arguments, **paths}

    def create_command(self, study_directory: Path) -> Command:
        """Return the command of this job, in a study that writes to `study_directory`."""
        return self.command.create_command(**self.resolve_arguments(study_directory))

    def get_input_paths(self) -> dict[str, list[Path]]:
        """Return the paths among the arguments, by key."""
        keywords = self.command.get_keywords()
        return {
            key: list(value) if isinstance(value, tuple) else [value]
            for key, value in self.arguments.items()
            if _accepts_path(keywords[key])
        }

    def get_parameters(self) -> dict[str, Any]:
        """Return `arguments`, with the defaults of the omitted ones."""
        keywords = self.command.get_keywords().values()
        defaults = {item.name: item.default for item in keywords if item.default is not item.empty}
        return defaults | dict(self.arguments)


@dataclass(frozen=True)
class Study:
    """A validated study file, as `read_study` returns it.

    Parameters
    ----------
    path : Path
        The file, to which its paths are relative.
    text : str
        Its content.
    title, about : str
        The report's heading and introduction.
    jobs : list of Job
        The jobs in the file's order, each with its `name`, `command` and `arguments`.

    Examples
    --------
    >>> from voxmill import study
    >>> job_names = [job.name for job in study.read_study("study.toml").jobs]
    """

    path: Path
    text: str
    title: str
    about: str
    jobs: list[Job]

    def list_input_paths(self) -> list[Path]:
        """Return the paths that the jobs read."""
        return [
            path for job in self.jobs for paths in job.get_input_paths().values() for path in paths
        ]


def read_study(file: str | Path) -> Study:
    """Read and validate a study file, with no cluster.

    Parameters
    ----------
    file : str or Path
        The path or URL of the TOML file.

    Returns
    -------
    Study
        What `run`, `dry_run` and `detach` take in place of a path.

    Raises
    ------
    InputError
        With a line for each invalid job.

    Examples
    --------
    >>> from voxmill import study
    >>> outcome = study.run(study.read_study("study.toml"), "results")
    """
    text, notes = call_collecting_notes(read_text, to_path(file))
    log_notes(format_notes(notes))
    return parse_study(text, to_path(file))


def to_study(study: str | Path | Study) -> Study:
    """Read `study` if it is a path."""
    return study if isinstance(study, Study) else read_study(study)


def parse_study(text: str, path: Path) -> Study:
    """Validate `text`, which is the content of the file at `path`."""
    try:
        table = _normalize_keys(_parse_toml(text))
        validate_keys(table, ("title", "about", "jobs"))
        title, about = (convert(table.get(key, ""), str, key) for key in ("title", "about"))
        job_tables = convert(table.get("jobs", {}), Mapping, "jobs")
        if not job_tables:
            raise ParameterError("has no jobs: start each with a line such as [jobs.organs]")
        validate(len(job_tables), JobCount, "jobs")
    except ParameterError as error:
        raise InputError(path, str(error)) from None
    jobs, errors = [], []
    for name, fields in job_tables.items():
        try:
            jobs.append(_parse_job(path, name, fields, list(job_tables)))
        except VoxmillError as error:
            errors.append(str(error))
    errors += _check_model_sources(jobs)
    if errors:
        raise InputError(path, f"\n{path}: ".join(errors))
    return Study(path, text, title or path.stem, about, jobs)


def _parse_toml(text: str) -> dict[str, Any]:
    if len(text) > MAX_STUDY_CHARACTERS:
        raise ParameterError(f"is longer than the limit of {MAX_STUDY_CHARACTERS:,} characters")
    try:
        table = tomllib.loads(text)
        _require_depth(table, MAX_STUDY_DEPTH)
    except RecursionError:
        raise ParameterError(
            f"nests tables or lists deeper than the limit of {MAX_STUDY_DEPTH} levels"
        ) from None
    except ValueError as error:
        position = re.search(r"line (\d+)", str(error))
        line = text.split("\n")[int(position[1]) - 1 if position else -1].strip(" \t\r")
        hints = [hint for character, hint in _TOML_HINTS.items() if character in line]
        if "\\" in line:
            literal = re.sub(r'"([^"]*\\[^"]*)"', r"'\1'", line)
            hints.insert(0, f"{_BACKSLASH_HINT}: {literal}")
        raise ParameterError(
            ". ".join([f"is not TOML: {error}: {line[:_MAX_QUOTED_LENGTH]}", *hints[:1]])
        ) from None
    return table


def _require_depth(value: Any, max_depth: int) -> None:
    if isinstance(value, dict | list):
        if max_depth == 0:
            raise RecursionError
        for item in value.values() if isinstance(value, dict) else value:
            _require_depth(item, max_depth - 1)


def _normalize_keys(table: Mapping[str, Any], are_job_names: bool = False) -> dict[str, Any]:
    """Convert keys to lower case with underscores, except the names of jobs."""
    normalized: dict[str, Any] = {}
    for key, value in table.items():
        name = key.strip() if are_job_names else key.strip().lower().replace("-", "_")
        if name.casefold() in map(str.casefold, normalized):
            raise ParameterError(f"{name} is given twice, in different letter case")
        is_jobs = name == "jobs" and not are_job_names
        normalized[name] = _normalize_keys(value, is_jobs) if isinstance(value, Mapping) else value
    return normalized


def _parse_job(study_path: Path, name: str, fields: Any, job_names: list[str]) -> Job:
    prefix = f"jobs.{name}"
    if not _JOB_NAME.fullmatch(name):
        raise ParameterError(f"{prefix}: a job's name takes letters, digits, spaces, - and _")
    fields = dict(convert(fields, Mapping, prefix))
    command = _pop_command_name(fields, prefix)
    keywords = command.get_keywords()
    model_from = _pop_model_source(fields, prefix, job_names) if "model" in keywords else ""
    arguments = {}
    for key, value in fields.items():
        if key not in keywords:
            _reject_key(key, command, prefix)
        parameter, key_path = keywords[key], f"{prefix}.{key}"
        arguments[key] = convert(value, parameter.annotation, key_path, parameter.default)
        if _accepts_path(parameter):
            if not arguments[key]:
                raise ParameterError(f"{key_path}: expected at least one path, got none")
            arguments[key] = _resolve_paths(study_path, arguments[key], key_path)
    job = Job(name, command, arguments, model_from)
    available = job.get_parameters() | job.resolve_arguments(study_path.parent)
    for key in keywords:
        if key not in available:
            raise ParameterError(f"{prefix} needs {key}{' or model_from' * (key == 'model')}")
    try:
        job.create_command(study_path.parent)
    except VoxmillError as error:
        raise ParameterError(f"{prefix}: {error}") from None
    return job


def _pop_command_name(fields: dict[str, Any], prefix: str) -> CommandName:
    if "command" not in fields:
        validate_keys(difflib.get_close_matches("command", fields, n=1), ["command"], prefix)
        raise ParameterError(f'{prefix} needs a command, such as command = "ct train"')
    text = " ".join(convert(fields.pop("command"), str, f"{prefix}.command").lower().split())
    kind, _, verb = text.partition(" ")
    if kind in KINDS and verb in find_functions(kind):
        return CommandName(kind, verb)
    valid_names = [f"{kind} {verb}" for kind in KINDS for verb in find_functions(kind)]
    raise ParameterError(
        f"{prefix}.command is not known: {text}. "
        f"Did you mean {find_closest_key(text, valid_names)}?"
    )


def _pop_model_source(fields: dict[str, Any], prefix: str, job_names: list[str]) -> str:
    if "model_from" not in fields:
        return ""
    name: str = convert(fields.pop("model_from"), str, f"{prefix}.model_from").strip()
    if name not in job_names:
        raise ParameterError(
            f"{prefix}.model_from names no job. Did you mean {find_closest_key(name, job_names)}?"
        )
    if "model" in fields:
        raise ParameterError(f"{prefix} has both model and model_from")
    return name


def _reject_key(key: str, command: CommandName, prefix: str) -> NoReturn:
    """Suggest nested keys too, since a command-line option such as size_mm may be one."""
    keywords = command.get_keywords()
    valid_keys = [*keywords, *["model_from"] * ("model" in keywords)]
    nested = [path for item in keywords.values() for path in list_paths(item.annotation, item.name)]
    by_last_name = {path.rpartition(".")[2]: path for path in reversed(valid_keys + nested)}
    raise ParameterError(
        f"{prefix}.{key} is not a known key. "
        f"Did you mean {by_last_name[find_closest_key(key, by_last_name)]}? "
        f"The keys of {command} are {', '.join(valid_keys)}"
    )


def _accepts_path(parameter: Parameter) -> bool:
    return Path in get_alternatives(parameter.annotation)


def _resolve_paths(study_path: Path, value: str | tuple[str, ...], key_path: str) -> Any:
    if isinstance(value, tuple):
        return tuple(_resolve_paths(study_path, item, key_path) for item in value)
    if (literal := value.translate(_ESCAPES)) != value:
        raise ParameterError(f"{key_path} has a control character. {_BACKSLASH_HINT}: '{literal}'")
    value = os.path.expanduser(value.strip().replace("\\", "/"))  # noqa: PTH111
    return to_path(resolve_relative_path(study_path, value) if is_local(value) else value)


def _check_model_sources(jobs: list[Job]) -> list[str]:
    commands = {job.name: job.command for job in jobs}
    return [
        f"jobs.{job.name}.model_from must name a {job.command.kind} train or sweep job, "
        f"and {job.model_from} is {source}"
        for job in jobs
        if (source := commands.get(job.model_from))
        and not (source.writes_model and source.kind == job.command.kind)
    ]
