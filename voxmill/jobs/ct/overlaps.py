"""How many voxels of each organ each supervoxel contains."""

from functools import partial

import numpy as np

from voxmill.jobs.ct.dataset import Organs, convert_to_classes
from voxmill.jobs.ct.features import plan_cell_table, read_regions
from voxmill.jobs.ct.images import LabelMap, PlannedImage
from voxmill.jobs.ct.slic import PlannedSupervoxels, Supervoxels
from voxmill.jobs.plan import Lazy, Planner
from voxmill.kernels.arrays import Array
from voxmill.kernels.volume.boxes import Box
from voxmill.kernels.volume.regions import count_class_voxels
from voxmill.storage.store import Stage
from voxmill.storage.store.arrays import StoredArray

OVERLAPS = Stage("overlaps", 1)


def plan_overlaps(
    planner: Planner,
    supervoxels: PlannedSupervoxels,
    labels: PlannedImage[LabelMap],
    organs: Organs,
) -> Lazy[StoredArray]:
    """Return a table over the cells, with the voxel count of each class."""
    # Most of the work is resampling the labels, which is done on the host.
    planner, ids = planner.on_cpu, list(organs)
    return plan_cell_table(
        planner,
        planner.get_entry(OVERLAPS, supervoxels.key, labels.key, ids),
        supervoxels,
        np.dtype((np.int32, (len(ids) + 1,))),
        Lazy(partial, _count_overlaps, supervoxels.value, labels.value, ids),
    )


def _count_overlaps(
    supervoxels: Supervoxels, labels: LabelMap, ids: list[int], device: str, cells: Box
) -> Array:
    voxels = supervoxels.cells.get_voxel_box(supervoxels.cells.expand_box(cells, 1))
    regions = read_regions(device, supervoxels, cells, np.ones(cells.shape, bool), voxels)
    classes = convert_to_classes(labels.resample(supervoxels.scan.grid, voxels), ids)
    return count_class_voxels(regions, cells.size, classes, len(ids) + 1).reshape(*cells.shape, -1)
