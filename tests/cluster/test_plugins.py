"""A job leaves a shared cluster as it found it."""

import sys
from contextlib import ExitStack

import pytest
from distributed import WorkerPlugin

from tests.cluster.processes import OWN_DISK, list_markers, wait_until
from voxmill import force
from voxmill.cluster.connection import open_connection
from voxmill.jobs.gpu_workers import get_gpu_reports
from voxmill.jobs.worker_checks import check_workers

STORE = OWN_DISK / "store"


def get_cluster_state(client):
    def get_scheduler_state(dask_scheduler):
        handlers = {**dask_scheduler.handlers, **dask_scheduler.stream_handlers}
        return (
            sorted([*dask_scheduler.plugins, *dask_scheduler.worker_plugins]),
            {name: id(handler) for name, handler in handlers.items()},
            list(dask_scheduler.tasks),
            {address: worker.status.name for address, worker in dask_scheduler.workers.items()},
        )

    def get_worker_state(dask_worker):
        return (
            sorted([*dask_worker.plugins, *dask_worker.extensions, *dask_worker.handlers]),
            {name: count for name, count in dask_worker.state.total_resources.items() if count},
            dask_worker.memory_manager.memory_pause_fraction,
            len(dask_worker.data),
        )

    return client.run_on_scheduler(get_scheduler_state), client.run(get_worker_state)


@pytest.fixture
def imitate_dask_cuda(cluster):
    plugin = type("CPUAffinity", (WorkerPlugin,), {"__module__": "dask_cuda.plugins"})
    cluster.client.register_plugin(plugin(), name="affinity")
    yield
    cluster.client.unregister_worker_plugin("affinity")


def count_gpu_resources(client):
    workers = client.scheduler_info(-1)["workers"].values()
    return sum(worker["resources"].get("GPU", 0) for worker in workers)


def test_finished_job_leaves_nothing_behind(cluster, tmp_path):
    client, dataset = cluster.client, force.simulate(tmp_path / "data", 2)
    expected, interval = get_cluster_state(client), client.scheduler_comm.interval
    force.features(dataset, tmp_path / "out", client=client, store=tmp_path / "store")
    wait_until(lambda: get_cluster_state(client) == expected, timeout=30)
    assert client.scheduler_comm.interval == interval and not list_markers(tmp_path)


@pytest.mark.usefixtures("imitate_dask_cuda")
def test_killed_client_leaves_nothing_behind(cluster, tmp_path):
    script = f"""
import time
from voxmill.cluster.client import connect_to_cluster
from voxmill.cluster.connection import open_connection
from voxmill.jobs.file_access import run_task
from voxmill.jobs.gpu_workers import get_gpu_reports
from voxmill.jobs.worker_checks import check_workers
with connect_to_cluster({cluster.address!r}) as client, open_connection(client) as connection:
    check_workers(connection, {str(STORE)!r})
    get_gpu_reports(connection)
    while True:
        run_task(connection, "sleep", time.sleep, 0.2)
"""
    client = cluster.client
    expected = get_cluster_state(client)
    job = cluster.start([sys.executable, "-c", script], DASK_CONFIG=cluster.certificates)
    wait_until(lambda: any(client.processing().values()))
    unfit_worker = cluster.start_worker(disk=tmp_path)
    cluster.wait_for_status(unfit_worker, status="paused")
    assert list_markers(cluster.disk) and count_gpu_resources(client) == 3
    cluster.kill(job)
    cluster.wait_for_status(unfit_worker)
    cluster.kill_workers(unfit_worker)
    wait_until(lambda: get_cluster_state(client) == expected, timeout=30)
    assert not list_markers(cluster.disk) and count_gpu_resources(client) == 0


@pytest.mark.usefixtures("imitate_dask_cuda")
@pytest.mark.parametrize("first_to_end", [0, 1])
def test_overlapping_jobs_keep_their_own_state(cluster, tmp_path, first_to_end):
    client = cluster.client
    expected = get_cluster_state(client)
    with ExitStack() as first, ExitStack() as second:
        for job in (first, second):
            connection = job.enter_context(open_connection(client))
            check_workers(connection, STORE)
            get_gpu_reports(connection)
        unfit_worker, fit_worker = cluster.start_worker(disk=tmp_path), cluster.start_worker()
        cluster.wait_for_status(unfit_worker, status="paused")
        cluster.wait_for_status(fit_worker)
        [first, second][first_to_end].close()
        assert cluster.get_statuses()[unfit_worker] == "paused"
        assert len(list_markers(cluster.disk)) == 1 and count_gpu_resources(client) == 4
    assert cluster.get_statuses()[unfit_worker] == "running"
    cluster.kill_workers(unfit_worker, fit_worker)
    assert get_cluster_state(client) == expected and not list_markers(cluster.disk)
