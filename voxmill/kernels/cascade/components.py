"""Removes low-mass 26-connected components from packed maps."""

from typing import Any

import numpy as np

from voxmill.kernels.arrays import Array, Float1D, Float2D, Int1D, Int2D, Sum1D
from voxmill.kernels.backends.dispatch import kernel
from voxmill.kernels.cascade.packing import BOX, DEPTH, HEIGHT, OFFSET, WIDTH, Packing, Z, to_fixed
from voxmill.kernels.loops import (
    BLOCK_COUNT,
    BLOCK_INDEX,
    COLUMN,
    COLUMNS,
    ROW,
    ROWS,
    atomic_add,
    atomic_max,
    atomic_min,
    helper,
    to_int32,
)
from voxmill.kernels.volume.union_find import find_root, merge_sets

_THRESHOLD, _MIN_FRACTION, _KEEP_BELOW, _JOIN_FIRST, _JOIN_LAST = range(5)


def filter_components(
    packing: Packing,
    values: Array,
    thresholds: Array,
    min_fractions: Array | float,
    keep_below: Array | bool = False,
    joined_ends: Array | None = None,
) -> Array:
    """Return `values` with zeros in the components of low mass. Parameters are per box.

    Components are those of the values above `thresholds`, and their mass is the sum of those
    values. One is kept if it has at least `min_fractions` of the largest mass in its box. Values up
    to the threshold become 0 unless `keep_below`. `joined_ends` is (boxes, 2): whether the
    components in the first slice, and those in the last, count as connected beyond it.
    """
    xp, slices, box_count = packing.xp, packing.slice_table, len(packing.boxes)
    host_rules = np.zeros((box_count, 5), np.float32)
    host_rules[:, _THRESHOLD], host_rules[:, _MIN_FRACTION] = thresholds, min_fractions
    host_rules[:, _KEEP_BELOW] = keep_below
    host_rules[:, _JOIN_FIRST:] = False if joined_ends is None else joined_ends
    rules = xp.asarray(host_rules)
    # After the voxels come two nodes for each box, which join the components at its two ends.
    parents = xp.arange(packing.size + 2 * box_count, dtype=np.int32)
    _link_neighbours(slices, values, rules, parents)
    masses = xp.zeros(packing.size + box_count, np.uint64)
    _weigh_components(slices, values, rules, parents, masses[box_count:], masses[:box_count])
    out = packing.allocate()
    _apply_rules(slices, values, rules, parents, masses[box_count:], masses[:box_count], out)
    return out


@helper
def _link_to_row(
    values: Any,
    threshold: Any,
    parents: Any,
    voxel: Any,
    other: Any,
    x: Any,
    width: Any,
    has_left: Any,
) -> None:
    """Link a voxel to its three neighbours around `other`, except for links that others imply."""
    if values[np.uintp(other)] > threshold:
        if not has_left:
            merge_sets(parents, voxel, other)
        return
    if x > 0 and not has_left and values[np.uintp(other - 1)] > threshold:
        merge_sets(parents, voxel, other - 1)
    if x + 1 < width and values[np.uintp(other + 1)] > threshold:
        merge_sets(parents, voxel, other + 1)


@kernel
def _link_neighbours(slices: Int2D, values: Float1D, rules: Float2D, parents: Int1D) -> None:
    for item in range(BLOCK_INDEX, slices.shape[0], BLOCK_COUNT):
        plane = slices[item]
        rule = rules[plane[BOX]]
        threshold = rule[_THRESHOLD]
        height = plane[HEIGHT]
        width = plane[WIDTH]
        end_node = to_int32(values.shape[0]) + 2 * plane[BOX]
        for y in range(ROW, height, ROWS):
            for x in range(COLUMN, width, COLUMNS):
                voxel = plane[OFFSET] + y * width + x
                if values[np.uintp(voxel)] <= threshold:
                    continue
                has_left = x > 0 and values[np.uintp(voxel - 1)] > threshold
                if has_left:
                    merge_sets(parents, voxel, voxel - 1)
                if y > 0:
                    _link_to_row(
                        values, threshold, parents, voxel, voxel - width, x, width, has_left
                    )
                if plane[Z] > 0:
                    for row in range(max(y - 1, 0), min(y + 2, height)):
                        other = voxel + (row - y - height) * width
                        _link_to_row(values, threshold, parents, voxel, other, x, width, has_left)
                if plane[Z] == 0 and rule[_JOIN_FIRST] > np.float32(0):
                    merge_sets(parents, voxel, end_node)
                if plane[Z] == plane[DEPTH] - 1 and rule[_JOIN_LAST] > np.float32(0):
                    merge_sets(parents, voxel, end_node + 1)


@helper
def _add_mass(masses: Any, max_masses: Any, box: Any, root: Any, mass: Any) -> None:
    if mass > 0:
        # Whichever thread adds last sees the component's whole mass.
        atomic_max(max_masses, box, atomic_add(masses, root, np.uint64(mass)) + np.uint64(mass))


@kernel
def _weigh_components(
    slices: Int2D, values: Float1D, rules: Float2D, parents: Int1D, masses: Sum1D, max_masses: Sum1D
) -> None:
    for item in range(BLOCK_INDEX, slices.shape[0], BLOCK_COUNT):
        plane = slices[item]
        threshold = rules[plane[BOX], _THRESHOLD]
        current = np.int32(0)
        mass = np.int64(0)
        for y in range(ROW, plane[HEIGHT], ROWS):
            for x in range(COLUMN, plane[WIDTH], COLUMNS):
                voxel = np.uintp(plane[OFFSET] + y * plane[WIDTH] + x)
                if values[voxel] > threshold:
                    root = find_root(parents, voxel)
                    atomic_min(parents, voxel, root)
                    if root != current:
                        _add_mass(masses, max_masses, plane[BOX], current, mass)
                        current = root
                        mass = np.int64(0)
                    mass += to_fixed(values[voxel])
        _add_mass(masses, max_masses, plane[BOX], current, mass)


@kernel
def _apply_rules(
    slices: Int2D,
    values: Float1D,
    rules: Float2D,
    roots: Int1D,
    masses: Sum1D,
    max_masses: Sum1D,
    out: Float1D,
) -> None:
    for item in range(BLOCK_INDEX, slices.shape[0], BLOCK_COUNT):
        plane = slices[item]
        rule = rules[plane[BOX]]
        min_mass = rule[_MIN_FRACTION] * np.float32(max_masses[plane[BOX]])
        for y in range(ROW, plane[HEIGHT], ROWS):
            for x in range(COLUMN, plane[WIDTH], COLUMNS):
                voxel = np.uintp(plane[OFFSET] + y * plane[WIDTH] + x)
                is_selected = rule[_KEEP_BELOW] > np.float32(0)
                if values[voxel] > rule[_THRESHOLD]:
                    is_selected = np.float32(masses[np.uintp(roots[voxel])]) >= min_mass
                out[voxel] = values[voxel] if is_selected else np.float32(0)
