"""Reads a file's voxels into the store, in the canonical orientation, once for each content."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

import numpy as np

from voxmill.errors import InputError
from voxmill.jobs.ct.chunks import MAX_TASK_VOXELS
from voxmill.jobs.plan import Lazy, Task
from voxmill.kernels.arrays import Array
from voxmill.kernels.volume.boxes import Box
from voxmill.storage.ct.geometry import Orientation
from voxmill.storage.ct.images.volume import Volume
from voxmill.storage.store import Entry, Record, Stage, Store
from voxmill.storage.store.arrays import VOLUME_CHUNK, StoredArray

# Of the compressed scan, fitted to what `python -m benchmarks.projection` measures.
_STORED_BYTES_PER_VOXEL = 1.6


@dataclass(frozen=True)
class ImageType:
    """How scans or label maps are ingested: each slab is sampled, and the samples summarised."""

    stage: Stage
    sample_slab: Callable[[Array, Box, Orientation], Array]
    summarize: Callable[[Volume, Array], Record]


@dataclass(frozen=True)
class Source:
    """An image file, and the entry that its current content determines."""

    image_type: ImageType
    path: Path
    compute_key: Callable[[Store], list[object]]
    """Returns the hash of its files, and all else that its voxels depend on."""
    open_volume: Callable[[], Volume]
    entry: Entry


def find_source(
    store: Store,
    image_type: ImageType,
    path: Path,
    compute_key: Callable[[Store], list[object]],
    open_volume: Callable[[], Volume],
) -> Source:
    """On a worker, hash an image's files."""
    entry = store.get_entry(image_type.stage, "cpu", *compute_key(store))
    return Source(image_type, path, compute_key, open_volume, entry)


def plan_ingestion(source: Source, orientation: Orientation, is_seekable: bool) -> Task[Record]:
    """Return the stored task of `source`. Slabs are read in parallel if the file `is_seekable`."""
    edges = get_slab_edges(orientation)
    slab_count, voxel_count = len(edges) - 1, math.prod(orientation.grid.shape)
    step = max(1, slab_count * MAX_TASK_VOXELS // voxel_count)
    entry, disk_bytes = source.entry, int(_STORED_BYTES_PER_VOXEL * voxel_count)
    if step >= slab_count or not is_seekable:
        return Task("ct shard", ingest_image, source, entry=entry, disk_bytes=disk_bytes)
    volume = Lazy(source.open_volume)
    array = Task("create array", _create_array, entry, volume)
    samples = [
        Task("ct shard", _write_slabs, source.image_type, volume, array, edges[i : i + step + 1])
        for i in range(0, slab_count, step)
    ]
    arguments = source, volume, array, samples
    return Task("ct check scan", _create_record, *arguments, entry=entry, disk_bytes=disk_bytes)


def ingest_image(source: Source) -> Record:
    """Read the whole image in one sequential pass, and return its record."""
    volume = source.open_volume()
    array = _create_array(source.entry, volume)
    edges = get_slab_edges(Orientation.from_grid(volume.grid))
    samples = _write_slabs(source.image_type, volume, array, edges)
    return _create_record(source, volume, array, [samples])


def get_slab_edges(orientation: Orientation) -> list[int]:
    """Return the slice indices that divide a file into slabs of whole stored chunks."""
    length = orientation.grid.shape[orientation.slice_axis]
    edges = [*range(0, length, VOLUME_CHUNK[orientation.slice_axis]), length]
    return [length - edge for edge in reversed(edges)] if orientation.is_flipped else edges


def _create_array(entry: Entry, volume: Volume) -> StoredArray:
    grid = Orientation.from_grid(volume.grid).grid
    chunk = tuple(map(min, VOLUME_CHUNK, grid.shape))
    array = StoredArray(entry, grid.shape, volume.dtype.name, chunk)
    array.create(grid)
    return array


def _write_slabs(
    image_type: ImageType, volume: Volume, array: StoredArray, edges: Sequence[int]
) -> Array:
    orientation, samples = Orientation.from_grid(volume.grid), []
    for slab, span in zip(volume.read_slabs(edges), pairwise(edges), strict=True):
        slices, canonical = orientation.get_canonical_box(*span), orientation.to_canonical(slab)
        array.write(slices, canonical)
        samples.append(image_type.sample_slab(canonical, Box.from_slices(slices), orientation))
    return np.concatenate(samples)


def _create_record(
    source: Source, volume: Volume, array: StoredArray, samples: list[Array]
) -> Record:
    store, image_type = source.entry.store, source.image_type
    if store.get_entry(image_type.stage, "cpu", *source.compute_key(store)) != source.entry:
        raise InputError(source.path, "changed while it was being read")
    return {
        "array": array.to_json(),
        "file_grid": volume.grid.to_json(),
        "summary": image_type.summarize(volume, np.concatenate(samples)) | {"notes": volume.notes},
    }
