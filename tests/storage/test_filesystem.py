import os
import pickle
import random

import pytest

from voxmill.storage.filesystem import (
    DirectoryListing,
    cache_remote_file,
    get_file_size,
    open_file,
    read_fingerprints,
    to_path,
)
from voxmill.storage.store import Store


def test_object_hash_matches_the_local_file_and_detects_changes(s3, tmp_path):
    store = Store.from_location(f"{s3}/store")
    names = [f"slice {n} é.dcm" for n in range(5)]
    remote, local = ([to_path(root) / name for name in names] for root in (s3, tmp_path))
    for file in remote + local:
        file.write_bytes(file.name.encode())
    assert store.hash_files(remote) == store.hash_files(local)
    assert read_fingerprints(remote)[:1] == read_fingerprints(
        pickle.loads(pickle.dumps(remote[:1]))
    )
    remote[2].write_bytes(remote[3].name.encode())
    assert store.hash_files(remote) != store.hash_files(local)


@pytest.mark.parametrize("size", [1000, 9 << 20])
def test_remote_file_reads_like_a_local_one(s3, size):
    content, path = random.Random(0).randbytes(size), to_path(s3) / "a.bin"
    path.write_bytes(content[:10])
    assert DirectoryListing.from_path(path.parent).has_file("a.bin")
    for remote in (path, path.with_name("unlisted.bin")):
        remote.write_bytes(content)
        with cache_remote_file(remote), open_file(remote) as first, open_file(remote) as second:
            assert first.read(7) == content[:7]
            assert second.seek(-9, os.SEEK_END) == get_file_size(remote) - 9 == size - 9
            assert second.read(100) == content[-9:]
            assert first.read() == content[7:]
