"""What SIFT and HOG share: input validation, column names, block sizes and normalisation."""

import itertools
from collections.abc import Iterable
from typing import Any

import numpy as np

from voxmill.errors import ParameterError
from voxmill.kernels.arrays import Array, Float2D, get_array_module, to_host
from voxmill.kernels.backends.dispatch import summing_kernel
from voxmill.kernels.loops import (
    BLOCK_COUNT,
    BLOCK_INDEX,
    BLOCK_SIZE,
    THREAD_INDEX,
    helper,
    shared_array,
    sync_threads,
)
from voxmill.kernels.volume.boxes import Box, Index, to_index, validate_volume

_WARP_SIZE = 32
_MAX_BLOCK_SIZE = 256


def crop_around_points(volume: Array, points: Array, halo: Index) -> tuple[Array, Array]:
    """Return the float32 crop within `halo` of the points, and their int32 indices in it."""
    if volume.ndim != 3 or volume.size == 0:
        validate_volume(volume)  # Raises. A valid volume is converted only after it is cropped.
    points = np.asarray(to_host(points))
    if points.ndim != 2 or points.shape[1] != 3 or points.dtype.kind not in "iu":
        raise ParameterError(
            f"expected points as integers of shape (n, 3), got {points.dtype} {points.shape}"
        )
    box = Box.from_shape((1, 1, 1))
    if len(points):
        # NumPy's `points.min(axis=0)` is slow for so few columns.
        start = to_index([coordinates.min() for coordinates in points.T])
        box = Box(start, to_index([int(coordinates.max()) + 1 for coordinates in points.T]))
        if box.intersect(Box.from_shape(volume.shape)) != box:
            outside = ((points < 0) | (points >= volume.shape)).any(axis=1)
            invalid = to_index(points[outside.argmax()])
            raise ParameterError(
                f"expected points within a volume of {volume.shape}, got {invalid}"
            )
        box = box.expand(halo, volume.shape)
    points = points.astype(np.int32, order="C") - np.array(box.start, np.int32)
    return validate_volume(volume[box.slices]), get_array_module(volume).asarray(points)


def choose_block_size(item_count: int, max_size: int) -> int:
    """Return the smallest multiple of a warp that covers the items in the fewest passes."""
    pass_count = -(-item_count // max_size)
    return -(-item_count // (pass_count * _WARP_SIZE)) * _WARP_SIZE


def list_column_names(prefix: str, cells: int, bins: Iterable[str]) -> list[str]:
    cell_range = range(cells)
    columns = itertools.product(cell_range, cell_range, cell_range, bins)
    return [f"{prefix}_z{z}y{y}x{x}_{name}" for z, y, x, name in columns]


def normalise_rows(rows: Array, clip: float) -> None:
    """Scale each row to unit length, clip it at `clip`, and scale it again. Zeros stay zeros."""
    normalise_and_clip.with_grid(len(rows), _WARP_SIZE)(rows, clip)


@helper
def _sum_over_block(partial_sums: Any, value: Any) -> Any:
    partial_sums[THREAD_INDEX] = value
    sync_threads()
    total = partial_sums[0]
    for thread in range(1, BLOCK_SIZE):
        total += partial_sums[thread]
    sync_threads()
    return total


@summing_kernel
def normalise_and_clip(rows: Float2D, clip: float) -> None:
    """The kernel of `normalise_rows`, for blocks of at most `_MAX_BLOCK_SIZE` threads."""
    partial_sums = shared_array(np.float32, _MAX_BLOCK_SIZE)
    for item in range(BLOCK_INDEX, rows.shape[0], BLOCK_COUNT):
        row = rows[item]
        squares = np.float32(0)
        for column in range(THREAD_INDEX, rows.shape[1], BLOCK_SIZE):
            squares += row[column] * row[column]
        limit = clip * np.sqrt(_sum_over_block(partial_sums, squares))
        squares = np.float32(0)
        for column in range(THREAD_INDEX, rows.shape[1], BLOCK_SIZE):
            clipped = min(row[column], limit)
            squares += clipped * clipped
        squares = _sum_over_block(partial_sums, squares)
        scale = np.float32(1) / np.sqrt(squares) if squares > 0 else np.float32(0)
        for column in range(THREAD_INDEX, rows.shape[1], BLOCK_SIZE):
            row[column] = min(row[column], limit) * scale
