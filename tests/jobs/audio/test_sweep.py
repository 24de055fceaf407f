"""An audio sweep shares work, and agrees with `evaluate` and `train`. The audio is synthetic."""

import json
from importlib import import_module

import pytest

from voxmill import audio
from voxmill.errors import ParameterError
from voxmill.jobs.audio import hmms
from voxmill.jobs.model_selection.space import candidates
from voxmill.kernels.audio.hmm_bank import HmmBank

SMALL = audio.Recipe(
    recogniser=audio.Recogniser(mixtures=1, iterations=2, adaptation_passes=1),
    scoring=audio.Scoring(tuning_folds=0),
)


@pytest.fixture(scope="module")
def table(client, tmp_path_factory):
    directory = tmp_path_factory.mktemp("sessions")
    return audio.simulate(directory, 6, 3, 12, client=client, store=directory / "store").outputs[0]


def read_metrics(directory):
    return json.loads((directory / "metrics.json").read_text())


def test_no_hmm_is_trained_twice_when_scoring_or_decoding_vary(
    table, tmp_path, threaded_client, options, record_calls
):
    threaded = {"client": threaded_client, "store": tmp_path / "threaded"}
    over = {"scoring.variance": ["level", "length"], "recogniser.switch_penalty": [10.0]}
    # The attribute `voxmill.jobs.audio.features` is the command.
    extractions = record_calls(import_module("voxmill.jobs.audio.features"), "compute_mfcc")
    trainings, adaptations = record_calls(hmms, "train_hmm"), record_calls(HmmBank, "adapt")
    audio.sweep(table, tmp_path, over, SMALL, **threaded)
    # Once to each training user of the six fits and the winner, and to a candidate's test users.
    assert len(adaptations) == (3 * 2 + 3 * 1 + 3) + 2 * (3 * 1 + 3 * 2)
    over["recogniser.switch_penalty"] = [10.0, 200.0]
    audio.sweep(table, tmp_path, over, SMALL, **threaded)
    assert len(extractions) == 6
    inputs = [b"".join(segment.tobytes() for segment in segments) for segments, *_ in trainings]
    assert len(inputs) == len(set(inputs)) > 7 * 7

    metrics = read_metrics(tmp_path)
    errors = [candidate["optimistic"]["error_ratio"] for candidate in metrics["candidates"]]
    assert errors == sorted(errors) and errors[0] < errors[-1]
    recipes = [candidate.recipe for candidate in candidates(SMALL, over)]
    audio.train(table, tmp_path / "trained", recipes[metrics["winner"]["candidate"] - 1], **options)
    assert (tmp_path / "model").read_bytes() == (tmp_path / "trained").read_bytes()
    [actual] = (item["optimistic"] for item in metrics["candidates"] if item["candidate"] == 4)
    audio.evaluate(table, tmp_path / "evaluation", recipes[3], **options)
    expected = read_metrics(tmp_path / "evaluation")
    assert 100 * actual["error_ratio"] == pytest.approx(
        expected["error_ratio_percent"]["Total"]["Proposed"]
    )
    assert 100 * actual["frames_right"] == pytest.approx(
        expected["recognition"]["HMM-7"]["frames_right_percent"]
    )


def test_scoring_candidates_share_decoding_and_equal_separate_training(
    table, tmp_path, threaded_client, record_calls
):
    threaded = {"client": threaded_client, "store": tmp_path / "store"}
    over = {"scoring.inner_strokes": ["fine", "rough"], "scoring.others": ["union"]}
    calls = record_calls(HmmBank, "decode")
    audio.sweep(table, tmp_path / "sweep", over, SMALL, **threaded)
    # A training recording is decoded with the basic and the tailored sets of both candidates at
    # once, in the six fits and the winner's. A test recording is decoded for each candidate.
    assert 0 < len(calls) <= 2 * (3 * 4 + 3 * 2 + 6) + 2 * (3 * 2 + 3 * 4)

    lines = table.read_text().splitlines()
    subset = table.with_name("two-users.csv")
    subset.write_text("\n".join(lines[:5]))
    for candidate in candidates(SMALL, over):
        call_count = len(calls)
        audio.train(subset, tmp_path / "stored", candidate.recipe, **threaded)
        assert len(calls) == call_count
        separate = threaded | {"store": tmp_path / "separate"}
        audio.train(subset, tmp_path / "trained", candidate.recipe, **separate)
        assert (tmp_path / "stored").read_bytes() == (tmp_path / "trained").read_bytes()


def test_a_data_set_without_scores_is_ranked_by_frame_accuracy(table, tmp_path, options):
    lines = [",".join(line.split(",")[:3]) for line in table.read_text().splitlines()]
    unscored, over = table.with_name("unscored.csv"), {"mfcc.window_ms": [30, 80]}
    unscored.write_text("\n".join(lines))
    audio.sweep(unscored, tmp_path, over, SMALL, **options)
    scores = [candidate["optimistic"] for candidate in read_metrics(tmp_path)["candidates"]]
    assert list(scores[0]) == ["frames_right"]
    assert scores[0]["frames_right"] > scores[1]["frames_right"]
    with pytest.raises(ParameterError, match="cannot give error_ratio: use frames_right"):
        audio.sweep(unscored, tmp_path, over, SMALL, score="error_ratio", **options)
    with pytest.raises(ParameterError, match="scoring has no effect"):
        audio.sweep(unscored, tmp_path, {"scoring.neighbours": [3, 5]}, SMALL, **options)
