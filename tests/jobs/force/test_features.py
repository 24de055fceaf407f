"""Features are stored by recording, and a failed batch costs only the recording that caused it."""

import importlib
import os
import shutil

import numpy as np
import pytest
from pyarrow import parquet

from benchmarks import force_data
from tests.jobs.force.helpers import run_features, write_noise_recordings, write_rows
from voxmill import force
from voxmill.cluster.clients import local_cluster


@pytest.fixture
def threaded_options(threaded_client, tmp_path):
    return {"client": threaded_client, "store": tmp_path / "store"}


def test_the_store_is_reused_repaired_and_never_stale(tmp_path, options):
    table = force.simulate(tmp_path / "data", 20)
    first = run_features(table, tmp_path, **options)
    chunks = list(options["store"].glob("force-features/*/*.zarr/0/c.0.0"))
    timestamps = [chunk.stat().st_mtime_ns for chunk in chunks]
    assert run_features(table, tmp_path, **options) == first
    assert len(chunks) == 2
    assert timestamps == [chunk.stat().st_mtime_ns for chunk in chunks]
    chunks[0].write_bytes(chunks[0].read_bytes()[::-1])
    assert run_features(table, tmp_path, **options) == first
    table.with_name("calibration.json").write_text('{"tooth_to_sensor_m": [0, 0, 0]}')
    assert run_features(table, tmp_path, **options) != first


def test_only_new_recordings_are_computed_in_any_order(tmp_path, threaded_options, record_calls):
    rows = write_noise_recordings(tmp_path, 41)
    reference_options = {**threaded_options, "store": tmp_path / "reference"}
    expected = run_features(write_rows(tmp_path / "set.csv", rows), tmp_path, **reference_options)
    calls = record_calls(force.Recipe, "compute_features")
    for indices, computed_count in [
        (range(1, 41), 40),
        (range(41), 1),
        (np.random.default_rng(0).permutation(41)[:30], 0),
    ]:
        calls.clear()
        table = write_rows(tmp_path / "set.csv", [rows[index] for index in indices])
        actual = run_features(table, tmp_path, **threaded_options)
        assert actual == {name: [expected[name][index] for index in indices] for name in expected}
        assert len(calls) == computed_count


@pytest.mark.parametrize(
    ("pattern", "computed_count"), [("force-feature-index", 0), ("force-features/*", 16)]
)
def test_a_lost_index_or_pack_costs_at_most_that_pack(
    tmp_path, threaded_options, record_calls, pattern, computed_count
):
    table = write_rows(tmp_path / "set.csv", write_noise_recordings(tmp_path, 32))
    expected = run_features(table, tmp_path, **threaded_options)
    shutil.rmtree(next(threaded_options["store"].glob(pattern)))
    calls = record_calls(force.Recipe, "compute_features")
    assert run_features(table, tmp_path, **threaded_options) == expected
    assert len(calls) == computed_count


def test_a_table_of_several_parts_keeps_its_order(tmp_path, options, monkeypatch):
    table = write_rows(tmp_path / "set.csv", write_noise_recordings(tmp_path, 20))
    expected = run_features(table, tmp_path, **options)
    module = importlib.import_module("voxmill.jobs.force.features")
    monkeypatch.setattr(module, "_CELLS_PER_TABLE_PART", 3 * len(expected))
    assert run_features(table, tmp_path, **options) == expected


def test_a_recording_that_crashes_its_process_fails_alone(tmp_path):
    class CrashingRecipe(force.Recipe):
        def compute_features(self, signals):
            if len(signals.time_s) == 13:
                os._exit(1)
            return super().compute_features(signals)

    recordings = [("a", np.ones((6, sample_count))) for sample_count in range(11, 16)]
    table = force_data.write_dataset(tmp_path / "in", recordings, 100)
    with local_cluster(workers=1) as client:
        outcome = force.features(
            table, tmp_path, CrashingRecipe(), client=client, store=tmp_path / "store"
        )
    assert list(outcome.failures) == ["2"]
    assert "crashes the process" in outcome.failures["2"]
    durations_s = parquet.read_table(outcome.outputs[0]).column(2)
    np.testing.assert_allclose(durations_s, [0.10, 0.11, 0.13, 0.14], rtol=1e-6)


def test_a_file_that_could_not_be_read_is_tried_again(tmp_path, options):
    directory = force.simulate(tmp_path / "in", 6).parent
    (directory / "synthetic_000.csv").rename(tmp_path / "moved")
    assert list(force.features(directory, tmp_path, **options).failures) == ["synthetic_000"]
    (tmp_path / "moved").rename(directory / "synthetic_000.csv")
    assert not force.features(directory, tmp_path, **options).failures
