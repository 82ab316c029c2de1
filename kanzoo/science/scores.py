"""Importance scores for a model's edges and inputs."""

from collections.abc import Callable
from typing import cast

import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn

from kanzoo.layers.base import FunctionLayer
from kanzoo.layers.stack import StackLayer
from kanzoo.science.layer_types import ScoredLayer
from kanzoo.science.objective import compute_pooled_std
from kanzoo.tools.hooks import (
    MAX_SAMPLE_COUNT,
    ModelInputs,
    call_model,
    find_function_layers,
    register_forward_hooks,
    to_model_input,
)

_MAX_PROBE_COUNT = 8
_MAX_STD_SAMPLE_COUNT = 1024
_MAX_SLICE_NUMEL = 1 << 24


def edge_scores(model: nn.Module, inputs: ModelInputs) -> dict[str, Tensor]:
    """Estimate how much the output would change if each edge function were replaced by its mean.

    A score is a first-order estimate of the RMS change, relative to the standard deviation of the output.

    Args:
        model: A module that contains KAN layers.
        inputs: A batch for `model`, or a dict of its keyword arguments.

    Returns:
        The scores of each KAN layer, by module name. The shape is `(out_features, in_features)` for a dense layer,
        `(out_channels // groups * kernel elements, in_channels)` for a convolution, and `(1, groups)` for a
        `KANActivation`.
    """
    return compute_scores(model, inputs, compute_function_stds)


def compute_scores(
    model: nn.Module, inputs: ModelInputs, compute_magnitudes: Callable[[ScoredLayer, Tensor], Tensor]
) -> dict[str, Tensor]:
    """Return `edge_scores` for changes of the functions whose RMS is `compute_magnitudes(layer, samples)`."""
    layers = find_scored_layers(model)
    function_layers = {name: get_function_layer(layer) for name, layer in layers.items()}
    stack_layers = {name: layer for name, layer in layers.items() if isinstance(layer, StackLayer)}
    calls_by_layer: dict[str, list[tuple[Tensor, Tensor]]] = {}
    stack_inputs: dict[str, Tensor] = {}

    def record_call(name: str, x: Tensor, y: Tensor) -> None:
        calls_by_layer.setdefault(name, []).append((x.detach(), y if y.requires_grad else y.requires_grad_()))

    def record_stack_input(name: str, x: Tensor, _: Tensor) -> None:
        stack_inputs[name] = x.detach()

    with (
        torch.enable_grad(),
        register_forward_hooks(function_layers, record_call),
        register_forward_hooks(stack_layers, record_stack_input),
    ):
        output = call_model(model, inputs)
        output = output.reshape(-1, output.shape[-1])
        layer_outputs = [y for calls in calls_by_layer.values() for _, y in calls]
        squared_gradients = iter(_sum_squared_gradients(output, layer_outputs))
    total_sum_of_squares = compute_pooled_std(output.detach()) ** 2 * output.numel()
    scores = {}
    for name, calls in calls_by_layer.items():
        layer = function_layers[name]
        sensitivity = cast(Tensor, sum(layer.to_channel_rows(next(squared_gradients)).sum(0) for _ in calls))
        if name in stack_inputs:
            samples = stack_inputs[name]
        else:
            samples = torch.cat([layer.get_basis_inputs(x) for x, _ in calls])
        relative_sensitivity = (layer.expand_to_functions(sensitivity) / total_sum_of_squares).sqrt()
        scores[name] = relative_sensitivity * compute_magnitudes(layers[name], samples)
    return scores


@torch.no_grad()
def input_scores(model: nn.Module, x: ArrayLike) -> Tensor:
    """Estimate the importance of each input feature as the square root of its total Sobol index.

    The total Sobol index is the fraction of the output variance that involves the feature, including interactions.

    Args:
        model: A module that takes features on the last axis.
        x: The inputs: a tensor, array or data frame of shape `(rows, ..., features)`. The first 8,192 rows are used.

    Returns:
        The scores, of shape `(features,)`.
    """
    inputs = to_model_input(model, x)[:MAX_SAMPLE_COUNT]
    output = call_model(model, inputs)
    shuffled_inputs = inputs[torch.randperm(len(inputs), generator=torch.Generator().manual_seed(0))]
    columns = torch.arange(inputs.shape[-1], device=inputs.device)
    mean_squared_changes = []
    for column in columns:
        perturbed_output = call_model(model, torch.where(columns == column, shuffled_inputs, inputs))
        mean_squared_changes.append((perturbed_output - output).square().mean())
    return (torch.stack(mean_squared_changes) / 2).sqrt() / compute_pooled_std(output)


def find_scored_layers(model: nn.Module) -> dict[str, ScoredLayer]:
    """Return the KAN layers by name. A `StackLayer` replaces its `edges`, so that symbolic edges are included."""
    stack_layers: dict[nn.Module, tuple[str, ScoredLayer]] = {
        module.edges: (name, module) for name, module in model.named_modules() if isinstance(module, StackLayer)
    }
    return dict(stack_layers.get(layer, (name, layer)) for name, layer in find_function_layers(model).items())


def get_function_layer(layer: ScoredLayer) -> FunctionLayer:
    """Return the module that holds the learned functions of `layer`."""
    return layer.edges if isinstance(layer, StackLayer) else layer


def get_function_evaluator(layer: ScoredLayer) -> Callable[..., Tensor]:
    """Return the method that evaluates the functions of `layer` at `(rows, inputs)`, as `(rows, functions, inputs)`."""
    return layer.evaluate_edges if isinstance(layer, StackLayer) else layer.evaluate_functions


def compute_function_stds(layer: ScoredLayer, samples: Tensor) -> Tensor:
    """Return each edge function's standard deviation, `(functions, inputs)`, over at most 1,024 of `samples`."""
    return reduce_function_values(layer, samples, lambda values: values.std(0, correction=0))


@torch.no_grad()
def reduce_function_values(layer: ScoredLayer, samples: Tensor, reduce: Callable[[Tensor], Tensor]) -> Tensor:
    """Evaluate each edge function on at most 1,024 of `samples`, and `reduce` the rows to `(functions, inputs)`."""
    samples = samples.reshape(-1, samples.shape[-1])
    permutation = torch.randperm(len(samples), generator=torch.Generator().manual_seed(0))
    samples = samples[permutation[:_MAX_STD_SAMPLE_COUNT]]
    evaluate_functions = get_function_evaluator(layer)
    function_count = evaluate_functions(samples[:1]).shape[1]
    slice_length = max(1, _MAX_SLICE_NUMEL // samples.numel())
    function_slices = (slice(start, start + slice_length) for start in range(0, function_count, slice_length))
    return torch.cat([reduce(evaluate_functions(samples, functions)) for functions in function_slices])


def _sum_squared_gradients(output: Tensor, activations: list[Tensor]) -> list[Tensor]:
    """Return the squared gradient with respect to each of `activations`, summed over the columns of `output`.

    Up to 8 columns, each gets its own backward pass. For more, the sum is a Hutchinson estimate from 8 sign vectors.
    """
    output_count = output.shape[1]
    generator = torch.Generator().manual_seed(0)
    totals = [torch.zeros_like(activation) for activation in activations]
    for probe_index in range(min(output_count, _MAX_PROBE_COUNT)):
        signs = (torch.randint(2, output.shape, generator=generator) * 2 - 1).to(output)
        if output_count <= _MAX_PROBE_COUNT:
            probe = signs * torch.eye(output_count)[probe_index].to(output)
        else:
            probe = signs * _MAX_PROBE_COUNT**-0.5
        gradients = torch.autograd.grad(output, activations, probe, retain_graph=True, materialize_grads=True)
        for total, gradient in zip(totals, gradients, strict=True):
            total.addcmul_(gradient, gradient)
    return totals
