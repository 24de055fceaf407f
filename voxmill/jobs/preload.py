"""Imported once, by the process that local workers are forked from, to spare each of them."""

import numpy.ma  # noqa: F401

import voxmill.kernels.backends.numba_backend  # noqa: F401
