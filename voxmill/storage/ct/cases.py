"""A CT case, and the cases that a directory or a table lists."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from voxmill.errors import InputError
from voxmill.storage.case_names import get_stem, make_unique_names
from voxmill.storage.ct.case_options import OPTION_NAMES, apply_options
from voxmill.storage.ct.images.file_types import (
    DICOM_SUFFIXES,
    SLICER_SUFFIXES,
    VOLUME_SUFFIXES,
    list_volumes,
    resolve_header,
    walk_dicom_files,
)
from voxmill.storage.ct.images.readers import list_header_and_data_files
from voxmill.storage.ct.images.volume import DEFAULT_READ_OPTIONS, ReadOptions
from voxmill.storage.ct.labels.readers import list_label_files
from voxmill.storage.filesystem import DirectoryListing, has_suffix
from voxmill.storage.identifiers import normalize_id
from voxmill.storage.skipped_files import note_skipped_files
from voxmill.storage.tables.cells import is_missing
from voxmill.storage.tables.reader import Row, find_table, read_table

TOTALSEGMENTATOR_SCAN, TOTALSEGMENTATOR_MASKS = "ct.nii.gz", "segmentations"
_METADATA_FILES = ("dataset.json", "splits_final.json", "DICOMDIR")


@dataclass(frozen=True)
class StructureMapping:
    """Maps the structure names in a case's labels to label ids."""

    ids: tuple[tuple[str, int], ...] = ()
    masked: frozenset[int] = frozenset()
    """The ids that have a mask. Only these can be absent: any other is just not contoured."""
    are_declared: bool = False
    """Whether dataset.json names the organs, and so allows several structures of one name."""


@dataclass(frozen=True)
class Case:
    name: str
    image: Path
    labels: Path | None = None
    group: str | None = None
    """Cases of one group, such as one patient's scans, stay together in cross-validation."""
    not_contoured: frozenset[int] = frozenset()
    """Label ids that were not contoured: unknown in this case, not absent."""
    read_options: ReadOptions = DEFAULT_READ_OPTIONS
    structures: StructureMapping | None = None
    """None for a plain label map."""
    declares_absences: bool = True
    """Whether its format or its table defines the meaning of an organ that the labels lack."""

    def with_default_options(self, defaults: ReadOptions) -> "Case":
        """Apply command-line options. A series from the case's own row takes precedence."""
        series = self.read_options.series or defaults.series
        return replace(
            self,
            read_options=replace(self.read_options, series=series, allow_gaps=defaults.allow_gaps),
        )


def create_case(image: Path) -> Case:
    image = resolve_header(image)
    return Case(get_stem(image, (*SLICER_SUFFIXES, *VOLUME_SUFFIXES, *DICOM_SUFFIXES)), image)


def assign_unique_names(cases: Sequence[Case]) -> list[Case]:
    names = make_unique_names([case.name for case in cases], [case.image for case in cases])
    return [replace(case, name=name) for case, name in zip(cases, names, strict=True)]


def apply_default_options(cases: Sequence[Case], options: Mapping[str, str]) -> list[Case]:
    """`options` are those of dataset.json. A case's own row takes precedence."""
    return [replace(case, read_options=apply_options(case.read_options, options)) for case in cases]


def note_unused_files(directory: Path, cases: Sequence[Case], known_paths: Iterable[Path]) -> None:
    """Add a note on the files under `directory` that belong to no case and no known path."""
    used = [*known_paths, *(directory / name for name in _METADATA_FILES)]
    used += [path for case in cases for path in _list_case_files(case)]
    remedy = f"Scans are DICOM or end in {', '.join(VOLUME_SUFFIXES)}; a data set's must be listed"
    note_skipped_files(directory, used, remedy)


def _list_case_files(case: Case) -> Iterator[Path]:
    for path in filter(None, (case.image, case.labels)):
        files = [path]
        # An unreadable case fails with a message of its own.
        with suppress(InputError, OSError):
            if has_suffix(path, VOLUME_SUFFIXES):
                files = list_header_and_data_files(path)
            elif path is case.labels:
                files = list_label_files(path, case.image)
            elif path.is_dir():
                files = [*walk_dicom_files(DirectoryListing.from_path(path)), path / "DICOMDIR"]
        yield from files


def list_cases(directory: DirectoryListing, subdirectory_name: str) -> list[Case]:
    """Return a case for each volume file directly in the subdirectory."""
    if not directory.has_subdirectory(subdirectory_name):
        return []
    return list(
        map(
            create_case,
            list_volumes(DirectoryListing.from_path(directory.path / subdirectory_name)),
        )
    )


def select_channel(cases: Sequence[Case], channel: int) -> list[Case]:
    """Return the nnU-Net images that belong to `channel`."""
    suffix = f"_{channel:04}"
    return [
        replace(case, name=case.name.removesuffix(suffix)) if channel else case
        for case in cases
        if case.image.name.rpartition("_")[2].startswith(f"{channel:04}.")
    ]


def is_totalsegmentator_case(directory: DirectoryListing) -> bool:
    return directory.has_file(TOTALSEGMENTATOR_SCAN) and directory.has_subdirectory(
        TOTALSEGMENTATOR_MASKS
    )


def find_case_table(directory: DirectoryListing) -> Path | None:
    """Return the table of cases in `directory`, or None."""
    return find_table(["image"], directory.files)


def read_case_rows(table: Path, required: Sequence[str]) -> list[tuple[Case, Row]]:
    """Return each row with its case, which has only its name, image and read options set."""
    rows = read_table(
        table, required, ["labels", "case", "group", "not_contoured", "series", *OPTION_NAMES]
    )
    if not rows:
        raise InputError(table, "lists no cases")
    images = [row.get_path("image") for row in rows]
    image_counts = Counter(map(str, images))
    first_rows: dict[str, Row] = {}
    pairs = []
    for row, image in zip(rows, images, strict=True):
        row.check_computed("case", "group", "not_contoured", "series")
        requested_series = None if is_missing(row.get_text("series")) else row.get_text("series")
        try:
            cells = {name: row.get_text(name) for name in OPTION_NAMES}
            read_options = apply_options(
                ReadOptions.from_arguments(requested_series, allow_gaps=False), cells
            )
        except ValueError as error:
            raise row.make_error(str(error)) from None
        case = replace(create_case(image), read_options=read_options)
        series = case.read_options.series
        if name := normalize_id(row.get_text("case")):
            first = first_rows.setdefault(name, row)
            if first is not row:
                raise row.make_error(f"case {name} is already in row {first.number}")
            case = replace(case, name=name)
        elif series and image_counts[str(image)] > 1 and "." not in series:
            # A UID, which has dots, would put patient data into the name.
            case = replace(case, name=f"{case.name}_{series}")
        pairs.append((case, row))
    return pairs
