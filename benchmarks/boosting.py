"""The cascade's learners beside LightGBM, XGBoost and scikit-learn, on real training rows.

`ct.train` runs once on the head-and-neck patients, and the arguments of its fits are recorded. Each
learner is then timed on one thread, binning included, and scored on other patients' rows.
"""

import functools
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple
from unittest.mock import patch

import lightgbm
import numpy as np
import xgboost
from sklearn.ensemble import ExtraTreesClassifier
from threadpoolctl import threadpool_limits

from benchmarks.timing import get_data_directory, report_result
from voxmill import ct
from voxmill.cluster.clients import local_cluster
from voxmill.kernels.arrays import Array
from voxmill.kernels.estimators.boosting import Boosting, fit_boosted_trees
from voxmill.kernels.estimators.forests import TrainingRows, fit_trees

PredictLogOdds = Callable[[Array], Array]
CASCADE = ct.Cascade()


class Table(NamedTuple):
    features: Array
    inside: Array


@contextmanager
def record_calls(function: Callable[..., Any]) -> Iterator[list[tuple[Any, ...]]]:
    """Collect the arguments of `function`, under every name that voxmill has imported it as."""
    calls = []

    @functools.wraps(function)
    def record(*arguments: Any) -> Any:
        calls.append(arguments)
        return function(*arguments)

    with ExitStack() as stack:
        for name, module in list(sys.modules.items()):
            if name.startswith("voxmill.") and vars(module).get(function.__name__) is function:
                stack.enter_context(patch.object(module, function.__name__, record))
        yield calls


def capture_rows() -> tuple[list[tuple[Table, Table]], list[TrainingRows]]:
    """Each organ's first-stage tables from the two inner folds, and each forest fold's rows."""
    with (
        TemporaryDirectory() as directory,
        record_calls(fit_boosted_trees) as boosting_calls,
        record_calls(fit_trees) as forest_calls,
        local_cluster(1, processes=False, device="cpu") as client,
    ):
        options = {"client": client, "store": Path(directory, "store"), "progress": False}
        ct.train(
            get_data_directory() / "ct/head-neck", Path(directory, "model"), CASCADE, **options
        )
    # An inner fold's seed is its index. The two folds have no patient in common.
    folds: tuple[list[Table], list[Table]] = [], []
    for features, inside, params, seed in boosting_calls:
        if params == CASCADE.first_voxel_stage:
            folds[seed].append(Table(features, inside))
    pairs = [
        (table, min(folds[1], key=functools.partial(compute_distance, table))) for table in folds[0]
    ]
    if len({id(partner) for _, partner in pairs}) != len(folds[1]):
        raise RuntimeError("the tables of the two inner folds do not pair up by organ")
    forest_rows = {params.seed: rows for rows, params, _ in forest_calls}
    return pairs, [forest_rows[seed] for seed in sorted(forest_rows)]


def compute_distance(first: Table, second: Table) -> float:
    """Between the tables' mean rows, in standard deviations. It is least for the same organ."""
    difference = first.features.mean(axis=0) - second.features.mean(axis=0)
    return float(np.abs(difference / (first.features.std(axis=0) + 1e-6)).mean())


def fit_voxmill(table: Table, params: Boosting) -> PredictLogOdds:
    trees = fit_boosted_trees(*table, params, 0)
    return lambda features: trees.predict_sum(features)[:, 0]


def fit_lightgbm(table: Table, params: Boosting, by_node: bool, sampling: str) -> PredictLogOdds:
    settings = {
        "objective": "binary",
        "num_threads": 1,
        "verbosity": -1,
        "force_col_wise": True,
        "enable_bundle": False,
        "max_bin": 32,
        "bin_construct_sample_cnt": 4096,
        "num_leaves": params.leaves,
        "learning_rate": params.learning_rate,
        "lambda_l2": 10,
        "min_data_in_leaf": 1,
        "min_sum_hessian_in_leaf": 0.1,
        "feature_fraction_bynode" if by_node else "feature_fraction": params.feature_share,
    }
    if sampling == "GOSS":
        settings |= {"data_sample_strategy": "goss", "top_rate": 0.1, "other_rate": 0.1}
    model = lightgbm.train(settings, lightgbm.Dataset(*table, params=settings), params.trees)
    return lambda features: model.predict(features, raw_score=True, num_threads=1)


def fit_xgboost(table: Table, params: Boosting, by_node: bool, sampling: str) -> PredictLogOdds:
    settings = {
        "objective": "binary:logistic",
        "nthread": 1,
        "tree_method": "hist",
        "max_bin": 32,
        "grow_policy": "lossguide",
        "max_depth": 0,
        "max_leaves": params.leaves,
        "eta": params.learning_rate,
        "lambda": 10,
        "min_child_weight": 0.1,
        "colsample_bynode" if by_node else "colsample_bytree": params.feature_share,
        "subsample": 0.2,
        "sampling_method": sampling,
    }
    matrix = xgboost.QuantileDMatrix(*table, max_bin=32, nthread=1)
    model = xgboost.train(settings, matrix, params.trees)
    return lambda features: model.inplace_predict(features, predict_type="margin")


def compare_boosting(pairs: list[tuple[Table, Table]], params: Boosting) -> None:
    learners: dict[str, Callable[[Table, Boosting], PredictLogOdds]] = {"voxmill": fit_voxmill}
    for name, fit, by_node, sampling in [
        ("LightGBM", fit_lightgbm, True, "GOSS"),
        ("LightGBM", fit_lightgbm, False, "GOSS"),
        ("LightGBM", fit_lightgbm, False, "all rows"),
        ("XGBoost", fit_xgboost, True, "gradient_based"),
        ("XGBoost", fit_xgboost, False, "uniform"),
    ]:
        title = f"{name}, features by {'node' if by_node else 'tree'}, {sampling}"
        learners[title] = functools.partial(fit, by_node=by_node, sampling=sampling)
    results: dict[str, list[tuple[float, float]]] = {title: [] for title in learners}
    for training, held_out in pairs + [pair[::-1] for pair in pairs]:
        for title, learner in learners.items():
            start = time.process_time()
            predict = learner(training, params)
            seconds = time.process_time() - start
            margins = predict(held_out.features) * np.where(held_out.inside, 1.0, -1.0)
            results[title].append((seconds, np.logaddexp(0, -margins).mean()))
    print(f"{params}, mean of {2 * len(pairs)} fits")
    for title, measurements in results.items():
        seconds, loss = np.mean(measurements, axis=0)
        print(f"  {title:<50}{seconds:8.3f} core-s   held-out log loss {loss:.4f}", flush=True)


def compare_extra_trees(training: TrainingRows, other_fold: TrainingRows) -> None:
    seen = {row.tobytes() for row in training.features}
    is_held_out = np.array([row.tobytes() not in seen for row in other_fold.features])
    features, weights = other_fold.features[is_held_out], other_fold.weights[is_held_out]
    targets = np.eye(training.is_annotated.shape[1])[other_fold.classes[is_held_out]]
    params = CASCADE.forest
    peer = ExtraTreesClassifier(
        params.trees,
        min_samples_leaf=params.min_leaf_rows,
        max_features=params.feature_share,
        random_state=0,
    )
    learners = {
        "voxmill": lambda: fit_trees(training, params, range(params.trees)).predict_mean,
        "scikit-learn": lambda: (
            peer.fit(training.features, training.classes, training.weights).predict_proba
        ),
    }
    print(f"{params.trees} extra trees on {training.features.shape}, {len(features)} rows held out")
    for title, fit in learners.items():
        start = time.process_time()
        predict = fit()
        seconds = time.process_time() - start
        brier = np.average(((predict(features) - targets) ** 2).sum(axis=1), weights=weights)
        print(f"  {title:<50}{seconds:8.3f} core-s   held-out Brier score {brier:.4f}", flush=True)


def main() -> None:
    pairs, forest_rows = capture_rows()
    report_result(
        "Boosting: mean rows of a table", np.mean([len(t.inside) for p in pairs for t in p]), "rows"
    )
    report_result("  features", pairs[0][0].features.shape[1], "")
    with threadpool_limits(1):
        for params in (CASCADE.first_voxel_stage, CASCADE.second_voxel_stage):
            compare_boosting(pairs, params)
        compare_extra_trees(*forest_rows[:2])


if __name__ == "__main__":
    main()
