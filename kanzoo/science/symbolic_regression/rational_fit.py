"""Fits a ratio of polynomials `P / Q` to exact samples. `P - y Q = 0` is linear in the coefficients of both."""

import itertools
import math

import numpy as np

from kanzoo.science.symbolic_regression.expression import POWER, Array, Expression, Inputs, create_term

_MAX_DEGREE = 8
# Limits on the monomials that each polynomial may choose from.
_MAX_MONOMIALS = 260
_MIN_ROWS_PER_MONOMIAL = 2.5
# The limit on the nonzero terms of both polynomials together.
_MAX_TERMS = 24
# Any smooth function is close to a ratio of high degree. For an exact ratio, the smallest singular value is also far
# below the next one.
_MAX_SINGULAR_VALUE_RATIO = 1e-5


def fit_rational_function(inputs: Inputs, y: Array) -> Expression | None:
    """Return the ratio of polynomials of lowest degree that equals `y`, or `None`."""
    input_count = inputs.input_count
    y_scale = np.median(np.abs(y))
    for degree in range(1, _MAX_DEGREE + 1):
        if math.comb(input_count + degree, degree) > min(_MAX_MONOMIALS, len(y) / _MIN_ROWS_PER_MONOMIAL):
            break
        exponents = _list_exponents(input_count, degree)
        row_count = 3 * len(exponents) + 30
        monomials = inputs.evaluate_monomials(exponents.T)[:row_count]
        design = np.hstack([monomials, -y[:row_count, None] / y_scale * monomials])
        design /= np.linalg.norm(design, axis=1, keepdims=True)
        column_norms = np.linalg.norm(design, axis=0) + 1e-300
        _, singular_values, right_vectors = np.linalg.svd(np.nan_to_num(design / column_norms), full_matrices=False)
        if singular_values[-1] > _MAX_SINGULAR_VALUE_RATIO * singular_values[-2]:
            continue

        null_vector = right_vectors[-1]
        is_nonzero = np.abs(null_vector) > max(1e-7, 100 * singular_values[-1] / singular_values[-2])
        coefficients = null_vector / column_norms
        split = len(exponents)
        numerator = _build_polynomial(coefficients[:split], exponents, is_nonzero[:split])
        denominator = _build_polynomial(coefficients[split:], exponents, is_nonzero[split:])
        if not numerator or not denominator or is_nonzero.sum() > _MAX_TERMS:
            return None
        # The outer coefficient sets the scale, so one coefficient of each polynomial is redundant.
        numerator[0].is_free[0] = denominator[0].is_free[0] = False
        ratio = create_term(y_scale, np.zeros(input_count))
        return [ratio.add_factor(POWER, numerator).add_factor(POWER, denominator, -1)]
    return None


def _list_exponents(input_count: int, max_degree: int) -> Array:
    """Return the exponents of all monomials up to `max_degree`, as `(monomials, inputs)`."""
    # Index 0 stands for the constant 1, which pads the monomials of lower degree.
    combinations = itertools.combinations_with_replacement(range(input_count + 1), max_degree)
    return np.array([np.bincount(indices, minlength=input_count + 1)[1:] for indices in combinations], dtype=float)


def _build_polynomial(coefficients: Array, exponents: Array, is_nonzero: Array) -> Expression:
    return [create_term(coefficients[index], exponents[index]) for index in np.flatnonzero(is_nonzero)]
