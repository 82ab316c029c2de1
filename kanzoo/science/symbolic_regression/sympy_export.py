"""Converts an expression of the search to SymPy."""

import numpy as np
import sympy

from kanzoo.science.symbolic_regression.exact_constants import find_exact_constant
from kanzoo.science.symbolic_regression.expression import POWER, Expression, Inputs

_MIN_DIGITS, _MAX_DIGITS = 4, 12
# A rational function is factored only if the magnitudes of its exponents sum to less than this.
_MAX_FACTORING_DEGREE = 40


def convert_to_sympy(
    expression: Expression, inputs: Inputs, symbols: list[sympy.Symbol], error: float, should_shorten: bool
) -> sympy.Expr:
    """Return `expression` in terms of `symbols`, which stand for the inputs in their original units.

    Inexact constants get two more significant digits than the RMS residual `error` supports. With `should_shorten`, the
    result is the equivalent form with the fewest operations.
    """
    # SymPy merges the powers of a symbol only if it is declared positive, which the caller's symbols are not.
    dummies = [sympy.Dummy(positive=True if is_positive else None) for is_positive in inputs.is_positive]
    digits = int(np.clip(2 - np.log10(error + 1e-300), _MIN_DIGITS, _MAX_DIGITS))
    formula = _convert_sum(expression, inputs, dummies, digits)
    if should_shorten:
        formula = _find_shortest_form(formula)
    replacements = dict(zip(dummies, symbols, strict=True))
    if digits == _MAX_DIGITS:
        # Floats that SymPy has combined may now be simple constants.
        replacements |= {number: _convert_number(float(number), digits) for number in formula.atoms(sympy.Float)}
    return formula.xreplace(replacements)


def _convert_sum(expression: Expression, inputs: Inputs, symbols: list[sympy.Symbol], digits: int) -> sympy.Expr:
    products = []
    for term in expression:
        coefficient = _convert_number(term.compute_unscaled_coefficient(inputs), digits)
        exponents = [_convert_number(value, digits) for value in term.parameters[1:]]
        bases = list(symbols)
        for name, argument in term.factors:
            sympy_argument = _convert_sum(argument, inputs, symbols, digits)
            bases.append(sympy_argument if name == POWER else getattr(sympy, name)(sympy_argument))
        powers = [base**exponent for base, exponent in zip(bases, exponents, strict=True)]
        products.append(sympy.Mul(coefficient, *powers))
    return sympy.Add(*products)


def _convert_number(value: float, digits: int) -> sympy.Expr:
    """Return an exact constant if one matches, and otherwise a float. Decimals such as 3/10 stay floats."""
    if abs(value) < 1e-300:
        return sympy.S.Zero
    constant = find_exact_constant(value, 1e-9)
    if constant is None or (constant.is_Rational and constant.q % 10 == 0):
        return sympy.Float(value, digits)
    return constant


def _find_shortest_form(formula: sympy.Expr) -> sympy.Expr:
    forms = [formula, sympy.factor_terms(formula), sympy.expand_mul(formula)]
    if (
        formula.is_rational_function()
        and not formula.has(sympy.Float)
        and sum(abs(power.exp) for power in formula.atoms(sympy.Pow)) < _MAX_FACTORING_DEGREE
    ):
        factored = sympy.factor(formula)
        factored_forms = [factored, sympy.expand(factored)]
        # The forms that keep a denominator which cancels have a removable singularity.
        denominator_cancels = not formula.is_polynomial() and factored.is_polynomial()
        forms = factored_forms if denominator_cancels else factored_forms + forms
    return min(forms, key=sympy.count_ops)
