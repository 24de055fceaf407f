"""Generates synthetic data of every kind, and runs a study on it."""

from functools import partial
from importlib.resources import files
from pathlib import Path
from typing import Unpack

from voxmill.cluster.progress import show_progress
from voxmill.errors import InputError
from voxmill.jobs.audio.simulation import write_sessions
from voxmill.jobs.ct.phantom_files import write_phantom
from voxmill.jobs.force.simulation import simulate as simulate_removals
from voxmill.jobs.options import Options, Outcome
from voxmill.jobs.plan import Planner, Steps
from voxmill.jobs.runner import document_options, open_runner
from voxmill.jobs.study.parsing import parse_study
from voxmill.jobs.study.running import run_study
from voxmill.storage.filesystem import to_path
from voxmill.storage.outputs.atomic import write_atomically

_PHANTOM_COUNT = 6
_SESSION_COUNT, _USER_COUNT, _SESSION_SECONDS = 36, 12, 35.0
_REMOVAL_COUNT, _NEW_REMOVAL_COUNT = 112, 8


@document_options
def demo(out: str | Path = "demo-output", **options: Unpack[Options]) -> Outcome:
    """Run a study of every kind on synthetic data.

    Parameters
    ----------
    out : str or Path, default "demo-output"
        The output directory. It also gets the data, and the study file study.toml.
    """
    directory, progress = to_path(out), options.get("progress", True)
    text = files(__package__).joinpath("demo.toml").read_text("utf-8")
    study = parse_study(text, directory / "study.toml")
    with open_runner(**options | Options(progress=False), writes_in=directory) as runner:
        planner = runner.planner
        runner.run(planner.call("write study", _write_study_file, study.path, text))
        with show_progress(planner.progress.tasks.get_bars, progress):
            runner.run(_generate_data(planner, directory / "data"))
        return run_study(runner, study, directory, progress)


def _write_study_file(path: Path, text: str) -> None:
    if path.exists() and path.read_text("utf-8") != text:
        raise InputError(path, "is not the demo's, and would be overwritten: choose another --out")
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(text, "utf-8")


def _generate_data(planner: Planner, directory: Path) -> Steps[list[object]]:
    plan_removals = partial(planner.call, "force simulate", simulate_removals)
    jobs: list[Steps[object]] = [
        plan_removals(directory / "removals", _REMOVAL_COUNT, 0),
        plan_removals(directory / "new-removals", _NEW_REMOVAL_COUNT, 1),
        planner.map(
            "ct simulate", partial(write_phantom, directory / "phantoms"), range(_PHANTOM_COUNT)
        ),
        write_sessions(
            planner, directory / "sessions", _SESSION_COUNT, _USER_COUNT, _SESSION_SECONDS
        ),
    ]
    return planner.fork("data sets", jobs, lambda steps: steps)
