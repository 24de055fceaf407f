"""`voxmill force`: `python -m benchmarks.force [accuracy|peer|throughput]`."""

import json
import logging
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import force_data
from benchmarks.timing import get_data_directory, measure_core_seconds, report_result
from voxmill import force
from voxmill.cli.commands import get_preload
from voxmill.cluster.clients import local_cluster
from voxmill.kernels.force.signals import Signals

REPEAT_COUNT = 5
RECORDING_COUNT, DISTINCT_COUNT = 10_000, 250


def measure_accuracy(directory: Path) -> None:
    def compute_accuracy(dataset: Path, recipe: str, repeats: int) -> float:
        force.evaluate(dataset, directory / "out", recipe, repeats=repeats, **options)
        return float(json.loads((directory / "out" / "metrics.json").read_text())["accuracy"])

    tasks = {
        task: force_data.write_dataset(
            directory / task,
            force_data.read_robot_task(get_data_directory(), task),
            force_data.ROBOT_RATE_HZ,
        )
        for task in force_data.ROBOT_TASKS
    }
    grasps = force_data.simulate_grasps(240, seed=1)
    synthetic = {
        "grasps": force_data.write_dataset(directory / "grasps", grasps, force_data.GRASP_RATE_HZ),
        "extractions": force.simulate(directory / "extractions"),
    }
    with local_cluster(preload=get_preload("force", "evaluate")) as client:
        options: Any = {"client": client, "store": directory / "store", "progress": False}
        for recipe in ("paper", "auto"):
            scores = {
                task: compute_accuracy(dataset, recipe, REPEAT_COUNT)
                for task, dataset in tasks.items()
            }
            for task, value in scores.items():
                report_result(f"{recipe}: robot failures, {task}", value, "correct")
            mean = float(np.mean(list(scores.values())))
            report_result(
                f"{recipe}: robot failures, mean", mean, "correct", 0.84 * (recipe == "auto")
            )
            for name, dataset in synthetic.items():
                report_result(
                    f"{recipe}: synthetic {name}", compute_accuracy(dataset, recipe, 1), "correct"
                )


def compare_with_peer(_directory: Path) -> None:
    """Features from arrays in memory, on one core, against tsfresh's efficient set."""
    try:
        import pandas
        from tsfresh.feature_extraction import EfficientFCParameters, extract_features
    except ImportError:
        print("Not compared with tsfresh: pip install '.[bench]'")
        return

    def run_tsfresh(wrenches: Sequence[Any]) -> None:
        table = pandas.concat(
            pandas.DataFrame(wrench.T, columns=list("abcdef")).assign(id=number)
            for number, wrench in enumerate(wrenches)
        )
        extract_features(
            table, EfficientFCParameters(), column_id="id", n_jobs=0, disable_progressbar=True
        )

    def run_voxmill(wrenches: Sequence[Any], rate_hz: float) -> None:
        for wrench in wrenches:
            time_s = np.arange(wrench.shape[1]) / rate_hz
            force.Recipe("auto").compute_features(Signals(time_s, np.ascontiguousarray(wrench)))

    for name, recordings, rate_hz in (
        (
            "robot failures",
            force_data.read_robot_task(get_data_directory(), "lp2"),
            force_data.ROBOT_RATE_HZ,
        ),
        ("synthetic grasps", force_data.simulate_grasps(8, seed=1), force_data.GRASP_RATE_HZ),
    ):
        wrenches = [wrench for _, wrench in recordings]
        tsfresh_s = measure_core_seconds(partial(run_tsfresh, wrenches), 2)
        voxmill_s = measure_core_seconds(partial(run_voxmill, wrenches, rate_hz))
        report_result(f"tsfresh features: {name}", 1e3 * tsfresh_s / len(wrenches), "ms each")
        report_result(f"auto features: {name}", 1e3 * voxmill_s / len(wrenches), "ms each")
        report_result(
            f"auto features against tsfresh: {name}", tsfresh_s / voxmill_s, "x", minimum=50
        )


def measure_throughput(directory: Path) -> None:
    """`force features` into an empty store, against only parsing the files on the same workers."""
    extractions = force.simulate(directory / "extractions", DISTINCT_COUNT)
    grasps = force_data.simulate_grasps(DISTINCT_COUNT, seed=1)
    datasets = {
        "extractions": extractions,
        "grasps": force_data.write_dataset(directory / "grasps", grasps, force_data.GRASP_RATE_HZ),
    }
    with local_cluster(preload=get_preload("force", "evaluate")) as client:

        def parse_files(parser: Callable[[list[str]], None], files: list[str]) -> None:
            client.gather(client.map(parser, [files[i::20] for i in range(20)], pure=False))

        def extract_features(dataset: Path, recipe: str) -> None:
            store = tempfile.mkdtemp(dir=directory)
            force.features(dataset, store, recipe, client=client, store=store, progress=False)

        for name, distinct_dataset in datasets.items():
            dataset, paths = force_data.replicate_dataset(distinct_dataset, RECORDING_COUNT)
            files = list(map(str, paths))
            extract_features(distinct_dataset, "auto")
            arrow_s = _time_call(partial(parse_files, _parse_with_arrow, files))
            numpy_s = 10 * _time_call(
                partial(parse_files, _parse_with_numpy, files[: len(files) // 10])
            )
            report_result(f"{RECORDING_COUNT:,} synthetic {name}: parsing with Arrow", arrow_s, "s")
            report_result("  parsing with numpy.loadtxt, from a tenth of them", numpy_s, "s")
            for recipe in ("paper", "auto"):
                elapsed_s = _time_call(partial(extract_features, dataset, recipe))
                report_result(f"  {recipe} features", elapsed_s, "s")
                report_result("    against Arrow's parsing", elapsed_s / arrow_s, "x", maximum=1.5)


def _parse_with_arrow(files: list[str]) -> None:
    """The fastest way that we know: one thread, and no guessing of types."""
    from pyarrow import csv

    names = ["time", "Fx", "Fy", "Fz", "Tx", "Ty", "Tz", "x", "y", "z", "qw", "qx", "qy", "qz"]
    floats = csv.ConvertOptions(column_types=dict.fromkeys([*names, *map(str.lower, names)], "f8"))
    serial = csv.ReadOptions(use_threads=False)
    for file in files:
        csv.read_csv(file, serial, convert_options=floats)


def _parse_with_numpy(files: list[str]) -> None:
    for file in files:
        np.loadtxt(file, delimiter=",", skiprows=1)


def _time_call(function: Callable[[], object]) -> float:
    start = time.perf_counter()
    function()
    return time.perf_counter() - start


def main(parts: Sequence[str] = ()) -> None:
    logging.getLogger("voxmill").setLevel(logging.ERROR)
    benchmarks = {
        "accuracy": measure_accuracy,
        "peer": compare_with_peer,
        "throughput": measure_throughput,
    }
    for name, run_benchmark in benchmarks.items():
        if not parts or name in parts:
            with tempfile.TemporaryDirectory() as directory:
                run_benchmark(Path(directory))


if __name__ == "__main__":
    main(sys.argv[1:])
