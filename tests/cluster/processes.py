"""A cluster of real `dask scheduler` and `dask worker` processes, with TLS, on loopback."""

import os
import shutil
import signal
import subprocess
import sys
import sysconfig
import time
from contextlib import suppress
from pathlib import Path

import yaml
from distributed import Client, Security

import voxmill
from tests.seaweed import find_free_ports
from voxmill.storage.filesystem import to_path

DEPLOY = Path(__file__).parents[2] / "deploy"
PACKAGE = Path(voxmill.__file__).parent
# One absolute path that is another directory for each process, as on machines that share no disk.
OWN_DISK = Path("/proc/self/cwd")


def create_certificates(file):
    subprocess.run([DEPLOY / "make-certificates.sh", file], check=True, capture_output=True)
    return file


def connect_with_tls(address, certificates):
    tls = yaml.safe_load(certificates.read_text())["distributed"]["comm"]["tls"]
    security = Security(
        require_encryption=True,
        tls_ca_file=tls["ca-file"],
        tls_client_cert=tls["client"]["cert"],
        tls_client_key=tls["client"]["key"],
    )
    return Client(address, security=security, timeout=60, set_as_default=False)


def copy_package(directory):
    ignored = shutil.ignore_patterns("__pycache__")
    return shutil.copytree(PACKAGE, directory / "voxmill", ignore=ignored)


def list_markers(*directories):
    return [path for root in directories for path in to_path(root).rglob(".voxmill-check-*")]


def wait_until(condition, timeout=120):
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, f"the condition was not met within {timeout} s"
        time.sleep(0.05)
    return result


class Processes:
    """Commands in the background, which end with all their children when the block does."""

    def __init__(self, directory):
        self.directory = directory
        self.started = []

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in self.started:
            self.kill(process)

    def start(self, command, cwd=None, **environment):
        directories = os.pathsep.join([sysconfig.get_path("scripts"), os.environ["PATH"]])
        defaults = {"PATH": directories, "PYTHONPATH": str(PACKAGE.parent)}
        with (self.directory / f"process-{len(self.started)}.log").open("w") as log:
            process = subprocess.Popen(
                command,
                cwd=cwd or self.directory,
                env=os.environ
                | defaults
                | {name: str(value) for name, value in environment.items()},
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        self.started.append(process)
        return process

    def kill(self, process):
        if process.returncode is None:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()


class Cluster(Processes):
    def __init__(self, directory, certificates):
        super().__init__(directory)
        self.certificates = certificates
        self.address = f"tls://127.0.0.1:{find_free_ports(1)[0]}"
        self.workers = {}
        # The disk of every worker that is not given one of its own.
        self.disk = directory / "disk"
        self.disk.mkdir()

    def start_scheduler(self):
        options = ["--host", self.address, "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
        self.start(["dask", "scheduler", *options], DASK_CONFIG=self.certificates)

    def start_worker(self, *extra_options, disk=None, import_path=None):
        """Return its address. With `import_path`, it imports voxmill from there or not at all."""
        port = find_free_ports(1)[0]
        # Without `site`, the libraries are there and the editable install of voxmill is not.
        python = [sys.executable, *(["-S"] if import_path else [])]
        directories = [import_path or PACKAGE.parent, sysconfig.get_path("purelib")]
        address = f"tls://127.0.0.1:{port}"
        options = f"--listen-address {address} --nthreads 1 --no-nanny --no-dashboard"
        options += " --dashboard-address 127.0.0.1:0"
        self.workers[address] = self.start(
            [*python, "-m", "dask", "worker", self.address, *options.split(), *extra_options],
            cwd=disk or self.disk,
            DASK_CONFIG=self.certificates,
            PYTHONPATH=os.pathsep.join(map(str, directories)),
            CUDA_VISIBLE_DEVICES="",
            OMP_NUM_THREADS=1,
            OPENBLAS_NUM_THREADS=1,
        )
        return address

    def get_statuses(self):
        workers = self.client.scheduler_info(n_workers=-1)["workers"]
        return {address: worker["status"] for address, worker in workers.items()}

    def wait_for_status(self, *workers, status="running"):
        wait_until(lambda: all(self.get_statuses().get(worker) == status for worker in workers))

    def kill_workers(self, *workers):
        for worker in workers:
            self.kill(self.workers.pop(worker))
        wait_until(lambda: not self.get_statuses().keys() & set(workers))
