"""Force, torque and movement recordings as a `Pipeline`."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import ClassVar

import numpy as np

from voxmill.config import to_json
from voxmill.jobs.folds import Fold, create_repeated_folds
from voxmill.jobs.force import scoring
from voxmill.jobs.force.config import Recipe
from voxmill.jobs.force.dataset import ForceDataset, build_dataset
from voxmill.jobs.force.features import compute_features, plan_table
from voxmill.jobs.force.inference import Prediction, build_prediction_table, predict_rows
from voxmill.jobs.force.metrics import (
    Scores,
    compute_metrics,
    describe_equal_repeats,
    tabulate_predictions,
)
from voxmill.jobs.force.model import ForceModel
from voxmill.jobs.force.packs import PACKS
from voxmill.jobs.force.quality import describe_differences
from voxmill.jobs.force.report import plan_report
from voxmill.jobs.force.training import fit_model
from voxmill.jobs.models import StoredModel, get_or_train_model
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
from voxmill.jobs.plan import Planner, Steps, Task
from voxmill.kernels.force.definitions import WRENCH
from voxmill.storage.filesystem import to_path
from voxmill.storage.force.datasets import Case, RecordingSource, find_recordings
from voxmill.storage.force.recordings import Reading
from voxmill.storage.identifiers import compute_linked_groups
from voxmill.storage.notes import collect_notes, format_notes
from voxmill.storage.outputs.tables import write_table
from voxmill.storage.store import Stage

_MODELS = Stage("force-models", 1, (PACKS,))
_FOLDS = Stage("force-folds", 2, (_MODELS,))
_PERMUTATIONS = Stage("force-permutations", 1, (_MODELS,))
_PREDICTIONS_FILE = "predictions.csv"
_PERMUTATIONS_PER_TASK = 5
# What a fit takes however small its table is.
_FIT_TASK_BYTES = 130_000_000
# Between Parquet's 4 bytes and the length of a number in CSV.
_TABLE_BYTES_PER_CELL = 8


@dataclass(frozen=True)
class ForcePipeline(Pipeline[Case, ForceDataset, Recipe, Prediction, Scores]):
    """`defaults` has the pose, calibration and side of recordings whose table gives none."""

    reading: Reading = field(default_factory=Reading)
    defaults: RecordingSource = RecordingSource("")  # noqa: RUF009
    seed: int = 0
    fold_count: int = 1
    repeat_count: int = 1
    permutation_count: int = 0

    title = "Force recordings"
    case_noun = "recordings"
    model_type = ForceModel
    metrics: ClassVar = {
        "accuracy": Metric("Accuracy", ".1%"),
        "macro_recall": Metric("Mean recall of the classes", ".1%"),
        "brier": Metric("Brier score", ".3f", higher_is_better=False),
    }
    sweep_stage = Stage("force-sweep-scores", 1, (_MODELS,))
    prediction_outputs = (_PREDICTIONS_FILE,)
    evaluation_outputs = (_PREDICTIONS_FILE,)

    def list_cases(
        self, paths: Sequence[Path], is_labelled: bool, output_directory: Path | None
    ) -> Listing[Case]:
        numbering = self.reading.tooth_numbering
        with collect_notes() as notes:
            listing = find_recordings(paths, self.defaults, is_labelled, numbering)
        details = replace(listing, cases=[], notes=listing.notes + format_notes(notes))
        return Listing(listing.cases, details)

    def list_inputs(self, listing: Listing[Case]) -> Sequence[Path]:
        paths = replace(listing.details, cases=listing.cases).list_paths()
        return list(map(to_path, dict.fromkeys(paths)))

    def extract_features(
        self, planner: Planner, listing: Listing[Case], config: Recipe
    ) -> Steps[Sequence[TablePart]]:
        rows, _ = yield from compute_features(
            planner, listing, self.reading, config, output_bytes_per_cell=_TABLE_BYTES_PER_CELL
        )
        return plan_table(rows, config)

    def load_dataset(
        self, planner: Planner, listing: Listing[Case], recipe: Recipe
    ) -> Steps[ForceDataset]:
        rows, notes = yield from compute_features(planner, listing, self.reading, recipe)
        dataset = yield from build_dataset(
            planner, listing.details, rows, notes, recipe, self.seed, self.fold_count
        )
        planner.log_notes(dataset.notes)
        return dataset

    def fit(
        self, planner: Planner, dataset: ForceDataset, recipe: Recipe, indices: Sequence[int]
    ) -> Steps[StoredModel[ForceModel]]:
        def plan_training(_planner: Planner) -> Steps[Task[ForceModel]]:
            yield from ()
            arguments = dataset.table, recipe, indices
            return Task("force fit", fit_model, *arguments, memory_bytes=_FIT_TASK_BYTES)

        entry = planner.get_entry(_MODELS, dataset.key, recipe, list(indices))
        return (yield from get_or_train_model(planner, entry, ForceModel, plan_training))

    def predict(
        self,
        planner: Planner,
        listing: Listing[Case],
        model: StoredModel[ForceModel],
        directory: Path,
    ) -> Steps[Sequence[Prediction]]:
        needs_pose = model.metadata.get_required_signals() != {WRENCH}
        reading = self.reading if needs_pose else replace(self.reading, pose=False)
        rows, _ = yield from compute_features(planner, listing, reading, model.metadata.recipe)
        return (yield from predict_rows(planner, model, rows))

    def check_quality(
        self, model: StoredModel[ForceModel], predictions: Sequence[Prediction]
    ) -> list[str]:
        return [note for item in predictions for note in describe_differences(item, model.metadata)]

    def write_predictions(
        self,
        planner: Planner,
        listing: Listing[Case],
        model: StoredModel[ForceModel],
        predictions: Sequence[Prediction],
        directory: Path,
    ) -> Steps[list[Path]]:
        cases, _, probabilities = zip(*predictions, strict=True)
        table = build_prediction_table(cases, model.metadata.classes, np.array(probabilities))
        yield from planner.call("write table", write_table, directory / _PREDICTIONS_FILE, [table])
        return [directory / _PREDICTIONS_FILE]

    def score(
        self,
        planner: Planner,
        dataset: ForceDataset,
        model: StoredModel[ForceModel],
        indices: Sequence[int],
    ) -> Steps[Sequence[Scores]]:
        """Return one item for all of `indices`."""
        record = yield from planner.call(
            "score", scoring.score_model, dataset.table, model, indices
        )
        return [Scores(**record)]

    def sum_scores(self, dataset: ForceDataset, scores: Sequence[Scores]) -> Totals:
        [result] = scores
        return scoring.sum_totals(np.array(result.probabilities), dataset.labels[result.test])

    def validate(
        self, planner: Planner, dataset: ForceDataset, recipe: Recipe, fold: Fold
    ) -> Steps[FoldResult[Scores]]:
        """Train and score in one task, without storing the model."""
        task = Task(
            "force validate",
            scoring.score_fold,
            *(dataset.table, recipe, fold),
            entry=planner.get_entry(_FOLDS, dataset.key, recipe, fold),
            memory_bytes=_FIT_TASK_BYTES,
        )
        return FoldResult(fold, None, [Scores(**(yield from planner.compute(task)))])

    def build_report(
        self,
        planner: Planner,
        dataset: ForceDataset,
        recipe: Recipe,
        results: Sequence[FoldResult[Scores]],
        directory: Path,
    ) -> Steps[Evaluation]:
        scores = [result.scores[0] for result in results]
        repeats = list(itertools.batched(scores, self.fold_count))
        notes = [*dataset.notes, *describe_equal_repeats(repeats)]
        planner.log_notes(notes)
        shuffled_accuracies = yield from self._score_permutations(planner, dataset, recipe)
        metrics = compute_metrics(dataset, repeats, shuffled_accuracies) | {
            "recipe": to_json(recipe),
            "validation": {
                "folds": self.fold_count,
                "repeats": self.repeat_count,
                "permutations": self.permutation_count,
                "seed": self.seed,
            },
            "notes": notes,
            "failures": dict(sorted(planner.failures.items())),
        }
        table, path = tabulate_predictions(dataset, repeats), directory / _PREDICTIONS_FILE
        report = yield from plan_report(
            planner, dataset, self.reading, recipe, metrics, table["predicted"]
        )
        yield from planner.call("write table", write_table, path, [table])
        return Evaluation(report, metrics, [path])

    def split_cases(self, dataset: ForceDataset, fold_count: int | None) -> list[Fold]:
        """Return the stratified folds of each repeat in turn."""
        labels, count = dataset.labels.tolist(), fold_count or self.fold_count
        repeats = create_repeated_folds(labels, dataset.groups, count, self.seed, self.repeat_count)
        return [fold for folds in repeats for fold in folds]

    def split_subset(
        self, dataset: ForceDataset, indices: Sequence[int], fold_count: int
    ) -> list[Fold]:
        labels = dataset.labels[list(indices)].tolist()
        groups = [dataset.groups[index] for index in indices]
        return create_repeated_folds(labels, groups, fold_count, self.seed, 1)[0]

    def get_loading_recipe(self, recipe: Recipe) -> Recipe:
        return recipe.reset_classifier()

    def combine_datasets(
        self, datasets: Sequence[ForceDataset], recipes: Sequence[Recipe]
    ) -> ForceDataset:
        """Copies are recognised by their features, so each data set may link other groups."""
        groups = compute_linked_groups(*(dataset.groups for dataset in datasets))
        notes = list(dict.fromkeys(note for dataset in datasets for note in dataset.notes))
        return replace(datasets[0], groups=groups, notes=notes)

    def get_family(self, dataset: ForceDataset, recipe: Recipe) -> str:
        """All classifiers of one table are a family, which one task fits to a split."""
        return ""

    def get_notes(self, dataset: ForceDataset) -> Sequence[str]:
        return dataset.notes

    def score_candidates(
        self, planner: Planner, dataset: ForceDataset, recipes: Sequence[Recipe], split: Split
    ) -> Steps[list[list[Totals]]]:
        arguments = dataset.table, recipes, split
        task = Task("force sweep", scoring.score_recipes, *arguments, memory_bytes=_FIT_TASK_BYTES)
        return (yield from planner.compute(task))

    def _score_permutations(
        self, planner: Planner, dataset: ForceDataset, recipe: Recipe
    ) -> Steps[list[float]]:
        def plan_batch(numbers: Sequence[int]) -> Steps[list[float]]:
            arguments = recipe, self.fold_count, numbers
            entry = planner.get_entry(_PERMUTATIONS, dataset.key, *arguments)
            task = Task(
                "force permute", scoring.score_permutations, dataset.table, *arguments, entry=entry
            )
            return list((yield from planner.compute(task))["accuracies"])

        numbers = range(self.permutation_count)
        batches = list(itertools.batched(numbers, _PERMUTATIONS_PER_TASK))
        results = yield from planner.fork("permutations", batches, plan_batch)
        return [accuracy for accuracies in results for accuracy in accuracies]
