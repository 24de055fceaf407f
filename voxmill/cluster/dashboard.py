"""The dashboard, which every user of the machine can open.

It serves only pages that show task names and resource use. Dask's other pages show exceptions,
logs, call stacks and directories, and therefore paths and case names.
"""

from distributed import Scheduler

from voxmill.cluster.dask_internals import LazyDashboard, remove_dashboard

HTTP_SETTINGS = {
    "distributed.scheduler.http.routes": ["distributed.http.health", "distributed.http.statics"],
    "distributed.worker.http.routes": ["distributed.http.health"],
}
# Not "groups": its layout fails on cycles among task names, which steps that share a name create.
PAGES = ("status", "workers", "tasks", "system", "graph")


def dask_setup(scheduler: Scheduler) -> None:
    """Replace a scheduler's full dashboard. Dask calls this when the module is a preload."""
    if remove_dashboard(scheduler):
        LazyDashboard(scheduler, PAGES)
