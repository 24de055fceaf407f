"""Users' files are never overwritten, outputs are locked, and stale outputs are marked."""

import csv
import json
import os
import shutil
import stat
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from threading import Barrier

import pytest

from tests.cluster.processes import Processes
from voxmill import audio, ct, force
from voxmill.cluster.connection import Connection
from voxmill.errors import InputError, VoxmillError
from voxmill.jobs.locking import lock_output
from voxmill.jobs.plan import Planner
from voxmill.storage.filesystem import to_path
from voxmill.storage.outputs.locks import OutputLock
from voxmill.storage.outputs.ownership import write_output
from voxmill.storage.outputs.status import Driver

RECIPE = ct.Plain(forest=ct.Forest(trees=3))


@pytest.fixture(scope="module")
def inputs(phantoms, client, tmp_path_factory):
    directory = tmp_path_factory.mktemp("inputs")
    options = {"client": client, "store": directory / "store"}
    shutil.copytree(phantoms, directory / "ct")
    audio.simulate(directory / "audio", sessions=4, users=2, seconds=30, **options)
    force.simulate(directory / "force", 28)
    ct.train(phantoms, directory / "ct.model", RECIPE, **options)
    audio.train(directory / "audio/synthetic.csv", directory / "audio.model", **options)
    force.train(directory / "force", directory / "force.model", **options)
    return directory


@pytest.fixture
def options(client, inputs):
    return {"client": client, "store": inputs / "store"}


@pytest.fixture
def scans(phantoms, tmp_path):
    (tmp_path / "scans").mkdir()
    for index, name in enumerate("abc"):
        source = phantoms / f"imagesTr/phantom_0{index}_0000.nii.gz"
        shutil.copy(source, tmp_path / f"scans/{name}.nii.gz")
    return tmp_path / "scans"


def run_command(command, inputs, out, options):
    kind, verb = command.split()
    function = getattr({"ct": ct, "audio": audio, "force": force}[kind], verb)
    dataset = inputs / ("audio/synthetic.csv" if kind == "audio" else kind)
    if verb == "supervoxels":
        return function(dataset / "imagesTr/phantom_00_0000.nii.gz", out / "map.nii", **options)
    if verb == "train":
        return function(dataset, out / "model", **options)
    if verb == "predict":
        return function(dataset, inputs / f"{kind}.model", out, **options)
    if verb == "sweep":
        return function(dataset, out, {"tare_s": [0, 0.1]}, **options)
    if command == "ct evaluate":
        return function(dataset, out, RECIPE, folds=2, **options)
    return function(dataset, out, **options)


def read_listing(directory):
    with (directory / "earlier-outputs.csv").open() as stream:
        return [row["file"] for row in csv.DictReader(stream)]


OUTPUTS = [
    ("ct supervoxels", "map.nii"),
    ("ct features", "features.parquet"),
    ("ct train", "model"),
    ("ct predict", "organs.csv"),
    ("ct evaluate", "metrics.json"),
    ("audio features", "features.parquet"),
    ("audio train", "model"),
    ("audio predict", "scores.csv"),
    ("audio evaluate", "report.html"),
    ("force features", "features.parquet"),
    ("force train", "model"),
    ("force predict", "predictions.csv"),
    ("force evaluate", "report.html"),
    ("force sweep", "ranking.csv"),
]


@pytest.mark.parametrize(("command", "name"), OUTPUTS)
def test_user_file_is_refused_before_any_work(inputs, tmp_path, options, command, name):
    (tmp_path / name).write_text("user content")
    with pytest.raises(InputError, match=f"{name}: .*would be overwritten"):
        run_command(command, inputs, tmp_path, options)
    assert list(tmp_path.iterdir()) == [tmp_path / name]
    assert (tmp_path / name).read_text() == "user content"


@pytest.mark.parametrize(("command", "name"), OUTPUTS)
def test_locked_output_is_refused(inputs, tmp_path, options, command, name):
    output = tmp_path / name if name in ("model", "map.nii") else tmp_path
    with (
        lock_output(Connection(options["client"]), output, tmp_path),
        pytest.raises(InputError, match=f"process {os.getpid()} .* is writing here"),
    ):
        run_command(command, inputs, tmp_path, options)
    assert not list(tmp_path.iterdir())


def test_one_of_two_commands_started_together_is_refused(inputs, tmp_path):
    command = ["voxmill", "force", "features", inputs / "force", "--out", "out", "--workers", "1"]
    with Processes(tmp_path) as processes:
        started = [processes.start(command) for _ in range(2)]
        assert sorted(process.wait(240) for process in started) == [0, 2]


def test_command_is_refused_if_another_finished_while_it_started(inputs, tmp_path, options):
    options |= {"status": ("force features", tmp_path), "started_at": time.time()}
    run_command("force features", inputs, tmp_path, options)
    with pytest.raises(InputError, match="wrote here while this command was starting"):
        run_command("force features", inputs, tmp_path, options)


def test_two_models_can_be_trained_into_one_directory(inputs, tmp_path, options):
    with lock_output(Connection(options["client"]), tmp_path / "other-model", tmp_path):
        assert run_command("force train", inputs, tmp_path, options).outputs[0].exists()


@pytest.fixture(params=["disk", "s3"])
def directory(request, tmp_path):
    """Brackets make the name a glob that matches another directory."""
    return to_path(tmp_path if request.param == "disk" else request.getfixturevalue("s3")) / "r[1]"


def test_at_most_one_simultaneous_contender_gets_the_lock(client, directory):
    barrier = Barrier(3)

    def try_locking(_):
        with ExitStack() as stack:
            barrier.wait()
            try:
                stack.enter_context(lock_output(Connection(client), directory, directory))
            except InputError:
                return False
            finally:
                barrier.wait()
            return True

    with ThreadPoolExecutor(3) as pool:
        assert sum(pool.map(try_locking, range(3))) == 1


def test_lock_of_another_host_expires(client, directory):
    lock = OutputLock(directory, directory, Driver("another-host", 1, 0.0))
    lock.claim(is_acquired=True)
    with (
        pytest.raises(InputError, match="process 1 on another-host"),
        lock_output(Connection(client), directory, directory),
    ):
        pass
    record = json.loads(lock.path.read_bytes())
    lock.path.write_text(json.dumps(record | {"updated": time.time() - 60}))
    with lock_output(Connection(client), directory, directory):
        assert not lock.refresh()


def test_file_edited_while_its_replacement_is_written_is_kept(directory):
    path = directory / "map.nii"
    with write_output(path) as draft:
        draft.write_text("first")
    with pytest.raises(InputError, match="was edited"), write_output(path) as draft:
        assert stat.S_IMODE(draft.parent.stat().st_mode) == 0o700
        draft.write_text("second")
        path.write_text("edited")
    assert path.read_text() == "edited"


def test_model_replaced_after_hashing_is_not_cached(inputs, client, tmp_path, monkeypatch):
    model = shutil.copy(inputs / "force.model", tmp_path / "model")
    options = {"client": client, "store": tmp_path / "store"}
    force.train(inputs / "force", tmp_path / "other", force.Recipe(tare_s=0.1), **options)
    persist = Planner.persist

    def replace_model_first(*args):
        shutil.copy(tmp_path / "other", model)
        return persist(*args)

    monkeypatch.setattr(Planner, "persist", replace_model_first)
    with pytest.raises(VoxmillError, match="changed while it was read"):
        force.predict(inputs / "force", model, tmp_path / "out", **options)
    assert not list(tmp_path.glob("store/given-models/*/finished.json"))


def test_replaced_output_keeps_its_mode(tmp_path):
    path = tmp_path / "map.nii"
    for content in ("first", "second"):
        with write_output(path) as draft:
            draft.write_text(content)
        mode = stat.S_IMODE(path.stat().st_mode)
        path.chmod(0o600)
    assert mode == 0o600


@pytest.mark.parametrize(
    ("command", "name", "case"),
    [
        ("ct predict", "phantom_01.nii.gz", "phantom_01"),
        ("ct predict", "previews/phantom_01.png", "phantom_01"),
        ("ct evaluate", "predictions/phantom_01.nii.gz", "phantom_01"),
        ("audio predict", "synthetic-01-1.html", "synthetic-01-1"),
        ("audio evaluate", "predictions/synthetic-01-1.txt", "synthetic-01-1"),
    ],
)
def test_edited_output_fails_only_its_case(inputs, tmp_path, options, command, name, case):
    run_command(command, inputs, tmp_path, options)
    (tmp_path / name).write_text("edited")
    assert list(run_command(command, inputs, tmp_path, options).failures) == [case]
    assert (tmp_path / name).read_text() == "edited"


def test_outputs_of_changed_and_removed_cases_are_renamed(inputs, scans, directory, options):
    ct.predict(scans, inputs / "ct.model", directory, export=["seg.nrrd"], **options)
    removed_map = (directory / "b.nii.gz").read_bytes()
    (scans / "b.nii.gz").replace(scans / "a.nii.gz")
    (scans / "c.nii.gz").write_text("not a scan")
    assert list(ct.predict(scans, inputs / "ct.model", directory, **options).failures) == ["c"]
    assert (directory / "a.nii.gz").read_bytes() == removed_map
    assert (directory / "b.nii.gz.stale").read_bytes() == removed_map
    for name in ("seg-nrrd/a.seg.nrrd", "b.nii.gz", "previews/b.png", "c.nii.gz"):
        assert not (directory / name).exists()
        assert (directory / f"{name}.stale").exists()


def test_one_command_per_case_keeps_and_lists_earlier_outputs(inputs, scans, tmp_path, options):
    out = tmp_path / "out"
    for name in "ab":
        ct.predict(scans / f"{name}.nii.gz", inputs / "ct.model", out, **options)
    assert read_listing(out) == ["a.nii.gz", "previews/a.png"]
    assert (out / "a.nii.gz").exists()
    ct.predict(scans, inputs / "ct.model", out, **options)
    assert not (out / "earlier-outputs.csv").exists()


@pytest.mark.parametrize("copy_inputs", [False, True])
def test_relocated_directory_keeps_earlier_outputs(inputs, scans, tmp_path, options, copy_inputs):
    ct.predict(scans / "a.nii.gz", inputs / "ct.model", tmp_path / "out", **options)
    out = shutil.copytree(tmp_path / "out", tmp_path / "new/out", copy_function=shutil.copy)
    if copy_inputs:
        original = scans
        scans = shutil.copytree(original, tmp_path / "new/scans", copy_function=shutil.copy)
        shutil.rmtree(original)
    ct.predict(scans / "b.nii.gz", inputs / "ct.model", out, **options)
    assert (out / "a.nii.gz").exists()
    assert read_listing(out) == ["a.nii.gz", "previews/a.png"]


def test_unrecorded_supervoxel_map_is_replaced_only_if_identical(scans, tmp_path, options):
    path = tmp_path / "map.nii.gz"
    ct.supervoxels(scans / "a.nii.gz", path, **options)
    content = path.read_bytes()
    shutil.rmtree(tmp_path / ".voxmill-written")
    with pytest.raises(VoxmillError, match="would be overwritten"):
        ct.supervoxels(scans / "b.nii.gz", path, **options)
    assert path.read_bytes() == content
    shutil.rmtree(tmp_path / ".voxmill-written")
    assert ct.supervoxels(scans / "a.nii.gz", path, **options).outputs == [path]


def test_edited_output_of_a_removed_case_is_listed_and_kept(inputs, scans, tmp_path, options):
    out = tmp_path / "out"
    ct.predict(scans, inputs / "ct.model", out, **options)
    (out / "a.nii.gz").write_text("edited")
    (scans / "a.nii.gz").unlink()
    assert not ct.predict(scans, inputs / "ct.model", out, **options).failures
    assert (out / "a.nii.gz").read_text() == "edited"
    assert read_listing(out) == ["a.nii.gz"]


def test_feature_table_in_the_other_format_is_listed(inputs, tmp_path, options):
    for as_csv in (False, True):
        force.features(inputs / "force", tmp_path, csv=as_csv, **options)
    assert read_listing(tmp_path) == ["features.parquet"]


def test_directory_without_hash_records_is_reused_unless_edited(inputs, tmp_path, options):
    def remove_records():
        shutil.rmtree(tmp_path / ".voxmill-written")
        status = json.loads((tmp_path / ".voxmill/status.json").read_text())
        del status["format"]
        (tmp_path / ".voxmill/status.json").write_text(json.dumps(status))

    options |= {"status": ("force predict", tmp_path)}
    first = run_command("force predict", inputs, tmp_path, options)
    remove_records()
    assert run_command("force predict", inputs, tmp_path, options) == first
    remove_records()
    os.utime(tmp_path / "predictions.csv", (time.time() + 1,) * 2)
    with pytest.raises(InputError, match="would be overwritten"):
        run_command("force predict", inputs, tmp_path, options)


def test_copied_directory_without_hash_records_is_backed_up(inputs, tmp_path, options):
    options |= {"status": ("force predict", tmp_path)}
    run_command("force predict", inputs, tmp_path, options)
    table, status_path = tmp_path / "predictions.csv", tmp_path / ".voxmill/status.json"
    expected = table.read_bytes()
    shutil.rmtree(tmp_path / ".voxmill-written")
    status = json.loads(status_path.read_text())
    del status["format"]
    status_path.write_text(json.dumps(status | {"updated": time.time() - 3600}))
    table.write_text("edited before the copy")
    run_command("force predict", inputs, tmp_path, options)
    assert table.read_bytes() == expected
    assert (tmp_path / "predictions.csv.backup").read_text() == "edited before the copy"
