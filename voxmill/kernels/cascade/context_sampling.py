"""Context samples: the values of filtered images at fixed offsets from each point. Edges repeat."""

import math
from collections.abc import Sequence
from types import ModuleType
from typing import Any

import numpy as np

from voxmill.kernels.arrays import Array, Float1D, Float2D, Float3D, Int1D, Int2D, Long2D
from voxmill.kernels.backends.dispatch import kernel
from voxmill.kernels.cascade.tiles import (
    BODY_ENDS,
    FRAME,
    SECOND_VIEW,
    Batch,
    get_augmentation_index,
)
from voxmill.kernels.estimators.tree_loops import TILE_ROWS
from voxmill.kernels.loops import (
    BLOCK_COUNT,
    BLOCK_INDEX,
    BLOCK_SIZE,
    ON_GPU,
    THREAD_INDEX,
    helper,
    local_array,
    multiply_add,
    to_int32,
)
from voxmill.kernels.volume.boxes import Box, to_index
from voxmill.kernels.volume.smoothing import smooth_volume

_THREE_TILES = 3 * TILE_ROWS


class Fields:
    """Float32 volumes that cover one box of the working grid, in one array.

    Field i is a Gaussian blur with `sigmas_mm[i]`. If `is_decimated[i]`, it keeps about one value
    per sigma, which suffices after that blur.
    """

    def __init__(
        self,
        xp: ModuleType,
        box: Box,
        spacing_mm: Array,
        sigmas_mm: Sequence[float],
        is_decimated: Sequence[bool],
    ) -> None:
        self._xp, self._spacing_mm, self._sigmas_mm = xp, spacing_mm, sigmas_mm
        self._steps = np.maximum(np.multiply(sigmas_mm, is_decimated)[:, None] // spacing_mm, 1)
        self._shapes = np.ceil(box.shape / self._steps).astype(np.int64)
        self._offsets = np.cumsum([0, *self._shapes.prod(axis=1)])
        self._values = xp.empty(int(self._offsets[-1]), np.float32)
        self._table = xp.asarray(np.column_stack([self._shapes, self._offsets[:-1]]))
        origins = np.broadcast_to(spacing_mm * box.start, self._steps.shape)
        placements = np.hstack([origins, 1 / (spacing_mm * self._steps)])
        self._placements = xp.asarray(placements.astype(np.float32))
        self._minima: Array = self._values[:0]

    def get_field(self, field: int) -> Array:
        start, shape = int(self._offsets[field]), to_index(self._shapes[field])
        values: Array = self._values[start : start + math.prod(shape)].reshape(shape)
        return values

    def fill_blurred(self, field: int, source: Array) -> None:
        sigma_mm, steps = self._sigmas_mm[field], to_index(self._steps[field])
        smooth_volume(
            source, sigma_mm, self._spacing_mm.tolist(), None, steps, self.get_field(field)
        )

    def sample_context(
        self, batch: Batch, points: Array, fields: Array, offsets_mm: Array
    ) -> Array:
        """(tile, sample, row): field `fields[sample]` at each point plus `offsets_mm[sample]`.

        `points` are (tile, 3, row) in mm. Second views are skipped.
        """
        xp = self._xp
        if batch.is_augmented and not self._minima.size:
            self._minima = xp.stack([self.get_field(i).min() for i in range(len(self._shapes))])
        # Beyond the end of a truncated body, each field has its lowest value: that of air.
        air = self._minima if batch.is_augmented else self._values[:0]
        values: Array = xp.empty((len(points), len(fields), TILE_ROWS), np.float32)
        _sample_context.with_grid(len(points) * len(fields), TILE_ROWS)(
            self._values,
            self._table,
            self._placements,
            air,
            fields,
            offsets_mm,
            batch.tiles,
            points,
            batch.augmentation,
            values,
        )
        return values


@helper
def split_position(position: Any, length: Any) -> Any:
    """The lower of the two voxels to interpolate between, and the weight of the upper one."""
    clamped = min(max(position, np.float32(0)), np.float32(length - 1))
    lower = min(np.int32(clamped), np.int32(max(length - 2, 0)))
    return lower, clamped - np.float32(lower)


@helper
def _lerp(low: Any, high: Any, weight: Any) -> Any:
    return multiply_add(weight, high - low, low)


@helper
def _interpolate_plane(values: Any, corner: Any, y_step: Any, x_step: Any, y: Any, x: Any) -> Any:
    near = _lerp(values[corner], values[corner + x_step], x)
    return _lerp(near, _lerp(values[corner + y_step], values[corner + y_step + x_step], x), y)


@helper
def get_strides(depth: Any, height: Any, width: Any) -> Any:
    """The distances to the next voxel along z, y and x, or 0 along an axis of length 1."""
    z_step = np.uintp(height * width * np.int32(depth > 1))
    return z_step, np.uintp(width * np.int32(height > 1)), np.uintp(width > 1)


@helper
def interpolate_trilinear(values: Any, corner: Any, steps: Any, z: Any, y: Any, x: Any) -> Any:
    below = _interpolate_plane(values, np.uintp(corner), steps[1], steps[2], y, x)
    above = _interpolate_plane(values, np.uintp(corner) + steps[0], steps[1], steps[2], y, x)
    return _lerp(below, above, z)


@helper
def _compute_sample_position(
    points: Any, frames: Any, i: Any, axis: Any, origin: Any, scale: Any, offset: Any
) -> Any:
    """Along one axis, a sample's position in a field's voxels."""
    position = (points[axis, i] - origin) * scale
    position = multiply_add(frames[FRAME + 3 * axis, i] * scale, offset[0], position)
    position = multiply_add(frames[FRAME + 3 * axis + 1, i] * scale, offset[1], position)
    return multiply_add(frames[FRAME + 3 * axis + 2, i] * scale, offset[2], position)


@kernel
def _sample_context(
    values: Float1D,
    table: Long2D,
    placements: Float2D,
    air: Float1D,
    fields: Int1D,
    offsets: Float2D,
    tiles: Int2D,
    points: Float3D,
    augmentation: Float3D,
    out: Float3D,
) -> None:
    corners = local_array(np.int32, TILE_ROWS)
    weights = local_array(np.float32, _THREE_TILES)
    sample_count = to_int32(fields.shape[0])
    for item in range(BLOCK_INDEX, to_int32(tiles.shape[0]) * sample_count, BLOCK_COUNT):
        tile = item // sample_count
        sample = item - tile * sample_count
        if tiles[tile, SECOND_VIEW]:
            continue
        shape = table[fields[sample]]
        start = shape[3]
        placement = placements[fields[sample]]
        steps = get_strides(shape[0], shape[1], shape[2])
        offset = offsets[sample, 0], offsets[sample, 1], offsets[sample, 2]
        origins = points[tile]
        frames = augmentation[get_augmentation_index(augmentation, tile)]
        result = out[tile, sample]
        if ON_GPU:
            for i in range(THREAD_INDEX, TILE_ROWS, BLOCK_SIZE):
                z = split_position(
                    _compute_sample_position(
                        origins, frames, i, 0, placement[0], placement[3], offset
                    ),
                    shape[0],
                )
                y = split_position(
                    _compute_sample_position(
                        origins, frames, i, 1, placement[1], placement[4], offset
                    ),
                    shape[1],
                )
                x = split_position(
                    _compute_sample_position(
                        origins, frames, i, 2, placement[2], placement[5], offset
                    ),
                    shape[2],
                )
                corner = start + (z[0] * shape[1] + y[0]) * shape[2] + x[0]
                result[i] = interpolate_trilinear(values, corner, steps, z[1], y[1], x[1])
        else:
            # The positions come first, in loops that vectorise, and then the values are fetched.
            for i in range(TILE_ROWS):
                corners[i] = 0
            for axis in range(3):
                origin, scale, length = placement[axis], placement[3 + axis], np.int32(shape[axis])
                for i in range(TILE_ROWS):
                    position = _compute_sample_position(
                        origins, frames, i, axis, origin, scale, offset
                    )
                    lower, weights[axis * TILE_ROWS + i] = split_position(position, length)
                    corners[i] = corners[i] * length + lower
            for i in range(TILE_ROWS):
                z_weight, y_weight = weights[i], weights[TILE_ROWS + i]
                x_weight = weights[2 * TILE_ROWS + i]
                result[i] = interpolate_trilinear(
                    values, start + corners[i], steps, z_weight, y_weight, x_weight
                )
        if air.shape[0] > 0:
            fill = air[fields[sample]]
            for i in range(THREAD_INDEX, TILE_ROWS, BLOCK_SIZE):
                z_offset = frames[FRAME, i] * offset[0] + frames[FRAME + 1, i] * offset[1]
                z_offset += frames[FRAME + 2, i] * offset[2]
                is_beyond = (z_offset < -frames[BODY_ENDS, i]) | (
                    z_offset > frames[BODY_ENDS + 1, i]
                )
                result[i] = fill if is_beyond else result[i]
