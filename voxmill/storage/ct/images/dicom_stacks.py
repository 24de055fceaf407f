"""Groups the slices of a DICOM directory into stacks, and selects one."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase
from itertools import pairwise
from pathlib import Path
from string import ascii_lowercase

import numpy as np

from voxmill.errors import InputError
from voxmill.storage.ct.images.dicom_slices import Slice

Stack = list[Slice]

_COSINE_TOLERANCE = 1e-3
_MAX_LISTED_STACKS = 20


def select_stack(path: Path, slices: Sequence[Slice], series: str | None) -> Stack:
    """Return the stack with the number, UID or description `series`, or the only candidate."""
    phases = [
        part for stack in _group_parallel_slices(slices) for part in _split_by_acquisition(stack)
    ]
    stacks = _name_stacks(
        [part for stack in phases for part in _split_by_frame_of_reference(stack)]
    )
    matching = {
        name: stack
        for name, stack in stacks.items()
        if not series or _matches_series(series, name, stack[0])
    }
    candidates = _select_candidates(matching)
    if len(candidates) == 1:
        return next(iter(candidates.values()))
    if not candidates:
        raise InputError(path, f"has no series {series!r}, only ({_format_stacks(path, stacks)})")
    qualifier = f" that match {series!r}" if series else ""
    raise InputError(
        path,
        f"contains {len(candidates)} series{qualifier} ({_format_stacks(path, candidates)}): "
        "choose one with --series, or in the series column of a table of cases",
    )


def compute_max_difference(a: Sequence[float], b: Sequence[float]) -> float:
    return max(abs(x - y) for x, y in zip(a, b, strict=True))


def _group_parallel_slices(slices: Sequence[Slice]) -> list[Stack]:
    stacks: list[Stack] = []
    by_series: dict[str, list[Stack]] = defaultdict(list)
    for image in slices:
        for stack in by_series[image.series.uid]:
            if compute_max_difference(stack[0].cosines, image.cosines) < _COSINE_TOLERANCE:
                stack.append(image)
                break
        else:
            stacks.append([image])
            by_series[image.series.uid].append(stacks[-1])
    return stacks


def _split_by_frame_of_reference(stack: Stack) -> list[Stack]:
    """Positions in different frames of reference cannot be compared."""
    parts = defaultdict(list)
    for image in stack:
        parts[image.series.frame_of_reference].append(image)
    # Some anonymisers give every file a UID of its own, or drop it from some.
    return [stack] if len(parts) == len(stack) or "" in parts else list(parts.values())


def _split_by_acquisition(stack: Stack) -> list[Stack]:
    """Contrast phases may share a series. So do the rotations of one scan, at other positions."""
    parts = defaultdict(list)
    for image in stack:
        parts[image.acquisition].append(image)
    ordered = [parts[number] for number in sorted(parts)]
    return ordered if _are_phases(ordered) else [stack]


def _are_phases(parts: Sequence[Stack]) -> bool:
    """Phases cover the same range, often at different positions, and would interleave."""
    if len({frozenset(image.position_mm for image in part) for part in parts}) == 1:
        return True
    first = parts[0][0]
    # MR acquires the odd and the even slices of one scan separately.
    if first.series.modality != "CT":
        return False
    normal = np.cross(first.cosines[:3], first.cosines[3:])
    heights = [np.array([image.position_mm for image in part]) @ normal for part in parts]
    spans = sorted((values.min(), values.max()) for values in heights)
    return any(
        min(stop, next_stop) - next_start > min(stop - start, next_stop - next_start) / 2
        for (start, stop), (next_start, next_stop) in pairwise(spans)
    )


def _name_stacks(stacks: Sequence[Stack]) -> dict[str, Stack]:
    """Key by series number, with a letter appended where stacks share a number."""
    counts = Counter(stack[0].series.number for stack in stacks)
    seen: Counter[str] = Counter()
    by_name = {}
    for stack in stacks:
        number = stack[0].series.number
        repeat_count, letter = divmod(seen[number], len(ascii_lowercase))
        suffix = ascii_lowercase[letter] * (repeat_count + 1) if counts[number] > 1 else ""
        by_name[number + suffix] = stack
        seen[number] += 1
    return by_name


def _matches_series(query: str, name: str, first: Slice) -> bool:
    query, series = query.casefold(), first.series
    if query.isdecimal():
        return str(int(query)) == series.number
    pattern = " ".join(query.replace("[", "[[]").split())
    return query in (name, series.uid) or fnmatchcase(
        " ".join(series.description.casefold().split()), pattern
    )


def _select_candidates(stacks: dict[str, Stack]) -> dict[str, Stack]:
    stacks = {name: s for name, s in stacks.items() if s[0].series.modality == "CT"} or stacks
    stacks = {name: s for name, s in stacks.items() if not s[0].error} or stacks
    # A single image beside a stack is an undeclared localizer or reference image.
    return {name: stack for name, stack in stacks.items() if len(stack) > 1} or stacks


def _format_stacks(path: Path, stacks: Mapping[str, Stack]) -> str:
    """Omit descriptions and UIDs, which may identify the patient."""
    lines = []
    for name, stack in list(stacks.items())[:_MAX_LISTED_STACKS]:
        first = stack[0]
        kernel = f", kernel {first.series.kernel}" if first.series.kernel else ""
        thickness = f" of {first.thickness_mm:g} mm" if first.thickness_mm else ""
        example = "/".join(first.pixels.path.parts[len(path.parts) :]) or path.name
        lines.append(f"series {name}, {len(stack)} slices{thickness}{kernel}, such as {example}")
    return "; ".join(lines + ["..."] * (len(stacks) > _MAX_LISTED_STACKS))
