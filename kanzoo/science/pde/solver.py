"""Solves a `Problem` without the training loop, and evaluates and plots the solution."""

from collections.abc import Sequence
from typing import Any

import torch
from matplotlib.colors import CenteredNorm
from matplotlib.figure import Figure
from rich.console import Console
from rich.progress import track
from torch import Tensor

from kanzoo.errors import check_int
from kanzoo.models.field import KANField, KANFieldConfig
from kanzoo.science.levenberg_marquardt import LBFGS, LevenbergMarquardt
from kanzoo.science.pde.collocation import Collocation
from kanzoo.science.pde.problem import Problem

_VALIDATION_POINT_COUNT = 4096
_VALIDATION_SEED = 2**31 - 1
_PLOT_RESOLUTION = 160


def create_field(
    problem: Problem,
    twin: bool = False,
    *,
    widths: Sequence[int] = (8,),
    basis: str = "bspline",
    basis_options: dict[str, Any] | None = None,
    activation: str = "tanh",
) -> KANField:
    """Return an untrained float64 model for `problem`. The arguments are those of `solve`."""
    config = KANFieldConfig(
        coordinates=list(problem.domain),
        ranges=[[float(bound) for bound in bounds] for bounds in problem.domain.values()],
        field_names=list(problem.fields),
        unknown_names=list(problem.unknowns),
        widths=list(widths),
        basis=basis,
        basis_options=basis_options,
        activation=activation,
    )
    model = KANField(config.twin() if twin else config).double()
    if model.unknowns is not None and not model.unknowns.is_meta:
        model.unknowns.detach().copy_(torch.tensor(list(problem.unknowns.values()), dtype=torch.float64))
    return model


def solve(
    problem: Problem,
    steps: int = 150,
    points: int = 1024,
    seed: int = 0,
    *,
    widths: Sequence[int] = (8,),
    basis: str = "bspline",
    basis_options: dict[str, Any] | None = None,
    twin: bool = False,
    activation: str = "tanh",
) -> KANField:
    """Train a physics-informed KAN, by Levenberg-Marquardt for a `residual` and by L-BFGS for an `energy`.

    Args:
        problem: The differential equation.
        steps: The maximum number of optimizer steps. Training stops earlier if a step cannot decrease the loss.
        points: The number of interior collocation points. A condition on faces or on a curve gets a quarter as many.
        seed: The seed of the initial weights and the collocation points. The global random state is not changed.
        widths: The width of each hidden layer.
        basis: The basis of every KAN layer.
        basis_options: The options of that basis. For splines the defaults are `degree=5` and `grid_size=10`.
        twin: Whether to train the MLP baseline instead, which has one more hidden layer and about as many parameters.
        activation: The activation function of the MLP baseline: `"tanh"` or `"gelu"`.

    Returns:
        A float64 model that maps `(..., coordinates)`, in the units of `problem.domain`, to `(..., fields)`.
    """
    check_int("steps", steps)
    check_int("points", points)
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(seed)
        model = create_field(
            problem, twin, widths=widths, basis=basis, basis_options=basis_options, activation=activation
        )
    objective = Collocation(problem, model, problem.create_loss_terms(points, seed))
    objective.check_initial_loss()
    optimizer_class = LevenbergMarquardt if problem.energy is None else LBFGS
    optimizer = optimizer_class(objective.parameters)
    console = Console(stderr=True)
    for _ in track(range(steps), "Solving", console=console, transient=True, disable=not console.is_terminal):
        optimizer.step(objective)
        if optimizer.stalled:
            break
    return model


def errors(problem: Problem, model: KANField) -> dict[str, float]:
    """Evaluate a solution on 4,096 validation points, which are sampled independently of the training points.

    Args:
        problem: The differential equation.
        model: A model for `problem`, such as the result of `solve`.

    Returns:
        A dict with `"loss"`, with `"mse"` and `"relative_l2"` against `problem.solution` if there is one, and with
        the fitted value of each unknown under its name.
    """
    terms = problem.create_loss_terms(_VALIDATION_POINT_COUNT, _VALIDATION_SEED)
    metrics = {"loss": Collocation(problem, model, terms).compute_loss()}
    if problem.solution is not None:
        interior_points = terms[0].points
        exact_fields = _compute_exact_fields(problem, interior_points)
        field_errors = _predict_fields(model, interior_points) - exact_fields
        metrics["mse"] = field_errors.square().mean().item()
        metrics["relative_l2"] = (field_errors.norm() / exact_fields.norm()).item()
    return metrics | model.unknown_values()


def plot_solution(problem: Problem, model: KANField) -> Figure:
    """Plot each field over the first two coordinates, with any other coordinate at the midpoint of its range.

    A second panel shows the error against `problem.solution` or, if there is none, the value of `problem.residual`.

    Args:
        problem: The differential equation.
        model: A model for `problem`, such as the result of `solve`.

    Returns:
        The matplotlib figure, with one row of panels per field.
    """
    coordinate_names = list(problem.domain)
    ranges = torch.tensor(list(problem.domain.values()), dtype=torch.float64)
    grid_axes = [torch.linspace(low, high, _PLOT_RESOLUTION, dtype=torch.float64) for low, high in ranges[:2].tolist()]
    grid = torch.cartesian_prod(*grid_axes).view(-1, len(grid_axes))
    points = torch.cat([grid, ranges[2:].mean(1).expand(len(grid), -1)], dim=1)
    is_inside = problem.contains_points(points)
    grid_coordinates = [axis.numpy() for axis in grid_axes]

    panel_rows = _compute_panel_values(problem, model, points)
    row_count, column_count = len(panel_rows), len(panel_rows[0])
    figure = Figure(figsize=(4.6 * column_count, 3.6 * row_count), layout="constrained")
    all_axes = figure.subplots(row_count, column_count, squeeze=False)
    for row_index, panel_row in enumerate(panel_rows):
        for column_index, (title, values) in enumerate(panel_row):
            axes = all_axes[row_index, column_index]
            masked_values = values.where(is_inside, torch.nan).numpy()
            if len(coordinate_names) == 1:
                axes.plot(grid_coordinates[0], masked_values)
            else:
                # Errors and residuals are signed, so their color map is centered at zero.
                color_options = {"cmap": "viridis"} if column_index == 0 else {"cmap": "RdBu_r", "norm": CenteredNorm()}
                image = masked_values.reshape(_PLOT_RESOLUTION, -1).T
                figure.colorbar(axes.pcolormesh(*grid_coordinates, image, **color_options))
                axes.set_ylabel(coordinate_names[1], parse_math=False)
            axes.set_xlabel(coordinate_names[0], parse_math=False)
            axes.set_title(title, parse_math=False)
    return figure


def _compute_panel_values(problem: Problem, model: KANField, points: Tensor) -> list[list[tuple[str, Tensor]]]:
    """Return, for each field, the title and the `(points,)` values of each of its panels."""
    fields = _predict_fields(model, points)
    panel_rows = [[(name, values)] for name, values in zip(problem.fields, fields.T, strict=True)]
    if problem.solution is not None:
        field_errors = fields - _compute_exact_fields(problem, points)
        for panel_row, name, error in zip(panel_rows, problem.fields, field_errors.T, strict=True):
            panel_row.append((f"error in {name}", error))
    elif problem.residual is not None:
        residuals = Collocation(problem, model, []).compute_residuals(points)
        for index, panel_row in enumerate(panel_rows):
            panel_row.append(("residual", residuals[index % len(residuals)]))
    return panel_rows


@torch.no_grad()
def _predict_fields(model: KANField, points: Tensor) -> Tensor:
    return model(points.to(model.device)).cpu()


@torch.no_grad()
def _compute_exact_fields(problem: Problem, points: Tensor) -> Tensor:
    assert problem.solution is not None
    return torch.stack(problem.evaluate_at_points(problem.solution, points), dim=1)
