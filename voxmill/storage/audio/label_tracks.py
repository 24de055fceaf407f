"""Label tracks from Audacity, Praat, Raven and ELAN, or a table with start, end and label."""

import itertools
import math
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from voxmill.errors import InputError
from voxmill.storage.audio import elan
from voxmill.storage.audio.intervals import (
    Interval,
    Tiers,
    infer_decimal_mark,
    normalize_label,
    parse_time,
)
from voxmill.storage.audio.label_tables import read_label_table
from voxmill.storage.audio.textgrids import read_textgrid
from voxmill.storage.notes import add_note
from voxmill.storage.outputs.atomic import write_atomically
from voxmill.storage.tables import cells
from voxmill.storage.tables.delimited import (
    read_sheets,
    require_single_sheet,
    split_cells,
    split_lines,
)

_FIRST_ROW = re.compile(r'\s*"?-?[\d.,:]*\d(?:[eE][-+]?\d+)?"?(?:\s*([\t;])|( +)\d|\s*,)')
# An unrecognized header may state a unit other than seconds.
_UNKNOWN_HEADER = re.compile(r"(start|begin|onset|from).*(end|stop|offset|\bto\b)", re.IGNORECASE)
# Tolerance for different roundings of one boundary.
_MAX_OVERLAP_S = 0.002

_Cells = tuple[int, str, str, str]
"""A row's number, start, end and label."""


def read_labels(path: Path, tier: str = "", media_name: str = "") -> list[Interval]:
    """Return the labelled intervals of `tier` in order, without point labels and duplicates.

    `media_name` is the recording's file name, for tracks that cover several recordings.
    """
    labelled = [interval for interval in _read_tier(path, tier, media_name) if interval.label]
    if points := [interval for interval in labelled if interval.start_s == interval.end_s]:
        add_note(
            path, f"{len(points)} point label(s) are skipped, the first in row {points[0].row}"
        )
    # Raven repeats a selection for each view.
    distinct = {interval[:3]: interval for interval in reversed(labelled)}.values()
    ordered = sorted(interval for interval in distinct if interval.start_s != interval.end_s)
    if not ordered:
        cause = "has only point labels" if points else "has no labelled interval"
        raise InputError(path, f"{cause}: label an interval `none` if that is meant")
    for interval in ordered:
        if not 0 <= interval.start_s < interval.end_s < math.inf:
            raise InputError(
                path,
                f"row {interval.row}: {interval.label!r} runs from {interval.start_s:g} to "
                f"{interval.end_s:g} s; expected an interval that starts at 0 or later",
            )
    for earlier, later in itertools.pairwise(ordered):
        if later.start_s < earlier.end_s - _MAX_OVERLAP_S:
            raise InputError(
                path,
                f"row {later.row}: starts at {later.start_s:g} s and overlaps row {earlier.row}, "
                f"which ends at {earlier.end_s:g} s",
            )
    return ordered


def write_labels(path: Path, intervals: Iterable[Interval]) -> None:
    """Write `intervals` as an Audacity label track."""
    lines = (
        f"{interval.start_s:.6f}\t{interval.end_s:.6f}\t{interval.label}\n"
        for interval in intervals
    )
    with write_atomically(path) as temporary_path:
        temporary_path.write_text("".join(lines), "utf-8")


def _read_tier(path: Path, tier: str, media_name: str) -> list[Interval]:
    sheets = read_sheets(path)
    text = sheets.get("", "")
    if "ooTextFile" in text[:100]:
        tiers = read_textgrid(path, text)
        if not tier and len(tiers) > 1:
            add_note(path, "has several interval tiers: the first is read, unless tier names one")
        return _select_tier(path, tiers, tier or next(iter(tiers)))
    if "<ANNOTATION_DOCUMENT" in text[:1000]:
        return _select_tier(path, elan.read_eaf(path, text, media_name), tier)
    if (table := read_label_table(path, sheets, tier, media_name)) is not None:
        return _select_tier(path, table, tier)
    nonempty_sheets = [name for name, text in sheets.items() if text.strip()]
    lines = (
        split_lines(path, sheets[require_single_sheet(path, nonempty_sheets)])
        if nonempty_sheets
        else []
    )
    if (exported := elan.read_annotation_rows(path, lines)) is not None:
        return _select_tier(path, exported, tier)
    rows = list(_parse_headerless_rows(path, lines))
    mark = infer_decimal_mark(path, (cell for row in rows for cell in row[1:3]))
    return [
        Interval(parse_time(path, row, start, mark), parse_time(path, row, end, mark), label, row)
        for row, start, end, label in rows
    ]


def _select_tier(path: Path, tiers: Tiers, tier: str) -> list[Interval]:
    if tier and "" not in tiers:
        if tier not in tiers:
            raise InputError(path, f"has no interval tier {tier!r}, only: {', '.join(tiers)}")
        return tiers[tier]
    names = [name for name, intervals in tiers.items() if any(item.label for item in intervals)]
    if len(names) > 1:
        cause = f"has labels in several tiers or columns ({', '.join(names)})"
        raise InputError(path, f"{cause}: name one in the data set's column tier")
    return tiers[names[0]] if names else []


def _parse_headerless_rows(path: Path, lines: list[str]) -> Iterator[_Cells]:
    matches = ((index, _FIRST_ROW.match(line)) for index, line in enumerate(lines))
    first, match = next(((index, match) for index, match in matches if match), (0, None))
    default_separator = (match[1] or match[2] or ",")[0] if match else "\t"
    for number, line in enumerate(lines, 1):
        # Audacity puts a label's frequency range on a line of its own, after a backslash.
        if line.startswith(("\\", "# ")):
            continue
        separator = "\t" if "\t" in line else default_separator
        parts = _split_row(line, separator)
        is_title = number <= first and not (
            any(map(cells.is_number, parts[:2])) or _UNKNOWN_HEADER.search(line)
        )
        if not any(parts) or (is_title and (separator == " " or len(parts) < 3)):
            continue
        # Further cells, or decimal commas between commas, would be lost.
        if len(parts) > 3:
            raise InputError(
                path,
                f"row {number}: expected start, end and label, got more cells; name the "
                f"columns in a header row, or put quotes around a label with {separator!r}",
            )
        start, end, label = [*parts, "", ""][:3]
        yield number, start, end, normalize_label(label)


def _split_row(line: str, separator: str) -> list[str]:
    if separator == " ":
        return [cell.strip(' "') for cell in line.split(None, 2)]
    return split_cells(line, separator)
