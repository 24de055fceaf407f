"""A URL with brackets names itself, and is never expanded as a glob."""

import pytest

from voxmill import force, store, study
from voxmill.storage.access_checks import create_marker, remove_markers
from voxmill.storage.filesystem import find_matches, to_path
from voxmill.storage.store import Stage, Store


def read_objects(url):
    directory = to_path(url)
    return {path: directory.fs.cat_file(path) for path in directory.fs.find(directory.path)}


@pytest.mark.parametrize("name", ["run[1]", "run?", "run*"])
def test_prune_removes_from_its_own_store_only(s3, name):
    for url in (f"{s3}/run1", f"{s3}/{name}"):
        Store.from_location(url).initialize()
        Store.from_location(url).get_entry(Stage("scans", 1)).write_record({})
    assert store.prune(f"{s3}/{name}", older_than_days=0)["scans"].results == 1
    assert store.usage(f"{s3}/{name}") == {}
    assert store.usage(f"{s3}/run1")["scans"].results == 1


def test_access_check_removes_its_own_file(s3):
    remove_markers([create_marker(f"{s3}/run[1]")])
    assert not [path for path in read_objects(s3) if "check" in path]


def test_study_uses_only_the_directories_that_it_names(s3, client, tmp_path):
    for name, count in (("data1", 1), ("data[1]", 2)):
        force.simulate(f"{s3}/{name}", count)
    matches = find_matches(to_path(f"{s3}/data[1]"), "*_00?.csv")
    assert [path.name for path in matches] == ["synthetic_000.csv", "synthetic_001.csv"]

    def run_study(suffix, tare_s):
        (tmp_path / "study.toml").write_text(
            f'[jobs.a]\ncommand = "force features"\ninputs = "{s3}/data{suffix}/dataset.c*"\n'
            f"recipe.tare_s = {tare_s}"
        )
        options = {"client": client, "store": f"{s3}/run{suffix}/store"}
        assert not study.run(tmp_path / "study.toml", f"{s3}/run{suffix}/out", **options).failures

    run_study("1", 0)
    before = read_objects(f"{s3}/run1")
    for tare_s in (0, 0.1):
        run_study("[1]", tare_s)
    assert read_objects(f"{s3}/run1") == before
    assert '"cases": 2' in to_path(f"{s3}/run[1]/out/metrics.json").read_text()
