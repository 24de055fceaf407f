from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage
from scipy.special import expit

from voxmill.errors import ParameterError
from voxmill.jobs.ct.model import OrganModel
from voxmill.kernels.arrays import Float1D
from voxmill.kernels.backends.dispatch import cpu_kernel
from voxmill.kernels.cascade.context_columns import (
    DIRECTIONS_26,
    VALUE,
    ContextColumns,
    apply_operation,
)
from voxmill.kernels.cascade.context_sampling import Fields
from voxmill.kernels.cascade.dataset_statistics import DatasetStatistics, compute_case_statistics
from voxmill.kernels.cascade.decision import Decision, assign_classes
from voxmill.kernels.cascade.engine import segment_volume
from voxmill.kernels.cascade.probability_maps import ProbabilityMaps
from voxmill.kernels.cascade.rasterizer import rasterize_labels
from voxmill.kernels.cascade.tiles import (
    BODY_ENDS,
    BOTH_VIEWS,
    Augmentation,
    PointRange,
    plan_tiles,
    split_batches,
)
from voxmill.kernels.cascade.voxel_models import VoxelRows, fit_extent, fit_organ, fit_outline
from voxmill.kernels.cascade.voxel_stage import compute_logistic
from voxmill.kernels.cascade.working_volume import build_working_volume
from voxmill.kernels.estimators.boosting import Boosting
from voxmill.kernels.estimators.tree_loops import TILE_ROWS
from voxmill.kernels.volume.boxes import Box
from voxmill.kernels.volume.phantoms import phantom
from voxmill.kernels.volume.regions import compute_extents
from voxmill.kernels.volume.supervoxels import Slic

SPACING = np.array([2.5, 0.7, 1.1])


def build_statistics(boxes, names, spacing=(3, 3, 3)):
    classes = np.zeros((40, 40, 61), np.uint8)
    for organ, *bounds in boxes:
        classes[tuple(slice(*interval) for interval in bounds)] = organ
    return DatasetStatistics.from_cases([compute_case_statistics(classes, spacing, 30)], names)


def sample_field(values, points, views, augmentation=None, start=(0, 0, 0)):
    """(view, sample, point) of `DIRECTIONS_26` at 2 mm, for one tile of points (3, `TILE_ROWS`)."""
    fields = Fields(np, Box.from_shape(values.shape).translate(start), SPACING, [0], [False])
    fields.get_field(0)[...] = values
    columns = ContextColumns()
    columns.set_columns({"": apply_operation(VALUE, columns.add_samples(0, 2 * DIRECTIONS_26))})
    (batch,) = split_batches(np, plan_tiles([PointRange(0, 0, TILE_ROWS, views)]), augmentation)
    out = np.empty((len(views), 26, TILE_ROWS), np.float32)
    columns.compute(
        fields, batch, np.float32([points] * len(views)), np.empty(0, np.float32), 0, out
    )
    return out


@given(st.tuples(*[st.integers(1, 9)] * 3), st.integers(0, 99))
def test_context_samples_match_scipy_inside_and_beyond_the_volume(shape, seed):
    rng = np.random.default_rng(seed)
    values, points = rng.normal(size=shape).astype(np.float32), rng.uniform(-3, 14, (3, TILE_ROWS))
    augmentation = Augmentation(20, 0.2, 0.3, 2).draw(1, rng)
    frames, (below, above) = augmentation[0, :9].reshape(3, 3, -1), augmentation[0, BODY_ENDS:][:2]
    offsets = np.einsum("ijp,kj->ikp", frames, 2 * DIRECTIONS_26)
    voxels = (points[:, None] + offsets) / SPACING[:, None, None] - 1
    expected = ndimage.map_coordinates(values.astype(float), voxels, order=1, mode="nearest")
    expected[(offsets[0] < -below) | (offsets[0] > above)] = values.min()
    actual = sample_field(values, points, (False,), augmentation, start=(1, 1, 1))[0]
    np.testing.assert_allclose(actual, expected, atol=5e-5)


def test_frames_are_rotations_of_the_requested_size():
    table = Augmentation(14, 0, 0, 1).draw(20, np.random.default_rng(0))
    frames = table[:, :9].transpose(0, 2, 1).reshape(-1, 3, 3)
    np.testing.assert_allclose(
        frames @ frames.mT, np.broadcast_to(np.eye(3), frames.shape), atol=1e-6
    )
    angles = np.arccos((np.trace(frames, axis1=1, axis2=2) - 1) / 2)
    assert np.degrees(np.sqrt(np.mean(angles**2) / 3)) == pytest.approx(14, rel=0.1)


def test_a_mirrored_view_is_the_view_of_the_mirrored_patient():
    rng = np.random.default_rng(0)
    values, points = (
        rng.normal(size=(6, 7, 9)).astype(np.float32),
        rng.uniform(0, 9, (3, TILE_ROWS)),
    )
    unmirrored, mirrored = sample_field(values, points, BOTH_VIEWS)
    assert np.array_equal(unmirrored, sample_field(values, points, (False,))[0])
    assert np.array_equal(mirrored, sample_field(values, points, (True,))[0])
    points[2] = 8 * SPACING[2] - points[2]
    np.testing.assert_allclose(
        mirrored, sample_field(values[:, :, ::-1], points, (False,))[0], atol=1e-5
    )


@cpu_kernel
def apply_logistic(values: Float1D) -> None:
    for i in range(len(values)):
        values[i] = compute_logistic(values[i])


def test_the_logistic_function_matches_scipy():
    values = np.float32([*np.linspace(-40, 40, 100_001), -1e30, 1e30])
    expected = expit(values.astype(float))
    apply_logistic(values)
    np.testing.assert_allclose(values, expected, rtol=0, atol=2e-7)


def reduce_phantom(volume, on_working_grid, max_voxels):
    statistics = replace(
        build_statistics(SIDES, "abc", (4, 6, 6)), supervoxels_on_working_grid=on_working_grid
    )
    return build_working_volume(
        lambda box: volume[box.slices], volume.shape, (4, 3, 3), statistics, Slic(12), max_voxels
    )


@pytest.mark.parametrize("on_working_grid", [False, True])
def test_a_working_volume_does_not_depend_on_the_slab_size(on_working_grid):
    volume = np.pad(phantom(0)[0], ((0, 0), (31, 0), (0, 17)), constant_values=-1000)
    whole, in_slabs = (
        reduce_phantom(volume, on_working_grid, limit) for limit in (volume.size, 30_000)
    )
    assert whole.block == (1, 2, 2) and whole.start[1] > 20
    np.testing.assert_equal(in_slabs.to_arrays(), whole.to_arrays())
    covered = volume[whole.get_scan_box(volume.shape).slices]
    assert np.array_equal(whole.image[:, 20, 20], covered[:, 40:42, 40:42].mean(axis=(1, 2)))
    assert np.count_nonzero(covered > -500) == np.count_nonzero(volume > -500)


@pytest.mark.parametrize("on_working_grid", [False, True])
def test_a_volume_with_nan_is_rejected(on_working_grid):
    volume = phantom(0)[0].astype(np.float32)
    volume[0, 0, 0] = np.nan
    with pytest.raises(ParameterError, match="NaN"):
        reduce_phantom(volume, on_working_grid, volume.size)


SIDES = [
    (1, (5, 15), (5, 15), (5, 15)),
    (2, (5, 15), (5, 15), (46, 56)),
    (3, (20, 30), (5, 15), (26, 35)),
]


@pytest.mark.parametrize(
    ("names", "mirrored"),
    [
        (["kidney_right", "kidney_left", "spine"], True),
        (["Parotid_R", "Parotid_L", "Cord"], True),
        (["RightEye", "LeftEye", "nose"], True),
        (["liver", "spleen", "spine"], False),
        (["kidney_right", "spleen", "spine"], False),
        (["left ventricle", "spleen", "right ventricle"], False),
    ],
)
def test_mirroring_requires_paired_names_and_positions(names, mirrored):
    statistics = build_statistics(SIDES, names)
    assert statistics.mirrored == mirrored
    assert statistics.partners == ((0, 2, 1, 3) if mirrored else (0, 1, 2, 3))


def test_sizes_follow_the_organs_and_the_spacing():
    spread = [(1, (0, 10), (0, 10), (0, 10)), (2, (30, 40), (30, 40), (51, 61))]
    assert build_statistics(spread, "ab", (3, 3, 3)).supervoxel_mm == 7.5
    assert build_statistics(spread, "ab", (0.75, 0.75, 0.75)).supervoxel_mm == 1.88
    case = {
        **compute_case_statistics(np.ones((9, 9, 9), np.uint8), (2.5, 0.7, 0.7), 4),
        "box_mm3": 300.0**3,
    }
    statistics = DatasetStatistics.from_cases([case], "a")
    assert statistics.spacing_mm == (2.5, 2.8, 2.8)
    assert (statistics.get_block((2.5, 0.7, 0.7)), statistics.get_block((1, 5, 2.8))) == (
        (1, 4, 4),
        (2, 1, 1),
    )


def test_min_slices_is_bounded_by_the_organ_height():
    statistics = build_statistics(SIDES, "abc")
    assert [statistics.get_min_slices(mm) for mm in (0.5, 2.5, 5)] == [15, 3, 3]
    flat = DatasetStatistics.from_cases(
        [compute_case_statistics(np.ones((1, 30, 30), np.uint8), (3, 1, 1), 15)], "a"
    )
    assert flat.get_min_slices(2.5) <= 1


def test_an_outline_is_learnt_only_from_slices_that_have_the_organ():
    rng = np.random.default_rng(0)
    radius, height = features = rng.uniform(size=(2, 6000)).astype(np.float32)
    rows = [VoxelRows(features.T, (radius < 0.5) & (height < 0.5), height < 0.5, 1)]
    corners = np.array([[0.1, 0.1], [0.1, 0.9], [0.9, 0.1], [0.9, 0.9]], np.float32)
    whole, outline, extent = (
        (fit(rows, Boosting(20, 0.3, 1), 0).predict_sum(corners)[:, 0] > 0).tolist()
        for fit in (fit_organ, fit_outline, fit_extent)
    )
    assert whole == [True, False, False, False]
    assert outline == [True, True, False, False]
    assert extent == [True, False, True, False]


def test_only_connected_organs_lose_small_components():
    statistics = build_statistics(
        [SIDES[0], (2, *SIDES[1][1:]), (2, *SIDES[2][1:])], ["whole", "split"]
    )
    assert statistics.one_piece == (False, True, False)
    probabilities = np.zeros((20, 9, 30), np.float32)
    probabilities[4:16, 2:7, 2:12] = probabilities[4:16, 2:7, 20:25] = 0.9
    working = SimpleNamespace(
        xp=np, image=probabilities, spacing_mm=np.full(3, 3.0), start=(0, 0, 0), block=(1, 1, 1)
    )
    box = Box.from_shape(probabilities.shape)
    for organ, count in [(1, 1), (2, 2)]:
        maps = ProbabilityMaps((organ,), (box,), probabilities.ravel(), np.float32([0.9]))
        labels = rasterize_labels(
            assign_classes(working, statistics, maps, [organ]), box, range(3)
        ).labels
        assert ndimage.label(labels == organ)[1] == count
        assert not assign_classes(working, statistics, maps, []).classes.any()


def test_borders_lie_where_interpolated_margins_are_equal():
    z, y, x = np.indices((12, 24, 40))
    side = (0.9 * z + 0.5 * y + 0.3 * x - 17.03).astype(np.float32)
    coarse = side.reshape(6, 2, 8, 3, 10, 4).mean(axis=(1, 3, 5))
    decision = Decision(
        (coarse > 0).astype(np.int32) * 5, np.abs(coarse), (1, 0, 2), (2, 3, 4), None
    )
    labels, extents = rasterize_labels(decision, Box.from_shape((14, 24, 45)), range(6))
    assert extents == compute_extents(labels)
    assert np.array_equal(labels[2:12, 2:22, 4:40], (side > 0)[1:11, 2:22, 2:38] * 5)
    assert not labels[13].any()


def test_labels_do_not_depend_on_the_number_of_threads():
    path = Path(__file__).parents[2] / "jobs/released/cascade.model"
    model = OrganModel.from_bytes(path.read_bytes(), path).to_cascade()
    expected, actual = (segment_volume(phantom(3)[0], (4, 3, 3), model, count) for count in (1, 3))
    assert len(expected.extents) == 7
    np.testing.assert_equal(tuple(actual), tuple(expected))
