"""The public kernels take arrays on the GPU, return them there, and agree with the CPU."""

import functools
import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from benchmarks import gpu as benchmark
from voxmill.jobs.ct.model import OrganModel
from voxmill.kernels.arrays import get_array_module, to_device, to_host
from voxmill.kernels.backends import dispatch
from voxmill.kernels.cascade.decision import Decision
from voxmill.kernels.cascade.engine import segment_volume
from voxmill.kernels.cascade.rasterizer import rasterize_labels
from voxmill.kernels.estimators.boosting import Boosting, fit_boosted_trees
from voxmill.kernels.self_check import find_gpu_mismatch, run_engine
from voxmill.kernels.volume.boxes import Box
from voxmill.kernels.volume.downsampling import average_blocks
from voxmill.kernels.volume.gabor import Gabor, gabor, gabor_response
from voxmill.kernels.volume.hog import Hog, hog
from voxmill.kernels.volume.phantoms import phantom
from voxmill.kernels.volume.regions import count_class_voxels, histogram, position
from voxmill.kernels.volume.sift import Sift, sift
from voxmill.kernels.volume.smoothing import smooth_volume
from voxmill.kernels.volume.supervoxels import Slic, supervoxels

ROOT = Path(__file__).parents[2]
REAL_GRID = dispatch.GPU_BLOCK_COUNT, dispatch.GPU_BLOCK_SIZE
SHAPE, SPACING = (19, 26, 37), (2.5, 1.4, 1.1)
SCAN, ORGANS = phantom(0, SHAPE, (9, 7, 6.5))
# Includes the corners, where windows extend past every border.
POINTS = np.vstack([np.random.default_rng(0).integers(0, SHAPE, (30, 3)), [0] * 3, [18, 25, 36]])
# Some voxels belong to no region, and the last region has no voxels.
REGIONS, COUNT = ORGANS.astype(np.int32) - (SCAN < -900) * (ORGANS == 0), 9


def to_gpu(array):
    return to_device(array, "gpu")


def to_cpu(array):
    return array


def rasterize_large_ids(move):
    margins = np.abs(SCAN).astype(np.float32) + 1
    decision = Decision(move(ORGANS.astype(np.int32)), move(margins), (1, 0, 2), (2, 1, 3), None)
    return rasterize_labels(decision, Box((3, 0, 0), (30, 26, 99)), range(0, 8000, 1000)).labels


def average_scan(dtype):
    def compute(move):
        scan = move(SCAN.astype(dtype))
        return average_blocks(lambda box: scan[box.slices], Box((1, 0, 2), SHAPE), (4, 3, 2), 9000)

    return compute


@functools.cache
def load_released_cascade():
    path = ROOT / "tests/jobs/released/cascade.model"
    return OrganModel.from_bytes(path.read_bytes(), path).to_cascade()


@functools.cache
def run_engine_on_cpu():
    trees = {}
    return run_engine("cpu", trees), trees


@functools.cache
def fit_test_trees():
    rows = np.random.default_rng(0).normal(size=(1100, 5)).astype(np.float32)
    return rows, fit_boosted_trees(rows, rows[:, 0] * rows[:, 3] > 0, Boosting(6, 0.3, 1), seed=0)


def compute_row_totals(move):
    rows, trees = fit_test_trees()
    return trees.predict_sum(move(rows), slice(1, None))


def compute_column_totals(move):
    rows, trees = fit_test_trees()
    return trees.predict_sum(move(rows.T.copy()).T, slice(1, None))


def bind_descriptor(describe, params, points=POINTS):
    return lambda move: describe(move(SCAN), SPACING, move(points), params)


FEATURES = {
    "position": lambda move: position(move(REGIONS), COUNT, SPACING, (70_000, 9, 4), (80_000,) * 3),
    "histogram": lambda move: histogram(move(SCAN), move(REGIONS), COUNT),
    "class counts": lambda move: count_class_voxels(move(REGIONS), COUNT, move(SCAN % 3), 3),
    "sift": bind_descriptor(sift, Sift(radius_mm=6)),
    "rotated sift": bind_descriptor(sift, Sift(radius_mm=5, cells=3, upright=False)),
    "sift in several passes": bind_descriptor(sift, Sift(9, cells=4), POINTS[-4:]),
    "hog": bind_descriptor(hog, Hog(size_mm=16)),
    "hog of pairs": bind_descriptor(hog, Hog(20, 3, 2, "dodecahedron", half_orientation=True)),
    "hog in several passes": bind_descriptor(hog, Hog(24, cells=3), POINTS[-4:]),
    "gabor": lambda move: gabor(
        move(SCAN), SPACING, move(REGIONS), COUNT, Gabor((4, 12), 10), origin=(1, 2, 3)
    ),
    "gabor response": lambda move: gabor_response(move(SCAN[:4]), SPACING, 5, (1, 2, 3)),
    "block means": average_scan(np.int16),
    "block means of floats": average_scan(np.float64),
    "smoothing": lambda move: smooth_volume(
        move(SCAN.astype(np.float32)), 3, SPACING, Box((-2, 3, -4), (9, 30, 40)), (2, 1, 3)
    ),
    "trees": compute_row_totals,
    "trees by column": compute_column_totals,
    "rasterizer": rasterize_large_ids,
}
SLIC_CASES = {
    "phantom": (SCAN, Slic()),
    "subsampled": (SCAN, Slic(size_mm=16, smoothing_mm=2, iterations=3)),
    "fragmented noise": (SCAN * 37 % 500, Slic(compactness_hu=20, smoothing_mm=0)),
    "flat air": (np.where(SCAN < -500, -1000, SCAN), Slic(size_mm=4, smoothing_mm=0)),
    "one slice": (SCAN[9:10], Slic()),
    "one column": (SCAN[:, :, 12:13], Slic()),
}


def check_features(agree, name):
    agree.features(FEATURES[name](to_gpu), FEATURES[name](to_cpu))


def check_supervoxels(agree, name):
    scan, params = SLIC_CASES[name]
    actual = supervoxels(to_gpu(scan), SPACING, params)
    assert get_array_module(actual) is not np
    agree.labels(to_host(actual), supervoxels(scan, SPACING, params))


@pytest.mark.parametrize("name", FEATURES)
def test_features_agree_with_the_cpu(agree, name):
    check_features(agree, name)


@pytest.mark.parametrize("name", SLIC_CASES)
def test_supervoxels_agree_with_the_cpu(agree, name):
    check_supervoxels(agree, name)


def test_views_and_empty_inputs_are_accepted(agree):
    view = np.s_[::-1, 3:, ::2]
    actual = histogram(to_gpu(SCAN)[view], to_gpu(REGIONS)[view], COUNT)
    agree.features(actual, histogram(SCAN[view], REGIONS[view], COUNT))
    assert bind_descriptor(sift, Sift(), POINTS[:0])(to_gpu).shape == (0, 256)
    assert bind_descriptor(hog, Hog(), POINTS[:0])(to_gpu).shape == (0, 160)
    assert not gabor(to_gpu(SCAN), SPACING, to_gpu(np.full(SHAPE, -1)), 2).any()


def check_engine():
    expected, trees = run_engine_on_cpu()
    actual = run_engine("gpu", trees)
    assert actual.keys() == expected.keys()
    assert len(np.unique(expected["organ labels"])) > 5
    for name, values in actual.items():
        # A GPU flushes subnormal numbers to zero.
        np.testing.assert_allclose(values, expected[name], rtol=0, atol=1e-30, err_msg=name)


def test_training_rows_and_labels_equal_the_cpus(agree):
    check_engine()


def test_the_self_check_passes(agree):
    assert find_gpu_mismatch() is None


@pytest.mark.parametrize("on_working_grid", [False, True])
def test_a_trained_model_gives_the_cpus_labels(agree, on_working_grid):
    model, spacing = load_released_cascade(), (4.0, 3.0, 1.5)
    model = replace(
        model, statistics=replace(model.statistics, supervoxels_on_working_grid=on_working_grid)
    )
    scan = phantom(7, (30, 60, 150), spacing)[0]
    actual = segment_volume(to_gpu(scan), spacing, model.to_device("gpu"))
    expected = segment_volume(scan, spacing, model)
    assert get_array_module(actual.labels) is not np and len(expected.extents) > 2
    assert np.array_equal(to_host(actual.labels), expected.labels)
    assert actual.extents == expected.extents
    assert np.array_equal(actual.confidence, expected.confidence)


def test_a_prediction_stays_on_the_gpu(stand_in, host_cuda):
    model, scan = load_released_cascade().to_device("gpu"), phantom(7)[0]
    stand_in.reset_counts()
    result = segment_volume(to_gpu(scan), (4, 3, 3), model)
    to_host(result.labels)
    assert len(result.extents) == 7
    assert len(host_cuda.launched) + stand_in.operations <= 500
    assert stand_in.synchronisations <= 30
    assert [size for size in stand_in.transfers if size > scan.size / 4] == [scan.nbytes, scan.size]


@pytest.mark.parametrize("agree", ["stand-in"], indirect=True)
@pytest.mark.parametrize(
    ("block_count", "block_size", "backwards"), [(3, 4, False), (24, 128, True)]
)
def test_every_ct_kernel_runs_and_agrees_on_any_grid(
    agree, host_cuda, monkeypatch, block_count, block_size, backwards
):
    monkeypatch.setattr(dispatch, "GPU_BLOCK_COUNT", block_count)
    monkeypatch.setattr(dispatch, "GPU_BLOCK_SIZE", block_size)
    monkeypatch.setattr(host_cuda, "backwards", backwards)
    for name in FEATURES:
        check_features(agree, name)
    for name in SLIC_CASES:
        check_supervoxels(agree, name)
    check_engine()
    ct_modules = (
        "voxmill.kernels.volume",
        "voxmill.kernels.cascade",
        "voxmill.kernels.estimators.tree_loops",
    )
    kernels = [
        kernel for kernel in host_cuda.kernels if kernel.function.__module__.startswith(ct_modules)
    ]
    assert set(host_cuda.launched) == set(kernels)


@pytest.mark.parametrize("agree", ["stand-in"], indirect=True)
def test_the_real_grid_of_threads_agrees(agree, monkeypatch):
    monkeypatch.setattr(dispatch, "GPU_BLOCK_COUNT", REAL_GRID[0])
    monkeypatch.setattr(dispatch, "GPU_BLOCK_SIZE", REAL_GRID[1])
    for name in ("histogram", "trees", "hog"):
        check_features(agree, name)
    check_supervoxels(agree, "subsampled")


def test_the_manuals_example_runs(agree):
    scope = {}
    exec(re.findall(r"```python\n(.*?)```", (ROOT / "docs/gpu.md").read_text(), re.S)[0], scope)
    scan, ids = to_host(scope["scan"]), to_host(scope["ids"])
    agree.features(scope["rows"], histogram(scan, ids - 1, ids.max()))


def test_large_cells_need_no_more_scratch_than_the_scan(stand_in, monkeypatch):
    monkeypatch.setattr(dispatch, "GPU_BLOCK_COUNT", REAL_GRID[0])
    assert int(supervoxels(to_gpu(SCAN), SPACING, Slic(size_mm=22)).max()) == 8
    assert stand_in.peak < 48 * SCAN.size


def test_the_benchmark_runs_to_its_end(stand_in, capsys):
    convolved = []

    def convolve(volume, taps, mode):
        convolved.append(taps.shape)
        return volume

    benchmark.compare(SCAN[6:12, :8, :9], (6.0, 5.0, 5.0), load_released_cascade(), convolve, 1)
    assert len(convolved) == 2 * 18
    assert re.search(r"not the CPU's +0\n", capsys.readouterr().out)
