"""Reads files so that the bytes that are parsed are the bytes whose hash keys the result."""

import io
import os
from pathlib import Path
from typing import Any, BinaryIO

import xxhash

from voxmill.errors import VoxmillError

_BLOCK_BYTES = 1 << 20


class InputChangedError(VoxmillError):
    """Not an `InputError`: it is never cached, and the case is hashed and read once more."""

    def __init__(self, path: object) -> None:
        super().__init__(str(path))

    def __str__(self) -> str:
        return f"{self.args[0]}: changed while it was read: run the command again"


def create_hasher(sizes: list[int]) -> xxhash.xxh3_128:
    """Return a hasher for the concatenated content of files with these sizes."""
    return xxhash.xxh3_128(str(sizes).encode())


def require_hash(path: str | Path, content: bytes, expected_hash: str) -> None:
    hasher = create_hasher([len(content)])
    hasher.update(content)
    if hasher.hexdigest() != expected_hash:
        raise InputChangedError(path)


class VerifiedFile(io.RawIOBase):
    """A seekable view of `file` that returns only content with `expected_hash`.

    A first pass checks the hash and keeps a digest of each block, against which every later read
    is checked. Memory stays at one block, however large the file is.
    """

    def __init__(self, path: Path, file: BinaryIO, expected_hash: str) -> None:
        self.name, self._file = str(path), file
        self._size = file.seek(0, os.SEEK_END)
        self._position = file.seek(0)
        self._digests: list[bytes] = []
        self._block = b""
        hasher = create_hasher([self._size])
        while block := file.read(_BLOCK_BYTES):
            hasher.update(block)
            self._digests.append(xxhash.xxh3_128_digest(block))
            self._block = block
        self._block_index = len(self._digests) - 1
        if hasher.hexdigest() != expected_hash:
            raise InputChangedError(path)

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        if not 0 <= self._position < self._size:
            return 0
        index, start = divmod(self._position, _BLOCK_BYTES)
        if index != self._block_index:
            self._file.seek(index * _BLOCK_BYTES)
            block = self._file.read(_BLOCK_BYTES)
            if xxhash.xxh3_128_digest(block) != self._digests[index]:
                raise InputChangedError(self.name)
            self._block, self._block_index = block, index
        chunk = memoryview(self._block)[start : start + len(buffer)]
        buffer[: len(chunk)] = chunk
        self._position += len(chunk)
        return len(chunk)
