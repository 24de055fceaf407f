"""Several boxes of a grid in one flat array, and the kernels that measure, filter and move them."""

from collections.abc import Sequence
from types import ModuleType
from typing import Any

import numpy as np

from voxmill.errors import ParameterError
from voxmill.kernels.arrays import (
    Array,
    Float1D,
    Float2D,
    Int1D,
    Int2D,
    Sum2D,
    to_host,
    upload_constant,
)
from voxmill.kernels.backends.dispatch import kernel
from voxmill.kernels.loops import (
    BLOCK_COUNT,
    BLOCK_INDEX,
    COLUMN,
    COLUMNS,
    ROW,
    ROWS,
    atomic_add,
    atomic_max,
    float_to_bits,
    helper,
    to_int32,
)
from voxmill.kernels.volume.boxes import Box, to_index
from voxmill.kernels.volume.smoothing import build_filters, filter_across_rows, filter_along_row

# Columns of the tables of boxes and of slices. Z counts within the box, and Z0 within the grid.
BOX, OFFSET, Z, DEPTH, HEIGHT, WIDTH, Z0, Y0, X0 = range(9)
FIXED_ONE = float(1 << 28)
# Bounds are stored as maxima of `_FAR - start` and of `stop`, so that 0 means empty.
_MAX_COORDINATE = 1 << 30


class Packing:
    """The offsets of each box and of its axial slices in a flat array on the device of `xp`."""

    def __init__(self, xp: ModuleType, boxes: Sequence[Box]) -> None:
        self.xp, self.boxes = xp, list(boxes)
        starts, stops = np.array(boxes, np.int64).reshape(-1, 2, 3).transpose(1, 0, 2)
        shapes = stops - starts
        self.offsets = np.cumsum([0, *shapes.prod(axis=1)])
        self.first_slices = np.cumsum([0, *shapes[:, 0]])
        self.size = int(self.offsets[-1])
        if self.size + 2 * len(boxes) >= 2**31:
            raise ParameterError(f"the organs' boxes hold {self.size:,} voxels; the limit is 2^31")
        box_indices = np.arange(len(boxes))
        by_box = np.column_stack([box_indices, self.offsets[:-1], 0 * box_indices, shapes, starts])
        by_slice = by_box.repeat(shapes[:, 0], axis=0)
        by_slice[:, Z] = np.arange(len(by_slice)) - self.first_slices[by_slice[:, BOX]]
        by_slice[:, OFFSET] += by_slice[:, [Z, HEIGHT, WIDTH]].prod(axis=1)
        table = xp.asarray(np.vstack([by_box, by_slice]).astype(np.int32))
        self.box_table: Array = table[: len(boxes)]
        self.slice_table: Array = table[len(boxes) :]

    def allocate(self, dtype: type = np.float32) -> Array:
        values: Array = self.xp.empty(self.size, dtype)
        return values

    def split_slices(self, by_slice: Array) -> list[Array]:
        """A host array with a row for each slice, as one array for each box."""
        return np.split(by_slice, self.first_slices[1:-1])

    def find_peaks(self, values: Array) -> Array:
        """On the host, the float32 maximum of each box. Values must not be negative."""
        peaks = self.xp.zeros(len(self.boxes), np.int32)
        _find_peaks(self.slice_table, values, peaks)
        return to_host(peaks).view(np.float32)

    def find_bounds(self, values: Array, thresholds: Array) -> list[Box | None]:
        """For each box, the bounding box in the grid of the values above its threshold."""
        bounds = self.xp.zeros((len(self.boxes), 6), np.int32)
        _find_bounds(self.slice_table, values, self.xp.asarray(thresholds, np.float32), bounds)
        return decode_bounds(to_host(bounds))

    def measure_slices(self, values: Array, squared: bool = False) -> Array:
        """On the host, float64 (slices, 4): the sums of v, w, w * y and w * x, for w = v or v²."""
        sums = self.xp.zeros((len(self.slice_table), 4), np.uint64)
        _measure_slices(self.slice_table, values, squared, sums)
        return np.asarray(to_host(sums) / FIXED_ONE)

    def blur(self, values: Array, sigmas_voxels: Array) -> Array:
        """A Gaussian filter of each box with its edges repeated. There is one sigma an axis."""
        filters = upload_constant(self.xp, build_filters(sigmas_voxels))
        out, scratch = self.allocate(), self.allocate()
        _filter_axis(self.slice_table, values, filters[:1], 0, out)
        _filter_axis(self.slice_table, out, filters[1:2], 1, scratch)
        _filter_axis(self.slice_table, scratch, filters[2:], 2, out)
        return out

    def blur_along_z(self, values: Array, sigmas_voxels: Sequence[float]) -> Array:
        """Like `blur`, with one sigma for each box."""
        out = self.allocate()
        _filter_axis(
            self.slice_table, values, self.xp.asarray(build_filters(sigmas_voxels)), 0, out
        )
        return out

    def copy_from(self, source: "Packing", values: Array, boxes: Sequence[int]) -> Array:
        """Fill box i from the source's box `boxes[i]`, and with zeros where that has no voxels."""
        out, box_indices = self.allocate(), self.xp.asarray(np.array(boxes, np.int32))
        _copy_boxes(source.box_table, values, box_indices, self.slice_table, out)
        return out


def decode_bounds(bounds: Array) -> list[Box | None]:
    """Convert the rows that `extend_bounds` wrote to boxes. A row of zeros gives None."""
    return [
        Box(to_index(_MAX_COORDINATE - row[:3]), to_index(row[3:])) if row[3] else None
        for row in bounds
    ]


@helper
def extend_bounds(bounds: Any, z: Any, y: Any, first_x: Any, last_x: Any) -> None:
    """Grow a row of six integers to hold a run of voxels."""
    for column in range(6):
        position = np.int32(z if column % 3 == 0 else y)
        if column % 3 == 2:
            position = np.int32(first_x if column == 2 else last_x)
        bound = np.int32(_MAX_COORDINATE - position if column < 3 else position + 1)
        if bound > bounds[column]:
            atomic_max(bounds, column, bound)


@helper
def to_fixed(value: Any) -> Any:
    """A float32 from 0 to 7 in units of 1 / `FIXED_ONE`."""
    return np.int64(np.int32(np.rint(value * np.float32(FIXED_ONE))))


@helper
def get_box_index(box: Any, z: Any, y: Any, x: Any) -> Any:
    """The flat index of a voxel of the grid, or -1 if it is outside this row of a box table."""
    dz = z - box[Z0]
    dy = y - box[Y0]
    dx = x - box[X0]
    if min(dz, dy, dx) < 0 or dz >= box[DEPTH] or dy >= box[HEIGHT] or dx >= box[WIDTH]:
        return np.int32(-1)
    return np.int32(box[OFFSET] + (dz * box[HEIGHT] + dy) * box[WIDTH] + dx)


@kernel
def _find_peaks(slices: Int2D, values: Float1D, peaks: Int1D) -> None:
    for item in range(BLOCK_INDEX, slices.shape[0], BLOCK_COUNT):
        plane = slices[item]
        peak = np.int32(0)
        for y in range(ROW, plane[HEIGHT], ROWS):
            row = plane[OFFSET] + y * plane[WIDTH]
            for x in range(COLUMN, plane[WIDTH], COLUMNS):
                peak = max(peak, float_to_bits(values[np.uintp(row + x)]))
        if peak > peaks[plane[BOX]]:
            atomic_max(peaks, plane[BOX], peak)


@kernel
def _find_bounds(slices: Int2D, values: Float1D, thresholds: Float1D, bounds: Int2D) -> None:
    for item in range(BLOCK_INDEX, slices.shape[0], BLOCK_COUNT):
        plane = slices[item]
        threshold = thresholds[plane[BOX]]
        for y in range(ROW, plane[HEIGHT], ROWS):
            row = plane[OFFSET] + y * plane[WIDTH]
            first = np.int32(_MAX_COORDINATE)
            last = np.int32(-1)
            for x in range(COLUMN, plane[WIDTH], COLUMNS):
                is_above = values[np.uintp(row + x)] > threshold
                first = min(first, np.int32(x if is_above else _MAX_COORDINATE))
                last = max(last, np.int32(x if is_above else -1))
            if last >= 0:
                z = plane[Z0] + plane[Z]
                extend_bounds(
                    bounds[plane[BOX]], z, plane[Y0] + y, plane[X0] + first, plane[X0] + last
                )


@kernel
def _measure_slices(slices: Int2D, values: Float1D, squared: int, sums: Sum2D) -> None:
    for item in range(BLOCK_INDEX, slices.shape[0], BLOCK_COUNT):
        plane = slices[item]
        total = np.int64(0)
        mass = np.int64(0)
        moment_y = np.int64(0)
        moment_x = np.int64(0)
        for y in range(ROW, plane[HEIGHT], ROWS):
            row = plane[OFFSET] + y * plane[WIDTH]
            row_mass = np.int64(0)
            for x in range(COLUMN, plane[WIDTH], COLUMNS):
                value = values[np.uintp(row + x)]
                weight = to_fixed(value * value if squared else value)
                total += to_fixed(value)
                row_mass += weight
                moment_x += weight * x
            mass += row_mass
            moment_y += row_mass * y
        if total > 0:
            atomic_add(sums[item], 0, np.uint64(total))
            atomic_add(sums[item], 1, np.uint64(mass))
            atomic_add(sums[item], 2, np.uint64(moment_y))
            atomic_add(sums[item], 3, np.uint64(moment_x))


@kernel
def _filter_axis(slices: Int2D, values: Float1D, filters: Float2D, axis: int, out: Float1D) -> None:
    """`filters` has a row for each box, or one for all."""
    for item in range(BLOCK_INDEX, slices.shape[0], BLOCK_COUNT):
        plane = slices[item]
        taps = filters[min(plane[BOX], to_int32(filters.shape[0] - 1))]
        width = plane[WIDTH]
        stride = np.int32(width if axis else width * plane[HEIGHT])
        length = plane[HEIGHT] if axis else plane[DEPTH]
        for y in range(ROW, plane[HEIGHT], ROWS):
            row = plane[OFFSET] + y * width
            if axis == 2:
                filter_along_row(values, row, 0, 1, width, taps, out, row, width)
            else:
                position = np.int32(y) if axis else plane[Z]
                start = row - position * stride
                filter_across_rows(values, start, stride, position, length, taps, out, row, width)


@kernel
def _copy_boxes(
    source_boxes: Int2D, values: Float1D, box_indices: Int1D, slices: Int2D, out: Float1D
) -> None:
    for item in range(BLOCK_INDEX, slices.shape[0], BLOCK_COUNT):
        plane = slices[item]
        source = source_boxes[box_indices[plane[BOX]]]
        shift = plane[X0] - source[X0]
        for y in range(ROW, plane[HEIGHT], ROWS):
            row = plane[OFFSET] + y * plane[WIDTH]
            source_row = get_box_index(source, plane[Z0] + plane[Z], plane[Y0] + y, source[X0])
            for x in range(COLUMN, plane[WIDTH], COLUMNS):
                value = np.float32(0)
                if source_row >= 0 and x + shift >= 0 and x + shift < source[WIDTH]:
                    value = values[np.uintp(source_row + x + shift)]
                out[np.uintp(row + x)] = value
