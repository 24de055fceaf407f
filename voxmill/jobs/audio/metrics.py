"""Compares recognitions with the true labels and scores."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from voxmill.jobs.audio.config import Recipe
from voxmill.jobs.audio.dataset import Example
from voxmill.jobs.audio.inference import Recognition, recognise_user
from voxmill.jobs.audio.model import METHODS, PROPOSED, SHMM_100, AudioModel, get_named_sets
from voxmill.jobs.models import StoredModel
from voxmill.jobs.pipeline import Totals
from voxmill.kernels.arrays import Array
from voxmill.kernels.audio.brushing import ARCHITECTURES, SCORES, HmmSet, get_max_score
from voxmill.kernels.audio.tracks import NONE, Track
from voxmill.storage.store import Record


@dataclass(frozen=True)
class Comparison:
    """An example, and its recognition by a model that was not trained on its user."""

    example: Example
    recognition: Recognition
    unadapted_tracks: Mapping[str, Track] = field(default_factory=dict)
    """Only in an evaluation, like `fold_number`."""
    fold_number: int = 0

    def compute_error_ratios(self, method: str) -> dict[str, float]:
        """Return the absolute error of each known score, as a fraction of its maximum."""
        return {
            score: abs(estimate - self.example.scores[score]) / get_max_score(score)
            for score, estimate in self.recognition.scores.get(method, {}).items()
            if score in self.example.scores
        }


def compare_user(model: StoredModel[AudioModel], examples: Sequence[Example]) -> list[Comparison]:
    """On a worker, recognise one user's examples."""
    recognitions = recognise_user(model, [example.recording for example in examples])
    return list(map(Comparison, examples, recognitions))


def compare_user_with_baselines(
    model: StoredModel[AudioModel], examples: Sequence[Example]
) -> list[Comparison]:
    """Like `compare_user`, with the tracks without adaptation and the scores of SHMM-100."""
    recordings = [example.recording for example in examples]
    adapted, unadapted = (recognise_user(model, recordings, adapt) for adapt in (True, False))
    estimators = [item for item in model.load().estimators if item.method == SHMM_100]
    comparisons = []
    for example, recognition, baseline in zip(examples, adapted, unadapted, strict=True):
        estimates = {
            estimator.score: estimator.predict({estimator.sets[0]: example.true_variables})
            for estimator in estimators
        }
        recognition = replace(recognition, scores=recognition.scores | {SHMM_100: estimates})
        comparisons.append(Comparison(example, recognition, baseline.tracks))
    return comparisons


def sum_comparisons(comparisons: Sequence[Comparison]) -> Totals:
    """Return the totals of the metrics by which a sweep ranks."""
    ratios = [comparison.compute_error_ratios(PROPOSED) for comparison in comparisons]
    total_ratios = [by_score["total"] for by_score in ratios if "total" in by_score]
    all_ratios = [ratio for by_score in ratios for ratio in by_score.values()]
    correct_count = frame_count = 0
    for comparison in comparisons:
        tracks = comparison.example.track, comparison.recognition.finest_track
        expected, actual = (track.labels.repeat(track.lengths) for track in tracks)
        correct_count += int(np.count_nonzero(expected == actual))
        frame_count += len(expected)
    return {
        "error_ratio": ([sum(total_ratios)], [len(total_ratios)]),
        "mean_error_ratio": ([sum(all_ratios)], [len(all_ratios)]),
        "frames_right": ([correct_count], [frame_count]),
    }


def compute_metrics(recipe: Recipe, is_brushing: bool, comparisons: Sequence[Comparison]) -> Record:
    """Return an evaluation's metrics, in which all frames, and all scores, have equal weight."""
    classes, by_user = set(), defaultdict(list)
    for item in comparisons:
        by_user[item.example.user].append(item)
        unadapted_track = next(iter(item.unadapted_tracks.values()))
        for track in (item.example.track, item.recognition.finest_track, unadapted_track):
            classes.update(track.labels.tolist())
    sets = get_named_sets(recipe, is_brushing, sorted(classes))
    finest_name, finest_set = next(iter(sets.items()))
    finest_tracks = [item.recognition.finest_track for item in comparisons]
    return {
        "data_sets": sorted({item.example.recording.source.table_name for item in comparisons}),
        "recordings": len(comparisons),
        "folds": len({item.fold_number for item in comparisons}),
        "recognition": {name: _compute_accuracy(comparisons, name, sets[name]) for name in sets},
        "confusion": {
            "classes": [group[0] for group in finest_set.classes],
            "frames": _compute_confusion(comparisons, finest_tracks, finest_set),
        },
        "users": {
            user: {"recordings": len(items), **_compute_accuracy(items, finest_name, finest_set)}
            for user, items in by_user.items()
        },
        "error_ratio_percent": {
            name: ratios
            for name, scores in ARCHITECTURES.items()
            if (ratios := _average_error_ratios(comparisons, scores))
        },
        "error_ratio_percent_by_score": {
            score: ratios
            for score in SCORES
            if (ratios := _average_error_ratios(comparisons, [score]))
        },
    }


def _compute_accuracy(comparisons: Sequence[Comparison], name: str, hmm_set: HmmSet) -> Record:
    tracks = [item.recognition.tracks[name] for item in comparisons]
    unadapted_tracks = [item.unadapted_tracks[name] for item in comparisons]
    adapted = _compute_confusion(comparisons, tracks, hmm_set)
    unadapted = _compute_confusion(comparisons, unadapted_tracks, hmm_set)
    segments = []
    for item, actual in zip(comparisons, tracks, strict=True):
        expected = item.example.track
        is_correct = _get_class_indices(expected, hmm_set) == _get_class_indices(actual, hmm_set)
        correct_counts = np.add.reduceat(is_correct, expected.bounds[:-1], dtype=int)
        segments += (2 * correct_counts > expected.lengths)[expected.labels != NONE].tolist()
    return {
        "frames_right_percent": 100 * adapted.trace() / adapted.sum(),
        "unadapted_frames_right_percent": 100 * unadapted.trace() / adapted.sum(),
        "commonest_class_percent": 100 * adapted.sum(axis=1).max() / adapted.sum(),
        "segments_right_percent": 100 * np.mean(segments) if segments else None,
    }


def _get_class_indices(track: Track, hmm_set: HmmSet) -> Array:
    """Return each frame's index into the classes of `hmm_set`."""
    indices = {name: index for index, group in enumerate(hmm_set.classes) for name in group}
    return np.repeat([indices[name] for name in track.labels.tolist()], track.lengths)


def _compute_confusion(
    comparisons: Sequence[Comparison], tracks: Sequence[Track], hmm_set: HmmSet
) -> Array:
    """Return frame counts by true class and by predicted class."""
    counts = np.zeros((len(hmm_set.classes),) * 2, int)
    for item, track in zip(comparisons, tracks, strict=True):
        expected = _get_class_indices(item.example.track, hmm_set)
        np.add.at(counts, (expected, _get_class_indices(track, hmm_set)), 1)
    return counts


def _average_error_ratios(
    comparisons: Sequence[Comparison], scores: Sequence[str]
) -> dict[str, float]:
    """Return each method's mean error ratio over `scores`, in percent."""
    ratios = {
        method: [
            ratio
            for item in comparisons
            for score, ratio in item.compute_error_ratios(method).items()
            if score in scores
        ]
        for method in METHODS
    }
    return {method: 100 * float(np.mean(values)) for method, values in ratios.items() if values}
