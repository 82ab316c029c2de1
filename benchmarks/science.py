"""Benchmarks function fitting, formula recovery and tabular regression. Data is read from `$KANZOO_TEST_DATA/data`."""

import csv
import math
import os
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd
import sympy
import torch
from sklearn.ensemble import HistGradientBoostingRegressor
from sklearn.model_selection import KFold, cross_validate

import kanzoo
from benchmarks.laws import FORMULAS
from benchmarks.timing import Row
from kanzoo import science
from kanzoo.science.estimators.baselines import create_baselines

Ranges = dict[str, tuple[float, float]]


def time_fitting(quick: bool) -> Iterator[Row]:
    """Fit exp(sin(pi x) + y^2) on 1,000 points with a [2, 1, 1] KAN, and time the search for the exact formula."""
    for seed in range(1 if quick else 10):
        torch.manual_seed(seed)
        train, test = torch.empty(2, 1000, 2, dtype=torch.float64).uniform_(-1, 1)
        y, expected = (torch.exp(torch.sin(math.pi * x[:, :1]) + x[:, 1:] ** 2) for x in (train, test))
        start_time = time.perf_counter()
        model = kanzoo.KAN([2, 1, 1])
        science.fit(model, train, y, grids=[5] if quick else [5, 20, 50, 150])
        fit_end_time = time.perf_counter()
        formula = science.discover(train, y, ["x", "y"])
        yield {
            "seed": seed,
            "test RMSE": f"{(model(test) - expected).square().mean().sqrt():.1e}",
            "fit, s": f"{fit_end_time - start_time:.2f}",
            "discover, s": f"{time.perf_counter() - fit_end_time:.2f}",
            "formula": str(formula),
        }


def recover_formula(formula: str, ranges: Ranges, seconds: float = 22, noise: float = 0.0) -> Row:
    """Search for `formula` on 1,000 points, and validate the result on new points from ranges 1.5 times as wide.

    Args:
        formula: The expression that generates the targets.
        ranges: The lower and upper bound of each input.
        seconds: The time limit of the search.
        noise: The standard deviation of the targets' relative noise.
    """
    symbols = {name: sympy.Symbol(name) for name in ranges}
    variables = list(symbols.values())
    true_function = sympy.lambdify(variables, sympy.sympify(formula, {**symbols, "arcsin": sympy.asin}))
    low, high = np.array(list(ranges.values()), dtype=float).T
    generator = np.random.default_rng(0)
    x = generator.uniform(low, high, (1000, len(low)))

    start_time = time.perf_counter()
    y = true_function(*x.T) * (1 + noise * generator.normal(size=len(x)))
    try:
        expression = science.discover(x, y, list(ranges), seconds=seconds)
    except science.NoFormulaError:
        return {"law": formula, "result": "none", "seconds": f"{time.perf_counter() - start_time:.1f}"}
    elapsed_seconds = time.perf_counter() - start_time

    margin = (high - low) / 4
    # A positive range stays positive.
    validation_low = np.where(low > 0, np.maximum(low - margin, low / 2), low - margin)
    validation_x = generator.uniform(validation_low, high + margin, x.shape)
    with np.errstate(all="ignore"):
        expected = true_function(*validation_x.T)
        actual = sympy.lambdify(variables, expression)(*validation_x.T)
        is_finite = np.isfinite(expected)
        relative_error = np.linalg.norm((actual - expected)[is_finite]) / np.linalg.norm(expected[is_finite])
    result = "recovered" if relative_error < max(1e-6, 3 * noise) else "wrong"
    return {"law": formula, "result": result, "seconds": f"{elapsed_seconds:.1f}", "found": str(expression)}


def recover_development_formulas(quick: bool) -> Iterator[Row]:
    """Recover the formulas on which the search was developed."""
    cases = list(FORMULAS.items())[: 1 if quick else None]
    yield from _append_total(recover_formula(formula, ranges) for formula, ranges in cases)


def recover_feynman_formulas(quick: bool) -> Iterator[Row]:
    """Recover the Feynman equations (Udrescu and Tegmark), which were not used to develop the search."""
    for path in _find_data_files("feynman/FeynmanEquations.csv"):
        with path.open(encoding="utf-8-sig") as stream:
            rows = list(csv.DictReader(stream))[: 1 if quick else None]
        yield from _append_total(recover_formula(row["Formula"], _parse_ranges(row)) for row in rows)


def compare_regressors(quick: bool) -> Iterator[Row]:
    """Measure five-fold RMSE and seconds per fit on tables without duplicate rows. The target is the last column."""
    estimators = {
        "KANRegressor()": kanzoo.KANRegressor(),
        "KANRegressor(0)": kanzoo.KANRegressor(0),
        "gradient boosting": HistGradientBoostingRegressor(random_state=0),
        **create_baselines(classify=False),
    }
    if quick:
        estimators = {"KANRegressor(0)": estimators["KANRegressor(0)"]}
    for path in _find_data_files("tabular/*.csv")[: 1 if quick else None]:
        table = pd.read_csv(path).drop_duplicates()
        row: Row = {"table": path.stem}
        for name, estimator in estimators.items():
            folds = KFold(5, shuffle=True, random_state=0)
            scores = cross_validate(
                estimator, table.iloc[:, :-1], table.iloc[:, -1], cv=folds, scoring="neg_root_mean_squared_error"
            )
            row[name] = f"{-scores['test_score'].mean():.3g} ({scores['fit_time'].mean():.1f} s)"
        yield row


def _parse_ranges(row: dict[str, str]) -> Ranges:
    indices = range(1, int(row["# variables"]) + 1)
    return {row[f"v{index}_name"]: (float(row[f"v{index}_low"]), float(row[f"v{index}_high"])) for index in indices}


def _append_total(rows: Iterator[Row]) -> Iterator[Row]:
    """Yield `rows`, then a row with the count of each result and the longest time."""
    results = list(rows)
    yield from results
    counts = (f"{sum(row['result'] == kind for row in results)} {kind}" for kind in ("recovered", "wrong", "none"))
    yield {"law": "all", "result": ", ".join(counts), "seconds": max(float(str(row["seconds"])) for row in results)}


def _find_data_files(pattern: str) -> list[Path]:
    return sorted(Path(os.environ.get("KANZOO_TEST_DATA", ".")).glob(f"data/{pattern}"))
