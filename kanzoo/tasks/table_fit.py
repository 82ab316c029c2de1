"""Fits a KAN and its baselines to a table, and searches for a formula that is about as accurate as the KAN."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import pandas as pd
import sympy
from sklearn.exceptions import ConvergenceWarning

from kanzoo import science
from kanzoo.errors import KanzooError
from kanzoo.science.estimators.baselines import create_baselines
from kanzoo.science.estimators.sklearn_api import KANClassifier, KANRegressor
from kanzoo.science.symbolic_regression.discovery import MAX_INPUTS
from kanzoo.tasks.tables import TableExamples

KANEstimator = KANClassifier | KANRegressor

# The formula search runs only if the KAN's held-out R^2 is at least this value.
_MIN_R2_FOR_SEARCH = 0.98
# A formula is reported only if its held-out RMSE is at most this multiple of the KAN's.
_MAX_FORMULA_RMSE_RATIO = 1.1
# An input of the formula must be present in more than this fraction of the training rows.
_MIN_PRESENT_FRACTION = 0.5
_SEARCH_TOLERANCE = 0.15


@dataclass
class TableFitResult:
    """The fitted models.

    Args:
        kan: The fitted estimator.
        predictions: The held-out predictions of "KAN", of each baseline, and of "formula" if there is one.
        formula: The target as an expression in the column names, or `None`.
    """

    kan: KANEstimator
    predictions: dict[str, np.ndarray]
    formula: sympy.Expr | None = None


def fit_table_models(
    kan: KANEstimator,
    training: TableExamples,
    held_out: TableExamples,
    formula_seconds: float,
    set_status: Callable[[str], object],
) -> TableFitResult:
    """Fit `kan` and the baselines, then search for a formula.

    Args:
        kan: The estimator, which is fitted in place.
        training: The examples to fit.
        held_out: The examples to predict.
        formula_seconds: The time limit of the formula search. 0 disables it.
        set_status: Called with a description as each stage starts.
    """
    result = TableFitResult(kan, {})
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ConvergenceWarning)
        for name, model in {"KAN": kan, **create_baselines(training.is_classification, training.target)}.items():
            set_status(f"Fitting: {name}")
            result.predictions[name] = model.fit(training.features, training.target).predict(held_out.features)
        if not training.is_classification and formula_seconds > 0:
            set_status("Searching for a formula")
            _add_formula(result, training, held_out, formula_seconds)
    return result


def _add_formula(result: TableFitResult, training: TableExamples, held_out: TableExamples, seconds: float) -> None:
    """Search for a formula, and add it and its predictions to `result` if it is accurate enough."""
    kan_metrics = held_out.compute_metrics(result.predictions["KAN"])
    if kan_metrics["r2"] < _MIN_R2_FOR_SEARCH:
        return
    input_names = _select_formula_inputs(result.kan, training.features)
    training_inputs = training.features[input_names].dropna()
    try:
        formula = science.discover(
            training_inputs, training.target[training_inputs.index], seconds=seconds, tolerance=_SEARCH_TOLERANCE
        )
    except KanzooError:
        return
    # Rows with a missing input keep the KAN's prediction.
    held_out_inputs = held_out.features[input_names].dropna()
    predictions = result.predictions["KAN"].copy()
    predictions[held_out.features.index.isin(held_out_inputs.index)] = _evaluate_formula(formula, held_out_inputs)
    if held_out.compute_metrics(predictions)["rmse"] <= _MAX_FORMULA_RMSE_RATIO * kan_metrics["rmse"]:
        result.formula = formula
        result.predictions["formula"] = predictions


def _select_formula_inputs(kan: KANEstimator, features: pd.DataFrame) -> list[str]:
    """Return the `MAX_INPUTS` numeric columns with the largest effects, except mostly missing ones, in table order."""
    effect_sizes = [effects.std() for _, effects in kan.predictor_.compute_effects(features)]
    numeric_names = features.select_dtypes("number").columns
    ranking = sorted(zip(effect_sizes, features.columns, strict=True), reverse=True)
    top_names = [name for _, name in ranking if name in numeric_names][:MAX_INPUTS]
    return [
        name for name in numeric_names if name in top_names and features[name].notna().mean() > _MIN_PRESENT_FRACTION
    ]


def _evaluate_formula(formula: sympy.Expr, inputs: pd.DataFrame) -> np.ndarray:
    # Column names need not be valid Python identifiers, so `lambdify` gets dummy symbols.
    dummies = {sympy.Symbol(name): sympy.Dummy() for name in inputs.columns}
    with np.errstate(all="ignore"):
        return sympy.lambdify(list(dummies.values()), formula.xreplace(dummies))(*inputs.to_numpy(float).T)
