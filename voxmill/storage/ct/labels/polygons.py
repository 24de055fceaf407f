"""Rasterises the closed contours of one ROI on one plane (PS3.3 C.8.8.6.3).

Vertices are (row, column) indices, so pixel centres are integers.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from voxmill.storage.ct.labels.runs import NO_RUNS, Runs, merge_runs

type Polygon = NDArray[np.float64]

# Pinnacle writes vertices about 0.01 pixel off the centres, and means the enclosed area. The snap
# tolerance is below that offset, and the tie break samples all such vertices on the same side.
_SNAP_PIXELS = 0.004
TIE_BREAK_PIXELS = 0.0123
_EXACT_PIXELS = 1e-6
_ON_PATH_PIXELS = 1e-9
_EQUAL_AREA_RATIO = 0.999


class _Region(NamedTuple):
    interior: Runs
    boundary: Runs
    """The pixels whose centres lie on the path."""
    signed_area: float
    is_on_centres: bool


def snap_vertices(polygon: Polygon, rounding_pixels: NDArray[np.float64]) -> Polygon:
    """Remove the rounding error of coordinates on pixel centres and on pixel edges.

    `rounding_pixels` is a further tolerance per axis, used only if all vertices are on centres.
    """
    centres = np.rint(polygon)
    if (np.abs(polygon - centres) <= _SNAP_PIXELS + rounding_pixels).all():
        return centres
    halves = np.rint(2 * polygon) / 2
    return np.where(np.abs(polygon - halves) <= _SNAP_PIXELS, halves, polygon)


def fill_contours(polygons: Sequence[Polygon], shape: tuple[int, int], is_xor: bool) -> Runs:
    """Return the pixels whose centres lie inside the ROI or on a contour.

    A contour within another is a hole, and one within a hole is an island. Contours that cross
    are united, or with `is_xor` combined by exclusive or.
    """
    regions = [_rasterize(polygon, shape) for polygon in polygons]
    interiors = [region.interior for region in regions]
    if is_xor:
        # Sorting the ends of all runs pairs them up by the even-odd rule.
        interiors = [np.sort(np.concatenate(interiors), axis=None).reshape(-1, 2)]
    elif len(regions) > 1:
        interiors = _subtract_holes(polygons, regions)
    return merge_runs([*interiors, *(region.boundary for region in regions)])


def fill_polygon(polygon: Polygon, shape: tuple[int, int], tie_break: float) -> Runs:
    """Return the pixels whose centres, moved by `tie_break` on both axes, are inside (even-odd)."""
    starts = polygon - tie_break
    stops = np.roll(starts, 1, axis=0)
    first, last = np.sort(np.ceil([starts[:, 0], stops[:, 0]]).clip(0, shape[0]), axis=0)
    rows, columns = _intersect_rows(starts, stops, first, last)
    # Each row is crossed an even number of times, so sorted crossings pair up.
    crossings = rows * shape[1] + np.ceil(columns).clip(0, shape[1])
    runs = np.sort(crossings.astype(np.int64)).reshape(-1, 2)
    return np.asarray(runs[runs[:, 0] < runs[:, 1]])


def _rasterize(polygon: Polygon, shape: tuple[int, int]) -> _Region:
    is_snapped = polygon % 0.5 == 0
    previous = np.roll(polygon, 1, axis=0)
    is_exact = is_snapped.any(axis=1)
    is_exact &= np.roll(is_exact, 1)
    return _Region(
        fill_polygon(polygon, shape, _EXACT_PIXELS if is_snapped.all() else TIE_BREAK_PIXELS),
        _trace_edges(polygon[is_exact], previous[is_exact], shape) if is_exact.any() else NO_RUNS,
        float(polygon[:, 0] @ previous[:, 1] - polygon[:, 1] @ previous[:, 0]) / 2,
        not (polygon % 1).any(),
    )


def _trace_edges(starts: Polygon, stops: Polygon, shape: tuple[int, int]) -> Runs:
    """Return the pixels whose centres lie on the edges."""
    low, high = np.ceil(np.minimum(starts, stops)), np.floor(np.maximum(starts, stops))
    first, last = low[:, 0].clip(0, shape[0]), (high[:, 0] + 1).clip(0, shape[0])
    is_level = starts[:, 0] == stops[:, 0]
    rows, columns = _intersect_rows(starts, stops, first, np.where(is_level, first, last))
    is_centre = np.abs(columns - np.rint(columns)) < _ON_PATH_PIXELS
    is_level &= first < last
    left = np.concatenate([np.rint(columns[is_centre]), low[is_level, 1]])
    right = np.concatenate([np.rint(columns[is_centre]), high[is_level, 1]]) + 1
    row_starts = np.concatenate([rows[is_centre], first[is_level]]) * shape[1]
    runs = np.column_stack([left, right]).clip(0, shape[1]) + row_starts[:, None]
    return np.asarray(runs[runs[:, 0] < runs[:, 1]], np.int64)


def _intersect_rows(
    starts: Polygon, stops: Polygon, first: NDArray[np.float64], last: NDArray[np.float64]
) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """Return the points at which edge i meets the rows first[i] to last[i], exclusive."""
    counts = (last - first).astype(np.intp)
    edges = np.repeat(np.arange(len(counts)), counts)
    rows = first[edges] + np.arange(len(edges)) - (np.cumsum(counts) - counts)[edges]
    origins, vectors = starts[edges], (stops - starts)[edges]
    return rows, origins[:, 1] + (rows - origins[:, 0]) / vectors[:, 0] * vectors[:, 1]


def _subtract_holes(polygons: Sequence[Polygon], regions: Sequence[_Region]) -> list[Runs]:
    """Return the interior of each contour at an even nesting depth, less its holes."""
    lows = np.array([polygon.min(axis=0) for polygon in polygons])
    highs = np.array([polygon.max(axis=0) for polygon in polygons])
    order = np.argsort([-abs(region.signed_area) for region in regions], kind="stable")
    depths = np.zeros(len(regions), int)
    holes: list[list[Runs]] = [[] for _ in regions]
    for rank, index in enumerate(order):
        larger = order[:rank]
        # A hole may exceed its outline by less than the distance between pixel centres.
        within_box = (lows[larger] - 1 < lows[index]) & (highs[index] < highs[larger] + 1)
        parents = [
            i for i in larger[within_box.all(axis=1)] if _contains(regions[i], regions[index])
        ]
        depths[index] = max(depths[parents], default=-1) + 1
        if depths[index] % 2:
            for parent in parents:
                holes[parent].append(regions[index].interior)
    return [
        merge_runs([region.interior], exclude=own_holes) if own_holes else region.interior
        for region, depth, own_holes in zip(regions, depths, holes, strict=True)
        if depth % 2 == 0
    ]


def _contains(outer: _Region, inner: _Region) -> bool:
    if abs(inner.signed_area) >= _EQUAL_AREA_RATIO * abs(outer.signed_area):
        # A duplicate, unless both trace the same ring of pixels in opposite directions.
        is_reversed = inner.signed_area * outer.signed_area < 0
        if not (is_reversed and inner.is_on_centres and outer.is_on_centres):
            return False
    outside = merge_runs([inner.interior, inner.boundary], [outer.interior, outer.boundary])
    return not len(outside)
