"""The store is closed to other users."""

import os
import stat

import pytest

from voxmill import ct, force
from voxmill.cluster.clients import local_cluster
from voxmill.jobs.ct.phantom_files import write_phantom
from voxmill.storage.store import Stage, Store


def get_mode(path):
    return stat.S_IMODE(path.stat().st_mode) & 0o777


@pytest.fixture
def permissive_umask():
    previous = os.umask(0o002)
    yield
    os.umask(previous)


@pytest.mark.parametrize(
    ("parent_mode", "prefix", "expected"),
    [(0o775, "", {0o700, 0o600}), (0o2775, "", {0o770, 0o660}), (0o775, "file://", {0o700, 0o600})],
)
def test_store_modes(permissive_umask, tmp_path, parent_mode, prefix, expected):
    write_phantom(tmp_path / "scans", 0)
    force.simulate(tmp_path / "removals", 1)
    tmp_path.chmod(parent_mode)
    store = tmp_path / "store"
    with local_cluster(processes=False, device="cpu") as client:
        options = {"client": client, "store": f"{prefix}{store}"}
        ct.features(tmp_path / "scans", tmp_path / "ct", ["histogram"], **options)
        force.features(tmp_path / "removals", tmp_path / "force", **options)
    assert {get_mode(path) for path in (store, *store.rglob("*"))} == expected
    assert get_mode(tmp_path / "force/features.parquet") == 0o664


@pytest.mark.parametrize(("has_user_data", "root_mode"), [(False, 0o700), (True, 0o755)])
def test_open_store_is_closed_but_not_the_users_directories(tmp_path, has_user_data, root_mode):
    store = Store.from_location(tmp_path)
    store.initialize()
    store.get_entry(Stage("scans", 1)).write_record({})
    if has_user_data:
        (tmp_path / "cases" / ("a" * 32)).mkdir(parents=True)
    for path in (tmp_path, *tmp_path.rglob("*")):
        path.chmod(0o755)
    store.initialize()
    assert (get_mode(tmp_path), get_mode(tmp_path / "scans")) == (root_mode, 0o700)
    assert not has_user_data or get_mode(tmp_path / "cases") == 0o755
