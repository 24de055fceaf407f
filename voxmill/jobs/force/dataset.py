"""Labelled recordings as one table, ready to learn from."""

import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import xxhash

from voxmill.errors import VoxmillError
from voxmill.jobs.force.config import Recipe
from voxmill.jobs.force.features import FeatureRow, select_rows
from voxmill.jobs.force.model import ModelMetadata
from voxmill.jobs.force.packs import RowSelection
from voxmill.jobs.force.training import TrainingTable
from voxmill.jobs.plan import Lazy, Planner, Steps, Task
from voxmill.kernels.arrays import Array
from voxmill.storage.force.datasets import Case, RecordingListing
from voxmill.storage.force.teeth import CLASSES
from voxmill.storage.identifiers import compute_linked_groups, get_id_key
from voxmill.storage.store import digest


@dataclass(frozen=True)
class ForceDataset:
    cases: Sequence[Case]
    names: Sequence[str]
    labels: Array
    """Each case's index in the metadata's classes."""
    groups: Sequence[int]
    metadata: ModelMetadata
    """Of any model that is trained on it, apart from the recipe's classifier."""
    table: Lazy[TrainingTable]
    """Its rows stay on the workers."""
    has_tooth_labels: bool
    key: str
    notes: Sequence[str]


def build_dataset(
    planner: Planner,
    listing: RecordingListing,
    rows: Sequence[FeatureRow],
    notes: Sequence[str],
    recipe: Recipe,
    seed: int,
    fold_count: int,
) -> Steps[ForceDataset]:
    """Join `rows`, and group the copies of a recording. Refuse too few classes or groups."""

    def create_error(cause: str) -> VoxmillError:
        # Failed cases may be the reason.
        lines = [*planner.failures.values(), f"{listing.tables[0]}: {cause}"]
        return VoxmillError("\n".join(lines))

    cases = [row.case for row in rows]
    order = CLASSES.index if listing.has_tooth_labels else str
    classes = sorted({case.label for case in cases}, key=order)
    if len(classes) < 2:
        raise create_error(f"two classes are needed, and only {classes[0]} was read")
    notes = [*notes, *_describe_inconsistencies(cases)]
    rates_hz = [row.metadata.rate_hz for row in rows]
    metadata = ModelMetadata(
        recipe.reset_classifier(),
        _select_common_features(rows, recipe, notes),
        classes,
        min(rates_hz),
        max(rates_hz),
        all(case.source.side for case in cases),
        all(case.source.calibration for case in cases),
    )
    selection, columns = select_rows(rows), metadata.get_columns()
    values = Task("join rows", _read_columns, selection, columns, is_query=True)
    yield from planner.persist(values)
    groups = _link_groups(cases, (yield from planner.query("hash rows", _hash_rows, values)), notes)
    if (group_count := len(set(groups))) < fold_count:
        raise create_error(
            f"{fold_count} folds need as many groups or recordings, and {group_count} were read: "
            "lower --folds"
        )
    labels = np.array([classes.index(case.label) for case in cases])
    return ForceDataset(
        cases,
        [case.name for case in cases],
        labels,
        groups,
        metadata,
        Lazy(TrainingTable, values, metadata, labels, np.array(groups), seed),
        listing.has_tooth_labels,
        digest([row.key for row in rows], metadata, labels, groups, seed),
        notes + _describe_small_classes(cases, classes, labels, np.array(groups), fold_count),
    )


def _read_columns(selection: RowSelection, columns: Sequence[int]) -> Array:
    return selection.read()[:, columns]


def _hash_rows(rows: Array) -> list[int]:
    # Adding zero turns -0, which mirroring produces, into 0.
    return [xxhash.xxh3_64_intdigest((row + 0).tobytes()) for row in rows]


def _select_common_features(
    rows: Sequence[FeatureRow], recipe: Recipe, notes: list[str]
) -> list[str]:
    """Keep those that every recording has, since a missing signal could reveal the class."""
    counts = Counter(signal for row in rows for signal in row.metadata.signals)
    for signal, count in counts.items():
        if count < len(rows):
            first = next(row.case for row in rows if signal not in row.metadata.signals)
            notes.append(
                f"{len(rows) - count} of {len(rows)} recordings have no {signal}, first "
                f"{first.source.file}, so the features that need it are not used."
            )
    return [item.name for item in recipe.features if counts[item.required_signal] == len(rows)]


def _link_groups(cases: Sequence[Case], row_hashes: Sequence[int], notes: list[str]) -> list[int]:
    ungrouped_count = sum(not case.group for case in cases)
    if 0 < ungrouped_count < len(cases):
        notes.append(
            f"{ungrouped_count} recordings have no group, and each counts as one of its own."
        )
    originals: dict[int, Case] = {}
    for case, row_hash in zip(cases, row_hashes, strict=True):
        if (original := originals.setdefault(row_hash, case)) is not case:
            notes.append(f"{case.source.file}: is a copy of {original.name}, and shares its fold")
    # One file under two sides or calibrations gives other features, and is still one recording.
    files = [os.path.normpath(case.source.file) for case in cases]
    group_keys = [get_id_key(case.group) or None for case in cases]
    return compute_linked_groups(group_keys, row_hashes, files)


def _describe_inconsistencies(cases: Sequence[Case]) -> list[str]:
    notes = []
    counts = Counter(map(get_id_key, {case.label for case in cases}))
    if similar := ", ".join(sorted(name for name, count in counts.items() if count > 1)):
        notes.append(f"Labels that differ only in letter case are distinct classes: {similar}.")
    uncalibrated = [case.source.file for case in cases if not case.source.calibration]
    if 0 < len(uncalibrated) < len(cases):
        notes.append(
            f"{len(uncalibrated)} of {len(cases)} recordings have no calibration, first "
            f"{uncalibrated[0]}, so they stay in the sensor's frame."
        )
    return notes


def _describe_small_classes(
    cases: Sequence[Case], classes: Sequence[str], labels: Array, groups: Array, fold_count: int
) -> list[str]:
    notes = []
    for label, name in enumerate(classes):
        indices = np.flatnonzero(labels == label)
        if (group_count := len(set(groups[indices]))) < fold_count:
            unit = "recording(s)" if group_count == len(indices) else "group(s)"
            effect = (
                "some folds do not test it"
                if group_count > 1
                else "it cannot be learnt in the fold that tests it, and counts as wrong"
            )
            notes.append(
                f"Class {name} has {group_count} {unit} for {fold_count} folds. It is kept, and "
                f"{effect}. Its first recording is {cases[indices[0]].source.file}."
            )
    return notes
