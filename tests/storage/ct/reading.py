"""Compares our readers with SimpleITK."""

import numpy as np
import SimpleITK as sitk

from voxmill.storage.ct.geometry import resample_nearest
from voxmill.storage.ct.images.readers import open_volume
from voxmill.storage.ct.labels.readers import open_structures


def read_whole(path, **options):
    volume = open_volume(path, **options)
    (voxels,) = volume.read_slabs([0, volume.grid.shape[0]])
    assert (voxels.shape, voxels.dtype) == (volume.grid.shape, volume.dtype)
    return voxels


def read_labels(labels, image, ids):
    """Named labels as one map, on the grid of the scan's file."""
    scan = open_volume(image)
    volume = open_structures(labels, ids, scan)
    count = volume.grid.shape[0]
    voxels = np.concatenate(list(volume.read_slabs([0, count // 3, count])))
    return resample_nearest(voxels.__getitem__, volume.grid, scan.grid, [slice(None)] * 3)


def assert_same_as_image(path, image):
    np.testing.assert_allclose(read_whole(path), sitk.GetArrayViewFromImage(image), atol=1e-3)
    grid = open_volume(path).grid
    for index in np.vstack([np.zeros(3, int), np.diag(np.subtract(grid.shape, 1))]).tolist():
        expected = image.TransformIndexToPhysicalPoint(index[::-1])
        np.testing.assert_allclose((grid.affine @ (*index, 1))[:3], expected, atol=1e-3)
