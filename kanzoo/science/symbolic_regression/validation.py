"""Decides whether a candidate is the formula that generated the samples, or only an approximation."""

from dataclasses import dataclass

import numpy as np
import sympy
from sklearn.ensemble import ExtraTreesRegressor

from kanzoo.science.symbolic_regression.constant_fit import EXACT_ERROR, Samples, compute_rms
from kanzoo.science.symbolic_regression.expression import Array, Expression, copy_expression, count_operations
from kanzoo.science.symbolic_regression.simplification import Candidate, create_candidate

MAX_TRAINING_ROWS, MAX_HELD_OUT_ROWS = 750, 1000
# The error of the true formula on values that were saved with six digits.
NEARLY_EXACT_ERROR = 1e-5
_MAX_HELD_OUT_ERROR_RATIO = 3


@dataclass
class ValidationResult:
    """A candidate, its held-out RMSE over the standard deviation of `y`, and the reason if it was rejected."""

    candidate: Candidate
    held_out_error: float
    rejection_reason: str | None

    @property
    def is_accepted(self) -> bool:
        return self.rejection_reason is None


class CandidateValidator:
    """Splits samples into training and held-out rows, validates expressions on them, and keeps the results.

    Args:
        samples: Distinct rows in random order.
        symbols: A symbol for each input.
        tolerance: The largest accepted held-out RMSE, over the standard deviation of `y`.
    """

    def __init__(self, samples: Samples, symbols: list[sympy.Symbol], tolerance: float) -> None:
        training_row_count = min(MAX_TRAINING_ROWS, len(samples) * 3 // 4)
        self.samples = samples
        self.training_samples = samples[:training_row_count]
        self.held_out_samples = samples[training_row_count:]
        self.symbols = symbols
        self.tolerance = tolerance
        self.results: list[ValidationResult] = []
        self._seen_keys: set[tuple[int, float]] = set()

    def validate_if_new(self, expression: Expression, score: float) -> bool:
        """Return whether `expression` is new and accepted. An equal operation count and `score` mark a duplicate."""
        key = (count_operations(expression), round(score, 1))
        if key in self._seen_keys:
            return False
        self._seen_keys.add(key)
        expression = copy_expression(expression)
        self.training_samples.optimize_constants(expression, max_evaluations=20)
        # Testing the residuals first saves the simplification of an approximation.
        if self._has_predictable_residuals(expression):
            return False
        return self.validate_expression(expression).is_accepted

    def validate_expression(self, expression: Expression, should_simplify: bool = True) -> ValidationResult:
        """Fit a copy of `expression` to the training rows, test it, and append the result to `results`."""
        candidate = create_candidate(expression, self.training_samples, self.symbols, should_simplify)
        held_out = self.held_out_samples
        held_out_residual = held_out.compute_error(candidate.expression)
        held_out_error = float(compute_rms(held_out.predictions - held_out.y) / self.samples.y.std())
        reason = None
        if not held_out_error <= self.tolerance:  # Also true for NaN.
            reason = f"that exceeds tolerance={self.tolerance:g}"
        elif held_out_residual > _MAX_HELD_OUT_ERROR_RATIO * candidate.error + 100 * EXACT_ERROR:
            reason = "it fits the training rows far better than the held-out rows"
        elif self._is_too_complex(candidate):
            reason = "it has too many arbitrary constants to be the true formula"
        elif self._has_predictable_residuals(candidate.expression):
            reason = "its residuals are predictable, so it is only an approximation"
        result = ValidationResult(candidate, held_out_error, reason)
        self.results.append(result)
        return result

    def select_best_result(self) -> ValidationResult:
        """Return the result with the shortest description length, among the accepted ones if there are any."""
        return min(
            self.results,
            key=lambda result: (not result.is_accepted, self._compute_description_length(result.candidate)),
        )

    def _compute_description_length(self, candidate: Candidate) -> float:
        row_count = len(self.training_samples)
        return row_count * np.log(candidate.error + EXACT_ERROR) + np.log(row_count) * candidate.complexity

    def _is_too_complex(self, candidate: Candidate) -> bool:
        """Return whether `candidate` is flexible enough to fit by coincidence. Noise makes the limits stricter."""
        row_count = len(self.training_samples)
        operation_count = count_operations(candidate.expression)
        exponent_count = candidate.arbitrary_exponent_count
        coefficient_count = candidate.arbitrary_coefficient_count
        if candidate.error < NEARLY_EXACT_ERROR:
            return (exponent_count > 3 and operation_count > 1) or coefficient_count > min(12, row_count / 3)
        return (
            coefficient_count > 5
            or exponent_count + coefficient_count > row_count / 6
            or (exponent_count > 0 and operation_count > 1)
            or operation_count > 6
            or candidate.uncertainty > 0.1
        )

    def _has_predictable_residuals(self, expression: Expression) -> bool:
        """Return whether a tree ensemble's out-of-bag predictions correlate significantly with the residuals.

        The trees predict the rank of a row's residual from the ranks of its inputs and of its predicted value.
        """
        residuals = self.samples.compute_residuals(expression)
        if compute_rms(residuals) < EXACT_ERROR:
            return False
        residual_ranks = _compute_ranks(residuals)
        features = np.column_stack([_compute_ranks(self.samples.inputs.x), _compute_ranks(self.samples.predictions)])
        trees = ExtraTreesRegressor(n_estimators=40, min_samples_leaf=2, bootstrap=True, oob_score=True, random_state=0)
        predicted_ranks = trees.fit(features, residual_ranks).oob_prediction_
        z_score = np.corrcoef(predicted_ranks, residual_ranks)[0, 1] * np.sqrt(len(residuals))
        max_z_score = 2.5 if len(residuals) < 100 else 4
        return bool(z_score > max_z_score)


def _compute_ranks(values: Array) -> Array:
    """Return each value's rank in its column."""
    return values.argsort(0).argsort(0)
