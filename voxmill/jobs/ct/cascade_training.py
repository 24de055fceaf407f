"""The task graph that trains the cascade. Each stage starts from the previous stage's maps."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, replace
from typing import Any

from voxmill.jobs.ct import cascade_tasks as tasks
from voxmill.jobs.ct.cascade_tasks import StageInput, TrainingCase
from voxmill.jobs.ct.config import Cascade
from voxmill.jobs.ct.dataset import LabelledScan, Organs, compute_patient_ids
from voxmill.jobs.ct.model import ModelMetadata, OrganModel, get_cascade_slic, get_feature_widths
from voxmill.jobs.ct.working_volumes import store_working_volume
from voxmill.jobs.failures import fork_cases
from voxmill.jobs.folds import create_group_folds
from voxmill.jobs.forests import plan_forest
from voxmill.jobs.plan import Lazy, Planner, Steps, Task
from voxmill.kernels.cascade.dataset_statistics import CaseStatistics, DatasetStatistics
from voxmill.kernels.cascade.model import (
    SUPERVOXEL_STAGE,
    VOXEL_STAGES,
    SupervoxelForest,
    VoxelEnsembles,
    get_ensemble_name,
)
from voxmill.kernels.cascade.voxel_models import FIT_FUNCTIONS
from voxmill.kernels.estimators.forests import Forest, TrainingRows
from voxmill.kernels.estimators.trees import TreeEnsemble

# How many inner folds give each stage's out-of-fold predictions. The last stage needs none.
_FOLD_COUNTS = {SUPERVOXEL_STAGE: 4, VOXEL_STAGES[0]: 2, VOXEL_STAGES[1]: 1}
# With more voxel models than this, they share the rows that this many would get.
_MAX_FULL_SIZE_MODELS = 10


def plan_cascade(
    planner: Planner,
    recipe: Cascade,
    scans: Sequence[LabelledScan],
    case_statistics: Sequence[CaseStatistics],
    organs: Organs,
    intensity: str,
) -> Steps[Lazy[OrganModel]]:
    """Store each case's working volume, and return the static graph of all three stages."""
    statistics = DatasetStatistics.from_cases(case_statistics, list(organs.values()))
    if recipe.slic:
        statistics = replace(statistics, supervoxel_mm=recipe.slic.size_mm)
    slic, patients = get_cascade_slic(recipe, statistics), compute_patient_ids(scans)
    volumes = yield from fork_cases(
        planner,
        scans,
        lambda scan: store_working_volume(planner, scan, organs, statistics, slic),
        required="all",
        unit="training cases",
    )
    fold_counts = {stage: min(count, len(set(patients))) for stage, count in _FOLD_COUNTS.items()}
    folds = {stage: _assign_folds(patients, count) for stage, count in fold_counts.items()}
    cases = [
        TrainingCase(volume, {stage: folds[stage][i] for stage in folds}, (recipe.forest.seed, i))
        for i, volume in enumerate(volumes)
    ]

    def plan_samples(
        name: str, sample: Callable[..., Any], row_count: float, *per_case_args: Sequence[Any]
    ) -> list[Task[Any]]:
        count = math.ceil(row_count / len(cases))
        return [
            planner.create_kernel_task(
                name, sample, case, statistics, *args, count, can_fall_back=True, case=scan.name
            )
            for scan, case, *args in zip(scans, cases, *per_case_args, strict=True)
        ]

    rows = plan_samples("ct sample rows", tasks.sample_supervoxel_rows, recipe.supervoxel_rows)
    trees = _plan_forests(planner, recipe.forest, rows, folds[SUPERVOXEL_STAGE])
    forest = Task("assemble model", SupervoxelForest, trees, fold_counts[SUPERVOXEL_STAGE])

    first, second = VOXEL_STAGES
    row_count = recipe.voxel_rows * min(1, _MAX_FULL_SIZE_MODELS / len(statistics.canonical_organs))
    inputs = plan_samples(
        "ct voxel rows", tasks.sample_first_stage, row_count, [forest] * len(cases)
    )
    peaks = Task("ct peaks", tasks.find_typical_peaks, inputs)
    first_trees = _plan_voxel_stage(recipe, statistics, inputs, first, folds[first])
    ensembles = Task(
        "assemble model",
        VoxelEnsembles.from_trees,
        statistics,
        first,
        first_trees,
        fold_counts[first],
    )

    inputs = plan_samples(
        "ct voxel rows", tasks.sample_second_stage, row_count, inputs, [ensembles] * len(cases)
    )
    second_trees = _plan_voxel_stage(recipe, statistics, inputs, second, folds[second])
    metadata = ModelMetadata(
        recipe, organs, intensity, {"layout": asdict(statistics), "folds": fold_counts}
    )
    stages = {SUPERVOXEL_STAGE: trees}, first_trees, second_trees
    return Lazy(_assemble_model, metadata, statistics, peaks, stages)


def _plan_forests(
    planner: Planner, config: Forest, rows: Sequence[Task[TrainingRows]], folds: Sequence[int]
) -> Task[TreeEnsemble]:
    """Each inner fold gets an equal part of the trees, fitted without its cases."""
    forests, fold_count = [], max(folds) + 1
    for fold in range(fold_count):
        training_rows = [
            part for part, case_fold in zip(rows, folds, strict=True) if case_fold != fold
        ]
        tree_count = math.ceil(config.trees / fold_count)
        fold_config = replace(config, trees=tree_count, seed=config.seed * 100 + fold)
        forests.append(plan_forest(planner, training_rows or rows, fold_config))
    return Task("join trees", TreeEnsemble.concatenate, forests)


def _plan_voxel_stage(
    recipe: Cascade,
    statistics: DatasetStatistics,
    inputs: Sequence[Task[StageInput]],
    stage: str,
    folds: Sequence[int],
) -> Lazy[dict[str, TreeEnsemble]]:
    config = recipe.first_voxel_stage if stage == VOXEL_STAGES[0] else recipe.second_voxel_stage
    ensembles = {}
    for organ in sorted(statistics.canonical_organs):
        rows = Task("join rows", tasks.select_organ_rows, inputs, organ)
        for part, fit in FIT_FUNCTIONS[stage].items():
            ensembles[get_ensemble_name(stage, organ, part)] = [
                Task(
                    "ct boost trees",
                    tasks.fit_ensemble,
                    *(
                        rows,
                        fit,
                        [case_fold != fold for case_fold in folds],
                        config,
                        recipe.forest.seed + fold,
                    ),
                )
                for fold in range(max(folds) + 1)
            ]
    return Lazy(_concatenate_folds, ensembles)


def _concatenate_folds(ensembles: Mapping[str, Sequence[Any]]) -> dict[str, TreeEnsemble]:
    """An organ without positive rows has no ensemble."""
    return {
        name: TreeEnsemble.concatenate(folds)
        for name, folds in ensembles.items()
        if folds[0] is not None
    }


def _assemble_model(
    metadata: ModelMetadata,
    statistics: DatasetStatistics,
    peaks: Mapping[int, float],
    stages: Sequence[Mapping[str, TreeEnsemble]],
) -> OrganModel:
    trees = {name: ensemble for stage in stages for name, ensemble in stage.items()}
    fitted = metadata.fitted | {
        "usual_peaks": [
            peaks.get(statistics.get_canonical_organ(organ), 1.0)
            for organ in (0, *statistics.organs)
        ],
        "features": {name: get_feature_widths(statistics, name) for name in trees},
    }
    return OrganModel(replace(metadata, fitted=fitted), trees)


def _assign_folds(groups: Sequence[int], fold_count: int) -> list[int]:
    folds = create_group_folds(groups, fold_count) if fold_count > 1 else []
    test_folds = {case: index for index, fold in enumerate(folds) for case in fold.test}
    return [test_folds.get(case, 0) for case in range(len(groups))]
