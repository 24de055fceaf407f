"""The figures of a cross-validation, as `metrics.json` and `predictions.csv` give them."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from voxmill.jobs.force.dataset import ForceDataset
from voxmill.jobs.force.inference import build_prediction_table
from voxmill.kernels.arrays import Array
from voxmill.storage.force.teeth import is_same_jaw, is_same_or_adjacent
from voxmill.storage.store import Record


class Scores(NamedTuple):
    """One model's results on a test set."""

    test: list[int]
    probabilities: list[list[float]]
    """(test cases, classes)."""
    train_accuracy: float
    kept_features: list[int]
    members: list[str]

    @property
    def predicted(self) -> Array:
        return np.asarray(np.argmax(self.probabilities, axis=1))


type Repeats = Sequence[Sequence[Scores]]
"""For each repeat, the scores of each fold."""


def compute_metrics(
    dataset: ForceDataset, repeats: Repeats, shuffled_accuracies: Sequence[float]
) -> Record:
    """Return the figures of `metrics.json`. Each prediction counts once, in any fold or repeat."""
    classes, features, labels = dataset.metadata.classes, dataset.metadata.features, dataset.labels
    all_folds = [scores for folds in repeats for scores in folds]
    counts = np.zeros((len(repeats), len(classes), len(classes)), int)
    for repeat_counts, folds in zip(counts, repeats, strict=True):
        for scores in folds:
            np.add.at(repeat_counts, (labels[scores.test], scores.predicted), 1)
    accuracies, confusion = counts.trace(axis1=1, axis2=2) / len(labels), counts.sum(axis=0)
    correct, true, predicted = confusion.diagonal(), confusion.sum(axis=1), confusion.sum(axis=0)
    by_class = {
        "precision": correct / np.maximum(predicted, 1),
        "recall": correct / true,
        "f1": 2 * correct / (true + predicted),
    }
    kept_columns = [column for scores in all_folds for column in scores.kept_features]
    kept_fractions = np.bincount(kept_columns, minlength=len(features)) / len(all_folds)
    metrics: Record = {
        "recordings": len(labels),
        "accuracy": accuracies.mean(),
        "accuracy_by_repeat": accuracies,
        "train_accuracy": np.mean([scores.train_accuracy for scores in all_folds]),
        "majority_accuracy": true.max() / true.sum(),
        **{f"macro_{name}": values.mean() for name, values in by_class.items()},
        "classes": {
            class_name: {
                "recordings": true[index] // len(repeats),
                **{name: values[index] for name, values in by_class.items()},
            }
            for index, class_name in enumerate(classes)
        },
        "confusion": confusion,
        "folds": [
            {"repeat": repeat, "fold": fold, **_compute_fold_metrics(scores, labels)}
            for repeat, folds in enumerate(repeats, 1)
            for fold, scores in enumerate(folds, 1)
        ],
        "features_kept": dict(zip(features, kept_fractions, strict=True)),
    }
    if dataset.has_tooth_labels:
        for name, is_close in (
            ("right_jaw", is_same_jaw),
            ("right_or_neighbour", is_same_or_adjacent),
        ):
            mask = np.array([[is_close(a, b) for b in classes] for a in classes])
            metrics[name] = confusion[mask].sum() / confusion.sum()
    if shuffled_accuracies:
        extreme_count = sum(accuracy >= accuracies[0] for accuracy in shuffled_accuracies)
        metrics["permutation_test"] = {
            "accuracy": accuracies[0],
            "shuffled_accuracies": shuffled_accuracies,
            "p_value": (1 + extreme_count) / (1 + len(shuffled_accuracies)),
        }
    return metrics


def tabulate_predictions(dataset: ForceDataset, repeats: Repeats) -> Mapping[str, Array]:
    """Return the test predictions by repeat, and then in the data set's order."""
    rows = sorted(
        (repeat, index, fold, probabilities)
        for repeat, folds in enumerate(repeats, 1)
        for fold, scores in enumerate(folds, 1)
        for index, probabilities in zip(scores.test, scores.probabilities, strict=True)
    )
    repeat_numbers, indices, fold_numbers, probabilities = zip(*rows, strict=True)
    cases = [dataset.cases[index] for index in indices]
    extra = {"true": [case.label for case in cases], "repeat": repeat_numbers, "fold": fold_numbers}
    return build_prediction_table(cases, dataset.metadata.classes, np.array(probabilities), **extra)


def describe_equal_repeats(repeats: Repeats) -> list[str]:
    """Return a note if some repeats had the same folds."""
    partitions = {frozenset(tuple(scores.test) for scores in folds) for folds in repeats}
    if len(partitions) == len(repeats):
        return []
    return [
        f"{len(repeats)} repeats gave only {len(partitions)} different cut(s) into folds, as "
        "happens with few groups, so their spread understates how uncertain the accuracy is."
    ]


def _compute_fold_metrics(scores: Scores, labels: Array) -> Record:
    return {
        "train_recordings": len(labels) - len(scores.test),
        "test_recordings": len(scores.test),
        "train_accuracy": scores.train_accuracy,
        "test_accuracy": np.mean(scores.predicted == labels[scores.test]),
        "features_kept": len(scores.kept_features),
        "model": scores.members,
    }
