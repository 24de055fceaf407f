"""Labels that name their structures: masks in a directory, .seg.nrrd, DICOM-SEG and RTSTRUCT.

A plain label map has only numbers, and is read like a scan by `images`.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from voxmill.errors import InputError
from voxmill.storage.ct.images import file_types
from voxmill.storage.ct.images.readers import (
    list_header_and_data_files,
    list_volume_files,
    open_volume,
    round_to_labels,
    sort_paths,
)
from voxmill.storage.ct.images.volume import DEFAULT_READ_OPTIONS, ReadOptions, Volume
from voxmill.storage.ct.labels import masks, slicer
from voxmill.storage.ct.labels.alignment import (
    align_grid,
    get_label_options,
    require_overlap,
    require_untruncated_organs,
)
from voxmill.storage.ct.labels.names import get_name_key
from voxmill.storage.ct.labels.runs import RasterizedVolume, Structure
from voxmill.storage.filesystem import (
    DirectoryListing,
    has_suffix,
    map_files,
    translate_read_errors,
)
from voxmill.storage.notes import Note, collect_notes


@dataclass(frozen=True)
class StructureEntry:
    """A structure that a file lists."""

    file: Path
    name: str
    is_mask: bool = False
    """Whether it is the whole file. An empty mask says that the organ is not in the scan."""
    is_organ: bool = True
    number: int | None = None
    """Its value in a file that is also a plain label map."""
    label: str = ""
    """The name as the file spells it. `name` may add what only codes state, such as the side."""


def list_structure_entries(labels: Path, image: Path) -> list[StructureEntry] | None:
    """Return the structures in a file or a directory, or None for a plain label map."""
    with translate_read_errors(labels):
        if has_suffix(labels, file_types.SLICER_SUFFIXES):
            return _list_slicer_entries(labels)
        if has_suffix(labels, file_types.VOLUME_SUFFIXES):
            return None
        if not labels.is_dir():
            return _list_dicom_entries(labels) if file_types.is_dicom(labels) else None
        volumes, dicom = _list_sources(labels, image)
        entries = [entry for file in volumes for entry in _list_volume_entries(file)]
        entries += [
            entry
            for file_entries in map_files(_list_dicom_entries, dicom)
            for entry in file_entries or ()
        ]
    if not entries and str(labels) == str(image):
        raise InputError(labels, "contains no RTSTRUCT, DICOM-SEG or mask beside the scan")
    return entries or None


def list_label_files(labels: Path, image: Path) -> list[Path]:
    """Return the sorted files whose names and content make up a case's labels."""
    with translate_read_errors(labels):
        if not labels.is_dir():
            return list_volume_files(labels)
        volumes, dicom = _list_sources(labels, image)
        files = [
            *dicom,
            *(file for volume in volumes for file in list_header_and_data_files(volume)),
        ]
    if not files:
        raise InputError(labels, "the directory contains no masks and no DICOM files")
    return sort_paths(files)


def open_label_map(
    labels: Path, scan: Volume, options: ReadOptions = DEFAULT_READ_OPTIONS
) -> Volume:
    """Open a plain label map, and check its header against that of the scan."""
    volume = round_to_labels(open_volume(labels, 0, get_label_options(options)))
    volume = replace(volume, grid=align_grid(labels, volume.grid, scan, options.align_labels))
    if options.align_labels is None and scan.slice_corners is None:
        require_untruncated_organs(volume, scan)
    return volume


def open_structures(
    labels: Path,
    ids: Mapping[str, int],
    scan: Volume,
    options: ReadOptions = DEFAULT_READ_OPTIONS,
    merge_equal_names: bool = False,
) -> Volume:
    """The structures that `ids` names, as one label map. Where they overlap, the smaller wins.

    Two non-empty structures with one name are an error, unless `merge_equal_names` is set.
    """
    entries = list_structure_entries(labels, scan.path)
    if entries is None:
        cause = "has only numbers, where other cases name their organs: name them in dataset.json"
        raise InputError(labels, cause)
    by_file: dict[Path, list[StructureEntry]] = {}
    first_files: dict[str, Path] = {}
    for entry in entries:
        if entry.name in ids:
            by_file.setdefault(entry.file, []).append(entry)
            first = first_files.setdefault(get_name_key(entry.name), entry.file)
            if first != entry.file:
                both = f"{first.name} and {entry.file.name} both have {entry.name}"
                raise InputError(labels, f"{both}: keep one, or name that file as the labels")
    if not by_file:
        raise InputError(
            labels,
            f"none of its structures ({', '.join(entry.name for entry in entries[:12])}) is an "
            'organ of the data set: name them under "labels" or "aliases" in dataset.json',
        )
    mask_cache: dict[object, Structure] = {}

    def read_file(file: Path) -> tuple[list[Structure], list[Note]]:
        with collect_notes() as notes:
            return _read_nonempty_structures(by_file[file], scan, options, mask_cache), notes

    results = map_files(read_file, list(by_file))
    structures = [structure for nonempty, _ in results for structure in nonempty]
    if not merge_equal_names:
        _require_distinct_names(labels, structures)
    structures.sort(key=lambda structure: (-structure.volume_mm3, ids[structure.name]))
    grids = {structure.grid for structure in structures}
    grid = grids.pop() if len(grids) == 1 else scan.grid
    dtype = np.dtype(np.int16 if max(ids.values()) < 2**15 else np.int32)
    label_ids = [ids[structure.name] for structure in structures]
    notes = tuple(note.text for _, file_notes in results for note in file_notes)
    return RasterizedVolume(labels, grid, dtype, 0, structures, label_ids, notes=notes)


def _require_distinct_names(labels: Path, structures: Sequence[Structure]) -> None:
    counts = Counter(get_name_key(structure.name) for structure in structures)
    if name := next(
        (item.name for item in structures if counts[get_name_key(item.name)] > 1), None
    ):
        raise InputError(
            labels,
            f"{counts[get_name_key(name)]} structures are named {name}: rename them, or list "
            'that name under "labels" in dataset.json to merge them into one organ',
        )


def _list_sources(labels: Path, image: Path) -> tuple[list[Path], list[Path]]:
    """Return a directory's volume files, except the scan itself, and its DICOM files."""
    directory = DirectoryListing.from_path(labels)
    scan_name = image.name if str(image.parent.resolve()) == str(labels.resolve()) else None
    volumes = [file for file in file_types.list_volumes(directory) if file.name != scan_name]
    return volumes, list(file_types.walk_dicom_files(directory))


def _list_volume_entries(file: Path) -> list[StructureEntry]:
    segment_entries = has_suffix(file, file_types.SLICER_SUFFIXES) and _list_slicer_entries(file)
    return segment_entries or [StructureEntry(file, masks.get_mask_name(file), is_mask=True)]


def _list_slicer_entries(file: Path) -> list[StructureEntry] | None:
    segments = slicer.list_segments(file)
    is_flat = not any(segment.layer for segment in segments)
    if is_flat and not any(segment.is_named for segment in segments):
        return None
    return [
        StructureEntry(file, item.name, number=item.value if is_flat else None, label=item.label)
        for item in segments
    ]


def _list_dicom_entries(file: Path) -> list[StructureEntry] | None:
    from voxmill.storage.ct.labels.dicom_files import list_structures

    descriptions = list_structures(file)
    if descriptions is None:
        return None
    return [
        StructureEntry(file, item.name, is_organ=item.is_organ, label=item.label)
        for item in descriptions
    ]


def _read_nonempty_structures(
    entries: list[StructureEntry],
    scan: Volume,
    options: ReadOptions,
    mask_cache: dict[object, Structure],
) -> list[Structure]:
    """Read the non-empty structures of one file, each on the grid that aligns it with the scan."""
    file, names = entries[0].file, {entry.name for entry in entries}
    if not has_suffix(file, file_types.VOLUME_SUFFIXES):
        from voxmill.storage.ct.labels.dicom_files import read_structures

        nonempty = [item for item in read_structures(file, names, scan) if len(item.runs)]
        for grid in {structure.grid for structure in nonempty}:
            require_overlap(file, grid, scan)
        return nonempty
    if entries[0].is_mask:
        structures = [masks.read_mask(file, get_label_options(options), mask_cache)]
    else:
        structures = slicer.read_segments(file, names, get_label_options(options))
    if not (nonempty := [structure for structure in structures if len(structure.runs)]):
        return []
    grid = align_grid(file, nonempty[0].grid, scan, options.align_labels)
    return [replace(structure, grid=grid) for structure in nonempty]
