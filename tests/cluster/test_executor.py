"""The executor, the planner and the failure policy, on real clusters."""

import gc
import logging
import signal
import threading
import time
from dataclasses import dataclass
from functools import partial

import numpy as np
import pytest
from distributed import Client, LocalCluster, get_task_stream

from tests.cluster.processes import wait_until
from tests.cluster.task_bodies import (
    FileEntry,
    count_calls,
    exit_on_case,
    fail_once,
    get_interval,
    log_call,
    raise_error,
    wait_for_file,
)
from voxmill.cluster.client import local_cluster
from voxmill.cluster.connection import Connection, open_connection
from voxmill.cluster.events import LogMessage, report_event
from voxmill.cluster.executor import Executor
from voxmill.cluster.progress import show_progress
from voxmill.cluster.tasks import CaseTaskError
from voxmill.errors import (
    ClusterLostError,
    DamagedResultError,
    FatalError,
    InputError,
    StoppedError,
    VoxmillError,
)
from voxmill.jobs import failures
from voxmill.jobs.plan import Lazy, Planner, Task

fused_and_unfused = pytest.mark.parametrize("fused_name", ["", "fused"])


@dataclass(frozen=True)
class Case:
    name: str


class Harness:
    """A planner, and tasks that log their calls in `directory`."""

    def __init__(self, connection, directory):
        self.client, self.connection, self.directory = connection.client, connection, directory
        self.planner = Planner(None, self.connection)

    def run(self, steps):
        return Executor(self.connection).run(steps)

    def compute(self, target, fused_name=""):
        return self.run(self.planner.compute(target, fused_name))

    def fork(self, items, plan_item, **options):
        return self.run(self.planner.fork("items", items, plan_item, **options))

    def create_task(self, name, *args, seconds=0.0, **options):
        return Task(name, log_call, self.directory, name, seconds, *args, **options)

    def create_stored_task(self, name, *args, **options):
        return self.create_task(name, *args, entry=FileEntry(self.directory, name), **options)

    def count_calls(self, *names):
        return [count_calls(self.directory, name) for name in names]

    def get_task_counts(self):
        return {bar.name: bar.total for bar in self.planner.progress.tasks.get_bars()}


@pytest.fixture
def harness(client, tmp_path):
    with open_connection(client) as connection:
        yield Harness(connection, tmp_path)
    wait_until(lambda: not client.cluster.scheduler.tasks, timeout=30)


def get_max_overlap(intervals):
    return max(sum(start <= time < end for start, end in intervals) for time, _ in intervals)


@fused_and_unfused
def test_dependencies_at_any_depth_are_replaced_by_results(harness, fused_name):
    base = Task("base", np.arange, 3)
    total = Task(
        "total", lambda nested: int(nested["a"][0].sum()) + nested["b"], {"a": [base], "b": 1}
    )
    target = Lazy(dict, {"total": total, "length": Lazy(len, base), "list": Lazy(list, base)})
    assert harness.compute(target, fused_name) == {"total": 4, "length": 3, "list": [0, 1, 2]}
    assert harness.get_task_counts() == ({"fused": 1} if fused_name else {"base": 1, "total": 1})


@fused_and_unfused
def test_plan_without_tasks(harness, fused_name):
    assert harness.compute(Lazy(abs, -1), fused_name) == 1


def test_after_orders_tasks(harness):
    first = Task("first", get_interval, 0.2)
    second = Task("second", get_interval, 0, after=[first])
    (_, first_end), (second_start, _) = harness.run(harness.planner.compute_all([first, second]))
    assert first_end <= second_start


@fused_and_unfused
def test_stored_result_prunes_its_dependencies(harness, fused_name):
    def create_graph(last_name):
        middle = harness.create_stored_task("middle", harness.create_task("first"))
        return harness.create_stored_task(last_name, middle)

    expected = {"inputs": [{"inputs": [{"inputs": []}]}]}
    for name in ("last", "last", "other"):
        assert harness.compute(create_graph(name), fused_name) == expected
    assert harness.count_calls("first", "middle", "last", "other") == [1, 1, 1, 1]


@fused_and_unfused
def test_events_reach_the_client_once(harness, fused_name, caplog):
    report = Task("report", report_event, LogMessage(logging.WARNING, "a message"))
    for _ in range(2):
        harness.compute(Task("consume", bool, report), fused_name)
    assert caplog.messages == ["a message"]


@fused_and_unfused
def test_persisted_result_is_computed_once(harness, fused_name):
    def plan_job():
        shared = yield from harness.planner.persist(harness.create_task("shared"))
        for index in range(2):
            yield from harness.planner.compute(
                harness.create_task("use", shared, index), fused_name
            )
        return (yield from harness.planner.compute(shared))

    assert harness.run(plan_job()) == {"inputs": []}
    assert harness.count_calls("shared", "use") == [1, 2]


def test_persisted_result_is_released_without_garbage_collection(harness, client):
    def plan_job():
        shared = yield from harness.planner.persist(Task("shared", str, "other"))
        function = partial(exit_on_case, shared)
        return (yield from failures.map_cases(harness.planner, "use", function, [Case("a")]))

    gc.disable()
    try:
        assert harness.run(plan_job()) == ["a"]
        wait_until(lambda: not client.cluster.scheduler.tasks, timeout=10)
    finally:
        gc.enable()


def test_equal_tasks_run_once_and_queries_each_time(harness):
    def plan_item(_):
        tasks = [
            harness.create_task("task", seconds=0.1),
            harness.create_task("query", is_query=True),
        ]
        return harness.planner.compute_all(tasks)

    harness.fork(range(3), plan_item)
    assert harness.count_calls("task", "query") == [1, 3]
    harness.fork(range(1), plan_item)
    assert harness.count_calls("task") == [2]


@pytest.mark.parametrize(
    "fused_names", [("", ""), ("fused", "fused"), ("", "fused"), ("fused", "")]
)
def test_shared_entry_is_built_once_and_does_not_serialize_plans(harness, fused_names):
    def plan_item(index):
        # The calls differ, so only the entry shows that the results are equal.
        shared = harness.create_stored_task("shared", harness.create_task("chunk", index))
        task = Task("use", get_interval, 0.5, index, after=[shared])
        return harness.planner.compute(task, fused_names[index > 0])

    intervals = harness.fork(range(5), plan_item)
    assert harness.count_calls("chunk", "shared") == [1, 1]
    assert get_max_overlap(intervals) == 2


def test_outdated_lookup_does_not_rebuild_an_entry(harness):
    def plan_item(delay):
        entry = FileEntry(harness.directory, "shared", miss_delay_seconds=delay)
        chunk = harness.create_task("chunk", delay)
        return harness.planner.compute(harness.create_task("shared", chunk, entry=entry))

    harness.fork([2, 0], plan_item)
    assert harness.count_calls("chunk", "shared") == [1, 1]


def test_entry_that_occurs_twice_in_a_plan_is_built_once(harness):
    tasks = [harness.create_stored_task("twice", index, seconds=0.2) for index in range(2)]
    first, second = harness.run(harness.planner.compute_all(tasks))
    assert first == second and harness.count_calls("twice") == [1]


def test_every_plan_learns_the_failed_case_behind_a_shared_entry(harness):
    def plan_item(_):
        failing = Task("fail", int, harness.create_task("slow", seconds=0.2), case="a")
        with pytest.raises(CaseTaskError) as caught:
            yield from harness.planner.compute(harness.create_stored_task("shared", failing))
        return caught.value.case

    assert harness.fork(range(3), plan_item) == ["a"] * 3


def test_error_of_a_shared_entry_names_each_plans_own_file(harness):
    def plan_item(path):
        entry = FileEntry(harness.directory, "shared")
        task = Task("read", raise_error, InputError(path, "is truncated"), entry=entry)
        return failures.catch_failure(path, harness.planner.compute(task))

    messages = [failure.message for failure in harness.fork("abc", plan_item)]
    assert messages == [f"{path}: is truncated" for path in "abc"]


def test_nested_forks_return_results_in_order(harness):
    def plan_row(row):
        return harness.planner.fork(
            "cells", range(row), partial(harness.planner.call, "add", pow, row)
        )

    assert harness.fork(range(9), plan_row) == [[row**n for n in range(row)] for row in range(9)]


def test_window_bounds_the_jobs_in_flight(harness):
    running, counts = set(), []

    def plan_item(index):
        running.add(index)
        counts.append(len(running))
        yield from harness.planner.call("wait", get_interval, 0.01, index)
        running.remove(index)

    harness.fork(range(100), plan_item)
    assert max(counts) == 3 * harness.connection.thread_count and not running


def test_blocked_tasks_do_not_fill_the_window(harness):
    def plan_chain(index):
        task = Task("first", get_interval, 0.5, index)
        for _ in range(10):
            task = Task("next", tuple, task)
        return harness.planner.compute(task)

    assert get_max_overlap(harness.fork(range(2), plan_chain)) == 2


@pytest.mark.parametrize("options", [{"max_concurrent": 1}, {"memory_bytes": 1 << 50}])
def test_fork_limits_run_one_job_at_a_time(harness, options):
    plan_item = partial(harness.planner.call, "wait", get_interval, 0.1)
    assert get_max_overlap(harness.fork(range(4), plan_item, **options)) == 1


def test_memory_estimates_shrink_the_window_to_the_thread_count(harness):
    started_counts = []

    def plan_item(index):
        started_counts.append(index)
        task = Task("wait", get_interval, 0.3, index, memory_bytes=1 << 50)
        yield from harness.planner.compute(task)
        return len(started_counts)

    assert min(harness.fork(range(6), plan_item)) <= 4


@fused_and_unfused
def test_errors_keep_their_type_and_case(harness, fused_name):
    error = InputError("a.nii", "is truncated")
    with pytest.raises(InputError, match=r"^a\.nii: is truncated$"):
        harness.compute(Task("last", bool, Task("fail", raise_error, error)), fused_name)
    tasks = [Task("pass", int, case="b"), Task("fail", raise_error, error, case="a")]
    with pytest.raises(CaseTaskError) as caught:
        harness.compute(Task("last", bool, tasks, case="c"), fused_name)
    assert (caught.value.case, str(caught.value.error)) == ("a", str(error))


def test_fork_raises_the_first_items_error_and_starts_no_more(harness):
    started = []

    def plan_item(index):
        started.append(index)
        if index == 2:
            raise ValueError("second")
        wait = Task("wait", time.sleep, 0.2)
        return harness.planner.compute(Task("fail", int, f"first {index}", after=[wait]))

    with pytest.raises(ValueError, match="first 0"):
        harness.fork(range(100), plan_item)
    assert started == [0, 1, 2]


def test_invalid_request_is_refused(harness):
    with pytest.raises(TypeError, match="must yield a Plan or a Fork"):
        harness.run(task for task in [Task("task", int)])


@fused_and_unfused
def test_damaged_result_is_retried(harness, fused_name, tmp_path):
    def plan_work(body, *args):
        task = Task("read", body, *args, DamagedResultError("a/b: bad checksum"), case="a")
        return harness.planner.compute(task, fused_name)

    assert harness.run(failures.retry_if_damaged(partial(plan_work, fail_once, tmp_path / "x")))
    with pytest.raises(VoxmillError, match="bad checksum"):
        harness.run(failures.retry_if_damaged(partial(plan_work, raise_error)))


def test_failed_case_is_dropped_and_the_rest_replanned(harness):
    def plan_cases(cases):
        tasks = [Task("parse", int, case.name, case=case.name) for case in cases]
        steps = harness.planner.compute(Task("sum", sum, tasks))
        return failures.require_all_cases(harness.planner, steps)

    cases = list(map(Case, ["1", "x", "2", "y"]))
    assert harness.run(failures.replan_without_failures(harness.planner, cases, plan_cases)) == 3
    assert list(harness.planner.failures) == ["x", "y"]


def test_fatal_error_ends_the_job_without_waiting(harness, tmp_path):
    fatal = Task("fail", raise_error, FatalError("the disk is full"), case="a")
    with pytest.raises(FatalError, match="the disk is full"):
        harness.compute(Lazy(list, [Task("wait", wait_for_file, tmp_path / "go"), fatal]))
    (tmp_path / "go").touch()


def test_stop_releases_tasks_and_leaves_the_client_usable(harness, client, tmp_path):
    other_future, closed = client.submit(abs, -7), []

    def plan_job():
        slow = Task("wait", wait_for_file, tmp_path / "go")
        middle = Task("middle", bool, [slow, Task("fail", int, "x")])
        threading.Timer(1, harness.connection.stop, [StoppedError()]).start()
        try:
            yield from harness.planner.compute(Task("last", bool, middle))
        finally:
            closed.append(True)

    with pytest.raises(StoppedError):
        harness.run(plan_job())
    wait_until(lambda: list(client.cluster.scheduler.tasks) == [other_future.key])
    (tmp_path / "go").touch()
    assert closed and other_future.result() == 7 and not harness.connection.is_lost
    other_future.release()


def test_gpu_tasks_and_cpu_tasks_go_to_their_workers(tmp_path):
    def get_worker_name(_):
        from distributed import get_worker

        return get_worker().name

    settings = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "protocol": "tcp://"}
    with (
        LocalCluster(n_workers=2, threads_per_worker=1, processes=False, **settings) as cluster,
        Client(cluster, set_as_default=False) as client,
    ):
        client.sync(cluster.workers[1].set_resources, GPU=1)
        harness = Harness(Connection(client), tmp_path)
        harness.connection.gpu_workers.add(cluster.workers[1].address)
        devices = ["gpu"] * 8 + ["cpu"]
        tasks = [Task("run", get_worker_name, i, device=device) for i, device in enumerate(devices)]
        assert harness.run(harness.planner.compute_all(tasks)) == [1] * 8 + [0]


def test_case_that_kills_its_worker_fails_alone(tmp_path):
    cases = [Case(str(index)) for index in range(24)]
    with local_cluster(2, device="cpu") as client, open_connection(client) as connection:
        harness = Harness(connection, tmp_path)

        def plan_job():
            shared = yield from harness.planner.persist(Task("shared", str, "5"))
            function = partial(exit_on_case, shared)
            return (yield from failures.map_cases(harness.planner, "exit", function, cases))

        names = harness.run(plan_job())
    assert names == [case.name for case in cases if case.name != "5"]
    assert harness.planner.failures == {"5": "5: the step 'exit' crashes the process that runs it"}


def test_lost_scheduler_ends_the_job(empty_cluster, tmp_path):
    with Client(scheduler_file=empty_cluster.scheduler_file, set_as_default=False) as client:
        harness = Harness(Connection(client), tmp_path)
        threading.Timer(1, empty_cluster.scheduler.send_signal, [signal.SIGKILL]).start()
        for _ in range(2):
            with pytest.raises(ClusterLostError):
                harness.compute(Task("never", int))


def test_tasks_are_grouped_by_name_on_the_dashboard(harness, client):
    with get_task_stream(client) as stream:
        assert harness.compute(Task("ct move centres", abs, -2)) == 2
    assert "ct move centres" in client.cluster.scheduler.task_prefixes
    assert "ct move centres" in [task["key"][0] for task in stream.data]


@pytest.mark.parametrize("is_terminal", [True, False])
def test_bars_are_drawn_on_a_terminal_only(harness, monkeypatch, capsys, is_terminal):
    monkeypatch.setenv("TTY_COMPATIBLE", str(int(is_terminal)))
    monkeypatch.setenv("TERM", "xterm")
    with show_progress(harness.planner.progress.tasks.get_bars):
        assert harness.fork([-1, -2], partial(harness.planner.call, "flip sign", abs)) == [1, 2]
    output = capsys.readouterr().err
    assert ("flip sign" in output and "2/2" in output) if is_terminal else output == ""


@fused_and_unfused
def test_graph_may_be_deeper_than_the_recursion_limit(harness, fused_name):
    task = Task("start", int)
    for _ in range(1100):
        task = Task("increment", sum, [task, 1])
    assert harness.compute(task, fused_name) == 1100
