"""Every generic command on a pipeline that the package knows nothing about."""

import json

import pytest
from pyarrow import csv, parquet

from tests.jobs.thermometers import Recipe, ThermometerPipeline
from voxmill.jobs.commands import Evaluate, Features, Predict, Train
from voxmill.jobs.model_selection.sweep import Sweep
from voxmill.jobs.runner import run_command

PIPELINE = ThermometerPipeline()
CELSIUS = {
    **{f"fever/f{index}": 39 + index / 4 for index in range(6)},
    **{f"healthy/h{index}": 36 + index / 4 for index in range(6)},
}


@pytest.fixture
def inputs(tmp_path):
    for name, celsius in {**CELSIUS, "healthy/damaged": "n/a"}.items():
        path = tmp_path / "patients" / f"{name}.txt"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"{celsius}\n{celsius}\n")
    return [tmp_path / "patients"]


def test_features_omit_the_failed_case(inputs, tmp_path, options):
    outcome = run_command(Features(PIPELINE, inputs, tmp_path / "out", None, options=options))
    assert parquet.read_table(outcome.outputs[0])["celsius"].to_pylist() == [*CELSIUS.values()]
    assert list(outcome.failures) == ["damaged"]


def test_trained_model_predicts(inputs, tmp_path, options):
    model = tmp_path / "model"
    run_command(Train(PIPELINE, inputs, model, Recipe(), options=options))
    assert json.loads(model.read_bytes()) == 38.125
    outcome = run_command(Predict(PIPELINE, inputs, tmp_path / "out", model, options=options))
    assert csv.read_csv(outcome.outputs[0])["fever"].to_pylist() == [True] * 6 + [False] * 6


@pytest.mark.parametrize(("offset_celsius", "expected"), [(0, 1.0), (5, 0.5)])
def test_evaluation_scores_held_out_cases(inputs, tmp_path, options, offset_celsius, expected):
    run_command(
        Evaluate(PIPELINE, inputs, tmp_path / "out", Recipe(offset_celsius), options=options)
    )
    assert json.loads((tmp_path / "out/metrics.json").read_text()) == {"accuracy": expected}


def test_sweep_selects_the_best_candidate(inputs, tmp_path, options):
    arguments = Recipe(), {"offset_celsius": [-5, 0, 5]}, 3, None, None, 0, None
    run_command(Sweep(PIPELINE, inputs, tmp_path / "out", *arguments, options=options))
    metrics = json.loads((tmp_path / "out/metrics.json").read_text())
    assert (metrics["winner"]["settings"], metrics["nested_score"]) == ({"offset_celsius": 0}, 1)
