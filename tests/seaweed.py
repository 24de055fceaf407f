"""A real S3 server, SeaweedFS, on loopback."""

import json
import random
import shutil
import socket
import subprocess
import time
from contextlib import contextmanager

import pytest

BUCKET = "voxmill"
_KEY = "voxmill-tests"
_KINDS = ("", ".grpc")


def find_free_ports(count):
    """Below the range that the system hands out, so that they stay free until they are used."""
    ports = []
    for port in random.SystemRandom().sample(range(10_000, 30_000), 200):
        with socket.socket() as probe:
            try:
                probe.bind(("127.0.0.1", port))
            except OSError:
                continue
        ports.append(port)
    return ports[:count]


_S3_PORT = find_free_ports(1)[0]
ENVIRONMENT = {
    "AWS_ENDPOINT_URL": f"http://127.0.0.1:{_S3_PORT}",
    "AWS_ACCESS_KEY_ID": _KEY,
    "AWS_SECRET_ACCESS_KEY": _KEY,
    "AWS_DEFAULT_REGION": "us-east-1",
    "AWS_EC2_METADATA_DISABLED": "true",
}


@contextmanager
def run_server(directory):
    if not shutil.which("weed"):
        pytest.skip("SeaweedFS's `weed` is not on the PATH")
    import s3fs

    user = {"name": "tests", "credentials": [{"accessKey": _KEY, "secretKey": _KEY}]}
    (directory / "s3.json").write_text(json.dumps({"identities": [{**user, "actions": ["Admin"]}]}))
    port_names = [f"{part}.port{kind}" for part in ("master", "volume", "filer") for kind in _KINDS]
    ports = dict(zip([*port_names, "s3.port.grpc"], find_free_ports(7), strict=True))
    flags = {
        **ports,
        "s3.port": _S3_PORT,
        "s3.port.iceberg": 0,
        "s3.config": directory / "s3.json",
        "ip": "127.0.0.1",
        "ip.bind": "127.0.0.1",
        "dir": directory,
        "master.telemetry": "false",
        "master.volumeSizeLimitMB": 256,
        "master.raftHashicorp": "true",
        "master.electionTimeout": "500ms",
        "volume.max": 100,
    }
    command = ["weed", "server", "-s3", *(f"-{name}={value}" for name, value in flags.items())]
    log = directory / "log.txt"
    with log.open("w") as stream:
        server = subprocess.Popen(command, stdout=stream, stderr=stream, cwd=directory)
    try:
        deadline = time.monotonic() + 120
        while not _is_listening(_S3_PORT):
            assert server.poll() is None and time.monotonic() < deadline, log.read_text()
            time.sleep(0.1)
        files = s3fs.S3FileSystem(skip_instance_cache=True)
        files.mkdir(BUCKET)
        files.pipe_file(f"{BUCKET}/ready", bytes(4096))
        yield
    finally:
        server.kill()
        server.wait()


def _is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0
