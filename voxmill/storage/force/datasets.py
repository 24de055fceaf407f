"""Finds the recordings, and optionally their labels, that a command's inputs refer to."""

import functools
import os
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from voxmill.errors import InputError
from voxmill.storage.case_names import get_stem, make_unique_names
from voxmill.storage.filesystem import DirectoryListing, read_prefix, translate_read_errors
from voxmill.storage.force import channels
from voxmill.storage.force.recording_files import SUFFIXES, open_recording_table
from voxmill.storage.force.teeth import SIDES, infer_numbering_systems, parse_tooth
from voxmill.storage.identifiers import normalize_id
from voxmill.storage.notes import add_note
from voxmill.storage.skipped_files import is_store_or_array, note_skipped_files
from voxmill.storage.tables.cells import is_missing
from voxmill.storage.tables.reader import (
    Row,
    has_columns,
    is_workbook_name,
    read_table,
    resolve_cell_path,
    select_table,
)
from voxmill.storage.text_files import read_bytes

_COLUMNS = ["tooth", "label", "group", "side", "pose", "calibration"]
# Skipped in a directory: Excel's lock files, documentation, and voxmill's own outputs.
_NOT_RECORDINGS = re.compile(r"(?i)~\$|readme|licen[cs]e|(features|predictions)\.(csv|parquet)$")
_PEEK_BYTES = 2048
# This many files whose names differ only in numbers are taken for recordings without being read.
_MIN_SERIES_SIZE = 20
_NUMBERS = re.compile(r"[0-9a-f-]{16,}|\d+")


class RecordingSource(NamedTuple):
    """The inputs of one recording's features. Paths are strings, which are cheap to serialize."""

    file: str
    pose: str = ""
    calibration: str = ""
    side: str = ""

    def list_paths(self) -> list[str]:
        return [path for path in (self.file, self.pose, self.calibration) if path]


class Case(NamedTuple):
    name: str
    listed_path: str
    """The file as its table lists it, or else its path."""
    source: RecordingSource
    label: str = ""
    group: str = ""
    error: str = ""
    """Why its row is invalid, or an empty string."""


@dataclass
class RecordingListing:
    cases: list[Case] = field(default_factory=list)
    tables: list[str] = field(default_factory=list)
    has_tooth_labels: bool = False
    """Whether the labels are classes of teeth."""
    notes: list[str] = field(default_factory=list)

    def list_paths(self) -> Iterator[str]:
        yield from self.tables
        for case in self.cases:
            yield from case.source.list_paths()


def find_recordings(
    inputs: Sequence[Path],
    defaults: RecordingSource,
    require_labels: bool,
    tooth_numbering: str | None = None,
) -> RecordingListing:
    """List the recordings of `inputs`, with `defaults` for a missing pose, calibration or side."""
    listing = RecordingListing()
    directories = []
    for path in dict.fromkeys(inputs):
        with translate_read_errors(path):
            if path.is_dir():
                directories.append(path)
                candidates, tables = _search_directory(DirectoryListing.from_path(path))
                # Beside recordings in other formats, workbooks are notes or the originals of
                # exports.
                candidates = [
                    file for file in candidates if not is_workbook_name(file)
                ] or candidates
                files = [file for file in map(str, candidates) if file not in defaults]
            elif require_labels or _is_dataset_table(path):
                files, tables = [], [path]
            else:
                files, tables = [str(path)], []
        if require_labels and not tables:
            raise InputError(path, "contains no table with the columns file, and tooth or label")
        if not files and not tables:
            raise InputError(path, f"contains no files that end in {', '.join(SUFFIXES)}")
        for table in tables:
            _add_table(listing, table, defaults, require_labels, tooth_numbering)
        if not require_labels:
            listing.cases += [
                Case("", _decode_path(file), defaults._replace(file=file)) for file in files
            ]
    for directory in directories:
        remedy = "To read one as a recording, name it, or list it in the data set's table"
        note_skipped_files(directory, listing.list_paths(), remedy)
    if defaults.pose and len(listing.cases) > 1:
        raise InputError(defaults.pose, "--pose is for one recording: use a table's pose column")
    paths = [case.source.file for case in listing.cases]
    names = make_unique_names([get_stem(path, SUFFIXES) for path in paths], paths)
    listing.cases = [Case(name, *case[1:]) for name, case in zip(names, listing.cases, strict=True)]
    return listing


def _decode_path(path: str) -> str:
    """Escape bytes of a file name that are not valid Unicode, which a table cannot store."""
    return os.fsencode(path).decode(errors="backslashreplace")


def _search_directory(directory: DirectoryListing) -> tuple[list[Path], list[Path]]:
    """Return recordings and data set tables. A table replaces the search of its subtree."""
    files = [
        file
        for file in directory.files
        if file.name.lower().endswith(SUFFIXES) and not _NOT_RECORDINGS.match(file.name)
    ]
    patterns = [_NUMBERS.sub("0", file.name) for file in files]
    counts = Counter(patterns)
    unpatterned = [
        file
        for file, pattern in zip(files, patterns, strict=True)
        if counts[pattern] < _MIN_SERIES_SIZE
    ]
    if table := select_table(unpatterned, _is_dataset_table):
        return [], [table]
    tables: list[Path] = []
    for subdirectory in (
        []
        if is_store_or_array(directory)
        else map(DirectoryListing.from_path, directory.subdirectories)
    ):
        nested_files, nested_tables = _search_directory(subdirectory)
        files, tables = files + nested_files, tables + nested_tables
    return files, tables


def _is_dataset_table(path: Path) -> bool:
    try:
        start = read_prefix(path, _PEEK_BYTES).replace(b"\0", b"").lower()
    except OSError:
        return False  # Reading it as a recording raises the same error.
    if not (b"file" in start or is_workbook_name(path)) or not has_columns(path, ["file"]):
        return False
    # A logger may write a line such as "File,run 1" above its header.
    is_header = functools.partial(channels.is_header, ())
    try:
        return not is_header(open_recording_table(str(path), read_bytes(path), is_header).header)
    except InputError:
        return True


def _add_table(
    listing: RecordingListing,
    table: Path,
    defaults: RecordingSource,
    require_labels: bool,
    numbering: str | None,
) -> None:
    rows = read_table(table, ["file"], _COLUMNS)
    if not rows:
        raise InputError(table, "lists no recordings")
    column = _select_label_column(listing, table, rows) if require_labels else ""
    if column == "tooth" and numbering is None:
        _require_fdi_numbers(table, rows)
    listing.tables.append(str(table))
    directory = str(table.parent)
    for row in rows:
        file, pose, calibration = (
            resolve_cell_path(directory, row.cells[name]) if _has_value(row, name) else ""
            for name in ("file", "pose", "calibration")
        )
        side = SIDES.get(row.get_text("side").lower(), defaults.side)
        source = RecordingSource(
            file or f"{table} row {row.number}",
            pose or defaults.pose,
            calibration or defaults.calibration,
            side,
        )
        label = row_error = ""
        try:
            label = _parse_label(row, column, side, numbering, listing.notes)
            row.check_computed(*([column, "group"] if require_labels else []))
        except InputError as error:
            row_error = str(error)
        except ValueError as error:
            row_error = str(
                row.make_error(f"{row.get_text('file')}: {error}" if file else str(error))
            )
        group = normalize_id(row.get_text("group"))
        listing.cases.append(Case("", row.get_text("file"), source, label, group, row_error))


def _has_value(row: Row, column: str) -> bool:
    """R writes NA for an empty cell. In the required column `file`, NA is a file name."""
    cell = row.cells.get(column, "")
    return bool(cell) and (column == "file" or not is_missing(cell))


def _select_label_column(listing: RecordingListing, table: Path, rows: Sequence[Row]) -> str:
    filled_columns = [
        name for name in ("tooth", "label") if any(row.get_text(name) for row in rows)
    ]
    if not filled_columns:
        raise InputError(table, "has no tooth or label column that has values")
    if len(filled_columns) > 1:
        listing.notes.append(f"{table}: has both tooth and label; tooth is used as the class")
    if listing.tables and listing.has_tooth_labels != (filled_columns[0] == "tooth"):
        raise InputError(table, f"has a {filled_columns[0]} column, unlike {listing.tables[0]}")
    listing.has_tooth_labels = filled_columns[0] == "tooth"
    return filled_columns[0]


def _require_fdi_numbers(table: Path, rows: Sequence[Row]) -> None:
    teeth = [row.get_text("tooth") for row in rows]
    systems = infer_numbering_systems(
        teeth, (SIDES.get(row.get_text("side").lower(), "") for row in rows)
    )
    if "fdi" not in systems:
        raise InputError(
            table,
            "its tooth numbers fit the Universal Numbering System (1 to 32) better than FDI: give "
            "--tooth-numbering universal, or --tooth-numbering fdi",
        )
    if "universal" in systems and any(map(str.isdecimal, teeth)):
        add_note(table, "its tooth numbers are read as FDI; else give --tooth-numbering universal")


def _parse_label(row: Row, column: str, side: str, numbering: str | None, notes: list[str]) -> str:
    for required_column in filter(None, ("file", column)):
        if not row.get_text(required_column):
            raise ValueError(f"the {required_column} cell is empty")
    if _has_value(row, "side") and row.get_text("side").lower() not in SIDES:
        raise ValueError(f"the side is {row.get_text('side')!r}, and has to be left or right")
    if column != "tooth":
        return normalize_id(row.get_text(column))
    tooth = parse_tooth(row.get_text(column), numbering)
    if tooth.side and tooth.side != (side or "right"):
        treatment = f"its side is given as {side}" if side else "without a side it is not mirrored"
        notes.append(
            str(row.make_error(f"tooth {row.get_text(column)} is on the {tooth.side}; {treatment}"))
        )
    return tooth.class_name
