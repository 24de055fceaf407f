"""All that uses the internals of `distributed`, which is why its version has an upper bound.

Most of it is crash isolation. When a worker dies, Dask suspects every task that it held, runs them
again side by side, and fails them all after a few more deaths. So a suspect runs in a subprocess
instead. If that dies, the task fails with an ordinary error, and no other worker is lost.
"""

import math
import multiprocessing
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import BrokenExecutor
from contextlib import contextmanager
from typing import Any

import psutil
from distributed import Client, Scheduler, Status, Worker, get_worker
from tornado.ioloop import IOLoop
from tornado.web import RedirectHandler

from voxmill.cluster.devices import GPU
from voxmill.errors import CrashError

_SUSPECT = "voxmill-suspect"
_ISOLATION = "voxmill-isolation"
_IDLE_SECONDS = 10
_MEMORY_POLL_SECONDS = 0.1

_thread_state = threading.local()
_daemon_lock = threading.Lock()
_saved_daemon_flags: list[bool] = []


def get_identity(client: Client, timeout: float) -> dict[str, Any]:
    """Return what `client.scheduler_info` does, which has no timeout."""
    scheduler: Any = client.scheduler
    return dict(client.sync(scheduler.identity, n_workers=-1, callback_timeout=timeout))


def change_worker_status(scheduler: Scheduler, worker: str, old: str, new: str) -> bool:
    """If the scheduler sees `worker` in status `old`, set `new` there. Return whether it did."""
    state = scheduler.workers.get(worker)
    if state is None or state.status.name != old:
        return False
    scheduler.handle_worker_status_change(new, worker, stimulus_id="voxmill-admission")
    return True


def resend_status(dask_worker: Worker) -> None:
    """Correct the scheduler's view, in case the worker paused itself before it was admitted."""
    dask_worker.status = dask_worker.status


async def run_on_workers(scheduler: Scheduler, function: bytes, workers: list[str]) -> None:
    """Call the pickled `function` on `workers` without a client, and ignore errors."""
    message = {"op": "run", "function": function}
    await scheduler.broadcast(msg=message, workers=workers, on_error="ignore")


async def remove_worker_plugin(scheduler: Scheduler, name: str) -> None:
    """Unregister the worker plugin `name` without a client, if it is registered."""
    if name in scheduler.worker_plugins:
        await scheduler.unregister_worker_plugin(None, name)


def count_gpu_slots(dask_worker: Worker) -> int:
    """Return how many GPU tasks the worker runs at once."""
    return int(dask_worker.state.total_resources.get(GPU, 0))


class LazyDashboard:
    """Serves `pages` from the first request on, since importing Bokeh outlasts a small job."""

    def __init__(self, scheduler: Scheduler, pages: Sequence[str]) -> None:
        self._scheduler, self._pages = scheduler, pages
        scheduler.http_application.applications.append(self)

    def find_handler(self, request: Any, **options: Any) -> Any:
        from distributed.dashboard.core import BokehApplication
        from distributed.dashboard.scheduler import applications

        site = self._scheduler.http_application
        dashboard = BokehApplication(
            {f"/{page}": applications[f"/{page}"] for page in self._pages},
            self._scheduler,
            prefix="",
            template_variables={"pages": self._pages, "plots": []},
        )
        # A new list, because the caller is iterating over the old one.
        site.applications = [dashboard if app is self else app for app in site.applications]
        dashboard.initialize(IOLoop.current())
        dashboard.add_handlers(".*", [("/", RedirectHandler, {"url": "/status"})])
        dashboard.start()
        return site.find_handler(request, **options)


def remove_dashboard(scheduler: Scheduler) -> bool:
    """Stop serving Dask's own dashboard, and return whether there was one."""
    site, applications = scheduler.http_application, scheduler.http_application.applications
    site.applications = [app for app in applications if not hasattr(app, "app_paths")]
    return bool(site.applications != applications)


def mark_if_suspect(scheduler: Scheduler, key: Any) -> None:
    """Tell workers what only the scheduler knows: that a worker died while it held this task."""
    if (task := scheduler.tasks.get(key)) and task.suspicious:
        task.annotations = {**(task.annotations or {}), _SUSPECT: True}


def call_isolating_crashes[T](name: str, function: Callable[..., T], *args: Any) -> T:
    """Call `function` as the body of this thread's task, in a subprocess if that is a suspect."""
    worker = get_worker()
    if isolation := worker.extensions.get(_ISOLATION):
        with isolation.lock:
            isolation.was_used = True
            return _run_in_subprocess(isolation, worker, name, function, args)
    task = worker.state.tasks.get(worker.get_current_task())
    if task and task.annotations and task.annotations.get(_SUSPECT):
        return _run_in_subprocess(_thread_state, worker, name, function, args)
    return function(*args)


class _Isolation:
    """While it is an extension of a worker, tasks there run one at a time in a subprocess."""

    def __init__(self, worker: Worker) -> None:
        self.lock, self.was_used = threading.Lock(), False
        self._worker, self._manager = worker, worker.memory_manager
        self._pause_fraction = self._manager.memory_pause_fraction
        self._manager.memory_pause_fraction = False
        worker.extensions[_ISOLATION] = self
        worker.status = Status.running
        worker.loop.call_later(_IDLE_SECONDS, self._end_if_idle)

    def _end_if_idle(self) -> None:
        if self.was_used or self.lock.locked():
            self.was_used = False
            self._worker.loop.call_later(_IDLE_SECONDS, self._end_if_idle)
        else:
            del self._worker.extensions[_ISOLATION]
            self._manager.memory_pause_fraction = self._pause_fraction


def resume_in_isolation(dask_worker: Worker) -> str | None:
    """Resume a worker that is paused for memory although idle, and return a message if so.

    Nothing would ever lower its memory use. In a subprocess each task either succeeds, or fails
    on reaching the memory limit.
    """
    limit = dask_worker.memory_manager.memory_limit
    if dask_worker.status != Status.paused or dask_worker.state.executing or not limit:
        return None
    _Isolation(dask_worker)
    return (
        f"was paused, using {_format_bytes(dask_worker.monitor.get_process_memory())} of its "
        f"{_format_bytes(limit)} while idle. Its tasks now run one at a time in a subprocess."
    )


@contextmanager
def _allow_child_processes() -> Iterator[None]:
    """A nanny's worker is a daemon, which may have no children. The last thread restores that."""
    process = multiprocessing.current_process()
    with _daemon_lock:
        _saved_daemon_flags.append(process.daemon)
        process.daemon = False
    try:
        yield
    finally:
        with _daemon_lock:
            process.daemon = _saved_daemon_flags.pop()


@_allow_child_processes()
def _run_in_subprocess[T](
    owner: Any, worker: Worker, name: str, function: Callable[..., T], args: tuple[Any, ...]
) -> T:
    """`owner.pool` keeps the subprocess between tasks, until it has been idle for a while."""
    from loky import ProcessPoolExecutor

    if not hasattr(owner, "pool"):
        owner.pool = ProcessPoolExecutor(1, timeout=_IDLE_SECONDS)
    limit = worker.memory_manager.memory_limit
    try:
        child = psutil.Process(owner.pool.submit(os.getpid).result())
        future, ended = owner.pool.submit(function, *args), threading.Event()
        future.add_done_callback(lambda _: ended.set())
        # The nanny monitors only the worker's own memory.
        while not ended.wait(_MEMORY_POLL_SECONDS):
            if limit and (resident_bytes := _get_resident_bytes(child)) > limit:
                child.kill()
                ended.wait()
                del owner.pool
                raise CrashError(
                    f"the step '{name}' needs at least {_format_bytes(resident_bytes)} of memory, "
                    f"and a worker's limit is {_format_bytes(limit)}: give each worker more"
                )
        result: T = future.result()
    except BrokenExecutor:
        del owner.pool
        raise CrashError(f"the step '{name}' crashes the process that runs it") from None
    return result


def _format_bytes(count: int) -> str:
    return f"{math.ceil(count / 1e6):,} MB"


def _get_resident_bytes(process: psutil.Process) -> int:
    try:
        return int(process.memory_info().rss)
    except psutil.NoSuchProcess:
        return 0
