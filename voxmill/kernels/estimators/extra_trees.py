"""Extremely randomised trees for small tables, grown one at a time by scikit-learn."""

import warnings
from dataclasses import replace
from typing import Any

import numpy as np

from voxmill.kernels.arrays import Array
from voxmill.kernels.estimators.trees import TreeEnsemble


class IncrementalForest:
    """Fits trees on demand and caches them, so that a forest reuses those of a smaller one."""

    def __init__(
        self, rows: Array, classes: Array, candidate_count: int, min_leaf_rows: int, seed: int
    ) -> None:
        """`classes` are consecutive from 0. Each split tries `candidate_count` features."""
        from sklearn.tree import ExtraTreeClassifier

        self._columns, self._classes = np.asfortranarray(rows, np.float32), classes
        self._model = ExtraTreeClassifier(
            max_features=candidate_count,
            min_samples_leaf=min_leaf_rows,
            random_state=np.random.RandomState(seed),
        )
        self._fitted_trees: list[tuple[Array, Array, Array]] = []

    def fit_trees(self, count: int) -> TreeEnsemble:
        while len(self._fitted_trees) < count:
            tree = self._fit_next_tree()
            splits = np.array(
                [tree.feature, tree.threshold, tree.children_left, tree.children_right]
            )
            self._fitted_trees.append(
                (splits, tree.value[:, 0], tree.compute_feature_importances())
            )
        tree_splits, values, tree_gains = zip(*self._fitted_trees[:count], strict=True)
        sizes = [len(tree_values) for tree_values in values]
        roots, all_splits = np.cumsum([0, *sizes[:-1]], dtype=np.int32), np.hstack(tree_splits)
        is_leaf = all_splits[2] < 0
        all_splits[2:] += roots.repeat(sizes)
        total = np.array(tree_gains, np.float32).sum(axis=0)
        # Converting all trees as one node table is several times faster than one at a time.
        return replace(
            TreeEnsemble.from_nodes(list(all_splits), is_leaf, np.vstack(values), total),
            roots=roots,
        )

    def _fit_next_tree(self) -> Any:
        from sklearn import config_context

        # On a hundred rows, scikit-learn's validation takes longer than the fit.
        with config_context(skip_parameter_validation=True), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The number of unique classes")
            return self._model.fit(self._columns, self._classes, check_input=False).tree_
