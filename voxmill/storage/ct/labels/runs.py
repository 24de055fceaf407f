"""Run-length encoded structures, and their rasterization into one label map.

The memory of runs is proportional to a structure's surface, so a hundred masks can be read in
sequence and then ranked by size.
"""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from voxmill.storage.ct.geometry import Box, Grid, resample_nearest
from voxmill.storage.ct.images.volume import Volume

Runs = NDArray[np.int64]
"""(runs, 2): start and stop indices in a flattened array. Ascending, and each in one plane."""

NO_RUNS: Runs = np.zeros((0, 2), np.int64)


@dataclass(frozen=True, eq=False)
class Structure:
    name: str
    grid: Grid
    runs: Runs

    @property
    def volume_mm3(self) -> float:
        voxel_mm3 = abs(np.linalg.det(self.grid.affine[:3, :3]))
        return float(np.diff(self.runs).sum() * np.float32(voxel_mm3))


def encode_plane(plane: NDArray[Any]) -> tuple[Runs, NDArray[Any]]:
    """Return the runs of equal non-zero values, and the value of each."""
    flat = plane.reshape(-1)
    edges = np.concatenate([[0], np.flatnonzero(flat[1:] != flat[:-1]) + 1, [flat.size]])
    values = flat[edges[:-1]]
    # NaN, which some tools write for the background, fails both comparisons.
    is_foreground = (values > 0) | (values < 0)
    return np.column_stack([edges[:-1], edges[1:]])[is_foreground], values[is_foreground]


def encode_slabs(slabs: Iterable[NDArray[Any]]) -> tuple[Runs, NDArray[Any]]:
    """Like `encode_plane`, for the consecutive `slabs` of a volume."""
    runs, values = [NO_RUNS], [np.zeros(0, np.uint8)]
    for index, plane in enumerate(itertools.chain.from_iterable(slabs)):
        # Most planes of a mask are empty, and this is the fastest test.
        if np.ascontiguousarray(plane).view(np.uint8).max():
            encoded = encode_plane(plane)
            runs.append(encoded[0] + index * plane.size)
            values.append(encoded[1])
    return np.concatenate(runs), np.concatenate(values)


def merge_runs(include: Sequence[Runs], exclude: Sequence[Runs] = ()) -> Runs:
    """Return the union of `include` less the union of `exclude`. Inputs may overlap."""
    included, excluded = (np.concatenate([NO_RUNS, *parts]) for parts in (include, exclude))
    edges = np.unique(np.concatenate([included, excluded]))

    def count_covering(runs: Runs) -> NDArray[np.intp]:
        started, stopped = (np.searchsorted(np.sort(ends), edges, "right") for ends in runs.T)
        return np.asarray(started - stopped)

    is_inside = (count_covering(included) > 0) & (count_covering(excluded) == 0)
    return np.asarray(edges[np.diff(is_inside, prepend=False)].reshape(-1, 2))


def fill_runs(flat: NDArray[Any], runs: Runs, value: int) -> None:
    lengths = runs[:, 1] - runs[:, 0]
    offsets = np.repeat(runs[:, 0] - (np.cumsum(lengths) - lengths), lengths)
    flat[offsets + np.arange(len(offsets))] = value


@dataclass(frozen=True)
class RasterizedVolume(Volume):
    """Structures as one label map. Where they overlap, the later one wins."""

    structures: Sequence[Structure]
    ids: Sequence[int]

    def _read_slabs(self, edges: Sequence[int]) -> Iterator[NDArray[Any]]:
        by_grid = defaultdict(list)
        for rank, structure in enumerate(self.structures, 1):
            by_grid[structure.grid].append((rank, structure.runs))
        ids = np.array([0, *self.ids], self.dtype)
        for start, stop in itertools.pairwise(edges):
            box = (slice(start, stop), slice(None), slice(None))
            ranks = np.zeros((stop - start, *self.grid.shape[1:]), np.min_scalar_type(len(ids)))
            for grid, ranked in by_grid.items():
                read = partial(_rasterize_box, grid, ranked, ranks.dtype)
                np.maximum(ranks, resample_nearest(read, grid, self.grid, box), out=ranks)
            yield ids[ranks]


def _rasterize_box(
    grid: Grid, ranked: Sequence[tuple[int, Runs]], dtype: np.dtype[Any], box: Box
) -> NDArray[Any]:
    slab = np.zeros((box[0].stop - box[0].start, *grid.shape[1:]), dtype)
    ends = np.multiply([box[0].start, box[0].stop], grid.shape[1] * grid.shape[2])
    for rank, runs in ranked:
        first, last = np.searchsorted(runs[:, 0], ends)
        fill_runs(slab.reshape(-1), runs[first:last] - ends[0], rank)
    return slab[:, box[1], box[2]]
