"""Runs the whole CT engine on a small synthetic phantom, to compare a GPU with the CPU."""

from collections.abc import Callable

import numpy as np

from voxmill.kernels.arrays import Array, to_device, to_host
from voxmill.kernels.backends.dispatch import GPU_KERNELS
from voxmill.kernels.cascade import sampling
from voxmill.kernels.cascade.dataset_statistics import DatasetStatistics, compute_case_statistics
from voxmill.kernels.cascade.engine import segment_volume
from voxmill.kernels.cascade.model import (
    VOXEL_STAGES,
    CascadeModel,
    SupervoxelForest,
    VoxelEnsembles,
    get_ensemble_name,
)
from voxmill.kernels.cascade.voxel_models import FIT_FUNCTIONS
from voxmill.kernels.cascade.voxel_stage import classify_voxels
from voxmill.kernels.cascade.working_volume import build_working_volume
from voxmill.kernels.estimators.boosting import Boosting
from voxmill.kernels.estimators.forests import Forest, fit_trees
from voxmill.kernels.estimators.trees import TreeEnsemble
from voxmill.kernels.volume.gabor import Gabor, gabor
from voxmill.kernels.volume.hog import Hog, hog
from voxmill.kernels.volume.phantoms import ORGAN_NAMES, phantom
from voxmill.kernels.volume.sift import Sift, sift
from voxmill.kernels.volume.supervoxels import Slic, supervoxels

_SHAPE, _SPACING_MM = (20, 24, 30), (11.0, 9.0, 9.0)
_SLIC = Slic(size_mm=20, iterations=3)
_ROW_COUNT = 400
# Labels may differ in this fraction of the voxels, and features by this fraction of a column's
# maximum. That counts as at least `_MIN_SCALE`, since a column may hold only rounding errors.
_LABEL_TOLERANCE, _FEATURE_TOLERANCE = 1e-3, 1e-4
_MIN_SCALE = 0.01


def find_gpu_mismatch() -> str | None:
    """Describe the first result on which the current GPU and the CPU differ, or return None."""
    from voxmill.kernels.backends import cupy_backend

    trees: dict[str, TreeEnsemble] = {}
    with cupy_backend.compile_in_background(GPU_KERNELS):
        expected = run_engine("cpu", trees) | _run_descriptors("cpu")
    actual = run_engine("gpu", trees) | _run_descriptors("gpu")
    for name, values in expected.items():
        if mismatch := _compare(actual.get(name, np.empty(0)), values):
            return f"{name} {mismatch}"
    return None


def _compare(actual: Array, expected: Array) -> str | None:
    if actual.shape != expected.shape:
        return f"have the shape {actual.shape}, and on the CPU {expected.shape}"
    if expected.dtype.kind != "f":
        fraction = np.mean(actual != expected)
        message = f"differ from the CPU's in {fraction:.2%} of the voxels"
        return message if fraction > _LABEL_TOLERANCE else None
    maxima = np.maximum(np.abs(expected).max(axis=0), _MIN_SCALE)
    error = (np.abs(actual - expected) / maxima).max()
    message = f"differ from the CPU's by {error:.2g} of their maximum"
    return None if error <= _FEATURE_TOLERANCE else message


def run_engine(device: str, trees: dict[str, TreeEnsemble]) -> dict[str, Array]:
    """Sample every stage's rows from one phantom, and label a finer one. Results are on the host.

    Ensembles that `trees` lacks are fitted and added, so that two devices can share them.
    """

    def get_trees[**P](
        name: str, fit: Callable[P, TreeEnsemble], *args: P.args, **kwargs: P.kwargs
    ) -> TreeEnsemble:
        if name not in trees:
            trees[name] = fit(*args, **kwargs)
        return trees[name]

    image, labels = phantom(0, _SHAPE, _SPACING_MM)
    statistics = DatasetStatistics.from_cases(
        [compute_case_statistics(labels, _SPACING_MM, _SHAPE[2] / 2)], list(ORGAN_NAMES.values())
    )
    volume, rng = to_device(image, device), np.random.default_rng(0)
    working = build_working_volume(
        lambda box: volume[box.slices], _SHAPE, _SPACING_MM, statistics, _SLIC, image.size
    )
    classes = to_device(labels[working.get_scan_box(_SHAPE).slices].astype(np.int32), device)
    case = sampling.LabelledVolume(working, classes, np.ones(len(statistics.partners), bool))

    rows = sampling.sample_supervoxels(case, statistics, 4 * _ROW_COUNT, rng)
    results = {"supervoxel features": rows.features}
    fitted = get_trees("forest", fit_trees, rows, Forest(extra_trees=True), range(4))
    forest = SupervoxelForest(fitted, 1).to_device(device)
    maps, stages = sampling.predict_held_out(case, statistics, forest, 0), list[VoxelEnsembles]()
    for stage in VOXEL_STAGES:
        if stages:
            maps = classify_voxels(working, statistics, maps, stages[-1])
        results[f"probabilities before the {stage}"] = to_host(maps.values)
        for organ, parts in sampling.sample_voxels(
            case, statistics, maps, _ROW_COUNT, 0.5, rng
        ).items():
            results[f"features of class {organ} at the {stage}"] = parts[0].features
            for part, fit in FIT_FUNCTIONS[stage].items():
                get_trees(
                    get_ensemble_name(stage, organ, part), fit, parts, Boosting(6, 0.6, 0.3), 0
                )
        stages.append(VoxelEnsembles.from_trees(statistics, stage, trees, 1).to_device(device))

    ids = range(len(statistics.partners))
    model = CascadeModel(statistics, _SLIC, ids, forest, tuple(stages), np.full(len(ids), 0.5))
    spacing_mm = np.divide(_SPACING_MM, 2).tolist()
    fine_volume = to_device(phantom(0, np.multiply(_SHAPE, 2).tolist(), spacing_mm)[0], device)
    return results | {
        "organ labels": to_host(segment_volume(fine_volume, spacing_mm, model).labels)
    }


def _run_descriptors(device: str) -> dict[str, Array]:
    volume, spacing_mm = to_device(phantom(0, _SHAPE, _SPACING_MM)[0], device), (2.0, 1.5, 1.5)
    ids = supervoxels(volume, spacing_mm)
    points = to_device(np.random.default_rng(0).integers(0, _SHAPE, (20, 3)), device)
    results = {
        "supervoxels": ids,
        "SIFT features": sift(volume, spacing_mm, points, Sift(radius_mm=6)),
        "rotated SIFT features": sift(volume, spacing_mm, points, Sift(radius_mm=6, upright=False)),
        "HOG features": hog(volume, spacing_mm, points, Hog(size_mm=16)),
        "Gabor features": gabor(volume, spacing_mm, ids, int(ids.max()) + 1, Gabor((6, 12), 3)),
    }
    return {name: to_host(values) for name, values in results.items()}
