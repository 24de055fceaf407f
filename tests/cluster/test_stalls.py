"""Workers that are paused, stopped or absent never stall a command silently."""

import os
import re
import signal

import dask
import psutil
import pytest
from distributed import Client, LocalCluster

from tests.cluster.processes import wait_until
from voxmill import force, study
from voxmill.cli.main import main
from voxmill.cluster.client import local_cluster
from voxmill.cluster.connection import Connection
from voxmill.errors import CrashError, InputError
from voxmill.jobs.failures import catch_failure
from voxmill.jobs.file_access import run_task
from voxmill.jobs.runner import open_runner


def test_task_over_the_limit_of_a_paused_worker_fails_alone(empty_cluster, tmp_path, caplog):
    def fill_memory(dask_worker):
        resident_bytes = psutil.Process().memory_info().rss
        dask_worker.ballast = b"x" * (int(0.85 * 600e6) - resident_bytes)

    def allocate(megabytes):
        import time

        data = b"x" * (megabytes * 10**6)
        time.sleep(1)
        return len(data)

    empty_cluster.start_worker("--memory-limit", "600MB")
    with (
        Client(scheduler_file=empty_cluster.scheduler_file, set_as_default=False) as client,
        open_runner(client, tmp_path / "store", "cpu") as runner,
    ):
        client.run(fill_memory)
        wait_until(lambda: not client.sync(client.scheduler.ncores_running))

        def plan_size(size):
            return catch_failure(str(size), runner.planner.call("allocate", allocate, size))

        large, small = runner.run(runner.planner.fork("sizes", [700, 1], plan_size))
        assert re.search(r"needs at least \d+ MB .* limit is 600 MB", large.message)
        assert small == 10**6
        wait_until(lambda: not client.sync(client.scheduler.ncores_running))
    assert "was paused, using" in caplog.text


def test_task_that_ends_every_worker_names_the_memory_limit():
    with (
        dask.config.set({"distributed.scheduler.allowed-failures": 0}),
        local_cluster(1, device="cpu") as client,
        pytest.raises(CrashError, match=r"^the step 'exit' ended 1 workers.* [\d,]+ MB"),
    ):
        run_task(Connection(client), "exit", os._exit, 1)


def test_stopped_worker_is_reported_and_the_job_resumes(empty_cluster, tmp_path):
    worker = empty_cluster.start_worker("--no-nanny")
    with Client(scheduler_file=empty_cluster.scheduler_file, set_as_default=False) as client:
        client.wait_for_workers(1, timeout=120)
        (address,) = client.nthreads()
    force.simulate(tmp_path / "data", 1)
    worker.send_signal(signal.SIGSTOP)
    command = empty_cluster.start(
        [
            "voxmill",
            "force",
            "features",
            "data",
            "--out",
            "out",
            "--scheduler",
            empty_cluster.scheduler_file,
        ]
    )
    log = tmp_path / "process-2.log"
    wait_until(lambda: f"Worker {address} has stopped answering" in log.read_text())
    worker.send_signal(signal.SIGCONT)
    assert command.wait(240) == 0, log.read_text()


@pytest.mark.parametrize("flag", ["--scheduler", "--scheduler-file"])
def test_status_needs_no_worker(empty_cluster, options, tmp_path, flag, capsys):
    out = tmp_path / "out"
    force.features(force.simulate(tmp_path / "data", 1), out, status=("job", out), **options)
    assert main(["status", str(out), flag, str(empty_cluster.scheduler_file)]) == 0
    assert capsys.readouterr().out.startswith("Done.")


def test_adaptive_cluster_starts_a_worker_if_only_workers_can_answer(tmp_path):
    settings = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "protocol": "tcp://"}
    with (
        LocalCluster(n_workers=0, processes=False, **settings) as cluster,
        Client(cluster, set_as_default=False) as client,
    ):
        cluster.adapt(minimum=0, maximum=1, interval="100ms", wait_count=100)
        with pytest.raises(InputError, match="has no status file"):
            study.status(tmp_path, client)
        assert client.nthreads()


@pytest.mark.parametrize(("content", "cause"), [(None, "No such file"), ("[]", "not JSON with")])
def test_invalid_scheduler_file_is_refused(tmp_path, capsys, content, cause):
    path = tmp_path / "scheduler.json"
    if content:
        path.write_text(content)
    assert main(["status", str(tmp_path), "--scheduler", str(path)]) == 2
    assert re.search(rf"scheduler\.json: .*{cause}", capsys.readouterr().err)
