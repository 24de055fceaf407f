"""Sweeps over force recipes. The recordings are synthetic."""

import json
import shutil
import zipfile
from dataclasses import asdict

import numpy as np
import pytest
from sklearn.metrics import make_scorer
from sklearn.model_selection import LeaveOneGroupOut, cross_validate

from benchmarks import force_data, sweep_peer, sweeps
from tests.jobs.force.helpers import read_metrics, read_rows
from voxmill import force
from voxmill.errors import FatalError, InputError, NothingDoneError, ParameterError
from voxmill.jobs.force import scoring
from voxmill.jobs.force.training import Trainer
from voxmill.jobs.model_selection.space import candidates
from voxmill.kernels.estimators.classifiers import LogisticClassifier, RankTransform

RECORDING_COUNT = 70
RIDGE = force.Recipe(classifier="ridge")


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    return force.simulate(tmp_path_factory.mktemp("extractions"), RECORDING_COUNT)


@pytest.fixture(scope="module")
def shared_options(client, tmp_path_factory):
    return {"client": client, "store": tmp_path_factory.mktemp("store")}


def run_sweep(dataset, out, *arguments, **options):
    force.sweep(dataset, out, *arguments, **options)
    return read_metrics(out)


def test_selections_and_the_nested_score_match_scikit_learn(dataset, tmp_path, shared_options):
    over = {
        "tare_s": [0.0, 0.1],
        "classifier": ["bayes", "logistic"],
        "bayes.threshold": [0.5, 1.5],
        "logistic.c": [0.1],
    }
    metrics = run_sweep(dataset, tmp_path / "out", over, folds=4, **shared_options)
    rows, columns, labels, folds = sweeps.prepare_peer_inputs(
        dataset, tmp_path, [0, 0.1], metrics, **shared_options
    )
    # Counts, since we pool the folds where scikit-learn would average their fractions.
    count_correct = make_scorer(lambda true, predicted: np.sum(true == predicted))
    search = sweep_peer.build_search(
        [candidate.recipe for candidate in candidates(force.Recipe(), over)], columns
    )
    expected = cross_validate(
        search.set_params(scoring=count_correct),
        rows,
        labels,
        groups=folds,
        cv=LeaveOneGroupOut(),
        params={"groups": folds},
        return_estimator=True,
    )
    assert metrics["nested_score"] == pytest.approx(expected["test_score"].sum() / RECORDING_COUNT)
    selected = [fold["chosen"]["candidate"] - 1 for fold in metrics["folds"]]
    assert selected == [search.best_index_ for search in expected["estimator"]]
    for fold, search in zip(metrics["folds"], expected["estimator"], strict=True):
        train_count = RECORDING_COUNT - len(fold["test_cases"])
        assert fold["inner_score"] == pytest.approx(3 * search.best_score_ / train_count)


def test_the_winner_is_what_evaluate_scores_and_train_gives(dataset, tmp_path, shared_options):
    recipe = force.Recipe("auto", forest=force.Forest(3))
    over = {"classifier": ["forest", "blend"], "forest.trees": [2, 6]}
    outcome = force.sweep(
        dataset, tmp_path, over, recipe, 3, seed=4, score="brier", **shared_options
    )
    names = [path.name for path in outcome.outputs]
    assert names == ["model", "ranking.csv", "metrics.json", "report.html"]
    metrics, table = read_metrics(tmp_path), read_rows(tmp_path / "ranking.csv")
    briers = [float(row["optimistic_brier"]) for row in table]
    assert (
        briers == sorted(set(briers)) == [c["optimistic"]["brier"] for c in metrics["candidates"]]
    )
    assert "optimistic: do not report" in (tmp_path / "report.html").read_text()

    winner = candidates(recipe, over)[metrics["winner"]["candidate"] - 1].recipe
    force.evaluate(dataset, tmp_path / "alone", winner, 3, seed=4, **shared_options)
    for name in ("accuracy", "macro_recall"):
        expected = read_metrics(tmp_path / "alone")[name]
        assert float(table[0][f"optimistic_{name}"]) == pytest.approx(expected)
    force.train(
        dataset, tmp_path / "trained", winner, 4, **{**shared_options, "store": tmp_path / "new"}
    )
    assert (tmp_path / "model").read_bytes() == (tmp_path / "trained").read_bytes()
    assert not force.predict(dataset, tmp_path / "model", tmp_path, **shared_options).failures


def test_a_model_file_records_default_classifier_settings(dataset, tmp_path, shared_options):
    force.train(dataset, tmp_path / "model", **shared_options)
    description = json.loads(zipfile.ZipFile(tmp_path / "model").read("model.json"))
    assert description["head"]["recipe"] == asdict(force.Recipe())


def test_shared_work_is_done_once_and_one_more_value_costs_only_itself(
    dataset, tmp_path, threaded_client, shared_options, record_calls
):
    options = {"client": threaded_client, "store": tmp_path / "store", "folds": 3}
    over = {**sweeps.OVER, "forest.trees": [1, 2, 3]}
    feature_calls, predict_calls = (
        record_calls(force.Recipe, "compute_features"),
        record_calls(Trainer, "predict_probabilities"),
    )
    rank_fits, logistic_fits = (
        record_calls(RankTransform, "fit"),
        record_calls(LogisticClassifier, "fit"),
    )
    metrics = run_sweep(dataset, tmp_path / "first", over, **options)
    assert len(metrics["candidates"]) == 24 * 2
    assert len(feature_calls) == 2 * RECORDING_COUNT
    # Three outer training sets, and three inner ones of which each serves two outer folds.
    assert len(predict_calls) == 48 * 6
    # The winner's own training can add one.
    assert len(rank_fits) - 2 * 6 in (0, 1)
    assert len(logistic_fits) - 2 * 6 * (4 + 1) in (0, 1)

    predict_calls.clear()
    over["logistic.c"] = [7.0, *over["logistic.c"]]
    run_sweep(dataset, tmp_path / "more", over, **options)
    assert [recipe.logistic.c for _, recipe in predict_calls] == [7.0] * 2 * 6
    assert len(feature_calls) == 2 * RECORDING_COUNT
    run_sweep(dataset, tmp_path / "two workers", over, folds=3, **shared_options)
    for name in ("model", "ranking.csv", "metrics.json"):
        actual, expected = (tmp_path / out / name for out in ("more", "two workers"))
        assert actual.read_bytes() == expected.read_bytes()


def test_an_interrupted_sweep_computes_only_the_rest(
    dataset, tmp_path, threaded_client, monkeypatch
):
    scored, max_calls, original = [], [4], Trainer.predict_probabilities

    def predict_or_fail(trainer, recipe):
        if len(scored) == max_calls[0]:
            raise FatalError("the disk is full")
        scored.append(tuple(trainer.train))
        return original(trainer, recipe)

    monkeypatch.setattr(Trainer, "predict_probabilities", predict_or_fail)
    arguments = dataset, tmp_path, {"ridge.width": [1]}, RIDGE
    with pytest.raises(FatalError):
        force.sweep(*arguments, client=threaded_client, store=tmp_path / "store")
    max_calls[0] = None
    assert not force.sweep(*arguments, client=threaded_client, store=tmp_path / "store").failures
    assert len(scored) == len(set(scored)) == 10


def test_shuffled_labels_give_chance_though_the_ranking_is_optimistic(tmp_path, shared_options):
    rng = np.random.default_rng(0)
    noise = [("ab"[number % 2], rng.normal(size=(6, 30))) for number in range(40)]
    dataset = force_data.write_dataset(tmp_path / "noise", noise, 100)
    recipe = force.Recipe(classifier="forest", forest=force.Forest(1))
    over = {"forest.feature_share": np.linspace(0.02, 1, 30)}
    nested, best = [], []
    for seed in range(4):
        labels = rng.permutation(["a", "b"] * 20)
        dataset.write_text("file,label\n" + "".join(f"{i}.csv,{x}\n" for i, x in enumerate(labels)))
        metrics = run_sweep(dataset, tmp_path / "out", over, recipe, seed=seed, **shared_options)
        nested.append(metrics["nested_score"])
        best.append(metrics["candidates"][0]["optimistic"]["accuracy"])
    # The standard error of 160 guesses is 0.04.
    assert 0.4 < np.mean(nested) < 0.6 < np.mean(best)


@pytest.mark.parametrize("inner_folds", [None, 2])
def test_groups_and_copies_are_not_split_at_either_level(
    dataset, tmp_path, shared_options, inner_folds
):
    table = shutil.copytree(dataset.parent, tmp_path / "set") / dataset.name
    rows = read_rows(table)
    shutil.copy(table.with_name(rows[0]["file"]), table.with_name("copy.csv"))
    with table.open("a") as file:
        print(*{**rows[0], "file": "copy.csv", "group": "other"}.values(), sep=",", file=file)
    group_by_name = {row["file"].removesuffix(".csv"): row["group"] for row in rows}
    group_by_name["copy"] = rows[0]["group"]
    metrics = run_sweep(
        table, tmp_path, {"ridge.width": [1, 2]}, RIDGE, 4, inner_folds, **shared_options
    )
    for fold in metrics["folds"]:
        parts = [fold["test_cases"], *fold["inner_test_cases"]]
        assert len(parts) == 1 + (inner_folds or 3)
        assert sorted(name for part in parts for name in part) == sorted(group_by_name)
        assert sum(len({group_by_name[name] for name in part}) for part in parts) == 5


def test_candidates_and_cases_fail_alone(dataset, tmp_path, threaded_client, monkeypatch):
    table = shutil.copytree(dataset.parent, tmp_path / "set") / dataset.name
    table.with_name("synthetic_003.csv").write_text("nothing")
    durations_s = [
        float(read_rows(table.with_name(r["file"]))[-1]["time"]) for r in read_rows(table)[4:9]
    ]
    original = scoring.score_recipes

    def score_or_fail(training_table, recipes, split):
        if len(split.train) < 30 and any(recipe.ridge.width == 2 for recipe in recipes):
            raise MemoryError("out of memory")
        return original(training_table, recipes, split)

    monkeypatch.setattr(scoring, "score_recipes", score_or_fail)
    options = {"client": threaded_client, "store": tmp_path / "store"}
    over = {"tare_s": [999, min(durations_s) + 0.01, 0], "ridge.width": [2, 1]}
    failures = force.sweep(table, tmp_path, over, RIDGE, 3, **options).failures
    assert list(failures) == [*(f"candidate {n}" for n in range(1, 6)), "synthetic_003"]
    assert "loses cases that other candidates use" in failures["candidate 3"]
    assert failures["candidate 5"].endswith(
        "(tare_s = 0, ridge.width = 2): MemoryError: out of memory"
    )
    assert read_metrics(tmp_path)["winner"]["settings"] == {"tare_s": 0, "ridge.width": 1}
    assert [row["rank"] for row in read_rows(tmp_path / "ranking.csv")] == ["1", *[""] * 5]
    with pytest.raises(NothingDoneError, match="out of memory"):
        force.sweep(table, tmp_path / "none", {"ridge.width": [2]}, RIDGE, 3, **options)


def test_too_many_folds_and_a_users_file_at_the_model_path_are_refused(
    dataset, tmp_path, shared_options
):
    with pytest.raises(ParameterError, match="5 inner folds need 5"):
        force.sweep(dataset, tmp_path, {"tare_s": [0]}, inner_folds=5, **shared_options)
    (tmp_path / "model").write_text("notes")
    with pytest.raises(InputError, match="is not a model"):
        force.sweep(dataset, tmp_path, {"tare_s": [0]}, **shared_options)
