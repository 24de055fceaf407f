"""Parses regular rows of numbers in one pass, with Arrow or the compiled decimal parser."""

import functools
import re
from typing import Any

import numpy as np
import pyarrow
import pyarrow.csv
from numpy.typing import NDArray

from voxmill.storage.tables.cells import parse_timestamps
from voxmill.storage.tables.short_decimals import parse_short_decimals

_COMMENT_LINE = re.compile(rb"(?:^|\n)[#%]")


def parse_regular_rows(
    body: bytes | memoryview,
    width: int,
    columns: tuple[int, ...],
    separator: str,
    decimal_mark: str,
    time_column: int | None = None,
) -> NDArray[np.float64] | None:
    """Return (columns, rows), or None unless every line has `width` cells and all values parse.

    `time_column` is one of `columns` that may hold times such as 14:05:09.
    """
    values = parse_short_decimals(body, width, columns, separator, decimal_mark)
    if values is not None:
        return values
    body = bytes(body)
    # Arrow has no comment syntax, and fails on a comment mark only in a column that it converts.
    if 0 not in columns and (b"#" in body or b"%" in body) and _COMMENT_LINE.search(body):
        return None
    # Arrow would take all rows after an unclosed quote for one cell.
    if b'"' in body and body.count(b'"') % 2:
        return None
    first_line = body[: body.find(b"\n")].rstrip(b"\r")
    has_trailing_separator = first_line.endswith(separator.encode())
    padding = has_trailing_separator and first_line.count(separator.encode()) == width
    options = _build_arrow_options(width, columns, separator, decimal_mark, time_column, padding)
    try:
        table = pyarrow.csv.read_csv(pyarrow.py_buffer(body), *options).select(range(len(columns)))
        if time_column is not None:
            texts = map(str.strip, table.column(str(time_column)).to_pylist())
            seconds = np.fromiter(parse_timestamps(texts, decimal_mark), np.float64)
            table = table.set_column(columns.index(time_column), "time", [seconds])
        (batch,) = table.combine_chunks().to_batches()
    except ValueError:
        return None
    values = np.asarray(batch.to_tensor(null_to_nan=True, row_major=False)).T
    # A last row without values is a footer.
    return None if np.isnan(values[:, -1]).all() else values


@functools.lru_cache(maxsize=64)
def _build_arrow_options(
    width: int,
    columns: tuple[int, ...],
    separator: str,
    decimal_mark: str,
    time_column: int | None,
    has_empty_last_column: bool,
) -> tuple[Any, ...]:
    types = {
        str(column): pyarrow.string() if column == time_column else pyarrow.float64()
        for column in columns
    }
    if has_empty_last_column:
        types[str(width)] = pyarrow.null()
    names = list(map(str, range(width + has_empty_last_column)))
    return (
        pyarrow.csv.ReadOptions(use_threads=False, column_names=names),
        pyarrow.csv.ParseOptions(delimiter=separator),
        pyarrow.csv.ConvertOptions(
            column_types=types,
            include_columns=list(types),
            decimal_point=decimal_mark,
            # Between spaces, an empty cell is only a second space.
            null_values=[] if separator == " " else [""],
        ),
    )
