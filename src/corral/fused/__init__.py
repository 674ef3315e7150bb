"""Numba kernels for small networks on the CPU, working in place on the memory of torch parameters."""
