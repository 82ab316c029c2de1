"""Simplifies a fitted expression as far as the samples allow: fewer terms, rounded exponents and exact constants."""

import math
from dataclasses import dataclass
from functools import partial

import numpy as np
import sympy

from kanzoo.science.symbolic_regression.constant_fit import EXACT_ERROR, Samples
from kanzoo.science.symbolic_regression.exact_constants import find_exact_constant
from kanzoo.science.symbolic_regression.expression import (
    POWER,
    Array,
    Expression,
    Term,
    copy_expression,
    count_operations,
    list_terms,
    walk_terms,
)
from kanzoo.science.symbolic_regression.mutations import freeze_parameter, generate_removals, round_exponents
from kanzoo.science.symbolic_regression.sympy_export import convert_to_sympy

# Removing one parameter may raise the sum of squared residuals by this many residual variances, which is three standard
# deviations. Each further parameter adds 2.
_MAX_CHI_SQUARED_INCREASE = 9
# A removed term or factor counts as this many parameters.
_PARAMETERS_PER_REMOVAL = 3
# The fractional parts to which an exponent may be rounded.
_SIMPLE_FRACTIONS = np.array([0, 1 / 4, 1 / 3, 1 / 2, 2 / 3, 3 / 4, 1])
_MAX_SIMPLE_EXPONENT = 12
# Relative tolerances at which a coefficient is matched to an exact constant, in the order in which they are tried.
_COEFFICIENT_TOLERANCES = (3e-2, 3e-3, 1e-4, 1e-6, 1e-9)


@dataclass
class Candidate:
    """An expression after its final fit.

    Attributes:
        expression: The fitted expression.
        formula: The same expression in SymPy.
        error: The RMS residual on the samples to which it was fitted.
        arbitrary_exponent_count: The exponents and powers that are not small multiples of 1/2.
        arbitrary_coefficient_count: The coefficients that are still free, and so not exact constants.
        uncertainty: The largest relative standard error of the free parameters. It is large if two are redundant.
    """

    expression: Expression
    formula: sympy.Expr
    error: float
    arbitrary_exponent_count: int
    arbitrary_coefficient_count: int
    uncertainty: float

    @property
    def complexity(self) -> float:
        input_occurrences = sum(np.count_nonzero(term.exponents) for term in list_terms(self.expression))
        return (
            count_operations(self.expression)
            + input_occurrences / 2
            + 2 * self.arbitrary_exponent_count
            + self.arbitrary_coefficient_count
        )


def create_candidate(
    expression: Expression, samples: Samples, symbols: list[sympy.Symbol], should_simplify: bool
) -> Candidate:
    """Fit a copy of `expression` to `samples`, simplify it if `should_simplify`, and convert it to SymPy."""
    simplifier = _Simplifier(expression, samples)
    if should_simplify:
        simplifier.simplify_expression()
    expression, error = simplifier.expression, simplifier.error
    terms = list_terms(expression)
    return Candidate(
        expression=expression,
        formula=convert_to_sympy(expression, samples.inputs, symbols, error, should_shorten=should_simplify),
        error=error,
        arbitrary_exponent_count=sum(_count_arbitrary_exponents(term) for term in terms),
        arbitrary_coefficient_count=sum(int(term.is_free[0]) for term in terms),
        uncertainty=_compute_uncertainty(expression, samples, error),
    )


class _Simplifier:
    """Holds an expression and its error, and replaces the expression with simpler ones that fit about as well."""

    def __init__(self, expression: Expression, samples: Samples) -> None:
        self.expression = copy_expression(expression)
        self.samples = samples
        self.error = samples.optimize_constants(self.expression, max_evaluations=60)

    def simplify_expression(self) -> None:
        self._remove_terms_and_factors()
        self._round_exponents()
        self._flatten_sums()
        self._remove_terms_and_factors()
        self._normalize_powers()
        self._round_coefficients()

    def _try_replacement(self, expression: Expression, removed_parameter_count: int = 1) -> bool:
        """Fit `expression`, keep it unless its error is significantly larger, and return whether it was kept."""
        error = self.samples.optimize_constants(expression, max_evaluations=15)
        max_increase = _MAX_CHI_SQUARED_INCREASE + 2 * (removed_parameter_count - 1)
        max_squared_error = self.error**2 * (1 + max_increase / len(self.samples)) + EXACT_ERROR**2
        is_accepted = error**2 <= max_squared_error
        if is_accepted:
            self.expression = expression
            self.error = error if error > EXACT_ERROR else min(error, self.error)
        return is_accepted

    def _remove_terms_and_factors(self) -> None:
        while True:
            # `generate_removals` reads the values that this caches.
            self.samples.compute_residuals(self.expression)
            removals = list(generate_removals(self.expression))
            if not any(self._try_replacement(removal, _PARAMETERS_PER_REMOVAL) for removal in removals):
                return

    def _round_exponents(self) -> None:
        """Round the free exponents and powers: first all together, then each of the remaining ones."""
        for tolerance in (1e-6, 0.02):
            free_count = sum(term.is_free[1:].sum() for term in list_terms(self.expression))
            if free_count:
                self._try_replacement(round_exponents(self.expression, tolerance), free_count)
        free_positions = [
            (term_index, parameter_index)
            for term_index, term in enumerate(list_terms(self.expression))
            for parameter_index in range(1, len(term.parameters))
            if term.is_free[parameter_index]
        ]
        for term_index, parameter_index in free_positions:
            value = list_terms(self.expression)[term_index].parameters[parameter_index]
            nearest_fraction = math.floor(value) + _SIMPLE_FRACTIONS[np.abs(_SIMPLE_FRACTIONS - value % 1).argmin()]
            for rounded_value in dict.fromkeys((round(value), round(2 * value) / 2, nearest_fraction)):
                if self._try_replacement(freeze_parameter(self.expression, term_index, parameter_index, rounded_value)):
                    break

    def _flatten_sums(self) -> None:
        """Expand each `c * (a + b)` into its parent sum, where its terms can cancel or merge. Free all coefficients."""
        for parent, term in reversed(list(walk_terms(self.expression))):
            if len(term.factors) != 1 or term.exponents.any():
                continue
            name, argument = term.factors[0]
            if name == POWER and term.powers[0] == 1:
                for nested_term in argument:
                    nested_term.parameters[0] *= term.parameters[0]
                index = parent.index(term)
                parent[index : index + 1] = argument
        for term in list_terms(self.expression):
            term.is_free[0] = True

    def _normalize_powers(self) -> None:
        """Move common monomials and scales out of each sum that is the base of a power. The value does not change."""
        for term in reversed(list_terms(self.expression)):
            for (name, base), power in zip(term.factors, term.powers, strict=True):
                if name == POWER:
                    self._factor_out_monomial(term, base, power)
                    self._factor_out_scale(term, base, power)

    def _factor_out_monomial(self, term: Term, base: Expression, power: float) -> None:
        """Move powers of inputs from `base` into `term` where that leaves fewer exponents, or fewer denominators."""
        base_exponents = np.array([base_term.exponents for base_term in base])
        # An input that changes sign can only be moved out of an integer power.
        for input_index in np.flatnonzero(self.samples.inputs.is_positive | (power == round(power))):
            exponents = base_exponents[:, input_index]
            count_exponents = partial(_count_exponents_after_shift, exponents, term.exponents[input_index], power)
            shift = min({0.0, *exponents}, key=count_exponents)
            for base_term in base:
                base_term.exponents[input_index] -= shift
            term.exponents[input_index] += shift * power

    def _factor_out_scale(self, term: Term, base: Expression, power: float) -> None:
        """Fix the coefficient of the simplest term in `base` at 1 or -1, and move the scale into `term`."""
        simplest_term = min(base, key=lambda base_term: (len(base_term.factors), np.abs(base_term.exponents).sum()))
        scale = abs(simplest_term.compute_unscaled_coefficient(self.samples.inputs))
        for base_term in base:
            base_term.parameters[0] /= scale
        term.parameters[0] *= scale**power
        simplest_term.is_free[0] = False

    def _round_coefficients(self) -> None:
        """Replace free coefficients with exact constants, nested terms first."""
        inputs = self.samples.inputs
        for term_index in reversed(range(len(list_terms(self.expression)))):
            term = list_terms(self.expression)[term_index]
            # The coefficient in the original units depends on the exponents, so those must be fixed.
            if not term.is_free[0] or term.is_free[1 : 1 + inputs.input_count].any():
                continue
            coefficient = term.compute_unscaled_coefficient(inputs)
            tolerances = [tolerance for tolerance in _COEFFICIENT_TOLERANCES if tolerance > self.error / 30]
            for constant in dict.fromkeys(find_exact_constant(coefficient, tolerance) for tolerance in tolerances):
                if constant is None:
                    continue
                value = term.parameters[0] * float(constant) / coefficient
                if self._try_replacement(freeze_parameter(self.expression, term_index, 0, value)):
                    break


def _count_exponents_after_shift(
    base_exponents: Array, outer_exponent: float, power: float, shift: float
) -> tuple[int, int]:
    """Count an input's nonzero exponents, and its negative ones in the base, after factoring out `x**shift`."""
    exponents = np.append(base_exponents - shift, outer_exponent + shift * power)
    return int(np.count_nonzero(np.abs(exponents) > 1e-9)), int(np.count_nonzero(exponents[:-1] < 0))


def _count_arbitrary_exponents(term: Term) -> int:
    exponents_and_powers = term.parameters[1:]
    is_arbitrary = (2 * exponents_and_powers % 1 != 0) | (np.abs(exponents_and_powers) > _MAX_SIMPLE_EXPONENT)
    return int(is_arbitrary.sum())


def _compute_uncertainty(expression: Expression, samples: Samples, error: float) -> float:
    """Return `error` over the smallest singular value of the Jacobian with respect to relative parameter changes."""
    samples.compute_residuals(expression)
    free_values = np.concatenate([term.parameters[term.is_free] for term in list_terms(expression)])
    singular_values = np.linalg.svd(samples.compute_jacobian(expression) * free_values[:, None], compute_uv=False)
    return float(error / singular_values.min(initial=np.inf))
