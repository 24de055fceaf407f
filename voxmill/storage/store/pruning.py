"""Measures and prunes the store. Only files with voxmill's own names are counted or deleted."""

import re
import time
from collections import defaultdict
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, NamedTuple

from voxmill.errors import InputError
from voxmill.storage.store.entries import HASH_DIRECTORY, RECORD_FILE, Store
from voxmill.storage.store.permissions import PARTIAL_SUFFIX
from voxmill.validation import validate_keys

UNFINISHED = "unfinished"

# A store may share its directory with data, and anonymized cases are often named by a hash too.
_STORE_FILE = re.compile(
    rf"""(?P<stage>[a-z0-9-]+)/[0-9a-f]{{32}}
    (?=
        (
            /finished\.json | /(model|features)\.npz | /working-volume\.npy
            | /\d+-\d+\.fragment
            | /\d+(x\d+)*\.zarr/(0/)?(zarr(\.json)?|c(\.\d+)*)
            | (?<={HASH_DIRECTORY}/.{{32}})\.json
        )
        (\.[0-9a-f]+\.partial)?$
    )""",
    re.VERBOSE,
)
# A newer unfinished entry may belong to a running job.
_UNFINISHED_GRACE_SECONDS = 3600
_DAY_SECONDS = 86_400
_CONCURRENT_DELETES = 16


class Usage(NamedTuple):
    """One stage's part of the store, as `voxmill.store.usage` and `prune` report it.

    Parameters
    ----------
    results : int
        The number of entries.
    bytes : int
        Their total size in bytes.

    Examples
    --------
    >>> Usage(results=2, bytes=3_000_000).bytes / 1e6
    3.0
    """

    results: int
    bytes: int


@dataclass
class _EntryFiles:
    stage: str
    files: list[str] = field(default_factory=list)
    bytes: int = 0
    modified_time: float = 0.0
    is_finished: bool = False


def compute_usage(store: Store) -> dict[str, Usage]:
    """Return the usage by stage. Entries without a completion record are "unfinished"."""
    return _sum_by_stage(_list_entries(store))


def prune_store(
    store: Store, older_than_days: float | None, keep_gb: float | None, stages: Collection[str]
) -> dict[str, Usage]:
    """Delete old unfinished entries and the selected results. Return the deleted usage."""
    entries, now = sorted(_list_entries(store), key=lambda entry: entry.modified_time), time.time()
    validate_keys(stages, sorted({UNFINISHED, *(entry.stage for entry in entries)}), "stage")
    if stages and older_than_days is None and keep_gb is None:
        older_than_days = 0
    total_bytes, deleted = sum(entry.bytes for entry in entries), []
    for entry in sorted(entries, key=lambda entry: entry.is_finished):
        stage, age = entry.stage if entry.is_finished else UNFINISHED, now - entry.modified_time
        is_selected = (stage in stages or (entry.is_finished and not stages)) and (
            (older_than_days is not None and age >= older_than_days * _DAY_SECONDS)
            or (keep_gb is not None and total_bytes > keep_gb * 1e9)
        )
        if is_selected or (not entry.is_finished and age > _UNFINISHED_GRACE_SECONDS):
            deleted.append(entry)
            total_bytes -= entry.bytes
    _remove_entries(store, deleted)
    return _sum_by_stage(deleted)


def _list_entries(store: Store) -> list[_EntryFiles]:
    if not store.exists():
        raise InputError(store.url, "is not a voxmill store: name one with --store")
    filesystem, root = store.resolve_path("")
    entries: dict[str, _EntryFiles] = {}
    for path, info in filesystem.find(root, detail=True).items():
        if match := _STORE_FILE.match(path.removeprefix(root)):
            is_partial = path.endswith(PARTIAL_SUFFIX)
            entry = entries.setdefault(
                path if is_partial else match[0], _EntryFiles(match["stage"])
            )
            entry.files.append(path)
            entry.bytes += info["size"]
            entry.modified_time = max(entry.modified_time, _get_modification_time(info))
            entry.is_finished |= path.endswith(RECORD_FILE) or (
                entry.stage == HASH_DIRECTORY and not is_partial
            )
    return list(entries.values())


def _get_modification_time(info: dict[str, Any]) -> float:
    """Return the current time if the file system reports none."""
    timestamp = info.get("mtime") or info.get("LastModified") or time.time()
    return timestamp.timestamp() if isinstance(timestamp, datetime) else float(timestamp)


def _remove_entries(store: Store, entries: list[_EntryFiles]) -> None:
    filesystem, root = store.resolve_path("")

    def remove_file(path: str) -> None:
        # `rm` would expand the path as a glob, and so delete from another store.
        with suppress(FileNotFoundError):
            filesystem.rm_file(path)

    paths = [path for entry in entries for path in entry.files]
    with ThreadPoolExecutor(_CONCURRENT_DELETES) as pool:
        # Records go first, so that a partly deleted result never counts as finished.
        list(pool.map(remove_file, [path for path in paths if path.endswith(RECORD_FILE)]))
        list(pool.map(remove_file, [path for path in paths if not path.endswith(RECORD_FILE)]))
    directories = {path.rpartition("/")[0] for path in paths}
    if "file" in filesystem.protocol:
        for directory in sorted(directories, reverse=True):
            with suppress(OSError):
                # A stage's directory is kept, since a running job may be about to write there.
                while "/" in directory.removeprefix(root):
                    filesystem.rmdir(directory)
                    directory = directory.rpartition("/")[0]


def _sum_by_stage(entries: list[_EntryFiles]) -> dict[str, Usage]:
    sizes: dict[str, list[int]] = defaultdict(list)
    for entry in entries:
        sizes[entry.stage if entry.is_finished else UNFINISHED].append(entry.bytes)
    return {
        stage: Usage(len(entry_sizes), sum(entry_sizes))
        for stage, entry_sizes in sorted(sizes.items())
    }
