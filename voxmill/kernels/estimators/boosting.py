"""Histogram gradient boosting for two classes, as plain `TreeEnsemble`.

It is scikit-learn's method, and a test compares the two, with three savings:

- A node builds histograms only of its candidate features.
- A tree is fitted to a sample of the rows, drawn in proportion to |gradient| + Hessian.
- A row's gradient and Hessian are fixed-point integers packed into one int64 word, the gradient in
  the upper half, so that one addition accumulates both.
"""

from dataclasses import dataclass, replace
from typing import Annotated

import numpy as np
from msgspec import Meta

from voxmill.kernels.arrays import (
    Array,
)
from voxmill.kernels.estimators.boosting_loops import (
    BIN,
    BIN_COUNT,
    FEATURE,
    GROUP_SIZE,
    LEFT,
    add_tree,
    assign_bins,
    grow_tree,
    sample_rows,
)
from voxmill.kernels.estimators.trees import TreeEnsemble
from voxmill.limits import PositiveFraction, TreeCount
from voxmill.validation import validate_fields

_BINNING_SAMPLE_SIZE = 4096
# A tree is fitted to about this fraction of the rows, and to no fewer than this many.
_SAMPLED_FRACTION, _MIN_SAMPLED_ROWS = 0.2, 4000
_CERTAIN_LOG_ODDS = 10.0


@dataclass(frozen=True)
class Boosting:
    """Parameters of gradient-boosted trees.

    Parameters
    ----------
    trees : int
        Number of boosting iterations, each of which adds one tree.
    learning_rate : float
        Factor on each tree's leaf values.
    feature_share : float
        Fraction of the features that are candidates at each split.
    leaves : int
        Maximum number of leaves in a tree.

    Examples
    --------
    >>> Boosting(trees=50, learning_rate=0.2, feature_share=0.3).leaves
    16
    """

    trees: TreeCount
    learning_rate: Annotated[float, Meta(gt=0, le=10)]
    feature_share: PositiveFraction
    leaves: Annotated[int, Meta(ge=2, le=4_096)] = 16

    def __post_init__(self) -> None:
        validate_fields(self)


def fit_boosted_trees(features: Array, inside: Array, params: Boosting, seed: int) -> TreeEnsemble:
    """Fit exactly `params.trees` trees, whose sum is the log odds of `inside`.

    `features` are read a column at a time, so they are copied unless they are in Fortran order.
    """
    (row_count, feature_count), rng = features.shape, np.random.default_rng(seed)
    if inside.all() or not inside.any():
        values = np.full((1, 1), (1 if inside.any() else -1) * _CERTAIN_LOG_ODDS / params.trees)
        leaf = TreeEnsemble.from_nodes(
            [np.zeros(1)] * 4, np.ones(1, bool), values, np.zeros(feature_count)
        )
        return TreeEnsemble.concatenate([leaf] * params.trees)

    columns = np.ascontiguousarray(features.T, np.float32)
    edges, bins = _compute_edges(columns, rng), np.empty(columns.shape, np.uint8)
    assign_bins(columns, edges, bins)
    baseline = np.log(inside.mean() / (1 - inside.mean()))
    nodes, steps, gains = _fit_binned(
        bins, inside, np.full(row_count, baseline, np.float32), params, rng
    )
    return _convert_trees(nodes, steps + baseline / params.trees, gains, edges)


def _compute_edges(columns: Array, rng: np.random.Generator) -> Array:
    """For each feature, thresholds at quantiles of a sample, halfway to the next larger value."""
    sample = columns.take(np.sort(rng.permutation(columns.shape[1])[:_BINNING_SAMPLE_SIZE]), axis=1)
    sample.sort(axis=1)
    below = sample[:, np.arange(1, BIN_COUNT) * sample.shape[1] // BIN_COUNT]
    indices = [row.searchsorted(values, "right") for row, values in zip(sample, below, strict=True)]
    above = np.take_along_axis(sample, np.minimum(indices, sample.shape[1] - 1), axis=1)
    return np.ascontiguousarray(below / 2 + above / 2)


def _fit_binned(
    bins: Array, inside: Array, log_odds: Array, params: Boosting, rng: np.random.Generator
) -> tuple[Array, Array, Array]:
    """The node table, leaf values and split gains, each with leading axes (tree, node).

    `log_odds` holds each row's initial prediction, and is updated after each tree.
    """
    (feature_count, row_count), capacity = bins.shape, 2 * params.leaves - 1
    budget = max(_SAMPLED_FRACTION * row_count, _MIN_SAMPLED_ROWS)
    candidate_count = int(np.clip(np.ceil(params.feature_share * feature_count), 1, feature_count))
    nodes = np.zeros((params.trees, capacity, 5), np.int32)
    steps, gains = np.zeros(nodes.shape[:2], np.float32), np.zeros(nodes.shape[:2])
    targets, probabilities = inside.astype(np.float32), np.empty(row_count, np.float32)
    rows, words = np.empty((2, row_count), np.int32), np.empty((2, row_count), np.int64)
    histograms, sums = np.empty(GROUP_SIZE * BIN_COUNT, np.int64), np.empty((2, capacity), np.int64)
    permutation, unit = np.arange(feature_count, dtype=np.int32), np.empty(1)
    for tree, tree_steps, tree_gains in zip(nodes, steps, gains, strict=True):
        np.tanh(np.multiply(log_odds, 0.5, out=probabilities), out=probabilities)
        sample_rows(probabilities, targets, budget, rng.random(), rows, words, tree, sums, unit)
        uniforms = rng.random((capacity, candidate_count), np.float32)
        grow_tree(
            bins,
            uniforms,
            permutation,
            rows,
            words,
            histograms,
            unit,
            tree,
            sums,
            tree_gains,
        )
        add_tree(bins, tree, sums[0], unit, params.learning_rate, tree_steps, rows[0], log_odds)
    return nodes, steps, gains


def _convert_trees(nodes: Array, values: Array, gains: Array, edges: Array) -> TreeEnsemble:
    """Convert all trees in one call, as if they were one tree with several roots."""
    last_left = nodes[:, :, LEFT].max(axis=1)
    sizes = np.where(last_left > 0, last_left + 2, 1)
    roots = (np.cumsum(sizes) - sizes).astype(np.int32)
    is_used = np.arange(nodes.shape[1]) < sizes[:, None]
    features, split_bins, left = nodes[is_used][:, [FEATURE, BIN, LEFT]].T
    is_leaf, left = left == 0, left + roots.repeat(sizes)
    splits = features, edges[features, split_bins], left, left + 1
    feature_gains = np.bincount(features, gains[is_used] * ~is_leaf, len(edges))
    return replace(
        TreeEnsemble.from_nodes(splits, is_leaf, values[is_used, None], feature_gains), roots=roots
    )
