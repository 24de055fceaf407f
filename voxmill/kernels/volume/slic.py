"""The hot loops that assign each voxel to its nearest SLIC centre.

They process a block of whole cells. `cells` is its shape in cells, `edges` its
`CellGrid.build_edge_table` and `cell_indices` its `CellGrid.build_index_table`. A label is a flat
index into the block, padded by one cell on every side.

The squared distance to a candidate centre, minus that to the cell's own centre, is linear in the
voxel's position and value, so it costs four multiply-adds. `weights` scales squared differences
along z, y, x and in value to the range of an int32. `shifts` has the offsets from a label to its 27
candidates. A constant cell that matches its centre keeps all its voxels.
"""

from typing import Any

import numpy as np

from voxmill.kernels.arrays import Float1D, Float2D, Float3D, Int1D, Int2D, Int3D
from voxmill.kernels.backends.dispatch import cpu_kernel, gpu_kernel, kernel
from voxmill.kernels.loops import (
    BLOCK_COUNT,
    BLOCK_INDEX,
    COLUMN,
    COLUMNS,
    ROW,
    ROWS,
    atomic_max,
    helper,
    local_array,
    multiply_add,
    to_int32,
)

# Columns of a table of sums. A centre has the first four.
Z, Y, X, VALUE, COUNT = range(5)
# The value of a centre that has no voxels, or lies outside the scan.
ABSENT = np.float32(-1e9)
# Makes intensities positive, as unsigned sums need.
VALUE_OFFSET = 1 << 16
# A cell's scratch row is a multiple of this length, so that no scalar remainder loop runs.
VECTOR = 8
# The five low bits of a packed distance are the index of its candidate.
_INDEX_BITS = 31
_OWN = 13
_MAX_DISTANCE = np.int32(0x7FFFFFE0)
# Exceeds the rounding error of a distance, so that pruning never changes the result.
_PRUNING_TOLERANCE = np.float32(1024)
# The 27 candidates, rounded up to whole vectors.
_PADDED_CANDIDATES = 32


@helper
def get_label(cz: Any, cy: Any, cx: Any, cells: Any) -> Any:
    return ((cz + 1) * (cells[1] + 2) + cy + 1) * (cells[2] + 2) + cx + 1


@helper
def _matches_centre(corner_value: Any, centre: Any) -> Any:
    return np.abs(corner_value - centre[VALUE]) < np.float32(1)


@helper
def _get_origin(own: Any, z: Any, y: Any, x: Any, value: Any) -> Any:
    """A cell's own centre or, if that is absent, the given first voxel of the cell."""
    if own[VALUE] == ABSENT:
        return z, y, x, value
    return own[Z], own[Y], own[X], own[VALUE]


@helper
def _get_own_distance(own: Any) -> Any:
    """Return the packed distance to the cell's own centre, which is maximal if that is absent."""
    return np.int32((_MAX_DISTANCE if own[VALUE] == ABSENT else np.int32(0)) + _OWN)


@helper
def _fit_plane(to_z: Any, to_y: Any, to_x: Any, to_value: Any, weights: Any) -> Any:
    """The slopes and the constant of the relative distance to a candidate at this offset."""
    by_z = -weights[Z] * to_z
    by_y = -weights[Y] * to_y
    by_x = -weights[X] * to_x
    by_value = -weights[VALUE] * to_value
    base = np.float32(-0.5) * ((by_z * to_z + by_y * to_y) + (by_x * to_x + by_value * to_value))
    return by_z, by_y, by_x, by_value, base


@helper
def _evaluate_plane(plane: Any, z: Any, y: Any, x: Any, value: Any) -> Any:
    distance = multiply_add(plane[3], value, plane[4])
    distance = multiply_add(plane[0], z, distance)
    distance = multiply_add(plane[1], y, distance)
    return multiply_add(plane[2], x, distance)


@helper
def _pack_distance(distance: Any, candidate: Any) -> Any:
    return np.int32(np.int32(distance) & ~_INDEX_BITS | candidate)


@helper
def _get_minimum(slope: Any, low: Any, high: Any) -> Any:
    return min(slope * low, slope * high)


@helper
def _is_flat(values: Any, z0: Any, y0: Any, x0: Any, depth: Any, height: Any, width: Any) -> Any:
    corner = values[z0, y0, x0]
    for z in range(depth):
        for y in range(height):
            row = values[np.uintp(z0 + z), np.uintp(y0 + y)]
            for x in range(width):
                if row[np.uintp(x0 + x)] != corner:
                    return False
    return True


@kernel
def label_by_cell(cell_indices: Int2D, cells: Int1D, labels: Int3D) -> None:
    height = to_int32(labels.shape[1])
    for row in range(
        BLOCK_INDEX * ROWS + ROW, to_int32(labels.shape[0]) * height, BLOCK_COUNT * ROWS
    ):
        z = row // height
        y = row - z * height
        first = get_label(cell_indices[0, z], cell_indices[1, y], 0, cells)
        out = labels[z, y]
        for x in range(COLUMN, labels.shape[2], COLUMNS):
            out[x] = first + cell_indices[2, np.uintp(x)]


@cpu_kernel
def assign_by_cell(
    values: Float3D,
    edges: Int2D,
    steps: Int1D,
    centres: Float2D,
    cells: Int1D,
    weights: Float1D,
    shifts: Int1D,
    voxels: Float2D,
    best: Int1D,
    labels: Int3D,
) -> None:
    """The CPU's assignment, in which a cell's bounds prune most candidates.

    `labels` start as those of `label_by_cell`. `voxels` and `best` are scratch space.
    """
    along_z, along_y, along_x, intensity = voxels[Z], voxels[Y], voxels[X], voxels[VALUE]
    to_z = local_array(np.float32, _PADDED_CANDIDATES)
    to_y = local_array(np.float32, _PADDED_CANDIDATES)
    to_x = local_array(np.float32, _PADDED_CANDIDATES)
    to_value = local_array(np.float32, _PADDED_CANDIDATES)
    bounds = local_array(np.float32, _PADDED_CANDIDATES)
    candidates = local_array(np.int32, _PADDED_CANDIDATES)
    for k in range(_PADDED_CANDIDATES):
        to_z[k] = to_y[k] = to_x[k] = to_value[k] = 0
    for line in range(cells[0] * cells[1]):
        cz, cy = divmod(line, cells[1])
        z0, depth = edges[0, cz] - edges[0, 0], edges[0, cz + 1] - edges[0, cz]
        y0, height = edges[1, cy] - edges[1, 0], edges[1, cy + 1] - edges[1, cy]
        first_z, first_y = np.float32(edges[0, cz] * steps[0]), np.float32(edges[1, cy] * steps[1])
        first_label = get_label(cz, cy, 0, cells)
        for cx in range(cells[2]):
            x0, width = edges[2, cx] - edges[2, 0], edges[2, cx + 1] - edges[2, cx]
            own_label = first_label + cx
            own = centres[np.uintp(own_label)]
            corner = values[np.uintp(z0), np.uintp(y0), np.uintp(x0)]
            if _matches_centre(corner, own) and _is_flat(values, z0, y0, x0, depth, height, width):
                continue

            first_x = np.float32(edges[2, cx] * steps[2])
            own_z, own_y, own_x, own_value = _get_origin(own, first_z, first_y, first_x, corner)
            own_distance = _get_own_distance(own)
            low_z, low_y, low_x = first_z - own_z, first_y - own_y, first_x - own_x
            high_z = low_z + np.float32((depth - 1) * steps[0])
            high_y = low_y + np.float32((height - 1) * steps[1])
            high_x = low_x + np.float32((width - 1) * steps[2])

            # Lay the cell out in a row, so that the loops over it are long enough to vectorise.
            size = np.uintp(0)
            for z in range(depth):
                for y in range(height):
                    row = values[np.uintp(z0 + z), np.uintp(y0 + y)]
                    for x in range(width):
                        along_z[size] = low_z + np.float32(z * steps[0])
                        along_y[size] = low_y + np.float32(y * steps[1])
                        along_x[size] = low_x + np.float32(x * steps[2])
                        intensity[size] = row[np.uintp(x0 + x)] - own_value
                        size += np.uintp(1)
            minimum, maximum = np.int32(VALUE_OFFSET), np.int32(-VALUE_OFFSET)
            for i in range(size):
                best[i] = own_distance
                minimum = min(minimum, np.int32(intensity[i]))
                maximum = max(maximum, np.int32(intensity[i]))
            low_value, high_value = np.float32(minimum - 1), np.float32(maximum + 1)

            for k in range(27):
                centre = centres[np.uintp(own_label + shifts[k])]
                to_z[k], to_y[k] = centre[Z] - own_z, centre[Y] - own_y
                to_x[k], to_value[k] = centre[X] - own_x, centre[VALUE] - own_value
            for k in range(_PADDED_CANDIDATES):
                plane = _fit_plane(to_z[k], to_y[k], to_x[k], to_value[k], weights)
                bounds[k] = plane[4] + (
                    (_get_minimum(plane[0], low_z, high_z) + _get_minimum(plane[1], low_y, high_y))
                    + (
                        _get_minimum(plane[2], low_x, high_x)
                        + _get_minimum(plane[3], low_value, high_value)
                    )
                )
            count = np.uintp(0)
            for k in range(27):
                # Stored for every candidate, since a branch here could not be predicted.
                candidates[count] = k
                count += np.uintp(
                    (bounds[k] <= np.float32(own_distance) + _PRUNING_TOLERANCE) & (k != _OWN)
                )
            if count == 0:
                continue

            for index in range(count):
                j = np.uintp(candidates[index])
                plane = _fit_plane(to_z[j], to_y[j], to_x[j], to_value[j], weights)
                for i in range((np.int64(size) + VECTOR - 1) // VECTOR * VECTOR):
                    distance = _evaluate_plane(
                        plane, along_z[i], along_y[i], along_x[i], intensity[i]
                    )
                    best[i] = min(best[i], _pack_distance(distance, candidates[index]))

            size = np.uintp(0)
            for z in range(depth):
                for y in range(height):
                    out = labels[np.uintp(z0 + z), np.uintp(y0 + y)]
                    for x in range(width):
                        out[np.uintp(x0 + x)] = (
                            own_label + shifts[np.uintp(best[size] & _INDEX_BITS)]
                        )
                        size += np.uintp(1)


@gpu_kernel
def mark_contested_cells(
    values: Float3D,
    edges: Int2D,
    cell_indices: Int2D,
    cells: Int1D,
    centres: Float2D,
    contested: Int1D,
) -> None:
    """Set `contested[label]` for every cell that is not flat, or does not match its centre."""
    height = to_int32(values.shape[1])
    for row in range(
        BLOCK_INDEX * ROWS + ROW, to_int32(values.shape[0]) * height, BLOCK_COUNT * ROWS
    ):
        z = row // height
        y = row - z * height
        cz = cell_indices[0, z]
        cy = cell_indices[1, y]
        corners = values[edges[0, cz] - edges[0, 0], edges[1, cy] - edges[1, 0]]
        for x in range(COLUMN, to_int32(values.shape[2]), COLUMNS):
            label = get_label(cz, cy, cell_indices[2, x], cells)
            corner = corners[edges[2, cell_indices[2, x]] - edges[2, 0]]
            differs = values[z, y, x] != corner or not _matches_centre(corner, centres[label])
            if differs and contested[label] == 0:
                atomic_max(contested, label, 1)


@gpu_kernel
def assign_by_voxel(
    values: Float3D,
    edges: Int2D,
    cell_indices: Int2D,
    steps: Int1D,
    centres: Float2D,
    cells: Int1D,
    weights: Float1D,
    shifts: Int1D,
    contested: Int1D,
    labels: Int3D,
) -> None:
    """The GPU's assignment, with a thread for each voxel. It equals `assign_by_cell`."""
    height = to_int32(values.shape[1])
    for row in range(
        BLOCK_INDEX * ROWS + ROW, to_int32(values.shape[0]) * height, BLOCK_COUNT * ROWS
    ):
        z = row // height
        y = row - z * height
        cz = cell_indices[0, z]
        cy = cell_indices[1, y]
        z0 = edges[0, cz] - edges[0, 0]
        y0 = edges[1, cy] - edges[1, 0]
        first_z = np.float32(edges[0, cz] * steps[0])
        first_y = np.float32(edges[1, cy] * steps[1])
        for x in range(COLUMN, to_int32(values.shape[2]), COLUMNS):
            cx = cell_indices[2, x]
            own_label = get_label(cz, cy, cx, cells)
            if contested[own_label] == 0:
                labels[z, y, x] = own_label
                continue
            x0 = edges[2, cx] - edges[2, 0]
            first_x = np.float32(edges[2, cx] * steps[2])
            origin = _get_origin(centres[own_label], first_z, first_y, first_x, values[z0, y0, x0])
            along_z = (first_z - origin[0]) + np.float32((z - z0) * steps[0])
            along_y = (first_y - origin[1]) + np.float32((y - y0) * steps[1])
            along_x = (first_x - origin[2]) + np.float32((x - x0) * steps[2])
            intensity = values[z, y, x] - origin[3]
            best = _get_own_distance(centres[own_label])
            for k in range(27):
                centre = centres[own_label + shifts[k]]
                if k != _OWN and centre[VALUE] != ABSENT:
                    plane = _fit_plane(
                        centre[Z] - origin[0],
                        centre[Y] - origin[1],
                        centre[X] - origin[2],
                        centre[VALUE] - origin[3],
                        weights,
                    )
                    distance = _evaluate_plane(plane, along_z, along_y, along_x, intensity)
                    best = min(best, _pack_distance(distance, k))
            labels[z, y, x] = own_label + shifts[best & _INDEX_BITS]
