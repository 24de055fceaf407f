"""The one loop that runs jobs: it submits the plans that they yield, and resumes them with results.

Which task runs where and when is left to Dask.
"""

import asyncio
import queue
import time
from collections import deque
from collections.abc import Callable, Generator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import batched, chain
from typing import Any

from voxmill.cluster.connection import Connection
from voxmill.cluster.events import StoreLookup
from voxmill.cluster.requests import Fork, Plan, Steps
from voxmill.cluster.submission import GraphBuffer, Submission
from voxmill.cluster.tasks import CacheEntry, Result, Task, fuse_tasks, read_result
from voxmill.cluster.window import Callback, Window
from voxmill.errors import FatalError

_POLL_SECONDS = 0.5
_LOOKUP_BATCH_SIZE = 64


@dataclass(eq=False)
class _PlanState:
    """A submitted plan. Dask cannot deduplicate within a fused task, so entries are tracked."""

    on_done: Callback
    restart: Callable[[], None]
    entry_names: set[str]
    is_fused: bool
    waiters: list[Callable[[], None]] = field(default_factory=list)
    """Each restarts a plan that needs one of the entries."""


class Executor:
    """Runs one job, with all that it forks, on the cluster of `connection`."""

    def __init__(self, connection: Connection) -> None:
        self.connection = connection
        self._graph = GraphBuffer(connection)
        self._inbox: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        """Calls that Dask's threads pass to the loop."""
        self._ready: deque[Callable[[], None]] = deque()
        self._window = Window(connection)
        self._suspended: dict[Generator[Any, Any, Any], None] = {}
        self._plans: dict[Submission, _PlanState] = {}
        self._unfetched: list[Submission] = []
        self._unreleased: list[Submission] = []
        self._builders: dict[str, _PlanState] = {}
        """By entry name, the plan that may be building it."""
        self._complete_entries: set[str] = set()
        """Entries that plans have waited for, and need not wait for again."""
        self._finish_times: dict[str, float] = {}
        """By entry name, when a task that may have built it last ended."""

    def run[T](self, steps: Steps[T]) -> T:
        """Run a job to its end, and return its result."""
        outcomes: list[tuple[T, Exception | None]] = []
        self._ready.append(partial(self._resume, steps, lambda *outcome: outcomes.append(outcome)))
        try:
            with self.connection.translate_errors():
                self._advance_jobs()
                while not outcomes:
                    self._process_inbox()
                    self._advance_jobs()
                result, error = outcomes.pop()
                if error:
                    raise error
                return result
        finally:
            for submission in (*self._plans, *self._unreleased):
                submission.abort()
            for generator in reversed(self._suspended):
                generator.close()

    def _advance_jobs(self) -> None:
        """Resume and start jobs until all of them wait, and send their tasks."""
        while self._ready or self._start_forked_job():
            self.connection.require_running()
            self._ready.popleft()()
            if self._graph.is_full:
                self._graph.send()
        self._graph.send()
        # Dask sends at most every 10 ms, so an earlier release would delay the new tasks.
        while self._unreleased:
            self._unreleased.pop().release()

    def _resume(
        self,
        steps: Generator[Any, Any, Any],
        on_done: Callback,
        response: Any = None,
        error: Exception | None = None,
    ) -> None:
        """Run a generator up to its next request, and dispatch that."""
        self._suspended.pop(steps, None)
        try:
            request = steps.throw(error) if error else steps.send(response)
        except StopIteration as stop:
            on_done(stop.value, None)
        except FatalError:
            raise
        except Exception as job_error:
            on_done(None, job_error)
        else:
            self._suspended[steps] = None
            resume = partial(self._resume, steps, on_done)
            self._dispatch(request, lambda *outcome: self._ready.append(partial(resume, *outcome)))

    def _dispatch(self, request: Plan | Fork, on_done: Callback) -> None:
        if isinstance(request, Plan):
            self._start_plan(request, on_done)
        elif isinstance(request, Fork):
            self._window.add_fork(request, on_done)
        else:
            raise TypeError(f"a job must yield a Plan or a Fork, got {request!r}")

    def _start_plan(self, plan: Plan, on_done: Callback) -> None:
        """Submit `plan`, after a lookup if stored results could make some of its tasks needless."""
        tasks = [task for task in plan.list_tasks() if task.entry and task.dependencies]
        if not tasks or _is_fused(plan):
            self._submit(plan, {}, on_done)
            return

        def submit_missing(response: Any, error: Exception | None) -> None:
            if error:
                on_done(None, error)
                return
            results = zip(tasks, chain.from_iterable(response[0]), strict=True)
            stored = {task: result for task, result in results if result}
            missing = (task.entry.name for task in tasks if task.entry and task not in stored)
            if any(self._finish_times.get(name, start_time) > start_time for name in missing):
                # Another plan has built an entry since the lookup started.
                self._start_plan(plan, on_done)
            else:
                self._submit(plan, stored, on_done)

        start_time = time.monotonic()
        batches = batched(tasks, _LOOKUP_BATCH_SIZE)
        lookups = [create_lookup(list(batch)) for batch in batches]
        self._submit(Plan(create_root(lookups), plan.counter), {}, submit_missing)

    def _submit(self, plan: Plan, stored: Mapping[Task[Any], Any], on_done: Callback) -> None:
        tasks = plan.list_tasks(stored)
        names = {task.entry.name for task in tasks if task.entry} - self._complete_entries
        restart = partial(self._start_plan, plan, on_done)
        state = _PlanState(on_done, restart, names, _is_fused(plan))
        for builder in filter(None, map(self._builders.get, names)):
            if builder.is_fused or state.is_fused:
                builder.waiters.append(restart)
                self._window.ready_count += 1
                return
        self._builders.update(dict.fromkeys(names, state))
        if state.is_fused:
            plan = replace(plan, root=create_root(fuse_tasks(plan.fused_name, [*tasks, plan.root])))
        submission = Submission(self._graph, plan, stored, self._post_task_done)
        self._plans[submission] = state
        self._window.ready_count += submission.ready_count
        self._window.reserved_bytes += submission.memory_bytes
        if not submission.pending_count:
            self._inbox.put(partial(self._queue_fetch, submission))

    def _post_task_done(self, submission: Submission, task: Task[Any], _: Any) -> None:
        self._inbox.put(partial(self._mark_done, submission, task))

    def _mark_done(self, submission: Submission, task: Task[Any]) -> None:
        self._window.ready_count -= submission.ready_count
        submission.mark_done(task)
        if task.entry:
            self._finish_times[task.entry.name] = time.monotonic()
        self._window.ready_count += submission.ready_count
        if not submission.pending_count:
            self._queue_fetch(submission)

    def _queue_fetch(self, submission: Submission) -> None:
        self._window.ready_count += 1
        self._unfetched.append(submission)

    def _process_inbox(self) -> None:
        """Process what has ended, waiting briefly if nothing has."""
        with suppress(queue.Empty):
            self._inbox.get(timeout=_POLL_SECONDS)()
            while True:
                self._inbox.get_nowait()()
        self.connection.require_running()
        self._fetch_results(self._unfetched.copy())
        self._unfetched.clear()

    def _fetch_results(self, submissions: list[Submission]) -> None:
        """Start one request for all results. It does not block, since a lost one is recomputed."""
        futures = {}
        for submission in submissions:
            futures.update({future.key: future for future in submission.list_futures_to_fetch()})

        async def fetch() -> None:
            try:
                fetched = await client.gather(futures, errors="skip", asynchronous=True)
            except Exception as error:
                fetched = error
            self._inbox.put(partial(self._finish_plans, submissions, fetched))

        client: Any = self.connection.client
        if futures:
            asyncio.run_coroutine_threadsafe(fetch(), client.loop.asyncio_loop)
        else:
            self._finish_plans(submissions, {})

    def _finish_plans(self, submissions: list[Submission], fetched: Any) -> None:
        if isinstance(fetched, Exception):
            raise fetched
        for submission in submissions:
            error = submission.get_error()
            state = self._plans.pop(submission)
            self._window.reserved_bytes -= submission.memory_bytes
            self._window.ready_count -= 1 + len(state.waiters)
            self._ready.extend(state.waiters)
            for name in state.entry_names:
                if state.is_fused:
                    self._finish_times[name] = time.monotonic()
                if self._builders.get(name) is state:
                    del self._builders[name]
            if error:
                self._fail_plan(submission, state, error)
            else:
                self._complete_plan(submission, state, fetched)
            self._unreleased.append(submission)

    def _fail_plan(self, submission: Submission, state: _PlanState, error: Exception) -> None:
        # The error may have invalidated an entry.
        self._graph.renew_salt()
        self._complete_entries.clear()
        if submission.must_restart:
            self._ready.append(state.restart)
        else:
            state.on_done(None, error)

    def _complete_plan(self, submission: Submission, state: _PlanState, fetched: Any) -> None:
        try:
            result = submission.get_result(fetched)
        except Exception as error:
            self._fail_plan(submission, state, error)
            return
        if state.waiters:
            used = {event.entry_name for event in result[1] if isinstance(event, StoreLookup)}
            self._complete_entries |= used & state.entry_names
        state.on_done(result, None)

    def _start_forked_job(self) -> bool:
        if job := self._window.take_job():
            self._ready.append(partial(self._resume, *job))
        return job is not None


def _is_fused(plan: Plan) -> bool:
    return bool(plan.fused_name) and not plan.persist


def create_root(target: Any) -> Task[Any]:
    """Return the root of a plan whose result is `target`, with each `Deferred` in it evaluated."""
    return Task("collect", _return_value, target)


def create_lookup(tasks: list[Task[Any]]) -> Task[list[Result[Any] | None]]:
    """Return a query for the result of each stored task, or None where the store lacks it."""
    return Task("look up", _read_results, [task.entry for task in tasks], is_query=True)


def _read_results(entries: list[CacheEntry]) -> list[Result[Any] | None]:
    return list(map(read_result, entries))


def _return_value[T](value: T) -> T:
    return value
