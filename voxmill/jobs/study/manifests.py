"""Records what a finished job read and wrote, so that a study can skip it if nothing changed."""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import NamedTuple

from voxmill.cluster.versions import get_versions
from voxmill.errors import InputError
from voxmill.jobs.failures import map_cases
from voxmill.jobs.options import Outcome
from voxmill.jobs.plan import Planner, Steps, Task
from voxmill.jobs.study.commands import MODEL_FILE
from voxmill.jobs.study.parsing import Job
from voxmill.storage.filesystem import (
    DirectoryListing,
    find_matches,
    read_fingerprints,
    to_path,
    translate_read_errors,
)
from voxmill.storage.outputs.atomic import remove_temporary_files, write_atomically
from voxmill.storage.outputs.ownership import is_recorded
from voxmill.storage.outputs.stale import LISTING_FILE, STALE_SUFFIX, write_listing
from voxmill.storage.outputs.status import STATE_DIRECTORY
from voxmill.storage.store import Store, digest
from voxmill.storage.text_files import get_code_page

UNREADABLE = "unreadable"
"""In place of the hash of an input."""


@dataclass(frozen=True)
class JobManifest:
    """The last run of a job."""

    key: str | None
    """That of its `JobSnapshot`, or None if a case failed."""
    input_fingerprint: str | None
    """While this is unchanged, `input_hashes` are valid."""
    input_hashes: dict[str, str]
    device: str
    outputs: list[str]
    output_fingerprints: dict[str, list[object]]
    """Of every file in the job's directory."""


class InputFiles(NamedTuple):
    """One input's path and files. A DICOM series is one input."""

    name: str
    files: list[str]


@dataclass(frozen=True)
class JobSnapshot:
    """The current state of a job's files."""

    key: str
    """A hash of all that determines the outputs, except the inputs' content."""
    case_count: int
    versions: dict[str, str]
    inputs: list[InputFiles]
    input_bytes: int
    input_fingerprint: str | None
    """None if a file is missing, or so new that it could change without a new timestamp."""
    manifest: JobManifest | None
    """That of a run with the same key, if its outputs are unmodified."""

    def is_unchanged(self, input_hashes: Mapping[str, str]) -> bool:
        """Return whether the run in `manifest` read this content."""
        if self.manifest is None or UNREADABLE in input_hashes.values():
            return False
        return self.manifest.input_hashes == input_hashes


def query_snapshot(planner: Planner, job: Job, directory: Path) -> Steps[JobSnapshot]:
    """Have a worker take the snapshot of `job`, in a study that writes to `directory`."""
    arguments = job, directory, planner.device
    return planner.compute(Task("find inputs", take_snapshot, *arguments, is_query=True))


def take_snapshot(job: Job, directory: Path, device: str) -> JobSnapshot:
    """List the job's inputs, and compare it with its manifest."""
    command, versions = job.create_command(directory), get_versions()
    listing = command.list_cases()
    paths = [*command.pipeline.list_inputs(listing)]
    paths += [path for path in dict.fromkeys(command.read_paths) if path.is_file()]
    inputs = [InputFiles(str(path), _list_files(path)) for path in dict.fromkeys(paths)]
    # `repr` keeps each object's class, and the order of a sweep's keys, which breaks ties.
    arguments = {name: repr(value) for name, value in job.resolve_arguments(directory).items()}
    device = device if command.pipeline.has_gpu_kernels else "cpu"
    key = digest(job.command, arguments, listing, device, versions, get_code_page())
    input_bytes, fingerprint = _stat_files([file for item in inputs for file in item.files])
    manifest = _read_valid_manifest(_get_manifest_path(directory, job.name), key)
    return JobSnapshot(
        key, len(listing.cases), versions, inputs, input_bytes, fingerprint, manifest
    )


def hash_inputs(planner: Planner, snapshot: JobSnapshot) -> Steps[dict[str, str]]:
    """Return the hash of each input. An unreadable one is left for the job to report."""
    manifest, fingerprint = snapshot.manifest, snapshot.input_fingerprint
    if manifest and fingerprint and manifest.input_fingerprint == fingerprint:
        return manifest.input_hashes
    hash_input = partial(_hash_input, planner.store)
    hashes = yield from map_cases(
        planner.isolate(), "hash inputs", hash_input, snapshot.inputs, "none", is_query=True
    )
    return {item.name: UNREADABLE for item in snapshot.inputs} | dict(hashes)


def record_run(
    job_directory: Path, snapshot: JobSnapshot, input_hashes: dict[str, str], outcome: Outcome
) -> JobManifest:
    """Write and return the manifest of a job that has just run."""
    remove_temporary_files(job_directory)
    paths = find_matches(job_directory, "**/*")
    files = [str(path) for path in paths if path.is_file() and path.parent.name != STATE_DIRECTORY]
    manifest = JobManifest(
        None if outcome.failures else snapshot.key,
        snapshot.input_fingerprint,
        input_hashes,
        outcome.device,
        list(map(str, outcome.outputs)),
        _fingerprint_outputs(files),
    )
    write_manifest(job_directory, manifest)
    return manifest


def write_manifest(job_directory: Path, manifest: JobManifest) -> None:
    """Write `manifest` to the state directory of the study."""
    path = _get_manifest_path(job_directory.parent, job_directory.name)
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(json.dumps(asdict(manifest)), "utf-8")


def has_outputs(job_directory: Path) -> bool:
    """Return whether `job_directory` has any file that is not hidden."""
    return any(path.is_file() for path in find_matches(job_directory, "[!.]*"))


def list_earlier_outputs(directory: Path, outputs: Mapping[str, Sequence[str] | None]) -> None:
    """List the directories of removed and failed jobs, and files that a job no longer writes.

    `outputs` has the paths of each job in the study, or None if it failed.
    """
    reasons = {}
    for manifest_path in find_matches(directory / STATE_DIRECTORY / "jobs", "*.json"):
        name = manifest_path.stem
        if (job_outputs := outputs.get(name)) is not None:
            for path in find_matches(directory / name, "[!.]*"):
                is_marked = path.name == LISTING_FILE or path.suffix == STALE_SUFFIX
                if str(path) in job_outputs or is_marked:
                    continue
                if path.name == MODEL_FILE or is_recorded(path):
                    reasons[f"{name}/{path.name}"] = "the last run did not write it"
        elif has_outputs(directory / name):
            state = "failed in the last run" if name in outputs else "is no longer in the study"
            reasons[f"{name}/"] = f"its job {state}"
    write_listing(directory, reasons)


def _list_files(path: Path) -> list[str]:
    """Return `path`, or all files below it, without opening any."""

    def walk(directory: Path) -> list[Path]:
        listing = DirectoryListing.from_path(directory)
        return listing.files + [file for child in listing.subdirectories for file in walk(child)]

    with suppress(InputError, OSError):
        if path.is_dir():
            return list(map(str, sorted(walk(path), key=lambda file: file.parts)))
    return [str(path)]


def _stat_files(files: Sequence[str]) -> tuple[int, str | None]:
    """Return the total size of `files` and, if all are stable, a hash of their fingerprints."""
    try:
        fingerprints = read_fingerprints(list(map(to_path, files)))
    except OSError:
        return 0, None
    is_stable = all(fingerprint.is_stable for fingerprint in fingerprints)
    total_bytes = sum(fingerprint.size for fingerprint in fingerprints)
    return total_bytes, digest(files, fingerprints) if is_stable else None


def _hash_input(store: Store, item: InputFiles) -> tuple[str, str]:
    with translate_read_errors(to_path(item.name)):
        return item.name, store.hash_files(list(map(to_path, item.files)))


def _read_valid_manifest(path: Path, key: str) -> JobManifest | None:
    with suppress(OSError, ValueError, TypeError):
        manifest = JobManifest(**json.loads(path.read_bytes()))
        recorded = manifest.output_fingerprints
        if manifest.key == key and recorded == _fingerprint_outputs(list(recorded)):
            return manifest
    return None


def _fingerprint_outputs(files: list[str]) -> dict[str, list[object]]:
    return dict(zip(files, map(list, read_fingerprints(list(map(to_path, files)))), strict=True))


def _get_manifest_path(directory: Path, job_name: str) -> Path:
    return directory / STATE_DIRECTORY / "jobs" / f"{job_name}.json"
