"""A trained classifier of recordings, with all that is needed to apply it to others."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

from voxmill.config import from_json, to_json
from voxmill.jobs.force.config import Recipe
from voxmill.kernels.arrays import Array
from voxmill.kernels.estimators.voting import VotingEnsemble
from voxmill.limits import Positive
from voxmill.storage.model_files import Arrays, pack_model, unpack_model

_KIND = "force"


@dataclass(frozen=True)
class ModelMetadata:
    """A model's inputs and outputs, and the kind of recordings that it was trained on."""

    recipe: Recipe
    features: Sequence[str]
    classes: Sequence[str]
    lowest_rate_hz: Positive
    highest_rate_hz: Positive
    all_sided: bool
    all_calibrated: bool

    def get_columns(self) -> list[int]:
        """Return the indices of its features among the recipe's."""
        indices = {feature.name: index for index, feature in enumerate(self.recipe.features)}
        return [indices[name] for name in self.features]

    def get_required_signals(self) -> set[str]:
        features = self.recipe.features
        return {features[column].required_signal for column in self.get_columns()}


@dataclass(frozen=True)
class ForceModel:
    metadata: ModelMetadata
    ensemble: VotingEnsemble

    def predict_probabilities(self, rows: Array) -> Array:
        """Return (rows, classes), from rows with all of the recipe's features."""
        return self.ensemble.predict_probabilities(rows[:, self.metadata.get_columns()])

    def to_bytes(self) -> bytes:
        ensemble, arrays = self.ensemble.serialise()
        return pack_model(_KIND, {"head": to_json(self.metadata), "blend": ensemble}, arrays)

    @classmethod
    def from_bytes(cls, content: bytes, name: object) -> Self:
        return unpack_model(content, name, _KIND, cls._deserialise)

    @classmethod
    def _deserialise(cls, description: dict[str, Any], arrays: Arrays) -> Self:
        metadata = from_json(ModelMetadata, description["head"])
        if len(set(metadata.classes)) < len(metadata.classes):
            raise ValueError("its class names are not distinct")
        counts = len(metadata.get_columns()), len(metadata.classes)
        return cls(metadata, VotingEnsemble.deserialise(description["blend"], arrays, *counts))
