"""A planner that reads a job's plans, and executes only their queries."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, override

from voxmill.cluster.events import StoreLookup
from voxmill.cluster.executor import create_lookup, create_root
from voxmill.cluster.requests import Plan
from voxmill.errors import DamagedResultError
from voxmill.jobs.failures import CaseFailure, JobInterrupt
from voxmill.jobs.plan import Planner, Steps, Task
from voxmill.storage.filesystem import read_fingerprints
from voxmill.storage.model_files import is_model_file
from voxmill.storage.store import Store, digest


class WouldCompute(JobInterrupt):
    """The job needs a result that the store lacks."""


class ReadOnlyStore(Store):
    """Discards what queries write, such as the memoized hashes of inputs."""

    @override
    def write_bytes(self, name: str, content: bytes) -> None:
        pass


class MissingStore(ReadOnlyStore):
    """Replaces a store that does not exist. No key can match, so inputs need not be read."""

    @override
    def hash_files(self, files: Sequence[Path]) -> str:
        # A model is loaded for its metadata, and checked against its hash.
        if len(files) == 1 and is_model_file(files[0]):
            return super().hash_files(files)
        return digest(files, read_fingerprints(files))

    @override
    def hash_each_file(self, files: Sequence[Path]) -> list[str]:
        return list(map(digest, files, read_fingerprints(files)))


@dataclass
class Requirements:
    """What a job is projected to need."""

    tasks: dict[str, int] = field(default_factory=dict)
    """How often each step would run."""
    thread_bytes: int = 0
    """The peak memory of the largest task."""
    held_bytes: int = 0
    """What stays on the workers between tasks, such as training rows."""
    disk_bytes: int = 0


@dataclass
class DryPlanner(Planner):
    """Adds the tasks that would run to `requirements`, and raises `WouldCompute`."""

    requirements: Requirements = field(default_factory=Requirements)
    failure_messages: set[str] = field(default_factory=set)
    """Of cases whose job was interrupted before it recorded them in `failures`."""

    @override
    def execute(self, plan: Plan) -> Steps[Any]:
        tasks = plan.list_tasks((yield from self._find_stored_tasks(plan)))
        if computing := [task for task in tasks if not task.is_query]:
            self._add_requirements(computing)
            # A plan that persists returns no value, so the job can continue without it.
            if plan.persist:
                return None
            raise WouldCompute
        try:
            return (yield from super().execute(plan))
        except DamagedResultError:
            raise WouldCompute from None

    @override
    def fork[Item, T](
        self,
        unit: str,
        items: Sequence[Item],
        plan_item: Callable[[Item], Steps[T]],
        max_concurrent: int | None = None,
        memory_bytes: int = 0,
    ) -> Steps[list[T]]:
        """Take every item as far as the store allows, before interrupting the job."""

        def plan_until_interrupted(item: Item) -> Steps[Any]:
            try:
                return (yield from plan_item(item))
            except WouldCompute as interrupt:
                return interrupt

        results = yield from super().fork(unit, items, plan_until_interrupted)
        if any(isinstance(result, WouldCompute) for result in results):
            failures = [result for result in results if isinstance(result, CaseFailure)]
            self.failure_messages.update(failure.message for failure in failures)
            raise WouldCompute
        return results

    def _find_stored_tasks(self, plan: Plan) -> Steps[set[Task[Any]]]:
        names = {task: task.entry.name for task in plan.list_tasks() if task.entry}
        results = [None] * len(names)
        if names and not isinstance(self.store, MissingStore):
            results = yield from super().execute(Plan(create_root(create_lookup(list(names)))))
        stored = {task for task, result in zip(names, results, strict=True) if result}
        self.process_events({StoreLookup(names[task], task in stored): None for task in names})
        return stored

    def _add_requirements(self, tasks: Sequence[Task[Any]]) -> None:
        requirements = self.requirements
        for task in tasks:
            # Folds and candidates request the same results, which would be computed once.
            if self._is_new((task.name, task.entry.name if task.entry else task)):
                requirements.tasks[task.name] = requirements.tasks.get(task.name, 0) + 1
                requirements.thread_bytes = max(requirements.thread_bytes, task.memory_bytes)
                requirements.disk_bytes += task.disk_bytes
