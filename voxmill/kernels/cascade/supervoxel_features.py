"""A supervoxel's features: its histogram, its position in the body, and long-range context."""

import functools

import numpy as np

from voxmill.kernels.arrays import Array, Double1D, Float2D, Float3D, Int2D, Long1D, upload_constant
from voxmill.kernels.backends.dispatch import kernel
from voxmill.kernels.cascade.context_columns import (
    CENTRE,
    DIRECTIONS_14,
    FACES,
    VALUE,
    Column,
    ContextColumns,
    apply_operation,
)
from voxmill.kernels.cascade.context_sampling import Fields
from voxmill.kernels.cascade.dataset_statistics import DatasetStatistics
from voxmill.kernels.cascade.frames import BODY_COLUMNS, write_body_position
from voxmill.kernels.cascade.tiles import (
    MIRRORED,
    Augmentation,
    Batch,
    get_augmentation_index,
    get_point,
)
from voxmill.kernels.cascade.working_volume import WorkingVolume
from voxmill.kernels.estimators.tree_loops import TILE_ROWS
from voxmill.kernels.loops import BLOCK_COUNT, BLOCK_INDEX, BLOCK_SIZE, THREAD_INDEX
from voxmill.kernels.volume.boxes import Box
from voxmill.kernels.volume.regions import Histogram

WINDOWS_HU = {"soft tissue": (-200, 200), "bone": (150, 700), "air": (-800, -200)}


def _get_rings(*radii: float) -> list[tuple[Array, float]]:
    return [(CENTRE, 0), *((DIRECTIONS_14, radius) for radius in radii)]


# Each field's window, its sigma, and its samples' directions and radii, in units of `far_mm`.
_FIELDS: list[tuple[str, float, list[tuple[Array, float]]]] = [
    ("soft tissue", 0.6, [(FACES, 2)]),
    ("soft tissue", 1.6, _get_rings(4, 8)),
    ("bone", 1.6, _get_rings(3, 7)),
    ("air", 1.6, _get_rings(4, 8)),
    ("bone", 4, _get_rings(13)),
    ("air", 4, [*_get_rings(15), (FACES, 25)]),
]


def get_supervoxel_widths(statistics: DatasetStatistics) -> dict[str, int]:
    """The number of columns in each family of features, in their order."""
    local_widths = {"histogram": len(Histogram().names()), "place in the body": BODY_COLUMNS}
    return local_widths | _plan_columns(statistics.far_mm).widths


class SupervoxelFeatures:
    """Filters a working volume once, and then computes batches of rows."""

    def __init__(self, working: WorkingVolume, statistics: DatasetStatistics) -> None:
        xp, unit = working.xp, statistics.far_mm
        self.augmentation = Augmentation(6, 0.05, truncated_fraction=0.2, max_end_mm=20 * unit)
        self._working, self._columns = working, _plan_columns(unit)
        self._width = sum(get_supervoxel_widths(statistics).values())
        self._sections = xp.asarray(working.sections.astype(np.float32))
        sigmas_mm = [sigma * unit for _, sigma, _ in _FIELDS]
        is_decimated = [sigma > 1 for _, sigma, _ in _FIELDS]
        self._fields = Fields(
            xp, Box.from_shape(working.image.shape), working.spacing_mm, sigmas_mm, is_decimated
        )
        clipped = xp.empty(working.image.shape, np.float32)
        for name, window in WINDOWS_HU.items():
            xp.clip(working.image, *map(np.float32, window), out=clipped)
            for field in (
                i for i, (window_name, _, _) in enumerate(_FIELDS) if window_name == name
            ):
                self._fields.fill_blurred(field, clipped)

    def compute(self, batch: Batch, supervoxels: Array) -> Array:
        """Float32 (tile, feature, row). The tiles index the list `supervoxels`."""
        working, xp, tile_count = self._working, self._working.xp, len(batch.tiles)
        points = xp.empty((tile_count, 3, TILE_ROWS), np.float32)
        features: Array = xp.empty((tile_count, self._width, TILE_ROWS), np.float32)
        _describe_supervoxels.with_grid(tile_count, TILE_ROWS)(
            batch.tiles,
            batch.augmentation,
            supervoxels,
            working.centres_mm,
            working.histograms,
            self._sections,
            upload_constant(xp, working.spacing_mm),
            points,
            features,
        )
        first, no_organs = working.histograms.shape[1] + BODY_COLUMNS, xp.empty(0, np.float32)
        self._columns.compute(self._fields, batch, points, no_organs, first, features)
        return features


@functools.lru_cache(8)
def _plan_columns(unit_mm: float) -> ContextColumns:
    plan = ContextColumns()
    families: dict[str, list[Column]] = {name: [] for name in WINDOWS_HU}
    for field, (name, _, rings) in enumerate(_FIELDS):
        offsets = (directions * radius * unit_mm for directions, radius in rings)
        families[name] += apply_operation(VALUE, plan.add_samples(field, *offsets))
    plan.set_columns(families)
    return plan


@kernel
def _describe_supervoxels(
    tiles: Int2D,
    augmentation: Float3D,
    supervoxels: Long1D,
    centres_mm: Float2D,
    histograms: Float2D,
    sections: Float2D,
    spacing_mm: Double1D,
    points: Float3D,
    features: Float3D,
) -> None:
    for tile in range(BLOCK_INDEX, tiles.shape[0], BLOCK_COUNT):
        frames = augmentation[get_augmentation_index(augmentation, tile)]
        for i in range(THREAD_INDEX, TILE_ROWS, BLOCK_SIZE):
            supervoxel = np.uintp(supervoxels[get_point(tiles[tile], i)])
            for axis in range(3):
                points[tile, axis, i] = centres_mm[axis, supervoxel]
            for column in range(histograms.shape[1]):
                features[tile, column, i] = histograms[supervoxel, column]
            write_body_position(
                sections,
                spacing_mm[0],
                frames,
                i,
                tiles[tile, MIRRORED],
                points[tile, 0, i],
                points[tile, 1, i],
                points[tile, 2, i],
                features[tile],
                histograms.shape[1],
            )
