"""What one client and one scheduler cost for each scan, and how many threads they keep busy.

This is a simulation. `ct.predict`, its plans, the executor, the scheduler, the workers and TLS are
real, with the settings in deploy/. Each scan's tasks sleep for the time that they took on one real
scan. All processes share this machine's cores. Neither a shared file system nor the
workers' memory limits are simulated.
"""

import argparse
import pickle
import shutil
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory, mkdtemp
from unittest import mock

import numpy as np
import psutil

from benchmarks.scans import write_scan
from benchmarks.simulated_workers import (
    HEADER_TASK,
    PREDICTION_TASK,
    Recording,
    start_replay,
    take_intervals,
)
from benchmarks.timing import get_data_directory, report_result
from tests.cluster.processes import Cluster, connect_with_tls, create_certificates
from voxmill import ct
from voxmill.cluster import dask_internals
from voxmill.cluster.client import local_cluster

_THREADS_PER_WORKER = 16
_MAX_WORKERS_PER_PROCESS = 32
_SCANS_PER_THREAD = 8
_TARGET_PERCENT = 90


def record_scan(scan: Path, model: Path, directory: Path) -> Recording:
    """Predict `scan` on one thread, after a first run that compiles and loads the kernels."""
    with local_cluster(1, processes=False, device="cpu") as client:
        for _ in range(2):
            recording, root = Recording(), Path(mkdtemp(dir=directory))
            with mock.patch.object(dask_internals, "call_isolating_crashes", recording.record_task):
                ct.predict(scan, model, root / "out", client=client, store=root / "store")
    return recording


def add_workers(cluster: Cluster, thread_count: int) -> None:
    """Grow the cluster to `thread_count` threads."""
    worker_count = thread_count // _THREADS_PER_WORKER
    while (actual := len(cluster.client.nthreads())) < worker_count:
        count = min(worker_count - actual, _MAX_WORKERS_PER_PROCESS)
        arguments = map(str, (cluster.address, count, _THREADS_PER_WORKER))
        command = [sys.executable, "-m", "benchmarks.simulated_workers", *arguments]
        cluster.start(command, DASK_CONFIG=cluster.certificates)
        cluster.client.wait_for_workers(actual + count, timeout=300)


def compute_utilisation(intervals: np.ndarray, start: float, end: float) -> float:
    """Return the mean number of busy threads between `start` and `end`."""
    return float(np.diff(intervals.clip(start, end)).sum() / (end - start))


def simulate_job(cluster: Cluster, recording: Recording, model: Path, thread_count: int) -> float:
    """Print one job's figures, and return the percentage of busy threads in its steady state."""
    root, scan_count = Path(mkdtemp(dir=cluster.directory)), _SCANS_PER_THREAD * thread_count
    (root / "scans").mkdir()
    for index in range(scan_count):
        (root / "scans" / f"{index:06}.nii.gz").write_bytes(b"simulated")
    client, scheduler = cluster.client, psutil.Process(cluster.started[0].pid)
    client.run(start_replay, pickle.dumps(recording))

    def read_counters() -> np.ndarray:
        task_count = client.run_on_scheduler(lambda dask_scheduler: dask_scheduler.n_tasks)
        return np.array([time.process_time(), sum(scheduler.cpu_times()[:2]), task_count])

    counters, start = read_counters(), time.time()
    outcome = ct.predict(root / "scans", model, root / "out", client=client, store=root / "store")
    end = time.time()
    client_seconds, scheduler_seconds, task_count = (read_counters() - counters) / scan_count
    assert not outcome.failures, outcome.failures
    intervals = np.array([pair for part in client.run(take_intervals).values() for pair in part])
    assert len(intervals) == 2 * scan_count
    shutil.rmtree(root)

    # From the end of the first scan to the start of the last, so without ramp-up and tail.
    is_prediction = np.diff(intervals)[:, 0] > recording.seconds[HEADER_TASK] + 1e-3
    steady_state = intervals[is_prediction, 1].min(), intervals[:, 0].max()
    percent = 100 * compute_utilisation(intervals, *steady_state) / thread_count
    job_percent = 100 * compute_utilisation(intervals, start, end) / thread_count
    print(f"  {thread_count} threads, {scan_count:,} scans")
    report_result("    threads busy in the steady state", percent, "%", minimum=_TARGET_PERCENT)
    report_result("    threads busy over the whole command", job_percent, "%")
    report_result("    Dask tasks", task_count, "per scan", maximum=3)
    report_result("    client's processor time", 1000 * client_seconds, "ms per scan")
    report_result("    scheduler's processor time", 1000 * scheduler_seconds, "ms per scan")
    report_result(
        "    both", 1000 * (client_seconds + scheduler_seconds), "ms per scan", maximum=10
    )
    return percent


def find_saturation(
    recording: Recording, model: Path, directory: Path, thread_counts: list[int]
) -> None:
    """Simulate growing clusters, until one's threads are less than 90% busy."""
    directory = Path(mkdtemp(dir=directory))
    with Cluster(directory, create_certificates(directory / "cluster.yaml")) as cluster:
        cluster.start_scheduler()
        with connect_with_tls(cluster.address, cluster.certificates) as cluster.client:
            for thread_count in thread_counts:
                add_workers(cluster, thread_count)
                percent = simulate_job(cluster, recording, model, thread_count)
                if percent < _TARGET_PERCENT:
                    report_result("  saturates at", thread_count * percent / 100, "busy threads")
                    return
    print(f"  not saturated at {thread_counts[-1]} threads")


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", type=Path, help="by default, one is trained on head-neck")
    parser.add_argument("--scans", nargs="+", choices=["chest", "head"], default=["chest", "head"])
    parser.add_argument(
        "--threads", nargs="+", type=int, help=f"ascending multiples of {_THREADS_PER_WORKER}"
    )
    options = parser.parse_args(arguments or [])
    heads = get_data_directory() / "ct/head-neck"
    with TemporaryDirectory() as name:
        directory = Path(name)
        model = options.model.absolute() if options.model else directory / "model"
        if not options.model:
            ct.train(heads, model, store=directory / "store")
        for title in options.scans:
            if title == "chest":
                scan, thread_counts = write_scan(directory / "chest.nii.gz"), [512, 1024, 2048]
            else:
                scan, thread_counts = min(heads.glob("imagesTr/*")), [64, 128, 256, 512, 1024]
            recording = record_scan(scan, model, directory)
            print(f"Simulation of ct predict on copies of a {title}")
            seconds = recording.seconds[HEADER_TASK] + recording.seconds[PREDICTION_TASK]
            report_result("  one real scan", seconds, "core-s")
            report_result("  tasks of a real command on one scan", len(recording.task_names), "")
            find_saturation(recording, model, directory, options.threads or thread_counts)


if __name__ == "__main__":
    main(sys.argv[1:])
