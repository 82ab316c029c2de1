"""Fits `c * f(a * x + b) + d` to a batch of sampled edge functions, for each named function `f`.

`c` and `d` are a linear fit for given `a` and `b`, so only `a` and `b` are searched (variable projection).
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from kanzoo.errors import check_choice
from kanzoo.layers.symbolic import NAMED_FUNCTIONS

# The functions that are tried by default. The others in `NAMED_FUNCTIONS` are rarer or equivalent to these.
FUNCTION_COMPLEXITIES = {
    "0": 0,
    "x": 1,
    "x^2": 2,
    "exp": 2,
    "sin": 3,
    "log": 2,
    "sqrt": 2,
    "1/x": 2,
    "x^3": 3,
    "1/x^2": 3,
    "1/sqrt(x)": 3,
    "tanh": 3,
    "gaussian": 3,
    "abs": 3,
    "x^4": 4,
    "tan": 4,
    "arctan": 4,
    "arcsin": 4,
}
_DEFAULT_COMPLEXITY = 5
# To rank above a simpler function, the error must be smaller by this factor for each unit of complexity.
_COMPLEXITY_PENALTY = 2.0
_MAX_POINTS = 64
# The residual at a point outside the function's domain.
_NON_FINITE_RESIDUAL = 9.0
# The grid search evaluates this many edges at a time, and keeps this many starting points for each.
_GRID_BATCH_SIZE = 64
_START_COUNT = 3
_STEP_COUNT = 25
_FINITE_DIFFERENCE_STEP = 1e-7


class Suggestion(NamedTuple):
    """A fit of `c * f(a * x + b) + d` to an edge function.

    Attributes:
        name: The name of `f`.
        error: The RMSE, divided by the standard deviation of the edge function.
        affine: `(a, b, c, d)`.
    """

    name: str
    error: float
    affine: tuple[float, ...]


@torch.no_grad()
def fit_named_functions(x: Tensor, y: Tensor, names: Sequence[str] | None = None) -> list[list[Suggestion]]:
    """Return a suggestion for each name, best first, for each column of `x` and `y`, which are `(rows, edges)`."""
    for name in names or ():
        check_choice("symbolic function", name, NAMED_FUNCTIONS)
    # Keep evenly spaced quantiles of each edge's inputs, as (edges, points).
    x, order = x.double().sort(dim=0)
    row_indices = torch.linspace(0, len(x) - 1, min(_MAX_POINTS, len(x)), device=x.device).round().long()
    x = x[row_indices].T
    y = y.double().gather(0, order)[row_indices].T

    # Map the inputs to [-1, 1], and standardize the outputs.
    x_center = (x[:, :1] + x[:, -1:]) / 2
    x_radius = ((x[:, -1:] - x[:, :1]) / 2).clamp(min=1e-12)
    y_mean = y.mean(1, keepdim=True)
    y_std = y.std(1, keepdim=True, correction=0)
    inputs = (x - x_center) / x_radius
    targets = (y - y_mean) / y_std.clamp(min=1e-150)
    is_varying = y_std[:, 0] > 1e-12 * y_mean[:, 0].abs()

    suggestions_by_edge: list[list[Suggestion]] = [[] for _ in x]
    for name in names or FUNCTION_COMPLEXITIES:
        a, b = _fit_input_affine(name, inputs, targets)
        residuals, c, d = _fit_output_affine(name, a, b, inputs, targets)
        affines = torch.cat([a / x_radius, b - a * x_center / x_radius, c * y_std, d * y_std + y_mean], dim=1)
        # Every function fits a constant edge exactly.
        errors = residuals.square().mean(1).sqrt() * is_varying
        for suggestions, error, affine in zip(suggestions_by_edge, errors.tolist(), affines.tolist(), strict=True):
            suggestions.append(Suggestion(name, error, tuple(affine)))
    return [sorted(suggestions, key=_compute_penalized_error) for suggestions in suggestions_by_edge]


def _compute_penalized_error(suggestion: Suggestion) -> float:
    complexity = FUNCTION_COMPLEXITIES.get(suggestion.name, _DEFAULT_COMPLEXITY)
    return (suggestion.error + 1e-6) * _COMPLEXITY_PENALTY**complexity


def _fit_output_affine(
    name: str, a: Tensor, b: Tensor, inputs: Tensor, targets: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the residuals, `c` and `d` of the least-squares fit to `targets`, which have a mean of zero."""
    values = NAMED_FUNCTIONS[name](a * inputs + b)
    mean = values.mean(-1, keepdim=True)
    centered = values - mean
    c = (centered * targets).sum(-1, keepdim=True) / centered.square().sum(-1, keepdim=True).clamp(min=1e-300)
    residuals = (c * centered - targets).nan_to_num(_NON_FINITE_RESIDUAL, _NON_FINITE_RESIDUAL, _NON_FINITE_RESIDUAL)
    return residuals, c, -c * mean


def _fit_input_affine(name: str, inputs: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """Return `a` and `b`, each `(edges, 1)`, for `inputs` in [-1, 1]."""
    if name in ("0", "x"):
        return torch.ones_like(inputs[:, :1]), torch.zeros_like(inputs[:, :1])
    # The new dimension broadcasts over values of (a, b).
    inputs, targets = inputs[:, None], targets[:, None]
    starts = _search_grid(name, inputs, targets)
    solutions, squared_errors = _run_levenberg_marquardt(name, starts, inputs, targets)
    best = solutions[torch.arange(len(solutions)), squared_errors.argmin(1)]
    return best[:, :1], best[:, 1:]


def _compute_residuals(name: str, parameters: Tensor, inputs: Tensor, targets: Tensor) -> Tensor:
    """Return the residuals for each `(a, b)` in the last dimension of `parameters`."""
    residuals, _, _ = _fit_output_affine(name, parameters[..., :1], parameters[..., 1:], inputs, targets)
    return residuals


def _search_grid(name: str, inputs: Tensor, targets: Tensor) -> Tensor:
    """Return the best values of `(a, b)` on a coarse grid, as `(edges, _START_COUNT, 2)`."""
    scales = torch.arange(0.5, 20, 0.5) if name in ("sin", "cos") else torch.logspace(-1, 1, 9)
    main_grid = torch.cartesian_prod(torch.cat([scales, -scales]), torch.linspace(-3, 3, 13))
    # For functions that need a positive argument, these put the pole or root just outside the range of the inputs.
    boundary_grid = torch.cartesian_prod(torch.tensor([-1.0, 1.0]), 1 + torch.logspace(-3, 1, 9))
    grid = torch.cat([main_grid, boundary_grid]).to(inputs)
    batches = zip(inputs.split(_GRID_BATCH_SIZE), targets.split(_GRID_BATCH_SIZE), strict=True)
    squared_errors = torch.cat([_compute_residuals(name, grid, *batch).square().sum(2) for batch in batches])
    return grid[squared_errors.topk(_START_COUNT, largest=False).indices]


def _run_levenberg_marquardt(name: str, parameters: Tensor, inputs: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """Refine each `(a, b)` in `parameters` independently. Return the results and their sums of squared residuals."""
    identity = torch.eye(2).to(inputs)
    offsets = _FINITE_DIFFERENCE_STEP * identity
    damping = torch.full_like(parameters[..., :1], 1e-3)
    residuals = _compute_residuals(name, parameters, inputs, targets)
    for _ in range(_STEP_COUNT):
        differences = [_compute_residuals(name, parameters + offset, inputs, targets) - residuals for offset in offsets]
        jacobian = torch.stack(differences, dim=-1) / _FINITE_DIFFERENCE_STEP
        normal_matrix = jacobian.mT @ jacobian + damping[..., None] * identity
        step = torch.linalg.solve_ex(normal_matrix, jacobian.mT @ residuals[..., None]).result[..., 0]
        trial_parameters = parameters - step
        trial_residuals = _compute_residuals(name, trial_parameters, inputs, targets)
        is_improved = trial_residuals.square().sum(2, keepdim=True) < residuals.square().sum(2, keepdim=True)
        parameters = trial_parameters.where(is_improved, parameters)
        residuals = trial_residuals.where(is_improved, residuals)
        damping = damping * torch.where(is_improved, 0.2, 8)
    return parameters, residuals.square().sum(2)
