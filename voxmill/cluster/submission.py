"""Turns plans into Dask graphs, and the futures of those graphs into results."""

import pickle
import uuid
import warnings
from collections import UserDict, defaultdict
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import xxhash

from voxmill.cluster.connection import Connection
from voxmill.cluster.devices import GPU
from voxmill.cluster.requests import Plan
from voxmill.cluster.tasks import Result, Task, attribute_error, run_payload, walk_graph
from voxmill.errors import ClusterLostError, CrashError, FatalError

type Key = tuple[str, str]
type Listener = Callable[[Any], None]

_MAX_BUFFERED_TASKS = 64
# Dask warns of graphs over 10 MB.
_LARGE_GRAPH_BYTES = 5_000_000


@dataclass(eq=False)
class Node:
    """A Dask task. It has a future once its graph is sent, which keeps the result alive."""

    key: Key
    future: Any = None

    def get_error(self) -> Exception | None:
        if self.future.cancelled():
            return ClusterLostError()
        is_failed = self.future.status == "error"
        return _explain_killed_worker(self.future.exception()) if is_failed else None


class _Specs(UserDict[Key, Any]):
    def __dask_tokenize__(self) -> list[Key]:
        """The keys are hashes already, so Dask need not hash every task again."""
        return list(self)


class GraphBuffer:
    """Collects the tasks of many plans, and sends them to the scheduler as one graph.

    A key is a hash of a task's call and of its dependencies' keys, so Dask computes equal tasks
    once. The hash is salted, so that a rerun or a retry never receives an outdated result or error.
    """

    def __init__(self, connection: Connection) -> None:
        self.pending_entries: dict[str, Node] = {}
        """The unfinished stored tasks, by the name of their entry."""
        self._connection = connection
        self._specs = _Specs()
        self._nodes: list[Node] = []
        self._listeners: list[tuple[Node, Listener]] = []
        self._gpu_keys: set[Key] = set()
        self._byte_count = 0
        self.renew_salt()

    @property
    def is_full(self) -> bool:
        """Whether workers should get these tasks before more are planned."""
        return len(self._nodes) >= _MAX_BUFFERED_TASKS

    def renew_salt(self) -> None:
        self._salt = uuid.uuid4().bytes

    def add_task(self, task: Task[Any], inputs: list[Node | bytes]) -> Node:
        """Add `task`, whose dependencies are other nodes or pickled results."""
        from dask import task_spec

        salt = uuid.uuid4().bytes if task.is_query else self._salt
        sources = [value.key[1].encode() if isinstance(value, Node) else value for value in inputs]
        content = b"".join([salt, task.payload, *sources])
        arguments = [
            task_spec.TaskRef(value.key) if isinstance(value, Node) else value for value in inputs
        ]
        node = Node((task.name, xxhash.xxh3_128_hexdigest(content)))
        self._specs[node.key] = task_spec.Task(
            node.key, _run_task, task.name, task.payload, *arguments
        )
        self._nodes.append(node)
        self._byte_count += len(content)
        if task.device == "gpu":
            self._gpu_keys.add(node.key)
        if task.entry:
            self.pending_entries[task.entry.name] = node
        return node

    def add_listener(self, node: Node, listener: Listener) -> None:
        """Have `listener` called, in another thread, when the task of `node` ends."""
        self._listeners.append((node, listener))

    def send(self) -> None:
        """Send what was added since the last call."""
        from dask import LLGExpr  # type: ignore[attr-defined]

        if self._nodes:
            with ExitStack() as stack:
                self._set_placement(stack)
                if self._byte_count > _LARGE_GRAPH_BYTES:
                    stack.enter_context(warnings.catch_warnings(action="ignore"))
                keys = [node.key for node in self._nodes]
                client = self._connection.client
                graph = LLGExpr(self._specs)
                futures = client.get(graph, keys, sync=False, fifo_timeout="0s")
            for node, future in zip(self._nodes, futures, strict=True):
                node.future = future
        for node, listener in self._listeners:
            node.future.add_done_callback(listener)
        self._specs, self._nodes, self._listeners = _Specs(), [], []
        self._gpu_keys, self._byte_count = set(), 0

    def _set_placement(self, stack: ExitStack) -> None:
        from dask.base import annotate

        gpu_keys, gpu_workers = self._gpu_keys, self._connection.gpu_workers
        if not (gpu_keys or gpu_workers):
            return
        # A GPU would be idle while its worker decodes a file, so CPU tasks prefer other workers.
        cpu_workers = sorted(self._connection.get_workers().keys() - gpu_workers)
        choose = partial(partial, _choose_by_device, gpu_keys)
        stack.enter_context(
            annotate(
                resources=choose({GPU: 1}, {}),
                priority=choose(1, 0),
                workers=choose([], cpu_workers),
                allow_other_workers=choose(False, bool(cpu_workers)),
            )
        )


class Submission:
    """One plan's tasks, apart from those whose results are in `stored` or are being stored.

    Parameters
    ----------
    on_task_done : callable
        Receives the submission, a task and its future, in another thread.
    """

    def __init__(
        self,
        graph: GraphBuffer,
        plan: Plan,
        stored: Mapping[Task[Any], Result[Any]],
        on_task_done: Callable[["Submission", Task[Any], Any], None],
    ) -> None:
        self.plan = plan
        self._graph = graph
        self._inputs: dict[Task[Any], Node | bytes] = {
            task: pickle.dumps(result) for task, result in stored.items()
        }
        self._nodes: dict[Task[Any], Node] = {}
        """The nodes that this plan still needs."""
        self._blocker_counts: dict[Task[Any], int] = {}
        """The number of unfinished dependencies of each task, in dependency order."""
        self._dependents: dict[Task[Any], list[Task[Any]]] = defaultdict(list)
        self._shared: set[Task[Any]] = set()
        """Stored tasks for whose entry another task had been submitted."""
        self._errors: dict[Task[Any], Exception] = {}
        for task in walk_graph(plan.root.dependencies, self._list_needed_dependencies):
            if task not in self._inputs:
                self._add_task(task)
        self._targets = {task: self._inputs[task] for task in plan.root.dependencies}
        self._inputs.clear()
        for task, node in self._nodes.items():
            plan.counter.add(task.name, total=1)
            graph.add_listener(node, partial(on_task_done, self, task))
        self.pending_count = len(self._nodes)
        self.ready_count = list(self._blocker_counts.values()).count(0)
        """The number of unfinished tasks that wait for no dependency."""
        self.memory_bytes = max((task.memory_bytes for task in self._nodes), default=0)

    @property
    def must_restart(self) -> bool:
        """Whether a shared task failed, whose error names the case and files of another plan."""
        task = self._find_failed_task()
        if task is None or task not in self._shared:
            return False
        # A crash names no file, and each repetition would end a process.
        return bool(task.dependencies) or not isinstance(self._errors[task], CrashError)

    def mark_done(self, task: Task[Any]) -> None:
        """Record a task's end. Dask frees its result once no dependent or target needs it."""
        node = self._nodes[task]
        self._record_error(task, node)
        # A graph that depends on a shared task may not have reached the scheduler yet.
        if task not in self._shared:
            del self._nodes[task]
        if task.entry and self._graph.pending_entries.get(task.entry.name) is node:
            del self._graph.pending_entries[task.entry.name]
        self.plan.counter.add(task.name, done=1)
        self.pending_count -= 1
        self.ready_count -= 1
        for dependent in self._dependents.pop(task, ()):
            self._blocker_counts[dependent] -= 1
            self.ready_count += not self._blocker_counts[dependent]

    def list_futures_to_fetch(self) -> list[Any]:
        """Return the futures whose values `get_result` needs."""
        targets = () if self._errors or self.plan.persist else self._targets.values()
        return [target.future for target in targets if isinstance(target, Node)]

    def get_error(self) -> Exception | None:
        """Return the plan's first error. Raising it here would keep futures in its traceback."""
        # A result that was lost with its worker can fail when it is computed again.
        for target, node in self._targets.items():
            if isinstance(node, Node):
                self._blocker_counts.setdefault(target, 0)
                self._record_error(target, node)
        task = self._find_failed_task()
        return attribute_error(self._errors[task], task.case) if task else None

    def get_result(self, fetched: Mapping[Key, Result[Any]]) -> Result[Any]:
        """Return the result of a plan that has no error, from the `fetched` values."""
        if self.plan.persist:
            for task, target in self._targets.items():
                if isinstance(target, Node):
                    task.future, task.dependencies = target.future, []
            return None, {}
        inputs = [
            fetched[target.key] if isinstance(target, Node) else target
            for target in self._targets.values()
        ]
        return run_payload(self.plan.root.payload, *inputs)

    def release(self) -> None:
        """Drop all futures, on which Dask cancels the tasks that nothing else needs."""
        self._nodes.clear()
        self._targets.clear()

    def abort(self) -> None:
        """Like `release`, for futures that their callbacks still reference."""
        # Not `cancel`, on which the scheduler drops the client if it meets a task that has failed.
        for task, node in (self._targets | self._nodes).items():
            if isinstance(node, Node) and node.future and not task.future:
                node.future.release()
        self.release()

    def _get_pending_node(self, task: Task[Any]) -> Node | None:
        return self._graph.pending_entries.get(task.entry.name) if task.entry else None

    def _list_needed_dependencies(self, task: Task[Any]) -> list[Task[Any]]:
        return [] if task in self._inputs or self._get_pending_node(task) else task.dependencies

    def _add_task(self, task: Task[Any]) -> None:
        blockers = []
        if task.future:
            self._inputs[task] = Node(task.future.key, task.future)
            return
        if node := self._get_pending_node(task):
            self._shared.add(task)
        else:
            node = self._graph.add_task(task, [self._inputs[other] for other in task.dependencies])
            blockers = list(filter(self._nodes.__contains__, task.dependencies))
        for dependency in blockers:
            self._dependents[dependency].append(task)
        self._inputs[task] = self._nodes[task] = node
        self._blocker_counts[task] = len(blockers)

    def _record_error(self, task: Task[Any], node: Node) -> None:
        if error := node.get_error():
            if isinstance(error, FatalError):
                raise error
            self._errors[task] = error

    def _find_failed_task(self) -> Task[Any] | None:
        """In dependency order, the first task with an error is the one that raised it."""
        return next(filter(self._errors.__contains__, self._blocker_counts), None)


def _choose_by_device[T](gpu_keys: set[Key], for_gpu: T, for_cpu: T, key: Key) -> T:
    return for_gpu if key in gpu_keys else for_cpu


def _explain_killed_worker(error: Exception) -> Exception:
    """A task that keeps killing workers has usually exhausted their memory."""
    from distributed import KilledWorker

    if not isinstance(error, KilledWorker):
        return error
    task_key: Any = error.task
    message = f"the step '{task_key[0]}' ended {error.allowed_failures + 1} workers"
    if limit := error.last_worker.memory_limit:
        message += (
            f", and probably needs more than a worker's {limit / 1e6:,.0f} MB of memory: "
            "give each worker more"
        )
    return CrashError(message)


def _run_task(name: str, payload: bytes, *dependencies: Result[Any] | bytes) -> Result[Any]:
    from voxmill.cluster.dask_internals import call_isolating_crashes

    return call_isolating_crashes(name, run_payload, payload, *dependencies)
