"""3D SIFT (Scovanner, Ali and Shah 2007): histograms of gradient directions around points."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated

import numpy as np
from msgspec import Meta

from voxmill.errors import ParameterError
from voxmill.kernels.arrays import Array, get_array_module
from voxmill.kernels.backends.simd import SIMD_WIDTH, allocate_aligned, round_up_to_simd_width
from voxmill.kernels.volume import sift_gpu_loops, sift_loops
from voxmill.kernels.volume.boxes import Index, Spacing, to_index, validate_spacing
from voxmill.kernels.volume.descriptors import (
    choose_block_size,
    crop_around_points,
    list_column_names,
    normalise_rows,
)
from voxmill.kernels.volume.sift_loops import AZIMUTHS, BINS, ELEVATIONS
from voxmill.limits import CellCount, Positive, RadiusMm
from voxmill.validation import validate_fields

_ELEVATION_EDGES = np.linspace(-np.pi / 2, np.pi / 2, ELEVATIONS + 1)
_SOLID_ANGLES = np.repeat(2 * np.pi / AZIMUTHS * np.diff(np.sin(_ELEVATION_EDGES)), AZIMUTHS)
# Columns of a rotated window that the CPU samples together.
_MAX_STRIP_WIDTH = 12
_GPU_ROW_BLOCK_SIZE = 128


@dataclass(frozen=True)
class Sift:
    """Parameters of the 3D SIFT descriptor: a cubic window of `cells`³ cells with 32 bins each.

    Parameters
    ----------
    radius_mm : float
        Half the side of the cubic window, in mm.
    cells : int
        Number of cells along each axis of the window.
    sigma_radii : float
        Sigma of the Gaussian weight, as a multiple of `radius_mm`.
    upright : bool
        Keep the window aligned with the volume. If false, rotate it so that its dominant gradient
        direction lies along x.
    clip : float
        Upper limit on each value after the first normalisation to unit length.

    Examples
    --------
    >>> len(Sift(cells=4).names())
    2048
    """

    radius_mm: RadiusMm = 12.0
    cells: CellCount = 2
    sigma_radii: Annotated[float, Meta(ge=0.01, le=1_000)] = 1.0
    upright: bool = True
    clip: Positive = 0.2

    def __post_init__(self) -> None:
        validate_fields(self)

    def names(self) -> list[str]:
        """Return the column names, in the order of the output of `sift`.

        Examples
        --------
        >>> Sift().names()[:2]
        ['sift_z0y0x0_el0az0', 'sift_z0y0x0_el0az1']
        """
        bins = [f"el{e}az{a}" for e in range(ELEVATIONS) for a in range(AZIMUTHS)]
        return list_column_names("sift", self.cells, bins)

    def reach(self, spacing_mm: Sequence[float]) -> Index:
        """Return the halo (z, y, x) in voxels on which a point's descriptor depends.

        Parameters
        ----------
        spacing_mm : sequence of 3 floats
            Voxel spacing (z, y, x), in mm.

        Examples
        --------
        >>> Sift(radius_mm=12).reach((3.0, 1.0, 1.0))
        (5, 13, 13)
        """
        spacing = validate_spacing(spacing_mm)
        half = _compute_half_widths(self, spacing)
        if not self.upright:
            half = np.ceil(np.linalg.norm(half * spacing) / np.array(spacing))
        return to_index(half + 1)


def _compute_half_widths(params: Sift, spacing: Spacing) -> Array:
    """The furthest voxel on each axis that overlaps the window."""
    return np.array([math.ceil(params.radius_mm / step - 0.5) for step in spacing])


def _compute_weights(params: Sift, spacing: Spacing, cells: int) -> tuple[Array, Array]:
    """The weights, which are a product over the axes.

    Returns `spans[axis, cell]`, the first offset from the point and the number of voxels, and
    `weights[axis, cell, voxel]`, the Gaussian times the fraction of the voxel within the cell.
    """
    half = _compute_half_widths(params, spacing)
    edges = np.linspace(-params.radius_mm, params.radius_mm, cells + 1)[:, None]
    spans = np.empty((3, cells, 2), np.int32)
    weights = np.zeros((3, cells, 2 * half.max() + 1), np.float32)
    for axis, step in enumerate(spacing):
        offsets = np.arange(-half[axis], half[axis] + 1)
        fractions = np.diff(np.clip(edges / step, offsets - 0.5, offsets + 0.5), axis=0)
        gaussian = np.exp(-0.5 * (offsets * step / (params.sigma_radii * params.radius_mm)) ** 2)
        for cell, fraction in enumerate(fractions):
            inside = np.flatnonzero(fraction)
            spans[axis, cell] = offsets[inside[0]], len(inside)
            weights[axis, cell, : len(inside)] = (fraction * gaussian)[inside]
    return spans, weights


def _compute_rotations() -> Array:
    """For each bin, the (z, y, x) axes of a window whose x axis passes through the bin's centre."""
    rotations = []
    for elevation in (_ELEVATION_EDGES[1:] + _ELEVATION_EDGES[:-1]) / 2:
        for azimuth in (np.arange(AZIMUTHS) + 0.5) * 2 * np.pi / AZIMUTHS:
            up, radial = np.array([1, 0, 0]), np.array([0, math.sin(azimuth), math.cos(azimuth)])
            x = math.sin(elevation) * up + math.cos(elevation) * radial
            z = math.cos(elevation) * up - math.sin(elevation) * radial
            rotations.append([z, [0, radial[2], -radial[1]], x])
    return np.array(rotations, np.float32)


_ROTATIONS = _compute_rotations()


def _pad_shape(shape: Sequence[int]) -> Index:
    """A shape with odd strides in cache lines, so that a window's rows use all the cache's sets."""
    depth, height, width = shape
    return depth, height | 1, width + (16 - width) % 32


def _repeat_edges(volume: Array) -> Array:
    """The volume from index (1, 1, 1) of a larger array, with each face repeated once."""
    depth, height, width = volume.shape
    padded: Array = get_array_module(volume).empty(
        _pad_shape((depth + 2, height + 2, width + 2)), np.float32
    )
    z, y, x = slice(1, depth + 1), slice(1, height + 1), slice(1, width + 1)
    padded[z, y, x] = volume
    padded[0, y, x], padded[depth + 1, y, x] = volume[0], volume[-1]
    padded[z, 0, x], padded[z, height + 1, x] = volume[:, 0], volume[:, -1]
    padded[z, y, 0], padded[z, y, width + 1] = volume[:, :, 0], volume[:, :, -1]
    return padded


class _Windows:
    """The windows around `points`, in `cells`³ cells, as the kernels' arguments."""

    def __init__(
        self, volume: Array, spacing: Spacing, points: Array, params: Sift, cells: int
    ) -> None:
        self._xp = xp = get_array_module(volume)
        self._volume, self._cells, self._point_count = volume, cells, len(points)
        self._spacing = xp.asarray(spacing, np.float32)
        self._half_widths = _compute_half_widths(params, spacing)
        self._width = 2 * int(self._half_widths[2]) + 1
        spans, weights = _compute_weights(params, spacing, cells)
        self._arguments: tuple[Array, Array, Array, Array, Array] = (
            xp.asarray(volume.shape, np.int32),
            points,
            xp.asarray(spans),
            xp.asarray(weights),
            xp.asarray(1 / _SOLID_ANGLES, np.float32),
        )
        self._block_size = choose_block_size(cells**2 * self._width, sift_gpu_loops.MAX_BLOCK_SIZE)

    def sum_upright(self) -> Array:
        """The histograms before normalisation, of shape (points, cells³ * BINS)."""
        xp, volume = self._xp, self._volume
        bins = xp.empty(_pad_shape(volume.shape), np.uint8)
        magnitudes = xp.empty(bins.shape, np.float32)
        row_count = volume.shape[0] * volume.shape[1]
        bin_gradients = sift_loops.bin_gradients.with_grid(row_count, _GPU_ROW_BLOCK_SIZE)
        bin_gradients(volume, self._spacing, bins, magnitudes)
        out = self._allocate_output()
        if xp is np:
            scratch = self._make_cpu_arguments(self._width, out)
            sift_loops.sum_upright_windows(bins, magnitudes, *self._arguments, *scratch)
        else:
            kernel = sift_gpu_loops.sum_upright_windows_by_block
            launch = kernel.with_grid(self._point_count, self._block_size)
            launch(bins, magnitudes, *self._arguments, out)
        return out

    def sum_rotated(self, peak_bins: Array) -> Array:
        """As `sum_upright`, with each window's x axis along the direction of its peak bin."""
        xp = self._xp
        padded = _repeat_edges(self._volume)
        rotations = xp.asarray(_ROTATIONS)[peak_bins]
        source = padded.ravel(), padded[0].size, padded.shape[2], self._spacing, rotations
        out = self._allocate_output()
        if xp is np:
            strips_mm, strip_width = self._compute_strips()
            strip_count, _, sample_count = strips_mm.shape
            sift_loops.sum_rotated_windows(
                *source,
                *self._arguments,
                strips_mm,
                strip_width,
                np.empty((2, sample_count), np.int32),
                allocate_aligned(out, (4, sample_count)),
                *self._make_cpu_arguments(strip_count * strip_width, out),
            )
        else:
            kernel = sift_gpu_loops.sum_rotated_windows_by_block
            kernel.with_grid(self._point_count, self._block_size)(*source, *self._arguments, out)
        return out

    def _allocate_output(self) -> Array:
        out: Array = self._xp.empty((self._point_count, self._cells**3 * BINS), np.float32)
        return out

    def _compute_strips(self) -> tuple[Array, int]:
        """The y and x in mm of a plane's samples, as [strip, axis, sample], and the strip width.

        The last strip may extend past the window, and each has at least `SIMD_WIDTH` extra samples.
        """
        strip_count = -(-self._width // _MAX_STRIP_WIDTH)
        strip_width = -(-self._width // strip_count)
        _, half_y, half_x = self._half_widths
        sample_count = round_up_to_simd_width((2 * half_y + 1) * strip_width + SIMD_WIDTH)
        y, x = np.divmod(np.arange(sample_count), strip_width)
        offsets = [(y - half_y, x - half_x + strip * strip_width) for strip in range(strip_count)]
        return np.array(offsets, np.float32) * self._spacing[1:, None], strip_width

    def _make_cpu_arguments(self, column_count: int, out: Array) -> tuple[Array, Array]:
        """The scratch for columns, and `out` with an axis for the pairs of z and y cells."""
        columns = allocate_aligned(out, (column_count * BINS,))
        return columns, out.reshape(self._point_count, self._cells**2, self._cells * BINS)


def _require_int32_offsets(shape: Sequence[int], halo: Index) -> None:
    _, height, width = _pad_shape(np.add(shape, 2).tolist())
    voxel_count = min(halo[0], shape[0]) * height * width
    if voxel_count >= 2**31:
        raise ParameterError(
            f"expected fewer than 2**31 voxels in the slices within radius_mm of a rotated "
            f"window's centre, got {voxel_count}. Pass the volume in smaller blocks."
        )


def sift(volume: Array, spacing_mm: Sequence[float], points: Array, params: Sift = Sift()) -> Array:
    """Compute the 3D SIFT descriptor of the window around each point.

    Differences at the border repeat the edge voxel, and voxels outside the volume add nothing.

    Parameters
    ----------
    volume : (z, y, x) NumPy or CuPy array
        Finite intensities, in any unit.
    spacing_mm : sequence of 3 floats
        Voxel spacing (z, y, x), in mm.
    points : (n, 3) integer array
        Voxel indices (z, y, x) of the window centres.
    params : Sift
        Window size, cell count and normalisation.

    Returns
    -------
    (n, len(params.names())) float32 array
        Rows of unit length, on the device of `volume`. A constant window gives zeros.

    Examples
    --------
    >>> ramp = np.fromfunction(lambda z, y, x: z + y + 3 * x, (30, 30, 30))
    >>> rows = sift(ramp, (1, 1, 1), np.array([[15, 15, 15]]))
    >>> rows.shape, Sift().names()[np.flatnonzero(rows)[0]]
    ((1, 256), 'sift_z0y0x0_el2az0')
    """
    spacing = validate_spacing(spacing_mm)
    halo = params.reach(spacing)
    volume, points = crop_around_points(volume, points, halo)
    windows = _Windows(volume, spacing, points, params, params.cells)
    if params.upright:
        out = windows.sum_upright()
    else:
        _require_int32_offsets(volume.shape, halo)
        peak_bins = _Windows(volume, spacing, points, params, 1).sum_upright().argmax(axis=1)
        out = windows.sum_rotated(peak_bins)
    normalise_rows(out, params.clip)
    return out
