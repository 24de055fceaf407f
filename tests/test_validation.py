import dataclasses
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Literal, TypedDict, Unpack

import numpy as np
import pytest

from voxmill import audio, ct, force
from voxmill.errors import ParameterError
from voxmill.limits import FoldCount
from voxmill.validation import convert, validate_arguments


class ExtraOptions(TypedDict, total=False):
    side: Literal["left", "right"]


@validate_arguments
def return_arguments(
    path: str | Path,
    folds: FoldCount | None = None,
    formats: Sequence[Literal["nii", "nrrd"]] = (),
    slic: ct.Slic = ct.Slic(),
    **options: Unpack[ExtraOptions],
):
    return path, folds, formats, slic, options


def test_numpy_values_become_builtin_values():
    actual = ct.Slic(np.float32(9), window_hu=np.array([-5.0, 5.0]), iterations=np.int64(3))
    assert repr(actual) == repr(ct.Slic(9.0, window_hu=(-5.0, 5.0), iterations=3))
    assert ct.Forest(extra_trees=np.True_).extra_trees is True


def test_only_toml_turns_an_integer_into_a_float():
    """Store keys hash a value's JSON, in which 9 and 9.0 differ."""
    assert type(ct.Slic(9).size_mm) is int
    assert type(convert({"size_mm": 9}, ct.Slic, "slic").size_mm) is float


def test_configs_are_frozen_and_replace_validates():
    with pytest.raises(dataclasses.FrozenInstanceError):
        ct.Slic().size_mm = 9
    with pytest.raises(ParameterError, match="trees must be an integer from 1 to 10,000, got 0"):
        dataclasses.replace(ct.Forest(), trees=0)


@pytest.mark.parametrize(
    ("cls", "name", "value", "expected"),
    [
        (ct.Slic, "size_mm", math.nan, "a number from 0.02 to 500"),
        (ct.Slic, "size_mm", 10**400, "a number from 0.02 to 500"),
        (ct.Slic, "size_mm", "9", "a number from 0.02 to 500"),
        (ct.Slic, "size_mm", None, "a number from 0.02 to 500"),
        (ct.Slic, "window_hu", (1, 2, 3), "a list of 2 values"),
        (ct.Gabor, "wavelengths_mm", (), "a list of 1 to 16 values"),
        (ct.Gabor, "directions", 4, "one of 3, 6, 10"),
        (ct.Sift, "upright", "yes", "true or false"),
        (ct.Plain, "forest", force.Forest(), "a table or an instance of Forest"),
        (audio.Scoring, "inner_folds", 1, "0 or an integer from 2 to 10,000"),
        (force.Forest, "feature_share", 0, "a number above 0 and at most 1"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_error_names_the_field_the_limit_and_the_value(cls, name, value, expected):
    with pytest.raises(ParameterError) as error:
        cls(**{name: value})
    assert str(error.value) == f"{name} must be {expected}, got {value!r}"


def test_valid_arguments_are_passed_on():
    path = object()
    assert return_arguments(path, np.int64(2), "nii", side="left") == (
        (path, 2, ("nii",), ct.Slic(), {"side": "left"})
    )


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"folds": 1}, "folds must be an integer from 2 to 10,000, got 1"),
        ({"formats": ["nii", "png"]}, "formats must be one of nii, nrrd, got 'png'"),
        ({"slic": 9}, "slic must be a table or an instance of Slic, got 9"),
        ({"side": "top"}, "side must be one of left, right, got 'top'"),
        ({"fold": 2}, "fold is not a known key. Did you mean folds?"),
    ],
)
def test_invalid_argument_is_refused(keywords, message):
    with pytest.raises(ParameterError) as error:
        return_arguments("scan", **keywords)
    assert message in str(error.value)
