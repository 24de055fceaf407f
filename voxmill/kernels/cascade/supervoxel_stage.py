"""The first stage: a forest classifies the supervoxels, which gives each organ a coarse map."""

import math

import numpy as np

from voxmill.kernels.arrays import (
    Array,
    Float1D,
    Float2D,
    Int1D,
    Int2D,
    Int3D,
    to_host,
    upload_constant,
)
from voxmill.kernels.backends.dispatch import kernel
from voxmill.kernels.cascade.components import filter_components
from voxmill.kernels.cascade.dataset_statistics import DatasetStatistics
from voxmill.kernels.cascade.model import SupervoxelForest
from voxmill.kernels.cascade.packing import (
    BOX,
    HEIGHT,
    OFFSET,
    WIDTH,
    X0,
    Y0,
    Z0,
    Packing,
    Z,
    decode_bounds,
    extend_bounds,
)
from voxmill.kernels.cascade.probability_maps import ProbabilityMaps, get_candidate_thresholds
from voxmill.kernels.cascade.supervoxel_features import SupervoxelFeatures
from voxmill.kernels.cascade.tiles import (
    BOTH_VIEWS,
    COUNT,
    FIRST,
    Batch,
    PointRange,
    map_batches,
    plan_tiles,
    split_batches,
)
from voxmill.kernels.cascade.working_volume import WorkingVolume
from voxmill.kernels.estimators.tree_loops import TILE_ROWS
from voxmill.kernels.loops import (
    BLOCK_COUNT,
    BLOCK_INDEX,
    BLOCK_SIZE,
    COLUMN,
    COLUMNS,
    GLOBAL_INDEX,
    GRID_SIZE,
    ROW,
    ROWS,
    THREAD_INDEX,
    to_int32,
)
from voxmill.kernels.volume.boxes import Box, to_index

_MIN_PEAK = 0.15


def classify_supervoxels(
    working: WorkingVolume,
    statistics: DatasetStatistics,
    features: SupervoxelFeatures,
    forest: SupervoxelForest,
    fold: int | None = None,
    thread_count: int = 1,
) -> Array:
    """Float32 (organ, cell): probabilities over the box of the body's cells."""
    xp, count, trees = working.xp, len(working.cells), forest.select_fold(fold)
    views = BOTH_VIEWS if statistics.mirrored else (False,)
    probabilities: Array = xp.zeros(
        (len(statistics.organs), math.prod(working.cell_shape)), np.float32
    )
    supervoxels = xp.arange(count, dtype=np.int64)
    partners = upload_constant(xp, np.array(statistics.partners, np.int32))

    def classify(batch: Batch) -> Array:
        return forest.trees.sum_tiles(features.compute(batch, supervoxels), trees)

    batches = split_batches(xp, plan_tiles([PointRange(0, 0, count, views)]))
    for batch, sums in map_batches(classify, batches, thread_count):
        _average_views.with_grid(len(batch.tiles), TILE_ROWS)(
            batch.tiles,
            len(views),
            sums,
            trees.stop - trees.start,
            partners,
            working.cells,
            probabilities,
        )
    return probabilities


def rasterize_supervoxels(
    working: WorkingVolume,
    statistics: DatasetStatistics,
    probabilities: Array,
    min_peaks: Array | None = None,
) -> ProbabilityMaps:
    """Rasterize the result of `classify_supervoxels` on the working grid, and blur it.

    `min_peaks` gives, for each class, the probability below which it gets no map.
    """
    xp, organs = working.xp, np.array(statistics.organs)
    cell_box = Box.from_shape(working.cell_shape)
    peaks = Packing(xp, [cell_box] * len(organs)).find_peaks(probabilities.ravel())
    # An organ that is smaller than a supervoxel never fills one.
    max_peaks = np.minimum(
        1, np.take(statistics.volumes_mm3, organs) / (2 * statistics.supervoxel_mm) ** 3
    )
    present = np.flatnonzero(peaks > _MIN_PEAK * max_peaks)
    if not present.size:
        return ProbabilityMaps.create_empty(xp)
    organs, thresholds = organs[present], get_candidate_thresholds(peaks[present]) / 2
    by_cell = filter_components(
        Packing(xp, [cell_box] * len(organs)),
        probabilities.take(xp.asarray(present), 0).ravel(),
        thresholds,
        np.where(np.take(statistics.one_piece, organs), 0.2, 0.01),
    ).reshape(len(organs), -1)

    bounds = xp.zeros((len(organs), 6), np.int32)
    _bound_centres(by_cell, working.cells, working.centre_voxels, bounds)
    margin = to_index(
        np.ceil((statistics.supervoxel_mm + 2 * statistics.near_mm) / working.spacing_mm)
    )
    boxes = [
        box.expand(margin, working.image.shape) for box in decode_bounds(to_host(bounds)) if box
    ]
    packing = Packing(xp, boxes)
    rasterized = packing.allocate()
    _rasterize_cells(packing.slice_table, by_cell, working.regions, rasterized)
    blurred = packing.blur(rasterized, 0.4 * statistics.supervoxel_mm / working.spacing_mm)
    limits = 0 if min_peaks is None else min_peaks[organs]
    return ProbabilityMaps.from_packed(
        organs.tolist(), packing, blurred, working.image.shape, limits
    )


@kernel
def _average_views(
    tiles: Int2D,
    view_count: int,
    sums: Float2D,
    tree_count: float,
    partners: Int1D,
    cells: Int1D,
    probabilities: Float2D,
) -> None:
    for tile in range(BLOCK_INDEX * view_count, to_int32(tiles.shape[0]), BLOCK_COUNT * view_count):
        for i in range(THREAD_INDEX, tiles[tile, COUNT], BLOCK_SIZE):
            cell = np.uintp(cells[tiles[tile, FIRST] + i])
            row = tile * TILE_ROWS + i
            for organ in range(1, to_int32(partners.shape[0])):
                mean = sums[row, organ] / tree_count
                if view_count == 2:
                    mirrored = sums[row + TILE_ROWS, partners[organ]] / tree_count
                    mean = np.float32(0.5) * (mean + mirrored)
                probabilities[organ - 1, cell] = mean


@kernel
def _bound_centres(probabilities: Float2D, cells: Int1D, centres: Int2D, bounds: Int2D) -> None:
    for organ in range(probabilities.shape[0]):
        for i in range(GLOBAL_INDEX, cells.shape[0], GRID_SIZE):
            if probabilities[organ, np.uintp(cells[i])] > np.float32(0):
                extend_bounds(
                    bounds[organ], centres[0, i], centres[1, i], centres[2, i], centres[2, i]
                )


@kernel
def _rasterize_cells(slices: Int2D, probabilities: Float2D, regions: Int3D, out: Float1D) -> None:
    for item in range(BLOCK_INDEX, slices.shape[0], BLOCK_COUNT):
        plane = slices[item]
        by_cell = probabilities[plane[BOX]]
        for y in range(ROW, plane[HEIGHT], ROWS):
            row = regions[plane[Z0] + plane[Z], plane[Y0] + y]
            for x in range(COLUMN, plane[WIDTH], COLUMNS):
                cell = row[np.uintp(plane[X0] + x)]
                value = by_cell[np.uintp(cell)] if cell >= 0 else np.float32(0)
                out[np.uintp(plane[OFFSET] + y * plane[WIDTH] + x)] = value
