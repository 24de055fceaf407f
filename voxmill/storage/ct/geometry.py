"""Voxel grids in patient space, the canonical orientation, and resampling between grids."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

Box = tuple[slice, slice, slice]

# Headers hold float32 or short decimals, so one grid saved twice differs by about this much.
_GRID_TOLERANCE_VOXELS = 0.01
# Pushes centres that lie exactly between two voxels to one side, whatever the rounding noise.
_TIE_BREAK_VOXELS = 1e-4
_OVERLAP_SAMPLES_PER_AXIS = 32
# Up to a degree off a right angle, no distance is wrong by more than 1%.
_MAX_SHEAR = np.sin(np.radians(1))
_AXIS_CODES = "LRPASI"


def parse_axis_codes(codes: str) -> NDArray[np.float64]:
    """Return the LPS unit vectors, as columns, of three letters such as "RAS".

    Each letter is the side towards which an index increases.
    """
    indices = [_AXIS_CODES.find(code) for code in codes]
    if sorted(index // 2 for index in indices) != [0, 1, 2]:
        raise ValueError(f"expected one letter each of L or R, P or A, and S or I, got {codes!r}")
    return np.column_stack([np.eye(3)[index // 2] * (-1) ** index for index in indices])


@dataclass(frozen=True, eq=False)
class Grid:
    """The voxels of an array: `affine` maps an index (i0, i1, i2, 1) to LPS mm (x, y, z, 1)."""

    shape: tuple[int, int, int]
    affine: NDArray[np.float64]

    def __init__(self, shape: Sequence[int], affine: Any) -> None:
        matrix = np.array(affine, dtype=np.float64) + 0.0  # -0.0 would change hashes and JSON
        if len(shape) != 3 or min(shape) < 1:
            raise ValueError(f"expected 3 axes with at least one voxel each, got {tuple(shape)}")
        if matrix.shape != (4, 4) or not np.isfinite(matrix).all():
            raise ValueError("expected a 4 x 4 affine of finite numbers")
        axes = matrix[:3, :3]
        if abs(np.linalg.det(axes)) <= 1e-3 * np.linalg.norm(axes, axis=0).prod():
            raise ValueError("a voxel size is 0, or two axes are parallel")
        matrix.setflags(write=False)
        object.__setattr__(self, "shape", tuple(int(length) for length in shape))
        object.__setattr__(self, "affine", matrix)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Grid) and self.to_json() == other.to_json()

    def __hash__(self) -> int:
        return hash((self.shape, self.affine.tobytes()))

    def __reduce__(self) -> tuple[Any, ...]:
        return Grid, (self.shape, self.affine.tolist())

    @property
    def spacing_mm(self) -> tuple[float, float, float]:
        first, second, third = np.linalg.norm(self.affine[:3, :3], axis=0).tolist()
        return first, second, third

    def to_json(self) -> dict[str, Any]:
        return {"shape": list(self.shape), "affine": self.affine.tolist()}

    @classmethod
    def from_json(cls, fields: Mapping[str, Any]) -> Self:
        return cls(fields["shape"], fields["affine"])

    def matches(self, other: "Grid", tolerance_voxels: float = _GRID_TOLERANCE_VOXELS) -> bool:
        """Whether both have the same shape, and equal indices within `tolerance_voxels`."""
        drift = np.abs(_compute_index_transform(self, other) - np.eye(4)[:3]) @ (*self.shape, 1)
        return self.shape == other.shape and bool(drift.max() <= tolerance_voxels)


@dataclass(frozen=True)
class Orientation:
    """Maps a file's array to canonical axes (z, y, x), towards superior, posterior and left."""

    grid: Grid
    """The grid of the canonical array."""
    file_axes: tuple[int, ...]
    """For each canonical axis, the corresponding axis of the file."""
    flipped_axes: tuple[int, ...]
    """The canonical axes that are reversed in the file."""

    @classmethod
    def from_grid(cls, grid: Grid) -> Self:
        cosines = (grid.affine[:3, :3] / grid.spacing_mm)[::-1]  # rows z, y, x
        file_axes = max(
            itertools.permutations(range(3)),
            key=lambda axes: float(np.abs(cosines[range(3), axes]).sum()),
        )
        flipped_axes = tuple(axis for axis in range(3) if cosines[axis, file_axes[axis]] < 0)
        shape = [grid.shape[axis] for axis in file_axes]
        affine = grid.affine[:, [*file_axes, 3]]
        for axis in flipped_axes:
            affine[:, 3] += affine[:, axis] * (shape[axis] - 1)
            affine[:, axis] *= -1
        return cls(Grid(shape, affine), file_axes, flipped_axes)

    @property
    def slice_axis(self) -> int:
        """The canonical axis that corresponds to the file's slice axis."""
        return self.file_axes.index(0)

    @property
    def is_flipped(self) -> bool:
        """Whether the file's first slice is the last in canonical order."""
        return self.slice_axis in self.flipped_axes

    def to_canonical(self, array: NDArray[Any]) -> NDArray[Any]:
        return np.flip(array.transpose(self.file_axes), self.flipped_axes)

    def to_file(self, array: NDArray[Any]) -> NDArray[Any]:
        return np.flip(array, self.flipped_axes).transpose(np.argsort(self.file_axes))

    def get_canonical_box(self, start: int, stop: int) -> Box:
        """Return the box of the canonical array that the file's slices `start:stop` cover."""
        box = [slice(0, length) for length in self.grid.shape]
        length = self.grid.shape[self.slice_axis]
        stop = min(stop, length)
        box[self.slice_axis] = (
            slice(length - stop, length - start) if self.is_flipped else slice(start, stop)
        )
        return box[0], box[1], box[2]


def orthogonalize_grid(grid: Grid) -> Grid:
    """Return `grid`, or if it is sheared, an orthogonal grid that contains it.

    Rows and slices keep their positions where possible, which minimizes interpolation.
    """
    axes = grid.affine[:3, :3]
    cosines = (axes / grid.spacing_mm).T @ (axes / grid.spacing_mm)
    if np.abs(cosines - np.eye(3)).max() <= _MAX_SHEAR:
        return grid
    directions, steps = np.linalg.qr(axes[:, ::-1])
    orthogonal_axes = (directions * np.diag(steps))[:, ::-1]
    ends = np.array(list(itertools.product(*((0, length - 1) for length in grid.shape))))
    corners = np.linalg.solve(orthogonal_axes, axes @ ends.T).round(3)
    low, high = np.floor(corners.min(axis=1)), np.ceil(corners.max(axis=1))
    affine = grid.affine.copy()
    affine[:3] = np.column_stack([orthogonal_axes, affine[:3, 3] + orthogonal_axes @ low])
    return Grid(high - low + 1, affine)


def resample_linear(
    read: Callable[[Box], NDArray[Any]],
    source_grid: Grid,
    target_grid: Grid,
    target_slices: Sequence[slice],
    fill_value: float,
) -> NDArray[np.float32]:
    """Like `resample_nearest`, for intensities. No voxel's value depends on the box."""
    from scipy.ndimage import map_coordinates

    spans = [
        range(n)[axis_slice] for axis_slice, n in zip(target_slices, target_grid.shape, strict=True)
    ]
    to_source = _compute_index_transform(target_grid, source_grid)
    corners = _compute_nearest_indices(to_source, [[span.start, span.stop - 1] for span in spans])
    last = np.subtract(source_grid.shape, 1)
    low = np.clip([index.min() - 1 for index in corners], 0, last)
    high = np.clip([index.max() + 1 for index in corners], low, last)
    source = read(_make_box(low.tolist(), (high + 1).tolist()))

    result = np.empty([len(span) for span in spans], np.float32)
    rows, columns = np.meshgrid(spans[1], spans[2], indexing="ij")
    for plane, position in zip(result, spans[0], strict=True):
        exact = np.array([a * position + b * rows + c * columns + d for a, b, c, d in to_source])
        # Multiples of 1/1024 make the shift to box coordinates exact.
        box_coordinates = np.round(exact * 1024) / 1024 - low[:, None, None]
        map_coordinates(
            source, box_coordinates, plane, order=1, mode="grid-constant", cval=fill_value
        )
    return result


def resample_nearest(
    read: Callable[[Box], NDArray[Any]],
    source_grid: Grid,
    target_grid: Grid,
    target_slices: Sequence[slice],
) -> NDArray[Any]:
    """Return a box of the target, with the nearest source voxel's value, or 0 outside.

    `read` returns a box of the source. It is called once, for the smallest sufficient box.
    """
    spans = [
        range(n)[axis_slice] for axis_slice, n in zip(target_slices, target_grid.shape, strict=True)
    ]
    if source_grid.matches(target_grid):
        return read(_make_box([span.start for span in spans], [span.stop for span in spans]))

    to_source = _compute_index_transform(target_grid, source_grid)
    # Without these negligible terms, aligned grids need one index for each row, not each voxel.
    to_source[:, :3][np.abs(to_source[:, :3]) * target_grid.shape < _TIE_BREAK_VOXELS] = 0
    corners = _compute_nearest_indices(to_source, [[span.start, span.stop - 1] for span in spans])
    last = np.subtract(source_grid.shape, 1)
    low = np.clip([index.min() for index in corners], 0, last)
    high = np.clip([index.max() for index in corners], low, last)
    # Every index outside the source is sent to this border of zeros.
    source = np.pad(read(_make_box(low.tolist(), (high + 1).tolist())), 1)

    result = np.empty([len(span) for span in spans], source.dtype)
    for plane, position in enumerate(spans[0]):
        indices = _compute_nearest_indices(to_source, [[position], spans[1], spans[2]])
        result[plane : plane + 1] = source[
            tuple(
                np.clip(index - start + 1, 0, length - 1)
                for index, start, length in zip(indices, low, source.shape, strict=True)
            )
        ]
    return result


def compute_overlap_fraction(a: Grid, b: Grid) -> float:
    """Estimate the overlap: 0 if the grids are disjoint, and 1 if either contains the other."""
    return max(_compute_contained_fraction(a, b), _compute_contained_fraction(b, a))


def _compute_contained_fraction(inner: Grid, outer: Grid) -> float:
    fractions = (np.arange(_OVERLAP_SAMPLES_PER_AXIS) + 0.5) / _OVERLAP_SAMPLES_PER_AXIS
    samples = [fractions * length - 0.5 for length in inner.shape]
    is_inside = np.ones((_OVERLAP_SAMPLES_PER_AXIS,) * 3, bool)
    indices = _compute_nearest_indices(_compute_index_transform(inner, outer), samples)
    for index, length in zip(indices, outer.shape, strict=True):
        is_inside &= (index >= 0) & (index < length)
    return float(is_inside.mean())


def _compute_index_transform(source: Grid, destination: Grid) -> NDArray[np.float64]:
    """Return the 3 x 4 matrix that maps indices of `source` to indices of `destination`."""
    return np.asarray(np.linalg.solve(destination.affine, source.affine)[:3], np.float64)


def _compute_nearest_indices(
    index_map: NDArray[np.float64], lattice: Sequence[Any]
) -> list[NDArray[np.intp]]:
    """Return three index arrays that broadcast to `lattice`, the positions on each axis."""
    mesh = np.meshgrid(*lattice, indexing="ij", sparse=True)
    indices = []
    for *weights, offset in index_map:
        exact = sum(weight * axis for weight, axis in zip(weights, mesh, strict=True) if weight)
        indices.append(np.floor(exact + offset + 0.5 + _TIE_BREAK_VOXELS).astype(np.intp))
    return indices


def _make_box(starts: Sequence[int], stops: Sequence[int]) -> Box:
    first, second, third = map(slice, starts, stops)
    return first, second, third
