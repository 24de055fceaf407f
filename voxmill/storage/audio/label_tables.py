"""Label tracks with a header row: plain tables, Raven's selection tables and ELAN's export."""

import re
from pathlib import Path, PureWindowsPath
from typing import NamedTuple

from voxmill.errors import InputError
from voxmill.storage.audio.intervals import (
    Interval,
    Tiers,
    infer_decimal_mark,
    normalize_label,
    parse_time,
)
from voxmill.storage.tables.delimited import Sheets
from voxmill.storage.tables.reader import (
    Row,
    list_header_candidates,
    normalize_column_name,
    parse_rows,
)

_UNITS_S = {
    **dict.fromkeys(("s", "sec", "secs", "seconds", "ss.msec", "hh:mm:ss.ms"), 1.0),
    **dict.fromkeys(("ms", "msec", "milliseconds"), 1e-3),
}
_TIME_COLUMN = re.compile(
    r"(?:(?P<start>start|begin|onset)|(?P<end>end|stop|offset)|(?P<duration>duration)"
    rf"|(?P<file_offset>file_offset))(?:_?time)?(?:_?[(\[]?(?P<unit>{'|'.join(_UNITS_S)})[)\]]?)?"
)
_LABEL_COLUMNS = ("label", "class", "annotation")
_FILE_COLUMNS = ("begin_file", "begin_path", "file")
# What Raven and ELAN add besides annotations. Raven's measurements end in a unit.
_OTHER_COLUMN = re.compile(
    r"|selection|view|channel|.*\)|(begin|end)_(file|path|date|time|clock|hour).*|duration_.*"
    r"|file(_path)?"
)


class _TimeColumn(NamedTuple):
    name: str
    unit_s: float


def read_label_table(path: Path, sheets: Sheets, tier: str, media_name: str) -> Tiers | None:
    """Return None if no header names a start, and an end or a duration.

    `tier` may name the column of labels, or a value of the column `tier`.
    """
    for line in (line for text in sheets.values() for line in list_header_candidates(text)):
        times = _find_time_columns(line.columns)
        if "start" in times and times.keys() & {"end", "duration"}:
            break
    else:
        return None
    is_export = times["start"].name.startswith("begin_time")
    tier_column = normalize_column_name(tier)
    known = [name for name in (tier_column, *_LABEL_COLUMNS) if name and name in line.columns]
    label_columns = known[:1] or [
        name for name in line.columns if is_export and not _OTHER_COLUMN.fullmatch(name)
    ]
    if not label_columns:
        cause = "has no column label, class or annotation: name one in the data set's column tier"
        raise InputError(path, cause)
    required = [column.name for column in times.values()]
    rows = parse_rows(sheets, path, required, [*label_columns, "tier", *_FILE_COLUMNS])
    if rows and (unit_s := _UNITS_S.get(rows[0].get_text(times["start"].name).strip("()[]"))):
        times = {role: column._replace(unit_s=unit_s) for role, column in times.items()}
        del rows[0]
    if is_export:
        rows = _select_media_rows(path, rows, media_name, "file_offset" in times)
    time_cells = (row.get_text(name) for row in rows for name in required)
    mark = infer_decimal_mark(path, time_cells, times["start"].unit_s != 1)

    def read_time_s(row: Row, role: str) -> float:
        return times[role].unit_s * parse_time(
            path, row.number, row.get_text(times[role].name), mark
        )

    has_tier_rows = "tier" in line.columns and tier_column not in known and (is_export or tier)
    tiers: Tiers = {}
    for row in rows:
        start_s = read_time_s(row, "start")
        end_s = (
            read_time_s(row, "end") if "end" in times else start_s + read_time_s(row, "duration")
        )
        if "file_offset" in times:
            # Raven's begin and end times count through all the files of a sequence.
            offset_s = read_time_s(row, "file_offset")
            start_s, end_s = offset_s, offset_s + (end_s - start_s)
        for column in label_columns:
            name = row.get_text("tier") if has_tier_rows else "" if known else column
            label = normalize_label(row.get_text(column))
            tiers.setdefault(name, []).append(Interval(start_s, end_s, label, row.number))
    return tiers


def _find_time_columns(columns: list[str]) -> dict[str, _TimeColumn]:
    """Return the first column of each role: start, end or else duration, and file_offset."""
    times: dict[str, _TimeColumn] = {}
    for name in columns:
        if match := _TIME_COLUMN.fullmatch(name):
            role = next(role for role, value in match.groupdict().items() if value)
            times.setdefault(role, _TimeColumn(name, _UNITS_S[match["unit"] or "s"]))
    if "end" in times:
        times.pop("duration", None)
    return times


def _select_media_rows(
    path: Path, rows: list[Row], media_name: str, has_file_offsets: bool
) -> list[Row]:
    """Of a table that covers several files, return the rows of `media_name`."""
    column = next((name for name in _FILE_COLUMNS if rows and rows[0].get_text(name)), "")
    stems = [PureWindowsPath(row.get_text(column)).stem for row in rows]
    if len(set(stems)) < 2:
        return rows
    if column != "file" and not has_file_offsets:
        raise InputError(path, "covers several files: add Raven's measurement File Offset (s)")
    media_stem = Path(media_name).stem
    if media_stem not in stems:
        raise InputError(path, f"covers several files, and none is named {media_stem!r}")
    return [row for row, stem in zip(rows, stems, strict=True) if stem == media_stem]
