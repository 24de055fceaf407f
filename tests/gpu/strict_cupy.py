"""A stand-in for CuPy that keeps its arrays on the host and refuses to mix them with NumPy's.

It has only the names listed here, and takes each from real CuPy's list, so code that runs on it
calls nothing that CuPy lacks. Where it differs from CuPy, it allows less.
"""

import functools
import inspect
import re
import weakref
from types import ModuleType, SimpleNamespace

import cupy as real
import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

# `power` is left out, because a GPU rounds it differently.
UFUNCS = """add subtract multiply divide floor_divide absolute negative square sqrt maximum minimum
    isfinite equal not_equal less less_equal greater greater_equal left_shift bitwise_and
    bitwise_or"""
FUNCTIONS = """ascontiguousarray clip concatenate cumsum diff flatnonzero hstack searchsorted sort
    split stack where"""
CONSTRUCTORS = """arange empty empty_like full ones zeros"""
METHODS = (
    """all any argmax astype clip copy max min prod ravel reshape sort sum swapaxes take view"""
)
PROPERTIES = """T dtype flags imag itemsize nbytes ndim real shape size strides"""


class OutOfMemoryError(MemoryError):
    pass


class Memory:
    """Counts the bytes that arrays hold, and runs out at `limit`. It also counts a GPU's work.

    `operations` are the array operations and transfers: all but views and uninitialised arrays.
    `synchronisations` are the downloads, and the results whose shape depends on device data.
    `transfers` lists the bytes of each upload and download.
    """

    def __init__(self):
        self.limit, self.peak, self.uploaded = 8 << 30, 0, 0
        self._blocks = {}
        self.reset_counts()

    def reset_counts(self):
        self.operations, self.synchronisations, self.transfers = 0, 0, []

    def count_transfer(self, array, is_download):
        self.operations += 1
        self.synchronisations += is_download
        self.transfers.append(array.nbytes)
        return array

    @property
    def used(self):
        return sum(self._blocks.copy().values())

    def charge(self, array):
        while array.base is not None:
            array = array.base
        if id(array) not in self._blocks:
            if self.used + array.nbytes > self.limit:
                raise OutOfMemoryError(f"cannot allocate {array.nbytes} bytes")
            self._blocks[id(array)] = array.nbytes
            weakref.finalize(array, self._blocks.pop, id(array))
            self.peak = max(self.peak, self.used)


def _unwrap(value):
    if isinstance(value, ndarray):
        return value.memory
    if isinstance(value, np.ndarray):
        raise TypeError("a host array was used where CuPy needs one on the GPU")
    if isinstance(value, list | tuple):
        return type(value)(map(_unwrap, value))
    return value


def _wrap(value):
    if isinstance(value, list):
        return list(map(_wrap, value))
    # CuPy leaves even a single number on the GPU.
    return ndarray(np.asarray(value)) if isinstance(value, np.ndarray | np.generic) else value


def _make_strict(function, reference, is_free=False):
    """`function` on device arrays, with only the parameters that CuPy's `reference` has."""
    if inspect.isfunction(reference):
        signature = inspect.signature(reference)
    else:
        # A compiled method has its signature, with C types, in the first line of its docstring.
        typed = reference.__doc__.splitlines()[0].partition("(")[2].rpartition(")")[0]
        parameters = re.sub(r"\w+ (?=\w)", "", typed)
        signature = inspect.signature(eval(f"lambda {parameters}: 0"))

    def call(*args, **options):
        signature.bind(*args, **options)
        if options.get("order", "C") != "C":
            raise TypeError("kernels take only C order")
        inputs = _unwrap(args)
        result = function(*inputs, **{k: _unwrap(v) for k, v in options.items()})
        ndarray.counters.operations += not (is_free or _is_view(result, inputs[0]))
        ndarray.counters.synchronisations += function is np.flatnonzero
        return _wrap(result)

    return call


def _is_view(result, source):
    arrays = isinstance(result, np.ndarray) and isinstance(source, np.ndarray)
    return arrays and np.may_share_memory(result, source)


def _download(array):
    return ndarray.counters.count_transfer(array.memory, is_download=True).copy()


def _reject_host_use(*_, **__):
    raise TypeError("an array on the GPU was used where one on the host is needed")


class ndarray(NDArrayOperatorsMixin):
    __slots__ = ("memory",)
    counters = Memory()

    def __init__(self, memory):
        self.counters.charge(memory)
        self.memory = memory

    # A worker that unpickles one may have no GPU.
    __array__ = __array_function__ = __reduce_ex__ = _reject_host_use

    def __array_ufunc__(self, ufunc, method, *inputs, out=None):
        if method != "__call__" or ufunc.__name__ not in UFUNCS.split():
            raise TypeError(f"the stand-in has no {ufunc.__name__}.{method}")
        ndarray.counters.operations += 1
        result = ufunc(*_unwrap(inputs), out=_unwrap(out), order="C")
        return out[0] if out else _wrap(result)

    def __getitem__(self, key):
        result = self.memory[_unwrap_index(key)]
        self.counters.operations += (
            isinstance(result, np.ndarray) and result.size > 0 and not _is_view(result, self.memory)
        )
        return _wrap(result)

    def __setitem__(self, key, value):
        self.counters.operations += 1
        self.memory[_unwrap_index(key)] = _unwrap_value(value)

    def __iter__(self):
        return (self[i] for i in range(len(self)))

    def __len__(self):
        return len(self.memory)

    def __bool__(self):
        return bool(_download(self))

    def __int__(self):
        return int(_download(self))

    def __float__(self):
        return float(_download(self))


def _unwrap_index(key):
    parts = key if isinstance(key, tuple) else (key,)
    for part in parts:
        if isinstance(part, slice):
            range(*part.indices(0))
        elif isinstance(part, ndarray) and part.dtype == bool:
            ndarray.counters.synchronisations += 1
        elif isinstance(part, list):
            raise TypeError("a host list was used as an index on the GPU")
    return _unwrap(key)


def _unwrap_value(value):
    if not (isinstance(value, ndarray) or np.isscalar(value)):
        raise TypeError("host values were assigned to an array on the GPU")
    return _unwrap(value)


def _make_property(name):
    def write(self, value):
        setattr(self.memory, name, _unwrap_value(value))

    assert hasattr(real.ndarray, name)
    return property(lambda self: _wrap(getattr(self.memory, name)), write)


for _name in METHODS.split():
    setattr(ndarray, _name, _make_strict(getattr(np.ndarray, _name), getattr(real.ndarray, _name)))
for _name in PROPERTIES.split():
    setattr(ndarray, _name, _make_property(_name))


def _asarray(value, dtype=None):
    if isinstance(value, ndarray):
        ndarray.counters.operations += dtype is not None and dtype != value.dtype
        return ndarray(np.asarray(value.memory, dtype))
    uploaded = ndarray(ndarray.counters.count_transfer(np.array(value, dtype), is_download=False))
    ndarray.counters.uploaded += uploaded.nbytes
    return uploaded


def _fill_with_garbage(make):
    """CuPy's pool hands out used memory. This is NaN as a float, and far outside as an index."""

    def call(*args, **options):
        array = make(*args, **options)
        array.fill(np.nan if array.dtype.kind in "fc" else np.iinfo(array.dtype).max - 1)
        return array

    return call


def _require_device_array(function):
    def call(first, *args, **options):
        arguments = first if isinstance(first, list | tuple) else [first]
        if not all(isinstance(argument, ndarray) for argument in arguments):
            raise TypeError("a host value was used where CuPy needs an array on the GPU")
        return function(first, *args, **options)

    return call


def _build_namespace(reference, **members):
    assert all(hasattr(reference, name) for name in members)
    return SimpleNamespace(**members)


def _call_ufunc(ufunc, *inputs, out=None):
    return ndarray.__array_ufunc__(
        None, ufunc, "__call__", *inputs, out=out if out is None else (out,)
    )


def create_module():
    """Return a module that replaces CuPy, and its `Memory` counters."""
    memory = ndarray.counters = Memory()
    names = {name: functools.partial(_call_ufunc, getattr(np, name)) for name in UFUNCS.split()}
    for name in FUNCTIONS.split():
        names[name] = _require_device_array(_make_strict(getattr(np, name), getattr(real, name)))
    for name in CONSTRUCTORS.split():
        make = (
            _fill_with_garbage(getattr(np, name)) if name.startswith("empty") else getattr(np, name)
        )
        names[name] = _make_strict(make, getattr(real, name), is_free=name.startswith("empty"))
    runtime = _build_namespace(
        real.cuda.runtime,
        deviceSynchronize=lambda: None,
        getDevice=lambda: 0,
        getDeviceProperties=lambda _: {"name": b"stand-in", "uuid": b"0"},
        driverGetVersion=lambda: 13000,
        runtimeGetVersion=lambda: 13000,
        memGetInfo=lambda: (memory.limit - memory.used, memory.limit),
    )
    pool = _build_namespace(
        real.cuda.MemoryPool, free_bytes=lambda: 0, free_all_blocks=lambda: None
    )
    members = _build_namespace(
        real,
        **names,
        ndarray=ndarray,
        asarray=_asarray,
        asnumpy=_download,
        cuda=_build_namespace(real.cuda, runtime=runtime),
        get_default_memory_pool=lambda: pool,
        get_default_pinned_memory_pool=lambda: pool,
    )
    module = ModuleType("cupy")
    vars(module).update(vars(members), __spec__=real.__spec__, __version__=real.__version__)
    return module, memory
