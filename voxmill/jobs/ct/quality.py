"""Checks that scans and labels are fit to predict or to learn from."""

from collections.abc import Sequence

import numpy as np

from voxmill.errors import InputError
from voxmill.jobs.ct.chunks import OnGrid
from voxmill.jobs.ct.images import Scan
from voxmill.kernels.arrays import Array
from voxmill.kernels.cascade.dataset_statistics import CaseStatistics
from voxmill.kernels.volume.supervoxels import Slic
from voxmill.limits import check_supervoxel_count


class NotInHuError(InputError):
    """A scan's intensities are on another scale than Hounsfield units."""


def require_hu(scan: Scan) -> Scan:
    """Return `scan` if its air and soft tissue have their values in HU."""
    if not scan.levels.in_hu:
        raise NotInHuError(
            scan.path,
            f"not in HU: air is near {scan.levels.air:.4g} and soft tissue near "
            f"{scan.levels.tissue:.4g}. Convert it, train with --intensity normalise, or "
            "give --intensity hu if it is in HU after all",
        )
    return scan


def require_supervoxel_size(scan: OnGrid, config: Slic) -> None:
    """Refuse a `size_mm` that is too small for the scan's voxels."""
    check_supervoxel_count(scan.path, scan.grid.shape, scan.grid.spacing_mm, config.size_mm)


def find_absences_in_view(
    statistics: Sequence[CaseStatistics], lengths_mm: Sequence[float], class_count: int
) -> Array:
    """Return a mask (case, class) of missing organs that scans of `lengths_mm` along z cover.

    An organ is expected at its mean offset, in the cases that have it, from the organs that this
    case has. It is in view if its mean height around that position fits into the scan.
    """
    centres, heights = np.zeros((2, len(statistics), class_count))
    present = np.zeros(centres.shape)
    for case, case_statistics in enumerate(statistics):
        for organ in case_statistics["organs"]:
            index = case, organ["class"]
            present[index], centres[index], heights[index] = (
                1,
                organ["centre_mm"][0],
                organ["extent_mm"][0],
            )
    # Rows are reference organs, and columns the organs to locate.
    pair_counts = present.T @ present
    offsets = (present.T @ centres - centres.T @ present) / np.maximum(pair_counts, 1)
    is_linked = pair_counts > 0
    reference_counts = present @ is_linked
    expected = (centres @ is_linked + present @ offsets) / np.maximum(reference_counts, 1)
    half_heights = heights.sum(axis=0) / np.maximum(present.sum(axis=0), 1) / 2
    margins = np.minimum(expected, np.array(lengths_mm)[:, None] - expected)
    return np.asarray((present == 0) & (reference_counts > 0) & (margins >= half_heights))
