"""Overlap and surface-distance metrics of binary masks."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from voxmill.kernels.arrays import Array


class MaskMetrics(NamedTuple):
    dice: float
    hausdorff_95_mm: float
    surface_dice: float


def compare_masks(
    first: Array, second: Array, spacing_mm: Sequence[float], tolerance_mm: float
) -> MaskMetrics:
    """Compare two boolean masks. Metrics that are undefined for an empty mask are NaN.

    A mask's surface is its voxels with a 6-neighbour outside it. The Hausdorff distance is the
    larger of the two directed 95th percentiles. Surface Dice is the fraction of both surfaces
    within `tolerance_mm` of the other.
    """
    from scipy.spatial import KDTree

    sizes = np.count_nonzero(first), np.count_nonzero(second)
    if not all(sizes):
        empty_score = 0.0 if any(sizes) else math.nan
        return MaskMetrics(empty_score, math.nan, empty_score)
    a, b = (np.argwhere(_extract_surface(mask)) * spacing_mm for mask in (first, second))
    distances = [
        KDTree(target, balanced_tree=False).query(source)[0] for source, target in ((a, b), (b, a))
    ]
    return MaskMetrics(
        float(2 * np.count_nonzero(first & second) / sum(sizes)),
        float(max(np.percentile(directed, 95) for directed in distances)),
        float(np.mean(np.concatenate(distances) <= tolerance_mm + 1e-6)),
    )


def compute_region_dice(overlaps: Array, region_classes: Array) -> Array:
    """Return each class's Dice when region `i` is assigned `region_classes[i]`.

    `overlaps` is the (regions, classes) result of `regions.count_class_voxels`.
    """
    class_count = overlaps.shape[1]
    intersections = np.bincount(
        region_classes, overlaps[np.arange(len(region_classes)), region_classes], class_count
    )
    sizes = np.bincount(region_classes, overlaps.sum(axis=1), class_count) + overlaps.sum(axis=0)
    return np.asarray(
        np.divide(2 * intersections, sizes, out=np.full(class_count, math.nan), where=sizes > 0)
    )


def compute_nanmean(values: Sequence[float]) -> float:
    defined = [value for value in values if not math.isnan(value)]
    return sum(defined) / len(defined) if defined else math.nan


def _extract_surface(mask: Array) -> Array:
    padded = np.pad(mask, 1)
    inner = mask.copy()
    for axis in range(3):
        for shifted in (slice(None, -2), slice(2, None)):
            inner &= padded[
                *(shifted if other_axis == axis else slice(1, -1) for other_axis in range(3))
            ]
    return np.asarray(mask & ~inner)
