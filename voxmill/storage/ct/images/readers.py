"""Reads NIfTI, DICOM, NRRD and MetaImage volumes through one interface.

Each format's library is imported only when a file of that kind is opened.
"""

from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from voxmill.errors import InputError
from voxmill.storage.ct.images import file_types, text_headers
from voxmill.storage.ct.images.label_detection import is_label_map
from voxmill.storage.ct.images.payload import PayloadVolume
from voxmill.storage.ct.images.volume import AIR_HU, DEFAULT_READ_OPTIONS, ReadOptions, Volume
from voxmill.storage.filesystem import (
    DirectoryListing,
    cache_remote_file,
    has_suffix,
    read_prefix,
    to_path,
    translate_read_errors,
)

# Increment it when a format other than single-file NIfTI gives a new result for the same bytes.
_READER_VERSION = 2


def sort_paths(files: Iterable[Path]) -> list[Path]:
    return sorted(files, key=lambda file: file.parts)


def list_volume_files(path: Path) -> list[Path]:
    """Return the sorted files that a volume consists of."""
    path = to_path(path)
    with translate_read_errors(path):
        if path.is_dir():
            if files := sort_paths(file_types.walk_dicom_files(DirectoryListing.from_path(path))):
                return files
            raise InputError(path, "the directory contains no DICOM files and no other scan")
        _require_content(path)
        return list_header_and_data_files(path)


def list_header_and_data_files(file: Path) -> list[Path]:
    if has_suffix(file, file_types.TEXT_HEADER_SUFFIXES):
        return sort_paths({file, text_headers.find_payload(file).path})
    if has_suffix(file, file_types.PAIR_SUFFIXES):
        return sort_paths(
            [file, file_types.find_pair_file(file, ".img") or file.with_suffix(".img")]
        )
    return [file]


def get_reader_key(path: Path, options: ReadOptions) -> list[object]:
    """Return what a volume depends on besides its files' bytes, for a key in the store."""
    if has_suffix(path, file_types.NIFTI_SUFFIXES):
        # Opening validates the header, also where the store already has the voxels.
        grid = open_volume(path, AIR_HU, options).grid
        return [grid.to_json()] if options.orientation or options.spacing_mm else []
    if has_suffix(path, file_types.VOLUME_SUFFIXES):
        options = replace(options, series=None, allow_gaps=False)
    return [_READER_VERSION, replace(options, align_labels=None, reject_label_map=False)]


def open_volume(
    path: Path, background: int = AIR_HU, options: ReadOptions = DEFAULT_READ_OPTIONS
) -> Volume:
    """Parse and validate the headers of a file or a DICOM directory.

    `background` replaces missing values such as NaN. Use 0 for a label map.
    """
    path = to_path(path)
    with translate_read_errors(path):
        if not path.is_dir():
            volume = open_volume_file(path, background, options)
            if options.reject_label_map and is_label_map(volume):
                raise InputError(
                    path,
                    "is a label map, not a scan: move it to a subdirectory named labels, or name "
                    "the file itself as an input",
                )
            return volume
        from voxmill.storage.ct.images.dicom_series import open_series

        return open_series(path, list_volume_files(path), background, options)


def open_volume_file(
    path: Path, background: int, options: ReadOptions = DEFAULT_READ_OPTIONS
) -> Volume:
    """Like `open_volume`, for a path that is not a directory."""
    with translate_read_errors(path), cache_remote_file(path):
        _require_content(path)
        if has_suffix(path, (*file_types.NIFTI_SUFFIXES, *file_types.PAIR_SUFFIXES)):
            from voxmill.storage.ct.images.nifti import open_nifti

            return open_nifti(path, background, options)
        if has_suffix(path, file_types.TEXT_HEADER_SUFFIXES):
            return text_headers.open_with_text_header(path, background, options)
        if file_types.is_dicom(path):
            from voxmill.storage.ct.images.dicom_series import open_series

            return open_series(path, [path], background, options)
    suffixes = ", ".join(file_types.VOLUME_SUFFIXES)
    raise InputError(path, f"not a scan: expected DICOM, or a name that ends in one of {suffixes}")


def round_to_labels(volume: Volume) -> Volume:
    """Round rescaled integers: nibabel scales floats to an integer type, so 1 reads as 0.988."""
    if not isinstance(volume, PayloadVolume) or volume.stored.kind == "f":
        return volume
    return replace(volume, rescale=replace(volume.rescale, labels=abs(volume.rescale.slope) < 1))


def _require_content(file: Path) -> None:
    if not read_prefix(file, 1):
        raise InputError(file, "the file is empty")
