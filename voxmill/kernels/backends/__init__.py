"""Compilers for the kernels: Numba for the CPU, CuPy for the GPU, and SIMD vectors."""
