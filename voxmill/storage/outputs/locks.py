"""Lock files for an output directory or file, on a disk or in an object store.

Each contender writes a file with a unique name and then lists the others. It holds the lock if
none of them is live. This needs no atomic rename, and an expired lock is removed without a race.
"""

import json
import time
import uuid
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path

import xxhash

from voxmill.storage.filesystem import find_matches, is_local, remove_file
from voxmill.storage.outputs.atomic import translate_write_errors, write_atomically
from voxmill.storage.outputs.ownership import check_writable
from voxmill.storage.outputs.status import STATE_DIRECTORY, Driver


@dataclass(frozen=True)
class LockHolder:
    """Another lock file for the same output."""

    path: Path
    driver: Driver
    age_seconds: float
    is_acquired: bool
    """False while it is still contending."""


@dataclass(frozen=True)
class OutputLock:
    """A lock on `output`, which is `directory` itself or a file in it."""

    output: Path
    directory: Path
    driver: Driver = field(default_factory=Driver.from_current_process)
    token: str = field(default_factory=lambda: uuid.uuid4().hex)

    @property
    def path(self) -> Path:
        return self.directory / STATE_DIRECTORY / f"{self._prefix}{self.token}"

    @property
    def _prefix(self) -> str:
        name = "" if self.output == self.directory else self.output.name
        return f"lock-{xxhash.xxh3_64_hexdigest(name.encode(errors='surrogateescape'))}-"

    def list_missing_directories(self) -> list[Path]:
        """The local directories that `claim` would create for the output, innermost first."""
        if not is_local(self.directory):
            return []
        check_writable(self.output, self.directory)
        return [path for path in (self.directory, *self.directory.parents) if not path.exists()]

    def claim(self, is_acquired: bool = False) -> list[LockHolder]:
        """Write this lock's file, and return the other contenders."""
        self.write(is_acquired)
        holders = []
        with translate_write_errors(self.output):
            for path in find_matches(self.path.parent, f"{self._prefix}*"):
                # A contender may have withdrawn since the listing.
                with suppress(FileNotFoundError, ValueError):
                    if path.name != self.path.name:
                        record = json.loads(path.read_bytes())
                        age_seconds = time.time() - record["updated"]
                        driver = Driver(**record["driver"])
                        holders.append(LockHolder(path, driver, age_seconds, record["acquired"]))
        return holders

    def refresh(self) -> bool:
        """Renew the lock. Return False if it expired and another process holds it now."""
        if not self.path.exists():
            return not self.claim(is_acquired=True)
        self.write(is_acquired=True)
        return True

    def release(self, created_directories: list[Path]) -> None:
        """Delete the lock file and, if they are empty, the directories created for it."""
        remove_file(self.path)
        if is_local(self.directory):
            with suppress(OSError):
                for directory in (self.path.parent, *created_directories):
                    directory.rmdir()

    def write(self, is_acquired: bool) -> None:
        record = {"driver": asdict(self.driver), "updated": time.time(), "acquired": is_acquired}
        with write_atomically(self.path) as temporary_path:
            temporary_path.write_text(json.dumps(record))
