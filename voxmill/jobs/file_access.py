"""Calls outside a job that need the workers' view of the file system."""

from collections.abc import Callable
from typing import Any, cast

from voxmill.cluster.connection import Connection
from voxmill.cluster.executor import Executor, create_root
from voxmill.cluster.requests import Plan, Steps
from voxmill.cluster.tasks import Task


def access_files[T](
    connection: Connection, function: Callable[..., T], *args: Any, is_queued: bool = True
) -> T:
    """Call `function` in this process on a local cluster, and otherwise on a worker.

    A call that `is_queued` is a task, which has no timeout but waits for a free thread.
    """
    if connection.is_local:
        return function(*args)
    if is_queued:
        return run_task(connection, "access files", function, *args)
    return connection.run_on_any_worker(function, *args)


def run_task[T](connection: Connection, name: str, function: Callable[..., T], *args: Any) -> T:
    """Run one task, and return its value."""

    def plan_task() -> Steps[T]:
        value, _ = yield Plan(create_root(Task(name, function, *args, is_query=True)))
        return cast(T, value)

    return Executor(connection).run(plan_task())
