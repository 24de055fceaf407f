"""Reads named columns of a table as text, and finds a table among a directory's files."""

import itertools
import os
import posixpath
import re
import unicodedata
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from voxmill.errors import InputError
from voxmill.storage.filesystem import has_suffix, is_local, to_path
from voxmill.storage.tables import delimited
from voxmill.storage.tables.cells import is_spreadsheet_error, unescape_cell
from voxmill.storage.tables.delimited import MAX_LINES_ABOVE_HEADER, Line, Sheets

WORKBOOK_SUFFIXES = (".xlsx", ".xlsm")
TABLE_SUFFIXES = (".csv", ".tsv", *WORKBOOK_SUFFIXES)

_MAX_HEADER_OFFSET = 2**14 * MAX_LINES_ABOVE_HEADER


@dataclass(frozen=True)
class Row:
    table: Path
    number: int
    """As a spreadsheet counts rows: from 1, including the header and all rows above it."""
    cells: Mapping[str, str]

    def get_text(self, column: str) -> str:
        """Return the stripped cell in NFC, or an empty string if the table lacks `column`."""
        return unicodedata.normalize("NFC", self.cells.get(column, ""))

    def get_path(self, column: str) -> Path:
        """Return the path in the cell, resolved against the table's directory."""
        if not self.get_text(column):
            raise self.make_error(f"the {column} cell is empty")
        return to_path(resolve_cell_path(str(self.table.parent), self.cells[column]))

    def check_computed(self, *columns: str) -> None:
        """Refuse a formula's error value, which would be taken for a class or group name."""
        for column in columns:
            if is_spreadsheet_error(cell := self.get_text(column)):
                raise self.make_error(
                    f"the {column} cell is {cell}: open the table, fix the formula and save it"
                )

    def make_error(self, cause: str) -> InputError:
        return InputError(self.table, f"row {self.number}: {cause}")


class HeaderCandidate(NamedTuple):
    line: Line
    separator: str
    columns: list[str]
    """Normalized by `normalize_column_name`."""


def resolve_cell_path(directory: str, cell: str) -> str:
    """Resolve the path in `cell` against `directory`. Uses strings, since `Path` is slow."""
    name = cell.replace("\\", "/")
    if not is_local(name):
        return name
    if not is_local(directory):
        # An object store treats `..` as an ordinary name.
        scheme, _, prefix = directory.partition("://")
        return f"{scheme}://{posixpath.normpath(posixpath.join(prefix, name))}"
    if not name.isascii():
        # File names are in NFC on Windows, and in NFD if they came from macOS.
        forms = [name, *(unicodedata.normalize(form, name) for form in ("NFC", "NFD"))]
        name = next((form for form in forms if os.path.lexists(Path(directory, form))), name)
    return os.path.join(directory, name)  # noqa: PTH118


def has_columns(path: Path, required: Collection[str]) -> bool:
    """Whether `path` is a readable table with the `required` columns."""
    try:
        return any(_find_header(text, required) for text in delimited.read_sheets(path).values())
    except InputError:
        return False


def select_table(files: Sequence[Path], is_match: Callable[[Path], bool]) -> Path | None:
    """Return the one file for which `is_match` holds, or None.

    Workbooks are considered only if no text file matches, which may be a workbook's export.
    """
    texts = [file for file in files if not is_workbook_name(file)]
    workbooks = filter(is_workbook_name, files)
    tables = list(filter(is_match, texts)) or list(filter(is_match, workbooks))
    if len(tables) > 1:
        names = ", ".join(table.name for table in tables)
        cause = f"contains several tables of cases ({names}): give the path of one"
        raise InputError(tables[0].parent, cause)
    return tables[0] if tables else None


def find_table(columns: Collection[str], files: Sequence[Path]) -> Path | None:
    """Return the one table among `files` that has `columns`, or None."""
    candidates = [file for file in files if has_suffix(file, TABLE_SUFFIXES)]
    return select_table(candidates, lambda file: has_columns(file, columns))


def is_workbook_name(path: Path) -> bool:
    return has_suffix(path, WORKBOOK_SUFFIXES)


def read_table(path: Path, required: Collection[str], optional: Collection[str] = ()) -> list[Row]:
    """Return the non-blank rows below the first line that names all `required` columns.

    Column names are in lower case with underscores: `Not contoured` is `not_contoured`.
    """
    return parse_rows(delimited.read_sheets(path), path, required, optional)


def parse_rows(
    sheets: Sheets, path: Path, required: Collection[str], optional: Collection[str] = ()
) -> list[Row]:
    """Like `read_table`, for the `sheets` that were read from `path`."""
    headers = {
        name: header for name, text in sheets.items() if (header := _find_header(text, required))
    }
    if not headers:
        raise InputError(path, _describe_missing_columns(sheets, required))
    sheet = delimited.require_single_sheet(path, headers)
    header_line, separator, columns = headers[sheet]
    requested = {*required, *optional}
    for column in sorted(requested):
        if columns.count(column) > 1:
            raise InputError(path, f"row {header_line.number}: two columns are named {column}")

    delimited.check_row_count(path, sheets[sheet])
    lines = (line.text for line in delimited.iterate_lines(sheets[sheet], header_line.start))
    records = delimited.iterate_rows(path, lines, separator, header_line.number)
    rows = []
    for number, cells in itertools.islice(records, 1, None):
        pairs = zip(columns, cells, strict=False)
        row = Row(
            path, number, {key: unescape_cell(cell) for key, cell in pairs if key in requested}
        )
        # A workbook has no stray separators, so there extra cells are only comments.
        if any(cells[len(columns) :]) and not sheet:
            raise row.make_error(
                f"{len(cells)} cells under {len(columns)} columns; "
                f"put quotes around a cell that contains {separator!r}"
            )
        is_header = all(normalize_column_name(row.get_text(name)) == name for name in required)
        if any(cells[: len(columns)]) and not is_header:
            rows.append(row)
    return rows


def list_header_candidates(text: str) -> Iterator[HeaderCandidate]:
    """Yield each of the first lines of `text` as a header."""
    lines = delimited.iterate_lines(text[:_MAX_HEADER_OFFSET])
    for line in itertools.islice(lines, MAX_LINES_ABOVE_HEADER + 1):
        separator = delimited.detect_separator(line.text) or ","
        cells = delimited.split_cells(line.text, separator, keep_trailing=True)
        yield HeaderCandidate(line, separator, list(map(normalize_column_name, cells)))


def normalize_column_name(cell: str) -> str:
    folded = unicodedata.normalize("NFKC", unescape_cell(cell.strip())).casefold()
    return re.sub(r"[\s_-]+", "_", folded)


def _find_header(text: str, required: Collection[str]) -> HeaderCandidate | None:
    candidates = list_header_candidates(text)
    return next((header for header in candidates if set(required) <= set(header.columns)), None)


def _describe_missing_columns(sheets: Sheets, required: Collection[str]) -> str:
    candidates = [header for text in sheets.values() for header in list_header_candidates(text)]
    best = max(candidates, key=lambda header: len({*required} & {*header.columns}), default=None)
    cause = f"no header row names the column(s) {', '.join(required)}"
    if best is None or set(required).isdisjoint(best.columns):
        return cause
    missing = ", ".join(name for name in required if name not in best.columns)
    return f"{cause}: row {best.line.number} lacks {missing}"
