"""The arithmetic of 3D SIFT, and its CPU kernels. The GPU kernels are in `sift_gpu_loops`.

A window is first summed along z and y into *columns*: one histogram for each x and each pair of
z and y cells. Adjacent voxels then never add to the same element, so a CPU does not stall on them
and a GPU needs no atomics. The summation order depends only on the window, on both devices.
"""

from typing import Any

import numpy as np

from voxmill.kernels.arrays import Byte3D, Float1D, Float2D, Float3D, Int1D, Int2D, Int3D
from voxmill.kernels.backends.dispatch import cpu_kernel, kernel
from voxmill.kernels.backends.simd import SIMD_WIDTH, simd_broadcast, simd_load, simd_store
from voxmill.kernels.loops import (
    BLOCK_COUNT,
    BLOCK_INDEX,
    BLOCK_SIZE,
    THREAD_INDEX,
    helper,
    local_array,
    multiply_add,
)

AZIMUTHS = 8
ELEVATIONS = 4
BINS = AZIMUTHS * ELEVATIONS

# A rotated window's *frame* is a local array, so that the compiler keeps it in registers. It has
# these vectors (z, y, x): the window's three axes, the spacing, and the minimum and maximum offsets
# from the window's centre that are inside the volume.
_AXIS_Z, _AXIS_Y, _AXIS_X, _SPACING, _MIN_OFFSET, _MAX_OFFSET, FRAME_FLOATS = range(0, 21, 3)


@helper
def _find_direction_bin(gz: Any, gy: Any, gx: Any) -> Any:
    """Every bin edge is at a multiple of 45°, so comparisons replace the arc tangents.

    A direction on an edge, as is common with integer data, goes to the higher bin.
    """
    zero = np.float32(0)
    lower_half = (gy < zero) | ((gy == zero) & (gx < zero))
    along = -gx if lower_half else gx
    across = np.absolute(gy)
    azimuth = 4 * lower_half + (across >= along) + np.int32(along <= zero) + (across <= -along)
    in_plane = gy * gy + gx * gx
    axial = gz * np.absolute(gz)
    elevation = np.int32(axial >= -in_plane) + np.int32(gz >= zero) + np.int32(axial >= in_plane)
    return AZIMUTHS * elevation + (azimuth if in_plane > zero else 0)


@helper
def _compute_magnitude(gz: Any, gy: Any, gx: Any) -> Any:
    return np.sqrt(gz * gz + gy * gy + gx * gx)


@helper
def _divide_by_distance(difference: Any, step_mm: Any) -> Any:
    return difference * (np.float32(0.5) / step_mm)


@helper
def load_frame(frame: Any, rotation: Any, spacing_mm: Any, point: Any, shape: Any) -> None:
    for axis in range(3):
        frame[_AXIS_Z + axis] = rotation[0, axis]
        frame[_AXIS_Y + axis] = rotation[1, axis]
        frame[_AXIS_X + axis] = rotation[2, axis]
        frame[_SPACING + axis] = spacing_mm[axis]
        frame[_MIN_OFFSET + axis] = np.float32(-point[axis])
        frame[_MAX_OFFSET + axis] = np.float32(shape[axis] - 1 - point[axis])


@helper
def _rotate_position(frame: Any, axis: Any, z_mm: Any, y_mm: Any, x_mm: Any) -> Any:
    """The nearest offset in voxels along the volume's `axis`, and whether it is in the volume."""
    offset_mm = frame[_AXIS_Z + axis] * z_mm + frame[_AXIS_Y + axis] * y_mm
    offset = np.rint((offset_mm + frame[_AXIS_X + axis] * x_mm) / frame[_SPACING + axis])
    inside = (offset >= frame[_MIN_OFFSET + axis]) & (offset <= frame[_MAX_OFFSET + axis])
    return np.int32(offset), inside


@helper
def locate_sample(frame: Any, z_mm: Any, y_mm: Any, x_mm: Any, plane: Any, pitch: Any) -> Any:
    """Find the voxel nearest to a position in a rotated window, given the volume's strides.

    Returns its flat offset from the window's centre, and whether it is inside the volume. The
    offset of a voxel outside is 0, so that it can be read without a branch.
    """
    z, inside_z = _rotate_position(frame, 0, z_mm, y_mm, x_mm)
    y, inside_y = _rotate_position(frame, 1, z_mm, y_mm, x_mm)
    x, inside_x = _rotate_position(frame, 2, z_mm, y_mm, x_mm)
    inside = inside_z & inside_y & inside_x
    return np.int32(z * plane + y * pitch + x) if inside else np.int32(0), inside


@helper
def compute_padded_index(point: Any, plane: Any, pitch: Any) -> Any:
    """The flat index of `point` in a volume that is padded by one voxel."""
    return np.int64(point[0] + 1) * plane + np.int64(point[1] + 1) * pitch + point[2] + 1


@helper
def load_differences(padded: Any, voxel: Any, plane: Any, pitch: Any) -> Any:
    return (
        padded[np.uintp(voxel + plane)] - padded[np.uintp(voxel - plane)],
        padded[np.uintp(voxel + pitch)] - padded[np.uintp(voxel - pitch)],
        padded[np.uintp(voxel + 1)] - padded[np.uintp(voxel - 1)],
    )


@helper
def _project_gradient(frame: Any, axis: Any, gz: Any, gy: Any, gx: Any) -> Any:
    return frame[axis] * gz + frame[axis + 1] * gy + frame[axis + 2] * gx


@helper
def bin_rotated_gradient(frame: Any, dz: Any, dy: Any, dx: Any) -> Any:
    """The direction bin in the window, and the magnitude, of central differences in the volume."""
    gz = _divide_by_distance(dz, frame[_SPACING])
    gy = _divide_by_distance(dy, frame[_SPACING + 1])
    gx = _divide_by_distance(dx, frame[_SPACING + 2])
    direction_bin = _find_direction_bin(
        _project_gradient(frame, _AXIS_Z, gz, gy, gx),
        _project_gradient(frame, _AXIS_Y, gz, gy, gx),
        _project_gradient(frame, _AXIS_X, gz, gy, gx),
    )
    return np.int32(direction_bin), _compute_magnitude(gz, gy, gx)


@kernel
def bin_gradients(volume: Float3D, spacing_mm: Float1D, bins: Byte3D, magnitudes: Float3D) -> None:
    """Compute each voxel's direction bin and magnitude. The outputs may exceed `volume`'s shape."""
    depth, height, width = volume.shape[0], volume.shape[1], volume.shape[2]
    step_z, step_y, step_x = spacing_mm[0], spacing_mm[1], spacing_mm[2]
    for item in range(BLOCK_INDEX, depth * height, BLOCK_COUNT):
        z = item // height
        y = item - z * height
        row = volume[z, y]
        below, above = volume[max(z - 1, 0), y], volume[min(z + 1, depth - 1), y]
        before, after = volume[z, max(y - 1, 0)], volume[z, min(y + 1, height - 1)]
        bin_row, magnitude_row = bins[z, y], magnitudes[z, y]
        # The differences along x have a separate loop, because their clamped indices would
        # prevent the vectorisation of the main loop.
        for x in range(THREAD_INDEX, width, BLOCK_SIZE):
            magnitude_row[x] = row[np.uintp(min(x + 1, width - 1))] - row[np.uintp(max(x - 1, 0))]
        for x in range(THREAD_INDEX, width, BLOCK_SIZE):
            gz = _divide_by_distance(above[x] - below[x], step_z)
            gy = _divide_by_distance(after[x] - before[x], step_y)
            gx = _divide_by_distance(magnitude_row[x], step_x)
            bin_row[x] = np.uint8(_find_direction_bin(gz, gy, gx))
            magnitude_row[x] = _compute_magnitude(gz, gy, gx)


@helper
def _clear_columns(columns: Any) -> None:
    for offset in range(0, columns.shape[0], SIMD_WIDTH):
        simd_store(columns, offset, simd_broadcast(np.float32(0)))


@helper
def _sum_columns(columns: Any, spans: Any, weights: Any, bin_scales: Any, out: Any) -> None:
    """Sum `columns` along x into `out[x cell * BINS + bin]`."""
    for cell in range(spans.shape[1]):
        first = (spans[2, cell, 0] - spans[2, 0, 0]) * BINS
        for offset in range(0, BINS, SIMD_WIDTH):
            total = simd_broadcast(np.float32(0))
            for x in range(spans[2, cell, 1]):
                column = simd_load(columns, first + x * BINS + offset)
                total = multiply_add(simd_broadcast(weights[2, cell, x]), column, total)
            simd_store(out, cell * BINS + offset, total * simd_load(bin_scales, offset))


@cpu_kernel
def sum_upright_windows(
    bins: Byte3D,
    magnitudes: Float3D,
    shape: Int1D,
    points: Int2D,
    spans: Int3D,
    weights: Float3D,
    bin_scales: Float1D,
    columns: Float1D,
    out: Float3D,
) -> None:
    """Fill `out[point, pair of z and y cells]`. `columns` is scratch for one pair."""
    cells = spans.shape[1]
    for point in range(points.shape[0]):
        x0 = points[point, 2] + spans[2, 0, 0]
        first, stop = max(-x0, 0), min(columns.shape[0] // BINS, shape[2] - x0)
        for pair in range(cells * cells):
            cell_z, cell_y = divmod(pair, cells)
            z0 = points[point, 0] + spans[0, cell_z, 0]
            y0 = points[point, 1] + spans[1, cell_y, 0]
            _clear_columns(columns)
            for z in range(max(z0, 0), min(z0 + spans[0, cell_z, 1], shape[0])):
                weight_z = weights[0, cell_z, np.uintp(z - z0)]
                for y in range(max(y0, 0), min(y0 + spans[1, cell_y, 1], shape[1])):
                    weight = weight_z * weights[1, cell_y, np.uintp(y - y0)]
                    bin_row = bins[np.uintp(z), np.uintp(y)]
                    magnitude_row = magnitudes[np.uintp(z), np.uintp(y)]
                    for x in range(first, stop):
                        voxel = np.uintp(x0 + x)
                        slot = np.uintp(x * BINS + np.int32(bin_row[voxel]))
                        columns[slot] = multiply_add(weight, magnitude_row[voxel], columns[slot])
            _sum_columns(columns, spans, weights, bin_scales, out[point, pair])


@cpu_kernel
def sum_rotated_windows(
    padded: Float1D,
    plane: int,
    pitch: int,
    spacing_mm: Float1D,
    rotations: Float3D,
    shape: Int1D,
    points: Int2D,
    spans: Int3D,
    weights: Float3D,
    bin_scales: Float1D,
    strips_mm: Float3D,
    strip_width: int,
    indices: Int2D,
    samples: Float2D,
    columns: Float1D,
    out: Float3D,
) -> None:
    """As `sum_upright_windows`, with each window rotated by `rotations[point]`.

    A window is sampled in strips of `strip_width` columns, so that the cache lines read for one
    plane are still in L1 for the next. `strips_mm[strip]` has the y and the x of each sample in one
    plane. The two rows of `indices` and the four of `samples` are scratch of the same length. A
    plane takes four loops, so that the arithmetic vectorises although gather and scatter do not.
    """
    cells = spans.shape[1]
    frame = local_array(np.float32, FRAME_FLOATS)
    offsets, bins = indices[0], indices[1]
    dz, dy, dx, magnitudes = samples[0], samples[1], samples[2], samples[3]
    for item in range(points.shape[0] * cells * cells):
        point, pair = divmod(item, cells * cells)
        cell_z, cell_y = divmod(pair, cells)
        load_frame(frame, rotations[point], spacing_mm, points[point], shape)
        centre = compute_padded_index(points[point], plane, pitch)
        first = (spans[1, cell_y, 0] - spans[1, 0, 0]) * strip_width
        # Whole vectors, since a scalar remainder would cost more than the extra samples.
        sample_count = (
            (spans[1, cell_y, 1] * strip_width + SIMD_WIDTH - 1) // SIMD_WIDTH * SIMD_WIDTH
        )
        _clear_columns(columns)
        for strip in range(strips_mm.shape[0]):
            y_mm, x_mm = strips_mm[strip, 0], strips_mm[strip, 1]
            for i in range(spans[0, cell_z, 1]):
                z_mm = np.float32(spans[0, cell_z, 0] + i) * spacing_mm[0]
                for n in range(sample_count):
                    y, x = y_mm[np.uintp(first + n)], x_mm[np.uintp(first + n)]
                    offsets[n], inside = locate_sample(frame, z_mm, y, x, plane, pitch)
                    magnitudes[n] = np.float32(1) if inside else np.float32(0)
                for n in range(sample_count):
                    voxel = centre + offsets[n]
                    dz[n], dy[n], dx[n] = load_differences(padded, voxel, plane, pitch)
                for n in range(sample_count):
                    bins[n], magnitude = bin_rotated_gradient(frame, dz[n], dy[n], dx[n])
                    magnitudes[n] *= magnitude
                for j in range(spans[1, cell_y, 1]):
                    weight = weights[0, cell_z, i] * weights[1, cell_y, j]
                    for k in range(strip_width):
                        sample = np.uintp(j * strip_width + k)
                        slot = np.uintp((strip * strip_width + k) * BINS + bins[sample])
                        columns[slot] = multiply_add(weight, magnitudes[sample], columns[slot])
        _sum_columns(columns, spans, weights, bin_scales, out[point, pair])
