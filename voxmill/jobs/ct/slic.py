"""Supervoxels of a stored scan: iterations of SLIC in which chunks exchange only centre sums."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from voxmill.jobs.ct.chunks import (
    MAX_TASK_VOXELS,
    estimate_task_bytes,
    get_kernel_chunk,
    get_stored_chunk,
    plan_completion,
    split_into_tiles,
)
from voxmill.jobs.ct.images import PlannedImage, Scan
from voxmill.jobs.gpu_tasks import read_to_device, write_from_device
from voxmill.jobs.plan import Lazy, Planner, Task
from voxmill.kernels.arrays import Array, to_device, to_host
from voxmill.kernels.volume.boxes import Box, Index
from voxmill.kernels.volume.cells import CellGrid
from voxmill.kernels.volume.supervoxels import CentreSums, ChunkedSlic, Slic
from voxmill.storage.store import Record, Stage
from voxmill.storage.store.arrays import StoredArray

SUPERVOXELS = Stage("supervoxels", 1)

# Up to this many samples stay in worker memory between iterations. The rest are read again.
CACHED_SAMPLES_PER_THREAD = 2 * MAX_TASK_VOXELS
# Of the compressed ids, fitted to what `python -m benchmarks.projection` measures.
_STORED_BYTES_PER_VOXEL = 0.6


@dataclass(frozen=True)
class Supervoxels:
    """A stored map of supervoxel ids. Each supervoxel belongs to one of the `cells`."""

    scan: Scan
    cells: CellGrid
    array: StoredArray

    def read(self, voxels: Box, device: str = "cpu") -> Array:
        return read_to_device(device, self.array, voxels)


@dataclass(frozen=True)
class PlannedSupervoxels:
    """What planning needs of `Supervoxels`."""

    scan: PlannedImage[Scan]
    cells: CellGrid
    key: str
    value: Lazy[Supervoxels]


def plan_supervoxels(
    planner: Planner, scan: PlannedImage[Scan], config: Slic
) -> PlannedSupervoxels:
    """Return the scan's supervoxels, which one task computes if the scan fits in a chunk."""
    shape, entry = scan.grid.shape, planner.get_entry(SUPERVOXELS, scan.key, config)
    slic = ChunkedSlic.from_scan(shape, scan.grid.spacing_mm, config)
    chunk = get_kernel_chunk(planner, scan.grid)
    array = StoredArray(entry, shape, "int32", get_stored_chunk(chunk, shape))
    disk_bytes = int(_STORED_BYTES_PER_VOXEL * math.prod(shape))
    if chunk == shape:
        record = planner.create_kernel_task(
            "ct supervoxels",
            _label_volume,
            slic,
            scan.value,
            array,
            near=scan.key,
            entry=entry,
            memory_bytes=estimate_task_bytes(chunk),
            disk_bytes=disk_bytes,
        )
    else:
        chunks = _plan_chunks(planner, slic, scan, chunk, array)
        record = plan_completion(planner, array, chunks, disk_bytes)
    stored = Lazy(StoredArray.from_json, entry, record)
    value = Lazy(Supervoxels, scan.value, slic.cells, stored)
    return PlannedSupervoxels(scan, slic.cells, entry.name, value)


def _plan_chunks(
    planner: Planner, slic: ChunkedSlic, scan: PlannedImage[Scan], chunk: Index, array: StoredArray
) -> list[Task[None]]:
    chunks = split_into_tiles(scan.grid.shape, chunk)
    cell_boxes = [cells for cells in map(slic.cells.get_owned_cells, chunks) if cells.size]
    starts, stops = np.array(cell_boxes).transpose(1, 0, 2)
    sums: list[Task[CentreSums]] = []

    def select_sums(cells: Box) -> list[Task[CentreSums]]:
        is_overlapping = ((starts < cells.stop) & (stops > cells.start)).all(axis=1)
        return [sums[index] for index in np.flatnonzero(is_overlapping)] if sums else []

    # A GPU caches the scan itself, and samples it again in each iteration.
    budget = CACHED_SAMPLES_PER_THREAD * planner.capacity.thread_count * (planner.device == "cpu")
    cached_count = budget * math.prod(slic.sample_steps) // math.prod(chunk)
    samples = {
        cells: Task("ct sample chunk", _sample_chunk, "cpu", slic, scan.value, cells)
        for cells in cell_boxes[:cached_count]
    }
    for _ in range(slic.params.iterations):
        sums = [
            planner.create_kernel_task(
                "ct move centres",
                _refine_centres,
                *(slic, scan.value, cells, samples.get(cells)),
                select_sums(slic.get_refine_dependencies(cells)),
                near=(scan.key, cells),
            )
            for cells in cell_boxes
        ]
    created = Task("create array", array.create, scan.grid)
    return [
        planner.create_kernel_task(
            "ct supervoxels",
            _label_chunk,
            *(slic, scan.value, voxels, select_sums(slic.get_label_dependencies(voxels)), array),
            after=[created],
            near=(scan.key, slic.cells.get_owned_cells(voxels)),
            memory_bytes=estimate_task_bytes(chunk),
        )
        for voxels in chunks
    ]


def _sample_chunk(device: str, slic: ChunkedSlic, scan: Scan, cells: Box) -> Array:
    return slic.sample_voxels(partial(scan.read, device=device), cells)


def _refine_centres(
    device: str,
    slic: ChunkedSlic,
    scan: Scan,
    cells: Box,
    sample: Array | None,
    sums: Sequence[CentreSums],
) -> CentreSums:
    if sample is None:
        sample = _sample_chunk(device, slic, scan, cells)
    summed_cells, table = slic.refine_centres(sample, cells, _upload_sums(sums, device))
    return CentreSums(summed_cells, to_host(table))


def _label_chunk(
    device: str,
    slic: ChunkedSlic,
    scan: Scan,
    voxels: Box,
    sums: Sequence[CentreSums],
    array: StoredArray,
) -> None:
    labels = slic.label_box(partial(scan.read, device=device), voxels, _upload_sums(sums, device))
    write_from_device(labels, array, voxels)


def _label_volume(device: str, slic: ChunkedSlic, scan: Scan, array: StoredArray) -> Record:
    voxels = Box.from_shape(scan.grid.shape)
    volume = scan.read(voxels, device)
    array.create(scan.grid)
    write_from_device(slic.label_volume(lambda box: volume[box.slices]), array, voxels)
    return array.to_json()


def _upload_sums(sums: Sequence[CentreSums], device: str) -> list[CentreSums]:
    return [CentreSums(cells, to_device(table, device)) for cells, table in sums]
