"""Bounding boxes and run-length encoding of an int32 label volume, in which -1 is unlabelled."""

from typing import NamedTuple

import numpy as np

from voxmill.kernels.arrays import (
    Array,
    Byte2D,
    Int1D,
    Int2D,
    Int3D,
    Long1D,
    get_array_module,
    to_host,
)
from voxmill.kernels.backends.dispatch import kernel
from voxmill.kernels.loops import (
    BLOCK_COUNT,
    BLOCK_INDEX,
    BLOCK_SIZE,
    GLOBAL_INDEX,
    GRID_SIZE,
    THREAD_INDEX,
    atomic_min,
)
from voxmill.kernels.volume.boxes import Box, to_index

_NO_BOUND = 1 << 30
_ROWS_PER_BLOCK = 64
_GPU_BLOCK_SIZE = 128
_INDEX_MASK = (1 << 31) - 1


@kernel
def _find_plane_bounds(labels: Int3D, bounds: Int2D) -> None:
    """Lower `bounds[z]` to the labelled voxels' (min y, min x, -max y, -max x)."""
    height, width = np.int32(labels.shape[1]), np.int32(labels.shape[2])
    band_count = (height + _ROWS_PER_BLOCK - 1) // _ROWS_PER_BLOCK
    no_bound = np.int32(_NO_BOUND)
    for item in range(BLOCK_INDEX, np.int32(labels.shape[0]) * band_count, BLOCK_COUNT):
        z = item // band_count
        y0 = (item - z * band_count) * _ROWS_PER_BLOCK
        min_y, min_x, negated_y, negated_x = no_bound, no_bound, no_bound, no_bound
        for y in range(y0, min(y0 + _ROWS_PER_BLOCK, height)):
            row = labels[z, y]
            first = no_bound
            for x in range(THREAD_INDEX, width, BLOCK_SIZE):
                first = min(first, np.int32(x) if row[x] >= 0 else no_bound)
                negated_x = min(negated_x, np.int32(-x) if row[x] >= 0 else no_bound)
            if first < no_bound:
                min_y, min_x, negated_y = min(min_y, np.int32(y)), min(min_x, first), np.int32(-y)
        if min_y < no_bound:
            atomic_min(bounds[z], 0, min_y)
            atomic_min(bounds[z], 1, min_x)
            atomic_min(bounds[z], 2, negated_y)
            atomic_min(bounds[z], 3, negated_x)


class LabelBounds:
    """The bounds of the labelled voxels in each plane, found in one pass and held on the host."""

    def __init__(self, labels: Array) -> None:
        depth, height, _ = labels.shape
        bounds = get_array_module(labels).full((depth, 4), _NO_BOUND, np.int32)
        block_count = depth * -(-height // _ROWS_PER_BLOCK)
        _find_plane_bounds.with_grid(block_count, _GPU_BLOCK_SIZE)(labels, bounds)
        self._bounds = to_host(bounds)

    def get_box(self, first_plane: int, stop_plane: int) -> Box:
        """The bounding box of the labelled voxels in a range of planes. It may be empty."""
        bounds = self._bounds[first_plane:stop_plane]
        planes = first_plane + np.flatnonzero(bounds[:, 0] < _NO_BOUND)
        if not len(planes):
            return Box.from_shape((0, 0, 0))
        min_y, min_x, negated_y, negated_x = bounds.min(axis=0)
        stop = planes[-1] + 1, 1 - negated_y, 1 - negated_x
        return Box(to_index((planes[0], min_y, min_x)), to_index(stop))


class Runs(NamedTuple):
    """The maximal runs along x that have one label, sorted by label and then in raster order."""

    # Rows of (z, y, first x, length). Those of unlabelled runs are not initialised.
    table: Array
    # For each label, its first row of `table` and the row after its last, or zeros if it has none.
    ranges: Array


@kernel
def _mark_run_starts(labels: Int2D, is_start: Byte2D) -> None:
    for item in range(BLOCK_INDEX, labels.shape[0], BLOCK_COUNT):
        row, marks = labels[item], is_start[item]
        if THREAD_INDEX == 0:
            marks[0] = np.uint8(1)
        for x in range(THREAD_INDEX, labels.shape[1] - 1, BLOCK_SIZE):
            marks[x + 1] = np.uint8(row[x + 1] != row[x])


@kernel
def _encode_keys(labels: Int1D, starts: Long1D, keys: Long1D) -> None:
    """Pack each run's label and index. Sorting these is several times as fast as an argsort."""
    for run in range(GLOBAL_INDEX, keys.shape[0], GRID_SIZE):
        keys[run] = np.int64(labels[np.uintp(starts[run])]) << 32 | run


@kernel
def _decode_keys(
    keys: Long1D, starts: Long1D, depth: int, height: int, width: int, table: Int2D, ranges: Int2D
) -> None:
    last = keys.shape[0] - 1
    for item in range(GLOBAL_INDEX, keys.shape[0], GRID_SIZE):
        label, run = keys[item] >> 32, keys[item] & _INDEX_MASK
        if label < 0:
            continue
        start = np.int32(starts[np.uintp(run)])
        stop = starts[np.uintp(run + 1)] if run < last else np.int64(depth * height * width)
        row = np.int32(start // width)
        z = np.int32(row // height)
        table[item, 0] = z
        table[item, 1] = row - z * height
        table[item, 2] = start - row * width
        table[item, 3] = np.int32(stop - start)
        if (item == 0) | (keys[max(item - 1, 0)] >> 32 != label):
            ranges[label, 0] = np.int32(item)
        if (item == last) | (keys[min(item + 1, last)] >> 32 != label):
            ranges[label, 1] = np.int32(item + 1)


def find_runs(labels: Array, label_count: int) -> Runs:
    """Encode `labels`, which has fewer than 2**31 voxels and values below `label_count`."""
    xp = get_array_module(labels)
    labels = xp.ascontiguousarray(labels)
    depth, height, width = labels.shape
    is_start = xp.empty((depth * height, width), np.uint8)
    _mark_run_starts.with_grid(depth * height, _GPU_BLOCK_SIZE)(labels.reshape(-1, width), is_start)
    starts = xp.flatnonzero(is_start.view(bool))
    keys = xp.empty_like(starts)
    _encode_keys.with_thread_count(len(keys))(labels.ravel(), starts, keys)
    runs = Runs(xp.empty((len(keys), 4), np.int32), xp.zeros((label_count, 2), np.int32))
    _decode_keys.with_thread_count(len(keys))(xp.sort(keys), starts, depth, height, width, *runs)
    return runs
