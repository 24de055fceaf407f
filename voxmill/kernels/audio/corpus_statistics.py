"""Statistics of the training recordings, computed in one pass before any HMM is trained."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from voxmill.kernels.arrays import Array
from voxmill.kernels.audio.hmm import Hmm
from voxmill.kernels.audio.mfcc import Mfcc
from voxmill.kernels.audio.tracks import NONE, Track
from voxmill.kernels.audio.training import Recogniser, compute_median_length

_SILENCE_DB = 30
_MIN_SILENCE_FRAMES = 20
# Features are clipped, because clicks and digital silence would dominate the likelihood.
_MAX_Z_SCORE = 6
_OFFSET_ITERATIONS = 20


@dataclass(frozen=True)
class SilenceModel:
    """The silence that event labels often include at either end. All event HMMs share it."""

    mean: Array
    variance: Array
    entry_probabilities: Array
    """The probabilities of leading and of trailing silence."""
    self_loop_probabilities: Array
    """The probabilities that leading and trailing silence continue for another frame."""

    def wrap_hmm(self, hmm: Hmm) -> Hmm:
        """Return `hmm` between two optional silence states."""
        (before, after), (stay_before, stay_after) = (
            self.entry_probabilities,
            self.self_loop_probabilities,
        )
        transitions = np.pad(hmm.transitions * (1 - hmm.exits)[:, None], 1)
        transitions[0, :-1] = np.r_[stay_before, (1 - stay_before) * hmm.start]
        transitions[1:, -1] = np.r_[after * hmm.exits, 1]

        def pad_states(middle: Array, edge: Array | float) -> Array:
            ends = np.broadcast_to(edge, middle[:1].shape)
            return np.concatenate([ends, middle, ends])

        return Hmm(
            np.r_[before, (1 - before) * hmm.start, 0],
            transitions / transitions.sum(axis=1, keepdims=True),
            np.r_[0, (1 - after) * hmm.exits, 1 - stay_after],
            pad_states(hmm.weights, 1 / hmm.weights.shape[1]),
            pad_states(hmm.means, self.mean),
            pad_states(hmm.variances, self.variance),
        )


@dataclass(frozen=True)
class CorpusStatistics:
    centre: Array
    scale: Array
    user_centres: dict[str, Array]
    """For each user, `centre` plus the offset of that user's channel."""
    events: frozenset[str]
    silence: SilenceModel | None
    typical_s: float
    """The median length of a labelled segment, weighted by length, in seconds."""


def standardise_frames(frames: Array, centre: Array, scale: Array) -> Array:
    values: Array = frames - centre.astype(np.float32)
    values /= scale.astype(np.float32)
    return np.clip(values, -_MAX_Z_SCORE, _MAX_Z_SCORE, out=values)


def find_loud_span(frames: Array, mfcc: Mfcc) -> slice:
    """Return the span of an event's frames without its leading and trailing silence."""
    decibels = mfcc.compute_decibels(frames)
    loud = np.flatnonzero(decibels >= decibels.max() - _SILENCE_DB)
    return slice(loud[0], loud[-1] + 1)


def compute_corpus_statistics(
    users: Sequence[str],
    tracks: Sequence[Track],
    recordings: Iterable[Array],
    mfcc: Mfcc,
    config: Recogniser,
) -> CorpusStatistics:
    """Compute the statistics from each recording's user, track and frames. Frames are streamed."""
    labels = np.concatenate([track.labels for track in tracks])
    lengths = np.concatenate([track.lengths for track in tracks])
    classes, names = sorted(set(labels.tolist())), list(dict.fromkeys(users))
    events = [
        name
        for name in classes
        if name != NONE
        and compute_median_length(lengths[labels == name]) * mfcc.hop_s <= config.event_s
    ]
    moments = np.zeros((len(names), len(classes), 3, len(mfcc.names())))
    edges, edge_lengths = defaultdict(list), []
    for user, track, frames in zip(users, tracks, recordings, strict=True):
        for name in set(track.labels.tolist()):
            class_frames = frames[track.get_frame_mask([name])].astype(float)
            counts = np.full(class_frames.shape[1], len(class_frames))
            moments[names.index(user), classes.index(name)] += [
                counts,
                class_frames.sum(0),
                (class_frames**2).sum(0),
            ]
        for span in track.split_segments(events):
            loud = find_loud_span(frames[span], mfcc)
            edges[user].append(np.delete(frames[span], loud, axis=0))
            edge_lengths.append((loud.start, len(frames[span]) - loud.stop))

    centre, scale, offsets = _fit_user_offsets(*np.moveaxis(moments, 2, 0))
    user_centres = dict(zip(names, centre + offsets, strict=True))
    silences = [standardise_frames(np.concatenate(edges[u]), user_centres[u], scale) for u in edges]
    labelled = lengths[labels != NONE]
    return CorpusStatistics(
        centre,
        scale,
        user_centres,
        frozenset(events),
        _fit_silence_model(silences, np.array(edge_lengths), config),
        compute_median_length(labelled if len(labelled) else lengths) * mfcc.hop_s,
    )


def _fit_user_offsets(counts: Array, sums: Array, squares: Array) -> tuple[Array, Array, Array]:
    """Fit class means plus user offsets to moments of shape (users, classes, features).

    A user's plain mean would be biased by the classes that the user recorded.
    """
    offsets = np.zeros_like(sums[:, :1])
    for _ in range(_OFFSET_ITERATIONS):
        means = (sums - counts * offsets).sum(axis=0) / counts.sum(axis=0)
        offsets[:, 0] = (sums - counts * means).sum(axis=1) / np.maximum(counts.sum(axis=1), 1)
    total = counts.sum(axis=(0, 1))
    centre = (sums - counts * offsets).sum(axis=(0, 1)) / total
    user_means = centre + offsets
    variance = (squares - 2 * user_means * sums + counts * user_means**2).sum(axis=(0, 1)) / total
    return centre, np.sqrt(np.maximum(variance, 1e-6)), offsets[:, 0]


def _fit_silence_model(
    segments: Sequence[Array], lengths: Array, config: Recogniser
) -> SilenceModel | None:
    """`lengths` is (events, 2): the frames of silence before and after each."""
    if lengths.sum() < _MIN_SILENCE_FRAMES:
        return None
    frames, nonzero_counts = (
        np.concatenate(segments, dtype=float),
        np.count_nonzero(lengths, axis=0),
    )
    return SilenceModel(
        frames.mean(axis=0),
        np.maximum(frames.var(axis=0), config.variance_floor),
        (nonzero_counts + 1) / (len(lengths) + 2),
        1 - (nonzero_counts + 1) / (lengths.sum(axis=0) + 2),
    )
