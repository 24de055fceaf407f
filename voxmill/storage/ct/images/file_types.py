"""Identifies file types by name and signature, without parsing."""

import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from voxmill.storage.filesystem import DirectoryListing, has_suffix, is_local, read_prefix

NIFTI_SUFFIXES = (".nii.gz", ".nii")
PAIR_SUFFIXES = (".hdr.gz", ".hdr")
"""The header of a NIfTI or Analyze 7.5 pair, whose voxels are in an .img file."""
NRRD_SUFFIXES = (".nrrd", ".nhdr")
SLICER_SUFFIXES = (".seg.nrrd", ".seg.nhdr")
TEXT_HEADER_SUFFIXES = (*NRRD_SUFFIXES, ".mha", ".mhd")
VOLUME_SUFFIXES = (*NIFTI_SUFFIXES, *PAIR_SUFFIXES, *TEXT_HEADER_SUFFIXES)
DICOM_SUFFIXES = (".dcm", ".dicom", ".ima")

_PREAMBLE_BYTES = 128
# Old files have no preamble, and start with the character set or the image type.
_FIRST_TAGS = (b"\x08\x00\x00\x00\x04\x00", b"\x08\x00\x05\x00", b"\x08\x00\x08\x00")
_COUNTERS = re.compile(r"[0-9a-f]{8,}|\d", re.IGNORECASE)


def find_pair_file(path: Path, suffix: str) -> Path | None:
    """Return the ".hdr" or ".img" file, with or without ".gz", of the pair that `path` is in."""
    if not (match := re.fullmatch(r"(.+)\.(hdr|img)(\.gz)?", path.name, re.IGNORECASE)):
        return None
    suffixes = [suffix + (match[3] or ""), suffix, f"{suffix}.gz", suffix.upper()]
    candidates = (path.with_name(match[1] + candidate_suffix) for candidate_suffix in suffixes)
    return next((file for file in candidates if file.is_file()), None)


def resolve_header(path: Path) -> Path:
    """Return the header of an .img file that has one, and any other path unchanged."""
    return (has_suffix(path, (".img", ".img.gz")) and find_pair_file(path, ".hdr")) or path


def list_volumes(directory: DirectoryListing) -> list[Path]:
    return [file for file in directory.files if has_suffix(file, VOLUME_SUFFIXES)]


def is_dicom(file: Path) -> bool:
    """Whether this is a DICOM file other than a disc's index."""
    if file.name.upper() == "DICOMDIR" or has_suffix(file, VOLUME_SUFFIXES):
        return False
    if has_suffix(file, DICOM_SUFFIXES):
        return True
    if is_local(file) and not file.is_file():
        return False
    prefix = read_prefix(file, _PREAMBLE_BYTES + 4)
    return prefix[_PREAMBLE_BYTES:] == b"DICM" or prefix.startswith(_FIRST_TAGS)


def list_dicom_files(directory: DirectoryListing) -> list[Path]:
    """Return the DICOM files directly in `directory`, and any with the same name pattern.

    That avoids opening each file, and is the only way to find one that is truncated in its
    preamble.
    """
    by_pattern = defaultdict(list)
    for file in directory.files:
        by_pattern[_COUNTERS.sub("", file.name)].append(file)
    return [file for files in by_pattern.values() if any(map(is_dicom, files)) for file in files]


def walk_dicom_files(directory: DirectoryListing) -> Iterator[Path]:
    """Yield the DICOM files in `directory` and its subdirectories."""
    yield from list_dicom_files(directory)
    for subdirectory in map(DirectoryListing.from_path, directory.subdirectories):
        if not subdirectory.has_file("zarr.json"):
            yield from walk_dicom_files(subdirectory)
