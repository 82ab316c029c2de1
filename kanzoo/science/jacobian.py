"""Per-sample Jacobians with respect to a model's parameters, at the cost of one backward pass per output."""

from collections.abc import Iterator
from typing import NamedTuple, cast

import torch
from torch import Tensor, nn
from torch.func import functional_call, vmap

from kanzoo.errors import KanzooError
from kanzoo.layers.base import MaskedEdges
from kanzoo.layers.linear import KANLinear
from kanzoo.ops.expansion import compute_features
from kanzoo.tools.hooks import register_forward_hooks

# The `numel_per_row` that `iterate_row_slices` is given for a forward pass without a Jacobian.
FORWARD_NUMEL_PER_ROW = 64
_MIN_SLICE_ROW_COUNT = 256
_MIN_GRAM_BLOCK_SIZE = 96


def get_trainable_parameters(model: nn.Module) -> list[Tensor]:
    return [parameter for parameter in model.parameters() if parameter.requires_grad]


def find_free_indices(model: nn.Module) -> Tensor:
    """Return the indices into the flattened trainable parameters, without the coefficients of masked edges."""
    edge_masks: dict[Tensor, Tensor] = {
        module.weight: module.mask
        for module in model.modules()
        if isinstance(module, MaskedEdges) and module.mask is not None
    }
    parameter_masks = []
    for parameter in get_trainable_parameters(model):
        if parameter in edge_masks:
            edge_mask = edge_masks[parameter]
            is_free = edge_mask.repeat(1, parameter.shape[1] // edge_mask.shape[1])
        else:
            is_free = torch.ones_like(parameter, dtype=torch.bool)
        parameter_masks.append(is_free.flatten())
    return torch.cat(parameter_masks).nonzero()[:, 0]


class _LayerCall(NamedTuple):
    layer: nn.Module
    inputs: Tensor
    output: Tensor


class RowJacobian:
    """One forward pass of `model` on `x`, `(rows, features)`, from which per-row parameter gradients are computed.

    The rows must be independent of each other, and each layer must be called exactly once.
    """

    def __init__(self, model: nn.Module, x: Tensor) -> None:
        self.parameters = get_trainable_parameters(model)
        self.calls: list[_LayerCall] = []
        trainable_layers = {
            name: module
            for name, module in model.named_modules()
            if any(parameter.requires_grad for parameter in module.parameters(recurse=False))
        }

        def record_call(name: str, inputs: Tensor, output: Tensor) -> None:
            self.calls.append(_LayerCall(trainable_layers[name], inputs.detach(), output))

        with torch.enable_grad(), register_forward_hooks(trainable_layers, record_call):
            self.output = model(x)
        has_row_inputs = all(call.inputs.shape[:-1] == x.shape[:1] for call in self.calls)
        if len(self.calls) != len(trainable_layers) or not has_row_inputs:
            raise KanzooError(
                "Levenberg-Marquardt requires that each layer is called once, on a (rows, features) input: "
                "use method='lbfgs'."
            )
        self.features = {call.layer: _compute_dense_features(call.layer, call.inputs) for call in self.calls}

    def compute_vjp(self, grad_output: Tensor) -> Tensor:
        """Return each row's vector-Jacobian product, `(rows, parameters)`, for `grad_output`, `(rows, outputs)`."""
        layer_grad_outputs = torch.autograd.grad(
            self.output, [call.output for call in self.calls], grad_output, retain_graph=True, materialize_grads=True
        )
        blocks: dict[Tensor, Tensor] = {}
        for (layer, inputs, _), layer_grad_output in zip(self.calls, layer_grad_outputs, strict=True):
            if (features := self.features[layer]) is not None:
                blocks[cast(Tensor, layer.weight)] = (layer_grad_output[:, :, None] * features[:, None]).flatten(1)
                blocks[cast(Tensor, layer.bias)] = layer_grad_output
            else:
                row_parameters = expand_parameters(layer, len(inputs))
                output = call_with_row_parameters(layer, row_parameters, inputs)
                gradients = torch.autograd.grad(output, list(row_parameters.values()), layer_grad_output)
                for parameter, gradient in zip(get_trainable_parameters(layer), gradients, strict=True):
                    blocks[parameter] = gradient.flatten(1)
        return torch.cat([blocks[parameter] for parameter in self.parameters], dim=1)


def expand_parameters(module: nn.Module, row_count: int) -> dict[str, Tensor]:
    """Return each trainable parameter as a `(row_count, ...)` leaf, so one backward pass gives per-row gradients."""
    return {
        name: parameter.detach().expand(row_count, *parameter.shape).requires_grad_()
        for name, parameter in module.named_parameters()
        if parameter.requires_grad
    }


@torch.enable_grad()
def call_with_row_parameters(module: nn.Module, row_parameters: dict[str, Tensor], x: Tensor) -> Tensor:
    """Call `module` on each row of `x` with that row's entry of `row_parameters`, from `expand_parameters`."""
    return vmap(lambda parameters, row: functional_call(module, parameters, (row,)))(row_parameters, x)


def iterate_row_slices(row_count: int, numel_per_row: int, max_numel: int = 1 << 22) -> Iterator[slice]:
    """Yield consecutive slices of about `max_numel` elements, and of at least 256 rows."""
    slice_length = max(_MIN_SLICE_ROW_COUNT, max_numel // max(1, numel_per_row))
    return (slice(start, start + slice_length) for start in range(0, row_count, slice_length))


def compute_gram_matrix(jacobian: Tensor) -> Tensor:
    """Return `jacobian.T @ jacobian`. It is symmetric, so only the blocks of its lower triangle are computed."""
    block_size = jacobian.shape[1] // 2
    if block_size < _MIN_GRAM_BLOCK_SIZE:
        return jacobian.T @ jacobian
    left, right = jacobian[:, :block_size], jacobian[:, block_size:]
    lower_left = right.T @ left
    top_rows = torch.cat([compute_gram_matrix(left), lower_left.T], dim=1)
    bottom_rows = torch.cat([lower_left, compute_gram_matrix(right)], dim=1)
    return torch.cat([top_rows, bottom_rows])


def _compute_dense_features(layer: nn.Module, x: Tensor) -> Tensor | None:
    """Return the features that `layer.weight` multiplies, or `None` unless `layer` is a `KANLinear` or `nn.Linear`."""
    if isinstance(layer, KANLinear):
        return compute_features(x, layer.basis, layer.knots)
    return x if isinstance(layer, nn.Linear) else None
