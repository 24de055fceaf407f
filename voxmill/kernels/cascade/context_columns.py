"""Feature columns that are computed from samples, described as a table that one kernel executes.

A mirrored view shows a point as it would look in the mirrored patient. It needs no samples of its
own, because every offset's mirror image is sampled too.
"""

import itertools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from voxmill.kernels.arrays import (
    Array,
    Float1D,
    Float3D,
    Int2D,
    Int3D,
    get_array_module,
    upload_constant,
)
from voxmill.kernels.backends.dispatch import kernel
from voxmill.kernels.cascade.context_sampling import Fields
from voxmill.kernels.cascade.tiles import (
    GROUP,
    HU_SHIFT,
    MIRRORED,
    SECOND_VIEW,
    Batch,
    get_augmentation_index,
)
from voxmill.kernels.estimators.tree_loops import TILE_ROWS
from voxmill.kernels.loops import BLOCK_COUNT, BLOCK_INDEX, BLOCK_SIZE, THREAD_INDEX, to_int32

CENTRE = np.zeros((1, 3))
FACES = np.array([(1, 0, 0), (-1, 0, 0), (0, 1, 0), (0, -1, 0), (0, 0, 1), (0, 0, -1)])
NEIGHBOURS = np.array([step for step in itertools.product((-1, 0, 1), repeat=3) if any(step)])
DIRECTIONS_26 = NEIGHBOURS / np.linalg.norm(NEIGHBOURS, axis=1, keepdims=True)
DIRECTIONS_14 = DIRECTIONS_26[np.abs(NEIGHBOURS).sum(axis=1) != 2]
AXIAL_DIRECTIONS = DIRECTIONS_26[NEIGHBOURS[:, 0] == 0]

# Of samples a, b and c: a; a plus the row's intensity shift; a - b; a + b - 2c; a minus the organ's
# typical intensity; and the absolute value of that.
VALUE, SHIFTED, DIFFERENCE, CURVATURE, RELATIVE, DEVIATION = range(6)


class Column(NamedTuple):
    operation: int
    a: int
    b: int = 0
    c: int = 0


class ContextColumns:
    """A table of feature columns. Call `add_samples` first, and then `set_columns`."""

    def __init__(self) -> None:
        self._samples: dict[tuple[float, ...], int] = {}
        self.widths: dict[str, int] = {}

    def add_samples(self, field: int, *offsets_mm: Array) -> list[int]:
        offsets = np.concatenate(offsets_mm).astype(np.float32).tolist()
        return [
            self._samples.setdefault((field, *offset), len(self._samples)) for offset in offsets
        ]

    def set_columns(self, families: Mapping[str, Sequence[Column]]) -> None:
        self.widths = {family: len(columns) for family, columns in families.items()}
        columns = np.array([column for family in families.values() for column in family], np.int32)
        opposite = np.array([self._samples[field, z, y, -x] for field, z, y, x in self._samples])
        self._programs = np.stack([columns, columns])
        self._programs[1, :, 1:] = opposite[columns[:, 1:]]
        samples = np.array(list(self._samples))
        self._fields, self._offsets = (
            samples[:, 0].astype(np.int32),
            samples[:, 1:].astype(np.float32),
        )

    def compute(
        self, fields: Fields, batch: Batch, points: Array, typical_hu: Array, first: int, out: Array
    ) -> None:
        """Fill the columns of `out[tile, column, row]` from `first`. `typical_hu` is by group."""
        xp = get_array_module(points)
        field_indices, offsets, programs = (
            upload_constant(xp, table) for table in (self._fields, self._offsets, self._programs)
        )
        samples = fields.sample_context(batch, points, field_indices, offsets)
        _compute_columns.with_grid(len(points) * self._programs.shape[1], TILE_ROWS)(
            samples, programs, batch.tiles, batch.augmentation, typical_hu, first, out
        )


def apply_operation(operation: int, samples: Sequence[int]) -> list[Column]:
    return [Column(operation, sample) for sample in samples]


def get_slopes(samples: Sequence[int]) -> list[Column]:
    """First differences, from samples that begin with `CENTRE` and `FACES`."""
    return [Column(DIFFERENCE, *samples[first : first + 2]) for first in (1, 3, 5)]


def get_curvatures(samples: Sequence[int]) -> list[Column]:
    """Second differences, from the same samples as `get_slopes`."""
    return [
        Column(CURVATURE, samples[first], samples[first + 1], samples[0]) for first in (1, 3, 5)
    ]


@kernel
def _compute_columns(
    samples: Float3D,
    programs: Int3D,
    tiles: Int2D,
    augmentation: Float3D,
    typical_hu: Float1D,
    first: int,
    out: Float3D,
) -> None:
    column_count = to_int32(programs.shape[1])
    for item in range(BLOCK_INDEX, to_int32(tiles.shape[0]) * column_count, BLOCK_COUNT):
        tile = item // column_count
        column = item - tile * column_count
        program = programs[tiles[tile, MIRRORED], column]
        source = samples[tile - tiles[tile, SECOND_VIEW]]
        a = source[program[1]]
        b = source[program[2]]
        c = source[program[3]]
        shifts = augmentation[get_augmentation_index(augmentation, tile)][HU_SHIFT]
        result = out[tile, first + column]
        if program[0] == VALUE:
            for i in range(THREAD_INDEX, TILE_ROWS, BLOCK_SIZE):
                result[i] = a[i]
        elif program[0] == SHIFTED:
            for i in range(THREAD_INDEX, TILE_ROWS, BLOCK_SIZE):
                result[i] = a[i] + shifts[i]
        elif program[0] == DIFFERENCE:
            for i in range(THREAD_INDEX, TILE_ROWS, BLOCK_SIZE):
                result[i] = a[i] - b[i]
        elif program[0] == CURVATURE:
            for i in range(THREAD_INDEX, TILE_ROWS, BLOCK_SIZE):
                result[i] = a[i] + b[i] - np.float32(2) * c[i]
        else:
            typical = typical_hu[tiles[tile, GROUP]]
            is_absolute = program[0] == DEVIATION
            for i in range(THREAD_INDEX, TILE_ROWS, BLOCK_SIZE):
                result[i] = np.abs(a[i] - typical) if is_absolute else a[i] - typical
