import itertools
import json
import pickle

import numpy as np
import pytest
import SimpleITK as sitk
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.transform import Rotation

from voxmill.storage.ct.geometry import (
    Grid,
    Orientation,
    compute_overlap_fraction,
    orthogonalize_grid,
    resample_linear,
    resample_nearest,
)

WHOLE = (slice(None),) * 3
ALL_ORDERS = list(
    itertools.product(itertools.permutations(range(3)), itertools.product((1, -1), repeat=3))
)


def make_grid(shape, spacing=(3, 2, 1), centre=(0, 0, 0), degrees=(0, 0, 0), order=None):
    axes, signs = order or ((2, 1, 0), (1, 1, 1))
    rotation = Rotation.from_euler("xyz", degrees, degrees=True).as_matrix()
    affine = np.eye(4)
    affine[:3, :3] = rotation @ np.eye(3)[:, axes] * signs * spacing
    affine[:3, 3] = centre - affine[:3, :3] @ np.subtract(shape, 1) / 2
    return Grid(shape, affine)


def make_numbered_array(grid):
    return np.arange(1, np.prod(grid.shape) + 1, dtype=np.int32).reshape(grid.shape)


def as_image(grid):
    image = sitk.GetImageFromArray(make_numbered_array(grid))
    image.SetSpacing(grid.spacing_mm[::-1])
    image.SetOrigin(grid.affine[:3, 3].tolist())
    image.SetDirection((grid.affine[:3, :3] / grid.spacing_mm)[:, ::-1].ravel().tolist())
    return image


def test_grid_round_trips_through_json_and_pickle():
    grid = make_grid((3, 4, 5), degrees=(5, 7, 11))
    for copy in (
        Grid.from_json(json.loads(json.dumps(grid.to_json()))),
        pickle.loads(pickle.dumps(grid)),
    ):
        assert copy == grid
        assert hash(copy) == hash(grid)
        assert not copy.affine.flags.writeable
    assert grid.spacing_mm == pytest.approx((3, 2, 1))


def test_matching_allows_rounding_but_not_drift():
    grid = make_grid((300, 512, 512), (0.6, 0.7, 0.7), (10, -200, 900), (5, 7, 11))
    assert grid.matches(Grid(grid.shape, grid.affine.astype(np.float32)))
    assert not grid.matches(Grid(grid.shape, grid.affine @ np.diag([1.001, 1, 1, 1])))
    assert not grid.matches(Grid((299, 512, 512), grid.affine))


@pytest.mark.parametrize("diagonal", [(1, 0, 1, 1), (1, np.nan, 1, 1)])
def test_impossible_grids_are_refused(diagonal):
    with pytest.raises(ValueError, match=r"size is 0|finite"):
        Grid((2, 2, 2), np.diag(diagonal))


@pytest.mark.parametrize("degrees", [(0, 0, 0), (12, -20, 9)])
def test_all_48_axis_orders_are_reoriented_as_in_simpleitk(degrees):
    for order in ALL_ORDERS:
        grid = make_grid((3, 4, 5), centre=(7, -8, 9), degrees=degrees, order=order)
        orientation, voxels = Orientation.from_grid(grid), make_numbered_array(grid)
        expected = sitk.DICOMOrient(as_image(grid), "LPS")
        inside = orientation.to_canonical(voxels)
        np.testing.assert_array_equal(inside, sitk.GetArrayFromImage(expected))
        np.testing.assert_allclose(
            (orientation.grid.affine @ (2, 1, 0, 1))[:3],
            expected.TransformIndexToPhysicalPoint((0, 1, 2)),
        )
        assert np.shares_memory(inside, voxels)
        np.testing.assert_array_equal(orientation.to_file(inside), voxels)
        np.testing.assert_array_equal(
            inside[orientation.get_canonical_box(0, 2)], orientation.to_canonical(voxels[:2])
        )


def make_triples(values):
    return st.tuples(values, values, values)


grids = st.builds(
    make_grid,
    shape=make_triples(st.integers(2, 12)),
    spacing=make_triples(st.sampled_from([0.731, 1.013, 2.477])),
    centre=make_triples(st.integers(-20, 20).map(lambda n: n * 0.1371)),
    degrees=st.sampled_from([(0, 0, 0), (0, 0, 17), (31, -8, 50)]),
    order=st.sampled_from(ALL_ORDERS),
)


@given(grids, grids, make_triples(st.integers(0, 1)))
def test_resampling_agrees_with_simpleitk_in_any_box(source, target, corner):
    expected = sitk.Resample(
        as_image(source), as_image(target), interpolator=sitk.sitkNearestNeighbor
    )
    read = make_numbered_array(source).__getitem__
    whole = resample_nearest(read, source, target, WHOLE)
    box = tuple(slice(start, start + 3) for start in corner)
    np.testing.assert_array_equal(resample_nearest(read, source, target, box), whole[box])
    # Centres that lie exactly between two voxels may go either way.
    references = [sitk.GetArrayFromImage(expected)]
    for perturbation in itertools.product((-1e-3, 1e-3), repeat=3):
        shift = sitk.TranslationTransform(3, (source.affine[:3, :3] @ perturbation).tolist())
        moved = sitk.Resample(as_image(source), as_image(target), shift, sitk.sitkNearestNeighbor)
        references.append(sitk.GetArrayFromImage(moved))
    assert (whole == references).any(axis=0).all()


@given(
    grids, make_triples(st.sampled_from([0, 0.004, -0.2, 0.45])), make_triples(st.integers(0, 1))
)
def test_sheared_grid_is_orthogonalized_and_labels_round_trip(grid, shears, corner):
    skew = np.eye(4)
    skew[[1, 2, 2], [0, 0, 1]] = np.multiply(shears, grid.spacing_mm[0]) / grid.spacing_mm[2]
    sheared = Orientation.from_grid(Grid(grid.shape, grid.affine @ skew)).grid
    orthogonal = orthogonalize_grid(sheared)
    axes = orthogonal.affine[:3, :3] / orthogonal.spacing_mm
    np.testing.assert_allclose(axes.T @ axes, np.eye(3), atol=np.sin(np.radians(1)))
    assert orthogonalize_grid(orthogonal) is orthogonal

    def compute_positions(item):
        return (
            np.moveaxis(np.indices(item.shape), 0, -1) @ item.affine[:3, :3].T + item.affine[:3, 3]
        )

    ramp = (compute_positions(sheared) @ (1, -2, 3)).__getitem__
    actual = resample_linear(ramp, sheared, orthogonal, WHOLE, 1e9)
    inside = np.abs(actual) < 1e3
    np.testing.assert_allclose(
        actual[inside], (compute_positions(orthogonal) @ (1, -2, 3))[inside], atol=0.02
    )
    assert inside.any()
    box = tuple(slice(start, start + 3) for start in corner)
    np.testing.assert_array_equal(resample_linear(ramp, sheared, orthogonal, box, 1e9), actual[box])
    back = resample_nearest(make_numbered_array(orthogonal).__getitem__, orthogonal, sheared, WHOLE)
    assert back.all()
    moved = compute_positions(orthogonal).reshape(-1, 3)[back - 1] - compute_positions(sheared)
    assert np.abs(moved @ np.linalg.inv(orthogonal.affine[:3, :3]).T).max() < 0.501


def test_resampling_reads_only_what_the_box_needs():
    source = make_grid((40, 50, 60), order=((2, 1, 0), (-1, 1, -1)))
    target = make_grid((40, 50, 60))
    boxes = []

    def read(box):
        boxes.append(box)
        return make_numbered_array(source)[box]

    result = resample_nearest(read, source, target, np.s_[0:4, 10:15, 0:6])
    assert boxes == [np.s_[36:40, 10:15, 54:60]]
    np.testing.assert_array_equal(
        result, make_numbered_array(source)[::-1, :, ::-1][0:4, 10:15, 0:6]
    )


def test_disjoint_grids():
    scan, far = make_grid((4, 5, 6)), make_grid((4, 5, 6), centre=(0, 0, 500))
    assert compute_overlap_fraction(scan, far) == 0
    assert not resample_nearest(make_numbered_array(far).__getitem__, far, scan, WHOLE).any()


def test_overlap_is_measured_on_the_smaller_grid():
    scan = make_grid((300, 512, 512))
    assert compute_overlap_fraction(scan, make_grid((2, 2, 2), centre=(9, 9, 9))) == 1
    assert compute_overlap_fraction(scan, make_grid(scan.shape, centre=(0, 0, 450))) == 0.5
