"""Numba kernels. The loops contain only indexing: their arithmetic comes from the traced programs.

Each primitive's module has `create_kernels`. The `*_loops` modules import Numba, so they load only on a cache miss.
"""
