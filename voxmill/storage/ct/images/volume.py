"""The interface of all volume readers, their size limits, and the dtype of voxel values."""

import math
import re
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from voxmill.errors import InputError
from voxmill.storage.ct.geometry import Grid
from voxmill.storage.filesystem import translate_read_errors

AIR_HU = -1024
MAX_VOXELS = 2**34
MAX_SLICE_VOXELS = 2**26
_MIN_HU_OFFSET = -8192
_INFINITY_REPLACEMENT = np.iinfo(np.int16).max


@dataclass(frozen=True)
class ReadOptions:
    """The user's options for reading a case's files."""

    series: str | None = None
    """A DICOM series' number, UID or description, in which * stands for any text."""
    allow_gaps: bool = False
    orientation: str | None = None
    """Axis codes such as "LPS", fastest axis first, for a header that has no usable directions."""
    spacing_mm: tuple[float, ...] | None = None
    """The voxel size, fastest axis first, for a header that has no usable one."""
    align_labels: str | None = None
    """Either "index" or "space", for labels whose header appears to be wrong."""
    reject_label_map: bool = field(default=False, compare=False)
    """Set for a file that was found in a directory, and not named explicitly as a scan."""

    @classmethod
    def from_arguments(cls, series: int | str | None, allow_gaps: bool) -> Self:
        text = "" if series is None else str(series).strip()
        # A column of numbers with empty cells is often saved as 3.0.
        return cls(re.sub(r"^(\d+)[.,]0+$", r"\1", text) or None, bool(allow_gaps))


DEFAULT_READ_OPTIONS = ReadOptions()


@dataclass(frozen=True)
class Volume(ABC):
    """A scan or label map whose headers have been checked. It is small and can be pickled."""

    path: Path
    grid: Grid
    """In the file's array order, slowest axis first."""
    dtype: np.dtype[Any]
    """int16, int32 or float32."""
    background: int
    notes: tuple[str, ...] = field(default=(), kw_only=True)
    """What the reader skipped or interpolated. They are stored, so they hold no path or UID."""

    @property
    def is_seekable(self) -> bool:
        """Whether slices can be read without reading those before them."""
        return True

    @property
    def acquired_shape(self) -> tuple[int, ...]:
        """The shape of the file's slices, which is the grid's unless they are resampled."""
        return self.grid.shape

    @property
    def slice_corners(self) -> NDArray[np.float64] | None:
        """The grid index of each acquired slice's first pixel, if the slices are resampled."""
        return None

    @property
    def slice_positions(self) -> NDArray[np.float64]:
        """The positions of the acquired slices along the grid's first axis."""
        corners = self.slice_corners
        return np.arange(self.grid.shape[0], dtype=np.float64) if corners is None else corners[:, 0]

    def read_slabs(self, edges: Sequence[int]) -> Iterator[NDArray[Any]]:
        """Yield slices `edges[i]:edges[i + 1]` as new arrays of finite values, in one pass."""
        edges = [int(edge) for edge in edges]
        if not edges or edges != sorted(edges) or edges[0] < 0 or edges[-1] > self.grid.shape[0]:
            raise ValueError(f"expected ascending edges in 0..{self.grid.shape[0]}, got {edges}")
        with translate_read_errors(self.path):
            yield from self._read_slabs(edges)

    @abstractmethod
    def _read_slabs(self, edges: Sequence[int]) -> Iterator[NDArray[Any]]: ...


def create_checked_grid(path: Path, shape: Sequence[int], affine: Any) -> Grid:
    """Return the grid that a header declares, if it is valid and within the size limits."""
    try:
        grid = Grid(shape, affine)
    except ValueError as error:
        raise InputError(path, f"the header's geometry is impossible: {error}") from None
    check_shape(path, grid.shape)
    return grid


def check_shape(path: Path, shape: Sequence[int]) -> None:
    """Refuse an array shape that is empty or beyond the limits."""
    size = " x ".join(map(str, shape[::-1]))
    if min(shape) < 1:
        raise InputError(path, f"the header's geometry is impossible: it has {size} voxels")
    if math.prod(shape) > MAX_VOXELS or math.prod(shape[1:]) > MAX_SLICE_VOXELS:
        raise InputError(
            path,
            f"the header claims {size} voxels; the limits are "
            f"{MAX_VOXELS:,} in all and {MAX_SLICE_VOXELS:,} in a slice",
        )


@dataclass(frozen=True)
class Rescale:
    """The linear map from stored numbers to values: stored * slope + intercept."""

    slope: float = 1.0
    intercept: float = 0.0
    labels: bool = False
    """Whether values within half a stored step of an integer are rounded to it."""

    def select_dtype(self, stored: np.dtype[Any]) -> np.dtype[Any]:
        """Return the narrowest of int16, int32 and float32 for all values of type `stored`."""
        if stored.kind == "f" or self.slope % 1 or self.intercept % 1:
            return np.dtype(np.float32)
        if stored.itemsize == 2 and self.slope == 1 and _MIN_HU_OFFSET <= self.intercept < 0:
            # Such an offset marks Hounsfield units, and no material lies beyond int16 in those.
            return np.dtype(np.int16)
        limits = np.iinfo(stored)
        return np.dtype(
            np.int16 if _fits_dtype(np.int16, self.map_range(limits.min, limits.max)) else np.int32
        )

    def map_range(self, minimum: int, maximum: int) -> list[float]:
        return [number * self.slope + self.intercept for number in (minimum, maximum)]

    def apply(self, stored: NDArray[Any], dtype: np.dtype[Any], background: int) -> NDArray[Any]:
        """The values as `dtype`, reusing `stored` where possible.

        Values beyond int16 saturate, since that type is chosen only where they mean nothing.
        Values beyond int32 raise OverflowError.
        """
        if dtype.kind == "f":
            return self._apply_as_float(stored, background)
        if self == Rescale() and np.can_cast(stored.dtype, dtype):
            return stored.astype(dtype, copy=False)
        if _fits_dtype(
            dtype, self.map_range(int(stored.min(initial=0)), int(stored.max(initial=0)))
        ):
            # Intermediate values may wrap around, but the result fits, so it is exact.
            slope, intercept = np.array([self.slope, self.intercept], np.int64).astype(dtype)
            values = stored.astype(dtype, copy=False)
            if slope != 1:
                values *= slope
            values += intercept
            return values
        if dtype != np.int16:
            raise OverflowError("it has integers too large for 32 bits")
        wide = stored.astype(np.float32) * self.slope + self.intercept
        return np.asarray(wide.clip(np.iinfo(dtype).min, np.iinfo(dtype).max), dtype)

    def _apply_as_float(self, stored: NDArray[Any], background: int) -> NDArray[np.float32]:
        with np.errstate(over="ignore", invalid="ignore"):
            values = stored.astype(np.float32, copy=False)
            if self != Rescale():
                values *= self.slope
                values += self.intercept
            if self.labels:
                rounded = np.rint(values)
                # A little over half, for float32's own rounding.
                tolerance = abs(self.slope) / 2 + 0.005
                np.copyto(values, rounded, where=np.abs(values - rounded) <= tolerance)
        if not np.isfinite(values).all():
            np.nan_to_num(
                values, copy=False, nan=background, neginf=background, posinf=_INFINITY_REPLACEMENT
            )
        return values


def _fits_dtype(dtype: Any, values: Sequence[float]) -> bool:
    return bool(np.iinfo(dtype).min <= min(values) and max(values) <= np.iinfo(dtype).max)
