"""The force commands, as Python functions."""

import inspect
from pathlib import Path
from typing import Literal, Unpack

from voxmill.jobs.commands import Evaluate, Features, Predict, Train
from voxmill.jobs.force.config import Recipe, RecipeName
from voxmill.jobs.force.pipeline import ForcePipeline
from voxmill.jobs.model_selection.space import Over
from voxmill.jobs.model_selection.sweep import Sweep
from voxmill.jobs.options import Options, Paths, resolve_paths
from voxmill.jobs.runner import public_command
from voxmill.limits import CandidateCount, FoldCount, PermutationCount, RepeatCount, Seed
from voxmill.storage.filesystem import to_path
from voxmill.storage.force.datasets import RecordingSource
from voxmill.storage.force.recordings import Reading

_PARAMETER_DOCS = {
    "inputs": """inputs : path or sequence of paths
        A recording as text, .xlsx, Parquet, .lvm, .tdms or .mat, a directory of them, or a data
        set's table.""",
    "datasets": """datasets : path or sequence of paths
        A CSV or .xlsx with the columns file and either tooth or label, and optionally group, side,
        pose and calibration.""",
    "recipe": """recipe : {"paper", "auto"} or Recipe, default "paper"
        paper: clinical features and naive Bayes. auto: more features, and the model that inner
        validation finds best.""",
    "reading": """reading : Reading, optional
        What the files do not state, such as columns, units and sampling rate.
    pose : path, optional
        The pose file of a single recording.
    calibration : path, optional
        The calibration file of recordings whose table gives none.
    side : {"left", "right"}, optional
        The side of recordings whose table gives none.""",
}


class ForceOptions(Options, total=False):
    """Also how to read the files, and the defaults for recordings whose table gives none."""

    reading: Reading
    pose: str | Path
    calibration: str | Path
    side: Literal["left", "right"]


def _fill_docstring[F](function: F) -> F:
    """Replace each `%(name)s` in the docstring with that item of `_PARAMETER_DOCS`."""
    docs = {name: text.replace("\n    ", "\n") for name, text in _PARAMETER_DOCS.items()}
    function.__doc__ = inspect.cleandoc(function.__doc__ or "") % docs
    return function


@public_command
@_fill_docstring
def features(
    inputs: Paths,
    out: str | Path,
    recipe: RecipeName | Recipe = "paper",
    csv: bool = False,
    **options: Unpack[ForceOptions],
) -> Features:
    """Write a table with a row of features for each recording, in the order given.

    Parameters
    ----------
    %(inputs)s
    out : path
        The directory for features.parquet.
    %(recipe)s
    csv : bool, default False
        Write features.csv instead.
    %(reading)s

    Examples
    --------
    >>> table = force.simulate("synthetic", count=8)
    >>> force.features(table, "features", "auto").outputs[0].name
    'features.parquet'
    """
    pipeline, job_options = _create_pipeline(options)
    paths = resolve_paths(inputs)
    return Features(pipeline, paths, to_path(out), _to_recipe(recipe), csv, options=job_options)


@public_command
@_fill_docstring
def train(
    datasets: Paths,
    out: str | Path,
    recipe: RecipeName | Recipe = "paper",
    seed: Seed = 0,
    **options: Unpack[ForceOptions],
) -> Train:
    """Train a classifier on labelled recordings.

    Parameters
    ----------
    %(datasets)s
    out : path
        The model file to write.
    %(recipe)s
    seed : int, default 0
        The seed of all random choices.
    %(reading)s

    Examples
    --------
    >>> table = force.simulate("synthetic", count=28)
    >>> outcome = force.train(table, "teeth.model", force.Recipe("auto", tare_s=0.5))
    """
    pipeline, job_options = _create_pipeline(options, seed=seed)
    return Train(
        pipeline, resolve_paths(datasets), to_path(out), _to_recipe(recipe), options=job_options
    )


@public_command
@_fill_docstring
def predict(
    inputs: Paths, model: str | Path, out: str | Path, **options: Unpack[ForceOptions]
) -> Predict:
    """Classify recordings, and give the probability of each class.

    Parameters
    ----------
    %(inputs)s
    model : path
        A model file from `voxmill force train`.
    out : path
        The directory for predictions.csv.
    %(reading)s

    Examples
    --------
    >>> table = force.simulate("synthetic", count=28)
    >>> [model] = force.train(table, "teeth.model").outputs
    >>> force.predict(table, model, "predicted").outputs[0].name
    'predictions.csv'
    """
    pipeline, job_options = _create_pipeline(options)
    return Predict(
        pipeline, resolve_paths(inputs), to_path(out), to_path(model), options=job_options
    )


@public_command
@_fill_docstring
def evaluate(
    datasets: Paths,
    out: str | Path,
    recipe: RecipeName | Recipe = "paper",
    folds: FoldCount = 4,
    repeats: RepeatCount = 1,
    permutations: PermutationCount = 0,
    seed: Seed = 0,
    **options: Unpack[ForceOptions],
) -> Evaluate:
    """Cross-validate a classifier.

    Parameters
    ----------
    %(datasets)s
    out : path
        The directory for predictions.csv, metrics.json and report.html.
    %(recipe)s
    folds : int, default 4
        The number of stratified folds. A group, and any copies of a recording, stay in one fold.
    repeats : int, default 1
        The number of cross-validations, each with new folds.
    permutations : int, default 0
        The number of shuffles of the labels in a permutation test.
    seed : int, default 0
        The seed of all random choices.
    %(reading)s

    Examples
    --------
    >>> table = force.simulate("synthetic", count=28)
    >>> outcome = force.evaluate(table, "evaluation", folds=2, permutations=19)
    """
    pipeline, job_options = _create_pipeline(
        options, seed=seed, fold_count=folds, repeat_count=repeats, permutation_count=permutations
    )
    paths = resolve_paths(datasets)
    return Evaluate(pipeline, paths, to_path(out), _to_recipe(recipe), folds, options=job_options)


@public_command
@_fill_docstring
def sweep(
    datasets: Paths,
    out: str | Path,
    over: Over,
    recipe: RecipeName | Recipe = "paper",
    folds: FoldCount = 4,
    inner_folds: FoldCount | None = None,
    random: CandidateCount | None = None,
    seed: Seed = 0,
    score: Literal["accuracy", "macro_recall", "brier"] = "accuracy",
    **options: Unpack[ForceOptions],
) -> Sweep:
    """Rank variants of a recipe by nested cross-validation, and train the best on all recordings.

    Parameters
    ----------
    %(datasets)s
    out : path
        The directory for ranking.csv, metrics.json, report.html and the winner's file, model.
    over : mapping
        For each dotted path in the recipe, a list of values, or a range with low, high and log.
    %(recipe)s
    folds : int, default 4
        The number of outer folds.
    inner_folds : int, optional
        The number of folds that select a candidate within each outer fold's training recordings.
        By default they are the other outer folds.
    random : int, optional
        Draw this many candidates instead of trying every combination.
    seed : int, default 0
        The seed of the draws, the folds and the classifiers.
    score : {"accuracy", "macro_recall", "brier"}, default "accuracy"
        The metric that ranks the candidates.
    %(reading)s

    Examples
    --------
    >>> table = force.simulate("synthetic", count=56)
    >>> over = {"classifier": ["bayes", "logistic"], "logistic.c": [0.1, 1.0]}
    >>> outcome = force.sweep(table, "sweep", over)
    """
    pipeline, job_options = _create_pipeline(options, seed=seed, fold_count=folds)
    arguments = _to_recipe(recipe), over, folds, inner_folds, random, seed, score
    return Sweep(pipeline, resolve_paths(datasets), to_path(out), *arguments, options=job_options)


def _to_recipe(recipe: RecipeName | Recipe) -> Recipe:
    return Recipe(recipe) if isinstance(recipe, str) else recipe


def _create_pipeline(options: ForceOptions, **fields: int) -> tuple[ForcePipeline, Options]:
    """Return the pipeline, and those of `options` that every kind of data has."""
    job_options = options.copy()
    paths = job_options.pop("pose", ""), job_options.pop("calibration", "")
    pose, calibration = (str(to_path(path)) if path else "" for path in paths)
    defaults = RecordingSource("", pose, calibration, job_options.pop("side", ""))
    return ForcePipeline(job_options.pop("reading", Reading()), defaults, **fields), job_options
