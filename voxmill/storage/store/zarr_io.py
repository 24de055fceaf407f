"""Opens zarr arrays such that a missing chunk raises, instead of reading as the fill value."""

import json
import threading
from typing import Any

import zarr
from zarr.abc.buffer import Buffer
from zarr.codecs import BloscCodec, Crc32cCodec
from zarr.storage import FsspecStore, LocalStore, StorePath

from voxmill.storage.filesystem import get_storage_options, is_local
from voxmill.storage.store.permissions import write_private_file

# The documented opt-in. The default pipeline passes each step of each chunk to another thread.
_PIPELINE = {"codec_pipeline.path": "zarr.core.codec_pipeline.FusedCodecPipeline"}
_config_lock = threading.Lock()


class _PrivateLocalStore(LocalStore):
    """Writes with private permissions. Opened read-only, so that zarr creates no directories."""

    def set_sync(self, key: str, value: Buffer) -> None:
        write_private_file(self.root / key, value.as_buffer_like())

    async def set(self, key: str, value: Buffer) -> None:
        self.set_sync(key, value)


def build_metadata(
    name: str,
    shape: tuple[int, ...],
    dtype: str,
    chunk_shape: tuple[int, ...],
    axis_names: tuple[str, ...] | None,
    attributes: dict[str, Any],
) -> dict[str, bytes]:
    """Return the `zarr.json` documents, by relative path, of a group with one array `name`."""
    # In memory, because zarr would refuse, or empty, a directory that another run is filling.
    documents: dict[str, Any] = {}
    zarr.create_group(documents, attributes=attributes).create_array(
        name,
        shape=shape,
        dtype=dtype,
        chunks=chunk_shape,
        compressors=[BloscCodec(cname="lz4", clevel=5, shuffle="shuffle"), Crc32cCodec()],
        chunk_key_encoding={"name": "default", "separator": "."},
        dimension_names=axis_names,
    )
    return {key: document.to_bytes() for key, document in documents.items()}


def open_array(url: str, metadata: bytes) -> zarr.Array[Any]:
    """Open the array at `url`, whose `zarr.json` is `metadata`. Raise ValueError if invalid."""
    store = (
        _PrivateLocalStore(url, read_only=True)
        if is_local(url)
        else FsspecStore.from_url(url, get_storage_options(url))
    )
    config: Any = {"write_empty_chunks": True, "read_missing_chunks": False}
    try:
        # zarr selects the pipeline from its global configuration, when it constructs an array.
        with _config_lock, zarr.config.set(_PIPELINE):
            return zarr.Array(zarr.AsyncArray(json.loads(metadata), StorePath(store), config))
    except Exception as error:  # zarr raises errors of any type for invalid metadata.
        raise ValueError(f"zarr.json is invalid: {error!r}") from None
