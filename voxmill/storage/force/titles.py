"""Extracts units, counts per unit and the sample rate from the free text around a table."""

import functools
import math
import re
import unicodedata
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from voxmill.storage.force import units
from voxmill.storage.tables import cells


class TitleMetadata(NamedTuple):
    units: dict[str, list[str]]
    """By quantity, every distinct unit that is stated, whether or not it is a known one."""
    counts_per_unit: dict[str, float]
    """By quantity. NaN if the titles imply a scale, but not one unambiguous number."""
    rate_hz: float | None


def _join_alternatives(names: Iterable[str]) -> str:
    return f"(?:{'|'.join(sorted(names, key=len, reverse=True))})"


_MAX_LINE_LENGTH = 1000
_KEYS = {
    "force": r"forces?|loads?|f[xyz]",
    "torque": r"torques?|moments?|[tm][xyz]",
    "time": r"time ?stamps?|times?|t",
    "position": r"positions?|length|distance|displacement",
}
_KEY = "|".join(_KEYS.values())
_SEPARATOR = r"""\s*[:=,;\t|][\s:=,;|"']*"""
_NUMBER = r"\d(?:[\d.,']*\d)?(?:e[-+]?\d+)?"
_FORCE, _LENGTH = _join_alternatives(units.FORCES), _join_alternatives(units.LENGTHS)
_TIME, _IMPERIAL_FORCE = _join_alternatives(units.TIMES), _join_alternatives(units.IMPERIAL_FORCES)
_PRODUCT = r"[-*.\N{MIDDLE DOT}\N{DOT OPERATOR}]?"
# Between spaces and before another word, "in" is a preposition.
_NOT_PREPOSITION = r"(?!(?<![^\s])in +\w)"
_TORQUE = (
    rf"(?:{_FORCE}(?:{_PRODUCT}| ){_NOT_PREPOSITION}{_LENGTH}"
    rf"|{_join_alternatives(units.IMPERIAL_LENGTHS)}(?:{_PRODUCT}| ){_IMPERIAL_FORCE})"
)
# As in "F/T units: N/Nmm", where a slash joins two quantities or their units.
_JOINT_KEY = re.compile(r"\bf/t\b|\bforces? ?(?:/|-|&|and) ?(?:torque|moment)s?")
_JOINT_UNIT = re.compile(rf"\b({_FORCE})/(?={_TORQUE}\b)")
_UNIT = re.compile(
    rf"(?<![\w/]){_NOT_PREPOSITION}(?:(?P<torque>{_TORQUE})"
    rf"|(?P<force>{_FORCE})|(?P<time>{_TIME})|(?P<position>{_LENGTH})"
    r"|(?P<unsupported>counts?|volts?|m?v|k?g|imperial|english|customary))(?![\w/])"
)
# These are units wherever they occur. Shorter names, such as "Dan" or "FT", need context.
_DISTINCTIVE = re.compile(r"(?!dan$)[a-z].{2,}|kn|lb")
_DISTINCTIVE_TIME = re.compile(r"(milli|micro|nano)\w+|[mun]secs?")
_KEY_BEFORE_UNIT = re.compile(
    rf"\b({_KEY})(?:\W+(?:values?|data|is|are|given|measured|recorded|expressed|in))*\W+$"
)
_FILLER = re.compile(rf"\b(?:{_KEY}|units?|of|for|in|and|all|is|are|values?|data|raw|adc)\b")
_DECLARATION = re.compile(
    rf"\b(?:({_KEY}) ?units?|units? (?:of |for )?[(\[]?({_KEY})[)\]]?){_SEPARATOR}"
    rf"""((?:(?!\b(?:{_KEY}) ?units?\b)[^,;\t|"'])+)"""
)
_COUNTS = re.compile(
    rf"(?:counts? ?(?:per|/) ?(?:unit (?:of )?)?(?P<per>{_KEY}|[a-z][-a-z*.\N{{MIDDLE DOT}}]*)"
    rf"|(?P<of>{_KEY}) counts? ?(?:per|/) ?unit){_SEPARATOR}(?P<count>{_NUMBER})"
    rf"|(?P<leading>{_NUMBER}) counts? ?(?:per|/) ?(?P<unit>[a-z][-a-z*\N{{MIDDLE DOT}}]*)"
)
# These do not say whether values are to be multiplied or divided.
_SCALE = re.compile(
    r"\b(?:(?<!full[- ])scal(?:e|ing)(?: factor)?|conversion factor|(?:multiplied|divided) by"
    rf"|cfgcp[ft])(?:{_SEPARATOR}| +)({_NUMBER})"
)
_RATE = re.compile(
    r"\b(?:(?P<rate>sampl\w* ?(?:rate|freq\w*)|(?:data|scan|acquisition) rate|sampled at|fs"
    r"|^\W*rate)|sampl\w* ?(?:interval|period)|^\W*dt)"
    rf"(?: ?[(\[]?(?P<label>k?hz|{_TIME})[)\]]?)?(?:{_SEPARATOR}| +)"
    rf"(?P<value>{_NUMBER})\s*(?P<unit>[a-z/]*)"
)
_ATI_ABBREVIATIONS = {"f": "counts per force", "t": "counts per torque"}
_RATE_UNITS_HZ = {"": 1.0, "hz": 1.0, "khz": 1e3, "sps": 1.0, "s/s": 1.0, "ks/s": 1e3}


@functools.lru_cache(maxsize=64)
def parse_titles(lines: tuple[str, ...]) -> TitleMetadata:
    """A declaration such as `Force units: lbf` takes precedence over a mention elsewhere."""
    declared: dict[str, list[str]] = {}
    mentioned: dict[str, list[str]] = {}
    counts_per_unit: dict[str, float] = {}
    rates_hz: set[float | None] = set()
    has_scale = False
    for line in map(_normalize_line, lines):
        for match in _COUNTS.finditer(line):
            name = match["per"] or match["of"] or match["unit"]
            count = _parse_positive(match["count"] or match["leading"])
            for quantity in ("force", "torque"):
                is_unit = units.get_factor(quantity, name) is not None
                if is_unit:
                    declared.setdefault(quantity, []).append(name)
                if is_unit or name == "unit" or re.fullmatch(_KEYS[quantity], name):
                    is_consistent = counts_per_unit.get(quantity, count) == count
                    counts_per_unit[quantity] = count if is_consistent else math.nan
        has_scale |= any(_parse_positive(value) != 1 for value in _SCALE.findall(line))
        line = _COUNTS.sub(";", line)
        rates_hz |= set(map(_compute_rate_hz, _RATE.finditer(line)))
        for match in _DECLARATION.finditer(line := _RATE.sub(";", line)):
            quantity, value = _get_quantity(match[1] or match[2]), match[3].strip(" .[]()")
            leading = _UNIT.match(value) if units.get_factor(quantity, value) is None else None
            declared.setdefault(quantity, []).append(leading[0] if leading else value)
        for quantity, unit in _find_mentions(_DECLARATION.sub(";", line)):
            mentioned.setdefault(quantity, []).append(unit)
    if has_scale or counts_per_unit:
        # Counts for one quantity leave the other's scale open.
        counts_per_unit = dict.fromkeys(("force", "torque"), math.nan) | counts_per_unit
    distinct = {
        quantity: list({units.get_factor(quantity, unit) or unit: unit for unit in names}.values())
        for quantity, names in (mentioned | declared).items()
    }
    return TitleMetadata(distinct, counts_per_unit, rates_hz.pop() if len(rates_hz) == 1 else None)


def _normalize_line(line: str) -> str:
    spaced = re.sub(r"(?<=[a-z]{3})(?=[A-Z][a-z])|_", " ", line[:_MAX_LINE_LENGTH])
    folded = unicodedata.normalize("NFKC", spaced).casefold()
    folded = re.sub(r"(pound|ounce)s?[- ]force", r"\1", folded)
    folded = re.sub(r"\bcp([ft])\b", lambda match: _ATI_ABBREVIATIONS[match[1]], folded)
    folded = re.sub(r"\bu\.?s\.? (?=customary)", "", folded)
    folded = _JOINT_UNIT.sub(r"\1, ", _JOINT_KEY.sub("", folded))
    return folded.replace("\N{GREEK SMALL LETTER MU}", "u")


def _get_quantity(key: str) -> str:
    return next(quantity for quantity, pattern in _KEYS.items() if re.fullmatch(pattern, key))


def _find_mentions(line: str) -> Iterator[tuple[str, str]]:
    """Yield (quantity, unit), except for the unit of one value, as in `Range: 50 lbf`."""
    matches = [
        match
        for match in _UNIT.finditer(line)
        if not re.search(r"\d[ -]?$", line[: match.start()])
        and not re.match(rf"[)\]]?{_SEPARATOR}[-+\N{{PLUS-MINUS SIGN}}]?\d", line[match.end() :])
    ]
    is_unit_list = not re.search(r"\w", _FILLER.sub("", _UNIT.sub("", line)))
    names_load_unit = any(
        match.lastgroup in ("force", "torque") and _DISTINCTIVE.fullmatch(match[0])
        for match in matches
    )
    for match in matches:
        key = _KEY_BEFORE_UNIT.search(line[: match.start()])
        keyed = _get_quantity(key[1]) if key else None
        quantity = str(match.lastgroup)
        if quantity == "unsupported":
            if keyed or is_unit_list:
                yield keyed or "force", match[0]
        elif (
            quantity == keyed
            or is_unit_list
            or (names_load_unit and quantity in ("force", "torque"))
            or _DISTINCTIVE_TIME.fullmatch(match[0])
        ):
            yield quantity, match[0]


def _compute_rate_hz(match: re.Match[str]) -> float | None:
    value, unit = _parse_positive(match["value"]), match["unit"] or match["label"] or ""
    if match["rate"]:
        rate_hz = value * _RATE_UNITS_HZ.get(unit, math.nan)
    else:
        rate_hz = 1 / (value * units.TIMES.get(unit, math.nan))
    return rate_hz if math.isfinite(rate_hz) else None


def _parse_positive(text: str) -> float:
    """Return NaN unless `text` is one positive number. `1,000` could be 1 or 1000."""
    try:
        value = cells.parse_number(text, cells.detect_decimal_mark([text, "0"]))
    except ValueError:
        return math.nan
    return value if 0 < value < math.inf else math.nan
