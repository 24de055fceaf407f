import os
import signal
import uuid
from pathlib import Path

import dask
import pytest
from hypothesis import settings

from tests import seaweed
from tests.cluster.processes import create_certificates
from tests.credentials import get_tls_config
from voxmill.cluster.clients import local_cluster

# Before any worker starts, so that all inherit it.
os.environ.update(seaweed.ENVIRONMENT)
# A shell's background job ignores Ctrl-C, and so would the commands that the tests interrupt.
signal.signal(signal.SIGINT, signal.default_int_handler)

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def data():
    """The folder of real recordings and outside reference values."""
    if "VOXMILL_TEST_DATA" not in os.environ:
        pytest.skip("VOXMILL_TEST_DATA does not name the folder of real data")
    return Path(os.environ["VOXMILL_TEST_DATA"]).resolve()


@pytest.fixture(scope="session")
def s3_server(tmp_path_factory):
    with seaweed.run_server(tmp_path_factory.mktemp("seaweed")):
        yield


@pytest.fixture
def s3(s3_server):
    """The URL of an empty folder on a real S3 server, which every process of the tests knows."""
    return f"s3://{seaweed.BUCKET}/{uuid.uuid4().hex}"


@pytest.fixture(scope="session")
def certificates(tmp_path_factory):
    """A Dask configuration file with TLS credentials, made as deploy/ makes them."""
    return create_certificates(tmp_path_factory.mktemp("tls") / "cluster.yaml")


@pytest.fixture(scope="session")
def client():
    """Two worker processes."""
    with local_cluster(workers=2, device="cpu") as running:
        yield running


@pytest.fixture(scope="module")
def threaded_client():
    """One worker thread in this process, which sees `monkeypatch`."""
    with local_cluster(workers=1, processes=False, device="cpu") as running:
        yield running


@pytest.fixture
def record_calls(monkeypatch):
    """`record_calls(owner, name)` returns a list that gains the arguments of each call."""

    def patch_function(owner, name):
        calls, original = [], getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *a, **k: calls.append(a) or original(*a, **k))
        return calls

    return patch_function


@pytest.fixture(autouse=True)
def reset_log_capture(caplog):
    """A local cluster raises the level of every handler on Dask's logger, pytest's included."""
    caplog.handler.setLevel(0)


@pytest.fixture
def scheduler_address(client):
    """The shared cluster's address, with its credentials in Dask's configuration."""
    with dask.config.set(get_tls_config(client)):
        yield client.scheduler.address


@pytest.fixture
def options(client, tmp_path):
    """Runs a job on the shared cluster, with an empty store."""
    return {"client": client, "store": tmp_path / "store"}


def pytest_sessionfinish(session):
    """CI installs everything, so a skip there means that a check has silently stopped running."""
    reporter = session.config.pluginmanager.get_plugin("terminalreporter")
    if os.environ.get("CI") and reporter.stats.get("skipped"):
        reporter.write_line("\nSkipped tests are failures in CI.", red=True)
        session.exitstatus = pytest.ExitCode.TESTS_FAILED
