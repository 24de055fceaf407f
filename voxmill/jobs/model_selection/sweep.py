"""`sweep` for any pipeline: nested validation of the candidates, and the winner's model."""

import functools
import logging
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from voxmill.errors import ParameterError
from voxmill.jobs.commands import Command
from voxmill.jobs.model_selection.charts import plan_charts
from voxmill.jobs.model_selection.loading import load_candidates
from voxmill.jobs.model_selection.metrics import SweepResult
from voxmill.jobs.model_selection.nested_folds import NestedFolds
from voxmill.jobs.model_selection.ranking import rank_candidates
from voxmill.jobs.model_selection.report import build_report
from voxmill.jobs.model_selection.scoring import CandidateScorer
from voxmill.jobs.model_selection.space import Candidate, Over, candidates
from voxmill.jobs.models import check_model_output
from voxmill.jobs.pipeline import Listing
from voxmill.jobs.plan import Planner, Steps
from voxmill.jobs.reporting import REPORT_FILES, publish_report
from voxmill.limits import FoldCount
from voxmill.storage.outputs.tables import write_table
from voxmill.validation import validate, validate_choice

log = logging.getLogger("voxmill")

_MODEL_FILE, _RANKING_FILE = "model", "ranking.csv"


@dataclass(frozen=True)
class Sweep(Command):
    """Ranks the variants of `recipe` that `over` describes, and trains the best on all cases.

    Parameters
    ----------
    folds, inner_folds : int, optional
        The numbers of outer and inner folds. By default the pipeline's, and the other outer folds.
    random : int, optional
        Draw this many candidates with `seed`, instead of trying the whole grid.
    score : str, optional
        The metric that ranks the candidates. By default the first that the data can give.
    """

    recipe: Any
    over: Over
    folds: int | None = None
    inner_folds: int | None = None
    random: int | None = None
    seed: int = 0
    score: str | None = None

    is_labelled = True

    def __post_init__(self) -> None:
        validate(self.folds, FoldCount | None, "folds")
        validate(self.inner_folds, FoldCount | None, "inner_folds")
        if self.score is not None:
            validate_choice(self.score, self.pipeline.metrics, "score")
        # Building the candidates validates `over`.
        _ = self.candidates

    @functools.cached_property
    def candidates(self) -> list[Candidate]:
        return candidates(self.recipe, self.over, self.random, self.seed)

    @property
    def output_templates(self) -> Sequence[str]:
        return [_MODEL_FILE, _RANKING_FILE, *REPORT_FILES]

    def check_outputs(self, listing: Listing[Any], inputs: Sequence[Path]) -> None:
        check_model_output(self.out / _MODEL_FILE)
        super().check_outputs(listing, inputs)

    def plan_outputs(self, planner: Planner, listing: Listing[Any]) -> Steps[list[Path]]:
        pipeline = self.pipeline
        datasets, errors = yield from load_candidates(planner, pipeline, listing, self.candidates)
        # Folds, metrics and notes are common to all candidates.
        distinct = list({id(dataset): dataset for dataset in datasets.values()}.values())
        common = pipeline.combine_datasets(distinct, [item.recipe for item in self.candidates])
        metrics, notes = pipeline.get_metrics(common), pipeline.get_notes(common)
        score = self.score or next(iter(metrics))
        if score not in metrics:
            raise ParameterError(f"these data cannot give {score}: use {', '.join(metrics)}")
        folds = NestedFolds.from_dataset(pipeline, common, self.folds, self.inner_folds)
        splits = folds.list_splits()
        planner.log_notes(notes)
        log.info("Trying %d candidates on %d training sets.", len(self.candidates), len(splits))

        scorer = CandidateScorer(planner, pipeline, self.candidates, datasets, errors)
        totals = yield from scorer.score_splits(splits)
        ranking = rank_candidates(scorer.list_successful(), folds, totals, metrics, score)
        result = SweepResult(
            ranking,
            folds,
            scorer.list_failed(),
            dict(sorted(planner.failures.items())),
            common.names,
            notes,
            self.random,
            self.seed,
        )
        paths = yield from self._write_outputs(planner, datasets[ranking.winner.number], result)
        planner.failures.update(scorer.describe_failures())
        return paths

    def _write_outputs(
        self, planner: Planner, dataset: Any, result: SweepResult
    ) -> Steps[list[Path]]:
        recipe, indices = result.ranking.winner.recipe, range(len(dataset.names))
        jobs: list[Steps[Any]] = [
            self.pipeline.fit(planner, dataset, recipe, indices),
            planner.compute_all(plan_charts(result.ranking)),
        ]
        model, charts = yield from planner.fork("outputs", jobs, lambda steps: steps)
        model_path, table_path = self.out / _MODEL_FILE, self.out / _RANKING_FILE
        yield from planner.call("write model", model.save_as, model_path)
        yield from planner.call("write table", write_table, table_path, [result.build_table()])
        report = build_report(self.pipeline, result, charts)
        report_paths = yield from publish_report(planner, self.out, report, result.build_metrics())
        return [model_path, table_path, *report_paths]
