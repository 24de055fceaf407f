"""The planner, with which a job turns tasks into plans and receives their results."""

import logging
import math
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any, Protocol, Self, cast

from voxmill.cluster.events import DeviceUse, Events, LogMessage, StoreLookup, report_event
from voxmill.cluster.executor import create_root
from voxmill.cluster.progress import JobProgress
from voxmill.cluster.requests import Fork, Plan, Steps
from voxmill.cluster.tasks import Deferred, Lazy, Task, read_record
from voxmill.jobs import gpu_tasks
from voxmill.storage.notes import Note, collect_notes, format_notes, log_notes
from voxmill.storage.store import Entry, Stage, Store

__all__ = ["Deferred", "Lazy", "Planner", "Steps", "Task", "call_reporting_notes", "read_record"]

log = logging.getLogger("voxmill")

_BATCHES_PER_THREAD = 3


class Capacity(Protocol):
    """The size of the cluster, which can change during a job."""

    @property
    def thread_count(self) -> int: ...


@dataclass
class Planner:
    """One job's settings and accumulated state. Methods that return `Steps` need `yield from`.

    Parameters
    ----------
    store : Store
        Where stage results are cached.
    capacity : Capacity
        Determines how finely work is split, and never a result.
    device : {"cpu", "gpu"}
        The device of kernel tasks, which is part of their entries' keys.
    chunk : sequence of int, optional
        The maximum shape (z, y, x) of one task, in voxels.
    gpu_bytes : int
        The free memory of the GPU that has least.
    """

    store: Store
    capacity: Capacity
    device: str = "cpu"
    chunk: Sequence[int] | None = None
    gpu_bytes: int = 0
    progress: JobProgress = field(default_factory=JobProgress)
    failures: dict[str, str] = field(default_factory=dict)
    """The message of each failed case, by its name."""
    devices_used: set[str] = field(default_factory=set)
    _seen: set[Hashable] = field(default_factory=set)
    """The messages that were logged and the entries that were counted."""
    _deferred_notes: list[Note] | None = None

    @property
    def on_cpu(self) -> Self:
        """This planner, for a stage that never uses a GPU, so that all devices share its result."""
        return replace(self, device="cpu")

    def isolate(self) -> Self:
        """Return a planner with its own failures and devices, for work that may be discarded."""
        return replace(self, failures={}, devices_used=set())

    def track_devices(self) -> Self:
        """Return a planner that records the devices of its own tasks only."""
        return replace(self, devices_used=set())

    def create_job_planner(self) -> Self:
        """Return a planner for another job with the same settings."""
        return replace(self.isolate(), progress=JobProgress(), _seen=set())

    def get_entry(self, stage: Stage, *inputs: object) -> Entry:
        """Return the entry of `stage` for these inputs on this device."""
        return self.store.get_entry(stage, self.device, *inputs)

    def create_kernel_task[T](
        self,
        name: str,
        function: Callable[..., T],
        *args: Any,
        near: Hashable = None,
        can_fall_back: bool = False,
        **options: Any,
    ) -> Task[T]:
        """Return a task for `function(device, *args)`, which must return host data.

        Tasks that are `near` the same key share a GPU, unless another is idle. One that
        `can_fall_back` runs on the CPU if it exceeds the GPU's memory.
        `options` are those of `Task`.
        """
        if self.device == "cpu":
            return Task(name, function, "cpu", *args, **options)
        if near is not None:
            # Dask runs a task where its dependencies are, however small they are.
            anchor = Task("choose a GPU", bool, near, device="gpu")
            options["after"] = [*options.get("after", ()), anchor]
        call = gpu_tasks.call_or_fall_back if can_fall_back else gpu_tasks.call_on_gpu
        return Task(name, call, function, *args, device="gpu", **options)

    def execute(self, plan: Plan) -> Steps[Any]:
        """Yield `plan`, process the events of its tasks, and return its value."""
        value, events = yield plan
        self.process_events(events)
        return value

    def compute[T](self, target: Deferred[T], fused_name: str = "") -> Steps[T]:
        """Compute a graph. With `fused_name`, a graph for the CPU runs as one task of that name."""
        fused_name = fused_name if self.device == "cpu" else ""
        plan = Plan(create_root(target), self.progress.tasks, fused_name)
        return cast(T, (yield from self.execute(plan)))

    def compute_all[T](self, targets: Iterable[Deferred[T]]) -> Steps[list[T]]:
        """Compute several targets as one graph."""
        return (yield from self.compute(Lazy(list, list(targets))))

    def persist[T](self, task: Task[T]) -> Steps[Task[T]]:
        """Compute `task` and keep its result on the workers for as long as it is referenced."""
        yield from self.execute(Plan(create_root(task), self.progress.tasks, persist=True))
        return task

    def call[T](self, name: str, function: Callable[..., T], *args: Any) -> Steps[T]:
        """Compute one task that has no dependencies other than those in `args`."""
        return (yield from self.compute(Task(name, function, *args)))

    def query[T](self, name: str, function: Callable[..., T], *args: Any) -> Steps[T]:
        """Like `call`, for a task that only reads files. Its readers' notes are logged."""
        task: Task[T] = Task(name, call_reporting_notes, function, *args, is_query=True)
        return (yield from self.compute(task))

    def fork[Item, T](
        self,
        unit: str,
        items: Sequence[Item],
        plan_item: Callable[[Item], Steps[T]],
        max_concurrent: int | None = None,
        memory_bytes: int = 0,
    ) -> Steps[list[T]]:
        """Run `plan_item` for all items side by side, and count them in `unit`, such as "fits"."""

        def plan_and_count(item: Item) -> Steps[T]:
            result = yield from plan_item(item)
            self.progress.cases.add(unit, done=1)
            return result

        self.progress.cases.add(unit, total=len(items))
        return cast(list[T], (yield Fork(items, plan_and_count, max_concurrent, memory_bytes)))

    def split_into_batches[Item](
        self, items: Sequence[Item], max_size: int = 64
    ) -> list[Sequence[Item]]:
        """Return enough batches to keep every thread busy, of at most `max_size` items."""
        size = math.ceil(len(items) / (_BATCHES_PER_THREAD * self.capacity.thread_count))
        size = max(1, min(size, max_size))
        return [items[start : start + size] for start in range(0, len(items), size)]

    def map[Item, T](
        self, name: str, function: Callable[[Item], T], items: Sequence[Item], **options: Any
    ) -> Steps[list[T]]:
        """Return `function(item)` for all items, computed in batches with these `Task` options."""
        tasks = [
            Task(name, _map_batch, function, batch, **options)
            for batch in self.split_into_batches(items)
        ]
        return [result for batch in (yield from self.compute_all(tasks)) for result in batch]

    def process_events(self, events: Events) -> None:
        """Log notes and messages, and count store lookups and devices."""
        notes = [event for event in events if isinstance(event, Note)]
        if self._deferred_notes is None:
            self.log_notes(format_notes(notes))
        else:
            self._deferred_notes += notes
        for event in events:
            match event:
                case DeviceUse(device):
                    self.devices_used.add(device)
                case StoreLookup(name, is_hit) if self._is_new(name):
                    self.progress.stored.add(name.partition("/")[0], done=is_hit, total=1)
                case LogMessage(level, text) if self._is_new(event):
                    log.log(level, "%s", text)

    @contextmanager
    def group_notes(self) -> Iterator[Self]:
        """Yield a planner whose notes are logged together, with one line for a repeated text."""
        notes: list[Note] = []
        yield replace(self, _deferred_notes=notes)
        self.log_notes(format_notes(notes))

    def log_notes(self, lines: Iterable[str]) -> None:
        """Log those lines that this job has not logged yet."""
        log_notes(filter(self._is_new, lines))

    def describe_devices(self) -> str:
        """Return what has computed the results so far: "gpu", "cpu" or "gpu+cpu"."""
        return gpu_tasks.describe_devices(self.devices_used) or self.device

    def _is_new(self, item: Hashable) -> bool:
        is_new = item not in self._seen
        self._seen.add(item)
        return is_new


def call_reporting_notes[T](function: Callable[..., T], *args: Any) -> T:
    """Within a task, call `function` and report the notes of its readers to the client."""
    with collect_notes() as notes:
        result = function(*args)
    for note in notes:
        report_event(note)
    return result


def _map_batch[Item, T](function: Callable[[Item], T], batch: Sequence[Item]) -> list[T]:
    return list(map(function, batch))
