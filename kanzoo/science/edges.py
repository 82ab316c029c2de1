"""Selects a KAN layer or one of its edges in any model, and samples the inputs of that layer."""

import numbers
from typing import NamedTuple, cast

import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn

from kanzoo.errors import KanzooError, check_choice, check_int
from kanzoo.layers.stack import StackLayer
from kanzoo.models.kan import KAN
from kanzoo.science.layer_types import ScoredLayer
from kanzoo.science.scores import find_scored_layers, get_function_evaluator
from kanzoo.tools.hooks import ModelInputs, call_model, collect_layer_inputs, register_forward_hooks, to_model_input

# A KAN layer's index or module name, the index of an input of that layer, and the index of a function of that input.
# The last two are the column and the row in the layer's `edge_scores`.
Edge = tuple[int | str, int, int]

_MAX_STACK_ROW_COUNT = 4096


class SampledLayer(NamedTuple):
    """A KAN layer, its module name, and samples of its inputs as `(rows, inputs)`."""

    name: str
    layer: ScoredLayer
    samples: Tensor


def find_layer(model: nn.Module, index_or_name: int | str) -> tuple[str, ScoredLayer]:
    """Return the name and the module of a KAN layer. An index counts the KAN layers of `model` from 0."""
    layers = find_scored_layers(model)
    if isinstance(index_or_name, numbers.Integral):
        check_int("An edge's layer", index_or_name, 0, len(layers) - 1)
        return list(layers.items())[index_or_name]
    check_choice("KAN layer", index_or_name, layers)
    return str(index_or_name), layers[str(index_or_name)]


@torch.no_grad()
def sample_layer(model: nn.Module, inputs: ModelInputs, index_or_name: int | str) -> SampledLayer:
    """Run `model` on `inputs`, and return one of its KAN layers with the inputs that it received."""
    name, layer = find_layer(model, index_or_name)
    if isinstance(model, KAN):
        samples = compute_layer_inputs(model, cast(ArrayLike, inputs))[list(model.layers).index(layer)]
    elif isinstance(layer, StackLayer):
        samples = _record_stack_inputs(model, inputs, layer)
    else:
        samples = collect_layer_inputs(model, inputs).get(name, torch.empty(0))
    if len(samples) == 0:
        raise KanzooError(f"The KAN layer {name!r} does not run on these inputs. Choose another layer.")
    return SampledLayer(name, layer, samples)


def sample_edge(model: nn.Module, inputs: ModelInputs, edge: Edge) -> SampledLayer:
    """Check that `model` has `edge`, and return the edge's layer with its inputs."""
    if not isinstance(edge, tuple | list) or len(edge) != 3:
        raise KanzooError(f"edge must be (layer, input, output), as in (0, 2, 0), not {edge!r}.")
    index_or_name, input_index, output_index = edge
    sampled = sample_layer(model, inputs, index_or_name)
    _, function_count, input_count = get_function_evaluator(sampled.layer)(sampled.samples[:1]).shape
    check_int(f"An edge's input in layer {index_or_name}", input_index, 0, input_count - 1)
    check_int(f"An edge's output in layer {index_or_name}", output_index, 0, function_count - 1)
    return sampled


@torch.no_grad()
def compute_layer_inputs(model: KAN, x: ArrayLike | Tensor) -> list[Tensor]:
    """Return each layer's input, for at most 4,096 evenly spaced rows of `x`."""
    check_is_stack(model)
    inputs = to_model_input(model, x)
    if inputs.ndim == 1:
        inputs = inputs[:, None]
    if len(inputs) < 2 or not inputs.isfinite().all():
        raise KanzooError("x must have at least two rows, and all its values must be finite.")
    stride = len(inputs) // _MAX_STACK_ROW_COUNT + 1
    layer_inputs = [model.select_kept_inputs(inputs[::stride])]
    for layer in model.layers[:-1]:
        layer_inputs.append(layer(layer_inputs[-1]))
    return layer_inputs


def check_is_stack(model: nn.Module) -> None:
    if not isinstance(model, KAN):
        raise KanzooError(f"model must be a kanzoo.KAN stack, not a {type(model).__name__}.")


def _record_stack_inputs(model: nn.Module, inputs: ModelInputs, layer: StackLayer) -> Tensor:
    """Return the inputs of a layer of a `KAN` that is a submodule of `model`, before the layer's norm."""
    chunks: list[Tensor] = []
    with register_forward_hooks({"": layer}, lambda _, x, __: chunks.append(x.reshape(-1, x.shape[-1]))):
        call_model(model, inputs)
    rows = torch.cat(chunks) if chunks else torch.empty(0)
    if not rows.isfinite().all():
        raise KanzooError("The inputs give NaN or infinite values at the layer. Remove those rows.")
    return rows[:: len(rows) // _MAX_STACK_ROW_COUNT + 1]
