"""Each organ's probabilities in its own box of the working grid: the output of every stage."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from types import ModuleType
from typing import Self

import numpy as np

from voxmill.kernels.arrays import Array, get_array_module, to_host
from voxmill.kernels.cascade.packing import Packing
from voxmill.kernels.volume.boxes import Box

# The minimum probability of a candidate voxel. It is lower for a map whose peak is below 0.5.
CANDIDATE_PROBABILITY = 0.05
_MARGIN_VOXELS = 4


@dataclass(frozen=True)
class ProbabilityMaps:
    organs: tuple[int, ...]
    """Classes in ascending order. An organ that was not found has no map."""
    boxes: tuple[Box, ...]
    values: Array
    """Float32, laid out by `packing`."""
    peaks: Array
    """On the host, each map's maximum."""

    @classmethod
    def from_packed(
        cls,
        organs: Sequence[int],
        packing: Packing,
        values: Array,
        grid_shape: Sequence[int],
        min_peaks: Array | float = 0,
    ) -> Self:
        """Select the maps that reach `min_peaks`, cropped to a margin around their candidates."""
        peaks = packing.find_peaks(values)
        bounds = packing.find_bounds(values, get_candidate_thresholds(peaks))
        boxes = {
            box_index: box.expand(_MARGIN_VOXELS, grid_shape)
            for box_index, (box, reaches_min_peak) in enumerate(
                zip(bounds, peaks >= min_peaks, strict=True)
            )
            if box and reaches_min_peak
        }
        target, selected = Packing(packing.xp, list(boxes.values())), list(boxes)
        copied = target.copy_from(packing, values, selected)
        maps = cls(tuple(organs[i] for i in selected), tuple(target.boxes), copied, peaks[selected])
        vars(maps)["packing"] = target
        return maps

    @classmethod
    def create_empty(cls, xp: ModuleType) -> Self:
        return cls((), (), xp.empty(0, np.float32), np.empty(0, np.float32))

    @cached_property
    def packing(self) -> Packing:
        return Packing(get_array_module(self.values), self.boxes)

    def to_host(self) -> Self:
        return replace(self, values=to_host(self.values))

    def to_device(self, xp: ModuleType) -> Self:
        return replace(self, values=xp.asarray(self.values))


def get_candidate_thresholds(peaks: Array) -> Array:
    return np.asarray(np.float32(CANDIDATE_PROBABILITY) * np.minimum(1, 2 * peaks))
