"""Distinguishes a parser library's exceptions from those of voxmill's own code.

pydicom and openpyxl parse lazily and raise exceptions of any type on a damaged file, so neither
the extent of a `try` block nor the exception type separates damage from a bug. The traceback does.
"""

import traceback
from collections.abc import Iterator
from contextlib import contextmanager

from voxmill.errors import InputError


def is_raised_by(error: Exception, *packages: str) -> bool:
    """Whether `error` came out of a direct call from voxmill into one of `packages`.

    A `MemoryError` never counts, since it says nothing about the input.
    """
    called_package = None
    for frame, _ in reversed(list(traceback.walk_tb(error.__traceback__))):
        package = frame.f_globals.get("__name__", "").partition(".")[0]
        if package == "voxmill":
            break
        called_package = package
    return called_package in packages and not isinstance(error, MemoryError)


@contextmanager
def translate_errors(path: object, cause: str, *packages: str) -> Iterator[None]:
    """Raise `InputError(path, cause)` for exceptions of `packages`. All others propagate.

    The library's own message is dropped, because it may quote the file's content.
    """
    try:
        yield
    except Exception as error:
        if not is_raised_by(error, *packages):
            raise
        raise InputError(path, cause) from None
