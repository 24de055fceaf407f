"""Every command as a user calls it, as a Markdown table: `python -m benchmarks.commands [WORDS]`.

With WORDS, only the rows whose command and input contain one of them, such as "ct predict" or
"lung". "growth" picks the rows at ten times the usual size.

Cold is with no compiled code, and warm with it. In Python, the function is called on a client whose
workers are running. The floor is a process that only parses the files (`floors.py`). The store is
always empty.
"""

import logging
import os
import shutil
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from importlib import import_module
from pathlib import Path
from tempfile import TemporaryDirectory, mkdtemp
from typing import Any
from unittest import mock

from distributed import Client

from benchmarks import command_inputs, processes
from benchmarks.command_inputs import Call, Input
from benchmarks.processes import Cost
from benchmarks.timing import report_result
from voxmill import force, store, study
from voxmill.cli.kinds import KINDS, get_preload
from voxmill.cluster.clients import local_cluster

COLUMNS = ["Command", "Input", "Cold, s", "Warm, s", "Core-s", "GB", "In Python, s", "Floor, s"]
FLOORS = Path(__file__).with_name("floors.py")
# A shorter run is done twice, since the machine's noise shows in it.
SHORT_SECONDS = 1.0
# In a longer one start-up hardly shows, so it is not done again from Python.
LONG_SECONDS = 8
SWEEP = """[jobs.sweep]
command = "force sweep"
datasets = '{table}'
reading.quaternion = "wxyz"
over.tare_s = [0.0, 0.1]
over.classifier = ["bayes", "logistic", "ridge"]
"""
LARGER_INPUTS = {
    "audio features": partial(command_inputs.write_long_recording, hours=10),
    "audio predict": partial(command_inputs.write_long_recording, hours=10),
    "force predict": partial(command_inputs.write_removals, count=10 * command_inputs.RECORDINGS),
}

Target = tuple[str, float, str, float]
"""What was measured, its value, its unit, and its maximum."""
Function = Callable[[Path], object]
"""Does from Python what a command does, in an empty directory."""


@dataclass
class CommandBenchmark:
    directory: Path
    client: Client
    compiled: Path
    filters: Sequence[str]

    def is_selected(self, *titles: str) -> bool:
        return not self.filters or any(
            command_line in " ".join(titles) for command_line in self.filters
        )

    def measure_row(
        self,
        command: str,
        title: str,
        command_line: Sequence[object],
        function: Function | None = None,
        floor: Sequence[object] = (),
        cold: bool = False,
    ) -> Cost:
        cold_seconds = self.measure_cold(command_line).seconds if cold else None
        warm = self.measure_warm(command_line)
        if warm.seconds < SHORT_SECONDS:
            warm = processes.select_best([warm, self.measure_warm(command_line)])
        in_python = floor_seconds = None
        if function and warm.seconds < LONG_SECONDS:
            in_python = self._time_function(function)
            if in_python < SHORT_SECONDS:
                in_python = min(in_python, self._time_function(function))
        if floor:
            floor_seconds = processes.run_python(*floor).seconds
        figures = [
            cold_seconds,
            warm.seconds,
            warm.core_seconds,
            warm.gigabytes,
            in_python,
            floor_seconds,
        ]
        _print_row([f"`{command}`", title, *map(_format_figure, figures)])
        return warm

    def measure_cold(self, command_line: Sequence[object]) -> Cost:
        with TemporaryDirectory() as cache_directory:
            cost = processes.run_voxmill(*command_line, NUMBA_CACHE_DIR=cache_directory)
            shutil.copytree(cache_directory, self.compiled, dirs_exist_ok=True)
        return cost

    def measure_warm(self, command_line: Sequence[object]) -> Cost:
        """A run that compiled something does not count."""

        def list_compiled() -> dict[Path, int]:
            return {path: path.stat().st_mtime_ns for path in self.compiled.rglob("*.nbc")}

        before, cost = list_compiled(), processes.run_voxmill(*command_line)
        return cost if list_compiled() == before else processes.run_voxmill(*command_line)

    def measure_job(self, call: Call, compared: bool = True) -> Cost:
        kind, name = call.command.split()
        keywords = call.keywords | call.input.keywords
        if call.model_from:
            keywords["model"] = self._train_model(call.model_from)
        out = "out.nii.gz" if name == "supervoxels" else "out"

        def call_function(directory: Path) -> None:
            arguments = {"out": directory / out, **keywords, **self.get_options(directory)}
            if "quaternion" in arguments:
                arguments["reading"] = force.Reading(quaternion=arguments.pop("quaternion"))
            outcome = getattr(import_module(f"voxmill.{kind}"), name)(call.input.path, **arguments)
            assert not outcome.failures, outcome.failures

        command_line = _build_arguments(
            call, keywords, self._get_model_path(call) if name == "train" else out
        )
        if not compared:
            return self.measure_row(_format_title(call), call.input.title, command_line)
        floor = [FLOORS, kind, self._write_file_list(call.input)]
        return self.measure_row(
            _format_title(call),
            call.input.title,
            command_line,
            call_function,
            floor,
            call.input.small,
        )

    def get_options(self, directory: Path) -> dict[str, Any]:
        return {"client": self.client, "store": directory / "store", "progress": False}

    def _time_function(self, function: Function) -> float:
        with TemporaryDirectory() as directory:
            start = time.perf_counter()
            function(Path(directory))
            return time.perf_counter() - start

    def _get_model_path(self, training: Call) -> Path:
        return self.directory / f"{training.command} {training.input.title}.model"

    def _train_model(self, training: Call) -> Path:
        path = self._get_model_path(training)
        if not path.exists():
            keywords = training.keywords | training.input.keywords
            processes.run_voxmill(*_build_arguments(training, keywords, path))
        return path

    def _write_file_list(self, source: Input) -> Path:
        listing = Path(mkdtemp(dir=self.directory), "files.txt")
        listing.write_text("\n".join(map(str, source.files)))
        return listing


def _format_flags(keywords: dict[str, Any]) -> list[str]:
    values = {name: ",".join(v) if isinstance(v, list) else v for name, v in keywords.items()}
    return [word for name, value in values.items() for word in (f"--{name}", str(value))]


def _build_arguments(call: Call, keywords: dict[str, Any], out: object) -> list[object]:
    return [*call.command.split(), call.input.path, *_format_flags({**keywords, "out": out})]


def _format_title(call: Call) -> str:
    return " ".join([call.command, *_format_flags(call.keywords)])


def _format_figure(value: float | None) -> str:
    return "" if value is None else f"{value:.{2 if value < 1 else 1}f}"


def _print_row(cells: Sequence[str]) -> None:
    print(f"| {' | '.join(cells)} |", flush=True)


def measure_studies(benchmark: CommandBenchmark, trials: Input) -> None:
    sweep = benchmark.directory / "sweep.toml"
    sweep.write_text(SWEEP.format(table=trials.path))
    if benchmark.is_selected("run", "sweep"):
        benchmark.measure_row(
            "run",
            f"a sweep of 6 on {trials.title}",
            ["run", sweep, "--out", "out"],
            lambda directory: study.run(
                sweep, directory / "out", **benchmark.get_options(directory)
            ),
        )
    if not benchmark.is_selected("run again", "status", "store"):
        return
    out, options = benchmark.directory / "finished", benchmark.get_options(benchmark.directory)
    study.run(sweep, out, **options)
    rerun = ["run", sweep, "--out", out, "--store", options["store"]]
    python = ["-c", ""]
    for command, command_line, function, floor in [
        ("run", rerun, lambda _: study.run(sweep, out, **options), []),
        ("status", ["status", out], lambda _: study.status(out), python),
        ("store", ["store", *rerun[-2:]], lambda _: store.usage(options["store"]), python),
    ]:
        benchmark.measure_row(command, "that sweep, finished", command_line, function, floor)


def measure_growth(benchmark: CommandBenchmark, call: Call, baseline: Cost) -> list[Target]:
    larger = LARGER_INPUTS[call.command](benchmark.directory)
    cost = benchmark.measure_job(replace(call, input=larger), compared=False)
    title = f"{call.command}, {larger.title}"
    return [
        (f"{title}: time", cost.seconds / baseline.seconds, "x", 10),
        (f"{title}: memory", cost.gigabytes / baseline.gigabytes, "x", 2),
    ]


def main(filters: Sequence[str] = ()) -> None:
    logging.getLogger("voxmill").setLevel(logging.ERROR)
    preload = [module for kind in KINDS for module in get_preload(kind, "train")]
    with TemporaryDirectory() as name:
        directory = Path(name)
        compiled = Path(os.environ.get("NUMBA_CACHE_DIR") or directory / "compiled")
        with (
            mock.patch.dict(os.environ, NUMBA_CACHE_DIR=str(compiled)),
            local_cluster(preload=preload) as client,
        ):
            _print_table(CommandBenchmark(directory, client, compiled, filters))


def _print_table(benchmark: CommandBenchmark) -> None:
    kinds = (
        command_inputs.list_ct_calls,
        command_inputs.list_audio_calls,
        command_inputs.list_force_calls,
    )
    calls = [call for list_calls in kinds for call in list_calls(benchmark.directory)]
    _print_row(COLUMNS)
    _print_row(["---"] * len(COLUMNS))
    targets: list[Target] = []
    # First, because it compiles most of what the others need.
    if benchmark.is_selected("demo"):
        benchmark.measure_row("demo", "", ["demo"], cold=True)
    for call in calls:
        has_larger_input = (
            call.command in LARGER_INPUTS
            and not call.input.small
            and benchmark.is_selected("growth")
        )
        if has_larger_input or benchmark.is_selected(_format_title(call), call.input.title):
            cost = benchmark.measure_job(call)
            targets += measure_growth(benchmark, call, cost) if has_larger_input else []
    measure_studies(benchmark, next(call.input for call in calls if call.command == "force train"))
    if benchmark.is_selected("doctor"):
        benchmark.measure_row("doctor", "", ["doctor"], floor=[FLOORS, "dask"])
    if benchmark.is_selected("--help"):
        seconds = benchmark.measure_row("--help", "", ["--help"], floor=["-c", ""]).seconds
        targets.append(("voxmill --help", seconds, "s", 0.3))
    print()
    for title, value, unit, maximum in targets:
        report_result(title, value, unit, maximum=maximum)


if __name__ == "__main__":
    main(sys.argv[1:])
