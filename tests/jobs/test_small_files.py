"""What audio and force jobs share: batches, inputs on S3 and users' text."""

import csv

import numpy as np
import pytest
from pyarrow import parquet

from voxmill import audio, force
from voxmill.errors import InputError
from voxmill.jobs.failures import map_cases
from voxmill.jobs.runner import open_runner
from voxmill.storage.audio import datasets as audio_datasets
from voxmill.storage.audio.audio_files import write_wav
from voxmill.storage.filesystem import to_path
from voxmill.storage.force.datasets import Case, RecordingSource, find_recordings

SMALL_RECIPE = audio.Recipe(
    recogniser=audio.Recogniser(mixtures=1, iterations=1, adaptation_passes=0)
)
HOSTILE_LABELS = ["=$\\frac$<i>", "@$x^$"]


@pytest.fixture(scope="module")
def data_root(tmp_path_factory):
    """Synthetic data sets, whose classes and users have awkward names."""
    directory, rng = tmp_path_factory.mktemp("data"), np.random.default_rng(0)
    force.simulate(directory / "force", 6)
    rows = (directory / "force/dataset.csv").read_text().replace('"tooth"', '"label"').splitlines()
    rows[1:] = [
        ",".join(
            [*row.split(",")[:2], HOSTILE_LABELS[n % 2], "left", f"<i>{n}", "calibration.json"]
        )
        for n, row in enumerate(rows[1:])
    ]
    (directory / "force/dataset.csv").write_text("\n".join(rows))
    (directory / "audio/lists").mkdir(parents=True)
    rows = ["file,user,labels"]
    for name in ("Zähne 1", "zähne 1", "=c"):
        loudness = np.repeat([300, 3000], 12_000)
        write_wav(directory / f"audio/{name}.wav", rng.normal(0, loudness).astype(np.int16), 8000)
        rows.append(f"..\\{name}.wav,<i>{len(rows)},labels.txt")
    (directory / "audio/lists/labels.txt").write_text(
        "0\t1.5\t{}\n1.5\t3\t{}\n".format(*HOSTILE_LABELS)
    )
    (directory / "audio/lists/set.csv").write_text("\n".join(rows), "utf-8")
    return directory


@pytest.fixture(scope="module")
def models(data_root, client):
    options = {"client": client, "store": data_root / "store"}
    force.train(data_root / "force", data_root / "force.model", **options)
    audio.train(data_root / "audio/lists", data_root / "audio.model", SMALL_RECIPE, **options)
    return {kind: (data_root / f"{kind}.model").read_bytes() for kind in ("force", "audio")}


def upload_directory(directory, url):
    remote = to_path(url)
    remote.fs.put(str(directory), remote.path, recursive=True)
    return url


def test_force_on_s3_matches_a_local_disk(data_root, models, s3, tmp_path, options):
    url = upload_directory(data_root / "force", f"{s3}/in")
    force.train(url, f"{s3}/model", **options)
    assert to_path(f"{s3}/model").read_bytes() == models["force"]
    listed = set(find_recordings([to_path(url)], RecordingSource(""), True).list_paths())
    assert listed == {f"{url}/{file.name}" for file in (data_root / "force").glob("[!.]*")}

    def run_features(directory):
        arguments = {"pose": f"{directory}/synthetic_000_pose.csv", "side": "left", **options}
        arguments["calibration"] = f"{directory}/calibration.json"
        force.features(f"{directory}/synthetic_000.csv", tmp_path, **arguments)
        return parquet.read_table(tmp_path / "features.parquet").drop_columns("file")

    assert run_features(url) == run_features(data_root / "force")
    to_path(f"{url}/synthetic_001_pose.csv").unlink()
    outcome = force.predict(url, f"{s3}/model", f"{s3}/out", **options)
    assert list(outcome.failures) == ["synthetic_001"]
    assert "synthetic_001_pose.csv: cannot be read: no such" in outcome.failures["synthetic_001"]
    assert to_path(f"{s3}/out/predictions.csv").read_text().count("\n") == 1 + 5


def test_audio_on_s3_matches_a_local_disk(data_root, models, s3, tmp_path, options):
    url = upload_directory(data_root / "audio", f"{s3}/in")
    audio.train(f"{url}/lists", tmp_path / "model", SMALL_RECIPE, **options)
    assert (tmp_path / "model").read_bytes() == models["audio"]
    listed = audio_datasets.list_input_files(
        audio_datasets.read_datasets([to_path(f"{url}/lists")], [], 2)
    )
    files = (file for file in (data_root / "audio").rglob("*") if file.is_file())
    assert set(map(str, listed)) == {
        f"{url}/{file.relative_to(data_root / 'audio')}" for file in files
    }

    to_path(f"{url}/cut.wav").write_bytes((data_root / "audio/=c.wav").read_bytes()[:9000])
    outcome = audio.predict([url, f"{url}/lost.wav"], tmp_path / "model", f"{s3}/out", **options)
    assert "is truncated" in outcome.failures.pop("cut")
    assert "no such file" in outcome.failures.pop("lost")
    assert not outcome.failures
    assert len({path.name.casefold() for path in outcome.outputs}) == 3
    assert all(HOSTILE_LABELS[1] in path.read_text() for path in outcome.outputs)


def test_users_text_stays_text_in_pages_charts_and_tables(data_root, tmp_path, options):
    force.evaluate(data_root / "force", tmp_path / "force", folds=2, **options)
    audio.evaluate(data_root / "audio/lists", tmp_path / "audio", SMALL_RECIPE, 2, **options)
    for kind in ("force", "audio"):
        page = (tmp_path / kind / "report.html").read_text()
        assert "&lt;i&gt;" in page
        assert "<i>" not in page
        assert "data:image/png" in page
    with (tmp_path / "force/predictions.csv").open() as file:
        assert {row["true"] for row in csv.DictReader(file)} == {
            f"'{label}" for label in HOSTILE_LABELS
        }


def test_any_error_in_a_batch_fails_only_its_case(options):
    def divide(case):
        if case.name == "7":
            raise InputError("7.wav", "is empty")
        return 1 / (int(case.name) - 20)

    cases = [Case(str(number), "", RecordingSource("")) for number in range(40)]
    with open_runner(**options) as runner:
        results = runner.run(map_cases(runner.planner, "divide", divide, cases))
    assert results == [1 / (number - 20) for number in range(40) if number not in (7, 20)]
    assert runner.planner.failures == {
        "7": "7.wav: is empty",
        "20": "20: ZeroDivisionError: division by zero",
    }
