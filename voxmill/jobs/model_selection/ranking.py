"""From totals to the ranking, each outer fold's selection, and the nested score."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from voxmill.jobs.folds import Fold
from voxmill.jobs.model_selection.nested_folds import NestedFolds
from voxmill.jobs.model_selection.scoring import FoldTotals
from voxmill.jobs.model_selection.space import Candidate
from voxmill.jobs.pipeline import Metric, Totals


class RankedCandidate(NamedTuple):
    """A candidate's scores on the outer folds. They select the winner, so they are optimistic."""

    candidate: Candidate
    scores: Mapping[str, float]
    fold_scores: Sequence[float]


class Selection(NamedTuple):
    """The best candidate within an outer fold's training cases, and its score on the test cases."""

    candidate: Candidate
    inner_score: float
    test_score: float


@dataclass(frozen=True)
class Ranking:
    score: str
    """The name of the metric that ranks."""
    metrics: Mapping[str, Metric]
    rows: Sequence[RankedCandidate]
    """The winner first. A tie goes to the earlier candidate."""
    selections: Sequence[Selection]
    nested_scores: Mapping[str, float]

    @property
    def metric(self) -> Metric:
        return self.metrics[self.score]

    @property
    def winner(self) -> Candidate:
        return self.rows[0].candidate

    def count_selections(self, candidate: Candidate) -> int:
        return sum(selection.candidate is candidate for selection in self.selections)


def rank_candidates(
    candidates: Sequence[Candidate],
    folds: NestedFolds,
    totals: FoldTotals,
    metrics: Mapping[str, Metric],
    score: str,
) -> Ranking:
    """Rank by the metric `score` on the outer folds, and select on each one's inner folds."""
    sign = -1 if metrics[score].higher_is_better else 1

    def to_loss(value: float) -> float:
        # Rounded, so that the order of a sum cannot break a tie.
        return math.inf if math.isnan(value) else sign * round(value, 12)

    def list_totals(selected_folds: Sequence[Fold]) -> list[list[Totals]]:
        by_fold = [totals[tuple(fold.train), tuple(fold.test)] for fold in selected_folds]
        return [[by_number[item.number] for by_number in by_fold] for item in candidates]

    def pool_metrics(fold_totals: Sequence[Totals]) -> dict[str, float]:
        return {name: _pool_metric(fold_totals, name) for name in metrics}

    outer = list_totals(folds.outer)
    rows = [
        RankedCandidate(item, pool_metrics(by_fold), [_pool_metric([t], score) for t in by_fold])
        for item, by_fold in zip(candidates, outer, strict=True)
    ]
    selections, selected_totals = [], []
    for index, inner_folds in enumerate(folds.inner):
        scores = [_pool_metric(by_fold, score) for by_fold in list_totals(inner_folds)]
        best = int(np.argmin([to_loss(value) for value in scores]))
        selections.append(Selection(candidates[best], scores[best], rows[best].fold_scores[index]))
        selected_totals.append(outer[best][index])
    rows.sort(key=lambda row: to_loss(row.scores[score]))
    return Ranking(score, metrics, rows, selections, pool_metrics(selected_totals))


def _pool_metric(fold_totals: Sequence[Totals], name: str) -> float:
    """Return the metric over the cases of several folds together, or NaN if none of them counts."""
    sums, counts = np.sum([totals[name] for totals in fold_totals], axis=0)
    return float(np.mean(sums[counts > 0] / counts[counts > 0])) if counts.any() else np.nan
