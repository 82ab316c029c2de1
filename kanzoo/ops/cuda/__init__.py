"""Triton kernels. They contain only loops and tiles: their arithmetic comes from the traced programs.

Each primitive's module has `create_kernels`. Launch configurations depend only on shapes, so results are repeatable.
"""
