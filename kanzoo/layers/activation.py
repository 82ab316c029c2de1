"""Learnable activation functions, one for each channel or group of channels."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import Proxy

from kanzoo.bases.activations import check_activation, get_activation
from kanzoo.bases.rational import INITIAL_COEFFICIENTS
from kanzoo.bases.registry import RATIONAL
from kanzoo.errors import KanzooError, check_choice, check_int
from kanzoo.layers.base import BasisModule, OperationCounts, validate_sizes
from kanzoo.layers.families import get_activation_options, resolve_basis_options
from kanzoo.layers.torch_interop import map_nested, record_forward
from kanzoo.ops.channelwise import Channelwise
from kanzoo.ops.dispatch import run_operation

_MAX_AXIS_COUNT = 64


class KANActivation(BasisModule):
    """A learnable activation function for each channel, or for each group of channels.

    Args:
        num_features: The number of channels, which is the size of the input's axis `channel_dim`.
        channel_dim: The axis of the channels, such as 1 for images of shape `(batch, channels, height, width)`.
        basis: A name from `list_bases()`, or `"rational"`.
        groups: The number of functions. Each is shared by `num_features / groups` consecutive channels.
            By default, each channel has its own function.
        init: The activation to which every function is initialized: `"gelu"`, `"gelu_tanh"`, `"gelu_new"`, `"silu"`,
            `"relu"` or `"identity"`. It replaces the `base` option of the basis. `"rational"` approximates it.
            The other bases also take `"hardsigmoid"`, `"hardswish"`, `"mish"`, `"quick_gelu"`, `"relu2"`, `"relu6"`,
            `"sigmoid"`, `"softplus"`, `"tanh"`, `"zero"` and, with any setting, `"elu(1.0)"` and `"leaky_relu(0.2)"`.
        device: The device of the parameters.
        dtype: The dtype of the parameters.
        **options: The options of the basis, such as `grid_size` and `degree`, except `base`.

    Attributes:
        coefficients: The parameter, of shape `(basis_feature_count, groups)`, or `(10, groups)` for `"rational"`.
    """

    def __init__(
        self,
        num_features: int,
        *,
        channel_dim: int = -1,
        basis: str = "bspline",
        groups: int | None = None,
        init: str = "gelu",
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        **options: Any,
    ) -> None:
        super().__init__()
        groups = num_features if groups is None else groups
        self.num_features, self.groups = validate_sizes(num_features=num_features, groups=groups)
        if num_features % groups:
            raise KanzooError(f"groups={groups} does not divide num_features={num_features}. Choose a divisor.")
        check_activation("init", init)
        check_int("channel_dim", channel_dim, -_MAX_AXIS_COUNT, _MAX_AXIS_COUNT - 1)
        self.channel_axis = int(channel_dim)
        if "base" in options:
            raise KanzooError("KANActivation has no option 'base'. Set its base activation with `init`.")
        self.init = init
        prototype = torch.empty(0, device=device, dtype=dtype)
        if basis == RATIONAL:
            resolve_basis_options(basis, options)
            check_choice("init of a rational function", init, INITIAL_COEFFICIENTS)
            self.basis_name = self.basis_key = basis
            self.knots = None
        else:
            self.set_basis(basis, options | {"base": init}, self.groups, prototype)
        self.coefficients = nn.Parameter(prototype.new_empty(len(self._get_initial_coefficients()), self.groups))
        self.reset_parameters()

    @property
    def channel_dim(self) -> int:
        """The axis of the channels in the input and the output."""
        return self.channel_axis

    def evaluate_initial_activation(self, x: Tensor) -> Tensor:
        """Evaluate the activation `init`, to which every function was initialized.

        Args:
            x: A floating-point tensor of any shape.

        Returns:
            A tensor with the shape of `x`.
        """
        return get_activation(self.init)(x)

    def _get_initial_coefficients(self) -> tuple[float, ...]:
        if self.is_linear_in_parameters:
            return (1.0,) + (0.0,) * self.basis.size
        return INITIAL_COEFFICIENTS[self.init]

    def create_initial_tensors(self) -> dict[str, Tensor]:
        coefficients = self.coefficients.new_tensor(self._get_initial_coefficients())
        return super().create_initial_tensors() | {"coefficients": coefficients[:, None]}

    def forward(self, x: Tensor, times: Tensor | None = None) -> Tensor:
        """Apply each channel's function, and optionally multiply the result by a gate.

        Args:
            x: A floating-point input whose axis `channel_dim` has size `num_features`.
            times: A gate that broadcasts to the shape of `x`. Passing it gives `self(x) * times` in one operation,
                which saves fewer tensors for the backward pass.

        Returns:
            A tensor with the shape and dtype of `x`.
        """
        if isinstance(x, Proxy):
            return record_forward(KANActivation, self, x, times)
        if x.is_nested:
            return map_nested(partial(KANActivation.forward, self), x, times)
        if not x.is_floating_point():
            raise KanzooError(f"KANActivation takes floating-point input, not {x.dtype}. Convert it with .float().")
        axis = self.channel_axis
        if axis == -1:
            return self._apply_to_last_axis(x, times)
        if not -x.ndim <= axis < x.ndim or x.shape[axis] != self.num_features:
            raise KanzooError(
                f"KANActivation takes {self.num_features} features on axis {axis}, but got shape {tuple(x.shape)}."
            )
        gate = None if times is None else times.expand_as(x).movedim(axis, -1)
        y = self._apply_to_last_axis(x.movedim(axis, -1), gate).movedim(-1, axis)
        # A caller may use `view` on the output if it could on the input.
        return y.contiguous() if x.is_contiguous() else y

    def _apply_to_last_axis(self, x: Tensor, times: Tensor | None) -> Tensor:
        rows = self.flatten_rows(x, self.num_features)
        if times is not None:
            times = times.expand_as(x).reshape(rows.shape)
        knots = None if self.knots is None else self._expand_to_channels(self.knots.T).T
        coefficients = self._expand_to_channels(self._get_masked_coefficients())
        y = run_operation(Channelwise(self.basis_key), rows, times, coefficients, knots)
        return y if x.ndim == 2 else y.view(x.shape)

    def get_basis_inputs(self, x: Tensor) -> Tensor:
        return super().get_basis_inputs(x).unflatten(1, (self.groups, -1)).mT.flatten(0, 1)

    def get_coefficients(self) -> Tensor:
        return self._get_masked_coefficients()[None]

    def _get_masked_coefficients(self) -> Tensor:
        return self.coefficients if self.mask is None else self.coefficients * self.mask

    def set_coefficients(self, coefficients: Tensor) -> None:
        self.assign_parameter("coefficients", coefficients[0])

    def expand_to_functions(self, per_output: Tensor) -> Tensor:
        return per_output.view(1, self.groups, -1).sum(2)

    def evaluate_functions(self, x: Tensor, functions: slice = slice(None)) -> Tensor:
        if self.is_linear_in_parameters:
            return super().evaluate_functions(x, functions)
        coefficients = self._get_masked_coefficients().to(x)
        return Channelwise(self.basis_key).compute_reference(x, None, coefficients, None)[:, None]

    def count_operations(self) -> OperationCounts:
        term_count = self.num_features * len(self.coefficients)
        return OperationCounts(term_count, basis_evaluations=term_count if self.is_linear_in_parameters else 0)

    def _expand_to_channels(self, per_group: Tensor) -> Tensor:
        """Repeat the columns of a `(rows, groups)` tensor to give `(rows, num_features)`."""
        if self.groups == self.num_features:
            return per_group
        return per_group[..., None].expand(-1, -1, self.num_features // self.groups).flatten(1)

    def get_options(self) -> dict[str, Any]:
        return get_activation_options(self.basis.get_options()) if self.is_linear_in_parameters else {}

    def extra_repr(self) -> str:
        channel_dim = "" if self.channel_dim == -1 else f", channel_dim={self.channel_dim}"
        return f"{self.num_features}{channel_dim}, groups={self.groups}, init={self.init!r}, {self.format_basis()}"
