from math import pi

import pytest
import torch

from kanzoo.science import pde


def compute_solution(x):
    return torch.sin(pi * x)


def test_solve_converges_in_strong_and_energy_form():
    conditions = [pde.Condition(lambda u: u, weight=1000)]
    strong_problem = pde.Problem(
        {"x": (0, 1)},
        residual=lambda u, x: pde.d(u, x, x) + pi**2 * compute_solution(x),
        conditions=conditions,
        solution=compute_solution,
    )
    energy_problem = pde.Problem(
        {"x": (0, 1)},
        energy=lambda u, x: pde.d(u, x) ** 2 / 2 - pi**2 * compute_solution(x) * u,
        conditions=conditions,
        solution=compute_solution,
    )
    for problem, steps, max_error in ((strong_problem, 30, 1e-5), (energy_problem, 15, 0.02)):
        model = pde.solve(problem, steps, points=256, widths=[])
        assert pde.errors(problem, model)["relative_l2"] < max_error
    assert len(pde.plot_solution(strong_problem, model).axes) == 2


def test_solve_recovers_unknown_coefficient():
    model = pde.solve(pde.EXAMPLES["inverse"], steps=50, points=256, widths=[3])
    assert model.unknown_values()["diffusivity"] == pytest.approx(0.15, rel=5e-3)
