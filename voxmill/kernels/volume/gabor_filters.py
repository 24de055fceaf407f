"""Separable Gabor filters: all the directions of one wavelength at once, one to a channel.

A filter is `envelope * (wave - mean)`. Both terms are products over the axes, so each takes
three short passes. The second term is the same for all directions but for a factor, and gets one
channel of its own, after the directions. The channel count is a power of two, so that a kernel
finds the channel of a flat index with a mask.
"""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from voxmill.kernels.arrays import Array, get_array_module
from voxmill.kernels.backends.simd import SIMD_WIDTH, allocate_aligned
from voxmill.kernels.volume import gabor_loops
from voxmill.kernels.volume.boxes import Box, Index, Spacing, to_index
from voxmill.kernels.volume.smoothing import compute_gaussian_taps, smooth_volume

# The sigma, in lattice steps, of the smoothing that keeps fine detail from aliasing.
_ANTIALIAS_STEPS = 0.7
_GPU_BLOCK_SIZE = 256


class LatticeFilters(NamedTuple):
    """Filters on a lattice that has a node at every `steps` voxels."""

    steps: Index
    # For each axis, [offset from 0 up, real then imaginary channels]. Negative offsets conjugate.
    taps: tuple[Array, ...]
    # For each channel, the multiple of the envelope's channel that makes its mean zero.
    means: Array
    directions: int

    @property
    def radii(self) -> Index:
        return to_index([len(taps) - 1 for taps in self.taps])

    @property
    def halo(self) -> Index:
        """The radius, in voxels, within which the response at a node depends on the volume."""
        smoothing = [len(_compute_antialias_taps(step)) // 2 for step in self.steps]
        return to_index(np.multiply(self.radii, self.steps) + smoothing)

    def to_device_of(self, volume: Array) -> "LatticeFilters":
        """Copy the filters to the device of `volume`."""
        xp = get_array_module(volume)
        return self._replace(taps=tuple(map(xp.asarray, self.taps)), means=xp.asarray(self.means))


def _get_antialias_sigma(step: int) -> float:
    return _ANTIALIAS_STEPS * step if step > 1 else 0.0


def _compute_antialias_taps(step: int) -> Array:
    return compute_gaussian_taps(_get_antialias_sigma(step))


def _fit_lattice_taps(taps: Array, step: int) -> Array:
    """Fit taps at every `step` voxels that, after the antialias filter, best approximate `taps`."""
    if step == 1:
        return taps
    smoothing = _compute_antialias_taps(step)
    radius = len(taps) // 2
    nodes = max(1, radius // step)
    half = max(radius, nodes * step + len(smoothing) // 2)
    basis = np.zeros((2 * half + 1, 2 * nodes + 1))
    for node in range(2 * nodes + 1):
        first = half + (node - nodes) * step - len(smoothing) // 2
        basis[first : first + len(smoothing), node] = smoothing
    padded = np.pad(taps, ((half - radius, half - radius), (0, 0)))
    return np.asarray(np.linalg.solve(basis.T @ basis, basis.T @ padded))


@functools.lru_cache(maxsize=64)
def design_filters(
    spacing: Spacing,
    wavelength_mm: float,
    sigma_mm: float,
    radius_mm: float,
    directions: tuple[tuple[float, ...], ...],
    steps: Index,
) -> LatticeFilters:
    """Filters for unit `directions` (z, y, x), with an envelope that sums to 1."""
    count = len(directions)
    waves = np.zeros((max(SIMD_WIDTH, 1 << count.bit_length()), 3))
    waves[:count] = 2 * np.pi / wavelength_mm * np.array(directions)
    halves, gains = [], np.ones(len(waves))
    for axis, step_mm in enumerate(spacing):
        radius = math.ceil(radius_mm / step_mm)
        offsets_mm = np.arange(-radius, radius + 1)[:, None] * step_mm
        envelope = np.exp(-0.5 * (offsets_mm / sigma_mm) ** 2)
        taps = envelope / envelope.sum() * np.exp(1j * offsets_mm * waves[:, axis])
        taps = _fit_lattice_taps(taps, steps[axis])
        gains *= taps.sum(axis=0).real
        half = taps[len(taps) // 2 :]
        halves.append(np.hstack([half.real, half.imag]).astype(np.float32))
    return LatticeFilters(steps, tuple(halves), (gains / gains[count]).astype(np.float32), count)


def sample_lattice(volume: Array, filters: LatticeFilters, nodes: Box, origin: Index) -> Array:
    """The antialiased volume at `nodes` and within the filters' radii of them.

    Node 0 is the scan's voxel 0, and the volume starts at the scan's voxel `origin`.
    """
    first = np.subtract(nodes.start, filters.radii) * filters.steps - origin
    last = (np.add(nodes.stop, filters.radii) - 1) * filters.steps - origin
    sigmas = map(_get_antialias_sigma, filters.steps)
    per_sigma = [1 / sigma if sigma else math.inf for sigma in sigmas]
    return smooth_volume(
        volume, 1, per_sigma, Box(to_index(first), to_index(last + 1)), filters.steps
    )


def compute_responses(samples: Array, filters: LatticeFilters, nodes: Box) -> Array:
    """Responses (z, y, x, real then imaginary channels), before their means are subtracted.

    `nodes` are counted from the first node of `sample_lattice`.
    """
    radius_z, radius_y, radius_x = filters.radii
    (z, y, x), (depth, height, width) = nodes.start, nodes.shape
    node_floats = 2 * len(filters.means)
    pitch = (width + 2 * radius_x) * node_floats
    filter_real: Callable[..., None] = gabor_loops.filter_real
    filter_complex: Callable[..., None] = gabor_loops.filter_complex
    along_z = allocate_aligned(samples, (depth, height + 2 * radius_y, pitch))
    along_y = allocate_aligned(samples, (depth, height, pitch))
    if get_array_module(samples) is not np:
        row_count = depth * along_z.shape[1]
        filter_real = gabor_loops.filter_real_by_node.with_grid(row_count, _GPU_BLOCK_SIZE)
        filter_complex = gabor_loops.filter_complex_by_node.with_grid(
            depth * height, _GPU_BLOCK_SIZE
        )
    filter_real(samples, z + radius_z, y, x, filters.taps[0], along_z)
    filter_complex(along_z.reshape(depth, -1), pitch, pitch, filters.taps[1], along_y)
    out = along_z.ravel()[: nodes.size * node_floats].reshape(depth, height, -1)
    filter_complex(along_y.reshape(depth, -1), pitch, node_floats, filters.taps[2], out)
    return out.reshape(depth, height, width, node_floats)


def compute_moduli(samples: Array, filters: LatticeFilters, nodes: Box) -> Array:
    """The zero-mean filters' moduli (z, y, x, channel), at `nodes` as in `compute_responses`."""
    out = allocate_aligned(samples, (*nodes.shape, len(filters.means)))
    depth, height, _ = nodes.shape
    # The CPU takes one plane at a time through all passes, while it is in cache.
    batch_depth = 1 if get_array_module(samples) is np else depth
    row_count = batch_depth * height
    batch = Box.from_shape((batch_depth, *nodes.shape[1:])).translate(nodes.start)
    for z in range(0, depth, batch_depth):
        responses = compute_responses(samples, filters, batch.translate((z, 0, 0)))
        gabor_loops.compute_zero_mean_moduli.with_grid(row_count, _GPU_BLOCK_SIZE)(
            responses.reshape(row_count, -1),
            filters.means,
            filters.directions,
            out[z : z + batch_depth].reshape(row_count, -1),
        )
    return out
