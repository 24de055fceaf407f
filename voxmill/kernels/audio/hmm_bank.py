"""A bank of trained HMMs, which adapts to a user and decodes with any of its HMM sets."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from voxmill.kernels.arrays import Array
from voxmill.kernels.audio.adaptation import apply_transform, fit_means, fit_transform
from voxmill.kernels.audio.brushing import ClassGroup, HmmSet, build_finest_set
from voxmill.kernels.audio.corpus_statistics import standardise_frames
from voxmill.kernels.audio.decoding import DecodingGraph, decode_frames
from voxmill.kernels.audio.hmm import Hmm
from voxmill.kernels.audio.tracks import NONE, Track
from voxmill.kernels.audio.training import Recogniser


class Adaptation(NamedTuple):
    transform: Array
    hmms: Mapping[ClassGroup, Hmm]
    """The adapted HMMs, which replace those of the bank."""


@dataclass(frozen=True)
class HmmBank:
    config: Recogniser
    classes: ClassGroup
    """The classes that occur in the training recordings."""
    centre: Array
    scale: Array
    typical_s: float
    hmms: Mapping[ClassGroup, Hmm] = field(default_factory=dict)

    def get_model_groups(self, hmm_set: HmmSet) -> list[ClassGroup]:
        """Return the groups of the set's HMMs, without the classes that training lacked."""
        groups = (tuple(name for name in group if name in self.classes) for group in hmm_set.models)
        return [group for group in groups if group]

    def adapt(self, recordings: Sequence[Array]) -> Adaptation:
        """Adapt to one user's recordings, each the features of its non-silent frames."""
        groups = self.get_model_groups(build_finest_set(self.classes))
        graph, passes = self._build_graph(groups, self.hmms), self.config.adaptation_passes
        frames = [
            standardise_frames(recording, self.centre, self.scale) for recording in recordings
        ]
        transform = fit_transform(frames, graph, passes)
        hmms = zip(groups, fit_means(frames, transform, graph, passes), strict=True)
        return Adaptation(transform, {group: hmm for group, hmm in hmms if hmm.is_event})

    def decode(
        self, frames: Array, adaptation: Adaptation | None, sets: Sequence[HmmSet]
    ) -> dict[HmmSet, Track]:
        """Return a track for each set. A merged HMM's segments get the label of its first class."""
        hmms, features = self.hmms, standardise_frames(frames, self.centre, self.scale)
        if adaptation:
            hmms, features = (
                {**hmms, **adaptation.hmms},
                apply_transform(features, adaptation.transform),
            )
        groups_by_set = {hmm_set: tuple(self.get_model_groups(hmm_set)) for hmm_set in set(sets)}
        distinct = sorted(set(groups_by_set.values()))
        paths = decode_frames(features, [self._build_graph(groups, hmms) for groups in distinct])
        tracks = {
            groups: Track(track.bounds, np.array([group[0] for group in groups])[track.labels])
            for groups, (track, _) in zip(distinct, paths, strict=True)
        }
        return {hmm_set: tracks[groups] for hmm_set, groups in groups_by_set.items()}

    def _build_graph(
        self, groups: Sequence[ClassGroup], hmms: Mapping[ClassGroup, Hmm]
    ) -> DecodingGraph:
        # Pauses have no penalty, since short ones would otherwise merge with their neighbours.
        penalty = self.config.switch_penalty * self.typical_s**0.25
        return DecodingGraph(
            [hmms[group] for group in groups], [penalty * (g != (NONE,)) for g in groups]
        )
