"""Compiles kernels for an H100 on any machine and analyzes them. It patches Triton, so it needs a separate process."""
