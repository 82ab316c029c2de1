import math

import pytest
import torch
from science_helpers import compute_target, sample_points

import kanzoo
from kanzoo import science


def compute_rmse(actual, expected):
    return (actual - expected).square().mean().sqrt().item()


@pytest.mark.slow
def test_fit_with_grid_refinement_reaches_seven_digits_and_reloads(tmp_path):
    model = kanzoo.KAN([2, 1, 1])
    x, test_x = sample_points(1000), sample_points(1000)
    result = science.fit(model, x, compute_target(x), grids=[5, 20, 50, 150])
    model.save_pretrained(tmp_path)
    assert compute_rmse(kanzoo.from_pretrained(tmp_path)(test_x), compute_target(test_x)) < 1e-7
    assert result.rmse == pytest.approx(compute_rmse(model(x), compute_target(x)))


@pytest.mark.parametrize(("method", "steps", "max_rmse"), [("lm", 30, 0.01), ("lbfgs", 8, 0.03), ("adam", 400, 0.1)])
def test_fit_converges_with_each_method(method, steps, max_rmse):
    x = sample_points(200)
    result = science.fit(kanzoo.KAN([2, 2, 1], grid_size=6), x, compute_target(x), method=method, steps=steps)
    assert result.rmse < max_rmse


@pytest.mark.parametrize("basis", [*kanzoo.list_bases(), "wavkan"])
def test_fit_converges_with_each_basis(basis):
    x = sample_points(200)
    y = compute_target(x)
    assert science.fit(kanzoo.KAN([2, 4, 1], basis=basis), x, y, steps=25).rmse < 0.12 * y.std()


def test_fit_accepts_unscaled_numpy_arrays():
    x = sample_points(300)
    y = compute_target(x)[:, 0]
    result = science.fit(kanzoo.KAN([2, 2, 1]), (500 * x + 2000).numpy(), 1e6 * y.numpy(), grids=[8])
    assert result.rmse < 1e6 * 0.005


def test_fit_restores_grid_with_lowest_validation_error():
    model = kanzoo.KAN([1, 1])
    x, validation_x = sample_points(60, 1), sample_points(300, 1)
    y = torch.sin(3 * x) + 0.2 * torch.randn_like(x)
    validation_y = torch.sin(3 * validation_x)
    result = science.fit(model, x, y, grids=[3, 30], validation=(validation_x, validation_y))
    assert result.grid_size == model.config.layers[0]["options"]["grid_size"] == 3
    assert compute_rmse(model(validation_x), validation_y) == pytest.approx(result.validation_rmse)


@pytest.mark.parametrize(
    ("x", "y", "message"),
    [
        (torch.ones(5, 2), torch.ones(4), "same number of rows"),
        (torch.ones(5, 3), torch.ones(5), "takes 2 features"),
        (torch.ones(5, 2), torch.ones(5, 2), "1 output"),
        (torch.ones(5, 2), torch.tensor([1, 1, 1, math.nan, 1]), "Row 3 of y"),
        ([["a", "b"]], [1], "array of numbers"),
    ],
)
def test_fit_rejects_invalid_data(x, y, message):
    with pytest.raises(kanzoo.KanzooError, match=message):
        science.fit(kanzoo.KAN([2, 1]), x, y)
