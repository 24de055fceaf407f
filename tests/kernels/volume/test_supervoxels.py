import nibabel
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage
from skimage import measure, segmentation

from tests.kernels.references import slic as reference
from voxmill.errors import ParameterError
from voxmill.jobs.ct.chunks import split_into_tiles
from voxmill.kernels.volume.boxes import Box
from voxmill.kernels.volume.cells import CellGrid
from voxmill.kernels.volume.mask_metrics import compute_region_dice
from voxmill.kernels.volume.regions import count_class_voxels
from voxmill.kernels.volume.smoothing import smooth_volume
from voxmill.kernels.volume.supervoxels import ChunkedSlic, Slic, supervoxels

shapes = st.tuples(st.integers(1, 24), st.integers(1, 40), st.integers(1, 48))
spacings = st.tuples(*[st.sampled_from([0.6, 1.0, 2.5, 4.0, 9.0])] * 3)
seeds = st.integers(0, 1000)


def make_random_field(shape, seed, contrast=2500, noise=60):
    rng = np.random.default_rng(seed)
    smooth_part = ndimage.gaussian_filter(rng.normal(size=shape), 1.5) * contrast
    return (smooth_part + rng.normal(0, noise, shape)).astype(np.float32)


def compute_achievable_dice(ids, labels):
    counts = count_class_voxels(
        ids - ids.min(), int(np.ptp(ids)) + 1, labels, int(labels.max()) + 1
    )
    return np.nanmean(compute_region_dice(counts, counts.argmax(axis=1))[1:])


@given(shapes, spacings, seeds, st.sampled_from([10, 100]))
def test_each_cell_has_one_connected_supervoxel_within_one_cell(shape, spacing, seed, compactness):
    ids = supervoxels(make_random_field(shape, seed), spacing, Slic(compactness_hu=compactness))
    cells = CellGrid.from_scan(shape, spacing, 7.5)
    assert np.array_equal(np.unique(ids), np.arange(1, cells.count + 1))
    assert measure.label(ids, connectivity=1).max() == cells.count
    cell_indices = np.unravel_index(ids - 1, cells.shape)
    for edges, coordinates, cell_index in zip(
        cells.edges, np.indices(shape), cell_indices, strict=True
    ):
        assert np.abs(np.searchsorted(edges, coordinates, "right") - 1 - cell_index).max() <= 1


@given(
    shapes, spacings, seeds, st.tuples(st.integers(6, 24), st.integers(9, 40), st.integers(9, 48))
)
def test_chunks_that_see_only_their_neighbours_give_the_same_labels(shape, spacing, seed, chunk):
    volume, params = (
        make_random_field(shape, seed),
        Slic(size_mm=5, compactness_hu=30, iterations=3),
    )
    steps = ChunkedSlic.from_scan(shape, spacing, params)
    owners = [
        box for box in map(steps.cells.get_owned_cells, split_into_tiles(shape, chunk)) if box.size
    ]
    sums = {}

    def read(box):
        return volume[box.slices]

    def select_sums(cells):
        return [part for owned, part in sums.items() if owned.intersect(cells).size]

    for _ in range(params.iterations):
        sums = {
            o: steps.refine_centres(
                steps.sample_voxels(read, o), o, select_sums(steps.get_refine_dependencies(o))
            )
            for o in owners
        }
    ids = np.zeros(shape, np.int32)
    for box in split_into_tiles(shape, chunk):
        ids[box.slices] = steps.label_box(read, box, select_sums(steps.get_label_dependencies(box)))
    assert np.array_equal(ids, supervoxels(volume, spacing, params))


@pytest.mark.parametrize("spacing", [(2.5, 0.7, 1.1), (3.0, 2.0, 1.5)])
def test_labels_match_the_float64_reference_except_for_orphans(spacing):
    volume, params = make_random_field((15, 45, 38), 1, contrast=900, noise=10), Slic()
    steps = ChunkedSlic.from_scan(volume.shape, spacing, params)
    expected = reference.slic(volume, spacing, steps.cells, params, steps.sample_steps)
    components = measure.label(expected, connectivity=1)
    in_main_component = (
        np.bincount(components.ravel())[components] > np.bincount(expected.ravel())[expected] / 2
    )
    assert in_main_component.mean() > 0.9
    assert (supervoxels(volume, spacing) == expected)[in_main_component].mean() > 0.999


def test_a_constant_volume_keeps_the_grid_in_mm():
    ids = supervoxels(np.full((6, 30, 40), 40), (2.5, 1.0, 0.75))
    assert np.array_equal(
        ids, np.arange(1, 33).reshape(2, 4, 4).repeat(3, 0).repeat([7, 8, 7, 8], 1).repeat(10, 2)
    )


def test_no_supervoxel_crosses_a_sharp_edge():
    z, y, x = np.indices((16, 40, 50))
    bone = 2 * z + y + 0.7 * x > 52
    ids = supervoxels(bone * 700, (2.0, 1.0, 1.0), Slic(smoothing_mm=0))
    assert not set(ids[bone]) & set(ids[~bone])


def test_achievable_dice_on_a_real_scan_is_at_least_scikit_images(data):
    scan, labels = (
        np.asanyarray(nibabel.load(data / "ct/abdomen-small" / name).dataobj).T
        for name in ("example_ct_sm.nii.gz", "example_seg.nii.gz")
    )
    actual = supervoxels(scan, (3, 3, 3), Slic(size_mm=9))
    peer = segmentation.slic(scan.clip(-1000, 1000), actual.max(), 0.05, channel_axis=None)
    assert compute_achievable_dice(actual, labels) >= compute_achievable_dice(peer, labels) > 0.6


@given(shapes, spacings, seeds, st.tuples(*[st.integers(1, 3)] * 3))
def test_smoothing_matches_scipy_on_any_part(shape, spacing, seed, steps):
    volume = make_random_field(shape, seed)
    expected = ndimage.gaussian_filter(
        volume.astype(float), 1.5 / np.array(spacing), mode="nearest", truncate=3
    )
    part = Box(tuple(n // 3 for n in shape), shape)
    expected_part = expected[part.slices][:: steps[0], :: steps[1], :: steps[2]]
    np.testing.assert_allclose(
        smooth_volume(volume, 1.5, spacing, part, steps), expected_part, atol=1e-3
    )


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Slic(size_mm=0), "size_mm must be a number from 0.02 to 500"),
        (lambda: Slic(window_hu=(5, 5)), "window_hu must rise"),
        (lambda: supervoxels(np.zeros((4, 4)), (1, 1, 1)), "axes"),
        (lambda: supervoxels(np.zeros((4, 4, 4)), (1, 0, 1)), "spacings"),
        (lambda: supervoxels(np.full((4, 4, 4), np.nan), (1, 1, 1)), "NaN"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises(ParameterError, match=message):
        call()
