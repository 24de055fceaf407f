"""Tooth brushing's classes, HMM sets, scores and the variables that scores are estimated from."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Literal, NamedTuple

import numpy as np
from msgspec import Meta

from voxmill.kernels.arrays import Array
from voxmill.kernels.audio.tracks import NONE, Track
from voxmill.kernels.estimators.relief import compute_rrelieff
from voxmill.limits import FoldCount
from voxmill.validation import validate_fields

AREAS = ("front_inner", "front_outer", "back_inner", "back_outer")
CRITERIA = ("coverage", "stroke", "duration")
CLASSES = (
    NONE,
    "front_inner",
    "front_outer_fine",
    "front_outer_rough",
    "back_inner",
    "back_outer_fine",
    "back_outer_rough",
)
MARKS = tuple(f"{area}_{criterion}" for area in AREAS for criterion in CRITERIA)
"""The dentist's marks, each from 0 to `MAX_MARK`. Every score is a sum of marks."""
MAX_MARK = 2

_SIDES = ("front", "back")
ARCHITECTURES = {
    "Total": ("total",),
    "FB": _SIDES,
    "CSD": CRITERIA,
    "IOxFB": AREAS,
    "FBxCSD": tuple(map("_".join, itertools.product(_SIDES, CRITERIA))),
    "IOxFBxCSD": MARKS,
}

ClassGroup = tuple[str, ...]
"""The sorted classes that one HMM models."""


def match_names(name: str, candidates: Sequence[str]) -> ClassGroup:
    """Return the sorted `candidates` that contain all underscore-separated words of `name`."""
    return tuple(
        sorted(
            candidate for candidate in candidates if {*name.split("_")} <= {*candidate.split("_")}
        )
    )


SCORES = {
    score: MARKS if score == "total" else match_names(score, MARKS)
    for scores in ARCHITECTURES.values()
    for score in scores
}


def get_max_score(score: str) -> int:
    return MAX_MARK * len(SCORES[score])


def compute_scores(marks: Mapping[str, float]) -> dict[str, float]:
    """Return the scores for which `marks` has every component."""
    return {
        score: sum(marks[part] for part in parts)
        for score, parts in SCORES.items()
        if all(part in marks for part in parts)
    }


@dataclass(frozen=True)
class Scoring:
    """Parameters of the regression from recognised segments to brushing scores.

    Parameters
    ----------
    variance : {"level", "length"}
        Whether a class's variance is that of its frames' level in dB, or of its segments' length in
        seconds.
    inner_strokes : {"fine", "rough", "none"}
        The class of HMM-RF to which the inner surfaces are assigned.
    others : {"retrained", "union"}
        Whether a tailored set's merged class gets its own HMM, or uses those of its members.
    threshold : float
        Tailoring keeps the classes whose RReliefF weight exceeds this multiple of the mean.
    neighbours : int
        Number of nearest neighbours in RReliefF.
    tuning_folds : int
        Number of folds of training users that select the regression's kernel width and C. 0
        disables tuning.
    inner_folds : int
        Number of folds in which training users are decoded by HMMs trained without them, to fit the
        regression. 0 decodes them with the final HMMs.

    Examples
    --------
    >>> Scoring(variance="length", inner_folds=3).tuning_folds
    4
    """

    variance: Literal["level", "length"] = "level"
    inner_strokes: Literal["fine", "rough", "none"] = "fine"
    others: Literal["retrained", "union"] = "retrained"
    threshold: Annotated[float, Meta(ge=0, le=len(CLASSES))] = 1.0
    neighbours: Annotated[int, Meta(ge=1, le=10_000)] = 10
    tuning_folds: Literal[0] | FoldCount = 4
    inner_folds: Literal[0] | FoldCount = 0

    def __post_init__(self) -> None:
        validate_fields(self)


class HmmSet(NamedTuple):
    classes: tuple[ClassGroup, ...]
    """The class groups that the set distinguishes."""
    models: tuple[ClassGroup, ...]
    """The class groups of the decoded HMMs. Each is a subset of one of `classes`."""

    @classmethod
    def from_groups(cls, groups: Sequence[ClassGroup]) -> "HmmSet":
        return cls(tuple(sorted(groups)), tuple(sorted(groups)))


def build_finest_set(classes: Sequence[str]) -> HmmSet:
    return HmmSet.from_groups([(name,) for name in classes])


def build_basic_sets(scoring: Scoring) -> dict[str, HmmSet]:
    def group_classes(*names: str) -> dict[str, ClassGroup]:
        return {name: match_names(name, CLASSES) for name in (NONE, *names)}

    strokes = group_classes("fine", "rough")
    merged = strokes[scoring.inner_strokes] + match_names("inner", CLASSES)
    strokes[scoring.inner_strokes] = tuple(sorted(merged))
    coarser = {"HMM-5": group_classes(*AREAS), "HMM-FB": group_classes(*_SIDES), "HMM-RF": strokes}
    sets = {name: HmmSet.from_groups(list(groups.values())) for name, groups in coarser.items()}
    return {"HMM-7": build_finest_set(CLASSES), **sets}


def compute_variables(
    track: Track, decibels: Array, hop_s: float, classes: Sequence[ClassGroup], scoring: Scoring
) -> Array:
    """Return each class's duration and variance. A merged HMM's label is any of its members."""
    values = []
    for group in classes:
        inside = track.get_frame_mask(group)
        samples = decibels[inside]
        if scoring.variance == "length":
            edges = np.flatnonzero(np.diff(inside, prepend=False, append=False))
            samples = np.diff(edges)[::2] * hop_s
        values += [np.count_nonzero(inside) * hop_s, samples.var() if len(samples) else 0.0]
    return np.array(values, float)


def tailor_set(basic: HmmSet, sessions: Array, scores: Array, scoring: Scoring) -> HmmSet:
    """Return the HMM set for one score. `sessions` has a `compute_variables` row for each."""
    return merge_low_weight_classes(
        basic, compute_rrelieff(sessions, scores, scoring.neighbours), scoring
    )


def merge_low_weight_classes(basic: HmmSet, variable_weights: Array, scoring: Scoring) -> HmmSet:
    """Merge the classes whose weight is at most the threshold. A negative weight counts as 0."""
    weights = np.maximum(variable_weights, 0).reshape(-1, 2).sum(axis=1)
    is_selected = weights > scoring.threshold * weights.mean()
    selected = list(itertools.compress(basic.classes, is_selected))
    others = tuple(sorted(itertools.chain(*itertools.compress(basic.classes, ~is_selected))))
    if not selected or not others:
        return basic
    tailored = HmmSet.from_groups([*selected, others])
    return tailored._replace(models=basic.models) if scoring.others == "union" else tailored
