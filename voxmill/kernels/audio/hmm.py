"""A class's GMM-HMM as plain arrays, and the arithmetic that training and decoding share.

Frames lie along the last axis here. The log density of every Gaussian is then one matrix product
with `compute_powers(frames)`, and sums over Gaussians or states run along contiguous rows.
"""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from voxmill.kernels.arrays import Array, Double1D, Double2D, Float2D, Long1D
from voxmill.kernels.backends.dispatch import cpu_kernel

FRAMES_PER_BLOCK = 2048

# The maximum log-density deficit of a Gaussian and of a state. The clamps avoid slow subnormal
# numbers, and give every sequence a path of non-zero probability.
_GAUSSIAN_RANGE, _STATE_RANGE = 40, 300
_MIN_PROBABILITY = 1e-300


@dataclass(frozen=True, eq=False)
class Hmm:
    start: Array
    """(states,)"""
    transitions: Array
    """(from, to), given that the segment continues."""
    exits: Array
    """(states,) The probability that the segment ends after a frame in this state."""
    weights: Array
    """(states, mixtures)"""
    means: Array
    """(states, mixtures, features)"""
    variances: Array
    """(states, mixtures, features)"""

    def validate(self, feature_count: int) -> None:
        states, mixtures = self.weights.shape
        shapes = [(states,), (states, states), (states,), (states, mixtures)]
        shapes += [(states, mixtures, feature_count)] * 2
        arrays = [
            self.start,
            self.transitions,
            self.exits,
            self.weights,
            self.means,
            self.variances,
        ]
        if [array.shape for array in arrays] != shapes or not self.weights.size:
            raise ValueError(f"the shapes of an HMM's arrays are inconsistent: expected {shapes}")
        if not (
            all(np.isfinite(array).all() for array in arrays)
            and all(((array >= 0) & (array <= 1)).all() for array in arrays[:4])
            and all(np.allclose(a.sum(-1), 1) for a in (self.start, self.transitions, self.weights))
            and (self.variances > 0).all()
        ):
            raise ValueError("an HMM has invalid probabilities or variances")

    @property
    def is_event(self) -> bool:
        """Whether the HMM is left-to-right, with more than one state."""
        return len(self.start) > 1 and not np.tril(self.transitions, -1).any()

    @functools.cached_property
    def coefficients(self) -> Array:
        """The (Gaussians, powers) polynomial coefficients of each weighted log density."""
        precisions = 1 / self.variances
        normaliser = (self.means**2 * precisions + np.log(2 * np.pi * self.variances)).sum(-1)
        constant = np.log(np.maximum(self.weights, _MIN_PROBABILITY)) - normaliser / 2
        terms = np.dstack([self.means * precisions, -precisions / 2, constant])
        return terms.reshape(self.weights.size, -1).astype(np.float32)

    def compute_log_likelihoods(self, powers: Array) -> Array:
        """(states, frames)"""
        return self._compute_densities(powers)[0]

    def align(self, powers: Array, bounds: Array) -> "Alignment":
        """Forward-backward over the sequences that lie between consecutive `bounds`."""
        logs, densities, totals = self._compute_densities(powers)
        best = logs.max(axis=0)
        emissions = np.exp(np.maximum(logs - best, -_STATE_RANGE), dtype=np.float64)
        states, frames = logs.shape
        occupancy = np.empty_like(logs)
        transition_counts, scales = np.zeros((states, states)), np.empty(frames)
        forward, predicted = np.empty((2, frames, states))
        _run_forward(self.start, self.transitions, emissions, bounds, predicted, forward, scales)
        _run_backward(self.transitions, bounds, predicted, forward, occupancy, transition_counts)
        densities *= (occupancy / totals)[:, None]
        log_likelihood = float(np.log(scales).sum() + best.sum(dtype=np.float64))
        return Alignment(
            log_likelihood, occupancy, densities.reshape(-1, frames), transition_counts
        )

    def _compute_densities(self, powers: Array) -> tuple[Array, Array, Array]:
        """Return each state's log likelihood, its max-normalised densities, and their sum."""
        densities = (self.coefficients @ powers).reshape(*self.weights.shape, -1)
        best = densities.max(axis=1)
        densities -= best[:, None]
        np.exp(np.maximum(densities, -_GAUSSIAN_RANGE, out=densities), out=densities)
        totals = densities.sum(axis=1)
        return best + np.log(totals), densities, totals


class Alignment(NamedTuple):
    log_likelihood: float
    states: Array
    """(states, frames) Posterior probabilities."""
    gaussians: Array
    """(states * mixtures, frames) Posterior probabilities."""
    transition_counts: Array
    """(from, to) Expected counts."""


def compute_powers(frames: Array) -> Array:
    """Return the (2 * features + 1, frames) values of `frames`, their squares, and ones."""
    count, feature_count = frames.shape
    powers = np.empty((2 * feature_count + 1, count), np.float32)
    powers[:feature_count] = frames.T
    np.square(powers[:feature_count], out=powers[feature_count:-1])
    powers[-1] = 1
    return powers


def batch_sequences(sequences: Sequence[Array]) -> Iterator[tuple[Array, Array]]:
    """Yield whole sequences concatenated to about `FRAMES_PER_BLOCK`, with their bounds."""
    bounds = np.cumsum([0, *map(len, sequences)], dtype=np.int64)
    first = 0
    while first < len(sequences):
        last = min(int(np.searchsorted(bounds, bounds[first] + FRAMES_PER_BLOCK)), len(sequences))
        yield np.concatenate(sequences[first:last]), bounds[first : last + 1] - bounds[first]
        first = last


@cpu_kernel
def _run_forward(
    start: Double1D,
    transitions: Double2D,
    emissions: Double2D,
    bounds: Long1D,
    predicted: Double2D,
    forward: Double2D,
    scales: Double1D,
) -> None:
    """Compute the `predicted` and the filtered (`forward`) state probabilities of each frame."""
    states = len(start)
    for sequence in range(len(bounds) - 1):
        for t in range(bounds[sequence], bounds[sequence + 1]):
            total = 0.0
            for target in range(states):
                prior = start[target]
                if t > bounds[sequence]:
                    prior = 0.0
                    for source in range(states):
                        prior += forward[t - 1, source] * transitions[source, target]
                predicted[t, target] = prior
                forward[t, target] = prior * emissions[target, t]
                total += forward[t, target]
            scales[t] = total
            for target in range(states):
                forward[t, target] /= total


@cpu_kernel
def _run_backward(
    transitions: Double2D,
    bounds: Long1D,
    predicted: Double2D,
    forward: Double2D,
    occupancy: Float2D,
    transition_counts: Double2D,
) -> None:
    """The backward pass, on posteriors: unlike scaled backward variables, they cannot overflow."""
    states = len(transitions)
    for sequence in range(len(bounds) - 1):
        for t in range(bounds[sequence + 1] - 1, bounds[sequence] - 1, -1):
            for source in range(states):
                posterior = forward[t, source]
                if t + 1 < bounds[sequence + 1]:
                    posterior = 0.0
                    for target in range(states):
                        move = (
                            forward[t, source]
                            * transitions[source, target]
                            * predicted[t + 1, target]
                        )
                        transition_counts[source, target] += move
                        posterior += move
                occupancy[source, t] = posterior if posterior > 1e-12 else 0.0
                # `predicted` is overwritten by the ratio of the posterior to the prediction.
                predicted[t, source] = posterior / (predicted[t, source] + _MIN_PROBABILITY)
