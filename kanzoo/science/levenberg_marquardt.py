"""The Levenberg-Marquardt optimizer, and an L-BFGS wrapper with the same interface."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable

import torch
from torch import Tensor

from kanzoo._compat import foreach_mul_
from kanzoo.errors import KanzooError

# At this size the Gauss-Newton matrix takes 0.8 GB in float64.
MAX_PARAMETER_COUNT = 10_000
_MIN_DAMPING = 1e-15
_MAX_DAMPING = 1e8
_MIN_DAMPING_FACTOR = 0.1
# L-BFGS restarts when the scaled loss leaves this range.
_MIN_SCALED_LOSS = 1e-4
_MAX_SCALED_LOSS = 1e4
# Replaces a loss that is not finite, so that the line search backtracks.
_NONFINITE_LOSS_SUBSTITUTE = 1e30

# `(loss, g, H)`, such that the loss after a step `s` is about `loss + 2 g^T s + s^T H s`.
type NormalEquations = tuple[float, Tensor, Tensor]


class Objective(ABC):
    """A loss as a function of `parameters`. `free_indices` lists the entries of their flat vector to optimize."""

    parameters: list[Tensor]
    free_indices: Tensor

    @abstractmethod
    def compute_loss(self, backward: bool = False) -> float:
        """Return the loss. If `backward` is true, also accumulate its gradient in each parameter's `grad`."""

    @abstractmethod
    def compute_normal_equations(self) -> NormalEquations:
        """Return the Gauss-Newton approximation of the loss over `free_indices`."""


class LevenbergMarquardt(torch.optim.Optimizer):
    """Gauss-Newton steps, with the damping increased until the loss decreases. `stalled` is true if it never does."""

    def __init__(self, parameters: Iterable[Tensor], damping: float = 1.0) -> None:
        super().__init__(parameters, {})
        self.initial_damping = damping
        self.stalled = False

    def step(self, objective: Objective) -> float:  # type: ignore[override]
        """Take one step and return the new loss."""
        if len(objective.free_indices) > MAX_PARAMETER_COUNT:
            raise KanzooError(
                f"Levenberg-Marquardt supports at most {MAX_PARAMETER_COUNT:,} parameters, but this model has "
                f"{len(objective.free_indices):,}: use lbfgs or adam."
            )
        state = self.state[objective.parameters[0]]
        damping = state.get("damping", self.initial_damping)
        damping_growth = 2.0
        old_loss, gradient, hessian = objective.compute_normal_equations()
        old_values = flatten_tensors(objective.parameters)
        damping_scales = _compute_damping_scales(hessian.diagonal(), objective)
        while damping < _MAX_DAMPING:
            cholesky_factor, error_code = torch.linalg.cholesky_ex(hessian + torch.diag(damping * damping_scales))
            if not error_code:
                step = -torch.cholesky_solve(gradient[:, None], cholesky_factor)[:, 0]
                new_values = old_values.index_add(0, objective.free_indices, step.to(old_values))
                _assign_parameters(objective.parameters, new_values)
                new_loss = objective.compute_loss()
                if new_loss < old_loss:
                    predicted_decrease = (step @ (damping * damping_scales * step - gradient)).item()
                    gain_ratio = min(1.0, (old_loss - new_loss) / predicted_decrease)
                    # Nielsen's damping update, with a minimum factor of 0.1 instead of 1/3.
                    damping_factor = max(_MIN_DAMPING_FACTOR, 1 - (2 * gain_ratio - 1) ** 3)
                    state["damping"] = max(_MIN_DAMPING, damping * damping_factor)
                    self.stalled = False
                    return new_loss
            damping = damping * damping_growth
            damping_growth *= 2
        _assign_parameters(objective.parameters, old_values)
        state["damping"] = self.initial_damping
        self.stalled = True
        return old_loss


class LBFGS(torch.optim.LBFGS):
    """L-BFGS with a strong Wolfe line search and 20 iterations per step. `stalled` is true if a step did not help."""

    def __init__(self, parameters: Iterable[Tensor]) -> None:
        super().__init__(
            parameters,
            max_iter=20,
            tolerance_grad=0.0,
            tolerance_change=0.0,
            history_size=50,
            line_search_fn="strong_wolfe",
        )
        self.stalled = False

    def step(self, objective: Objective) -> float:  # type: ignore[override]
        """Take one step and return the new loss. A step that does not decrease the loss is reverted."""
        old_values = flatten_tensors(objective.parameters)
        old_loss = objective.compute_loss()
        state = self.state[objective.parameters[0]]
        # torch skips curvature pairs below an absolute threshold, so the loss is scaled to about 1. A new scale
        # invalidates the history. Checkpoints store the scale under the key "magnification".
        if not _MIN_SCALED_LOSS < abs(old_loss) * state.get("magnification", 0.0) < _MAX_SCALED_LOSS:
            state.clear()
            state["magnification"] = 1 / max(abs(old_loss), 1e-100)
        loss_scale = state["magnification"]

        def compute_scaled_loss() -> float:
            self.zero_grad()
            loss = objective.compute_loss(backward=True)
            gradients = [parameter.grad for parameter in objective.parameters if parameter.grad is not None]
            foreach_mul_(gradients, loss_scale)
            return loss * loss_scale if math.isfinite(loss) else _NONFINITE_LOSS_SUBSTITUTE

        super().step(compute_scaled_loss)
        self.zero_grad()
        new_loss = objective.compute_loss()
        # Written with `not`, so that a NaN loss counts as stalled.
        self.stalled = not new_loss < old_loss
        if self.stalled:
            _assign_parameters(objective.parameters, old_values)
            state.clear()
            return old_loss
        return new_loss


def flatten_tensors(tensors: Iterable[Tensor]) -> Tensor:
    return torch.cat([tensor.detach().flatten() for tensor in tensors])


def _assign_parameters(parameters: list[Tensor], flat_values: Tensor) -> None:
    chunks = flat_values.split([parameter.numel() for parameter in parameters])
    for parameter, chunk in zip(parameters, chunks, strict=True):
        parameter.detach().copy_(chunk.view_as(parameter))


def _compute_damping_scales(hessian_diagonal: Tensor, objective: Objective) -> Tensor:
    """Return Marquardt's diagonal scaling plus its median over the nonzero entries of each parameter tensor.

    The median also damps coefficients that few samples constrain.
    """
    numels = [parameter.numel() for parameter in objective.parameters]
    end_offsets = torch.tensor(numels, device=hessian_diagonal.device).cumsum(0)
    chunks = hessian_diagonal.tensor_split(torch.searchsorted(objective.free_indices, end_offsets[:-1]).tolist())
    return torch.cat([chunk + chunk[chunk > 1e-20 * chunk.mean()].median().nan_to_num(1.0) for chunk in chunks])
