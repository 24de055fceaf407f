"""Label tracks in frames."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np

from voxmill.kernels.arrays import Array

NONE = "none"
"""The class of unlabelled frames."""

_MAX_SEGMENT_FRAMES = 400


class Track(NamedTuple):
    """Segment `i` covers the frames from `bounds[i]` up to `bounds[i + 1]`, and none is empty."""

    bounds: Array
    labels: Array

    @classmethod
    def from_segment_indices(cls, segment_indices: Array, labels: Array) -> Self:
        """Build a track from each frame's index into `labels`, which may have repeats."""
        starts = np.flatnonzero(np.diff(segment_indices, prepend=segment_indices[:1] - 1))
        return cls(np.append(starts, len(segment_indices)), labels[segment_indices[starts]])

    @property
    def lengths(self) -> Array:
        return np.diff(self.bounds)

    def get_segment_indices(self) -> Array:
        """Return each frame's segment index."""
        return np.repeat(np.arange(len(self.labels)), self.lengths)

    def get_frame_mask(self, labels: Sequence[object]) -> Array:
        """Return the mask of the frames that have one of `labels`."""
        return np.repeat(self._get_segment_mask(labels), self.lengths)

    def merge_adjacent(self, label: object) -> Self:
        """Return the track with adjacent segments of `label` merged."""
        repeats = np.flatnonzero((self.labels[1:] == label) & (self.labels[:-1] == label)) + 1
        return type(self)(np.delete(self.bounds, repeats), np.delete(self.labels, repeats))

    def drop_frames(self, dropped: Array) -> Self:
        """Return the track without the frames in the mask `dropped`."""
        return self.from_segment_indices(self.get_segment_indices()[~dropped], self.labels)

    def restore_frames(self, dropped: Array, label: object) -> Self:
        """Invert `drop_frames`, and assign `label` to the frames in the mask `dropped`."""
        segment_indices = np.full(len(dropped), len(self.labels))
        segment_indices[~dropped] = self.get_segment_indices()
        return self.from_segment_indices(segment_indices, np.append(self.labels, np.array([label])))

    def split_segments(self, labels: Sequence[object]) -> list[slice]:
        """Return the segments of `labels`, split evenly to at most `_MAX_SEGMENT_FRAMES`."""
        spans: list[slice] = []
        for index in np.flatnonzero(self._get_segment_mask(labels)):
            start, length = (
                int(self.bounds[index]),
                int(self.bounds[index + 1] - self.bounds[index]),
            )
            count = -(-length // _MAX_SEGMENT_FRAMES)
            split_points = [start + length * index // count for index in range(count + 1)]
            spans += map(slice, split_points, split_points[1:])
        return spans

    def _get_segment_mask(self, labels: Sequence[object]) -> Array:
        return np.array([label in labels for label in self.labels.tolist()], bool)
