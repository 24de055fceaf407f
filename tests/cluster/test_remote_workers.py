"""Doctor, the check before a job, and workers that come and go, on a real cluster with TLS."""

import json
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import dask
import pytest
import yaml

from tests.cluster.processes import (
    OWN_DISK,
    Cluster,
    connect_with_tls,
    copy_package,
    create_certificates,
    list_markers,
    wait_until,
)
from voxmill import __version__, ct, force
from voxmill.cli.main import main
from voxmill.cluster.connection import open_connection
from voxmill.cluster.versions import find_mismatch, get_versions, list_version_differences
from voxmill.errors import VoxmillError
from voxmill.jobs.ct.phantom_files import write_phantom
from voxmill.jobs.doctor import doctor
from voxmill.jobs.runner import open_runner
from voxmill.jobs.worker_checks import check_workers
from voxmill.storage.filesystem import to_path


@pytest.fixture
def run_cli(cluster, capsys):
    """Runs voxmill on the cluster, and returns its exit status, output and messages."""

    def run(*arguments, certificates=cluster.certificates, address=cluster.address):
        settings = yaml.safe_load(certificates.read_text()) if certificates else {}
        comm = settings.get("distributed", {}).get("comm", {})
        with dask.config.set({f"distributed.comm.{key}": v for key, v in flatten_config(comm)}):
            status = main([*map(str, arguments), "--scheduler", address])
        return status, *capsys.readouterr()

    return run


def flatten_config(table):
    for key, value in table.items():
        if isinstance(value, dict):
            yield from ((f"{key}.{inner}", leaf) for inner, leaf in flatten_config(value))
        else:
            yield key, value


def test_doctor_passes_a_fit_cluster_and_leaves_nothing_behind(cluster, run_cli, s3, tmp_path):
    (scan := to_path(s3) / "scans/a.nii").write_bytes(b"scan")
    arguments = (scan, scan.parent, __file__, "--out", tmp_path / "out", "--store", f"{s3}/store")
    status, table, _ = run_cli("doctor", *arguments)
    rows = [line.split() for line in table.splitlines() if line.startswith("tls://")]
    assert [(row[0], row[-3:]) for row in rows] == [
        (address, ["ok"] * 3) for address in cluster.initial_workers
    ]
    assert status == 0 and table.endswith("No faults.\n") and "Note" not in table
    assert not list(tmp_path.iterdir())
    assert [path for path in to_path(s3).rglob("*") if path.is_file()] == [scan]


def test_doctor_names_what_no_worker_can_reach(cluster, run_cli, s3, tmp_path):
    (tmp_path / "unmounted").mkdir()
    (tmp_path / "file").touch()
    inputs = [f"{s3}/missing.nii", tmp_path / "unmounted"]
    arguments = ["--store", "s3://No_Bucket/store", "--out", tmp_path / "file/out"]
    status, printed, _ = run_cli("doctor", *inputs, *arguments, "--json")
    assert status == 2
    for worker in json.loads(printed)["workers"]:
        assert list(worker["access"].values()) == [False] * 4
        missing, empty, _, out = worker["faults"]
        assert missing == f"cannot read {s3}/missing.nii: it does not exist"
        assert "is empty" in empty and out.endswith("file/out: Not a directory")


def test_doctor_finds_a_newer_store_and_a_missing_gpu(cluster, tmp_path):
    (tmp_path / "voxmill-store.json").write_text('{"format": 99}')
    newer, gpu = doctor(client=cluster.client, store=tmp_path, device="gpu").faults
    assert "upgrade voxmill" in newer and "no worker has one" in gpu


def test_a_client_without_the_certificate_is_refused(cluster, run_cli, tmp_path):
    plain = cluster.address.replace("tls", "tcp")
    for overrides, cause in [
        ({"certificates": None}, "this client has no certificate"),
        ({"certificates": None, "address": plain}, "If it uses TLS"),
        ({"address": plain}, "set to require TLS"),
        ({"certificates": create_certificates(tmp_path / "other.yaml")}, "another cluster's"),
    ]:
        status, printed, messages = run_cli("doctor", **overrides)
        assert (status, printed) == (2, "") and cause in messages


def test_a_mismatch_is_named():
    versions = get_versions()
    assert find_mismatch(versions | {"python": versions["python"] + "0", "numpy": "1"}) is None
    assert "has Python 3.9.1" in find_mismatch(versions | {"python": "3.9.1"})
    assert "has no zarr" in find_mismatch(versions | {"zarr": ""})
    assert list_version_differences([versions, versions | {"av": "1"}]) == [
        f"av 1 and {versions['av']}"
    ]


def test_unfit_workers_get_no_tasks_and_then_keep_jobs_from_starting(
    cluster, run_cli, tmp_path, caplog
):
    (cluster.disk / "scans").mkdir()
    (cluster.disk / "scans/a.nii").touch()
    for disk in (cluster.disk, tmp_path / "own"):
        (disk / "store").mkdir(parents=True)
    with (copy_package(tmp_path / "edited") / "errors.py").open("a") as source:
        source.write("# Another commit.\n")
    (copy_package(tmp_path / "released") / "cluster/versions.py").unlink()
    store, scans, client = OWN_DISK / "store", OWN_DISK / "scans", cluster.client

    with open_connection(client) as connection:
        check_workers(connection, store, [scans, scans / "missing.nii"], device="auto")
        # These wait in the scheduler's queue, for the first worker that is free.
        queued = client.map(wait_until, [(tmp_path / "go").exists] * 40, pure=False)
        causes = {
            cluster.start_worker(import_path=tmp_path / "own"): "has no voxmill",
            cluster.start_worker(import_path=tmp_path / "edited"): f"has voxmill {__version__}+",
            cluster.start_worker(import_path=tmp_path / "released"): f"voxmill {__version__} and",
            cluster.start_worker("--resources", "GPU=1"): "cannot use its GPU",
            cluster.start_worker(disk=tmp_path / "own"): "the directory is not shared",
        }
        warned = wait_until(
            lambda: (
                (messages := get_admission_warnings(caplog)).keys() == causes.keys() and messages
            )
        )
        assert all(cause in warned[address] for address, cause in causes.items())
        assert f"cannot read {scans}: it does not exist" in warned[list(causes)[-1]]
        assert not any(client.processing(list(causes)).values())
        # Another job, such as the next of a study, starts without them.
        with open_connection(client) as other_connection:
            check_workers(other_connection, store)
            (tmp_path / "go").touch()
            assert all(client.gather(queued))
        assert set().union(*client.who_has(queued).values()) <= {*cluster.initial_workers}
    cluster.wait_for_status(*causes)

    status, printed, _ = run_cli("doctor", "--store", store, "--json")
    faults = {worker["address"]: worker["faults"] for worker in json.loads(printed)["workers"]}
    assert status == 1 and not any(faults[address] for address in cluster.initial_workers)
    assert all(cause in faults[address][0] for address, cause in causes.items())

    status, _, messages = run_cli("force", "features", scans, "--out", tmp_path, "--store", store)
    assert status == 2 and "has no voxmill" in messages and "3 of 7 workers" in messages
    cluster.kill_workers(*list(causes)[:3])
    with (
        pytest.raises(VoxmillError, match=f"^worker {list(causes)[-1]} cannot use .* not shared"),
        open_runner(client, store),
    ):
        pass
    with pytest.raises(VoxmillError, match=f"cannot read {scans}: .* cannot use {store}: "):
        force.features(scans, out=store, client=client, store=tmp_path / "shared")
    assert not list_markers(cluster.disk, tmp_path)


def get_admission_warnings(caplog):
    return {
        record.args[0]: record.getMessage()
        for record in caplog.records
        if "gets no tasks" in str(record.msg)
    }


def test_a_job_waits_for_the_first_worker_with_a_task(certificates, tmp_path):
    """That is what makes an adaptive cluster start one."""
    with Cluster(tmp_path, certificates) as empty, ThreadPoolExecutor() as background:
        empty.start_scheduler()
        with connect_with_tls(empty.address, certificates) as client:
            assert doctor(client=client, store=tmp_path).faults == ["the cluster has no workers"]
            with open_connection(client) as connection:
                check = background.submit(check_workers, connection, tmp_path / "store")
                wait_until(lambda: client.sync(client.scheduler.adaptive_target))
                empty.start_worker()
                check.result(timeout=120)
                assert list_markers(tmp_path)


def test_a_closed_client_leaves_no_marker(cluster, tmp_path):
    client = connect_with_tls(cluster.address, cluster.certificates)
    with open_connection(client) as connection:
        with client:
            check_workers(connection, tmp_path / "store", out=tmp_path / "out")
            assert len(list_markers(tmp_path)) == 2
        wait_until(lambda: not list_markers(tmp_path))


def test_a_run_on_s3_whose_workers_all_change_equals_a_clean_one(cluster, options, s3, tmp_path):
    for seed in range(3):
        write_phantom(tmp_path / "scans", seed)
    job = partial(ct.features, tmp_path / "scans", features=["histogram"], chunk=(32, 128, 128))
    clean = job(out=tmp_path / "clean", **options)

    client, (killed, retired) = cluster.client, cluster.initial_workers
    with ThreadPoolExecutor() as background:
        run = background.submit(job, out=tmp_path / "out", client=client, store=s3)
        wait_until(lambda: list(to_path(s3).glob("scans/*/finished.json")))
        wait_until(lambda: client.processing()[killed])
        cluster.kill_workers(killed)
        client.retire_workers([retired])
        cluster.kill_workers(retired)
        assert not run.done()
        cluster.initial_workers = sorted(cluster.start_worker() for _ in range(2))
        outcome = run.result(timeout=120)
    assert not outcome.failures and not list_markers(s3)
    assert outcome.outputs[0].read_bytes() == clean.outputs[0].read_bytes()
    cluster.wait_for_status(*cluster.initial_workers)


def test_a_detached_study_runs_beside_a_tls_scheduler(cluster, run_cli, tmp_path):
    force.simulate(tmp_path / "removals", count=3)
    study, out = tmp_path / "study.toml", tmp_path / "out"
    study.write_text('[jobs.rows]\ncommand = "force features"\ninputs = "removals"')
    assert run_cli("run", study, "--out", out, "--store", tmp_path / "store", "--detach")[0] == 0
    assert run_cli("status", out, "--follow")[0] == 0
    assert (out / "rows/features.parquet").exists()
    wait_until(lambda: not list_markers(tmp_path))
