"""3D HOG (Kläser, Marszałek and Schmid 2008): mean gradients of boxes vote for faces of a solid."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from voxmill.errors import ParameterError
from voxmill.kernels.arrays import Array, get_array_module
from voxmill.kernels.backends.simd import SIMD_WIDTH, allocate_aligned, round_up_to_simd_width
from voxmill.kernels.volume import hog_gpu_loops, hog_loops
from voxmill.kernels.volume.boxes import Index, Spacing, to_index, validate_spacing
from voxmill.kernels.volume.descriptors import (
    choose_block_size,
    crop_around_points,
    list_column_names,
    normalise_rows,
)
from voxmill.kernels.volume.hog_loops import SUB_BLOCK_FLOATS
from voxmill.kernels.volume.integral import FIXED_ONE, compute_integral_volume
from voxmill.kernels.volume.polyhedra import face_axes
from voxmill.limits import CellCount, Positive, WidthMm
from voxmill.validation import validate_fields

# The cosine between neighbouring faces: a gradient along one normal votes for that face alone.
_THRESHOLDS = {"icosahedron": math.sqrt(5) / 3, "dodecahedron": 1 / math.sqrt(5)}
# Scratch for one batch of points on the CPU, which fits in a core's L2 cache.
_CPU_BATCH_BYTES = 3 << 17


@dataclass(frozen=True)
class Hog:
    """Parameters of the 3D HOG descriptor: a cubic window of `cells`³ orientation histograms.

    Parameters
    ----------
    size_mm : float
        Side of the cubic window, in mm.
    cells : int
        Number of cells along each axis of the window.
    sub_blocks : int
        Number of sub-blocks along each axis of a cell. Each contributes one mean gradient.
    solid : {"icosahedron", "dodecahedron"}
        The polyhedron whose face normals are the orientation bins: 20 or 12.
    half_orientation : bool
        Merge the bins of opposite faces.
    clip : float
        Upper limit on each value after the first normalisation to unit length.

    Examples
    --------
    >>> Hog(solid="dodecahedron", half_orientation=True).bins
    6
    """

    size_mm: WidthMm = 30.0
    cells: CellCount = 2
    sub_blocks: CellCount = 3
    solid: Literal["icosahedron", "dodecahedron"] = "icosahedron"
    half_orientation: bool = False
    clip: Positive = 0.25

    def __post_init__(self) -> None:
        validate_fields(self)

    @property
    def bins(self) -> int:
        """The number of orientation bins in each cell."""
        return len(face_axes(self.solid)) * (1 if self.half_orientation else 2)

    def names(self) -> list[str]:
        """Return the column names, in the order of the output of `hog`.

        Examples
        --------
        >>> Hog().names()[:2]
        ['hog_z0y0x0_face0', 'hog_z0y0x0_face1']
        """
        return list_column_names("hog", self.cells, [f"face{face}" for face in range(self.bins)])

    def reach(self, spacing_mm: Sequence[float]) -> Index:
        """Return the halo (z, y, x) in voxels on which a point's descriptor depends.

        Parameters
        ----------
        spacing_mm : sequence of 3 floats
            Voxel spacing (z, y, x), in mm.

        Examples
        --------
        >>> Hog(size_mm=30).reach((3.0, 1.0, 1.0))
        (5, 15, 15)
        """
        edges = _compute_edges(self, validate_spacing(spacing_mm))
        return to_index([np.abs(axis_values).max() for axis_values in edges])


def _compute_edges(params: Hog, spacing: Spacing) -> list[Array]:
    """For each axis, the offsets from a point at which sub-blocks begin and end.

    An axis too coarse for all the sub-blocks has fewer, and a cell is at least one voxel wide.
    """
    edges = []
    for step in spacing:
        cell = max(params.size_mm / params.cells / step, 1)
        sub_block_count = min(params.sub_blocks, int(cell))
        positions = (
            np.arange(params.cells * sub_block_count + 1) - params.cells * sub_block_count / 2
        )
        edges.append(np.floor(positions * (cell / sub_block_count) + 0.5).astype(np.int32))
    return edges


def _list_sub_blocks(edges: list[Array], spacing: Spacing, cells: int) -> tuple[Array, Array]:
    """Each sub-block's index along each axis, and the factor from its sum to a gradient per mm.

    Both have the axes (volume axis, cell, sub-block of the cell).
    """
    widths = [np.diff(axis_values) for axis_values in edges]
    sub_block_counts = np.array([len(axis_values) // cells for axis_values in widths])
    first = np.indices((cells,) * 3).reshape(3, -1, 1) * sub_block_counts[:, None, None]
    sub_blocks = first + np.indices(sub_block_counts.tolist()).reshape(3, 1, -1)
    voxel_counts = math.prod(
        axis_values[i] for axis_values, i in zip(widths, sub_blocks, strict=True)
    )
    scales = 1 / (FIXED_ONE * np.reshape(spacing, (3, 1, 1)) * voxel_counts)
    return sub_blocks.astype(np.int32), scales.astype(np.float32)


def _interleave_cells(sub_blocks: Array, scales: Array) -> tuple[Array, Array]:
    """The CPU's layout: the offset of each sub-block (z, y, x) in a point's row, and its scales."""
    _, cell_count, per_cell = sub_blocks.shape
    group, lane = np.divmod(np.arange(cell_count)[:, None], SIMD_WIDTH)
    offsets = (group * per_cell + np.arange(per_cell)) * SUB_BLOCK_FLOATS + lane
    slots = np.empty(sub_blocks.max(axis=(1, 2)) + 1, np.int32)
    slots[tuple(sub_blocks)] = offsets
    shape = round_up_to_simd_width(cell_count) // SIMD_WIDTH, per_cell * SUB_BLOCK_FLOATS
    interleaved = np.zeros(shape, np.float32)
    for axis, scale in enumerate(scales):
        interleaved.flat[offsets + axis * SIMD_WIDTH] = scale
    return slots, interleaved


def _compute_corners(edges: list[Array], shape: Sequence[int], integral: Array) -> list[Array]:
    """For each axis and index, the edges' offsets in `integral`, clamped to the volume."""
    plane, row, _ = strides = [stride // integral.itemsize for stride in integral.strides]
    z, y, x = (
        np.clip(np.arange(length, dtype=np.int64)[:, None] + axis_values, 0, length) * stride
        for axis_values, length, stride in zip(edges, shape, strides, strict=True)
    )
    return [z, y, np.add.outer(x, (0, plane, row)).reshape(len(x), -1)]


def _require_in_range(volume: Array, edges: list[Array]) -> None:
    widths = sorted(int(np.diff(axis_values).max()) for axis_values in edges)
    limit = 2.0**62 / FIXED_ONE / (widths[1] * widths[2])
    max_magnitude = max(float(volume.max()), -float(volume.min()))
    if max_magnitude >= limit:
        raise ParameterError(
            f"expected intensities within ±{limit:.3g} for this sub-block size, "
            f"got {max_magnitude:.3g}"
        )


def hog(volume: Array, spacing_mm: Sequence[float], points: Array, params: Hog = Hog()) -> Array:
    """Compute the 3D HOG descriptor of the window around each point.

    Differences at the border repeat the edge voxel, and voxels outside have no gradient.

    Parameters
    ----------
    volume : (z, y, x) NumPy or CuPy array
        Finite intensities, in any unit.
    spacing_mm : sequence of 3 floats
        Voxel spacing (z, y, x), in mm.
    points : (n, 3) integer array
        Voxel indices (z, y, x) of the window centres.
    params : Hog
        Window size, cell count, bins and normalisation.

    Returns
    -------
    (n, len(params.names())) float32 array
        Rows of unit length, on the device of `volume`. A constant window gives zeros.

    Examples
    --------
    >>> ramp = np.fromfunction(lambda z, y, x: z + y + x, (40, 40, 40))
    >>> rows = hog(ramp, (1, 1, 1), np.array([[20, 20, 20]]))
    >>> rows.shape, Hog().names()[rows.argmax()]
    ((1, 160), 'hog_z0y0x0_face0')
    """
    spacing = validate_spacing(spacing_mm)
    volume, points = crop_around_points(volume, points, params.reach(spacing))
    xp = get_array_module(volume)
    edges = _compute_edges(params, spacing)
    _require_in_range(volume, edges)
    integral = compute_integral_volume(volume)
    corners = [xp.asarray(table) for table in _compute_corners(edges, volume.shape, integral)]
    sub_blocks, scales = _list_sub_blocks(edges, spacing, params.cells)
    out: Array = xp.empty((len(points), params.cells**3 * params.bins), np.float32)
    describe = _describe_on_cpu if xp is np else _describe_on_gpu
    describe(integral.ravel(), points, corners, sub_blocks, scales, params, out)
    return out


def _describe_on_cpu(
    integral: Array,
    points: Array,
    corners: list[Array],
    sub_blocks: Array,
    scales: Array,
    params: Hog,
    out: Array,
) -> None:
    slots, scales = _interleave_cells(sub_blocks, scales)
    normals, threshold = face_axes(params.solid).astype(np.float32), _THRESHOLDS[params.solid]
    batch_size = max(1, min(len(points), _CPU_BATCH_BYTES // scales.nbytes))
    sums = allocate_aligned(out, (batch_size, *scales.shape))
    sums[:] = 0
    flat_sums = sums.reshape(batch_size, -1)
    votes = allocate_aligned(out, (2 * len(normals) * SIMD_WIDTH,))
    by_cell = out.reshape(len(points), params.cells**3, params.bins)
    corners_z, corners_y, corners_x = corners
    for start in range(0, len(points), batch_size):
        batch = slice(start, start + batch_size)
        hog_loops.sum_sub_blocks(
            integral, points[batch], corners_z, corners_y, corners_x, slots, flat_sums
        )
        hog_loops.compute_histograms(sums, scales, normals, threshold, votes, by_cell[batch])
        normalise_rows(out[batch], params.clip)


def _describe_on_gpu(
    integral: Array,
    points: Array,
    corners: list[Array],
    sub_blocks: Array,
    scales: Array,
    params: Hog,
    out: Array,
) -> None:
    xp = get_array_module(out)
    corners_z, corners_y, corners_x = corners
    block_size = choose_block_size(sub_blocks[0].size, hog_gpu_loops.MAX_BLOCK_SIZE)
    hog_gpu_loops.compute_histograms_by_block.with_grid(len(points), block_size)(
        integral,
        points,
        corners_z,
        corners_y,
        corners_x,
        xp.asarray(sub_blocks.reshape(3, -1)),
        xp.asarray(scales.reshape(3, -1)),
        xp.asarray(face_axes(params.solid), np.float32),
        _THRESHOLDS[params.solid],
        params.bins,
        out,
    )
    normalise_rows(out, params.clip)
