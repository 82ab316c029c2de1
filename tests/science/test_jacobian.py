import pytest
import torch
from helpers import compute_relative_error, perturb_parameters
from science_helpers import sample_points
from torch import nn

import kanzoo
from kanzoo import science
from kanzoo.science.jacobian import RowJacobian, find_free_indices
from kanzoo.science.levenberg_marquardt import flatten_tensors


def create_symbolic_stack():
    model = kanzoo.KAN([3, (1, 1), 2]).double()
    science.fix_edge(model, sample_points(50, 3), (0, 1, 0), "sin")
    return model


MODEL_FACTORIES = {
    "multiplication node and symbolic edge": create_symbolic_stack,
    "wavkan": lambda: kanzoo.KAN([3, 2, 2], basis="wavkan"),
    "mixed": lambda: nn.Sequential(nn.Linear(3, 4), nn.LayerNorm(4), kanzoo.KANActivation(4), kanzoo.KANLinear(4, 2)),
}


@pytest.mark.parametrize("name", MODEL_FACTORIES)
def test_row_jacobian_matches_autograd(name):
    model = perturb_parameters(MODEL_FACTORIES[name]()).double()
    x = sample_points(5, 3)
    grad_output = sample_points(5)
    row_losses = (model(x) * grad_output).sum(1)
    expected = torch.stack(
        [flatten_tensors(torch.autograd.grad(loss, model.parameters(), retain_graph=True)) for loss in row_losses]
    )
    actual = RowJacobian(model, x).compute_vjp(grad_output)
    free_indices = find_free_indices(model)
    assert compute_relative_error(actual[:, free_indices], expected[:, free_indices]) < 1e-12
