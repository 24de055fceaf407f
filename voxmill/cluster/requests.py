"""What a job yields to the executor: a `Plan` to compute, or a `Fork` into several jobs.

A job is a generator. It holds no client, future or thread, and each `yield` is a barrier.
"""

from collections.abc import Callable, Collection, Generator, Sequence
from dataclasses import dataclass, field
from typing import Any

from voxmill.cluster.progress import ProgressCounter
from voxmill.cluster.tasks import Task, walk_graph

type Steps[T] = Generator["Plan | Fork", Any, T]
"""A job, or a part of one, that returns `T`."""


@dataclass(frozen=True)
class Plan:
    """A static task graph. The executor responds with the `Result` of `root`.

    Parameters
    ----------
    root : Task
        Assembles the response from its dependencies, on the client.
    counter : ProgressCounter
        Counts the submitted and finished tasks by name.
    fused_name : str, optional
        Run the whole graph as one Dask task of this name. All tasks must be for the CPU.
    persist : bool
        Leave the results of the root's dependencies on the workers, for later plans to depend on.
    """

    root: Task[Any]
    counter: ProgressCounter = field(default_factory=ProgressCounter)
    fused_name: str = ""
    persist: bool = False

    def list_tasks(self, stored: Collection[Task[Any]] = ()) -> list[Task[Any]]:
        """Return the tasks that must run if `stored` need not, each after its dependencies."""

        def list_missing(task: Task[Any]) -> list[Task[Any]]:
            return [other for other in task.dependencies if not (other in stored or other.future)]

        return list(walk_graph(list_missing(self.root), list_missing))


@dataclass(frozen=True)
class Fork:
    """Runs `plan_item(item)` for all `items` side by side. The response lists their results.

    After an error no more are started, and that of the first item is raised once the rest end.

    Parameters
    ----------
    max_concurrent : int, optional
        The most that run at once. The executor's window limits them in any case.
    memory_bytes : int
        An estimate of what each holds on the workers between its tasks.
    """

    items: Sequence[Any]
    plan_item: Callable[[Any], Steps[Any]]
    max_concurrent: int | None = None
    memory_bytes: int = 0
