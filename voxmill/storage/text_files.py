"""Reads a small input file as bytes, and decodes bytes to text."""

import io
import os
from pathlib import Path
from typing import BinaryIO

from voxmill.errors import InputError, ParameterError
from voxmill.storage.filesystem import is_local, open_file, to_path
from voxmill.storage.notes import add_note

MAX_TEXT_BYTES = 2**28
_CODE_PAGE_VARIABLE = "VOXMILL_CODE_PAGE"
_UNICODE = ("ascii", "utf_8", "utf_8_sig", "utf_16", "utf_16_le", "utf_16_be", "utf_32")
# A second Latin code page would turn "Hélène" into "Hélčne".
_CODE_PAGES = ("cp1252", "cp1251", "cp932")
# The sample starts near the first non-ASCII byte. In a longer one, digits outweigh a title.
_SAMPLE_BYTES = 256


def get_code_page() -> str:
    """Return the encoding that the user set for text that is not Unicode, or an empty string."""
    name = os.environ.get(_CODE_PAGE_VARIABLE, "")
    try:
        "".encode(name or "ascii")
    except LookupError:
        raise ParameterError(
            f"{_CODE_PAGE_VARIABLE} must name a text encoding such as cp1250, got {name!r}"
        ) from None
    return name


def read_bytes(path: str | Path) -> bytes:
    try:
        with _open_unbuffered(path) as file:
            if file.seek(0, os.SEEK_END) <= MAX_TEXT_BYTES:
                file.seek(0)
                return file.read()
    except (FileNotFoundError, ValueError):
        raise InputError(path, "cannot be read: no such file or directory") from None
    except OSError as error:
        cause = str(error.strerror or error).lower()
        raise InputError(path, f"cannot be read: {cause}") from None
    raise InputError(path, f"larger than the limit of {MAX_TEXT_BYTES:,} bytes")


def _open_unbuffered(path: str | Path) -> BinaryIO:
    # A `Path` and a buffer would cost as much as reading a short recording does.
    return io.FileIO(path) if is_local(path) else open_file(to_path(path))


def read_text(path: str | Path) -> str:
    """Read and decode a table, a label track, a JSON file or a study file."""
    return decode_text(read_bytes(path), path)


def decode_text(content: bytes, path: object) -> str:
    return content.decode(_detect_encoding(content, path))


def _detect_encoding(content: bytes, path: object) -> str:
    """Return a Unicode encoding, or else a code page, which a note then names."""
    # chardet takes most Western recordings for cp1251 or cp932. charset-normalizer takes "N·m" for
    # cp932, and some valid UTF-8 too.
    import bytesense

    code_page = get_code_page()
    code_pages = (code_page,) if code_page else _CODE_PAGES
    encoding = bytesense.from_bytes(
        content, cp_isolation=[*_UNICODE, *code_pages], sample_size=_SAMPLE_BYTES
    ).encoding
    if encoding is None:
        raise InputError(
            path,
            f"not a text file in Unicode or {', '.join(code_pages)}: save it as UTF-8, or name its "
            f"encoding in the environment variable {_CODE_PAGE_VARIABLE}",
        )
    if encoding not in _UNICODE:
        remedy = f". If that is wrong, name its encoding in {_CODE_PAGE_VARIABLE}"
        add_note(path, f"not Unicode, and decoded as {encoding}{'' if code_page else remedy}")
    return encoding
