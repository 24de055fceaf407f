from dataclasses import replace

import numpy as np
import pytest
from scipy.special import expit
from sklearn.datasets import load_wine, make_classification
from sklearn.ensemble import (
    HistGradientBoostingClassifier,
    RandomForestClassifier,
)
from sklearn.metrics import log_loss

from voxmill.kernels.estimators.boosting import Boosting, fit_boosted_trees
from voxmill.kernels.estimators.forests import Forest, TrainingRows, fit_trees, sample_balanced_rows
from voxmill.kernels.estimators.trees import TreeEnsemble


@pytest.fixture
def wine():
    features, classes = load_wine(return_X_y=True)
    return TrainingRows(
        features.astype(np.float32),
        classes,
        np.ones(len(classes)),
        np.ones((len(classes), 3), bool),
    )


def test_plain_arrays_predict_what_scikit_learn_does(wine):
    params = Forest(trees=5, seed=3)
    trees = fit_trees(wine, params, range(5))
    rows = np.random.default_rng(0).permuted(wine.features.repeat(3, 0), axis=0)
    # Values on, and next to, the thresholds are where rounding would show.
    inner = np.flatnonzero(trees.nodes[:, 1] != trees.nodes[:, 2])[:200]
    rows[np.arange(len(inner)), trees.nodes[inner, 0]] = trees.thresholds[inner]
    rows = np.vstack([rows, np.nextafter(rows, np.inf)])
    seeds = [np.random.SeedSequence([3, number]).generate_state(1)[0] for number in range(5)]
    reference = [
        RandomForestClassifier(1, min_samples_leaf=2, random_state=s).fit(
            wine.features, wine.classes, wine.weights
        )
        for s in seeds
    ]
    np.testing.assert_allclose(
        trees.predict_mean(rows), np.mean([f.predict_proba(rows) for f in reference], 0), atol=1e-6
    )
    np.testing.assert_allclose(
        trees.predict_sum(rows, slice(1, 2)), reference[1].predict_proba(rows), atol=1e-6
    )


def build_reference_boosting(params):
    return HistGradientBoostingClassifier(
        learning_rate=params.learning_rate,
        max_iter=params.trees,
        max_leaf_nodes=params.leaves,
        max_features=float(params.feature_share),
        min_samples_leaf=1,
        l2_regularization=10,
        max_bins=32,
        early_stopping=False,
        random_state=0,
    )


def test_boosting_grows_scikit_learns_trees_where_nothing_is_sampled():
    rng = np.random.default_rng(0)
    rows = rng.integers(12, size=(3000, 7)).astype(np.float32)
    inside = rows[:, 0] * rows[:, 6] - 4 * rows[:, 2] > rng.normal(10, 25, len(rows))
    params = Boosting(12, 0.3, 1, leaves=9)
    trees, reference = (
        fit_boosted_trees(rows, inside, params, 1),
        build_reference_boosting(params).fit(rows, inside),
    )
    np.testing.assert_allclose(
        trees.predict_sum(rows)[:, 0], reference.decision_function(rows), atol=1e-3
    )
    assert set(trees.gains.argsort()[-3:]) == {0, 2, 6}
    assert (fit_boosted_trees(rows, inside & False, params, 1).predict_sum(rows) < -5).all()


@pytest.mark.parametrize("feature_count", [20, 90])
def test_boosting_on_sampled_rows_and_features_is_as_good_as_scikit_learns(feature_count):
    rows, inside = make_classification(
        40_000, feature_count, n_informative=8, weights=[0.8], random_state=0
    )
    params, half = Boosting(40, 0.2, 0.3), len(rows) // 2
    actual = fit_boosted_trees(rows[:half], inside[:half] > 0, params, 0).predict_sum(rows[half:])[
        :, 0
    ]
    reference = (
        build_reference_boosting(params)
        .fit(rows[:half], inside[:half])
        .decision_function(rows[half:])
    )
    losses = [log_loss(inside[half:], expit(odds)) for odds in (actual, reference)]
    assert losses[0] < 1.05 * losses[1]


def test_boosting_gives_every_tree_one_leaf_where_no_feature_varies():
    rows, inside = np.ones((100, 3), np.float32), np.arange(100) < 25
    trees = fit_boosted_trees(rows, inside, Boosting(5, 0.3, 1), 0)
    TreeEnsemble.from_arrays(trees.to_arrays("f"), "f", 3, 1)
    assert trees.roots.tolist() == list(range(5))
    np.testing.assert_allclose(expit(trees.predict_sum(rows)), 0.25, atol=1e-4)


@pytest.mark.parametrize("selected", [slice(None), slice(2, 5)])
def test_rows_in_either_memory_order_get_the_same_totals(wine, selected):
    rows = np.random.default_rng(0).permuted(wine.features.repeat(7, 0), axis=0)
    boosted = fit_boosted_trees(wine.features, wine.classes == 1, Boosting(9, 0.3, 0.5), 0)
    for trees in (boosted, fit_trees(wine, Forest(), range(9))):
        actual = trees.predict_sum(np.asfortranarray(rows), selected)
        assert np.array_equal(actual, trees.predict_sum(np.ascontiguousarray(rows), selected))
        assert len(np.unique(actual, axis=0)) > 5


@pytest.mark.parametrize("forest", [Forest(), Forest(extra_trees=True)])
def test_a_forest_does_not_depend_on_the_batching_of_its_trees(wine, forest):
    whole = fit_trees(wine, forest, range(6))
    batched = TreeEnsemble.concatenate(
        [fit_trees(wine, forest, part) for part in (range(1), range(1, 6))]
    )
    for name, array in whole.to_arrays("f").items():
        assert np.array_equal(array, batched.to_arrays("f")[name])


@pytest.mark.parametrize("forest", [Forest(), Forest(extra_trees=True)])
def test_an_unannotated_class_is_not_learnt_as_background(forest):
    rng = np.random.default_rng(0)
    features = rng.uniform(size=(4000, 3)).astype(np.float32)
    is_annotated = np.arange(4000) < 800
    rows = TrainingRows(
        features,
        (is_annotated & (features[:, 0] > 0.7)) * 1,
        np.ones(4000),
        np.c_[is_annotated | True, is_annotated],
    )
    test_rows = np.array([[0.85, 0.5, 0.5], [0.3, 0.5, 0.5]], np.float32)
    corrected = fit_trees(rows, forest, range(30)).predict_mean(test_rows)[:, 1]
    uncorrected = fit_trees(
        replace(rows, is_annotated=rows.is_annotated | True), forest, range(30)
    ).predict_mean(test_rows)[:, 1]
    assert corrected[0] > 0.9
    assert corrected[1] < 0.05
    assert uncorrected[0] < 0.5


def test_sampling_keeps_small_classes_whole():
    classes = np.repeat([0, 1, 2], [10_000, 20, 500])
    selected, weights = sample_balanced_rows(classes, 220, np.random.default_rng(0))
    assert np.bincount(classes[selected]).tolist() == [100, 20, 100]
    np.testing.assert_allclose(weights[[0, 100, 120]], [10, 1, 5**0.5])


@pytest.mark.parametrize(("column", "value"), [(0, 13), (0, -1), (1, 10**6), (2, 0), (2, -3)])
def test_invalid_node_indices_are_rejected(wine, column, value):
    arrays = fit_trees(wine, Forest(), range(2)).to_arrays("f")
    TreeEnsemble.from_arrays(arrays, "f", 13, 3)
    arrays["f/nodes"][1, column] = value
    with pytest.raises(ValueError, match="inconsistent"):
        TreeEnsemble.from_arrays(arrays, "f", 13, 3)
