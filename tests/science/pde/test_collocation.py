import pytest
from helpers import compute_relative_error

from kanzoo.science import pde
from kanzoo.science.levenberg_marquardt import flatten_tensors
from kanzoo.science.pde.collocation import Collocation
from kanzoo.science.pde.solver import create_field


@pytest.mark.parametrize("is_mlp_baseline", [False, True])
def test_normal_equations_match_autograd_gradient(is_mlp_baseline):
    problem = pde.EXAMPLES["inverse"]
    objective = Collocation(
        problem, create_field(problem, is_mlp_baseline, widths=[2]), problem.create_loss_terms(40, 0)
    )
    loss, gradient, _ = objective.compute_normal_equations()
    assert loss == pytest.approx(objective.compute_loss(backward=True))
    expected_gradient = flatten_tensors(parameter.grad for parameter in objective.parameters)
    assert compute_relative_error(2 * gradient, expected_gradient) < 1e-10
