"""A compiled parser for rows of decimals with up to 15 digits, which most loggers write.

It takes about a quarter of Arrow's time, and parsing dominates feature extraction. A mantissa below
2⁵³ and a power of ten up to 22 are both exact as floats, so one division is correctly rounded.
"""

import functools
from collections.abc import Callable
from typing import Any

import numba
import numpy as np
from numpy.typing import NDArray

_NEWLINE, _RETURN, _SPACE, _QUOTE, _HASH, _PERCENT, _PLUS, _MINUS, _ZERO, _E = b'\n\r "#%+-0e'
_LOWER_CASE = 32
_POWERS = np.array([float(10**power) for power in range(23)])
_ONE = np.uint64(1)

_compile: Callable[[Callable[..., int]], Callable[..., int]] = numba.njit(
    cache=True, nogil=True, error_model="numpy"
)


def parse_short_decimals(
    body: bytes | memoryview, width: int, columns: tuple[int, ...], separator: str, mark: str
) -> NDArray[np.float64] | None:
    """Return (columns, rows), or None unless each line has `width` cells of short decimals."""
    # The loops stop at a newline, which keeps them within the text.
    text = np.frombuffer(body if body and body[-1] == _NEWLINE else bytes(body) + b"\n", np.uint8)
    values = np.empty((len(columns), min(_count_lines(text), len(text) // width)))
    slots = _get_slots(width, columns)
    return (
        values if _parse_rows(text, ord(separator), ord(mark), slots, values) == len(text) else None
    )


@functools.lru_cache(maxsize=64)
def _get_slots(width: int, columns: tuple[int, ...]) -> NDArray[np.int64]:
    """Return each cell's row in the result, or -1 for a cell that is not read."""
    slots = np.full(width, -1)
    slots[list(columns)] = range(len(columns))
    return slots


@_compile
def _count_lines(text: NDArray[np.uint8]) -> int:
    lines = np.uint32(0)
    for offset in range(len(text)):
        lines = np.uint32(lines + (text[offset] == _NEWLINE))
    return int(lines)


@_compile
def _parse_rows(text: Any, separator: int, mark: int, slots: Any, values: Any) -> int:
    """Return the number of bytes parsed, or -1. Unsigned offsets avoid a wraparound check."""
    offset = np.uint64(0)
    for row in range(values.shape[1]):
        for column in range(len(slots)):
            if column:
                if text[offset] != separator:
                    return -1
                offset += _ONE
            while text[offset] == _SPACE:
                offset += _ONE
            if slots[column] < 0:
                if text[offset] in (_QUOTE, _HASH, _PERCENT, _RETURN, _NEWLINE):
                    return -1
                while (
                    text[offset] != separator
                    and text[offset] != _NEWLINE
                    and text[offset] != _RETURN
                ):
                    offset += _ONE
                continue

            is_negative = text[offset] == _MINUS
            offset += np.uint64(is_negative | (text[offset] == _PLUS))
            first, mantissa, decimals = offset, 0, 0
            while np.uint8(text[offset] - _ZERO) < 10:
                mantissa = 10 * mantissa + (text[offset] - _ZERO)
                offset += _ONE
            length = np.int64(offset - first)
            if text[offset] == mark:
                first = offset = offset + _ONE
                while np.uint8(text[offset] - _ZERO) < 10:
                    mantissa = 10 * mantissa + (text[offset] - _ZERO)
                    offset += _ONE
                decimals = int(np.int64(offset - first))
            if not 0 < length + decimals <= 18 or mantissa >= 2**53:
                return -1
            value = float(mantissa)
            if text[offset] | _LOWER_CASE == _E:
                is_negative_power = text[offset + _ONE] == _MINUS
                first = offset = (
                    offset + _ONE + np.uint64(is_negative_power | (text[offset + _ONE] == _PLUS))
                )
                power = 0
                while np.uint8(text[offset] - _ZERO) < 10 and power < 100:
                    power = 10 * power + (text[offset] - _ZERO)
                    offset += _ONE
                decimals += power if is_negative_power else -power
                if offset == first or abs(decimals) >= len(_POWERS):
                    return -1
                if decimals < 0:
                    value, decimals = value * _POWERS[-decimals], 0
            sign = 1.0 - 2.0 * is_negative
            values[np.uint64(slots[column]), row] = sign * value / _POWERS[np.uint64(decimals)]
        while text[offset] == separator or text[offset] == _SPACE:
            offset += _ONE
        offset += np.uint64(text[offset] == _RETURN)
        if text[offset] != _NEWLINE:
            return -1
        offset += _ONE
    return int(np.int64(offset))
