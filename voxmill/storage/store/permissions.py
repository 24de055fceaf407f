"""Creates files and directories that other users cannot access.

Inside a setgid directory the group keeps the access that the umask allows.
"""

import os
import stat
import uuid
from collections.abc import Buffer
from contextlib import suppress
from pathlib import Path

PARTIAL_SUFFIX = ".partial"
"""The suffix of a store file that is still being written. zarr uses the same one."""


def get_private_mode(directory: Path) -> int:
    """The permission bits that an entry of `directory` may have."""
    return 0o770 if directory.stat().st_mode & stat.S_ISGID else 0o700


def make_private_directory(directory: Path) -> None:
    """Create `directory` and its missing parents. Existing directories are left unchanged."""
    if not directory.is_dir():
        make_private_directory(directory.parent)
        directory.mkdir(get_private_mode(directory.parent), exist_ok=True)


def write_private_file(path: Path, content: Buffer) -> None:
    """Replace `path` atomically, because another run may be reading it."""
    make_private_directory(path.parent)
    mode = get_private_mode(path.parent) & 0o666
    temporary_path = path.with_name(f"{path.name}.{uuid.uuid4().hex}{PARTIAL_SUFFIX}")
    try:
        with open(
            temporary_path, "xb", opener=lambda name, flags: os.open(name, flags, mode)
        ) as stream:
            stream.write(content)
        temporary_path.replace(path)
    except BaseException:
        temporary_path.unlink(missing_ok=True)
        raise


def restrict_directory(directory: Path) -> None:
    """Remove other users' access to `directory`, and the group's unless it is setgid."""
    mode = stat.S_IMODE(directory.stat().st_mode)
    restricted = mode & (get_private_mode(directory) | stat.S_ISGID | stat.S_ISVTX)
    if restricted != mode:
        # In a shared store only the directory's owner can change its mode.
        with suppress(PermissionError):
            directory.chmod(restricted)
