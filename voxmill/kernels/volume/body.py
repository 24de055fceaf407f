"""The body mask on the grid of supervoxel cells."""

from typing import Any

import numpy as np

from voxmill.kernels.arrays import Array, Float3D, Int3D, get_array_module
from voxmill.kernels.backends.dispatch import kernel
from voxmill.kernels.loops import (
    BLOCK_COUNT,
    BLOCK_INDEX,
    COLUMN,
    COLUMNS,
    ROW,
    ROWS,
    atomic_max,
    helper,
    to_int32,
)

TISSUE_HU = -500


def compute_body_mask(mean_hu: Array) -> Array:
    """Return the body mask of a grid of cells from their mean HU, one axial layer at a time.

    The mask has tissue, and air with tissue on at least three of its four sides, which includes
    lungs that the field of view truncates. Tissue with no 2 x 2 block of tissue cells nearby, such
    as the shell of the couch, is excluded.
    """
    xp = get_array_module(mean_hu)
    depth, height, width = mean_hu.shape
    # For each row and then each column: the distance of its farthest tissue from either end.
    extents = xp.zeros((depth, height + width, 2), np.int32)
    _find_tissue_extents(xp.ascontiguousarray(mean_hu, dtype=np.float32), extents)
    sides: Array = xp.empty(mean_hu.shape, np.int32)
    _count_enclosed_sides(extents, sides)
    return sides >= 3


@helper
def _is_thick(mean_hu: Any, y: Any, x: Any) -> Any:
    """Whether the 2 x 2 cells that end at (y, x) are tissue. An axis of one cell needs only one."""
    above = y - np.int32(mean_hu.shape[0] > 1)
    left = x - np.int32(mean_hu.shape[1] > 1)
    if above < 0 or left < 0 or y >= mean_hu.shape[0] or x >= mean_hu.shape[1]:
        return False
    return min(
        mean_hu[y, x], mean_hu[y, left], mean_hu[above, x], mean_hu[above, left]
    ) > np.float32(TISSUE_HU)


@kernel
def _find_tissue_extents(mean_hu: Float3D, extents: Int3D) -> None:
    height = to_int32(mean_hu.shape[1])
    width = to_int32(mean_hu.shape[2])
    for z in range(BLOCK_INDEX, mean_hu.shape[0], BLOCK_COUNT):
        for y in range(ROW, height, ROWS):
            for x in range(COLUMN, width, COLUMNS):
                if mean_hu[z, y, x] <= np.float32(TISSUE_HU):
                    continue
                for neighbour in range(16):
                    # Starts at the cell itself, which nearly always ends the search.
                    dy = ((neighbour >> 2) + 1 & 3) - 1
                    dx = (neighbour + 1 & 3) - 1
                    if _is_thick(mean_hu[z], y + dy, x + dx):
                        atomic_max(extents[z, y], 0, np.int32(width - x))
                        atomic_max(extents[z, y], 1, np.int32(x + 1))
                        atomic_max(extents[z, height + x], 0, np.int32(height - y))
                        atomic_max(extents[z, height + x], 1, np.int32(y + 1))
                        break


@kernel
def _count_enclosed_sides(extents: Int3D, sides: Int3D) -> None:
    height = to_int32(sides.shape[1])
    width = to_int32(sides.shape[2])
    for z in range(BLOCK_INDEX, sides.shape[0], BLOCK_COUNT):
        for y in range(ROW, height, ROWS):
            row = extents[z, y]
            for x in range(COLUMN, width, COLUMNS):
                column = extents[z, height + x]
                count = np.int32(row[0] >= width - x) + np.int32(row[1] > x)
                sides[z, y, x] = count + np.int32(column[0] >= height - y) + np.int32(column[1] > y)
