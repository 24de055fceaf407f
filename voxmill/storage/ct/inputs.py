"""Finds the scans that a command's INPUT arguments refer to."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from voxmill.errors import InputError
from voxmill.storage.ct.cases import (
    TOTALSEGMENTATOR_MASKS,
    TOTALSEGMENTATOR_SCAN,
    Case,
    apply_default_options,
    assign_unique_names,
    create_case,
    find_case_table,
    is_totalsegmentator_case,
    list_cases,
    note_unused_files,
    read_case_rows,
    select_channel,
)
from voxmill.storage.ct.dataset_json import DatasetDescription, read_description
from voxmill.storage.ct.images import file_types
from voxmill.storage.ct.images.volume import ReadOptions
from voxmill.storage.ct.labels.names import OrganNames
from voxmill.storage.filesystem import DirectoryListing, has_suffix, to_path
from voxmill.storage.notes import add_note
from voxmill.storage.skipped_files import is_store_or_array
from voxmill.storage.tables.reader import TABLE_SUFFIXES

if TYPE_CHECKING:
    from voxmill.storage.ct.images.dicom_slices import Series


_LABEL_DIRECTORY_NAMES = ("labels", "labelstr", "labelsts", "masks", "segmentations")


class _SearchResult(NamedTuple):
    cases: list[Case]
    are_dicom: bool = False
    """Whether every case is a DICOM directory that no table lists."""
    is_one_scan: bool = False


def find_scans(
    inputs: Sequence[Path],
    output_directory: Path | None = None,
    series: int | str | None = None,
    allow_gaps: bool = False,
) -> list[Case]:
    """Return a case without labels for each distinct scan.

    An input that is missing or has no scan still becomes a case, so that only that case fails.
    `output_directory` is skipped if it is inside an input directory.
    """
    cases: dict[tuple[str, ReadOptions], Case] = {}
    options = ReadOptions.from_arguments(series, allow_gaps)
    for path in map(to_path, inputs):
        nested_output = (
            output_directory
            if output_directory and _is_within(output_directory.parent, path)
            else None
        )
        input_cases = _find_cases(path, options.series is not None, nested_output)
        input_cases = [
            case
            for case in input_cases
            if not (nested_output and _is_within(case.image, nested_output))
        ]
        for listed_case in input_cases or [create_case(path)]:
            case = listed_case.with_default_options(options)
            key = str(case.image), case.read_options
            if key not in cases or cases[key].read_options.reject_label_map:
                cases[key] = case
    return assign_unique_names(list(cases.values()))


def _is_within(path: Path, directory: Path) -> bool:
    """Whether `path` is `directory` or is inside it."""
    inner, outer = (to_path(item).resolve().parts for item in (path, directory))
    return inner[: len(outer)] == outer


def _find_cases(path: Path, by_study: bool, output_directory: Path | None) -> list[Case]:
    # Opening the case raises the same error.
    with suppress(OSError):
        if path.is_dir():
            known_paths = [output_directory] if output_directory else []
            cases, are_dicom, _ = _search_directory(
                DirectoryListing.from_path(path), by_study, output_directory, known_paths
            )
            if are_dicom and _are_one_examination([case.image for case in cases]):
                cases = [create_case(path)]
            note_unused_files(path, cases, known_paths)
            return cases
        if has_suffix(path, TABLE_SUFFIXES) and path.is_file():
            return _read_table_cases(path, [])
    return [create_case(path)]


def _read_table_cases(table: Path, known_paths: list[Path]) -> list[Case]:
    pairs = read_case_rows(table, ["image"])
    known_paths += [table, *(row.get_path("labels") for _, row in pairs if row.get_text("labels"))]
    return apply_default_options(
        [case for case, _ in pairs], _read_optional_description(table.parent).options
    )


def _read_optional_description(directory: Path) -> DatasetDescription:
    """Scans can be labelled even if the description of their labels is invalid."""
    try:
        return read_description(directory)
    except InputError as error:
        add_note(error.path, f"ignored: {error.cause}")
        return DatasetDescription(OrganNames())


def _skip_label_directories(directory: DirectoryListing, known_paths: list[Path]) -> None:
    for subdirectory in directory.subdirectories:
        if subdirectory.name.lower() in _LABEL_DIRECTORY_NAMES:
            add_note(subdirectory, "skipped, since a directory of this name contains labels")
            known_paths.append(subdirectory)


def _search_directory(
    directory: DirectoryListing,
    by_study: bool,
    output_directory: Path | None,
    known_paths: list[Path],
) -> _SearchResult:
    """With `by_study`, a study whose series have a directory each is one case to select from.

    Appends to `known_paths` the tables that it reads and the labels that it recognises.
    """
    if is_store_or_array(directory):
        return _SearchResult([], are_dicom=True)
    if directory.has_subdirectory("imagesTr") or directory.has_subdirectory("imagesTs"):
        known_paths += [directory.path / "labelsTr", directory.path / "labelsTs"]
        return _SearchResult(_list_nnunet_scans(directory))
    directory_case = create_case(directory.path)
    if is_totalsegmentator_case(directory):
        known_paths.append(directory.path / TOTALSEGMENTATOR_MASKS)
        return _SearchResult([Case(directory_case.name, directory.path / TOTALSEGMENTATOR_SCAN)])
    if table := find_case_table(directory):
        return _SearchResult(_read_table_cases(table, known_paths))

    cases = [
        replace(create_case(file), read_options=ReadOptions(reject_label_map=True))
        for file in file_types.list_volumes(directory)
        if not has_suffix(file, file_types.SLICER_SUFFIXES)
    ]
    if any(map(file_types.is_dicom, directory.files)):
        if volumes := _find_single_file_scans(directory):
            cases += map(create_case, volumes)
        else:
            return _SearchResult([directory_case, *cases], not cases, not cases)
    _skip_label_directories(directory, known_paths)
    scan_directories, are_dicom = [], not cases
    for subdirectory in directory.subdirectories:
        if subdirectory.name.lower() in _LABEL_DIRECTORY_NAMES or (
            output_directory and _is_within(subdirectory, output_directory)
        ):
            continue
        try:
            result = _search_directory(
                DirectoryListing.from_path(subdirectory), by_study, output_directory, known_paths
            )
        except OSError:
            result = _SearchResult([create_case(subdirectory)])
        are_dicom &= result.are_dicom
        if result.is_one_scan:
            # The outer directory names the patient, and inner ones name a study or a series.
            scan_directories.append(subdirectory)
        else:
            cases += result.cases
    if not cases and _are_one_scan(scan_directories, by_study):
        return _SearchResult([directory_case], True, True)
    is_one_scan = not cases and len(scan_directories) == 1
    cases += map(create_case, scan_directories)
    return _SearchResult(sorted(cases, key=lambda case: case.image.parts), are_dicom, is_one_scan)


def _list_nnunet_scans(directory: DirectoryListing) -> list[Case]:
    cases = list_cases(directory, "imagesTr") + list_cases(directory, "imagesTs")
    description = _read_optional_description(directory.path)
    if description.ct_channel is not None:
        cases = select_channel(cases, description.ct_channel)
    return apply_default_options(cases, description.options)


def _find_single_file_scans(directory: DirectoryListing) -> list[Path]:
    """Return the directory's multiframe files, if they are whole scans of different studies."""
    from voxmill.storage.ct.images.dicom_slices import read_slices

    volumes, unreadable, studies = [], [], set()
    for file in file_types.list_dicom_files(directory):
        try:
            slices = read_slices(file)
        except InputError:
            unreadable.append(file)
            continue
        if len(slices) == 1:
            return []
        if slices:
            volumes.append(file)
            studies.add(slices[0].series.study or slices[0].series.uid)
    return sorted(volumes + unreadable) if len(studies) > 1 else []


def _are_one_scan(directories: Sequence[Path], by_study: bool) -> bool:
    """Whether these are parts of one series, or one series with its contours and reports."""
    return bool(
        _read_related_series(directories, lambda series: (by_study and series.study) or series.uid)
    )


def _are_one_examination(directories: Sequence[Path]) -> bool:
    """Anonymisers may give all patients one study, but then the series' numbers recur."""
    all_series = _read_related_series(directories, lambda series: series.study or series.uid)
    return (
        0
        < len({series.uid for series in all_series})
        == len({series.number for series in all_series})
    )


def _read_related_series(
    directories: Sequence[Path], get_group_key: Callable[["Series"], str]
) -> list["Series"]:
    """Return the first series of each of several directories, if all have one group key."""
    if len(directories) < 2:
        return []
    from voxmill.storage.ct.images.dicom_slices import read_slices

    series_by_start: dict[object, Series] = {}
    for directory in directories:
        try:
            files = file_types.walk_dicom_files(DirectoryListing.from_path(directory))
            first = next((image for file in files for image in read_slices(file)), None)
        except (InputError, OSError):
            return []
        if first:
            # Copies of one series start at the same position, and stay cases of their own.
            start = first.series.uid, first.position_mm
            if start in series_by_start or get_group_key(first.series) != get_group_key(
                next(iter(series_by_start.values()), first.series)
            ):
                return []
            series_by_start[start] = first.series
    return list(series_by_start.values())
