"""The image around single voxels: filtered fields, and the columns that are sampled from them."""

import functools
from collections.abc import Sequence

import numpy as np

from voxmill.kernels.arrays import Float3D
from voxmill.kernels.backends.dispatch import kernel
from voxmill.kernels.cascade.context_columns import (
    AXIAL_DIRECTIONS,
    CENTRE,
    DEVIATION,
    DIFFERENCE,
    DIRECTIONS_14,
    DIRECTIONS_26,
    FACES,
    NEIGHBOURS,
    RELATIVE,
    SHIFTED,
    VALUE,
    Column,
    ContextColumns,
    apply_operation,
    get_curvatures,
    get_slopes,
)
from voxmill.kernels.cascade.context_sampling import Fields
from voxmill.kernels.cascade.dataset_statistics import DatasetStatistics
from voxmill.kernels.cascade.supervoxel_features import WINDOWS_HU
from voxmill.kernels.cascade.working_volume import WorkingVolume
from voxmill.kernels.loops import BLOCK_COUNT, BLOCK_INDEX, COLUMN, COLUMNS, ROW, ROWS, to_int32
from voxmill.kernels.volume.boxes import Box

# The radius of the samples and their blur, in units of `DatasetStatistics.far_mm`.
_HALO = 12
_IMAGE, _SOFT, _BLURRED, _DEVIATION, _MAXIMUM, _MINIMUM, _BONE, _AIR = range(8)
_COARSE_SOFT, _COARSE_BONE, _COARSE_AIR, _FIELD_COUNT = range(8, 12)
_CONTRASTS = {"bone": (_BONE, _COARSE_BONE), "air": (_AIR, _COARSE_AIR)}


def filter_image(
    working: WorkingVolume, statistics: DatasetStatistics, boxes: Sequence[Box]
) -> Fields:
    """Compute the filtered fields that samples from within `boxes` read."""
    xp, near, far = working.xp, statistics.near_mm, statistics.far_mm
    halo = np.ceil(_HALO * far / working.spacing_mm).astype(int)
    box = Box.from_boxes(boxes).expand(halo, working.image.shape)
    sigmas_mm = {_BLURRED: 0.75 * near, _DEVIATION: 0.75 * near, _BONE: near, _AIR: near}
    sigmas_mm |= {_COARSE_SOFT: 1.8 * far, _COARSE_BONE: 2.3 * far, _COARSE_AIR: 2.3 * far}
    field_indices = range(_FIELD_COUNT)
    fields = Fields(
        xp,
        box,
        working.spacing_mm,
        [sigmas_mm.get(i, 0) for i in field_indices],
        [i >= _COARSE_SOFT for i in field_indices],
    )
    image, soft = fields.get_field(_IMAGE), fields.get_field(_SOFT)
    image[...] = working.image[box.slices]
    xp.clip(image, *map(np.float32, WINDOWS_HU["soft tissue"]), out=soft)
    fields.fill_blurred(_BLURRED, soft)
    fields.fill_blurred(_COARSE_SOFT, soft)
    # This field is filled last, so until then it serves as scratch space.
    scratch = fields.get_field(_MAXIMUM)
    for name, pair in _CONTRASTS.items():
        xp.clip(image, *map(np.float32, WINDOWS_HU[name]), out=scratch)
        for field in pair:
            fields.fill_blurred(field, scratch)
    fields.fill_blurred(_DEVIATION, xp.square(soft, out=scratch))
    _measure_texture(image, *map(fields.get_field, (_BLURRED, _DEVIATION, _MAXIMUM, _MINIMUM)))
    return fields


@functools.lru_cache(8)
def plan_appearance(statistics: DatasetStatistics) -> ContextColumns:
    near, far, voxel = statistics.near_mm, statistics.far_mm, statistics.spacing_mm
    plan = ContextColumns()
    image = plan.add_samples(_IMAGE, CENTRE, NEIGHBOURS * voxel)
    soft = plan.add_samples(_SOFT, CENTRE, FACES * voxel)
    rings = DIRECTIONS_26 * 2.3 * near, AXIAL_DIRECTIONS * 3.8 * near
    blurred = plan.add_samples(_BLURRED, CENTRE, FACES * near, *rings)
    coarse_soft = plan.add_samples(
        _COARSE_SOFT, CENTRE, FACES * 1.8 * far, DIRECTIONS_14 * 5.6 * far
    )
    textures = [
        sample
        for field in (_DEVIATION, _MAXIMUM, _MINIMUM)
        for sample in plan.add_samples(field, CENTRE, FACES * 1.3 * near)
    ]
    families = {
        # Absolute intensities are shifted in training, since scanners and contrast differ.
        "soft tissue": [
            *apply_operation(SHIFTED, [*image, blurred[0], *blurred[7:]]),
            *_summarise(SHIFTED, coarse_soft),
            Column(DIFFERENCE, blurred[0], coarse_soft[0]),
        ],
        "edges": [
            *(*get_slopes(soft), *get_curvatures(soft)),
            *(*get_slopes(blurred), *get_curvatures(blurred)),
            Column(DIFFERENCE, soft[0], blurred[0]),
        ],
        "texture": apply_operation(VALUE, textures),
        "organ's own intensity": [
            *apply_operation(RELATIVE, [soft[0], blurred[0]]),
            *apply_operation(DEVIATION, [soft[0], blurred[0]]),
            *apply_operation(RELATIVE, soft[1:]),
        ],
    }
    for name, (fine_field, coarse_field) in _CONTRASTS.items():
        fine = plan.add_samples(fine_field, CENTRE, FACES * near, DIRECTIONS_14 * 3 * near)
        coarse = plan.add_samples(coarse_field, CENTRE, FACES * 2 * far, DIRECTIONS_14 * 7 * far)
        families[name] = [*_summarise(VALUE, fine), *_summarise(VALUE, coarse)]
    plan.set_columns(families)
    return plan


def _summarise(operation: int, samples: Sequence[int]) -> list[Column]:
    """Return the columns for the centre, the ring, and the slopes across `FACES`."""
    return [*apply_operation(operation, [samples[0], *samples[7:]]), *get_slopes(samples)]


@kernel
def _measure_texture(
    image: Float3D, means: Float3D, deviations: Float3D, maxima: Float3D, minima: Float3D
) -> None:
    """`deviations` come in as mean squares. The extremes are those of 3 x 3 axial voxels."""
    height = to_int32(image.shape[1])
    width = to_int32(image.shape[2])
    for row in range(
        BLOCK_INDEX * ROWS + ROW, to_int32(image.shape[0]) * height, BLOCK_COUNT * ROWS
    ):
        z = row // height
        y = row - z * height
        before = image[z, max(y - 1, 0)]
        row_values = image[z, y]
        after = image[z, min(y + 1, height - 1)]
        for x in range(COLUMN, width, COLUMNS):
            left = np.uintp(max(x - 1, 0))
            right = np.uintp(min(x + 1, width - 1))
            highest = max(
                before[left],
                before[x],
                before[right],
                row_values[left],
                row_values[x],
                row_values[right],
            )
            lowest = min(
                before[left],
                before[x],
                before[right],
                row_values[left],
                row_values[x],
                row_values[right],
            )
            maxima[z, y, x] = max(highest, after[left], after[x], after[right])
            minima[z, y, x] = min(lowest, after[left], after[x], after[right])
        for x in range(COLUMN, width, COLUMNS):
            variance = deviations[z, y, x] - means[z, y, x] * means[z, y, x]
            deviations[z, y, x] = np.sqrt(max(variance, np.float32(0)))
