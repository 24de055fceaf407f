"""3D Slicer's .seg.nrrd: layers of label values, with each segment's name in the header."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from isal import igzip
from numpy.typing import DTypeLike, NDArray

from voxmill.errors import InputError
from voxmill.storage.ct.geometry import Grid
from voxmill.storage.ct.images.text_headers import open_with_text_header, read_nrrd_key_values
from voxmill.storage.ct.images.volume import DEFAULT_READ_OPTIONS, ReadOptions
from voxmill.storage.ct.labels.masks import read_label_slabs
from voxmill.storage.ct.labels.names import add_side
from voxmill.storage.ct.labels.runs import NO_RUNS, Structure, encode_slabs
from voxmill.storage.filesystem import cache_remote_file, translate_read_errors

_FIELD = re.compile(r"Segment(\d{1,9})_(\w+)")
_DEFAULT_NAME = re.compile(r"Segment_\d+")


@dataclass(frozen=True)
class Segment:
    label: str
    name: str
    """The label, with the side that only its terminology entry states."""
    layer: int
    value: int | None
    """None in files from before Slicer 4.11, where each segment has a layer to itself."""

    @property
    def is_named(self) -> bool:
        return not _DEFAULT_NAME.fullmatch(self.label)


@dataclass(frozen=True)
class Organ:
    """An organ's label id, name and colour in an exported file."""

    label: int
    name: str
    rgb: tuple[int, ...]


def list_segments(path: Path) -> list[Segment]:
    fields: dict[int, dict[str, str]] = defaultdict(dict)
    with translate_read_errors(path):
        for key, value in read_nrrd_key_values(path).items():
            if match := _FIELD.fullmatch(key):
                fields[int(match[1])][match[2]] = value
    try:
        return [
            Segment(
                *_read_names(index, field),
                int(field.get("Layer", 0 if "LabelValue" in field else index)),
                int(field["LabelValue"]) if "LabelValue" in field else None,
            )
            for index, field in sorted(fields.items())
        ]
    except ValueError:
        raise InputError(path, "a segment's layer or label value is not a number") from None


def _read_names(index: int, fields: dict[str, str]) -> tuple[str, str]:
    label = fields.get("Name", "").replace("\\\\", "\\").strip() or f"Segment_{index + 1}"
    # A terminology entry holds codes as scheme^value^meaning.
    return label, add_side(label, fields.get("Tags", "").split("^"))


def read_segments(
    path: Path, selected: Collection[str], options: ReadOptions = DEFAULT_READ_OPTIONS
) -> list[Structure]:
    with translate_read_errors(path), cache_remote_file(path):
        segments = [item for item in list_segments(path) if item.name in selected]
        volume = open_with_text_header(path, 0, options, layered=True)
        if invalid_names := [item.name for item in segments if not 0 <= item.layer < volume.layers]:
            raise InputError(
                path, f"segment {invalid_names[0]} lies in a layer that the file does not have"
            )
        parts = [[NO_RUNS] for _ in segments]
        voxel_offset = 0
        for slab in read_label_slabs(volume):
            layers = slab.reshape(*slab.shape[:3], -1)
            layer_runs = {
                i: encode_slabs([layers[..., i]]) for i in {item.layer for item in segments}
            }
            for segment, part in zip(segments, parts, strict=True):
                runs, values = layer_runs[segment.layer]
                part.append(
                    voxel_offset + (runs[values == segment.value] if segment.value else runs)
                )
            voxel_offset += slab.size // volume.layers
    return [
        Structure(segment.name, volume.grid, np.concatenate(part))
        for segment, part in zip(segments, parts, strict=True)
    ]


def write_segments(
    path: Path, grid: Grid, dtype: DTypeLike, slabs: Iterable[NDArray[Any]], organs: Sequence[Organ]
) -> None:
    """Stream a label map, in the grid's array order. Equal input gives equal bytes."""
    stored = np.dtype(dtype).newbyteorder("<")
    vectors = [f"({','.join(map(repr, column))})" for column in grid.affine[:3].T.tolist()]
    lines = [
        "NRRD0004",
        f"type: {stored.name}",
        "dimension: 3",
        "space: left-posterior-superior",
        f"sizes: {' '.join(map(str, grid.shape[::-1]))}",
        f"space directions: {' '.join(vectors[2::-1])}",
        "kinds: domain domain domain",
        "endian: little",
        "encoding: gzip",
        f"space origin: {vectors[3]}",
        "Segmentation_ContainedRepresentationNames:=Binary labelmap|",
        "Segmentation_MasterRepresentation:=Binary labelmap",
        "Segmentation_ReferenceImageExtentOffset:=0 0 0",
    ]
    for index, organ in enumerate(organs):
        fields = {
            "ID": f"Segment_{organ.label}",
            "Name": " ".join(organ.name.replace("\\", "\\\\").split()),
            "NameAutoGenerated": 0,
            "Color": " ".join(f"{part / 255:.6g}" for part in organ.rgb),
            "ColorAutoGenerated": 0,
            "LabelValue": organ.label,
            "Layer": 0,
            "Extent": " ".join(f"0 {length - 1}" for length in grid.shape[::-1]),
        }
        lines += [f"Segment{index}_{key}:={value}" for key, value in fields.items()]
    with path.open("wb") as file:
        file.write("\n".join([*lines, "", ""]).encode())
        with igzip.IGzipFile("", "wb", 1, file, mtime=0) as stream:  # type: ignore[no-untyped-call]
            for slab in slabs:
                stream.write(np.ascontiguousarray(slab, stored).data.cast("B"))  # type: ignore[no-untyped-call]
