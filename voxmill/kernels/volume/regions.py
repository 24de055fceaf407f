"""Position and histogram of each region of a volume.

Regions are int32, numbered from 0, with -1 for voxels that belong to none. All sums are integers,
so a region gives the same bits in any block that contains it.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from voxmill.errors import ParameterError
from voxmill.kernels.arrays import (
    Array,
    get_array_module,
    upload_constant,
)
from voxmill.kernels.loops import (
    get_segment_length,
)
from voxmill.kernels.volume.boxes import Box, Index, validate_spacing, validate_volume
from voxmill.kernels.volume.regions_loops import (
    FIXED_ONE,
    MAX_INTENSITY,
    add_class_counts,
    finalise_histograms,
    finalise_positions,
    sum_positions,
    sum_values,
)

_MAX_SEGMENT_LENGTH = 4096


@dataclass(frozen=True)
class Position:
    """The position features of a region: its centroid in mm, and its volume in mm³.

    The centroid is relative to the centre of the scan. This family has no parameters.

    Examples
    --------
    >>> Position().names()
    ['superior_mm', 'posterior_mm', 'left_mm', 'volume_mm3']
    """

    def names(self) -> list[str]:
        """Return the column names, in the order of the output of `position`."""
        return ["superior_mm", "posterior_mm", "left_mm", "volume_mm3"]


@dataclass(frozen=True)
class Histogram:
    """Parameters of a region's intensity features: mean, variance, extrema and a histogram.

    Parameters
    ----------
    edges_hu : tuple of int
        Increasing bin edges, in HU. The first and last bins are unbounded. The default edges are
        densest in the soft-tissue range.

    Examples
    --------
    >>> Histogram(edges_hu=(0, 100)).names()[4:]
    ['share_below_0_hu', 'share_from_0_hu', 'share_from_100_hu']
    """

    edges_hu: tuple[int, ...] = (
        *(-950, -800, -500, -200, -120, -60, -20),
        *(10, 30, 50, 70, 100, 150, 250, 400, 700, 1200),
    )

    def __post_init__(self) -> None:
        edges = list(self.edges_hu)
        if not 0 < len(edges) < 256 or edges != sorted(set(map(int, edges))):
            raise ParameterError(f"edges_hu must be 1 to 255 rising whole numbers, got {edges}")

    def names(self) -> list[str]:
        """Return the column names, in the order of the output of `histogram`."""
        bin_columns = [f"share_below_{self.edges_hu[0]}_hu"]
        bin_columns += [f"share_from_{edge}_hu" for edge in self.edges_hu]
        return ["mean_hu", "variance_hu2", "minimum_hu", "maximum_hu", *bin_columns]


def position(
    regions: Array,
    count: int,
    spacing_mm: Sequence[float],
    origin: Index = (0, 0, 0),
    scan_shape: Sequence[int] | None = None,
) -> Array:
    """Compute the centroid and the volume of each region.

    Parameters
    ----------
    regions : (z, y, x) integer NumPy or CuPy array
        Each voxel's region, from 0 to `count - 1`, or -1 to ignore the voxel.
    count : int
        Number of regions.
    spacing_mm : sequence of 3 floats
        Voxel spacing (z, y, x), in mm.
    origin : tuple of 3 ints
        For a block of a scan, the index of its first voxel in the scan.
    scan_shape : sequence of 3 ints, optional
        For a block of a scan, the shape of the scan.

    Returns
    -------
    (count, 4) float32 array
        The centroid (z, y, x) in mm from the centre of the scan, and the volume in mm³. Empty
        regions give zeros.

    Examples
    --------
    >>> position(np.zeros((2, 3, 4), np.int32), 1, (1.0, 1.0, 0.5)).tolist()
    [[0.0, 0.0, 0.0, 12.0]]
    """
    return compute_positions(
        _validate_regions(regions, count), count, spacing_mm, origin, scan_shape
    )


def compute_positions(
    regions: Array,
    count: int,
    spacing_mm: Sequence[float],
    origin: Index = (0, 0, 0),
    scan_shape: Sequence[int] | None = None,
) -> Array:
    """`position` without validation, which would cost a pass and a GPU synchronisation."""
    xp = get_array_module(regions)
    sums = xp.zeros((count, 4), np.uint64)
    segment = get_segment_length(regions, regions.shape[2])
    sum_positions(regions, upload_constant(xp, np.array(origin, np.int32)), segment, sums)
    middle = (np.array(scan_shape or regions.shape) - 1) / 2
    geometry = upload_constant(xp, np.array([middle, validate_spacing(spacing_mm)]))
    features: Array = xp.empty((count, 4), np.float32)
    finalise_positions(sums, geometry, features)
    return features


def histogram(volume: Array, regions: Array, count: int, params: Histogram | None = None) -> Array:
    """Compute the intensity statistics and the histogram of each region.

    Parameters
    ----------
    volume : (z, y, x) NumPy or CuPy array
        Finite intensities, in HU.
    regions : (z, y, x) integer array
        Each voxel's region, from 0 to `count - 1`, or -1 to ignore the voxel.
    count : int
        Number of regions.
    params : Histogram, optional
        The bin edges.

    Returns
    -------
    (count, len(params.names())) float32 array
        The mean (HU), variance (HU²), minimum and maximum (HU), and the fraction of voxels in each
        bin. Empty regions give zeros.

    Examples
    --------
    >>> volume = np.array([[[0, 10, 50]]])
    >>> histogram(volume, np.zeros((1, 1, 3), np.int32), 1, Histogram((20,)))[0, [0, 2, 3]].tolist()
    [20.0, 0.0, 50.0]
    """
    volume = validate_volume(volume)
    if regions.shape != volume.shape:
        raise ParameterError(f"expected regions of shape {volume.shape}, got {regions.shape}")
    return compute_histograms(volume, _validate_regions(regions, count), count, params)


def compute_histograms(
    volume: Array, regions: Array, count: int, params: Histogram | None = None
) -> Array:
    """`histogram` without validation, for a contiguous, finite float32 volume and int32 regions."""
    xp = get_array_module(volume)
    edges = (params or Histogram()).edges_hu
    bin_lookup = np.searchsorted(edges, np.arange(edges[0] - 1, edges[-1] + 1), side="right")
    sums = xp.zeros((count, 2), np.uint64)
    minima = xp.full((count, 2), MAX_INTENSITY * FIXED_ONE, np.int32)
    bins = xp.zeros((count, len(edges) + 1), np.int32)
    flat = regions.ravel()
    bin_table = upload_constant(xp, bin_lookup.astype(np.uint8))
    segment = get_segment_length(volume, _MAX_SEGMENT_LENGTH)
    sum_values(volume.ravel(), flat, bin_table, edges[0] - 1, segment, sums, minima, bins)
    features: Array = xp.empty((count, 4 + bins.shape[1]), np.float32)
    finalise_histograms(sums, minima, bins, features)
    return features


def count_class_voxels(regions: Array, count: int, classes: Array, class_count: int) -> Array:
    """Return the int32 (count, class_count) number of voxels of each class in each region."""
    xp = get_array_module(regions)
    table: Array = xp.zeros((count, class_count), np.int32)
    add_class_counts(
        _validate_regions(regions, count).ravel(),
        _validate_regions(classes, class_count).ravel(),
        table,
    )
    return table


def compute_extents(classes: Array, origin: Index = (0, 0, 0)) -> dict[int, tuple[int, Box]]:
    """Return the voxel count and the bounding box of each non-zero class in `classes`."""
    from scipy.ndimage import find_objects

    return {
        class_id: (
            int(np.count_nonzero(classes[slices] == class_id)),
            Box.from_slices(slices).translate(origin),
        )
        for class_id, slices in enumerate(find_objects(classes), 1)
        if slices
    }


def _validate_regions(regions: Array, count: int) -> Array:
    if regions.dtype.kind not in "iu" or regions.ndim != 3:
        raise ParameterError(f"expected 3D integer regions, got {regions.ndim}D {regions.dtype}")
    if (maximum := int(regions.max())) >= count:
        raise ParameterError(f"expected region indices below {count}, got {maximum}")
    converted: Array = get_array_module(regions).ascontiguousarray(regions, dtype=np.int32)
    return converted
