"""The stand-in and the launch detect mixed devices, wrong signatures, races and bad indices."""

import pickle

import numpy as np
import pytest

from tests.gpu.host_cuda import HostCuda
from voxmill.kernels.arrays import Int1D, Int2D, get_device_module, to_device, to_host
from voxmill.kernels.backends.dispatch import kernel
from voxmill.kernels.loops import (
    BLOCK_COUNT,
    BLOCK_INDEX,
    BLOCK_SIZE,
    GLOBAL_INDEX,
    GRID_SIZE,
    THREAD_INDEX,
    atomic_add,
    local_array,
    shared_array,
    sync_threads,
)
from voxmill.kernels.volume.descriptors import normalise_and_clip

HOST = np.arange(4)
INVALID_OPERATIONS = {
    "converted": lambda xp, array: np.asarray(array),
    "given to NumPy": lambda xp, array: np.concatenate([array, array]),
    "added to a host array": lambda xp, array: HOST + array,
    "joined to a host array": lambda xp, array: xp.concatenate([array, HOST]),
    "assigned from the host": lambda xp, array: array.__setitem__(..., HOST),
    "assigned to the host": lambda xp, array: HOST.copy().__setitem__(..., array),
    "indexed from the host": lambda xp, array: array[HOST],
    "its maximum as an index": lambda xp, array: range(array.max()),
    "an element in a slice": lambda xp, array: array[array[1] :],
    "an option that CuPy lacks": lambda xp, array: array.take(array, mode="clip"),
    "a ufunc's method": lambda xp, array: np.maximum.accumulate(array),
    "sent to a worker": lambda xp, array: pickle.dumps(array),
}


@pytest.mark.parametrize("name", INVALID_OPERATIONS)
def test_host_and_device_arrays_do_not_mix(stand_in, name):
    with pytest.raises(TypeError):
        INVALID_OPERATIONS[name](get_device_module("gpu"), to_device(HOST, "gpu"))


def test_a_launch_rejects_arrays_that_do_not_match_the_signature(agree):
    rows = to_device(np.ones((4, 6), np.float32), "gpu")
    for invalid in (rows.astype(np.float64), rows[:, ::2], rows[0]):
        with pytest.raises(TypeError, match="contiguous 2D float32"):
            normalise_and_clip(invalid, 0.2)
    with pytest.raises(TypeError, match="argument 0 on the GPU"):
        _count_atomically(np.zeros(4, np.int32), to_device(np.zeros(1, np.int32), "gpu"))


@kernel
def _count_atomically(values: Int1D, counts: Int1D) -> None:
    for item in range(GLOBAL_INDEX, values.shape[0], GRID_SIZE):
        atomic_add(counts, values[item], np.int32(1))


@kernel
def _count_with_race(values: Int1D, counts: Int1D) -> None:
    for item in range(GLOBAL_INDEX, values.shape[0], GRID_SIZE):
        counts[values[item]] += 1


def test_races_and_out_of_bounds_indices_are_detected(host_cuda, tmp_path, request, monkeypatch):
    faulty = HostCuda([_count_atomically, _count_with_race], tmp_path)
    request.getfixturevalue("stand_in")
    monkeypatch.setattr("voxmill.kernels.backends.cupy_backend._load_cached", faulty.load)
    values, counts = (to_device(np.int32(elements), "gpu") for elements in ([0, 1, 1], [0, 0]))
    _count_atomically(values, counts)
    assert to_host(counts).tolist() == [1, 2]
    with pytest.raises(RuntimeError, match="race on counts"):
        _count_with_race(values, counts)
    with pytest.raises(IndexError):
        _count_atomically(values, counts[:1])


@kernel
def _reverse_rows(rows: Int2D) -> None:
    staged = shared_array(np.int32, 8)
    factors = local_array(np.int32, 2)
    factors[0] = 1
    factors[1] = -1
    for row in range(BLOCK_INDEX, rows.shape[0], BLOCK_COUNT):
        for x in range(THREAD_INDEX, 8, BLOCK_SIZE):
            staged[x] = rows[row, x]
        sync_threads()
        for x in range(THREAD_INDEX, 8, BLOCK_SIZE):
            rows[row, x] = factors[x % 2] * staged[7 - x]
        sync_threads()


@kernel
def _skip_barrier(rows: Int2D) -> None:
    if rows[0, 0] == THREAD_INDEX:
        sync_threads()


def test_shared_memory_and_barriers_work_on_both_devices(host_cuda, tmp_path, request, monkeypatch):
    compiled = HostCuda([_reverse_rows, _skip_barrier], tmp_path)
    request.getfixturevalue("stand_in")
    monkeypatch.setattr("voxmill.kernels.backends.cupy_backend._load_cached", compiled.load)
    original = np.arange(40, dtype=np.int32).reshape(5, 8)
    for device in ("cpu", "gpu"):
        rows = to_device(original.copy(), device)
        _reverse_rows.with_grid(2, 4)(rows)
        assert np.array_equal(to_host(rows), original[:, ::-1] * np.tile([1, -1], 4))
    with pytest.raises(RuntimeError, match="reached a barrier"):
        _skip_barrier(to_device(original, "gpu"))
