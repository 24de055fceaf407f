"""A table of measurements in Parquet. Only the requested columns are decompressed."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import pyarrow
from numpy.typing import NDArray
from pyarrow import parquet

from voxmill.errors import InputError
from voxmill.storage.tables.cells import parse_timestamps

MAX_ROW_COUNT = 2**23
MAX_UNPACKED_BYTES = 2**30


class ParquetTable:
    first_row: tuple[str, ...] = ()

    def __init__(self, path: str, content: bytes) -> None:
        self.path = path
        with self._translate_errors():
            self._file = parquet.ParquetFile(pyarrow.BufferReader(content))
            self._fields = list(self._file.schema_arrow)
            self.header = tuple(map(_format_heading, self._fields))
            self.titles = tuple(
                b": ".join(item).decode(errors="replace")
                for item in (self._file.schema_arrow.metadata or {}).items()
                if item[0] != b"pandas"
            )

    def has_clock_times(self, column: int) -> bool:
        field = self._fields[column]
        if not str(field.type).endswith("string"):
            return False
        with self._translate_errors():
            return ":" in str(next(self._file.iter_batches(1, columns=[field.name]))[0][0])

    def read(self, columns: tuple[int, ...], time_column: int | None) -> NDArray[np.float64]:
        names = [self._fields[column].name for column in columns]
        with self._translate_errors():
            self._check_size(set(names))
            table = self._file.read(names, use_threads=False)
        values = np.empty((len(columns), len(table)))
        for column, name, output in zip(columns, names, values, strict=True):
            try:
                cells = table.column(name)
                if column == time_column and str(cells.type).endswith("string"):
                    output[:] = list(parse_timestamps(cell or "" for cell in cells.to_pylist()))
                    continue
                cells = cells.cast("int64") if hasattr(cells.type, "unit") else cells
                output[:] = cells.cast("float64", safe=False).to_numpy()
            except (pyarrow.ArrowException, ValueError, KeyError):
                raise InputError(self.path, f"{name} is not one column of numbers") from None
        return values

    def get_row_number(self, index: int) -> int:
        return index + 1

    def _check_size(self, names: set[str]) -> None:
        metadata = self._file.metadata
        groups = [metadata.row_group(index) for index in range(metadata.num_row_groups)]
        chunks = [group.column(index) for group in groups for index in range(group.num_columns)]
        requested = [c for c in chunks if c.path_in_schema in names or "." in c.path_in_schema]
        if sum(group.num_rows for group in groups) > MAX_ROW_COUNT:
            raise InputError(self.path, f"has more than {MAX_ROW_COUNT:,} rows, the limit")
        # Run-length encoding makes even the uncompressed size too small.
        sizes = (max(chunk.total_uncompressed_size, 8 * chunk.num_values) for chunk in requested)
        if sum(sizes) > MAX_UNPACKED_BYTES:
            raise InputError(
                self.path, f"unpacks to more than {MAX_UNPACKED_BYTES:,} bytes, the limit"
            )

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except (pyarrow.ArrowException, OSError, ValueError) as error:
            raise InputError(self.path, f"a damaged Parquet file: {error}") from None


def _format_heading(field: pyarrow.Field) -> str:
    metadata = field.metadata or {}
    stated_unit = metadata.get(b"unit") or metadata.get(b"units") or b""
    unit = getattr(field.type, "unit", stated_unit.decode(errors="replace"))
    return f"{field.name} [{unit}]" if unit else str(field.name)
