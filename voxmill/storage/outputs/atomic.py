"""Atomic file writes: a failure leaves nothing that looks complete."""

import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, cast

from voxmill.errors import InputError
from voxmill.storage.filesystem import DISK_FULL_ERRORS, is_local, make_write_error

_TEMPORARY_PREFIX = ".partial-"


@contextmanager
def translate_write_errors(path: Path) -> Iterator[None]:
    """Convert an `OSError` to an error that names `path`. A full disk ends the job."""
    try:
        yield
    except OSError as error:
        if error.errno in DISK_FULL_ERRORS:
            raise make_write_error(path, error) from None
        raise InputError(path, f"cannot be written: {error.strerror or error}") from None


def is_temporary_file(path: Path) -> bool:
    return path.parent.name.startswith(_TEMPORARY_PREFIX)


@contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yield a local temporary path that replaces `path` if the block succeeds.

    It is in a directory of mode 0700. Any existing file is overwritten, so a job's outputs use
    `ownership.write_output` instead.
    """
    if is_temporary_file(path):
        # The caller that created this temporary file renames it and reports its errors.
        yield path
        return
    with translate_write_errors(path):
        parent = path.parent if is_local(path) else None
        if parent:
            parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=_TEMPORARY_PREFIX, dir=parent) as directory:
            temporary_path = Path(directory, f"draft-{path.name}")
            yield temporary_path
            if parent:
                with suppress(FileNotFoundError):
                    shutil.copymode(path, temporary_path)
                temporary_path.replace(path)
            else:
                remote = cast(Any, path)
                remote.fs.put_file(str(temporary_path), remote.path)


def remove_temporary_files(directory: Path) -> None:
    """Delete the temporary files of killed workers. Nothing else may be writing to `directory`."""
    if is_local(directory):
        for temporary_path in list(directory.rglob(f"{_TEMPORARY_PREFIX}*")):
            shutil.rmtree(temporary_path, ignore_errors=True)
