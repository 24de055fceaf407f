"""The source's experiments, as preset candidates: which features, how many patients and trees."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from voxmill.errors import ParameterError
from voxmill.jobs.commands import Evaluate
from voxmill.jobs.cross_validation import cross_validate, fork_fits
from voxmill.jobs.ct.config import Plain, get_family_name, resolve_families
from voxmill.jobs.ct.dataset import CtDataset
from voxmill.jobs.ct.metrics import average_scores, score_tree_counts, summarize_scores
from voxmill.jobs.folds import Fold, describe_holdout
from voxmill.jobs.pipeline import Listing
from voxmill.jobs.plan import Planner, Steps
from voxmill.jobs.reporting import REPORT_FILES, Picture, Report, Section, Table, publish_report
from voxmill.jobs.reporting.charts import draw_line_chart
from voxmill.storage.store import Record

_DESCRIPTORS = ("sift", "hog", "gabor")
_TREE_COUNTS_IN_TABLE = (1, 2, 5, 10, 20, 50, 100)

type _Candidates = Mapping[Any, tuple[Any, Sequence[Fold]]]


@dataclass(frozen=True, kw_only=True)
class Experiment(Evaluate):
    """Scores every setting of what is `varied` on the same test folds."""

    varied: str
    patient_counts: Sequence[int]

    @property
    def output_templates(self) -> Sequence[str]:
        return REPORT_FILES

    def plan_outputs(self, planner: Planner, listing: Listing[Any]) -> Steps[list[Path]]:
        dataset = yield from self.pipeline.load_dataset(planner, listing, self.recipe)
        folds = self.pipeline.split_cases(dataset, self.folds)
        if self.varied == "trees":
            summaries = yield from self._score_tree_counts(planner, dataset, folds)
        else:
            summaries = yield from self._score_candidates(planner, dataset, folds)
        parts = yield from self._build_parts(planner, dataset, summaries)
        lead = (
            f"Every setting is scored on the same {len(folds)} folds of {len(dataset.cases)} "
            "cases. Each was labelled by a model that "
            f"{describe_holdout('scan', dataset.description.patients_known)}."
        )
        report = Report(
            f"Organs in CT: the effect of {self.varied}", lead, [Section("Results", parts)]
        )
        metrics = {self.varied: summaries, "failures": planner.failures}
        return (yield from publish_report(planner, self.out, report, metrics))

    def _score_candidates(
        self, planner: Planner, dataset: CtDataset, folds: Sequence[Fold]
    ) -> Steps[dict[Any, Record]]:
        candidates: _Candidates
        if self.varied == "features":
            candidates = {
                name: (recipe, folds) for name, recipe in _add_descriptors(self.recipe).items()
            }
        else:
            counts = sorted(self.patient_counts, reverse=True)
            subsets = {count: _subsample_patients(dataset, folds, count) for count in counts}
            candidates = {count: (self.recipe, subsets[count]) for count in reversed(counts)}
        results = yield from cross_validate(
            planner, self.pipeline, dataset, list(candidates.values())
        )
        return {
            name: summarize_scores(
                [case for fold in fold_results for case in fold.scores], dataset.organs
            )
            for name, fold_results in zip(candidates, results, strict=True)
        }

    def _score_tree_counts(
        self, planner: Planner, dataset: CtDataset, folds: Sequence[Fold]
    ) -> Steps[dict[Any, Record]]:
        """Score the first 1, 2, 3 and so on of each fold's one forest."""
        counts = range(1, self.recipe.forest.trees + 1)

        def plan_fold(fold: Fold) -> Steps[list[dict[int, Record]]]:
            model = yield from self.pipeline.fit(planner, dataset, self.recipe, fold.train)
            return (yield from score_tree_counts(planner, dataset, model, counts, fold.test))

        results = yield from fork_fits(planner, self.pipeline, [self.recipe], folds, plan_fold)
        return {
            count: average_scores(
                [case[count] for fold in results for case in fold], dataset.organs, ["dice"]
            )
            for count in counts
        }

    def _build_parts(
        self, planner: Planner, dataset: CtDataset, summaries: Mapping[Any, Record]
    ) -> Steps[list[Table | Picture]]:
        keys = "mean_dice", "supervoxels_correct_percent", "supervoxels_background_percent"
        header = [
            self.varied.capitalize(),
            "Mean Dice",
            "Supervoxels correct, %",
            "All background, %",
        ]
        rows = [
            [
                str(setting),
                *(summary[key] for key in keys),
                *(o["dice"] for o in summary["organs"].values()),
            ]
            for setting, summary in summaries.items()
            if self.varied != "trees" or setting in (*_TREE_COUNTS_IN_TABLE, len(summaries))
        ]
        formats = ["", ".3f", ".2f", ".2f", *[".3f"] * len(dataset.organs)]
        table = Table([*header, *dataset.organs.values()], formats, rows)
        if self.varied == "features":
            return [table]
        lines = {
            header[i + 1]: [summary[keys[i]] for summary in summaries.values()] for i in (0, 1)
        }
        arguments = list(summaries), lines, header[0], "On held-out scans."
        return [table, (yield from planner.call("draw chart", draw_line_chart, *arguments))]


def _add_descriptors(recipe: Plain) -> dict[str, Plain]:
    """Return the recipe itself, and the recipe with each descriptor that it lacks."""
    families = resolve_families(recipe.features)
    names = list(map(get_family_name, families))
    extended = {
        f"with {name}": replace(recipe, features=[*families, name])
        for name in _DESCRIPTORS
        if name not in names
    }
    return {" and ".join(names): recipe, **extended}


def _subsample_patients(dataset: CtDataset, folds: Sequence[Fold], count: int) -> list[Fold]:
    """Each fold draws its own training patients, and a larger draw contains the smaller ones."""
    patients, subsets = dataset.groups, []
    for seed, fold in enumerate(folds):
        order = np.random.default_rng(seed).permutation(sorted({patients[i] for i in fold.train}))
        if count > len(order):
            raise ParameterError(f"cannot train on {count} patients: a fold has {len(order)}")
        subsets.append(Fold([i for i in fold.train if patients[i] in order[:count]], fold.test))
    return subsets
