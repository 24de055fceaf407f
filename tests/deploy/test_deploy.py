"""The files in deploy/, checked by their own tools, with their commands run as plain processes.

There is no Docker engine, Kubernetes or Slurm here. Hosts become loopback and ports free ones.
"""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path
from urllib.error import HTTPError
from urllib.request import ProxyHandler, build_opener

import jsonschema
import psutil
import pytest
import yaml
from tornado.iostream import SSLIOStream

from tests.cluster.processes import DEPLOY, Processes, connect_with_tls, wait_until
from tests.seaweed import find_free_ports
from voxmill.cluster.client import _WORKER_ENVIRONMENT
from voxmill.jobs.doctor import doctor

# `make test` unpacks the operator's package here, for its schemas alone.
SCHEMAS = Path(sys.prefix) / "operator/dask_kubernetes/operator/deployment/helm"
SCHEMAS /= "dask-kubernetes-operator/crds"


@pytest.fixture
def processes(tmp_path):
    with Processes(tmp_path) as started:
        yield started


@pytest.fixture
def ports():
    return dict(zip(("8786", "8787", "8788"), map(str, find_free_ports(3)), strict=True))


def move_to_loopback(command, ports):
    def replace_address(word):
        word = re.sub(r"0\.0\.0\.0|(?<=//)(voxmill-)?scheduler", "127.0.0.1", word)
        return re.sub("878[678]", lambda port: ports[port[0]], word)

    return [
        replace_address(word).replace("$(DASK_WORKER_NAME)", str(id(command))) for word in command
    ]


def check_cluster(port, certificates, workers, gpu_count, store):
    """It takes TLS, has these workers, and runs a task with the libraries on one thread."""

    def get_close_name():
        return SSLIOStream.close_fd.__name__

    with connect_with_tls(f"tls://127.0.0.1:{port}", certificates) as client:
        client.wait_for_workers(workers, timeout=120)
        diagnosis = doctor(client=client, store=store, device="cpu")
        assert diagnosis.healthy and not diagnosis.notes
        assert [worker.address[:6] for worker in diagnosis.workers] == ["tls://"] * workers
        worker_infos = client.scheduler_info(n_workers=-1)["workers"].values()
        assert sum(worker["resources"].get("GPU", 0) for worker in worker_infos) == gpu_count
        actual = client.gather(client.map(os.getenv, list(_WORKER_ENVIRONMENT)))
        assert actual == list(_WORKER_ENVIRONMENT.values())
        assert client.run_on_scheduler(get_close_name) == "close_and_clear_errors"
        assert set(client.run(get_close_name).values()) == {"close_and_clear_errors"}
        # As a driver on the scheduler's machine would connect.
        assert client.run_on_scheduler(
            lambda dask_scheduler: bool(dask_scheduler.security.tls_client_cert)
        )


def is_http_private(command):
    return command[command.index("--dashboard-address") + 1].startswith("127.0.0.1:")


def test_the_certificates_are_private_and_never_replaced(certificates):
    before = certificates.read_bytes()
    second_run = subprocess.run(
        [DEPLOY / "make-certificates.sh", certificates], capture_output=True
    )
    assert second_run.returncode == 2 and certificates.read_bytes() == before
    assert certificates.stat().st_mode & 0o777 == 0o600


def test_compose(processes, ports, certificates, tmp_path):
    if not shutil.which("docker-compose"):
        pytest.skip("docker-compose is not on the PATH")
    environment = {"VOXMILL_DATA": tmp_path, "VOXMILL_USER": "7:7", "DASK_CONFIG": certificates}
    output = subprocess.check_output(
        [
            "docker-compose",
            "-f",
            DEPLOY / "compose.yaml",
            "--profile=gpu",
            "config",
            "--format=json",
        ],
        env={**os.environ, **environment, "VOXMILL_WORKERS": "1"},
    )
    services = json.loads(output)["services"]
    assert {
        port["host_ip"] for service in services.values() for port in service.get("ports", [])
    } == {"127.0.0.1"}
    stages = re.findall(r"^FROM .* AS (\w+)", (DEPLOY / "Dockerfile").read_text(), re.MULTILINE)
    for name, service in services.items():
        assert service["build"]["target"] in stages
        assert service["environment"]["DASK_CONFIG"] == service["secrets"][0]["target"]
        assert name == "scheduler" or is_http_private(service["command"])
        processes.start(move_to_loopback(service["command"], ports), DASK_CONFIG=certificates)
    check_cluster(ports["8786"], certificates, workers=2, gpu_count=1, store=tmp_path)


def test_a_scheduler_that_lacks_its_certificates_does_not_start(processes, ports, tmp_path):
    services = yaml.safe_load((DEPLOY / "compose.yaml").read_text())["services"]
    command = move_to_loopback(services["scheduler"]["command"].split(), ports)
    assert processes.start([*command, "--no-dashboard"], DASK_CONFIG=tmp_path).wait(60) != 0
    assert "TLS" in (tmp_path / "process-0.log").read_text()


def read_kubernetes_items():
    items = yaml.safe_load((DEPLOY / "kubernetes.yaml").read_text())["items"]
    return {item["kind"]: item for item in items}


@pytest.mark.parametrize("kind", ["DaskCluster", "DaskWorkerGroup"])
def test_kubernetes_objects_fit_the_operators_schemas(kind):
    if not SCHEMAS.exists():
        pytest.skip("the operator's schemas have not been unpacked")
    definition = yaml.load((SCHEMAS / f"{kind.lower()}.yaml").read_text(), yaml.CSafeLoader)
    schema = definition["spec"]["versions"][0]["schema"]["openAPIV3Schema"]["properties"]["spec"]
    jsonschema.validate(read_kubernetes_items()[kind]["spec"], forbid_unknown_fields(schema))


def forbid_unknown_fields(schema):
    """Kubernetes drops a field that it does not know, so a typo has to be an error here."""
    if "items" in schema:
        forbid_unknown_fields(schema["items"])
    for inner in schema.get("properties", {}).values():
        schema.setdefault("additionalProperties", False)
        forbid_unknown_fields(inner)
    return schema


def test_kubernetes_commands(processes, ports, certificates, tmp_path):
    items = read_kubernetes_items()
    cluster, gpus = items["DaskCluster"]["spec"], items["DaskWorkerGroup"]["spec"]
    assert cluster["scheduler"]["service"]["type"] == "ClusterIP"
    for pod in (cluster["scheduler"], cluster["worker"], gpus["worker"]):
        for container in pod["spec"]["containers"]:
            assert container["args"][0] != "dask" or is_http_private(container["args"])
            processes.start(move_to_loopback(container["args"], ports), DASK_CONFIG=certificates)
    check_cluster(ports["8786"], certificates, workers=2, gpu_count=1, store=tmp_path)
    # The operator's request. Any refusal will do, as long as there is an answer.
    with pytest.raises(HTTPError):
        url = f"http://127.0.0.1:{ports['8788']}/api/v1/retire_workers"
        build_opener(ProxyHandler({})).open(url, b"")


def test_slurm_through_a_stub_of_sbatch(processes, ports, certificates, tmp_path):
    stubs = {
        "sbatch": 'cp "$1" job.sh; env -u DASK_CONFIG bash job.sh >job.log 2>&1 & echo "Job $!"',
        "scancel": "touch cancelled",
    }
    for name, script in stubs.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / name).chmod(0o755)
    options = f"--interface lo --port {ports['8786']} --jobs 1 --cores 1 --gpu".split()
    launcher = processes.start(
        [sys.executable, DEPLOY / "slurm.py", *options],
        DASK_CONFIG=certificates,
        PATH=f"{tmp_path}:{os.environ['PATH']}",
    )
    check_cluster(ports["8786"], certificates, workers=1, gpu_count=1, store=tmp_path)
    script = (tmp_path / "job.sh").read_text()
    assert "#SBATCH --gres=gpu:1" in script and "BEGIN" not in script
    assert is_http_private(script.split())
    listening = [c for c in psutil.Process(launcher.pid).net_connections() if c.status == "LISTEN"]
    assert {socket.laddr.ip for socket in listening} == {"127.0.0.1"}
    launcher.terminate()
    wait_until((tmp_path / "cancelled").exists)
