"""Maps the columns of a recording to channels and units."""

import functools
import re
from collections.abc import Sequence
from typing import NamedTuple

from voxmill.errors import ParameterError
from voxmill.storage.force import units

WRENCH = ("fx", "fy", "fz", "tx", "ty", "tz")
POSITION = ("x", "y", "z")
QUATERNION = ("qw", "qx", "qy", "qz")
UNREAD = "-"

QUANTITIES = {
    "time": "time",
    **dict.fromkeys(WRENCH[:3], "force"),
    **dict.fromkeys(WRENCH[3:], "torque"),
    **dict.fromkeys(POSITION, "position"),
    **dict.fromkeys(QUATERNION, "quaternion"),
}
# Names are matched in lower case, with words joined by underscores and any words in front.
_AXIS_WORDS = {
    "f": "f|forces?",
    "t": "t|m|tau|torques?|moments?",
    "": "p|pos|pose|position|translation|tcp",
    "q": "q|quat|quaternion|ori|orientation|rot|rotation",
}
# The sensor's own stamp comes before the time at which a logger received it.
_TIME_NAMES = (
    r"(.*_)?stamp(?<!time_stamp)",
    r"t|time|time_?stamp|elapsed(_?time)?|time_?elapsed|seconds?|secs?",
    r"(.*_)?(time|time_?stamp)",
    r"x_value",
)
_POSE_CLOCK = re.compile(
    r"(.*_)?(pose?|position|tracker)_(t|time|time_?stamp)"
    r"|(t|time|time_?stamp)_(pose?|position|tracker)"
)
_BRACKETS = re.compile(r"(.+?)\s*[\[({]([^\[({]*)[\])}]")
_NANOSECONDS = ("nanosec", "nsec", "nsecs")
_ATI_SEQUENCE = "rdt_sequence"
_ANGLES = re.compile(r"(.*_)?(roll|pitch|yaw|r_?[xyz])")

ColumnMapping = tuple[tuple[str, str], ...]
"""A user's mapping: each channel, perhaps with a unit, and its column's name or number."""


class Column(NamedTuple):
    position: int
    unit: str = ""
    is_unit_from_option: bool = False


class ChannelLayout(NamedTuple):
    columns: dict[str, Column]
    """By channel, plus any `nanosec` of a two-part stamp and any `sequence` of sample numbers."""
    unread_angles: list[str]


@functools.lru_cache(maxsize=8)
def parse_mapping(text: str) -> ColumnMapping:
    """Parse `time,fx,-,fy` (columns in order) or `time[ms]=t,fx=Load 1,fy=4` (name or number)."""
    pairs = []
    for number, item in enumerate(text.split(",") if text else [], 1):
        channel, has_source, source = (part.strip() for part in item.partition("="))
        if not has_source and channel in (UNREAD, ""):
            continue
        if get_channel(channel) is None:
            names_text = ", ".join([*QUANTITIES, "nanosec"])
            raise ParameterError(f"{channel!r} in the columns is none of the channels {names_text}")
        pairs.append((channel, source if has_source else str(number)))
    if len({get_channel(channel) for channel, _ in pairs}) < len(pairs):
        raise ParameterError(f"the columns {text!r} name a channel twice")
    return tuple(pairs)


@functools.lru_cache(maxsize=64)
def is_header(mapping: ColumnMapping, cells: tuple[str, ...]) -> bool:
    mapped_names = {_normalize_name(source) for _, source in mapping if not source.isdigit()}
    names = {
        _normalize_name(cell) if _normalize_name(cell) in mapped_names else get_channel(cell)
        for cell in cells
    }
    return len(names - {None}) >= 3


@functools.lru_cache(maxsize=64)
def find_channels(
    header: tuple[str, ...],
    mapping: ColumnMapping,
    order: str | None,
    read_wrench: bool,
    read_pose: bool,
) -> ChannelLayout:
    """Find the time column and the requested channels. A ValueError's message is for the user."""
    option = "--columns" if read_wrench else "--pose-columns"
    requested = [
        "time",
        *(WRENCH if read_wrench else ()),
        *((*POSITION, *QUATERNION) if read_pose else ()),
    ]
    mapped = {get_channel(channel): (channel, source) for channel, source in mapping}
    positions = {
        str(channel): _find_position(source, header, option)
        for channel, (_, source) in mapped.items()
        if source != UNREAD
    }
    if not any(header) and not mapping:
        example = ",".join(requested[:7] if read_wrench else requested)
        raise ValueError(f"has no header: name its columns, as in {option} {example}")

    names = {
        p: _parse_heading(cell)[0] for p, cell in enumerate(header) if p not in positions.values()
    }
    by_channel = _find_candidates(names, header, read_wrench)
    if read_pose and "qw" not in by_channel and not mapped.keys() & set(QUATERNION):
        by_channel |= _find_numbered_pose(names, header, order)
    for channel in requested:
        if channel not in mapped and (candidates := by_channel.get(channel)):
            if len(candidates) > 1:
                names_text = " and ".join(header[position] for position in candidates)
                raise ValueError(f"{names_text} could each be {channel}: choose with {option}")
            positions[channel] = candidates[0]
    nanosec_position = positions.get("nanosec")
    positions = {channel: positions[channel] for channel in requested if channel in positions}
    _require_complete(positions, header, read_wrench, option)
    if "time" in positions and "time" not in mapped:
        _require_one_clock(positions, names, header)

    columns = {}
    for channel, position in positions.items():
        unit = _parse_unit(mapped[channel][0]) if channel in mapped else ""
        columns[channel] = Column(position, unit or _get_header_unit(header, position), bool(unit))
    if "time" in columns:
        columns |= make_clock_columns(header, columns["time"], nanosec_position)
    if sequence := [position for position, name in names.items() if name == _ATI_SEQUENCE]:
        columns["sequence"] = Column(sequence[0])
    angles = [header[position] for position, name in names.items() if _ANGLES.fullmatch(name)]
    return ChannelLayout(columns, angles if read_pose and "qw" not in positions else [])


def make_clock_columns(
    header: Sequence[str], time: Column, nanosec_position: int | None = None
) -> dict[str, Column]:
    """Return the time column and, if it holds a stamp's whole seconds, that of the nanoseconds."""
    folded = [cell.casefold() for cell in header]
    if nanosec_position is None and (stem := re.fullmatch(r"(.*)secs?", folded[time.position])):
        names = [stem[1] + suffix for suffix in _NANOSECONDS]
        nanosec_position = next((folded.index(name) for name in names if name in folded), None)
    if nanosec_position is None:
        return {"time": time}
    return {"time": time._replace(unit=time.unit or "s"), "nanosec": Column(nanosec_position)}


def _parse_unit(cell: str) -> str:
    name, unit = _parse_heading(cell)
    return unit or ("s" if re.fullmatch(r"sec(ond)?s?", name) else "")


def _get_header_unit(header: Sequence[str], position: int) -> str:
    is_rostopic = any(cell.startswith("field.") for cell in header)
    if is_rostopic and re.fullmatch(r"%?time|field\..*stamp", header[position]):
        return "ns"
    return _parse_unit(header[position])


def _parse_heading(cell: str) -> tuple[str, str]:
    """Return a column heading's normalized name and its unit."""
    bracketed = _BRACKETS.fullmatch(cell.strip())
    name, unit = bracketed.groups() if bracketed else (cell, "")
    if unit.isdigit():
        name, unit = cell, ""
    words = re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z]{3})(?=[A-Z])", " ", name).casefold())
    for count in (2, 1):
        suffix = "".join(words[-count:]).replace("\N{GREEK SMALL LETTER MU}", "u")
        # "Fx in N" is in newtons, and not in inch-newtons.
        is_preposition = (
            words[-count:-1] == ["in"] and _get_axis_channel("_".join(words[:-2])) in WRENCH[:3]
        )
        if not unit and len(words) > count and units.is_unit(suffix) and not is_preposition:
            words, unit = words[:-count], suffix
    if unit and words[-1:] == ["in"]:
        words.pop()
    return "_".join(words), "" if unit.strip() == UNREAD else unit.strip()


def _get_axis_channel(name: str) -> str | None:
    for prefix, words in _AXIS_WORDS.items():
        match = re.fullmatch(rf"(?:.*_)?(?:{words})_?([wxyz])|([xyz])_(?:{words})", name)
        if match and (channel := prefix + (match[1] or match[2])) in QUANTITIES:
            return channel
    return name if name in POSITION else None


def get_channel(cell: str) -> str | None:
    name = _parse_heading(cell)[0]
    if any(re.fullmatch(pattern, name) for pattern in _TIME_NAMES):
        return "time"
    return "nanosec" if name in _NANOSECONDS else _get_axis_channel(name)


def _find_candidates(
    names: dict[int, str], header: Sequence[str], read_wrench: bool
) -> dict[str, list[int]]:
    by_channel: dict[str, list[int]] = {}
    channels = {position: _get_axis_channel(name) for position, name in names.items()}
    for position, channel in channels.items():
        # In a table of poses alone, tx, ty and tz are the translation.
        if not read_wrench and "fx" not in channels.values() and names[position] in WRENCH[3:]:
            channel = names[position][1]
        if channel:
            by_channel.setdefault(channel, []).append(position)
    for pattern in _TIME_NAMES:
        if positions := [
            position for position, name in names.items() if re.fullmatch(pattern, name)
        ]:
            # Two columns of one name are one time in two units, or its seconds and nanoseconds.
            positions.sort(key=lambda position: header[position].casefold().endswith(_NANOSECONDS))
            by_channel["time"] = (
                positions[:1]
                if len({names[position] for position in positions}) == 1
                else positions
            )
            break
    return by_channel


def _find_numbered_pose(
    names: dict[int, str], header: Sequence[str], order: str | None
) -> dict[str, list[int]]:
    """Four columns like `q0`, or seven like `pose.0` of which the position comes first."""
    for words, first in (("q|quat|quaternion|orientation", ()), ("pose", POSITION)):
        matches = {p: re.fullmatch(rf"(?:.*_)?(?:{words})_?(\d)", n) for p, n in names.items()}
        positions = [position for _, position in sorted((m[1], p) for p, m in matches.items() if m)]
        if len(positions) == len(first) + 4:
            if order is None:
                raise ValueError(
                    f"{header[positions[-4]]} to {header[positions[-1]]} do not state the "
                    "quaternion's order: give --quaternion wxyz or --quaternion xyzw"
                )
            channels = [*first, *(f"q{part}" for part in order)]
            return {
                channel: [position] for channel, position in zip(channels, positions, strict=True)
            }
    return {}


def _normalize_name(cell: str) -> str:
    return cell.strip("#% ").casefold()


def _find_position(source: str, header: Sequence[str], option: str) -> int:
    if source.isdigit() and 1 <= int(source) <= len(header):
        return int(source) - 1
    for normalize in (_normalize_name, lambda cell: _parse_heading(cell)[0]):
        positions = [
            position for position, cell in enumerate(header) if normalize(cell) == normalize(source)
        ]
        if len(positions) == 1:
            return positions[0]
    raise ValueError(
        f"{option} asks for column {source}, which is not one of {_format_columns(header)}"
    )


def _format_columns(header: Sequence[str]) -> str:
    return f"its columns ({', '.join(header)})" if any(header) else f"its {len(header)} columns"


def _require_complete(
    positions: dict[str, int], header: Sequence[str], read_wrench: bool, option: str
) -> None:
    if len(set(positions.values())) < len(positions):
        raise ValueError(f"{option} gives one column to two channels")
    required_groups: list[tuple[str, ...]] = [WRENCH] if read_wrench else []
    required_groups += [group for group in (POSITION, QUATERNION) if positions.keys() & set(group)]
    for group in required_groups or [QUATERNION]:
        if missing := [channel for channel in group if channel not in positions]:
            remedy = "" if group is WRENCH else ", or leave the pose out with --no-pose"
            raise ValueError(
                f"no {', '.join(missing)} among {_format_columns(header)}: "
                f"map with {option} {missing[0]}=NAME{remedy}"
            )


def _require_one_clock(
    positions: dict[str, int], names: dict[int, str], header: Sequence[str]
) -> None:
    """Refuse two streams side by side with a time column each, whose rows are not simultaneous."""
    clock, has_pose = positions["time"], "x" in positions or "qw" in positions
    for position, name in names.items():
        # pandas numbers a repeated name.
        is_duplicate = header[position] in (header[clock], f"{header[clock]}.1")
        if position != clock and (is_duplicate or (has_pose and _POSE_CLOCK.fullmatch(name))):
            raise ValueError(
                f"{header[clock]} and {header[position]} are two clocks: choose with --columns "
                f"time={clock + 1}. If the pose has its own, also give this file as the pose, "
                f"with --pose-columns time={position + 1}"
            )
