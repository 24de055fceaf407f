"""A trained cascade, in the form in which the engine runs it.

A stage's trees are in equal ranges, one for each inner fold. A training case is predicted by the
range that excluded it, so that the next stage is trained on held-out errors.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from voxmill.kernels.arrays import Array
from voxmill.kernels.cascade.dataset_statistics import DatasetStatistics
from voxmill.kernels.estimators.trees import TreeEnsemble
from voxmill.kernels.volume.supervoxels import Slic

SUPERVOXEL_STAGE = "supervoxels"
VOXEL_STAGES = ("first voxel stage", "second voxel stage")
# The suffixes of an organ's two ensembles. See `voxel_models`.
OUTLINE, EXTENT = "", "/extent"


def get_ensemble_name(stage: str, organ: int, part: str) -> str:
    return f"{stage}/{organ}{part}"


@dataclass(frozen=True)
class SupervoxelForest:
    trees: TreeEnsemble
    fold_count: int

    def to_device(self, device: str) -> Self:
        return replace(self, trees=self.trees.to_device(device))

    def select_fold(self, fold: int | None) -> slice:
        """Return the range of trees of one fold, or of all folds if `fold` is None."""
        size = len(self.trees.roots) // self.fold_count
        return (
            slice(0, len(self.trees.roots))
            if fold is None
            else slice(fold * size, (fold + 1) * size)
        )


@dataclass(frozen=True)
class VoxelEnsembles:
    """The boosted trees of all organs at one voxel stage."""

    trees: TreeEnsemble | None
    ranges: Array
    """(class, outline or extent, first or end): its trees. A missing ensemble has none."""
    fold_count: int

    @classmethod
    def from_trees(
        cls,
        statistics: DatasetStatistics,
        stage: str,
        trees: Mapping[str, TreeEnsemble],
        fold_count: int,
    ) -> Self:
        """From ensembles by `get_ensemble_name`. A partner shares its canonical organ's."""
        ranges, parts, end = np.zeros((len(statistics.partners), 2, 2), np.int32), [], 0
        for organ in statistics.canonical_organs:
            for column, part in enumerate((OUTLINE, EXTENT)):
                if ensemble := trees.get(get_ensemble_name(stage, organ, part)):
                    ranges[[organ, statistics.partners[organ]], column] = (
                        end,
                        end + len(ensemble.roots),
                    )
                    parts.append(ensemble)
                    end += len(ensemble.roots)
        return cls(TreeEnsemble.concatenate(parts) if parts else None, ranges, fold_count)

    def to_device(self, device: str) -> Self:
        return replace(self, trees=self.trees and self.trees.to_device(device))

    def select_fold(self, fold: int) -> Self:
        sizes = np.diff(self.ranges) // self.fold_count
        ranges = self.ranges[..., :1] + sizes * np.array([fold, fold + 1], np.int32)
        return replace(self, ranges=ranges, fold_count=1)


@dataclass(frozen=True)
class CascadeModel:
    statistics: DatasetStatistics
    slic: Slic
    label_ids: Sequence[int]
    """For each class, the background included, its value in a label map."""
    forest: SupervoxelForest
    voxel_stages: tuple[VoxelEnsembles, ...]
    typical_peaks: Array
    """For each class, the probability that the supervoxel stage reaches where it is present."""

    def to_device(self, device: str) -> Self:
        """Copy the trees to "cpu" or "gpu". Call this once for all scans of a batch."""
        stages = tuple(stage.to_device(device) for stage in self.voxel_stages)
        return replace(self, forest=self.forest.to_device(device), voxel_stages=stages)
