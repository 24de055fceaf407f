"""Scans written and read by libraries that are not ours."""

from collections import Counter
from contextlib import contextmanager

import nibabel
import numpy as np
import SimpleITK as sitk
from distributed import get_task_stream

SPACING = (4.0, 3.0, 3.0)
AFFINE = np.diag([*SPACING, 1])[[2, 1, 0, 3]]


def write_image(path, voxels, orientation="LPS", spacing=SPACING, origin=(0, 0, 0)):
    """`voxels` run superior, posterior, left. The file holds them in another order if asked."""
    image = sitk.GetImageFromArray(voxels)
    image.SetSpacing(spacing[::-1])
    image.SetOrigin(origin)
    path.parent.mkdir(parents=True, exist_ok=True)
    sitk.WriteImage(sitk.DICOMOrient(image, orientation), path)
    return path


def read_image(path):
    return sitk.GetArrayFromImage(sitk.DICOMOrient(sitk.ReadImage(path), "LPS"))


def assert_same_grid(output, scan):
    actual, expected = nibabel.load(output), sitk.ReadImage(scan)
    assert actual.shape == expected.GetSize()
    for corner in np.ndindex(2, 2, 2):
        voxel = (np.multiply(corner, actual.shape) - corner).tolist()
        position = (actual.affine @ [*voxel, 1])[:3] * [-1, -1, 1]
        np.testing.assert_allclose(
            position, expected.TransformIndexToPhysicalPoint(voxel), atol=1e-3
        )


def compute_dice(first, second, label):
    a, b = first == label, second == label
    return 2 * np.sum(a & b) / (a.sum() + b.sum())


@contextmanager
def count_tasks(client):
    """Yield a dictionary that receives, for each task name, how many each worker ran."""
    task_counts = {}
    with get_task_stream(client) as stream:
        yield task_counts
    for task in stream.data:
        task_counts.setdefault(task["key"][0], Counter())[task["worker"]] += 1
