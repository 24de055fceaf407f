"""Classifiers for tables of up to a few thousand rows, whose fitted state is plain arrays.

`prepare_fit` takes rows of features and their classes, which are consecutive from 0. It does the
expensive part of fitting, and returns a function that completes the fit for any configuration with
the same `cache_key`. `compute_scores` returns (rows, classes) logits.
"""

import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields
from typing import ClassVar, Self

import numpy as np

from voxmill.kernels.arrays import Array
from voxmill.kernels.estimators.config import Bayes, Forest, Logistic, Ridge
from voxmill.kernels.estimators.extra_trees import IncrementalForest
from voxmill.kernels.estimators.trees import TreeEnsemble


@dataclass(frozen=True)
class ArrayRecord:
    SHAPES: ClassVar[tuple[str, ...]]
    """For each field, a letter per axis: `f` is features, `c` classes, and others are free."""

    def to_arrays(self, prefix: str) -> dict[str, Array]:
        return {f"{prefix}/{field.name}": getattr(self, field.name) for field in fields(self)}

    @classmethod
    def from_arrays(
        cls, arrays: Mapping[str, Array], prefix: str, feature_count: int, class_count: int
    ) -> Self:
        lengths = {"f": feature_count, "c": class_count}
        loaded = [arrays[f"{prefix}/{field.name}"] for field in fields(cls)]
        for array, letters in zip(loaded, cls.SHAPES, strict=True):
            axes = zip(letters, array.shape, strict=True)
            shapes_match = all(
                lengths.setdefault(letter, length) == length > 0 for letter, length in axes
            )
            if not (shapes_match and array.dtype.kind == "f" and np.isfinite(array).all()):
                raise ValueError(f"the arrays of {prefix} are inconsistent")
        return cls(*loaded)


@dataclass(frozen=True)
class LogisticClassifier(ArrayRecord):
    """Logistic regression with an L2 penalty."""

    SHAPES = ("cf", "c")
    weights: Array
    biases: Array

    @classmethod
    def prepare_fit(
        cls, rows: Array, classes: Array, _seed: int, config: Logistic
    ) -> Callable[[Logistic], Self]:
        fitted = cls.fit(rows, classes, config.c)
        return lambda _: fitted

    @classmethod
    def fit(cls, rows: Array, classes: Array, c: float) -> Self:
        from sklearn import config_context
        from sklearn.linear_model import LogisticRegression

        with config_context(skip_parameter_validation=True), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The number of unique classes")
            fitted = LogisticRegression(alpha=1 / c, max_iter=2000).fit(rows, classes)
        # Two classes get a single row, which is the log odds of the second.
        halves = np.array([-0.5, 0.5]) if len(fitted.classes_) == 2 else np.ones(1)
        return cls(halves[:, None] * fitted.coef_, halves * fitted.intercept_)

    def compute_importances(self) -> Array:
        return np.asarray(abs(self.weights).sum(axis=0))

    def compute_scores(self, rows: Array) -> Array:
        return np.asarray(rows @ self.weights.T + self.biases)


@dataclass(frozen=True)
class NaiveBayesClassifier(ArrayRecord):
    """Gaussian naive Bayes on the standardised features that a logistic regression selects."""

    SHAPES = ("cf", "cf", "c")
    means: Array
    precisions: Array
    """One over the variance, or 0 for a feature that is not selected."""
    biases: Array

    @classmethod
    def prepare_fit(
        cls, rows: Array, classes: Array, _seed: int, config: Bayes
    ) -> Callable[[Bayes], "NaiveBayesClassifier"]:
        varies = np.ptp(rows, axis=0) > 0
        centre, scale = rows.mean(axis=0), np.where(varies, rows.std(axis=0), 1)
        standardised = (rows - centre) / scale
        importance = LogisticClassifier.fit(standardised, classes, config.c).compute_importances()
        class_rows = [standardised[classes == index] for index in range(classes.max() + 1)]
        means = centre + scale * np.array([part.mean(axis=0) for part in class_rows])
        class_variances = np.array([part.var(axis=0) for part in class_rows])

        def finish_fit(final_config: Bayes) -> "NaiveBayesClassifier":
            selected = varies & (
                importance >= min(final_config.threshold * importance.mean(), importance.max())
            )
            variances = class_variances + final_config.variance_floor
            biases = np.log(np.bincount(classes)) - np.log(variances[:, selected]).sum(axis=1) / 2
            return cls(means, selected / (variances * scale**2), biases)

        return finish_fit

    def compute_importances(self) -> Array:
        return np.asarray(self.precisions[0] > 0, float)

    def compute_scores(self, rows: Array) -> Array:
        pairs = zip(self.means, self.precisions, strict=True)
        distances = np.column_stack([(rows - mean) ** 2 @ precision for mean, precision in pairs])
        return np.asarray(self.biases - distances / 2)


@dataclass(frozen=True)
class KernelRidgeClassifier(ArrayRecord):
    """Kernel ridge regression on one-hot classes, with a Gaussian kernel."""

    SHAPES = ("rf", "rc", "c", "")
    centres: Array
    weights: Array
    biases: Array
    width: Array

    MAX_CENTRES: ClassVar = 1500

    @classmethod
    def prepare_fit(
        cls, rows: Array, classes: Array, seed: int, config: Ridge
    ) -> Callable[[Ridge], "KernelRidgeClassifier"]:
        targets = np.eye(classes.max() + 1)[classes]
        biases = targets.mean(axis=0)
        centre_indices = np.random.default_rng(seed).permutation(len(rows))[: cls.MAX_CENTRES]
        width = np.array(config.width * (2 * rows.var(axis=0).sum() or 1.0))
        kernel = _compute_rbf_kernel(rows, rows[centre_indices], width)
        squared, centre_kernel = kernel.T @ kernel, kernel[centre_indices]
        right_hand_side = kernel.T @ (targets - biases)

        def finish_fit(final_config: Ridge) -> "KernelRidgeClassifier":
            # With every row a centre this is ordinary kernel ridge, and else Nyström's form of it.
            system = (
                squared + final_config.penalty * centre_kernel + 1e-7 * np.eye(len(centre_indices))
            )
            return cls(
                rows[centre_indices], np.linalg.solve(system, right_hand_side), biases, width
            )

        return finish_fit

    def compute_importances(self) -> Array:
        return np.asarray(self.centres.var(axis=0))

    def compute_scores(self, rows: Array) -> Array:
        return np.asarray(
            _compute_rbf_kernel(rows, self.centres, self.width) @ self.weights + self.biases
        )


def _compute_rbf_kernel(rows: Array, centres: Array, width: Array) -> Array:
    squares = (rows**2).sum(axis=1)[:, None] + (centres**2).sum(axis=1) - 2 * rows @ centres.T
    return np.asarray(np.exp(-squares / width))


@dataclass(frozen=True)
class ExtraTreesClassifier:
    """Extremely randomised trees."""

    trees: TreeEnsemble

    @classmethod
    def prepare_fit(
        cls, rows: Array, classes: Array, seed: int, config: Forest
    ) -> Callable[[Forest], Self]:
        feature_count, fraction = rows.shape[1], config.feature_share
        candidate_count = (
            max(1, int(fraction * feature_count))
            if fraction
            else min(feature_count, round(2 * feature_count**0.5))
        )
        forest = IncrementalForest(rows, classes, candidate_count, config.min_leaf_rows, seed)
        return lambda final_config: cls(forest.fit_trees(final_config.trees))

    def to_arrays(self, prefix: str) -> dict[str, Array]:
        return self.trees.to_arrays(prefix)

    @classmethod
    def from_arrays(
        cls, arrays: Mapping[str, Array], prefix: str, feature_count: int, class_count: int
    ) -> Self:
        return cls(TreeEnsemble.from_arrays(arrays, prefix, feature_count, class_count))

    def compute_importances(self) -> Array:
        return self.trees.gains

    def compute_scores(self, rows: Array) -> Array:
        return np.asarray(
            np.log(self.trees.predict_mean(rows).astype(float) + 1 / len(self.trees.roots))
        )


@dataclass(frozen=True)
class RankTransform(ArrayRecord):
    """Replaces each feature by its quantile rank, scaled by its correlation ratio with the class.

    Ranks bound heavy-tailed features, and the scaling gives informative features more weight.
    """

    SHAPES = ("kf", "f")
    knots: Array
    stretch: Array

    KNOT_COUNT: ClassVar = 48

    @classmethod
    def fit(cls, rows: Array, classes: Array) -> Self:
        knots = np.quantile(rows, (np.arange(cls.KNOT_COUNT) + 0.5) / cls.KNOT_COUNT, axis=0)
        ranks = cls(knots, np.ones(rows.shape[1])).transform(rows)
        ranks -= ranks.mean(axis=0)
        sums = np.eye(classes.max() + 1)[classes].T @ ranks
        variances = ranks.var(axis=0) + 1e-12
        explained = (sums**2 / np.bincount(classes)[:, None]).sum(axis=0) / len(rows) / variances
        # Scaled so that all features together have the variance of 25 standardised ones.
        return cls(knots, np.sqrt(25 * explained**2 / ((explained**2).sum() or 1) / variances))

    def transform(self, rows: Array) -> Array:
        ranks = np.zeros(rows.shape, np.int8)
        for knot in self.knots:
            ranks += rows > knot
            ranks -= rows < knot
        return np.asarray(ranks * self.stretch)
