"""Recognizes floating-point numbers as simple fractions, or as such multiples of constants like pi."""

import math
from fractions import Fraction

import sympy

# Irrational constants that are common in physical formulas, the most likely first.
_IRRATIONAL_CONSTANTS = [
    sympy.pi,
    1 / sympy.pi,
    sympy.pi**2,
    sympy.pi**-2,
    sympy.sqrt(2),
    sympy.sqrt(3),
    sympy.sqrt(sympy.pi),
    1 / sympy.sqrt(sympy.pi),
    sympy.sqrt(2 * sympy.pi),
    1 / sympy.sqrt(2 * sympy.pi),
]
_IRRATIONAL_VALUES = [float(constant) for constant in _IRRATIONAL_CONSTANTS]
_MIN_MAGNITUDE, _MAX_MAGNITUDE = 1e-4, 1e4
_MAX_TOLERANCE_FOR_IRRATIONALS = 5e-3


def find_exact_constant(value: float, tolerance: float) -> sympy.Expr | None:
    """Return a simple exact number within the relative `tolerance` of `value`, or `None`.

    A larger `tolerance` allows fewer numerators, denominators and constants. Otherwise every value would match.
    """
    if not _MIN_MAGNITUDE < abs(value) < _MAX_MAGNITUDE:
        return None
    limit = max(1, min(100, 0.1 / math.sqrt(tolerance)))
    fraction = _find_multiplier(value, 1.0, tolerance, max_numerator=10 * limit, max_denominator=limit)
    if fraction is not None or tolerance > _MAX_TOLERANCE_FOR_IRRATIONALS:
        return fraction
    limit = max(1, min(32, 0.1 / math.sqrt(20 * tolerance)))
    for constant, constant_value in zip(_IRRATIONAL_CONSTANTS, _IRRATIONAL_VALUES, strict=True):
        fraction = _find_multiplier(value, constant_value, tolerance, max_numerator=limit, max_denominator=limit)
        if fraction is not None:
            return fraction * constant
    return None


def _find_multiplier(
    value: float, constant: float, tolerance: float, max_numerator: float, max_denominator: float
) -> sympy.Rational | None:
    """Return a fraction whose product with `constant` is within the relative `tolerance` of `value`, or `None`."""
    fraction = Fraction(value / constant).limit_denominator(int(max_denominator))
    if abs(fraction.numerator) <= max_numerator and math.isclose(fraction * constant, value, rel_tol=tolerance):
        return sympy.Rational(fraction.numerator, fraction.denominator)
    return None
