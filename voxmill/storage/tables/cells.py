"""Parses cells: numbers in any locale, timestamps, and spreadsheet errors and formulas."""

import math
import re
import unicodedata
from collections.abc import Iterable, Iterator
from datetime import UTC, datetime

_MISSING_VALUES = ("", "na", "n/a", "nan", "null", "none", "-")
_SPREADSHEET_ERROR = re.compile(r"#N/A|#NV|#[A-Z][A-Z/0]+[!?]", re.IGNORECASE)
_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?|[-+]?(?i:inf|infinity|nan)")
_GROUPED = r"[-+]?[1-9]\d{{0,2}}(?:[{}]\d{{3}})+"
_GROUPED_BY = {mark: re.compile(_GROUPED.format(mark)) for mark in ".,"}
_INTEGER_PART = {
    mark: re.compile(_GROUPED.format(f"{other} '\N{RIGHT SINGLE QUOTATION MARK}"))
    for mark, other in (".,", ",.")
}
# 14:05:09:12 has hundredths or frames at its end, and is not 05:09:12 on the 14th.
_TIME_OF_DAY = re.compile(
    r"(?!(?:.*\s)?\d?\d(?::\d\d){3})(.*?)\b(\d?\d):(\d\d):(\d\d(?:[.,]\d+)?)\s?([AP]M)?"
    # Java's Date.toString ends with the time zone and the year.
    r"(?: [A-Z]+(?:[-+][\d:]+)? \d{4})?",
    re.IGNORECASE,
)
_DAY_S = 86_400
# A spreadsheet that expects semicolons starts a new cell at one, whatever the quotes.
_FORMULA = re.compile(r"(^|;)('*(?:[\t\r]|\s*[-+=@]))")
_ESCAPED_FORMULA = re.compile(r"(^|;)'(?='*(?:[\t\r]|\s*[-+=@]))")
_TEXT_FORMULA = re.compile(r'="([^"]*)"')


def is_spreadsheet_error(cell: str) -> bool:
    return bool(_SPREADSHEET_ERROR.fullmatch(cell))


def is_missing(cell: str) -> bool:
    return cell.lower() in _MISSING_VALUES or cell.upper() in ("#N/A", "#NV")


def detect_decimal_mark(cells: Iterable[str], may_group_by_point: bool = False) -> str:
    """Return the decimal mark of `cells`. A ValueError names a cell that is ambiguous.

    `1,162` among integers is ambiguous, and with `may_group_by_point` so is `1.162`.
    """
    ambiguous_cells: dict[str, str] = {}
    has_integer = False
    for cell in map(_normalize_characters, cells):
        last = max(cell.rfind("."), cell.rfind(","))
        if last < 0:
            if (digits := cell.lstrip("-+")).isdecimal():
                has_integer = True
                may_group_by_point &= len(digits) <= 3
        elif not _GROUPED_BY[cell[last]].fullmatch(cell):
            if is_number(cell):
                return cell[last]
        elif cell.count(cell[last]) > 1:
            return ",."[cell[last] == ","]
        else:
            ambiguous_cells.setdefault(cell[last], cell)
    mark = "," if "," in ambiguous_cells else "."
    is_groupable = mark == "," or may_group_by_point
    if len(ambiguous_cells) > 1 or (ambiguous_cells and has_integer and is_groupable):
        raise ValueError(
            f"the {'comma' if mark == ',' else 'point'} in {ambiguous_cells[mark]} could mark "
            "decimals or thousands: save it without thousands separators"
        )
    return mark


def parse_number(cell: str, mark: str = ".") -> float:
    """Parse a number with the decimal mark `mark` and any other thousands separator."""
    integer_part, point, decimals = _normalize_characters(cell).partition(mark)
    if _INTEGER_PART[mark].fullmatch(integer_part):
        integer_part = re.sub(r"[^-+\d]", "", integer_part)
    text = f"{integer_part}.{decimals}" if point else integer_part
    if "." in integer_part or not _NUMBER.fullmatch(text):
        raise ValueError(f"{cell!r} is not a number")
    return float(text)


def parse_measurement(cell: str, mark: str = ".") -> float:
    """Like `parse_number`, but return NaN for a missing value or a spreadsheet error."""
    if mark == "." and _NUMBER.fullmatch(cell):
        return float(cell)
    return math.nan if is_missing(cell) or is_spreadsheet_error(cell) else parse_number(cell, mark)


def is_number(cell: str) -> bool:
    for mark in ".,":
        try:
            parse_number(cell, mark)
        except ValueError:
            continue
        return True
    return False


def parse_timestamps(cells: Iterable[str], mark: str = ".") -> Iterator[float]:
    """Yield seconds for numbers, ISO 8601, or a time of day after a date in any format.

    Only differences matter, so such a date is not parsed: each new one adds a day.
    """
    days: dict[str, int] = {}
    for cell in cells:
        if ":" not in cell:
            yield parse_measurement(cell, mark)
        elif re.match(r"\d{4}-\d\d-\d\d[T ]\d\d", cell):
            timestamp = datetime.fromisoformat(cell)
            yield timestamp.replace(tzinfo=timestamp.tzinfo or UTC).timestamp()
        # Two fields would be ambiguous, so hours, minutes and seconds are all required.
        elif parts := _TIME_OF_DAY.fullmatch(cell.removesuffix("Z")):
            date, hour, minute, second, meridiem = parts.groups()
            hours = int(hour) % 12 + 12 * (meridiem.upper() == "PM") if meridiem else int(hour)
            midnight_s = _DAY_S * days.setdefault(date, len(days))
            yield midnight_s + 3600 * hours + 60 * int(minute) + float(second.replace(",", "."))
        else:
            raise ValueError(f"{cell!r} is not a time")


def escape_formula(text: str) -> str:
    """Insert an apostrophe before text that a spreadsheet would evaluate. Numbers are kept."""
    return text if _NUMBER.fullmatch(text) else _FORMULA.sub(r"\1'\2", text)


def unescape_cell(cell: str) -> str:
    """Reverse `escape_formula`, and the `="007"` with which exports preserve leading zeros."""
    if match := _TEXT_FORMULA.fullmatch(cell):
        return match[1]
    return _ESCAPED_FORMULA.sub(r"\1", cell) if "'" in cell else cell


def _normalize_characters(cell: str) -> str:
    if cell.isascii():
        return cell
    return unicodedata.normalize("NFKC", cell).replace("\N{MINUS SIGN}", "-")
