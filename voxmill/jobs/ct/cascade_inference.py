"""Labels a stored scan with the cascade in one task, which reads a large scan in slabs."""

import functools
import math
import threading

from voxmill.errors import InputError
from voxmill.jobs.ct.chunks import (
    GPU_BYTES_PER_VOXEL,
    MAX_GPU_VOXELS,
    estimate_task_bytes,
    get_host_chunk,
    split_into_tiles,
)
from voxmill.jobs.ct.features import SupervoxelFeatures, plan_features
from voxmill.jobs.ct.images import PlannedImage, Scan
from voxmill.jobs.ct.model import OrganModel
from voxmill.jobs.ct.prediction import create_prediction_record
from voxmill.jobs.ct.slic import plan_supervoxels
from voxmill.jobs.ct.working_volumes import assemble_from_features, read_hu, read_working_volume
from voxmill.jobs.gpu_tasks import keep_on_device
from voxmill.jobs.models import StoredModel
from voxmill.jobs.plan import Planner, Task
from voxmill.kernels.arrays import to_host
from voxmill.kernels.cascade.dataset_statistics import DatasetStatistics
from voxmill.kernels.cascade.engine import classify_working_volume, segment_volume
from voxmill.kernels.cascade.model import CascadeModel
from voxmill.kernels.cascade.rasterizer import rasterize_labels
from voxmill.kernels.volume.boxes import Box, Index
from voxmill.storage.ct.geometry import Grid
from voxmill.storage.store import Entry, Record
from voxmill.storage.store.arrays import VOLUME_CHUNK, StoredArray

# What the engine needs, with a margin.
_BYTES_PER_SCAN_VOXEL, _BYTES_PER_WORKING_VOXEL = 12, 100
# Label maps compress well, so the cost of a stored chunk is mostly that of its file.
_LABEL_CHUNK = (32, 256, 256)
# Threads that start together must not each load and upload the model.
_model_lock = threading.Lock()


def plan_segmentation(
    planner: Planner,
    scan: PlannedImage[Scan],
    model: StoredModel[OrganModel],
    entry: Entry,
    thread_count: int,
) -> Task[Record]:
    """Return the stored task that writes the scan's label map to `entry`."""
    metadata, statistics, grid = model.metadata, model.metadata.statistics, scan.grid
    min_slices = statistics.get_min_slices(grid.spacing_mm[0])
    if grid.shape[0] < min_slices:
        raise InputError(
            scan.path,
            "is too thin to locate within the body: this model needs at least "
            f"{min_slices} axial slices, got {grid.shape[0]}. Pass the whole series",
        )
    host_chunk = chunk = get_host_chunk(planner, grid)
    if (
        planner.device == "gpu"
        and planner.chunk is None
        and _fits_on_gpu(planner, grid, statistics)
    ):
        chunk = grid.shape
    features = None
    if chunk != grid.shape and not statistics.supervoxels_on_working_grid:
        features = plan_features(planner, plan_supervoxels(planner, scan, metadata.slic), [])
    stored_chunk = tuple(map(min, _LABEL_CHUNK, grid.shape))
    array = StoredArray(entry, grid.shape, metadata.label_dtype, stored_chunk)
    return planner.create_kernel_task(
        "ct segment",
        _segment_scan,
        *(scan.value, model, array, chunk, features, thread_count),
        entry=entry,
        # A whole scan that exceeds the GPU's memory is planned again in slabs first.
        can_fall_back=chunk == host_chunk,
        memory_bytes=estimate_task_bytes(host_chunk) + 2 * math.prod(grid.shape),
    )


def _fits_on_gpu(planner: Planner, grid: Grid, statistics: DatasetStatistics) -> bool:
    voxel_count = math.prod(grid.shape)
    working_count = voxel_count / math.prod(statistics.get_block(grid.spacing_mm))
    is_reduced = statistics.supervoxels_on_working_grid
    scan_bytes = voxel_count * (_BYTES_PER_SCAN_VOXEL if is_reduced else GPU_BYTES_PER_VOXEL)
    total_bytes = scan_bytes + _BYTES_PER_WORKING_VOXEL * working_count
    return voxel_count <= MAX_GPU_VOXELS and total_bytes <= planner.gpu_bytes


@functools.lru_cache(2)
def _load_cascade(stored: StoredModel[OrganModel]) -> CascadeModel:
    return stored.load().to_cascade()


def _segment_scan(
    device: str,
    scan: Scan,
    stored: StoredModel[OrganModel],
    array: StoredArray,
    chunk: Index,
    features: SupervoxelFeatures | None,
    thread_count: int,
) -> Record:
    """`features` are on the scan's grid, for a model that needs those of more than one chunk."""
    from dask.system import CPU_COUNT

    grid, organs, thread_count = scan.grid, stored.metadata.organs, min(thread_count, CPU_COUNT)
    with _model_lock:
        model = keep_on_device(device, _load_cascade(stored))
    array.create(grid)
    if chunk == grid.shape:
        volume = read_hu(scan, device, Box.from_shape(grid.shape))
        result = segment_volume(volume, grid.spacing_mm, model, thread_count)
        del volume
        array.write((), to_host(result.labels))
        return create_prediction_record(array, organs, [result.extents], result.confidence, device)

    # Slabs of whole stored chunks decompress each chunk once.
    layer_voxels = VOLUME_CHUNK[0] * math.prod(grid.shape[1:])
    max_voxels = max(math.prod(chunk) // layer_voxels, 1) * layer_voxels
    if features:
        working = assemble_from_features(device, features, model.statistics, max_voxels)
    else:
        working = read_working_volume(device, scan, model.statistics, model.slic, max_voxels)
    decision, extents = classify_working_volume(working, model, thread_count), []
    for voxels in split_into_tiles(grid.shape, array.chunk):
        labels, chunk_extents = rasterize_labels(decision, voxels, model.label_ids)
        array.write(voxels.slices, to_host(labels))
        extents.append(chunk_extents)
    return create_prediction_record(array, organs, extents, decision.confidence, device)
