"""Every kernel compiles for an H100, by the call that a launch makes. This needs no GPU."""

import re

import pytest

from tests.gpu.host_cuda import join_sources, list_gpu_kernels
from voxmill.kernels.volume.descriptors import normalise_and_clip


@pytest.fixture(scope="module")
def backend():
    """The CuPy backend without a driver: modules record their PTX and their binary."""
    pytest.importorskip("cupy", reason="CuPy is not installed")
    from cupy.cuda import compiler

    from voxmill.kernels.backends import cupy_backend

    ptx_outputs, get_binary = [], compiler.nvrtc.getCUBIN

    class Unloaded(compiler.function.Module):
        def load(self, binary):
            self.ptx, self.binary = ptx_outputs[-1], binary

        def get_function(self, name):
            return self.ptx, name

    def record_ptx(program):
        ptx_outputs.append(compiler.nvrtc.getPTX(program).decode())
        return get_binary(program)

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CUPY_CACHE_IN_MEMORY", "1")
        patch.setattr(compiler, "_get_arch", lambda: "90")
        patch.setattr(
            compiler, "_get_arch_for_options_for_nvrtc", lambda _: ("-arch=sm_90", "cubin")
        )
        patch.setattr(compiler.function, "Module", Unloaded)
        patch.setattr(compiler.nvrtc, "getCUBIN", record_ptx)
        yield cupy_backend


@pytest.fixture(scope="module")
def compiled(backend):
    return backend.compile_source("".join(join_sources(list_gpu_kernels())))


def find_kernels_matching(pattern, ptx):
    # The first part is for functions that were not inlined.
    parts = ptx.split(".entry ")
    return [part.partition("(")[0] for part in parts if re.search(pattern, part)]


def test_every_kernel_becomes_machine_code_for_sm_90(compiled):
    assert ".target sm_90" in compiled.ptx
    assert compiled.ptx.count(".entry ") == len(list_gpu_kernels()) > 30
    assert compiled.binary.startswith(b"\x7fELF")


def test_only_kernels_that_run_once_for_each_row_use_double_precision(compiled):
    allowed = "average_centres|finalise_|_locate_supervoxels|_describe_(super)?voxels"
    assert all(re.search(allowed, name) for name in find_kernels_matching(r"\.f64", compiled.ptx))


def test_kernels_round_as_written(compiled):
    # Without a rounding mode, the assembler may fuse a product with a sum.
    assert not find_kernels_matching(r"\b(mul|add|sub)(\.ftz)?\.f32|\.approx\.", compiled.ptx)


def test_kernels_contain_no_assertions(compiled):
    assert not find_kernels_matching("__assertfail", compiled.ptx)


def test_a_kernel_is_loaded_by_its_compiled_name(backend):
    ptx, name = backend.load_kernel(normalise_and_clip)
    assert f".entry {name}(" in ptx
