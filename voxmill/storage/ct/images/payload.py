"""Contiguous voxel data in one file, raw or deflated, as in NIfTI, NRRD and MetaImage."""

import itertools
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from io import BufferedReader
from pathlib import Path
from typing import Any

import numpy as np
from isal import igzip_lib
from numpy.typing import NDArray

from voxmill.errors import InputError
from voxmill.storage.ct.geometry import Grid
from voxmill.storage.ct.images.volume import Rescale, Volume, create_checked_grid
from voxmill.storage.filesystem import get_file_size, open_file

GZIP_MAGIC = b"\x1f\x8b"
TRUNCATED_VOXELS = "the file is truncated: it ends before all its voxels"
_BLOCK_BYTES = 1 << 18
_MAX_DEFLATE_RATIO = 1032


class _Inflater:
    """A sequential reader of a zlib stream, or of one or more gzip members."""

    def __init__(self, file: BufferedReader, path: Path) -> None:
        self._file = file
        self._path = path
        is_gzip = file.peek(2).startswith(GZIP_MAGIC)
        self._wrapper = igzip_lib.DECOMP_GZIP if is_gzip else igzip_lib.DECOMP_ZLIB
        self._member = igzip_lib.IgzipDecompressor(self._wrapper)

    def readinto(self, buffer: memoryview) -> int:
        filled = 0
        while filled < len(buffer):
            block = self._read_block(len(buffer) - filled)
            buffer[filled : filled + len(block)] = block
            filled += len(block)
        return filled

    def skip(self, count: int) -> None:
        while count:
            count -= len(self._read_block(count))

    def verify_checksum(self) -> None:
        while not self._member.eof:
            self._read_block(_BLOCK_BYTES)

    def _read_block(self, max_bytes: int) -> bytes:
        compressed = b""
        if self._member.eof:
            compressed = self._member.unused_data
            self._member = igzip_lib.IgzipDecompressor(self._wrapper)
        is_at_end = False
        if self._member.needs_input:
            compressed += self._file.read(_BLOCK_BYTES)
            is_at_end = not compressed
        try:
            block = self._member.decompress(compressed, min(max_bytes, _BLOCK_BYTES))
        except igzip_lib.IsalError:  # type: ignore[misc]
            raise InputError(self._path, "the compressed data is damaged") from None
        if is_at_end and not block and not self._member.eof:
            raise InputError(self._path, TRUNCATED_VOXELS)
        return block


@dataclass(frozen=True)
class Payload:
    """The location of the voxel data in a file."""

    path: Path
    compressed: bool = False
    start: int = 0
    """The offset in the file. -1 means that raw voxels are at its end."""
    skip: int = 0
    """The offset in the decompressed data."""

    @contextmanager
    def open(self, offset: int = 0) -> Iterator[BufferedReader | _Inflater]:
        with open_file(self.path) as file:
            if self.compressed:
                file.seek(self.start)
                inflater = _Inflater(file, self.path)
                inflater.skip(self.skip + offset)
                yield inflater
            else:
                file.seek(self.start + self.skip + offset)
                yield file

    def read(self, shape: Sequence[int], dtype: np.dtype[Any]) -> NDArray[Any]:
        with self.open() as stream:
            return self.read_next(stream, shape, dtype)

    def read_next(
        self, stream: BufferedReader | _Inflater, shape: Sequence[int], dtype: np.dtype[Any]
    ) -> NDArray[Any]:
        array = np.empty(shape, dtype)
        if stream.readinto(array.reshape(-1).view(np.uint8).data) < array.nbytes:
            raise InputError(self.path, TRUNCATED_VOXELS)
        return array

    def require_size(self, byte_count: int) -> None:
        """Refuse a file that is too short for `byte_count`, before anything is allocated."""
        available_bytes = get_file_size(self.path) - self.start
        if (
            available_bytes * (_MAX_DEFLATE_RATIO if self.compressed else 1)
            < self.skip + byte_count
        ):
            raise InputError(self.path, TRUNCATED_VOXELS)


@dataclass(frozen=True)
class PayloadVolume(Volume):
    payload: Payload
    stored: np.dtype[Any]
    rescale: Rescale
    layers: int
    """Values for each voxel. Only a Slicer segmentation has more than one."""

    @property
    def is_seekable(self) -> bool:
        return not self.payload.compressed

    def read_stored_slabs(self, edges: Sequence[int]) -> Iterator[NDArray[Any]]:
        """Yield slabs without rescaling, with any layers on a last axis."""
        count, *plane = self.grid.shape
        plane += [self.layers] * (self.layers > 1)
        with self.payload.open(edges[0] * math.prod(plane) * self.stored.itemsize) as stream:
            for start, stop in itertools.pairwise(edges):
                slab = self.payload.read_next(stream, (stop - start, *plane), self.stored)
                # Before the last slab is yielded, since the caller may not resume the generator.
                if stop == count and isinstance(stream, _Inflater):
                    stream.verify_checksum()
                yield slab

    def _read_slabs(self, edges: Sequence[int]) -> Iterator[NDArray[Any]]:
        for slab in self.read_stored_slabs(edges):
            try:
                slab = self.rescale.apply(slab, self.dtype, self.background)
            except OverflowError as error:
                raise InputError(self.path, str(error)) from None
            yield slab


def create_payload_volume(
    path: Path,
    grid: Grid,
    payload: Payload,
    stored: np.dtype[Any],
    rescale: Rescale,
    background: int,
    layers: int = 1,
) -> PayloadVolume:
    if stored.kind not in "iuf":
        raise InputError(path, "expected one real number per voxel, got colours or complex numbers")
    byte_count = math.prod(grid.shape) * layers * stored.itemsize
    create_checked_grid(path, (*grid.shape[:2], grid.shape[2] * layers), grid.affine)
    if payload.start == -1:
        payload = Payload(payload.path, start=max(0, get_file_size(payload.path) - byte_count))
    payload.require_size(byte_count)
    dtype = rescale.select_dtype(stored)
    return PayloadVolume(path, grid, dtype, background, payload, stored, rescale, layers)
