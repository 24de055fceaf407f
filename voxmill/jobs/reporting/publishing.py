"""Writes a report and its metrics on a worker."""

import logging
from pathlib import Path
from typing import Any

from voxmill.jobs.plan import Planner, Steps
from voxmill.jobs.reporting.page import Report, write_metrics, write_report

log = logging.getLogger("voxmill")

REPORT_FILES = ("metrics.json", "report.html")


def publish_report(
    planner: Planner, directory: Path, report: Report, metrics: Any
) -> Steps[list[Path]]:
    """Write `REPORT_FILES` to `directory`, log the report's lead, and return the paths."""
    paths = yield from planner.call("write report", write_report_files, directory, report, metrics)
    log.info("%s", report.lead)
    return paths


def write_report_files(directory: Path, report: Report, metrics: Any) -> list[Path]:
    """Write `REPORT_FILES`. The page is last, so that it indicates a finished job."""
    metrics_path, page_path = (directory / name for name in REPORT_FILES)
    write_metrics(metrics_path, metrics)
    write_report(page_path, report)
    return [metrics_path, page_path]
