"""Standardization that treats values which differ only by rounding error as constant."""

import numpy as np

_FLOAT64_TOLERANCE = 1e-14
_FLOAT32_TOLERANCE = 2 * float(np.finfo(np.float32).eps)
_MAX_ROUNDING_VALUE_COUNT = 3


def is_constant(values: np.ndarray) -> bool:
    """Return whether the finite 1-D `values` differ only by rounding error, as `0.1 + 0.2` and `0.3` do."""
    value_range, magnitude = np.ptp(values), np.abs(values).max()
    if value_range > _FLOAT32_TOLERANCE * magnitude:
        return False
    # Float32 rounding gives a few adjacent fractions. Many distinct values, or integers, are a signal with an offset.
    distinct_values = np.unique(values)
    is_float32_noise = len(distinct_values) <= _MAX_ROUNDING_VALUE_COUNT and (distinct_values % 1 != 0).any()
    return bool(value_range <= _FLOAT64_TOLERANCE * magnitude or is_float32_noise)


def compute_scales(values: np.ndarray) -> np.ndarray:
    """Return the standard deviation of each column of `(rows, columns)` values, or 1 for a constant column."""
    return np.where([is_constant(column) for column in values.T], 1, values.std(0))
