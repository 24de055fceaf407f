"""Numerical kernels: arrays in, arrays out, with no dependency on files, stores or clusters."""
