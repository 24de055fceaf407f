"""Resamples a decision to the scan's grid. Borders are where interpolated margins are equal."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from voxmill.kernels.arrays import (
    Array,
    Float2D,
    Float3D,
    Generic3D,
    Int1D,
    Int2D,
    Int3D,
    Sum1D,
    get_array_module,
    to_host,
    upload_constant,
)
from voxmill.kernels.backends.dispatch import overload_kernel
from voxmill.kernels.cascade.decision import Decision
from voxmill.kernels.cascade.packing import decode_bounds, extend_bounds
from voxmill.kernels.loops import (
    BLOCK_COUNT,
    BLOCK_INDEX,
    COLUMN,
    COLUMNS,
    ROW,
    ROWS,
    atomic_add,
    helper,
)
from voxmill.kernels.volume.boxes import Box


class LabelledBox(NamedTuple):
    labels: Array
    extents: dict[int, tuple[int, Box]]
    """For each organ's class that has voxels: their number, and their bounding box in the scan."""


def rasterize_labels(decision: Decision, voxels: Box, label_ids: Sequence[int]) -> LabelledBox:
    """A box of the scan, with `label_ids[class]` in the smallest unsigned type that holds them."""
    xp = get_array_module(decision.classes)
    labels = xp.zeros(voxels.shape, np.min_scalar_type(max(label_ids)))
    covered = Box.from_shape(
        np.multiply(decision.classes.shape, decision.block).tolist()
    ).translate(decision.start)
    part = voxels.intersect(covered)
    if not part.size:
        return LabelledBox(labels, {})
    below = np.zeros((3, max(part.shape)), np.int32)
    fractions = np.zeros(below.shape, np.float32)
    for axis, count in enumerate(part.shape):
        first = part.start[axis] - decision.start[axis]
        positions = (np.arange(first, first + count) + 0.5) / decision.block[axis] - 0.5
        fractions[axis, :count], below[axis, :count] = np.modf(positions.clip(0))
    counts, bounds = xp.zeros(len(label_ids), np.uint64), xp.zeros((len(label_ids), 6), np.int32)
    _RESAMPLE[labels.dtype](
        *(decision.classes, decision.margins, xp.asarray(below), xp.asarray(fractions)),
        xp.asarray(np.array([np.subtract(part.start, voxels.start), part.shape], np.int32)),
        upload_constant(xp, np.array(label_ids, np.int32)),
        *(labels, counts, bounds),
    )
    class_extents = enumerate(
        zip(to_host(counts).tolist(), decode_bounds(to_host(bounds)), strict=True)
    )
    return LabelledBox(
        labels,
        {i: (count, box.translate(voxels.start)) for i, (count, box) in class_extents if box},
    )


@helper
def _get_weight(fraction: Any, is_upper: Any) -> Any:
    return fraction if is_upper else np.float32(1) - fraction


@helper
def _interpolate_class(classes: Any, margins: Any, z: Any, y: Any, x: Any) -> Any:
    """The class with the highest interpolated margin. Each axis is (lower, upper, fraction)."""
    best = classes[z[0], y[0], x[0]]
    best_vote = np.float32(0)
    counted = 0
    for corner in range(8):
        if counted >> corner & 1:
            continue
        candidate = classes[
            z[1] if corner & 4 else z[0], y[1] if corner & 2 else y[0], x[1] if corner & 1 else x[0]
        ]
        vote = np.float32(0)
        for other in range(8):
            cz = z[1] if other & 4 else z[0]
            cy = y[1] if other & 2 else y[0]
            cx = x[1] if other & 1 else x[0]
            if classes[cz, cy, cx] == candidate:
                weight = _get_weight(z[2], other & 4) * _get_weight(y[2], other & 2)
                vote += weight * _get_weight(x[2], other & 1) * margins[cz, cy, cx]
                counted |= 1 << other
        if vote > best_vote:
            best = candidate
            best_vote = vote
    return best


@helper
def _get_neighbours(below: Any, fractions: Any, axis: Any, voxel: Any, length: Any) -> Any:
    fraction = fractions[axis, np.uintp(voxel)]
    lower = below[axis, np.uintp(voxel)]
    upper = min(lower + np.int32(fraction > np.float32(0)), np.int32(length - 1))
    return np.uintp(lower), np.uintp(upper), fraction


@helper
def _record_run(
    counts: Any, bounds: Any, organ: Any, z: Any, y: Any, first: Any, last: Any
) -> None:
    """A run has every `COLUMNS`-th voxel from `first` to `last`."""
    if organ > 0:
        atomic_add(counts, organ, np.uint64((last - first) // COLUMNS + 1))
        extend_bounds(bounds[organ], z, y, first, last)


def _resample(
    classes: Int3D,
    margins: Float3D,
    below: Int2D,
    fractions: Float2D,
    part: Int2D,
    label_ids: Int1D,
    out: Generic3D,
    counts: Sum1D,
    bounds: Int2D,
) -> None:
    """`part` holds the start and the shape of the box of `out` to fill."""
    height = part[1, 1]
    for row in range(BLOCK_INDEX * ROWS + ROW, part[1, 0] * height, BLOCK_COUNT * ROWS):
        out_z = part[0, 0] + row // height
        out_y = part[0, 1] + row % height
        z = _get_neighbours(below, fractions, 0, row // height, classes.shape[0])
        y = _get_neighbours(below, fractions, 1, row % height, classes.shape[1])
        a = classes[z[0], y[0]]
        b = classes[z[0], y[1]]
        c = classes[z[1], y[0]]
        d = classes[z[1], y[1]]
        labels = out[out_z, out_y]
        current = np.int32(0)
        first = np.int32(0)
        last = np.int32(0)
        for i in range(COLUMN, part[1, 2], COLUMNS):
            x = _get_neighbours(below, fractions, 2, i, classes.shape[2])
            organ = a[x[0]]
            mixed = (organ ^ a[x[1]]) | (organ ^ b[x[0]]) | (organ ^ b[x[1]]) | (organ ^ c[x[0]])
            if mixed | (organ ^ c[x[1]]) | (organ ^ d[x[0]]) | (organ ^ d[x[1]]):
                organ = _interpolate_class(classes, margins, z, y, x)
            if organ != current:
                _record_run(counts, bounds, current, out_z, out_y, first, last)
                current = organ
                first = np.int32(part[0, 2] + i)
            last = np.int32(part[0, 2] + i)
            if organ > 0:
                labels[np.uintp(last)] = np.uint16(label_ids[np.uintp(organ)])
        _record_run(counts, bounds, current, out_z, out_y, first, last)


_RESAMPLE = overload_kernel(_resample, np.uint8, np.uint16)
