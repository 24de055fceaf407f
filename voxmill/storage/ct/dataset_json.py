"""dataset.json and splits_final.json, in the formats of nnU-Net and the Decathlon."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from voxmill.errors import InputError
from voxmill.storage.ct.case_options import OPTION_NAMES, apply_options
from voxmill.storage.ct.images.volume import ReadOptions
from voxmill.storage.ct.labels.names import OrganNames
from voxmill.storage.identifiers import get_id_key, normalize_id
from voxmill.storage.text_files import read_text

Splits = list[tuple[list[str], list[str]]]

MAX_LABEL_ID = 65535
_IGNORE = "ignore"
"""nnU-Net's name for unannotated voxels."""


class TrainingEntry(NamedTuple):
    """A case that dataset.json lists. Paths are relative to that file."""

    image: str
    label: str
    name: str = ""


@dataclass(frozen=True)
class DatasetDescription:
    organ_names: OrganNames
    ct_channel: int | None = None
    """The index of the channel named CT, if there are several."""
    channel_count: int = 1
    training: tuple[TrainingEntry, ...] = ()
    file_ending: str = ""
    options: Mapping[str, str] = field(default_factory=dict)
    """Defaults of the reading options, for `apply_options`."""


def read_description(directory: Path) -> DatasetDescription:
    path = directory / "dataset.json"
    if not path.is_file():
        return DatasetDescription(OrganNames())
    fields = _read_json(path)
    if not isinstance(fields, dict):
        fields = {}
    options = {name: str(fields[name]) for name in OPTION_NAMES if name in fields}
    try:
        apply_options(ReadOptions(), options)
    except ValueError as error:
        raise InputError(path, str(error)) from None
    labels = fields.get("labels", {} if options else None)
    if not isinstance(labels, dict):
        raise InputError(path, 'expected "labels", such as {"background": 0, "liver": 1}')
    organ_names = _parse_organ_names(path, labels, fields.get("regions_class_order"))
    aliases = dict(organ_names.aliases)
    for label, others in _parse_aliases(path, fields.get("aliases", {}), organ_names).items():
        aliases[label] = [*aliases.get(label, ()), *others]
    channels = fields.get("channel_names") or fields.get("modality")
    channel, count = _find_ct_channel(channels), len(channels) if isinstance(channels, dict) else 1
    training = _parse_training_entries(path, fields, channel or 0)
    file_ending = str(fields.get("file_ending") or "").lower()
    return DatasetDescription(
        OrganNames(organ_names.names, aliases), channel, count, training, file_ending, options
    )


def _parse_training_entries(
    path: Path, fields: Mapping[str, Any], channel: int
) -> tuple[TrainingEntry, ...]:
    """The Decathlon and nnU-Net 1 list cases under "training", and nnU-Net 2 under "dataset"."""
    try:
        if isinstance(listing := fields.get("dataset"), dict):
            entries = [
                TrainingEntry(case["images"][channel], case["label"], normalize_id(name))
                for name, case in listing.items()
            ]
        else:
            cases = listing if isinstance(listing := fields.get("training"), list) else []
            entries = [
                TrainingEntry(_select_channel(case["image"], channel), case["label"])
                for case in cases
            ]
        if all(text and isinstance(text, str) for entry in entries for text in entry[:2]):
            return tuple(entries)
    except (KeyError, IndexError, TypeError):
        pass
    raise InputError(
        path,
        'expected "training": [{"image": PATH, "label": PATH}, ...], or '
        '"dataset": {CASE: {"images": [PATH], "label": PATH}, ...}',
    )


def _select_channel(image: Any, channel: int) -> Any:
    return image[channel] if isinstance(image, list) else image


def merge_label_names(path: Path, new: Mapping[int, str], names: dict[int, str]) -> None:
    ids = {get_id_key(name): label for label, name in names.items()}
    for label, name in new.items():
        if get_id_key(names.setdefault(label, name)) != get_id_key(name):
            raise InputError(path, f"label {label} is both {names[label]} and {name}")
        if ids.get(get_id_key(name), label) != label:
            raise InputError(path, f"{name} is both label {ids[get_id_key(name)]} and {label}")


def read_splits(directory: Path, final_names: Mapping[str, str]) -> Splits | None:
    path = directory / "splits_final.json"
    if not path.is_file():
        return None
    document = _read_json(path)
    try:
        folds = [(list(fold["train"]), list(fold["val"])) for fold in document]
    except (KeyError, TypeError):
        raise InputError(path, 'expected a list of {"train": [...], "val": [...]}') from None
    normalized = {normalize_id(name): final for name, final in final_names.items()}

    def resolve_name(name: object) -> str:
        if final := final_names.get(str(name)) or normalized.get(normalize_id(str(name))):
            return final
        raise InputError(path, f"names {name}, which is not in the data set")

    return [(list(map(resolve_name, train)), list(map(resolve_name, val))) for train, val in folds]


def _read_json(path: Path) -> Any:
    def reject_duplicate_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        fields: dict[str, Any] = {}
        for key, value in pairs:
            if repr(fields.setdefault(key.strip(), value)) != repr(value):
                raise InputError(path, f'"{key}" occurs twice, with different values')
        return fields

    try:
        return json.loads(read_text(path), object_pairs_hook=reject_duplicate_keys)
    except json.JSONDecodeError as error:
        raise InputError(path, f"line {error.lineno}: not valid JSON ({error.msg})") from None
    except (RecursionError, ValueError):
        raise InputError(path, "not valid JSON") from None


def _parse_organ_names(path: Path, labels: Mapping[str, Any], region_ids: Any) -> OrganNames:
    organs: list[tuple[str, list[int]]] = []
    for key, value in labels.items():
        # nnU-Net 2 maps names to ids; the Decathlon and nnU-Net 1 map ids to names.
        is_decathlon = key.isdecimal() and isinstance(value, str)
        raw_ids, name = (key, value) if is_decathlon else (value, key)
        name = normalize_id(name)
        ids = [
            _parse_label_id(path, name, raw_id)
            for raw_id in (raw_ids if type(raw_ids) is list else [raw_ids])
        ]
        if any(ids) and get_id_key(name) == "background":
            raise InputError(path, f"background is label {raw_ids}; the background must be 0")
        if any(ids) and get_id_key(name) != _IGNORE:
            organs.append((name, sorted(set(ids) - {0})))

    names: dict[int, str] = {}
    for name, ids in organs:
        if len(ids) == 1:
            merge_label_names(path, {ids[0]: name}, names)
    regions = [(name, set(ids)) for name, ids in organs if len(ids) > 1]
    if regions and (not isinstance(region_ids, list) or len(region_ids) != len(organs)):
        expected = f"one whole-number id for label {regions[0][0]}"
        raise InputError(path, f'expected {expected}, or "regions_class_order"')

    # A voxel has one organ, so an id is only a part of its region, and is named as such.
    aliases = {}
    for region, region_labels in sorted(regions, key=lambda item: len(item[1])):
        nested = [(name, set(ids)) for name, ids in organs if set(ids) < region_labels]
        outermost = [name for name, ids in nested if not any(ids < other for _, other in nested)]
        remainder = region_labels.difference(*(ids for _, ids in nested))
        for label in sorted(remainder - names.keys()):
            if len(remainder) == 1:
                names[label] = f"{region}_without_{'_and_'.join(outermost)}"
                aliases[label] = [region]
            else:
                names[label] = f"{region}_part_{label}"
    return OrganNames(names, aliases)


def _parse_label_id(path: Path, name: str, value: Any) -> int:
    text = str(value).strip().removesuffix(".0")
    if not text.isdecimal() or len(text) > 9 or int(text) > MAX_LABEL_ID:
        expected = f"expected one whole-number id up to {MAX_LABEL_ID} for label {name}"
        raise InputError(path, f"{expected}, got {value}")
    return int(text)


def _parse_aliases(path: Path, raw_aliases: Any, organ_names: OrganNames) -> dict[int, list[str]]:
    error = InputError(path, 'expected "aliases" such as {"esophagus": ["oesophagus", "Eso*"]}')
    if not isinstance(raw_aliases, dict):
        raise error
    aliases = {}
    for name, others in raw_aliases.items():
        alias_list = others if isinstance(others, list) else [others]
        if not all(isinstance(alias, str) for alias in alias_list):
            raise error
        if len(ids := organ_names.find_ids(name)) != 1:
            raise InputError(path, f'"aliases" has {name}, which is not one of the "labels"')
        aliases[ids[0]] = alias_list
    return aliases


def _find_ct_channel(channels: Any) -> int | None:
    if not isinstance(channels, dict) or len(channels) < 2:
        return None
    ct_keys = [key for key, name in channels.items() if str(name).upper() == "CT"]
    return int(ct_keys[0]) if len(ct_keys) == 1 and ct_keys[0].isdecimal() else None
