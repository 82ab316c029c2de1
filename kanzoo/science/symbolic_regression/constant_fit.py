"""Residuals of an expression on samples, and the least-squares fit of its free parameters."""

import numpy as np
from scipy.optimize import leastsq

from kanzoo.science.symbolic_regression.expression import (
    Array,
    Expression,
    Inputs,
    compute_jacobian_blocks,
    evaluate_expression,
    list_terms,
)

# An RMS residual below this is floating-point rounding error.
EXACT_ERROR = 1e-12
# The residual of a row on which the expression is NaN or infinite.
_NON_FINITE_RESIDUAL = 30.0


class Samples:
    """Inputs and targets, against which expressions are fitted.

    A residual is a difference of `asinh(y / asinh_scale)`. It is a relative error where `|y|` is far above
    `asinh_scale`, and an absolute error near zero. The error of an expression is its RMS residual.

    Attributes:
        predictions: The expression's values in the last call of `compute_residuals`.
    """

    predictions: Array

    def __init__(self, inputs: Inputs, y: Array, asinh_scale: float) -> None:
        self.inputs = inputs
        self.y = y
        self.asinh_scale = asinh_scale
        self.transformed_y = np.arcsinh(y / asinh_scale)

    @classmethod
    def from_arrays(cls, x: Array, y: Array) -> "Samples":
        """Create samples whose scales are the median nonzero magnitudes, or 1 for a column of zeros."""
        magnitudes = np.where(x == 0, np.nan, np.abs(x))
        fallback_row = np.where(np.isnan(magnitudes).all(0), 1, np.nan)
        input_scales = np.nanmedian(np.vstack([magnitudes, fallback_row]), axis=0)
        y_scale = float(np.median(np.abs(y[y != 0]))) if y.any() else 1.0
        has_constant_sign = (y > 0).all() or (y < 0).all()
        asinh_scale = y_scale * (0.01 if has_constant_sign else 0.5)
        return cls(Inputs(x, input_scales, x.min(0) > 0), y, asinh_scale)

    def __len__(self) -> int:
        return len(self.y)

    def __getitem__(self, rows: slice | Array) -> "Samples":
        return Samples(self.inputs[rows], self.y[rows], self.asinh_scale)

    def compute_residuals(self, expression: Expression) -> Array:
        self.predictions = evaluate_expression(expression, self.inputs)
        residuals = np.arcsinh(self.predictions / self.asinh_scale) - self.transformed_y
        return _replace_non_finite(residuals, _NON_FINITE_RESIDUAL)

    def compute_error(self, expression: Expression) -> float:
        return compute_rms(self.compute_residuals(expression))

    def compute_jacobian(self, expression: Expression, is_free: Array | None = None) -> Array:
        """Return the residuals' derivatives, `(free parameters, rows)`. Call `compute_residuals` first.

        `is_free` is the concatenation of all terms' masks, if the caller already has it.
        """
        if is_free is None:
            is_free = np.concatenate([term.is_free for term in list_terms(expression)])
        asinh_derivative = 1 / np.hypot(self.predictions, self.asinh_scale)
        blocks = list(compute_jacobian_blocks(expression, self.inputs, asinh_derivative))
        return _replace_non_finite(np.concatenate(blocks)[is_free], 0)

    def optimize_constants(self, expression: Expression, max_evaluations: int) -> float:
        """Fit the free parameters in place by Levenberg-Marquardt, and return the error.

        The error is infinite if a parameter is not finite, or if there are fewer than two rows per free parameter.
        """
        terms = list_terms(expression)
        parameters = np.concatenate([term.parameters for term in terms])
        is_free = np.concatenate([term.is_free for term in terms])
        if not np.isfinite(parameters).all() or is_free.sum() > len(self) // 2:
            return np.inf
        # Each term's parameters become a view of `parameters`, so that one assignment updates all terms.
        offset = 0
        for term in terms:
            term.parameters = parameters[offset : offset + len(term.is_free)]
            offset += len(term.is_free)
        # Holds the last point only, which is the one whose values the terms cache for the Jacobian.
        residual_cache: dict[bytes, Array] = {}

        def compute_residuals_at(free_values: Array) -> Array:
            key = free_values.tobytes()
            if key not in residual_cache:
                parameters[is_free] = free_values
                residual_cache.clear()
                residual_cache[key] = self.compute_residuals(expression)
            return residual_cache[key]

        def compute_jacobian_at(free_values: Array) -> Array:
            compute_residuals_at(free_values)
            return self.compute_jacobian(expression, is_free)

        solution = parameters[is_free]
        if is_free.any():
            solution, _ = leastsq(
                compute_residuals_at,
                solution,
                Dfun=compute_jacobian_at,
                col_deriv=True,
                maxfev=max_evaluations,
                ftol=1e-4,
                xtol=1e-15,
                factor=1.0,
            )
        return compute_rms(compute_residuals_at(solution))


def compute_rms(values: Array) -> float:
    return float(np.sqrt(np.mean(values**2)))


def _replace_non_finite(values: Array, replacement: float) -> Array:
    """Replace NaN and infinite values in place. The sum is a fast test for whether there are any."""
    if np.isfinite(values.sum()):
        return values
    return np.nan_to_num(values, copy=False, nan=replacement, posinf=replacement, neginf=replacement)
