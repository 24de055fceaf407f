"""Training wrapper damage and crashes gives the model of a clean run."""

import os
import re
import signal
import time
from typing import NamedTuple

import pytest
from distributed import Client, LocalCluster, WorkerPlugin

from voxmill import ct, force
from voxmill.cluster.clients import local_cluster
from voxmill.errors import DamagedResultError, VoxmillError
from voxmill.jobs.failures import replan_without_failures, require_all_cases, retry_if_damaged
from voxmill.jobs.plan import Task
from voxmill.jobs.runner import open_runner


class Case(NamedTuple):
    name: str


def corrupt_file(file):
    file.write_bytes(bytes(file.stat().st_size))


def test_cascade_keeps_case_with_corrupt_stored_labels(workspace, options):
    data, boosting = workspace.directory / "data/phantoms", ct.Boosting(1, 0.2, 0.2)
    recipe = ct.Cascade(
        ct.Slic(30), ct.Forest(2), boosting, boosting, supervoxel_rows=200, voxel_rows=200
    )
    ct.train(data, workspace.directory / "clean", recipe, **options)
    corrupt_file(next(workspace.store.glob("label-maps/*/*/0/c.*")))
    for record in workspace.store.glob("*/*/finished.json"):
        if record.parts[-3] in ("label-surveys", "organ-models"):
            record.unlink()
    assert not ct.train(data, workspace.directory / "model", recipe, **options).failures
    assert (workspace.directory / "model").read_bytes() == (
        workspace.directory / "clean"
    ).read_bytes()


def test_corrupt_model_is_rebuilt_despite_worker_cache(workspace, options):
    def train_model():
        force.train(workspace.directory / "data/removals", workspace.directory / "model", **options)
        return (workspace.directory / "model").read_bytes()

    clean = train_model()
    for _ in range(3):
        corrupt_file(next(workspace.store.glob("force-models/*/model.npz")))
        assert train_model() == clean


def test_rebuilds_are_limited_per_entry_not_in_total(options):
    def plan_work(locations):
        for location in locations:
            raise DamagedResultError(f"{location}: stored data is damaged")
        return (yield from runner.planner.call("finish", int))

    with open_runner(**options) as runner:
        distinct_locations = iter(range(30))
        assert runner.run(retry_if_damaged(lambda: plan_work(distinct_locations))) == 0
        with pytest.raises(VoxmillError, match="one: stored data is damaged"):
            runner.run(retry_if_damaged(lambda: plan_work(["one"])))


def allocate_if_huge(name, limit):
    if name == "huge":
        _futures = b"x" * limit
        time.sleep(300)
    return name


def test_training_drops_case_that_exceeds_worker_memory(tmp_path):
    limit = 400 * 10**6
    local = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "silence_logs": 50}
    with (
        LocalCluster(n_workers=1, threads_per_worker=1, memory_limit=limit, **local) as cluster,
        Client(cluster, set_as_default=False) as client,
        open_runner(client, tmp_path, "cpu") as runner,
    ):
        planner = runner.planner

        def plan_cases(cases):
            tasks = [
                Task("sample rows", allocate_if_huge, case.name, limit, case=case.name)
                for case in cases
            ]
            return require_all_cases(planner, planner.compute_all(tasks))

        cases = [Case("a"), Case("huge"), Case("b")]
        trained_names = runner.run(replan_without_failures(planner, cases, plan_cases))
    failures = planner.failures
    assert list(failures) == ["huge"]
    match = re.fullmatch(
        r"huge: the step 'sample rows' needs at least (\d+) MB of memory, "
        "and a worker's limit is 400 MB: give each worker more",
        failures["huge"],
    )
    assert match and int(match[1]) >= 400, failures
    assert trained_names == ["a", "b"]


TRAINING_STUDY = """
[jobs.organs]
command = "ct train"
datasets = "data/phantoms"
recipe = { supervoxel_rows = 2000, voxel_rows = 1000, forest.trees = 4 }

[jobs.brushing]
command = "audio train"
datasets = "data/sessions"
recipe = { recogniser.mixtures = 1, scoring = { others = "union", tuning_folds = 0 } }

[jobs.removals]
command = "force sweep"
datasets = "more-removals"
folds = 3
over."bayes.threshold" = [0.5, 1.0]
"""


def test_workers_killed_during_fitting_change_no_model(workspace):
    force.simulate(workspace.directory / "more-removals", 48)
    workspace.study.write_text(TRAINING_STUDY)
    assert not workspace.run().failures
    clean, workspace.out, workspace.store = (
        workspace.read_outputs(),
        workspace.directory / "again",
        workspace.directory / "new-store",
    )
    fatal_task_names = {"ct boost trees", "audio fit HMMs", "force sweep"}

    class WorkerKiller(WorkerPlugin):
        def transition(self, key, start, finish, **_):
            triggered = markers / key[0]
            if finish == "executing" and key[0] in fatal_task_names and not triggered.exists():
                triggered.touch()
                os.kill(os.getpid(), signal.SIGKILL)

    markers = workspace.directory
    with local_cluster(2, device="cpu") as workspace.client:
        workspace.client.register_plugin(WorkerKiller())
        assert not workspace.run().failures
    assert all((markers / name).exists() for name in fatal_task_names)
    assert workspace.read_outputs() == clean
