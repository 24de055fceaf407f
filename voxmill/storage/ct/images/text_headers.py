"""NRRD and MetaImage. SimpleITK validates the header and gives the type; the voxels are streamed.

SimpleITK would hold the whole volume in memory, and accepts some damaged data.
"""

import re
import tempfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from voxmill.errors import InputError
from voxmill.storage.ct.images.file_types import NRRD_SUFFIXES
from voxmill.storage.ct.images.payload import Payload, PayloadVolume, create_payload_volume
from voxmill.storage.ct.images.stderr_suppression import suppressed_stderr
from voxmill.storage.ct.images.text_geometry import (
    read_metaimage_grid,
    read_metaimage_rescale,
    read_nrrd_grid,
)
from voxmill.storage.ct.images.volume import ReadOptions, Rescale
from voxmill.storage.filesystem import has_suffix, open_file

_MAX_HEADER_BYTES = 1 << 22
_MAX_AXIS_COUNT = 5
_NRRD_END = re.compile(rb"\r?\n\r?\n")
_META_END = re.compile(rb"ElementDataFile\s*=.*(\n|\Z)")
_NRRD_DATA_LINES = re.compile(rb"^(data ?file|byte ?skip):.*\n?", re.IGNORECASE | re.MULTILINE)
_FIRST_READ_BYTES = 1 << 16


@dataclass(frozen=True)
class _Header:
    payload: Payload
    big_endian: bool
    fields: dict[str, str]
    header: bytes
    """Without any reference to a data file, so that it can be read on its own."""


class _HeaderError(Exception):
    """The header field that the argument names is missing or invalid."""


class _Fields(dict[str, str]):
    def __missing__(self, key: str) -> str:
        raise _HeaderError(key)

    def get_integer(self, key: str, default: int) -> int:
        try:
            return int(self.get(key, default))
        except ValueError:
            raise _HeaderError(key) from None


def find_payload(path: Path) -> Payload:
    return _read_header(path).payload


def read_nrrd_key_values(path: Path) -> dict[str, str]:
    """Return the application-specific `key:=value` fields."""
    lines = _read_header(path).header.decode(errors="replace").split("\n")
    parts = (line.rstrip("\r").partition(":=") for line in lines)
    return {key: value for key, delimiter, value in parts if delimiter}


def open_with_text_header(
    path: Path, background: int, options: ReadOptions, layered: bool = False
) -> PayloadVolume:
    import SimpleITK as sitk

    parsed = _read_header(path)
    reader = sitk.ImageFileReader()
    is_nrrd = has_suffix(path, NRRD_SUFFIXES)
    reader.SetImageIO("NrrdImageIO" if is_nrrd else "MetaImageIO")
    # SimpleITK reads only local files, and a copy of the header also keeps it from reading voxels.
    with tempfile.TemporaryDirectory() as directory:
        header_path = Path(directory) / ("header.nrrd" if is_nrrd else "header.mha")
        header_path.write_bytes(parsed.header)
        reader.SetFileName(str(header_path))
        try:
            with suppressed_stderr:
                reader.ReadImageInformation()
        except RuntimeError:
            raise InputError(path, "the header is damaged or incomplete") from None
    size, layers = reader.GetSize(), reader.GetNumberOfComponents()
    # SimpleITK does not report the position of the layer axis. Slicer writes it first.
    interleaved = layered and re.search(rb"^space directions: *none", parsed.header, re.MULTILINE)
    if len(size) < 3 or np.prod(size[3:]) != 1 or (layers != 1 and not interleaved):
        raise InputError(
            path, f"expected one 3D volume, got shape {size} with {layers} value(s) per voxel"
        )
    grid = (read_nrrd_grid if is_nrrd else read_metaimage_grid)(path, parsed.fields, size, options)
    rescale = Rescale() if is_nrrd else read_metaimage_rescale(path, parsed.fields)
    stored = sitk.GetArrayFromImage(sitk.Image([1, 1], reader.GetPixelID())).dtype
    stored = stored.newbyteorder(">" if parsed.big_endian else "<")
    return create_payload_volume(path, grid, parsed.payload, stored, rescale, background, layers)


def _read_header(path: Path) -> _Header:
    end = _NRRD_END if has_suffix(path, NRRD_SUFFIXES) else _META_END
    with open_file(path) as file:
        prefix = file.read(_FIRST_READ_BYTES)
        if not (match := end.search(prefix)) or match.end() == len(prefix):
            prefix += file.read(_MAX_HEADER_BYTES)
    try:
        return (_parse_nrrd_header if has_suffix(path, NRRD_SUFFIXES) else _parse_metaimage_header)(
            path, prefix
        )
    except _HeaderError:
        raise InputError(path, "the header is damaged or incomplete") from None


def _parse_nrrd_header(path: Path, prefix: bytes) -> _Header:
    if not prefix.startswith(b"NRRD"):
        raise InputError(path, "not an NRRD file: it does not start with an NRRD header")
    end = _NRRD_END.search(prefix)
    length = end.end() if end else len(prefix)
    fields = _parse_fields(prefix[:length], ": ")
    encoding = fields["encoding"].lower()
    if encoding not in ("raw", "gzip", "gz") or fields.get_integer("lineskip", 0):
        raise InputError(path, "only raw and gzip NRRD data without a line skip can be read")
    data_path, offset = _locate_data(path, fields.get("datafile", "LOCAL"), length)
    skip = fields.get_integer("byteskip", 0)
    if skip == -1 and encoding == "raw":
        offset, skip = -1, 0
    if skip < 0:
        raise _HeaderError("byteskip")
    header = _NRRD_DATA_LINES.sub(b"", prefix[:length]).rstrip(b"\r\n") + b"\n\n"
    payload = Payload(data_path, encoding != "raw", offset, skip)
    return _Header(payload, fields.get("endian", "").lower() == "big", fields, header)


def _parse_metaimage_header(path: Path, prefix: bytes) -> _Header:
    end = _META_END.search(prefix)
    length = end.end() if end else 0
    fields = _parse_fields(prefix[:length], "=")

    def is_set(key: str, default: str = "False") -> bool:
        return fields.get(key, default).startswith(("T", "t", "1"))

    # SimpleITK aborts the process for some invalid values of NDims.
    if not 0 < fields.get_integer("ndims", 0) == len(fields["dimsize"].split()) <= _MAX_AXIS_COUNT:
        raise _HeaderError("ndims")
    if not is_set("binarydata", "True"):
        raise InputError(path, "voxels written as text cannot be read: save them as binary")
    data_path, offset = _locate_data(path, fields["elementdatafile"], length)
    offset = fields.get_integer("headersize", 0) or offset
    if offset < (0 if is_set("compresseddata") else -1):
        raise _HeaderError("headersize")
    big_endian = is_set("binarydatabyteordermsb", fields.get("elementbyteordermsb", "False"))
    header = _META_END.sub(b"ElementDataFile = LOCAL\n", prefix[:length])
    return _Header(Payload(data_path, is_set("compresseddata"), offset), big_endian, fields, header)


def _parse_fields(header: bytes, separator: str) -> _Fields:
    parts = (line.partition(separator) for line in header.decode(errors="replace").splitlines())
    return _Fields(
        {
            key.replace(" ", "").lower(): value.strip()
            for key, delimiter, value in parts
            if delimiter
        }
    )


def _locate_data(header_path: Path, name: str, header_length: int) -> tuple[Path, int]:
    if name.upper() == "LOCAL":
        return header_path, header_length
    if re.match(r"LIST\b|.*%\d*d", name):
        raise InputError(header_path, "voxels spread over several files cannot be read")
    data_path = header_path.parent / name
    if not data_path.is_file():
        raise InputError(header_path, f"its data file {name} is missing")
    return data_path, 0
