import json

import pytest

from voxmill import audio, ct, force
from voxmill.config import from_json, get_base_class, has_effect, replace_paths, to_json
from voxmill.errors import ParameterError
from voxmill.jobs.ct.config import Recipe
from voxmill.validation import convert


def test_table_keeps_the_defaults_of_omitted_keys():
    recipe = convert({"forest": {"trees": 7}}, str | Recipe, "recipe", "cascade")
    assert isinstance(recipe, ct.Cascade) and recipe.forest.trees == 7
    assert replace_paths(recipe, {"forest.trees": ct.Cascade().forest.trees}) == ct.Cascade()


def test_name_selects_the_class():
    values = {"name": "plain", "slic.size_mm": 9, "features": ["hog", {"name": "position"}]}
    assert replace_paths(ct.Cascade(), values) == ct.Plain(
        slic=ct.Slic(size_mm=9.0), features=("hog", ct.Position())
    )


def test_list_items_are_addressed_by_name():
    recipe = ct.Plain(features=["position", ct.Hog(clip=0.5)])
    assert replace_paths(recipe, {"features.hog.cells": 3}).features == (
        ct.Position(),
        ct.Hog(cells=3, clip=0.5),
    )
    assert has_effect(recipe, "features.hog.cells")
    assert not has_effect(recipe, "features.sift.cells")
    assert not has_effect(recipe, "voxel_rows")


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"mfcc.windw_ms": 20}, "recipe.mfcc.windw_ms is not a known key. Did you mean window_ms?"),
        ({"recogniser.states": 2.5}, "recipe.recogniser.states must be an integer from 1 to 100"),
        ({"recogniser.states": True}, "must be an integer from 1 to 100, got True"),
        ({"recogniser.states": 0}, "must be an integer from 1 to 100, got 0"),
        ({"mfcc.window_ms": 10}, "recipe.mfcc: hop_ms must be at most window_ms (10), got 25"),
        ({"mfcc": 3}, "recipe.mfcc must be a table or an instance of Mfcc, got 3"),
        ({"mfcc": 3, "mfcc.bands": 20}, "recipe.mfcc.bands is also set by mfcc"),
    ],
)
def test_error_names_the_path(values, message):
    with pytest.raises(ParameterError) as error:
        replace_paths(audio.Recipe(), values, "recipe")
    assert message in str(error.value)


@pytest.mark.parametrize(
    "recipe",
    [
        ct.Cascade(),
        ct.Cascade(ct.Slic(size_mm=9)),
        ct.Plain(features=["gabor", "position", ct.Histogram((0, 50)), "sift", "hog"]),
        audio.Recipe(audio.Mfcc(window_ms=40), lower_rate=False),
        force.Recipe("auto", classifier="forest", forest=force.Forest(feature_share=0.5)),
    ],
)
def test_json_round_trip_preserves_values_and_number_types(recipe):
    name = {"name": recipe.name} if isinstance(recipe, Recipe) else {}
    fields = json.loads(json.dumps(name | to_json(recipe)))
    assert repr(from_json(get_base_class(recipe), fields)) == repr(recipe)


def test_feature_families_are_a_json_table():
    fields = to_json(ct.Plain(features=["position", ct.Histogram((0, 50))]))
    assert fields["features"] == {"position": {}, "histogram": {"edges_hu": (0, 50)}}
