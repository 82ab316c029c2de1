"""Fits sums and products of a few dictionary entries to a target by linear least squares."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from kanzoo.science.symbolic_regression.dictionary import Dictionary
from kanzoo.science.symbolic_regression.expression import Array, Expression, create_term, evaluate_expression
from kanzoo.science.symbolic_regression.feature_table import FeatureTable

_MAX_FACTORS = 3
_MIN_ROWS_PER_TERM = 6
# A sum whose residual norm is below this fraction of the target's norm ends the stepwise regression.
_EXACT_RELATIVE_ERROR = 1e-6


class SumLimits(NamedTuple):
    """Limits on the number of dictionary entries in the sums of `fit_sums`."""

    # When entries are chosen from `small_term_table`, and from `term_table`.
    small_table_terms: int
    full_table_terms: int
    # Up to this length, the last two entries are also chosen as a pair.
    pair_search_terms: int
    # A longer sum is yielded only if it is exact.
    inexact_terms: int


THOROUGH_SUM_LIMITS = SumLimits(small_table_terms=10, full_table_terms=6, pair_search_terms=5, inexact_terms=4)
QUICK_SUM_LIMITS = SumLimits(small_table_terms=10, full_table_terms=3, pair_search_terms=3, inexact_terms=3)


class _LinearFit(NamedTuple):
    """A least-squares solution. `basis` has orthonormal columns that span the design matrix."""

    coefficients: Array
    basis: Array
    residual: Array


def fit_products(y: Array, dictionary: Dictionary, beam_width: int) -> Iterator[Expression]:
    """Yield products of a monomial and up to `_MAX_FACTORS` entries, by a beam search on a linear fit of `log|y|`."""
    inputs = dictionary.inputs
    # Rows that contain a zero have no logarithm.
    weights = ((y != 0) & (inputs.x != 0).all(1)).astype(float)
    target = np.log(np.abs(np.where(y == 0, 1, y))) * weights

    def fit_entries(entry_indices: tuple[int, ...]) -> _LinearFit:
        entry_logs = np.log(np.abs(dictionary.values[list(entry_indices)])).T
        design = np.column_stack([weights, inputs.log_magnitudes, entry_logs])
        return _solve_least_squares(design * weights[:, None], target)

    def build_product(entry_indices: tuple[int, ...]) -> Expression:
        _, exponents, powers = np.split(fit_entries(entry_indices).coefficients, [1, 1 + inputs.input_count])
        product = create_term(1.0, np.where(inputs.is_positive, exponents, exponents.round()))
        for entry_index, power in zip(entry_indices, powers, strict=True):
            dictionary.multiply_by_entry(product, entry_index, power)
        product.parameters[0] = np.nanmedian(y / evaluate_expression([product], inputs))
        product.is_free[1 : 1 + inputs.input_count] = inputs.is_positive
        return [product]

    def extend_beam(beam: list[tuple[int, ...]], factor_count: int) -> list[tuple[int, ...]]:
        """Return the best products of `factor_count + 1` entries."""
        extensions: list[tuple[int, ...]] = []
        match_count = beam_width if factor_count == 0 else 3
        for entry_indices in beam:
            fit = fit_entries(entry_indices)
            matches = dictionary.factor_table.find_best_matches(weights, fit.basis, fit.residual, match_count)
            extensions += [(*entry_indices, match.entry_index) for match in matches]
        if factor_count == 1:
            fit = fit_entries(())
            extensions += dictionary.small_factor_table.find_best_pairs(weights, fit.basis, fit.residual, beam_width)
        squared_errors = {tuple(sorted(indices)): np.sum(fit_entries(indices).residual ** 2) for indices in extensions}
        return sorted(squared_errors, key=squared_errors.__getitem__)[:beam_width]

    beam: list[tuple[int, ...]] = [()]
    for factor_count in range(_MAX_FACTORS + 1):
        product_count = beam_width if factor_count <= 1 else max(1, beam_width // 2)
        for entry_indices in beam[:product_count]:
            yield build_product(entry_indices)
        if factor_count < _MAX_FACTORS:
            beam = extend_beam(beam, factor_count)


def fit_sums(y: Array, weights: Array, dictionary: Dictionary, limits: SumLimits) -> Iterator[Expression]:
    """Yield sums of a constant and a growing number of entries, by stepwise regression with a weight for each row.

    Each step adds the best entry, then replaces each earlier entry if another one lowers the error.
    """

    def fit_entries(entry_indices: list[int]) -> _LinearFit:
        design = np.column_stack([weights, (dictionary.values[entry_indices] * weights).T])
        return _solve_least_squares(design, y * weights)

    def compute_error(entry_indices: list[int]) -> float:
        return float(np.linalg.norm(fit_entries(entry_indices).residual))

    def add_best_entry(entry_indices: list[int], table: FeatureTable) -> list[int]:
        fit = fit_entries(entry_indices)
        matches = table.find_best_matches(weights, fit.basis, fit.residual, 1)
        return [*entry_indices, *(match.entry_index for match in matches)]

    def add_best_pair(entry_indices: list[int], table: FeatureTable) -> list[int]:
        fit = fit_entries(entry_indices)
        pairs = table.find_best_pairs(weights, fit.basis, fit.residual, 3)
        return min(([*entry_indices, *pair] for pair in pairs), key=compute_error, default=entry_indices)

    # The small table comes first, because it has fewer entries that merely correlate with the correct ones.
    passes = [
        (dictionary.small_term_table, limits.small_table_terms),
        (dictionary.term_table, limits.full_table_terms),
    ]
    for table, max_terms in passes:
        selection_by_step: list[list[int]] = [[]]
        for term_count in range(1, min(max_terms, len(y) // _MIN_ROWS_PER_TERM) + 1):
            selection = add_best_entry(selection_by_step[-1], table)
            if table is dictionary.small_term_table and 2 <= term_count <= limits.pair_search_terms:
                selection = min(selection, add_best_pair(selection_by_step[-2], table), key=compute_error)
            for _ in range(len(selection) - 1):
                oldest, *remaining = selection
                selection = min([*remaining, oldest], add_best_entry(remaining, table), key=compute_error)
            selection_by_step.append(selection)
            is_exact = compute_error(selection) < _EXACT_RELATIVE_ERROR * np.linalg.norm(y * weights)
            if term_count <= limits.inexact_terms or is_exact:
                intercept, *coefficients = fit_entries(selection).coefficients
                yield [*map(dictionary.build_term, selection, coefficients), dictionary.create_constant(intercept)]
            if is_exact:
                return


def _solve_least_squares(design: Array, target: Array) -> _LinearFit:
    """Solve by a truncated SVD of `design` with normalized columns."""
    column_norms = np.linalg.norm(design, axis=0) + 1e-300
    normalized_design = np.nan_to_num(design / column_norms)
    left_vectors, singular_values, right_vectors = np.linalg.svd(normalized_design, full_matrices=False)
    is_kept = singular_values > 1e-11 * singular_values[0]
    basis = left_vectors[:, is_kept]
    projection = target @ basis
    coefficients = projection / singular_values[is_kept] @ right_vectors[is_kept] / column_norms
    return _LinearFit(coefficients, basis, target - basis @ projection)
