"""3D Gabor texture features: statistics of the filter responses in each region."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Literal

import numpy as np
from msgspec import Meta

from voxmill.errors import ParameterError
from voxmill.kernels.arrays import Array, get_array_module
from voxmill.kernels.volume.boxes import (
    Box,
    Index,
    Spacing,
    to_index,
    validate_spacing,
    validate_volume,
)
from voxmill.kernels.volume.gabor_filters import (
    LatticeFilters,
    compute_moduli,
    compute_responses,
    design_filters,
    sample_lattice,
)
from voxmill.kernels.volume.label_runs import LabelBounds, find_runs
from voxmill.kernels.volume.polyhedra import face_axes
from voxmill.kernels.volume.region_moments import (
    RegionMoments,
    compute_interpolation_halo,
    find_enclosing_nodes,
)
from voxmill.limits import Count, Positive, WavelengthsMm
from voxmill.validation import validate, validate_fields

_SOLIDS = {3: "cube", 6: "dodecahedron", 10: "icosahedron"}
# Responses are computed for one slab of the finest lattice at a time. A thin slab fits its labels
# closely, and a thick one repeats less work at its ends.
_CPU_SLAB_NODES = 1 << 19
_CPU_SLAB_PLANES = 16
# On a GPU, a slab's scratch is limited by both the device's memory and the volume's size.
_GPU_SCRATCH_FRACTION = 0.1
_GPU_SCRATCH_BYTES_PER_VOXEL = 20
# Two complex passes, the moduli and their sharpened copy.
_SCRATCH_BYTES_PER_CHANNEL = 24
# The kernels index a slab's voxels, and the up to 16 channels of its nodes, with int32.
_MAX_SLAB_NODES = 1 << 25
_MAX_SLAB_VOXELS = (1 << 31) - 1


@dataclass(frozen=True)
class Gabor:
    """Parameters of a 3D Gabor filter bank, with one filter for each wavelength and direction.

    Parameters
    ----------
    wavelengths_mm : tuple of float
        Distinct wavelengths, in mm.
    directions : {3, 6, 10}
        Number of directions: the face axes of a cube, dodecahedron or icosahedron.
    sigma_wavelengths : float
        Sigma of the Gaussian envelope, as a multiple of the wavelength.
    radius_sigmas : float
        Radius at which the envelope is truncated, as a multiple of its sigma.
    lattice_mm : float
        Maximum step of the lattice on which the filters run, in mm. The step is also at most a
        quarter of the wavelength. A value below the voxel size keeps the full resolution.

    Examples
    --------
    >>> len(Gabor(wavelengths_mm=(6, 12), directions=3).names())
    12
    """

    wavelengths_mm: WavelengthsMm = (6.0, 12.0, 24.0)
    directions: Literal[3, 6, 10] = 6
    sigma_wavelengths: Annotated[float, Meta(ge=0.01, le=10)] = 0.5
    radius_sigmas: Annotated[float, Meta(ge=0.1, le=10)] = 3.0
    lattice_mm: Annotated[float, Meta(ge=0.001, le=500)] = 4.0

    def __post_init__(self) -> None:
        validate_fields(self)
        if len(set(self.wavelengths_mm)) < len(self.wavelengths_mm):
            raise ParameterError(f"wavelengths_mm must be distinct, got {self.wavelengths_mm}")
        # 6 and 6.0 would give different store keys.
        object.__setattr__(self, "wavelengths_mm", tuple(map(float, self.wavelengths_mm)))

    def unit_vectors(self) -> Array:
        """Return the filter directions, as (directions, 3) unit vectors (z, y, x)."""
        return face_axes(_SOLIDS[self.directions])

    def names(self) -> list[str]:
        """Return the column names, in the order of the output of `gabor`.

        Examples
        --------
        >>> Gabor().names()[:2]
        ['gabor_6mm_dir0_mean', 'gabor_6mm_dir0_variance']
        """
        directions = range(len(self.unit_vectors()))
        columns = itertools.product(self.wavelengths_mm, directions, ("mean", "variance"))
        return [f"gabor_{length:g}mm_dir{index}_{moment}" for length, index, moment in columns]

    def reach(self, spacing_mm: Sequence[float]) -> Index:
        """Return the halo (z, y, x) in voxels on which a region's features depend.

        Parameters
        ----------
        spacing_mm : sequence of 3 floats
            Voxel spacing (z, y, x), in mm.

        Examples
        --------
        >>> Gabor(wavelengths_mm=(6,)).reach((3.0, 1.0, 1.0))
        (3, 9, 9)
        """
        bank = _design_bank(self, validate_spacing(spacing_mm))
        return to_index(
            np.max([f.halo + compute_interpolation_halo(f.steps) for f in bank], axis=0)
        )


def _design_wavelength(
    params: Gabor, spacing: Spacing, wavelength_mm: float, directions: Array, steps: Index
) -> LatticeFilters:
    sigma_mm = params.sigma_wavelengths * wavelength_mm
    radius_mm = params.radius_sigmas * sigma_mm
    vectors = tuple(map(tuple, directions))
    return design_filters(spacing, wavelength_mm, sigma_mm, radius_mm, vectors, steps)


def _design_bank(params: Gabor, spacing: Spacing) -> list[LatticeFilters]:
    bank = []
    for wavelength_mm in params.wavelengths_mm:
        # A narrow envelope passes shorter waves too, and needs a finer lattice.
        step_mm = min(wavelength_mm * min(1, 2 * params.sigma_wavelengths) / 4, params.lattice_mm)
        steps = np.maximum(step_mm / np.array(spacing), 1)
        bank.append(
            _design_wavelength(
                params, spacing, wavelength_mm, params.unit_vectors(), to_index(steps)
            )
        )
    return bank


def _validate_labels(labels: Array, volume: Array, count: int) -> Array:
    validate(count, Literal[0] | Count, "region_count")
    if labels.shape != volume.shape or labels.dtype.kind not in "iu":
        raise ParameterError(
            f"expected integer labels of shape {volume.shape}, got {labels.dtype} {labels.shape}"
        )
    minimum, maximum = int(labels.min()), int(labels.max())
    if minimum < -1 or maximum >= count:
        raise ParameterError(f"expected labels from -1 to {count - 1}, got {minimum} to {maximum}")
    converted: Array = get_array_module(volume).ascontiguousarray(labels, dtype=np.int32)
    return converted


def _choose_slab_depth(volume: Array, filters: LatticeFilters, plane_nodes: int) -> int:
    """Return the number of planes of `plane_nodes` nodes to filter at a time on this device."""
    xp = get_array_module(volume)
    if xp is np:
        return max(1, min(_CPU_SLAB_PLANES, _CPU_SLAB_NODES // plane_nodes))
    _, total_bytes = xp.cuda.runtime.memGetInfo()
    budget = min(
        int(total_bytes * _GPU_SCRATCH_FRACTION), volume.size * _GPU_SCRATCH_BYTES_PER_VOXEL
    )
    node_count = min(budget // (_SCRATCH_BYTES_PER_CHANNEL * len(filters.means)), _MAX_SLAB_NODES)
    return max(1, node_count // plane_nodes)


def gabor(
    volume: Array,
    spacing_mm: Sequence[float],
    labels: Array,
    count: int,
    params: Gabor = Gabor(),
    origin: Sequence[int] = (0, 0, 0),
) -> Array:
    """Compute the mean and variance of each Gabor filter's modulus in each region.

    The edge voxels are repeated outside the volume.

    Parameters
    ----------
    volume : (z, y, x) NumPy or CuPy array
        Finite intensities, in any unit.
    spacing_mm : sequence of 3 floats
        Voxel spacing (z, y, x), in mm.
    labels : (z, y, x) integer array
        Each voxel's region, from 0 to `count - 1`, or -1 to ignore the voxel.
    count : int
        Number of regions.
    params : Gabor
        The filter bank.
    origin : sequence of 3 ints
        For a block of a scan, the index of its first voxel in the scan.

    Returns
    -------
    (count, len(params.names())) float32 array
        In the unit of `volume` and its square. Constant and empty regions give zeros.

    Examples
    --------
    >>> wave = np.fromfunction(lambda z, y, x: 100 * np.cos(2 * np.pi * x / 6), (8, 8, 40))
    >>> labels = np.full(wave.shape, -1)
    >>> labels[:, :, 15:25] = 0
    >>> bank = Gabor(wavelengths_mm=(6,), directions=3)
    >>> row = gabor(wave, (1, 1, 1), labels, 1, bank)[0]
    >>> bank.names()[row.argmax()], round(row.max())
    ('gabor_6mm_dir2_mean', 50)
    """
    volume = validate_volume(volume)
    labels = _validate_labels(labels, volume, count)
    if np.shape(origin) != (3,):
        raise ParameterError(f"expected an origin of three indices (z, y, x), got {origin!r}")
    bank = [
        filters.to_device_of(volume)
        for filters in _design_bank(params, validate_spacing(spacing_mm))
    ]
    out: Array = get_array_module(volume).zeros(
        (count, len(bank), bank[0].directions, 2), np.float32
    )
    for index, moments in enumerate(_sum_moments(volume, labels, count, bank, to_index(origin))):
        moments.write_statistics(out, index)
    return out.reshape(count, len(params.names()))


def _sum_moments(
    volume: Array, labels: Array, count: int, bank: list[LatticeFilters], origin: Index
) -> list[RegionMoments]:
    """Return the moments for each wavelength in `bank`, or [] if no voxel has a label."""
    bounds = LabelBounds(labels)
    labelled_box = bounds.get_box(0, len(labels))
    if not labelled_box.size:
        return []
    lattices = [
        find_enclosing_nodes(labelled_box.translate(origin), filters.steps) for filters in bank
    ]
    samples = [sample_lattice(volume, *pair, origin) for pair in zip(bank, lattices, strict=True)]
    moments = [RegionMoments(volume, count, len(filters.means)) for filters in bank]
    finest = min((filters.steps for filters in bank), key=math.prod)
    plane_nodes = math.prod(find_enclosing_nodes(labelled_box, finest).shape[1:])
    max_depth = _MAX_SLAB_VOXELS // math.prod(labelled_box.shape[1:])
    depth = min(finest[0] * _choose_slab_depth(volume, bank[0], plane_nodes), max_depth)
    for z in range(labelled_box.start[0], labelled_box.stop[0], depth):
        box = bounds.get_box(z, z + depth)
        if not box.size:
            continue
        runs = find_runs(labels[box.slices], count)
        voxels = box.translate(origin)
        for filters, lattice, sampled, sums in zip(bank, lattices, samples, moments, strict=True):
            nodes = find_enclosing_nodes(voxels, filters.steps).translate(
                np.negative(lattice.start)
            )
            sums.add(compute_moduli(sampled, filters, nodes), filters.steps, voxels, runs)
    return moments


def gabor_response(
    volume: Array,
    spacing_mm: Sequence[float],
    wavelength_mm: float,
    direction: Sequence[float],
    params: Gabor = Gabor(),
) -> Array:
    """Convolve a volume with one Gabor filter, at full resolution.

    Parameters
    ----------
    volume : (z, y, x) NumPy or CuPy array
        Finite intensities, in any unit.
    spacing_mm : sequence of 3 floats
        Voxel spacing (z, y, x), in mm.
    wavelength_mm : float
        Wavelength of the filter, in mm.
    direction : sequence of 3 floats
        Direction (z, y, x) of the wave, of any non-zero length.
    params : Gabor
        Only `sigma_wavelengths` and `radius_sigmas` are used.

    Returns
    -------
    (z, y, x) complex64 array
        The response, in the unit of `volume`.

    Examples
    --------
    >>> wave = np.fromfunction(lambda z, y, x: 100 * np.cos(2 * np.pi * x / 6), (4, 4, 40))
    >>> round(abs(gabor_response(wave, (1, 1, 1), 6, (0, 0, 1))[2, 2, 20]))
    50
    """
    volume = validate_volume(volume)
    validate(wavelength_mm, Positive, "wavelength_mm")
    if np.shape(direction) != (3,) or not 0 < np.linalg.norm(direction) < np.inf:
        raise ParameterError(f"expected a direction (z, y, x) other than zero, got {direction!r}")
    unit = np.array([direction]) / np.linalg.norm(direction)
    spacing = validate_spacing(spacing_mm)
    filters = _design_wavelength(params, spacing, wavelength_mm, unit, (1, 1, 1)).to_device_of(
        volume
    )
    samples = sample_lattice(volume, filters, Box.from_shape(volume.shape), (0, 0, 0))
    out: Array = get_array_module(volume).empty(volume.shape, np.complex64)
    on_cpu = get_array_module(volume) is np
    depth = 1 if on_cpu else _choose_slab_depth(volume, filters, volume[0].size)
    for z in range(0, len(volume), depth):
        nodes = Box((z, 0, 0), (min(z + depth, len(volume)), volume.shape[1], volume.shape[2]))
        responses = compute_responses(samples, filters, nodes)
        out[z : z + depth].real = responses[..., 0] - filters.means[0] * responses[..., 1]
        out[z : z + depth].imag = responses[..., len(filters.means)]
    return out
