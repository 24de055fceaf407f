"""Which device a job gets, and what it says when it cannot have a GPU."""

import json
import logging
import os
import subprocess
import sys
import time
from types import SimpleNamespace

import dask
import pytest
from distributed import Worker, WorkerPlugin, get_worker

from tests.credentials import get_tls_config
from voxmill.cli.main import main
from voxmill.cluster import devices
from voxmill.cluster.clients import local_cluster
from voxmill.cluster.devices import NoGpuError, list_local_gpus
from voxmill.errors import FatalError
from voxmill.jobs import gpu_tasks, gpu_workers
from voxmill.jobs.ct.phantom_files import write_phantom
from voxmill.jobs.gpu_workers import verify_gpu
from voxmill.jobs.runner import open_runner
from voxmill.kernels import self_check
from voxmill.kernels.cascade import voxel_stage


@pytest.fixture
def driver(monkeypatch):
    """Makes NVIDIA's driver show some GPUs."""

    def set_gpus(count, visible=None):
        def write_count(pointer):
            pointer.contents.value = count
            return 0

        fake = SimpleNamespace(cuInit=lambda _: 0 if count else 100, cuDeviceGetCount=write_count)
        monkeypatch.setattr(devices, "_load_driver", lambda: fake)
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
        if visible is not None:
            monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)

    pytest.importorskip("cupy", reason="CuPy is not installed")
    return set_gpus


@pytest.fixture
def small_cluster():
    with (
        local_cluster(workers=1, processes=False, device="cpu") as client,
        dask.config.set(get_tls_config(client)),
    ):
        yield client


def add_worker(client, name, **options):
    spec, count = client.cluster.new_spec, len(client.nthreads())
    client.cluster.worker_spec[name] = {"cls": Worker, "options": spec["options"] | options}
    client.cluster.scale(count + 1)
    client.wait_for_workers(count + 1, timeout=30)


def get_worker_name(_device, _index):
    time.sleep(0.005)
    return get_worker().name


def run_tasks(runner, count=12, **options):
    planner = runner.planner
    tasks = [planner.create_kernel_task("x", get_worker_name, i, **options) for i in range(count)]
    return runner.run(planner.compute_all(tasks))


def test_visible_gpus_keep_the_names_that_the_user_gave(driver):
    driver(3)
    assert (list_local_gpus("auto"), list_local_gpus("cpu")) == (["0", "1", "2"], [])
    # The driver stops at the first name that it does not know.
    driver(2, "GPU-8f3a, 5,-1,0")
    assert list_local_gpus("gpu") == ["GPU-8f3a", "5"]
    driver(0, "")
    assert list_local_gpus("auto") == []
    with pytest.raises(NoGpuError, match=r"status 100.*CUDA_VISIBLE_DEVICES is ''"):
        list_local_gpus("gpu")


def test_each_gpu_gets_a_process_beside_the_cpu_workers(driver):
    def owned(dask_worker):
        resources = dask_worker.state.total_resources
        return os.environ.get("CUDA_VISIBLE_DEVICES"), resources, dask_worker.state.nthreads

    driver(2, "3,1")
    with local_cluster(workers=1) as client:
        actual = [item for item in client.run(owned).values() if item[1]]
        assert len(client.nthreads()) == 3
    assert sorted(actual) == [("1", {"GPU": 4}, 4), ("3", {"GPU": 4}, 4)]


def test_gpu_with_none_ends_with_status_2_before_a_cluster_starts(driver, monkeypatch, capsys):
    driver(0)
    monkeypatch.setattr("distributed.LocalCluster", None)
    assert main(["ct", "features", "x.nii", "--out", "x", "--device", "gpu"]) == 2
    assert capsys.readouterr().err.startswith("voxmill: cannot run on a GPU: NVIDIA's driver shows")


def test_a_cluster_without_gpus_refuses_gpu_and_runs_auto(small_cluster, tmp_path, capsys):
    cluster_arguments = [
        "--scheduler",
        small_cluster.scheduler.address,
        "--store",
        str(tmp_path / "store"),
    ]
    assert (
        main(["ct", "features", "x.nii", "--out", "x", "--device", "gpu", *cluster_arguments]) == 2
    )
    assert "no worker has one" in capsys.readouterr().err
    with open_runner(small_cluster, tmp_path / "store") as runner:
        assert runner.planner.device == "cpu"


def test_a_worker_that_only_claims_a_gpu_is_found_out(small_cluster, tmp_path):
    command = ["-m", "dask", "worker", small_cluster.scheduler.address, "--resources", "GPU=1"]
    command += ["--host", "127.0.0.1", "--no-nanny", "--no-dashboard", "--nthreads", "1"]
    command += ["--dashboard-address", "127.0.0.1:0"]
    environment = os.environ | {
        "CUDA_VISIBLE_DEVICES": "",
        "DASK_CONFIG": str(tmp_path / "dask.json"),
    }
    (tmp_path / "dask.json").write_text(json.dumps(dask.config.config))
    with subprocess.Popen([sys.executable, *command], env=environment) as worker:
        try:
            small_cluster.wait_for_workers(2, timeout=60)
            with (
                pytest.raises(NoGpuError, match=r"worker tls://.*: (CUDA\w+Error|CuPy is not)"),
                open_runner(small_cluster, tmp_path, "gpu"),
            ):
                pass
            with open_runner(small_cluster, tmp_path) as runner:
                assert runner.planner.device == "cpu"
        finally:
            worker.kill()


def test_tasks_land_only_on_workers_with_the_resource(agree, small_cluster, tmp_path):
    add_worker(small_cluster, "first", resources={"GPU": 1})
    with open_runner(small_cluster, tmp_path) as runner:
        assert set(run_tasks(runner)) == {"first"}
    add_worker(small_cluster, "second", resources={"GPU": 1})
    with open_runner(small_cluster, tmp_path) as runner:
        assert set(run_tasks(runner)) == {"first", "second"}
        # Without `near`, two tasks go to the two idle workers.
        assert len(set(run_tasks(runner, 2))) == 2
        assert len(set(run_tasks(runner, 2, near="scan"))) == 1


@pytest.fixture
def unverified(stand_in, tmp_path, monkeypatch):
    """A stand-in GPU that has to pass the self-check."""
    monkeypatch.setattr(gpu_workers, "verify_gpu", verify_gpu)
    monkeypatch.setattr(gpu_workers, "_self_check_errors", {})
    monkeypatch.setenv("CUPY_CACHE_DIR", str(tmp_path / "cache"))


def test_a_gpu_that_miscomputes_is_not_used(
    unverified, small_cluster, host_cuda, tmp_path, monkeypatch, caplog
):
    def load_faulty(kernel):
        def launch(grid, block, args):
            host_cuda.load(kernel)(grid, block, args)
            if kernel is voxel_stage._apply_votes:
                args[-1].memory *= 0.98

        return launch

    monkeypatch.setattr("voxmill.kernels.backends.cupy_backend._load_cached", load_faulty)
    monkeypatch.setattr(logging.getLogger("voxmill"), "propagate", True)
    add_worker(small_cluster, "faulty", resources={"GPU": 1})
    # A new worker raises the level of pytest's handler.
    caplog.set_level(logging.WARNING, "voxmill")
    with open_runner(small_cluster, tmp_path) as runner:
        assert runner.planner.device == "cpu"
    assert "failed the self-check" in caplog.text
    with (
        pytest.raises(NoGpuError, match="probabilities before the second voxel stage"),
        open_runner(small_cluster, tmp_path, "gpu"),
    ):
        pass


def test_a_worker_that_is_lost_in_the_self_check_counts_as_faulty(
    stand_in, small_cluster, tmp_path, monkeypatch
):
    def lose_connection(_):
        raise OSError("connection closed")

    monkeypatch.setattr(gpu_workers, "_inspect_gpu", lose_connection)
    add_worker(small_cluster, "lost", resources={"GPU": 1})
    with (
        pytest.raises(NoGpuError, match="died in the self-check"),
        open_runner(small_cluster, tmp_path, "gpu"),
    ):
        pass


def test_a_fault_that_disables_the_gpu_ends_the_job():
    def access_illegal_address(_device):
        raise type("CUDARuntimeError", (RuntimeError,), {"status": 700})("cudaErrorIllegalAddress")

    with pytest.raises(FatalError, match=r"IllegalAddress.*--device cpu"):
        gpu_tasks.call_on_gpu(access_illegal_address)


def test_the_self_check_runs_once_for_each_gpu_driver_and_version(unverified, monkeypatch):
    checks = []
    monkeypatch.setattr(self_check, "find_gpu_mismatch", lambda: checks.append(None))

    def count_checks_in_new_process():
        gpu_workers._self_check_errors.clear()
        assert verify_gpu() is None
        return len(checks)

    assert [count_checks_in_new_process() for _ in range(2)] == [1, 1]
    runtime = sys.modules["cupy"].cuda.runtime
    runtime.driverGetVersion = lambda: 13010
    assert count_checks_in_new_process() == 2
    runtime.getDeviceProperties = lambda _: {"name": b"stand-in", "uuid": b"1"}
    assert count_checks_in_new_process() == 3
    monkeypatch.setattr(gpu_workers, "get_versions", lambda: {"voxmill": "other"})
    assert [count_checks_in_new_process() for _ in range(2)] == [4, 4]


def test_dask_cudas_workers_are_given_the_resource(agree, small_cluster, tmp_path):
    plugin_type = type("CPUAffinity", (WorkerPlugin,), {"__module__": "dask_cuda.plugins"})
    add_worker(small_cluster, "early", plugins=[plugin_type()])
    with open_runner(small_cluster, tmp_path, "gpu") as runner:
        assert set(run_tasks(runner)) == {"early"}
        add_worker(small_cluster, "restarted", plugins=[plugin_type()])
        assert set(run_tasks(runner, 30)) == {"early", "restarted"}


def test_without_cupy_jobs_run_on_the_cpu_and_gpu_names_the_extra(tmp_path):
    write_phantom(tmp_path, 0)
    script = """if True:
        import sys
        sys.modules["cupy"] = None  # Any import of it now fails.
        from voxmill import ct
        from voxmill.cli.main import main
        assert ct.features("imagesTr", "out", ["histogram"], ct.Slic(15)).device == "cpu"
        sys.exit(main(["ct", "features", "imagesTr", "--out", "out", "--device", "gpu"]))
    """
    ended = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True)
    assert ended.returncode == 2, ended.stderr
    assert b"pip install '.[cuda13]'" in ended.stderr
