"""A force sweep as scikit-learn's `GridSearchCV` would do it, with the same models."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from sklearn.base import BaseEstimator, TransformerMixin
from sklearn.ensemble import ExtraTreesClassifier
from sklearn.feature_selection import SelectFromModel
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV, LeaveOneGroupOut
from sklearn.naive_bayes import GaussianNB
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.preprocessing import StandardScaler

from voxmill import force
from voxmill.kernels.arrays import Array
from voxmill.kernels.estimators.classifiers import RankTransform


class ColumnSelector(TransformerMixin, BaseEstimator):
    """Selects one setting's features from a table that has all settings' side by side."""

    def __init__(self, columns: slice = slice(None)) -> None:
        self.columns = columns

    def fit(self, _rows: Array, _labels: Array) -> "ColumnSelector":
        return self

    def transform(self, rows: Array) -> Array:
        return rows[:, self.columns]


class RankScaler(TransformerMixin, BaseEstimator):
    """voxmill's own scaling, which scikit-learn does not have."""

    def fit(self, rows: Array, labels: Array) -> "RankScaler":
        self.ranks_ = RankTransform.fit(rows, np.unique(labels, return_inverse=True)[1])
        return self

    def transform(self, rows: Array) -> Array:
        return self.ranks_.transform(rows)


def build_search(recipes: Sequence[force.Recipe], columns: Mapping[float, slice]) -> GridSearchCV:
    """`columns` are by `tare_s`. Fit it with each row's fold as its group."""
    grid = [{"columns__columns": [columns[r.tare_s]], "model": [_build_model(r)]} for r in recipes]
    pipeline = Pipeline([("columns", ColumnSelector()), ("model", GaussianNB())])
    return GridSearchCV(pipeline, grid, cv=LeaveOneGroupOut(), error_score="raise")


def _build_model(recipe: force.Recipe) -> Any:
    bayes, forest = recipe.bayes, recipe.forest
    if recipe.effective_classifier == "bayes":
        selector_model = LogisticRegression(alpha=1 / bayes.c, max_iter=2000)
        selection = SelectFromModel(selector_model, threshold=f"{bayes.threshold}*mean")
        return make_pipeline(
            StandardScaler(), selection, GaussianNB(var_smoothing=bayes.variance_floor)
        )
    if recipe.effective_classifier == "logistic":
        return make_pipeline(
            RankScaler(), LogisticRegression(alpha=1 / recipe.logistic.c, max_iter=2000)
        )
    assert recipe.effective_classifier == "forest" and forest.feature_share
    trees = ExtraTreesClassifier(
        forest.trees,
        min_samples_leaf=forest.min_leaf_rows,
        max_features=forest.feature_share,
        random_state=0,
    )
    return make_pipeline(RankScaler(), trees)
