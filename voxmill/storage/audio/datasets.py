"""Finds recordings in a data set's table, in directories, or by their paths."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from voxmill.errors import InputError
from voxmill.storage.audio.audio_files import AUDIO_SUFFIXES
from voxmill.storage.case_names import get_stem, make_unique_names
from voxmill.storage.filesystem import DirectoryListing, has_suffix, translate_read_errors
from voxmill.storage.identifiers import get_id_key
from voxmill.storage.skipped_files import is_store_or_array, note_skipped_files
from voxmill.storage.tables import cells
from voxmill.storage.tables.reader import TABLE_SUFFIXES, Row, find_table, read_table

_COLUMNS = ("file", "user", "labels")


@dataclass(frozen=True)
class Recording:
    path: Path
    name: str = ""
    user: str = ""
    """In lower case. Empty if it is not known."""
    labels: Path | None = None
    tier: str = ""
    scores: Mapping[str, float] = field(default_factory=dict)
    table_path: Path | None = None
    error: InputError | None = None
    """The error in its row. It is raised later, so that only this recording fails."""

    @property
    def table_name(self) -> str:
        return self.table_path.name if self.table_path else ""


def read_datasets(
    paths: Sequence[Path], score_columns: Sequence[str], max_score: int
) -> list[Recording]:
    """Return the rows of the tables. `score_columns` are optional, from 0 to `max_score`."""
    recordings = []
    first_rows: dict[Path, Row] = {}
    for path in dict.fromkeys(paths):
        for row in _read_rows(_find_dataset_table(path), _COLUMNS, score_columns):
            recording = _parse_row(row)
            try:
                first = first_rows.setdefault(row.get_path("file").resolve(), row)
                if first is not row:
                    raise row.make_error(
                        f"the file is already in row {first.number} of {first.table}"
                    )
                if not recording.user:
                    raise row.make_error("the user cell is empty")
                row.check_computed("user")
                filled_columns = [
                    name for name in score_columns if not cells.is_missing(row.get_text(name))
                ]
                scores = {name: _parse_score(row, name, max_score) for name in filled_columns}
                recordings.append(replace(recording, labels=row.get_path("labels"), scores=scores))
            except InputError as error:
                recordings.append(replace(recording, error=error))
    _note_skipped_files(paths, recordings, "To use a recording, list it in the data set's table")
    return _assign_names(recordings)


def find_recordings(inputs: Sequence[Path]) -> list[Recording]:
    """Return each recording once. An input without recordings becomes one that has `error`."""
    by_path: dict[Path, Recording] = {}
    for path in inputs:
        try:
            recordings = _list_recordings(path)
        except InputError as error:
            recordings = [Recording(path, error=error)]
        for recording in recordings:
            by_path.setdefault(recording.path, recording)
    _note_skipped_files(inputs, by_path.values(), "To read one as a recording, name it")
    return _assign_names(list(by_path.values()))


def list_input_files(recordings: Iterable[Recording]) -> list[Path]:
    """Return all files that a result can depend on: audio, label tracks and tables."""
    files = (
        file
        for recording in recordings
        for file in (recording.path, recording.labels, recording.table_path)
    )
    return list(dict.fromkeys(filter(None, files)))


def _note_skipped_files(
    inputs: Sequence[Path], recordings: Iterable[Recording], remedy: str
) -> None:
    used_paths = list_input_files(recordings)
    for path in dict.fromkeys(inputs):
        # A directory that cannot be listed has already failed as a case.
        with suppress(OSError):
            if path.is_dir():
                note_skipped_files(path, used_paths, remedy)


def _list_recordings(path: Path) -> list[Recording]:
    with translate_read_errors(path):
        if path.is_dir():
            if files := _list_audio_files(DirectoryListing.from_path(path)):
                return [Recording(file) for file in files]
            raise InputError(path, "contains no audio or video files")
    if has_suffix(path, TABLE_SUFFIXES):
        return [_parse_row(row) for row in _read_rows(path, ["file"])]
    return [Recording(path)]


def _list_audio_files(directory: DirectoryListing) -> list[Path]:
    files = [file for file in directory.files if has_suffix(file, AUDIO_SUFFIXES)]
    subdirectories = (
        []
        if is_store_or_array(directory)
        else map(DirectoryListing.from_path, directory.subdirectories)
    )
    return files + [
        file for subdirectory in subdirectories for file in _list_audio_files(subdirectory)
    ]


def _find_dataset_table(path: Path) -> Path:
    with translate_read_errors(path):
        files = DirectoryListing.from_path(path).files if path.is_dir() else None
    if files is None and not has_suffix(path, AUDIO_SUFFIXES):
        return path
    if table := find_table(_COLUMNS, files or []):
        return table
    raise InputError(path, f"expected one table with the columns {', '.join(_COLUMNS)}")


def _read_rows(
    table: Path, required: Sequence[str], score_columns: Sequence[str] = ()
) -> list[Row]:
    rows = read_table(table, required, [*_COLUMNS, "tier", *score_columns])
    if not rows:
        raise InputError(table, "lists no recordings")
    return rows


def _parse_row(row: Row) -> Recording:
    try:
        labels = row.get_path("labels") if row.get_text("labels") else None
        user = get_id_key(row.get_text("user"))
        return Recording(
            row.get_path("file"), "", user, labels, row.get_text("tier"), table_path=row.table
        )
    except InputError as error:
        return Recording(
            row.table.with_name(f"row {row.number}"), table_path=row.table, error=error
        )


def _parse_score(row: Row, column: str, max_score: int) -> float:
    text = row.get_text(column)
    with suppress(ValueError):
        # No score has a thousands separator, so a comma is a decimal mark.
        if 0 <= (score := cells.parse_number(text.replace(",", "."))) <= max_score:
            return score
    raise row.make_error(f"{column} is {text!r}; expected a score from 0 to {max_score}")


def _assign_names(recordings: Sequence[Recording]) -> list[Recording]:
    paths = [recording.path for recording in recordings]
    names = make_unique_names([get_stem(path, AUDIO_SUFFIXES) for path in paths], paths)
    return [
        replace(recording, name=name) for recording, name in zip(recordings, names, strict=True)
    ]
