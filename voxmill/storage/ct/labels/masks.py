"""A mask for each organ, named by its file, as TotalSegmentator and many converters write them."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

from voxmill.errors import InputError
from voxmill.storage.case_names import get_stem
from voxmill.storage.ct.images.file_types import NIFTI_SUFFIXES, SLICER_SUFFIXES, VOLUME_SUFFIXES
from voxmill.storage.ct.images.payload import PayloadVolume
from voxmill.storage.ct.images.readers import open_volume_file, round_to_labels
from voxmill.storage.ct.images.volume import ReadOptions, Rescale
from voxmill.storage.ct.labels.runs import Structure, encode_slabs
from voxmill.storage.filesystem import (
    cache_remote_file,
    has_suffix,
    read_prefix,
    translate_read_errors,
)

# A slab this small is still in the processor's cache when it is searched.
_SLAB_BYTES = 1 << 19
_SMALL_FILE_BYTES = 1 << 20


def get_mask_name(path: Path) -> str:
    return get_stem(path, (*SLICER_SUFFIXES, *VOLUME_SUFFIXES))


def read_mask(path: Path, options: ReadOptions, cache: dict[object, Structure]) -> Structure:
    """`cache` is shared by a case's masks. Empty masks are identical, and are decompressed once."""
    with translate_read_errors(path), cache_remote_file(path):
        prefix = read_prefix(path, _SMALL_FILE_BYTES)
        is_complete = len(prefix) < _SMALL_FILE_BYTES and has_suffix(path, NIFTI_SUFFIXES)
        key = xxhash.xxh3_128_digest(prefix) if is_complete else str(path)
        if key not in cache:
            cache[key] = _read_mask_file(path, options)
    return replace(cache[key], name=get_mask_name(path))


def read_label_slabs(volume: PayloadVolume) -> Iterator[NDArray[Any]]:
    count, rows, columns = volume.grid.shape
    step = max(1, _SLAB_BYTES // (rows * columns * volume.layers * volume.stored.itemsize))
    edges = [*range(0, count, step), count]
    return (
        volume.read_stored_slabs(edges) if volume.rescale == Rescale() else volume.read_slabs(edges)
    )


def _read_mask_file(path: Path, options: ReadOptions) -> Structure:
    volume = round_to_labels(open_volume_file(path, 0, options))
    assert isinstance(volume, PayloadVolume)
    runs, values = encode_slabs(_check_slabs(path, read_label_slabs(volume)))
    if len(values) and values.min() != values.max():
        raise _make_mask_error(path, values)
    return Structure("", volume.grid, runs)


def _check_slabs(path: Path, slabs: Iterator[NDArray[Any]]) -> Iterator[NDArray[Any]]:
    """Fail early for a scan among the masks, which would give a run for every voxel."""
    for slab in slabs:
        row = slab[0, slab.shape[1] // 2]
        if row.any() and len(values := np.unique(row[(row > 0) | (row < 0)])) > 1:
            raise _make_mask_error(path, values)
        yield slab


def _make_mask_error(path: Path, values: NDArray[Any]) -> InputError:
    return InputError(
        path,
        "not the mask of one organ: expected 0 and one other value, "
        f"got {values.min():g} and {values.max():g}",
    )
