import numpy as np
import pytest
from sklearn.datasets import load_wine, make_classification
from sklearn.feature_selection import SelectFromModel
from sklearn.kernel_ridge import KernelRidge as TheirRidge
from sklearn.linear_model import LogisticRegression
from sklearn.naive_bayes import GaussianNB
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.tree import ExtraTreeClassifier

from voxmill import force
from voxmill.jobs.folds import create_stratified_folds
from voxmill.jobs.force.training import get_member_configs
from voxmill.kernels.estimators.classifiers import ExtraTreesClassifier, KernelRidgeClassifier
from voxmill.kernels.estimators.voting import (
    BAYES,
    FOREST,
    MEMBERS,
    RIDGE,
    EnsembleFitter,
    VotingEnsemble,
    select_members,
)

ALL_MEMBERS = dict.fromkeys(MEMBERS, 1.0)
DEFAULT_CONFIGS = get_member_configs(force.Recipe())


def fit_ensemble(rows, labels, classes, member_scales, raw_feature_count, configs=DEFAULT_CONFIGS):
    return EnsembleFitter(rows, labels, classes, 0, range(len(rows))).fit_ensemble(
        member_scales, configs, raw_feature_count
    )


@pytest.mark.parametrize("bayes", [force.Bayes(), force.Bayes(0.6, 0.01, 0.2)])
@pytest.mark.parametrize("classes", [2, 3])
def test_the_papers_model_is_scikit_learns_pipeline(classes, bayes):
    rows, labels = load_wine(return_X_y=True)
    rows, labels = np.c_[rows, np.full(len(rows), 0.1)], labels % classes
    selection = SelectFromModel(
        LogisticRegression(alpha=1 / bayes.c), threshold=f"{bayes.threshold}*mean"
    )
    reference = make_pipeline(
        StandardScaler(), selection, GaussianNB(var_smoothing=bayes.variance_floor)
    )
    reference.fit(rows[::2], labels[::2])
    model = fit_ensemble(rows[::2], labels[::2], classes, {BAYES: 1.0}, 14, {BAYES: bayes})
    np.testing.assert_array_equal(model.select_features(14), reference[1].get_support())
    np.testing.assert_allclose(
        model.predict_probabilities(rows), reference.predict_proba(rows), atol=1e-8
    )


@pytest.mark.parametrize("ridge", [force.Ridge(), force.Ridge(2.0, 0.5)])
def test_kernel_ridge_matches_scikit_learn(ridge):
    rows, labels = make_classification(60, 8, random_state=0)
    model = KernelRidgeClassifier.prepare_fit(rows, labels, 0, ridge)(ridge)
    reference = TheirRidge(
        alpha=ridge.penalty, kernel="rbf", gamma=0.5 / ridge.width / rows.var(axis=0).sum()
    )
    reference.fit(rows, np.eye(2)[labels] - model.biases)
    np.testing.assert_allclose(
        model.compute_scores(rows + 1), reference.predict(rows + 1) + model.biases, 0, 1e-3
    )


@pytest.mark.parametrize("forest", [force.Forest(7), force.Forest(4, 3, 0.25)])
def test_extra_trees_are_scikit_learns(forest):
    rows, labels = load_wine(return_X_y=True)
    model = ExtraTreesClassifier.prepare_fit(rows[::2], labels[::2], 5, forest)(forest).trees
    tree = ExtraTreeClassifier(
        max_features=forest.feature_share or 7,
        min_samples_leaf=forest.min_leaf_rows,
        random_state=np.random.RandomState(5),
    )
    probabilities, gains = [], []
    for _ in range(forest.trees):
        probabilities.append(tree.fit(rows[::2], labels[::2]).predict_proba(rows))
        gains.append(tree.feature_importances_)
    np.testing.assert_allclose(model.predict_mean(rows), np.mean(probabilities, axis=0), atol=1e-6)
    np.testing.assert_allclose(model.gains, np.sum(gains, axis=0), atol=1e-5)


def test_inner_validation_selects_naive_bayes_for_unequal_variances():
    rng = np.random.default_rng(0)
    labels = np.arange(160) % 2
    # The classes differ in spread alone, which naive Bayes sees and a line cannot.
    rows = rng.normal(size=(160, 12)) * (1 + 3 * labels[:, None])
    folds = [
        EnsembleFitter(rows, labels, 2, 0, *fold)
        for fold in create_stratified_folds(labels, range(160), 3)
    ]
    member_scales = select_members(folds, labels, 2, DEFAULT_CONFIGS, 12)
    assert BAYES in member_scales
    assert "logistic regression" not in member_scales


def test_cached_fits_equal_separate_fits():
    rows, labels = make_classification(90, 12, n_informative=5, n_classes=3, random_state=0)
    fitter = EnsembleFitter(rows, labels, 3, 0, range(60), range(60, 90))
    results = set()
    for name, config in [
        *(
            (FOREST, force.Forest(*arguments))
            for arguments in [(5,), (9,), (3,), (3, 4), (3, 1, 0.1)]
        ),
        *((RIDGE, force.Ridge(*arguments)) for arguments in [(0.1,), (3.0,), (3.0, 0.2)]),
        *((BAYES, force.Bayes(*arguments)) for arguments in [(1.0,), (0.2,), (1.0, 1.0, 0.5)]),
    ]:
        separate = fit_ensemble(rows[:60], labels[:60], 3, {name: 1.0}, 8, {name: config})
        cached = fitter.predict_test_probabilities({name: 1.0}, {name: config}, 8)
        np.testing.assert_array_equal(cached, separate.predict_probabilities(rows[60:]))
        assert cached.tobytes() not in results
        results.add(cached.tobytes())


def test_a_class_without_training_rows_is_never_predicted():
    rows = np.random.default_rng(0).normal(size=(12, 5))
    for labels in (np.arange(12) % 2 * 2, np.full(12, 2)):
        probabilities = fit_ensemble(rows, labels, 3, ALL_MEMBERS, 5).predict_probabilities(rows)
        np.testing.assert_allclose(probabilities.sum(axis=1), 1)
        assert not probabilities[:, 1].any()


def test_every_member_round_trips_and_every_array_is_validated():
    rows, labels = load_wine(return_X_y=True)
    ensemble = fit_ensemble(rows, labels, 3, ALL_MEMBERS, 6)
    description, arrays = ensemble.serialise()
    loaded = VotingEnsemble.deserialise(description, arrays, 13, 3)
    np.testing.assert_array_equal(
        loaded.predict_probabilities(rows), ensemble.predict_probabilities(rows)
    )
    for name, array in arrays.items():
        with pytest.raises(ValueError, match=r"inconsistent|zip"):
            VotingEnsemble.deserialise(description, {**arrays, name: array[..., None]}, 13, 3)
