"""The hot loops that update the SLIC centres. Blocks and labels are as in `slic`."""

import numpy as np

from voxmill.kernels.arrays import Float2D, Float3D, Int1D, Int2D, Int3D, Sum2D
from voxmill.kernels.backends.dispatch import kernel
from voxmill.kernels.loops import (
    GLOBAL_INDEX,
    GRID_SIZE,
    atomic_add,
    to_int32,
)
from voxmill.kernels.volume.slic import ABSENT, COUNT, VALUE, VALUE_OFFSET, X, Y, Z


@kernel
def sum_centres(
    values: Float3D, labels: Int3D, edges: Int2D, steps: Int1D, segment: int, sums: Sum2D
) -> None:
    """Sum each label's positions and rounded values, in integers, which are order-independent."""
    height = to_int32(values.shape[1])
    width = to_int32(values.shape[2])
    segment_count = (width + segment - 1) // segment
    for item in range(GLOBAL_INDEX, to_int32(values.shape[0]) * height * segment_count, GRID_SIZE):
        line = item // segment_count
        z = line // height
        y = line - z * height
        start = (item - line * segment_count) * segment
        stop = min(start + segment, width)
        row = labels[z, y]
        intensities = values[z, y]
        run = np.int64(0)
        intensity = np.int64(0)
        for x in range(start, stop):
            run += 1
            intensity += np.int32(np.rint(intensities[np.uintp(x)]))
            if x + 1 == stop or row[np.uintp(min(x + 1, stop - 1))] != row[np.uintp(x)]:
                total = sums[np.uintp(row[np.uintp(x)])]
                atomic_add(total, Z, np.uint64(run * (edges[0, 0] + z) * steps[0]))
                atomic_add(total, Y, np.uint64(run * (edges[1, 0] + y) * steps[1]))
                atomic_add(
                    total, X, np.uint64((run * (2 * (edges[2, 0] + x) + 1 - run) >> 1) * steps[2])
                )
                atomic_add(total, VALUE, np.uint64(run * VALUE_OFFSET + intensity))
                atomic_add(total, COUNT, np.uint64(run))
                run = np.int64(0)
                intensity = np.int64(0)


@kernel
def average_centres(sums: Sum2D, centres: Float2D) -> None:
    for label in range(GLOBAL_INDEX, sums.shape[0], GRID_SIZE):
        count = np.float64(max(np.int64(sums[label, COUNT]), np.int64(1)))
        for axis in range(3):
            centres[label, axis] = np.float32(np.float64(np.int64(sums[label, axis])) / count)
        mean = np.float32(np.float64(np.int64(sums[label, VALUE])) / count - VALUE_OFFSET)
        centres[label, VALUE] = mean if np.int64(sums[label, COUNT]) > 0 else ABSENT
