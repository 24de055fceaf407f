"""A recording that kills the worker process which recognises it fails alone."""

import os

import pytest

from voxmill import audio
from voxmill.cluster.clients import local_cluster
from voxmill.errors import CrashError
from voxmill.jobs.audio import pipeline, training

SMALL = audio.Recipe(
    recogniser=audio.Recogniser(mixtures=1, iterations=1, adaptation_passes=0),
    scoring=audio.Scoring(others="union", tuning_folds=0),
)
CRASHING_CASE = "synthetic-01-2"


@pytest.fixture(scope="module")
def directory(client, tmp_path_factory):
    """Has `synthetic.csv`, `others.csv` without the crashing case, and a model of the latter."""
    directory = tmp_path_factory.mktemp("sessions")
    options = {"client": client, "store": directory / "store"}
    [table] = audio.simulate(directory, sessions=4, users=2, seconds=5, **options).outputs
    rows = [row for row in table.read_text().splitlines() if CRASHING_CASE not in row]
    (directory / "others.csv").write_text("\n".join(rows))
    audio.train(directory / "others.csv", directory / "model", SMALL, **options)
    return directory


def inject_fault(monkeypatch, module, mapper_name, inject):
    """Make the tasks of `map_users` or `map_cases` in `module` call `inject` on their cases."""
    mapper = getattr(module, mapper_name)

    def map_with_fault(planner, name, function, *args):
        def call_with_fault(argument):
            inject(argument if isinstance(argument, list) else [argument])
            return function(argument)

        return mapper(planner, name, call_with_fault, *args)

    monkeypatch.setattr(module, mapper_name, map_with_fault)


@pytest.mark.parametrize(
    ("command", "module", "mapper_name", "task_name"),
    [
        ("train", training, "map_cases", "audio decode"),
        ("evaluate", training, "map_users", "audio adapt"),
        ("evaluate", pipeline, "map_users", "audio recognise"),
        ("predict", pipeline, "map_users", "audio recognise"),
    ],
)
def test_a_crash_fails_only_its_recording(
    directory, tmp_path, options, monkeypatch, command, module, mapper_name, task_name
):
    def run_command(table, out, **options):
        arguments = [directory / "model", out] if command == "predict" else [out, SMALL]
        outcome = getattr(audio, command)(directory / table, *arguments, **options)
        paths = [*outcome.outputs, *sorted(out.glob("predictions/[!.]*"))]
        contents = [path.read_bytes() for path in paths if path.suffix not in (".html", ".json")]
        return outcome.failures, contents

    def exit_on_case(cases):
        if any(case.name == CRASHING_CASE for case in cases):
            os._exit(1)

    _, expected = run_command("others.csv", tmp_path / "clean", **options)
    inject_fault(monkeypatch, module, mapper_name, exit_on_case)
    with local_cluster(workers=1, device="cpu") as client:
        failures, actual = run_command(
            "synthetic.csv", tmp_path / "crashed", client=client, store=tmp_path / "empty-store"
        )
    assert list(failures) == [CRASHING_CASE]
    assert f"'{task_name}' crashes the process" in failures[CRASHING_CASE]
    assert actual == expected != []


def test_a_failure_that_no_single_recording_reproduces_ends_the_job(
    directory, tmp_path, options, monkeypatch
):
    def fail_on_several(cases):
        if len(cases) > 1:
            raise MemoryError("out of memory")

    inject_fault(monkeypatch, pipeline, "map_users", fail_on_several)
    with pytest.raises(CrashError, match="MemoryError: out of memory"):
        audio.predict(directory / "synthetic.csv", directory / "model", tmp_path, **options)
