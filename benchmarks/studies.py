"""Scaling with workers, running a finished study again, 10,000 inputs, and what a task costs."""

import os
import shutil
import subprocess
import sys
import threading
import time
import warnings
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from importlib import import_module
from pathlib import Path
from tempfile import TemporaryDirectory, mkdtemp

import numpy as np
import psutil
from distributed import Client

from benchmarks.timing import get_data_directory, report_result
from tests.seaweed import find_free_ports
from voxmill import audio, force, study
from voxmill.cli.kinds import get_preload
from voxmill.errors import InputError, StoppedError
from voxmill.kernels.backends import dispatch
from voxmill.storage.ct.geometry import Grid
from voxmill.storage.ct.images.nifti import write_nifti

INPUT_COUNT = 10_000
JOBS = {
    "CT features": 'command = "ct features"\ninputs = "{ct}/head-neck-partial/images"',
    "CT training": 'command = "ct train"\ndatasets = "{ct}/head-neck-partial"',
    "CT prediction": 'command = "ct predict"\ninputs = "{ct}/head-neck/imagesTr"\n'
    'model = "../organs.model"',
    "audio": 'command = "audio evaluate"\ndatasets = "sessions"\nfolds = 4',
    "a sweep": 'command = "force sweep"\ndatasets = "removals"\nrecipe = "auto"\n'
    "over.tare_s = [0.0, 0.05, 0.1]",
}
PRELOAD = [module for kind in ("ct", "audio", "force") for module in get_preload(kind, "train")]
MONITOR_SECONDS = 12


@contextmanager
def start_cluster(workers: int) -> Iterator[tuple[Client, psutil.Process]]:
    """Start real `dask` processes, so that the scheduler's time and memory are its own."""
    address = f"tcp://127.0.0.1:{find_free_ports(1)[0]}"
    no_dashboard = ["--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
    worker = [
        "worker",
        address,
        "--host",
        "127.0.0.1",
        "--nthreads",
        "1",
        "--no-nanny",
        *no_dashboard,
    ]
    no_output = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    environment = os.environ | {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
    with ExitStack() as stack:
        processes = []
        for arguments in [["scheduler", "--host", address, *no_dashboard], *[worker] * workers]:
            processes.append(
                psutil.Popen(
                    [sys.executable, "-m", "dask", *arguments], env=environment, **no_output
                )
            )
            stack.callback(processes[-1].kill)
        client = stack.enter_context(Client(address, timeout=60, set_as_default=False))
        client.wait_for_workers(workers)
        client.run(_warm_up)
        yield client, processes[0]


def _warm_up() -> None:
    for module in [*PRELOAD, "matplotlib.figure", "matplotlib.backends.backend_agg"]:
        import_module(module)
    for kernel in dispatch.CPU_KERNELS:
        kernel.cpu_function  # noqa: B018


def write_study(directory: Path, jobs: dict[str, str]) -> Path:
    text = "".join(f'[jobs."{name}"]\n{job}\n' for name, job in jobs.items())
    path = Path(mkdtemp(dir=directory)) / "study.toml"
    for data in ("sessions", "removals", "many"):
        text = text.replace(f'= "{data}', f'= "../{data}')
    path.write_text(text.format(ct=get_data_directory() / "ct"))
    return path


def time_study(client: Client, path: Path) -> float:
    start = time.perf_counter()
    outcome = study.run(path, path.with_name("out"), client=client, store=path.with_name("store"))
    assert not outcome.failures, outcome.failures
    return time.perf_counter() - start


def measure_scaling(directory: Path) -> None:
    """Time each job on warm workers and an empty store."""
    seconds = {}
    for workers in (1, 2):
        with start_cluster(workers) as (client, scheduler):
            for name, job in JOBS.items():
                path = write_study(directory, {name: job})
                before = read_costs(client, scheduler)
                seconds[name, workers] = time_study(client, path)
                if name == "CT training":
                    shutil.copy(path.with_name("out") / name / "model", directory / "organs.model")
                if workers == 2:
                    report_result(f"{name}: one worker", seconds[name, 1], "s")
                    speedup = seconds[name, 1] / seconds[name, 2]
                    report_result("  two workers", speedup, "x as fast", minimum=1.8)
                    show_task_costs(path, read_costs(client, scheduler) - before)
            if workers == 2:
                combined_study = write_study(directory, JOBS)
                first_seconds = time_study(client, combined_study)
                rerun_seconds = min(time_study(client, combined_study) for _ in range(3))
                report_result("A study of all three kinds, two workers", first_seconds, "s")
                report_result(
                    "  running it again",
                    100 * rerun_seconds / first_seconds,
                    "% of that",
                    maximum=5,
                )


def read_costs(client: Client, scheduler: psutil.Process) -> np.ndarray:
    """Return the CPU seconds of the client, the scheduler and the workers, and the bytes sent."""
    workers = sum(client.run(time.process_time).values())
    sent = client.run(lambda dask_worker: dask_worker.transfer_outgoing_bytes_total)
    cpu_seconds = [time.process_time(), sum(scheduler.cpu_times()[:2]), workers]
    return np.array(
        [*cpu_seconds, client.run_on_scheduler(_count_socket_bytes), sum(sent.values())]
    )


def _count_socket_bytes() -> int:
    """Return the kernel's byte count for this process's open sockets."""
    listing = subprocess.run(["ss", "-tinpH"], capture_output=True, text=True, check=True).stdout
    own_sockets = [
        entry
        for entry in listing.replace("\n\t", " ").splitlines()
        if f"pid={os.getpid()}," in entry
    ]
    fields = [word.partition(":") for entry in own_sockets for word in entry.split()]
    return sum(int(count) for name, _, count in fields if name in ("bytes_acked", "bytes_received"))


def show_task_costs(path: Path, cost: np.ndarray) -> None:
    (job,) = study.status(path.with_name("out")).jobs
    tasks = sum(done for done, _ in job.tasks.values())
    client_s, scheduler_s, worker_s, scheduler_bytes, peer_bytes = cost
    report_result(f"  each of {tasks:,} tasks: its worker", 1e3 * worker_s / tasks, "ms")
    report_result("    the scheduler", 1e3 * scheduler_s / tasks, "ms")
    report_result("    the client", 1e3 * client_s / tasks, "ms")
    report_result("    through the scheduler", scheduler_bytes / tasks / 1e3, "kB")
    report_result("    between workers", peer_bytes / tasks / 1e3, "kB")
    report_result(
        "  worker threads that the busier of the two can keep busy",
        worker_s / max(client_s, scheduler_s),
        "",
    )


def measure_many_inputs(directory: Path) -> None:
    """Each job is stopped early, since the scheduler's state is steady within seconds."""
    sources = {
        "force": sorted((directory / "removals").glob("synthetic_???.csv")),
        "audio": sorted((get_data_directory() / "audio/digits").glob("*.wav")),
    }
    for kind in ("force", "audio", "ct"):
        (directory / "many" / kind).mkdir(parents=True)
        for index in range(INPUT_COUNT):
            target = directory / "many" / kind / str(index)
            if kind == "ct":
                scan = np.full((16, 16, 16), -1000, np.int16)
                scan[2:-2, 2:-2, 2:-2] = np.random.default_rng(index).integers(0, 80, (12, 12, 12))
                write_nifti(
                    target.with_suffix(".nii"),
                    Grid(scan.shape, np.diag([4, 4, 4, 1])),
                    np.int16,
                    [scan],
                )
            else:
                source = sources[kind][index % len(sources[kind])]
                target.with_suffix(source.suffix).symlink_to(source)
        path = write_study(
            directory, {kind: f'command = "{kind} features"\ninputs = "many/{kind}"'}
        )
        with start_cluster(2) as (client, scheduler), warnings.catch_warnings():
            warnings.filterwarnings("error", "Sending large graph")
            monitor_study(client, scheduler, path, kind)


def monitor_study(client: Client, scheduler: psutil.Process, path: Path, kind: str) -> None:
    out, start, idle_rss_bytes = (
        path.with_name("out"),
        time.perf_counter(),
        scheduler.memory_info().rss,
    )
    first_seconds, max_task_count, max_rss_bytes, has_ended = np.nan, 0, 0, threading.Event()
    with ThreadPoolExecutor() as pool:
        running = pool.submit(time_study, client, path)
        running.add_done_callback(lambda _: has_ended.set())
        while not has_ended.wait(0.25):
            task_count = client.run_on_scheduler(lambda dask_scheduler: len(dask_scheduler.tasks))
            max_task_count, max_rss_bytes = (
                max(max_task_count, task_count),
                max(max_rss_bytes, scheduler.memory_info().rss),
            )
            with suppress(InputError):
                (job,) = study.status(out).jobs
                if np.isnan(first_seconds) and any(done for done, _ in job.cases.values()):
                    first_seconds = time.perf_counter() - start
            if time.perf_counter() - start > MONITOR_SECONDS:
                study.stop(out)
        with suppress(StoppedError):
            running.result()
    # A job may end before its status is next written.
    first_seconds = np.fmin(first_seconds, time.perf_counter() - start)
    report_result(
        f"{kind} features of {INPUT_COUNT:,} inputs: `status` shows progress after",
        first_seconds,
        "s",
        maximum=10,
    )
    report_result("  most tasks on the scheduler", max_task_count, "")
    report_result(
        "  growth of the scheduler's memory",
        (max_rss_bytes - idle_rss_bytes) / 1e6,
        "MB",
        maximum=200,
    )


def main(parts: Sequence[str] = ()) -> None:
    with TemporaryDirectory() as name:
        directory = Path(name)
        force.simulate(directory / "removals", 110)
        audio.simulate(directory / "sessions", 16, 8, 45, store=directory / "store")
        for part in (measure_scaling, measure_many_inputs):
            if not parts or part.__name__.removeprefix("measure_") in parts:
                part(directory)


if __name__ == "__main__":
    main(sys.argv[1:])
