"""Fits a KAN with one hidden layer as an ensemble of small KANs, each with its own smoothing, and merges them."""

import copy
import math
from collections.abc import Callable

import torch
from torch import Tensor

from kanzoo.models.kan import KAN
from kanzoo.science.estimators.additive import find_binary_columns, fit_until_converged, get_bias
from kanzoo.science.estimators.marginal_likelihood import EmpiricalBayesObjective, LinearEmpiricalBayesObjective
from kanzoo.science.fitting import iterate_optimizer_steps
from kanzoo.science.layer_types import get_linear_edges
from kanzoo.science.objective import DataObjective
from kanzoo.science.penalties import Penalty

MAX_MEMBER_ROW_COUNT = 6000
MAX_MEMBER_PARAMETER_COUNT = 1400
_RIDGE = 0.1
_INITIAL_STRENGTH = 0.5
# The gain of the initial weights in the hidden layer and in the output layer.
_INITIAL_GAINS = 1.5, 0.3

# Each iteration of a member takes some Levenberg-Marquardt steps and then updates the penalties.
_MIN_ITERATIONS = 4
_MAX_ITERATIONS = 10
_STEPS_PER_ITERATION = 3
_EFFECTIVE_DOF_TOLERANCE = 0.1

_MAX_ADAM_STEPS = 3000
_VALIDATION_INTERVAL = 10
_MAX_VALIDATION_ROW_COUNT = 5000


def fit_ensemble(build_model: Callable[[int], KAN], x: Tensor, y: Tensor, hidden_size: int, member_count: int) -> KAN:
    """Return a fitted KAN with `hidden_size * member_count` hidden nodes.

    `build_model` takes a number of hidden nodes and returns an untrained model.
    """
    is_binary = find_binary_columns(x)
    if _count_free_coefficients(build_model(hidden_size), is_binary) > MAX_MEMBER_PARAMETER_COUNT:
        return _fit_with_adam(build_model(hidden_size * member_count), x, y)

    # Each member omits a different sixth of the rows, which decorrelates the members' errors.
    permutation = torch.randperm(len(x))
    omitted_row_count = len(x) // 6 if member_count > 1 else 0
    member_row_count = min(MAX_MEMBER_ROW_COUNT, len(x) - omitted_row_count)
    members = []
    for index in range(member_count):
        rows = permutation.roll(-index * len(x) // member_count)[:member_row_count]
        members.append(_fit_member(build_model(hidden_size), x[rows], y[rows], is_binary))
    model = build_model(hidden_size * member_count)
    _merge_members(model, members)
    if len(x) > 2 * MAX_MEMBER_ROW_COUNT:
        _refit_output_layer(model, x, y)
    return model


def _count_free_coefficients(model: KAN, is_binary: Tensor) -> int:
    """Return the number of coefficients to fit, given that an edge from a binary input has only one."""
    hidden_layer, output_layer = get_linear_edges(model)
    feature_count = hidden_layer.basis.basis_feature_count
    edges_per_node = hidden_layer.in_features + output_layer.out_features
    return hidden_layer.out_features * (feature_count * edges_per_node - (feature_count - 1) * int(is_binary.sum()))


@torch.no_grad()
def _initialize_linear_weights(model: KAN) -> None:
    """Draw the coefficients of the base activation at random, and set all other parameters to zero."""
    for layer, gain in zip(get_linear_edges(model), _INITIAL_GAINS, strict=True):
        coefficients = torch.zeros_like(layer.get_coefficients())
        coefficients[:, 0].normal_(std=gain / math.sqrt(layer.in_features))
        layer.set_coefficients(coefficients)
        get_bias(layer).zero_()


def _fit_member(model: KAN, x: Tensor, y: Tensor, is_binary: Tensor) -> KAN:
    _initialize_linear_weights(model)
    layers = get_linear_edges(model)
    objective = EmpiricalBayesObjective(model, x, y, layers, _RIDGE, _INITIAL_STRENGTH)
    objective.restrict_to_linear(layers[0], is_binary)
    for _ in range(2 * _STEPS_PER_ITERATION):
        objective.optimizer.step(objective)
    for iteration in range(1, _MAX_ITERATIONS + 1):
        # The marginal likelihood assumes a linear model. A network then overfits, and more so at higher noise levels.
        objective.strength_multiplier = 1 + min(1.0, objective.compute_data_loss())
        dof_change = objective.run_iteration(_STEPS_PER_ITERATION)
        if dof_change < _EFFECTIVE_DOF_TOLERANCE and iteration >= _MIN_ITERATIONS:
            break
    return model


@torch.no_grad()
def _merge_members(model: KAN, members: list[KAN]) -> None:
    """Copy the hidden nodes of all `members` into the wider `model`, so that it computes their mean output."""
    hidden_layer, output_layer = get_linear_edges(model)
    member_hidden_layers, member_output_layers = zip(*map(get_linear_edges, members), strict=True)
    hidden_layer.set_coefficients(torch.cat([layer.get_coefficients() for layer in member_hidden_layers]))
    get_bias(hidden_layer).copy_(torch.cat([layer.bias for layer in member_hidden_layers]))
    output_coefficients = torch.cat([layer.get_coefficients() for layer in member_output_layers], dim=2)
    output_layer.set_coefficients(output_coefficients / len(members))
    get_bias(output_layer).copy_(torch.stack([layer.bias for layer in member_output_layers]).mean(0))


def _refit_output_layer(model: KAN, x: Tensor, y: Tensor) -> None:
    """Refit the output layer on all rows, which is cheap because the model is linear in its coefficients."""
    hidden_layer, output_layer = get_linear_edges(model)
    hidden_layer.requires_grad_(False)
    objective = LinearEmpiricalBayesObjective(model, x, y, [output_layer], _RIDGE, _INITIAL_STRENGTH)
    # For classification, every iteration reads all rows again.
    fit_until_converged(objective, max_iterations=20 if objective.is_regression else 2)
    model.requires_grad_(True)


def _fit_with_adam(model: KAN, x: Tensor, y: Tensor) -> KAN:
    """Fit a model that is too large for second-order steps, with early stopping on 10% of the rows."""
    _initialize_linear_weights(model)
    validation_row_count = min(_MAX_VALIDATION_ROW_COUNT, max(1, len(x) // 10))
    validation_rows, training_rows = torch.randperm(len(x)).tensor_split([validation_row_count])
    training_objective = EmpiricalBayesObjective(
        model, x[training_rows], y[training_rows], get_linear_edges(model), _RIDGE, _INITIAL_STRENGTH
    )
    validation_objective = DataObjective(model, x[validation_rows], y[validation_rows], Penalty(model, x))
    best_loss = math.inf
    best_state_dict = model.state_dict()
    evaluations_since_best = 0
    for step, _ in enumerate(iterate_optimizer_steps(training_objective, "adam", _MAX_ADAM_STEPS)):
        if step % _VALIDATION_INTERVAL != 0:
            continue
        validation_loss = validation_objective.compute_data_loss()
        if validation_loss < best_loss:
            best_loss = validation_loss
            best_state_dict = copy.deepcopy(model.state_dict())
            evaluations_since_best = 0
        else:
            evaluations_since_best += 1
        # Stop after 150 steps, plus a quarter of the steps so far, without improvement.
        if evaluations_since_best > 15 + step // 40:
            break
    model.load_state_dict(best_state_dict)
    return model
