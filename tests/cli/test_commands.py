"""The options that each command has, and the keywords that they become."""

import importlib
import subprocess
import sys
from dataclasses import replace

import pytest

from voxmill import audio, ct, force
from voxmill.cli.commands import build_parser
from voxmill.cli.kinds import KINDS, get_preload
from voxmill.errors import ParameterError

JOB_COMMANDS = [f"{name} {verb}" for name, kind in KINDS.items() for verb in kind.verbs]
OTHER_COMMANDS = ["demo", "run", "status", "stop", "doctor", "store", "prune"]
REQUIRED_ARGUMENTS = {
    "experiment": "trees a --out a",
    "predict": "a --model a --out a",
    **dict.fromkeys(["status", "stop"], "a"),
    **dict.fromkeys(["demo", "doctor", "store", "prune"], ""),
}


def parse_keywords(command_line):
    arguments = build_parser().parse_args(command_line.split())
    return arguments.command.get_keywords(arguments)


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ("ct train", {}),
        ("ct train --recipe plain", {"recipe": ct.Plain()}),
        ("ct train --size-mm 9", {"recipe": ct.Cascade(ct.Slic(9))}),
        (
            "ct train --trees 5 --seed 2",
            {"recipe": ct.Cascade(forest=replace(ct.Cascade().forest, trees=5, seed=2))},
        ),
        (
            "ct evaluate --features hog,position --folds 3",
            {"recipe": ct.Plain(features=["position", "hog"]), "folds": 3},
        ),
        (
            "ct features --features hog --size-mm 9 --csv --series 3 --allow-gaps",
            {
                "features": ["hog"],
                "slic": ct.Slic(9),
                "csv": True,
                "series": "3",
                "allow_gaps": True,
            },
        ),
        (
            "ct predict --model m --export seg.nrrd,dicom-seg --intensity hu",
            {"model": "m", "export": ["seg.nrrd", "dicom-seg"], "intensity": "hu"},
        ),
        (
            "ct experiment trees --recipe plain --seed 1",
            {"varied": "trees", "recipe": ct.Plain(forest=ct.Forest(150, seed=1))},
        ),
        (
            "ct experiment patients --recipe cascade --patients 2,4",
            {"varied": "patients", "recipe": ct.Cascade(), "patients": [2, 4]},
        ),
        ("audio features --window-ms 30", {"mfcc": audio.Mfcc(window_ms=30, hop_ms=15)}),
        (
            "audio train --window-ms 30 --hop-ms 10",
            {"recipe": audio.Recipe(audio.Mfcc(window_ms=30, hop_ms=10))},
        ),
        (
            "audio train --rate-hz 8000",
            {"recipe": audio.Recipe(audio.Mfcc(8000), lower_rate=False)},
        ),
        (
            "audio evaluate --states 2 --inner-folds 3",
            {
                "recipe": audio.Recipe(
                    recogniser=audio.Recogniser(2), scoring=audio.Scoring(inner_folds=3)
                )
            },
        ),
        ("force train --tare-s 1", {"recipe": force.Recipe(tare_s=1)}),
        (
            "force train --recipe auto --classifier ridge --seed 4",
            {"recipe": force.Recipe("auto", classifier="ridge"), "seed": 4},
        ),
        (
            "force features --no-pose --rate-hz 100.5 --side left",
            {"reading": force.Reading(rate_hz=100.5, pose=False), "side": "left"},
        ),
        ("force features --pose p.csv", {"pose": "p.csv"}),
    ],
)
def test_options_become_keywords(command, expected):
    actual = parse_keywords(f"{command} a b --out out")
    assert actual.pop("out") == "out"
    assert (actual.pop("inputs", None) or actual.pop("datasets")) == ["a", "b"]
    assert actual == expected


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("ct train --recipe cascade --features hog", "--features is for --recipe plain"),
        ("ct experiment trees --patients 2", "--patients is for the experiment on patients"),
    ],
)
def test_conflicting_options_are_refused(command, message):
    with pytest.raises(ParameterError, match=message):
        parse_keywords(f"{command} data --out out")


@pytest.mark.parametrize("command", [*JOB_COMMANDS, *OTHER_COMMANDS])
def test_every_option_has_help(command, capsys):
    with pytest.raises(SystemExit, match="0"):
        build_parser().parse_args([*command.split(), "--help"])
    assert f"usage: voxmill {command}" in capsys.readouterr().out
    arguments = f"{command} {REQUIRED_ARGUMENTS.get(command.split()[-1], 'a --out a')}".split()
    options = build_parser().parse_args(arguments).command.list_options()
    assert [option.path for option in options if not option.description] == []


@pytest.mark.parametrize("kind", KINDS)
def test_preloaded_modules_exist(kind):
    for module in get_preload(kind, "train"):
        importlib.import_module(module)


def list_modules_after_help(command):
    code = "import sys, atexit, voxmill.cli.main as m; "
    code += "atexit.register(lambda: print(*sys.modules, file=sys.stderr)); m.main()"
    process = subprocess.run(
        [sys.executable, "-c", code, *command.split(), "--help"],
        capture_output=True,
        text=True,
        check=True,
    )
    return set(process.stderr.split())


@pytest.mark.parametrize("command", ["", *(f"{kind} train" for kind in KINDS), "run", "doctor"])
def test_help_imports_no_large_library(command):
    libraries = {"dask", "numba", "zarr", "scipy", "sklearn", "matplotlib", "pyarrow", "fsspec"}
    modules = list_modules_after_help(command)
    assert not modules & (libraries if command else {"numpy", *libraries})
    # Their lazy import proxies must not be there when a job runs.
    assert not [name for name in modules if name.startswith("voxmill.jobs")]
