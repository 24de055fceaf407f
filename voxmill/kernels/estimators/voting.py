"""A soft-voting ensemble of classifiers, and the selection of its members by cross-validation."""

import functools
import itertools
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from voxmill.kernels.arrays import Array
from voxmill.kernels.estimators.classifiers import (
    ExtraTreesClassifier,
    KernelRidgeClassifier,
    LogisticClassifier,
    NaiveBayesClassifier,
    RankTransform,
)
from voxmill.kernels.estimators.config import ClassifierConfig

Member = NaiveBayesClassifier | ExtraTreesClassifier | LogisticClassifier | KernelRidgeClassifier
MemberScales = Mapping[str, float]
"""For each member's name, the factor on its scores that calibrates their softmax."""
MemberConfigs = Mapping[str, ClassifierConfig]
"""For each member's name, its parameters."""

MEMBERS: dict[str, type[Member]] = {
    "extra trees": ExtraTreesClassifier,
    "kernel ridge": KernelRidgeClassifier,
    "logistic regression": LogisticClassifier,
    "naive Bayes": NaiveBayesClassifier,
}
FOREST, RIDGE, LOGISTIC, BAYES = MEMBERS
_MAX_CACHED_FITS = 16
_SCALE_GRID = 2 ** np.arange(-10, 5, 0.5)


@dataclass(frozen=True)
class VotingEnsemble:
    """The mean of the members' probabilities.

    Naive Bayes gets the first `raw_feature_count` features, and the others the ranks of all.
    """

    member_scales: MemberScales
    members: Mapping[str, Member]
    rank_transform: RankTransform | None
    raw_feature_count: int
    trained_classes: Sequence[int]
    """The indices of the classes that had training rows."""
    class_count: int

    def predict_probabilities(self, rows: Array) -> Array:
        if not self.member_scales:
            return np.eye(self.class_count)[list(self.trained_classes) * len(rows)]
        rows = rows.astype(float)
        ranked = self.rank_transform.transform(rows) if self.rank_transform else rows
        scores = {
            name: member.compute_scores(
                rows[:, : self.raw_feature_count] if name == BAYES else ranked
            )
            for name, member in self.members.items()
        }
        return _average_probabilities(
            self.member_scales,
            {
                name: _expand_classes(s, self.trained_classes, self.class_count)
                for name, s in scores.items()
            },
        )

    def select_features(self, feature_count: int) -> Array:
        """Return the mask of features of at least mean importance. Naive Bayes uses only these."""
        importance = np.zeros(feature_count)
        for member in self.members.values():
            member_importances = member.compute_importances()
            importance[: len(member_importances)] += member_importances / (
                member_importances.sum() or 1
            )
        return np.asarray((importance > 0) & (importance >= importance.mean() * (1 - 1e-9)))

    def serialise(self) -> tuple[dict[str, Any], dict[str, Array]]:
        """Return a JSON-compatible description, and the arrays by name."""
        arrays = self.rank_transform.to_arrays("ranks") if self.rank_transform else {}
        for name, member in self.members.items():
            arrays |= member.to_arrays(name)
        return {
            "mix": self.member_scales,
            "plain": self.raw_feature_count,
            "seen": self.trained_classes,
        }, arrays

    @classmethod
    def deserialise(
        cls,
        description: Mapping[str, Any],
        arrays: Mapping[str, Array],
        feature_count: int,
        class_count: int,
    ) -> Self:
        member_scales = {name: float(scale) for name, scale in dict(description["mix"]).items()}
        raw_feature_count, trained_classes = (
            int(description["plain"]),
            list(map(int, description["seen"])),
        )
        is_valid = member_scales and all(0 < scale < np.inf for scale in member_scales.values())
        if not (
            is_valid
            and 0 < raw_feature_count <= feature_count
            and trained_classes == list(range(class_count))
        ):
            raise ValueError("the ensemble's classes, features or members are inconsistent")
        ranked = member_scales.keys() - {BAYES}
        ranks = (
            RankTransform.from_arrays(arrays, "ranks", feature_count, class_count)
            if ranked
            else None
        )
        members = {
            name: MEMBERS[name].from_arrays(
                arrays, name, feature_count if name in ranked else raw_feature_count, class_count
            )
            for name in member_scales
        }
        return cls(member_scales, members, ranks, raw_feature_count, trained_classes, class_count)


class EnsembleFitter:
    """Fits ensembles to the `train` rows of a table, and predicts its `test` rows.

    The rank transform, partial fits and test scores are cached across ensembles.
    """

    def __init__(
        self,
        rows: Array,
        labels: Array,
        class_count: int,
        seed: int,
        train: Sequence[int],
        test: Sequence[int] = (),
    ) -> None:
        self.test_indices, self._class_count, self._seed = list(test), class_count, seed
        self._rows, self._test_rows = rows[list(train)], rows[self.test_indices].astype(float)
        trained_classes, self._labels = np.unique(labels[list(train)], return_inverse=True)
        self._trained_classes: list[int] = trained_classes.tolist()
        self._prepared: dict[Hashable, Callable[[Any], Member]] = {}
        self._scores: dict[Hashable, Array] = {}

    def fit_ensemble(
        self, member_scales: MemberScales, configs: MemberConfigs, raw_feature_count: int
    ) -> VotingEnsemble:
        if len(self._trained_classes) == 1:
            return VotingEnsemble(
                {}, {}, None, raw_feature_count, self._trained_classes, self._class_count
            )
        members = {
            name: self._fit_member(name, configs[name], raw_feature_count) for name in member_scales
        }
        ranks = self._rank_transform if member_scales.keys() - {BAYES} else None
        return VotingEnsemble(
            member_scales,
            members,
            ranks,
            raw_feature_count,
            self._trained_classes,
            self._class_count,
        )

    def predict_test_probabilities(
        self, member_scales: MemberScales, configs: MemberConfigs, raw_feature_count: int
    ) -> Array:
        """Return the (test rows, classes) probabilities of the ensemble with these members."""
        if len(self._trained_classes) == 1:
            return self.fit_ensemble(
                member_scales, configs, raw_feature_count
            ).predict_probabilities(self._test_rows)
        return _average_probabilities(
            member_scales,
            {
                name: self.compute_test_scores(name, configs[name], raw_feature_count)
                for name in member_scales
            },
        )

    def compute_test_scores(
        self, name: str, config: ClassifierConfig, raw_feature_count: int
    ) -> Array:
        """Return one member's (test rows, classes) scores. They are 0 with one training class."""
        if len(self._trained_classes) == 1:
            return np.zeros((len(self.test_indices), self._class_count))
        if (key := (name, name == BAYES and raw_feature_count, config)) not in self._scores:
            view = (
                self._test_rows[:, :raw_feature_count] if name == BAYES else self._ranked_test_rows
            )
            scores = self._fit_member(name, config, raw_feature_count).compute_scores(view)
            self._scores[key] = _expand_classes(scores, self._trained_classes, self._class_count)
        return self._scores[key]

    def _fit_member(self, name: str, config: Any, raw_feature_count: int) -> Member:
        key = name, name == BAYES and raw_feature_count, config.cache_key
        finish_fit = self._prepared.pop(key, None)
        if finish_fit is None:
            view = (
                self._rows.astype(float)[:, :raw_feature_count]
                if name == BAYES
                else self._ranked_rows
            )
            finish_fit = MEMBERS[name].prepare_fit(view, self._labels, self._seed, config)
        if len(self._prepared) == _MAX_CACHED_FITS:
            del self._prepared[next(iter(self._prepared))]
        self._prepared[key] = finish_fit
        return finish_fit(config)

    @functools.cached_property
    def _rank_transform(self) -> RankTransform:
        return RankTransform.fit(self._rows, self._labels)

    @functools.cached_property
    def _ranked_rows(self) -> Array:
        return self._rank_transform.transform(self._rows.astype(float))

    @functools.cached_property
    def _ranked_test_rows(self) -> Array:
        return self._rank_transform.transform(self._test_rows)


def select_members(
    folds: Sequence[EnsembleFitter],
    labels: Array,
    class_count: int,
    configs: MemberConfigs,
    raw_feature_count: int,
) -> MemberScales:
    """Select the largest subset of members whose loss is within a standard error of the best.

    The loss is the Brier score on `folds`, which has less variance than accuracy on few rows.
    """
    held_out = {name: np.zeros((len(labels), class_count)) for name in MEMBERS}
    for fold, name in itertools.product(folds, MEMBERS):
        held_out[name][fold.test_indices] = fold.compute_test_scores(
            name, configs[name], raw_feature_count
        )
    truth = np.eye(class_count)[labels]

    def compute_brier_scores(probabilities: Array) -> Array:
        return np.asarray(((probabilities - truth) ** 2).sum(axis=1))

    scales = {
        name: float(
            min(
                _SCALE_GRID,
                key=lambda scale: compute_brier_scores(_compute_softmax(scale * scores)).sum(),
            )
        )
        for name, scores in held_out.items()
    }
    calibrated = {name: _compute_softmax(scales[name] * held_out[name]) for name in MEMBERS}
    subset_losses = {
        subset: compute_brier_scores(np.mean([calibrated[name] for name in subset], axis=0))
        for size in range(1, len(MEMBERS) + 1)
        for subset in itertools.combinations(MEMBERS, size)
    }
    min_losses = min(subset_losses.values(), key=np.sum)
    excess = {subset: loss - min_losses for subset, loss in subset_losses.items()}
    eligible = [
        subset
        for subset, differences in excess.items()
        if differences.mean() <= differences.std() / len(differences) ** 0.5
    ]
    selected = min(eligible, key=lambda subset: (-len(subset), excess[subset].mean()))
    return {name: scales[name] for name in selected}


def _expand_classes(scores: Array, trained_classes: Sequence[int], class_count: int) -> Array:
    """Return `scores` with a column for every class, and -inf for those without training rows."""
    expanded = np.full((len(scores), class_count), -np.inf)
    expanded[:, trained_classes] = scores
    return expanded


def _average_probabilities(member_scales: MemberScales, scores: Mapping[str, Array]) -> Array:
    return np.asarray(
        np.mean(
            [_compute_softmax(member_scales[name] * scores[name]) for name in member_scales], axis=0
        )
    )


def _compute_softmax(scores: Array) -> Array:
    exponentials = np.exp(scores - scores.max(axis=1, keepdims=True))
    return np.asarray(exponentials / exponentials.sum(axis=1, keepdims=True))
