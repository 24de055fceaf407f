import json
import os
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
import zarr

from voxmill.errors import DamagedResultError, InputError
from voxmill.storage import filesystem
from voxmill.storage.ct.geometry import Grid
from voxmill.storage.store import Stage, Store
from voxmill.storage.store.arrays import StoredArray

STAGE = Stage("things", 1)
VALUES = np.arange(5 * 6 * 7, dtype=np.int16).reshape(5, 6, 7) // 100
GRID = Grid(VALUES.shape, [[0, 0.1, 0.7, -3], [0, 0.8, -0.1, 4], [2.5, 0, 0, 9], [0, 0, 0, 1]])


@pytest.fixture
def store(tmp_path):
    opened = Store.from_location(tmp_path / "my störe")
    opened.initialize()
    return opened


@pytest.fixture
def array(store):
    stored = StoredArray(store.get_entry(STAGE, "input"), VALUES.shape, "int16", (2, 4, 4))
    stored.create(GRID)
    stored.write((), VALUES)
    stored.entry.write_record({"answer": 42})
    return stored


def test_keys_follow_the_stage_its_version_and_the_inputs(store):
    keys = [(STAGE, "a"), (STAGE, "b"), (Stage("things", 2), "a"), (STAGE, "a", 1), (STAGE, "a")]
    assert len({store.get_entry(*key).name for key in keys}) == 4
    assert store.get_entry(STAGE, np.int64(1)) == store.get_entry(STAGE, 1)


def test_result_needs_a_complete_record(store, array):
    assert array.entry.read_record() == {"answer": 42}
    record = Path(store.url, array.entry.name, "finished.json")
    record.write_bytes(record.read_bytes()[:-1])
    assert array.entry.read_record() is None
    record.unlink()
    assert array.entry.read_record() is None


def test_a_record_without_a_checksum_is_not_finished(store, array):
    name = f"{array.entry.name}/finished.json"
    record = store.read_json(name)
    del record["checksum"]
    store.write_json(name, record)
    assert array.entry.read_record() is None


def test_volumes_are_ome_zarr_with_the_full_affine(array):
    group = zarr.open_group(array.url, mode="r")
    (image,) = group.attrs["ome"]["multiscales"]
    scale, shift = image["datasets"][0]["coordinateTransformations"]
    assert [axis["name"] for axis in image["axes"]] == list(group["0"].metadata.dimension_names)
    assert (scale["scale"], shift["translation"]) == (list(GRID.spacing_mm), [9, 4, -3])
    assert group.attrs["voxmill"] == {"format": 1, "index_to_lps_mm": GRID.affine.tolist()}
    assert np.array_equal(group["0"][:], VALUES)


def test_missing_chunk_is_an_error(array):
    Path(array.url, "0/c.0.0.0").unlink()
    assert array.entry.read_record() is None
    with pytest.raises(DamagedResultError, match="missing"):
        array.read()


def test_flipped_bit_is_detected_and_invalidates_the_entry(array):
    chunk = Path(array.url, "0/c.1.1.0")
    content = bytearray(chunk.read_bytes())
    content[20] ^= 1
    chunk.write_bytes(content)
    with pytest.raises(DamagedResultError, match="checksum"):
        array.read()
    assert array.entry.read_record() is None


def test_repeated_create_keeps_existing_chunks(array):
    array.create(GRID)
    assert np.array_equal(array.read(), VALUES)


def test_a_change_that_keeps_size_and_time_still_changes_the_hash(store, tmp_path, monkeypatch):
    monkeypatch.setattr(filesystem, "_MIN_STABLE_AGE_NS", -1)
    monkeypatch.setattr("voxmill.storage.store.entries._MIN_MEMOIZED_BYTES", 0)
    file = tmp_path / "scan"
    file.write_bytes(b"before")
    first, stat = store.hash_files([file]), file.stat()
    with monkeypatch.context() as unreadable:
        unreadable.delattr(Path, "open")
        assert store.hash_files([file]) == first
    while file.stat().st_ctime_ns == stat.st_ctime_ns:
        file.write_bytes(b"after!")
        os.utime(file, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    assert store.hash_files([file]) != first


def test_a_store_from_a_later_version_is_refused(store):
    Path(store.url, "voxmill-store.json").write_text(json.dumps({"format": 99}))
    with pytest.raises(InputError, match="upgrade voxmill"):
        store.initialize()


def corrupt_each_byte(file):
    content = file.read_bytes()
    for offset, byte in enumerate(content):
        if not chr(byte).isspace():
            file.write_bytes(content[:offset] + bytes([byte ^ 1]) + content[offset + 1 :])
            yield


def test_a_corrupt_record_never_gives_another_result(store, array):
    record = Path(store.url, array.entry.name, "finished.json")
    assert {str(array.entry.read_record()) for _ in corrupt_each_byte(record)} == {
        "None",
        "{'answer': 42}",
    }
    record.write_text("[]")
    assert array.entry.read_record() is None


def test_corrupt_array_metadata_never_gives_other_values(array):
    for _ in corrupt_each_byte(Path(array.url, "0/zarr.json")):
        with suppress(DamagedResultError):
            assert np.array_equal(array.read(), VALUES)


@pytest.mark.parametrize("rows", [slice(1, 2), slice(0, 3)])
def test_write_to_part_of_a_chunk_is_rejected(array, rows):
    with pytest.raises(ValueError, match="not aligned to chunks"):
        array.write([rows], VALUES[rows] + 1)
    assert np.array_equal(array.read(), VALUES)


def test_missing_chunk_in_an_object_store_is_an_error(s3):
    entry = Store.from_location(f"{s3}/store").get_entry(STAGE)
    array = StoredArray(entry, VALUES.shape, "int16", (2, 4, 4))
    array.create()
    array.write([slice(0, 4)], VALUES[:4])
    assert np.array_equal(array.read([slice(0, 4)]), VALUES[:4])
    with pytest.raises(DamagedResultError, match="missing"):
        array.read()
