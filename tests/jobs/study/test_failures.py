"""After any process fails, the outputs equal those of a clean run. All use real processes."""

import os
import shutil
import signal
import time

import psutil
import pytest

from tests.cluster.processes import wait_until
from tests.seaweed import find_free_ports
from voxmill import study
from voxmill.cli.main import main
from voxmill.errors import InputError
from voxmill.storage.outputs.ownership import record_output

LAST_SCAN = "phantom_03_0000.nii.gz"
# Opened for the last scan's label map, when all else of that case is in the store.
LAST_MAP = "-phantom_03.nii.gz"


def assert_resumes_like_reference(workspace, reference):
    assert not workspace.run().failures
    assert workspace.read_outputs() == reference.read_outputs()
    assert workspace.read_metrics() == reference.read_metrics()
    assert study.status(workspace.out).is_complete


def test_killed_worker_is_retried(workspace, reference):
    process = workspace.start_command(fault=f"kill once:{LAST_MAP}")
    assert process.wait(240) == 0, workspace.read_log(process)
    assert workspace.marker.exists()
    assert workspace.read_outputs() == reference.read_outputs()


def test_killed_client_resumes(workspace, reference, capsys):
    process = workspace.start_command(fault=f"stall:{LAST_MAP}")
    wait_until(workspace.marker.exists)
    with pytest.raises(InputError, match=f"process {process.pid} .* is writing here"):
        workspace.run()
    children = psutil.Process(process.pid).children(recursive=True)
    process.kill()
    process.wait()
    wait_until(lambda: not any(map(_is_alive, children)))
    assert main(["status", str(workspace.out)]) == 1
    assert f"Killed: process {process.pid}" in capsys.readouterr().out

    assert_resumes_like_reference(workspace, reference)
    hit_count, total_count = workspace.get_job_statuses()["organs"].stored["organ-maps"]
    assert hit_count >= 1 and total_count == 4
    assert workspace.get_job_statuses()["organs"].stored["scans"] == [4, 4]


def _is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def test_ctrl_c(workspace, reference):
    workspace.out.mkdir()
    shutil.copy(reference.out / "report.html", workspace.out)
    record_output(workspace.out / "report.html")
    process = workspace.start_command(fault=f"stall:{LAST_MAP}")
    wait_until(workspace.marker.exists)
    # As a terminal does, to every process of the job, and then as a wrapper passes it on.
    os.killpg(process.pid, signal.SIGINT)
    time.sleep(0.02)
    process.send_signal(signal.SIGINT)
    assert process.wait(120) == 130
    assert not (workspace.out / "report.html").exists()
    assert "Traceback" not in workspace.read_log(process)
    assert (
        study.status(workspace.out).state
        == workspace.get_job_statuses()["organs"].state
        == "interrupted"
    )
    assert_resumes_like_reference(workspace, reference)


def start_cluster(workspace, fault=None):
    address = f"tcp://127.0.0.1:{find_free_ports(1)[0]}"
    local = ["--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
    scheduler = workspace.start(["dask", "scheduler", "--host", address, *local])
    worker = ["dask", "worker", address, "--host", "127.0.0.1", "--nthreads", "2", "--no-nanny"]
    workspace.start(
        [*worker, *local],
        OMP_NUM_THREADS=1,
        OPENBLAS_NUM_THREADS=1,
        **workspace.get_fault_environment(fault),
    )
    return scheduler, address


def test_lost_scheduler_is_reported_and_resumes(workspace, reference):
    scheduler, address = start_cluster(workspace, fault=f"stall:{LAST_MAP}")
    process = workspace.start_command("--scheduler", address)
    wait_until(workspace.marker.exists)
    workspace.kill(scheduler)
    assert process.wait(120) == 2
    assert "voxmill: the scheduler was lost" in workspace.read_log(process)
    assert "Traceback" not in workspace.read_log(process)
    assert "the scheduler was lost" in study.status(workspace.out).error
    assert_resumes_like_reference(workspace, reference)


def test_detached_study_outlives_client_and_can_be_stopped(workspace, reference, capsys):
    _, address = start_cluster(workspace, fault=f"stall once:{LAST_MAP}")
    client = workspace.start_command("--scheduler", address, "--detach")
    assert client.wait(120) == 0, workspace.read_log(client)
    wait_until(workspace.marker.exists)
    assert main(["status", str(workspace.out)]) == 0
    assert capsys.readouterr().out.startswith("Running, with 1 worker")
    cluster_arguments = ["--scheduler", address, "--store", str(workspace.store)]
    assert main(["stop", str(workspace.out), *cluster_arguments]) == 0
    assert study.status(workspace.out).state == "interrupted"

    assert (
        main(
            [
                "run",
                str(workspace.study),
                "--out",
                str(workspace.out),
                "--detach",
                *cluster_arguments,
            ]
        )
        == 0
    )
    assert main(["status", str(workspace.out), "--follow", *cluster_arguments]) == 0
    assert workspace.read_outputs() == reference.read_outputs()


def test_full_disk_is_reported_and_resumes(workspace, reference):
    """The store is a real file system of 1 MB, which only that run's processes see."""
    workspace.store.mkdir()
    script = 'mount -t tmpfs -o size=1m none store && "$@"; s=$?; cp -r store kept; exit $s'
    process = workspace.start_command(
        wrapper=["unshare", "--map-root-user", "--mount", "sh", "-c", script, "-"]
    )
    assert process.wait(240) == 2, workspace.read_log(process)
    assert f"voxmill: {workspace.store}: the disk is full" in workspace.read_log(process)
    assert "the disk is full" in study.status(workspace.out).error
    shutil.copytree(workspace.directory / "kept", workspace.store, dirs_exist_ok=True)
    assert_resumes_like_reference(workspace, reference)


def test_deleted_and_corrupt_chunks(workspace, reference):
    workspace.run()
    shutil.rmtree(workspace.out)
    next(workspace.store.glob("scans/*/*.zarr/0/c.*")).unlink()
    for pattern in ["organ-maps/*/*/0/c.*", "force-features/*/*/0/c.*", "audio-features/*/*.npz"]:
        chunk = next(workspace.store.glob(pattern))
        content = bytearray(chunk.read_bytes())
        content[len(content) // 2] ^= 1
        chunk.write_bytes(content)
    assert_resumes_like_reference(workspace, reference)


def test_changed_input_reruns_only_its_job(stable_workspace, reference):
    workspace, scans = stable_workspace, stable_workspace.directory / "data/phantoms/imagesTr"
    workspace.run()
    shutil.copy2(scans / "phantom_00_0000.nii.gz", scans / LAST_SCAN)
    workspace.run()
    states = {name: job.state for name, job in workspace.get_job_statuses().items()}
    assert states == {**dict.fromkeys(states, "unchanged"), "organs": "done"}
    assert (
        workspace.read_outputs()["organs/phantom_03.nii.gz"]
        == reference.read_outputs()["organs/phantom_00.nii.gz"]
    )


def test_two_runs_on_one_store(workspace, reference):
    first = workspace.out
    process = workspace.start_command("--workers", 1)
    wait_until((first / ".voxmill").exists)
    workspace.out = workspace.directory / "other"
    assert_resumes_like_reference(workspace, reference)
    assert process.wait(240) == 0, workspace.read_log(process)
    workspace.out = first
    assert workspace.read_outputs() == reference.read_outputs()


def test_cases_that_always_crash_their_worker_are_isolated(workspace, reference):
    data = workspace.directory / "data"
    shutil.copy(data / "phantoms/imagesTr" / LAST_SCAN, data / "phantoms/imagesTr/poison.nii.gz")
    shutil.copy(next(data.glob("sessions/**/*.wav")), data / "sessions/poison.wav")
    process = workspace.start_command(fault="crash:/poison.")
    assert process.wait(400) == 1, workspace.read_log(process)
    failures = {
        name: job.failures for name, job in workspace.get_job_statuses().items() if job.failures
    }
    assert {name: list(cases) for name, cases in failures.items()} == {
        "organs": ["poison"],
        "sounds": ["poison"],
    }
    assert "crashes the process" in failures["organs"]["poison"]
    assert workspace.read_outputs() == reference.read_outputs()
