"""Reports the files of an input directory that a job does not read."""

import os
from collections.abc import Iterable, Iterator
from pathlib import Path

from voxmill.storage.filesystem import DirectoryListing
from voxmill.storage.notes import add_note

_MAX_LISTED_NAMES = 20
_MARKER_FILES = ("zarr.json", "voxmill-store.json")


def is_store_or_array(directory: DirectoryListing) -> bool:
    return any(map(directory.has_file, _MARKER_FILES))


def note_skipped_files(directory: Path, used_paths: Iterable[str | Path], remedy: str) -> None:
    """Add a note that names the visible files under `directory` that are not in `used_paths`.

    A directory in `used_paths` stands for all files under it.
    """
    used = {os.path.normpath(str(path)) for path in used_paths}
    skipped = [
        str(file.relative_to(directory))
        for file in _list_files(DirectoryListing.from_path(directory), used)
        if os.path.normpath(str(file)) not in used
    ]
    if skipped:
        names = ", ".join(skipped[:_MAX_LISTED_NAMES])
        if len(skipped) > _MAX_LISTED_NAMES:
            suffixes = sorted({Path(name).suffix or "no suffix" for name in skipped})
            names += f" and others ({', '.join(suffixes[:_MAX_LISTED_NAMES])})"
        add_note(directory, f"{len(skipped):,} file(s) are skipped: {names}. {remedy}")


def _list_files(directory: DirectoryListing, used: set[str]) -> Iterator[Path]:
    if not is_store_or_array(directory):
        yield from directory.files
        for subdirectory in directory.subdirectories:
            if os.path.normpath(str(subdirectory)) in used:
                continue
            try:
                yield from _list_files(DirectoryListing.from_path(subdirectory), used)
            except OSError:
                yield subdirectory
