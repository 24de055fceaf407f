"""Dask's dashboard in a real browser, while a study runs."""

import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
from playwright.sync_api import sync_playwright

from tests.cluster.processes import wait_until
from tests.jobs.study.workspace import Workspace
from voxmill.cluster.clients import local_cluster

CHROMIUM_ARGUMENTS = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-quic",
]
# The names in the task stream and the progress panel, from the page's own data.
TASK_NAMES_SCRIPT = """() => Bokeh.documents
    .flatMap(document => [...document.all_models])
    .filter(model => model.data?.duration || model.data?.["show-name"])
    .flatMap(model => [...model.data.name])"""
# The progress panel truncates longer names.
MAX_NAME_LENGTH = 15
# Dask prefixes a name with these when that overhead takes several milliseconds.
DASK_PREFIXES = ("transfer-", "disk-", "deserialize-")


def test_task_names_of_all_kinds_are_shown_untruncated(workspace):
    if not (chromium := shutil.which("chromium")):
        pytest.skip("chromium is not on the PATH")
    seen = set()
    with local_cluster(2, device="cpu") as client, sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=CHROMIUM_ARGUMENTS)
        page = browser.new_page(viewport={"width": 1500, "height": 950})
        page.goto(client.dashboard_link)
        page.wait_for_function("window.Bokeh?.documents.length", timeout=120_000)

        def has_all_kinds():
            seen.update(page.evaluate(TASK_NAMES_SCRIPT))
            return {"ct", "audio", "force"} <= {name.split()[0] for name in seen}

        with ThreadPoolExecutor() as pool:
            running = pool.submit(Workspace(workspace.directory, client).run)
            wait_until(has_all_kinds)
            page.screenshot(path=workspace.directory / "dashboard.png")
            assert not running.result().failures
        seen.update(page.evaluate(TASK_NAMES_SCRIPT))
    assert [
        name for name in seen if len(name) > MAX_NAME_LENGTH and not name.startswith(DASK_PREFIXES)
    ] == []
