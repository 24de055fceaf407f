"""Each stage's training rows for one case. They are drawn and computed on its device."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from voxmill.kernels.arrays import Array, Int2D, Int3D, Long1D, to_host
from voxmill.kernels.backends.dispatch import kernel
from voxmill.kernels.cascade.dataset_statistics import DatasetStatistics
from voxmill.kernels.cascade.model import SupervoxelForest
from voxmill.kernels.cascade.packing import HEIGHT, OFFSET, WIDTH, X0, Y0, Z0
from voxmill.kernels.cascade.probability_maps import ProbabilityMaps
from voxmill.kernels.cascade.supervoxel_features import SupervoxelFeatures
from voxmill.kernels.cascade.supervoxel_stage import classify_supervoxels, rasterize_supervoxels
from voxmill.kernels.cascade.tiles import GROUP, PointRange, join_tiles, plan_tiles, split_batches
from voxmill.kernels.cascade.uncertain_voxels import find_uncertain_voxels
from voxmill.kernels.cascade.voxel_features import VoxelFeatures
from voxmill.kernels.cascade.voxel_models import VoxelRows
from voxmill.kernels.cascade.working_volume import WorkingVolume
from voxmill.kernels.estimators.forests import TrainingRows
from voxmill.kernels.loops import (
    BLOCK_COUNT,
    BLOCK_INDEX,
    COLUMN,
    COLUMNS,
    GLOBAL_INDEX,
    GRID_SIZE,
    ROW,
    ROWS,
    atomic_max,
    to_int32,
)
from voxmill.kernels.volume.regions import count_class_voxels

# Sampling weights of supervoxels that hold an organ, and of those within two cells of one.
_ORGAN_WEIGHT, _NEIGHBOUR_WEIGHT = 15, 4
# The position jitter, in working voxels, for an organ that few training cases have.
_SCARCE_JITTER = 1.5

RowsByOrgan = dict[int, list[VoxelRows]]
"""By canonical organ."""


@dataclass(frozen=True)
class LabelledVolume:
    volume: WorkingVolume
    classes: Array
    """Int32 on the working grid, on the working volume's device."""
    is_annotated: Array
    """On the host, for each class, whether it was contoured in this case."""

    def find_labelled_slices(self) -> Array:
        """On the host, (class, slice): whether the slice has a voxel of the class."""
        table = self.volume.xp.zeros((len(self.is_annotated), len(self.classes)), np.int32)
        _mark_slices(self.classes, table)
        return to_host(table) > 0


def sample_supervoxels(
    case: LabelledVolume, statistics: DatasetStatistics, count: int, rng: np.random.Generator
) -> TrainingRows:
    """About `count` supervoxels, mostly in and near organs. Each gives a row per class in it."""
    working, xp = case.volume, case.volume.xp
    overlaps = count_class_voxels(
        working.regions, math.prod(working.cell_shape), case.classes, len(case.is_annotated)
    )
    weights = xp.ones(working.cell_shape, np.int32)
    _weigh_cells(overlaps, weights)
    cumulative = xp.cumsum(weights.take(working.cells), dtype=np.int64)
    size, total = max(1, min(count // 2, 2 * len(working.cells))), int(cumulative[-1])
    targets = np.concatenate([_draw_stratified(0, total, size, rng) for _ in range(2)])
    supervoxels = xp.searchsorted(cumulative, xp.asarray(targets), side="right")

    tiles = plan_tiles(
        [PointRange(0, 0, size, (False,)), PointRange(0, size, size, (statistics.mirrored,))]
    )
    features = SupervoxelFeatures(working, statistics)
    batches = split_batches(xp, tiles, features.augmentation.draw(len(tiles), rng))
    columns = join_tiles([features.compute(batch, supervoxels) for batch in batches], tiles)
    counts = to_host(overlaps.take(working.cells.take(supervoxels), 0))
    is_annotated = np.tile(case.is_annotated, (2 * size, 1))
    counts[size:], is_annotated[size:] = (
        counts[size:, statistics.partners],
        is_annotated[size:, statistics.partners],
    )
    rows, classes = np.nonzero(counts)
    fractions = counts[rows, classes] / counts.sum(axis=1)[rows]
    return TrainingRows(columns.take(rows, axis=1).T, classes, fractions, is_annotated[rows])


def predict_held_out(
    case: LabelledVolume, statistics: DatasetStatistics, forest: SupervoxelForest, fold: int
) -> ProbabilityMaps:
    """Return the supervoxel stage's maps of a training case, from the trees of `fold`."""
    working, features = case.volume, SupervoxelFeatures(case.volume, statistics)
    by_cell = classify_supervoxels(working, statistics, features, forest, fold)
    maps = rasterize_supervoxels(working, statistics, by_cell)
    present = np.flatnonzero(case.find_labelled_slices().any(axis=1)).tolist()
    # An organ that is absent from the other folds needs the trees that were fitted to this case.
    if missed := set(present) - {0, *maps.organs}:
        from_all_trees = classify_supervoxels(working, statistics, features, forest)
        for organ in missed:
            by_cell[organ - 1] = from_all_trees[organ - 1]
        maps = rasterize_supervoxels(working, statistics, by_cell)
    return maps


def sample_voxels(
    case: LabelledVolume,
    statistics: DatasetStatistics,
    maps: ProbabilityMaps,
    count: int,
    jitter_voxels: float,
    rng: np.random.Generator,
) -> RowsByOrgan:
    """For each canonical organ about `count` uncertain voxels, or 1.5 times as many for a pair.

    `jitter_voxels` is the position noise that models the previous stage's error on new patients.
    """
    if not maps.organs:
        return {}
    xp, organs = case.volume.xp, np.array(maps.organs)
    jitters = np.where(np.take(statistics.scarce, organs), _SCARCE_JITTER, jitter_voxels)
    uncertain = find_uncertain_voxels(
        maps, (1 + (2 * jitters).astype(int)) * case.is_annotated[organs]
    )
    ranges = _plan_draws(statistics, maps.organs, uncertain.counts, count)
    if not ranges:
        return {}
    edges = np.cumsum([0, *uncertain.weight_sums])
    targets = [
        _draw_stratified(edges[group], edges[group + 1], size, rng) for group, _, size, _ in ranges
    ]
    cumulative = xp.cumsum(uncertain.weights, dtype=np.int64)
    voxels = xp.searchsorted(cumulative, xp.asarray(np.concatenate(targets)), side="right")

    tiles, features = plan_tiles(ranges), VoxelFeatures(case.volume, statistics, maps)
    jitters_mm = statistics.near_mm * jitters[tiles[:, GROUP]]
    batches = split_batches(xp, tiles, features.augmentation.draw(len(tiles), rng, jitters_mm))
    columns = join_tiles([features.compute(batch, voxels) for batch in batches], tiles)
    labels = xp.empty((2, len(voxels)), np.int32)
    _read_labels(voxels, maps.packing.box_table, case.classes, labels)
    (classes, slices), labelled_slices = to_host(labels), case.find_labelled_slices()

    rows: RowsByOrgan = {}
    for group, first, size, _ in ranges:
        organ, span = maps.organs[group], slice(first, first + size)
        truth = classes[span] == organ, labelled_slices[organ, slices[span]]
        part = VoxelRows(columns[:, span].copy().T, *truth, float(uncertain.peaks[group]))
        rows.setdefault(statistics.get_canonical_organ(organ), []).append(part)
    return rows


def _plan_draws(
    statistics: DatasetStatistics, organs: Sequence[int], available: Array, count: int
) -> list[PointRange]:
    """One range of rows for each view of each map that has uncertain voxels."""
    ranges, first = [], 0
    for group in np.flatnonzero(available).tolist():
        organ, views = organs[group], statistics.get_views(organs[group])
        requested = count * 3 // 4 if statistics.partners[organ] != organ else count // len(views)
        for mirrored in views:
            size = max(1, min(requested, 8 * int(available[group])))
            ranges.append(PointRange(group, first, size, (mirrored,)))
            first += size
    return ranges


def _draw_stratified(low: int, high: int, count: int, rng: np.random.Generator) -> Array:
    """`count` ascending integers from `low` up to `high`, one from each equal interval."""
    offsets = (np.arange(count) + rng.random(count)) / count * (high - low)
    return np.asarray(np.minimum(low + offsets.astype(np.int64), high - 1))


@kernel
def _mark_slices(classes: Int3D, table: Int2D) -> None:
    for z in range(BLOCK_INDEX, classes.shape[0], BLOCK_COUNT):
        for y in range(ROW, classes.shape[1], ROWS):
            for x in range(COLUMN, classes.shape[2], COLUMNS):
                if table[np.uintp(classes[z, y, x]), z] == 0:
                    atomic_max(table[classes[z, y, x]], z, 1)


@kernel
def _weigh_cells(overlaps: Int2D, weights: Int3D) -> None:
    height = to_int32(weights.shape[1])
    width = to_int32(weights.shape[2])
    for cell in range(GLOBAL_INDEX, to_int32(overlaps.shape[0]), GRID_SIZE):
        organ_voxels = np.int32(0)
        for organ in range(1, overlaps.shape[1]):
            organ_voxels = np.int32(organ_voxels + overlaps[cell, organ])
        if organ_voxels == 0:
            continue
        cz = cell // (height * width)
        cy = cell // width % height
        cx = cell % width
        atomic_max(weights[cz, cy], cx, _ORGAN_WEIGHT)
        for z in range(max(cz - 2, 0), min(cz + 3, to_int32(weights.shape[0]))):
            for y in range(max(cy - 2, 0), min(cy + 3, height)):
                for x in range(max(cx - 2, 0), min(cx + 3, width)):
                    atomic_max(weights[z, y], x, _NEIGHBOUR_WEIGHT)


@kernel
def _read_labels(voxels: Long1D, boxes: Int2D, classes: Int3D, labels: Int2D) -> None:
    """The rows of `labels` get the class and the slice of each voxel of the packed maps."""
    for i in range(GLOBAL_INDEX, voxels.shape[0], GRID_SIZE):
        box_index = to_int32(boxes.shape[0] - 1)
        while boxes[box_index, OFFSET] > voxels[i]:
            box_index -= 1
        box = boxes[box_index]
        offset = np.int32(voxels[i] - box[OFFSET])
        z = box[Z0] + offset // (box[HEIGHT] * box[WIDTH])
        y = box[Y0] + offset // box[WIDTH] % box[HEIGHT]
        labels[0, i] = classes[z, y, box[X0] + offset % box[WIDTH]]
        labels[1, i] = z
