"""The one reader of delimited text: sheets, lines, separators, cells and rows.

`reader` selects named text columns from its rows, and `numeric` converts columns to arrays.
"""

import csv
import functools
import itertools
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from voxmill.errors import InputError
from voxmill.storage.tables import workbooks
from voxmill.storage.text_files import decode_text, read_bytes

MAX_LINES_ABOVE_HEADER = 100
MAX_ROW_COUNT = 2**20

# In order of preference. The comma is last, since it is also a decimal mark.
_SEPARATORS = "\t;|,"
_MAX_SNIFFED_LENGTH = 2**14
_LINE = re.compile(r"[^\r\n]+(?:\r\n?|\n|$)|\r\n?|\n")
# Between spaces, a cell may still be quoted, have a unit in brackets, or be "elapsed time".
_SPACE_SEPARATED_CELL = re.compile(r'"[^"]*"|(?i:elapsed +)?[^\s\[(]+(?: *[\[(][^\])]*[\])])?|\S+')

Sheets = Mapping[str, str]
"""The text of each sheet by name. A text file is one sheet whose name is empty."""


class Line(NamedTuple):
    number: int
    """Counted from 1."""
    text: str
    """Without the line terminator."""
    start: int
    end: int
    """The offset of the next line in the sheet."""


def parse_sheets(content: bytes, path: object) -> Sheets:
    if workbooks.is_workbook(content):
        return workbooks.read_sheets(content, path)
    return {"": decode_text(content, path)}


def read_sheets(path: str | Path) -> Sheets:
    return parse_sheets(read_bytes(path), path)


def require_single_sheet(path: object, names: Collection[str]) -> str:
    """Return the only element of `names`, which are the sheets that have the requested content."""
    if len(names) > 1:
        raise InputError(
            path,
            f"the sheets {', '.join(map(repr, names))} each have a matching table: hide all but "
            "one, or save it as a separate file",
        )
    return next(iter(names))


def check_row_count(path: object, text: str) -> None:
    if max(text.count("\n"), text.count("\r")) > MAX_ROW_COUNT:
        raise InputError(path, f"has more than {MAX_ROW_COUNT:,} rows, the limit")


def iterate_lines(text: str, offset: int = 0, first_number: int = 1) -> Iterator[Line]:
    """Yield the lines of `text` from `offset` on, which may end in LF, CR or both."""
    for number, match in enumerate(_LINE.finditer(text, offset), first_number):
        yield Line(number, match[0].rstrip("\r\n"), match.start(), match.end())


def split_lines(path: object, text: str) -> list[str]:
    check_row_count(path, text)
    return [line.text for line in iterate_lines(text)]


@functools.lru_cache(maxsize=64)
def detect_separator(line: str) -> str | None:
    """Return the separator of one line, or None if only spaces could separate its cells.

    Lines are examined singly, since titles above the header would mislead the sniffer.
    """
    if not any(separator in line for separator in _SEPARATORS):
        return None
    sniffer = csv.Sniffer()
    sniffer.preferred = list(_SEPARATORS)
    try:
        return sniffer.sniff(line[:_MAX_SNIFFED_LENGTH], _SEPARATORS).delimiter
    except csv.Error:
        return None


def split_cells(line: str, separator: str | None, keep_trailing: bool = False) -> list[str]:
    """Return the stripped cells of one line. A `separator` of None stands for any whitespace.

    Empty cells at the end are dropped, unless `keep_trailing` is set.
    """
    try:
        cells = next(_tokenize_lines([line], separator), [])
    except csv.Error:
        return [line]
    while cells and not cells[-1] and not keep_trailing:
        cells.pop()
    return cells


def iterate_rows(
    path: object, lines: Iterable[str], separator: str | None, first_number: int
) -> Iterator[tuple[int, list[str]]]:
    """Yield the number and the stripped cells of each row. A quoted cell may span lines.

    An empty line counts as a row, as it does in a spreadsheet, but is not yielded.
    """
    is_exhausted = False

    def terminate_lines() -> Iterator[str]:
        nonlocal is_exhausted
        yield from (f"{line}\n" for line in lines)
        is_exhausted = True

    rows = _tokenize_lines(terminate_lines(), separator)
    for number in itertools.count(first_number):
        try:
            cells = next(rows, None)
        except csv.Error as error:
            raise InputError(path, f"row {number}: {error}") from None
        if cells is None:
            return
        # Only an unclosed quote makes the tokenizer read past the last line of a row.
        if is_exhausted:
            raise InputError(path, f"row {number}: a closing quote is missing")
        if cells:
            yield number, cells


def _tokenize_lines(lines: Iterable[str], separator: str | None) -> Iterator[list[str]]:
    if separator is None:
        return ([cell.strip('"') for cell in _SPACE_SEPARATED_CELL.findall(line)] for line in lines)
    records = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    return ([cell.strip() for cell in record] for record in records)
