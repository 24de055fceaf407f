"""CT volumes as a `Pipeline`."""

import logging
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

from voxmill.errors import InputError
from voxmill.jobs.ct import exports
from voxmill.jobs.ct.chunks import get_case_planner
from voxmill.jobs.ct.config import Family, Plain, Recipe
from voxmill.jobs.ct.dataset import CtDataset, load_dataset
from voxmill.jobs.ct.feature_export import list_table_parts
from voxmill.jobs.ct.features import plan_features
from voxmill.jobs.ct.inference import LABEL_MAPS
from voxmill.jobs.ct.metrics import (
    SCORES,
    ScoredCase,
    average_scores,
    convert_splits,
    score_case,
    score_tree_counts,
    warn_of_copies,
)
from voxmill.jobs.ct.model import OrganModel
from voxmill.jobs.ct.report import PREDICTION_TEMPLATE, build_evaluation
from voxmill.jobs.ct.scan_jobs import (
    PredictedCase,
    compute_on_supervoxels,
    predict_case,
    write_summary,
)
from voxmill.jobs.ct.training import MODELS, train_model
from voxmill.jobs.failures import fork_cases, retry_if_damaged
from voxmill.jobs.folds import Fold
from voxmill.jobs.models import StoredModel
from voxmill.jobs.pipeline import (
    Evaluation,
    FoldResult,
    Listing,
    Metric,
    Pipeline,
    Split,
    TablePart,
    Totals,
)
from voxmill.jobs.plan import Planner, Steps
from voxmill.kernels.volume.supervoxels import Slic
from voxmill.storage.ct.cases import Case
from voxmill.storage.ct.datasets import read_datasets
from voxmill.storage.ct.images.readers import list_header_and_data_files
from voxmill.storage.ct.inputs import find_scans
from voxmill.storage.store import Record, Stage

log = logging.getLogger("voxmill")

_THREADS_PER_CASCADE = 8


class FeatureConfig(NamedTuple):
    slic: Slic
    families: Sequence[Family]


@dataclass(frozen=True)
class CtPipeline(Pipeline[Case, CtDataset, Recipe, PredictedCase, ScoredCase]):
    """The fields are the keywords of the same names in `voxmill.ct`."""

    intensity: str = "auto"
    series: int | str | None = None
    allow_gaps: bool = False
    export: Sequence[str] = ()

    title = "Organs in CT"
    case_noun = "scans"
    model_type = OrganModel
    metrics = {"mean_dice": Metric("Mean Dice", ".3f")}  # noqa: RUF012
    sweep_stage = Stage("organ-sweep-scores", 1, (MODELS, LABEL_MAPS, SCORES))
    evaluation_outputs = (PREDICTION_TEMPLATE,)
    has_gpu_kernels = True
    fit_memory_bytes = 500_000_000
    fit_disk_bytes = 10_000_000

    @property
    def prediction_outputs(self) -> list[str]:  # type: ignore[override]
        templates = [exports.EXPORT_TEMPLATES[name] for name in self.export]
        return [exports.ORGAN_TABLE, exports.MAP_TEMPLATE, *templates]

    def list_cases(
        self, paths: Sequence[Path], is_labelled: bool, output_directory: Path | None
    ) -> Listing[Case]:
        if is_labelled:
            dataset = read_datasets(paths, self.series, self.allow_gaps)
            return Listing(dataset.cases, dataset)
        return Listing(find_scans(paths, output_directory, self.series, self.allow_gaps))

    def list_inputs(self, listing: Listing[Case]) -> list[Path]:
        paths = [path for case in listing.cases for path in (case.image, case.labels) if path]
        return [file for path in paths for file in _list_header_and_data(path)]

    def extract_features(
        self, planner: Planner, listing: Listing[Case], config: FeatureConfig
    ) -> Steps[list[TablePart]]:
        def plan_case(planner: Planner, case: Case) -> Steps[list[TablePart]]:
            features = yield from compute_on_supervoxels(
                planner,
                "ct features",
                *(case, self.intensity, config.slic),
                lambda supervoxels: plan_features(planner, supervoxels, config.families),
            )
            return list_table_parts(case.name, features, config.families)

        return [
            part
            for parts in (yield from fork_scans(planner, listing.cases, plan_case))
            for part in parts
        ]

    def load_dataset(
        self, planner: Planner, listing: Listing[Case], recipe: Recipe
    ) -> Steps[CtDataset]:
        return load_dataset(planner, listing.cases, listing.details, self.intensity)

    def split_cases(self, dataset: CtDataset, fold_count: int | None) -> list[Fold]:
        warn_of_copies(dataset)
        if fold_count is None and (splits := dataset.description.splits) is not None:
            return convert_splits(dataset, splits)
        return super().split_cases(dataset, fold_count)

    def fit(
        self, planner: Planner, dataset: CtDataset, recipe: Recipe, indices: Sequence[int]
    ) -> Steps[StoredModel[OrganModel]]:
        return train_model(planner, dataset, recipe, indices)

    def predict(
        self,
        planner: Planner,
        listing: Listing[Case],
        model: StoredModel[OrganModel],
        directory: Path,
    ) -> Steps[list[PredictedCase]]:
        cases = listing.cases
        if "dicom-seg" in self.export and (
            names := [c.name for c in cases if not exports.is_dicom(c)]
        ):
            log.warning(
                "No DICOM-SEG for %d scan(s) not in DICOM, such as %s.", len(names), names[0]
            )
        # Few scans leave threads idle, which the classification of each can use.
        spare_threads = planner.capacity.thread_count // len(cases) * (planner.device == "cpu")
        plan_case = partial(
            predict_case,
            model=model,
            directory=directory,
            formats=self.export,
            requires_hu=model.metadata.intensity == "hu" and self.intensity == "auto",
            thread_count=max(1, spare_threads),
        )
        return fork_scans(planner, cases, plan_case)

    def write_predictions(
        self,
        planner: Planner,
        listing: Listing[Case],
        model: StoredModel[OrganModel],
        predictions: Sequence[PredictedCase],
        directory: Path,
    ) -> Steps[list[Path]]:
        return write_summary(planner, listing.cases, predictions, directory)

    def score(
        self,
        planner: Planner,
        dataset: CtDataset,
        model: StoredModel[OrganModel],
        indices: Sequence[int],
    ) -> Steps[list[ScoredCase]]:
        cases = [dataset.cases[index] for index in indices]
        plan_case = partial(score_case, get_case_planner(planner, len(cases)), model)
        return fork_cases(planner, cases, plan_case, required="none", unit="test cases")

    def sum_scores(self, dataset: CtDataset, scores: Sequence[ScoredCase]) -> Totals:
        return _sum_dice(dataset, [scored.scores for scored in scores])

    def build_report(
        self,
        planner: Planner,
        dataset: CtDataset,
        recipe: Recipe,
        results: Sequence[FoldResult[ScoredCase]],
        directory: Path,
    ) -> Steps[Evaluation]:
        return build_evaluation(planner, dataset, recipe, results, directory)

    def get_threads_per_fit(self, recipe: Recipe) -> int:
        return 1 if isinstance(recipe, Plain) else _THREADS_PER_CASCADE

    def get_loading_recipe(self, recipe: Recipe) -> None:
        """No recipe affects how scans are loaded."""

    def get_family(self, dataset: CtDataset, recipe: Recipe) -> str:
        """Plain recipes that differ only in their number of trees share the largest forest."""
        if isinstance(recipe, Plain):
            recipe = replace(recipe, forest=replace(recipe.forest, trees=1))
        return super().get_family(dataset, recipe)

    def score_candidates(
        self, planner: Planner, dataset: CtDataset, recipes: Sequence[Recipe], split: Split
    ) -> Steps[list[list[Totals]]]:
        if not (forests := {r.forest.trees: r for r in recipes if isinstance(r, Plain)}):
            return (yield from super().score_candidates(planner, dataset, recipes, split))
        model = yield from self.fit(planner, dataset, forests[max(forests)], split.train)
        tests = yield from planner.fork(
            "test sets",
            split.tests,
            partial(score_tree_counts, planner, dataset, model, list(forests)),
        )
        return [
            [_sum_dice(dataset, [case[count] for case in test]) for test in tests]
            for count in forests
        ]


def fork_scans[T](
    planner: Planner, cases: Sequence[Case], plan_case: Callable[[Planner, Case], Steps[T]]
) -> Steps[list[T]]:
    """Run a job for each scan. Each loads its own scan, so it can rebuild a damaged entry."""
    case_planner = get_case_planner(planner, len(cases))
    return fork_cases(
        planner, cases, lambda case: retry_if_damaged(partial(plan_case, case_planner, case))
    )


def _list_header_and_data(path: Path) -> list[Path]:
    """An unreadable header fails only its own case, when that is read."""
    with suppress(InputError, OSError):
        return list_header_and_data_files(path)
    return [path]


def _sum_dice(dataset: CtDataset, scores: Sequence[Record]) -> Totals:
    organs = average_scores(scores, dataset.organs, ["dice"])["organs"].values()
    sums = [organ["cases"] and organ["dice"] * organ["cases"] for organ in organs]
    return {"mean_dice": (sums, [organ["cases"] for organ in organs])}
