"""From decoded recordings to scores: tailoring HMM sets to each score, and fitting regressions."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from voxmill.jobs.audio.config import Recipe
from voxmill.jobs.audio.dataset import Example
from voxmill.jobs.audio.model import AVG, MHMM, PROPOSED, SHMM, SHMM_100, Estimator
from voxmill.jobs.folds import Fold, create_group_folds
from voxmill.jobs.plan import Deferred, Planner, Steps, Task
from voxmill.kernels.arrays import Array
from voxmill.kernels.audio.brushing import (
    CLASSES,
    SCORES,
    HmmSet,
    Scoring,
    build_finest_set,
    tailor_set,
)
from voxmill.kernels.estimators.support_vectors import fit_mean, fit_regression

type Sets = tuple[HmmSet, ...]
type Tables = Mapping[HmmSet, Array]
"""The regression variables of each set, with a row for each example."""


class _Target(NamedTuple):
    """The indices of the examples that have one score, and its values."""

    rows: Array
    values: Array


def split_users(users: Sequence[str], max_fold_count: int) -> list[Fold]:
    """Return folds that keep each user on one side, or none if there would be fewer than two."""
    fold_count = min(max_fold_count, len(set(users)))
    return create_group_folds(users, fold_count) if fold_count > 1 else []


def tailor_sets(
    planner: Planner,
    examples: Sequence[Example],
    basic_sets: Mapping[Recipe, Sets],
    tables: Mapping[str, Tables],
) -> Steps[dict[Recipe, dict[str, Sets]]]:
    """Return each recipe's basic sets as tailored to each score. `tables` is by variance."""
    targets = _collect_targets(examples)
    results = yield from planner.compute_all(
        Task("audio HMM sets", _tailor_sets, recipe.scoring, sets, tables, targets)
        for recipe, sets in basic_sets.items()
    )
    return dict(zip(basic_sets, results, strict=True))


def plan_estimators(
    planner: Planner,
    examples: Sequence[Example],
    scoring: Scoring,
    methods: Sequence[str],
    basic_sets: Sets,
    tailored_sets: Mapping[str, Sets],
    tables: Tables,
) -> list[Deferred[list[Estimator]]]:
    """Return tasks that fit a regression for each score and method, in batches."""
    finest_set = build_finest_set(CLASSES)
    specifications = [
        (method, score, sets)
        for score, tailored in tailored_sets.items()
        for method, sets in {
            AVG: (),
            SHMM: (finest_set,),
            SHMM_100: (finest_set,),
            MHMM: basic_sets,
            PROPOSED: tuple(dict.fromkeys(basic_sets + tailored)),
        }.items()
        if method in methods
    ]
    users, targets = [example.user for example in examples], _collect_targets(examples)
    true_table = np.array([example.true_variables for example in examples])
    return [
        Task(
            "audio fit score",
            _fit_estimators,
            batch,
            {hmm_set: tables[hmm_set] for *_, sets in batch for hmm_set in sets},
            true_table,
            {score: targets[score] for _, score, _ in batch},
            users,
            scoring.tuning_folds,
        )
        for batch in planner.split_into_batches(specifications)
    ]


def _collect_targets(examples: Sequence[Example]) -> dict[str, _Target]:
    targets = {}
    for score in SCORES:
        if rows := [index for index, example in enumerate(examples) if score in example.scores]:
            values = [examples[index].scores[score] for index in rows]
            targets[score] = _Target(np.array(rows), np.array(values))
    return targets


def _tailor_sets(
    scoring: Scoring, sets: Sets, tables: Mapping[str, Tables], targets: Mapping[str, _Target]
) -> dict[str, Sets]:
    variables = tables[scoring.variance]
    return {
        score: tuple(tailor_set(basic, variables[basic][rows], values, scoring) for basic in sets)
        for score, (rows, values) in targets.items()
    }


def _fit_estimators(
    specifications: Sequence[tuple[str, str, Sets]],
    tables: Tables,
    true_table: Array,
    targets: Mapping[str, _Target],
    users: Sequence[str],
    tuning_fold_count: int,
) -> list[Estimator]:
    estimators = []
    for method, score, sets in specifications:
        rows, values = targets[score]
        if method == AVG:
            regression = fit_mean(values)
        else:
            columns = [true_table if method == SHMM_100 else tables[hmm_set] for hmm_set in sets]
            folds = split_users([users[row] for row in rows], tuning_fold_count)
            regression = fit_regression(np.hstack(columns)[rows], values, folds)
        estimators.append(Estimator(method, score, sets, regression))
    return estimators
