"""Writes the outputs of `audio predict`: label tracks, feedback pages and `scores.csv`."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

from voxmill.jobs.audio.feedback import build_feedback
from voxmill.jobs.audio.inference import Recognition
from voxmill.jobs.audio.model import PROPOSED, ModelMetadata
from voxmill.jobs.failures import map_cases
from voxmill.jobs.plan import Planner, Steps
from voxmill.jobs.reporting import Report, write_report
from voxmill.storage.audio.label_tracks import write_labels
from voxmill.storage.outputs.ownership import write_output
from voxmill.storage.outputs.tables import write_table

TRACK_FILE, PAGE_FILE, SCORES_FILE = PREDICTION_FILES = ("{}.txt", "{}.html", "scores.csv")


def write_predictions(
    planner: Planner, directory: Path, model: ModelMetadata, recognitions: Sequence[Recognition]
) -> Steps[list[Path]]:
    """Return the written paths. A file that cannot be replaced fails only its own recording."""
    paths = yield from write_tracks(planner, directory, recognitions)
    if model.is_brushing:
        write_page = partial(_write_page, directory)
        paths += yield from map_cases(planner, "audio feedback", write_page, recognitions, "none")
    if model.has_scores:
        paths.append(directory / SCORES_FILE)
        columns = _tabulate_scores(recognitions)
        yield from planner.call("write table", write_table, paths[-1], [columns])
    return paths


def write_tracks(
    planner: Planner, directory: Path, recognitions: Sequence[Recognition]
) -> Steps[list[Path]]:
    """Write each recording's finest track as an Audacity label file."""
    write_track = partial(_write_track, directory)
    return (yield from map_cases(planner, "audio tracks", write_track, recognitions, "none"))


def _write_track(directory: Path, recognition: Recognition) -> Path:
    path = directory / TRACK_FILE.format(recognition.name)
    with write_output(path) as draft:
        write_labels(draft, recognition.recording.convert_to_intervals(recognition.finest_track))
    return path


def _write_page(directory: Path, recognition: Recognition) -> Path:
    path = directory / PAGE_FILE.format(recognition.name)
    intervals = recognition.recording.convert_to_intervals(recognition.finest_track)
    lead, sections = build_feedback(intervals, recognition.scores.get(PROPOSED, {}))
    write_report(path, Report(f"Your brushing: {recognition.name}", lead, sections))
    return path


def _tabulate_scores(recognitions: Sequence[Recognition]) -> dict[str, list[object]]:
    columns: dict[str, list[object]] = {
        "case": [item.name for item in recognitions],
        "file": [str(item.recording.source.path) for item in recognitions],
    }
    for score in recognitions[0].scores[PROPOSED]:
        columns[score] = [round(item.scores[PROPOSED][score], 2) for item in recognitions]
    return columns
