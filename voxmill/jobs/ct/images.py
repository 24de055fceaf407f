"""Scans and label maps in the store, and writing label maps on a scan's own grid."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Self

import numpy as np

from voxmill.jobs.ct.ingestion import get_slab_edges
from voxmill.jobs.gpu_tasks import read_to_device
from voxmill.jobs.plan import Deferred
from voxmill.kernels.arrays import Array
from voxmill.kernels.volume.boxes import Box
from voxmill.kernels.volume.intensity import IntensityLevels
from voxmill.storage.ct.geometry import Grid, Orientation, resample_nearest
from voxmill.storage.outputs.ownership import write_output
from voxmill.storage.store import Entry
from voxmill.storage.store.arrays import StoredArray


@dataclass(frozen=True)
class PlannedImage[T]:
    """What planning needs of a scan or label map, whose `value` may not be computed yet."""

    path: Path
    grid: Grid
    key: str
    value: Deferred[T] | T


@dataclass(frozen=True)
class Image:
    """A file's voxels in the store, in the canonical orientation."""

    path: Path
    array: StoredArray
    file_grid: Grid
    grid: Grid
    """That of the array: the file's, reoriented, and for a sheared scan made orthogonal."""

    @property
    def key(self) -> str:
        return self.array.entry.name

    def as_planned(self) -> PlannedImage[Self]:
        return PlannedImage(self.path, self.grid, self.key, self)


@dataclass(frozen=True)
class Scan(Image):
    levels: IntensityLevels
    identity: str
    """Equal for two files with the same voxels, whatever their format and axis order."""
    is_normalised: bool = False
    """Whether `read` maps this scan's air and soft tissue to their values in HU."""

    @property
    def key(self) -> str:
        return get_scan_key(self.array.entry, self.is_normalised)

    def read(self, box: Box, device: str = "cpu") -> Array:
        values = read_to_device(device, self.array, box).astype(np.float32, copy=False)
        return self.levels.to_hu(values) if self.is_normalised else values


@dataclass(frozen=True)
class LabelMap(Image):
    ids: tuple[int, ...]
    """The label ids that it contains, without the background."""

    def resample(self, grid: Grid, box: Box) -> Array:
        """Return the labels at the voxels of `box` in another grid."""
        return resample_nearest(self.array.read, self.grid, grid, box.slices).astype(np.int32)


def get_scan_key(entry: Entry, is_normalised: bool) -> str:
    """Return what stands for a scan in the keys of later stages."""
    return entry.name + " normalised" * is_normalised


def iterate_file_slabs(scan: Scan, read_labels: Callable[[Box], Array]) -> Iterator[Array]:
    """Yield labels on `scan.grid` as slabs in the layout of the scan's own file."""
    orientation = Orientation.from_grid(scan.file_grid)
    for span in pairwise(get_slab_edges(orientation)):
        canonical = resample_nearest(
            lambda slices: read_labels(Box.from_slices(slices)),
            scan.grid,
            orientation.grid,
            orientation.get_canonical_box(*span),
        )
        yield orientation.to_file(canonical)


def write_label_map(path: Path, scan: Scan, array: StoredArray) -> Path:
    """Stream labels on `scan.grid` to a NIfTI file on the scan's own grid."""
    from voxmill.storage.ct.images.nifti import write_nifti

    slabs = iterate_file_slabs(scan, lambda box: array.read(box.slices))
    with write_output(path) as draft:
        write_nifti(draft, scan.file_grid, array.dtype, slabs, reference=scan.path)
    return path
