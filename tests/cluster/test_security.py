"""What another user of the machine can do with a local cluster."""

import asyncio
import shutil
import stat
import uuid
from pathlib import Path
from urllib.error import HTTPError
from urllib.request import ProxyHandler, build_opener

import pytest
from distributed.comm import connect
from distributed.dashboard.scheduler import applications
from playwright.sync_api import sync_playwright

from tests.cluster.processes import Processes, connect_with_tls, create_certificates, wait_until
from tests.seaweed import find_free_ports
from voxmill import force
from voxmill.cluster.credentials import create_credentials
from voxmill.cluster.dashboard import PAGES
from voxmill.errors import NothingDoneError

PRIVATE_NAME = "patient-jane-doe"
OFFLINE_FLAGS = ["--disable-background-networking", "--disable-component-update", "--disable-quic"]


def test_only_the_clusters_own_credentials_are_accepted(client):
    async def request_identity(address, **connection_args):
        comm = await connect(address, timeout=2, **connection_args)
        await comm.write({"op": "identity", "reply": True})
        response = await comm.read()
        await comm.close()
        return response

    scheduler = client.cluster.scheduler
    workers = list(scheduler.workers.values())
    # It trusts the cluster's certificate, so only the server can be the one that refuses.
    other_credentials = create_credentials()
    other_credentials.tls_ca_file = client.security.tls_ca_file
    for address in (scheduler.address, workers[0].address, workers[0].nanny):
        assert asyncio.run(request_identity(address, **client.connection_args))["type"]
        with pytest.raises(OSError):
            asyncio.run(request_identity(address.replace("tls://", "tcp://")))
        with pytest.raises(OSError):
            asyncio.run(
                request_identity(address, **other_credentials.get_connection_args("client"))
            )


def test_scratch_directory_is_private(client):
    for worker in client.cluster.scheduler.workers.values():
        assert stat.S_IMODE(Path(worker.local_directory).parents[1].stat().st_mode) == 0o700


def test_local_cluster_starts_when_dask_config_requires_tls(tmp_path):
    certificates = create_certificates(tmp_path / "cluster.yaml")
    force.simulate(tmp_path / "data", 1)
    with Processes(tmp_path) as processes:
        command = ["voxmill", "force", "features", "data", "--out", "out", "--workers", "1"]
        process = processes.start(command, DASK_CONFIG=certificates)
        assert process.wait(240) == 0, (tmp_path / "process-0.log").read_text()


@pytest.fixture
def failed_task(client, options, tmp_path):
    """The scheduler holds an exception, and a worker has logged one, that name a case."""
    (tmp_path / f"{PRIVATE_NAME}.csv").write_text("not a recording")
    with pytest.raises(NothingDoneError):
        force.features(tmp_path / f"{PRIVATE_NAME}.csv", tmp_path / "out", **options)
    future = client.submit(int, PRIVATE_NAME, key=("fail", uuid.uuid4().hex))
    assert PRIVATE_NAME in str(future.exception())
    return future


def test_dashboard_has_no_page_of_exceptions_logs_or_directories(client, failed_task):
    opener, root = build_opener(ProxyHandler({})), client.dashboard_link.removesuffix("/status")
    for path in (
        *({page.strip("/") for page in applications} - set(PAGES)),
        "eventstream",
        "info/main/exceptions.html",
        "info/main/logs.html",
        "json/identity.json",
    ):
        with pytest.raises(HTTPError, match="404"):
            opener.open(f"{root}/{path}")


def test_deployed_cluster_serves_the_same_pages(tmp_path):
    certificates, ports = create_certificates(tmp_path / "cluster.yaml"), find_free_ports(2)
    opener, root = build_opener(ProxyHandler({})), f"http://127.0.0.1:{ports[1]}"
    command = f"dask scheduler --host tls://127.0.0.1:{ports[0]} --dashboard-address {root[7:]}"
    with Processes(tmp_path) as processes:
        processes.start(command.split(), DASK_CONFIG=certificates)
        wait_until(lambda: "Scheduler at" in (tmp_path / "process-0.log").read_text())
        with connect_with_tls(f"tls://127.0.0.1:{ports[0]}", certificates):
            assert b"bokeh" in opener.open(f"{root}/status").read().lower()
            for path in ("exceptions", "info/main/logs.html", "json/identity.json"):
                with pytest.raises(HTTPError, match="404"):
                    opener.open(f"{root}/{path}")


def test_dashboard_pages_show_no_path_or_case_name(client, failed_task, tmp_path):
    if not (chromium := shutil.which("chromium")):
        pytest.skip("chromium is not on the PATH")
    scratch = next(iter(client.cluster.scheduler.workers.values())).local_directory
    frames = []
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=chromium, args=OFFLINE_FLAGS).new_page()
        page.on("websocket", lambda socket: socket.on("framereceived", frames.append))
        for name in PAGES:
            page.goto(client.dashboard_link.replace("status", name))
            page.wait_for_function("window.Bokeh?.documents.length", timeout=120_000)
            page.wait_for_timeout(1000)
            frames.append(page.content())
    received = "".join(map(str, frames))
    assert '"fail"' in received
    assert not [text for text in (PRIVATE_NAME, str(tmp_path), scratch) if text in received]
