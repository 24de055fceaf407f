"""Unsupervised adaptation to a new user.

Constrained MLLR first transforms the features, so that one transform serves every HMM set. Cepstra,
deltas and accelerations each have a matrix and an offset. MAP adaptation then updates the means of
the event HMMs.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from voxmill.kernels.arrays import Array, Double2D, Double3D
from voxmill.kernels.audio.decoding import DecodingGraph, decode_frames
from voxmill.kernels.audio.hmm import Hmm, batch_sequences, compute_powers
from voxmill.kernels.audio.tracks import Track
from voxmill.kernels.backends.dispatch import cpu_kernel

_BLOCK_COUNT = 3
# The prior on the transform: the identity, with this frame count and this precision.
_PRIOR_FRAMES, _PRIOR_PRECISION = 200, 2.0
_SWEEP_COUNT = 4
# The weight of a trained mean in MAP adaptation, in frames.
_MEAN_PRIOR_FRAMES = 2


def create_identity_transform(feature_count: int) -> Array:
    """Return a (3, n, n + 1) transform, for n = feature_count / 3. Offsets are the last column."""
    size = feature_count // _BLOCK_COUNT
    return np.tile(np.eye(size, size + 1), (_BLOCK_COUNT, 1, 1))


def apply_transform(frames: Array, transform: Array) -> Array:
    feature_count = frames.shape[1]
    matrix = np.einsum("ab,aij->ajbi", np.eye(_BLOCK_COUNT), transform[..., :-1])
    result: Array = frames @ matrix.reshape(feature_count, feature_count).astype(np.float32)
    result += transform[..., -1].ravel().astype(np.float32)
    return result


def fit_transform(recordings: Sequence[Array], graph: DecodingGraph, passes: int) -> Array:
    """Fit the transform to one user's recordings, each of standardised (frames, features)."""
    transform = create_identity_transform(recordings[0].shape[1])
    count = sum(map(len, recordings))
    if not passes or not count:
        return transform

    # Mean subtraction removes the channel, but also the signal of a single-class recording. So the
    # initial fraction to subtract is the one of highest likelihood.
    mean = sum(frames.sum(axis=0, dtype=float) for frames in recordings) / (count + _PRIOR_FRAMES)
    starts = []
    for fraction in (0, 0.5, 1):
        transform[..., -1] = -fraction * np.reshape(mean, (_BLOCK_COUNT, -1))
        starts.append((*_decode_all(recordings, transform, graph), transform.copy()))
    _, tracks, transform = max(starts, key=lambda start: start[0])
    for iteration in range(passes):
        if iteration:
            _, tracks = _decode_all(recordings, transform, graph)
        transform = _update_transform(recordings, tracks, graph, transform)
    return transform


def fit_means(
    recordings: Sequence[Array], transform: Array, graph: DecodingGraph, passes: int
) -> list[Hmm]:
    """Return the graph's HMMs, with MAP-adapted means for the events."""
    hmms = list(graph.hmms)
    events = [label for label, hmm in enumerate(hmms) if hmm.is_event]
    previous = None
    for _ in range(passes if events else 0):
        tracks = _decode_all(recordings, transform, DecodingGraph(hmms, graph.penalties))[1]
        # The same tracks would give the same means.
        if (current := [part.tolist() for track in tracks for part in track]) == previous:
            break
        previous = current
        for label in events:
            # Start from the trained model in every pass, so that errors do not accumulate.
            hmm = graph.hmms[label]
            moments = np.zeros(hmm.coefficients.shape)
            for frames, bounds in _batch_class_frames(label, recordings, tracks):
                powers = compute_powers(apply_transform(frames, transform))
                moments += hmm.align(powers, bounds).gaussians @ powers.T
            moments = moments.reshape(*hmm.weights.shape, -1)
            sums = moments[..., : hmm.means.shape[-1]] + _MEAN_PRIOR_FRAMES * hmm.means
            hmms[label] = replace(hmm, means=sums / (moments[..., -1:] + _MEAN_PRIOR_FRAMES))
    return hmms


def _update_transform(
    recordings: Sequence[Array], tracks: Sequence[Track], graph: DecodingGraph, transform: Array
) -> Array:
    """One EM step: a transform under which the labelled frames are more likely."""
    size = transform.shape[1]
    count = _PRIOR_FRAMES + sum(map(len, recordings))
    # For each row w, the objective is count * log|det| - w' quadratic w / 2 + linear' w.
    quadratic = np.tile(
        _PRIOR_FRAMES * _PRIOR_PRECISION * np.eye(size + 1), (_BLOCK_COUNT, size, 1, 1)
    )
    linear = _PRIOR_FRAMES * (_PRIOR_PRECISION - 1) * create_identity_transform(_BLOCK_COUNT * size)
    for label, hmm in enumerate(graph.hmms):
        for frames, bounds in _batch_class_frames(label, recordings, tracks):
            posteriors = hmm.align(
                compute_powers(apply_transform(frames, transform)), bounds
            ).gaussians
            linear_terms, curvatures = (hmm.coefficients[:, :-1].T @ posteriors).reshape(
                2, _BLOCK_COUNT, size, -1
            )
            inputs = np.ones((_BLOCK_COUNT, size + 1, len(frames)), np.float32)
            inputs[:, :-1] = frames.T.reshape(_BLOCK_COUNT, size, -1)
            linear += linear_terms @ inputs.mT
            for block, values in enumerate(inputs):
                products = (values[:, None] * values).reshape(-1, len(frames))
                quadratic[block] -= 2 * (curvatures[block] @ products.T).reshape(size, size + 1, -1)
    covariances, fitted = np.linalg.inv(quadratic), transform.copy()
    unconstrained = np.einsum("brij,brj->bri", covariances, linear)
    for block, inverse in enumerate(np.linalg.inv(transform[..., :-1])):
        _maximise_rows(
            count,
            covariances[block],
            unconstrained[block],
            fitted[block],
            inverse,
            np.empty((3, size + 1)),
        )
    return fitted


@cpu_kernel
def _maximise_rows(
    count: int,
    covariances: Double3D,
    unconstrained: Double2D,
    transform: Double2D,
    inverse: Double2D,
    scratch: Double2D,
) -> None:
    """Maximise the objective over each row of one block in turn, in closed form.

    That needs a column of the block's `inverse`, which the Sherman-Morrison formula updates.
    """
    size = len(inverse)
    cofactors, direction, change = scratch[0], scratch[1], scratch[2]
    for update in range(_SWEEP_COUNT * size):
        row = update % size
        for i in range(size):
            cofactors[i] = inverse[i, row]
        for i in range(size + 1):
            direction[i] = 0.0
            for j in range(size):
                direction[i] += covariances[row, i, j] * cofactors[j]
        a = b = 0.0
        for i in range(size):
            a += cofactors[i] * direction[i]
            b += cofactors[i] * unconstrained[row, i]
        step = (np.sqrt(b * b + 4 * a * count) - b) / (2 * a)
        for i in range(size + 1):
            value = unconstrained[row, i] + step * direction[i]
            change[i], transform[row, i] = value - transform[row, i], value
        determinant_ratio = b + step * a
        for j in range(size):
            product = 0.0
            for i in range(size):
                product += change[i] * inverse[i, j]
            for i in range(size):
                inverse[i, j] -= cofactors[i] * product / determinant_ratio


def _batch_class_frames(
    label: int, recordings: Sequence[Array], tracks: Sequence[Track]
) -> Iterator[tuple[Array, Array]]:
    pairs = zip(recordings, tracks, strict=True)
    return batch_sequences(
        [frames[span] for frames, track in pairs for span in track.split_segments([label])]
    )


def _decode_all(
    recordings: Sequence[Array], transform: Array, graph: DecodingGraph
) -> tuple[float, list[Track]]:
    paths = [decode_frames(apply_transform(frames, transform), [graph])[0] for frames in recordings]
    return sum(path.log_likelihood for path in paths), [path.track for path in paths]
