"""Plans the loading of a scan: a query for its header, then ingestion and unshearing."""

import pickle
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path

import cloudpickle
import numpy as np
import xxhash

from voxmill.cluster.events import report_event
from voxmill.jobs.ct.chunks import get_host_chunk, get_stored_chunk, split_into_tiles
from voxmill.jobs.ct.images import PlannedImage, Scan, get_scan_key
from voxmill.jobs.ct.ingestion import ImageType, Source, find_source, plan_ingestion
from voxmill.jobs.plan import Lazy, Planner, Task, read_record
from voxmill.kernels.arrays import Array
from voxmill.kernels.volume.boxes import Box
from voxmill.kernels.volume.intensity import IntensityLevels
from voxmill.storage.ct.cases import Case
from voxmill.storage.ct.geometry import Grid, Orientation, orthogonalize_grid, resample_linear
from voxmill.storage.ct.images.readers import get_reader_key, list_volume_files, open_volume
from voxmill.storage.ct.images.volume import AIR_HU, Volume
from voxmill.storage.filesystem import translate_read_errors
from voxmill.storage.notes import Note
from voxmill.storage.store import Entry, Record, Stage, Store, digest
from voxmill.storage.store.arrays import StoredArray

_UNSHEARED = Stage("unsheared-scans", 1)
_SAMPLES_PER_AXIS = 64


@dataclass(frozen=True)
class ScanHeader:
    """What is known of a scan before its voxels are read."""

    source: Source
    orientation: Orientation
    grid: Grid
    """The canonical grid, made orthogonal. A worker computes it, to spare the client."""
    dtype: str
    is_seekable: bool
    record: Record | None
    """That of its ingestion, if the store has it."""

    @property
    def path(self) -> Path:
        return self.source.path


def read_scan_header(store: Store, case: Case) -> ScanHeader:
    """On a worker, hash a scan, and open it unless the store has it."""
    opener = partial(open_volume, case.image, AIR_HU, case.read_options)
    source = find_source(store, _SCANS, case.image, partial(_compute_key, case), opener)
    if record := read_record(source.entry):
        file_grid, dtype = Grid.from_json(record["file_grid"]), record["array"]["dtype"]
        is_seekable = False
    else:
        volume = opener()
        # Later tasks need not parse the headers again, nor the client import their classes.
        source = replace(source, open_volume=partial(pickle.loads, cloudpickle.dumps(volume)))
        file_grid, dtype, is_seekable = volume.grid, volume.dtype.name, volume.is_seekable
    orientation = Orientation.from_grid(file_grid)
    grid = orthogonalize_grid(orientation.grid)
    return ScanHeader(source, orientation, grid, dtype, is_seekable, record)


def plan_scan(planner: Planner, header: ScanHeader, is_normalised: bool) -> PlannedImage[Scan]:
    """Return the scan of `header` on an orthogonal grid."""
    entry = header.source.entry
    record = header.record or plan_ingestion(header.source, header.orientation, header.is_seekable)
    scan = Lazy(_load_scan, header.path, entry, record, is_normalised)
    if header.grid != header.orientation.grid:
        entry = planner.on_cpu.get_entry(_UNSHEARED, entry.name)
        scan = _plan_unshearing(planner, header, scan, entry)
    return PlannedImage(header.path, header.grid, get_scan_key(entry, is_normalised), scan)


def report_reader_notes(path: Path, record: Record) -> None:
    """Report the notes that were stored with an ingested image."""
    for text in record["summary"].get("notes", ()):
        report_event(Note(str(path), text))


def _compute_key(case: Case, store: Store) -> list[object]:
    files = list_volume_files(case.image)
    with translate_read_errors(case.image):
        return [store.hash_files(files), *get_reader_key(case.image, case.read_options)]


def _load_scan(path: Path, entry: Entry, record: Record, is_normalised: bool) -> Scan:
    report_reader_notes(path, record)
    file_grid, summary = Grid.from_json(record["file_grid"]), record["summary"]
    return Scan(
        path,
        StoredArray.from_json(entry, record["array"]),
        file_grid,
        Orientation.from_grid(file_grid).grid,
        IntensityLevels(**summary["levels"]),
        summary["identity"],
        is_normalised,
    )


def _plan_unshearing(
    planner: Planner, header: ScanHeader, sheared: Lazy[Scan], entry: Entry
) -> Lazy[Scan]:
    """Gantry tilt leaves a NIfTI file with axes that are not orthogonal."""
    grid, chunk = header.grid, get_host_chunk(planner, header.grid)
    array = StoredArray(entry, grid.shape, header.dtype, get_stored_chunk(chunk, grid.shape))
    created = Task("create array", array.create, grid)
    chunks = [
        Task("ct unshear", _resample_chunk, sheared, grid, array, box, after=[created])
        for box in split_into_tiles(grid.shape, chunk)
    ]
    record: Task[Record] = Task(
        "mark finished", dict, {"array": array.to_json()}, after=chunks, entry=entry
    )
    return Lazy(_replace_array, sheared, grid, entry, record)


def _resample_chunk(sheared: Scan, grid: Grid, array: StoredArray, box: Box) -> None:
    """The corners that the orthogonal grid adds are filled with air."""
    values = resample_linear(sheared.array.read, sheared.grid, grid, box.slices, sheared.levels.air)
    is_float = array.dtype == "float32"
    array.write(box.slices, values if is_float else np.rint(values).astype(array.dtype))


def _replace_array(scan: Scan, grid: Grid, entry: Entry, record: Record) -> Scan:
    return replace(scan, array=StoredArray.from_json(entry, record["array"]), grid=grid)


def _sample_lattice(slab: Array, box: Box, orientation: Orientation) -> Array:
    """Return every few voxels in the file's axis order, along which slabs are concatenated."""
    steps = np.ceil(np.divide(orientation.grid.shape, _SAMPLES_PER_AXIS)).astype(int)
    lattice = (
        slice(-start % step, None, step) for start, step in zip(box.start, steps, strict=True)
    )
    return orientation.to_file(slab[*lattice]).astype(np.float32)


def _summarize_scan(volume: Volume, sample: Array) -> Record:
    orientation = Orientation.from_grid(volume.grid)
    lattice = orientation.to_canonical(sample)
    identity = digest(orientation.grid.shape, xxhash.xxh3_128_hexdigest(lattice.tobytes()))
    return {"levels": asdict(IntensityLevels.from_sample(lattice)), "identity": identity}


_SCANS = ImageType(Stage("scans", 2), _sample_lattice, _summarize_scan)
