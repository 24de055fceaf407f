"""The grid of cells, over a whole scan, that gives supervoxels their seeds and their ids."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from voxmill.kernels.arrays import Array
from voxmill.kernels.volume.boxes import Box, Index, Spacing, to_index, validate_spacing


@dataclass(frozen=True)
class CellGrid:
    """Cells of near-equal size that tile a scan. Their ids run from 1, in raster order."""

    scan_shape: Index
    spacing_mm: Spacing
    shape: Index

    @classmethod
    def from_scan(
        cls, shape: Sequence[int], spacing_mm: Sequence[float], size_mm: float
    ) -> "CellGrid":
        spacing = validate_spacing(spacing_mm)
        # Rounded twice, so that the last digits of a file's spacing cannot change the grid.
        counts = np.floor(np.round(np.multiply(shape, spacing) / size_mm, 3) + 0.5)
        return cls(to_index(shape), spacing, to_index(np.clip(counts, 1, shape)))

    @property
    def count(self) -> int:
        return math.prod(self.shape)

    @cached_property
    def edges(self) -> list[Array]:
        """For each axis, the first voxel of every cell, and then the scan's length."""
        pairs = zip(self.scan_shape, self.shape, strict=True)
        return [np.arange(cells + 1) * voxels // cells for voxels, cells in pairs]

    def get_voxel_box(self, cells: Box) -> Box:
        start, stop = (to_index([e[i] for e, i in zip(self.edges, c, strict=True)]) for c in cells)
        return Box(start, stop)

    def get_owned_cells(self, voxels: Box) -> Box:
        """Return the cells whose first voxel is in `voxels`. Each cell has one owning chunk."""
        return Box(self._count_cells_before(voxels.start), self._count_cells_before(voxels.stop))

    def get_overlapping_cells(self, voxels: Box) -> Box:
        first = np.subtract(self._count_cells_before(np.add(voxels.start, 1)), 1)
        return Box(to_index(first), self._count_cells_before(voxels.stop))

    def expand_box(self, cells: Box, margin: int) -> Box:
        return cells.expand(margin, self.shape)

    def get_ids(self, cells: Box) -> Array:
        z, y, x = np.ogrid[cells.slices]
        return np.asarray((z * self.shape[1] + y) * self.shape[2] + x + 1, np.int32)

    def build_edge_table(self, cells: Box, steps: Index = (1, 1, 1)) -> Array:
        """Return the (3, n) edges of `cells`, on a grid of every `steps`-th voxel of the scan."""
        table = np.zeros((3, max(cells.shape) + 1), np.int32)
        for row, edges, start, stop, step in zip(table, self.edges, *cells, steps, strict=True):
            row[: stop - start + 1] = -(-edges[start : stop + 1] // step)
        return table

    def build_index_table(self, cells: Box, steps: Index = (1, 1, 1)) -> Array:
        """Return the (3, n) cell index of each voxel along each axis, relative to `cells`."""
        edges = self.build_edge_table(cells, steps)
        rows = [
            np.repeat(np.arange(count), np.diff(row[: count + 1]))
            for row, count in zip(edges, cells.shape, strict=True)
        ]
        table = np.zeros((3, max(map(len, rows))), np.int32)
        for target, row in zip(table, rows, strict=True):
            target[: len(row)] = row
        return table

    def _count_cells_before(self, voxel: Sequence[int] | Array) -> Index:
        return to_index(
            [int(np.searchsorted(e, v)) for e, v in zip(self.edges, voxel, strict=True)]
        )
