import pytest
import torch
from helpers import compute_relative_error
from science_helpers import sample_points

import kanzoo
from kanzoo import science
from kanzoo.science.levenberg_marquardt import flatten_tensors
from kanzoo.science.objective import DataObjective


@pytest.mark.parametrize("class_count", [0, 2, 3], ids=["regression", "binary", "multiclass"])
def test_normal_equations_are_exact_for_linear_model(class_count):
    layer = kanzoo.KANLinear(2, class_count if class_count > 2 else 1, dtype=torch.float64)
    x = sample_points(40)
    y = torch.randint(class_count, (40,)) if class_count else sample_points(40, 1)
    objective = DataObjective(layer, x, y, science.Penalty(layer, x, smoothness=0.01))
    loss, gradient, hessian = objective.compute_normal_equations()

    expected_loss = objective.compute_batch_loss(slice(None)) + objective.penalty()
    parameter_gradients = torch.autograd.grad(expected_loss, objective.parameters, create_graph=True)
    expected_gradient = torch.cat([tensor.flatten() for tensor in parameter_gradients])
    hessian_rows = [torch.autograd.grad(entry, objective.parameters, retain_graph=True) for entry in expected_gradient]
    expected_hessian = torch.stack([flatten_tensors(row) for row in hessian_rows])
    assert loss == pytest.approx(expected_loss.item())
    assert compute_relative_error(2 * gradient, expected_gradient) < 1e-10
    assert compute_relative_error(2 * hessian, expected_hessian) < 1e-10
