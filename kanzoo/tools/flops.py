"""Counts the cost of a model's forward pass for one token, image, window or row. It works on the meta device."""

from collections import Counter
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from kanzoo.bases.bspline import BSpline
from kanzoo.layers.activation import KANActivation
from kanzoo.layers.base import FunctionLayer
from kanzoo.layers.linear import ProductLayer
from kanzoo.models.base import KANPreTrainedModel
from kanzoo.tools.example_inputs import create_example_input
from kanzoo.tools.hooks import call_model, register_forward_hooks

_MULTIPLY_ADD_FLOPS = 2
# For one basis feature of one input.
_BASIS_EVALUATION_FLOPS = 10
_SILU_FLOPS = 5
# The backward pass holds about this many tensors of the size of the logits.
_LOGITS_TENSOR_COUNT = 3
_UNITS_BY_INPUT_NAME = {"input_ids": "token", "pixel_values": "image", "past_values": "window"}


@dataclass
class Costs:
    """The cost of a forward pass for one unit of input.

    Attributes:
        unit: `"token"`, `"image"`, `"window"` or `"row"`.
        flops: The FLOPs as executed: 2 for each weight, 10 for each basis feature of each input, and attention.
        paper_flops: The FLOPs with splines counted as in "KAN or MLP: A Fairer Comparison" (arXiv 2407.16674), where
            every edge runs the Cox-de Boor recursion. `None` for other bases, which that paper does not cover.
        kept: The approximate number of elements that are saved for the backward pass.
    """

    unit: str
    flops: float = 0.0
    paper_flops: float | None = 0.0
    kept: float = 0.0

    def add_flops(self, flops: float, paper_flops: float | None, repeat_count: int = 1) -> None:
        self.flops += repeat_count * flops
        if paper_flops is None or self.paper_flops is None:
            self.paper_flops = None
        else:
            self.paper_flops += repeat_count * paper_flops


@torch.no_grad()
def compute_model_costs(model: PreTrainedModel, context_length: int = 1) -> Costs:
    """Return the costs for one unit of input. `context_length` applies only to language models.

    The FLOPs exclude normalization, fixed activations and additions.
    """
    layers = {name: module for name, module in model.named_modules() if list(module.parameters(recurse=False))}
    costs = Costs(_UNITS_BY_INPUT_NAME.get(model.main_input_name, "row"))
    row_counts = Counter[str]()

    def record_call(name: str, x: Tensor, output: Tensor | tuple[Tensor, ...]) -> None:
        y = output if isinstance(output, Tensor) else output[0]
        row_counts[name] += y.numel() // y.shape[_get_channel_axis(layers[name])]
        costs.kept += x.numel()

    if costs.unit == "token":
        # Every layer runs once for each token, and a token attends to half of the context on average.
        row_counts.update(list(layers))
        input_numel = sum(_get_input_size(layer) for layer in layers.values())
        costs.kept = input_numel + _LOGITS_TENSOR_COUNT * model.config.vocab_size
        query_key_pair_count = context_length / 2
    else:
        with register_forward_hooks(layers, record_call):
            call_model(model, create_example_input(model))
        query_key_pair_count = max(row_counts.values()) ** 2
    for name, row_count in row_counts.items():
        costs.add_flops(_count_flops(layers[name]), _count_paper_flops(layers[name]), row_count)

    # Attention has two matrix products: queries by keys, and scores by values.
    block_count = len(getattr(model.base_model, "blocks", ()))
    if not isinstance(model, KANPreTrainedModel):
        block_count = getattr(model.config, "num_hidden_layers", 0)
    hidden_size = getattr(model.config, "hidden_size", 0)
    attention_flops = 2 * _MULTIPLY_ADD_FLOPS * block_count * hidden_size * query_key_pair_count
    costs.add_flops(attention_flops, attention_flops)
    return costs


def _get_channel_axis(layer: nn.Module) -> int:
    return 1 if isinstance(layer, nn.Conv2d | nn.BatchNorm2d) else getattr(layer, "channel_axis", -1)


def _get_input_size(layer: nn.Module) -> int:
    """Return the number of floating-point input elements in one row."""
    if isinstance(layer, nn.Embedding):
        return 0
    for name in ("in_features", "num_features"):
        if hasattr(layer, name):
            return getattr(layer, name)
    return next(layer.parameters()).shape[0]


def _count_flops(layer: nn.Module) -> int:
    """Return the FLOPs that the layer executes for one row of output."""
    if isinstance(layer, FunctionLayer):
        counts = layer.count_operations()
        return _MULTIPLY_ADD_FLOPS * counts.multiply_adds + _BASIS_EVALUATION_FLOPS * counts.basis_evaluations
    if isinstance(layer, nn.Embedding):
        return 0
    weight_numel = sum(
        parameter.numel()
        for name, parameter in layer.named_parameters(recurse=False)
        if name.startswith("weight") and parameter.ndim > 1
    )
    return _MULTIPLY_ADD_FLOPS * weight_numel


def _count_paper_flops(layer: nn.Module) -> float | None:
    """Return the paper's FLOPs for one row of output, or `None` if the layer has a basis that is not a B-spline."""
    if not isinstance(layer, FunctionLayer):
        return _count_flops(layer)
    basis = getattr(layer, "basis", None)
    if not isinstance(basis, BSpline):
        return None
    degree, grid_size = basis.degree, basis.grid_size
    recursion_flops = 9 * degree * (grid_size + 1.5 * degree) + 2 * grid_size - 2.5 * degree - 1
    spline_flops = recursion_flops + _MULTIPLY_ADD_FLOPS
    if isinstance(layer, KANActivation):
        return layer.num_features * (spline_flops + _SILU_FLOPS)
    assert isinstance(layer, ProductLayer)
    edge_count = layer.weight.numel() // basis.basis_feature_count
    if basis.base is None:
        return edge_count * spline_flops
    return edge_count * (spline_flops + _MULTIPLY_ADD_FLOPS) + _SILU_FLOPS * layer.in_features
