import pytest
import torch

from kanzoo.science import pde
from kanzoo.science.pde.collocation import Collocation


class PerturbedSolution(torch.nn.Module):
    """The exact solution of `problem`, plus a smooth perturbation whose `amplitude` starts at zero."""

    def __init__(self, problem):
        super().__init__()
        self.problem = problem
        self.amplitude = torch.nn.Parameter(torch.zeros((), dtype=torch.float64))
        self.unknowns = torch.tensor([0.15], dtype=torch.float64) if problem.unknowns else None

    def compute_exact_fields(self, points):
        return torch.stack(self.problem.evaluate_at_points(self.problem.solution, points), 1)

    def forward(self, points):
        return self.compute_exact_fields(points) + self.amplitude * points * points.flip(1).cos()


@pytest.mark.parametrize("name", ["poisson", "heat", "burgers", "inverse"])
def test_exact_solution_has_zero_loss(name):
    problem = pde.EXAMPLES[name]
    model = PerturbedSolution(problem)
    model.forward = model.compute_exact_fields
    assert Collocation(problem, model, problem.create_loss_terms(200, 0)).compute_loss() < 1e-12


def test_plate_solution_minimizes_energy():
    problem = pde.EXAMPLES["plate"]
    model = PerturbedSolution(problem)
    objective = Collocation(problem, model, problem.create_loss_terms(1 << 15, 0))
    objective.compute_loss(backward=True)
    assert abs(model.amplitude.grad) < 2e-3
    model.zero_grad()
    model.amplitude.data += 0.1
    objective.compute_loss(backward=True)
    assert model.amplitude.grad > 0.1
