"""Builds the kernels' CUDA source with g++, and runs it where CuPy would hand it to a GPU."""

import ctypes
import importlib
import pkgutil
import re
import subprocess
from pathlib import Path

import numpy as np

import voxmill.kernels
from voxmill.kernels.backends.dispatch import GPU_KERNELS

_MULTIPLE_THREADS = -1
_OUT_OF_BOUNDS, _DIVERGENT_BARRIER = 1, 2
# Threads read links that others are shortening, and either link leads to the same root.
_BENIGN_RACES = {("_measure_components", "components")}


def list_gpu_kernels():
    for module in pkgutil.walk_packages(voxmill.kernels.__path__, "voxmill.kernels."):
        importlib.import_module(module.name)
    return [kernel for kernel in GPU_KERNELS if kernel.function.__module__.startswith("voxmill.")]


def join_sources(kernels):
    """Return the includes, and the rest with a namespace per kernel, for one compilation."""
    from voxmill.kernels.backends.cupy_backend import generate_cuda_source

    text = "\n".join(
        f"namespace kernel_{index} {{\n{generate_cuda_source(kernel)}\n}}"
        for index, kernel in enumerate(kernels)
    )
    include = re.compile(r"^#include .*\n", re.MULTILINE)
    return "".join(set(include.findall(text))), include.sub("", text).replace('extern "C" ', "")


class _Argument(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_void_p),
        ("users", ctypes.c_void_p),
        ("bytes", ctypes.c_ssize_t),
        ("shape", ctypes.c_ssize_t * 4),
    )


class HostCuda:
    def __init__(self, kernels, directory):
        self.kernels, self.launched, self.backwards = kernels, [], False
        bodies = [
            f'extern "C" void body_{n}() {{ call(kernel_{n}::{kernel.function.__name__}); }}'
            for n, kernel in enumerate(kernels)
        ]
        header = Path(__file__).with_suffix(".h").read_text()
        code = join_sources(kernels)[1]
        self._has_barriers = [
            "__syncthreads" in part for part in code.split("namespace kernel_")[1:]
        ]
        source = "\n".join([header, code, *bodies]).encode()
        library = directory / "kernels.so"
        options = ["-std=c++17", "-O1", "-ffp-contract=off", "-shared", "-fPIC", "-xc++", "-"]
        subprocess.run(["g++", *options, "-o", library], input=source, check=True)
        # Holding the interpreter's lock keeps two launches out of each other's thread indices.
        self._library = ctypes.PyDLL(library)

    def load(self, kernel):
        """Stands in for a loaded CUDA function."""
        return lambda grid, block, args: self._run(kernel, *grid, *block, args)

    def _run(self, kernel, block_count, block_size, args):
        name, parameters = kernel.function.__name__, kernel.function.__code__.co_varnames
        arrays = [np.array(array) if np.isscalar(array) else array.memory for array in args]
        before = [array.copy() for array in arrays]
        accessors = [np.zeros(array.shape, np.int32) for array in arrays]
        arguments = (_Argument * len(args))(
            *(
                (array.ctypes.data, thread_ids.ctypes.data, array.nbytes, array.shape)
                for array, thread_ids in zip(arrays, accessors, strict=True)
            )
        )
        index = self.kernels.index(kernel)
        body, options = self._library[f"body_{index}"], (self.backwards, self._has_barriers[index])
        self.launched.append(kernel)
        status = self._library.launch(body, arguments, len(args), block_count, block_size, *options)
        if status == _DIVERGENT_BARRIER:
            raise RuntimeError(f"only some threads of a block of {name} reached a barrier")
        if status == _OUT_OF_BOUNDS:
            raise IndexError(f"{name} indexed an array out of bounds")
        for parameter, old, new, thread_ids in zip(
            parameters, before, arrays, accessors, strict=False
        ):
            bits = f"u{new.itemsize}"
            raced = (old.view(bits) != new.view(bits)) & (thread_ids == _MULTIPLE_THREADS)
            if raced.any() and (name, parameter) not in _BENIGN_RACES:
                raise RuntimeError(f"threads of {name} race on {parameter}")
