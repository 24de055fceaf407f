"""Splits cases into folds. The cases of a group are never on both sides of one.

scikit-learn's `GroupKFold` can give the folds of `create_group_folds`, which a test checks, but its
import takes over 0.5 s. `StratifiedGroupKFold` orders and assigns groups by the variance of their
class counts, so it cannot reproduce the folds that a seed gave in earlier releases.
"""

from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

import numpy as np

from voxmill.errors import ParameterError
from voxmill.limits import FoldCount
from voxmill.validation import validate

_MAX_ATTEMPTS_PER_REPEAT = 20


class Fold(NamedTuple):
    """Indices of cases."""

    train: list[int]
    test: list[int]


def create_group_folds(groups: Sequence[Hashable], fold_count: int) -> list[Fold]:
    """Assign the groups, largest first and else in order, each to the fold with fewest cases."""
    return _assign_groups(groups, [0] * len(groups), fold_count, list(dict.fromkeys(groups)))


def create_stratified_folds(
    labels: Sequence[int],
    groups: Sequence[Hashable],
    fold_count: int,
    seed: int | Sequence[int] = 0,
    size_jitter: float = 0.0,
) -> list[Fold]:
    """Return folds that distribute every class as evenly as whole groups allow.

    `seed` orders the groups of one size. `size_jitter` is the sigma of a log-normal factor that
    perturbs the order of the sizes. A class with fewer cases than folds is absent from some.
    """
    rng = np.random.default_rng(seed)
    label_by_group = dict(zip(groups, labels, strict=True))
    distinct = list(label_by_group)
    shuffled = [distinct[index] for index in rng.permutation(len(distinct))]
    sizes = sorted(set(Counter(groups).values()))
    weights = dict(zip(sizes, sizes * rng.lognormal(0, size_jitter, len(sizes)), strict=True))
    # Class by class, so that each class evens out the remainder of the previous one.
    order = sorted(shuffled, key=label_by_group.__getitem__)
    return _assign_groups(groups, labels, fold_count, order, weights.__getitem__)


def create_repeated_folds(
    labels: Sequence[int], groups: Sequence[Hashable], fold_count: int, seed: int, repeat_count: int
) -> list[list[Fold]]:
    """Return stratified partitions that differ from each other, as far as the groups allow."""
    partitions = [create_stratified_folds(labels, groups, fold_count, [seed, 0])]
    for repeat in range(1, repeat_count):
        previous = [sorted(folds) for folds in partitions]
        for attempt in range(_MAX_ATTEMPTS_PER_REPEAT):
            seeds = [seed, repeat, attempt] if attempt else [seed, repeat]
            folds = create_stratified_folds(labels, groups, fold_count, seeds, 0.3 + attempt / 10)
            if sorted(folds) not in previous:
                break
        partitions.append(folds)
    return partitions


def _assign_groups(
    groups: Sequence[Hashable],
    labels: Sequence[int],
    fold_count: int,
    order: Sequence[Hashable],
    weigh_size: Callable[[int], float] = float,
) -> list[Fold]:
    """By weight and else in `order`, assign each group to the fold with least of its classes."""
    validate(fold_count, FoldCount, "folds")
    if len(order) < fold_count:
        raise ParameterError(
            f"{fold_count} folds need {fold_count} patients or groups, got {len(order)}"
        )
    labels_by_group: dict[Hashable, list[int]] = {group: [] for group in order}
    for group, label in zip(groups, labels, strict=True):
        labels_by_group[group].append(label)
    class_sizes = Counter(labels)
    fold_counts: list[Counter[int]] = [Counter() for _ in range(fold_count)]
    fold_by_group = {}
    for group in sorted(order, key=lambda group: -weigh_size(len(labels_by_group[group]))):
        loads = [
            (sum(counts[k] / class_sizes[k] for k in labels_by_group[group]), counts.total())
            for counts in fold_counts
        ]
        fold_by_group[group] = loads.index(min(loads))
        fold_counts[fold_by_group[group]].update(labels_by_group[group])
    return [
        Fold(
            [index for index, group in enumerate(groups) if fold_by_group[group] != fold],
            [index for index, group in enumerate(groups) if fold_by_group[group] == fold],
        )
        for fold in range(fold_count)
    ]


def describe_holdout(case_noun: str, patients_known: bool) -> str:
    """Return the clause of a report that says what a model did not train on.

    `patients_known` is whether every case has a group or a DICOM PatientID.
    """
    if patients_known:
        return "never saw that patient"
    return (
        f"never saw that {case_noun} but may have trained on the same patient, as not every "
        f"{case_noun} has a group"
    )
