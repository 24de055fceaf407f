"""Tasks on a GPU: the worker's cache of stored voxels and models, and running out of memory.

Dask never sees an array on a GPU. It could send one to a worker that has none, and it would not
know when to free it. Tasks take and return host data, and each worker keeps its own copies.
"""

import itertools
import logging
import sys
import threading
from collections import OrderedDict
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import TYPE_CHECKING, Any, Protocol, Self, cast

import numpy as np

from voxmill.cluster.events import DeviceUse, LogMessage, report_event
from voxmill.errors import DeviceMemoryError, FatalError
from voxmill.kernels.arrays import (
    Array,
    clear_constants,
    get_array_module,
    get_device_module,
    get_free_gpu_bytes,
    to_device,
    to_host,
)
from voxmill.kernels.volume.boxes import Box
from voxmill.storage.store.arrays import StoredArray

if TYPE_CHECKING:
    from distributed import Client

# Cached voxels may take this fraction of the memory that nothing else is using.
_CACHE_FRACTION = 1 / 3
# The status for out of memory, in both CUDA's runtime and its driver.
_OUT_OF_MEMORY = 2
# After these statuses, such as an illegal address, every CUDA call of the process fails.
_CONTEXT_LOST = (700, 702, *range(710, 720))

# Stored chunks on this process's GPU, by array and box, from the least recently used.
_cached_chunks: OrderedDict[tuple[str, Box], Array] = OrderedDict()
# A model on the host, and its copy on the GPU.
_last_model: list[Any] = []
_lock = threading.Lock()


class Uploadable(Protocol):
    def to_device(self, device: str) -> Self: ...


def call_on_gpu[T](function: Callable[..., T], *args: Any) -> T:
    """Return `function("gpu", *args)`, retrying once on an emptied GPU if memory runs out."""
    for _ in range(2):
        try:
            return function("gpu", *args)
        except Exception as error:
            status = getattr(error, "status", None)
            if status in _CONTEXT_LOST:
                remedy = "restart its worker, or use --device cpu"
                raise FatalError(f"a GPU failed and cannot be used ({error}): {remedy}") from None
            if not isinstance(error, MemoryError) and status != _OUT_OF_MEMORY:
                raise
            cause = str(error)
        # Outside the handler, the traceback no longer references the task's arrays.
        release_memory()
    raise DeviceMemoryError(f"the GPU is out of memory ({cause}): free it, or use --device cpu")


def call_or_fall_back[T](function: Callable[..., T], *args: Any) -> T:
    """`call_on_gpu`, and `function("cpu", *args)` if that exceeds the GPU's memory."""
    try:
        result = call_on_gpu(function, *args)
    except DeviceMemoryError as error:
        report_event(LogMessage(logging.WARNING, f"A task runs on the CPU instead: {error}"))
    else:
        report_event(DeviceUse("gpu"))
        return result
    report_event(DeviceUse("cpu"))
    return function("cpu", *args)


def describe_devices(devices: Iterable[str]) -> str:
    """Return "gpu", "cpu" or "gpu+cpu", and an empty string for no device."""
    return "+".join(sorted(set(devices), reverse=True))


def keep_on_device[M: Uploadable](device: str, model: M) -> M:
    """Return `model.to_device(device)`. The last model is cached, so a batch uploads it once."""
    if device == "cpu":
        return model
    with _lock:
        if not (_last_model and _last_model[0] is model):
            _last_model[:] = model, model.to_device(device)
        return cast(M, _last_model[1])


def release_memory() -> None:
    """Free all GPU memory that no running task is using."""
    with _lock:
        _cached_chunks.clear()
        _last_model.clear()
    clear_constants()
    if cupy := sys.modules.get("cupy"):
        cupy.get_default_memory_pool().free_all_blocks()
        cupy.get_default_pinned_memory_pool().free_all_blocks()


def release_on(client: "Client", workers: list[str]) -> None:
    """Run `release_memory` on those of `workers` that can still be reached."""
    with suppress(OSError):
        client.run(release_memory, workers=workers, on_error="ignore")


def read_to_device(device: str, array: StoredArray, voxels: Box) -> Array:
    """Return a box of a stored volume as a new array. A GPU reads only uncached chunks."""
    if device == "cpu":
        return array.read(voxels.slices)
    boxes = _list_chunks(array, voxels)
    with _lock:
        chunks = {
            box: _cached_chunks[array.url, box]
            for box in boxes
            if (array.url, box) in _cached_chunks
        }
    if missing := [box for box in boxes if box not in chunks]:
        bounds = Box.from_boxes(missing)
        chunks |= _split_chunks(to_device(array.read(bounds.slices), device), bounds, missing)
    result: Array = get_device_module(device).empty(voxels.shape, array.dtype)
    for box, values in chunks.items():
        overlap = box.intersect(voxels)
        result[overlap.get_relative_slices(voxels)] = values[overlap.get_relative_slices(box)]
    _cache_chunks(array, chunks)
    return result


def write_from_device(values: Array, array: StoredArray, voxels: Box) -> None:
    """Store a box of whole chunks. Those that come from a GPU are also cached there."""
    array.write(voxels.slices, to_host(values))
    if get_array_module(values) is not np:
        _cache_chunks(array, _split_chunks(values, voxels, _list_chunks(array, voxels)))


def _list_chunks(array: StoredArray, voxels: Box) -> list[Box]:
    spans = zip(*voxels, array.chunk, strict=True)
    starts = itertools.product(*(range(a - a % side, b, side) for a, b, side in spans))
    chunk, bounds = Box.from_shape(array.chunk), Box.from_shape(array.shape)
    return [chunk.translate(start).intersect(bounds) for start in starts]


def _split_chunks(values: Array, voxels: Box, boxes: list[Box]) -> dict[Box, Array]:
    # Copies, so that evicting a chunk frees its memory.
    return {box: values[box.get_relative_slices(voxels)].copy() for box in boxes}


def _cache_chunks(array: StoredArray, chunks: dict[Box, Array]) -> None:
    with _lock:
        for box, values in chunks.items():
            _cached_chunks[array.url, box] = values
            _cached_chunks.move_to_end((array.url, box))
        size_bytes = sum(values.nbytes for values in _cached_chunks.values())
        max_bytes = _CACHE_FRACTION * (get_free_gpu_bytes() + size_bytes)
        while size_bytes > max_bytes:
            size_bytes -= _cached_chunks.popitem(last=False)[1].nbytes
