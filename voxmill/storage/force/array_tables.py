"""A table of measurements that a library has already parsed into arrays."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True)
class ArrayTable:
    header: tuple[str, ...]
    columns: Sequence[NDArray[Any]]
    """One-dimensional. `read` pads the shorter ones with NaN."""
    titles: tuple[str, ...] = ()
    first_row: tuple[str, ...] = ()

    def has_clock_times(self, column: int) -> bool:
        return False

    def read(self, columns: tuple[int, ...], time_column: int | None) -> NDArray[np.float64]:
        selected = [self.columns[index] for index in columns]
        values = np.full((len(selected), max(map(len, selected))), np.nan)
        for row, column in zip(values, selected, strict=True):
            row[: len(column)] = column
        return values

    def get_row_number(self, index: int) -> int:
        return index + 1


def format_heading(name: str, unit: object) -> str:
    return f"{name} [{unit}]" if unit and not name.endswith(("]", ")")) else name
