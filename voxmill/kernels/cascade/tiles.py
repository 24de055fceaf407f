"""Feature rows in tiles: `TILE_ROWS` points of one organ, all mirrored or all not.

Every point has a frame, a matrix that is applied to its offsets. In training, frames are rotated
and scaled at random, which augments the data without resampling any image.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np

from voxmill.kernels.arrays import Array, get_free_gpu_bytes, to_host, upload_constant
from voxmill.kernels.estimators.tree_loops import TILE_ROWS
from voxmill.kernels.loops import helper, to_int32

# Columns of a table of tiles. A tile with SECOND_VIEW mirrors the one before, with its samples.
GROUP, FIRST, COUNT, MIRRORED, SECOND_VIEW = range(5)
# Rows of a tile's augmentation: the frame, row by row; how far below and above the point the body
# is made to end; and noise for its intensities, its position, and the organ's ends and area.
FRAME, BODY_ENDS, HU_SHIFT, JITTER, END_NOISE, AREA_FACTOR, _AUGMENTATION_ROWS = (
    0,
    9,
    11,
    12,
    15,
    17,
    18,
)
_NO_END_MM = 1e30

Views = tuple[bool, ...]
"""For each view of a point, whether it is mirrored."""
BOTH_VIEWS = (False, True)

# Batches hold an even number of tiles, so that both views of a point are in one.
_CPU_BATCH_TILES, _MAX_GPU_BATCH_TILES = 8, 4096
# Context samples, features and sums of one row, with a margin.
_GPU_BYTES_PER_ROW = 8192
_RANDOM_FRAMES = 256


class PointRange(NamedTuple):
    """Consecutive entries of a list of points."""

    group: int
    first: int
    size: int
    views: Views


@dataclass(frozen=True)
class Augmentation:
    """Standard deviations of the random changes to training rows."""

    rotation_degrees: float
    log_scale: float
    truncated_fraction: float
    """The fraction of rows in which the body is truncated, with air beyond its end."""
    max_end_mm: float
    hu: float = 0
    end_mm: float = 0
    log_area: float = 0

    def draw(
        self, tile_count: int, rng: np.random.Generator, jitter_mm: Array | float = 0
    ) -> Array:
        """Float32 (tiles, rows of augmentation, `TILE_ROWS`). `jitter_mm` may vary by tile."""
        table = np.empty((tile_count, _AUGMENTATION_ROWS, TILE_ROWS), np.float32)
        scales = sum(rng.normal(0, self.log_scale, (_RANDOM_FRAMES, 1, axes)) for axes in (1, 3))
        frames = _draw_rotations(np.radians(self.rotation_degrees), rng) * np.exp(scales)
        selected = rng.integers(_RANDOM_FRAMES, size=(tile_count, TILE_ROWS))
        table[:, :BODY_ENDS] = frames.reshape(-1, 9)[selected].transpose(0, 2, 1)
        shape = tile_count, 2, TILE_ROWS
        ends_mm = rng.uniform(0.1, 1, shape) * self.max_end_mm
        is_truncated = rng.random(shape) < self.truncated_fraction
        table[:, BODY_ENDS:HU_SHIFT] = np.where(is_truncated, ends_mm, _NO_END_MM)
        table[:, HU_SHIFT:] = rng.standard_normal(table[:, HU_SHIFT:].shape, np.float32)
        table[:, HU_SHIFT] *= self.hu
        table[:, JITTER:END_NOISE] *= np.reshape(jitter_mm, (-1, 1, 1))
        table[:, END_NOISE:AREA_FACTOR] *= self.end_mm
        table[:, AREA_FACTOR] = np.exp(self.log_area * table[:, AREA_FACTOR])
        return table


class Batch(NamedTuple):
    """Tiles on a device. Without augmentation, all use one tile of identity transforms."""

    tiles: Array
    augmentation: Array
    is_augmented: bool
    span: slice
    """The range of these tiles in the result of `plan_tiles`."""


def plan_tiles(ranges: Sequence[PointRange]) -> Array:
    """An int32 table of tiles on the host. Ranges with one view keep their order."""
    parts = [np.empty((0, 5), np.int32)]
    for group, first, size, views in sorted(ranges, key=lambda points: -len(points.views)):
        starts = np.arange(0, size, TILE_ROWS)[:, None]
        tiles = np.empty((len(starts), len(views), 5), np.int32)
        tiles[..., GROUP], tiles[..., FIRST] = group, first + starts
        tiles[..., COUNT] = np.minimum(size - starts, TILE_ROWS)
        tiles[..., MIRRORED], tiles[..., SECOND_VIEW] = views, range(len(views))
        parts.append(tiles.reshape(-1, 5))
    return np.concatenate(parts)


def split_batches(
    xp: ModuleType, tiles: Array, augmentation: Array | None = None
) -> Iterator[Batch]:
    """Batches that fit in the CPU's cache, or in a GPU's free memory."""
    size = _CPU_BATCH_TILES
    if xp is not np:
        pairs = get_free_gpu_bytes() // (2 * TILE_ROWS * _GPU_BYTES_PER_ROW)
        size = min(2 * max(pairs, 1), _MAX_GPU_BATCH_TILES)
    table = xp.asarray(tiles)
    neutral = upload_constant(xp, _get_neutral_augmentation())
    for first in range(0, len(tiles), size):
        span = slice(first, first + size)
        batch_augmentation = neutral if augmentation is None else xp.asarray(augmentation[span])
        yield Batch(table[span], batch_augmentation, augmentation is not None, span)


def map_batches(
    function: Callable[[Batch], Array], batches: Iterable[Batch], thread_count: int
) -> Iterator[tuple[Batch, Array]]:
    """Each batch with its result, in order. With several threads, `function` must only read."""
    if thread_count == 1:
        yield from ((batch, function(batch)) for batch in batches)
        return
    with ThreadPoolExecutor(thread_count) as pool:
        yield from pool.map(lambda batch: (batch, function(batch)), batches)


def join_tiles(batches: Sequence[Array], tiles: Array) -> Array:
    """Batches of (tile, column, row) as (column, point) on the host, without the padding rows."""
    on_host = (tile for batch in batches for tile in to_host(batch))
    pairs = zip(on_host, tiles[:, COUNT].tolist(), strict=True)
    return np.concatenate([tile[:, :count] for tile, count in pairs], axis=1)


@helper
def get_point(tile: Any, row: Any) -> Any:
    """A row's index in the list of points. A partial tile repeats its last point."""
    return np.uintp(tile[FIRST] + min(row, tile[COUNT] - 1))


@helper
def get_augmentation_index(augmentation: Any, tile: Any) -> Any:
    return min(np.int32(tile), to_int32(augmentation.shape[0] - 1))


def _get_neutral_augmentation() -> Array:
    table = np.zeros((1, _AUGMENTATION_ROWS, TILE_ROWS), np.float32)
    table[0, [FRAME, FRAME + 4, FRAME + 8, AREA_FACTOR]] = 1
    table[0, BODY_ENDS:HU_SHIFT] = _NO_END_MM
    return table


def _draw_rotations(deviation_radians: float, rng: np.random.Generator) -> Array:
    """Rodrigues' formula, since importing SciPy's `Rotation` takes longer than sampling a case."""
    vectors = rng.normal(0, deviation_radians, (_RANDOM_FRAMES, 3))
    angles = np.linalg.norm(vectors, axis=1)[:, None, None]
    cross = np.cross(np.eye(3), vectors[:, None])
    first, second = np.sinc(angles / np.pi), np.sinc(angles / (2 * np.pi)) ** 2 / 2
    return np.asarray(np.eye(3) + first * cross + second * cross @ cross)
