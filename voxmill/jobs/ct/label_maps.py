"""Plans the loading of a case's reference labels."""

from functools import partial

import numpy as np

from voxmill.errors import InputError
from voxmill.jobs.ct.images import LabelMap
from voxmill.jobs.ct.ingestion import ImageType, Source, find_source, ingest_image
from voxmill.jobs.ct.scans import report_reader_notes
from voxmill.jobs.plan import Lazy, Task
from voxmill.kernels.arrays import Array
from voxmill.kernels.volume.boxes import Box
from voxmill.storage.ct.cases import Case
from voxmill.storage.ct.dataset_json import MAX_LABEL_ID
from voxmill.storage.ct.geometry import Grid, Orientation
from voxmill.storage.ct.images.file_types import VOLUME_SUFFIXES
from voxmill.storage.ct.images.readers import list_volume_files, open_volume
from voxmill.storage.ct.images.volume import AIR_HU, Volume
from voxmill.storage.ct.labels.alignment import get_label_options
from voxmill.storage.ct.labels.readers import list_label_files, open_label_map, open_structures
from voxmill.storage.filesystem import has_suffix, translate_read_errors
from voxmill.storage.store import Entry, Record, Stage, Store
from voxmill.storage.store.arrays import StoredArray


def find_label_source(case: Case, scan_entry: Entry) -> Source:
    """On a worker, hash the labels of a case whose scan has `scan_entry`."""
    assert case.labels is not None
    image_type = _LABEL_MAPS if case.structures is None else _STRUCTURES
    compute_key = partial(_compute_key, case, scan_entry.name)
    return find_source(
        scan_entry.store, image_type, case.labels, compute_key, partial(_open_labels, case)
    )


def plan_label_map(source: Source) -> Lazy[LabelMap]:
    """Return the label map of `source`, which is read in one task."""
    return Lazy(
        _load_label_map, source, Task("ct read labels", ingest_image, source, entry=source.entry)
    )


def _load_label_map(source: Source, record: Record) -> LabelMap:
    report_reader_notes(source.path, record)
    array, file_grid = (
        StoredArray.from_json(source.entry, record["array"]),
        Grid.from_json(record["file_grid"]),
    )
    grid = Orientation.from_grid(file_grid).grid
    return LabelMap(source.path, array, file_grid, grid, tuple(record["summary"]["ids"]))


def _compute_key(case: Case, scan_key: str, store: Store) -> list[object]:
    """Labels are checked against their scan, and contours are rasterised on its grid."""
    assert case.labels is not None
    if case.structures:
        files = list_label_files(case.labels, case.image)
    else:
        files = list_volume_files(case.labels)
    # A mask's file name determines its organ.
    masks = [file.name for file in files if case.structures and has_suffix(file, VOLUME_SUFFIXES)]
    with translate_read_errors(case.labels):
        content_hash = store.hash_files(files)
    return [content_hash, masks, case.structures, get_label_options(case.read_options), scan_key]


def _open_labels(case: Case) -> Volume:
    assert case.labels is not None
    scan = open_volume(case.image, AIR_HU, case.read_options)
    if case.structures is None:
        return open_label_map(case.labels, scan, case.read_options)
    ids, are_declared = dict(case.structures.ids), case.structures.are_declared
    return open_structures(case.labels, ids, scan, case.read_options, are_declared)


def _find_unique_values(slab: Array, _box: Box, _orientation: Orientation) -> Array:
    # Only the first voxel of each run is sorted, which is few in a label map.
    run_starts = slab[..., 1:][slab[..., 1:] != slab[..., :-1]]
    return np.union1d(run_starts, slab[..., 0])


def _summarize_labels(volume: Volume, values: Array) -> Record:
    invalid = values[(values < 0) | (values > MAX_LABEL_ID) | (values != np.rint(values))]
    if invalid.size:
        expected = f"expected whole numbers from 0 to {MAX_LABEL_ID}"
        raise InputError(volume.path, f"not a label map: {expected}, got {invalid[0]:g}")
    return {"ids": sorted(set(map(int, values)) - {0})}


_LABEL_MAPS = ImageType(Stage("label-maps", 3), _find_unique_values, _summarize_labels)
_STRUCTURES = ImageType(Stage("structures", 2), _find_unique_values, _summarize_labels)
