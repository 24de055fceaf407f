"""The result of a sweep, as `ranking.csv` and `metrics.json` give it."""

import functools
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from voxmill.config import to_json
from voxmill.jobs.model_selection.nested_folds import NestedFolds
from voxmill.jobs.model_selection.ranking import Ranking
from voxmill.jobs.model_selection.space import Candidate, format_value
from voxmill.storage.store import Record, to_json_value


@dataclass(frozen=True)
class SweepResult:
    ranking: Ranking
    folds: NestedFolds
    failed_candidates: Sequence[tuple[Candidate, str]]
    failed_cases: Mapping[str, str]
    case_names: Sequence[str]
    notes: Sequence[str]
    random: int | None
    seed: int

    @functools.cached_property
    def candidates(self) -> list[Candidate]:
        """Best first, and then those that failed."""
        failed = [candidate for candidate, _ in self.failed_candidates]
        return [row.candidate for row in self.ranking.rows] + failed

    @functools.cached_property
    def keys(self) -> list[str]:
        """The swept paths, in order of first use."""
        by_number = sorted(self.candidates, key=lambda candidate: candidate.number)
        return list(dict.fromkeys(key for candidate in by_number for key in candidate.settings))

    def build_table(self) -> dict[str, list[Any]]:
        """Return a row for each candidate. The column names warn that the scores are optimistic."""
        ranking, rows = self.ranking, self.ranking.rows
        missing = [None] * len(self.failed_candidates)
        return {
            "rank": [*range(1, len(rows) + 1), *missing],
            "candidate": [candidate.number for candidate in self.candidates],
            **{key: _build_column(self.candidates, key) for key in self.keys},
            **{
                f"optimistic_{name}": [*(row.scores[name] for row in rows), *missing]
                for name in dict.fromkeys([ranking.score, *ranking.metrics])
            },
            "chosen_in_folds": list(map(ranking.count_selections, self.candidates)),
            "failure": [*[""] * len(rows), *(error for _, error in self.failed_candidates)],
        }

    def build_metrics(self) -> Record:
        """Return the content of `metrics.json`."""
        ranking, names, failed = self.ranking, self.case_names, self.failed_candidates
        folds = zip(self.folds.outer, self.folds.inner, ranking.selections, strict=True)
        return {
            "score": ranking.score,
            "higher_is_better": ranking.metric.higher_is_better,
            "nested_score": ranking.nested_scores[ranking.score],
            "nested": dict(ranking.nested_scores),
            "winner": {
                **_describe_candidate(ranking.winner),
                "recipe": _encode_recipe(ranking.winner.recipe),
            },
            "cases": len(names),
            "seed": self.seed,
            "random": self.random,
            "candidates": [
                {
                    **_describe_candidate(row.candidate),
                    "rank": rank,
                    "optimistic": dict(row.scores),
                    "by_fold": row.fold_scores,
                }
                for rank, row in enumerate(ranking.rows, 1)
            ]
            + [{**_describe_candidate(candidate), "failure": error} for candidate, error in failed],
            "folds": [
                {
                    "chosen": _describe_candidate(selection.candidate),
                    "inner_score": selection.inner_score,
                    "test_score": selection.test_score,
                    "test_cases": [names[index] for index in outer.test],
                    "inner_test_cases": [[names[index] for index in fold.test] for fold in inner],
                }
                for outer, inner, selection in folds
            ],
            "notes": list(self.notes),
            "failures": {**self.failed_cases, **{item.name: error for item, error in failed}},
        }


def _describe_candidate(candidate: Candidate) -> Record:
    settings = json.loads(json.dumps(candidate.settings, default=to_json_value))
    return {"candidate": candidate.number, "settings": settings}


def _encode_recipe(recipe: Any) -> Record:
    name = {"name": recipe.name} if hasattr(recipe, "name") else {}
    return name | to_json(recipe)


def _build_column(candidates: Sequence[Candidate], key: str) -> list[Any]:
    """Numbers stay numbers. A cell is empty where the setting does not apply."""
    values = [item.settings[key] for item in candidates if key in item.settings]
    if all(type(value) in (int, float) for value in values):
        return [item.settings.get(key) for item in candidates]
    return [
        format_value(item.settings[key]) if key in item.settings else None for item in candidates
    ]
