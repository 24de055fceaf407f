"""Every count and size has a limit, which its error message and the docs state."""

import dataclasses
import re
from pathlib import Path

import pytest

from tests.public_api import CONFIG_CLASSES, FUNCTIONS
from voxmill import ct
from voxmill.cli.main import main
from voxmill.errors import NothingDoneError, ParameterError
from voxmill.jobs.ct.phantom_files import write_phantom
from voxmill.limits import JobCount, WorkerCount, check_supervoxel_count
from voxmill.validation import (
    describe_hint,
    get_alternatives,
    get_field_hints,
    get_item_hint,
    get_keywords,
    strip_bounds,
)

CONFIGS = [cls() for cls in CONFIG_CLASSES.values() if cls is not ct.Boosting]
CONFIGS.append(ct.Cascade().first_voxel_stage)


def list_number_hints(hint):
    """Return the alternatives of `hint`, or of its items, that are numbers."""
    alternatives = get_alternatives(get_item_hint(hint) or hint)
    return [item for item in alternatives if strip_bounds(item) in (int, float)]


@pytest.mark.parametrize(
    ("config", "name"),
    [
        pytest.param(config, name, id=f"{type(config).__name__}.{name}")
        for config in CONFIGS
        for name, hint in get_field_hints(type(config)).items()
        if list_number_hints(hint) and not get_item_hint(hint)
    ],
)
def test_every_numeric_field_refuses_a_huge_value(config, name):
    with pytest.raises(ParameterError, match=rf"{name} must be .*( to|at most) \d"):
        dataclasses.replace(config, **{name: 10**30})


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("ct train data --trees 100000000", "trees must be an integer from 1 to 10,000"),
        ("ct features data --size-mm 0.01", "size_mm must be a number from 0.02 to 500"),
        ("ct features data --workers 10000", "workers must be an integer from 1 to"),
        (
            "ct experiment patients data --patients 1,9999999",
            "patients must be an integer from 1 to 100,000",
        ),
        ("audio train data --mixtures 100000", "mixtures must be an integer from 1 to 256"),
        (
            "audio features data --rate-hz 100000000",
            "rate_hz must be an integer from 1,000 to 384,000",
        ),
        ("force evaluate data --repeats 100000000", "repeats must be an integer from 1 to 1,000"),
        (
            "force evaluate data --permutations 100000000",
            "permutations must be an integer from 0 to 100,000",
        ),
    ],
)
def test_error_names_the_limit(command, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert main([*command.split(), "--out", "out"]) == 2
    assert message in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


def test_supervoxel_count_is_limited_by_the_scan(tmp_path, options):
    write_phantom(tmp_path / "data", 0)
    with pytest.raises(NothingDoneError, match="the limit for this scan is 262,144"):
        ct.features(tmp_path / "data", tmp_path / "out", slic=ct.Slic(size_mm=0.5), **options)


@pytest.mark.parametrize(
    ("chunk", "message"),
    [
        ((1, 1, 1), "at least 4,096 voxels"),
        ((16, 16, 15), "at least 4,096"),
        (64, "a list of 3 values"),
    ],
)
def test_invalid_chunk_is_refused(chunk, message, tmp_path):
    with pytest.raises(ParameterError, match=message):
        ct.supervoxels(tmp_path / "scan.nii", tmp_path / "out.nii", chunk=chunk)


def test_docs_state_every_limit():
    page = (Path(__file__).parents[1] / "docs/limits.md").read_text()
    documented = {
        (name, limit)
        for names, limit in re.findall(r"^\| (`.*`) \| (.*) \|$", page, re.MULTILINE)
        for name in re.findall(r"`(\w+)`", names)
    }
    hints = [("jobs", JobCount)]
    for public in (*CONFIG_CLASSES.values(), *FUNCTIONS.values()):
        hints += [(name, item.annotation) for name, item in get_keywords(public).items()]
    actual = {
        (name, describe_hint(number).split(maxsplit=2)[2].removeprefix("from ").removeprefix("of "))
        for name, hint in hints
        for number in list_number_hints(hint)
        if number not in (int, float, WorkerCount)
    }
    assert {(name, limit) for name, limit in documented if name != "workers"} == actual


def test_default_supervoxel_size_suits_a_coarse_scan():
    arguments = "head", (128, 128, 128), (3, 5.4, 5.4)
    check_supervoxel_count(*arguments, ct.Slic().size_mm)
    with pytest.raises(ParameterError, match="raise --size-mm"):
        check_supervoxel_count(*arguments, 3)
