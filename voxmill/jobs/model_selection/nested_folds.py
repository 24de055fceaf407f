"""The folds of a nested validation, and the smallest set of fits that serves them all."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from voxmill.errors import ParameterError
from voxmill.jobs.cross_validation import AnyPipeline
from voxmill.jobs.folds import Fold
from voxmill.jobs.pipeline import Dataset, Split


@dataclass(frozen=True)
class NestedFolds:
    outer: Sequence[Fold]
    inner: Sequence[Sequence[Fold]]
    """For each outer fold, folds of its training cases."""

    @classmethod
    def from_dataset(
        cls,
        pipeline: AnyPipeline,
        dataset: Dataset,
        outer_count: int | None,
        inner_count: int | None,
    ) -> Self:
        outer = pipeline.split_cases(dataset, outer_count)
        inner = [_create_inner_folds(pipeline, dataset, fold, outer, inner_count) for fold in outer]
        return cls(outer, inner)

    def list_splits(self) -> list[Split]:
        """Return one split for all folds that train on the same cases, the largest first."""
        tests: dict[tuple[int, ...], set[tuple[int, ...]]] = {}
        for folds in (self.outer, *self.inner):
            for fold in folds:
                tests.setdefault(tuple(fold.train), set()).add(tuple(fold.test))
        return [Split(train, tuple(sorted(test_sets))) for train, test_sets in tests.items()]


def _create_inner_folds(
    pipeline: AnyPipeline,
    dataset: Dataset,
    fold: Fold,
    outer: Sequence[Fold],
    fold_count: int | None,
) -> list[Fold]:
    """Split the training cases of `fold` along the other outer folds, if `fold_count` allows.

    A model that saw neither fold A nor B then serves twice: it is tested on B to select for A,
    and on A to select for B.
    """
    groups, reused = dataset.groups, []
    for other in outer:
        test_groups = {groups[index] for index in other.test}
        train = [index for index in fold.train if groups[index] not in test_groups]
        test = [index for index in fold.train if groups[index] in test_groups]
        if train and test:
            reused.append(Fold(train, test))
    if len(reused) > 1 and fold_count in (None, len(reused)):
        return reused
    fold_count, group_count = fold_count or 2, len({groups[index] for index in fold.train})
    if group_count < fold_count:
        raise ParameterError(
            f"{fold_count} inner folds need {fold_count} patients, users or groups among each "
            f"fold's training cases, and one fold has {group_count}"
        )
    return [
        Fold(*([fold.train[position] for position in side] for side in inner))
        for inner in pipeline.split_subset(dataset, fold.train, fold_count)
    ]
