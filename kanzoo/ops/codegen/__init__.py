"""Traces an element-wise torch formula into a `Program`, and emits that as Triton source or as Numba vector code."""
