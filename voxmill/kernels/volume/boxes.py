"""Boxes of voxel indices, and input validation for the public volume kernels."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from voxmill.errors import ParameterError
from voxmill.kernels.arrays import Array, get_array_module

Index = tuple[int, int, int]
Spacing = tuple[float, float, float]


def to_index(values: Sequence[int] | Array) -> Index:
    z, y, x = (int(value) for value in values)
    return z, y, x


class Box(NamedTuple):
    """The elements from `start` up to, and not including, `stop`."""

    start: Index
    stop: Index

    @classmethod
    def from_shape(cls, shape: Sequence[int]) -> "Box":
        return cls((0, 0, 0), to_index(shape))

    @classmethod
    def from_slices(cls, slices: Sequence[slice]) -> "Box":
        return cls(
            to_index([part.start for part in slices]), to_index([part.stop for part in slices])
        )

    @classmethod
    def from_points(cls, points: Array) -> "Box":
        """Return the bounding box of (n, 3) indices."""
        return cls(to_index(points.min(axis=0)), to_index(points.max(axis=0) + 1))

    @classmethod
    def from_boxes(cls, boxes: Sequence["Box"]) -> "Box":
        return cls(to_index(np.min(boxes, axis=0)[0]), to_index(np.max(boxes, axis=0)[1]))

    def translate(self, offset: Sequence[int] | Array) -> "Box":
        return Box(to_index(np.add(self.start, offset)), to_index(np.add(self.stop, offset)))

    @property
    def shape(self) -> Index:
        return to_index([max(b - a, 0) for a, b in zip(self.start, self.stop, strict=True)])

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def slices(self) -> tuple[slice, ...]:
        return tuple(map(slice, self.start, self.stop))

    def get_relative_slices(self, outer: "Box") -> tuple[slice, ...]:
        """Return the slices that select this box from an array that covers `outer`."""
        return tuple(
            slice(a - o, b - o) for a, b, o in zip(self.start, self.stop, outer.start, strict=True)
        )

    def intersect(self, other: "Box") -> "Box":
        start, stop = map(max, self.start, other.start), map(min, self.stop, other.stop)
        return Box(to_index(list(start)), to_index(list(stop)))

    def expand(self, margin: int | Sequence[int] | Array, shape: Sequence[int]) -> "Box":
        """Return this box with `margin` added on every side, clipped to an array of `shape`."""
        expanded = Box(
            to_index(np.subtract(self.start, margin)), to_index(np.add(self.stop, margin))
        )
        return expanded.intersect(Box.from_shape(shape))


BoxReader = Callable[[Box], Array]
"""Returns a box of a volume, on the device that is to process it."""


def validate_volume(volume: Array) -> Array:
    """Check that `volume` is 3D and finite, and return it as contiguous float32."""
    if volume.ndim != 3 or volume.size == 0:
        raise ParameterError(f"expected a volume with axes (z, y, x), got shape {volume.shape}")
    xp = get_array_module(volume)
    converted: Array = xp.ascontiguousarray(volume, dtype=np.float32)
    if volume.dtype.kind == "f" and not bool(xp.isfinite(converted).all()):
        raise ParameterError("expected finite intensities, got NaN or infinity")
    return converted


def validate_spacing(spacing_mm: Sequence[float]) -> Spacing:
    if np.shape(spacing_mm) != (3,) or not all(0 < step < math.inf for step in spacing_mm):
        raise ParameterError(f"expected three spacings (z, y, x) above 0 mm, got {spacing_mm!r}")
    z, y, x = (float(step) for step in spacing_mm)
    return z, y, x
