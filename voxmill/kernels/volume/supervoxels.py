"""SLIC supervoxels, as steps that give the same labels on chunks as on a whole scan."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from types import ModuleType
from typing import Annotated, NamedTuple

import numpy as np
from msgspec import Meta

from voxmill.errors import ParameterError
from voxmill.kernels.arrays import Array, Int1D, get_array_module, upload_constant
from voxmill.kernels.backends.dispatch import kernel
from voxmill.kernels.loops import GLOBAL_INDEX, GRID_SIZE, get_segment_length
from voxmill.kernels.volume import slic
from voxmill.kernels.volume.boxes import Box, BoxReader, Index, to_index, validate_volume
from voxmill.kernels.volume.cells import CellGrid
from voxmill.kernels.volume.connectivity import BlockTables, enforce_connectivity
from voxmill.kernels.volume.downsampling import split_into_slabs
from voxmill.kernels.volume.slic_centres import average_centres, sum_centres
from voxmill.kernels.volume.smoothing import compute_smoothing_halo, smooth_volume
from voxmill.limits import IterationCount, WidthMm
from voxmill.validation import validate_fields

# The centres are fitted on every few voxels, keeping at least this many along a cell's side.
_MIN_SAMPLES_PER_SIDE = 3


@dataclass(frozen=True)
class Slic:
    """Parameters of SLIC supervoxels.

    The distance from a voxel to a centre is sqrt((mm / `size_mm`)² + (ΔHU / `compactness_hu`)²).

    Parameters
    ----------
    size_mm : float
        Approximate side of a supervoxel, in mm.
    compactness_hu : float
        Intensity difference that weighs as much as a distance of `size_mm`, in HU. Larger values
        give more compact supervoxels.
    window_hu : tuple of 2 floats
        Range to which intensities are clipped, in HU.
    smoothing_mm : float
        Sigma of the Gaussian filter applied after clipping, in mm. 0 disables it.
    iterations : int
        Number of updates of the centres.

    Examples
    --------
    >>> Slic(size_mm=10).iterations
    5
    """

    size_mm: WidthMm = 7.5
    compactness_hu: Annotated[float, Meta(ge=0.001, le=1e6)] = 100.0
    window_hu: tuple[float, float] = (-1000.0, 1000.0)
    smoothing_mm: Annotated[float, Meta(ge=0, le=50)] = 1.0
    iterations: IterationCount = 5

    def __post_init__(self) -> None:
        validate_fields(self)
        low, high = self.window_hu
        if not -(2**15) <= low < high < 2**15:
            raise ParameterError(f"window_hu must rise within ±32767, got {self.window_hu}")


class CentreSums(NamedTuple):
    """One chunk's partial sums of the positions and values of the centres in `cells`."""

    cells: Box
    table: Array


@dataclass(frozen=True)
class ChunkedSlic:
    """The steps of SLIC on one scan.

    Each chunk calls `sample_voxels` on the cells that it owns, and then `refine_centres` once per
    iteration, with the sums that it and its neighbours returned in the previous one. `label_box`
    computes the final ids of any box of voxels.
    """

    cells: CellGrid
    params: Slic

    @classmethod
    def from_scan(
        cls, shape: Sequence[int], spacing_mm: Sequence[float], params: Slic
    ) -> "ChunkedSlic":
        return cls(CellGrid.from_scan(shape, spacing_mm, params.size_mm), params)

    @property
    def sample_steps(self) -> Index:
        min_cell_shape = np.floor_divide(self.cells.scan_shape, self.cells.shape)
        return to_index(np.maximum(min_cell_shape // _MIN_SAMPLES_PER_SIDE, 1))

    def get_refine_dependencies(self, owned: Box) -> Box:
        """Return the cells whose owners' sums `refine_centres` needs."""
        return self.cells.expand_box(owned, 2)

    def get_label_dependencies(self, voxels: Box) -> Box:
        """Return the cells whose owners' sums `label_box` needs."""
        return self.cells.expand_box(self.cells.get_overlapping_cells(voxels), 4)

    def sample_voxels(self, read: BoxReader, owned: Box) -> Array:
        voxels, steps = self.cells.get_voxel_box(owned), self.sample_steps
        # Samples are chosen by their index in the whole scan.
        start = to_index(
            [-(-a // step) * step for a, step in zip(voxels.start, steps, strict=True)]
        )
        return self._read_smoothed(read, Box(start, voxels.stop), steps)

    def refine_centres(self, sample: Array, owned: Box, sums: Sequence[CentreSums]) -> CentreSums:
        """Run one iteration. In the first, `sums` is empty and each cell keeps its own voxels."""
        xp = get_array_module(sample)
        tables, padded = self._upload_tables(xp, owned, self.sample_steps), _pad_cell_box(owned)
        steps = upload_constant(xp, np.array(self.sample_steps, np.int32))
        labels = self._assign_labels(
            sample, tables, steps, self._compute_centres(owned, sums) if sums else None
        )
        table = xp.zeros((padded.size, 5), np.uint64)
        segment = get_segment_length(sample, sample.shape[2])
        sum_centres(sample, labels, tables.edges, steps, segment, table)
        return CentreSums(padded, table.reshape(*padded.shape, 5))

    def label_box(self, read: BoxReader, voxels: Box, sums: Sequence[CentreSums]) -> Array:
        """Return the supervoxel ids of the box `voxels`."""
        block = self.cells.expand_box(self.cells.get_overlapping_cells(voxels), 2)
        input_box = self.cells.get_voxel_box(block)
        values = self._read_smoothed(read, input_box, (1, 1, 1))
        return self._label_smoothed(values, block, voxels, sums)

    def label_volume(self, read: BoxReader, max_voxels: int | None = None) -> Array:
        """Run all steps on the whole scan. Temporary arrays cover slabs of about `max_voxels`."""
        cells, voxels = Box.from_shape(self.cells.shape), Box.from_shape(self.cells.scan_shape)
        slabs = list(split_into_slabs(voxels, max_voxels or voxels.size))
        owned_boxes = [owned for owned in map(self.cells.get_owned_cells, slabs) if owned.size]
        samples = [self.sample_voxels(read, owned) for owned in owned_boxes]
        sums: list[CentreSums] = []
        for _ in range(self.params.iterations):
            sums = [
                self.refine_centres(*pair, sums) for pair in zip(samples, owned_boxes, strict=True)
            ]
        if len(slabs) == 1 and self.sample_steps == (1, 1, 1):
            return self._label_smoothed(samples[0], cells, voxels, sums)
        del samples
        if len(slabs) == 1:
            return self.label_box(read, voxels, sums)
        labels: Array = get_array_module(sums[0].table).empty(voxels.shape, np.int32)
        for slab in slabs:
            labels[slab.slices] = self.label_box(read, slab, sums)
        return labels

    def _label_smoothed(
        self, values: Array, block: Box, voxels: Box, sums: Sequence[CentreSums]
    ) -> Array:
        xp = get_array_module(values)
        tables, centres = (
            self._upload_tables(xp, block, (1, 1, 1)),
            self._compute_centres(block, sums),
        )
        labels = self._assign_labels(
            values, tables, upload_constant(xp, np.ones(3, np.int32)), centres
        )
        intensities = xp.ascontiguousarray(centres[..., slic.VALUE]).ravel()
        enforce_connectivity(labels, values, tables, intensities, self.params.compactness_hu / 2)
        result: Array = xp.ascontiguousarray(
            labels[voxels.get_relative_slices(self.cells.get_voxel_box(block))]
        )
        _map_labels(xp.asarray(self.cells.get_ids(_pad_cell_box(block)).ravel()), result.ravel())
        return result

    def _read_smoothed(self, read: BoxReader, voxels: Box, steps: Index) -> Array:
        sigma, spacing = self.params.smoothing_mm, self.cells.spacing_mm
        input_box = voxels.expand(compute_smoothing_halo(sigma, spacing), self.cells.scan_shape)
        raw = read(input_box)
        xp = get_array_module(raw)
        clamped = xp.empty(raw.shape, np.float32)
        xp.clip(raw, *map(np.float32, self.params.window_hu), out=clamped)
        return smooth_volume(
            clamped, sigma, spacing, voxels.translate(np.negative(input_box.start)), steps
        )

    def _upload_tables(self, xp: ModuleType, block: Box, steps: Index) -> BlockTables:
        edges, cell_indices = (
            self.cells.build_edge_table(block, steps),
            self.cells.build_index_table(block, steps),
        )
        tables = edges, cell_indices, np.array(block.shape, np.int32)
        return BlockTables(*(upload_constant(xp, table) for table in tables))

    def _compute_centres(self, block: Box, sums: Sequence[CentreSums]) -> Array:
        padded = _pad_cell_box(block)
        xp = get_array_module(*(part.table for part in sums))
        if [part.cells for part in sums] == [padded]:
            total = sums[0].table
        else:
            total = xp.zeros((*padded.shape, 5), np.uint64)
            for part in sums:
                intersection = padded.intersect(part.cells)
                if intersection.size:
                    total[intersection.get_relative_slices(padded)] += part.table[
                        intersection.get_relative_slices(part.cells)
                    ]
        centres: Array = xp.empty((*padded.shape, 4), np.float32)
        average_centres(total.reshape(-1, 5), centres.reshape(-1, 4))
        return centres

    def _assign_labels(
        self, values: Array, tables: BlockTables, steps: Array, centres: Array | None
    ) -> Array:
        """Without `centres`, each voxel gets the label of its cell."""
        xp, (edges, cell_indices, cells) = get_array_module(values), tables
        labels: Array = xp.empty(values.shape, np.int32)
        if centres is None or xp is np:
            slic.label_by_cell(cell_indices, cells, labels)
        if centres is None:
            return labels
        _, height, width, _ = centres.shape
        dz, dy, dx = np.mgrid[-1:2, -1:2, -1:2]
        shifts = upload_constant(xp, ((dz * height + dy) * width + dx).ravel().astype(np.int32))
        weights = upload_constant(xp, self._compute_weights().astype(np.float32))
        centres = centres.reshape(-1, 4)
        if xp is np:
            size = math.prod(np.diff(edges).max(axis=1).tolist()) + slic.VECTOR
            scratch = np.zeros((4, size), np.float32), np.zeros(size, np.int32)
            slic.assign_by_cell(
                values, edges, steps, centres, cells, weights, shifts, *scratch, labels
            )
        else:
            contested = xp.zeros(len(centres), np.int32)
            slic.mark_contested_cells(values, edges, cell_indices, cells, centres, contested)
            slic.assign_by_voxel(
                values,
                edges,
                cell_indices,
                steps,
                centres,
                cells,
                weights,
                shifts,
                contested,
                labels,
            )
        return labels

    def _compute_weights(self) -> Array:
        """Return the weights of squared steps in z, y, x and HU that keep distances below 2**31."""
        hu_per_mm = self.params.compactness_hu / self.params.size_mm
        weights = np.array([*np.multiply(self.cells.spacing_mm, hu_per_mm), 1]) ** 2
        three_cells = 3 * np.ceil(np.divide(self.cells.scan_shape, self.cells.shape))
        low, high = self.params.window_hu
        return np.asarray(
            weights * 2**31 / (weights @ np.array([*three_cells, high - low + 1]) ** 2)
        )


def _pad_cell_box(cells: Box) -> Box:
    return Box(to_index(np.subtract(cells.start, 1)), to_index(np.add(cells.stop, 1)))


@kernel
def _map_labels(lookup: Int1D, labels: Int1D) -> None:
    for voxel in range(GLOBAL_INDEX, labels.shape[0], GRID_SIZE):
        labels[voxel] = lookup[np.uintp(labels[voxel])]


def supervoxels(volume: Array, spacing_mm: Sequence[float], params: Slic | None = None) -> Array:
    """Partition a volume into SLIC supervoxels.

    Parameters
    ----------
    volume : (z, y, x) NumPy or CuPy array
        Finite intensities, in HU.
    spacing_mm : sequence of 3 floats
        Voxel spacing (z, y, x), in mm.
    params : Slic, optional
        Supervoxel size, compactness and preprocessing.

    Returns
    -------
    (z, y, x) int32 array
        Consecutive ids from 1, on the device of `volume`. Each supervoxel is 6-connected.

    Examples
    --------
    >>> int(supervoxels(np.zeros((10, 30, 30)), (3.0, 1.0, 1.0), Slic(size_mm=10)).max())
    27
    """
    scan = validate_volume(volume)
    steps = ChunkedSlic.from_scan(scan.shape, spacing_mm, params or Slic())
    return steps.label_volume(lambda box: scan[box.slices])
