"""Praat's TextGrid in long or short text format, through praatio."""

import re
from pathlib import Path

from voxmill.errors import InputError
from voxmill.storage.audio.intervals import Interval, Tiers, normalize_label
from voxmill.storage.library_errors import translate_errors

_INVALID = "not a complete TextGrid in Praat's long or short text format"
# What the long format adds to the short one, and blank lines.
_LONG_FORMAT_MARKUP = re.compile(
    r"^[ \t]*(?:(?:\w+ ?\[\d*\] ?:?[ \t]*)?\n"
    r"|(?:\w+: ?)?(?:xmin|xmax|size|class|name|text|number|time|mark)[ \t]*=[ \t]*)?",
    re.MULTILINE,
)
_TIER_COUNT = re.compile(r"<exists>\s*(\d+)")
_ENTRY_COUNT = re.compile(r'"(?:Interval|Text)Tier"(?:.*\n){4}(\d+)')


def read_textgrid(path: Path, text: str) -> Tiers:
    """Return the interval tiers. `Interval.row` is the interval's number in its tier."""
    from praatio.utilities.textgrid_io import parseTextgridStr  # type: ignore[import-untyped]

    # praatio's parser of the long format drops minus signs and rejects exponents.
    text = _LONG_FORMAT_MARKUP.sub("", re.sub(r"\r\n?", "\n", text) + "\n")
    with translate_errors(path, _INVALID, "praatio"):
        parsed = parseTextgridStr(f"ooTextFile short\n{text}", includeEmptyIntervals=True)["tiers"]
    # praatio stops without an error where a file is truncated.
    counts = [len(parsed), *(len(tier["entries"]) for tier in parsed)]
    if counts != list(map(int, _TIER_COUNT.findall(text)[:1] + _ENTRY_COUNT.findall(text))):
        raise InputError(path, _INVALID)
    tiers: Tiers = {}
    for tier in parsed:
        if tier["class"] == "IntervalTier" and tier["name"] not in tiers:
            try:
                tiers[tier["name"]] = [
                    Interval(float(start), float(end), normalize_label(label), number)
                    for number, (start, end, label) in enumerate(tier["entries"], 1)
                ]
            except ValueError:
                raise InputError(path, _INVALID) from None
    if not tiers:
        raise InputError(path, "has no interval tier")
    return tiers
