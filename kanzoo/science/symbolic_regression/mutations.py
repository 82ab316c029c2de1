"""Derives new candidates from a fitted expression. Every function returns copies."""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

from kanzoo.science.symbolic_regression.constant_fit import Samples
from kanzoo.science.symbolic_regression.dictionary import Dictionary
from kanzoo.science.symbolic_regression.expression import (
    POWER,
    Expression,
    Inputs,
    Term,
    copy_expression,
    list_terms,
    walk_terms,
)

# Takes a term's parent sum and the term, and modifies them in place.
Mutation = Callable[[Expression, Term], None]

# For each term and each kind of addition.
_MATCH_COUNT = 3


def generate_additions(
    expression: Expression, samples: Samples, dictionary: Dictionary, max_matches: int
) -> Iterator[Expression]:
    """Yield `expression` with one more term or factor, for the `max_matches` best dictionary matches over all terms.

    Matches are ranked before any fitting, by the first-order reduction of the residual beyond what the expression's
    free parameters can achieve. A match for a correction factor yields three expressions.
    """
    residual = -samples.compute_residuals(expression)
    jacobian = samples.compute_jacobian(expression)
    basis, _ = np.linalg.qr(jacobian.T / (np.linalg.norm(jacobian, axis=1) + 1e-300))
    residual -= basis @ (residual @ basis)

    # Each proposal is the explained fraction of the residual, a term's index, and mutations of that term.
    proposals: list[tuple[float, int, list[Mutation]]] = []
    for term_index, (parent, term) in enumerate(walk_terms(expression)):
        if not term.is_constant or parent is expression:
            # The derivative of the residual with respect to the logarithm of the term.
            log_adjoint = term.adjoint * term.unit_value * term.parameters[0]
            matches = dictionary.constant_sign_factor_table.find_best_matches(
                log_adjoint, basis, residual, _MATCH_COUNT
            )
            for fraction, entry_index, power in matches:
                proposals.append((fraction, term_index, [partial(_add_entry_factor, dictionary, entry_index, power)]))
            matches = dictionary.term_table.find_best_matches(log_adjoint, basis, residual, _MATCH_COUNT)
            for fraction, entry_index, coefficient in matches:
                # With u = coefficient * entry, the factors 1 + u, 1 / (1 - u) and exp(u) agree to first order.
                corrections: list[Mutation] = [
                    partial(_add_binomial_factor, dictionary, entry_index, coefficient, 1),
                    partial(_add_binomial_factor, dictionary, entry_index, coefficient, -1),
                    partial(_add_exp_factor, dictionary, entry_index, coefficient),
                ]
                proposals.append((fraction, term_index, corrections))
        # The terms of a sum have the same adjoint, so each sum is visited once.
        if term is parent[0]:
            matches = dictionary.term_table.find_best_matches(term.adjoint, basis, residual, _MATCH_COUNT)
            for fraction, entry_index, coefficient in matches:
                proposals.append((fraction, term_index, [partial(_add_term, dictionary, entry_index, coefficient)]))

    for _, term_index, mutations in sorted(proposals, key=lambda proposal: -proposal[0])[:max_matches]:
        for mutation in mutations:
            yield _apply_mutation(expression, term_index, mutation)


def generate_removals(expression: Expression) -> Iterator[Expression]:
    """Yield `expression` without each factor, and without each term that is not alone in its sum.

    A removed factor is replaced by its median value, so `expression` must have been evaluated.
    """
    for term_index, (parent, term) in enumerate(walk_terms(expression)):
        if len(parent) > 1:
            yield _apply_mutation(expression, term_index, list.remove)
        for factor_index in range(len(term.factors)):
            _, function_value = term.factor_values[factor_index]
            median_value = np.median(function_value ** term.powers[factor_index])
            yield _apply_mutation(expression, term_index, partial(_remove_factor, factor_index, median_value))


def unfreeze_exponents(expression: Expression, inputs: Inputs) -> Expression:
    """Return a copy in which the exponents of the positive inputs are free.

    Constant terms are unchanged. So are terms with a fixed coefficient, which set the scale of their sum.
    """
    expression = copy_expression(expression)
    for term in list_terms(expression):
        if term.is_free[0] and not term.is_constant:
            term.is_free[1 : 1 + inputs.input_count] = inputs.is_positive
    return expression


def round_exponents(expression: Expression, tolerance: float) -> Expression:
    """Return a copy in which free exponents and powers within `tolerance` of a multiple of 1/2 are fixed at it."""
    expression = copy_expression(expression)
    for term in list_terms(expression):
        nearest_halves = (2 * term.parameters).round() / 2
        should_round = term.is_free & (np.abs(term.parameters - nearest_halves) < tolerance)
        should_round[0] = False  # The coefficient.
        term.parameters[should_round] = nearest_halves[should_round]
        term.is_free[should_round] = False
    return expression


def freeze_parameter(expression: Expression, term_index: int, parameter_index: int, value: float) -> Expression:
    """Return a copy in which one parameter of one term is fixed at `value`."""
    expression = copy_expression(expression)
    term = list_terms(expression)[term_index]
    term.parameters[parameter_index] = value
    term.is_free[parameter_index] = False
    return expression


def _apply_mutation(expression: Expression, term_index: int, mutation: Mutation) -> Expression:
    """Return a copy with `mutation` applied to the term at `term_index` in the order of `walk_terms`."""
    expression = copy_expression(expression)
    parent, term = list(walk_terms(expression))[term_index]
    mutation(parent, term)
    return expression


def _add_term(dictionary: Dictionary, entry_index: int, coefficient: float, parent: Expression, _: Term) -> None:
    parent.append(dictionary.build_term(entry_index, coefficient))


def _add_entry_factor(dictionary: Dictionary, entry_index: int, power: float, _: Expression, term: Term) -> None:
    """Multiply `term` by a power of an entry, divided by the median of that power."""
    dictionary.multiply_by_entry(term, entry_index, power)
    term.parameters[0] /= np.median(np.abs(dictionary.values[entry_index]) ** power)


def _add_exp_factor(dictionary: Dictionary, entry_index: int, coefficient: float, _: Expression, term: Term) -> None:
    term.add_factor("exp", [dictionary.build_term(entry_index, coefficient)])


def _add_binomial_factor(
    dictionary: Dictionary, entry_index: int, coefficient: float, power: int, _: Expression, term: Term
) -> None:
    """Multiply `term` by `(1 + power * coefficient * entry) ** power`, where `power` is 1 or -1.

    The power is free if the base is positive on all rows.
    """
    min_value = (power * coefficient * dictionary.values[entry_index]).min()
    # A denominator is kept at 0.1 or above, away from its pole.
    damping = 1.0 if min_value > -0.9 or power == 1 else -0.9 / min_value
    base = [
        dictionary.create_constant(1, is_free=False),
        dictionary.build_term(entry_index, power * coefficient * damping),
    ]
    term.add_factor(POWER, base, power, is_free=min_value * damping > -1)


def _remove_factor(factor_index: int, median_value: float, _: Expression, term: Term) -> None:
    term.remove_factor(factor_index)
    term.parameters[0] *= median_value
