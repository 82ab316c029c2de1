import numpy as np
import pandas as pd
import pytest
import sympy
import torch

import kanzoo
from kanzoo import science

a, b, c = sympy.symbols("a b c")


def create_samples(formula, low, high, row_count=500):
    x = np.random.default_rng(0).uniform(low, high, (row_count, 3))
    return x, sympy.lambdify((a, b, c), formula)(*x.T)


@pytest.mark.parametrize(
    ("expected", "low"),
    [
        (sympy.exp(sympy.sin(sympy.pi * a) + b**2), -1),
        (a * b**2 / (4 * sympy.pi * c), 0.5),
        (-a * sympy.log(1 + b / c), 0.5),
        (a**3 - 2 * a * b + c / 3, -2),
        (a * (b - c) / (b + c), 0.5),
        (a * sympy.exp(-b) * sympy.cos(c), 0.2),
    ],
    ids=str,
)
def test_discover_recovers_formula_from_exact_samples(expected, low):
    x, y = create_samples(expected, low, low + 2.5)
    actual = science.discover(x, y, "abc", seconds=120)
    assert sympy.simplify(actual - expected) == 0


def test_discover_accepts_float32_tensors():
    expected = a * b / c**2
    x, y = create_samples(expected, 1, 3)
    assert science.discover(torch.tensor(x).float(), torch.tensor(y).float()[:, None], "abc", seconds=60) == expected


def test_discover_uses_column_names_of_rounded_data_frame():
    formula = a * b / c**2
    x, y = create_samples(formula, 1, 3)
    names = ["gamma", "price ($)", "__import__('os')"]
    frame = pd.DataFrame(x, columns=names).assign(constant=3).round(6)
    expected = formula.xreplace(dict(zip((a, b, c), map(sympy.Symbol, names), strict=True)))
    assert science.discover(frame, y.round(6), seconds=60) == expected


def test_discover_recovers_formula_from_noisy_samples():
    expected = a * b**2 / c
    x, y = create_samples(expected, 1, 3)
    noise = np.random.default_rng(1).normal(1, 0.01, len(y))
    assert science.discover(x, y * noise, "abc", seconds=3) == expected


@pytest.mark.parametrize(
    "compute_target",
    [
        lambda x: np.random.default_rng(1).normal(size=len(x)),
        lambda x: np.floor(3 * x[:, 0]) + np.maximum(x[:, 1], x[:, 2]),
        lambda x: x[:, 0] * x[:, 1] + 1e-3 * np.abs(x[:, 2] % 0.7 - 0.3),
    ],
    ids=["noise", "step function", "perturbed product"],
)
def test_discover_rejects_approximations(compute_target):
    x, _ = create_samples(a, 1, 3)
    with pytest.raises(science.NoFormulaError, match="No formula was found") as exception_info:
        science.discover(x, compute_target(x), seconds=2)
    assert exception_info.value.closest is not None
    assert exception_info.value.error > 1e-6


@pytest.mark.parametrize(
    ("x", "y", "names", "message"),
    [
        (np.arange(10.0), np.arange(10.0), None, "at least 30"),
        (np.arange(50.0), np.ones(50), None, "both vary"),
        (np.arange(50.0), np.arange(49.0), None, r"y shape \(rows,\)"),
        (np.arange(50.0), np.r_[np.nan, :49], None, "Row 0"),
        (np.eye(50)[:, :2], np.arange(50.0), ["a", "a"], "2 different names"),
        (np.eye(50), np.arange(50.0), None, "up to 12 inputs"),
    ],
)
def test_discover_rejects_invalid_samples(x, y, names, message):
    with pytest.raises(kanzoo.KanzooError, match=message):
        science.discover(x, y, names)
