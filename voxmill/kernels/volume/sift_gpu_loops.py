"""The GPU kernels of 3D SIFT: a block for each point, and a thread for each of its columns.

Columns are in shared memory, as `[bin, thread]`, so that the threads of a warp use different banks
whatever their bins are. A window with more columns than threads takes several passes.
"""

from typing import Any

import numpy as np

from voxmill.kernels.arrays import Byte3D, Float1D, Float2D, Float3D, Int1D, Int2D, Int3D
from voxmill.kernels.backends.dispatch import gpu_kernel
from voxmill.kernels.loops import (
    BLOCK_COUNT,
    BLOCK_INDEX,
    BLOCK_SIZE,
    THREAD_INDEX,
    helper,
    local_array,
    multiply_add,
    shared_array,
    sync_threads,
)
from voxmill.kernels.volume.sift_loops import (
    BINS,
    FRAME_FLOATS,
    bin_rotated_gradient,
    compute_padded_index,
    load_differences,
    load_frame,
    locate_sample,
)

# The default window has 140 columns at 0.7 mm, which then take one pass and 20 KiB.
MAX_BLOCK_SIZE = 160
_SHARED_FLOATS = BINS * MAX_BLOCK_SIZE


@helper
def _get_window_width(spans: Any) -> Any:
    return np.int32(1 - 2 * spans[2, 0, 0])


@helper
def _clear_column(columns: Any) -> None:
    for direction_bin in range(BINS):
        columns[direction_bin * MAX_BLOCK_SIZE + THREAD_INDEX] = np.float32(0)


@helper
def _add_columns(
    columns: Any, first_column: Any, spans: Any, weights: Any, bin_scales: Any, out: Any
) -> None:
    """Add the block's columns, which begin at `first_column`, to the descriptor `out`."""
    cells, width = np.int32(spans.shape[1]), _get_window_width(spans)
    is_last_pass = first_column + BLOCK_SIZE >= cells * cells * width
    for element in range(THREAD_INDEX, np.int32(out.shape[0]), BLOCK_SIZE):
        cell, direction_bin = element // BINS, element % BINS
        pair = cell // cells
        cell_x = cell - pair * cells
        first_thread = pair * width + spans[2, cell_x, 0] - spans[2, 0, 0] - first_column
        total = out[element] if first_column > 0 else np.float32(0)
        for x in range(max(-first_thread, 0), min(spans[2, cell_x, 1], BLOCK_SIZE - first_thread)):
            column = columns[direction_bin * MAX_BLOCK_SIZE + first_thread + x]
            total = multiply_add(weights[2, cell_x, x], column, total)
        out[element] = total * bin_scales[direction_bin] if is_last_pass else total


@gpu_kernel
def sum_upright_windows_by_block(
    bins: Byte3D,
    magnitudes: Float3D,
    shape: Int1D,
    points: Int2D,
    spans: Int3D,
    weights: Float3D,
    bin_scales: Float1D,
    out: Float2D,
) -> None:
    columns = shared_array(np.float32, _SHARED_FLOATS)
    cells, width = np.int32(spans.shape[1]), _get_window_width(spans)
    for point in range(BLOCK_INDEX, points.shape[0], BLOCK_COUNT):
        for first_column in range(0, cells * cells * width, BLOCK_SIZE):
            _clear_column(columns)
            pair = (first_column + THREAD_INDEX) // width
            x = points[point, 2] + spans[2, 0, 0] + first_column + THREAD_INDEX - pair * width
            if (pair < cells * cells) & (x >= 0) & (x < shape[2]):
                cell_z = pair // cells
                cell_y = pair - cell_z * cells
                z0 = points[point, 0] + spans[0, cell_z, 0]
                y0 = points[point, 1] + spans[1, cell_y, 0]
                y_stop = min(y0 + spans[1, cell_y, 1], shape[1])
                for z in range(max(z0, 0), min(z0 + spans[0, cell_z, 1], shape[0])):
                    weight_z = weights[0, cell_z, z - z0]
                    for y in range(max(y0, 0), y_stop):
                        weight = weight_z * weights[1, cell_y, y - y0]
                        slot = np.int32(bins[z, y, x]) * MAX_BLOCK_SIZE + THREAD_INDEX
                        columns[slot] = multiply_add(weight, magnitudes[z, y, x], columns[slot])
            sync_threads()
            _add_columns(columns, first_column, spans, weights, bin_scales, out[point])
            sync_threads()


@gpu_kernel
def sum_rotated_windows_by_block(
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
    out: Float2D,
) -> None:
    columns = shared_array(np.float32, _SHARED_FLOATS)
    cells, width = np.int32(spans.shape[1]), _get_window_width(spans)
    frame = local_array(np.float32, FRAME_FLOATS)
    for point in range(BLOCK_INDEX, points.shape[0], BLOCK_COUNT):
        load_frame(frame, rotations[point], spacing_mm, points[point], shape)
        centre = compute_padded_index(points[point], plane, pitch)
        for first_column in range(0, cells * cells * width, BLOCK_SIZE):
            _clear_column(columns)
            pair = (first_column + THREAD_INDEX) // width
            x_mm = (
                np.float32(spans[2, 0, 0] + first_column + THREAD_INDEX - pair * width)
                * spacing_mm[2]
            )
            if pair < cells * cells:
                cell_z = pair // cells
                cell_y = pair - cell_z * cells
                for i in range(spans[0, cell_z, 1]):
                    z_mm = np.float32(spans[0, cell_z, 0] + i) * spacing_mm[0]
                    for j in range(spans[1, cell_y, 1]):
                        y_mm = np.float32(spans[1, cell_y, 0] + j) * spacing_mm[1]
                        offset, inside = locate_sample(frame, z_mm, y_mm, x_mm, plane, pitch)
                        if not inside:
                            continue
                        dz, dy, dx = load_differences(padded, centre + offset, plane, pitch)
                        direction_bin, magnitude = bin_rotated_gradient(frame, dz, dy, dx)
                        slot = direction_bin * MAX_BLOCK_SIZE + THREAD_INDEX
                        weight = weights[0, cell_z, i] * weights[1, cell_y, j]
                        columns[slot] = multiply_add(weight, magnitude, columns[slot])
            sync_threads()
            _add_columns(columns, first_column, spans, weights, bin_scales, out[point])
            sync_threads()
