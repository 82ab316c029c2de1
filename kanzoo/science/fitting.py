"""High-precision least-squares fitting of a small model, with optional grid refinement."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from numpy.typing import ArrayLike
from rich.console import Console
from rich.progress import Progress
from torch import Tensor, nn

from kanzoo.errors import KanzooError, check_choice, check_int
from kanzoo.layers.base import FunctionLayer
from kanzoo.layers.grids import has_spline_basis, plan_adaptation
from kanzoo.layers.linear import KANLinear
from kanzoo.models.kan import KAN
from kanzoo.science.initialization import initialize_linear_edges
from kanzoo.science.jacobian import FORWARD_NUMEL_PER_ROW, iterate_row_slices
from kanzoo.science.layer_types import get_stack_layers
from kanzoo.science.levenberg_marquardt import LBFGS, LevenbergMarquardt
from kanzoo.science.objective import DataObjective, compute_pooled_std
from kanzoo.science.penalties import Penalty
from kanzoo.science.smoothing import smooth_splines
from kanzoo.tools.hooks import to_model_input
from kanzoo.tools.refit import change_grids

DEFAULT_STEPS = {"lm": 100, "lbfgs": 50, "adam": 2000}
# The limits up to which method="auto" selects Levenberg-Marquardt and L-BFGS.
MAX_LM_PARAMETER_COUNT = 3000
_MAX_LBFGS_ROW_COUNT = 50_000

_ADAM_BATCH_SIZE = 512
_ADAM_LEARNING_RATE = 1e-2
_ADAM_WARMUP_STEPS = 20
_ADAM_PENALTY_REFRESH_INTERVAL = 50

# A stage has converged when the loss fell by less than `_MIN_RELATIVE_DECREASE` over a window of steps.
_CONVERGENCE_WINDOW = 4
_MIN_RELATIVE_DECREASE = 0.01
# Above this loss the optimizer may be on a plateau, so the window is longer.
_PLATEAU_LOSS = 1e-3
_PLATEAU_CONVERGENCE_WINDOW = 12


@dataclass
class FitResult:
    """The result of `fit`.

    Args:
        rmse: The root mean squared error on the training data, in the units of `y`.
        validation_rmse: The same on the validation data, or `None` without `validation`.
        grid_size: The final grid size, or `None` without `grids`.
        losses: The loss of each step, including penalties.
    """

    rmse: float = math.nan
    validation_rmse: float | None = None
    grid_size: int | None = None
    losses: list[float] = field(default_factory=list, repr=False)


class _StageSnapshot(NamedTuple):
    validation_rmse: float
    grid_size: int | None
    state_dict: dict[str, Tensor]


def fit(
    model: nn.Module,
    x: ArrayLike,
    y: ArrayLike,
    *,
    method: str = "auto",
    steps: int | None = None,
    grids: Sequence[int] = (),
    validation: tuple[ArrayLike, ArrayLike] | None = None,
    l1: float = 0.0,
    entropy: float = 0.0,
    smoothness: float = 0.0,
    dtype: torch.dtype = torch.float64,
    progress: bool | None = None,
) -> FitResult:
    """Minimize the mean squared error between `model(x)` and `y`, in place.

    The loss is the mean squared error divided by the variance of `y`, plus the penalties. A `KAN` that fits no better
    than a constant is first reinitialized with linear edge functions.

    Args:
        model: A module that maps `(rows, inputs)` to `(rows, outputs)`.
        x: The inputs: a tensor, array or data frame of shape `(rows, inputs)` or `(rows,)`.
        y: The targets, of shape `(rows, outputs)` or `(rows,)`.
        method: `"lm"` (Levenberg-Marquardt), `"lbfgs"`, `"adam"` or `"auto"`. `"auto"` selects `"lm"` up to 3,000
            parameters (except for Wav-KANs), otherwise `"lbfgs"` up to 50,000 rows, otherwise `"adam"`.
        steps: The maximum number of steps per stage. The default is 100 for `"lm"`, 50 for `"lbfgs"` (20 iterations
            each) and 2,000 for `"adam"` (512 rows each).
        grids: Spline grid sizes. Each is one stage, which starts by placing uniform knots over each input's range.
        validation: Validation data `(x, y)`. The model is restored to the stage with the lowest error on them.
        l1: The strength of the L1 penalty on the standard deviations of the edge functions. See `Penalty`.
        entropy: The strength of the entropy penalty on those standard deviations.
        smoothness: The strength of the penalty on the second derivatives of the edge functions.
        dtype: The dtype to which `model` is cast. It is not cast back.
        progress: Whether to show a progress bar. By default it is shown only on a terminal.

    Returns:
        A `FitResult` with `rmse`, `validation_rmse`, `grid_size` and `losses`.
    """
    check_choice("method", method, ("auto", *DEFAULT_STEPS))
    for size in grids:
        check_int("Each size in grids", size)
    if steps is not None:
        check_int("steps", steps)
    if len(grids) and not any(map(has_spline_basis, model.modules())):
        raise KanzooError("`grids` needs splines: use basis='bspline', or enlarge another basis with extend_grid.")
    inputs, targets = _prepare_data(model.to(dtype), x, y)
    validation_data = None if validation is None else _prepare_data(model, *validation)
    penalty = Penalty(model, inputs, l1=l1, entropy=entropy, smoothness=smoothness)
    if isinstance(model, KAN):
        target_std = compute_pooled_std(targets)
        penalty.output_scales[get_stack_layers(model)[-1].edges] = target_std
        if _compute_rmse(model, inputs, targets) >= target_std:
            initialize_linear_edges(model, inputs, targets)

    result = FitResult()
    best_stage: _StageSnapshot | None = None
    grid_sizes: list[int | None] = [int(size) for size in grids]
    console = Console(stderr=True)
    show_progress = console.is_terminal if progress is None else progress
    with Progress(console=console, transient=True, disable=not show_progress) as progress_bar:
        for grid_size in grid_sizes or [None]:
            if grid_size is not None:
                _set_uniform_grids(model, inputs, grid_size)
            objective = DataObjective(model, inputs, targets, penalty)
            stage_method = _select_method(objective) if method == "auto" else method
            stage_label = stage_method if grid_size is None else f"{stage_method}, grid {grid_size}"
            max_steps = steps or DEFAULT_STEPS[stage_method]
            task_id = progress_bar.add_task("", total=max_steps)
            for loss in iterate_optimizer_steps(objective, stage_method, max_steps):
                result.losses.append(loss)
                progress_bar.update(task_id, advance=1, description=f"{stage_label}: loss {loss:.3g}")
            if grid_size is not None:
                smooth_splines(objective)
            result.grid_size = grid_size
            if validation_data is not None:
                validation_rmse = _compute_rmse(model, *validation_data)
                if best_stage is None or validation_rmse < best_stage.validation_rmse:
                    state_dict = {name: tensor.clone() for name, tensor in model.state_dict().items()}
                    best_stage = _StageSnapshot(validation_rmse, grid_size, state_dict)

    if best_stage is not None:
        if best_stage.grid_size is not None and best_stage.grid_size != result.grid_size:
            _set_uniform_grids(model, inputs, best_stage.grid_size)
        model.load_state_dict(best_stage.state_dict)
        result.validation_rmse = best_stage.validation_rmse
        result.grid_size = best_stage.grid_size
    result.rmse = _compute_rmse(model, inputs, targets)
    return result


def iterate_optimizer_steps(objective: DataObjective, method: str, max_steps: int) -> Iterator[float]:
    """Take up to `max_steps` steps and yield the loss of each. `"lm"` and `"lbfgs"` stop at convergence."""
    if method == "adam":
        yield from _iterate_adam_steps(objective, max_steps)
        return
    optimizer_class = LevenbergMarquardt if method == "lm" else LBFGS
    optimizer = optimizer_class(objective.parameters)
    losses: list[float] = []
    for _ in range(max_steps):
        objective.refresh_penalty()
        losses.append(optimizer.step(objective))
        yield losses[-1]
        if optimizer.stalled or _has_converged(losses):
            return


def _has_converged(losses: list[float]) -> bool:
    window = _PLATEAU_CONVERGENCE_WINDOW if losses[-1] > _PLATEAU_LOSS else _CONVERGENCE_WINDOW
    return len(losses) > 2 * window and losses[-1] > losses[-1 - window] * (1 - _MIN_RELATIVE_DECREASE)


def _iterate_adam_steps(objective: DataObjective, step_count: int) -> Iterator[float]:
    optimizer = torch.optim.Adam(objective.parameters)
    row_count = len(objective.x)
    generator = torch.Generator().manual_seed(0)
    for step in range(step_count):
        if step % _ADAM_PENALTY_REFRESH_INTERVAL == 0:
            objective.refresh_penalty()
        if row_count > _ADAM_BATCH_SIZE:
            rows = torch.randint(row_count, (_ADAM_BATCH_SIZE,), generator=generator)
        else:
            rows = torch.arange(row_count)
        # Linear warmup, and linear decay to zero over the second half of the steps.
        schedule_factor = min((step + 1) / _ADAM_WARMUP_STEPS, 1.0, 2 * (1 - step / step_count))
        optimizer.param_groups[0]["lr"] = _ADAM_LEARNING_RATE * schedule_factor
        with torch.enable_grad():
            loss = objective.compute_batch_loss(rows) * (row_count / len(rows)) + objective.penalty()
            loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        yield loss.item()


def _select_method(objective: DataObjective) -> str:
    model = objective.model
    has_only_dense_layers = all(
        isinstance(module, KANLinear | nn.Linear) or not list(module.parameters(recurse=False))
        for module in model.modules()
    )
    # Gauss-Newton steps on the shifts and scales of wavelets often stall at a high loss.
    function_layers = [module for module in model.modules() if isinstance(module, FunctionLayer)]
    has_wavelets = not all(layer.is_linear_in_parameters for layer in function_layers)
    supports_lm = (has_only_dense_layers or isinstance(model, KAN)) and not has_wavelets
    if supports_lm and len(objective.free_indices) <= MAX_LM_PARAMETER_COUNT:
        return "lm"
    return "lbfgs" if len(objective.x) <= _MAX_LBFGS_ROW_COUNT else "adam"


def _set_uniform_grids(model: nn.Module, x: Tensor, grid_size: int) -> None:
    """Refit every spline on `grid_size` equal intervals over the range of its input."""
    change_grids(model, x, True, lambda layer, samples: plan_adaptation(layer, samples, 1.0, math.inf, grid_size))


@torch.no_grad()
def _compute_rmse(model: nn.Module, x: Tensor, y: Tensor) -> float:
    row_slices = iterate_row_slices(len(x), FORWARD_NUMEL_PER_ROW)
    squared_error = sum((model(x[rows]) - y[rows]).square().sum().item() for rows in row_slices)
    return math.sqrt(squared_error / y.numel())


@torch.no_grad()
def _prepare_data(model: nn.Module, x: ArrayLike, y: ArrayLike) -> tuple[Tensor, Tensor]:
    """Validate `x` and `y`, and return them as `(rows, columns)` tensors with the model's device and dtype."""
    inputs, targets = _to_matrix(model, x), _to_matrix(model, y)
    if inputs.ndim != 2 or targets.ndim != 2 or len(inputs) != len(targets) or len(inputs) == 0:
        raise KanzooError(
            "x and y must be 1-D or 2-D with the same number of rows, at least 1, but their shapes are "
            f"{tuple(inputs.shape)} and {tuple(targets.shape)}."
        )
    for name, values in (("x", inputs), ("y", targets)):
        is_finite_row = values.isfinite().all(1)
        if not is_finite_row.all():
            raise KanzooError(f"Row {int(is_finite_row.int().argmin())} of {name} is NaN or infinite: remove it.")
    output_count = model(inputs[:2]).shape[1]
    if output_count != targets.shape[1]:
        raise KanzooError(f"The model has {output_count} output(s), but y has {targets.shape[1]} column(s).")
    return inputs, targets


def _to_matrix(model: nn.Module, values: ArrayLike) -> Tensor:
    tensor = to_model_input(model, values)
    return tensor[:, None] if tensor.ndim == 1 else tensor
