"""Solvers for generalized additive models, which are KANs without a hidden layer."""

from typing import cast

import torch
from torch import Tensor, nn

from kanzoo.bases.wavelet import Wavelet
from kanzoo.layers.linear import KANLinear
from kanzoo.science.estimators.marginal_likelihood import EmpiricalBayesObjective, LinearEmpiricalBayesObjective
from kanzoo.science.jacobian import iterate_row_slices

_RIDGE = 1e-5
_MIN_ITERATIONS = 5
_MAX_ITERATIONS = 40
# Convergence thresholds, on the relative change of the effective degrees of freedom and of the loss.
_EFFECTIVE_DOF_TOLERANCE = 0.003
_BACKFITTING_TOLERANCE = 3e-4


def find_binary_columns(x: Tensor) -> Tensor:
    """Return a `(columns,)` mask of the columns of `x` that have at most two distinct values."""
    low, high = x.aminmax(dim=0)
    slice_masks = [((x[rows] == low) | (x[rows] == high)).all(0) for rows in iterate_row_slices(*x.shape)]
    return torch.stack(slice_masks).all(0)


def fit_penalized_least_squares(layer: KANLinear, x: Tensor, y: Tensor) -> None:
    """Fit all edge functions of `layer` jointly. For classification this is iteratively reweighted least squares."""
    layer.weight.detach().zero_()
    objective = LinearEmpiricalBayesObjective(layer, x, y, [layer], _RIDGE, initial_strength=1.0)
    objective.restrict_to_linear(layer, find_binary_columns(x))
    fit_until_converged(objective)
    if isinstance(layer.basis, Wavelet):
        objective.threshold_wavelet_coefficients(layer)


def fit_until_converged(objective: EmpiricalBayesObjective, max_iterations: int = _MAX_ITERATIONS) -> None:
    """Alternate between coefficient and penalty updates until the effective degrees of freedom converge."""
    objective.optimizer.initial_damping = 1e-9
    for iteration in range(1, max_iterations + 1):
        dof_change = objective.run_iteration()
        if dof_change < _EFFECTIVE_DOF_TOLERANCE * (1 + objective.effective_dof) and iteration >= _MIN_ITERATIONS:
            break
    objective.optimizer.step(objective)


class _AdditiveComponent(nn.Module):
    """The edge functions of one input plus a fixed offset.

    The first column of `x` is that input. The other columns are the offset: the sum of all other components.
    """

    def __init__(self, full_layer: KANLinear) -> None:
        super().__init__()
        self.layer = KANLinear(
            1,
            full_layer.out_features,
            basis=full_layer.basis_name,
            dtype=full_layer.weight.dtype,
            **full_layer.get_options(),
        )
        for parameter in self.parameters():
            parameter.detach().zero_()

    def forward(self, x: Tensor) -> Tensor:
        return self.layer(x[:, :1]) + x[:, 1:]


@torch.no_grad()
def fit_by_backfitting(layer: KANLinear, x: Tensor, y: Tensor) -> None:
    """Fit each input in turn to the partial residuals. Time and memory are linear in the number of inputs."""
    # All objectives share this tensor, which is updated in place.
    component_inputs = torch.cat([x[:, :1], x.new_zeros(len(x), layer.out_features)], dim=1)
    components = [_AdditiveComponent(layer) for _ in range(layer.in_features)]
    objectives = [
        EmpiricalBayesObjective(component, component_inputs, y, [component.layer], _RIDGE, initial_strength=1.0)
        for component in components
    ]
    for objective, component, is_binary in zip(objectives, components, find_binary_columns(x), strict=True):
        objective.restrict_to_linear(component.layer, is_binary[None])
        objective.optimizer.initial_damping = 1e-6
    previous_loss = torch.inf
    for iteration in range(1, _MAX_ITERATIONS + 1):
        for index, (objective, component) in enumerate(zip(objectives, components, strict=True)):
            column = x[:, index : index + 1]
            component_inputs[:, :1] = column
            component_inputs[:, 1:] -= component.layer(column)
            total_dof = sum(component_objective.effective_dof for component_objective in objectives)
            objective.run_iteration(external_dof=total_dof - objective.effective_dof)
            loss = objective.compute_data_loss()
            component_inputs[:, 1:] += component.layer(column)
        if abs(previous_loss - loss) < _BACKFITTING_TOLERANCE * loss and iteration >= _MIN_ITERATIONS:
            break
        previous_loss = loss
    layer.set_coefficients(torch.cat([component.layer.get_coefficients() for component in components], dim=2))
    get_bias(layer).copy_(cast(Tensor, sum(get_bias(component.layer) for component in components)))


def get_bias(layer: KANLinear) -> Tensor:
    """Return `layer.bias`, which every layer of an estimator has."""
    assert layer.bias is not None
    return layer.bias
