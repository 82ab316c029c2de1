"""The dense KAN layer, its base class, and its FP8 setting."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import Proxy

from kanzoo.errors import KanzooError
from kanzoo.layers.base import BasisModule, MaskedEdges, OperationCounts, validate_sizes
from kanzoo.layers.initialization import sample_edge_weights
from kanzoo.layers.torch_interop import map_nested, record_forward
from kanzoo.ops import fp8
from kanzoo.ops.dispatch import run_operation
from kanzoo.ops.linear import Linear
from kanzoo.ops.operation import Operation
from kanzoo.ops.precision import to_autocast_dtype


class ProductLayer(BasisModule):
    """A layer that expands its input into basis features and multiplies them by one 2-D `weight`."""

    def __init__(
        self, in_features: int, out_features: int, basis: str, options: dict[str, Any], prototype: Tensor
    ) -> None:
        super().__init__()
        self.in_features, self.out_features = validate_sizes(in_features=in_features, out_features=out_features)
        self.set_basis(basis, options, self.in_features, prototype)

    def allocate_parameters(self, column_count: int, bias: bool, prototype: Tensor) -> None:
        self.weight = nn.Parameter(prototype.new_empty(self.out_features, column_count))
        self.bias = nn.Parameter(prototype.new_empty(self.out_features)) if bias else None
        self.reset_parameters()

    def create_initial_weights(self) -> tuple[Tensor, Tensor]:
        """Return a random weight of shape `(out_features, basis features, inputs)`, and the matching bias."""
        raise NotImplementedError

    def create_operation(self) -> Operation:
        raise NotImplementedError

    def get_masked_weight(self) -> Tensor:
        return self.weight

    def create_initial_tensors(self) -> dict[str, Tensor]:
        weight, bias = self.create_initial_weights()
        tensors = super().create_initial_tensors() | {"weight": weight.flatten(1)}
        if self.bias is not None:
            tensors["bias"] = bias
        return tensors

    def forward(self, x: Tensor) -> Tensor:
        """Apply the layer.

        Args:
            x: The input, of shape `(..., in_features)`.

        Returns:
            The output, of shape `(..., out_features)`.
        """
        if isinstance(x, Proxy):
            return record_forward(ProductLayer, self, x)
        if x.is_nested:
            return map_nested(partial(ProductLayer.forward, self), x)
        y = self.bind_parameters()(self.flatten_rows(x, self.in_features))
        return y if x.ndim == 2 else y.view(*x.shape[:-1], self.out_features)

    def bind_parameters(self) -> Callable[[Tensor], Tensor]:
        """Return the layer as a function of 2-D input. The weights are cast once, for all steps of a recurrence."""
        operation = self.create_operation()
        parameters = self.get_operation_parameters()
        return lambda rows: run_operation(operation, rows, *parameters)

    def get_operation_parameters(self) -> tuple[Tensor | None, ...]:
        """Return the operation's inputs after `x`."""
        weight = to_autocast_dtype(self.get_masked_weight())
        bias = self.bias
        return weight, None if bias is None else to_autocast_dtype(bias), self.knots

    def count_operations(self) -> OperationCounts:
        return OperationCounts(self.weight.numel(), basis_evaluations=self.basis.basis_feature_count * self.in_features)

    def off_grid_share(self, x: Tensor) -> float:
        """Measure the fraction of the input that lies outside the grid.

        Args:
            x: An input of the layer, with the shape that `forward` takes.

        Returns:
            The fraction of the elements of `x`, from 0 to 1. It is 0 for a basis that has no `grid_range`.
        """
        return self.basis.is_off_grid(self.flatten_rows(x, self.in_features), self.knots).float().mean().item()

    def extra_repr(self) -> str:
        return f"{self.in_features}, {self.out_features}, bias={self.bias is not None}, {self.format_basis()}"


class KANLinear(MaskedEdges, ProductLayer):
    """A replacement for `nn.Linear` with a learnable function `w * base(x) + sum_k c_k * B_k(x)` on every edge.

    It maps `(..., in_features)` to `(..., out_features)`.

    Args:
        in_features: The size of the input's last axis.
        out_features: The size of the output's last axis.
        bias: Whether to add a learnable bias.
        basis: A name from `list_bases()`.
        device: The device of the parameters.
        dtype: The dtype of the parameters.
        **options: The options of the basis, such as `grid_size`, `degree` and `base`.

    Attributes:
        weight: The coefficients, of shape `(out_features, basis_feature_count * in_features)`. The layout is
            basis-major: `in_features` columns for the base activation, then as many for each basis function.
        bias: The bias, of shape `(out_features,)`, or `None`.
    """

    uses_fp8 = False

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        *,
        basis: str = "bspline",
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        **options: Any,
    ) -> None:
        prototype = torch.empty(0, device=device, dtype=dtype)
        super().__init__(in_features, out_features, basis, options, prototype)
        self.allocate_parameters(self.basis.basis_feature_count * self.in_features, bias, prototype)

    def create_initial_weights(self) -> tuple[Tensor, Tensor]:
        return sample_edge_weights(self.basis, self.out_features, self.in_features, self.weight)

    def create_operation(self) -> Operation:
        if self.uses_fp8 and self.weight.element_size() <= 4:
            return fp8.LinearFP8(self.basis_key)
        return Linear(self.basis_key)

    def get_coefficients(self) -> Tensor:
        return self.get_masked_weight().unflatten(1, (-1, self.in_features))

    def set_coefficients(self, coefficients: Tensor) -> None:
        self.assign_parameter("weight", coefficients.flatten(1))

    def evaluate_edges(self, x: Tensor, outputs: slice = slice(None)) -> Tensor:
        """Evaluate each edge function. Summing over the last axis and adding the bias gives the layer's output.

        Args:
            x: The input, of shape `(rows, in_features)`.
            outputs: The output features whose edges are evaluated. By default, all of them.

        Returns:
            The values, of shape `(rows, outputs, in_features)`.
        """
        return self.evaluate_functions(x, outputs)


def use_fp8(model: nn.Module, enabled: bool = True, min_width: int = 256, device: torch.device | None = None) -> int:
    """Run the matrix products of a model's wide `KANLinear` layers in FP8.

    The weights do not change, and the setting is not saved with them.

    Args:
        model: The model or layer to modify in place.
        enabled: Whether to use FP8. `False` disables it in every layer.
        min_width: A layer uses FP8 if both dimensions of its `weight` are at least this size and multiples of 16.
        device: The GPU that will run the model. By default, the device of its parameters.

    Returns:
        The number of layers that use FP8.
    """
    layers = [module for module in model.modules() if isinstance(module, KANLinear)]
    fp8_layers = []
    if enabled:
        for parameter in model.parameters():
            fp8.check_support(device or parameter.device)
        fp8_layers = [
            layer
            for layer in layers
            if all(size >= min_width and size % fp8.ALIGNMENT == 0 for size in layer.weight.shape)
        ]
        if not fp8_layers:
            raise KanzooError(
                f"FP8 needs a KANLinear whose weight dimensions are at least {min_width} and multiples of "
                f"{fp8.ALIGNMENT}, and this model has none. Use bf16."
            )
    for layer in layers:
        layer.uses_fp8 = layer in fp8_layers
    return len(fp8_layers)
