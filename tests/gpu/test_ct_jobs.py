"""Whole jobs on a cluster of two workers, of which one owns a GPU."""

import json
import logging
import time
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import nibabel
import numpy as np
import pyarrow.parquet
import pytest
from distributed import WorkerPlugin, get_worker
from distributed.protocol import pickle

from voxmill import ct
from voxmill.cluster.client import local_cluster
from voxmill.errors import NothingDoneError
from voxmill.jobs import gpu_tasks
from voxmill.jobs.ct import chunks
from voxmill.jobs.ct.model import OrganModel
from voxmill.jobs.ct.phantom_files import write_phantom
from voxmill.jobs.plan import Planner
from voxmill.kernels.arrays import to_device, to_host
from voxmill.kernels.volume.boxes import Box
from voxmill.kernels.volume.phantoms import phantom
from voxmill.storage.ct.geometry import Grid
from voxmill.storage.store import Stage, Store
from voxmill.storage.store.arrays import StoredArray

RELEASED_CASCADE = Path(__file__).parents[1] / "jobs/released/cascade.model"
VOXELS = 56 * 72 * 88
SLIC = ct.Slic(size_mm=15, iterations=2)
COARSE = ct.Slic(size_mm=22, iterations=2)
FAMILIES = ["position", "histogram", ct.Sift(radius_mm=6), "hog", ct.Gabor((24,), 3, lattice_mm=6)]
RECIPES = {
    "plain": ct.Plain(COARSE, ["position", "histogram"], ct.Forest(trees=6)),
    "cascade": ct.Cascade(
        COARSE, ct.Forest(trees=8), ct.Boosting(4, 0.8, 0.2), ct.Boosting(3, 0.8, 0.2), 1000, 300
    ),
}


class TaskCounter(WorkerPlugin):
    """Counts each worker's tasks by name, and those whose results cannot be pickled."""

    name = "task-counter"

    def setup(self, worker):
        self.worker, self.task_counts, self.unpicklable_keys = worker, Counter(), []

    def transition(self, key, start, finish, **_):
        if (start, finish) == ("executing", "memory"):
            self.task_counts[key[0]] += 1
            try:
                pickle.dumps(self.worker.data[key])
            except TypeError:
                self.unpicklable_keys.append(key)


@pytest.fixture(scope="module")
def cluster():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("voxmill.cluster.client.list_local_gpus", lambda _: ["0"])
        with local_cluster(workers=1, processes=False) as client:
            yield client


@pytest.fixture
def run_job(cluster, tmp_path):
    """Runs a job on a device. Its store, and the task counts, last for the test."""
    cluster.register_plugin(TaskCounter())
    yield lambda job, device, *args, **keywords: job(
        *args, client=cluster, store=tmp_path / "store", device=device, **keywords
    )
    workers = cluster.cluster.workers.values()
    # A failed job's other tasks run to their end, and must not meet the next test's GPU.
    while any(worker.state.executing or worker.state.constrained for worker in workers):
        time.sleep(0.01)
    assert not any(worker.plugins["task-counter"].unpicklable_keys for worker in workers)


def get_task_counts(cluster, worker):
    return cluster.cluster.workers[worker].plugins["task-counter"].task_counts


@pytest.fixture(scope="module")
def phantoms(tmp_path_factory):
    """Two cases, so coarse and with so few organs that the stand-in can train on them."""
    directory, spacing = tmp_path_factory.mktemp("coarse"), (12, 11, 11)
    for seed in range(2):
        image, organs = phantom(seed, (16, 18, 22), spacing)
        organs *= np.isin(organs, (1, 3))
        for name, voxels in {f"{seed}.nii": image, f"{seed}_organs.nii": organs}.items():
            nibabel.save(
                nibabel.Nifti1Image(voxels.T, np.diag([-11, -11, 12, 1])), directory / name
            )
    (directory / "cases.csv").write_text("image,labels\n0.nii,0_organs.nii\n1.nii,1_organs.nii\n")
    return directory / "cases.csv"


@pytest.fixture(scope="module")
def scan(tmp_path_factory):
    directory = tmp_path_factory.mktemp("scan")
    write_phantom(directory, 0)
    return directory / "imagesTr"


def read_labels(outcome):
    return np.asarray(nibabel.load(outcome.outputs[0]).dataobj)


def read_table(outcome):
    columns = pyarrow.parquet.read_table(outcome.outputs[0]).drop_columns("case").columns
    return np.column_stack(columns)


@pytest.mark.parametrize("chunk", [None, (32, 40, 88)])
def test_features_agree_and_only_the_gpus_worker_computes(
    agree, run_job, cluster, scan, tmp_path, chunk
):
    actual = run_job(ct.features, "auto", scan, tmp_path / "gpu", FAMILIES, SLIC, chunk=chunk)
    kernels = {f"ct {name}" for name in ("position", "histogram", "sift", "hog", "gabor")}
    slic_tasks = {"ct move centres", "ct supervoxels"}
    kernels |= slic_tasks if chunk else {"ct supervoxels"}
    assert kernels <= get_task_counts(cluster, "gpu-0").keys()
    assert get_task_counts(cluster, 0) and not kernels & get_task_counts(cluster, 0).keys()

    expected = run_job(ct.features, "cpu", scan, tmp_path / "cpu", FAMILIES, SLIC)
    agree.table(read_table(actual), read_table(expected))
    assert (actual.device, expected.device) == ("gpu", "cpu")
    for stage, devices in {"scans": ["cpu"], "supervoxels": ["cpu", "gpu"]}.items():
        records = (tmp_path / "store" / stage).glob("*/finished.json")
        assert sorted(json.loads(record.read_text())["device"] for record in records) == devices


@pytest.mark.parametrize("name", RECIPES)
def test_organ_labels_agree_in_training_and_prediction(
    agree, run_job, cluster, phantoms, tmp_path, name
):
    scan = phantoms.with_name("0.nii")

    def train_and_predict(device):
        run_job(ct.train, device, phantoms, tmp_path / f"{device}.model", RECIPES[name])
        return read_labels(
            run_job(ct.predict, device, scan, tmp_path / f"{device}.model", tmp_path / device)
        )

    actual = train_and_predict("gpu")
    on_gpu = {"ct segment", "ct reduce scan", "ct sample rows", "ct voxel rows"}
    on_gpu = on_gpu if name == "cascade" else {"ct find organs"}
    assert on_gpu <= get_task_counts(cluster, "gpu-0").keys() - get_task_counts(cluster, 0).keys()
    assert "ct shard" in get_task_counts(cluster, 0)
    # The GPU's worker may take one of the two, as it is idle.
    assert {"ct write map", "ct draw overlay"} & get_task_counts(cluster, 0).keys()
    agree.labels(actual, train_and_predict("cpu"))


def get_recorded_devices(store, stage):
    records = (store / stage).glob("*/finished.json")
    return sorted(json.loads(record.read_text())["device"] for record in records)


def raise_out_of_memory(*_):
    raise MemoryError


@pytest.mark.parametrize(("name", "fallback"), [("plain", "gpu+cpu"), ("cascade", "cpu")])
def test_a_prediction_that_does_not_fit_runs_on_the_cpu_and_records_that(
    stand_in, run_job, phantoms, tmp_path, monkeypatch, caplog, name, fallback
):
    model = run_job(ct.train, "cpu", phantoms, tmp_path / "model", RECIPES[name]).outputs[0]
    arguments, store = (phantoms.with_name("0.nii"), model), tmp_path / "store"
    expected = run_job(ct.predict, "gpu", *arguments, tmp_path / "gpu")
    assert [expected.device] == get_recorded_devices(store, "organ-maps") == ["gpu"]

    for record in (store / "organ-maps").glob("*/finished.json"):
        record.unlink()
    monkeypatch.setattr("cupy.asarray", raise_out_of_memory)
    monkeypatch.setattr(logging.getLogger("voxmill"), "propagate", True)
    actual = run_job(ct.predict, "gpu", *arguments, tmp_path / "fallback")
    assert "runs on the CPU" in caplog.text
    assert [actual.device] == get_recorded_devices(store, "organ-maps") == [fallback]
    assert np.array_equal(read_labels(actual), read_labels(expected))
    assert run_job(ct.predict, "gpu", *arguments, tmp_path / "cached").device == fallback


def test_training_keeps_the_cases_that_do_not_fit(
    stand_in, run_job, phantoms, tmp_path, monkeypatch
):
    expected = run_job(ct.train, "cpu", phantoms, tmp_path / "cpu.model", RECIPES["cascade"])
    monkeypatch.setattr("cupy.searchsorted", lambda *_, **__: raise_out_of_memory())
    actual = run_job(ct.train, "gpu", phantoms, tmp_path / "gpu.model", RECIPES["cascade"])
    assert (actual.device, actual.failures) == ("gpu+cpu", {})
    assert get_recorded_devices(tmp_path / "store", "organ-models") == ["cpu", "gpu+cpu"]
    assert actual.outputs[0].read_bytes() == expected.outputs[0].read_bytes()


def test_a_batch_uploads_the_model_once_and_each_scan_once(stand_in, run_job, phantoms, tmp_path):
    model = run_job(ct.train, "cpu", phantoms, tmp_path / "model", RECIPES["cascade"]).outputs[0]
    forest = OrganModel.from_bytes(model.read_bytes(), model).trees["supervoxels"]
    stand_in.reset_counts()
    run_job(
        ct.predict, "gpu", [phantoms.with_name(f"{i}.nii") for i in (0, 1)], model, tmp_path / "out"
    )
    voxel_count = 16 * 18 * 22
    assert stand_in.transfers.count(forest.nodes.nbytes) == 1
    assert stand_in.transfers.count(2 * voxel_count) == stand_in.transfers.count(voxel_count) == 2
    assert stand_in.used == 0


@pytest.mark.parametrize("is_released", [False, True])
def test_chunks_on_the_gpu_give_the_labels_of_a_whole_scan(
    agree, run_job, phantoms, tmp_path, is_released
):
    model = RELEASED_CASCADE
    if not is_released:
        model = run_job(ct.train, "cpu", phantoms, tmp_path / "model", RECIPES["cascade"]).outputs[
            0
        ]
    scan, image = tmp_path / "fine.nii", phantom(3, (24, 30, 100), (5, 6, 2))[0]
    nibabel.save(nibabel.Nifti1Image(image.T, np.diag([-2, -6, 5, 1])), scan)
    actual = run_job(ct.predict, "gpu", scan, model, tmp_path / "gpu", chunk=(16, 30, 64))
    assert actual.device == "gpu"
    agree.labels(
        read_labels(actual), read_labels(run_job(ct.predict, "cpu", scan, model, tmp_path / "cpu"))
    )


def test_a_scan_goes_to_the_gpu_once_and_its_supervoxels_never(
    stand_in, run_job, scan, tmp_path, monkeypatch
):
    uploads = []

    def record_upload(array, device):
        uploads.append((array.dtype.name, array.size, get_worker().name))
        return to_device(array, device)

    monkeypatch.setattr(gpu_tasks, "to_device", record_upload)
    run_job(ct.features, "gpu", scan, tmp_path / "out", FAMILIES, SLIC)
    assert uploads == [("int16", VOXELS, "gpu-0")]
    assert chunks.GPU_BYTES_PER_VOXEL / 2 < stand_in.peak / VOXELS < chunks.GPU_BYTES_PER_VOXEL
    assert stand_in.used == 0


@pytest.mark.parametrize("is_predictable", [True, False])
def test_little_memory_means_smaller_chunks(
    stand_in, run_job, cluster, scan, tmp_path, monkeypatch, caplog, is_predictable
):
    stand_in.limit = (60 if is_predictable else 21) * VOXELS
    if not is_predictable:
        monkeypatch.setattr(chunks, "GPU_BYTES_PER_VOXEL", 1)
    monkeypatch.setattr(logging.getLogger("voxmill"), "propagate", True)
    slic = ct.Slic(size_mm=9, iterations=2)
    with caplog.at_level(logging.INFO, "voxmill"):
        actual = run_job(ct.features, "gpu", scan, tmp_path / "gpu", ["histogram"], slic)
    assert get_task_counts(cluster, "gpu-0")["ct supervoxels"] > 1
    assert ("ran out of memory" in caplog.text) != is_predictable
    expected = run_job(ct.features, "cpu", scan, tmp_path / "cpu", ["histogram"], slic)
    assert np.array_equal(read_table(actual), read_table(expected))


def test_a_gpu_with_no_room_at_all_says_so(stand_in, run_job, scan, tmp_path):
    stand_in.limit = 1000
    with pytest.raises(
        NothingDoneError, match=r"00.nii.gz: the GPU is out of memory .* --device cpu"
    ):
        run_job(ct.supervoxels, "gpu", scan, tmp_path / "out.nii")


def test_stored_chunks_leave_a_full_gpu_oldest_first(stand_in, tmp_path):
    values = np.arange(6 * 5 * 7, dtype=np.int32).reshape(6, 5, 7)
    array = StoredArray(
        Store.from_location(tmp_path).get_entry(Stage("x", 1)), values.shape, "int32", (1, 5, 4)
    )
    array.create()
    array.write((), values)
    stand_in.limit = 1500

    def causes_upload(z):
        box, before = Box((z, 1, 2), (z + 1, 4, 7)), stand_in.uploaded
        assert np.array_equal(
            to_host(gpu_tasks.read_to_device("gpu", array, box)), values[box.slices]
        )
        return stand_in.uploaded > before

    assert [causes_upload(z) for z in (0, 1, 2, 0, 3, 0, 1)] == [True] * 3 + [
        False,
        True,
        False,
        True,
    ]
    gpu_tasks.release_memory()
    assert stand_in.used == 0


def test_chunks_follow_free_memory_in_whole_stored_chunks():
    def get_chunk(free_bytes, shape=(300, 512, 512)):
        planner = Planner(None, SimpleNamespace(thread_count=8), "gpu", gpu_bytes=free_bytes)
        return chunks.get_kernel_chunk(planner, Grid(shape, np.eye(4)))

    assert get_chunk(80 << 30) == (300, 512, 512)
    assert get_chunk(80 << 30, (2000, 512, 512)) == (512, 512, 512)
    assert get_chunk(2 << 30) == (300, 256, 256)
    assert get_chunk(0) == (32, 128, 128)
