"""Atomic writes, on a disk and in an object store."""

import pytest

from voxmill.errors import InputError
from voxmill.storage.filesystem import (
    resolve_relative_path,
    to_path,
)
from voxmill.storage.outputs.atomic import write_atomically
from voxmill.storage.outputs.ownership import check_outputs


def test_a_failed_write_keeps_the_old_file_and_leaves_nothing_else(tmp_path):
    target = tmp_path / "out.nii.gz"
    target.write_text("old")
    with pytest.raises(RuntimeError), write_atomically(target) as temporary_path:
        temporary_path.write_text("half")
        raise RuntimeError
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("out.nii.gz", "old")]


def test_object_is_written_atomically(s3):
    target = to_path(s3) / "maps" / "a.txt"
    with pytest.raises(ZeroDivisionError), write_atomically(target) as temporary_path:
        temporary_path.write_text("half")
        raise ZeroDivisionError
    assert not target.exists()
    with write_atomically(target) as temporary_path:
        temporary_path.write_text("whole")
    assert resolve_relative_path(to_path(s3) / "table.csv", "maps/a.txt").read_text() == "whole"
    with pytest.raises(InputError, match="is an input"):
        check_outputs([target], [f"{s3}/maps/a.txt"])
