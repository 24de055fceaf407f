"""Makes every SLIC label 6-connected, using only the voxels within two cells of it.

A label keeps its largest component among those that intersect its own cell. The voxels of its other
components are orphans. Within each cell, the kept components then grow over the orphans, nearest
intensity first. So every cell has exactly one supervoxel, which stays within its 27 cells.

Blocks, labels and `edges` are as in `slic`. Components are found on runs of equal labels along x.
"""

from typing import Any, NamedTuple

import numpy as np

from voxmill.kernels.arrays import (
    Array,
    Float1D,
    Float3D,
    Int1D,
    Int2D,
    Int3D,
    Sum1D,
    get_array_module,
)
from voxmill.kernels.backends.dispatch import kernel
from voxmill.kernels.loops import (
    GLOBAL_INDEX,
    GRID_SIZE,
    atomic_add,
    atomic_max,
    atomic_min,
    get_segment_length,
    helper,
    to_int32,
)
from voxmill.kernels.volume.slic import get_label
from voxmill.kernels.volume.union_find import find_root, merge_sets

ORPHAN = -1
# Columns of the table of runs.
_STOP, _LABEL = 0, 1


class BlockTables(NamedTuple):
    """The geometry of a block of cells, on the device that processes it. See `slic`."""

    edges: Array
    cell_indices: Array
    cells: Array


def enforce_connectivity(
    labels: Array, values: Array, tables: BlockTables, intensities: Array, tolerance: float
) -> None:
    """Relabel `labels` in place. The result is final two cells from any interior side of the block.

    `intensities` is indexed by label. Orphans within `tolerance` of a component join it first.
    """
    xp, (edges, cell_indices, cells) = get_array_module(labels), tables
    _anchor_labels(labels, edges, cells)

    rows = labels.reshape(-1, labels.shape[2])
    segment = get_segment_length(labels, rows.shape[1])
    segment_count = -(-rows.shape[1] // segment)
    offsets = xp.zeros(len(rows) * segment_count + 1, np.int32)
    _count_runs(rows, segment, offsets)
    offsets = xp.cumsum(offsets, dtype=np.int32)
    runs = xp.empty((int(offsets[-1]), 2), np.int32)
    _list_runs(rows, segment, offsets, runs)
    first_run = xp.ascontiguousarray(offsets[::segment_count])

    components = xp.arange(len(runs), dtype=np.int32)
    _join_runs(runs, first_run, labels.shape[1], components)
    sizes = xp.zeros(len(runs), np.int32)
    _measure_components(runs, first_run, components, sizes)
    selected = xp.full(len(intensities), np.iinfo(np.uint64).max, np.uint64)
    _select_components(runs, first_run, components, sizes, edges, cell_indices, cells, selected)
    has_orphans = xp.zeros(len(intensities), np.int32)
    _mark_orphans(runs, first_run, components, selected, cell_indices, cells, labels, has_orphans)
    _relabel_orphans.with_thread_count(len(intensities))(
        values, edges, cells, intensities, tolerance, has_orphans, labels
    )


@helper
def _get_cell_span(edges: Int2D, axis: int, cell: Any) -> tuple[Any, Any]:
    return edges[axis, cell] - edges[axis, 0], edges[axis, cell + 1] - edges[axis, 0]


@kernel
def _anchor_labels(labels: Int3D, edges: Int2D, cells: Int1D) -> None:
    """Assign a cell's central voxel to its own label, if no voxel of the cell has that label."""
    for cell in range(GLOBAL_INDEX, cells[0] * cells[1] * cells[2], GRID_SIZE):
        cz = cell // (cells[1] * cells[2])
        cy = cell // cells[2] % cells[1]
        cx = cell % cells[2]
        own_label = get_label(cz, cy, cx, cells)
        z0, z1 = _get_cell_span(edges, 0, cz)
        y0, y1 = _get_cell_span(edges, 1, cy)
        x0, x1 = _get_cell_span(edges, 2, cx)
        has_own_voxel = labels[(z0 + z1) // 2, (y0 + y1) // 2, (x0 + x1) // 2] == own_label
        for z in range(z0, z1):
            if has_own_voxel:
                break
            for y in range(y0, y1):
                for x in range(x0, x1):
                    has_own_voxel = has_own_voxel or labels[z, y, x] == own_label
        if not has_own_voxel:
            labels[(z0 + z1) // 2, (y0 + y1) // 2, (x0 + x1) // 2] = own_label


@kernel
def _count_runs(rows: Int2D, segment: int, counts: Int1D) -> None:
    """For each segment of a row, the number of runs that end in it."""
    width = to_int32(rows.shape[1])
    segment_count = (width + segment - 1) // segment
    for item in range(GLOBAL_INDEX, to_int32(counts.shape[0] - 1), GRID_SIZE):
        row = rows[item // segment_count]
        start = item % segment_count * segment
        count = np.int32(start + segment >= width)
        for i in range(min(segment, width - 1 - start)):
            count = np.int32(
                count + np.int32(row[np.uintp(start + i)] != row[np.uintp(start + i + 1)])
            )
        counts[item + 1] = count


@kernel
def _list_runs(rows: Int2D, segment: int, offsets: Int1D, runs: Int2D) -> None:
    width = to_int32(rows.shape[1])
    segment_count = (width + segment - 1) // segment
    for item in range(GLOBAL_INDEX, to_int32(offsets.shape[0] - 1), GRID_SIZE):
        row = rows[item // segment_count]
        start = item % segment_count * segment
        run = np.uintp(offsets[item])
        end = np.uintp(offsets[item + 1])
        for i in range(min(segment, width - 1 - start)):
            if run == end:
                break
            # Stored at every voxel, since a branch here could not be predicted.
            runs[run, _STOP] = start + i + 1
            run += np.uintp(row[np.uintp(start + i)] != row[np.uintp(start + i + 1)])
        if run < end:
            runs[run, _STOP] = width
        for index in range(offsets[item], offsets[item + 1]):
            runs[index, _LABEL] = row[runs[index, _STOP] - 1]


@helper
def _join_rows(runs: Int2D, first_run: Int1D, row: Any, other: Any, components: Int1D) -> None:
    run = np.uintp(first_run[row])
    other_run = np.uintp(first_run[other])
    end = np.uintp(first_run[row + 1])
    while run < end:
        if runs[run, _LABEL] == runs[other_run, _LABEL]:
            merge_sets(components, components[run], components[other_run])
        run_stop = runs[run, _STOP]
        other_stop = runs[other_run, _STOP]
        run += np.uintp(run_stop <= other_stop)
        other_run += np.uintp(other_stop <= run_stop)


@kernel
def _join_runs(runs: Int2D, first_run: Int1D, height: int, components: Int1D) -> None:
    """Link adjacent runs with equal labels. The root of a component is its first run."""
    for row in range(GLOBAL_INDEX, first_run.shape[0] - 1, GRID_SIZE):
        if row % height > 0:
            _join_rows(runs, first_run, row, row - 1, components)
        if row >= height:
            _join_rows(runs, first_run, row, row - height, components)


@kernel
def _measure_components(runs: Int2D, first_run: Int1D, components: Int1D, sizes: Int1D) -> None:
    for row in range(GLOBAL_INDEX, first_run.shape[0] - 1, GRID_SIZE):
        start = np.int32(0)
        for run in range(first_run[row], first_run[row + 1]):
            components[run] = find_root(components, components[run])
            atomic_add(sizes, components[run], np.int32(runs[run, _STOP] - start))
            start = runs[run, _STOP]


@kernel
def _select_components(
    runs: Int2D,
    first_run: Int1D,
    components: Int1D,
    sizes: Int1D,
    edges: Int2D,
    cell_indices: Int2D,
    cells: Int1D,
    selected: Sum1D,
) -> None:
    """Write each label's largest component, the first of equals, to `selected`'s low bits."""
    height = edges[1, cells[1]] - edges[1, 0]
    for row in range(GLOBAL_INDEX, to_int32(first_run.shape[0] - 1), GRID_SIZE):
        first_label = get_label(
            cell_indices[0, row // height], cell_indices[1, row % height], 0, cells
        )
        start = np.int32(0)
        for run in range(first_run[row], first_run[row + 1]):
            cx = runs[run, _LABEL] - first_label
            if cx >= 0 and cx < cells[2]:
                x0, x1 = _get_cell_span(edges, 2, cx)
                if start < x1 and runs[run, _STOP] > x0:
                    rank = (np.int64(0x7FFFFFFF - sizes[components[run]]) << 32) + components[run]
                    atomic_min(selected, runs[run, _LABEL], np.uint64(rank))
            start = runs[run, _STOP]


@kernel
def _mark_orphans(
    runs: Int2D,
    first_run: Int1D,
    components: Int1D,
    selected: Sum1D,
    cell_indices: Int2D,
    cells: Int1D,
    labels: Int3D,
    has_orphans: Int1D,
) -> None:
    height = to_int32(labels.shape[1])
    for row in range(GLOBAL_INDEX, to_int32(first_run.shape[0] - 1), GRID_SIZE):
        z = row // height
        y = row - z * height
        first_label = get_label(cell_indices[0, z], cell_indices[1, y], 0, cells)
        start = np.int32(0)
        for run in range(first_run[row], first_run[row + 1]):
            if np.int32(selected[runs[run, _LABEL]]) != components[run]:
                for x in range(start, runs[run, _STOP]):
                    labels[z, y, x] = ORPHAN
                    atomic_max(has_orphans, first_label + cell_indices[2, x], 1)
            start = runs[run, _STOP]


@helper
def _select_closer_label(label: Any, best: Any, value: Any, intensities: Float1D) -> Any:
    if label == ORPHAN:
        return best
    if best == ORPHAN:
        return label
    return label if np.abs(intensities[label] - value) < np.abs(intensities[best] - value) else best


@kernel
def _relabel_orphans(
    values: Float3D,
    edges: Int2D,
    cells: Int1D,
    intensities: Float1D,
    tolerance: float,
    has_orphans: Int1D,
    labels: Int3D,
) -> None:
    for cell in range(GLOBAL_INDEX, cells[0] * cells[1] * cells[2], GRID_SIZE):
        cz = cell // (cells[1] * cells[2])
        cy = cell // cells[2] % cells[1]
        cx = cell % cells[2]
        z0, z1 = _get_cell_span(edges, 0, cz)
        y0, y1 = _get_cell_span(edges, 1, cy)
        x0, x1 = _get_cell_span(edges, 2, cx)
        limit = np.float32(tolerance)
        # Each sweep covers only the rows in which the one before left orphans.
        next_z0, next_z1, next_y0, next_y1 = z0, z1, y0, y1
        if has_orphans[get_label(cz, cy, cx, cells)] == 0:
            continue
        while next_z0 < next_z1:
            from_z, to_z, from_y, to_y = next_z0, next_z1, next_y0, next_y1
            next_z0, next_z1, next_y0, next_y1 = z1, z0, y1, y0
            min_difference = np.float32(1e30)
            for z in range(from_z, to_z):
                for y in range(from_y, to_y):
                    row = labels[np.uintp(z), np.uintp(y)]
                    for x in range(x0, x1):
                        if row[np.uintp(x)] != ORPHAN:
                            continue
                        value = values[z, y, x]
                        best = row[max(x - 1, x0)]
                        best = _select_closer_label(
                            row[min(x + 1, x1 - 1)], best, value, intensities
                        )
                        best = _select_closer_label(
                            labels[z, max(y - 1, y0), x], best, value, intensities
                        )
                        best = _select_closer_label(
                            labels[z, min(y + 1, y1 - 1), x], best, value, intensities
                        )
                        best = _select_closer_label(
                            labels[max(z - 1, z0), y, x], best, value, intensities
                        )
                        best = _select_closer_label(
                            labels[min(z + 1, z1 - 1), y, x], best, value, intensities
                        )
                        if best != ORPHAN:
                            difference = np.abs(intensities[best] - value)
                            min_difference = min(min_difference, difference)
                            if difference <= limit:
                                row[x] = best
                                continue
                        next_z0, next_z1 = min(next_z0, z), z + 1
                        next_y0, next_y1 = min(next_y0, y), max(next_y1, y + 1)
            if min_difference > limit:
                limit = np.float32(2) * min_difference
