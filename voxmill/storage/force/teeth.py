"""Tooth numbers, and their eight classes."""

import re
from collections.abc import Iterable
from typing import NamedTuple

JAWS = ("upper", "lower")
KINDS = ("incisor", "cuspid", "bicuspid", "molar")
CLASSES = tuple(f"{jaw}_{kind}" for jaw in JAWS for kind in KINDS)
SIDES = {"left": "left", "l": "left", "right": "right", "r": "right"}
NUMBERING_SYSTEMS = ("fdi", "universal")

_KIND_BY_POSITION = dict(zip("1234567", (0, 0, 1, 2, 2, 3, 3), strict=True))
_QUADRANTS = {"1": "ur", "2": "ul", "3": "ll", "4": "lr"}
# Universal numbers run from the upper right third molar to the left, and back along the lower jaw.
_FDI_BY_UNIVERSAL = dict(
    enumerate([*range(18, 10, -1), *range(21, 29), *range(38, 30, -1), *range(41, 49)], 1)
)
_INTEGER = re.compile(r"(#?) ?(\d\d?)(?:[.,]0+)?")


class Tooth(NamedTuple):
    class_name: str
    side: str
    """Empty if the number implies none. It only validates a table, and is never a feature."""


def infer_numbering_systems(cells: Iterable[str], sides: Iterable[str]) -> set[str]:
    """Return the systems that fit the most tooth numbers, or in a tie all of their `sides`."""
    fits = dict.fromkeys(NUMBERING_SYSTEMS, 0)
    side_conflicts = dict.fromkeys(NUMBERING_SYSTEMS, 0)
    for cell, side in zip(cells, sides, strict=True):
        if match := _INTEGER.fullmatch(cell):
            number = int(match[2])
            as_fdi = number if number in _FDI_BY_UNIVERSAL.values() and not match[1] else None
            for system, fdi in {"fdi": as_fdi, "universal": _FDI_BY_UNIVERSAL.get(number)}.items():
                if fdi:
                    fits[system] += 1
                    side_conflicts[system] += side not in ("", SIDES[_QUADRANTS[str(fdi)[0]][1]])
    best = {system for system, count in fits.items() if count == max(fits.values())}
    return {system for system in best if not side_conflicts[system]} or best


def parse_tooth(text: str, numbering: str | None = None) -> Tooth:
    """Parse a number in `numbering` or FDI (`36`, `3.6`), `L6` or `LL6`, or a class name."""
    normalized = text.strip().lower()
    if numbering == "universal" and (number := _INTEGER.fullmatch(normalized)):
        if int(number[2]) not in _FDI_BY_UNIVERSAL:
            raise ValueError(f"unknown tooth {text!r}: expected a Universal number (1 to 32)")
        normalized = str(_FDI_BY_UNIVERSAL[int(number[2])])
    if normalized.replace(" ", "_") in CLASSES:
        return Tooth(normalized.replace(" ", "_"), "")
    if fdi := re.fullmatch(r"([1-4])[.,]?(\d)(?:[.,]0+)?", normalized):
        normalized = _QUADRANTS[fdi[1]] + fdi[2]
    match = re.fullmatch(r"([ul])([lr]?) ?([1-8])", normalized)
    if not match:
        raise ValueError(f"unknown tooth {text!r}: expected an FDI number (11 to 47), or as U4, L6")
    if match[3] == "8":
        raise ValueError(
            f"tooth {text} is a third molar, which none of the eight classes covers: "
            "write upper_molar or lower_molar to count it as one"
        )
    jaw = JAWS["ul".index(match[1])]
    return Tooth(f"{jaw}_{KINDS[_KIND_BY_POSITION[match[3]]]}", SIDES.get(match[2], ""))


def is_same_jaw(first: str, second: str) -> bool:
    return first.partition("_")[0] == second.partition("_")[0]


def is_same_or_adjacent(first: str, second: str) -> bool:
    """Whether two classes are equal, or adjacent in one jaw."""
    return is_same_jaw(first, second) and abs(CLASSES.index(first) - CLASSES.index(second)) <= 1
