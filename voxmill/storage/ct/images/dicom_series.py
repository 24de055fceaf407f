"""Assembles DICOM slices into a volume, ordered only by their positions."""

import itertools
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

from voxmill.errors import InputError
from voxmill.storage.ct.geometry import Grid
from voxmill.storage.ct.images.dicom_pixels import PixelSource, read_deflated_pixels
from voxmill.storage.ct.images.dicom_slices import FileContent, Slice, read_contents
from voxmill.storage.ct.images.dicom_stacks import compute_max_difference, select_stack
from voxmill.storage.ct.images.header_geometry import Unknown, resolve_geometry
from voxmill.storage.ct.images.slice_resampling import SliceResampler
from voxmill.storage.ct.images.volume import ReadOptions, Volume, create_checked_grid

_SAME_POSITION_MM = 0.005
_GAP_STEPS = 3
_MISSING_SLICE_STEPS = 1.5
_LABEL_KINDS = ("RT Structure Set", "Segmentation")


@dataclass(frozen=True)
class DicomVolume(Volume):
    slices: tuple[PixelSource, ...]
    resampler: SliceResampler
    series_hash: str
    frame_of_reference_hash: str | None
    """`hash_uid` of its FrameOfReferenceUID, if it has one."""
    thickness_mm: float

    @property
    def acquired_shape(self) -> tuple[int, ...]:
        return len(self.slices), *self.slices[0].shape

    @property
    def slice_corners(self) -> NDArray[np.float64] | None:
        return self.resampler.slice_corners

    def _read_slabs(self, edges: Sequence[int]) -> Iterator[NDArray[Any]]:
        inflate = lru_cache(maxsize=1)(read_deflated_pixels)

        # A plane between two slices needs both, and the next plane needs at least one again.
        @lru_cache(maxsize=2)
        def read(index: int) -> NDArray[Any]:
            return self.slices[index].read(self.dtype, self.background, inflate)

        for start, stop in itertools.pairwise(edges):
            planes = (
                self.resampler.resample_plane(i, read, self.background) for i in range(start, stop)
            )
            # A slice that contradicts its header is detected before a slab of that size is
            # allocated.
            first = list(itertools.islice(planes, 1))
            slab = np.empty((stop - start, *self.grid.shape[1:]), self.dtype)
            for index, plane in enumerate(itertools.chain(first, planes)):
                slab[index] = plane
            yield slab


def hash_uid(uid: str) -> str:
    """Return a hash by which UIDs can be compared without being stored."""
    return xxhash.xxh3_64_hexdigest(uid.encode())


def open_series(path: Path, files: Sequence[Path], background: int, options: ReadOptions) -> Volume:
    contents = read_contents(files, options)
    stack = _select_stack(path, contents, options)
    slices = _order_slices(path, stack)
    first = slices[0]
    axes = compute_slice_axes(first.pixels.path, first.cosines)
    origin = np.array(first.position_mm)
    offsets_mm = np.linalg.solve(axes.T, ([image.position_mm for image in slices] - origin).T).T
    step_mm = _compute_median_step(path, slices, offsets_mm[:, 0], options)

    resampler = SliceResampler.from_offsets(
        offsets_mm, step_mm, first.spacing_mm, first.pixels.shape
    )
    origin += resampler.corner_mm @ axes
    grid = create_checked_grid(
        path, resampler.shape, build_affine(axes, resampler.spacing_mm, origin)
    )
    pixels = tuple(image.pixels for image in slices)
    series = first.series
    frame_hash = hash_uid(series.frame_of_reference) if series.frame_of_reference else None
    source = hash_uid(series.uid), frame_hash, first.thickness_mm
    notes = _describe_skipped(contents, stack)
    if gap_count := np.count_nonzero(np.diff(offsets_mm[:, 0]) > _MISSING_SLICE_STEPS * step_mm):
        notes.append(f"interpolated across {gap_count} step(s) wider than {step_mm:.4g} mm")
    return DicomVolume(
        path,
        grid,
        _select_dtype(slices),
        background,
        pixels,
        resampler,
        *source,
        notes=tuple(notes),
    )


def read_ordered_slices(path: Path, files: Sequence[Path], options: ReadOptions) -> list[Slice]:
    """Return the distinct slices of one series, in order along their normal."""
    contents = read_contents(files, options)
    return _order_slices(path, _select_stack(path, contents, options))


def _select_stack(path: Path, contents: Sequence[FileContent], options: ReadOptions) -> list[Slice]:
    slices = [image for content in contents for image in content.slices]
    if not slices:
        kinds = ", ".join(sorted({content.other_kind for content in contents}))
        raise InputError(path, f"no image slices found, only other kinds of DICOM file ({kinds})")
    stack = select_stack(path, slices, options.series)
    if error := next((image.error for image in stack if image.error), None):
        raise error
    return stack


def _describe_skipped(contents: Sequence[FileContent], stack: Sequence[Slice]) -> list[str]:
    """Return a note on the files that are neither in `stack` nor labels, if there are any."""
    selected = set(map(id, stack))
    counts = Counter(
        content.other_kind
        for content in contents
        if not content.slices and not content.other_kind.endswith(_LABEL_KINDS)
    )
    counts.update(
        f"{image.series.modality} slice of series {image.series.number}"
        for content in contents
        for image in content.slices
        if id(image) not in selected
    )
    listing = ", ".join(f"{count} x {kind}" for kind, count in sorted(counts.items()))
    return [f"skipped as not part of the scan: {listing}"] if counts else []


def _order_slices(path: Path, slices: Sequence[Slice]) -> list[Slice]:
    first = slices[0]
    normal = compute_slice_axes(first.pixels.path, first.cosines)[0]
    create_checked_grid(path, (1, *first.pixels.shape), np.diag([1, *first.spacing_mm, 1]))
    _require_one_geometry(slices)
    return _drop_duplicates(sorted(slices, key=lambda image: normal @ image.position_mm), normal)


def compute_slice_grid(image: Slice) -> Grid:
    axes = compute_slice_axes(image.pixels.path, image.cosines)
    affine = build_affine(
        axes, (image.thickness_mm or 1, *image.spacing_mm), np.array(image.position_mm)
    )
    return Grid((1, *image.pixels.shape), affine)


def compute_slice_axes(path: Path, cosines: Sequence[float]) -> NDArray[np.float64]:
    """Return unit vectors as rows: along the slice normal, down a column and along a row."""
    along_row, down_column = np.reshape(cosines, (2, 3))
    axes = np.array([np.cross(along_row, down_column), down_column, along_row])
    if not np.allclose(axes @ axes.T, np.eye(3), atol=0.02):
        raise InputError(path, "its orientation is not two perpendicular directions")
    return np.asarray(axes / np.linalg.norm(axes, axis=1, keepdims=True))


def build_affine(
    axes: NDArray[Any], spacing_mm: Sequence[float], origin: NDArray[Any]
) -> NDArray[Any]:
    return np.vstack([np.column_stack([axes.T * spacing_mm, origin]), [0, 0, 0, 1]])


def _require_one_geometry(slices: Sequence[Slice]) -> None:
    first = slices[0]
    for image in slices:
        drift_mm = compute_max_difference(image.spacing_mm, first.spacing_mm) * max(
            first.pixels.shape
        )
        if image.pixels.shape != first.pixels.shape or drift_mm > 0.1:
            cause = f"its size or pixel spacing differs from that of {first.pixels.path.name}"
            raise InputError(image.pixels.path, cause)
        if image.has_rescale != first.has_rescale:
            without_rescale, other = (first, image) if image.has_rescale else (image, first)
            cause = f"it has no RescaleIntercept, unlike {other.pixels.path.name} of its series"
            raise InputError(without_rescale.pixels.path, cause)


def _drop_duplicates(ordered: Sequence[Slice], normal: NDArray[Any]) -> list[Slice]:
    float32 = np.dtype(np.float32)
    distinct = [ordered[0]]
    for image in ordered[1:]:
        last = distinct[-1]
        if normal @ image.position_mm - normal @ last.position_mm > _SAME_POSITION_MM:
            distinct.append(image)
        elif not np.array_equal(image.pixels.read(float32, 0), last.pixels.read(float32, 0)):
            raise InputError(
                image.pixels.path,
                f"lies at the same position as {last.pixels.path.name} but has other pixels: "
                "keep one phase or acquisition in a directory",
            )
    return distinct


def _compute_median_step(
    path: Path, slices: Sequence[Slice], heights_mm: NDArray[Any], options: ReadOptions
) -> float:
    if len(slices) == 1:
        if slices[0].thickness_mm:
            return slices[0].thickness_mm
        unknown = Unknown("its only slice has no SliceThickness")
        return float(resolve_geometry(path, np.eye(3), unknown, options)[1][2])
    steps = np.diff(heights_mm)
    median_step = float(np.sort(steps)[(len(steps) - 1) // 2])
    widest = int(steps.argmax())
    if steps[widest] > _GAP_STEPS * median_step + _SAME_POSITION_MM and not options.allow_gaps:
        before, after = (image.pixels.path.name for image in slices[widest : widest + 2])
        raise InputError(
            path,
            f"slices are missing: a gap of {steps[widest]:.4g} mm between {before} and {after}, "
            f"where the median step is {median_step:.4g} mm. Find them, or give --allow-gaps to "
            "interpolate across it",
        )
    return median_step


def _select_dtype(slices: Sequence[Slice]) -> np.dtype[Any]:
    kinds = {
        (image.pixels.rescale, image.pixels.stored, image.pixels.unused_bits) for image in slices
    }
    dtypes = set()
    for rescale, stored, unused_bits in kinds:
        dtype, limits = rescale.select_dtype(stored), np.iinfo(stored)
        value_range = rescale.map_range(limits.min >> unused_bits, limits.max >> unused_bits)
        # Nearly every header in HU allows values beyond int16, which no material has. Cone-beam CT
        # without an intercept may use all 16 bits.
        is_hu = slices[0].series.modality == "CT" and stored.itemsize <= 2 and rescale.intercept < 0
        fits_int16 = min(value_range) >= -(2**15) and max(value_range) < 2**15
        dtypes.add(np.dtype(np.int16) if dtype.kind == "i" and (is_hu or fits_int16) else dtype)
    return np.dtype(np.float32) if np.dtype(np.float32) in dtypes else np.result_type(*dtypes)
