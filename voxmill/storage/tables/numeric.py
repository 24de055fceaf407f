"""Finds the header of a table of measurements in delimited text, and reads columns as arrays."""

import functools
import itertools
import re
from collections.abc import Callable, Iterator
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from voxmill.errors import InputError
from voxmill.storage.tables import cells, delimited
from voxmill.storage.tables.delimited import MAX_LINES_ABOVE_HEADER, Line, Sheets, iterate_lines

Header = tuple[str, ...]

_COMMENT_MARKS = ("#", "%")
_STARTS_WITH_NUMBER = re.compile(r'\s*"?[-+.]*\d')
_COMMENT = re.compile(r"\s*[#%](?!N/A|NV\b|[A-Z][A-Z/0]+[!?])")
# Commas between digits, among spaces, are decimal marks.
_SPACE_SEPARATED_NUMBERS = re.compile(r"( *[-+]?\d+(,\d+)?([eE][-+]?\d+)?(?= |$))+ *")
# These commas cannot be thousands separators.
_DECIMAL_COMMA = re.compile(r"(?<!\d)0,\d|\d,(?:\d\d?(?!\d)|\d{4})")
# These cannot occur where points separate thousands.
_UNGROUPED = re.compile(r"(?<!\d)0\.\d|\.\d\d?(?!\d)|\d{4}")
_SAMPLE_LENGTH = 4096
_MAX_FOOTER_LENGTH = 1024
# This many consecutive lines of numbers end the search for a header.
_DATA_LINE_COUNT = 3


class NumericTable(Protocol):
    @property
    def header(self) -> Header:
        """The column names, which are empty strings if the file has none."""

    @property
    def titles(self) -> tuple[str, ...]:
        """The lines of text around the table, which may state units and the sample rate."""

    @property
    def first_row(self) -> tuple[str, ...]:
        """The cells of the first row as text. Empty if the format has no text cells."""

    def has_clock_times(self, column: int) -> bool:
        """Whether `read` parses this column from text such as 14:05:09 to seconds."""

    def read(self, columns: tuple[int, ...], time_column: int | None) -> NDArray[np.float64]:
        """Return (columns, rows), with NaN for a missing value. `time_column` may hold times."""

    def get_row_number(self, index: int) -> int:
        """Return the row number in the file, from 1, of the row that `read` gave at `index`."""


class TextTable(NamedTuple):
    path: str
    header: Header
    separator: str | None
    """None for whitespace."""
    text: str
    """The whole sheet."""
    body_offset: int
    first_row_number: int
    titles: tuple[str, ...] = ()
    decimal_mark: str | None = None
    """Inferred from the cells if None."""
    may_group_by_point: bool = False
    """Whether `1.162` could be an integer, as German spreadsheets export it."""

    @property
    def first_row(self) -> tuple[str, ...]:
        return tuple(next(self._iterate_rows(), (0, []))[1])

    @property
    def _sample(self) -> str:
        return self.text[self.body_offset : self.body_offset + _SAMPLE_LENGTH]

    def has_clock_times(self, column: int) -> bool:
        return ":" in self._sample and ":" in "".join(self.first_row[column : column + 1])

    def read(self, columns: tuple[int, ...], time_column: int | None) -> NDArray[np.float64]:
        from voxmill.storage.tables.bulk_parsing import parse_regular_rows

        sample = self._sample
        has_commas = self.separator != "," and _DECIMAL_COMMA.search(sample)
        if self.may_group_by_point and not has_commas and not _UNGROUPED.search(sample):
            return self._parse_cells(columns, time_column)
        values = parse_regular_rows(
            memoryview(self.text.encode())[len(self.text[: self.body_offset].encode()) :],
            len(self.header),
            columns,
            self.separator or " ",
            self.decimal_mark or ("," if has_commas else "."),
            time_column if ":" in sample else None,
        )
        return self._parse_cells(columns, time_column) if values is None else values

    def get_row_number(self, index: int) -> int:
        return next(itertools.islice(self._iterate_rows(), index, None))[0]

    def _parse_cells(
        self, columns: tuple[int, ...], time_column: int | None
    ) -> NDArray[np.float64]:
        """Parse irregular rows cell by cell, and name the row of an invalid value."""
        width = len(self.header)
        row_numbers = []
        column_texts: list[list[str]] = [[] for _ in columns]
        for number, row in self._iterate_rows():
            if any(row[width:]) or (any(row) and len(row) < width):
                raise InputError(self.path, f"row {number}: {len(row)} cells for {width} columns")
            row_numbers.append(number)
            for column, texts in zip(columns, column_texts, strict=True):
                texts.append(row[column] if column < len(row) else "")
        all_texts = itertools.chain.from_iterable(zip(*column_texts, strict=True))
        try:
            mark = self.decimal_mark or cells.detect_decimal_mark(
                all_texts, self.may_group_by_point
            )
        except ValueError as error:
            raise InputError(self.path, f"{error}, or give --decimal-mark") from None
        values = np.empty((len(columns), len(row_numbers)))
        for column, texts, output in zip(columns, column_texts, values, strict=True):
            numbers = (cells.parse_measurement(text, mark) for text in texts)
            parsed = cells.parse_timestamps(texts, mark) if column == time_column else numbers
            for index, number in enumerate(row_numbers):
                try:
                    output[index] = next(parsed)
                except ValueError:
                    name = self.header[column] or f"column {column + 1}"
                    cause = f"row {number}: {texts[index][:40]!r} under {name} is not a number"
                    if cells.is_number(texts[index]):
                        cause += f" with the decimal mark {mark!r} of the other cells"
                    raise InputError(self.path, cause) from None
        return values

    def _iterate_rows(self) -> Iterator[tuple[int, list[str]]]:
        """Yield numbered rows, without comments, blank lines, repeated headers and the footer."""
        first_line = next(filter(None, self._iterate_data_lines()), "")
        # A header in a comment may have another separator than the data.
        separator = self.separator
        if separator is None or separator not in first_line:
            is_space_separated = len(delimited.split_cells(first_line, None)) == len(self.header)
            separator = None if is_space_separated else _split_header(first_line)[0]
        lines = self._iterate_data_lines()
        pending = []
        for number, row in delimited.iterate_rows(
            self.path, lines, separator, self.first_row_number
        ):
            if any(row) and row[: len(self.header)] == [*self.header]:
                continue
            pending.append((number, row))
            # Rows without a number are a footer, unless a row with numbers follows.
            if any(cell[:1].isdigit() or cells.is_number(cell) for cell in row):
                yield from pending
                pending.clear()

    def _iterate_data_lines(self) -> Iterator[str]:
        """Yield each line of the body, or an empty string for a comment or padding."""
        for line in iterate_lines(self.text, self.body_offset):
            yield line.text if line.text.strip(" \0") and not _COMMENT.match(line.text) else ""


def find_numeric_table(
    path: str, sheets: Sheets, is_header: Callable[[Header], bool], decimal_mark: str | None = None
) -> TextTable:
    """Return the table below the first line that `is_header`, or else the first numeric lines."""
    tables = {
        name: table
        for name, text in sheets.items()
        if (table := _find_table(path, text, is_header))
    }
    if not tables:
        raise InputError(path, "contains no table of numbers")
    with_header = [name for name, table in tables.items() if is_header(table.header)]
    sheet = delimited.require_single_sheet(path, with_header or tables)
    table = tables[sheet]
    # A workbook may describe its data on another sheet.
    other_sheets = (text for name, text in sheets.items() if name not in tables)
    descriptions = (line for text in other_sheets for line in text[:_SAMPLE_LENGTH].splitlines())
    return table._replace(
        titles=(*table.titles, *_find_comments_and_footer(table), *descriptions),
        decimal_mark=decimal_mark,
        may_group_by_point=not (sheet or decimal_mark or table.separator in (",", None)),
    )


def _find_comments_and_footer(table: TextTable) -> Iterator[str]:
    """Yield the comments directly below the header, and then the footer."""
    leading = (line.text for line in iterate_lines(table.text, table.body_offset))
    comments = itertools.takewhile(lambda line: _COMMENT.match(line) or not line.strip(), leading)
    tail = table.text[max(table.body_offset, len(table.text) - _MAX_FOOTER_LENGTH) :]
    trailing = reversed(tail.splitlines()[1:])
    footer = itertools.takewhile(lambda line: not _STARTS_WITH_NUMBER.match(line), trailing)
    for line in itertools.islice(itertools.chain(comments, footer), MAX_LINES_ABOVE_HEADER):
        yield line.strip()


def _find_table(path: str, text: str, is_header: Callable[[Header], bool]) -> TextTable | None:
    last_text_row: Header = ()
    candidates: list[TextTable] = []
    titles: list[str] = []
    for line in itertools.islice(iterate_lines(text), MAX_LINES_ABOVE_HEADER + _DATA_LINE_COUNT):
        separator, row = _split_header(line.text)
        if is_header(row) and not _is_comment_above_header(text, line, is_header):
            header, last = _merge_unit_row(text, line, row)
            return TextTable(path, header, separator, text, last.end, last.number + 1, (*titles,))
        value_count = sum(bool(cell) and _is_value(cell) for cell in row)
        if value_count >= max(3, len(row) / 2):
            header = last_text_row if len(last_text_row) == len(row) else ("",) * len(row)
            table = TextTable(path, header, separator, text, line.start, line.number, (*titles,))
            candidates.append(table)
            if len(candidates) == _DATA_LINE_COUNT:
                break
        elif any(row):
            last_text_row, candidates = row, []
        titles.append(line.text.strip())
    return candidates[0] if candidates else None


def _is_comment_above_header(text: str, line: Line, is_header: Callable[[Header], bool]) -> bool:
    """Whether `line` is a comment that only mentions columns, with the real header below it."""
    if not line.text.startswith(_COMMENT_MARKS):
        return False
    for below in itertools.islice(iterate_lines(text, line.end), MAX_LINES_ABOVE_HEADER):
        if _STARTS_WITH_NUMBER.match(below.text):
            break
        if below.text.strip() and not below.text.startswith(_COMMENT_MARKS):
            return is_header(_split_header(below.text)[1])
    return False


def _merge_unit_row(text: str, header_line: Line, header: Header) -> tuple[Header, Line]:
    """Return `header` with the units of a row below it, if any, and the header's last line."""
    line = next(iterate_lines(text, header_line.end, header_line.number + 1), None)
    # A unit's only digits are exponents.
    if line is None or re.search(r"(?<![a-zA-Z^])\d", line.text):
        return header, header_line
    # Columns at the end may have no unit.
    units = tuple(
        delimited.split_cells(
            _strip_comment_marks(line.text), _split_header(line.text)[0], keep_trailing=True
        )
    )
    units = units if any(units[len(header) :]) else units[: len(header)]
    if len(units) != len(header) or units == header or all(map(_is_value, units)):
        return header, header_line
    merged = tuple(
        name if name.endswith(("]", ")")) else f"{name} [{unit.strip('[]()')}]"
        for name, unit in zip(header, units, strict=True)
    )
    return merged, line


@functools.lru_cache(maxsize=64)
def _split_header(line: str) -> tuple[str | None, Header]:
    """Return the separator and the cells of a line that may be a header, even in a comment."""
    line = _strip_comment_marks(line)
    is_space_separated = " " in line and _SPACE_SEPARATED_NUMBERS.fullmatch(line)
    separator = None if is_space_separated else delimited.detect_separator(line)
    return separator, tuple(delimited.split_cells(line, separator))


def _strip_comment_marks(line: str) -> str:
    return line.lstrip("".join(_COMMENT_MARKS) + " ")


def _is_value(cell: str) -> bool:
    return cells.is_missing(cell) or cells.is_number(cell)
