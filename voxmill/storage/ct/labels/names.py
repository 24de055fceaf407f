"""Matches structure names, so that an organ has one id in all cases."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from functools import lru_cache

from voxmill.storage.identifiers import get_id_key

_SIDES = {"l": "l", "lt": "l", "left": "l", "r": "r", "rt": "r", "right": "r"}
# SNOMED CT, and its retired SNOMED RT form.
_SIDE_CODES = {"7771000": "left", "G-A101": "left", "24028007": "right", "G-A100": "right"}


@lru_cache(maxsize=4096)
def get_name_key(name: str) -> str:
    """Equal for `Lung_L`, `LungL`, `LeftLung` and `LUNG-Lt`; and `SpinalCord` and `spinal_cord`."""
    words = _split_words(name)
    sides = [_SIDES[word] for word in words if word in _SIDES]
    rest = " ".join(word for word in words if word not in _SIDES)
    # rib_1_2 is not rib_12.
    return re.sub(r"(?<!\d) | (?!\d)", "", rest) + "".join(sides)


def add_side(name: str, code_values: Iterable[str]) -> str:
    """Append the one side that `code_values` state, unless `name` has a side already."""
    sides = {_SIDE_CODES[value] for value in code_values if value in _SIDE_CODES}
    has_side = _SIDES.keys() & _split_words(name) or re.search(r"[a-z][LR]$", name)
    return f"{name} {sides.pop()}" if len(sides) == 1 and not has_side else name


def _split_words(name: str) -> list[str]:
    return re.findall(r"[^\s_.()-]+", re.sub("left|right", r" \g<0> ", get_id_key(name)))


@dataclass(frozen=True)
class OrganNames:
    """The organs of a data set."""

    names: Mapping[int, str] = field(default_factory=dict)
    aliases: Mapping[int, Sequence[str]] = field(default_factory=dict)
    """Other names of each, in which * stands for any text."""

    def find_ids(self, name: str) -> list[int]:
        """Return the ids that `name` may refer to. Organ names take precedence over aliases."""
        names, key = self.names.items(), get_name_key(name)
        return (
            [label for label, organ_name in names if organ_name == name]
            or [label for label, organ_name in names if get_name_key(organ_name) == key]
            or [
                label
                for label, aliases in self.aliases.items()
                if any(_matches_alias(name, alias) for alias in aliases)
            ]
        )


def assign_label_ids(
    name_number_pairs: Iterable[tuple[str, int | None]], existing: Mapping[int, str]
) -> dict[int, str]:
    """Assign ids to the names that `existing` lacks, each in its most frequent spelling.

    The ids are the files' own numbers if all files agree on them, and else in alphabetical order.
    """
    known = set(map(get_name_key, existing.values()))
    spellings: dict[str, Counter[str]] = defaultdict(Counter)
    numbers = defaultdict(set)
    for name, number in name_number_pairs:
        if (key := get_name_key(name)) not in known:
            spellings[key][name] += 1
            numbers[key].add(number)
    names = {key: max(sorted(counts), key=counts.__getitem__) for key, counts in spellings.items()}
    keys_by_number = {
        number: key for key, values in numbers.items() if len(values) == 1 for number in values
    }
    if len(keys_by_number) == len(names) and all(
        number and number not in existing for number in keys_by_number
    ):
        return {number: names[key] for number, key in keys_by_number.items() if number}
    ordered = sorted(names.values(), key=_get_natural_sort_key)
    return dict(enumerate(ordered, max(existing, default=0) + 1))


def _matches_alias(name: str, alias: str) -> bool:
    if "*" in alias:
        return fnmatchcase(get_id_key(name), get_id_key(alias).replace("[", "[[]"))
    return get_name_key(name) == get_name_key(alias)


def _get_natural_sort_key(name: str) -> str:
    """Sort rib_2 before rib_10."""
    return re.sub(r"\d+", lambda number: number[0].zfill(12), get_id_key(name))
