"""Decides when forked jobs start, so that the scheduler holds only the cases in flight."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from voxmill.cluster.connection import Connection
from voxmill.cluster.requests import Fork, Steps

_READY_TASKS_PER_THREAD = 3
# The fraction of the workers' memory that estimates may reserve. Dask spills from 0.6 on.
_MEMORY_FRACTION = 0.5

type Callback = Callable[[Any, Exception | None], None]
"""Receives a response, or the error in its place."""


@dataclass(eq=False)
class _ForkState:
    fork: Fork
    on_done: Callback
    started_count: int = 0
    results: dict[int, Any] = field(default_factory=dict)
    errors: dict[int, Exception] = field(default_factory=dict)

    @property
    def running_count(self) -> int:
        return self.started_count - len(self.results) - len(self.errors)

    @property
    def has_unstarted_items(self) -> bool:
        return self.started_count < len(self.fork.items) and not self.errors


class Window:
    """The unfinished forks, and the load on the cluster that limits their jobs."""

    def __init__(self, connection: Connection) -> None:
        self.ready_count = 0
        """Tasks that wait for no dependency, and plans that wait for a result or another plan."""
        self.reserved_bytes = 0
        self._connection = connection
        self._forks: deque[_ForkState] = deque()

    def add_fork(self, fork: Fork, on_done: Callback) -> None:
        """Queue the jobs of `fork`. `on_done` receives the list of their results."""
        if len(fork.items):
            self._forks.append(_ForkState(fork, on_done))
        else:
            on_done([], None)

    def take_job(self) -> tuple[Steps[Any], Callback] | None:
        """Return a job and the callback for its end if there is room, taking the forks in turn."""
        if self.ready_count >= _READY_TASKS_PER_THREAD * self._connection.thread_count:
            return None
        for _ in range(len(self._forks)):
            self._forks.rotate(-1)
            state = self._forks[-1]
            if self._can_start_job(state):
                index, state.started_count = state.started_count, state.started_count + 1
                self.reserved_bytes += state.fork.memory_bytes
                return _plan_item(state.fork, index), partial(self._finish_job, state, index)
        return None

    def _can_start_job(self, state: _ForkState) -> bool:
        """A fork with no running job may always start one, so no estimate causes a deadlock."""
        if not (state.has_unstarted_items and state.running_count):
            return state.has_unstarted_items
        fork, budget = state.fork, _MEMORY_FRACTION * self._connection.memory_bytes
        if state.running_count == fork.max_concurrent:
            return False
        # Estimates never leave a thread without a task, unless the fork itself holds memory.
        is_starving = self.ready_count < self._connection.thread_count and not fork.memory_bytes
        return is_starving or self.reserved_bytes + fork.memory_bytes <= budget

    def _finish_job(
        self, state: _ForkState, index: int, result: Any, error: Exception | None
    ) -> None:
        self.reserved_bytes -= state.fork.memory_bytes
        if error:
            state.errors[index] = error
        else:
            state.results[index] = result
        if not (state.running_count or state.has_unstarted_items):
            self._forks.remove(state)
            results = [state.results[index] for index in sorted(state.results)]
            state.on_done(results, state.errors[min(state.errors)] if state.errors else None)


def _plan_item(fork: Fork, index: int) -> Steps[Any]:
    """Within a generator, an error of `plan_item` itself is that of the item."""
    return (yield from fork.plan_item(fork.items[index]))
