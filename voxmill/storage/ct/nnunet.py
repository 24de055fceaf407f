"""The cases of an nnU-Net or Decathlon directory."""

import re
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path

from voxmill.errors import InputError
from voxmill.storage.ct.cases import Case, create_case, list_cases, select_channel
from voxmill.storage.ct.dataset_json import DatasetDescription
from voxmill.storage.ct.images.file_types import VOLUME_SUFFIXES, list_volumes
from voxmill.storage.filesystem import DirectoryListing, has_suffix, to_path
from voxmill.storage.identifiers import normalize_id
from voxmill.storage.tables.reader import resolve_cell_path

_CHANNEL_REMEDY = 'name the one to use "CT" in the channel_names of dataset.json'


def list_training_cases(directory: DirectoryListing, description: DatasetDescription) -> list[Case]:
    """Return the cases that dataset.json lists, or else those of imagesTr and labelsTr."""
    if description.channel_count > 1 and description.ct_channel is None:
        raise InputError(directory.path, f"its cases have a second channel: {_CHANNEL_REMEDY}")
    if description.training:
        return _resolve_listed_cases(directory.path, description)
    images, label_maps = (
        _prefer_suffix(list_cases(directory, name), description.file_ending)
        for name in ("imagesTr", "labelsTr")
    )
    if description.ct_channel is not None:
        images = select_channel(images, description.ct_channel)
    if not images or not label_maps:
        raise InputError(directory.path, f"{'labelsTr' if images else 'imagesTr'} has no volumes")
    by_name = {normalize_id(label_map.name): label_map.image for label_map in label_maps}
    by_file = {label_map.image.name: label_map.image for label_map in label_maps}
    names, cases = {case.name for case in images}, []
    for case in images:
        stem = re.sub(r"_000[1-9]$", "", case.name)
        if normalize_id(case.name) not in by_name and stem != case.name and stem in names:
            raise InputError(case.image, f"a second channel: {_CHANNEL_REMEDY}")
        # A case without a label map fails alone, when the file that it lacks is opened.
        expected = case.image.name.replace(f"_{description.ct_channel or 0:04}.", ".")
        labels = by_file.get(expected) or by_name.get(normalize_id(case.name))
        cases.append(replace(case, labels=labels or directory.path / "labelsTr" / expected))
    return cases


def _prefer_suffix(cases: Sequence[Case], suffix: str) -> list[Case]:
    """Of files with one case name, keep only those that end in `suffix`, if any does."""
    preferred = {case.name for case in cases if has_suffix(case.image, (suffix,))}
    return [c for c in cases if c.name not in preferred or has_suffix(c.image, (suffix,))]


def _resolve_listed_cases(root: Path, description: DatasetDescription) -> list[Case]:
    @cache
    def index_directory(directory: Path) -> dict[str, Path]:
        files = list_volumes(DirectoryListing.from_path(directory)) if directory.is_dir() else []
        return {_get_stem(file): file for file in files} | {file.name: file for file in files}

    def resolve_path(text: str, channel_suffix: str = "") -> Path:
        """nnU-Net 1 lists images without their channel. A missing file fails its case later."""
        path = to_path(resolve_cell_path(str(root), text))
        files = index_directory(path.parent)
        stem = _get_stem(path)
        return files.get(path.name) or files.get(stem + channel_suffix) or files.get(stem) or path

    channel_suffix = f"_{description.ct_channel or 0:04}"
    cases = []
    for entry in description.training:
        case = create_case(resolve_path(entry.image, channel_suffix))
        name = entry.name or case.name.removesuffix(
            channel_suffix if description.ct_channel else ""
        )
        cases.append(replace(case, name=name, labels=resolve_path(entry.label)))
    return cases


def _get_stem(path: Path) -> str:
    suffix = next((suffix for suffix in VOLUME_SUFFIXES if has_suffix(path, (suffix,))), "")
    return path.name[: len(path.name) - len(suffix)]
