"""Features of single voxels: the image around them, and the previous stage's probabilities."""

from typing import Any

import numpy as np

from voxmill.kernels.arrays import (
    Array,
    Double1D,
    Float1D,
    Float2D,
    Float3D,
    Int1D,
    Int2D,
    Long1D,
    upload_constant,
)
from voxmill.kernels.backends.dispatch import kernel
from voxmill.kernels.cascade.appearance import filter_image, plan_appearance
from voxmill.kernels.cascade.components import filter_components
from voxmill.kernels.cascade.context_sampling import (
    get_strides,
    interpolate_trilinear,
    split_position,
)
from voxmill.kernels.cascade.dataset_statistics import DatasetStatistics
from voxmill.kernels.cascade.frames import (
    BODY_COLUMNS,
    get_axis_length,
    project_onto_axis,
    write_body_position,
)
from voxmill.kernels.cascade.order_statistics import find_typical_values
from voxmill.kernels.cascade.packing import (
    DEPTH,
    HEIGHT,
    OFFSET,
    WIDTH,
    X0,
    Y0,
    Z0,
    Packing,
    get_box_index,
)
from voxmill.kernels.cascade.probability_maps import ProbabilityMaps
from voxmill.kernels.cascade.supervoxel_features import WINDOWS_HU
from voxmill.kernels.cascade.tiles import (
    AREA_FACTOR,
    END_NOISE,
    GROUP,
    JITTER,
    MIRRORED,
    Augmentation,
    Batch,
    get_augmentation_index,
    get_point,
)
from voxmill.kernels.cascade.working_volume import WorkingVolume
from voxmill.kernels.estimators.tree_loops import TILE_ROWS
from voxmill.kernels.loops import BLOCK_COUNT, BLOCK_INDEX, BLOCK_SIZE, THREAD_INDEX, helper
from voxmill.kernels.volume.boxes import Box

_NOT_FOUND_MM = 1e4
# Columns of the table of organs. Probabilities are divided by _PEAK. _ORIGIN and _SCALE, each
# (z, y, x), convert mm to voxels of the map.
_CENTRE, _LOWER_END, _UPPER_END, _PEAK, _ORIGIN, _SCALE = 0, 3, 4, 5, 6, 9
# The families that follow the appearance, up to the landmarks.
_CONTEXT_WIDTHS = {
    "place in the organ": 6,
    "earlier probabilities": 2,
    "slice thickness": 1,
    "place in the body": BODY_COLUMNS,
}
_BODY_COLUMN, _LANDMARK_COLUMN = 9, 12


def get_voxel_widths(statistics: DatasetStatistics) -> dict[str, int]:
    """The number of columns in each family of features, in their order."""
    landmarks = {"place among the organs": 3 * len(statistics.landmarks[0])}
    return plan_appearance(statistics).widths | _CONTEXT_WIDTHS | landmarks


class VoxelFeatures:
    """Filters the image and measures a stage's input once, and then computes batches of rows."""

    def __init__(
        self, working: WorkingVolume, statistics: DatasetStatistics, maps: ProbabilityMaps
    ) -> None:
        xp, packing, spacing_mm = working.xp, maps.packing, working.spacing_mm
        self.augmentation = Augmentation(
            14,
            0.126,
            0.05,
            7 * statistics.far_mm,
            hu=12,
            end_mm=0.75 * statistics.near_mm,
            log_area=0.15,
        )
        self._xp, self._maps, self._spacing_mm = xp, maps, spacing_mm
        self._columns, self._width = (
            plan_appearance(statistics),
            sum(get_voxel_widths(statistics).values()),
        )
        self._fields = filter_image(working, statistics, maps.boxes)
        self._typical_hu = find_typical_values(
            packing, maps.values, maps.peaks, working.image, WINDOWS_HU["soft tissue"]
        )
        self._blurred = packing.blur(maps.values, statistics.near_mm / spacing_mm)
        # A scarce organ's probabilities are much higher on its training cases than on new ones.
        peaks = np.where(np.take(statistics.scarce, maps.organs), maps.peaks, 1)
        organs = np.column_stack(
            [
                _locate_cores(
                    packing, self._blurred, np.take(statistics.one_piece, maps.organs), spacing_mm
                ),
                peaks,
                [spacing_mm * box.start for box in maps.boxes],
                np.tile(1 / spacing_mm, (len(peaks), 1)),
            ]
        )
        coordinates = np.arange(max(working.image.shape)) * spacing_mm[:, None]
        float_tables = organs, _measure_axes(maps, spacing_mm), working.sections, coordinates
        int_tables = packing.first_slices, _list_landmarks(statistics, maps.organs)
        self._tables = (
            *(xp.asarray(table.astype(np.float32)) for table in float_tables),
            *(xp.asarray(table.astype(np.int32)) for table in int_tables),
        )

    def compute(self, batch: Batch, voxels: Array) -> Array:
        """Float32 (tile, feature, row). The tiles index `voxels`, which index the packed maps."""
        xp, maps, tile_count = self._xp, self._maps, len(batch.tiles)
        points = xp.empty((tile_count, 3, TILE_ROWS), np.float32)
        features: Array = xp.empty((tile_count, self._width, TILE_ROWS), np.float32)
        _describe_voxels.with_grid(tile_count, TILE_ROWS)(
            batch.tiles,
            batch.augmentation,
            voxels,
            maps.packing.box_table,
            maps.values,
            self._blurred,
            *self._tables,
            upload_constant(xp, self._spacing_mm),
            sum(self._columns.widths.values()),  # type: ignore[call-arg]
            points,
            features,
        )
        self._columns.compute(self._fields, batch, points, self._typical_hu, 0, features)
        return features


def _locate_cores(packing: Packing, blurred: Array, one_piece: Array, spacing_mm: Array) -> Array:
    """In mm, the centre (z, y, x) of each map's core, and then its lower and upper end."""
    thresholds = np.float32(0.3) * packing.find_peaks(blurred)
    cores = filter_components(packing, blurred, thresholds, np.where(one_piece, 1, 0.1))
    by_box, axes = packing.split_slices(packing.measure_slices(cores)), [0, 1, 2, 0, 0]
    rows = []
    for box, sums in zip(packing.boxes, by_box, strict=True):
        profile, mass = sums[:, 1], sums[:, 1].sum()
        centre = np.arange(len(profile)) @ profile / mass, *(sums[:, 2:].sum(axis=0) / mass)
        below = np.cumsum([0, *profile]) / mass
        ends = np.interp([0.03, 0.97], below, np.arange(len(below)) - 0.5)
        rows.append(np.add([*centre, *ends], np.take(box.start, axes)) * spacing_mm[axes])
    return np.array(rows)


def _measure_axes(maps: ProbabilityMaps, spacing_mm: Array) -> Array:
    """For each slice of each map, the organ's centre (y, x) in mm and its area in mm²."""
    by_box = maps.packing.split_slices(maps.packing.measure_slices(maps.values, squared=True))
    pairs = zip(maps.boxes, by_box, strict=True)
    return np.vstack([_measure_axis(box, sums, spacing_mm) for box, sums in pairs])


def _measure_axis(box: Box, sums: Array, spacing_mm: Array) -> Array:
    taps = np.exp(-0.5 * np.arange(-4, 5) ** 2)
    padded = np.pad(sums[:, 1:], ((4, 4), (0, 0)), "symmetric")
    smoothed = np.lib.stride_tricks.sliding_window_view(padded, len(taps), axis=0) @ taps
    # An empty slice gets the middle of the box.
    prior = 1e-12 * np.array(box.shape[1:])
    centres = (smoothed[:, 1:] + prior * (np.array(box.shape[1:]) - 1) / 2) / (
        smoothed[:, :1] + prior
    )
    area = sums[:, :1] * spacing_mm[1:].prod()
    return np.hstack([(centres + box.start[1:]) * spacing_mm[1:], area])


def _list_landmarks(statistics: DatasetStatistics, organs: tuple[int, ...]) -> Array:
    """For each map and then its mirrored view, the maps of its landmarks, or -1."""
    map_indices = np.full(len(statistics.partners), -1)
    map_indices[list(organs)] = range(len(organs))
    landmarks = np.array(
        [statistics.landmarks[statistics.get_canonical_organ(organ)] for organ in organs]
    )
    both = np.stack(
        [map_indices[landmarks], map_indices[np.take(statistics.partners, landmarks)]], axis=1
    )
    return both.reshape(2 * len(organs), -1)


@helper
def _sample_map(values: Any, box: Any, organ: Any, z_mm: Any, y_mm: Any, x_mm: Any) -> Any:
    z = split_position((z_mm - organ[_ORIGIN]) * organ[_SCALE], box[DEPTH])
    y = split_position((y_mm - organ[_ORIGIN + 1]) * organ[_SCALE + 1], box[HEIGHT])
    x = split_position((x_mm - organ[_ORIGIN + 2]) * organ[_SCALE + 2], box[WIDTH])
    corner = box[OFFSET] + (z[0] * box[HEIGHT] + y[0]) * box[WIDTH] + x[0]
    steps = get_strides(box[DEPTH], box[HEIGHT], box[WIDTH])
    return interpolate_trilinear(values, corner, steps, z[1], y[1], x[1])


@helper
def _find_highest_other(boxes: Any, values: Any, own_box: Any, z: Any, y: Any, x: Any) -> Any:
    maximum = np.float32(0)
    for other in range(boxes.shape[0]):
        voxel = get_box_index(boxes[other], z, y, x)
        if voxel >= 0 and other != own_box:
            maximum = max(maximum, values[np.uintp(voxel)])
    return maximum


@kernel
def _describe_voxels(
    tiles: Int2D,
    augmentation: Float3D,
    voxels: Long1D,
    boxes: Int2D,
    probabilities: Float1D,
    blurred: Float1D,
    organs: Float2D,
    axes: Float2D,
    sections: Float2D,
    coordinates: Float2D,
    first_slices: Int1D,
    landmarks: Int2D,
    spacing_mm: Double1D,
    first: int,
    points: Float3D,
    features: Float3D,
) -> None:
    """Write each row's position to `points`, and the columns of its context from `first`."""
    for tile in range(BLOCK_INDEX, tiles.shape[0], BLOCK_COUNT):
        group = tiles[tile, GROUP]
        mirrored = tiles[tile, MIRRORED]
        box = boxes[group]
        organ = organs[group]
        perturbations = augmentation[get_augmentation_index(augmentation, tile)]
        out = features[tile]
        for i in range(THREAD_INDEX, TILE_ROWS, BLOCK_SIZE):
            flat_index = np.uint32(voxels[get_point(tiles[tile], i)] - box[OFFSET])
            line = flat_index // np.uint32(box[WIDTH])
            z = np.int32(line // np.uint32(box[HEIGHT]))
            y = np.int32(line) - z * box[HEIGHT] + box[Y0]
            x = np.int32(flat_index) - np.int32(line) * box[WIDTH] + box[X0]
            points[tile, 0, i] = coordinates[0, box[Z0] + z]
            points[tile, 1, i] = coordinates[1, y]
            points[tile, 2, i] = coordinates[2, x]
            z_mm = points[tile, 0, i] + perturbations[JITTER, i]
            y_mm = points[tile, 1, i] + perturbations[JITTER + 1, i]
            x_mm = points[tile, 2, i] + perturbations[JITTER + 2, i]

            scale = get_axis_length(perturbations, i, 0)
            out[first, i] = (z_mm - organ[_LOWER_END]) / scale + perturbations[END_NOISE, i]
            out[first + 1, i] = (z_mm - organ[_UPPER_END]) / scale + perturbations[END_NOISE + 1, i]
            axis = axes[first_slices[group] + z]
            dy = project_onto_axis(
                perturbations, i, 1, mirrored, np.float32(0), y_mm - axis[0], x_mm - axis[1]
            )
            dx = project_onto_axis(
                perturbations, i, 2, mirrored, np.float32(0), y_mm - axis[0], x_mm - axis[1]
            )
            out[first + 2, i] = dy
            out[first + 3, i] = dx
            out[first + 4, i] = np.sqrt(dy * dy + dx * dx)
            out[first + 5, i] = axis[2] / organ[_PEAK] * perturbations[AREA_FACTOR, i]
            out[first + 6, i] = _sample_map(blurred, box, organ, z_mm, y_mm, x_mm) / organ[_PEAK]
            out[first + 7, i] = _find_highest_other(boxes, probabilities, group, box[Z0] + z, y, x)
            # Labels are drawn slice by slice, so their ends depend on the slices.
            out[first + 8, i] = np.float32(spacing_mm[0])
            write_body_position(
                sections,
                spacing_mm[0],
                perturbations,
                i,
                mirrored,
                z_mm,
                y_mm,
                x_mm,
                out,
                first + _BODY_COLUMN,
            )
            for landmark in range(landmarks.shape[1]):
                other = landmarks[2 * group + mirrored, landmark]
                centre = organs[max(other, np.int32(0))]
                to_z = z_mm - centre[_CENTRE]
                to_y = y_mm - centre[_CENTRE + 1]
                to_x = x_mm - centre[_CENTRE + 2]
                for part in range(3):
                    offset = project_onto_axis(perturbations, i, part, mirrored, to_z, to_y, to_x)
                    column = np.uintp(first + _LANDMARK_COLUMN + 3 * landmark + part)
                    out[column, i] = offset if other >= 0 else np.float32(_NOT_FOUND_MM)
