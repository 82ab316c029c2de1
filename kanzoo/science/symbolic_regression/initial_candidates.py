"""Generates the candidates from which the search starts.

Most have the form `prefactor * outer(inner)`, where the prefactor is a monomial. Dividing `y` by the prefactor and
inverting the outer function leaves `inner`, which a linear fit can match as a sum or product of dictionary entries.
"""

import itertools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from kanzoo.science.symbolic_regression.constant_fit import Samples
from kanzoo.science.symbolic_regression.dictionary import Dictionary
from kanzoo.science.symbolic_regression.expression import POWER, Array, Expression, Term, create_term, list_terms
from kanzoo.science.symbolic_regression.rational_fit import fit_rational_function
from kanzoo.science.symbolic_regression.sparse_regression import (
    QUICK_SUM_LIMITS,
    THOROUGH_SUM_LIMITS,
    SumLimits,
    fit_products,
    fit_sums,
)

# Beam widths for products that are fitted to `y`, and to the argument of an outer function.
_BEAM_WIDTH, _INNER_BEAM_WIDTH = 10, 2
# The prefactors are estimated from this many of the best products.
_PREFACTOR_PRODUCT_COUNT = 7
_FINITE_DIFFERENCE_STEP = 1e-7


class _OuterFunction(NamedTuple):
    """`y = name(inner) ** power`. `invert` maps `y` to `inner`, and gives NaN outside the function's range."""

    name: str
    power: float
    invert: Callable[[Array], Array]
    sum_limits: SumLimits = QUICK_SUM_LIMITS


_IDENTITY = _OuterFunction(POWER, 1, lambda y: y, THOROUGH_SUM_LIMITS)
_OUTER_FUNCTIONS = [
    _IDENTITY,
    _OuterFunction("exp", 1, np.log, THOROUGH_SUM_LIMITS),
    _OuterFunction(POWER, -1, np.reciprocal),
    _OuterFunction(POWER, 0.5, lambda y: np.where(y >= 0, y * y, np.nan)),
    _OuterFunction(POWER, -0.5, lambda y: np.where(y > 0, y**-2.0, np.nan)),
    _OuterFunction("log", 1, lambda y: np.exp(np.where(np.abs(y) < 50, y, np.nan))),
    _OuterFunction("asin", 1, lambda y: np.sin(np.where(np.abs(y) <= np.pi / 2, y, np.nan))),
    _OuterFunction("atan", 1, lambda y: np.tan(np.where(np.abs(y) < np.pi / 2, y, np.nan))),
    _OuterFunction("tanh", 1, np.arctanh),
    _OuterFunction("sin", 1, np.arcsin),
]


def generate_initial_candidates(
    samples: Samples, all_samples: Samples, dictionary: Dictionary
) -> Iterator[list[Expression]]:
    """Yield batches of candidates, the most likely first.

    The caller must fit the first batch in place before it takes the second: the prefactors come from those fits.
    `all_samples` is a superset of `samples` for the rational fit, which needs more rows.
    """
    products = list(fit_products(samples.y, dictionary, _BEAM_WIDTH))
    yield products
    best_products = sorted(products, key=samples.compute_error)[:_PREFACTOR_PRODUCT_COUNT]
    prefactors = _estimate_prefactors([expression[0] for expression in best_products])

    # A rational function, or its square root.
    for prefactor, power in itertools.product(prefactors, (1, 2)):
        target = (all_samples.y / all_samples.inputs.evaluate_monomials(prefactor)) ** power
        if rational_function := fit_rational_function(all_samples.inputs, target):
            sign = np.sign(samples.y[0]) if power == 2 else 1.0
            yield [[create_term(sign, prefactor).add_factor(POWER, rational_function, 1 / power)]]

    for outer_function, prefactor in itertools.product(_OUTER_FUNCTIONS, prefactors):
        candidates = _fit_through_outer_function(outer_function, prefactor, samples, dictionary)
        if candidates is not None:
            yield candidates


def _fit_through_outer_function(
    outer_function: _OuterFunction, prefactor: Array, samples: Samples, dictionary: Dictionary
) -> list[Expression] | None:
    """Return candidates `prefactor * outer_function(inner)`, or `None` if `y / prefactor` is outside its range.

    `prefactor` holds the exponents of a monomial.
    """
    scaled_monomial = samples.inputs.evaluate_monomials(prefactor)
    divisor = scaled_monomial * samples.inputs.compute_monomial_scale(prefactor)
    if (samples.y / divisor < 0).all():
        divisor = -divisor
    inner_target = outer_function.invert(samples.y / divisor)
    if not np.isfinite(inner_target).all():
        return None

    # Weight each row by the derivative of its residual with respect to the inner value, up to 10 times the median.
    perturbed_y = samples.y + _FINITE_DIFFERENCE_STEP * np.hypot(samples.y, samples.asinh_scale)
    inner_change = np.abs(outer_function.invert(perturbed_y / divisor) - inner_target)
    weights = np.nan_to_num(_FINITE_DIFFERENCE_STEP / inner_change, posinf=0)
    weights = np.minimum(weights, 10 * np.median(weights))

    inner_expressions = list(fit_sums(inner_target, weights, dictionary, outer_function.sum_limits))
    # A power of a product is a product, which the first batch already covers.
    if outer_function.name != POWER:
        inner_expressions += fit_products(inner_target, dictionary, _INNER_BEAM_WIDTH)

    coefficient = divisor[0] / scaled_monomial[0]
    if outer_function is _IDENTITY:
        for term in itertools.chain.from_iterable(inner_expressions):
            term.parameters[0] *= coefficient
            term.exponents[:] += prefactor
        return inner_expressions
    # The argument of a power or of `exp` can absorb the coefficient.
    is_free = outer_function.name not in (POWER, "exp")
    return [
        [create_term(coefficient, prefactor, is_free).add_factor(outer_function.name, inner, outer_function.power)]
        for inner in inner_expressions
    ]


def _estimate_prefactors(products: list[Term]) -> list[Array]:
    """Return the distinct exponent vectors among three estimates of the monomial that multiplies the whole formula.

    `products` is sorted best first. The strict estimate keeps the best product's exponents that are near a multiple of
    1/2, for inputs that occur in none of its factors. The loose estimate keeps the median exponents that are near an
    integer. The third estimate is no prefactor.
    """
    best_product = products[0]
    is_in_factor = np.zeros(len(best_product.exponents), bool)
    for nested_term in list_terms([best_product])[1:]:
        is_in_factor |= nested_term.exponents != 0
    nearest_halves = (2 * best_product.exponents).round() / 2
    strict = np.where(~is_in_factor & (np.abs(best_product.exponents - nearest_halves) < 0.05), nearest_halves, 0)
    medians = np.median([product.exponents for product in products], axis=0)
    loose = np.where(np.abs(medians - medians.round()) < 0.12, medians.round(), 0)
    return list({tuple(exponents): exponents for exponents in (strict, loose, 0 * loose)}.values())
