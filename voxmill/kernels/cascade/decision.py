"""The clean-up: from the last stage's probabilities to a class for each working voxel."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from voxmill.kernels.arrays import Array, Float1D, Float3D, Int1D, Int2D, Int3D, Sum2D, to_host
from voxmill.kernels.backends.dispatch import kernel
from voxmill.kernels.cascade.components import filter_components
from voxmill.kernels.cascade.dataset_statistics import DatasetStatistics
from voxmill.kernels.cascade.order_statistics import find_best_thresholds
from voxmill.kernels.cascade.packing import FIXED_ONE, WIDTH, X0, Packing, get_box_index, to_fixed
from voxmill.kernels.cascade.probability_maps import ProbabilityMaps
from voxmill.kernels.cascade.working_volume import WorkingVolume
from voxmill.kernels.loops import (
    BLOCK_COUNT,
    BLOCK_INDEX,
    COLUMN,
    COLUMNS,
    ROW,
    ROWS,
    atomic_add,
    helper,
    to_int32,
)
from voxmill.kernels.volume.boxes import Box, Index, to_index

# An organ is absent unless some voxel is at least this likely to belong to it.
_PRESENCE_THRESHOLD = 0.5


@dataclass(frozen=True)
class Decision:
    """Classes on a box of the working grid, and each one's margin over the second best."""

    classes: Array
    margins: Array
    start: Index
    """The scan's voxel at which the first working voxel begins."""
    block: Index
    confidence: Array
    """On the host, for each class, the mean probability of its voxels."""


def assign_classes(
    working: WorkingVolume,
    statistics: DatasetStatistics,
    maps: ProbabilityMaps,
    accepted: Sequence[int],
) -> Decision:
    """Assign a class to each working voxel. Organs that are not in `accepted` get none."""
    xp, class_count = working.xp, len(statistics.partners)
    is_accepted = np.isin(maps.organs, accepted)
    boxes = [box for box, flag in zip(maps.boxes, is_accepted, strict=True) if flag]
    box = Box.from_boxes(boxes or [Box.from_shape((1, 1, 1))])
    classes = xp.zeros(box.shape, np.int32)
    first, second = xp.zeros((2, *box.shape), np.float32)
    thresholds = np.full(class_count, _PRESENCE_THRESHOLD, np.float32)
    if boxes:
        packing, organs = maps.packing, np.array(maps.organs)
        values = packing.blur_along_z(
            maps.values, _get_sigmas(statistics, organs, working.spacing_mm[0])
        )
        is_present = is_accepted & (packing.find_peaks(values) >= _PRESENCE_THRESHOLD)
        thresholds[organs] = np.minimum(find_best_thresholds(packing, values), _PRESENCE_THRESHOLD)
        is_single = is_present & np.take(statistics.one_piece, organs)
        if is_single.any():
            values = _keep_largest_component(
                packing, values, thresholds[organs], is_single, len(working.image)
            )
        labels, start = (
            xp.asarray(np.array(row, np.int32)) for row in (organs * is_present, box.start)
        )
        _rank_organs(packing.box_table, values, labels, start, classes, first, second)
    sums = xp.zeros((class_count, 2), np.uint64)
    _apply_thresholds(xp.asarray(thresholds), classes, first, second, sums)
    counts, totals = to_host(sums).T
    origin = to_index(np.add(working.start, np.multiply(box.start, working.block)))
    return Decision(
        classes, first, origin, working.block, totals / FIXED_ONE / np.maximum(counts, 1)
    )


def _get_sigmas(statistics: DatasetStatistics, organs: Array, slice_mm: float) -> list[float]:
    """Return each organ's sigma along z, in slices, which averages out per-slice label noise."""
    # An organ that is only a few slices high would be smoothed away.
    sigmas_mm = np.minimum(
        0.85 * statistics.spacing_mm[0], np.take(statistics.heights_mm, organs) / 8
    )
    return list(np.maximum(sigmas_mm / slice_mm, 0.1))


def _keep_largest_component(
    packing: Packing, values: Array, thresholds: Array, selected: Array, slice_count: int
) -> Array:
    # Components that touch an end of the scan may be connected outside it.
    ends = np.array([(box.start[0] == 0, box.stop[0] == slice_count) for box in packing.boxes])
    # A low threshold keeps an organ connected across one slice of low probability.
    low_thresholds = np.where(selected, np.float32(0.3) * thresholds, np.inf)
    values = filter_components(packing, values, low_thresholds, 1, ~selected, ends)
    inclusive = np.where(selected, np.nextafter(thresholds, np.float32(0)), np.inf)
    return filter_components(packing, values, inclusive, 0.1, keep_below=True)


@kernel
def _rank_organs(
    boxes: Int2D,
    values: Float1D,
    organs: Int1D,
    start: Int1D,
    classes: Int3D,
    first: Float3D,
    second: Float3D,
) -> None:
    """Keep each voxel's two highest probabilities. A map whose organ is 0 is skipped."""
    height = to_int32(classes.shape[1])
    for row in range(
        BLOCK_INDEX * ROWS + ROW, to_int32(classes.shape[0]) * height, BLOCK_COUNT * ROWS
    ):
        z = row // height
        y = row - z * height
        for box_index in range(boxes.shape[0]):
            box = boxes[box_index]
            source = get_box_index(box, start[0] + z, start[1] + y, box[X0])
            if source < 0 or organs[box_index] == 0:
                continue
            shift = box[X0] - start[2]
            # Each voxel belongs to the same thread for every map.
            for i in range((COLUMN - shift) % COLUMNS, box[WIDTH], COLUMNS):
                value = values[np.uintp(source + i)]
                x = np.uintp(shift + i)
                second[z, y, x] = max(second[z, y, x], min(first[z, y, x], value))
                if value > first[z, y, x]:
                    first[z, y, x] = value
                    classes[z, y, x] = organs[box_index]


@helper
def _add_run(sums: Any, count: Any, total: Any) -> None:
    if count > 0:
        atomic_add(sums, 0, np.uint64(count))
        atomic_add(sums, 1, np.uint64(total))


@kernel
def _apply_thresholds(
    thresholds: Float1D, classes: Int3D, first: Float3D, second: Float3D, sums: Sum2D
) -> None:
    """Replace `first` by the margins, and sum each organ's voxel count and probability."""
    height = to_int32(classes.shape[1])
    for row in range(
        BLOCK_INDEX * ROWS + ROW, to_int32(classes.shape[0]) * height, BLOCK_COUNT * ROWS
    ):
        z = row // height
        y = row - z * height
        current = np.int32(0)
        count = np.int64(0)
        total = np.int64(0)
        for x in range(COLUMN, classes.shape[2], COLUMNS):
            organ = classes[z, y, x]
            threshold = thresholds[np.uintp(organ)]
            margin = threshold - first[z, y, x]
            if first[z, y, x] < threshold:
                classes[z, y, x] = 0
            else:
                margin = first[z, y, x] - max(second[z, y, x], threshold)
                if organ != current:
                    _add_run(sums[current], count, total)
                    current = organ
                    count = np.int64(0)
                    total = np.int64(0)
                count += 1
                total += to_fixed(first[z, y, x])
            first[z, y, x] = margin + np.float32(1e-6)
        _add_run(sums[current], count, total)
