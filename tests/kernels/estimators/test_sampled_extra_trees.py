"""Extra trees on synthetic tables, against direct computation and against scikit-learn."""

import numpy as np
import pytest
from sklearn.datasets import make_classification
from sklearn.ensemble import ExtraTreesClassifier

from voxmill.kernels.estimators.forests import Forest, TrainingRows, fit_trees
from voxmill.kernels.estimators.trees import TreeEnsemble


def make_rows(features, classes, weights=None):
    weights = np.ones(len(classes)) if weights is None else weights
    known = np.ones((len(classes), classes.max() + 1), bool)
    return TrainingRows(np.asfortranarray(features, np.float32), classes, weights, known)


def find_leaves(tree, features):
    nodes = np.zeros(len(features), int)
    while True:
        feature, left, right = tree.nodes[nodes].T
        is_right = features[np.arange(len(nodes)), feature] > tree.thresholds[nodes]
        if (left == right).all():
            return nodes
        nodes = np.where(is_right, right, left)


@pytest.fixture(scope="module")
def table():
    features, classes = make_classification(
        24_000, 20, n_informative=6, n_classes=4, weights=[0.8, 0.15, 0.04], random_state=0
    )
    weights = np.random.default_rng(0).uniform(0.5, 2, len(classes)) * (1 + classes)
    return features.astype(np.float32), classes, weights


@pytest.mark.parametrize("min_leaf_rows", [1, 4, 300])
def test_leaves_hold_the_weighted_class_fractions_of_their_rows(table, min_leaf_rows):
    features, classes, weights = table
    params = Forest(min_leaf_rows=min_leaf_rows, extra_trees=True)
    tree = fit_trees(make_rows(*table), params, range(1))
    TreeEnsemble.from_arrays(tree.to_arrays("tree"), "tree", 20, 4)
    leaves = find_leaves(tree, features)
    row_counts = np.bincount(leaves, minlength=len(tree.nodes))
    assert row_counts[tree.nodes[:, 1] == tree.nodes[:, 2]].min() >= min_leaf_rows
    assert len(np.unique(leaves)) > 10
    sums = np.zeros((len(tree.nodes), 4))
    np.add.at(sums, (leaves, classes), weights)
    expected = sums[leaves] / sums[leaves].sum(axis=1, keepdims=True)
    np.testing.assert_allclose(tree.predict_mean(features), expected, atol=1e-6)


def test_held_out_error_and_importances_match_scikit_learn(table):
    training, (features, classes, weights) = ([a[k::2] for a in table] for k in (0, 1))
    trees = fit_trees(make_rows(*training), Forest(40, 4, True, feature_share=0.3), range(40))
    reference = ExtraTreesClassifier(40, min_samples_leaf=4, max_features=0.3, random_state=0)
    reference.fit(*training)
    actual, expected = (
        np.average(((probabilities - np.eye(4)[classes]) ** 2).sum(axis=1), weights=weights)
        for probabilities in (trees.predict_mean(features), reference.predict_proba(features))
    )
    assert actual < 1.03 * expected
    importances = trees.gains / trees.gains.sum()
    np.testing.assert_allclose(importances, reference.feature_importances_, atol=0.02)


def test_a_rare_value_among_constant_features_is_found():
    features = np.zeros((20_000, 30))
    features[7, 17] = 1
    classes = np.arange(20_000) % 2
    rows = make_rows(features, classes)
    trees = fit_trees(rows, Forest(min_leaf_rows=1, extra_trees=True), range(5))
    np.testing.assert_allclose(trees.predict_mean(rows.features[6:8])[:, 1], [0.5, 1], atol=1e-3)


@pytest.mark.parametrize("classes", [[1], [1, 1, 1], [0, 1, 1]])
def test_a_table_that_cannot_be_split_gives_one_leaf(classes):
    rows = make_rows(np.ones((len(classes), 2)), np.array(classes))
    tree = fit_trees(rows, Forest(min_leaf_rows=1, extra_trees=True), range(1))
    assert len(tree.nodes) == 1
    np.testing.assert_allclose(tree.predict_mean(rows.features)[:, 1], np.mean(classes), atol=1e-6)
