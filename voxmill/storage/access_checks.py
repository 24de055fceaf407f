"""Checks that this machine can read an input, and that it shares a directory with another.

That a directory exists proves nothing, since each machine may have its own of that name. So one
machine creates a marker in it, an empty hidden file with a unique name, and the others read it.
"""

import os
import uuid
from collections.abc import Iterable
from contextlib import suppress

from voxmill.storage.filesystem import is_local, remove_file, to_path


def create_marker(directory: str) -> str:
    """Return the path of a new marker in `directory`, or in its nearest existing ancestor."""
    resolved = to_path(directory)
    if is_local(directory):
        resolved = next(ancestor for ancestor in (resolved, *resolved.parents) if ancestor.exists())
    marker = resolved / f".voxmill-check-{uuid.uuid4().hex}"
    marker.write_bytes(b"")
    return str(marker)


def remove_markers(markers: Iterable[str]) -> None:
    for marker in markers:
        with suppress(OSError):
            remove_file(to_path(marker))


def is_marker_visible(marker: str) -> bool:
    try:
        to_path(marker).read_bytes()
    except FileNotFoundError:
        return False
    return True


def check_readable(path: str) -> None:
    """Raise `OSError` unless `path` is a readable file or a non-empty directory."""
    resolved = to_path(path)
    if not resolved.is_dir():
        with resolved.open("rb"):
            return
    # An object store has no empty directories.
    if is_local(path):
        with os.scandir(resolved) as entries:
            if next(entries, None) is None:
                raise OSError("the directory is empty, like a mount point that is not mounted")
