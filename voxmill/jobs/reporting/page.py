"""The parts of a report, and their rendering as HTML. All text is escaped."""

import base64
import json
import math
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path
from typing import Any

from voxmill import __version__
from voxmill.storage.outputs.ownership import write_output


@dataclass(frozen=True)
class Table:
    """`formats` has a format spec for each column, "" for text. None and NaN show as a dash."""

    header: Sequence[str]
    formats: Sequence[str]
    rows: Sequence[Sequence[Any]]
    summary: str = ""
    """If given, the table is collapsed under this line."""

    def format_cells(self) -> list[list[str]]:
        return [
            [
                "\N{EN DASH}" if _to_json(value) is None else format(value, spec)
                for value, spec in zip(row, self.formats, strict=True)
            ]
            for row in self.rows
        ]


@dataclass(frozen=True)
class Picture:
    """A PNG image with its caption."""

    png: bytes
    caption: str
    legend: Sequence[tuple[str, str]] = ()
    """Names, each with a CSS colour."""

    def to_data_url(self) -> str:
        return "data:image/png;base64," + base64.b64encode(self.png).decode()


@dataclass(frozen=True)
class CodeBlock:
    """Preformatted text, collapsed under the line `summary`."""

    text: str
    summary: str


@dataclass(frozen=True)
class EmbeddedPage:
    """The body of a page that `write_report` wrote, which is already escaped."""

    html: str

    @classmethod
    def from_html(cls, page: str) -> "EmbeddedPage":
        body = page.partition("</h1>")[2].rpartition("<footer>")[0]
        return cls(body.replace("<h2>", "<h3>").replace("</h2>", "</h3>"))


Part = str | Table | Picture | CodeBlock | EmbeddedPage


@dataclass(frozen=True)
class Section:
    heading: str
    parts: Sequence[Part]


@dataclass(frozen=True)
class Report:
    """A page. `lead` is the paragraph under its title, which states the result."""

    title: str
    lead: str
    sections: Sequence[Section]


def write_report(path: Path, report: Report) -> None:
    """Write `report` as one self-contained HTML file."""
    import jinja2

    source = files(__package__).joinpath("page.html").read_text("utf-8")
    template = jinja2.Template(source, autoescape=True, trim_blocks=True, lstrip_blocks=True)
    with write_output(path) as temporary_path:
        temporary_path.write_text(template.render(report=report, version=__version__), "utf-8")


def write_metrics(path: Path, metrics: Any) -> None:
    """Write `metrics` as JSON, with null for NaN and infinity."""
    with write_output(path) as temporary_path:
        temporary_path.write_text(
            json.dumps(_to_json(metrics), indent=1, allow_nan=False) + "\n", "utf-8"
        )


def _to_json(value: Any) -> Any:
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, dict):
        return {key: _to_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_to_json(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
