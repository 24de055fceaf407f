"""The cache of compiled code, in real processes."""

import os
import subprocess
import sys

import locket

from tests.cluster.processes import wait_until

MODULE_SOURCE = """
from voxmill.kernels.arrays import Int1D
from voxmill.kernels.backends.dispatch import cpu_kernel

@cpu_kernel
def first(row: Int1D) -> None:
    row[0] += 1

@cpu_kernel
def second(row: Int1D) -> None:
    row[0] *= 5
"""
CALL_KERNEL = "import numpy, two; row = numpy.ones(1, 'i4'); two.{}(row); print(row[0])"
COUNT_CACHE_MISSES = """
import importlib, pkgutil, voxmill.kernels
from voxmill.kernels.backends.dispatch import CPU_KERNELS
for module in pkgutil.walk_packages(voxmill.kernels.__path__, "voxmill.kernels."):
    if "cupy" not in module.name:
        importlib.import_module(module.name)
statistics = [kernel.cpu_function.stats for kernel in CPU_KERNELS]
print(len(statistics), sum(len(entry.cache_misses) for entry in statistics))
"""


def start_python(code, directory, **variables):
    command, environment = [sys.executable, "-c", code], os.environ | variables
    return subprocess.Popen(
        command, cwd=directory, env=environment, stdout=subprocess.PIPE, text=True
    )


def count_cache_misses(directory):
    output = start_python(COUNT_CACHE_MISSES, directory).communicate()[0]
    kernel_count, miss_count = map(int, output.split())
    assert kernel_count > 50
    return miss_count


def test_a_second_process_loads_every_kernel_from_the_cache(tmp_path):
    count_cache_misses(tmp_path)
    assert count_cache_misses(tmp_path) == 0


def test_a_process_compiles_a_related_kernel_while_its_own_is_locked(tmp_path):
    (tmp_path / "two.py").write_text(MODULE_SOURCE)
    cache = tmp_path / "__pycache__"
    cache.mkdir()
    with locket.lock_file(str(cache / "first.lock")):
        waiting = start_python(CALL_KERNEL.format("first"), tmp_path, NUMBA_CACHE_DIR="")
        wait_until(lambda: any(cache.glob("two.second*.nbc")))
        assert not any(cache.glob("two.first*"))
    assert waiting.communicate()[0] == "2\n"
    assert (
        start_python(CALL_KERNEL.format("second"), tmp_path, NUMBA_CACHE_DIR="").communicate()[0]
        == "5\n"
    )
