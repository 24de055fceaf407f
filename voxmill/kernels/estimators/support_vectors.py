"""Support vector regression: fitted and tuned by scikit-learn, kept as plain arrays."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from voxmill.kernels.arrays import Array

# (gamma times the number of features, C). The wide kernel is close to a linear one.
_HYPERPARAMETER_GRID = [
    *itertools.product([0.1], [1.0, 0.3, 3.0, 10.0]),
    *itertools.product([1.0], [0.3, 1.0, 3.0]),
]
_EPSILON = 0.1


@dataclass(frozen=True, eq=False)
class SupportVectorModel:
    """`intercept + sum(duals * exp(-|stretch * (x - support)|²))`"""

    support: Array
    """(vectors, features)"""
    stretch: Array
    duals: Array
    intercept: Array
    """A 0-dimensional array."""

    def validate(self, features: int) -> None:
        arrays = [self.support, self.stretch, self.duals, self.intercept]
        shapes = [(len(self.duals), features), (features,), (len(self.duals),), ()]
        if [a.shape for a in arrays] != shapes or not all(np.isfinite(a).all() for a in arrays):
            raise ValueError(
                "the arrays of a regression have inconsistent shapes or non-finite values"
            )

    def predict(self, rows: Array) -> Array:
        estimates: Array = _compute_rbf_kernel(rows, self.support, self.stretch) @ self.duals
        return np.asarray(estimates + self.intercept)


def fit_mean(target: Array) -> SupportVectorModel:
    """Return the constant model that predicts the mean of `target`."""
    return SupportVectorModel(np.empty((0, 0)), np.empty(0), np.empty(0), np.array(target.mean()))


def fit_regression(
    rows: Array, target: Array, folds: Sequence[tuple[list[int], list[int]]]
) -> SupportVectorModel:
    """Fit an RBF SVR to standardised data, with the width and C of least error over `folds`.

    Each fold is (training indices, test indices). With no folds, the first grid point is used.
    """
    deviations, target_deviation = rows.std(axis=0), target.std() or 1.0
    varying = deviations > 1e-9
    unit = varying / np.where(varying, deviations, 1) / np.sqrt(rows.shape[1])
    standardised = (target - target.mean()) / target_deviation
    stretches = {gamma: unit * np.sqrt(gamma) for gamma, _ in _HYPERPARAMETER_GRID}
    kernels = {
        gamma: _compute_rbf_kernel(rows, rows, stretch) for gamma, stretch in stretches.items()
    }

    def compute_error(setting: tuple[float, float]) -> float:
        kernel, total = kernels[setting[0]], 0.0
        for train, test in folds:
            duals, intercept = _fit_svr(kernel[train][:, train], standardised[train], setting[1])
            total += np.abs(kernel[test][:, train] @ duals + intercept - standardised[test]).sum()
        return total

    gamma, cost = min(_HYPERPARAMETER_GRID, key=compute_error)
    duals, intercept = _fit_svr(kernels[gamma], standardised, cost)
    is_support = duals != 0
    offset = np.array(intercept * target_deviation + target.mean())
    return SupportVectorModel(
        rows[is_support], stretches[gamma], duals[is_support] * target_deviation, offset
    )


def _compute_rbf_kernel(rows: Array, others: Array, stretch: Array) -> Array:
    from scipy.spatial.distance import cdist

    return np.asarray(np.exp(-cdist(rows * stretch, others * stretch, "sqeuclidean")))


def _fit_svr(kernel: Array, target: Array, cost: float) -> tuple[Array, float]:
    """Return the dual coefficient of every row, and the intercept."""
    from sklearn import config_context
    from sklearn.svm import SVR

    # On a hundred rows, scikit-learn's validation takes longer than the fit.
    with config_context(assume_finite=True, skip_parameter_validation=True):
        model = SVR(kernel="precomputed", C=cost, epsilon=_EPSILON).fit(kernel, target)
    duals = np.zeros(len(target))
    duals[model.support_] = model.dual_coef_[0]
    return duals, float(model.intercept_[0])
