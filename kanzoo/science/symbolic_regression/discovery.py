"""`discover`: checks the samples, runs the formula search within a time limit, and returns the validated result."""

import time
import warnings
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import sympy
from numpy.typing import ArrayLike
from threadpoolctl import threadpool_limits
from torch import Tensor

from kanzoo.errors import KanzooError, check_int, check_number
from kanzoo.science.symbolic_regression.constant_fit import EXACT_ERROR, Samples
from kanzoo.science.symbolic_regression.expression import (
    Array,
    Expression,
    copy_expression,
    count_operations,
    list_terms,
)
from kanzoo.science.symbolic_regression.formulas import create_symbols
from kanzoo.science.symbolic_regression.greedy_search import search_expressions
from kanzoo.science.symbolic_regression.validation import (
    MAX_HELD_OUT_ROWS,
    MAX_TRAINING_ROWS,
    NEARLY_EXACT_ERROR,
    CandidateValidator,
    ValidationResult,
)

MIN_ROWS = 30
MAX_INPUTS = 12
_MAX_SHUFFLED_ROWS = 100_000
# The search fits candidates to this many of the training rows. Validation refits them to all.
_MAX_SEARCH_ROWS = 160
_FIRST_VALIDATION_SECONDS = 1.5


class NoFormulaError(KanzooError):
    """Raised by `discover` when no candidate passes validation.

    Attributes:
        closest: The best candidate, as a SymPy expression. It is only an approximation.
        error: The held-out RMSE of `closest`, divided by the standard deviation of `y`.
    """

    closest: sympy.Expr | None = None
    error: float = np.inf


class _ScoredExpression(NamedTuple):
    score: float
    expression: Expression


def discover(
    x: ArrayLike | Tensor,
    y: ArrayLike | Tensor,
    names: Sequence[str] | None = None,
    *,
    seconds: float = 22.0,
    tolerance: float = 0.1,
    seed: int = 0,
) -> sympy.Expr:
    """Search for a formula that gives `y` from the columns of `x`.

    A formula is accepted only if it is short, predicts held-out rows, and leaves only noise in its residuals.

    Args:
        x: The inputs, `(rows, inputs)` or `(rows,)`, as an array, a tensor or a data frame. There must be at least 30
            distinct rows, and up to 1,750 are used. Constant columns are ignored, and at most 12 columns may vary.
        y: The targets, `(rows,)` or `(rows, 1)`.
        names: A name for each column of `x`. The default is a data frame's column names, or `x1`, `x2` and so on.
        seconds: The approximate time limit. An exact formula ends the search immediately.
        tolerance: The largest accepted held-out RMSE, as a fraction of the standard deviation of `y`.
        seed: The seed of the random split into training and held-out rows.

    Returns:
        A SymPy expression in symbols with the given `names`.

    Raises:
        NoFormulaError: If no formula is accepted within the time limit.
    """
    start_time = time.monotonic()
    check_number("seconds", seconds, 0)
    check_number("tolerance", tolerance, 0)
    check_int("seed", seed, 0)
    if names is None and hasattr(x, "columns"):
        names = list(x.columns)
    inputs, targets = _convert_samples(x, y)
    symbols = create_symbols(names, inputs.shape[1])
    is_varying = np.ptp(inputs, axis=0) > 0
    row_indices = _shuffle_distinct_rows(inputs, targets, seed)
    if len(row_indices) < MIN_ROWS or not is_varying.any() or np.ptp(targets) == 0:
        raise KanzooError(f"discover needs at least {MIN_ROWS} distinct rows, in which x and y both vary.")
    if is_varying.sum() > MAX_INPUTS:
        raise KanzooError(
            f"discover takes up to {MAX_INPUTS} inputs, not {is_varying.sum()}: select some with input_scores."
        )

    with np.errstate(all="ignore"), warnings.catch_warnings(), threadpool_limits(1):
        warnings.simplefilter("ignore")
        samples = Samples.from_arrays(inputs[:, is_varying], targets)
        samples = samples[row_indices[: MAX_TRAINING_ROWS + MAX_HELD_OUT_ROWS]]
        varying_symbols = [symbols[index] for index in np.flatnonzero(is_varying)]
        result = _run_search(CandidateValidator(samples, varying_symbols, tolerance), start_time, seconds)
    if result.is_accepted:
        return result.candidate.formula
    error = NoFormulaError(
        f"No formula was found in {seconds:g} s. The closest candidate has a held-out RMSE of "
        f"{result.held_out_error:.2g} times the standard deviation of y, and {result.rejection_reason}. "
        "Try more seconds, more rows or fewer inputs."
    )
    error.closest = result.candidate.formula
    error.error = result.held_out_error
    raise error


def _run_search(validator: CandidateValidator, start_time: float, seconds: float) -> ValidationResult:
    """Search until a nearly exact candidate is accepted or the time limit is reached, and return the best result.

    A nearly exact candidate is validated immediately, if its error is at rounding level or a third of the lowest so
    far. Apart from those, the two candidates with the best scores are validated each time the elapsed time doubles.
    """
    search_samples = validator.training_samples[:_MAX_SEARCH_ROWS]
    best_by_operation_count: dict[int, _ScoredExpression] = {}
    lowest_error = 3 * NEARLY_EXACT_ERROR
    next_validation_time = min(_FIRST_VALIDATION_SECONDS, seconds / 4)
    time_limit = seconds

    def rank_expressions() -> list[_ScoredExpression]:
        return sorted(best_by_operation_count.values(), key=lambda scored: scored.score)

    for error, expression in search_expressions(search_samples, validator.training_samples):
        score = _compute_score(expression, error, len(search_samples))
        operation_count = count_operations(expression)
        best = best_by_operation_count.get(operation_count)
        if score < (np.inf if best is None else best.score):
            best_by_operation_count[operation_count] = _ScoredExpression(score, copy_expression(expression))
        elapsed = time.monotonic() - start_time
        if error < max(lowest_error / 3, 10 * EXACT_ERROR):
            lowest_error = min(lowest_error, error)
            if validator.validate_if_new(expression, score):
                break
        if elapsed > min(next_validation_time, time_limit):
            for scored in rank_expressions()[:2]:
                if validator.validate_if_new(scored.expression, scored.score):
                    # Noise can hide a small systematic error, so the search continues in case a better formula follows.
                    time_limit = min(time_limit, 3 * elapsed)
            if elapsed > time_limit:
                break
            next_validation_time = 2 * elapsed
    if not validator.results:
        validator.validate_expression(rank_expressions()[0].expression, should_simplify=False)
    return validator.select_best_result()


def _compute_score(expression: Expression, error: float, row_count: int) -> float:
    """Return half the Bayesian information criterion (lower is better). An operation counts as four parameters."""
    free_parameter_count = sum(term.is_free.sum() for term in list_terms(expression))
    complexity = free_parameter_count / 2 + 2 * count_operations(expression)
    return row_count * np.log(error + EXACT_ERROR) + np.log(row_count) * complexity


def _shuffle_distinct_rows(x: Array, y: Array, seed: int) -> Array:
    """Return row indices in random order, without duplicate rows, which could be both trained on and held out."""
    row_indices = np.random.default_rng(seed).permutation(len(x))[:_MAX_SHUFFLED_ROWS]
    _, first_occurrences = np.unique(np.column_stack([x, y])[row_indices], axis=0, return_index=True)
    return row_indices[np.sort(first_occurrences)]


def _convert_samples(x: ArrayLike | Tensor, y: ArrayLike | Tensor) -> tuple[Array, Array]:
    """Return `x` as `(rows, inputs)` and `y` as `(rows,)`, in float64. Raise an error unless all values are finite."""
    try:
        inputs, targets = _convert_to_array(x), _convert_to_array(y)
    except (TypeError, ValueError) as error:
        raise KanzooError(f"x and y must be arrays of numbers: {error}") from error
    if inputs.ndim == 1:
        inputs = inputs[:, None]
    if targets.ndim == 2 and targets.shape[1] == 1:
        targets = targets[:, 0]
    if inputs.ndim != 2 or targets.shape != inputs.shape[:1]:
        raise KanzooError(
            f"x must have shape (rows, inputs) and y shape (rows,), but they have {inputs.shape} and {targets.shape}."
        )
    is_finite = np.isfinite(inputs).all(1) & np.isfinite(targets)
    if not is_finite.all():
        raise KanzooError(f"Row {is_finite.argmin()} of x or y contains NaN or infinity: remove it.")
    return inputs, targets


def _convert_to_array(values: ArrayLike | Tensor) -> Array:
    return np.asarray(values.detach().cpu() if isinstance(values, Tensor) else values, dtype=float)
