import itertools

import numpy as np
import pytest

from voxmill.kernels.volume.boxes import Box
from voxmill.kernels.volume.label_runs import LabelBounds, find_runs

SHAPES = [(1, 1, 1), (3, 1, 9), (4, 7, 1), (5, 131, 37)]
LABEL_COUNT = 6


def list_runs(labels, label):
    runs = []
    for z, y in np.ndindex(labels.shape[:2]):
        x = 0
        for value, group in itertools.groupby(labels[z, y]):
            length = len(list(group))
            if value == label:
                runs.append([z, y, x, length])
            x += length
    return runs


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("values", [(-1, 0, 2, 5), (3,), (-1,)])
def test_runs_are_grouped_by_label_in_raster_order(shape, values):
    labels = np.random.default_rng(0).choice(np.int32(values), shape)[:, ::-1]
    table, ranges = find_runs(labels, LABEL_COUNT)
    assert ranges.shape == (LABEL_COUNT, 2)
    for label, (first, stop) in enumerate(ranges):
        assert table[first:stop].tolist() == list_runs(labels, label)


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("labelled_count", [0, 1, 7])
def test_boxes_bound_the_labelled_voxels_of_each_range_of_planes(shape, labelled_count):
    labels = np.full(shape, -1, np.int32)
    voxels = np.random.default_rng(1).integers(0, shape, (labelled_count, 3))
    labels[tuple(voxels.T)] = np.arange(labelled_count)
    bounds = LabelBounds(labels)
    for first, stop in itertools.combinations(range(shape[0] + 2), 2):
        selected = voxels[(voxels[:, 0] >= first) & (voxels[:, 0] < stop)]
        expected = Box.from_points(selected) if len(selected) else Box.from_shape((0, 0, 0))
        assert bounds.get_box(first, stop) == expected
