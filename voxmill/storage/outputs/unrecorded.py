"""Recognises the tables and reports in an output directory that predates their hash records."""

import json
import shutil
from pathlib import Path

from voxmill.storage.filesystem import find_matches, is_local
from voxmill.storage.outputs.atomic import write_atomically
from voxmill.storage.outputs.ownership import is_recorded, record_output
from voxmill.storage.outputs.status import get_status_path

_BACKUP_SUFFIX = ".backup"
_CLOCK_SKEW_SECONDS = 10
_REPORT_FILES = ("metrics.json", "report.html")
_PATTERNS_BY_VERB = {
    "features": ("features.csv", "features.parquet"),
    "predict": ("organs.csv", "predictions.csv", "previews/*.png"),
    "evaluate": ("predictions.csv", *_REPORT_FILES),
    "experiment": _REPORT_FILES,
    "sweep": ("ranking.csv", *_REPORT_FILES),
    "supervoxels": ("supervoxels.nii.gz",),
}


def record_unrecorded_outputs(directory: Path) -> None:
    """Record the files that the run in a format 1 status wrote, if unmodified since it ended.

    In a copy that lost its modification times, edits are undetectable, so files are backed up.
    """
    try:
        status = json.loads(get_status_path(directory).read_bytes())
    except (FileNotFoundError, ValueError):
        return
    if "format" in status:
        return
    # A single command is its own only job.
    is_study = any(job["name"] != job["command"] for job in status["jobs"])
    paths = [directory / name for name in _REPORT_FILES if is_study]
    for job in status["jobs"]:
        for pattern in _PATTERNS_BY_VERB.get(job["command"].split()[-1], ()):
            paths += find_matches(directory / job["name"] if is_study else directory, pattern)
    is_copy = get_status_path(directory).stat().st_mtime > status["updated"] + _CLOCK_SKEW_SECONDS
    for path in paths:
        if not path.is_file() or is_recorded(path):
            continue
        if path.stat().st_mtime <= status["updated"] or (is_copy and _back_up_file(path)):
            record_output(path)


def _back_up_file(path: Path) -> bool:
    """Return False if the backup's name is taken. It has no record, so it is never replaced."""
    backup = path.with_name(path.name + _BACKUP_SUFFIX)
    if backup.exists():
        return False
    with write_atomically(backup) as temporary_path:
        with path.open("rb") as source, temporary_path.open("wb") as destination:
            shutil.copyfileobj(source, destination)
        if is_local(path):
            shutil.copymode(path, temporary_path)
    return True
