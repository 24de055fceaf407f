"""Deterministic training of one class's HMM on its segments."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Annotated

import numpy as np
from msgspec import Meta

from voxmill.kernels.arrays import Array
from voxmill.kernels.audio.hmm import Hmm
from voxmill.limits import Fraction, IterationCount, Positive
from voxmill.validation import validate_fields

_FRAMES_PER_EVENT_STATE = 2
_FRAMES_PER_GAUSSIAN = 100
_MAX_INITIALISATION_FRAMES = 2000
_SKIP_WEIGHT = 0.05


@dataclass(frozen=True)
class Recogniser:
    """Parameters of the class HMMs: their size, training, decoding and adaptation.

    Parameters
    ----------
    states : int
        Number of states in the ergodic HMM of a sustained sound, such as brushing.
    event_states : int
        Maximum number of states in the left-to-right HMM of a short event, such as a word.
    event_s : float
        A class is an event if half of its time is in segments of at most this many seconds.
    mixtures : int
        Maximum number of Gaussians trained for a state. A class with few frames gets fewer.
    iterations : int
        Number of EM iterations.
    variance_floor : float
        Minimum variance, as a fraction of each feature's variance over all classes.
    variance_sharing : float
        Shrinkage of each variance towards the mean variance of its class, from 0 to 1.
    fallback : float
        Weight of an additional broad Gaussian in each state of a sustained sound, from 0 to 1.
    max_minutes : float
        Maximum duration of one class's training audio, in minutes, sampled evenly.
    switch_penalty : float
        Log-likelihood cost of starting a segment if the median segment lasts 1 s. It scales with
        the fourth root of that duration.
    adaptation_passes : int
        Number of passes of unsupervised adaptation to each user. 0 disables adaptation.

    Examples
    --------
    >>> Recogniser(mixtures=8, adaptation_passes=0).states
    3
    """

    states: Annotated[int, Meta(ge=1, le=100)] = 3
    event_states: Annotated[int, Meta(ge=1, le=100)] = 8
    event_s: Positive = 1.0
    mixtures: Annotated[int, Meta(ge=1, le=256)] = 4
    iterations: IterationCount = 10
    variance_floor: Positive = 0.2
    variance_sharing: Fraction = 0.5
    fallback: Fraction = 0.3
    max_minutes: Positive = 20.0
    switch_penalty: Annotated[float, Meta(ge=0, le=1e6)] = 35.0
    adaptation_passes: Annotated[int, Meta(ge=0, le=100)] = 3

    def __post_init__(self) -> None:
        validate_fields(self)


def compute_median_length(lengths: Array) -> int:
    """Return the median of the segment `lengths`, weighted by length."""
    return int(np.quantile(lengths, 0.5, weights=lengths, method="inverted_cdf"))


def train_hmm(segments: Sequence[Array], event: bool, config: Recogniser) -> Hmm:
    """Fit an HMM to `segments`, each of (frames, features) with about unit variance."""
    from voxmill.kernels.audio.gmmhmm import PRIORS, FastGMMHMM, FixedIterationMonitor

    frames, lengths = np.concatenate(segments), np.array([len(segment) for segment in segments])
    model = FastGMMHMM.of(
        initialise_hmm(frames, lengths, event, config),
        n_iter=config.iterations,
        min_covar=config.variance_floor,
        **PRIORS,
    )
    model.monitor_ = FixedIterationMonitor()
    hmm = model.fit(frames, lengths).to_hmm()
    deviations = hmm.variances.mean(axis=(0, 1)) - hmm.variances
    hmm = replace(hmm, variances=hmm.variances + config.variance_sharing * deviations)
    return hmm if event else _add_fallback_gaussian(hmm, config.fallback)


def _add_fallback_gaussian(hmm: Hmm, weight: float) -> Hmm:
    """Add a broad Gaussian with its mixture's moments to each state, to cover unseen users."""
    weights = hmm.weights[..., None]
    means = (weights * hmm.means).sum(axis=1, keepdims=True)
    variances = (weights * (hmm.variances + (hmm.means - means) ** 2)).sum(axis=1, keepdims=True)
    return replace(
        hmm,
        weights=np.column_stack([(1 - weight) * hmm.weights, np.full(len(means), weight)]),
        means=np.concatenate([hmm.means, means], axis=1),
        variances=np.concatenate([hmm.variances, variances], axis=1),
    )


def initialise_hmm(frames: Array, lengths: Array, event: bool, config: Recogniser) -> Hmm:
    """Return the initial HMM, with states that split an event by time, or else by energy."""
    if event:
        states = int(
            np.clip(
                compute_median_length(lengths) // _FRAMES_PER_EVENT_STATE, 1, config.event_states
            )
        )
        progress = np.concatenate([np.arange(length) / length for length in lengths])
        members = [np.flatnonzero((progress * states).astype(int) == s) for s in range(states)]
        transitions = np.eye(states) + np.eye(states, k=1) + _SKIP_WEIGHT * np.eye(states, k=2)
        start = transitions[0] * np.where(np.arange(states), _SKIP_WEIGHT, 1)
    else:
        states = int(np.clip(len(frames) // _FRAMES_PER_GAUSSIAN, 1, config.states))
        # The last of the static features, which are the first third.
        energy = frames[:, frames.shape[1] // 3 - 1]
        members = np.array_split(np.argsort(energy, kind="stable"), states)
        transitions, start = 1 + states * np.eye(states), np.ones(states)
    max_mixtures = min(map(len, members)) // _FRAMES_PER_GAUSSIAN
    mixtures = int(np.clip(max_mixtures, 1, config.mixtures))
    parts = [
        _bisect_frames(frames[rows[:: 1 + len(rows) // _MAX_INITIALISATION_FRAMES]], mixtures)
        for rows in members
    ]
    means = np.array([[part.mean(axis=0) for part in state] for state in parts], float)
    variances = np.array([[part.var(axis=0) for part in state] for state in parts], float)
    return Hmm(
        start / start.sum(),
        transitions / transitions.sum(axis=1, keepdims=True),
        np.zeros(states),
        np.full((states, mixtures), 1 / mixtures),
        means,
        np.maximum(variances, config.variance_floor),
    )


def _bisect_frames(frames: Array, count: int) -> list[Array]:
    """Bisect the largest part along its principal axis, until there are `count` parts."""
    parts = [frames]
    while len(parts) < count and len(parts[0]) > 1:
        centred = parts[0] - parts[0].mean(axis=0)
        axis = np.linalg.eigh(centred.T @ centred)[1][:, -1]
        parts += np.array_split(parts.pop(0)[np.argsort(centred @ axis, kind="stable")], 2)
    return (parts * count)[:count]
