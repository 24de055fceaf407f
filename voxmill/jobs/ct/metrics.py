"""Folds of a CT data set, and the scores of each held-out case."""

import logging
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from voxmill.errors import VoxmillError
from voxmill.jobs.ct.chunks import compute_for_scan, get_case_planner
from voxmill.jobs.ct.dataset import CtDataset, LabelledScan, Organs
from voxmill.jobs.ct.exports import compute_box_mm, compute_volume_ml
from voxmill.jobs.ct.features import SupervoxelFeatures, plan_features
from voxmill.jobs.ct.images import LabelMap, PlannedImage
from voxmill.jobs.ct.inference import plan_prediction
from voxmill.jobs.ct.model import PLAIN_FOREST, OrganModel
from voxmill.jobs.ct.overlaps import plan_overlaps
from voxmill.jobs.ct.prediction import Prediction
from voxmill.jobs.ct.slic import plan_supervoxels
from voxmill.jobs.ct.training import SUPERVOXEL_STAGES, compute_plain_tables
from voxmill.jobs.failures import fork_cases
from voxmill.jobs.folds import Fold
from voxmill.jobs.models import StoredModel
from voxmill.jobs.plan import Lazy, Planner, Steps, Task
from voxmill.kernels.arrays import Array
from voxmill.kernels.volume.boxes import Box
from voxmill.kernels.volume.mask_metrics import compare_masks, compute_nanmean, compute_region_dice
from voxmill.kernels.volume.regions import compute_extents
from voxmill.storage.ct.dataset_json import Splits
from voxmill.storage.store import Record, Stage
from voxmill.storage.store.arrays import StoredArray

log = logging.getLogger("voxmill")

TOLERANCE_MM = 3.0
ORGAN_METRICS = ("dice", "hausdorff_95_mm", "surface_dice", "ceiling_dice")

SCORES = Stage("organ-scores", 1, SUPERVOXEL_STAGES)


@dataclass(frozen=True)
class ScoredCase:
    case: LabelledScan
    prediction: Prediction
    scores: Record

    @property
    def name(self) -> str:
        return self.case.name

    @property
    def mean_dice(self) -> float:
        return compute_nanmean([organ["dice"] for organ in self.scores["organs"].values()])


def warn_of_copies(dataset: CtDataset) -> None:
    """Name the cases that have the same voxels, and therefore count as one patient."""
    originals: dict[str, str] = {}
    for case in dataset.cases:
        if (original := originals.setdefault(case.scan.identity, case.name)) != case.name:
            log.warning("%s and %s are the same scan.", original, case.name)


def convert_splits(dataset: CtDataset, splits: Splits) -> list[Fold]:
    """Return the folds of splits_final.json, unless a patient is on both sides of one."""
    names, groups = dataset.names, dataset.groups
    indices = {name: index for index, name in enumerate(names)}
    folds = [
        Fold(*([indices[name] for name in side if name in indices] for side in split))
        for split in splits
    ]
    test_counts = Counter(index for fold in folds for index in fold.test)
    if not test_counts:
        raise VoxmillError("splits_final.json names no usable validation case")
    if repeated := [names[index] for index, count in test_counts.items() if count > 1]:
        raise VoxmillError(f"splits_final.json validates on {repeated[0]} more than once")
    for fold in folds:
        trained = {groups[index]: names[index] for index in fold.train}
        if not trained:
            raise VoxmillError("splits_final.json has a fold with no usable training case")
        for index in fold.test:
            if groups[index] in trained:
                raise VoxmillError(
                    f"splits_final.json trains on {trained[groups[index]]} and tests on "
                    f"{names[index]}, which are one scan or group: fix it, or use --folds"
                )
    return [fold for fold in folds if fold.test]


def score_case(
    planner: Planner, model: StoredModel[OrganModel], case: LabelledScan
) -> Steps[ScoredCase]:
    """Predict one case, and compare the result with its labels."""
    scan, organs = case.scan.as_planned(), model.metadata.organs

    def plan_score() -> Lazy[ScoredCase]:
        prediction = plan_prediction(planner, scan, model)
        predicted_labels: PlannedImage[LabelMap] = PlannedImage(
            scan.path, scan.grid, prediction.key, Lazy(getattr, prediction.value, "labels")
        )
        supervoxels = plan_supervoxels(planner, scan, model.metadata.slic)
        scores = Task(
            "ct score",
            _compare_labels,
            *(case, prediction.value, organs, plan_features(planner, supervoxels, [])),
            plan_overlaps(planner, supervoxels, case.labels.as_planned(), organs),
            plan_overlaps(planner, supervoxels, predicted_labels, organs),
            entry=planner.get_entry(SCORES, case.key, prediction.key),
        )
        return Lazy(ScoredCase, case, prediction.value, scores)

    return (yield from compute_for_scan(planner, "ct score", scan, plan_score))


def score_tree_counts(
    planner: Planner,
    dataset: CtDataset,
    model: StoredModel[OrganModel],
    tree_counts: Sequence[int],
    indices: Sequence[int],
) -> Steps[list[dict[int, Record]]]:
    """Return each case's Dice scores with only the first trees of a plain model, by tree count.

    It labels whole supervoxels, so their overlaps with the organs give Dice without reading voxels.
    """
    recipe, organs = model.metadata.recipe, dataset.organs
    case_planner = get_case_planner(planner, len(indices))

    def plan_case(case: LabelledScan) -> Steps[dict[int, Record]]:
        tables = yield from compute_plain_tables(case_planner, recipe, case, organs)
        arguments = model, *tables, case.get_annotated_mask(organs), tree_counts
        return (yield from planner.call("ct score", _score_first_trees, *arguments))

    cases = [dataset.cases[index] for index in indices]
    return fork_cases(planner, cases, plan_case, required="all", unit="test cases")


def summarize_scores(scored_cases: Sequence[ScoredCase], organs: Organs) -> Record:
    """Return the means of `ORGAN_METRICS`, and how often each organ was missed."""
    scores = [scored.scores for scored in scored_cases]
    summary = average_scores(scores, organs, ORGAN_METRICS)
    for name, organ in summary["organs"].items():
        organ["missed"] = sum(case["volume_ml"] == 0 for case in _select_organ(scores, name))
    return summary


def average_scores(scores: Sequence[Record], organs: Organs, metrics: Sequence[str]) -> Record:
    """Average over the cases for each organ, and then over the organs."""
    by_organ = {}
    for name in organs.values():
        cases = _select_organ(scores, name)
        means = {key: compute_nanmean([case[key] for case in cases]) for key in metrics}
        by_organ[name] = {**means, "cases": len(cases)}
    supervoxel_count = max(1, sum(case["supervoxels"] for case in scores))
    return {
        **{
            f"mean_{key}": compute_nanmean([organ[key] for organ in by_organ.values()])
            for key in metrics
        },
        **{
            f"{key}_percent": 100 * sum(case[key] for case in scores) / supervoxel_count
            for key in ("supervoxels_correct", "supervoxels_background")
        },
        "organs": by_organ,
    }


def _select_organ(scores: Sequence[Record], name: str) -> list[Record]:
    return [case["organs"][name] for case in scores if name in case["organs"]]


def _compare_labels(
    case: LabelledScan,
    prediction: Prediction,
    organs: Organs,
    features: SupervoxelFeatures,
    reference_overlaps: StoredArray,
    predicted_overlaps: StoredArray,
) -> Record:
    grid, is_annotated = case.scan.grid, case.get_annotated_mask(organs)
    voxel_counts = reference_overlaps.read().reshape(-1, len(is_annotated))
    majority = voxel_counts.argmax(axis=1)
    ceilings = compute_region_dice(voxel_counts, majority)
    body = features.read_body_mask(Box.from_shape(features.supervoxels.cells.shape)).ravel()
    classes = predicted_overlaps.read().reshape(-1, len(is_annotated)).argmax(axis=1)

    reference, predicted = case.read_classes(organs), prediction.labels.array.read()
    extents, scores = compute_extents(reference), {}
    for index, (label, name) in enumerate(organs.items(), 1):
        detected, (voxel_count, box) = prediction.organs.get(label), extents.get(index, (0, None))
        if is_annotated[index] and (detected or box):
            union = Box.from_boxes(
                [part for part in (detected and detected.box, box) if part]
            ).slices
            masks = reference[union] == index, predicted[union] == label
            scores[name] = {
                **compare_masks(*masks, grid.spacing_mm, TOLERANCE_MM)._asdict(),
                "ceiling_dice": float(ceilings[index]),
                "volume_ml": compute_volume_ml(grid, detected.voxel_count if detected else 0),
                "reference_volume_ml": compute_volume_ml(grid, voxel_count),
                "box_mm": detected and compute_box_mm(grid, detected.box),
                "reference_box_mm": box and compute_box_mm(grid, box),
            }
    return {"organs": scores, **_count_supervoxels(classes[body], majority[body], is_annotated)}


def _score_first_trees(
    model: StoredModel[OrganModel],
    features: SupervoxelFeatures,
    overlaps: StoredArray,
    is_annotated: Array,
    tree_counts: Sequence[int],
) -> dict[int, Record]:
    forest = model.load().trees[PLAIN_FOREST]
    masks = [(cells, features.read_body_mask(cells)) for cells in features.list_layers()]
    rows = np.concatenate([features.read_rows(cells, mask) for cells, mask in masks])
    body = np.concatenate([mask.ravel() for _, mask in masks])
    voxel_counts = overlaps.read().reshape(len(body), -1)
    # Everything outside the body is background, so one row stands for all of it.
    voxel_counts = np.vstack([voxel_counts[body], voxel_counts[~body].sum(axis=0)])
    majority = voxel_counts[:-1].argmax(axis=1)
    votes, scores = np.zeros((len(rows), len(is_annotated)), np.float32), {}
    for count in range(1, max(tree_counts) + 1):
        votes += forest.predict_sum(rows, slice(count - 1, count))
        if count in tree_counts:
            classes = (votes / np.float32(count)).argmax(axis=1)
            dice = compute_region_dice(voxel_counts, np.append(classes, 0))
            organs = {
                name: {"dice": float(dice[index])}
                for index, name in enumerate(model.metadata.organs.values(), 1)
                if is_annotated[index] and not np.isnan(dice[index])
            }
            scores[count] = {
                "organs": organs,
                **_count_supervoxels(classes, majority, is_annotated),
            }
    return scores


def _count_supervoxels(classes: Array, majority: Array, is_annotated: Array) -> Record:
    """Of those in the body. An organ that was not contoured may be where it is predicted."""
    return {
        "supervoxels": len(majority),
        "supervoxels_correct": int((classes * is_annotated[classes] == majority).sum()),
        "supervoxels_background": int((majority == 0).sum()),
    }
