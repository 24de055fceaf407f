"""The audio commands, as Python functions."""

from pathlib import Path
from typing import Annotated, Literal, Unpack

from msgspec import Meta

from voxmill.jobs.audio.config import Recipe
from voxmill.jobs.audio.pipeline import AudioPipeline
from voxmill.jobs.audio.simulation import write_sessions
from voxmill.jobs.commands import Evaluate, Features, Predict, Train
from voxmill.jobs.model_selection.space import Over
from voxmill.jobs.model_selection.sweep import Sweep
from voxmill.jobs.options import Options, Outcome, Paths, resolve_paths
from voxmill.jobs.runner import open_runner, public_command, require_cpu
from voxmill.kernels.audio.mfcc import Mfcc
from voxmill.limits import CandidateCount, CaseCount, FoldCount, Seed
from voxmill.storage.filesystem import to_path
from voxmill.validation import validate_arguments

_MAX_DEFAULT_SWEEP_FOLDS = 4


@public_command
def features(
    inputs: Paths,
    out: str | Path,
    mfcc: Mfcc = Mfcc(),
    csv: bool = False,
    **options: Unpack[Options],
) -> Features:
    """Compute the MFCC of each frame of each recording.

    Parameters
    ----------
    inputs : path or sequence of paths
        Audio or video files, directories of them, or tables with the column `file`.
    out : path
        The directory for `features.parquet`.
    mfcc : Mfcc
        The sample rate in Hz, the window and hop in ms, and the coefficients.
    csv : bool, default False
        Write `features.csv` instead.

    Examples
    --------
    >>> audio.features("recordings", "features", audio.Mfcc(rate_hz=8000))  # doctest: +SKIP
    """
    return Features(
        AudioPipeline(), resolve_paths(inputs), to_path(out), mfcc, csv, options=options
    )


@public_command
def train(
    datasets: Paths, out: str | Path, recipe: Recipe = Recipe(), **options: Unpack[Options]
) -> Train:
    """Train a recogniser, and a regression for each score that the data has.

    Parameters
    ----------
    datasets : path or sequence of paths
        Tables with the columns `file`, `user` and `labels`, and optionally scores.
    out : path
        The model file to write.
    recipe : Recipe
        The parameters of the features, the HMMs and the scoring.

    Examples
    --------
    >>> recipe = audio.Recipe(recogniser=audio.Recogniser(mixtures=2))  # doctest: +SKIP
    >>> audio.train("sessions.csv", "brushing.model", recipe)  # doctest: +SKIP
    """
    return Train(AudioPipeline(), resolve_paths(datasets), to_path(out), recipe, options=options)


@public_command
def predict(
    inputs: Paths, model: str | Path, out: str | Path, **options: Unpack[Options]
) -> Predict:
    """Label the segments of recordings, and estimate brushing scores.

    Parameters
    ----------
    inputs : path or sequence of paths
        Audio or video files, directories of them, or tables with the column `file`.

        Recordings with the same value in a table's `user` column share one adaptation.
    model : path
        A model file from `audio train`.
    out : path
        The directory for `<case>.txt` and, for brushing, `<case>.html` and `scores.csv`.

    Examples
    --------
    >>> audio.predict("recordings", "brushing.model", "results").failures  # doctest: +SKIP
    {}
    """
    paths = resolve_paths(inputs)
    return Predict(AudioPipeline(), paths, to_path(out), to_path(model), options=options)


@public_command
def evaluate(
    datasets: Paths,
    out: str | Path,
    recipe: Recipe = Recipe(),
    folds: FoldCount | None = None,
    **options: Unpack[Options],
) -> Evaluate:
    """Cross-validate a recipe by user.

    Parameters
    ----------
    datasets : path or sequence of paths
        Tables with the columns `file`, `user` and `labels`, and optionally scores.
    out : path
        The directory for `report.html`, `metrics.json` and `predictions/`.
    recipe : Recipe
        The parameters of the features, the HMMs and the scoring.
    folds : int, optional
        The number of folds. If omitted, each user is one fold.

    Examples
    --------
    >>> audio.evaluate("sessions.csv", "evaluation", folds=3)  # doctest: +SKIP
    """
    paths = resolve_paths(datasets)
    return Evaluate(AudioPipeline(), paths, to_path(out), recipe, folds, options=options)


@public_command
def sweep(
    datasets: Paths,
    out: str | Path,
    over: Over,
    recipe: Recipe = Recipe(),
    folds: FoldCount | None = None,
    inner_folds: FoldCount | None = None,
    random: CandidateCount | None = None,
    seed: Seed = 0,
    score: Literal["error_ratio", "mean_error_ratio", "frames_right"] | None = None,
    **options: Unpack[Options],
) -> Sweep:
    """Rank variants of a recipe by nested cross-validation, and train the best.

    Parameters
    ----------
    datasets : path or sequence of paths
        Tables with the columns `file`, `user` and `labels`, and optionally scores.
    out : path
        The directory for `ranking.csv`, `metrics.json`, `report.html` and the winner's `model`.
    over : mapping
        The values to try for each dotted path in the recipe, such as `recogniser.states`.
    recipe : Recipe
        The parameters that `over` does not vary.
    folds : int, optional
        The number of outer folds. If omitted, 4, or one for each user if there are fewer.
    inner_folds : int, optional
        The number of inner folds. If omitted, the other outer folds are used.
    random : int, optional
        Draw this many candidates, instead of trying every combination.
    seed : int, default 0
        The seed of the random draws.
    score : {"error_ratio", "mean_error_ratio", "frames_right"}, optional
        The metric that ranks the candidates. If omitted, the first that the data can give.

    Examples
    --------
    >>> audio.sweep("sessions.csv", "sweep", {"recogniser.states": [2, 3, 5]})  # doctest: +SKIP
    """
    return Sweep(
        AudioPipeline(_MAX_DEFAULT_SWEEP_FOLDS),
        resolve_paths(datasets),
        to_path(out),
        recipe,
        over,
        folds,
        inner_folds,
        random,
        seed,
        score,
        options=options,
    )


@validate_arguments
def simulate(
    out: str | Path,
    sessions: CaseCount = 94,
    users: CaseCount = 14,
    seconds: Annotated[float, Meta(ge=5, le=3600)] = 94.0,
    seed: Seed = 0,
    **options: Unpack[Options],
) -> Outcome:
    """Write a synthetic data set of tooth brushing, with label tracks and scores.

    Parameters
    ----------
    out : path
        The directory for the recordings, their label tracks and `synthetic.csv`, which lists them.
    sessions : int, default 94
        The number of recordings.
    users : int, default 14
        The number of users, among whom the recordings are divided evenly.
    seconds : float, default 94
        The typical duration of a recording, from 5 to 3,600 s.
    seed : int, default 0
        The seed of the simulation.
    **options
        `client`, `store` and `progress`, as for `train`.

    Returns
    -------
    Outcome
        Its only output is the path of `synthetic.csv`.

    Examples
    --------
    >>> audio.simulate("sessions", sessions=4, users=2, seconds=10)  # doctest: +SKIP
    """
    directory = to_path(out)
    with open_runner(**require_cpu(options), writes_in=directory) as runner:
        steps = write_sessions(runner.planner, directory, sessions, users, seconds, seed)
        return Outcome([runner.run(steps)])
