"""The pipeline of audio recordings."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from voxmill.errors import ParameterError, VoxmillError
from voxmill.jobs.audio.config import Recipe
from voxmill.jobs.audio.dataset import AudioDataset, load_dataset
from voxmill.jobs.audio.features import split_feature_table, store_features
from voxmill.jobs.audio.hmms import HMMS, get_hmm_parameters
from voxmill.jobs.audio.inference import RECOGNITIONS, Recognition, map_users, recognise_user
from voxmill.jobs.audio.metrics import (
    Comparison,
    compare_user,
    compare_user_with_baselines,
    sum_comparisons,
)
from voxmill.jobs.audio.model import METHODS, AudioModel
from voxmill.jobs.audio.predictions import PREDICTION_FILES, write_predictions
from voxmill.jobs.audio.quality import check_sample_rates
from voxmill.jobs.audio.report import EVALUATION_FILES, build_evaluation
from voxmill.jobs.audio.training import fit_models
from voxmill.jobs.folds import Fold, create_group_folds
from voxmill.jobs.models import StoredModel
from voxmill.jobs.outputs import mark_stale_outputs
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
from voxmill.kernels.audio.brushing import MARKS, MAX_MARK
from voxmill.kernels.audio.mfcc import Mfcc
from voxmill.storage.audio.datasets import (
    Recording,
    find_recordings,
    list_input_files,
    read_datasets,
)
from voxmill.storage.store import Stage, digest

type _Model = StoredModel[AudioModel]

_METRICS = {
    "error_ratio": Metric("Error ratio of the total score", ".1%", higher_is_better=False),
    "mean_error_ratio": Metric("Error ratio of all scores", ".1%", higher_is_better=False),
    "frames_right": Metric("Frame accuracy", ".1%"),
}


@dataclass(frozen=True)
class AudioPipeline(Pipeline[Recording, AudioDataset, Recipe, Recognition, Comparison]):
    """Labels segments of recordings with HMMs, and estimates brushing scores from the segments.

    Parameters
    ----------
    max_default_folds : int, optional
        Limits the default number of folds, which is one for each user.
    """

    max_default_folds: int | None = None

    title = "Sound"
    case_noun = "recordings"
    model_type = AudioModel
    metrics = _METRICS
    sweep_stage = Stage("audio-sweep-scores", 1, (HMMS, RECOGNITIONS))
    prediction_outputs = PREDICTION_FILES
    evaluation_outputs = EVALUATION_FILES

    def list_cases(
        self, paths: Sequence[Path], is_labelled: bool, output_directory: Path | None
    ) -> Listing[Recording]:
        if is_labelled:
            return Listing(read_datasets(paths, MARKS, MAX_MARK))
        return Listing(find_recordings(paths))

    def list_inputs(self, listing: Listing[Recording]) -> Sequence[Path]:
        return list_input_files(listing.cases)

    def extract_features(
        self, planner: Planner, listing: Listing[Recording], config: Mfcc
    ) -> Steps[Sequence[TablePart]]:
        recordings = yield from store_features(planner, listing.cases, config, writes_table=True)
        return split_feature_table(recordings)

    def load_dataset(
        self, planner: Planner, listing: Listing[Recording], recipe: Recipe
    ) -> Steps[AudioDataset]:
        return load_dataset(planner, listing.cases, recipe)

    def fit(
        self, planner: Planner, dataset: AudioDataset, recipe: Recipe, indices: Sequence[int]
    ) -> Steps[_Model]:
        [model] = yield from fit_models(planner, dataset, [recipe], indices)
        return model

    def predict(
        self, planner: Planner, listing: Listing[Recording], model: _Model, directory: Path
    ) -> Steps[Sequence[Recognition]]:
        recordings = yield from store_features(planner, listing.cases, model.metadata.mfcc)
        recognise = partial(recognise_user, model)
        return (yield from map_users(planner, "audio recognise", recognise, recordings))

    def check_quality(self, model: _Model, predictions: Sequence[Recognition]) -> list[str]:
        recordings = [prediction.recording for prediction in predictions]
        return check_sample_rates(recordings, model.metadata.mfcc.rate_hz)

    def write_predictions(
        self,
        planner: Planner,
        listing: Listing[Recording],
        model: _Model,
        predictions: Sequence[Recognition],
        directory: Path,
    ) -> Steps[list[Path]]:
        paths = yield from write_predictions(planner, directory, model.metadata, predictions)
        sources = {recording.name: recording.path for recording in listing.cases}
        yield from mark_stale_outputs(planner, directory, PREDICTION_FILES, paths, sources)
        return paths

    def score(
        self, planner: Planner, dataset: AudioDataset, model: _Model, indices: Sequence[int]
    ) -> Steps[Sequence[Comparison]]:
        examples = dataset.select_examples(indices)
        return map_users(planner, "audio recognise", partial(compare_user, model), examples)

    def sum_scores(self, dataset: AudioDataset, scores: Sequence[Comparison]) -> Totals:
        return sum_comparisons(scores)

    def validate(
        self, planner: Planner, dataset: AudioDataset, recipe: Recipe, fold: Fold
    ) -> Steps[FoldResult[Comparison]]:
        """An evaluation compares all methods, where `fit` trains only the proposed one."""
        [model] = yield from fit_models(planner, dataset, [recipe], fold.train, METHODS)
        compare = partial(compare_user_with_baselines, model)
        examples = dataset.select_examples(fold.test)
        comparisons = yield from map_users(planner, "audio recognise", compare, examples)
        return FoldResult(fold, model, comparisons)

    def build_report(
        self,
        planner: Planner,
        dataset: AudioDataset,
        recipe: Recipe,
        results: Sequence[FoldResult[Comparison]],
        directory: Path,
    ) -> Steps[Evaluation]:
        by_name = {
            comparison.example.name: replace(comparison, fold_number=number)
            for number, result in enumerate(results, 1)
            for comparison in result.scores
        }
        comparisons = [by_name[name] for name in dataset.names]
        recipe = dataset.resolve_recipe(recipe)
        return build_evaluation(planner, directory, recipe, dataset.is_brushing, comparisons)

    def split_cases(self, dataset: AudioDataset, fold_count: int | None) -> list[Fold]:
        user_count, min_count = len(set(dataset.groups)), fold_count or 2
        if user_count < min_count:
            raise VoxmillError(
                f"evaluation needs {min_count} users with their own recordings, got {user_count}"
            )
        default_count = min(user_count, self.max_default_folds or user_count)
        return create_group_folds(dataset.groups, fold_count or default_count)

    def get_loading_recipe(self, recipe: Recipe) -> Recipe:
        return Recipe(recipe.mfcc, lower_rate=recipe.lower_rate)

    def get_family(self, dataset: AudioDataset, recipe: Recipe) -> str:
        """The recipes of a family have the same HMMs."""
        return digest(get_hmm_parameters(dataset.resolve_recipe(recipe)))

    def combine_datasets(
        self, datasets: Sequence[AudioDataset], recipes: Sequence[Recipe]
    ) -> AudioDataset:
        has_scores = any(example.scores for example in datasets[0].examples)
        if not has_scores and len({recipe.scoring for recipe in recipes}) > 1:
            raise ParameterError("over: scoring has no effect, as no recording has a score")
        return datasets[0]

    def get_metrics(self, dataset: AudioDataset) -> Mapping[str, Metric]:
        scores = {score for example in dataset.examples for score in example.scores}
        is_available = {"error_ratio": "total" in scores, "mean_error_ratio": bool(scores)}
        return {name: metric for name, metric in _METRICS.items() if is_available.get(name, True)}

    def score_candidates(
        self, planner: Planner, dataset: AudioDataset, recipes: Sequence[Recipe], split: Split
    ) -> Steps[list[list[Totals]]]:
        indices = sorted({index for test in split.tests for index in test})

        def score_model(model: _Model) -> Steps[list[Totals]]:
            comparisons = yield from self.score(planner, dataset, model, indices)
            by_index = dict(zip(indices, comparisons, strict=True))
            return [sum_comparisons([by_index[index] for index in test]) for test in split.tests]

        models = yield from fit_models(planner, dataset, recipes, split.train)
        return (yield from planner.fork("models", models, score_model))
