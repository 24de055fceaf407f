"""How a scan is divided among tasks. No result depends on the choice."""

import functools
import itertools
import logging
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Protocol

import numpy as np

from voxmill.errors import DeviceMemoryError
from voxmill.jobs.plan import Deferred, Planner, Steps, Task
from voxmill.kernels.volume.boxes import Box, Index, to_index
from voxmill.storage.ct.geometry import Grid
from voxmill.storage.store import Record
from voxmill.storage.store.arrays import VOLUME_CHUNK, StoredArray

log = logging.getLogger("voxmill")

# Below this a task's overhead and halo outweigh parallelism. Above, a thread needs too much memory.
MIN_TASK_VOXELS = 4 << 20
MAX_TASK_VOXELS = 11 << 20

# What the most demanding stage needs on a GPU. A chunk gets half of the free memory, which leaves
# room for its halo and for cached scans.
GPU_BYTES_PER_VOXEL = 48
# A chunk passes through its worker's own memory, and kernels count its voxels in 32 bits.
MAX_GPU_VOXELS = 128 << 20

# Fitted to what `python -m benchmarks.projection` measures.
_MIN_TASK_BYTES = 130_000_000
_BYTES_PER_CHUNK_VOXEL = 16


class OnGrid(Protocol):
    @property
    def path(self) -> Path: ...

    @property
    def grid(self) -> Grid: ...


@dataclass(frozen=True)
class _OneThread:
    thread_count: int = 1


def get_case_planner(planner: Planner, case_count: int) -> Planner:
    """Return the planner for each of `case_count` scans. Many scans get one thread each."""
    is_saturated = planner.device == "cpu" and case_count > 2 * planner.capacity.thread_count
    return replace(planner, capacity=_OneThread()) if is_saturated else planner


def compute_for_scan[T](
    planner: Planner, name: str, scan: OnGrid, plan_target: Callable[[], Deferred[T]]
) -> Steps[T]:
    """Compute one scan's graph, as the single task `name` unless its chunks can run in parallel.

    If a GPU runs out of memory, the graph is planned again with smaller chunks.
    """
    grid = scan.grid
    is_fused = planner.capacity.thread_count == 1 or get_host_chunk(planner, grid) == grid.shape
    while True:
        chunk = get_kernel_chunk(planner, grid)
        try:
            return (yield from planner.compute(plan_target(), name if is_fused else ""))
        except DeviceMemoryError as error:
            if not (smaller := _halve_chunk(chunk, grid)):
                raise DeviceMemoryError(f"{scan.path}: {error}") from None
        log.info("A GPU ran out of memory: trying chunks of %d x %d x %d voxels.", *smaller)
        # Later stages and cases start from this size.
        planner.gpu_bytes = min(planner.gpu_bytes, 2 * GPU_BYTES_PER_VOXEL * math.prod(smaller))


def plan_completion(
    planner: Planner, array: StoredArray, chunks: Sequence[Task[None]], disk_bytes: int = 0
) -> Task[Record]:
    """Return the stored task that records `array` as complete, once its `chunks` are written."""
    record = array.to_json() | ({"device": "gpu"} if planner.device == "gpu" else {})
    return Task(
        "mark finished", dict, record, after=chunks, entry=array.entry, disk_bytes=disk_bytes
    )


def get_host_chunk(planner: Planner, grid: Grid) -> Index:
    """Return whole stored chunks, as near to a cube in mm as possible, enough for every thread."""
    if planner.chunk is not None:
        return to_index(np.minimum(planner.chunk, grid.shape))
    voxels_per_task = math.prod(grid.shape) // (2 * planner.capacity.thread_count)
    max_voxels = min(max(voxels_per_task, MIN_TASK_VOXELS), MAX_TASK_VOXELS)
    if math.prod(grid.shape) <= max_voxels:
        return grid.shape
    return _divide_shape(grid.shape, grid.spacing_mm, max_voxels)


def get_kernel_chunk(planner: Planner, grid: Grid) -> Index:
    """Return the chunk for the planner's device. On a GPU it is as large as free memory allows."""
    if planner.device == "cpu":
        return get_host_chunk(planner, grid)
    chunk = grid.shape if planner.chunk is None else get_host_chunk(planner, grid)
    max_voxels = min(planner.gpu_bytes // (2 * GPU_BYTES_PER_VOXEL), MAX_GPU_VOXELS)
    while math.prod(chunk) > max_voxels and (smaller := _halve_chunk(chunk, grid)):
        chunk = smaller
    return chunk


def estimate_task_bytes(chunk: Sequence[int]) -> int:
    """Return the peak memory of a task that processes a chunk of this shape."""
    return max(_MIN_TASK_BYTES, _BYTES_PER_CHUNK_VOXEL * math.prod(chunk))


def get_stored_chunk(chunk: Index, shape: Sequence[int]) -> Index:
    """Return a stored chunk shape such that tasks of shape `chunk` write only whole ones."""
    return to_index(
        [
            min(default, length) if task % default == 0 or task == length else task
            for task, default, length in zip(chunk, VOLUME_CHUNK, shape, strict=True)
        ]
    )


def split_into_tiles(shape: Sequence[int], chunk: Sequence[int]) -> list[Box]:
    """Return the boxes of at most `chunk` that cover `shape`, in C order."""
    starts = itertools.product(*(range(0, n, step) for n, step in zip(shape, chunk, strict=True)))
    return [
        Box(to_index(start), to_index(np.minimum(np.add(start, chunk), shape))) for start in starts
    ]


def split_into_slabs(shape: Sequence[int]) -> list[Box]:
    """Return axial slabs that cover `shape`, each small enough for a task's memory."""
    slice_count = max(VOLUME_CHUNK[0], MIN_TASK_VOXELS // math.prod(shape[1:]))
    return split_into_tiles(shape, (slice_count, *shape[1:]))


@functools.lru_cache
def _divide_shape(shape: Index, spacing_mm: tuple[float, ...], max_voxels: int) -> Index:
    stored_counts = np.ceil(np.divide(shape, VOLUME_CHUNK))
    task_counts, chunk = np.ones(3), np.array(shape)
    while chunk.prod() > max_voxels:
        axis = np.argmax(np.where(task_counts < stored_counts, chunk * spacing_mm, 0))
        task_counts[axis] += 1
        chunk = np.minimum(np.ceil(stored_counts / task_counts) * VOLUME_CHUNK, shape)
    return to_index(chunk)


def _halve_chunk(chunk: Index, grid: Grid) -> Index | None:
    """Split between stored chunks, across the longest side in mm. None if there is only one."""
    sides = np.array(chunk)
    is_divisible = sides > VOLUME_CHUNK
    if not is_divisible.any():
        return None
    axis = np.argmax(is_divisible * sides * grid.spacing_mm)
    sides[axis] = math.ceil(sides[axis] / (2 * VOLUME_CHUNK[axis])) * VOLUME_CHUNK[axis]
    return to_index(sides)
