"""The hot loops of `regions`: integer sums over each region, and their conversion to features."""

import numpy as np

from voxmill.kernels.arrays import (
    Byte1D,
    Double2D,
    Float1D,
    Float2D,
    Int1D,
    Int2D,
    Int3D,
    Sum2D,
)
from voxmill.kernels.backends.dispatch import kernel
from voxmill.kernels.loops import (
    GLOBAL_INDEX,
    GRID_SIZE,
    atomic_add,
    atomic_min,
    to_int32,
)

# Intensities are summed in fixed point, in units of 1 / FIXED_ONE, and clipped to ±MAX_INTENSITY.
FIXED_ONE = 16
MAX_INTENSITY = 1 << 16


@kernel
def sum_positions(regions: Int3D, origin: Int1D, segment: int, sums: Sum2D) -> None:
    height = to_int32(regions.shape[1])
    width = to_int32(regions.shape[2])
    segment_count = (width + segment - 1) // segment
    for item in range(GLOBAL_INDEX, to_int32(regions.shape[0]) * height * segment_count, GRID_SIZE):
        line = item // segment_count
        z = line // height
        y = line - z * height
        row = regions[z, y]
        start = (item - line * segment_count) * segment
        stop = min(start + segment, width)
        for x in range(start, stop):
            region = row[np.uintp(x)]
            if x + 1 == stop or row[np.uintp(min(x + 1, stop - 1))] != region:
                if region >= 0:
                    total = sums[np.uintp(region)]
                    run = np.int64(x + 1 - start)
                    atomic_add(total, 0, np.uint64(run * (origin[0] + z)))
                    atomic_add(total, 1, np.uint64(run * (origin[1] + y)))
                    atomic_add(total, 2, np.uint64(run * (2 * origin[2] + start + x) >> 1))
                    atomic_add(total, 3, np.uint64(run))
                start = x + 1


@kernel
def finalise_positions(sums: Sum2D, geometry: Double2D, features: Float2D) -> None:
    """The rows of `geometry` are the scan's middle and its spacing."""
    for region in range(GLOBAL_INDEX, sums.shape[0], GRID_SIZE):
        count = np.float64(np.int64(sums[region, 3]))
        for axis in range(3):
            mean = np.float64(np.int64(sums[region, axis])) / max(count, np.float64(1))
            offset_mm = (mean - geometry[0, axis]) * geometry[1, axis]
            features[region, axis] = np.float32(offset_mm) if count > 0 else np.float32(0)
        features[region, 3] = np.float32(count * (geometry[1, 0] * geometry[1, 1] * geometry[1, 2]))


@kernel
def sum_values(
    values: Float1D,
    regions: Int1D,
    bin_lookup: Byte1D,
    first_binned: int,
    segment: int,
    sums: Sum2D,
    minima: Int2D,
    bins: Int2D,
) -> None:
    """`sums` wraps around for negative values, and `minima` gets the minimum and -maximum."""
    last_bin = to_int32(bin_lookup.shape[0] - 1)
    for item in range(GLOBAL_INDEX, (values.shape[0] + segment - 1) // segment, GRID_SIZE):
        voxel = np.int64(item * segment)
        stop = voxel + segment if voxel + segment < values.shape[0] else np.int64(values.shape[0])
        while voxel < stop:
            region = regions[np.uintp(voxel)]
            if region < 0:
                voxel += 1
                continue
            row = np.uintp(region)
            total = np.int64(0)
            squares = np.int64(0)
            minimum = np.int32(MAX_INTENSITY * FIXED_ONE)
            maximum = np.int32(-MAX_INTENSITY * FIXED_ONE)
            while voxel < stop and regions[np.uintp(min(voxel, stop - 1))] == region:
                value = min(
                    max(values[np.uintp(voxel)], np.float32(-MAX_INTENSITY)),
                    np.float32(MAX_INTENSITY),
                )
                fixed = np.int32(np.rint(value * np.float32(FIXED_ONE)))
                total += fixed
                squares += np.int64(fixed) * fixed
                minimum = min(minimum, fixed)
                maximum = max(maximum, fixed)
                lookup_index = min(max(to_int32(np.floor(value)) - first_binned, 0), last_bin)
                atomic_add(bins[row], np.uintp(bin_lookup[np.uintp(lookup_index)]), np.int32(1))
                voxel += 1
            atomic_add(sums[row], 0, np.uint64(total))
            atomic_add(sums[row], 1, np.uint64(squares))
            atomic_min(minima[row], 0, minimum)
            atomic_min(minima[row], 1, np.int32(-maximum))


@kernel
def finalise_histograms(sums: Sum2D, minima: Int2D, bins: Int2D, features: Float2D) -> None:
    for region in range(GLOBAL_INDEX, sums.shape[0], GRID_SIZE):
        count = np.int64(0)
        for column in range(bins.shape[1]):
            count += bins[region, column]
        divisor = np.float64(max(count, np.int64(1)))
        mean = np.float64(np.int64(sums[region, 0])) / divisor / FIXED_ONE
        square = np.float64(np.int64(sums[region, 1])) / divisor / (FIXED_ONE * FIXED_ONE)
        row = features[region]
        row[0] = np.float32(mean)
        row[1] = np.float32(max(square - mean * mean, np.float64(0)))
        row[2] = np.float32(minima[region, 0] if count > 0 else 0) / np.float32(FIXED_ONE)
        row[3] = np.float32(-minima[region, 1] if count > 0 else 0) / np.float32(FIXED_ONE)
        for column in range(bins.shape[1]):
            row[np.uintp(4 + column)] = np.float32(np.float64(bins[region, column]) / divisor)


@kernel
def add_class_counts(regions: Int1D, classes: Int1D, table: Int2D) -> None:
    for voxel in range(GLOBAL_INDEX, regions.shape[0], GRID_SIZE):
        if regions[voxel] >= 0 and classes[voxel] >= 0:
            atomic_add(table[np.uintp(regions[voxel])], np.uintp(classes[voxel]), np.int32(1))
