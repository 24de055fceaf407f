"""Assigns contours and frames, each drawn on one slice, to the planes of a grid.

Heights, gaps and steps are in planes, unless their names end in `_mm`.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from voxmill.storage.ct.geometry import Grid, Orientation
from voxmill.storage.ct.images.volume import Volume

MAX_FILLED_GAP_MM = 10.5
# Positions are often rounded to 0.1 mm.
_SAME_PLANE_MM = 0.11
_SAME_PLANE_STEPS = 0.25
_TIE_BREAK_STEPS = 1e-3
_STEP_TOLERANCE = 1.1
# In a sparsely drawn ROI, twice the median gap means a slice on which the ROI is absent.
_MAX_GAP_TO_MEDIAN = 1.75


@dataclass(frozen=True, eq=False)
class Planes:
    """A grid whose first axis runs through the slices that were drawn on."""

    grid: Grid
    slices: NDArray[np.float64]
    """Where the acquired slices lie on that axis: not on the planes, if their steps are uneven."""
    pixel_shifts: NDArray[np.float64] | None = None
    """(slices, 2): the offset of each slice's pixel centres from the grid's, under gantry tilt."""

    @classmethod
    def from_scan(cls, scan: Volume, axis: int) -> Self:
        """`axis` is canonical, so that ties are broken equally for any axis order of the file."""
        orientation = Orientation.from_grid(scan.grid)
        canonical, order = orientation.grid, [axis, *(index for index in range(3) if index != axis)]
        grid = Grid([canonical.shape[index] for index in order], canonical.affine[:, [*order, 3]])
        if axis != orientation.slice_axis:
            return cls(grid, np.arange(grid.shape[0], dtype=np.float64))
        positions = scan.slice_positions
        planes = cls(grid, grid.shape[0] - 1 - positions if orientation.is_flipped else positions)
        if scan.slice_corners is None:
            return planes
        affine = scan.grid.affine
        corners = planes.to_indices(scan.slice_corners @ affine[:3, :3].T + affine[:3, 3])[:, 1:]
        return replace(planes, pixel_shifts=corners - np.rint(corners))

    @property
    def spacing_mm(self) -> float:
        return self.grid.spacing_mm[0]

    def to_indices(self, points_mm: NDArray[Any]) -> NDArray[np.float64]:
        inverse = np.linalg.inv(self.grid.affine)
        return np.asarray(points_mm @ inverse[:3, :3].T + inverse[:3, 3])

    def assign_planes(
        self, heights: Sequence[float], step: float, fill_sparse: bool = False
    ) -> list[list[int]]:
        """For a section at each height, the planes that are nearer to it than to any other slice.

        `step` is the distance between the slices that were drawn on. With `fill_sparse`, sections
        that mostly skip slices also fill the gaps between them.
        """
        section_heights, numbers = self._merge_heights(heights)
        gaps = np.diff(section_heights)
        if fill_sparse and self._is_sparse(gaps, step):
            step = float(np.median(gaps[gaps * self.spacing_mm <= MAX_FILLED_GAP_MM]))
            max_gap = min(_MAX_GAP_TO_MEDIAN * step, MAX_FILLED_GAP_MM / self.spacing_mm)
        else:
            max_gap = _STEP_TOLERANCE * step
        filled = np.pad(np.where(gaps <= max_gap, gaps, np.nan), 1, constant_values=np.nan)
        below, above = filled[:-1], filled[1:]

        # At the end of a run, a section extends outwards as far as it does inwards.
        nearest = _find_nearest(self.slices, section_heights)
        offsets = self.slices + _TIE_BREAK_STEPS - section_heights[nearest]
        is_end = np.isnan(np.where(offsets < 0, below[nearest], above[nearest]))
        thickness = np.nan_to_num(np.fmin(below, above), nan=step)[nearest]
        is_blank = is_end & (np.abs(offsets) > thickness / 2)

        # A plane between uneven slices follows the nearest slice or section.
        positions = np.concatenate([section_heights, self.slices])
        sections = np.concatenate(
            [np.arange(len(section_heights)), np.where(is_blank, -1, nearest)]
        )
        order = np.argsort(positions, kind="stable")
        owners = sections[order[_find_nearest(np.arange(self.grid.shape[0]), positions[order])]]
        planes = [
            np.flatnonzero(owners == number).tolist() for number in range(len(section_heights))
        ]
        return [planes[number] for number in numbers]

    def compute_gaps(self, heights: Sequence[float]) -> NDArray[np.float64]:
        return np.diff(self._merge_heights(heights)[0])

    def infer_step(self, heights: Sequence[float]) -> float:
        """Return the step of the thicker slices that all `heights` lie on, or else 1."""
        gaps = self.compute_gaps(heights)
        minimum = float(gaps.min(initial=np.inf))
        is_regular = np.count_nonzero(gaps < _STEP_TOLERANCE * minimum) >= max(2, len(gaps) / 2)
        is_fillable = minimum * self.spacing_mm <= MAX_FILLED_GAP_MM
        return max(minimum, 1.0) if is_regular and is_fillable else 1.0

    def is_too_sparse(self, heights: Sequence[float]) -> bool:
        """Whether four or more sections all skip slices, mostly by more than can be filled."""
        section_heights = self._merge_heights(heights)[0]
        slice_gaps = np.abs(np.diff(_find_nearest(section_heights, np.sort(self.slices))))
        if len(slice_gaps) < 3 or slice_gaps.min() < 2:
            return False
        return bool(np.median(np.diff(section_heights)) * self.spacing_mm > MAX_FILLED_GAP_MM)

    def _is_sparse(self, gaps: NDArray[np.float64], step: float) -> bool:
        skips = (gaps > _STEP_TOLERANCE * step) & (gaps * self.spacing_mm <= MAX_FILLED_GAP_MM)
        return bool(np.count_nonzero(skips) > max(1, len(gaps) / 2))

    def _merge_heights(
        self, heights: Sequence[float]
    ) -> tuple[NDArray[np.float64], NDArray[np.intp]]:
        """Return the distinct heights in ascending order, and each input's index among them."""
        order = np.argsort(heights)
        ascending = np.asarray(heights, np.float64)[order]
        tolerance = min(_SAME_PLANE_MM / self.spacing_mm, _SAME_PLANE_STEPS)
        is_new = np.diff(ascending, prepend=-np.inf) > tolerance
        numbers = np.empty(len(order), np.intp)
        numbers[order] = np.cumsum(is_new) - 1
        return ascending[is_new], numbers


def _find_nearest(positions: NDArray[Any], ascending: NDArray[Any]) -> NDArray[np.intp]:
    midpoints = (ascending[1:] + ascending[:-1]) / 2
    return np.asarray(np.digitize(positions + _TIE_BREAK_STEPS, midpoints))
