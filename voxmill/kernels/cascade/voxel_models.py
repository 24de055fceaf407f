"""An organ's model at a voxel stage: one ensemble, or one each for its outline and its extent.

Organs are contoured slice by slice, and the in-plane outline is more consistent than the first and
last slice. Separate ensembles give the outline cleaner labels and the extent more regularisation.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from voxmill.kernels.arrays import Array
from voxmill.kernels.cascade.model import EXTENT, OUTLINE, VOXEL_STAGES
from voxmill.kernels.estimators.boosting import Boosting, fit_boosted_trees
from voxmill.kernels.estimators.trees import TreeEnsemble

# Noise on the training rows, as a fraction of each feature's deviation. It smooths the fit.
_OUTLINE_NOISE, _EXTENT_NOISE = 0.2, 0.7


class VoxelRows(NamedTuple):
    features: Array
    inside: Array
    slice_has_organ: Array
    """Whether the organ is anywhere in the row's slice."""
    peak: float
    """The organ's highest probability at the previous stage."""


FitFunction = Callable[[Sequence[VoxelRows], Boosting, int], TreeEnsemble]


def fit_organ(parts: Sequence[VoxelRows], params: Boosting, seed: int) -> TreeEnsemble:
    """Fit the log odds that a voxel is in the organ."""
    columns = np.concatenate([rows.features.T for rows in parts], axis=1)
    return fit_boosted_trees(
        columns.T, np.concatenate([rows.inside for rows in parts]), params, seed
    )


def fit_outline(parts: Sequence[VoxelRows], params: Boosting, seed: int) -> TreeEnsemble:
    """Fit the log odds that a voxel is in the organ, given that the organ is in its slice."""
    columns = [rows.features.T.compress(rows.slice_has_organ, axis=1) for rows in parts]
    inside = np.concatenate([rows.inside[rows.slice_has_organ] for rows in parts])
    return fit_boosted_trees(_add_noise(columns, _OUTLINE_NOISE, seed), inside, params, seed)


def fit_extent(parts: Sequence[VoxelRows], params: Boosting, seed: int) -> TreeEnsemble:
    """Fit the log odds that the organ is in a voxel's slice, with fewer and smaller trees."""
    reduced_params = replace(
        params,
        trees=math.ceil(params.trees / 2),
        learning_rate=1.5 * params.learning_rate,
        leaves=max(2, params.leaves // 2),
    )
    columns = [rows.features.T[:, ::2] for rows in parts]
    slice_has_organ = np.concatenate([rows.slice_has_organ[::2] for rows in parts])
    return fit_boosted_trees(
        _add_noise(columns, _EXTENT_NOISE, seed), slice_has_organ, reduced_params, seed
    )


# At each stage, how an organ's ensembles are fitted, by the suffix of their names.
FIT_FUNCTIONS: dict[str, dict[str, FitFunction]] = {
    VOXEL_STAGES[0]: {OUTLINE: fit_organ},
    VOXEL_STAGES[1]: {OUTLINE: fit_outline, EXTENT: fit_extent},
}


def _add_noise(parts: Sequence[Array], fraction: float, seed: int) -> Array:
    """Concatenate (features, rows) `parts`, add Gaussian noise, and return (rows, features)."""
    columns, rng = np.concatenate(parts, axis=1), np.random.default_rng(seed)
    width, count = columns.shape
    low, high = np.quantile(columns[:, :: 1 + count // 2000], [0.16, 0.84], axis=1)
    # Each feature uses a shifted window of one noise vector, which is cheaper than one each.
    noise = rng.standard_normal(count + width, np.float32)
    for first, (column, deviation) in enumerate(zip(columns, (high - low) / 2, strict=True)):
        column += np.float32(fraction * deviation) * noise[first : first + count]
    return columns.T
