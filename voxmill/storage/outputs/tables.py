"""Writes a table to Parquet or CSV in bounded memory. Every CSV output is encoded here."""

from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from voxmill.storage.outputs.ownership import write_output
from voxmill.storage.tables.cells import escape_formula

type Chunk = Mapping[str, Any]
"""Consecutive rows, as equal-length columns by name."""

# Each column of a Parquet row group has a fixed cost, both to write and to read.
_CELLS_PER_ROW_GROUP = 1 << 21
_MAX_BUFFERED_TABLES = 64


def write_table(path: Path, chunks: Iterable[Chunk]) -> None:
    """Write one or more chunks with the same columns, as CSV if `path` ends in .csv."""
    write_arrow_tables(path, convert_chunks(chunks, is_csv=path.suffix == ".csv"))


def convert_chunks(chunks: Iterable[Chunk], is_csv: bool) -> Iterator[Any]:
    """Return an Arrow table for each chunk, with formulas escaped if `is_csv`."""
    import pyarrow

    tables = map(pyarrow.table, chunks)
    return map(_escape_formulas, tables) if is_csv else tables


def write_arrow_tables(path: Path, tables: Iterable[Any]) -> None:
    """Write the rows of `tables`. The file's bytes do not depend on how the rows are divided."""
    import pyarrow
    from pyarrow import csv, parquet

    groups = split_into_row_groups(tables)
    first = next(groups)
    with write_output(path) as temporary_path:
        if path.suffix == ".csv":
            writer = csv.CSVWriter(temporary_path, first.schema)
        else:
            # Dictionaries and statistics cost more than they save on columns of measurements.
            names = [
                field.name for field in first.schema if not pyarrow.types.is_floating(field.type)
            ]
            writer = parquet.ParquetWriter(
                temporary_path, first.schema, use_dictionary=names, write_statistics=names
            )
        # Other workers are idle by now, so a group is encoded while the next is read.
        with writer, ThreadPoolExecutor(1) as encoder:
            pending_write = encoder.submit(writer.write_table, first)
            for group in groups:
                pending_write.result()
                pending_write = encoder.submit(writer.write_table, group)
            pending_write.result()


def split_into_row_groups(tables: Iterable[Any]) -> Iterator[Any]:
    """Yield contiguous tables of a fixed row count, and then the remaining rows."""
    import pyarrow

    buffered, row_count = [], 0
    for table in tables:
        group_size = max(1, _CELLS_PER_ROW_GROUP // table.num_columns)
        buffered.append(table)
        row_count += table.num_rows
        # A full last group stays buffered, so that only a table without rows has an empty group.
        while row_count > group_size:
            rows = pyarrow.concat_tables(buffered)
            yield rows.slice(0, group_size).combine_chunks()
            buffered, row_count = [rows.slice(group_size)], row_count - group_size
        if len(buffered) > _MAX_BUFFERED_TABLES:
            # In a table of few rows, the arrays' headers take more memory than their values.
            buffered = [pyarrow.concat_tables(buffered).combine_chunks()]
    if buffered:
        yield pyarrow.concat_tables(buffered).combine_chunks()


def _escape_formulas(table: Any) -> Any:
    """Names of cases, classes and files are users' text, and must not be run as formulas."""
    import pyarrow

    columns = []
    for column in table.columns:
        if pyarrow.types.is_string(column.type):
            encoded = column.combine_chunks().dictionary_encode()
            texts = [escape_formula(text) for text in encoded.dictionary.to_pylist()]
            column = pyarrow.array(texts, column.type).take(encoded.indices)
        columns.append(column)
    return pyarrow.table(columns, names=list(map(escape_formula, table.column_names)))
