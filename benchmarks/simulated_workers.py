"""Real Dask workers whose per-scan tasks sleep, and return the results of a recorded scan.

python -m benchmarks.simulated_workers ADDRESS WORKER_COUNT THREAD_COUNT
"""

import asyncio
import pickle
import sys
import time
import uuid
from contextlib import AsyncExitStack
from dataclasses import dataclass, field, replace
from typing import Any

import dask
from distributed import Worker

from voxmill.cluster import dask_internals
from voxmill.cluster.events import StoreLookup

HEADER_TASK, PREDICTION_TASK = "ct read header", "ct predict"
# Many workers share one process here, so their own periodic checks are made rare.
_SETTINGS = {
    "distributed.admin.tick.interval": "1s",
    "distributed.admin.system-monitor.interval": "10s",
    "distributed.worker.memory.monitor-interval": "10s",
}


@dataclass
class Recording:
    """The processor time and the result of each task of one scan, by the task's name."""

    seconds: dict[str, float] = field(default_factory=dict)
    results: dict[str, Any] = field(default_factory=dict)
    task_names: list[str] = field(default_factory=list)
    intervals: list[tuple[float, float]] = field(default_factory=list)
    """When each replayed task started and ended."""

    def record_task(self, name: str, function: Any, *args: Any) -> Any:
        start = time.thread_time()
        self.results[name] = result = function(*args)
        self.seconds[name] = time.thread_time() - start
        self.task_names.append(name)
        return result

    def replay_task(self, name: str, function: Any, payload: bytes, *dependencies: Any) -> Any:
        if name not in (HEADER_TASK, PREDICTION_TASK):
            return function(payload, *dependencies)
        start = time.time()
        time.sleep(self.seconds[name])
        # Sleeping too long on a busy machine must not count as work.
        self.intervals.append((start, start + self.seconds[name]))
        value, events = self.results[name]
        # Each scan gets entries of its own, as if its content differed.
        suffix = uuid.uuid4().hex[:8]
        if name == HEADER_TASK:
            entry = replace(value.source.entry, name=value.source.entry.name + suffix)
            value = replace(value, source=replace(value.source, entry=entry))
        lookups = [event for event in events if isinstance(event, StoreLookup)]
        return value, {
            replace(event, entry_name=event.entry_name + suffix): None for event in lookups
        }


def start_replay(pickled_recording: bytes) -> None:
    """On a worker, replace the bodies of this process's tasks."""
    dask_internals.call_isolating_crashes = pickle.loads(pickled_recording).replay_task


def take_intervals() -> list[tuple[float, float]]:
    """On a worker, return and forget the intervals of this process's tasks."""
    recording = dask_internals.call_isolating_crashes.__self__
    intervals, recording.intervals = recording.intervals, []
    return intervals


async def run_workers(address: str, worker_count: int, thread_count: int) -> None:
    options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "memory_limit": 0}
    async with AsyncExitStack() as stack:
        stack.enter_context(dask.config.set(_SETTINGS))
        for _ in range(worker_count):
            worker = await stack.enter_async_context(
                Worker(address, nthreads=thread_count, **options)
            )
        await worker.finished()


if __name__ == "__main__":
    asyncio.run(run_workers(sys.argv[1], *map(int, sys.argv[2:])))
