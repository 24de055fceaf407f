"""A client's view of its cluster: the workers, and calls that bypass the task queue."""

import asyncio
import math
import random
import time
import uuid
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, Any, cast

from voxmill.cluster.monitor import WorkerMonitor, monitor_workers
from voxmill.cluster.versions import find_mismatch, get_scheduler_versions
from voxmill.errors import ClusterLostError, VoxmillError

if TYPE_CHECKING:
    from distributed import Client

_REFRESH_SECONDS = 2.0
_CALL_TIMEOUT_SECONDS = 10
_CLOSE_TIMEOUT_SECONDS = 5


class Connection:
    """Wraps `client`, and changes nothing on its cluster. Any thread may use it."""

    def __init__(self, client: "Client", monitor: WorkerMonitor | None = None) -> None:
        self.client, self.monitor = client, monitor
        self.plugin_name = f"voxmill-{uuid.uuid4().hex}"
        """The name of the plugins that `open_connection` removes at its end."""
        self._stop_cause: Exception | None = None
        self.gpu_workers: set[str] = set()
        self._is_lost = False
        self._scheduler_id = ""
        self._workers: dict[str, dict[str, Any]] = {}
        self._thread_count, self._memory_bytes, self._refreshed_at = 0, 0.0, -math.inf

    @property
    def is_local(self) -> bool:
        """Whether the workers share this process's software and file system."""
        from distributed import LocalCluster

        return isinstance(self.client.cluster, LocalCluster)

    @property
    def is_lost(self) -> bool:
        """Whether the scheduler has gone. One that comes back knows nothing of this job's tasks."""
        self._is_lost = self._is_lost or self.client.status != "running"
        return self._is_lost

    @property
    def thread_count(self) -> int:
        """How many tasks the cluster runs at once. It follows workers that join and leave."""
        self.get_workers()
        return max(1, self._thread_count)

    @property
    def memory_bytes(self) -> float:
        """The sum of the workers' memory limits."""
        self.get_workers()
        return self._memory_bytes

    @property
    def unresponsive_workers(self) -> set[str]:
        return self.monitor.unresponsive_workers if self.monitor else set()

    def stop(self, cause: Exception) -> None:
        """Make the running job raise `cause`."""
        self._stop_cause = self._stop_cause or cause

    def require_running(self) -> None:
        """Raise the cause if the job was stopped or the scheduler was lost."""
        if self._stop_cause or self.is_lost:
            raise self._stop_cause or ClusterLostError() from None

    @contextmanager
    def translate_errors(self) -> Iterator[None]:
        """Raise what ended the job, in place of whatever error that caused."""
        try:
            yield
        except (Exception, CancelledError):
            self.require_running()
            raise

    def get_workers(self) -> dict[str, dict[str, Any]]:
        """Return Dask's description of each worker by address, at most two seconds old."""
        if time.monotonic() - self._refreshed_at >= _REFRESH_SECONDS and not self.is_lost:
            with suppress(OSError):
                self._update_workers(self.client.scheduler_info(-1))
            self._refreshed_at = time.monotonic()
        return {} if self._is_lost else self._workers

    def _update_workers(self, identity: dict[str, Any] | None) -> None:
        if not identity:
            return
        self._scheduler_id = self._scheduler_id or identity["id"]
        self._is_lost = self._is_lost or identity["id"] != self._scheduler_id
        self._workers = workers = identity["workers"]
        self._thread_count = sum(worker["nthreads"] for worker in workers.values())
        self._memory_bytes = sum(worker["memory_limit"] or math.inf for worker in workers.values())

    def run_on_any_worker[T](self, function: Callable[..., T], *args: Any) -> T:
        """Make a brief call at once, whereas a task would wait for a free thread."""
        self._refreshed_at = -math.inf
        workers = self.get_workers()
        if self.is_lost:
            raise ClusterLostError
        if not workers:
            raise VoxmillError("the cluster has no workers")
        # A paused worker may have been refused because it cannot access the files.
        candidates = {key for key, info in workers.items() if info["status"] == "running"}
        candidates = candidates or set(workers)
        worker = random.choice(list(candidates - self.unresponsive_workers or candidates))
        try:
            responses = self.client.run(
                _run_in_thread,
                function,
                *args,
                workers=[worker],
                callback_timeout=_CALL_TIMEOUT_SECONDS,
            )
        except OSError as error:
            raise VoxmillError(f"worker {worker} does not respond: {error!r}") from None
        return cast(T, responses[worker])

    def call_plugin(self, method: str, *args: Any, **options: Any) -> Any:
        """Call a method of this job's `JobPlugin`. Return None if that has been removed."""
        from voxmill.cluster.plugins import call_plugin

        return self.client.run_on_scheduler(call_plugin, self.plugin_name, method, *args, **options)


class SchedulerMismatchError(VoxmillError):
    """The scheduler's software differs from the client's."""


@contextmanager
def open_connection(client: "Client") -> Iterator[Connection]:
    """Yield a connection for one job or study, with monitoring and crash isolation."""
    from voxmill.cluster.plugins import JobPlugin

    connection = Connection(client)
    if not connection.is_local and (cause := find_mismatch(get_scheduler_versions(client))):
        raise SchedulerMismatchError(f"the scheduler {cause}")
    try:
        client.register_plugin(JobPlugin(connection.plugin_name, client.id))
        with monitor_workers(client) as connection.monitor:
            yield connection
    finally:
        # Otherwise the plugin removes itself when the client disconnects.
        if client.status == "running":
            with suppress(OSError):
                connection.call_plugin("remove", callback_timeout=_CLOSE_TIMEOUT_SECONDS)


async def _run_in_thread[T](function: Callable[..., T], *args: Any) -> T:
    return await asyncio.to_thread(function, *args)
