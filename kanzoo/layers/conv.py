"""Convolutions with a learnable function at every kernel position."""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Proxy

from kanzoo.bases.registry import to_builtin_value
from kanzoo.errors import KanzooError, check_choice, check_int
from kanzoo.layers.initialization import sample_edge_weights
from kanzoo.layers.linear import ProductLayer
from kanzoo.layers.torch_interop import record_forward
from kanzoo.ops.conv import Conv
from kanzoo.ops.dispatch import run_operation

Size = int | Sequence[int]


class KANConvNd(ProductLayer):
    """The base class of KAN convolutions. It takes the arguments of `nn.ConvNd`, then the basis and its options.

    Each group is a `KANLinear` over unfolded patches, and `weight` concatenates their weights along the first axis.
    The input is padded before it is expanded into basis features, because a basis function can be nonzero at zero.
    """

    spatial_ndim: int

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Size,
        stride: Size = 1,
        padding: Size | str = 0,
        dilation: Size = 1,
        groups: int = 1,
        bias: bool = True,
        padding_mode: str = "zeros",
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        basis: str = "bspline",
        **options: Any,
    ) -> None:
        check_int("in_channels", in_channels)
        check_int("out_channels", out_channels)
        check_int("groups", groups)
        if in_channels % groups or out_channels % groups:
            raise KanzooError(f"groups={groups} must divide in_channels={in_channels} and out_channels={out_channels}.")
        check_choice("padding_mode", padding_mode, ("zeros", "reflect", "replicate", "circular"))
        prototype = torch.empty(0, device=device, dtype=dtype)
        super().__init__(in_channels, out_channels, basis, options, prototype)
        self.in_channels = self.in_features
        self.out_channels = self.out_features
        self.groups = int(groups)
        self.kernel_size = self._expand_size("kernel_size", kernel_size)
        self.stride = self._expand_size("stride", stride)
        self.dilation = self._expand_size("dilation", dilation)
        self.padding = padding if isinstance(padding, str) else self._expand_size("padding", padding, minimum=0)
        self.padding_mode = padding_mode
        self.channel_axis = -self.spatial_ndim - 1
        # The distance between the first and the last kernel position on each axis.
        # Pickled layers hold these names: the extent of the dilated kernel on each axis, the widths for `F.pad`, and
        # the number of inputs in one patch.
        self._reach = [step * (size - 1) for size, step in zip(self.kernel_size, self.dilation, strict=True)]
        self._margins = self._compute_pad_widths()
        self._taps = self.in_channels // self.groups * math.prod(self.kernel_size)
        self.allocate_parameters(self.basis.basis_feature_count * self._taps, bias, prototype)

    def _expand_size(self, name: str, value: Size, minimum: int = 1) -> tuple[int, ...]:
        """Validate the argument `name`, and return one size for each spatial axis."""
        sizes = to_builtin_value(value)
        if not isinstance(sizes, tuple):
            sizes = (sizes,) * self.spatial_ndim
        if len(sizes) != self.spatial_ndim:
            raise KanzooError(f"{name} must be an integer or a sequence of length {self.spatial_ndim}, not {value!r}.")
        for size in sizes:
            check_int(name, size, minimum)
        return sizes

    def _compute_pad_widths(self) -> list[tuple[int, int]]:
        """Return the padding before and after each spatial axis."""
        if not isinstance(self.padding, str):
            return [(size, size) for size in self.padding]
        check_choice("padding", self.padding, ("same", "valid"))
        if self.padding == "valid":
            return [(0, 0)] * self.spatial_ndim
        if max(self.stride) > 1:
            raise KanzooError(f"padding='same' needs stride 1, not {self.stride}. Pass padding as an integer.")
        return [(span // 2, span - span // 2) for span in self._reach]

    def create_initial_weights(self) -> tuple[Tensor, Tensor]:
        return sample_edge_weights(self.basis, self.out_channels, self._taps, self.weight)

    def _pad_input(self, x: Tensor) -> Tensor:
        batch = self._to_batch(x)
        pad_widths = [size for pair in reversed(self._margins) for size in pair]
        mode = "constant" if self.padding_mode == "zeros" else self.padding_mode
        return F.pad(batch, pad_widths, mode) if any(pad_widths) else batch

    def forward(self, x: Tensor) -> Tensor:
        """Apply the convolution.

        Args:
            x: The input, of shape `(batch, in_channels, *spatial)` or `(in_channels, *spatial)`.

        Returns:
            The output, with `out_channels` channels and the spatial shape that `nn.ConvNd` gives.
        """
        if isinstance(x, Proxy):
            return record_forward(KANConvNd, self, x)
        batch = self._pad_input(x)
        weight, bias, knots = self.get_operation_parameters()
        assert weight is not None
        operation = Conv(self.basis_key, [self.groups, *self.stride, *self.dilation])
        weight = weight.view(self.out_channels, -1, *self.kernel_size)
        y = run_operation(operation, batch.movedim(1, -1), weight, bias, knots)
        if x.ndim < batch.ndim:
            return y[0].movedim(-1, 0).contiguous()
        y = y.movedim(-1, 1)
        # As in nn.ConvNd, the output is channels-last only if the input is.
        is_channels_last = x.stride(1) == 1 and x.shape[1] > 1
        return y if is_channels_last else y.contiguous()

    def _to_batch(self, x: Tensor) -> Tensor:
        """Validate the shape of `x`, and add a batch axis if it has none."""
        ndim = self.spatial_ndim
        if x.ndim not in (ndim + 1, ndim + 2) or x.shape[-ndim - 1] != self.in_channels:
            raise KanzooError(
                f"{type(self).__name__} takes {self.in_channels} channels, followed by {ndim} spatial axes, "
                f"but got shape {tuple(x.shape)}."
            )
        for size, pad_widths, span in zip(x.shape[-ndim:], self._margins, self._reach, strict=True):
            if size + sum(pad_widths) <= span:
                raise KanzooError(f"An input of shape {tuple(x.shape)} is smaller than the kernel. Add padding.")
        return x if x.ndim == ndim + 2 else x[None]

    def get_basis_inputs(self, x: Tensor) -> Tensor:
        return super().get_basis_inputs(self._pad_input(x))

    def get_coefficients(self) -> Tensor:
        """Return the coefficients as `(functions of each channel, basis features, in_channels)`.

        Function `output * prod(kernel_size) + position` belongs to that kernel position and output of the group.
        """
        group_outputs = self.out_channels // self.groups
        group_inputs = self.in_channels // self.groups
        weight = self.get_masked_weight()
        grouped = weight.view(self.groups, group_outputs, -1, group_inputs, math.prod(self.kernel_size))
        return grouped.permute(1, 4, 2, 0, 3).flatten(3).flatten(0, 1)

    def set_coefficients(self, coefficients: Tensor) -> None:
        self.assign_parameter("weight", self._to_weight_layout(coefficients).flatten(1))

    def get_masked_weight(self) -> Tensor:
        if self.mask is None:
            return self.weight
        mask = self._to_weight_layout(self.mask[:, None])
        return (self.weight.view(self.out_channels, -1, self._taps) * mask).flatten(1)

    def _to_weight_layout(self, coefficients: Tensor) -> Tensor:
        """Reorder the layout of `get_coefficients` to `(out_channels, basis features, inputs in one patch)`."""
        grouped = coefficients.unflatten(2, (self.groups, -1)).unflatten(0, (self.out_channels // self.groups, -1))
        return grouped.permute(3, 0, 2, 4, 1).reshape(self.out_channels, -1, self._taps)

    def expand_to_functions(self, per_output: Tensor) -> Tensor:
        per_position = per_output.view(self.groups, -1).T.repeat_interleave(math.prod(self.kernel_size), 0)
        return per_position.repeat_interleave(self.in_channels // self.groups, 1)

    def off_grid_share(self, x: Tensor) -> float:
        return super().off_grid_share(self._to_batch(x).movedim(1, -1))

    def extra_repr(self) -> str:
        names = ("kernel_size", "stride", "padding", "dilation", "groups", "padding_mode")
        return ", ".join([super().extra_repr(), *(f"{name}={getattr(self, name)!r}" for name in names)])


class KANConv1d(KANConvNd):
    """A 1-D convolution with a learnable function at every kernel position. It takes the arguments of `nn.Conv1d`.

    It maps `(batch, in_channels, length)` to `(batch, out_channels, out_length)`.
    The batch axis is optional. The result equals a `KANLinear` over unfolded patches, so the functions are also
    applied to the padding.

    Args:
        in_channels: The number of input channels.
        out_channels: The number of output channels.
        kernel_size: The size of the kernel, as an integer or one integer for each spatial axis.
        stride: The stride, in the same form.
        padding: The padding on each side, in the same form, or `"same"` or `"valid"`.
        dilation: The spacing between kernel positions, in the same form.
        groups: The number of independent channel groups. It must divide `in_channels` and `out_channels`.
        bias: Whether to add a learnable bias.
        padding_mode: `"zeros"`, `"reflect"`, `"replicate"` or `"circular"`.
        device: The device of the parameters.
        dtype: The dtype of the parameters.
        basis: A name from `list_bases()`.
        **options: The options of the basis, such as `grid_size`, `degree` and `base`.
    """

    spatial_ndim = 1


class KANConv2d(KANConvNd):
    """A 2-D convolution with a learnable function at every kernel position. It takes the arguments of `nn.Conv2d`.

    It maps `(batch, in_channels, height, width)` to `(batch, out_channels, out_height, out_width)`.
    The batch axis is optional. The result equals a `KANLinear` over unfolded patches, so the functions are also
    applied to the padding.

    Args:
        in_channels: The number of input channels.
        out_channels: The number of output channels.
        kernel_size: The size of the kernel, as an integer or one integer for each spatial axis.
        stride: The stride, in the same form.
        padding: The padding on each side, in the same form, or `"same"` or `"valid"`.
        dilation: The spacing between kernel positions, in the same form.
        groups: The number of independent channel groups. It must divide `in_channels` and `out_channels`.
        bias: Whether to add a learnable bias.
        padding_mode: `"zeros"`, `"reflect"`, `"replicate"` or `"circular"`.
        device: The device of the parameters.
        dtype: The dtype of the parameters.
        basis: A name from `list_bases()`.
        **options: The options of the basis, such as `grid_size`, `degree` and `base`.
    """

    spatial_ndim = 2


class KANConv3d(KANConvNd):
    """A 3-D convolution with a learnable function at every kernel position. It takes the arguments of `nn.Conv3d`.

    It maps `(batch, in_channels, depth, height, width)` to `(batch, out_channels, out_depth, out_height, out_width)`.
    The batch axis is optional. The result equals a `KANLinear` over unfolded patches, so the functions are also
    applied to the padding.

    Args:
        in_channels: The number of input channels.
        out_channels: The number of output channels.
        kernel_size: The size of the kernel, as an integer or one integer for each spatial axis.
        stride: The stride, in the same form.
        padding: The padding on each side, in the same form, or `"same"` or `"valid"`.
        dilation: The spacing between kernel positions, in the same form.
        groups: The number of independent channel groups. It must divide `in_channels` and `out_channels`.
        bias: Whether to add a learnable bias.
        padding_mode: `"zeros"`, `"reflect"`, `"replicate"` or `"circular"`.
        device: The device of the parameters.
        dtype: The dtype of the parameters.
        basis: A name from `list_bases()`.
        **options: The options of the basis, such as `grid_size`, `degree` and `base`.
    """

    spatial_ndim = 3
