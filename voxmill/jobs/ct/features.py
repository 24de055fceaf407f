"""Features of a scan's supervoxels, as one stored table for each family."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from voxmill.jobs.ct.chunks import (
    estimate_task_bytes,
    get_kernel_chunk,
    plan_completion,
    split_into_tiles,
)
from voxmill.jobs.ct.config import Family, get_family_name
from voxmill.jobs.ct.slic import PlannedSupervoxels, Supervoxels
from voxmill.jobs.plan import Lazy, Planner, Task
from voxmill.kernels.arrays import Array, get_device_module, to_device, to_host
from voxmill.kernels.volume.body import compute_body_mask
from voxmill.kernels.volume.boxes import Box, to_index
from voxmill.kernels.volume.gabor import Gabor, gabor
from voxmill.kernels.volume.hog import Hog, hog
from voxmill.kernels.volume.regions import Histogram, Position, histogram, position
from voxmill.kernels.volume.sift import Sift, sift
from voxmill.storage.store import Entry, Stage
from voxmill.storage.store.arrays import StoredArray

_BASIC_STAGES = Stage("position", 1), Stage("histogram", 1)
FEATURE_STAGES = {
    stage.name: stage
    for stage in (
        *_BASIC_STAGES,
        *(Stage(name, 1, _BASIC_STAGES) for name in ("sift", "hog", "gabor")),
    )
}

# Tables are stored and read in runs of this many axial layers of cells.
_LAYERS_PER_CHUNK = 4
_MAX_VALUES_PER_TASK = 1 << 24


@dataclass(frozen=True)
class SupervoxelFeatures:
    """Tables with axes (z, y, x) over the cells, and then the features.

    `positions` and `histograms` cover every supervoxel, and `tables` those inside the body.
    """

    supervoxels: Supervoxels
    positions: StoredArray
    histograms: StoredArray
    tables: tuple[StoredArray, ...] = ()

    def list_layers(self) -> list[Box]:
        """Return boxes of whole axial layers of cells, whose rows are in order of id."""
        shape = self.supervoxels.cells.shape
        return split_into_tiles(shape, (_LAYERS_PER_CHUNK, *shape[1:]))

    def read_body_mask(self, cells: Box) -> Array:
        means = self.histograms.read((cells.slices[0], slice(None), slice(None), slice(1)))[..., 0]
        return compute_body_mask(means)[:, *cells.slices[1:]]

    def read_centres(self, cells: Box) -> Array:
        """Return each supervoxel's centre, in voxels of the scan."""
        grid = self.supervoxels.scan.grid
        offsets_mm = self.positions.read(cells.slices)[..., :3]
        return np.asarray(offsets_mm / grid.spacing_mm + (np.array(grid.shape) - 1) / 2)

    def read_rows(self, cells: Box, mask: Array) -> Array:
        return np.hstack([table.read(cells.slices)[mask] for table in self.tables])


def plan_features(
    planner: Planner, supervoxels: PlannedSupervoxels, families: Sequence[Family]
) -> Lazy[SupervoxelFeatures]:
    """Return the features of `families`. The descriptors depend only on the basic tables."""

    def plan_table(family: Family, basic: Lazy[SupervoxelFeatures] | None) -> Lazy[StoredArray]:
        stage = FEATURE_STAGES[get_family_name(family)]
        return plan_cell_table(
            planner,
            planner.get_entry(stage, supervoxels.key, family),
            supervoxels,
            np.dtype((np.float32, (len(family.names()),))),
            Lazy(partial, _compute_table, supervoxels.value, family, basic),
        )

    binning = next((family for family in families if isinstance(family, Histogram)), Histogram())
    basic_families: list[Family] = [Position(), binning]
    tables = {family: plan_table(family, None) for family in basic_families}
    basic = Lazy(SupervoxelFeatures, supervoxels.value, *tables.values())
    selected = tuple(tables.get(family) or plan_table(family, basic) for family in families)
    return Lazy(SupervoxelFeatures, supervoxels.value, *tables.values(), selected)


def plan_cell_table(
    planner: Planner,
    entry: Entry,
    supervoxels: PlannedSupervoxels,
    row_dtype: np.dtype[Any],
    compute_rows: Lazy[Callable[[str, Box], Array]],
) -> Lazy[StoredArray]:
    """Return a stored table with a row for each cell, from `compute_rows(device, cells)`."""
    scan, shape, (column_count,) = supervoxels.scan, supervoxels.cells.shape, row_dtype.shape
    voxel_chunk = get_kernel_chunk(planner, scan.grid)
    depth, height, width = to_index(
        np.ceil(shape / np.ceil(np.divide(scan.grid.shape, voxel_chunk)))
    )
    depth = min(depth, max(1, _MAX_VALUES_PER_TASK // (height * width * column_count)))
    chunk = math.ceil(depth / _LAYERS_PER_CHUNK) * _LAYERS_PER_CHUNK, height, width
    stored_chunk = _LAYERS_PER_CHUNK, height, width, column_count
    array = StoredArray(entry, (*shape, column_count), row_dtype.base.name, stored_chunk)
    created = Task("create array", array.create)
    chunks = [
        planner.create_kernel_task(
            f"ct {entry.name.partition('/')[0]}",
            _write_rows,
            *(compute_rows, cells, array),
            after=[created],
            near=scan.key,
            memory_bytes=estimate_task_bytes(voxel_chunk),
            # The body fills about half of a scan, and the zeros elsewhere compress away.
            disk_bytes=cells.size * row_dtype.itemsize // 2,
        )
        for cells in split_into_tiles(shape, chunk)
    ]
    return Lazy(StoredArray.from_json, entry, plan_completion(planner, array, chunks))


def read_regions(
    device: str, supervoxels: Supervoxels, cells: Box, mask: Array, voxels: Box
) -> Array:
    """Return each voxel's supervoxel as an index among the cells in `mask`, and else -1."""
    ids = supervoxels.cells.get_ids(cells)[mask]
    # Ids below and above the selected ones are clipped to the two ends.
    indices = np.full(ids[-1] - ids[0] + 3, -1, np.int32)
    indices[ids - ids[0] + 1] = np.arange(len(ids))
    labels = supervoxels.read(voxels, device)
    if device == "gpu":
        # CuPy's `take` cannot clip, and a launch for each plane would be slow.
        labels -= ids[0] - 1
        return to_device(indices, device).take(labels.clip(0, len(indices) - 1))
    for plane in labels:
        np.take(indices, plane - (ids[0] - 1), out=plane, mode="clip")
    return labels


def _write_rows(
    device: str, compute_rows: Callable[[str, Box], Array], cells: Box, array: StoredArray
) -> None:
    array.write(cells.slices, compute_rows(device, cells))


def _compute_table(
    supervoxels: Supervoxels,
    family: Family,
    basic: SupervoxelFeatures | None,
    device: str,
    cells: Box,
) -> Array:
    mask = basic.read_body_mask(cells) if basic else np.ones(cells.shape, bool)
    table = np.zeros((*cells.shape, len(family.names())), np.float32)
    if mask.any():
        if isinstance(family, Sift | Hog):
            assert basic is not None
            rows = _describe_points(device, supervoxels, family, basic.read_centres(cells)[mask])
        else:
            rows = _describe_regions(device, supervoxels, family, cells, mask)
        table[mask] = to_host(rows)
    return table


def _describe_points(
    device: str, supervoxels: Supervoxels, family: Sift | Hog, centres: Array
) -> Array:
    scan, points = supervoxels.scan, np.rint(centres).astype(np.int32)
    spacing = scan.grid.spacing_mm
    padded = Box.from_points(points).expand(family.reach(spacing), scan.grid.shape)
    if isinstance(family, Sift):
        return sift(scan.read(padded, device), spacing, points - padded.start, family)
    return hog(scan.read(padded, device), spacing, points - padded.start, family)


def _describe_regions(
    device: str,
    supervoxels: Supervoxels,
    family: Position | Histogram | Gabor,
    cells: Box,
    mask: Array,
) -> Array:
    scan, count = supervoxels.scan, int(mask.sum())
    spacing = scan.grid.spacing_mm
    occupied = Box.from_points(np.argwhere(mask) + cells.start)
    voxels = supervoxels.cells.get_voxel_box(supervoxels.cells.expand_box(occupied, 1))
    regions = read_regions(device, supervoxels, cells, mask, voxels)
    if isinstance(family, Position):
        return position(regions, count, spacing, voxels.start, scan.grid.shape)
    if isinstance(family, Histogram):
        return histogram(scan.read(voxels, device), regions, count, family)
    padded = voxels.expand(family.reach(spacing), scan.grid.shape)
    padded_regions = get_device_module(device).full(padded.shape, -1, np.int32)
    padded_regions[voxels.get_relative_slices(padded)] = regions
    del regions
    return gabor(scan.read(padded, device), spacing, padded_regions, count, family, padded.start)
