"""Imports functions for their signatures and docstrings, without the libraries that they call."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager

_PACKAGE_PREFIX = "voxmill."


@contextmanager
def import_for_inspection() -> Iterator[None]:
    """Make the imports in our own modules lazy, and unload those modules afterwards.

    They must not run a job: cloudpickle and Numba read a module's raw globals, where they would
    find import proxies. Before Python 3.15, imports stay eager.
    """
    if sys.version_info < (3, 15):
        yield
        return
    loaded_before = set(sys.modules)
    mode, import_filter = sys.get_lazy_imports(), sys.get_lazy_imports_filter()
    sys.set_lazy_imports_filter(lambda importer, *_: str(importer).startswith(_PACKAGE_PREFIX))
    sys.set_lazy_imports("all")
    try:
        yield
    finally:
        sys.set_lazy_imports(mode)
        sys.set_lazy_imports_filter(import_filter)
        # In reverse order, so that each module precedes its package.
        for name in sorted(sys.modules.keys() - loaded_before, reverse=True):
            if name.startswith(_PACKAGE_PREFIX):
                package, _, attribute = name.rpartition(".")
                del sys.modules[name]
                vars(sys.modules[package]).pop(attribute, None)
