import re
import tomllib
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from voxmill import audio, ct, force
from voxmill.config import get_base_class, list_paths
from voxmill.errors import ParameterError
from voxmill.jobs.model_selection.space import candidates

PLAIN, CASCADE, PAPER, AUTO = ct.Plain(), ct.Cascade(), force.Recipe(), force.Recipe("auto")
RANGES = {
    "slic.size_mm": {"low": 5, "high": 10},
    "forest.trees": {"low": 1, "high": 1000, "log": True},
    "forest.extra_trees": [True, False],
}


def list_recipes(*arguments):
    return [candidate.recipe for candidate in candidates(*arguments)]


def test_grid_applies_every_combination_to_the_recipe():
    over = tomllib.loads('"mfcc.window_ms" = [40, 60.5]\nrecogniser.states = [2, 5]')
    assert list_recipes(audio.Recipe(audio.Mfcc(bands=30)), over) == [
        audio.Recipe(audio.Mfcc(window_ms=window, bands=30), audio.Recogniser(states))
        for window in (40, 60.5)
        for states in (2, 5)
    ]


def test_setting_multiplies_only_the_classifiers_that_use_it():
    over = {
        "classifier": ["forest", "logistic", "bayes", "blend"],
        "forest.trees": np.array([5, 9, 5]),
        "logistic.c": (0.1, 1, 10),
    }
    actual = candidates(PAPER, over)
    assert len(actual) == 2 + 3 + 1 + 2 * 3
    assert actual[2].settings == {"classifier": "logistic", "logistic.c": 0.1}
    assert actual[2].recipe == force.Recipe(classifier="logistic", logistic=force.Logistic(0.1))


def test_ct_recipe_class_and_feature_families_can_vary():
    over = {
        "name": ["cascade", "plain"],
        "slic.size_mm": [9],
        "features": [["position"], [{"name": "histogram"}, "position"]],
        "features.histogram.edges_hu": [[0, 100], [-50, 0, 50]],
        "first_voxel_stage.trees": [7],
    }
    assert list_recipes(ct.Plain(max_rows=50), over) == [
        ct.Cascade(ct.Slic(9), first_voxel_stage=ct.Boosting(7, 0.2, 0.2)),
        ct.Plain(ct.Slic(9), ["position"], max_rows=50),
        ct.Plain(ct.Slic(9), ["position", ct.Histogram((0, 100))], max_rows=50),
        ct.Plain(ct.Slic(9), ["position", ct.Histogram((-50, 0, 50))], max_rows=50),
    ]


@given(st.integers(0, 1000), st.integers(1, 12))
def test_samples_are_distinct_in_range_and_a_prefix_of_longer_runs(seed, count):
    samples = list_recipes(PLAIN, RANGES, count, seed)
    assert len(set(samples)) == count
    assert all(
        5 <= recipe.slic.size_mm <= 10 and 1 <= recipe.forest.trees <= 1000 for recipe in samples
    )
    assert list_recipes(PLAIN, dict(reversed(RANGES.items())), count + 3, seed)[:count] == samples
    assert list_recipes(PLAIN, RANGES, count, seed + 1) != samples


def test_range_follows_the_field_type_and_its_scale():
    samples = list_recipes(PLAIN, RANGES, 200)
    assert 20 < np.median([recipe.forest.trees for recipe in samples]) < 50
    assert 7 < np.median([recipe.slic.size_mm for recipe in samples]) < 8
    assert len({recipe.slic.size_mm for recipe in samples}) > 150
    all_values = list_recipes(PLAIN, {"forest.trees": {"low": 2, "high": 4}}, 10)
    assert sorted(recipe.forest.trees for recipe in all_values) == [2, 3, 4]


def test_range_may_start_at_an_exclusive_bound():
    samples = list_recipes(PLAIN, {"forest.feature_share": {"low": 0, "high": 1}}, 20)
    assert all(0 < recipe.forest.feature_share <= 1 for recipe in samples)


@pytest.mark.parametrize(
    ("recipe", "over", "random", "message"),
    [
        (PLAIN, {"slic.sise_mm": [5]}, None, "Did you mean slic.size_mm?"),
        (AUTO, {"trees": [5]}, None, "Did you mean forest.trees?"),
        (AUTO, {"forest.trees": [5, 0]}, None, "with forest.trees = 0"),
        (AUTO, {"forest.trees": ["5"]}, None, "must be an integer"),
        (AUTO, {"forest.trees": 5}, None, "must be a list"),
        (AUTO, {"forest.trees": []}, None, "must be a list"),
        (AUTO, {}, None, "something to vary"),
        (AUTO, {"classifier": ["svm"]}, None, "one of bayes, logistic"),
        (PAPER, {"forest.trees": [5, 9]}, None, "forest.trees has no effect"),
        (CASCADE, {"features": [["hog"]]}, None, "features has no effect"),
        (PLAIN, {"features.hog.cells": [2]}, None, "features.hog.cells has no effect"),
        (PLAIN, {"features": [["hug"]]}, None, "one of position"),
        (PLAIN, {"name": ["plane"]}, None, "name must be one of"),
        (PLAIN, RANGES, None, "is a range: list its values, or set random"),
        (PLAIN, RANGES, 0, "random must be an integer from 1"),
        (PLAIN, {"max_rows": {"low": 5, "hihg": 9}}, 3, "Did you mean high?"),
        (PLAIN, {"max_rows": {"low": 9, "high": 5}}, 3, "needs low < high"),
        (AUTO, {"tare_s": {"low": 0, "high": 5, "log": True}}, 3, "needs 0 < low"),
        (AUTO, {"name": {"low": "a", "high": "b"}}, 3, "is not a number"),
        (PLAIN, {"max_rows": range(1, 2000), "forest.seed": range(99)}, None, "draw fewer"),
        (audio.Recipe(), {"mfcc.window_ms": [50, 10]}, None, "window_ms = 10: mfcc: hop_ms"),
    ],
)
def test_invalid_space_is_refused(recipe, over, random, message):
    with pytest.raises(ParameterError, match=re.escape(message)):
        candidates(recipe, over, random)


def test_docs_list_every_path():
    page = (Path(__file__).parents[3] / "docs/sweeps.md").read_text()
    for recipe in (ct.Plain(), audio.Recipe(), force.Recipe()):
        for key in list_paths(get_base_class(recipe)):
            forms = key, f"{key}.*", f"{key.rpartition('.')[0]}.*"
            assert any(f"`{form}`" in page for form in forms), key


def test_invalid_space_is_refused_before_any_work(tmp_path):
    for kind in (ct, audio, force):
        with pytest.raises(ParameterError, match="is not a key"):
            kind.sweep("absent.csv", tmp_path / "out", {"typo": [1]}, store=tmp_path / "store")
    with pytest.raises(ParameterError, match="score must be one of accuracy"):
        force.sweep("absent.csv", tmp_path, {"tare_s": [1]}, score="dice", store=tmp_path / "store")
    assert not list(tmp_path.iterdir())
