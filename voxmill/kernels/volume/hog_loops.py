"""The arithmetic of 3D HOG, and its CPU kernels. The GPU kernel is in `hog_gpu_loops`.

On the CPU, cells are interleaved in groups, so that one vector has a value for each. A group's row
has four vectors for each sub-block: the gradients along z, y and x, and the cutoff of its votes.
"""

from typing import Any

import numpy as np

from voxmill.kernels.arrays import Float1D, Float2D, Float3D, Int2D, Int3D, Long2D, Sum1D
from voxmill.kernels.backends.dispatch import cpu_kernel
from voxmill.kernels.backends.simd import (
    SIMD_WIDTH,
    simd_abs,
    simd_broadcast,
    simd_load,
    simd_max,
    simd_sqrt,
    simd_store,
)
from voxmill.kernels.loops import helper, multiply_add

SUB_BLOCK_FLOATS = 4 * SIMD_WIDTH


@helper
def _sum_prism(integral: Any, z0: Any, z1: Any, y0: Any, y1: Any, x: Any) -> Any:
    return (
        integral[np.uintp(z1 + y1 + x)]
        - integral[np.uintp(z1 + y0 + x)]
        - integral[np.uintp(z0 + y1 + x)]
        + integral[np.uintp(z0 + y0 + x)]
    )


@helper
def sum_differences(integral: Any, z0: Any, z1: Any, y0: Any, y1: Any, edges_x: Any, k: Any) -> Any:
    """Sum the forward differences along z, y and x in the box from x = 0 to edge `k`.

    They equal the sum of the box shifted by one voxel, minus the sum of the box. `z0` to `y1` are
    the box's offsets in the flat integral volume. `edges_x` has three offsets for each edge:
    unshifted, shifted by a plane, and shifted by a row.
    """
    x = edges_x[np.uintp(3 * k)]
    unshifted = _sum_prism(integral, z0, z1, y0, y1, x)
    return (
        _sum_prism(integral, z0, z1, y0, y1, edges_x[np.uintp(3 * k + 1)]) - unshifted,
        _sum_prism(integral, z0, z1, y0, y1, edges_x[np.uintp(3 * k + 2)]) - unshifted,
        _sum_prism(integral, z0, z1, y0, y1, x + 1) - unshifted,
    )


@helper
def subtract_sums(upper: Any, lower: Any) -> Any:
    """The float32 difference of two uint64 sums, which may have wrapped around."""
    return np.float32(np.int64(upper - lower))


@helper
def _compute_dot(az: Any, ay: Any, ax: Any, bz: Any, by: Any, bx: Any) -> Any:
    return multiply_add(ax, bx, multiply_add(ay, by, az * bz))


@helper
def _load_normal(normals: Any, index: Any) -> Any:
    return (
        simd_broadcast(normals[index, 0]),
        simd_broadcast(normals[index, 1]),
        simd_broadcast(normals[index, 2]),
    )


@helper
def store_scaled_gradient(
    row: Any, offset: Any, gz: Any, gy: Any, gx: Any, normals: Any, threshold: Any
) -> None:
    """Store the gradient and its cutoff, scaled so that its votes sum to its length."""
    length = simd_sqrt(_compute_dot(gz, gy, gx, gz, gy, gx))
    cutoff = length * simd_broadcast(threshold)
    total = simd_broadcast(np.float32(1e-30))
    for index in range(normals.shape[0]):
        nz, ny, nx = _load_normal(normals, index)
        projection = _compute_dot(nz, ny, nx, gz, gy, gx)
        total += simd_max(simd_abs(projection) - cutoff, simd_broadcast(np.float32(0)))
    factor = length / total
    simd_store(row, offset, gz * factor)
    simd_store(row, offset + SIMD_WIDTH, gy * factor)
    simd_store(row, offset + 2 * SIMD_WIDTH, gx * factor)
    simd_store(row, offset + 3 * SIMD_WIDTH, cutoff * factor)


@helper
def _load_gradient(row: Any, offset: Any) -> Any:
    return (
        simd_load(row, offset),
        simd_load(row, offset + SIMD_WIDTH),
        simd_load(row, offset + 2 * SIMD_WIDTH),
    )


@helper
def sum_votes(row: Any, first: Any, stop: Any, normals: Any, index: Any) -> Any:
    """Sum the votes of sub-blocks `first` to `stop` for the face `index` and for its opposite."""
    nz, ny, nx = _load_normal(normals, index)
    zero = simd_broadcast(np.float32(0))
    front = zero
    back = zero
    for sub_block in range(first, stop):
        offset = sub_block * 4 * SIMD_WIDTH
        gz, gy, gx = _load_gradient(row, offset)
        projection = _compute_dot(nz, ny, nx, gz, gy, gx)
        cutoff = simd_load(row, offset + 3 * SIMD_WIDTH)
        front += simd_max(projection - cutoff, zero)
        back += simd_max(zero - cutoff - projection, zero)
    return front, back


@cpu_kernel
def sum_sub_blocks(
    integral: Sum1D,
    points: Int2D,
    corners_z: Long2D,
    corners_y: Long2D,
    corners_x: Long2D,
    slots: Int3D,
    sums: Float2D,
) -> None:
    """Write each sub-block's summed differences to `sums[point]`, at its offset in `slots`.

    `corners_z[z]` has the offsets of the sub-block edges around plane `z`, and so for y and x.
    """
    for point in range(points.shape[0]):
        edges_z = corners_z[points[point, 0]]
        edges_y = corners_y[points[point, 1]]
        edges_x = corners_x[points[point, 2]]
        row = sums[point]
        for i in range(slots.shape[0]):
            for j in range(slots.shape[1]):
                z0, z1, y0, y1 = edges_z[i], edges_z[i + 1], edges_y[j], edges_y[j + 1]
                slot_row = slots[i, j]
                lower = sum_differences(integral, z0, z1, y0, y1, edges_x, 0)
                for k in range(slots.shape[2]):
                    upper = sum_differences(integral, z0, z1, y0, y1, edges_x, k + 1)
                    slot = slot_row[np.uintp(k)]
                    row[np.uintp(slot)] = subtract_sums(upper[0], lower[0])
                    row[np.uintp(slot + SIMD_WIDTH)] = subtract_sums(upper[1], lower[1])
                    row[np.uintp(slot + 2 * SIMD_WIDTH)] = subtract_sums(upper[2], lower[2])
                    lower = upper


@cpu_kernel
def compute_histograms(
    sums: Float3D, scales: Float2D, normals: Float2D, threshold: float, votes: Float1D, out: Float3D
) -> None:
    """Fill `out[point, cell, bin]`. Overwrites `sums[point, group]`, and `votes` is scratch."""
    normal_count, sub_block_count = normals.shape[0], sums.shape[2] // SUB_BLOCK_FLOATS
    for point in range(out.shape[0]):
        for group in range(sums.shape[1]):
            row = sums[point, group]
            for offset in range(0, sums.shape[2], SUB_BLOCK_FLOATS):
                total, scale = _load_gradient(row, offset), _load_gradient(scales[group], offset)
                gz, gy, gx = total[0] * scale[0], total[1] * scale[1], total[2] * scale[2]
                store_scaled_gradient(row, offset, gz, gy, gx, normals, threshold)
            for index in range(normal_count):
                front, back = sum_votes(row, 0, sub_block_count, normals, index)
                if out.shape[2] == normal_count:
                    front += back
                simd_store(votes, index * SIMD_WIDTH, front)
                simd_store(votes, (normal_count + index) * SIMD_WIDTH, back)
            for cell in range(min(SIMD_WIDTH, out.shape[1] - group * SIMD_WIDTH)):
                histogram = out[point, group * SIMD_WIDTH + cell]
                for face in range(out.shape[2]):
                    histogram[face] = votes[np.uintp(face * SIMD_WIDTH + cell)]
