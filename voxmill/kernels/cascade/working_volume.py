"""A scan's body on the working grid, with its supervoxels: the input of every stage."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace
from types import ModuleType
from typing import NamedTuple, Self

import numpy as np

from voxmill.kernels.arrays import (
    Array,
    Double2D,
    Float2D,
    Int1D,
    Int2D,
    Long1D,
    get_array_module,
    to_host,
    upload_constant,
)
from voxmill.kernels.backends.dispatch import kernel
from voxmill.kernels.cascade.dataset_statistics import DatasetStatistics
from voxmill.kernels.cascade.packing import Packing
from voxmill.kernels.loops import GLOBAL_INDEX, GRID_SIZE
from voxmill.kernels.volume.body import TISSUE_HU, compute_body_mask
from voxmill.kernels.volume.boxes import Box, BoxReader, Index, to_index, validate_volume
from voxmill.kernels.volume.cells import CellGrid
from voxmill.kernels.volume.downsampling import average_blocks, sample_blocks
from voxmill.kernels.volume.regions import compute_histograms, compute_positions
from voxmill.kernels.volume.supervoxels import ChunkedSlic, Slic

# The working volume holds this much air around the body.
_MARGIN_CELLS = 2
_ON_DEVICE = ("image", "regions", "cells", "centres_mm", "centre_voxels", "histograms")
_INDICES = ("start", "block", "cell_shape")


class Supervoxels(NamedTuple):
    """The supervoxels of a whole volume. The tables have a row for each cell."""

    cells: CellGrid
    read_ids: BoxReader
    positions: Array
    histograms: Array


@dataclass(frozen=True)
class WorkingVolume:
    image: Array
    """Float32 HU on the working grid."""
    spacing_mm: Array
    start: Index
    """The scan's voxel at which the first working voxel begins."""
    block: Index
    """The scan's voxels in one working voxel."""
    sections: Array
    """On the host, for each slice: the body's centre (y, x) in mm, and the root of its area."""
    cell_shape: Index
    """The shape of the bounding box of the body's cells."""
    regions: Array
    """For each working voxel, its supervoxel's flat index in that box, or -1 outside the body."""
    cells: Array
    """(n,): those indices for the supervoxels of the body, in ascending order."""
    centres_mm: Array
    """(3, n)"""
    centre_voxels: Array
    """(3, n): the working voxels that are nearest to the centres."""
    histograms: Array
    """(n, features)"""

    @property
    def xp(self) -> ModuleType:
        return get_array_module(self.image)

    def to_device(self, xp: ModuleType) -> Self:
        return replace(self, **{name: xp.asarray(getattr(self, name)) for name in _ON_DEVICE})

    def to_arrays(self) -> dict[str, Array]:
        return {
            field.name: np.asarray(to_host(getattr(self, field.name))) for field in fields(self)
        }

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, Array]) -> Self:
        working = cls(**{field.name: arrays[field.name] for field in fields(cls)})  # type: ignore[arg-type]
        return replace(working, **{name: to_index(arrays[name]) for name in _INDICES})  # type: ignore[arg-type]

    def get_scan_box(self, scan_shape: Sequence[int]) -> Box:
        """The scan's voxels that the working volume covers."""
        extent = Box.from_shape(np.multiply(self.image.shape, self.block).tolist())
        return extent.translate(self.start).intersect(Box.from_shape(scan_shape))


def build_working_volume(
    read: BoxReader,
    shape: Sequence[int],
    spacing_mm: Sequence[float],
    statistics: DatasetStatistics,
    slic: Slic,
    max_voxels: int,
) -> WorkingVolume:
    """The working volume of a scan in HU, which is read in slabs of about `max_voxels`."""
    block, voxels = statistics.get_block(spacing_mm), Box.from_shape(shape)
    if not statistics.supervoxels_on_working_grid:
        volume = validate_volume(read(voxels))
        supervoxels = _compute_supervoxels(volume, spacing_mm, slic, max_voxels)
        return assemble_working_volume(
            lambda box: volume[box.slices], supervoxels, block, volume.size
        )
    means = validate_volume(average_blocks(read, voxels, block, max_voxels))
    working_mm = np.multiply(spacing_mm, block)
    tissue = _find_bounds(means, TISSUE_HU) or Box.from_shape((1, 1, 1))
    crop = tissue.expand(np.ceil(_MARGIN_CELLS * slic.size_mm / working_mm), means.shape)
    image = get_array_module(means).ascontiguousarray(means[crop.slices])
    del means
    supervoxels = _compute_supervoxels(image, working_mm.tolist(), slic, max_voxels)
    working = assemble_working_volume(
        lambda box: image[box.slices], supervoxels, (1, 1, 1), image.size
    )
    return replace(working, start=to_index(np.add(working.start, crop.start) * block), block=block)


def assemble_working_volume(
    read: BoxReader, supervoxels: Supervoxels, block: Index, max_voxels: int
) -> WorkingVolume:
    """Crop a volume and its supervoxels to the body, and reduce both by `block`."""
    xp, cells = get_array_module(supervoxels.histograms), supervoxels.cells
    body = compute_body_mask(supervoxels.histograms[:, 0].reshape(cells.shape))
    occupied = _find_bounds(body.astype(np.float32), 0) or Box.from_shape((1, 1, 1))
    voxels, spacing_mm = (
        cells.get_voxel_box(cells.expand_box(occupied, _MARGIN_CELLS)),
        np.multiply(cells.spacing_mm, block),
    )

    selected = xp.flatnonzero(body)
    geometry = [
        cells.spacing_mm,
        (np.array(cells.scan_shape) - 1) / 2,
        voxels.start,
        block,
        spacing_mm,
    ]
    region_lookup = xp.full(cells.count + 1, -1, np.int32)
    body_cells = xp.empty(len(selected), np.int32)
    centres_mm = xp.empty((3, len(selected)), np.float32)
    centre_voxels = xp.empty((3, len(selected)), np.int32)
    _locate_supervoxels(
        selected,
        supervoxels.positions,
        xp.asarray(np.array([cells.shape, occupied.start, occupied.shape], np.int32)),
        upload_constant(xp, np.array(geometry, np.float64)),
        *(region_lookup, body_cells, centres_mm, centre_voxels),
    )
    regions = region_lookup.take(sample_blocks(supervoxels.read_ids, voxels, block, max_voxels))
    return WorkingVolume(
        average_blocks(read, voxels, block, max_voxels),
        spacing_mm,
        voxels.start,
        block,
        _measure_sections(regions, spacing_mm),
        occupied.shape,
        regions,
        body_cells,
        centres_mm,
        centre_voxels,
        supervoxels.histograms.take(selected, 0),
    )


def _compute_supervoxels(
    volume: Array, spacing_mm: Sequence[float], slic: Slic, max_voxels: int
) -> Supervoxels:
    steps = ChunkedSlic.from_scan(volume.shape, spacing_mm, slic)
    ids, count = steps.label_volume(lambda box: volume[box.slices], max_voxels), steps.cells.count
    # Ids start at 1.
    positions, histograms = (
        compute_positions(ids, count + 1, spacing_mm),
        compute_histograms(volume, ids, count + 1),
    )
    return Supervoxels(steps.cells, lambda box: ids[box.slices], positions[1:], histograms[1:])


def _find_bounds(volume: Array, threshold: float) -> Box | None:
    packing = Packing(get_array_module(volume), [Box.from_shape(volume.shape)])
    return packing.find_bounds(volume.ravel(), np.array([threshold]))[0]


def _measure_sections(regions: Array, spacing_mm: Array) -> Array:
    packing = Packing(get_array_module(regions), [Box.from_shape(regions.shape)])
    sums = packing.measure_slices((regions >= 0).astype(np.float32).ravel())
    counts = np.maximum(sums[:, 1:2], 1)
    return np.hstack(
        [sums[:, 2:] / counts * spacing_mm[1:], np.sqrt(counts * spacing_mm[1:].prod())]
    )


@kernel
def _locate_supervoxels(
    selected: Long1D,
    positions: Float2D,
    shapes: Int2D,
    geometry: Double2D,
    region_lookup: Int1D,
    cells: Int1D,
    centres_mm: Float2D,
    centre_voxels: Int2D,
) -> None:
    """The rows of `shapes` are the cell grid's shape, and the start and shape of the body's cells.

    `geometry` has the volume's spacing and middle, and the working grid's start, block and spacing.
    """
    for i in range(GLOBAL_INDEX, selected.shape[0], GRID_SIZE):
        cell = np.int32(selected[i])
        z = cell // (shapes[0, 1] * shapes[0, 2]) - shapes[1, 0]
        y = cell // shapes[0, 2] % shapes[0, 1] - shapes[1, 1]
        x = cell % shapes[0, 2] - shapes[1, 2]
        cells[i] = (z * shapes[2, 1] + y) * shapes[2, 2] + x
        region_lookup[cell + 1] = cells[i]
        for axis in range(3):
            voxel = np.float64(positions[cell, axis]) / geometry[0, axis] + geometry[1, axis]
            working = (voxel - geometry[2, axis] + np.float64(0.5)) / geometry[3, axis]
            centres_mm[axis, i] = np.float32((working - np.float64(0.5)) * geometry[4, axis])
            nearest = np.rint(np.float64(centres_mm[axis, i]) / geometry[4, axis])
            centre_voxels[axis, i] = np.int32(nearest)
