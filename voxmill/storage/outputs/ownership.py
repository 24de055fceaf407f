"""Distinguishes voxmill's outputs from users' files, which are never overwritten.

Users correct predicted labels and annotate tables in place, so a hidden directory beside each
output records the hash that the file had when it was written.
"""

import functools
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import chain
from pathlib import Path

import xxhash

from voxmill.errors import InputError
from voxmill.storage.filesystem import is_local, remove_file, to_path, translate_read_errors
from voxmill.storage.model_files import is_model_file
from voxmill.storage.outputs.atomic import is_temporary_file, write_atomically

_HASH_DIRECTORY = ".voxmill-written"


@contextmanager
def write_output(path: Path, is_dataset: bool = False) -> Iterator[Path]:
    """Yield a temporary path that replaces `path`, unless by then `path` is a user's file.

    Files of a generated data set are recorded separately, so that no prediction replaces a label.
    """
    if is_temporary_file(path):
        yield path
        return
    with write_atomically(path) as temporary_path:
        yield temporary_path
        # If the process is killed before the rename, either version may be found at `path`.
        hashes = list(dict.fromkeys([_hash_file(temporary_path), *_read_hashes(path, is_dataset)]))
        _write_hashes(path, hashes, is_dataset)
        _require_replaceable(path, hashes)
    if len(hashes) > 1:
        _write_hashes(path, hashes[:1], is_dataset)


def check_outputs(
    outputs: Iterable[Path], inputs: Iterable[str | Path], case_outputs: Iterable[Path] = ()
) -> None:
    """Refuse, before any work, outputs that are unwritable or would replace a user's file.

    An edited file among `case_outputs` passes: it fails only its own case, when that is written.
    """
    outputs, case_outputs = list(outputs), list(case_outputs)
    existing = check_output_paths(chain(outputs, case_outputs), inputs)
    for path in filter(existing.__contains__, outputs):
        with translate_read_errors(path):
            if not is_model_file(path):
                _require_replaceable(path, _read_hashes(path))
    for path in filter(existing.__contains__, case_outputs):
        with translate_read_errors(path):
            if not is_recorded(path):
                _require_replaceable(path, [])


def check_output_paths(outputs: Iterable[Path], inputs: Iterable[str | Path]) -> set[Path]:
    """Refuse outputs that are unwritable or are inputs, and return those that exist."""
    # Resolving thousands of inputs is slow, and unnecessary while no output exists.
    resolve_inputs = functools.cache(lambda: {str(to_path(path).resolve()) for path in inputs})
    existing = set()
    for path in outputs:
        if path.resolve().exists():
            existing.add(path)
            if str(path.resolve()) in resolve_inputs():
                raise InputError(
                    path, "is an input, and would be overwritten: choose another --out"
                )
        if is_local(path):
            if path.is_dir():
                raise InputError(path, "is a directory, where a file has to be written")
            check_writable(path, path.parent)
    return existing


def check_writable(output: Path, directory: Path) -> None:
    """Require write access to the local `directory`, or to its nearest existing ancestor."""
    ancestor = next(path for path in (directory, *directory.parents) if path.exists())
    if not ancestor.is_dir() or not os.access(ancestor, os.W_OK):
        raise InputError(output, f"cannot be written: {ancestor} is not a writable directory")


def is_recorded(path: Path) -> bool:
    """Whether voxmill has written a file at `path`, which may have been edited since."""
    return bool(_read_hashes(path))


def is_unmodified(path: Path) -> bool:
    """Whether the existing file `path` has the content that voxmill wrote."""
    hashes = _read_hashes(path)
    return bool(hashes) and _hash_file(path) in hashes


def record_output(path: Path) -> None:
    """Record the current content of `path` as voxmill's."""
    _write_hashes(path, [_hash_file(path)])


def remove_output(path: Path) -> None:
    """Delete `path` if it is an unmodified output."""
    if path.is_file() and is_unmodified(path):
        remove_file(path)
        remove_file(_get_hash_path(path))


def _require_replaceable(path: Path, hashes: list[bytes]) -> None:
    if path.is_file() and path.stat().st_size and _hash_file(path) not in hashes:
        raise InputError(
            path,
            "was edited, or not written by voxmill, and would be overwritten: "
            "move it or choose another --out",
        )


def _write_hashes(path: Path, hashes: list[bytes], is_dataset: bool = False) -> None:
    with write_atomically(_get_hash_path(path, is_dataset)) as temporary_path:
        temporary_path.write_bytes(b" ".join(hashes))


def _read_hashes(path: Path, is_dataset: bool = False) -> list[bytes]:
    try:
        return _get_hash_path(path, is_dataset).read_bytes().split()
    except FileNotFoundError:
        return []


def _get_hash_path(path: Path, is_dataset: bool = False) -> Path:
    """Each output has its own record, because several workers write concurrently."""
    return path.parent / _HASH_DIRECTORY / (path.name + (".dataset" if is_dataset else ".hash"))


def _hash_file(path: Path) -> bytes:
    hasher = xxhash.xxh3_128()
    with path.open("rb") as stream:
        while block := stream.read(1 << 20):
            hasher.update(block)
    return hasher.hexdigest().encode()
