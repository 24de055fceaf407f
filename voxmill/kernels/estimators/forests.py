"""Random forests (by scikit-learn) and extra trees, fitted a tree at a time on any worker."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from voxmill.kernels.arrays import Array
from voxmill.kernels.estimators.sampled_extra_trees import ExtraTree, ExtraTreeFitter
from voxmill.kernels.estimators.trees import TreeEnsemble
from voxmill.limits import Count, PositiveFraction, Seed, TreeCount
from voxmill.validation import validate_fields


@dataclass(frozen=True)
class Forest:
    """Parameters of a forest that classifies supervoxels.

    Parameters
    ----------
    trees : int
        Number of trees.
    min_leaf_rows : int
        Minimum number of training rows in a leaf.
    extra_trees : bool
        Fit extremely randomised trees, with random thresholds and no bootstrap, in place of a
        random forest.
    seed : int
        Seed for the random sampling in training.
    feature_share : float, optional
        Fraction of the features that are candidates at each split. By default, the square root of
        the feature count.

    Examples
    --------
    >>> Forest(trees=40, extra_trees=True).min_leaf_rows
    2
    """

    trees: TreeCount = 100
    min_leaf_rows: Count = 2
    extra_trees: bool = False
    seed: Seed = 0
    feature_share: PositiveFraction | None = None

    def __post_init__(self) -> None:
        validate_fields(self)


@dataclass(frozen=True)
class TrainingRows:
    """Training rows. Classes run from 0, which is the background."""

    features: Array
    classes: Array
    weights: Array
    is_annotated: Array
    """(rows, classes): False where the class was not annotated, and may be labelled background."""

    @classmethod
    def concatenate(cls, parts: Sequence[Self]) -> Self:
        # Column by column in memory, because a split reads one feature of many rows.
        shape = (sum(len(part.classes) for part in parts), parts[0].features.shape[1])
        features = np.empty(shape, np.float32, order="F")
        return cls(
            np.concatenate([part.features for part in parts], out=features),
            np.concatenate([part.classes for part in parts]),
            np.concatenate([part.weights for part in parts]),
            np.concatenate([part.is_annotated for part in parts]),
        )


def sample_balanced_rows(
    classes: Array, budget: int, rng: np.random.Generator
) -> tuple[Array, Array]:
    """Return up to `budget` sorted row indices, balanced across classes, and their weights.

    A weight is the square root of the inverse sampling rate. Full correction loses small classes,
    and no correction overpredicts them.
    """
    present, sizes = np.unique(classes, return_counts=True)
    weights = np.zeros(len(classes))
    for rank, class_index in enumerate(np.argsort(sizes, kind="stable")):
        sample_size = min(sizes[class_index], max(1, budget // (len(present) - rank)))
        selected = rng.choice(
            np.flatnonzero(classes == present[class_index]), sample_size, replace=False
        )
        weights[selected] = np.sqrt(sizes[class_index] / sample_size)
        budget -= sample_size
    return np.flatnonzero(weights), weights[weights > 0]


def fit_trees(rows: TrainingRows, params: Forest, tree_indices: range) -> TreeEnsemble:
    """Fit the trees of a forest with `tree_indices`. Each depends only on the seed and its index.

    The leaves hold a probability for each class.
    """
    seeds = [np.random.SeedSequence([params.seed, n]).generate_state(1)[0] for n in tree_indices]
    if not params.extra_trees:
        return TreeEnsemble.concatenate([_fit_bootstrap_tree(rows, params, seed) for seed in seeds])
    feature_count, fraction = rows.features.shape[1], params.feature_share
    candidate_count = max(1, int(fraction * feature_count if fraction else feature_count**0.5))
    fitter = ExtraTreeFitter(
        rows.features, rows.classes, rows.weights, candidate_count, params.min_leaf_rows
    )
    return TreeEnsemble.concatenate(
        [_convert_extra_tree(fitter.fit_tree(seed), rows) for seed in seeds]
    )


def _fit_bootstrap_tree(rows: TrainingRows, params: Forest, seed: int) -> TreeEnsemble:
    from sklearn.ensemble import RandomForestClassifier

    forest = RandomForestClassifier(
        n_estimators=1,
        min_samples_leaf=params.min_leaf_rows,
        max_features=params.feature_share or "sqrt",
        random_state=seed,
    )
    tree = forest.fit(rows.features, rows.classes, rows.weights).estimators_[0].tree_
    probabilities = np.zeros((tree.node_count, rows.is_annotated.shape[1]))
    probabilities[:, forest.classes_] = tree.value[:, 0]
    children = tree.children_left, tree.children_right
    if not rows.is_annotated.all():
        _correct_partial_annotation(
            children, tree.decision_path(rows.features).T.dot, rows, probabilities
        )
    gains = _quantise_gains(tree.compute_feature_importances())
    return TreeEnsemble.from_nodes(
        (tree.feature, tree.threshold, *children), children[0] < 0, probabilities, gains
    )


def _convert_extra_tree(tree: ExtraTree, rows: TrainingRows) -> TreeEnsemble:
    is_leaf, class_count = tree.left_children == 0, rows.is_annotated.shape[1]
    leaves = np.flatnonzero(is_leaf)
    leaves = leaves[tree.starts[leaves].argsort()]
    cells = class_count * leaves.repeat(tree.ends[leaves] - tree.starts[leaves])
    cells += rows.classes[tree.row_order]
    sums = np.bincount(cells, rows.weights[tree.row_order], len(is_leaf) * class_count)
    probabilities = sums.reshape(-1, class_count)
    probabilities /= np.maximum(probabilities.sum(axis=1, keepdims=True), 1e-30)
    children = tree.left_children, tree.left_children + 1
    if not rows.is_annotated.all():
        _correct_partial_annotation(children, tree.sum_by_node, rows, probabilities)
    gains = _quantise_gains(tree.gains / (tree.gains.sum() or 1))
    return TreeEnsemble.from_nodes(
        (tree.features, tree.thresholds, *children), is_leaf, probabilities, gains
    )


def _quantise_gains(fractions: Array) -> Array:
    """Round importances to integers, so that their sum over the trees is order-independent."""
    return np.rint(fractions * 4096)


def _correct_partial_annotation(
    children: tuple[Array, Array],
    sum_by_node: Callable[[Array], Array],
    rows: TrainingRows,
    probabilities: Array,
) -> None:
    """Re-estimate each class from the rows where it is annotated, at the deepest node with any."""
    (left, right), parents = children, np.zeros(len(probabilities), np.intp)
    inner = np.flatnonzero(left > 0)
    parents[left[inner]] = parents[right[inner]] = inner
    for class_id in np.flatnonzero(~rows.is_annotated.all(axis=0)):
        annotated_weights = sum_by_node(rows.weights * rows.is_annotated[:, class_id])
        class_weights = sum_by_node(rows.weights * (rows.classes == class_id))
        source = np.where(annotated_weights > 0, np.arange(len(probabilities)), parents)
        while (source != source[source]).any():
            source = source[source]
        # Probability moves to the class only from the background.
        estimates = class_weights[source] / np.maximum(annotated_weights[source], 1e-30)
        corrections = np.clip(estimates - probabilities[:, class_id], 0, probabilities[:, 0])
        probabilities[:, class_id] += corrections
        probabilities[:, 0] -= corrections
