"""Fits classifiers to some rows of a table, and tests them on others. All of it runs on workers."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from voxmill.jobs.folds import create_stratified_folds
from voxmill.jobs.force.config import BLEND, Recipe
from voxmill.jobs.force.model import ForceModel, ModelMetadata
from voxmill.kernels.arrays import Array
from voxmill.kernels.estimators import voting
from voxmill.kernels.estimators.voting import (
    EnsembleFitter,
    MemberConfigs,
    MemberScales,
    VotingEnsemble,
    select_members,
)
from voxmill.kernels.force import clinical

# Each member is configured by the recipe's field of this name.
_MEMBERS = {
    "bayes": voting.BAYES,
    "logistic": voting.LOGISTIC,
    "ridge": voting.RIDGE,
    "forest": voting.FOREST,
}
# Ridge scores range from about 0 to 1, for which a softmax would be nearly uniform.
_SINGLE_RIDGE_SCALE = 8.0
_INNER_FOLD_COUNT = 4


class TrainingTable(NamedTuple):
    """All rows of a data set, with what is needed to fit a model to any of them."""

    rows: Array
    """(cases, the metadata's features)."""
    metadata: ModelMetadata
    labels: Array
    groups: Array
    seed: int


@dataclass
class Trainer:
    """Fits any recipe's classifier to the `train` rows, which alone determine every choice."""

    table: TrainingTable
    train: Sequence[int]
    test: Sequence[int] = ()

    def fit_ensemble(self, recipe: Recipe) -> VotingEnsemble:
        return self._fitter.fit_ensemble(*self._select_members(recipe))

    def predict_probabilities(self, recipe: Recipe) -> Array:
        """Return what the result of `fit_ensemble` gives for the `test` rows."""
        return self._fitter.predict_test_probabilities(*self._select_members(recipe))

    def _select_members(self, recipe: Recipe) -> tuple[MemberScales, MemberConfigs, int]:
        classifier, configs = recipe.effective_classifier, get_member_configs(recipe)
        metadata, labels = self.table.metadata, self.table.labels[list(self.train)]
        raw_features = set(metadata.features)
        if classifier != "bayes":
            raw_features &= {feature.name for feature in clinical.FEATURES}
        scales: MemberScales = {voting.BAYES: 1.0}
        if classifier != BLEND:
            scales = {_MEMBERS[classifier]: _SINGLE_RIDGE_SCALE if classifier == "ridge" else 1.0}
        elif fitters := self._inner_fitters:
            scales = select_members(
                fitters, labels, len(metadata.classes), configs, len(raw_features)
            )
        return scales, configs, len(raw_features)

    @functools.cached_property
    def _fitter(self) -> EnsembleFitter:
        rows, metadata, labels, _, seed = self.table
        train, test = list(self.train), list(self.test)
        return EnsembleFitter(rows, labels, len(metadata.classes), seed, train, test)

    @functools.cached_property
    def _inner_fitters(self) -> list[EnsembleFitter]:
        rows, metadata, labels, groups, seed = self.table
        rows, labels, groups = (array[list(self.train)] for array in (rows, labels, groups))
        # A single group cannot be held out, so its recordings are split instead.
        units = groups.tolist() if len(set(groups)) > 1 else list(range(len(rows)))
        count = min(_INNER_FOLD_COUNT, len(set(units)))
        folds = create_stratified_folds(labels.tolist(), units, count, seed) if count > 1 else []
        return [EnsembleFitter(rows, labels, len(metadata.classes), seed, *fold) for fold in folds]


def fit_model(table: TrainingTable, recipe: Recipe, indices: Sequence[int]) -> ForceModel:
    """Train on the rows at `indices`."""
    ensemble = Trainer(table, indices).fit_ensemble(recipe)
    return ForceModel(replace(table.metadata, recipe=recipe), ensemble)


def get_member_configs(recipe: Recipe) -> MemberConfigs:
    """Return the recipe's parameters of each kind of classifier."""
    return {member: getattr(recipe, name) for name, member in _MEMBERS.items()}
