"""Trains an organ model by either recipe."""

from collections.abc import Sequence

import numpy as np

from voxmill.config import to_json
from voxmill.jobs.ct.cascade_training import plan_cascade
from voxmill.jobs.ct.chunks import compute_for_scan, get_case_planner
from voxmill.jobs.ct.config import Cascade, Plain, Recipe, resolve_families
from voxmill.jobs.ct.dataset import (
    CASE_STATISTICS,
    CtDataset,
    LabelledScan,
    Organs,
    compute_patient_ids,
)
from voxmill.jobs.ct.features import FEATURE_STAGES, SupervoxelFeatures, plan_features
from voxmill.jobs.ct.model import PLAIN_FOREST, ModelMetadata, OrganModel
from voxmill.jobs.ct.overlaps import OVERLAPS, plan_overlaps
from voxmill.jobs.ct.quality import require_supervoxel_size
from voxmill.jobs.ct.slic import SUPERVOXELS, plan_supervoxels
from voxmill.jobs.ct.working_volumes import WORKING_VOLUMES
from voxmill.jobs.failures import fork_cases, require_all_cases
from voxmill.jobs.forests import plan_forest
from voxmill.jobs.models import StoredModel, get_or_train_model
from voxmill.jobs.plan import Lazy, Planner, Steps, Task
from voxmill.kernels.arrays import Array
from voxmill.kernels.estimators.forests import TrainingRows, sample_balanced_rows
from voxmill.kernels.estimators.trees import TreeEnsemble
from voxmill.storage.store import Stage
from voxmill.storage.store.arrays import StoredArray

SUPERVOXEL_STAGES = (SUPERVOXELS, OVERLAPS, *FEATURE_STAGES.values())
MODELS = Stage("organ-models", 4, (*SUPERVOXEL_STAGES, CASE_STATISTICS, WORKING_VOLUMES))

type _Tables = tuple[SupervoxelFeatures, StoredArray]


def train_model(
    planner: Planner, dataset: CtDataset, recipe: Recipe, indices: Sequence[int]
) -> Steps[StoredModel[OrganModel]]:
    """Return the model of the cases at `indices`."""
    assert isinstance(recipe, Cascade | Plain)
    cases, organs = [dataset.cases[index] for index in indices], dataset.organs
    if recipe.slic:
        for case in cases:
            require_supervoxel_size(case.scan, recipe.slic)
    scale = "hu" if all(case.scan.levels.in_hu for case in cases) else "raw"
    intensity = "normalise" if cases[0].scan.is_normalised else scale

    def plan_training(planner: Planner) -> Steps[Lazy[OrganModel]]:
        if isinstance(recipe, Plain):
            trees = {PLAIN_FOREST: (yield from _plan_plain_forest(planner, recipe, cases, organs))}
            return Lazy(OrganModel, ModelMetadata(recipe, organs, intensity, {}), trees)
        statistics = [dataset.statistics[index] for index in indices]
        return (yield from plan_cascade(planner, recipe, cases, statistics, organs, intensity))

    case_keys = [case.key for case in cases], compute_patient_ids(cases)
    entry = planner.get_entry(MODELS, recipe.name, to_json(recipe), list(organs.items()), case_keys)
    steps = get_or_train_model(planner, entry, OrganModel, plan_training)
    return (yield from require_all_cases(planner, steps))


def compute_plain_tables(
    planner: Planner, recipe: Plain, case: LabelledScan, organs: Organs
) -> Steps[_Tables]:
    """Compute the features of a case's supervoxels, and their overlaps with the organs."""

    def plan_tables() -> Lazy[_Tables]:
        supervoxels = plan_supervoxels(planner, case.scan.as_planned(), recipe.slic)
        features = plan_features(planner, supervoxels, resolve_families(recipe.features))
        overlaps = plan_overlaps(planner, supervoxels, case.labels.as_planned(), organs)
        return Lazy(tuple, (features, overlaps))

    return (yield from compute_for_scan(planner, "ct features", case.scan, plan_tables))


def _plan_plain_forest(
    planner: Planner, recipe: Plain, cases: Sequence[LabelledScan], organs: Organs
) -> Steps[Task[TreeEnsemble]]:
    case_planner = get_case_planner(planner, len(cases))
    tables = yield from fork_cases(
        planner,
        cases,
        lambda case: compute_plain_tables(case_planner, recipe, case, organs),
        required="all",
        unit="training cases",
    )
    row_count = recipe.max_rows // len(cases)
    rows = [
        Task(
            "ct sample rows",
            _sample_rows,
            *(*tables[index], case.get_annotated_mask(organs), row_count),
            [recipe.forest.seed, index],
            case=case.name,
        )
        for index, case in enumerate(cases)
    ]
    return plan_forest(planner, rows, recipe.forest)


def _sample_rows(
    features: SupervoxelFeatures,
    overlaps: StoredArray,
    is_annotated: Array,
    row_count: int,
    seed: list[int],
) -> TrainingRows:
    layers, rng = features.list_layers(), np.random.default_rng(seed)
    majority = np.concatenate([overlaps.read(cells.slices).argmax(axis=3) for cells in layers])
    body = np.flatnonzero(np.concatenate([features.read_body_mask(cells) for cells in layers]))
    selected, weights = sample_balanced_rows(majority.flat[body], row_count, rng)
    mask = np.zeros(majority.shape, bool)
    mask.flat[body[selected]] = True
    rows = np.concatenate([features.read_rows(cells, mask[cells.slices]) for cells in layers])
    return TrainingRows(rows, majority[mask], weights, np.tile(is_annotated, (len(selected), 1)))
