"""Labelled CT data sets: nnU-Net, Decathlon and TotalSegmentator directories, and tables."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from voxmill.errors import InputError
from voxmill.storage.ct.cases import (
    TOTALSEGMENTATOR_MASKS,
    TOTALSEGMENTATOR_SCAN,
    Case,
    StructureMapping,
    apply_default_options,
    assign_unique_names,
    create_case,
    find_case_table,
    is_totalsegmentator_case,
    note_unused_files,
    read_case_rows,
)
from voxmill.storage.ct.dataset_json import Splits, merge_label_names, read_description, read_splits
from voxmill.storage.ct.images.file_types import DICOM_SUFFIXES, VOLUME_SUFFIXES, resolve_header
from voxmill.storage.ct.images.volume import ReadOptions
from voxmill.storage.ct.labels.names import OrganNames, assign_label_ids
from voxmill.storage.ct.labels.readers import StructureEntry, list_structure_entries
from voxmill.storage.ct.nnunet import list_training_cases
from voxmill.storage.ct.patients import group_by_patient
from voxmill.storage.filesystem import (
    DirectoryListing,
    has_suffix,
    map_files,
    to_path,
    translate_read_errors,
)
from voxmill.storage.identifiers import get_id_key, normalize_id
from voxmill.storage.tables.cells import is_missing
from voxmill.storage.tables.reader import Row


@dataclass(frozen=True)
class Dataset:
    cases: list[Case]
    label_names: dict[int, str] = field(default_factory=dict)
    """Without the background. Empty for plain label maps with no dataset.json."""
    splits: Splits | None = None
    """The names of the training and the validation cases of each fold."""
    excluded_structures: Sequence[str] = ()
    """The names of structures that are not among the organs, most frequent first."""
    patients_known: bool = False
    """Whether `group` is known to join all scans of each patient."""


@dataclass(frozen=True)
class _DatasetListing:
    """The cases of one data set, before their label files are opened."""

    path: Path
    directory: Path
    organ_names: OrganNames
    cases: list[Case]
    rows: list[Row] | None = None


def read_datasets(
    paths: Sequence[Path], series: int | str | None = None, allow_gaps: bool = False
) -> Dataset:
    """Merge the data sets at `paths`. Splits are kept only if there is exactly one."""
    listings = list(map(_list_dataset, dict.fromkeys(map(to_path, paths))))
    entries = [_list_structure_entries(listing) for listing in listings]
    organ_names, keeps_file_numbers = _merge_organ_names(listings, entries)
    cases: list[Case] = []
    excluded_counts: Counter[str] = Counter()
    for listing, listing_entries in zip(listings, entries, strict=True):
        are_declared = bool(listing.organ_names.names)
        matcher = _StructureMatcher(
            listing.path,
            listing.organ_names if are_declared else organ_names,
            are_declared,
            excluded_counts,
        )
        # One data set's contours say nothing of an organ that only another one names.
        unnamed_ids = frozenset(organ_names.names.keys() - matcher.organ_names.names.keys())
        for index, (case, case_entries) in enumerate(
            zip(listing.cases, listing_entries, strict=True)
        ):
            is_plain = case_entries is None and (keeps_file_numbers or are_declared)
            not_contoured_ids = (
                _parse_not_contoured(listing.rows[index], matcher.organ_names)
                if listing.rows
                else frozenset()
            )
            structures = None if is_plain else matcher.map_structures(case_entries or [])
            declares_absences = (
                not is_plain or not listing.rows or "not_contoured" in listing.rows[index].cells
            )
            cases.append(
                replace(
                    case,
                    not_contoured=not_contoured_ids | unnamed_ids,
                    structures=structures,
                    declares_absences=declares_absences,
                )
            )
    options = ReadOptions.from_arguments(series, allow_gaps)
    dataset_paths = [listing.path for listing in listings for _ in listing.cases]
    cases = [case.with_default_options(options) for case in cases]
    _reject_duplicates(cases, dataset_paths)
    cases, patients_known = group_by_patient(cases)
    renamed_cases = assign_unique_names(cases)
    final_names = {old.name: new.name for old, new in zip(cases, renamed_cases, strict=True)}
    splits = read_splits(listings[0].directory, final_names) if len(listings) == 1 else None
    names = dict(sorted(organ_names.names.items()))
    excluded_names = [name for name, _ in excluded_counts.most_common()]
    return Dataset(renamed_cases, names, splits, excluded_names, patients_known)


def _list_dataset(path: Path) -> _DatasetListing:
    with translate_read_errors(path):
        if not path.is_dir():
            return _read_case_table(path)
        listing = _read_directory(DirectoryListing.from_path(path))
        known_paths = [
            listing.path,
            *(path / name for name in ("imagesTs", "labelsTs", "meta.csv")),
        ]
        note_unused_files(path, listing.cases, known_paths)
        return replace(listing, path=path)


def _read_directory(directory: DirectoryListing) -> _DatasetListing:
    path, is_nnunet = directory.path, directory.has_subdirectory("imagesTr")
    if not is_nnunet and (table := find_case_table(directory)):
        return _read_case_table(table)
    description = read_description(path)
    if is_nnunet or description.training:
        cases = list_training_cases(directory, description)
    else:
        cases = _list_totalsegmentator_cases(directory)
    if cases:
        cases = apply_default_options(cases, description.options)
        return _DatasetListing(path, path, description.organ_names, cases)
    raise InputError(
        path,
        "not a data set: expected imagesTr and labelsTr, a directory for each case with "
        f"{TOTALSEGMENTATOR_SCAN} and {TOTALSEGMENTATOR_MASKS}, or a table with image and labels",
    )


def _read_case_table(table: Path) -> _DatasetListing:
    if has_suffix(table, (*VOLUME_SUFFIXES, *DICOM_SUFFIXES)):
        raise InputError(table, "a scan, not a data set: list scans and their labels in a CSV")
    description = read_description(table.parent)
    pairs = read_case_rows(table, ["image", "labels"])
    cases = [
        replace(
            case,
            labels=resolve_header(row.get_path("labels")),
            group=normalize_id(row.get_text("group")) or None,
        )
        for case, row in pairs
    ]
    cases = apply_default_options(cases, description.options)
    return _DatasetListing(
        table, table.parent, description.organ_names, cases, [row for _, row in pairs]
    )


def _list_totalsegmentator_cases(root: DirectoryListing) -> list[Case]:
    is_case = is_totalsegmentator_case
    directories = (
        [root] if is_case(root) else map_files(DirectoryListing.from_path, root.subdirectories)
    )
    if not any(map(is_case, directories)):
        return []
    return [
        Case(
            create_case(directory.path).name,
            directory.path / TOTALSEGMENTATOR_SCAN,
            directory.path / TOTALSEGMENTATOR_MASKS,
        )
        for directory in directories
        # A case that lacks one of the two fails alone.
        if directory.has_file(TOTALSEGMENTATOR_SCAN)
        or directory.has_subdirectory(TOTALSEGMENTATOR_MASKS)
    ]


def _list_structure_entries(listing: _DatasetListing) -> list[list[StructureEntry] | None]:
    images = {case.labels: case.image for case in listing.cases}

    def list_entries(labels: Path) -> list[StructureEntry] | None:
        try:
            return list_structure_entries(labels, images[labels])
        except InputError:
            return []  # Opening the case raises the same error, which fails only that case.

    return map_files(list_entries, [case.labels for case in listing.cases if case.labels])


def _merge_organ_names(
    listings: Sequence[_DatasetListing], entries: Sequence[Sequence[list[StructureEntry] | None]]
) -> tuple[OrganNames, bool]:
    """Return all organs, and whether their ids also apply to label maps without names."""
    names: dict[int, str] = {}
    aliases: dict[int, list[str]] = {}
    for listing in listings:
        merge_label_names(listing.path, listing.organ_names.names, names)
        for label, other_names in listing.organ_names.aliases.items():
            aliases.setdefault(label, []).extend(other_names)
    declared = OrganNames(dict(names), aliases)
    name_number_pairs = [
        (entry.name, entry.number)
        for listing, listing_entries in zip(listings, entries, strict=True)
        if not listing.organ_names.names
        for case_entries in listing_entries
        for entry in case_entries or ()
        if entry.is_organ
    ]
    new_names = {
        name for name in {name for name, _ in name_number_pairs} if not declared.find_ids(name)
    }
    name_number_pairs = [(name, number) for name, number in name_number_pairs if name in new_names]
    added = assign_label_ids(name_number_pairs, names)
    return OrganNames(names | added, aliases), all(
        added.get(n or 0) == name for name, n in name_number_pairs
    )


@dataclass
class _StructureMatcher:
    dataset: Path
    organ_names: OrganNames
    are_declared: bool
    excluded_counts: Counter[str]
    _ids: dict[str, int] = field(default_factory=dict)
    _interned: dict[StructureMapping, StructureMapping] = field(default_factory=dict)

    def map_structures(self, entries: Sequence[StructureEntry]) -> StructureMapping:
        # An organ that dataset.json names without a side takes the structures of both sides.
        matches = {
            entry.name: self._find_id(entry.name) or (entry.label and self._find_id(entry.label))
            for entry in entries
        }
        self.excluded_counts.update(name for name, label in matches.items() if not label)
        ids = {name: label for name, label in matches.items() if label}
        masked = frozenset(
            ids[entry.name] for entry in entries if entry.is_mask and entry.name in ids
        )
        mapping = StructureMapping(tuple(sorted(ids.items())), masked, self.are_declared)
        # Cases with equal masks then share one object, which is pickled once.
        return self._interned.setdefault(mapping, mapping)

    def _find_id(self, name: str) -> int:
        if name not in self._ids:
            ids = self.organ_names.find_ids(name)
            if len(ids) > 1:
                both = " and ".join(self.organ_names.names[label] for label in ids[:2])
                raise InputError(self.dataset, f"{name} matches both {both}: fix dataset.json")
            self._ids[name] = ids[0] if ids else 0
        return self._ids[name]


def _reject_duplicates(cases: Sequence[Case], dataset_paths: Sequence[Path]) -> None:
    """Two series of one directory are two cases, and not duplicates."""
    seen = set()
    for case, dataset_path in zip(cases, dataset_paths, strict=True):
        with translate_read_errors(case.image):
            key = str(case.image.resolve()), case.read_options.series
        if key in seen:
            raise InputError(dataset_path, f"{case.image} is listed twice")
        seen.add(key)


def _parse_not_contoured(row: Row, organ_names: OrganNames) -> frozenset[int]:
    label_ids: set[int] = set()
    cell = row.get_text("not_contoured")
    if is_missing(cell) and not organ_names.find_ids(cell):
        return frozenset()
    for item in [cell] if organ_names.find_ids(cell) else re.split(r"[,;|\n]", cell):
        label_ids.update(
            organ_names.find_ids(item.strip()) or _parse_label_ids(row, item.split(), organ_names)
        )
    return frozenset(label_ids)


def _parse_label_ids(row: Row, words: list[str], organ_names: OrganNames) -> list[int]:
    ids = {get_id_key(name): label for label, name in organ_names.names.items()}
    words, label_ids = list(map(get_id_key, words)), []
    while words:
        # Names may contain spaces, so the longest sequence of words that is a name is taken.
        length = next((n for n in range(len(words), 1, -1) if " ".join(words[:n]) in ids), 1)
        name, words = " ".join(words[:length]), words[length:]
        number = int(digits[1]) if (digits := re.fullmatch(r"(\d{1,9})(\.0+)?", name)) else 0
        label = ids.get(name) or number or next(iter(organ_names.find_ids(name)), 0)
        if label == 0 or (organ_names.names and label not in organ_names.names):
            known = ", ".join(organ_names.names.values()) or "ids, as there is no dataset.json"
            raise row.make_error(f"not_contoured has {name!r}; expected any of: {known}")
        label_ids.append(label)
    return label_ids
