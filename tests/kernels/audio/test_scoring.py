import numpy as np
import pytest
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVR

from voxmill.jobs.folds import create_group_folds
from voxmill.kernels.audio import brushing
from voxmill.kernels.audio.brushing import (
    Scoring,
    build_basic_sets,
    compute_variables,
    merge_low_weight_classes,
    tailor_set,
)
from voxmill.kernels.audio.tracks import Track
from voxmill.kernels.estimators.relief import compute_rrelieff
from voxmill.kernels.estimators.support_vectors import fit_regression

FB = build_basic_sets(Scoring())["HMM-FB"]
BACK, FRONT, NONE = FB.classes


@pytest.mark.parametrize(("column", "sigma"), [(1, None), (2, 2)])
def test_rrelieff_gives_wekas_weights(data, column, sigma):
    directory = data / "audio/rrelieff-weka"
    table = np.loadtxt(directory / "diabetes.csv", delimiter=",", skiprows=1)
    weka = np.loadtxt(directory / "weights.csv", delimiter=",", skiprows=1, usecols=column)
    np.testing.assert_allclose(
        compute_rrelieff(table[:, :-1], table[:, -1], 10, sigma), weka, atol=1e-12
    )


@pytest.mark.parametrize("target", [[1.0], [1.0, 1.0, 1.0]])
def test_a_constant_score_leaves_the_set_unchanged(target):
    sessions = np.random.default_rng(0).random((len(target), 6))
    assert tailor_set(FB, sessions, np.array(target), Scoring()) == FB


def test_the_sources_example_keeps_only_the_front():
    weights = np.array([0.15, 0.1, 0.4, 0.25, 0.05, 0.05])
    tailored = merge_low_weight_classes(FB, weights, Scoring())
    assert tailored.classes == tailored.models == (BACK + NONE, FRONT)
    assert merge_low_weight_classes(FB, weights, Scoring(others="union")) == (
        tailored.classes,
        FB.models,
    )


def test_tailoring_finds_the_class_that_explains_the_score():
    sessions = np.random.default_rng(1).random((80, 6))
    assert tailor_set(FB, sessions, sessions[:, 0], Scoring()).classes == (BACK, FRONT + NONE)


@pytest.mark.parametrize("inner", ["fine", "rough", "none"])
def test_every_set_partitions_the_seven_classes(inner):
    sets = build_basic_sets(Scoring(inner_strokes=inner)).values()
    assert [len(hmm_set.classes) for hmm_set in sets] == [7, 5, 3, 3]
    assert all(sorted(sum(hmm_set.classes, ())) == sorted(brushing.CLASSES) for hmm_set in sets)


def test_every_architecture_partitions_the_24_points():
    shapes = [
        [brushing.get_max_score(s) for s in scores] for scores in brushing.ARCHITECTURES.values()
    ]
    assert shapes == [[24], [12] * 2, [8] * 3, [6] * 4, [4] * 6, [2] * 12]
    marks = {"back_inner_stroke": 1, "back_outer_stroke": 2}
    assert brushing.compute_scores(marks) == {**marks, "back_stroke": 3}


@pytest.mark.parametrize(("variance", "expected"), [("level", 4.5), ("length", 0.25)])
def test_variables_are_duration_and_variance(variance, expected):
    track = Track(np.array([0, 1, 3, 5, 6]), np.array([FRONT[0], FRONT[1], "none", FRONT[0]]))
    decibels = np.array([1.0, 4, 4, 9, 9, 7])
    actual = compute_variables(track, decibels, 0.5, FB.classes, Scoring(variance=variance))
    assert actual.tolist() == [0, 0, 2, expected, 1, 0]


def test_plain_arrays_predict_as_scikit_learn_does():
    rng = np.random.default_rng(2)
    rows, new = rng.normal(5, [1, 10, 0.1, 0], (2, 60, 4))
    target = rows[:, 0] + 0.2 * rows[:, 1]
    svr = make_pipeline(
        StandardScaler(), SVR(gamma=0.1 / 4, C=target.std(), epsilon=0.1 * target.std())
    )
    actual = fit_regression(rows, target, folds=[]).predict(new)
    np.testing.assert_allclose(actual, svr.fit(rows, target).predict(new), atol=0.02)


def test_tuning_finds_a_narrow_kernel_where_one_is_needed():
    rows, new = np.random.default_rng(3).uniform(-4, 4, (2, 80, 1))
    errors = [
        np.abs(fit_regression(rows, np.sin(rows[:, 0]), folds).predict(new) - np.sin(new.T)).mean()
        for folds in (create_group_folds(range(80), 4), [])
    ]
    assert errors[0] < 0.1 < errors[1]
