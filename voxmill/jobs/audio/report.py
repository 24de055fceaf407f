"""The outputs of `audio evaluate`: label tracks, estimated scores, the metrics and the report."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from voxmill.config import to_json
from voxmill.jobs.audio.config import Recipe
from voxmill.jobs.audio.metrics import Comparison, compute_metrics
from voxmill.jobs.audio.model import AVG, METHODS, PROPOSED
from voxmill.jobs.audio.predictions import SCORES_FILE, TRACK_FILE, write_tracks
from voxmill.jobs.outputs import mark_stale_outputs
from voxmill.jobs.pipeline import Evaluation
from voxmill.jobs.plan import Lazy, Planner, Steps, Task
from voxmill.jobs.reporting import Picture, Report, Section, Table
from voxmill.jobs.reporting.charts import create_figure, render_figure
from voxmill.kernels.audio.brushing import get_max_score
from voxmill.storage.outputs.tables import write_table
from voxmill.storage.store import Record

_PREDICTIONS_DIRECTORY = "predictions"
EVALUATION_FILES = [f"{_PREDICTIONS_DIRECTORY}/{name}" for name in (TRACK_FILE, SCORES_FILE)]

_ACCURACY_TITLES = {
    "frames_right_percent": "Frame accuracy, %",
    "unadapted_frames_right_percent": "Without adaptation, %",
    "commonest_class_percent": "Majority class, %",
    "segments_right_percent": "Segment accuracy, %",
}
_MAX_CHART_CLASSES = 25


def build_evaluation(
    planner: Planner,
    directory: Path,
    recipe: Recipe,
    is_brushing: bool,
    comparisons: Sequence[Comparison],
) -> Steps[Evaluation]:
    """Write the predictions while the metrics and charts are computed, and return the report."""
    metrics_task = Task("audio metrics", compute_metrics, recipe, is_brushing, comparisons)
    totals = [
        (item.example.scores["total"], item.recognition.scores[PROPOSED]["total"])
        for item in comparisons
        if "total" in item.example.scores and "total" in item.recognition.scores.get(PROPOSED, {})
    ]
    targets = [
        metrics_task,
        Task("draw chart", _build_recognition_section, metrics_task),
        Task("draw chart", _draw_totals, totals) if totals else None,
    ]
    jobs: list[Steps[Any]] = [
        planner.compute(Lazy(list, targets)),
        _write_predictions(planner, directory, comparisons),
    ]
    (metrics, section, totals_chart), _ = yield from planner.fork("outputs", jobs, lambda job: job)

    metrics |= {"recipe": to_json(recipe), "failures": dict(sorted(planner.failures.items()))}
    sections = [section]
    if metrics["error_ratio_percent"]:
        sections.append(_build_scores_section(metrics, totals_chart))
    if planner.failures:
        failures = Table(["Recording", "Cause"], ["", ""], list(metrics["failures"].items()))
        sections.insert(0, Section("Recordings that failed and are left out", [failures]))
    subject = "Tooth brushing" if is_brushing else "Sound recognition"
    title = f"{subject}: evaluation on {', '.join(metrics['data_sets'])}"
    return Evaluation(Report(title, _format_lead(metrics), sections), metrics)


def _write_predictions(
    planner: Planner, directory: Path, comparisons: Sequence[Comparison]
) -> Steps[None]:
    recognitions = [item.recognition for item in comparisons]
    paths = yield from write_tracks(planner, directory / _PREDICTIONS_DIRECTORY, recognitions)
    rows = [
        (
            item.example.name,
            item.example.user,
            item.fold_number,
            score,
            item.example.scores.get(score),
            *(round(item.recognition.scores[method][score], 3) for method in METHODS),
        )
        for item in comparisons
        for score in item.recognition.scores.get(PROPOSED, {})
    ]
    if any(true_score is not None for _, _, _, _, true_score, *_ in rows):
        header = ["case", "user", "fold", "score", "given", *METHODS]
        columns = dict(zip(header, zip(*rows, strict=True), strict=True))
        paths.append(directory / _PREDICTIONS_DIRECTORY / SCORES_FILE)
        yield from planner.call("write table", write_table, paths[-1], [columns])
    yield from mark_stale_outputs(planner, directory, EVALUATION_FILES, paths)


def _format_lead(metrics: Record) -> str:
    finest = next(iter(metrics["recognition"].values()))
    lead = (
        f"Frame accuracy is {finest['frames_right_percent']:.1f}%, in "
        f"{metrics['recordings']} recordings of {len(metrics['users'])} users. "
    )
    if total := metrics["error_ratio_percent"].get("Total"):
        lead += (
            f"The total score's error ratio is {total[PROPOSED]:.1f}%, against {total[AVG]:.1f}% "
            "for predicting the mean. "
        )
    return lead + f"In each of {metrics['folds']} folds, the test users were held out of training."


def _build_recognition_section(metrics: Record) -> Section:
    parts: list[str | Table | Picture] = [
        _tabulate_accuracy("HMM set", metrics["recognition"]),
        "Majority class is the accuracy of always predicting the most frequent class. A labelled "
        "segment is correct if more than half of its frames are. Adaptation uses a user's "
        "recordings and none of the labels.",
        _tabulate_accuracy("User", metrics["users"], "Each user"),
    ]
    if len(metrics["confusion"]["classes"]) <= _MAX_CHART_CLASSES:
        parts.append(_draw_confusion(**metrics["confusion"]))
    return Section("Recognition", parts)


def _build_scores_section(metrics: Record, totals_chart: Picture | None) -> Section:
    parts: list[str | Table | Picture] = [
        "The error ratio is the mean absolute error as a percentage of the maximum score.",
        _tabulate_error_ratios("Architecture", metrics["error_ratio_percent"]),
        "Avg predicts the training users' mean. SHMM uses HMM-7, and SHMM-100 the true labels "
        "instead. MHMM uses all four HMM sets, and Proposed adds their tailored versions.",
        _tabulate_error_ratios("Score", metrics["error_ratio_percent_by_score"], "Each score"),
    ]
    return Section("Scores", [*parts, totals_chart] if totals_chart else parts)


def _tabulate_accuracy(row_title: str, records: Record, summary: str = "") -> Table:
    rows = [[name, *map(record.get, _ACCURACY_TITLES)] for name, record in records.items()]
    formats = ["", *[".1f"] * len(_ACCURACY_TITLES)]
    return Table([row_title, *_ACCURACY_TITLES.values()], formats, rows, summary)


def _tabulate_error_ratios(row_title: str, records: Record, summary: str = "") -> Table:
    rows = [[name, *map(record.get, METHODS)] for name, record in records.items()]
    return Table([row_title, *METHODS], ["", *[".1f"] * len(METHODS)], rows, summary)


def _draw_confusion(classes: Sequence[str], frames: Sequence[Sequence[int]]) -> Picture:
    percentages = 100 * np.array(frames) / np.maximum(np.sum(frames, axis=1, keepdims=True), 1)
    size_inches = 2.6 + 0.3 * len(classes)
    figure = create_figure(size_inches + 0.4, size_inches)
    axes = figure.subplots()
    axes.imshow(percentages, cmap="Blues", vmin=0, vmax=100)
    for (row, column), value in np.ndenumerate(percentages):
        if value >= 0.5:
            colour = "white" if value > 55 else "black"
            axes.text(column, row, f"{value:.0f}", ha="center", va="center", color=colour, size=8)
    axes.set_xticks(range(len(classes)), classes, rotation=45, ha="right", parse_math=False)
    axes.set_yticks(range(len(classes)), classes, parse_math=False)
    axes.set(xlabel="Recognised as", ylabel="True class")
    return render_figure(figure, "The confusion matrix, in percent of each class's frames.")


def _draw_totals(totals: Sequence[tuple[float, float]]) -> Picture:
    figure, limits = create_figure(3.8, 3.8), (0, get_max_score("total"))
    axes = figure.subplots()
    axes.plot(limits, limits, color="0.75")
    axes.scatter(*zip(*totals, strict=True), alpha=0.6)
    axes.set(xlabel="Given total", ylabel="Estimated total")
    return render_figure(figure, "Each recording's total score, by the Proposed method.")
