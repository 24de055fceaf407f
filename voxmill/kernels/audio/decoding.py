"""Viterbi decoding of whole recordings, with class HMMs joined in a loop.

Each state carries the frame at which its path entered the class, and each frame records only the
best segment that ends there. So memory is two integers per frame, for any model size.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from voxmill.kernels.arrays import Array, Double1D, Double2D, Float2D, Int2D, Long1D
from voxmill.kernels.audio.hmm import FRAMES_PER_BLOCK, Hmm, compute_powers
from voxmill.kernels.audio.tracks import Track
from voxmill.kernels.backends.dispatch import cpu_kernel


class ViterbiPath(NamedTuple):
    track: Track
    """Its labels are indices into the graph's `hmms`."""
    log_likelihood: float


class DecodingGraph:
    """A loop of class HMMs, in which entering a class costs its penalty in log likelihood."""

    def __init__(self, hmms: Sequence[Hmm], penalties: Sequence[float]) -> None:
        self.hmms, self.penalties = hmms, penalties
        self.state_offsets = np.cumsum([0, *(len(hmm.start) for hmm in hmms)])
        # (to, from within the same class)
        self.log_transitions = np.zeros((self.state_offsets[-1], np.diff(self.state_offsets).max()))
        with np.errstate(divide="ignore"):
            self.log_entries = np.log(np.concatenate([hmm.start for hmm in hmms]))
            self.log_entries -= np.repeat(penalties, np.diff(self.state_offsets))
            self.log_exits = np.log(np.concatenate([hmm.exits for hmm in hmms]))
            for hmm, first in zip(hmms, self.state_offsets, strict=False):
                state_count = len(hmm.start)
                within_class = hmm.transitions.T * (1 - hmm.exits)
                self.log_transitions[first : first + state_count, :state_count] = np.log(
                    within_class
                )


def decode_frames(frames: Array, graphs: Sequence[DecodingGraph]) -> list[ViterbiPath]:
    """Return the Viterbi path through each graph. An HMM in several graphs is evaluated once."""
    hmms = {hmm for graph in graphs for hmm in graph.hmms}
    searches = [_ViterbiSearch(graph, len(frames)) for graph in graphs]
    for start in range(0, len(frames), FRAMES_PER_BLOCK):
        powers = compute_powers(frames[start : start + FRAMES_PER_BLOCK])
        log_likelihoods = {hmm: hmm.compute_log_likelihoods(powers) for hmm in hmms}
        for search in searches:
            search.advance(
                np.concatenate([log_likelihoods[hmm] for hmm in search.graph.hmms]), start
            )
    return [search.backtrack() for search in searches]


class _ViterbiSearch:
    def __init__(self, graph: DecodingGraph, frame_count: int) -> None:
        self.graph = graph
        # Double buffers, indexed by the frame's parity.
        self.scores = np.full((2, len(graph.log_entries)), -np.inf)
        self.entry_frames = np.zeros((2, len(graph.log_entries)), np.int32)
        self.best_exit = np.zeros(1)
        # For each frame, the class and first frame of the best segment that ends with it.
        self.backpointers = np.zeros((frame_count, 2), np.int32)

    def advance(self, log_likelihoods: Array, start: int) -> None:
        graph = self.graph
        tables = graph.state_offsets, graph.log_entries, graph.log_transitions, graph.log_exits
        _advance_viterbi(
            log_likelihoods,
            start,
            *tables,
            self.scores,
            self.entry_frames,
            self.best_exit,
            self.backpointers,
        )

    def backtrack(self) -> ViterbiPath:
        bounds, labels = [len(self.backpointers)], []
        while bounds[-1]:
            label, first = self.backpointers[bounds[-1] - 1].tolist()
            labels.append(label)
            bounds.append(first)
        track = Track(np.array(bounds[::-1]), np.array(labels[::-1], int))
        return ViterbiPath(track, float(self.best_exit[0]))


@cpu_kernel
def _advance_viterbi(
    log_likelihoods: Float2D,
    start: int,
    state_offsets: Long1D,
    log_entries: Double1D,
    log_transitions: Double2D,
    log_exits: Double1D,
    scores: Double2D,
    entry_frames: Int2D,
    best_exit: Double1D,
    backpointers: Int2D,
) -> None:
    for column in range(log_likelihoods.shape[1]):
        frame = start + column
        current, previous = np.uintp(frame & 1), np.uintp(~frame & 1)
        last_exit, exit_score, exit_class, exit_entry_frame = best_exit[0], -np.inf, 0, 0
        for label in range(len(state_offsets) - 1):
            first, stop = np.uintp(state_offsets[label]), np.uintp(state_offsets[label + 1])
            for state in range(first, stop):
                best, entry_frame = last_exit + log_entries[state], frame
                for source in range(first, stop):
                    score = scores[previous, source] + log_transitions[state, source - first]
                    entry_frame = entry_frames[previous, source] if score > best else entry_frame
                    best = max(best, score)
                best += log_likelihoods[state, column]
                scores[current, state], entry_frames[current, state] = best, entry_frame
                if best + log_exits[state] > exit_score:
                    exit_score, exit_class, exit_entry_frame = (
                        best + log_exits[state],
                        label,
                        entry_frame,
                    )
        best_exit[0] = exit_score
        backpointers[frame, 0], backpointers[frame, 1] = exit_class, exit_entry_frame
