"""The KAN convolution: expand the channels into basis features, then apply one ordinary convolution."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from kanzoo.ops.expansion import Expansion, ExpansionOperation
from kanzoo.ops.operation import check_knots
from kanzoo.ops.operators import register_operators
from kanzoo.ops.reference import Gradients, expand


@register_operators
class Conv(ExpansionOperation):
    """Channels come last in `x`, which is already padded, and in the output.

    `weight` is `(out, basis_feature_count * in / groups, *kernel_size)`, and `options` is
    `(groups, *stride, *dilation)`.
    """

    name = "conv"

    def compute_reference(self, x: Tensor, weight: Tensor, bias: Tensor | None, knots: Tensor | None) -> Tensor:
        return self._convolve(expand(x, self.basis, knots, weight.dtype), weight, bias)

    def check_parameters(self, x: Tensor, weight: Tensor, bias: Tensor | None, knots: Tensor | None) -> None:
        check_knots(knots, self.basis, x.shape[-1])

    def get_row_numel(
        self, kernels: Expansion | None, x: Tensor, weight: Tensor, bias: Tensor | None, knots: Tensor | None
    ) -> int:
        # Understated, because a convolution loses more from a small batch than the expansion gains from the cache.
        return x.shape[1:].numel() * self.basis.basis_feature_count // 4

    def create_output(self, x: Tensor, weight: Tensor, bias: Tensor | None, knots: Tensor | None) -> Tensor:
        features = weight.new_empty(*x.shape[:-1], self.basis.basis_feature_count * x.shape[-1])
        return weight.new_empty(self._convolve(features, weight, bias).shape)

    def forward(
        self, kernels: Expansion | None, x: Tensor, weight: Tensor, bias: Tensor | None, knots: Tensor | None
    ) -> Tensor:
        return self._convolve(self._expand(kernels, x, knots, weight.dtype), weight, bias)

    def backward(
        self,
        kernels: Expansion | None,
        grad: Tensor,
        needs_input_grad: Sequence[bool],
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        knots: Tensor | None,
    ) -> Gradients:
        features = self._group_features(self._expand(kernels, x, knots, weight.dtype))
        features_grad, weight_grad, bias_grad = torch.ops.aten.convolution_backward(
            grad.contiguous().movedim(-1, 1), features, weight, [len(weight)], *self._geometry, needs_input_grad[:3]
        )
        x_grad = None
        if needs_input_grad[0]:
            by_group = (
                features_grad.movedim(1, -1)
                .flatten(0, -2)
                .unflatten(1, (self._groups, self.basis.basis_feature_count, -1))
            )
            basis_major = by_group.transpose(1, 2).flatten(1)
            x_grad = self.get_expansion(kernels).backward(basis_major, x.flatten(0, -2), knots).view(x.shape)
        return x_grad, weight_grad if needs_input_grad[1] else None, bias_grad if needs_input_grad[2] else None, None

    @property
    def _groups(self) -> int:
        return self.options[0]

    @property
    def _geometry(self) -> tuple[Any, ...]:
        """The last arguments of `torch.convolution`: stride, padding, dilation, transposed, output padding, groups."""
        axis_count = len(self.options) // 2
        no_padding = [0] * axis_count
        return (
            self.options[1 : 1 + axis_count],
            no_padding,
            self.options[1 + axis_count :],
            False,
            no_padding,
            self._groups,
        )

    def _expand(self, kernels: Expansion | None, x: Tensor, knots: Tensor | None, dtype: torch.dtype) -> Tensor:
        return (
            self.get_expansion(kernels)
            .forward(x.flatten(0, -2), knots, dtype, is_temporary=True)
            .unflatten(0, x.shape[:-1])
        )

    def _convolve(self, features: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return torch.convolution(self._group_features(features), weight, bias, *self._geometry).movedim(1, -1)

    def _group_features(self, features: Tensor) -> Tensor:
        """Return the features with channels second, in channels-last memory, and ordered by group."""
        if self._groups > 1:
            by_feature = torch.unflatten(features, -1, (self.basis.basis_feature_count, self._groups, -1))
            features = by_feature.transpose(-3, -2).flatten(-3)
        return features.contiguous().movedim(-1, 1)
