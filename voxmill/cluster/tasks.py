"""Tasks as data, and their evaluation in one process.

A task's arguments may contain other tasks at any depth. Pickling finds them, and unpickling
replaces them with their results. Dask therefore sees only bytes and futures, and the scheduler
neither traverses arguments nor imports their classes.
"""

import pickle
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from contextvars import ContextVar
from typing import Any, NamedTuple, Protocol

import cloudpickle

from voxmill.cluster.events import (
    DeviceUse,
    Events,
    StoreLookup,
    collect_events,
    report_event,
)
from voxmill.errors import DamagedResultError, FatalError

type Record = dict[str, Any]
type Result[T] = tuple[T, Events]

_dependency_indices: ContextVar[dict["Task[Any]", int]] = ContextVar("dependency_indices")
_dependency_values: ContextVar[Sequence[Any]] = ContextVar("dependency_values")


class CacheEntry(Protocol):
    """The location of a stored result, whose name is a hash of everything that determines it."""

    @property
    def name(self) -> str: ...

    def read_record(self) -> Record | None: ...

    def write_record(self, result: Record, device: str) -> None: ...


class CaseTaskError(Exception):
    """A task that belongs to one case failed, in a plan that covers several."""

    def __init__(self, case: str, error: Exception) -> None:
        super().__init__(case, error)
        self.case, self.error = case, error


def attribute_error(error: Exception, case: str | None) -> Exception:
    """Return `error` as that of `case`, unless no case can be its cause."""
    is_general = isinstance(error, FatalError | DamagedResultError | CaseTaskError)
    return error if is_general or not case else CaseTaskError(case, error)


class Deferred[T]:
    """A placeholder for a value of type `T`, which functions receive in its place."""


class Lazy[T](Deferred[T]):
    """`function(*args)`, evaluated by each consumer. For conversions too cheap to be a task."""

    def __init__(self, function: Callable[..., T], *args: Any) -> None:
        self._call = function, args

    def __reduce__(self) -> tuple[Any, ...]:
        return self._call


class Task[T](Deferred[T]):
    """`function(*args)`, to be run on a worker.

    Parameters
    ----------
    name : str
        The label on the dashboard and in the status.
    function, *args
        The call. Any `Deferred` within `args` is a dependency.
    after : sequence of Deferred
        Dependencies whose values are not passed.
    entry : CacheEntry, optional
        Makes this a stored task. `function` returns a record, which is written to `entry`. If the
        entry has one already, neither `function` nor the dependencies run.
    device : {"cpu", "gpu"}
        The kind of worker that it needs.
    memory_bytes, disk_bytes : int
        Estimates of its peak memory, and of what it writes.
    case : str, optional
        The case that fails if this task does, in a plan that covers several cases.
    is_query : bool
        It reads files that can change, and writes no result. It is never deduplicated, and a dry
        run executes it.
    """

    def __init__(
        self,
        name: str,
        function: Callable[..., T],
        *args: Any,
        after: Sequence[Deferred[Any]] = (),
        entry: CacheEntry | None = None,
        device: str = "cpu",
        memory_bytes: int = 0,
        disk_bytes: int = 0,
        case: str | None = None,
        is_query: bool = False,
    ) -> None:
        self.name, self.entry, self.device, self.case = name, entry, device, case
        self.memory_bytes, self.disk_bytes, self.is_query = memory_bytes, disk_bytes, is_query
        self.future: Any = None
        """The `distributed.Future` of a result that a plan has persisted."""
        if entry:
            args = entry, device, function, *args
        indices: dict[Task[Any], int] = {}
        token = _dependency_indices.set(indices)
        try:
            self.payload = _pickle_call((_get_or_build if entry else function, args, after))
        finally:
            _dependency_indices.reset(token)
        self.dependencies = list(indices)

    def __reduce__(self) -> tuple[Any, ...]:
        """Within another task's arguments, become a reference to that task's dependency."""
        indices = _dependency_indices.get()
        return _get_dependency_value, (indices.setdefault(self, len(indices)),)


def _pickle_call(call: object) -> bytes:
    """Use the slower cloudpickle only for code that a worker could not import."""
    with suppress(pickle.PicklingError, AttributeError, TypeError):
        if b"__main__" not in (payload := pickle.dumps(call, pickle.HIGHEST_PROTOCOL)):
            return payload
    return bytes(cloudpickle.dumps(call))


def _get_dependency_value(index: int) -> Any:
    return _dependency_values.get()[index]


def run_payload(payload: bytes, *dependencies: Result[Any] | bytes) -> Result[Any]:
    """Run a task's call. A dependency that was found in the store arrives as a pickled result."""
    results = [
        pickle.loads(result) if isinstance(result, bytes) else result for result in dependencies
    ]
    with collect_events() as events:
        for _, dependency_events in results:
            events.update(dependency_events)
        token = _dependency_values.set([value for value, _ in results])
        try:
            function, args, _ = pickle.loads(payload)
        finally:
            _dependency_values.reset(token)
        return function(*args), events


class _FusedTask(NamedTuple):
    payload: bytes
    dependency_indices: list[int]
    entry: CacheEntry | None
    case: str | None


def fuse_tasks(name: str, tasks: Sequence[Task[Any]]) -> Task[Any]:
    """Return one task that computes the last of `tasks`, running only those that it needs."""
    dependencies = (dependency for task in tasks for dependency in task.dependencies)
    persisted = list(dict.fromkeys(task for task in dependencies if task.future))
    indices = {task: index for index, task in enumerate([*persisted, *tasks])}
    graph = {
        indices[task]: _FusedTask(
            task.payload,
            [indices[dependency] for dependency in task.dependencies],
            task.entry if task.dependencies else None,
            task.case,
        )
        for task in tasks
    }
    return Task(
        name,
        _evaluate_graph,
        graph,
        persisted,
        memory_bytes=max(task.memory_bytes for task in tasks),
        is_query=any(task.is_query for task in tasks),
    )


def _evaluate_graph(graph: dict[int, _FusedTask], persisted_values: list[Any]) -> Any:
    results: dict[int, Result[Any]] = {
        index: (value, {}) for index, value in enumerate(persisted_values)
    }

    def list_missing(index: int) -> list[int]:
        entry = graph[index].entry if index in graph else None
        if entry and (stored := read_result(entry)):
            results[index] = stored
        return [] if index in results else graph[index].dependency_indices

    for index in walk_graph([max(graph)], list_missing):
        if index not in results:
            task = graph[index]
            results[index] = _run_fused_task(task, [results[i] for i in task.dependency_indices])
    value, events = results[max(graph)]
    for event in events:
        report_event(event)
    return value


def _run_fused_task(task: _FusedTask, inputs: Sequence[Result[Any]]) -> Result[Any]:
    try:
        return run_payload(task.payload, *inputs)
    except Exception as error:
        if task.case:
            raise attribute_error(error, task.case) from None
        raise


def walk_graph[Node](
    roots: Iterable[Node], list_dependencies: Callable[[Node], Iterable[Node]]
) -> Iterator[Node]:
    """Yield each node after its dependencies. A graph can be deeper than the recursion limit."""
    visited: set[Node] = set()
    stack: list[tuple[Node | None, Iterator[Node]]] = [(None, iter(roots))]
    while stack:
        node = next((other for other in stack[-1][1] if other not in visited), None)
        if node is not None:
            visited.add(node)
            stack.append((node, iter(list_dependencies(node))))
        elif (finished := stack.pop()[0]) is not None:
            yield finished


def read_record(entry: CacheEntry) -> Record | None:
    """Return the entry's record if it is complete, and report the lookup."""
    record = entry.read_record()
    report_event(StoreLookup(entry.name, record is not None))
    _report_devices(record or {})
    return record


def read_result(entry: CacheEntry) -> Result[Record] | None:
    """Return what a stored task would, if its entry is complete."""
    with collect_events() as events:
        record = read_record(entry)
    return None if record is None else (record, events)


def _report_devices(record: Record) -> None:
    for device in record["device"].split("+") if "device" in record else ():
        report_event(DeviceUse(device))


def _get_or_build(
    entry: CacheEntry, device: str, build: Callable[..., Record], *args: Any
) -> Record:
    """A `build` that can fall back to the CPU names the actual device under the key "device"."""
    record = read_record(entry)
    if record is None:
        record = build(*args)
        entry.write_record(record, record.get("device", device))
        _report_devices(record)
    return record
