import os

import pytest

from voxmill import store as store_api
from voxmill.errors import InputError, ParameterError
from voxmill.storage.store import Stage, Store

# Cases that were anonymised with MD5, in a directory that also serves as the store.
USER_FILES = ["scans/my notes.txt", f"scans/{'5e' * 16}/ct.nii.gz", f"labels/{'5e' * 16}.json"]


def filled_store(url):
    store = Store.from_location(url)
    store.initialize()
    entries = [
        store.get_entry(Stage(name, 1), n) for n, name in enumerate(["scans", "scans", "maps"])
    ]
    for entry in entries:
        store.write_bytes(f"{entry.name}/8x8.zarr/0/c.0.0", bytes(10_000))
        entry.write_record({})
    truncated = store.get_entry(Stage("maps", 1), "truncated")
    store.write_bytes(f"{truncated.name}/8x8.zarr/0/c.0.0", bytes(500))
    for name in USER_FILES:
        store.write_bytes(name, b"mine")
    return store, entries


def set_age(directory, days):
    for file in directory.rglob("*"):
        os.utime(file, (0, file.stat().st_mtime - days * 86_400))


@pytest.mark.parametrize("remote", [False, True])
def test_pruning_everything_keeps_user_files(remote, request, tmp_path):
    store, entries = filled_store(request.getfixturevalue("s3") if remote else tmp_path)
    before = store_api.usage(store.url)
    assert {k: v.results for k, v in before.items()} == {"maps": 1, "scans": 2, "unfinished": 1}
    assert 20_000 < before["scans"].bytes < 21_000
    assert store_api.prune(store.url) == {}
    assert store_api.prune(store.url, stages=["maps"]) == {"maps": before["maps"]}
    store_api.prune(store.url, older_than_days=0)
    # That may be what a running job is writing.
    assert list(store_api.usage(store.url)) == ["unfinished"] and entries[0].read_record() is None
    store_api.prune(store.url, stages=["unfinished"])
    assert store_api.usage(store.url) == {}
    assert {store.read_bytes(name) for name in USER_FILES} == {b"mine"}


def test_old_and_unfinished_entries_are_pruned_first(tmp_path):
    store, entries = filled_store(tmp_path)
    set_age(tmp_path, 1)
    set_age(tmp_path / entries[1].name, 10)
    set_age(tmp_path / entries[2].name, 3)
    assert list(store_api.prune(tmp_path)) == ["unfinished"]
    store_api.prune(tmp_path, older_than_days=5)
    assert [entry.read_record() for entry in entries] == [{}, None, {}]
    store_api.prune(tmp_path, keep_gb=15e-6)
    assert [entry.read_record() for entry in entries] == [{}, None, None]
    assert not list((tmp_path / "maps").iterdir()) and store.exists()
    assert {store.read_bytes(name) for name in USER_FILES} == {b"mine"}


def test_only_a_store_is_pruned(tmp_path):
    with pytest.raises(InputError, match="is not a voxmill store"):
        store_api.prune(tmp_path, older_than_days=0)
    filled_store(tmp_path)
    with pytest.raises(ParameterError, match="Did you mean scans"):
        store_api.prune(tmp_path, stages=["scan"])
