"""ELAN's `.eaf` files, and its tab-delimited export with a row for each annotation."""

import itertools
import math
import re
from collections.abc import Sequence
from pathlib import Path
from urllib.parse import unquote
from xml.etree import ElementTree

from voxmill.errors import InputError
from voxmill.storage.audio.intervals import Interval, Tiers, normalize_label, parse_time
from voxmill.storage.tables.delimited import split_cells

# The export writes the selected ones of these formats, in this order, for each time.
_TIME_FORMATS = {
    "clock": re.compile(r"\d+:\d\d:\d\d[.,]\d+"),
    "seconds": re.compile(r"\d+[.,]\d+"),
    "milliseconds": re.compile(r"\d+"),
    "frames": re.compile(r"\d+:\d\d:\d\d[:;]\d+"),
}
_DURATION_TOLERANCE_S = 0.002


def read_eaf(path: Path, text: str, media_name: str) -> Tiers:
    """Return every tier, on the timeline of the media file `media_name`.

    An annotation without times of its own takes its parent's, or NaN.
    """
    try:
        document = ElementTree.fromstring(text)
        origin_ms = _get_time_origin_ms(path, document, media_name)
        slots_s = {
            slot.get("TIME_SLOT_ID"): (float(slot.get("TIME_VALUE", "nan")) + origin_ms) / 1e3
            for slot in document.iter("TIME_SLOT")
        }
    except (ElementTree.ParseError, ValueError) as error:
        raise InputError(path, f"a damaged ELAN file: {error}") from None
    by_id = {node.get("ANNOTATION_ID"): node for node in document.iterfind("TIER/ANNOTATION/*")}
    tiers: Tiers = {tier.get("TIER_ID", ""): [] for tier in document.iter("TIER")}
    for tier in document.iter("TIER"):
        for number, annotation in enumerate(tier.iterfind("ANNOTATION/*"), 1):
            aligned = annotation
            # A chain of references is no longer than the number of tiers, unless it is a cycle.
            for _ in tiers:
                aligned = by_id.get(aligned.get("ANNOTATION_REF", ""), aligned)
            start_s, end_s = (slots_s.get(aligned.get(f"TIME_SLOT_REF{n}"), math.nan) for n in "12")
            label = normalize_label(annotation.findtext("ANNOTATION_VALUE", ""))
            tiers[tier.get("TIER_ID", "")].append(Interval(start_s, end_s, label, number))
    return tiers


def _get_time_origin_ms(path: Path, document: ElementTree.Element, media_name: str) -> float:
    """ELAN's timeline starts at each linked file's `TIME_ORIGIN`."""
    origins_ms = {
        unquote(media.get("MEDIA_URL", "")).rpartition("/")[2]: float(media.get("TIME_ORIGIN", 0))
        for media in document.iter("MEDIA_DESCRIPTOR")
    }
    if media_name not in origins_ms and len(set(origins_ms.values())) > 1:
        cause = f"links media with different time origins, and none is named {media_name!r}"
        raise InputError(path, cause)
    return origins_ms.get(media_name, max(origins_ms.values(), default=0))


def read_annotation_rows(path: Path, lines: Sequence[str]) -> Tiers | None:
    """Return None unless rows are: tier, any participant, begin, end, any duration, annotation."""
    numbered_lines = [
        (number, line)
        for number, line in enumerate(lines, 1)
        if line.strip() and not line.startswith(("#", '"#'))
    ]
    # A spreadsheet may have saved it with another separator, or under a title.
    last_line = numbered_lines[-1][1] if numbered_lines else ""
    separator = next((char for char in "\t;," if last_line.count(char) >= 3), None)
    if separator is None:
        return None
    records = ((number, split_cells(line, separator)) for number, line in numbered_lines)
    below_titles = itertools.dropwhile(lambda record: len(record[1]) < 3, records)
    rows = {number: cells for number, cells in below_titles if cells}
    columns = list(itertools.zip_longest(*rows.values(), fillvalue=""))
    formats = list(map(_get_time_format, columns))
    if len(formats) < 4 or formats[0]:
        return None
    # Numeric participants and annotations look like times, so the widest layout is tried first.
    for format_count, time_count, first in itertools.product((4, 3, 2, 1), (3, 2), (2, 1)):
        group = formats[first : first + format_count]
        label_index = first + format_count * time_count
        is_layout = (
            label_index < len(formats)
            and group == [name for name in _TIME_FORMATS if name in group]
            and formats[first:label_index] == group * time_count
        )
        # Two integers after one name could as well be another tool's seconds.
        if not is_layout or group == ["frames"] or (group, label_index) == (["milliseconds"], 3):
            continue
        unit_s = 1e-3 if group[0] == "milliseconds" else 1.0
        tiers: Tiers = {}
        for number, cells in rows.items():
            start_s, end_s, *durations_s = (
                unit_s * parse_time(path, number, cell.replace(",", "."), ".")
                for cell in cells[first:label_index:format_count]
            )
            if durations_s and abs(end_s - start_s - durations_s[0]) > _DURATION_TOLERANCE_S:
                break
            label = normalize_label("".join(cells[label_index : label_index + 1]))
            tiers.setdefault(cells[0], []).append(Interval(start_s, end_s, label, number))
        else:
            return tiers
    return None


def _get_time_format(column: Sequence[str]) -> str | None:
    names = {
        next((name for name, pattern in _TIME_FORMATS.items() if pattern.fullmatch(cell)), None)
        for cell in column
    }
    # A spreadsheet saves 2.0 as 2.
    if names == {"seconds", "milliseconds"}:
        return "seconds"
    return names.pop() if len(names) == 1 else None
