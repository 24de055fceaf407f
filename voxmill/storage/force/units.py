"""Unit names, and their factors to s, N, N·m and m."""

import functools
import math
import re
from typing import NamedTuple

from voxmill.errors import ParameterError

_POUND_FORCE_N = 4.4482216152605
LENGTHS = {
    **{"m": 1.0, "cm": 1e-2, "mm": 1e-3, "um": 1e-6},
    **{
        prefix + name: factor
        for prefix, factor in {"": 1.0, "centi": 1e-2, "milli": 1e-3}.items()
        for name in ("meter", "meters", "metre", "metres")
    },
    **dict.fromkeys(("in", "inch", "inches"), 0.0254),
    **dict.fromkeys(("ft", "foot", "feet"), 0.3048),
}
IMPERIAL_FORCES = {
    **dict.fromkeys(("lbf", "lb", "lbs", "pound", "pounds"), _POUND_FORCE_N),
    **dict.fromkeys(("klbf", "kip", "kips"), 1e3 * _POUND_FORCE_N),
    **dict.fromkeys(("ozf", "oz", "ounce", "ounces"), _POUND_FORCE_N / 16),
}
FORCES = {
    **dict.fromkeys(("n", "newton", "newtons"), 1.0),
    **dict.fromkeys(("kn", "kilonewton", "kilonewtons"), 1e3),
    **dict.fromkeys(("mn", "millinewton", "millinewtons"), 1e-3),
    **{"dan": 10.0, "cn": 1e-2, "kgf": 9.80665, "gf": 9.80665e-3},
    **IMPERIAL_FORCES,
}
TIMES = {
    **dict.fromkeys(("s", "sec", "secs", "second", "seconds"), 1.0),
    **dict.fromkeys(("ms", "msec", "millis", "millisecond", "milliseconds"), 1e-3),
    **dict.fromkeys(("us", "usec", "micros", "microsecond", "microseconds"), 1e-6),
    **dict.fromkeys(("ns", "nsec", "nsecs", "nanosec", "nanosecond", "nanoseconds"), 1e-9),
    **dict.fromkeys(("min", "minutes"), 60.0),
    "days": 86_400.0,
}
IMPERIAL_LENGTHS = ("in", "inch", "inches", "ft", "foot", "feet")
_TORQUES = {
    name: newtons * metres
    for force, newtons in FORCES.items()
    for length, metres in LENGTHS.items()
    # "mN" before a length stays a millinewton, so only feet and inches may come first.
    for name in [force + length, *[length + force] * (length in IMPERIAL_LENGTHS)]
}
_FACTORS = {"time": TIMES, "force": FORCES, "torque": _TORQUES, "position": LENGTHS}
EXAMPLES = {"time": "ms", "force": "N", "torque": "N*mm", "position": "mm"}

_MULTIPLE = re.compile(r"\s*(\d*\.?\d+(?:e[-+]?\d+)?)?(.*)", re.DOTALL)


class OptionUnit(NamedTuple):
    factor: float
    has_multiple: bool
    """Whether it starts with a number, as `1e-6 N` does, and so is the size of one count."""


@functools.lru_cache(maxsize=256)
def get_factor(quantity: str, unit: str) -> float | None:
    """Return the factor of a unit such as `lbf-in` or `1e-6 N`, or None if `quantity` lacks it."""
    parts = _MULTIPLE.fullmatch(unit.casefold().replace("\N{GREEK SMALL LETTER MU}", "u"))
    assert parts
    multiple, name = float(parts[1] or 1), parts[2]
    factor = _FACTORS[quantity].get(re.sub(r"[\W_]", "", name) if "/" not in name else name)
    return multiple * factor if factor and 0 < multiple < math.inf else None


def is_unit(word: str) -> bool:
    return any(word in factors for factors in _FACTORS.values())


@functools.lru_cache(maxsize=8)
def parse_units(text: str) -> dict[str, OptionUnit]:
    """Return the unit of each quantity in an option such as `time=ms,force=lbf`."""
    factors = {}
    for item in text.split(",") if text else []:
        quantity, _, unit = (part.strip() for part in item.partition("="))
        if quantity not in _FACTORS or quantity in factors:
            raise ParameterError(
                f"units must be QUANTITY=UNIT pairs, at most one for each of "
                f"{', '.join(_FACTORS)}; got {text!r}"
            )
        if (factor := get_factor(quantity, unit)) is None:
            raise ParameterError(
                f"units: {unit!r} is not a unit of {quantity}, such as {EXAMPLES[quantity]}"
            )
        factors[quantity] = OptionUnit(factor, has_multiple=not unit[0].isalpha())
    return factors
