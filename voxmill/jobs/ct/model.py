"""An organ model of either recipe, and its file."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np

from voxmill.config import from_json, to_json
from voxmill.jobs.ct.config import Cascade, Plain, Recipe, get_family_name, resolve_families
from voxmill.jobs.ct.dataset import Organs
from voxmill.kernels.arrays import Array
from voxmill.kernels.cascade.dataset_statistics import DatasetStatistics
from voxmill.kernels.cascade.model import (
    SUPERVOXEL_STAGE,
    VOXEL_STAGES,
    CascadeModel,
    SupervoxelForest,
    VoxelEnsembles,
)
from voxmill.kernels.cascade.supervoxel_features import get_supervoxel_widths
from voxmill.kernels.cascade.voxel_features import get_voxel_widths
from voxmill.kernels.estimators.trees import TreeEnsemble
from voxmill.kernels.volume.supervoxels import Slic
from voxmill.limits import Count
from voxmill.storage.ct.dataset_json import MAX_LABEL_ID
from voxmill.storage.model_files import Arrays, pack_model, unpack_model
from voxmill.storage.store import Record
from voxmill.validation import validate, validate_choice

PLAIN_FOREST = "forest"


class EnsembleShape(NamedTuple):
    """The inputs and outputs of one ensemble. `families` has the family of each feature."""

    stage: str
    families: Sequence[str]
    output_count: int


@dataclass(frozen=True)
class ModelMetadata:
    """All of a model but its trees."""

    recipe: Recipe
    organs: Organs
    intensity: str
    """Either "hu", "normalise" for each scan, or "raw": values that were used unchanged."""
    fitted: Record
    """What else the cascade derived from the training cases."""

    @property
    def label_dtype(self) -> str:
        return np.min_scalar_type(max(self.organs, default=0)).name

    @property
    def statistics(self) -> DatasetStatistics:
        """Those of a cascade's training set."""
        fields: Record = {
            name: tuple(value) if isinstance(value, list) else value
            for name, value in self.fitted["layout"].items()
        }
        return DatasetStatistics(**fields)

    @property
    def slic(self) -> Slic:
        if isinstance(self.recipe, Plain):
            return self.recipe.slic
        assert isinstance(self.recipe, Cascade)
        return get_cascade_slic(self.recipe, self.statistics)

    def get_ensemble_shapes(self) -> dict[str, EnsembleShape]:
        """Return the ensembles that the model must have. Raise ValueError if it is inconsistent."""
        if isinstance(self.recipe, Plain):
            families = resolve_families(self.recipe.features)
            columns = [get_family_name(family) for family in families for _ in family.names()]
            return {PLAIN_FOREST: EnsembleShape("supervoxels", columns, len(self.organs) + 1)}
        statistics, shapes = self.statistics, {}
        if not len(statistics.organs) == len(self.organs) == len(self.fitted["usual_peaks"]) - 1:
            raise ValueError("the cascade's statistics are for other organs")
        for name, widths in self.fitted["features"].items():
            stage = name.partition("/")[0]
            validate(self.fitted["folds"][stage], Count, "folds")
            # Kernels index the features without bounds checks.
            if widths != get_feature_widths(statistics, name):
                raise ValueError(f"the trees of {name} expect other features than the cascade has")
            columns = [family for family, width in widths.items() for _ in range(width)]
            output_count = len(statistics.partners) if stage == SUPERVOXEL_STAGE else 1
            shapes[name] = EnsembleShape(stage, columns, output_count)
        return {SUPERVOXEL_STAGE: shapes[SUPERVOXEL_STAGE], **shapes}


@dataclass(frozen=True)
class OrganModel:
    metadata: ModelMetadata
    trees: dict[str, TreeEnsemble]

    def to_bytes(self) -> bytes:
        metadata = self.metadata
        description = {
            "recipe": {"name": metadata.recipe.name, **to_json(metadata.recipe)},
            "organs": metadata.organs,
            "intensity": metadata.intensity,
            "learnt": metadata.fitted,
        }
        arrays: dict[str, Array] = {}
        for name, trees in self.trees.items():
            arrays |= trees.to_arrays(name)
        return pack_model("ct", description, arrays)

    @classmethod
    def from_bytes(cls, content: bytes, name: object) -> Self:
        return unpack_model(content, name, "ct", cls._from_description)

    @classmethod
    def _from_description(cls, description: dict[str, Any], arrays: Arrays) -> Self:
        recipe = from_json(Recipe, description["recipe"])
        organs = {int(label): str(name) for label, name in description["organs"].items()}
        if not all(0 < label <= MAX_LABEL_ID for label in organs):
            raise ValueError(f"label ids must be from 1 to {MAX_LABEL_ID}")
        validate_choice(description["intensity"], ("hu", "normalise", "raw"), "intensity")
        metadata = ModelMetadata(recipe, organs, description["intensity"], description["learnt"])
        trees = {
            name: TreeEnsemble.from_arrays(arrays, name, len(shape.families), shape.output_count)
            for name, shape in metadata.get_ensemble_shapes().items()
        }
        return cls(metadata, trees)

    def to_cascade(self) -> CascadeModel:
        """Return a model of the cascade recipe in the form that the engine takes."""
        metadata, statistics = self.metadata, self.metadata.statistics
        fold_counts = metadata.fitted["folds"]
        return CascadeModel(
            statistics,
            metadata.slic,
            [0, *metadata.organs],
            SupervoxelForest(self.trees[SUPERVOXEL_STAGE], fold_counts[SUPERVOXEL_STAGE]),
            tuple(
                VoxelEnsembles.from_trees(statistics, stage, self.trees, fold_counts[stage])
                for stage in VOXEL_STAGES
            ),
            np.array(metadata.fitted["usual_peaks"]),
        )

    def compute_family_gains(self) -> dict[str, dict[str, float]]:
        """Return, for each stage, each feature family's fraction of the trees' split gains."""
        totals: dict[str, dict[str, float]] = {}
        for name, shape in self.metadata.get_ensemble_shapes().items():
            gains, by_family = self.trees[name].gains, totals.setdefault(shape.stage, {})
            for family, gain in zip(shape.families, gains / max(gains.sum(), 1e-30), strict=True):
                by_family[family] = by_family.get(family, 0) + float(gain)
        return {
            stage: {family: gain / (sum(gains.values()) or 1) for family, gain in gains.items()}
            for stage, gains in totals.items()
        }


def get_cascade_slic(recipe: Cascade, statistics: DatasetStatistics) -> Slic:
    """Return the recipe's supervoxels, which by default follow the organs' size."""
    size_mm = statistics.supervoxel_mm
    return recipe.slic or Slic(size_mm, smoothing_mm=min(1.0, round(size_mm / 7.5, 2)))


def get_feature_widths(statistics: DatasetStatistics, ensemble_name: str) -> dict[str, int]:
    """Return the column count of each feature family in one of the cascade's ensembles."""
    is_forest = ensemble_name.partition("/")[0] == SUPERVOXEL_STAGE
    return get_supervoxel_widths(statistics) if is_forest else get_voxel_widths(statistics)
