import subprocess
import sys
from urllib.request import ProxyHandler, build_opener

import psutil

from voxmill.cluster.client import local_cluster


def list_listening_addresses():
    processes = [psutil.Process(), *psutil.Process().children(recursive=True)]
    return [
        socket.laddr.ip
        for process in processes
        for socket in process.net_connections()
        if socket.status == "LISTEN"
    ]


def test_local_clusters_listen_on_loopback_only(client):
    with local_cluster(processes=False):
        addresses = list_listening_addresses()
    assert len(addresses) > 6
    assert set(addresses) == {"127.0.0.1"}


def test_a_local_cluster_fits_the_memory_limit(monkeypatch):
    monkeypatch.setattr("dask.system.CPU_COUNT", 64)
    monkeypatch.setattr("distributed.system.MEMORY_LIMIT", 3 << 30)
    with local_cluster(processes=False, device="cpu") as client:
        (worker,) = client.scheduler_info()["workers"].values()
    assert (worker["nthreads"], worker["memory_limit"]) == (3, 3 << 30)


def test_the_dashboard_serves_its_page(client):
    assert b"bokeh" in build_opener(ProxyHandler({})).open(client.dashboard_link).read().lower()


def test_a_cluster_loads_no_dashboard_until_it_is_visited():
    code = """
import sys
from urllib.request import ProxyHandler, build_opener
from voxmill.cluster.clients import local_cluster
with local_cluster(1, preload=["wave", "a.module.that.is.missing"], device="cpu") as client:
    modules = client.submit(eval, "list(__import__('sys').modules)").result()
    assert "wave" in modules and not {"bokeh.models", "cupy"} & {*modules, *sys.modules}
    page = build_opener(ProxyHandler({})).open(client.dashboard_link.removesuffix("status"))
    assert page.url == client.dashboard_link and b"bokeh" in page.read().lower()
"""
    subprocess.run([sys.executable, "-c", code], check=True)
