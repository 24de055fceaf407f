"""NIfTI-1, NIfTI-2 and Analyze 7.5. nibabel interprets the header; the voxels are streamed."""

from collections.abc import Iterable
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import Any

import numpy as np
from isal import igzip
from nibabel.nifti1 import Nifti1Header
from nibabel.nifti2 import Nifti2Header
from nibabel.spatialimages import HeaderDataError
from numpy.typing import DTypeLike, NDArray

from voxmill.errors import InputError
from voxmill.storage.ct.geometry import Grid
from voxmill.storage.ct.images.file_types import NIFTI_SUFFIXES, PAIR_SUFFIXES, find_pair_file
from voxmill.storage.ct.images.nifti_geometry import REVERSE_AXES, SWAP_RAS_AND_LPS, read_grid
from voxmill.storage.ct.images.payload import GZIP_MAGIC, Payload, create_payload_volume
from voxmill.storage.ct.images.volume import DEFAULT_READ_OPTIONS, ReadOptions, Rescale, Volume
from voxmill.storage.filesystem import (
    cache_remote_file,
    has_suffix,
    read_prefix,
    translate_read_errors,
)
from voxmill.storage.library_errors import is_raised_by

_MAX_NIFTI1_AXIS_LENGTH = 32767
_GEOMETRY_FIELDS = (
    *("pixdim", "xyzt_units", "sform_code", "srow_x", "srow_y", "srow_z", "qform_code"),
    *("quatern_b", "quatern_c", "quatern_d", "qoffset_x", "qoffset_y", "qoffset_z"),
)


def open_nifti(path: Path, background: int, options: ReadOptions) -> Volume:
    header = _read_header(path)
    try:
        grid = read_grid(path, header, options)
        stored = header.get_data_dtype()
        slope, intercept = header.get_slope_inter()
        offset = header.get_data_offset()
    except (HeaderDataError, KeyError, ValueError, OverflowError) as error:
        if not is_raised_by(error, "nibabel"):
            raise
        raise InputError(path, f"the NIfTI header is damaged ({error})") from None
    rescale = Rescale() if slope is None else Rescale(slope, intercept)
    if not has_suffix(path, PAIR_SUFFIXES):
        # Some writers leave the offset at 0 to mean "straight after the header".
        payload = Payload(path, _is_gzip(path), skip=max(offset, header.single_vox_offset))
    elif data_file := find_pair_file(path, ".img"):
        payload = Payload(data_file, has_suffix(data_file, (".gz",)), skip=max(offset, 0))
    else:
        raise InputError(path, "its .img data file is missing")
    return create_payload_volume(path, grid, payload, stored, rescale, background)


def write_nifti(
    path: Path,
    grid: Grid,
    dtype: DTypeLike,
    slabs: Iterable[NDArray[Any]],
    reference: Path | None = None,
) -> None:
    """Stream slabs, in the grid's array order, to .nii or .nii.gz. Equal input gives equal bytes.

    If `reference` is a NIfTI file, it must lie on `grid`, and its sform, qform and units are kept.
    """
    path = Path(path)
    header = _create_header(grid, dtype, reference)
    slice_count = 0
    with (
        path.open("wb") as file,
        igzip.IGzipFile("", "wb", 1, file, mtime=0)  # type: ignore[no-untyped-call]
        if has_suffix(path, (".gz",))
        else nullcontext(file) as stream,
    ):
        stream.write(header.binaryblock.ljust(header.single_vox_offset, b"\0"))
        for slab in slabs:
            if slab.shape[1:] != grid.shape[1:]:
                raise ValueError(f"expected slices of {grid.shape[1:]}, got {slab.shape[1:]}")
            for plane in slab:
                stream.write(np.ascontiguousarray(plane, dtype).data.cast("B"))
            slice_count += len(slab)
    if slice_count != grid.shape[0]:
        raise ValueError(f"expected {grid.shape[0]} slices, got {slice_count}")


def _create_header(grid: Grid, dtype: DTypeLike, reference: Path | None) -> Nifti1Header:
    header = Nifti1Header() if max(grid.shape) <= _MAX_NIFTI1_AXIS_LENGTH else Nifti2Header()
    header.set_data_shape(grid.shape[::-1])
    header.set_data_dtype(np.dtype(dtype))
    header.set_data_offset(header.single_vox_offset)
    if (original := _read_reference_header(reference, grid)) is not None:
        for field in _GEOMETRY_FIELDS:
            header[field] = original[field]
    else:
        affine = SWAP_RAS_AND_LPS @ grid.affine[:, REVERSE_AXES]
        header.set_sform(affine, "scanner")
        header.set_qform(affine, "scanner")
        header.set_xyzt_units("mm")
    return header


def _read_reference_header(reference: Path | None, grid: Grid) -> Nifti1Header | None:
    """Return the header of `reference`, if it is a NIfTI file that states its own geometry."""
    if (
        reference is None
        or not has_suffix(reference, (*NIFTI_SUFFIXES, *PAIR_SUFFIXES))
        or not reference.is_file()
    ):
        return None
    with translate_read_errors(reference), cache_remote_file(reference):
        header = _read_header(reference)
    with suppress(InputError):
        if not read_grid(reference, header, DEFAULT_READ_OPTIONS).matches(grid):
            raise ValueError(f"{reference} does not lie on the grid that is being written")
        return header
    return None


def _is_gzip(path: Path) -> bool:
    # Browsers and scripts decompress files and keep the name, so the suffix is unreliable.
    return read_prefix(path, 2) == GZIP_MAGIC


def _read_header(path: Path) -> Nifti1Header:
    payload = Payload(path, _is_gzip(path))
    size_field = payload.read([4], np.dtype(np.uint8)).tobytes()
    for header_class in (Nifti1Header, Nifti2Header):
        for order, code in (("little", "<"), ("big", ">")):
            if size_field == header_class.sizeof_hdr.to_bytes(4, order):  # type: ignore[arg-type]
                block = payload.read([header_class.sizeof_hdr], np.dtype(np.uint8)).tobytes()
                # nibabel's own checks print, and repair a voxel size of 0 by guessing.
                header = header_class(block, code, check=False)  # type: ignore[no-untyped-call]
                if header["magic"] == header_class.single_magic or has_suffix(path, PAIR_SUFFIXES):
                    return header
    raise InputError(path, "not a NIfTI file: it does not start with a NIfTI header")
