"""The predictions, metrics and report of `ct evaluate`."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

import numpy as np

from voxmill.config import to_json
from voxmill.jobs.ct.config import Recipe
from voxmill.jobs.ct.dataset import CtDataset, Organs
from voxmill.jobs.ct.exports import write_map
from voxmill.jobs.ct.metrics import ORGAN_METRICS, TOLERANCE_MM, ScoredCase, summarize_scores
from voxmill.jobs.ct.model import OrganModel
from voxmill.jobs.ct.overlays import create_legend, draw_overlay
from voxmill.jobs.failures import map_cases
from voxmill.jobs.folds import describe_holdout
from voxmill.jobs.models import StoredModel
from voxmill.jobs.outputs import mark_stale_outputs
from voxmill.jobs.pipeline import Evaluation, FoldResult
from voxmill.jobs.plan import Lazy, Planner, Steps, Task
from voxmill.jobs.reporting import Picture, Report, Section, Table
from voxmill.storage.store import Record

PREDICTION_TEMPLATE = "predictions/{}.nii.gz"

_METRIC_TITLES = ["Dice", "95% Hausdorff, mm", "Surface Dice", "Supervoxel ceiling"]
_METRIC_FORMATS = [".3f", ".1f", ".3f", ".3f"]


def build_evaluation(
    planner: Planner,
    dataset: CtDataset,
    recipe: Recipe,
    results: Sequence[FoldResult[ScoredCase]],
    directory: Path,
) -> Steps[Evaluation]:
    """Write the predictions, and return the report and the metrics."""
    folds = {scored.name: index for index, result in enumerate(results) for scored in result.scores}
    cases = sorted((scored for result in results for scored in result.scores), key=lambda s: s.name)
    write = partial(_write_prediction, directory)
    written = yield from map_cases(planner, "ct write map", write, cases, required="none")
    yield from mark_stale_outputs(planner, directory, [PREDICTION_TEMPLATE], written)
    fold_gains = [Task("load model", _load_gains, result.model) for result in results]
    gains, overlays = yield from planner.compute(
        Lazy(tuple, (Lazy(_average_gains, fold_gains), _plan_overlays(cases, dataset.organs)))
    )
    metrics = {
        **summarize_scores(cases, dataset.organs),
        "surface_tolerance_mm": TOLERANCE_MM,
        "family_gains": gains,
        "recipe": {"name": recipe.name, **to_json(recipe)},
        "device": planner.describe_devices(),
        "cases": [{"case": case.name, "fold": folds[case.name], **case.scores} for case in cases],
        "failures": dict(sorted(planner.failures.items())),
    }
    caption = (
        "Predictions are filled and references outlined, on axial, coronal and sagittal planes."
    )
    sections = [
        _build_organ_section(metrics),
        Section("Overlays", [caption, *overlays]),
        _build_family_section(gains),
        _build_case_section(cases, folds),
    ]
    if planner.failures:
        failures = Table(["Case", "Cause"], ["", ""], list(metrics["failures"].items()))
        sections.insert(0, Section("Cases that failed and are left out", [failures]))
    holdout = describe_holdout("scan", dataset.description.patients_known)
    lead = (
        f"Mean Dice is {metrics['mean_dice']:.3f} on {len(cases)} held-out scans. Each was "
        f"labelled by a {recipe.name} model that {holdout}, in {len(results)}-fold validation."
    )
    return Evaluation(Report("Organs in CT: evaluation", lead, sections), metrics)


def _write_prediction(directory: Path, case: ScoredCase) -> Path:
    return write_map(directory / PREDICTION_TEMPLATE.format(case.name), case.prediction)


def _load_gains(model: StoredModel[OrganModel]) -> Record:
    return model.load().compute_family_gains()


def _average_gains(folds: Sequence[Record]) -> Record:
    gains: Record = {}
    for fold in folds:
        for stage, fractions in fold.items():
            for family, fraction in fractions.items():
                gains.setdefault(stage, {}).setdefault(family, []).append(fraction)
    return {
        stage: {family: float(np.mean(fractions)) for family, fractions in families.items()}
        for stage, families in gains.items()
    }


def _plan_overlays(cases: Sequence[ScoredCase], organs: Organs) -> list[Lazy[Picture]]:
    ranking = sorted((case for case in cases if case.scores["organs"]), key=lambda c: -c.mean_dice)
    titles = {len(ranking) // 2: "Median", len(ranking) - 1: "Worst", 0: "Best"}
    return [
        Lazy(
            Picture,
            Task("ct draw overlay", draw_overlay, scored.prediction, organs, scored.case.labels),
            f"{titles[rank]}: {scored.name}, Dice {scored.mean_dice:.3f}",
            create_legend(organs),
        )
        for rank, scored in enumerate(ranking)
        if rank in titles
    ]


def _build_organ_section(metrics: Record) -> Section:
    rows = [
        [name, *(organ[key] for key in ORGAN_METRICS), organ["cases"], organ["missed"]]
        for name, organ in metrics["organs"].items()
    ]
    rows.append(["Mean", *(metrics[f"mean_{key}"] for key in ORGAN_METRICS), None, None])
    header = ["Organ", *_METRIC_TITLES, "Cases", "Missed"]
    return Section(
        "Organs",
        [
            Table(header, ["", *_METRIC_FORMATS, "d", "d"], rows),
            f"Surface Dice allows {TOLERANCE_MM:g} mm. The ceiling is the Dice of giving every "
            "supervoxel its majority label; only a voxel-level pass can exceed it. A missed organ "
            "counts as Dice 0 and has no distance. Organs that were not contoured are left out.",
            f"{metrics['supervoxels_correct_percent']:.1f}% of the supervoxels inside the body get "
            "the right label. Calling them all background would get "
            f"{metrics['supervoxels_background_percent']:.1f}%.",
        ],
    )


def _build_family_section(gains: Record) -> Section:
    families = dict.fromkeys(family for stage in gains.values() for family in stage)
    rows = [[family, *(stage.get(family) for stage in gains.values())] for family in families]
    return Section(
        "What each feature family contributes",
        [
            "Each family's share of what the trees' splits gained in training, at each stage. "
            "Families overlap in what they see, so dropping one costs less than its share.",
            Table(["Family", *map(str.capitalize, gains)], ["", *[".0%"] * len(gains)], rows),
        ],
    )


def _build_case_section(cases: Sequence[ScoredCase], folds: dict[str, int]) -> Section:
    case_rows = [[case.name, folds[case.name] + 1, case.mean_dice] for case in cases]
    organ_rows = [
        [
            case.name,
            name,
            *(organ[key] for key in (*ORGAN_METRICS, "volume_ml", "reference_volume_ml")),
        ]
        for case in cases
        for name, organ in case.scores["organs"].items()
    ]
    header = ["Case", "Organ", *_METRIC_TITLES, "Volume, ml", "Reference, ml"]
    formats = ["", "", *_METRIC_FORMATS, ".1f", ".1f"]
    return Section(
        "Cases",
        [
            Table(["Case", "Fold", "Mean Dice"], ["", "d", ".3f"], case_rows, "Each case"),
            Table(header, formats, organ_rows, "Each organ of each case"),
            "metrics.json also has the bounding boxes.",
        ],
    )
