"""Model files: a NumPy .npz archive of plain arrays and one JSON description, never a pickle."""

import io
import json
import math
import zipfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from voxmill import __version__
from voxmill.errors import InputError
from voxmill.storage.library_errors import is_raised_by
from voxmill.storage.store import to_json_value

FORMAT_VERSION = 1
MAX_UNPACKED_BYTES = 2**32

Arrays = Mapping[str, NDArray[Any]]

_DESCRIPTION_FILE = "model.json"
_INVALID_MODEL = "not a voxmill model, or damaged"


class _FormatError(Exception):
    """An archive member is readable, but violates the model format."""


def pack_model(kind: str, description: Mapping[str, Any], arrays: Arrays) -> bytes:
    """Return the bytes of a model file. Equal arguments give equal bytes."""
    header = {"format": FORMAT_VERSION, "kind": kind, "written_by": f"voxmill {__version__}"}
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        archive.writestr(
            _create_member_info(_DESCRIPTION_FILE),
            json.dumps({**header, **description}, indent=1, default=to_json_value),
        )
        for name, array in arrays.items():
            content = io.BytesIO()
            np.lib.format.write_array(content, array, allow_pickle=False)
            # Deflating would give a third of the size, but slow down every worker's load.
            archive.writestr(
                _create_member_info(f"{name}.npy"), content.getbuffer(), zipfile.ZIP_STORED
            )
    return buffer.getvalue()


def unpack_model[T](
    content: bytes, name: object, kind: str, build: Callable[[dict[str, Any], Arrays], T]
) -> T:
    """Return `build(description, arrays)` for the model file `content`, of the given `kind`.

    `build` raises KeyError for a missing field or array, and ValueError for an invalid one. Error
    messages name the file as `name`.
    """
    description, arrays = _read_archive(content, name, kind)
    try:
        return build(description, arrays)
    except (KeyError, ValueError) as error:
        raise InputError(name, f"{_INVALID_MODEL}: {error}") from error
    except (ArithmeticError, AttributeError, IndexError, TypeError) as error:
        # The description is untyped JSON, so a field of the wrong type fails as a bug would.
        raise InputError(
            name,
            f"its checksums are valid, but loading it raised {type(error).__name__}: {error}. "
            f"Unless {_DESCRIPTION_FILE} was edited or is from a later version, this is a "
            "voxmill bug",
        ) from error


def _read_archive(content: bytes, name: object, kind: str) -> tuple[dict[str, Any], Arrays]:
    try:
        with zipfile.ZipFile(io.BytesIO(content)) as archive:
            if sum(member.file_size for member in archive.infolist()) > MAX_UNPACKED_BYTES:
                raise _FormatError(
                    f"it unpacks to more than the limit of {MAX_UNPACKED_BYTES:,} bytes"
                )
            description = json.loads(_read_member(archive, _DESCRIPTION_FILE))
            if not (isinstance(description, dict) and isinstance(description.get("format"), int)):
                raise _FormatError(f"{_DESCRIPTION_FILE} has no integer format")
            if description["format"] > FORMAT_VERSION:
                raise InputError(name, f"has model format {description['format']}: upgrade voxmill")
            if description.get("kind") != kind:
                raise InputError(name, f"is a model for {description.get('kind')}, not for {kind}")
            return description, {
                member.removesuffix(".npy"): _parse_array(_read_member(archive, member))
                for member in archive.namelist()
                if member != _DESCRIPTION_FILE
            }
    except Exception as error:
        if not (isinstance(error, _FormatError) or is_raised_by(error, "zipfile", "json", "numpy")):
            raise
        raise InputError(name, f"{_INVALID_MODEL}: {error}") from None


def is_model_file(path: Path) -> bool:
    """Test only the first member's name, so that a damaged model is recognized too."""
    with path.open("rb") as file:
        prefix = file.read(64)
    return prefix.startswith(b"PK") and _DESCRIPTION_FILE.encode() in prefix


def _read_member(archive: zipfile.ZipFile, name: str) -> bytes:
    """Read to the end, which verifies the checksum, but no further than the declared size."""
    with archive.open(name) as stream:
        return stream.read(archive.getinfo(name).file_size + 1)


def _parse_array(content: bytes) -> NDArray[Any]:
    """Check the size first, because NumPy allocates whatever the header declares."""
    stream = io.BytesIO(content)
    if np.lib.format.read_magic(stream) != (1, 0):
        raise _FormatError("an array has an unknown format")
    shape, _, dtype = np.lib.format.read_array_header_1_0(stream)
    if math.prod(shape) * dtype.itemsize != len(content) - stream.tell():
        raise _FormatError(f"an array does not have the shape that it declares, {shape}")
    return np.lib.format.read_array(io.BytesIO(content), allow_pickle=False)


def _create_member_info(name: str) -> zipfile.ZipInfo:
    """Without a timestamp, so that equal models give equal bytes."""
    member = zipfile.ZipInfo(name)
    member.compress_type = zipfile.ZIP_DEFLATED
    return member
