"""Paths, listings and reads on a local disk or at a URL such as s3://bucket/scan.nii.gz.

In an object store every query is a request. So a directory is listed once, and a file that the
listing showed to be small is fetched without a request for its size.
"""

import errno
import functools
import io
import os
import re
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Self, cast

from voxmill.errors import FatalError, InputError

DISK_FULL_ERRORS = (errno.ENOSPC, errno.EDQUOT)

# A file that changed more recently could change again without getting a new timestamp.
_MIN_STABLE_AGE_NS = 2 * 10**9
# From this many files in one remote directory, a listing is cheaper than a request per file.
_MIN_FILES_TO_LIST = 4
# Large enough for a DICOM slice of 512 x 512.
_MAX_SMALL_FILE_BYTES = 1 << 20
_READ_AHEAD_BYTES = 1 << 22
_CONCURRENT_REQUESTS = 8
_MAX_SMALL_FILE_COUNT = 100_000

# Only a hint: a file that has grown since it was listed is still read completely.
_small_files: set[str] = set()
_read_caches: ContextVar[dict[str, Any] | None] = ContextVar("read_caches", default=None)


class FileFingerprint(NamedTuple):
    """Metadata that changes whenever the file's content does."""

    size: int
    version: int | str
    """The modification time in ns, or an object's ETag."""
    changed_ns: int = 0
    """The ctime, which also detects a copy that preserved size and modification time."""

    @property
    def is_stable(self) -> bool:
        """Whether any further change to the file is certain to change the fingerprint."""
        return self.version != "" and time.time_ns() - self.changed_ns > _MIN_STABLE_AGE_NS


@dataclass(frozen=True)
class DirectoryListing:
    """A directory's sorted entries, without hidden files such as macOS's `._x`."""

    path: Path
    files: list[Path]
    subdirectories: list[Path]
    """Without symbolic links to an ancestor."""

    @classmethod
    def from_path(cls, path: Path) -> Self:
        entries = _list_local_entries(path) if is_local(path) else _list_remote_entries(path)
        listing = cls(path, [], [])
        for name, is_directory in sorted(entries):
            if not name.startswith("."):
                (listing.subdirectories if is_directory else listing.files).append(path / name)
        return listing

    def has_file(self, name: str) -> bool:
        return any(file.name == name for file in self.files)

    def has_subdirectory(self, name: str) -> bool:
        return any(directory.name == name for directory in self.subdirectories)


def to_path(path: str | Path) -> Path:
    """Return an absolute path, since workers have their own working directory.

    For a URL it is a `UPath`, which has the methods of `Path`.
    """
    if is_local(path):
        return Path(path).absolute()
    from upath import UPath

    try:
        # A worker outlives a job, and so would a cached listing.
        return cast(Path, UPath(str(path), use_listings_cache=False))
    except (ValueError, ImportError) as error:
        raise InputError(path, f"is not a URL that can be used: {error}") from None


def is_local(path: str | Path) -> bool:
    text = str(path)
    return "://" not in text or text.startswith("/")


def has_suffix(path: Path, suffixes: tuple[str, ...]) -> bool:
    """Whether the name ends in one of the lower-case `suffixes`, ignoring letter case."""
    return path.name.lower().endswith(suffixes)


def resolve_relative_path(file: Path, name: str) -> Path:
    """Resolve the path or URL `name`, which `file` contains, against the directory of `file`."""
    return file.parent / name if is_local(name) else to_path(name)


def get_storage_options(url: str) -> dict[str, Any]:
    """Return fsspec options. By default s3fs requests each object's size before its content."""
    return {"max_concurrency": 1} if url.startswith("s3://") else {}


def read_fingerprints(files: Sequence[Path]) -> list[FileFingerprint]:
    file_counts = Counter(cast(Any, file).parent for file in files if not is_local(file))
    infos = {
        info["name"]: info
        for directory, count in file_counts.items()
        if count >= _MIN_FILES_TO_LIST
        for info in directory.fs.ls(directory.path, detail=True)
    }

    def read_fingerprint(file: Any) -> FileFingerprint:
        if is_local(file):
            stat = file.stat()
            return FileFingerprint(stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)
        info = infos.get(file.path) or file.fs.info(file.path)
        return FileFingerprint(info["size"], str(info.get("ETag") or info.get("etag") or ""))

    return list(map(read_fingerprint, files))


def find_matches(directory: Path, pattern: str) -> list[Path]:
    """Return the sorted paths under `directory` that match the glob `pattern`.

    `directory` is literal. `UPath.glob` would expand its brackets too, so that `run[1]` is `run1`.
    """
    if is_local(directory):
        return sorted(directory.glob(pattern))
    from fsspec.utils import glob_translate

    remote = cast(Any, directory)
    root, expression = f"{remote.path.rstrip('/')}/", re.compile(glob_translate(pattern))
    depth = None if "**" in pattern else pattern.count("/") + 1
    paths = remote.fs.find(root.rstrip("/"), maxdepth=depth, withdirs=True)
    names = (path.removeprefix(root) for path in paths if path.startswith(root))
    return [directory / name for name in sorted(names) if name and expression.match(name)]


def remove_file(path: Path) -> None:
    """Delete one file if it exists. `UPath.unlink` would expand the path as a glob."""
    with suppress(FileNotFoundError):
        if is_local(path):
            path.unlink()
        else:
            remote = cast(Any, path)
            remote.fs.rm_file(remote.path)


def make_write_error(path: object, error: OSError) -> FatalError:
    if error.errno in DISK_FULL_ERRORS:
        return FatalError(
            f"{path}: the disk is full. Free some space, for instance with `voxmill prune`, and "
            "run the command again: finished work is kept"
        )
    return FatalError(f"{path}: cannot be written: {error.strerror or error}")


@contextmanager
def translate_read_errors(path: Path) -> Iterator[None]:
    """Convert an `OSError` to an `InputError` that names the file."""
    try:
        yield
    except FileNotFoundError as error:
        raise InputError(error.filename or path, "no such file or directory") from None
    except UnicodeEncodeError:
        raise InputError(path, "its name cannot be encoded in this locale: use UTF-8") from None
    except OSError as error:
        cause = error.strerror or str(error)
        raise InputError(error.filename or path, f"cannot be read: {cause.lower()}") from None


@contextmanager
def cache_remote_file(path: Path) -> Iterator[None]:
    """Within this block, all `open_file` calls for a remote `path` share one read cache."""
    caches = _read_caches.get() or {}
    token = _read_caches.set(caches if str(path) in caches else {str(path): None})
    try:
        yield
    finally:
        _read_caches.reset(token)


def open_file(path: Path) -> io.BufferedReader:
    if is_local(path):
        return path.open("rb")
    from fsspec.spec import AbstractBufferedFile

    remote, cache = cast(Any, path), _get_read_cache(path)
    file = AbstractBufferedFile(remote.fs, remote.path, size=cache.size, cache_type="none")
    file.cache, file.name = cache, str(path)
    return io.BufferedReader(file)


def read_prefix(path: Path, byte_count: int) -> bytes:
    with open_file(path) as file:
        return file.read(byte_count)


def read_range(path: Path, start: int, byte_count: int) -> bytes:
    """Read a range that lies within the file, with one request."""
    if not is_local(path):
        return _fetch_range(path, start, start + byte_count)
    with path.open("rb") as file:
        file.seek(start)
        return file.read(byte_count)


def get_file_size(path: Path) -> int:
    return path.stat().st_size if is_local(path) else int(_get_read_cache(path).size)


def map_files[T](function: Callable[[Path], T], files: Sequence[Path]) -> list[T]:
    """Apply `function` to each file, concurrently if the files are remote."""
    if len(files) < 2 or is_local(files[0]):
        return list(map(function, files))
    with ThreadPoolExecutor(_CONCURRENT_REQUESTS) as pool:
        return list(pool.map(function, files))


def _list_local_entries(directory: Path) -> Iterator[tuple[str, bool]]:
    with os.scandir(directory) as entries:
        for entry in entries:
            is_link = entry.is_symlink() and entry.is_dir()
            if not (is_link and directory.resolve().is_relative_to(Path(entry).resolve())):
                yield entry.name, entry.is_dir()


def _list_remote_entries(directory: Any) -> Iterator[tuple[str, bool]]:
    prefix = directory.path.rstrip("/")
    if len(_small_files) > _MAX_SMALL_FILE_COUNT:
        _small_files.clear()
    for info in directory.fs.ls(prefix, detail=True):
        if 0 < (info.get("size") or 0) <= _MAX_SMALL_FILE_BYTES:
            _small_files.add(info["name"])
        # Some tools mark a directory with an empty object of its name.
        if (name := info["name"].rstrip("/")) != prefix:
            yield name.rpartition("/")[2], info["type"] == "directory"


def _get_read_cache(path: Any) -> Any:
    """Return the fsspec cache of a remote file, which is new outside `cache_remote_file`."""
    from fsspec.caching import AllBytes, ReadAheadCache

    caches = _read_caches.get() or {}
    if (cache := caches.get(str(path))) is not None:
        return cache
    if path.path in _small_files:
        content = _fetch_range(path)
        cache = AllBytes(size=len(content), data=content)
    else:
        fetch = functools.partial(_fetch_range, path)
        cache = ReadAheadCache(_READ_AHEAD_BYTES, fetch, int(path.fs.size(path.path)))
    if str(path) in caches:
        caches[str(path)] = cache
    return cache


def _fetch_range(path: Any, start: int = 0, stop: int | None = None) -> bytes:
    """`stop` must not exceed the object's size, since some servers refuse such a range."""
    try:
        return bytes(path.fs.cat_file(path.path, start=start, end=stop))
    except (FileNotFoundError, PermissionError):
        raise
    except Exception as error:  # Each object store's library has its own exception types.
        raise InputError(path, f"cannot be fetched: {error}") from None
