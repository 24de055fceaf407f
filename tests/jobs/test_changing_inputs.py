"""Audio and force results are keyed by the bytes that were parsed, and contain no paths."""

import importlib
import io
import re
import shutil

import numpy as np
import pytest
from pyarrow import parquet

from tests.storage.audio.test_timelines import write_container
from tests.storage.force.samples import TIME_S, WRENCH, format_recording
from voxmill import audio, force
from voxmill.cluster.clients import local_cluster
from voxmill.errors import NothingDoneError
from voxmill.storage.audio.audio_files import write_wav
from voxmill.storage.hashed_files import InputChangedError, VerifiedFile
from voxmill.storage.store import Store


@pytest.fixture(scope="module")
def threaded_client():
    """Its workers are threads, so they see `monkeypatch`."""
    with local_cluster(workers=1, processes=False, device="cpu") as client:
        yield client


def call_after_first_hash(monkeypatch, method_name, action):
    original, pending = getattr(Store, method_name), [action]

    def hash_then_act(store, files):
        result = original(store, files)
        if pending:
            pending.pop()()
        return result

    monkeypatch.setattr(Store, method_name, hash_then_act)


@pytest.mark.parametrize("replaced", ["run.csv", "pose.csv", "sensor.json", None])
def test_force_file_replaced_after_hashing(tmp_path, threaded_client, monkeypatch, replaced):
    def write_files(scale, names):
        contents = {
            "run.csv": format_recording(wrench=scale * WRENCH),
            "pose.csv": format_recording(wrench=scale * WRENCH[3:], header=("t", *"xyz")),
            "sensor.json": f'{{"tooth_to_sensor_m": [0, 0, {scale}]}}',
        }
        for name in names or contents:
            (tmp_path / name).write_text(contents[name])

    def compute_features(store_name):
        outcome = force.features(
            *(tmp_path / "run.csv", tmp_path / "out"),
            pose=tmp_path / "pose.csv",
            calibration=tmp_path / "sensor.json",
            client=threaded_client,
            store=tmp_path / store_name,
        )
        return parquet.read_table(outcome.outputs[0])

    def replace_file():
        if replaced:
            write_files(2, [replaced])
        else:
            (tmp_path / "run.csv").unlink()

    write_files(1, [])
    original = compute_features("reference")
    call_after_first_hash(monkeypatch, "hash_each_file", replace_file)
    if replaced:
        assert compute_features("store") == compute_features("reference") != original
    else:
        with pytest.raises(NothingDoneError, match="no such file"):
            compute_features("store")
    write_files(1, [])
    assert compute_features("store") == original


def test_force_calibration_replaced_between_two_hashes(tmp_path, threaded_client, monkeypatch):
    def write_calibration(offset_m):
        (tmp_path / "sensor.json").write_text(f'{{"tooth_to_sensor_m": [0, 0, {offset_m}]}}')

    def compute_features(store_name):
        options = {"client": threaded_client, "store": tmp_path / store_name}
        calibration = tmp_path / "sensor.json"
        outcome = force.features(paths, tmp_path / "out", calibration=calibration, **options)
        return parquet.read_table(outcome.outputs[0])

    paths = [tmp_path / "a.csv", tmp_path / "b.csv"]
    for scale, path in enumerate(paths, 1):
        path.write_text(format_recording(wrench=scale * WRENCH))
    # The package exports a function with the name of this module.
    module = importlib.import_module("voxmill.jobs.force.features")
    monkeypatch.setattr(module, "_split_by_path", lambda sources: [[item] for item in sources])
    write_calibration(1)
    original = compute_features("reference")
    call_after_first_hash(monkeypatch, "hash_each_file", lambda: write_calibration(2))
    assert compute_features("store") == compute_features("reference") != original
    write_calibration(1)
    assert compute_features("store") == original


def test_verified_file_detects_a_change_after_its_first_pass(tmp_path):
    content = np.random.default_rng(0).bytes(3_000_000)
    (tmp_path / "a").write_bytes(content)
    content_hash = Store.from_location(tmp_path / "store").hash_files([tmp_path / "a"])
    source = io.BytesIO(content)
    file = VerifiedFile(tmp_path / "a", source, content_hash)
    assert file.read() == content
    source.getbuffer()[1_500_000] ^= 1
    file.seek(0)
    with pytest.raises(InputChangedError, match="changed while it was read"):
        file.read()


def test_force_store_has_no_paths_and_notes_follow_a_move(tmp_path, options, caplog):
    directory = tmp_path / "patient-smith"
    directory.mkdir()
    (directory / "jones.csv").write_text(format_recording(TIME_S + 0.1 * (TIME_S > 1)))
    (directory / "brown.csv").write_text("time,Fx,Fy,Fz\n")
    inputs = [directory, tmp_path / "miller.csv"]
    assert len(force.features(inputs, tmp_path / "out", **options).failures) == 2
    for file in filter(lambda path: path.is_file(), options["store"].rglob("*")):
        assert not re.search(rb"smith|jones|brown|miller", file.read_bytes())
    moved = shutil.move(directory, tmp_path / "moved")
    failures = force.features(moved, tmp_path / "out", **options).failures
    assert failures["brown"].startswith(f"{moved}/brown.csv: no tx")
    assert f"{moved}/jones.csv: gaps of up to" in caplog.text
    assert len(list(options["store"].glob("force-features/*"))) == 1


def test_audio_file_replaced_after_hashing(tmp_path, threaded_client, monkeypatch):
    def write_noise(seed):
        write_wav(
            tmp_path / f"{seed}.wav",
            np.random.default_rng(seed).integers(-999, 999, 9000, "i2"),
            8000,
        )
        (tmp_path / f"{seed}.wav").replace(tmp_path / "a.wav")

    def compute_features(store_name):
        options = {"client": threaded_client, "store": tmp_path / store_name}
        outcome = audio.features(tmp_path / "a.wav", tmp_path / "out", **options)
        return parquet.read_table(outcome.outputs[0])

    write_noise(1)
    original = compute_features("reference")
    call_after_first_hash(monkeypatch, "hash_files", lambda: write_noise(2))
    assert compute_features("store") == compute_features("reference") != original
    write_noise(1)
    assert compute_features("store") == original


def test_audio_notes_are_cached_without_paths(tmp_path, options, caplog):
    path = write_container(tmp_path / "jones.mka", "pcm_s16le", [(0, 1, 0), (2, 3, 0)])
    for name in ("jones.mka", "brown.mka"):
        path = path.rename(tmp_path / name)
        audio.features(path, tmp_path / "out", **options)
        assert caplog.text.count(f"{path}: 1 gap(s)") == 1
    (record,) = options["store"].glob("audio-features/*/finished.json")
    assert "jones" not in record.read_text()
