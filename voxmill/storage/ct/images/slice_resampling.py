"""Resamples parallel slices with gantry tilt or uneven steps onto a regular, orthogonal grid."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

# Positions are often rounded to 0.1 mm. Within this distance of the grid, a slice is not resampled.
_ON_GRID_STEPS = 0.1
_ON_GRID_PIXELS = 0.25


@dataclass(frozen=True, eq=False)
class SliceResampler:
    """The grid's axes are the slices' normal, columns and rows."""

    shape: tuple[int, ...]
    spacing_mm: tuple[float, ...]
    corner_mm: NDArray[np.float64]
    """The grid's origin, relative to the first slice's first pixel."""
    slice_corners: NDArray[np.float64] | None
    """The grid index of each slice's first pixel, or None if slices and planes are the same."""

    @classmethod
    def from_offsets(
        cls,
        offsets_mm: NDArray[np.float64],
        step_mm: float,
        pixel_mm: Sequence[float],
        slice_shape: Sequence[int],
    ) -> Self:
        """`offsets_mm` (slices, 3) ascends from zeros; `step_mm` is its median step."""
        count, length_mm = len(offsets_mm), float(offsets_mm[-1, 0])
        spacing_mm = (length_mm / (count - 1) if count > 1 else step_mm, *pixel_mm)
        slice_corners = offsets_mm / spacing_mm
        is_even = np.abs(slice_corners[:, 0] - np.arange(count)).max() <= _ON_GRID_STEPS
        is_untilted = np.abs(slice_corners[:, 1:]).max() <= _ON_GRID_PIXELS
        if is_even and is_untilted:
            return cls((count, *slice_shape), spacing_mm, np.zeros(3), None)

        if is_even:
            slice_corners[:, 0] = np.arange(count)
        else:
            count = round(length_mm / step_mm) + 1
            spacing_mm = (length_mm / (count - 1), *pixel_mm)
            slice_corners = offsets_mm / spacing_mm
        if is_untilted:
            slice_corners[:, 1:] = 0
        slice_corners = slice_corners.round(3)
        corner = np.floor(slice_corners.min(axis=0))
        slice_corners = (slice_corners - corner).round(3)
        extent = np.ceil(slice_corners[:, 1:].max(axis=0)) + slice_shape
        return cls((count, *map(int, extent)), spacing_mm, corner * spacing_mm, slice_corners)

    def resample_plane(
        self, index: int, read: Callable[[int], NDArray[Any]], background: int
    ) -> NDArray[Any]:
        """Interpolate one plane of the grid linearly. `read` returns a slice by its index."""
        if self.slice_corners is None:
            return read(index)
        heights = self.slice_corners[:, 0]
        above_background = np.zeros(self.shape[1:], np.float32)
        for number, weight in _compute_linear_weights(
            float(np.interp(index, heights, range(len(heights))))
        ):
            pixels = read(number)
            contrast = pixels.astype(np.float32) - background
            for top, row_weight in _compute_linear_weights(self.slice_corners[number, 1]):
                for left, column_weight in _compute_linear_weights(self.slice_corners[number, 2]):
                    window = above_background[top:, left:][: pixels.shape[0], : pixels.shape[1]]
                    window += np.float32(weight * row_weight * column_weight) * contrast
        plane = above_background + background
        return plane if pixels.dtype.kind == "f" else np.rint(plane)


def _compute_linear_weights(position: float) -> list[tuple[int, float]]:
    """Return the one or two integers around `position`, with their weights."""
    below = math.floor(position)
    fraction = position - below
    return [(below, 1 - fraction), (below + 1, fraction)] if fraction else [(below, 1.0)]
