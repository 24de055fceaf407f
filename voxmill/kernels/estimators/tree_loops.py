"""The hot loops that evaluate `Trees`, a tile of rows at a time.

On a GPU a thread takes one row down each tree. On the CPU a tile's rows advance together, without
branches. Both add up the leaves in the order of the trees, so their sums are equal.
"""

from typing import Any

import numpy as np

from voxmill.kernels.arrays import Float1D, Float2D, Float3D, Int1D, Int2D, Int3D
from voxmill.kernels.backends.dispatch import kernel
from voxmill.kernels.loops import (
    BLOCK_COUNT,
    BLOCK_INDEX,
    BLOCK_SIZE,
    ON_GPU,
    THREAD_INDEX,
    helper,
    local_array,
)

# A whole number of warps and of vectors. With a power of two, a tile's columns would all map to
# the same cache sets.
TILE_ROWS = 224
FEATURE, LEFT, RIGHT = range(3)
# On the CPU, the rows that have reached a leaf are dropped after this many levels.
_STEPS_PER_PASS = 4


@helper
def _get_child(
    table: Any, row_start: Any, column_step: Any, nodes: Any, thresholds: Any, node: Any
) -> Any:
    index = np.uintp(node)
    value = table[np.uintp(row_start + np.int64(nodes[index, FEATURE]) * column_step)]
    return nodes[index, np.uintp(LEFT) + np.uintp(value > thresholds[index])]


@helper
def _add_leaf(leaf: Any, starts: Any, outputs: Any, values: Any, total: Any) -> None:
    for entry in range(starts[np.uintp(leaf)], starts[np.uintp(leaf + 1)]):
        total[np.uintp(outputs[np.uintp(entry)])] += values[np.uintp(entry)]


@helper
def _get_leaf_value(leaf: Any, starts: Any, values: Any) -> Any:
    entry = starts[np.uintp(leaf)]
    if entry == starts[np.uintp(leaf + 1)]:
        return np.float32(0)
    return values[np.uintp(entry)]


@kernel
def descend_trees(
    table: Float1D,
    tile_step: int,
    row_step: int,
    column_step: int,
    roots: Int1D,
    nodes: Int2D,
    thresholds: Float1D,
    starts: Int1D,
    outputs: Int1D,
    values: Float1D,
    sums: Float2D,
) -> None:
    current = local_array(np.int32, TILE_ROWS)
    active = local_array(np.int32, TILE_ROWS)
    leaves = local_array(np.int32, TILE_ROWS)
    for tile in range(BLOCK_INDEX, (sums.shape[0] + TILE_ROWS - 1) // TILE_ROWS, BLOCK_COUNT):
        first = tile * TILE_ROWS
        count = min(np.int32(TILE_ROWS), np.int32(sums.shape[0] - first))
        if ON_GPU:
            for i in range(THREAD_INDEX, count, BLOCK_SIZE):
                row_start = tile * tile_step + i * row_step
                for tree in range(roots.shape[0]):
                    node = np.int32(-1)
                    child = roots[tree]
                    while child != node:
                        node = child
                        child = _get_child(table, row_start, column_step, nodes, thresholds, node)
                    _add_leaf(node, starts, outputs, values, sums[first + i])
        else:
            for tree in range(roots.shape[0]):
                for i in range(count):
                    current[i], active[i] = roots[tree], i
                # The rows that have not reached a leaf, whose memory loads overlap.
                active_count = np.uintp(count)
                while active_count:
                    for _ in range(_STEPS_PER_PASS):
                        for slot in range(active_count):
                            offset = tile * tile_step + np.int64(active[slot]) * row_step
                            current[slot] = _get_child(
                                table, offset, column_step, nodes, thresholds, current[slot]
                            )
                    # Compaction is a loop of its own, so that no load waits for its stores.
                    remaining = np.uintp(0)
                    for slot in range(active_count):
                        row, node = active[slot], current[slot]
                        leaves[np.uintp(row)] = node
                        active[remaining], current[remaining] = row, node
                        remaining += np.uintp(nodes[np.uintp(node), LEFT] != node)
                    active_count = remaining
                for i in range(count):
                    _add_leaf(leaves[i], starts, outputs, values, sums[np.uintp(first + i)])


@kernel
def sum_ensembles(
    tiles: Float3D,
    ranges: Int3D,
    roots: Int1D,
    nodes: Int2D,
    thresholds: Float1D,
    starts: Int1D,
    values: Float1D,
    sums: Float3D,
) -> None:
    current = local_array(np.int32, TILE_ROWS)
    for item in range(BLOCK_INDEX, ranges.shape[0] * ranges.shape[1], BLOCK_COUNT):
        tile = item // ranges.shape[1]
        trees = ranges[tile, item % ranges.shape[1]]
        totals = sums[tile, item % ranges.shape[1]]
        if ON_GPU:
            for i in range(THREAD_INDEX, TILE_ROWS, BLOCK_SIZE):
                total = np.float32(0)
                for tree in range(trees[0], trees[1]):
                    node = roots[tree]
                    while nodes[node, LEFT] != node:
                        is_right = tiles[tile, nodes[node, FEATURE], i] > thresholds[node]
                        node = nodes[node, LEFT + np.int32(is_right)]
                    total += _get_leaf_value(node, starts, values)
                totals[i] = total
        else:
            for i in range(TILE_ROWS):
                totals[i] = 0
            for tree in range(trees[0], trees[1]):
                end = roots[tree + 1] if tree + 1 < roots.shape[0] else np.int32(nodes.shape[0])
                for i in range(TILE_ROWS):
                    current[i] = roots[tree]
                # Every row is tested against every split, and moves only at its current node.
                for index in range(roots[tree], end):
                    node = np.int32(index)
                    to_left = np.int32(nodes[index, LEFT] - node)
                    to_right = np.int32(nodes[index, RIGHT] - node)
                    column, threshold = tiles[tile, nodes[index, FEATURE]], thresholds[index]
                    if to_left > 0:
                        for i in range(TILE_ROWS):
                            step = to_right if column[i] > threshold else to_left
                            current[i] += step if current[i] == node else np.int32(0)
                for i in range(TILE_ROWS):
                    totals[i] += _get_leaf_value(current[i], starts, values)
