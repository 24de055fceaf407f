"""Reports: a self-contained HTML page, with `metrics.json` beside it."""

from voxmill.jobs.reporting.page import Picture, Report, Section, Table, write_report
from voxmill.jobs.reporting.publishing import REPORT_FILES, publish_report

__all__ = [
    "REPORT_FILES",
    "Picture",
    "Report",
    "Section",
    "Table",
    "publish_report",
    "write_report",
]
