import pytest

from tests.cluster.processes import Cluster, Processes, connect_with_tls, wait_until

LOOPBACK_OPTIONS = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]


@pytest.fixture(scope="module")
def shared_cluster(tmp_path_factory, certificates):
    with Cluster(tmp_path_factory.mktemp("cluster"), certificates) as cluster:
        cluster.start_scheduler()
        cluster.initial_workers = sorted(cluster.start_worker() for _ in range(2))
        with connect_with_tls(cluster.address, certificates) as cluster.client:
            cluster.wait_for_status(*cluster.initial_workers)
            yield cluster


@pytest.fixture
def cluster(shared_cluster):
    """A TLS cluster of two fit workers. Those that a test adds are killed after it."""
    yield shared_cluster
    shared_cluster.kill_workers(*shared_cluster.workers.keys() - shared_cluster.initial_workers)


class PlainCluster(Processes):
    """A scheduler without TLS, whose address is in `scheduler_file`."""

    def start_scheduler(self):
        self.scheduler_file = file = self.directory / "scheduler.json"
        command = ["dask", "scheduler", "--port", "0", "--scheduler-file", file]
        self.scheduler = self.start([*command, *LOOPBACK_OPTIONS])
        wait_until(lambda: file.exists() and file.read_text().endswith("}"))

    def start_worker(self, *options):
        command = ["dask", "worker", "--scheduler-file", self.scheduler_file, "--nthreads", "1"]
        return self.start([*command, *LOOPBACK_OPTIONS, *options])


@pytest.fixture
def empty_cluster(tmp_path):
    with PlainCluster(tmp_path) as cluster:
        cluster.start_scheduler()
        yield cluster
