"""Normalisation of case, group, user and class ids, and grouping of cases that share an id."""

import unicodedata
from collections.abc import Hashable, Sequence

_DASHES = dict.fromkeys([*range(0x2010, 0x2016), 0x2212], "-")


def normalize_id(text: str) -> str:
    """Return `text` in NFKC, without format characters, and with single ASCII spaces and hyphens.

    Format characters (category Cf) are invisible: zero-width spaces, soft hyphens, direction marks.
    """
    if not text.isascii():
        visible = "".join(char for char in text if unicodedata.category(char) != "Cf")
        text = unicodedata.normalize("NFKC", visible).translate(_DASHES)
    return " ".join(text.split())


def get_id_key(text: str) -> str:
    """Return the key under which ids are compared: `normalize_id`, ignoring letter case."""
    return normalize_id(normalize_id(text).casefold())


def compute_linked_groups(*keys: Sequence[Hashable | None]) -> list[int]:
    """Number the cases so that any two that share a key in any list, other than None, are equal."""
    # A union-find, whose roots are the lowest cases. scipy's takes a third of a second to import.
    parents = list(range(len(keys[0])))

    def find_root(case: int) -> int:
        while parents[case] != case:
            parents[case] = parents[parents[case]]
            case = parents[case]
        return case

    for key_list in keys:
        first: dict[Hashable, int] = {}
        for case, key in enumerate(key_list):
            if key is not None:
                lower, higher = sorted((find_root(first.setdefault(key, case)), find_root(case)))
                parents[higher] = lower
    return [find_root(case) for case in range(len(parents))]
