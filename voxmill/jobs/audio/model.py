"""The audio model, and its serialisation."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any, NamedTuple, Self

import numpy as np

from voxmill.config import from_json, to_json
from voxmill.jobs.audio.config import Recipe
from voxmill.kernels.arrays import Array
from voxmill.kernels.audio.brushing import (
    SCORES,
    ClassGroup,
    HmmSet,
    build_basic_sets,
    build_finest_set,
    get_max_score,
)
from voxmill.kernels.audio.hmm import Hmm
from voxmill.kernels.audio.hmm_bank import HmmBank
from voxmill.kernels.audio.mfcc import Mfcc
from voxmill.kernels.estimators.support_vectors import SupportVectorModel
from voxmill.storage.model_files import Arrays, pack_model, unpack_model
from voxmill.storage.store import Record

AVG, SHMM, SHMM_100, MHMM, PROPOSED = METHODS = ("Avg", "SHMM", "SHMM-100", "MHMM", "Proposed")


class Estimator(NamedTuple):
    """One method's regression of one score on the variables of `sets`."""

    method: str
    score: str
    sets: tuple[HmmSet, ...]
    regression: SupportVectorModel

    def predict(self, variables: Mapping[HmmSet, Array]) -> float:
        """Return the score of one recording, clipped to its range."""
        row = np.concatenate([np.empty(0), *(variables[hmm_set] for hmm_set in self.sets)])
        return float(np.clip(self.regression.predict(row[None])[0], 0, get_max_score(self.score)))


class ModelMetadata(NamedTuple):
    """What the client needs of a model to plan a prediction."""

    mfcc: Mfcc
    is_brushing: bool
    has_scores: bool


def get_named_sets(recipe: Recipe, is_brushing: bool, classes: Sequence[str]) -> dict[str, HmmSet]:
    """Return the HMM sets whose tracks are reported, the finest first."""
    if is_brushing:
        return build_basic_sets(recipe.scoring)
    return {"All classes": build_finest_set(classes)}


def count_variables(sets: Iterable[HmmSet]) -> int:
    """Return the number of regression variables: a duration and a variance for each class."""
    return sum(2 * len(hmm_set.classes) for hmm_set in sets)


@dataclass(frozen=True)
class AudioModel:
    """The content of a file that `audio.train` writes.

    Parameters
    ----------
    recipe : Recipe
        The training parameters, with the sample rate that was used.
    is_brushing : bool
        Whether the classes are those of tooth brushing.
    silence_class : str
        The label of digital silence.
    bank : HmmBank
        The HMMs, and the standardisation of their features.
    estimators : sequence of Estimator
        The regression of each score. Empty if the training data had no scores.

    Examples
    --------
    >>> path = Path("brushing.model")  # doctest: +SKIP
    >>> audio.AudioModel.from_bytes(path.read_bytes(), path).recipe.mfcc.rate_hz  # doctest: +SKIP
    16000
    """

    recipe: Recipe
    is_brushing: bool
    silence_class: str
    bank: HmmBank
    estimators: Sequence[Estimator]

    @property
    def metadata(self) -> ModelMetadata:
        return ModelMetadata(self.recipe.mfcc, self.is_brushing, bool(self.estimators))

    def to_bytes(self) -> bytes:
        """Return the content of the model's file."""
        bank = self.bank
        description = {
            "recipe": to_json(self.recipe),
            "brushing": self.is_brushing,
            "silence": self.silence_class,
            "classes": bank.classes,
            "typical_s": bank.typical_s,
            "hmms": list(bank.hmms),
            "estimators": [estimator[:3] for estimator in self.estimators],
        }
        arrays = {"centre": bank.centre, "scale": bank.scale}
        regressions = [estimator.regression for estimator in self.estimators]
        components: list[Any] = [*bank.hmms.values(), *regressions]
        for index, component in enumerate(components):
            for field in fields(component):
                arrays[f"{index}/{field.name}"] = getattr(component, field.name)
        return pack_model("audio", description, arrays)

    @classmethod
    def from_bytes(cls, content: bytes, name: object) -> Self:
        """Parse and validate a model file. `name` identifies it in an `InputError`."""
        return unpack_model(content, name, "audio", cls._from_arrays)

    @classmethod
    def _from_arrays(cls, description: Record, arrays: Arrays) -> Self:
        def load_component[T: (Hmm, SupportVectorModel)](
            kind: type[T], index: int, column_count: int
        ) -> T:
            values = [arrays[f"{index}/{field.name}"].astype(float) for field in fields(kind)]
            component = kind(*values)
            component.validate(column_count)
            return component

        recipe = from_json(Recipe, description["recipe"])
        feature_count, groups = len(recipe.mfcc.names()), _parse_groups(description["hmms"])
        bank = HmmBank(
            recipe.recogniser,
            tuple(map(str, description["classes"])),
            arrays["centre"].astype(float).reshape(feature_count),
            arrays["scale"].astype(float).reshape(feature_count),
            description["typical_s"],
            {group: load_component(Hmm, i, feature_count) for i, group in enumerate(groups)},
        )
        estimators = []
        for index, (method, score, raw_sets) in enumerate(description["estimators"], len(groups)):
            sets = tuple(HmmSet(*map(_parse_groups, raw_set)) for raw_set in raw_sets)
            regression = load_component(SupportVectorModel, index, count_variables(sets))
            estimators.append(Estimator(method, score, sets, regression))
        model = cls(recipe, description["brushing"], str(description["silence"]), bank, estimators)
        model._validate()
        return model

    def _validate(self) -> None:
        bank, sets = self.bank, {build_finest_set(self.bank.classes)}
        if not np.isfinite([*bank.centre, *bank.scale, bank.typical_s]).all():
            raise ValueError("centre, scale and typical_s must be finite")
        if min(bank.typical_s, bank.scale.min()) <= 0:
            raise ValueError("scale and typical_s must be positive")
        for estimator in self.estimators:
            if estimator.method not in METHODS or estimator.score not in SCORES:
                raise ValueError(f"unknown method or score: {estimator.method}, {estimator.score}")
            sets.update(estimator.sets)
        for hmm_set in sets:
            groups = bank.get_model_groups(hmm_set)
            if not groups or not bank.hmms.keys() >= set(groups):
                raise ValueError("an HMM is missing")


def _parse_groups(groups: Sequence[Sequence[str]]) -> tuple[ClassGroup, ...]:
    return tuple(tuple(map(str, group)) for group in groups)
