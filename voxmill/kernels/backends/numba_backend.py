"""Compiles kernels for the CPU. All use of Numba's undocumented interfaces is here.

Those are the `_nrt` option, and the array structures through which the intrinsics implement stack
arrays and the vectors of `simd`. LLVM lowers those vectors to the processor's own registers.
"""

import functools
import operator
import threading
import time
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from pathlib import Path
from typing import Any, cast

import locket  # type: ignore[import-untyped]
import numba
import numpy as np
from llvmlite import ir
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

from voxmill.kernels import loops
from voxmill.kernels.backends.simd import SIMD_WIDTH

# Kernels never allocate, and without reference counts a row view costs nothing.
_OPTIONS = {"nogil": True, "error_model": "numpy", "_nrt": False, "no_cfunc_wrapper": True}
# A suspended process keeps its lock. After this long the kernel is compiled without the lock.
_TIMEOUT_SECONDS = 20
# Longer than a load from the cache holds a lock, and much shorter than a compilation.
_LOCK_TIMEOUT_SECONDS = 0.05
_LOCK_RETRY_SECONDS = 0.002
_COMPILER_LOCK = threading.Lock()

_compile_helper = numba.njit(forceinline=True, no_cpython_wrapper=True, **_OPTIONS)

_VECTOR = ir.VectorType(ir.FloatType(), SIMD_WIDTH)
_ROW = numba.types.Array(numba.float32, 1, "C")


class _SimdVectorType(numba.types.Type):  # type: ignore[misc]
    """Numba chooses a value's layout by the class of its type."""


simd_vector = _SimdVectorType("SimdVector")
register_model(_SimdVectorType)(
    lambda manager, numba_type: models.PrimitiveModel(manager, numba_type, _VECTOR)
)


def _call_llvm(builder: Any, name: str, args: Any) -> Any:
    """Call the intrinsic `llvm.<name>` on floats or on vectors."""
    operand_type = args[0].type
    full_name = f"llvm.{name}.{f'v{SIMD_WIDTH}' if operand_type == _VECTOR else ''}f32"
    function_type = ir.FunctionType(operand_type, [operand_type] * len(args))
    function = cgutils.get_or_insert_function(builder.module, function_type, full_name)
    return builder.call(function, args)


def _define_operator(operation: Callable[..., Any], instruction: str) -> None:
    type_callable(operation)(lambda _: lambda a, b: simd_vector if a == b == simd_vector else None)
    lower_builtin(operation, _SimdVectorType, _SimdVectorType)(
        lambda _context, builder, _signature, args: getattr(builder, instruction)(*args)
    )


_define_operator(operator.add, "fadd")
_define_operator(operator.iadd, "fadd")
_define_operator(operator.sub, "fsub")
_define_operator(operator.mul, "fmul")
_define_operator(operator.truediv, "fdiv")


def _get_address(context: Any, builder: Any, row: Any, offset: Any) -> Any:
    data = context.make_array(_ROW)(context, builder, row).data
    return builder.bitcast(builder.gep(data, [offset]), _VECTOR.as_pointer())


def _load(_context: Any, row: Any, offset: Any) -> Any:
    def generate(context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        return builder.load(_get_address(context, builder, *args), align=4)

    return simd_vector(_ROW, numba.intp), generate


def _store(_context: Any, row: Any, offset: Any, value: Any) -> Any:
    def generate(context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        builder.store(args[2], _get_address(context, builder, *args[:2]), align=4)
        return context.get_dummy_value()

    return numba.void(_ROW, numba.intp, simd_vector), generate


def _broadcast(_context: Any, value: Any) -> Any:
    def generate(_context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        index = ir.IntType(32)
        first = builder.insert_element(_VECTOR(ir.Undefined), args[0], index(0))
        return builder.shuffle_vector(first, first, ir.VectorType(index, SIMD_WIDTH)(None))

    return simd_vector(numba.float32), generate


def _maximum(_context: Any, a: Any, b: Any) -> Any:
    def generate(_context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        return builder.select(builder.fcmp_ordered(">", *args), *args)

    return simd_vector(simd_vector, simd_vector), generate


def _define_elementwise(name: str) -> Callable[..., Any]:
    def generate(_context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        return _call_llvm(builder, name, args)

    def infer_type(_context: Any, value: Any) -> Any:
        return simd_vector(simd_vector), generate

    return infer_type


def _multiply_add(_context: Any, a: Any, b: Any, c: Any) -> Any:
    def generate(_context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        return _call_llvm(builder, "fmuladd", args)

    operand_type = simd_vector if a == simd_vector else numba.float32
    return operand_type(operand_type, operand_type, operand_type), generate


def _allocate_on_stack(_context: Any, dtype: Any, size: Any) -> Any:
    if not isinstance(size, numba.types.IntegerLiteral):
        return None
    array_type = numba.types.Array(dtype.instance_type, 1, "C")

    def generate(context: Any, builder: Any, _signature: Any, _args: Any) -> Any:
        element = context.get_data_type(array_type.dtype)
        itemsize = context.get_constant(numba.intp, context.get_abi_sizeof(element))
        array = context.make_array(array_type)(context, builder)
        context.populate_array(
            array,
            data=cgutils.alloca_once(builder, element, size.literal_value),
            shape=[context.get_constant(numba.intp, size.literal_value)],
            strides=[itemsize],
            itemsize=itemsize,
            meminfo=None,
        )
        return array._getvalue()

    return array_type(dtype, size), generate


def _define_bit_cast(source: Any, target: Any) -> Any:
    def generate(context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        return builder.bitcast(args[0], context.get_value_type(target))

    return intrinsic(lambda _context, value: (target(source), generate))


_INTRINSICS = {
    "simd_load": intrinsic(_load),
    "simd_store": intrinsic(_store),
    "simd_broadcast": intrinsic(_broadcast),
    "simd_abs": intrinsic(_define_elementwise("fabs")),
    "simd_max": intrinsic(_maximum),
    "simd_sqrt": intrinsic(_define_elementwise("sqrt")),
    "atomic_add": _compile_helper(loops.atomic_add),
    "atomic_min": _compile_helper(loops.atomic_min),
    "atomic_max": _compile_helper(loops.atomic_max),
    "float_to_bits": _define_bit_cast(numba.float32, numba.int32),
    "bits_to_float": _define_bit_cast(numba.int32, numba.float32),
    "local_array": intrinsic(prefer_literal=True)(_allocate_on_stack),
    "shared_array": intrinsic(prefer_literal=True)(_allocate_on_stack),
    "sync_threads": _compile_helper(loops.sync_threads),
    "multiply_add": intrinsic(_multiply_add),
}


def _get_numba_type(dtype: type, ndim: int) -> Any:
    element = numba.from_dtype(np.dtype(dtype))
    return numba.types.Array(element, ndim, "C") if ndim else element


def compile_kernel(
    kernel: loops.KernelSource, related: Iterable[loops.KernelSource]
) -> Callable[..., None]:
    """Compile `kernel`, or load it from Numba's cache.

    While another process compiles it, compile the `related` kernels. Workers that start with an
    empty cache so divide the compilation among themselves.
    """
    with _COMPILER_LOCK:
        target, others = _get_cached_kernel(kernel), map(_get_cached_kernel, related)
        deadline = time.monotonic() + _TIMEOUT_SECONDS
        while not target.try_compile(_LOCK_TIMEOUT_SECONDS) and time.monotonic() < deadline:
            if other := next(others, None):
                other.try_compile(0)
        return target.compile()


class _CachedKernel:
    """A kernel's Numba dispatcher, and the lock file that guards its entry in the cache."""

    def __init__(self, kernel: loops.KernelSource) -> None:
        function = loops.rebind_globals(kernel.function, _INTRINSICS, _compile_helper)
        fastmath = {"reassoc", "nsz", "contract"} if kernel.reorder_sums else False
        self._dispatcher = numba.njit(function, cache=True, fastmath=fastmath, **_OPTIONS)
        self._signature = numba.void(*(_get_numba_type(*pair) for pair in kernel.signature))
        self._lock_path = str(Path(self._dispatcher.stats.cache_path, f"{function.__name__}.lock"))

    def compile(self) -> Callable[..., None]:
        if not self._dispatcher.signatures:
            self._dispatcher.compile(self._signature)
            self._dispatcher.disable_compile()
        return cast(Callable[..., None], self._dispatcher)

    def try_compile(self, timeout_seconds: float) -> bool:
        """Compile under the lock. Return False if another process still has it at the timeout."""
        with ExitStack() as stack:
            try:
                stack.enter_context(
                    locket.lock_file(
                        self._lock_path, timeout=timeout_seconds, retry_period=_LOCK_RETRY_SECONDS
                    )
                )
            except locket.LockError:
                return False
            except OSError:
                pass  # Some network file systems have no locks. Each process then compiles.
            self.compile()
        return True


_get_cached_kernel = functools.cache(_CachedKernel)


# Numba initialises its compiler at the first load from the cache. Doing that at import lets a fork
# server do it once for all workers, and keeps it outside the kernels' locks.
@numba.njit("void()", cache=True)  # type: ignore[untyped-decorator]
def _initialise_compiler() -> None:
    pass
