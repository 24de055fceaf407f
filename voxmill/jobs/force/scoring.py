"""Scores classifiers on held-out rows, with true or shuffled labels. All of it runs on workers."""

from collections.abc import Sequence

import numpy as np

from voxmill.jobs.folds import Fold, create_repeated_folds
from voxmill.jobs.force.config import Recipe
from voxmill.jobs.force.model import ForceModel
from voxmill.jobs.force.training import Trainer, TrainingTable, get_member_configs
from voxmill.jobs.models import StoredModel
from voxmill.jobs.pipeline import Split, Totals
from voxmill.kernels.arrays import Array
from voxmill.kernels.estimators.voting import VotingEnsemble
from voxmill.storage.store import Record


def score_fold(table: TrainingTable, recipe: Recipe, fold: Fold) -> Record:
    """Train on one side of `fold`, and return the fields of the other side's `Scores`."""
    return _score_ensemble(table, Trainer(table, fold.train).fit_ensemble(recipe), fold.test)


def score_model(
    table: TrainingTable, model: StoredModel[ForceModel], test: Sequence[int]
) -> Record:
    """Return the fields of `Scores`, for a model that was trained on the other rows."""
    return _score_ensemble(table, model.load().ensemble, list(test))


def score_recipes(
    table: TrainingTable, recipes: Sequence[Recipe], split: Split
) -> list[list[Totals]]:
    """Return each recipe's totals on each test set, with the partial fits shared among them."""
    test = [index for indices in split.tests for index in indices]
    trainer = Trainer(table, split.train, test)
    ends = np.cumsum([len(indices) for indices in split.tests])[:-1]
    labels = np.split(table.labels[test], ends)

    def get_cache_keys(recipe: Recipe) -> str:
        return repr([config.cache_key for config in get_member_configs(recipe).values()])

    # The cache of partial fits is bounded, so recipes that share one follow each other.
    totals = {
        recipe: list(map(sum_totals, np.split(trainer.predict_probabilities(recipe), ends), labels))
        for recipe in sorted(recipes, key=get_cache_keys)
    }
    return [totals[recipe] for recipe in recipes]


def sum_totals(probabilities: Array, labels: Array) -> Totals:
    """Return the totals of a sweep's metrics, from (cases, classes) and the true classes."""
    class_count = probabilities.shape[1]
    correct = np.bincount(labels[probabilities.argmax(axis=1) == labels], minlength=class_count)
    squared_error = ((probabilities - np.eye(class_count)[labels]) ** 2).sum()
    return {
        "accuracy": ([int(correct.sum())], [len(labels)]),
        "macro_recall": (correct.tolist(), np.bincount(labels, minlength=class_count).tolist()),
        "brier": ([float(squared_error)], [len(labels)]),
    }


def score_permutations(
    table: TrainingTable, recipe: Recipe, fold_count: int, numbers: Sequence[int]
) -> Record:
    """Return the accuracy of the whole procedure, selection included, for each numbered shuffle."""
    accuracies, groups = [], table.groups.tolist()
    for number in numbers:
        rng = np.random.default_rng([table.seed, number, 1])
        labels = shuffle_labels(table.labels, table.groups, rng)
        [folds] = create_repeated_folds(labels.tolist(), groups, fold_count, table.seed, 1)
        correct_count = 0
        for train, test in folds:
            ensemble = Trainer(table._replace(labels=labels), train).fit_ensemble(recipe)
            predicted = ensemble.predict_probabilities(table.rows[test]).argmax(axis=1)
            correct_count += int((predicted == labels[test]).sum())
        accuracies.append(correct_count / len(labels))
    return {"accuracies": accuracies}


def shuffle_labels(labels: Array, groups: Array, rng: np.random.Generator) -> Array:
    """Shuffle within each group that has several labels, and else between whole groups."""
    members = [np.flatnonzero(groups == group) for group in np.unique(groups)]
    uniform = [indices for indices in members if np.ptp(labels[indices]) == 0]
    shuffled = labels.copy()
    for indices in members:
        shuffled[indices] = rng.permutation(labels[indices])
    for indices, source in zip(uniform, rng.permutation(len(uniform)), strict=True):
        shuffled[indices] = labels[uniform[source][0]]
    return shuffled


def _score_ensemble(table: TrainingTable, ensemble: VotingEnsemble, test: list[int]) -> Record:
    probabilities = ensemble.predict_probabilities(table.rows)
    is_correct = probabilities.argmax(axis=1) == table.labels
    return {
        "test": test,
        "probabilities": probabilities[test].tolist(),
        "train_accuracy": float(np.delete(is_correct, test).mean()),
        "kept_features": np.flatnonzero(ensemble.select_features(table.rows.shape[1])).tolist(),
        "members": list(ensemble.member_scales),
    }
