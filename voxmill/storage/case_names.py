"""Case names that are valid and distinct as file names, for every kind of data."""

import os
import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from voxmill.storage.filesystem import is_local
from voxmill.storage.identifiers import get_id_key

_UNSAFE_CHARACTERS = re.compile(r'[\x00-\x1f\x7f/\\:*?"<>|\ud800-\udfff]')
_WINDOWS_DEVICE = re.compile(r"(con|prn|aux|nul|com\d|lpt\d)(\.|$)", re.IGNORECASE)
# File systems allow 255 bytes. The rest is reserved for suffixes and temporary names.
_MAX_NAME_BYTES = 160


def get_stem(path: str | Path, suffixes: Sequence[str]) -> str:
    """Return the base name without the first matching one of `suffixes` and any `_0000`."""
    name = _get_absolute_path(path).rpartition(os.sep)[2]
    for suffix in suffixes:
        if name.lower().endswith(suffix):
            return name[: -len(suffix)].removesuffix("_0000")
    return name


def make_unique_names(preferred_names: Sequence[str], paths: Sequence[str | Path]) -> list[str]:
    """Return valid file names that are distinct, even ignoring letter case.

    Names that collide are prefixed with the parent directories of their `paths`. Cases in the same
    directory, such as `a.nii` and `a.nii.gz`, are numbered in the order of their file names.
    """
    names = [_sanitize_name(preferred_name) for preferred_name in preferred_names]
    if not _find_collisions(names):
        return names
    absolute_paths = [Path(_get_absolute_path(path)) for path in paths]
    parents = [list(path.parent.parts[1:]) for path in absolute_paths]
    while colliding := [
        index
        for group in _find_collisions(names)
        if len({absolute_paths[member].parent for member in group}) > 1
        for index in group
        if parents[index]
    ]:
        for index in colliding:
            names[index] = _sanitize_name(f"{parents[index].pop()}_{names[index]}")

    used_keys = set(map(get_id_key, names))
    for group in _find_collisions(names):
        for index in sorted(group, key=lambda member: absolute_paths[member])[1:]:
            number = 2
            while get_id_key(f"{names[index]}_{number}") in used_keys:
                number += 1
            names[index] += f"_{number}"
            used_keys.add(get_id_key(names[index]))
    return names


def _get_absolute_path(path: str | Path) -> str:
    """Remove `..`, but keep symbolic links, whose names the user chose."""
    # The directories of a URL start with its bucket.
    local_path = path if is_local(path) else "/" + str(path).partition("://")[2]
    return os.path.abspath(local_path)  # noqa: PTH100


def _sanitize_name(preferred_name: str) -> str:
    name = (
        _UNSAFE_CHARACTERS.sub("_", preferred_name)
        .encode()[-_MAX_NAME_BYTES:]
        .decode(errors="ignore")
    )
    name = name.strip(". ") or "case"
    return f"_{name}" if _WINDOWS_DEVICE.match(name) else name


def _find_collisions(names: Sequence[str]) -> list[list[int]]:
    groups = defaultdict(list)
    for index, name in enumerate(names):
        groups[get_id_key(name)].append(index)
    return [group for group in groups.values() if len(group) > 1]
