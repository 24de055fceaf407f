"""The GPU kernel of 3D HOG: a block for each point, with its sub-blocks in shared memory."""

import numpy as np

from voxmill.kernels.arrays import Float2D, Int2D, Long2D, Sum1D
from voxmill.kernels.backends.dispatch import gpu_kernel
from voxmill.kernels.loops import (
    BLOCK_COUNT,
    BLOCK_INDEX,
    BLOCK_SIZE,
    THREAD_INDEX,
    shared_array,
    sync_threads,
)
from voxmill.kernels.volume.hog_loops import (
    store_scaled_gradient,
    subtract_sums,
    sum_differences,
    sum_votes,
)

# The default window has 216 sub-blocks, which then take one pass.
MAX_BLOCK_SIZE = 256
_SHARED_FLOATS = 4 * MAX_BLOCK_SIZE


@gpu_kernel
def compute_histograms_by_block(
    integral: Sum1D,
    points: Int2D,
    corners_z: Long2D,
    corners_y: Long2D,
    corners_x: Long2D,
    sub_blocks: Int2D,
    scales: Float2D,
    normals: Float2D,
    threshold: float,
    bin_count: int,
    out: Float2D,
) -> None:
    """Fill `out[point, cell * bin_count + bin]`.

    `sub_blocks[axis]` has the index of each sub-block along the axis, in order of cell, and
    `scales[axis]` converts its fixed-point sum to a mean gradient. In each pass the threads first
    compute one sub-block each, and then sum the votes of one bin each.
    """
    gradients = shared_array(np.float32, _SHARED_FLOATS)
    sub_block_count, element_count = np.int32(sub_blocks.shape[1]), np.int32(out.shape[1])
    per_cell = sub_block_count // (element_count // bin_count)
    normal_count = np.int32(normals.shape[0])
    for point in range(BLOCK_INDEX, points.shape[0], BLOCK_COUNT):
        edges_z = corners_z[points[point, 0]]
        edges_y = corners_y[points[point, 1]]
        edges_x = corners_x[points[point, 2]]
        row = out[point]
        for first in range(0, sub_block_count, BLOCK_SIZE):
            n = first + THREAD_INDEX
            if n < sub_block_count:
                i, j, k = sub_blocks[0, n], sub_blocks[1, n], sub_blocks[2, n]
                z0, z1, y0, y1 = edges_z[i], edges_z[i + 1], edges_y[j], edges_y[j + 1]
                lower = sum_differences(integral, z0, z1, y0, y1, edges_x, k)
                upper = sum_differences(integral, z0, z1, y0, y1, edges_x, k + 1)
                gz = subtract_sums(upper[0], lower[0]) * scales[0, n]
                gy = subtract_sums(upper[1], lower[1]) * scales[1, n]
                gx = subtract_sums(upper[2], lower[2]) * scales[2, n]
                store_scaled_gradient(gradients, 4 * THREAD_INDEX, gz, gy, gx, normals, threshold)
            sync_threads()
            for element in range(THREAD_INDEX, element_count, BLOCK_SIZE):
                cell = element // bin_count
                face = element - cell * bin_count
                first_thread = cell * per_cell - first
                front, back = sum_votes(
                    gradients,
                    max(first_thread, 0),
                    min(first_thread + per_cell, BLOCK_SIZE),
                    normals,
                    face if face < normal_count else face - normal_count,
                )
                total = front if face < normal_count else back
                if bin_count == normal_count:
                    total += back
                row[element] = row[element] + total if first > 0 else total
            sync_threads()
