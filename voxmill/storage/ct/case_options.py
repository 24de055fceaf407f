"""Per-case reading options, given as columns of a table of cases or as keys of dataset.json."""

import math
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace

from voxmill.storage.ct.geometry import parse_axis_codes
from voxmill.storage.ct.images.volume import ReadOptions
from voxmill.storage.identifiers import normalize_id
from voxmill.storage.tables.cells import is_missing

OPTION_NAMES = ("orientation", "spacing_mm", "align_labels")


def apply_options(read_options: ReadOptions, options: Mapping[str, str]) -> ReadOptions:
    """Fill unset fields of `read_options` from `options`. Raise ValueError for an invalid one."""
    normalized = {name: normalize_id(text) for name, text in options.items()}
    texts = {name: text for name, text in normalized.items() if not is_missing(text)}
    if "orientation" in texts and not read_options.orientation:
        try:
            parse_axis_codes(codes := texts["orientation"].upper())
        except ValueError as error:
            raise ValueError(f"orientation: {error}") from None
        read_options = replace(read_options, orientation=codes)
    if "spacing_mm" in texts and not read_options.spacing_mm:
        read_options = replace(read_options, spacing_mm=_parse_spacing(texts["spacing_mm"]))
    if "align_labels" in texts and not read_options.align_labels:
        if (mode := texts["align_labels"].lower()) not in ("index", "space"):
            raise ValueError(f"align_labels: expected index or space, got {mode!r}")
        read_options = replace(read_options, align_labels=mode)
    return read_options


def _parse_spacing(text: str) -> tuple[float, ...]:
    """A comma is a decimal mark, unless a space follows it or the text has a decimal point."""
    separated = text.replace(",", " ") if "." in text else text.replace(", ", " ").replace(",", ".")
    words = re.findall(r"[^\s;x\u00d7\[\]']+", separated.lower().removesuffix("mm"))
    with suppress(ValueError):
        lengths = tuple(map(float, words * 3 if len(words) == 1 else words))
        if len(lengths) == 3 and all(0 < length < math.inf for length in lengths):
            return lengths
    raise ValueError(
        f"spacing_mm: expected 1 or 3 positive numbers such as 0.5 0.5 2, got {text!r}"
    )
