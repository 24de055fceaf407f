"""What the readers of label tracks share: intervals, tiers and the parsing of times."""

import math
import re
import unicodedata
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from voxmill.errors import InputError
from voxmill.storage.tables import cells

_TIME = re.compile(r"(-?)((?:\d+:){0,2})([\d.,].*)")


class Interval(NamedTuple):
    start_s: float
    end_s: float
    label: str
    row: int = 0


Tiers = dict[str, list[Interval]]
"""Intervals by tier name. A format without tiers has one, whose name is empty."""


def normalize_label(text: str) -> str:
    return unicodedata.normalize("NFC", " ".join(text.split()))


def infer_decimal_mark(path: Path, times: Iterable[str], may_group_by_point: bool = False) -> str:
    try:
        return cells.detect_decimal_mark(
            (cell.rpartition(":")[2] for cell in times), may_group_by_point
        )
    except ValueError as error:
        raise InputError(path, str(error)) from None


def parse_time(path: Path, row: int, cell: str, mark: str) -> float:
    """Parse a number, `m:ss` or `h:mm:ss`."""
    with suppress(ValueError):
        if parts := _TIME.fullmatch(cell):
            sign, hours_and_minutes, seconds = parts.groups()
            # A row that was added manually may have the other decimal mark.
            cell_mark = cells.detect_decimal_mark([seconds, f"0{mark}0"])
            fields = [
                cells.parse_number(seconds, cell_mark),
                *map(float, hours_and_minutes.split(":")[-2::-1]),
            ]
            time = sum(value * 60**power for power, value in enumerate(fields))
            if math.isfinite(time):
                return -time if sign else time
    raise InputError(
        path, f"row {row}: expected start, end and label, with times in s; got {cell[:40]!r}"
    )
