"""Removes the least important edges of a model, and the nodes and inputs that become disconnected."""

import bisect
import copy
from dataclasses import replace
from typing import cast

import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn

from kanzoo.errors import check_number
from kanzoo.layers.base import BasisModule, FunctionLayer
from kanzoo.layers.stack import StackLayer
from kanzoo.layers.wavkan import WavKANLinear
from kanzoo.models.kan import KAN
from kanzoo.science.layer_types import ScoredLayer, get_stack_layers
from kanzoo.science.objective import compute_pooled_std
from kanzoo.science.scores import (
    compute_function_stds,
    compute_scores,
    edge_scores,
    find_scored_layers,
    get_function_layer,
    reduce_function_values,
)
from kanzoo.tools.hooks import MAX_SAMPLE_COUNT, ModelInputs, call_model, collect_layer_inputs, to_model_input

# The entries of a `StackLayer.state_dict()` whose shape is `(outputs, k * inputs)`.
_PER_EDGE_TENSOR_NAMES = ("edges.weight", "edges.shift", "edges.inverse_scale", "shortcut.weight")


@torch.no_grad()
def prune(model: nn.Module, inputs: ModelInputs, tolerance: float = 0.02) -> float:
    """Remove as many of the edges with the lowest `edge_scores` as `tolerance` allows, in place.

    The mean of each removed edge function is added to the bias. A `KAN` also loses the nodes and inputs that have no
    edges left, so its layers shrink, but it still takes all input columns. Other models keep their shapes, and
    their layers get a `mask`, which is saved with the model and keeps the removed functions at zero in later training.
    There, a function in a layer without a bias, such as a `KANActivation`, is ranked by its RMS value instead of its
    standard deviation, because its mean is lost too.

    Args:
        model: A module that contains KAN layers.
        inputs: A batch for `model`, or a dict of its keyword arguments. For a `KAN`, its shape is `(rows, inputs)`.
        tolerance: The maximum RMS change of the output on `inputs`, relative to the output's standard deviation.

    Returns:
        The relative RMS change of the output.
    """
    check_number("tolerance", tolerance, 0)
    if isinstance(model, KAN):
        x = to_model_input(model, cast(ArrayLike, inputs))
        inputs = x[:: len(x) // MAX_SAMPLE_COUNT + 1]
    samples = collect_layer_inputs(model, inputs)
    layers = find_scored_layers(model)
    function_means = {}
    if isinstance(model, KAN):
        scores = edge_scores(model, inputs)
    else:
        scores = compute_scores(model, inputs, _compute_removal_errors)
        module_names = {module: name for name, module in model.named_modules()}
        # A `StackLayer` has the scores, and its `edges` module has the mask and the samples.
        scores = {module_names[get_function_layer(layers[name])]: score for name, score in scores.items()}
        for name in scores:
            layer = cast(FunctionLayer, model.get_submodule(name))
            function_means[name] = reduce_function_values(layer, samples[name], lambda values: values.mean(0))
    thresholds = torch.cat([score.flatten() for score in scores.values()]).unique()
    original_output = call_model(model, inputs)
    output_std = compute_pooled_std(original_output.reshape(-1, original_output.shape[-1]))

    def prune_at_threshold(target_model: nn.Module, threshold_index: int) -> float:
        """Remove the edges whose score is at most that threshold, and return the output's relative RMS change."""
        prune_masks = {name: score <= thresholds[threshold_index] for name, score in scores.items()}
        if isinstance(target_model, KAN):
            _prune_stack(target_model, cast(Tensor, inputs), list(prune_masks.values()))
        else:
            for name, prune_mask in prune_masks.items():
                _mask_functions(cast(FunctionLayer, target_model.get_submodule(name)), function_means[name], prune_mask)
        return (call_model(target_model, inputs) - original_output).square().mean().sqrt().item() / output_std

    def exceeds_tolerance(threshold_index: int) -> bool:
        # Written with `not`, so that a NaN change exceeds the tolerance.
        return not prune_at_threshold(copy.deepcopy(model), threshold_index) <= tolerance

    # The change is nearly monotonic in the threshold. Where it is not, bisection still ends at a verified threshold.
    accepted_count = bisect.bisect(range(len(thresholds)), False, key=exceeds_tolerance)
    return prune_at_threshold(model, accepted_count - 1) if accepted_count else 0.0


def _compute_removal_errors(layer: ScoredLayer, samples: Tensor) -> Tensor:
    """Return the RMS change that removing each function causes in the layer's output, as `(functions, inputs)`."""
    if getattr(get_function_layer(layer), "bias", None) is not None:
        return compute_function_stds(layer, samples)
    return reduce_function_values(layer, samples, lambda values: values.square().mean(0).sqrt())


def _mask_functions(layer: FunctionLayer, function_means: Tensor, prune_mask: Tensor) -> None:
    """Disable the functions in `prune_mask`, `(functions, inputs)`, and add their `function_means` to the bias."""
    if not prune_mask.any():
        return
    bias = getattr(layer, "bias", None)
    if bias is not None:
        output_indices = layer.expand_to_functions(torch.arange(len(bias), device=bias.device)).expand_as(prune_mask)
        bias.index_add_(0, output_indices[prune_mask], function_means[prune_mask].to(bias))
    layer.mask = layer.create_mask() & ~prune_mask
    if isinstance(layer, BasisModule):
        layer.set_coefficients(layer.get_coefficients())
    elif isinstance(layer, WavKANLinear):
        layer.weight.copy_(layer.get_masked_weight())


def _prune_stack(model: KAN, x: Tensor, prune_masks: list[Tensor]) -> None:
    """Replace the layers of `model` by smaller ones without the edges in `prune_masks` and the disconnected nodes."""
    layers = get_stack_layers(model)
    edge_masks = [layer.get_active_edges() & ~mask for layer, mask in zip(layers, prune_masks, strict=True)]
    node_indices = [torch.tensor(layer.get_node_indices(), device=x.device) for layer in layers]

    # A node without incoming edges is constant, so its outgoing edges are constant too.
    for index in range(1, len(layers)):
        if layers[index].norm is None:
            connected_nodes = node_indices[index - 1][edge_masks[index - 1].any(1)]
            has_incoming_edge = edge_masks[index].new_zeros(edge_masks[index].shape[1])
            has_incoming_edge[connected_nodes] = True
            edge_masks[index] &= has_incoming_edge

    # From the outputs back, keep only the nodes that reach an output. `node_masks[i]` ends as the inputs of layer `i`.
    node_masks = [torch.ones(layers[-1].get_spec().out_features, dtype=torch.bool, device=x.device)]
    for index in reversed(range(len(layers))):
        edge_masks[index] &= node_masks[0][node_indices[index], None]
        input_mask = edge_masks[index].any(0)
        if layers[index].norm is not None:
            # A norm depends on all of its inputs.
            input_mask[:] = True
        elif not input_mask.any():
            # A layer needs at least one input.
            input_mask[0] = True
        node_masks.insert(0, input_mask)

    activations = model.select_kept_inputs(x)
    pruned_layers = []
    for index, (layer, edge_mask) in enumerate(zip(layers, edge_masks, strict=True)):
        bias_correction = torch.where(edge_mask, 0, layer.evaluate_edges(activations).mean(0)).sum(1)
        input_mask, output_mask = node_masks[index], node_masks[index + 1]
        pruned_layers.append(_create_pruned_layer(layer, input_mask, output_mask, edge_mask, bias_correction))
        activations = layer(activations)
    if not node_masks[0].all():
        kept_columns = model.select_kept_inputs(torch.arange(x.shape[1], device=x.device))[node_masks[0]]
        model.config.in_features = x.shape[1]
        model.config.kept_inputs = kept_columns.tolist()
    model.layers = nn.ModuleList(pruned_layers)
    model.update_config_from_layers()


def _create_pruned_layer(
    layer: StackLayer, input_mask: Tensor, node_mask: Tensor, edge_mask: Tensor, bias_correction: Tensor
) -> StackLayer:
    """Return a copy of `layer` with only the inputs, nodes and edges in the masks, and `bias_correction` added."""
    spec = layer.get_spec()
    # The weight has a row for each sum node and for each factor of a multiplication node.
    row_mask = node_mask[layer.get_node_indices()]
    new_row_indices = (row_mask.cumsum(0) - 1).tolist()
    new_input_indices = (input_mask.cumsum(0) - 1).tolist()
    symbolic_indices, symbolic_edges = [], []
    for index, (row, input_index, function_name) in enumerate(spec.symbolic):
        if edge_mask[int(row), int(input_index)]:
            symbolic_indices.append(index)
            symbolic_edges.append([new_row_indices[int(row)], new_input_indices[int(input_index)], function_name])
    learned_edge_mask = (edge_mask & layer.edges.get_active_edges())[row_mask][:, input_mask]
    pruned_spec = replace(
        spec,
        in_features=int(input_mask.sum()),
        sums=int(node_mask[: spec.sums].sum()),
        products=[arity for arity, is_kept in zip(spec.products, node_mask[spec.sums :], strict=True) if is_kept],
        symbolic=symbolic_edges,
        bias=True,
        masked=not learned_edge_mask.all(),
    )

    state_dict = layer.state_dict() | {"edges.mask": learned_edge_mask}
    state_dict["edges.bias"] = (state_dict.get("edges.bias", 0) + bias_correction)[row_mask]
    for name, tensor in state_dict.items():
        if name in _PER_EDGE_TENSOR_NAMES:
            per_edge_values = tensor.unflatten(1, (-1, len(input_mask)))
            if name.endswith("weight"):
                per_edge_values = per_edge_values * edge_mask[:, None]
            state_dict[name] = per_edge_values[row_mask][..., input_mask].flatten(1)
        elif name.startswith("edges.knots"):
            state_dict[name] = tensor[input_mask]
        elif name.startswith("symbolic"):
            state_dict[name] = tensor[symbolic_indices]
        elif name.startswith("node_affine"):
            state_dict[name] = tensor[node_mask]
    with torch.device("meta"):
        pruned_layer = StackLayer(pruned_spec)
    pruned_layer.load_state_dict({name: state_dict[name].clone() for name in pruned_layer.state_dict()}, assign=True)
    return pruned_layer
