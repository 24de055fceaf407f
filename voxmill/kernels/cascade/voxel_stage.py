"""A voxel stage: boosted trees reclassify each organ's uncertain voxels."""

from typing import Any

import numpy as np

from voxmill.kernels.arrays import Array, Float1D, Float3D, Int1D, Int2D, Int3D, Long1D, Sum2D
from voxmill.kernels.backends.dispatch import kernel
from voxmill.kernels.cascade.dataset_statistics import DatasetStatistics
from voxmill.kernels.cascade.model import VoxelEnsembles
from voxmill.kernels.cascade.packing import BOX, HEIGHT, OFFSET, WIDTH, to_fixed
from voxmill.kernels.cascade.probability_maps import ProbabilityMaps
from voxmill.kernels.cascade.tiles import (
    COUNT,
    GROUP,
    SECOND_VIEW,
    Batch,
    PointRange,
    get_point,
    map_batches,
    plan_tiles,
    split_batches,
)
from voxmill.kernels.cascade.uncertain_voxels import CERTAIN_PROBABILITY, find_uncertain_voxels
from voxmill.kernels.cascade.voxel_features import VoxelFeatures
from voxmill.kernels.cascade.working_volume import WorkingVolume
from voxmill.kernels.estimators.tree_loops import TILE_ROWS
from voxmill.kernels.loops import (
    BLOCK_COUNT,
    BLOCK_INDEX,
    BLOCK_SIZE,
    COLUMN,
    COLUMNS,
    ROW,
    ROWS,
    THREAD_INDEX,
    atomic_add,
    bits_to_float,
    helper,
    multiply_add,
    to_int32,
)

_MIN_PEAK = 0.1
# Keeps a slice's vote defined where no voxel is inside the outline.
_MIN_VOTE_WEIGHT = 1e-4
_LOG2_E, _LN_2 = 1.4426950408889634, 0.6931471805599453


def classify_voxels(
    working: WorkingVolume,
    statistics: DatasetStatistics,
    maps: ProbabilityMaps,
    ensembles: VoxelEnsembles,
    thread_count: int = 1,
) -> ProbabilityMaps:
    """Return the maps after this stage. An organ without an ensemble keeps its map."""
    if not maps.organs or ensembles.trees is None:
        return maps
    xp, packing = working.xp, maps.packing
    ranges = ensembles.ranges[list(maps.organs)]
    has_model = ranges[:, 0, 1] > ranges[:, 0, 0]
    uncertain = find_uncertain_voxels(maps, has_model.astype(int))
    voxels, offsets = xp.flatnonzero(uncertain.weights), np.cumsum([0, *uncertain.counts])
    tiles = plan_tiles(
        [
            PointRange(group, offsets[group], uncertain.counts[group], statistics.get_views(organ))
            for group, organ in enumerate(maps.organs)
        ]
    )
    features, tile_ranges = (
        VoxelFeatures(working, statistics, maps),
        xp.asarray(ranges[tiles[:, GROUP]]),
    )
    first_slices = xp.asarray(packing.first_slices.astype(np.int32))
    values, votes = packing.allocate(), xp.zeros((len(packing.slice_table), 2), np.uint64)
    trees = ensembles.trees

    def classify(batch: Batch) -> Array:
        return trees.sum_ensembles(features.compute(batch, voxels), tile_ranges[batch.span])

    for batch, log_odds in map_batches(classify, split_batches(xp, tiles), thread_count):
        _store_probabilities.with_grid(len(batch.tiles), TILE_ROWS)(
            batch.tiles,
            tile_ranges[batch.span],
            log_odds,
            ensembles.fold_count,
            voxels,
            packing.box_table,
            first_slices,
            values,
            votes,
        )
    floors = xp.asarray(np.where(has_model, CERTAIN_PROBABILITY, 0).astype(np.float32))
    _apply_votes(packing.slice_table, maps.values, uncertain.weights, floors, votes, values)
    return ProbabilityMaps.from_packed(
        maps.organs, packing, values, working.image.shape, np.float32(_MIN_PEAK) * has_model
    )


@helper
def compute_logistic(log_odds: Any) -> Any:
    """1 / (1 + exp(-log_odds)) to 2e-7, in arithmetic that rounds identically on every device."""
    exponent = min(max(-log_odds, np.float32(-30)), np.float32(30))
    power = np.rint(exponent * np.float32(_LOG2_E))
    remainder = multiply_add(power, np.float32(-_LN_2), exponent)
    series = np.float32(1)
    for term in range(7, 0, -1):
        series = multiply_add(series, remainder * (np.float32(1) / np.float32(term)), np.float32(1))
    scale = bits_to_float(np.int32((np.int32(power) + 127) << 23))
    return np.float32(1) / multiply_add(series, scale, np.float32(1))


@helper
def _average_probability(
    log_odds: Any, tile: Any, last: Any, part: Any, i: Any, fold_count: Any
) -> Any:
    """The mean over the views in the tiles from `tile` to `last`."""
    total = np.float32(0)
    for view in range(tile, last + 1):
        total += compute_logistic(log_odds[view, part, i] / fold_count)
    return total / np.float32(last + 1 - tile)


@kernel
def _store_probabilities(
    tiles: Int2D,
    ranges: Int3D,
    log_odds: Float3D,
    fold_count: float,
    voxels: Long1D,
    boxes: Int2D,
    first_slices: Int1D,
    values: Float1D,
    votes: Sum2D,
) -> None:
    """Store the outline's probability, and vote with that weight on the slice's extent."""
    tile_count = to_int32(tiles.shape[0])
    for tile in range(BLOCK_INDEX, tile_count, BLOCK_COUNT):
        if tiles[tile, SECOND_VIEW]:
            continue
        last = tile + tiles[min(tile + 1, tile_count - 1), SECOND_VIEW]
        box = boxes[tiles[tile, GROUP]]
        for i in range(THREAD_INDEX, tiles[tile, COUNT], BLOCK_SIZE):
            voxel = voxels[get_point(tiles[tile], i)]
            outline = _average_probability(log_odds, tile, last, 0, i, fold_count)
            values[voxel] = outline
            if ranges[tile, 1, 1] > ranges[tile, 1, 0]:
                extent = _average_probability(log_odds, tile, last, 1, i, fold_count)
                weight = outline + np.float32(_MIN_VOTE_WEIGHT)
                z = np.int32(voxel - box[OFFSET]) // (box[HEIGHT] * box[WIDTH])
                vote = votes[first_slices[box[BOX]] + z]
                atomic_add(vote, 0, np.uint64(to_fixed(weight * extent)))
                atomic_add(vote, 1, np.uint64(to_fixed(weight)))


@kernel
def _apply_votes(
    slices: Int2D,
    previous: Float1D,
    uncertain: Int1D,
    floors: Float1D,
    votes: Sum2D,
    values: Float1D,
) -> None:
    """Voxels that were not classified keep a probability above their map's floor, or get 0."""
    for item in range(BLOCK_INDEX, slices.shape[0], BLOCK_COUNT):
        plane = slices[item]
        floor = floors[plane[BOX]]
        weight = np.float32(votes[item, 1])
        factor = np.float32(votes[item, 0]) / weight if weight > np.float32(0) else np.float32(1)
        for y in range(ROW, plane[HEIGHT], ROWS):
            for x in range(COLUMN, plane[WIDTH], COLUMNS):
                voxel = np.uintp(plane[OFFSET] + y * plane[WIDTH] + x)
                retained = previous[voxel] if previous[voxel] > floor else np.float32(0)
                values[voxel] = factor * (values[voxel] if uncertain[voxel] > 0 else retained)
