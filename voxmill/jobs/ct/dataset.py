"""Labelled scans, loaded and checked for training or evaluation."""

import functools
import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from voxmill.errors import InputError
from voxmill.jobs.ct.chunks import compute_for_scan, get_case_planner, split_into_slabs
from voxmill.jobs.ct.images import LabelMap, Scan
from voxmill.jobs.ct.ingestion import Source
from voxmill.jobs.ct.label_maps import find_label_source, plan_label_map
from voxmill.jobs.ct.quality import find_absences_in_view, require_hu
from voxmill.jobs.ct.scans import ScanHeader, plan_scan, read_scan_header
from voxmill.jobs.failures import (
    call_for_case,
    drop_failures,
    fork_cases,
    require_all_cases,
    retry_if_damaged,
)
from voxmill.jobs.plan import Lazy, Planner, Steps, Task
from voxmill.kernels.arrays import Array
from voxmill.kernels.cascade.dataset_statistics import CaseStatistics, compute_case_statistics
from voxmill.kernels.volume.body import TISSUE_HU
from voxmill.kernels.volume.boxes import Box
from voxmill.storage.ct.cases import Case
from voxmill.storage.ct.datasets import Dataset
from voxmill.storage.identifiers import compute_linked_groups
from voxmill.storage.store import Stage, Store, digest

log = logging.getLogger("voxmill")

CASE_STATISTICS = Stage("label-surveys", 1)
_MAX_NAMES_SHOWN = 20

Organs = dict[int, str]
"""Names by label id, in ascending order. An organ's class is its index here, counted from 1."""


@dataclass(frozen=True)
class LabelledScan:
    name: str
    scan: Scan
    labels: LabelMap
    group: str | None
    not_contoured: frozenset[int]

    @property
    def key(self) -> list[object]:
        return [self.scan.key, self.labels.key, sorted(self.not_contoured)]

    def get_annotated_mask(self, organs: Organs) -> Array:
        """Return, for the background and each organ, whether it was contoured if present."""
        return np.array([label not in self.not_contoured for label in (0, *organs)])

    def read_classes(self, organs: Organs) -> Array:
        """Return the whole map of classes on the scan's grid, in the smallest integer type."""
        grid = self.scan.grid
        classes = np.empty(grid.shape, np.min_scalar_type(len(organs)))
        for slab in split_into_slabs(grid.shape):
            classes[slab.slices] = convert_to_classes(
                self.labels.resample(grid, slab), list(organs)
            )
        return classes


@dataclass(frozen=True)
class CtDataset:
    """The usable cases of the data set that `description` lists."""

    cases: Sequence[LabelledScan]
    organs: Organs
    statistics: Sequence[CaseStatistics]
    description: Dataset

    @property
    def names(self) -> list[str]:
        return [case.name for case in self.cases]

    @functools.cached_property
    def groups(self) -> list[int]:
        return compute_patient_ids(self.cases)

    @functools.cached_property
    def key(self) -> str:
        keys = [case.key for case in self.cases]
        return digest(keys, self.groups, list(self.organs.items()))


def load_dataset(
    planner: Planner, cases: Sequence[Case], description: Dataset, intensity: str
) -> Steps[CtDataset]:
    """Ingest `cases`, put their intensities on one scale, and check their labels."""
    if excluded := description.excluded_structures:
        names = ", ".join(excluded[:_MAX_NAMES_SHOWN]) + " and others" * (
            len(excluded) > _MAX_NAMES_SHOWN
        )
        log.warning(
            "Excluded, as they are not organs of the data set: %s. dataset.json can list them.",
            names,
        )
    case_planner, label_names = (
        get_case_planner(planner.on_cpu, len(cases)),
        description.label_names,
    )
    loaded = yield from fork_cases(
        planner,
        cases,
        lambda case: retry_if_damaged(lambda: _load_case(case_planner, case, label_names)),
    )
    loaded = _unify_intensities(planner, loaded, intensity)

    ids = sorted({label for case in loaded for label in case.labels.ids})
    if missing := [name for label, name in label_names.items() if label not in ids]:
        log.warning("No case has %s, so the model excludes that.", ", ".join(missing))
    organs = {label: label_names.get(label, f"label_{label}") for label in ids}
    tasks = [
        Task(
            "ct survey",
            _compute_statistics,
            *(case, organs),
            entry=planner.on_cpu.get_entry(CASE_STATISTICS, case.key, ids),
            case=case.name,
        )
        for case in loaded
    ]
    statistics = yield from require_all_cases(planner, planner.compute_all(tasks))
    dataset = CtDataset(loaded, organs, statistics, description)
    _check_absences(dataset, {case.name for case in cases if not case.declares_absences})
    return dataset


def compute_patient_ids(cases: Sequence[LabelledScan]) -> list[int]:
    """Return a number for each case, equal within a group and among copies of a scan."""
    return compute_linked_groups(
        [case.scan.identity for case in cases], [case.group for case in cases]
    )


def convert_to_classes(labels: Array, ids: Sequence[int]) -> Array:
    """Map label ids to classes: 0 for the background and for any id that is not in `ids`."""
    table = np.zeros(max(ids, default=0) + 2, np.int32)
    table[list(ids)] = np.arange(1, len(ids) + 1)
    return table.take(labels, mode="clip")


def _read_headers(store: Store, case: Case) -> tuple[ScanHeader, Source]:
    header = read_scan_header(store, case)
    return header, find_label_source(case, header.source.entry)


def _load_case(planner: Planner, case: Case, label_names: Organs) -> Steps[LabelledScan]:
    header, source = yield from planner.query("ct read header", _read_headers, planner.store, case)

    def plan_images() -> Lazy[LabelledScan]:
        scan = plan_scan(planner, header, is_normalised=False).value
        return Lazy(_check_case, case, label_names, scan, plan_label_map(source))

    return (yield from compute_for_scan(planner, "ct shard", header, plan_images))


def _check_case(case: Case, label_names: Organs, scan: Scan, labels: LabelMap) -> LabelledScan:
    if scan.levels.in_hu and scan.levels.tissue < TISSUE_HU:
        raise InputError(scan.path, "has no body voxels to train on: it is all air")
    if not labels.ids:
        raise InputError(labels.path, "is empty: expected at least one nonzero label id")
    if label_names and (unnamed := set(labels.ids) - label_names.keys()):
        raise InputError(
            labels.path,
            f"label id {min(unnamed)} is not among the labels of dataset.json (ids: "
            f'{", ".join(map(str, label_names))}), or is its "ignore" label. Add it under "labels"',
        )
    if contoured := case.not_contoured & set(labels.ids):
        raise InputError(
            labels.path, f"has label id {min(contoured)}, which is listed as not contoured"
        )
    not_contoured = case.not_contoured
    if case.structures:
        not_contoured |= label_names.keys() - set(labels.ids) - case.structures.masked
    return LabelledScan(case.name, scan, labels, case.group, frozenset(not_contoured))


def _unify_intensities(
    planner: Planner, cases: list[LabelledScan], intensity: str
) -> list[LabelledScan]:
    """With "auto", normalise all scans if at least half are not in HU, and else drop those."""
    non_hu_count = sum(not case.scan.levels.in_hu for case in cases)
    if intensity == "normalise" or (intensity == "auto" and 2 * non_hu_count >= len(cases)):
        log.info("Normalising each scan's intensities. For scans in HU, use --intensity hu.")
        return [replace(case, scan=replace(case.scan, is_normalised=True)) for case in cases]
    if intensity == "hu":
        return cases
    checked = [call_for_case(case.name, require_hu, case.scan) for case in cases]
    drop_failures(planner, checked)
    return [case for case in cases if case.name not in planner.failures]


def _compute_statistics(case: LabelledScan, organs: Organs) -> CaseStatistics:
    classes, grid = case.read_classes(organs), case.scan.grid
    labelled_slices = np.flatnonzero(classes.any(axis=(1, 2)))
    middle = int(np.median(labelled_slices)) if labelled_slices.size else 0
    plane = case.scan.read(Box((middle, 0, 0), (middle + 1, *grid.shape[1:])))
    tissue_x = np.nonzero(plane > TISSUE_HU)[2]
    midline = tissue_x.mean() if tissue_x.size else grid.shape[2] / 2
    return compute_case_statistics(classes, grid.spacing_mm, midline)


def _check_absences(dataset: CtDataset, undeclared: set[str]) -> None:
    """Refuse a data set that leaves open whether an organ is absent or was not contoured."""
    cases, organs = dataset.cases, dataset.organs
    lengths_mm = [case.scan.grid.shape[0] * case.scan.grid.spacing_mm[0] for case in cases]
    is_unexplained = find_absences_in_view(dataset.statistics, lengths_mm, len(organs) + 1)
    for row, case in zip(is_unexplained, cases, strict=True):
        is_missing = ~np.isin([0, *organs], [0, *case.labels.ids])
        row &= is_missing & case.get_annotated_mask(organs) & (case.name in undeclared)
    if len(indices := np.flatnonzero(is_unexplained.any(axis=1))):
        names = np.array(list(organs.values()))[is_unexplained[indices[0], 1:]]
        raise InputError(
            cases[indices[0]].labels.path,
            f"lacks {', '.join(names[:_MAX_NAMES_SHOWN])}, which other cases have in the part of "
            f"the body that this scan covers ({len(indices)} of {len(cases)} cases are like "
            "that). Add the column not_contoured to the table: list the organs that were not "
            "annotated, and leave the cell empty where they are anatomically absent",
        )
