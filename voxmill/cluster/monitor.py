"""Detects workers that would stall a job: unresponsive ones, and those paused for memory."""

import logging
import threading
import time
from collections.abc import Iterator
from concurrent.futures import CancelledError
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from distributed import Client

log = logging.getLogger("voxmill")

_POLL_SECONDS = 2
_UNRESPONSIVE_SECONDS = 15
# A paused worker normally resumes within this time, once it has spilled its results to disk.
_PAUSED_SECONDS = 3
_RESUME_TIMEOUT_SECONDS = 10


class WorkerMonitor:
    """Polls the scheduler's view of the workers. All durations use this process's clock."""

    def __init__(self, client: "Client") -> None:
        self.unresponsive_workers: set[str] = set()
        self._client = client
        self._heartbeats: dict[str, tuple[float, float]] = {}
        """By address: the last heartbeat's time stamp, and when it was first seen here."""
        self._paused_since: dict[str, float] = {}
        self._scheduler_responds = True

    def poll(self) -> None:
        """Warn of unresponsive processes, and resume workers that are stalled by memory."""
        from voxmill.cluster.dask_internals import get_identity

        if self._client.status != "running":
            return
        try:
            identity = get_identity(self._client, _UNRESPONSIVE_SECONDS)
        except TimeoutError:
            if self._scheduler_responds:
                log.warning("The scheduler has not answered for %d s.", _UNRESPONSIVE_SECONDS)
            self._scheduler_responds = False
            return
        self._scheduler_responds = True
        self._check_heartbeats(identity["workers"])
        self._resume_stalled_workers(identity["workers"])

    def _check_heartbeats(self, workers: dict[str, Any]) -> None:
        now, heartbeats, unresponsive = time.monotonic(), {}, set()
        for address, worker in workers.items():
            last_seen, since = self._heartbeats.get(address, (None, now))
            since = since if last_seen == worker["last_seen"] else now
            heartbeats[address] = worker["last_seen"], since
            if now - since >= _UNRESPONSIVE_SECONDS:
                unresponsive.add(address)
        for address in sorted(unresponsive - self.unresponsive_workers):
            log.warning(
                "Worker %s has stopped answering (no heartbeat for %d s). Its tasks wait until it "
                "answers, or until the scheduler's worker-ttl expires and they are run again.",
                *(address, _UNRESPONSIVE_SECONDS),
            )
        for address in sorted(self.unresponsive_workers - unresponsive):
            log.warning("Worker %s %s.", address, "answers again" if address in workers else "left")
        self._heartbeats, self.unresponsive_workers = heartbeats, unresponsive

    def _resume_stalled_workers(self, workers: dict[str, Any]) -> None:
        now = time.monotonic()
        self._paused_since = {
            address: self._paused_since.get(address, now)
            for address, worker in workers.items()
            if worker["status"] == "paused" and address not in self.unresponsive_workers
        }
        stalled = [
            address
            for address, since in self._paused_since.items()
            if now - since >= _PAUSED_SECONDS
        ]
        if not stalled:
            return
        from voxmill.cluster.dask_internals import resume_in_isolation

        messages = self._client.run(
            resume_in_isolation,
            workers=stalled,
            on_error="ignore",
            callback_timeout=_RESUME_TIMEOUT_SECONDS,
        )
        for address in stalled:
            del self._paused_since[address]
            if message := messages.get(address):
                log.warning("Worker %s %s", address, message)


@contextmanager
def monitor_workers(client: "Client") -> Iterator[WorkerMonitor]:
    """Poll in a background thread. A job that ends within one interval pays nothing."""
    monitor, stopped = WorkerMonitor(client), threading.Event()

    def poll_until_stopped() -> None:
        while not stopped.wait(_POLL_SECONDS):
            # The job itself reports a lost scheduler.
            with suppress(OSError, CancelledError):
                monitor.poll()

    threading.Thread(target=poll_until_stopped, name="voxmill-monitor", daemon=True).start()
    try:
        yield monitor
    finally:
        stopped.set()
