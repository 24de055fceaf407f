"""Each test body runs on a stand-in for the GPU and, under `-m gpu`, on a real one."""

import shutil
import sys
from dataclasses import dataclass

import numpy as np
import pytest

from tests.gpu.host_cuda import HostCuda, list_gpu_kernels
from voxmill.kernels.arrays import clear_constants, get_array_module, to_host
from voxmill.kernels.backends import dispatch


@dataclass
class Tolerances:
    """The tolerances of a device's results relative to the CPU's."""

    equal_labels: float
    relative_error: float = 1e-5

    def labels(self, actual, expected):
        assert actual.shape == expected.shape
        assert len(np.unique(expected)) > 2
        assert np.mean(actual == expected) >= self.equal_labels

    def features(self, actual, expected):
        assert get_array_module(actual) is not np
        assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
        self.table(to_host(actual), expected)

    def table(self, actual, expected):
        assert expected.any()
        maxima = np.abs(expected).max(axis=0)
        assert (np.abs(actual - expected) <= self.relative_error * maxima).all()


@pytest.fixture(scope="session")
def host_cuda(tmp_path_factory):
    pytest.importorskip("cupy", reason="CuPy is not installed")
    if not shutil.which("g++"):
        pytest.skip("g++ is needed to run the CUDA source on the host")
    return HostCuda(list_gpu_kernels(), tmp_path_factory.mktemp("host-cuda"))


@pytest.fixture
def stand_in(host_cuda, monkeypatch):
    """Replace CuPy by the strict stand-in, run kernels on the host, and yield its `Memory`."""
    from tests.gpu.strict_cupy import create_module
    from voxmill.kernels.backends import cupy_backend

    module, memory = create_module()
    monkeypatch.setitem(sys.modules, "cupy", module)
    monkeypatch.setattr(cupy_backend, "_load_cached", host_cuda.load)
    # Few threads, in counts that divide few sizes, so that every grid-stride loop repeats.
    monkeypatch.setattr(dispatch, "GPU_BLOCK_COUNT", 7)
    monkeypatch.setattr(dispatch, "GPU_BLOCK_SIZE", 6)
    # Its own tests restore the self-check, which would take most of every job's time.
    monkeypatch.setattr("voxmill.jobs.gpu_workers.verify_gpu", lambda: None)
    host_cuda.launched.clear()
    yield memory
    clear_constants()


@pytest.fixture(params=["stand-in", pytest.param("real", marks=pytest.mark.gpu)])
def agree(request):
    """Make the device "gpu" available, and return the `Tolerances` that it must meet."""
    if request.param == "real":
        from voxmill.cluster.devices import list_local_gpus

        list_local_gpus("gpu")
        return Tolerances(equal_labels=0.999)
    request.getfixturevalue("stand_in")
    return Tolerances(equal_labels=1)
