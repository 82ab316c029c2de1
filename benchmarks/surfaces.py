"""Compares `KANBivariate` with univariate KANs of the same parameter count, on functions of two variables."""

import math
from collections.abc import Callable, Iterator

import torch
from torch import Tensor, nn

import kanzoo
from benchmarks.timing import Row

TARGETS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "sin(4xy + 2y) cos(3x - 2y^2) / (1 + x^2 + y^2)": lambda x, y: (
        torch.sin(4 * x * y + 2 * y) * torch.cos(3 * x - 2 * y * y) / (1 + x * x + y * y)
    ),
    "exp(sin(pi x) + y^2)": lambda x, y: torch.exp(torch.sin(math.pi * x) + y * y),
}
# 228 parameters for `KANBivariate`, and 226 to 238 for the others.
MODELS: dict[str, Callable[[], nn.Module]] = {
    "KANBivariate, grid 12": lambda: kanzoo.KANBivariate(2, 1, grid_size=12, grid_range=(-1, 1)),
    "KAN [2, 5, 1], grid 11": lambda: kanzoo.KAN([2, 5, 1], grid_size=11, grid_range=(-2, 2)),
    "KAN [2, 9, 1], grid 4": lambda: kanzoo.KAN([2, 9, 1], grid_size=4, grid_range=(-2, 2)),
    "KAN [2, 4, 3, 1], grid 6": lambda: kanzoo.KAN([2, 4, 3, 1], grid_size=6, grid_range=(-2, 2)),
}


def fit_and_compute_rmse(model: nn.Module, target: Callable[[Tensor, Tensor], Tensor], iterations: int) -> float:
    """Fit `model` to `target` on 2,000 points of [-1, 1]^2 with L-BFGS, and return the RMSE on 2,000 test points."""
    train, test = torch.empty(2, 2000, 2, dtype=torch.float64).uniform_(-1, 1)
    model.double()
    optimizer = torch.optim.LBFGS(
        model.parameters(), max_iter=iterations, line_search_fn="strong_wolfe", tolerance_grad=0, tolerance_change=0
    )

    def compute_loss(points: Tensor) -> Tensor:
        return (model(points)[:, 0] - target(*points.T)).square().mean()

    def evaluate_with_gradients() -> Tensor:
        optimizer.zero_grad()
        loss = compute_loss(train)
        loss.backward()
        return loss

    optimizer.step(evaluate_with_gradients)
    return compute_loss(test).sqrt().item()


def compare_bivariate_fits(quick: bool) -> Iterator[Row]:
    """Measure the test RMSE after 1,000 L-BFGS iterations, as the minimum over three seeds."""
    for name, create_model in MODELS.items():
        row: Row = {"model": name, "parameters": sum(parameter.numel() for parameter in create_model().parameters())}
        for formula, target in TARGETS.items():
            errors = []
            for seed in range(1 if quick else 3):
                torch.manual_seed(seed)
                errors.append(fit_and_compute_rmse(create_model(), target, 5 if quick else 1000))
            row[f"best RMSE, {formula}"] = f"{min(errors):.1e}"
        yield row
