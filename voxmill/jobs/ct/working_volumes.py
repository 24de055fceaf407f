"""The cascade's working volumes of stored scans. That of a training case is stored too."""

import io
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

import numpy as np
import xxhash

from voxmill.errors import DamagedResultError, InputError
from voxmill.jobs.ct.chunks import MAX_TASK_VOXELS, estimate_task_bytes, get_host_chunk
from voxmill.jobs.ct.dataset import LabelledScan, Organs, convert_to_classes
from voxmill.jobs.ct.features import SupervoxelFeatures
from voxmill.jobs.ct.images import Scan
from voxmill.jobs.plan import Planner, Steps
from voxmill.kernels.arrays import Array, get_device_module, to_device
from voxmill.kernels.cascade.dataset_statistics import DatasetStatistics
from voxmill.kernels.cascade.sampling import LabelledVolume
from voxmill.kernels.cascade.working_volume import (
    Supervoxels,
    WorkingVolume,
    assemble_working_volume,
    build_working_volume,
)
from voxmill.kernels.volume.boxes import Box
from voxmill.kernels.volume.downsampling import sample_blocks
from voxmill.kernels.volume.supervoxels import Slic
from voxmill.storage.store import Entry, Record, Stage

WORKING_VOLUMES = Stage("working-volumes", 1)
_FILE_NAME = "working-volume.npy"
"""The names of the arrays and then each array, in NumPy's format. A zip's CRC would be slower."""


@dataclass(frozen=True)
class StoredWorkingVolume:
    """What tasks are sent in place of a training case's working volume."""

    entry: Entry
    checksum: str
    is_annotated: Array

    def load(self, device: str) -> LabelledVolume:
        store, name, content = self.entry.store, f"{self.entry.name}/{_FILE_NAME}", b""
        with suppress(FileNotFoundError):
            content = store.read_bytes(name)
        # Kernels trust the arrays' shapes.
        if xxhash.xxh3_64_hexdigest(content) != self.checksum:
            self.entry.invalidate()
            raise DamagedResultError(f"{store.url}/{name}: stored data is damaged or missing")
        stream = io.BytesIO(content)
        arrays = {str(name): np.load(stream) for name in np.load(stream)}
        working = WorkingVolume.from_arrays(arrays).to_device(get_device_module(device))
        classes = to_device(arrays["classes"], device).astype(np.int32)
        return LabelledVolume(working, classes, self.is_annotated)


def store_working_volume(
    planner: Planner, case: LabelledScan, organs: Organs, statistics: DatasetStatistics, slic: Slic
) -> Steps[StoredWorkingVolume]:
    """Compute a training case's working volume, unless the store has it."""
    block = statistics.get_block(case.scan.grid.spacing_mm)
    entry = planner.get_entry(WORKING_VOLUMES, case.key, list(organs), block, slic)
    record = yield from planner.compute(
        planner.create_kernel_task(
            "ct reduce scan",
            _write_working_volume,
            *(entry, case, organs, statistics, slic),
            entry=entry,
            can_fall_back=True,
            memory_bytes=estimate_task_bytes(get_host_chunk(planner, case.scan.grid)),
        )
    )
    return StoredWorkingVolume(entry, record["checksum"], case.get_annotated_mask(organs))


def read_hu(scan: Scan, device: str, voxels: Box) -> Array:
    """A box of a scan on a device. It keeps its stored type unless it has to be normalised."""
    values = to_device(scan.array.read(voxels.slices), device)
    return (
        scan.levels.to_hu(values.astype(np.float32, copy=False)) if scan.is_normalised else values
    )


def read_working_volume(
    device: str, scan: Scan, statistics: DatasetStatistics, slic: Slic, max_voxels: int
) -> WorkingVolume:
    grid = scan.grid
    return build_working_volume(
        partial(read_hu, scan, device), grid.shape, grid.spacing_mm, statistics, slic, max_voxels
    )


def assemble_from_features(
    device: str, features: SupervoxelFeatures, statistics: DatasetStatistics, max_voxels: int
) -> WorkingVolume:
    """`read_working_volume` from supervoxels computed in chunks on the scan's own grid."""
    stored, scan = features.supervoxels, features.supervoxels.scan
    positions, histograms = (
        to_device(table.read().reshape(stored.cells.count, -1), device)
        for table in (features.positions, features.histograms)
    )
    supervoxels = Supervoxels(
        stored.cells, partial(stored.read, device=device), positions, histograms
    )
    block = statistics.get_block(scan.grid.spacing_mm)
    return assemble_working_volume(partial(read_hu, scan, device), supervoxels, block, max_voxels)


def _write_working_volume(
    device: str,
    entry: Entry,
    case: LabelledScan,
    organs: Organs,
    statistics: DatasetStatistics,
    slic: Slic,
) -> Record:
    working, grid = (
        read_working_volume(device, case.scan, statistics, slic, MAX_TASK_VOXELS),
        case.scan.grid,
    )
    if not len(working.cells):
        raise InputError(case.scan.path, "has no body voxels to train on: it is all air")
    read_labels = partial(case.labels.resample, grid)
    labels = sample_blocks(
        read_labels, working.get_scan_box(grid.shape), working.block, MAX_TASK_VOXELS
    )
    classes = convert_to_classes(labels, list(organs)).astype(np.min_scalar_type(len(organs)))
    arrays, content = {"classes": classes, **working.to_arrays()}, io.BytesIO()
    for array in (np.array(list(arrays)), *arrays.values()):
        np.save(content, array, allow_pickle=False)
    entry.store.write_bytes(f"{entry.name}/{_FILE_NAME}", content.getvalue())
    return {"checksum": xxhash.xxh3_64_hexdigest(content.getbuffer()), "device": device}
