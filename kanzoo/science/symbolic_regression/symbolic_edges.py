"""Replaces the learned edge functions of a KAN with named functions."""

from collections.abc import Sequence
from typing import cast

import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn

from kanzoo.errors import KanzooError
from kanzoo.layers.stack import StackLayer
from kanzoo.layers.symbolic import SymbolicEdges
from kanzoo.models.kan import KAN
from kanzoo.science.edges import Edge, check_is_stack, compute_layer_inputs, find_layer, sample_edge
from kanzoo.science.layer_types import ScoredLayer, get_stack_layers
from kanzoo.science.scores import get_function_evaluator
from kanzoo.science.symbolic_regression.symbolic_fit import Suggestion, fit_named_functions
from kanzoo.tools.hooks import ModelInputs

# A constant has a relative error of 1, so a fit above this has inputs outside the function's domain.
_MAX_ERROR_IN_DOMAIN = 1.5


@torch.no_grad()
def suggest_functions(
    model: nn.Module, x: ModelInputs, edge: Edge, names: Sequence[str] | None = None
) -> list[Suggestion]:
    """Fit `c * f(a * x + b) + d` to one edge function for each named function `f`. The model is not changed.

    Args:
        model: A module that contains KAN layers.
        x: A batch for `model`, or a dict of its keyword arguments. It determines the range over which the edge is
            fitted. For a `KAN`, its shape is `(rows, in_features)`.
        edge: `(layer, input, output)`, where `layer` is the index or the module name of a KAN layer. Function `i` of
            a `KANActivation` is `(layer, i, 0)`.
        names: The functions to try, such as `"sin"` or `"x^2"`. The default is 18 common functions.

    Returns:
        A named tuple `(name, error, affine)` for each function, ranked by error and simplicity, best first. `error` is
        the RMSE divided by the standard deviation of the edge function, and `affine` is `(a, b, c, d)`.
    """
    _, layer, samples = sample_edge(model, x, edge)
    _check_has_no_norm(layer)
    _, input_index, output_index = edge
    values = get_function_evaluator(layer)(samples, slice(output_index, output_index + 1))
    return fit_named_functions(samples[:, [input_index]], values[:, :, input_index], names)[0]


def fix_edge(model: KAN, x: ArrayLike | Tensor, edge: Edge, name: str) -> float:
    """Replace one edge function in place with the closest `c * f(a * x + b) + d`. The four constants stay trainable.

    Args:
        model: The KAN.
        x: Inputs of the model, `(rows, in_features)`. They determine the range over which the edge is fitted.
        edge: The indices `(layer, input, output)`.
        name: The name of the function `f`, such as `"sin"` or `"x^2"`.

    Returns:
        The RMSE of the replacement, divided by the standard deviation of the edge function.
    """
    check_is_stack(model)
    (suggestion,) = suggest_functions(model, x, edge, [name])
    if suggestion.error > _MAX_ERROR_IN_DOMAIN:
        raise KanzooError(f"{name} cannot be defined on all the inputs of edge {edge}: choose another function.")
    _replace_edge(model, edge, suggestion)
    return suggestion.error


def fix_all_edges(
    model: KAN, x: ArrayLike | Tensor, names: Sequence[str] | None = None, tolerance: float = 0.05
) -> dict[Edge, Suggestion]:
    """Replace each learned edge function in place with its best-ranked named function that is within `tolerance`.

    An edge without such a function is not changed. Call `fit` afterward to optimize the constants.

    Args:
        model: The KAN.
        x: Inputs of the model, `(rows, in_features)`. They determine the ranges over which the edges are fitted.
        names: The functions to try, such as `"sin"` or `"x^2"`. The default is 18 common functions.
        tolerance: The largest accepted RMSE, as a fraction of the standard deviation of the edge function.

    Returns:
        For each learned edge `(layer, input, output)`, the `(name, error, affine)` that replaced it, or the best-ranked
        one if the edge was not changed. See `suggest_functions`.
    """
    layer_inputs = compute_layer_inputs(model, x)
    edges = [
        (layer_index, input_index, output_index)
        for layer_index, layer in enumerate(get_stack_layers(model))
        for output_index, input_index in layer.edges.get_active_edges().nonzero().tolist()
    ]
    if not edges:
        return {}
    suggestion_by_edge: dict[Edge, Suggestion] = {}
    for edge, suggestions in zip(edges, _suggest_for_edges(model, layer_inputs, edges, names), strict=True):
        accepted = [suggestion for suggestion in suggestions if suggestion.error <= tolerance]
        suggestion_by_edge[edge] = accepted[0] if accepted else suggestions[0]
        if accepted:
            _replace_edge(model, edge, accepted[0])
    return suggestion_by_edge


def _check_has_no_norm(layer: ScoredLayer) -> None:
    if isinstance(layer, StackLayer) and layer.norm is not None:
        raise KanzooError("An edge after a LayerNorm depends on all of the layer's inputs, so it has no formula.")


@torch.no_grad()
def _suggest_for_edges(
    model: KAN, layer_inputs: list[Tensor], edges: list[tuple[int, int, int]], names: Sequence[str] | None
) -> list[list[Suggestion]]:
    layers = get_stack_layers(model)
    for layer in layers:
        _check_has_no_norm(layer)
    edge_values = [layer.evaluate_edges(inputs) for layer, inputs in zip(layers, layer_inputs, strict=True)]
    input_columns, output_columns = [], []
    for layer_index, input_index, output_index in edges:
        input_columns.append(layer_inputs[layer_index][:, input_index])
        output_columns.append(edge_values[layer_index][:, output_index, input_index])
    return fit_named_functions(torch.stack(input_columns, dim=1), torch.stack(output_columns, dim=1), names)


@torch.no_grad()
def _replace_edge(model: KAN, edge: Edge, suggestion: Suggestion) -> None:
    """Add `suggestion` to the layer's symbolic edges, and disable the learned function of `edge`."""
    index_or_name, input_index, output_index = edge
    layer = cast(StackLayer, find_layer(model, index_or_name)[1])
    weight = layer.edges.weight

    # The function name and the affine constants for each (output, input).
    functions: dict[tuple[int, int], tuple[str, Tensor]] = {}
    if layer.symbolic is not None:
        for existing_edge, affine in zip(layer.symbolic.edges, layer.symbolic.affine, strict=True):
            functions[existing_edge[:2]] = (existing_edge[2], affine)
    functions[output_index, input_index] = (suggestion.name, weight.new_tensor(suggestion.affine))
    named_edges = [(*indices, name) for indices, (name, _) in functions.items()]
    layer.symbolic = SymbolicEdges(layer.edges.in_features, layer.edges.out_features, named_edges).to(weight)
    layer.symbolic.affine.copy_(torch.stack([affine for _, affine in functions.values()]))

    layer.edges.mask = layer.edges.get_active_edges()
    layer.edges.mask[output_index, input_index] = False
    if layer.shortcut is not None:
        layer.shortcut.weight[output_index, input_index] = 0
    model.update_config_from_layers()
