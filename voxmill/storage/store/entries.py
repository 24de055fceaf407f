"""The store: each result is a directory, named by a hash of its stage and inputs."""

import dataclasses
import json
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Self

import xxhash

from voxmill.errors import InputError, VoxmillError
from voxmill.storage.filesystem import (
    get_storage_options,
    is_local,
    make_write_error,
    read_fingerprints,
)
from voxmill.storage.hashed_files import create_hasher
from voxmill.storage.store.permissions import (
    PARTIAL_SUFFIX,
    get_private_mode,
    make_private_directory,
    restrict_directory,
    write_private_file,
)

FORMAT_VERSION = 1
DEFAULT_STORE = "voxmill-store"

Record = dict[str, Any]

_MARKER_FILE = "voxmill-store.json"
RECORD_FILE = "finished.json"
HASH_DIRECTORY = "hashes"
# For smaller local files, hashing is faster than looking up a memoized hash.
_MIN_MEMOIZED_BYTES = 1 << 20


def to_json_value(value: Any) -> Any:
    """Convert a NumPy value, a dataclass, a set, a path or an exception for `json.dumps`."""
    if hasattr(value, "tolist"):
        return value.tolist()
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, set | frozenset):
        return sorted(value, key=str)
    if isinstance(value, Exception) or hasattr(value, "parent"):
        return str(value)
    raise TypeError(f"{type(value).__name__} is not JSON serializable")


def digest(*values: object) -> str:
    """Return a hash of values that consist of JSON types and dataclasses. Field names count."""
    text = json.dumps(values, sort_keys=True, default=to_json_value)
    return xxhash.xxh3_128_hexdigest(text.encode())


def _hash_files(files: Sequence[Path], sizes: list[int]) -> str:
    hasher = create_hasher(sizes)
    for file in files:
        with file.open("rb") as stream:
            while block := stream.read(1 << 20):
                hasher.update(block)
    return hasher.hexdigest()


def _compute_checksum(result: Record) -> str:
    """Unlike `digest`, keeps the key order, so that a JSON round trip does not change it."""
    return xxhash.xxh3_64_hexdigest(json.dumps(result, default=to_json_value).encode())


@dataclass(frozen=True)
class Stage:
    """A kind of stored result. Increment `version` when the same inputs give a new output."""

    name: str
    version: int
    needs: tuple["Stage", ...] = ()
    """Upstream stages, other than those whose keys are among this stage's inputs."""


@dataclass(frozen=True)
class Store:
    """A directory or an fsspec URL that every worker can access."""

    url: str

    @classmethod
    def from_location(cls, location: str | Path) -> Self:
        url = re.sub("^(file|local)://", "", str(location))
        return cls(url if "://" in url else str(Path(url).absolute()))

    def exists(self) -> bool:
        return self.read_json(_MARKER_FILE) is not None

    def initialize(self) -> None:
        """Create the store, or check that this version supports the existing one."""
        try:
            marker = self.read_json(_MARKER_FILE)
            if is_local(self.url):
                _make_private_store(Path(self.url))
            if marker is None:
                self.write_json(_MARKER_FILE, {"format": FORMAT_VERSION})
            elif marker["format"] > FORMAT_VERSION:
                raise InputError(
                    self.url, f"the store has format {marker['format']}: upgrade voxmill to use it"
                )
        except (OSError, ImportError, ValueError) as error:
            raise VoxmillError(f"{self.url}: cannot be used as a store: {error}") from None

    def get_entry(self, stage: Stage, *inputs: object) -> "Entry":
        """Return the entry for the result of `stage` on `inputs`, which need not exist yet."""
        return Entry(self, f"{stage.name}/{digest(FORMAT_VERSION, stage, inputs)}")

    def hash_files(self, files: Sequence[Path]) -> str:
        """Return a hash of the files' content, memoized by their fingerprints."""
        return self._memoize_hashes("content", files, partial(_hash_files, files))

    def hash_each_file(self, files: Sequence[Path]) -> list[str]:
        """Return `hash_files([file])` for each file, memoized in one record for all."""

        def compute(sizes: list[int]) -> str:
            pairs = zip(files, sizes, strict=True)
            return " ".join(_hash_files([file], [size]) for file, size in pairs)

        return self._memoize_hashes("each", files, compute).split()

    def _memoize_hashes(
        self, field: str, files: Sequence[Path], compute: Callable[[list[int]], str]
    ) -> str:
        stamps = read_fingerprints(files)
        sizes = [stamp.size for stamp in stamps]
        if len(files) == 1 and is_local(files[0]) and sizes[0] < _MIN_MEMOIZED_BYTES:
            return compute(sizes)
        memo_name = f"{HASH_DIRECTORY}/{digest(list(map(str, files)), stamps)}.json"
        if memoized := (self.read_json(memo_name) or {}).get(field):
            return str(memoized)
        is_stable = all(stamp.is_stable for stamp in stamps)
        hashes = compute(sizes)
        # An ETag recurs when an object is restored, unlike a local file's change time.
        remote_indices = [index for index, file in enumerate(files) if not is_local(file)]
        if is_stable and read_fingerprints([files[i] for i in remote_indices]) == [
            stamps[i] for i in remote_indices
        ]:
            self.write_json(memo_name, {field: hashes})
        return hashes

    def read_json(self, name: str) -> Record | None:
        """Return None if the file is missing, truncated or not a JSON object."""
        try:
            record = json.loads(self.read_bytes(name))
        except (FileNotFoundError, ValueError):
            return None
        return record if isinstance(record, dict) else None

    def write_json(self, name: str, record: Record) -> None:
        self.write_bytes(name, json.dumps(record, default=to_json_value).encode())

    def read_bytes(self, name: str) -> bytes:
        filesystem, path = self.resolve_path(name)
        return bytes(filesystem.cat_file(path))

    def write_bytes(self, name: str, content: bytes) -> None:
        filesystem, path = self.resolve_path(name)
        with self.translate_write_errors():
            if is_local(self.url):
                write_private_file(Path(path), content)
            else:
                filesystem.pipe_file(path, content)

    @contextmanager
    def translate_write_errors(self) -> Iterator[None]:
        """Convert an `OSError` to a `FatalError`, since it would recur for every case."""
        try:
            yield
        except OSError as error:
            raise make_write_error(self.url, error) from None

    def resolve_path(self, name: str) -> tuple[Any, str]:
        """Return the fsspec file system and the path of `name` within it."""
        from fsspec import url_to_fs

        filesystem, root = url_to_fs(self.url, **get_storage_options(self.url))
        filesystem.invalidate_cache()
        return filesystem, f"{root.rstrip('/')}/{name}"


def _make_private_store(root: Path) -> None:
    """Create `root`, or restrict an existing one to its owner. User data keeps its mode."""
    root.parent.mkdir(parents=True, exist_ok=True)
    make_private_directory(root)
    if not root.stat().st_mode & 0o777 & ~get_private_mode(root):
        return
    has_user_data = False
    for path in root.iterdir():
        if _is_stage_directory(path):
            restrict_directory(path)
        elif not path.name.startswith(_MARKER_FILE):
            has_user_data = True
    if not has_user_data:
        restrict_directory(root)


def _is_stage_directory(path: Path) -> bool:
    key = "[0-9a-f]" * 32
    patterns = (
        [f"{key}.json"]
        if path.name == HASH_DIRECTORY
        else [f"{key}/{RECORD_FILE}", f"{key}/*.zarr"]
    )
    return any(next(path.glob(pattern), None) for pattern in patterns)


@dataclass(frozen=True)
class Entry:
    """The directory of one result, which is valid only once it has a completion record."""

    store: Store
    name: str

    def read_record(self) -> Record | None:
        """Return the completion record, or None if it is corrupt or a file is lost or resized."""
        record = self.store.read_json(f"{self.name}/{RECORD_FILE}") or {}
        result: Record | None = record.get("result")
        files = record.get("files")
        if result is None or not isinstance(files, dict):
            return None
        if record.get("checksum") != _compute_checksum(result):
            return None
        return result if files.items() <= self._list_file_sizes().items() else None

    def write_record(self, result: Record, device: str = "cpu") -> None:
        """Write the completion record. Call this after all other files of the entry."""
        files = self._list_file_sizes()
        record = {"format": FORMAT_VERSION, "device": device, "result": result, "files": files}
        self.store.write_json(
            f"{self.name}/{RECORD_FILE}", record | {"checksum": _compute_checksum(result)}
        )

    def get_or_build(self, build: Callable[[], Record]) -> Record:
        """Return the completion record. If there is none, write the one that `build` returns."""
        record = self.read_record()
        if record is None:
            record = build()
            self.write_record(record)
        return record

    def invalidate(self) -> None:
        """Overwrite the completion record. Unlike deletion, two tasks can do that at once."""
        self.store.write_json(f"{self.name}/{RECORD_FILE}", {"result": None, "files": {}})

    def _list_file_sizes(self) -> dict[str, int]:
        filesystem, path = self.store.resolve_path(self.name)
        return {
            name[len(path) + 1 :]: info["size"]
            for name, info in filesystem.find(path, detail=True).items()
            if not name.endswith((RECORD_FILE, PARTIAL_SUFFIX))
        }
