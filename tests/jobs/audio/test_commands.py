"""The audio commands on a real cluster. All brushing here is synthetic."""

import csv
import io
import json
import shutil
import subprocess
import sys
import tracemalloc
import zipfile
from dataclasses import replace

import numpy as np
import pyarrow.parquet
import pytest

from benchmarks.audio import UNSEEN_TAKES, compute_clip_accuracy, join_digits
from voxmill import audio
from voxmill.cli.main import main
from voxmill.errors import InputError, VoxmillError
from voxmill.jobs.audio import hmms
from voxmill.jobs.audio.features import load_features
from voxmill.jobs.audio.model import METHODS
from voxmill.kernels.audio.brushing import CLASSES, MARKS, SCORES, get_max_score
from voxmill.kernels.audio.mfcc import compute_mfcc
from voxmill.kernels.synthetic.tooth_brushing import simulate_session
from voxmill.storage.audio.audio_files import write_wav
from voxmill.storage.audio.datasets import Recording
from voxmill.storage.audio.label_tracks import read_labels, write_labels
from voxmill.storage.store import Store

SMALL = audio.Recipe(recogniser=audio.Recogniser(mixtures=2, iterations=3, adaptation_passes=1))


def read_rows(path):
    return list(csv.DictReader(path.read_text().splitlines()))


def write_rows(path, rows):
    with path.open("w", newline="") as file:
        writer = csv.DictWriter(file, rows[0])
        writer.writeheader()
        writer.writerows(rows)
    return path


def drop_columns(rows, columns):
    return [{name: value for name, value in row.items() if name not in columns} for row in rows]


def map_labels(path, function):
    write_labels(path, [item._replace(label=function(item.label)) for item in read_labels(path)])


def read_model(path):
    return audio.AudioModel.from_bytes(path.read_bytes(), path)


@pytest.fixture(scope="module")
def dataset(client, tmp_path_factory):
    """A directory with nine sessions of three users."""
    directory = tmp_path_factory.mktemp("audio")
    audio.simulate(directory / "set", 9, 3, seconds=20, client=client, store=directory / "store")
    return directory / "set"


@pytest.fixture(scope="module")
def model_path(client, dataset):
    path = dataset.with_name("model")
    audio.train(dataset, path, SMALL, client=client, store=dataset.with_name("store"))
    return path


@pytest.fixture
def table(dataset, tmp_path):
    """The table of a copy of `dataset`."""
    return shutil.copytree(dataset, tmp_path / "set") / "synthetic.csv"


def test_features_equal_the_kernel_output_in_case_order(tmp_path, options):
    samples = simulate_session(0, 0, 5).samples
    for name, length in [("b", 8000), ("a", 4000), ("short", 100)]:
        write_wav(tmp_path / f"in/{name}.wav", samples[:length], 16_000)
    outcome = audio.features(tmp_path / "in", tmp_path / "out", **options)
    assert "short.wav: duration 0.00625 s is shorter" in outcome.failures["short"]
    columns = pyarrow.parquet.read_table(outcome.outputs[0]).to_pydict()
    assert columns.pop("case") == ["a"] * 9 + ["b"] * 19
    assert columns.pop("time_s")[:2] == [0.025, 0.05]
    expected, _ = compute_mfcc([samples[:8000]])
    np.testing.assert_array_equal(np.array([*columns.values()]).T[9:], expected)


def test_feature_table_of_several_parts_is_in_order(tmp_path, options):
    samples = simulate_session(0, 0, 5).samples
    for name, duration_s in [("a", 20), ("b", 40), ("c", 1), ("d", 1)]:
        write_wav(tmp_path / f"in/{name}.wav", np.resize(samples, duration_s * 8000), 8000)
    mfcc = audio.Mfcc(8000, window_ms=5, hop_ms=1, cepstra=1, bands=2)
    [path] = audio.features(tmp_path / "in", tmp_path / "out", mfcc, **options).outputs
    columns = pyarrow.parquet.read_table(path).to_pydict()
    keys = list(zip(columns["case"], columns["time_s"], strict=True))
    assert keys == sorted(set(keys))
    assert len(keys) == 62_000 - 4 * 4


def test_predict_writes_tracks_scores_and_feedback(model_path, tmp_path, options):
    samples = simulate_session(user=9, take=0, seconds=20).samples
    samples[48_000:80_000] = 0
    write_wav(tmp_path / "in/new.wav", samples, 16_000)
    write_wav(tmp_path / "in/silent.wav", samples[48_000:80_000], 16_000)
    assert not audio.predict(tmp_path / "in", model_path, tmp_path / "out", **options).failures

    track = read_labels(tmp_path / "out/new.txt")
    assert [item.start_s for item in track] == [0, *(item.end_s for item in track[:-1])]
    assert track[-1].end_s == pytest.approx(len(samples) / 16_000)
    assert {"none"} < {item.label for item in track} <= set(CLASSES)
    assert any(item.label == "none" and item.start_s < 3.05 and item.end_s > 4.95 for item in track)
    new, silent = read_rows(tmp_path / "out/scores.csv")
    assert all(0 <= float(new[score]) <= get_max_score(score) for score in SCORES)
    assert float(silent["total"]) == 0 < float(new["total"])
    page = (tmp_path / "out/new.html").read_text()
    assert all(text in page for text in ("weakest area", "rough strokes", "Seconds", "image/png"))
    assert "No brushing was heard" in (tmp_path / "out/silent.html").read_text()


def test_one_more_file_computes_only_its_own_results(model_path, tmp_path, options, caplog):
    def get_record_timestamps():
        paths = options["store"].glob("audio-*/*/finished.json")
        return {path: path.stat().st_mtime_ns for path in paths}

    for user, name in enumerate("bc"):
        write_wav(tmp_path / f"in/{name}.wav", simulate_session(user, 0, 5).samples, 16_000)
    audio.predict(tmp_path / "in", model_path, tmp_path / "out", **options)
    before = get_record_timestamps()
    write_wav(tmp_path / "in/a.wav", simulate_session(2, 0, 5).samples, 8000)
    audio.predict(tmp_path / "in", model_path, tmp_path / "out", **options)
    written = get_record_timestamps().items() - before.items()
    stages = sorted(path.parts[-3] for path, _ in written)
    assert stages == ["audio-features", "audio-recognitions"]
    assert "1 recording(s), such as a, have a lower sample rate" in caplog.text


@pytest.mark.parametrize("inner_folds", [0, 2])
def test_held_out_scores_and_labels_do_not_leak(table, tmp_path, options, inner_folds):
    recipe = replace(SMALL, scoring=audio.Scoring(inner_folds=inner_folds))
    # One area's marks give four scores, which is enough to tailor and tune.
    rows = drop_columns(read_rows(table), MARKS[3:])

    def compute_estimates(name):
        audio.evaluate(write_rows(table, rows), tmp_path / name, recipe, **options)
        estimates = read_rows(tmp_path / name / "predictions/scores.csv")
        return {
            (user, method): [row[method] for row in estimates if row["user"] == user]
            for user in ("user-01", "user-02")
            for method in METHODS
        }

    before = compute_estimates("before")
    for row in rows[:3]:
        row |= {mark: (int(row[mark]) + 1) % 3 for mark in MARKS[:3]}
        map_labels(table.parent / row["labels"], lambda name: CLASSES[CLASSES.index(name) - 2])
    shutil.rmtree(options["store"])
    after = compute_estimates("after")

    changed = {key for key in before if before[key] != after[key]}
    # SHMM-100 is given the true labels by definition.
    assert changed == {("user-01", "SHMM-100"), *(("user-02", method) for method in METHODS)}
    tracks = [tmp_path / name / "predictions/synthetic-01-1.txt" for name in ("before", "after")]
    assert tracks[0].read_text() == tracks[1].read_text()


def test_each_hmm_is_trained_once_and_any_cluster_gives_the_same_model(
    dataset, model_path, tmp_path, threaded_client, record_calls
):
    calls, path = record_calls(hmms, "train_hmm"), tmp_path / "model"
    for _ in range(2):
        audio.train(dataset, path, SMALL, client=threaded_client, store=tmp_path / "store")
    assert path.read_bytes() == model_path.read_bytes()
    model = read_model(path)
    sets = {hmm_set for estimator in model.estimators for hmm_set in estimator.sets}
    assert len(sets) > 4
    groups = {group for hmm_set in sets for group in model.bank.get_model_groups(hmm_set)}
    assert len(calls) == len(groups)


def test_invalid_recordings_fail_alone_with_file_and_row(table, tmp_path, options):
    rows, directory = read_rows(table), table.parent
    (directory / rows[0]["file"]).write_bytes(b"RIFF" + bytes(40))
    (directory / rows[1]["labels"]).write_text("0\t1\tfront_inner\n2\t900\tback_inner\n")
    (directory / rows[3]["labels"]).write_text("0\t1\tFront Inner\n2\t3\tbakc_inner\n")
    (directory / rows[4]["labels"]).write_text("0\t2\tfront_inner\n1\t3\tback_inner\n")
    rows[6]["back_outer_stroke"] = "2.5"
    outcome = audio.train(write_rows(table, rows), tmp_path / "model", SMALL, **options)
    expected = [
        "01-1.wav: cannot be decoded",
        "01-2.txt: row 2: ends at 900 s, past the end",
        "02-1.txt: row 2: 'bakc_inner' is not a brushing class; did you mean back_inner?",
        "02-2.txt: row 2: starts at 1 s and overlaps row 1",
        "synthetic.csv: row 8: back_outer_stroke is '2.5'",
    ]
    for text, message in zip(expected, outcome.failures.values(), strict=True):
        assert text in message
    assert outcome.outputs[0].exists()


def test_classes_that_are_rare_or_missing_in_a_fold(table, tmp_path, options):
    rows = drop_columns(read_rows(table), MARKS)
    for row in rows:
        map_labels(table.parent / row["labels"], lambda name: name.replace("back", "front"))
    (table.parent / rows[0]["labels"]).write_text("1\t1.03\tback_inner\n2\t9\tfront_inner\n")
    assert not audio.evaluate(write_rows(table, rows), tmp_path / "out", SMALL, **options).failures
    metrics = json.loads((tmp_path / "out/metrics.json").read_text())
    frames = dict(zip(*metrics["confusion"].values(), strict=True))
    assert (sum(frames["back_inner"]), sum(frames["back_outer_fine"])) == (2, 0)
    assert metrics["error_ratio_percent"] == {}


def test_copies_of_one_recording_are_not_two_users(table, tmp_path, options):
    rows = read_rows(table)[2:4]
    rows[1]["labels"] = rows[0]["labels"]
    shutil.copy(*(table.parent / row["file"] for row in rows))
    with pytest.raises(VoxmillError, match="needs 2 users"):
        audio.evaluate(write_rows(table, rows), tmp_path / "out", **options)


def test_label_tracks_are_never_overwritten(model_path, table, options):
    for inputs, cause in [(table, "is an input"), (table.parent, "not written by voxmill")]:
        with pytest.raises(InputError, match=rf"01-1\.txt: .*{cause}"):
            audio.predict(inputs, model_path, table.parent, **options)


@pytest.mark.parametrize("name", ["synthetic-03-1.txt", "synthetic-03-1.html", "scores.csv"])
def test_a_users_file_that_is_no_input_is_kept(dataset, model_path, tmp_path, options, name):
    user_file = tmp_path / "out" / name
    user_file.parent.mkdir()
    user_file.write_text("0\t1\tback_inner\n")
    with pytest.raises(InputError, match=f"{name}: .*not written by voxmill"):
        audio.predict(dataset, model_path, user_file.parent, **options)
    assert list(user_file.parent.iterdir()) == [user_file]


def test_predictions_in_the_input_directory_are_replaced_until_edited(
    model_path, tmp_path, options
):
    directory = tmp_path / "in"
    write_wav(directory / "a.wav", simulate_session(0, 0, 5).samples, 16_000)
    first, second = (audio.predict(directory, model_path, directory, **options) for _ in range(2))
    assert first == second
    (directory / "a.txt").write_text("0\t1\tback_inner\n")
    outcome = audio.predict(directory, model_path, directory, **options)
    assert "a.txt: was edited" in outcome.failures["a"]
    assert (directory / "a.txt").read_text() == "0\t1\tback_inner\n"


def test_evaluate_replaces_only_its_own_predictions(table, tmp_path, options):
    rows = drop_columns(read_rows(table)[2:4], MARKS[1:])
    for _ in range(2):
        audio.evaluate(write_rows(table, rows), tmp_path / "out", SMALL, **options)
    map_labels(tmp_path / "out/predictions/synthetic-02-1.txt", str.upper)
    outcome = audio.evaluate(table, tmp_path / "out", SMALL, **options)
    assert "02-1.txt: was edited" in outcome.failures["synthetic-02-1"]


def test_train_replaces_only_a_model(dataset, tmp_path, options):
    (tmp_path / "notes").write_text("text")
    with pytest.raises(InputError, match=r"notes: .*would be overwritten"):
        audio.train(dataset, tmp_path / "notes", SMALL, **options)


@pytest.mark.parametrize(("end_s", "rate_hz"), [(1, 8000), (9, 16_000)])
def test_only_valid_recordings_lower_the_sample_rate(table, tmp_path, options, end_s, rate_hz):
    rows = drop_columns(read_rows(table)[:2], MARKS)
    write_wav(table.parent / rows[0]["file"], simulate_session(0, 0, 5).samples[:8000], 8000)
    (table.parent / rows[0]["labels"]).write_text(f"0\t{end_s}\tback_inner\n")
    outcome = audio.train(write_rows(table, rows), tmp_path / "model", SMALL, **options)
    assert read_model(outcome.outputs[0]).recipe.mfcc.rate_hz == rate_hz
    assert len(outcome.failures) == (end_s > 1)


def test_corrupt_features_are_recomputed(dataset, tmp_path, options):
    [first] = audio.features(dataset, tmp_path / "a", **options).outputs
    stored = next(options["store"].glob("audio-features/*/features.npz"))
    content = stored.read_bytes()
    stored.write_bytes(content[:500] + bytes(8) + content[508:])
    [second] = audio.features(dataset, tmp_path / "b", **options).outputs
    assert second.read_bytes() == first.read_bytes()
    assert stored.read_bytes()[500:508] == content[500:508]


@pytest.mark.parametrize(
    ("member", "corrupt"),
    [
        ("0/variances.npy", np.negative),
        ("0/transitions.npy", lambda array: array[:1]),
        ("scale.npy", np.zeros_like),
    ],
)
def test_a_model_is_validated_on_load(model_path, member, corrupt):
    buffer = io.BytesIO()
    with zipfile.ZipFile(model_path) as source, zipfile.ZipFile(buffer, "w") as target:
        for name in set(source.namelist()) - {member}:
            target.writestr(name, source.read(name))
        with target.open(member, "w") as stream:
            np.save(stream, corrupt(np.load(io.BytesIO(source.read(member)))))
    with pytest.raises(InputError, match="name: not a voxmill model, or damaged"):
        audio.AudioModel.from_bytes(buffer.getvalue(), "name")


def test_a_long_recording_takes_less_memory_than_its_samples(model_path, tmp_path):
    model, store, path = read_model(model_path), Store.from_location(tmp_path), tmp_path / "a.wav"
    sets = [hmm_set for estimator in model.estimators for hmm_set in estimator.sets]

    def measure_peak_bytes(duration_s):
        write_wav(path, np.resize(simulate_session(0, 0, 9).samples, duration_s * 16_000), 16_000)
        tracemalloc.start()
        stored = load_features(store, model.recipe.mfcc, Recording(path), store.hash_files([path]))
        frames = stored.read_features().get_audible_frames()
        model.bank.decode(frames, model.bank.adapt([frames]), sets)
        _, peak_bytes = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        return peak_bytes

    measure_peak_bytes(1)
    assert measure_peak_bytes(600) - measure_peak_bytes(120) < 480 * 16_000 * 2


def test_spoken_digits_of_a_new_speaker(data, tmp_path, options):
    table = join_digits(data / "audio/digits", tmp_path, UNSEEN_TAKES)
    audio.evaluate(table, tmp_path / "out", **options)
    accuracy_percent = compute_clip_accuracy(tmp_path, tmp_path / "out/predictions")
    assert accuracy_percent >= 90
    metrics = json.loads((tmp_path / "out/metrics.json").read_text())
    reported = metrics["recognition"]["All classes"]["segments_right_percent"]
    assert reported == pytest.approx(accuracy_percent, abs=1)
    assert metrics["recipe"]["mfcc"]["rate_hz"] == 8000


def test_the_command_line_with_other_class_names(scheduler_address, table, tmp_path, capsys):
    rows = drop_columns(read_rows(table), MARKS)
    for row in rows:
        map_labels(table.parent / row["labels"], lambda name: f"Drill {name[0]}")
    model, out = str(tmp_path / "model"), tmp_path / "out"
    common = ["--scheduler", scheduler_address, "--store", str(tmp_path / "store"), "--json"]
    train = ["audio", "train", str(write_rows(table, rows)), "--out", model, "--window-ms", "30"]
    assert main([*train, *common]) == 0
    capsys.readouterr()
    inputs = [str(table.parent / name) for name in (rows[0]["file"], "absent.m4a")]
    assert main(["audio", "predict", *inputs, "--model", model, "--out", str(out), *common]) == 1
    assert list(json.loads(capsys.readouterr().out)["failures"]) == ["absent"]
    [track] = out.glob("[!.]*")
    assert {interval.label for interval in read_labels(track)} == {"none", "Drill b", "Drill f"}
    assert main([*train, "--states", "0", *common]) == 2


def test_importing_loads_no_heavy_library():
    heavy = {"av", "hmmlearn", "sklearn", "numba", "matplotlib", "zarr", "SimpleITK"}
    code = f"import sys, voxmill.audio; print({heavy} & sys.modules.keys())"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"
