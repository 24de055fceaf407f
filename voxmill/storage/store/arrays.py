"""Chunked, compressed, checksummed zarr arrays in the store. Volumes are OME-Zarr 0.5 images."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from voxmill.errors import DamagedResultError
from voxmill.storage.ct.geometry import Grid
from voxmill.storage.store.entries import FORMAT_VERSION, Entry, Record

# Small enough that reading a halo decompresses little else, large enough to keep files few.
VOLUME_CHUNK = (32, 128, 128)
_ARRAY_NAME = "0"


@dataclass(frozen=True)
class StoredArray:
    """An array in an entry, with chunks of shape `chunk`. Two tasks must not write one chunk."""

    entry: Entry
    shape: tuple[int, ...]
    dtype: str
    chunk: tuple[int, ...]

    @classmethod
    def from_json(cls, entry: Entry, fields: Record) -> Self:
        return cls(entry, tuple(fields["shape"]), fields["dtype"], tuple(fields["chunk"]))

    def to_json(self) -> Record:
        return {name: value for name, value in asdict(self).items() if name != "entry"}

    @property
    def url(self) -> str:
        """The URL of the zarr group."""
        return f"{self.entry.store.url.rstrip('/')}/{self._group_name}"

    def create(self, grid: Grid | None = None) -> None:
        """Write the metadata and keep existing chunks. With `grid`, the axes are (z, y, x)."""
        from voxmill.storage.store.zarr_io import build_metadata

        attributes = _build_image_attributes(grid) if grid else {}
        axis_names = ("z", "y", "x") if grid else None
        documents = build_metadata(
            _ARRAY_NAME, self.shape, self.dtype, self.chunk, axis_names, attributes
        )
        for key, document in documents.items():
            self.entry.store.write_bytes(f"{self._group_name}/{key}", document)

    def write(self, slices: Sequence[slice], values: NDArray[Any]) -> None:
        """Write `values` to `slices`, which must cover whole chunks."""
        # zarr raises ValueError both for a shape mismatch and for a corrupt chunk.
        np.broadcast_to(values, np.broadcast_to(0, self.shape)[tuple(slices)].shape)
        for axis_slice, length, chunk_length in zip(slices, self.shape, self.chunk, strict=False):
            start, stop, _ = axis_slice.indices(length)
            if start < stop and (start % chunk_length or (stop < length and stop % chunk_length)):
                raise ValueError(f"slices {slices} are not aligned to chunks of {self.chunk}")
        with self.entry.store.translate_write_errors(), self._invalidate_if_corrupt():
            self._open()[tuple(slices)] = values

    def read(self, slices: Sequence[slice] = ()) -> NDArray[Any]:
        """Return the values at `slices`. Raise `DamagedResultError` for a lost or corrupt chunk."""
        with self._invalidate_if_corrupt():
            return np.asarray(self._open()[tuple(slices)])

    @property
    def _group_name(self) -> str:
        # Runs that chunk one result differently must not overwrite each other's files.
        return f"{self.entry.name}/{'x'.join(map(str, self.chunk))}.zarr"

    def _open(self) -> Any:
        from voxmill.storage.store.zarr_io import open_array

        metadata = self.entry.store.read_bytes(f"{self._group_name}/{_ARRAY_NAME}/zarr.json")
        array = open_array(f"{self.url}/{_ARRAY_NAME}", metadata)
        # zarr.json has no checksum.
        expected = tuple(self.shape), np.dtype(self.dtype), tuple(self.chunk)
        if (actual := (array.shape, array.dtype, array.chunks)) != expected:
            raise ValueError(f"zarr.json has shape, dtype and chunks {actual}, expected {expected}")
        return array

    @contextmanager
    def _invalidate_if_corrupt(self) -> Iterator[None]:
        try:
            yield
        except (FileNotFoundError, ValueError) as error:
            self.entry.invalidate()
            raise DamagedResultError(f"{self.url}: stored data is damaged: {error}") from None


def _build_image_attributes(grid: Grid) -> Record:
    image = {
        "axes": [{"name": name, "type": "space", "unit": "millimeter"} for name in "zyx"],
        "datasets": [
            {
                "path": _ARRAY_NAME,
                "coordinateTransformations": [
                    {"type": "scale", "scale": list(grid.spacing_mm)},
                    {"type": "translation", "translation": grid.affine[2::-1, 3].tolist()},
                ],
            }
        ],
    }
    # OME-Zarr 0.5 cannot hold an oblique affine.
    own_attributes = {"format": FORMAT_VERSION, "index_to_lps_mm": grid.affine.tolist()}
    return {"ome": {"version": "0.5", "multiscales": [image]}, "voxmill": own_attributes}
