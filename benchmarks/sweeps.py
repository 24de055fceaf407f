"""Sweeps: `python -m benchmarks.sweeps [peer|scaling]`. The recordings are synthetic."""

import json
import logging
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.timing import report_result
from voxmill import force
from voxmill.cli.commands import get_preload
from voxmill.cluster.clients import local_cluster
from voxmill.jobs.model_selection.space import candidates
from voxmill.kernels.arrays import Array

RECORDING_COUNT = 112
TARES_S = [0.0, 0.1]
# 8 + 4 + 12 classifier settings, on each of two tables of features.
OVER = {
    "tare_s": TARES_S,
    "classifier": ["bayes", "logistic", "forest"],
    "bayes.threshold": [0.5, 0.75, 1.0, 1.25],
    "bayes.variance_floor": [1e-9, 0.1],
    "logistic.c": [0.03, 0.3, 3.0, 30.0],
    "forest.trees": [25, 50, 100],
    "forest.min_leaf_rows": [1, 3],
    "forest.feature_share": [0.1, 0.3],
}
WARM_UP = {"classifier": ["bayes", "forest"], "forest.trees": [2, 3]}


def prepare_peer_inputs(
    dataset: Path, directory: Path, tares_s: Sequence[float], metrics: Any, **options: Any
) -> tuple[Array, dict[float, slice], Array, Array]:
    """For the peer: all features side by side, each tare's columns, labels, and a sweep's folds."""
    from pyarrow import csv, parquet

    tables = []
    for tare_s in tares_s:
        outcome = force.features(dataset, directory, force.Recipe(tare_s=tare_s), **options)
        table = parquet.read_table(outcome.outputs[0])
        tables.append(np.column_stack(table.drop_columns(["case", "file"]).columns).astype(float))
    width = tables[0].shape[1]
    columns = {tare_s: slice(i * width, (i + 1) * width) for i, tare_s in enumerate(tares_s)}
    force.evaluate(dataset, directory, folds=2, **options)
    labels = np.array(csv.read_csv(directory / "predictions.csv")["true"].to_pylist())
    fold_by_name = {
        name: i for i, fold in enumerate(metrics["folds"]) for name in fold["test_cases"]
    }
    folds = np.array([fold_by_name[name] for name in table["case"].to_pylist()])
    return np.hstack(tables), columns, labels, folds


def compare_with_peer(directory: Path) -> None:
    """voxmill from the files to the report; scikit-learn from features in memory to the score."""
    from sklearn.model_selection import LeaveOneGroupOut, cross_val_score

    from benchmarks.sweep_peer import build_search

    dataset = force.simulate(directory / "extractions", RECORDING_COUNT)
    with local_cluster(workers=2, preload=get_preload("force", "sweep")) as client:
        _time_sweep(client, dataset, WARM_UP)
        sweep_s, metrics = _time_sweep(client, dataset, OVER)
        options = {"client": client, "store": directory / "store", "progress": False}
        rows, columns, labels, folds = prepare_peer_inputs(
            dataset, directory, TARES_S, metrics, **options
        )

    def time_peer(over: Any) -> tuple[float, float]:
        grid = build_search(
            [candidate.recipe for candidate in candidates(force.Recipe(), over)], columns
        )
        start = time.perf_counter()
        scores = cross_val_score(
            grid,
            rows,
            labels,
            groups=folds,
            cv=LeaveOneGroupOut(),
            params={"groups": folds},
            n_jobs=2,
        )
        return time.perf_counter() - start, np.average(scores, weights=np.bincount(folds))

    time_peer({**WARM_UP, "forest.feature_share": [0.1]})
    seconds, accuracy = time_peer(OVER)
    report_result(
        f"{len(metrics['candidates'])} candidates on {RECORDING_COUNT} recordings: force.sweep",
        sweep_s,
        "s",
    )
    report_result("  nested accuracy", metrics["nested_score"], "correct")
    report_result("cross_val_score(GridSearchCV), 2 jobs, ready-made features", seconds, "s")
    report_result("  nested accuracy", accuracy, "correct")
    report_result("force.sweep against scikit-learn", seconds / sweep_s, "x", minimum=1)


def measure_scaling(directory: Path) -> None:
    """The same grid with forests ten times as large, so that the fits outweigh the fixed costs."""
    dataset = force.simulate(directory / "extractions", RECORDING_COUNT)
    over, seconds = {**OVER, "forest.trees": [250, 500, 1000]}, {}
    for workers in (1, 2):
        with local_cluster(workers=workers, preload=get_preload("force", "sweep")) as client:
            _time_sweep(client, dataset, WARM_UP)
            seconds[workers] = _time_sweep(client, dataset, over)[0]
        report_result(
            f"force.sweep with up to 1,000 trees, {workers} worker(s)", seconds[workers], "s"
        )
    report_result("two workers against one", seconds[1] / seconds[2], "x", minimum=1.8)


def _time_sweep(client: Any, dataset: Path, over: Any) -> tuple[float, Any]:
    """Return the seconds and the metrics of a sweep into an empty store."""
    out = Path(tempfile.mkdtemp(dir=dataset.parents[1]))
    start = time.perf_counter()
    force.sweep(dataset, out, over, client=client, store=out / "store", progress=False)
    return time.perf_counter() - start, json.loads((out / "metrics.json").read_text())


def main(parts: Sequence[str] = ()) -> None:
    logging.getLogger("voxmill").setLevel(logging.ERROR)
    for name, run_benchmark in {"peer": compare_with_peer, "scaling": measure_scaling}.items():
        if not parts or name in parts:
            with tempfile.TemporaryDirectory() as directory:
                run_benchmark(Path(directory))


if __name__ == "__main__":
    main(sys.argv[1:])
