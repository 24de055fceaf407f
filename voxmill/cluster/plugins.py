"""The plugins that a job adds to a cluster. They are removed when it ends or its client dies."""

import asyncio
from collections.abc import Collection
from contextlib import suppress
from typing import Any

from distributed import Scheduler, SchedulerPlugin, Worker, WorkerPlugin

from voxmill.cluster import dask_internals
from voxmill.cluster.devices import GPU

# A directory may be mounted after its worker has started.
_RECHECK_SECONDS = 10


class JobPlugin(SchedulerPlugin):
    """One job's state on the scheduler. Plugins of overlapping jobs are independent.

    It marks tasks whose worker died, for crash isolation. After `start_admission`, it also keeps
    each worker that joins paused, in the scheduler's view only, until the client has checked it.
    """

    def __init__(self, name: str, client_id: str) -> None:
        self.name, self._client_id = name, client_id
        self.unchecked_workers: set[str] = set()
        self._paused_workers: set[str] = set()
        """Those that this plugin paused."""
        self._cleanup_callback = b""

    async def start(self, scheduler: Scheduler) -> None:
        self._scheduler, self._worker_joined = scheduler, asyncio.Event()

    def transition(self, key: Any, start: Any, *_: Any, **__: Any) -> None:
        if start == "processing":
            dask_internals.mark_if_suspect(self._scheduler, key)

    def add_worker(self, scheduler: Scheduler, worker: str) -> None:
        if self._cleanup_callback:
            self.unchecked_workers.add(worker)
            self._worker_joined.set()

    def remove_worker(self, scheduler: Scheduler, worker: str, **_: Any) -> None:
        self.unchecked_workers.discard(worker)
        self._paused_workers.discard(worker)

    def log_event(self, topic: str, msg: Any) -> None:
        # The scheduler logs a worker's new status before it assigns any task to it.
        if topic in self.unchecked_workers:
            self._pause_worker(topic)

    def remove_client(self, scheduler: Scheduler, client: str) -> None:
        if client == self._client_id:
            scheduler.loop.add_callback(call_plugin, self.name, "remove", dask_scheduler=scheduler)

    async def start_admission(self, checked_workers: Collection[str], callback: bytes) -> None:
        """Pause all but `checked_workers`. At the end, one worker calls the pickled `callback`."""
        self._cleanup_callback = callback
        for worker in self._scheduler.workers.keys() - checked_workers:
            self.add_worker(self._scheduler, worker)
            self._pause_worker(worker)

    async def admit_workers(self, workers: Collection[str]) -> None:
        """Resume `workers`, which the plugin of another job may pause again."""
        self.unchecked_workers.difference_update(workers)
        for worker in self._paused_workers.intersection(workers):
            self._paused_workers.remove(worker)
            dask_internals.change_worker_status(self._scheduler, worker, "paused", "running")

    async def wait_for_unchecked_workers(self) -> list[str]:
        """Return the unchecked workers, once one has joined or a recheck is due."""
        with suppress(TimeoutError):
            timeout = _RECHECK_SECONDS if self.unchecked_workers else None
            await asyncio.wait_for(self._worker_joined.wait(), timeout)
        self._worker_joined.clear()
        return sorted(self.unchecked_workers)

    async def remove(self) -> None:
        """Undo all that the job did to the cluster."""
        scheduler = self._scheduler
        scheduler.remove_plugin(self.name)
        checked_workers = list(scheduler.workers.keys() - self.unchecked_workers)
        await self.admit_workers(self.unchecked_workers.copy())
        self._worker_joined.set()
        if self._cleanup_callback:
            await dask_internals.run_on_workers(
                scheduler, self._cleanup_callback, checked_workers[:1]
            )
        await dask_internals.remove_worker_plugin(scheduler, self.name)

    def _pause_worker(self, worker: str) -> None:
        if dask_internals.change_worker_status(self._scheduler, worker, "running", "paused"):
            self._paused_workers.add(worker)


async def call_plugin(name: str, method: str, *args: Any, dask_scheduler: Scheduler) -> Any:
    """On the scheduler, call a method of the `JobPlugin` `name`. Return None if it was removed."""
    plugin = dask_scheduler.plugins.get(name)
    return await getattr(plugin, method)(*args) if plugin else None


def list_admitted_workers(dask_scheduler: Scheduler) -> list[str]:
    """On the scheduler, return the workers that no job keeps paused."""
    jobs = [plugin for plugin in dask_scheduler.plugins.values() if isinstance(plugin, JobPlugin)]
    return sorted(set(dask_scheduler.workers).difference(*(job.unchecked_workers for job in jobs)))


class GpuResourcePlugin(WorkerPlugin):
    """Gives the GPU resource to dask-cuda's workers, including those that restart during a job."""

    is_active = False

    async def setup(self, worker: Worker) -> None:
        if needs_gpu_resource(worker):
            self.is_active = True
            await worker.set_resources(**{GPU: 1})

    async def teardown(self, worker: Worker) -> None:
        was_active, self.is_active = self.is_active, False
        if was_active and not _has_active_gpu_plugin(worker) and worker.status.name != "closing":
            await worker.set_resources(**{GPU: 0})


def needs_gpu_resource(dask_worker: Worker) -> bool:
    """Return whether this is a dask-cuda worker that was started without the GPU resource."""
    # dask-cuda sets its workers up through plugins of its own.
    packages = {type(plugin).__module__.split(".")[0] for plugin in dask_worker.plugins.values()}
    has_resource = dask_internals.count_gpu_slots(dask_worker) > 0
    return "dask_cuda" in packages and (not has_resource or _has_active_gpu_plugin(dask_worker))


def _has_active_gpu_plugin(worker: Worker) -> bool:
    plugins = worker.plugins.values()
    return any(isinstance(plugin, GpuResourcePlugin) and plugin.is_active for plugin in plugins)
