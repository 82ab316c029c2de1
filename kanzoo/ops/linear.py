"""The dense KAN operation: expand the inputs into basis features, then apply one matrix product."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from kanzoo.ops.expansion import Expansion, ExpansionOperation
from kanzoo.ops.operation import check_knots, check_shape
from kanzoo.ops.operators import register_operators
from kanzoo.ops.reference import Gradients, expand
from kanzoo.ops.scratch import allocate_matrix


@register_operators
class Linear(ExpansionOperation):
    """`x` is `(rows, in)` and `weight` is `(out, basis_feature_count * in)`. The output has the dtype of `weight`."""

    name = "linear"

    def compute_reference(self, x: Tensor, weight: Tensor, bias: Tensor | None, knots: Tensor | None) -> Tensor:
        return F.linear(expand(x, self.basis, knots, weight.dtype), weight, bias)

    def check_parameters(self, x: Tensor, weight: Tensor, bias: Tensor | None, knots: Tensor | None) -> None:
        basis, output_count, column_count = self.basis, weight.shape[0], x.shape[1]
        check_shape("weight", weight, output_count, basis.basis_feature_count * column_count)
        check_shape("bias", bias, output_count)
        check_knots(knots, basis, column_count)

    def get_row_numel(
        self, kernels: Expansion | None, x: Tensor, weight: Tensor, bias: Tensor | None, knots: Tensor | None
    ) -> int:
        return 0 if self.get_expansion(kernels).select_product(x, weight) else weight.shape[1]

    def forward(
        self, kernels: Expansion | None, x: Tensor, weight: Tensor, bias: Tensor | None, knots: Tensor | None
    ) -> Tensor:
        expansion = self.get_expansion(kernels)
        if product := expansion.select_product(x, weight):
            return product.forward(x, weight, bias, knots)
        return F.linear(expansion.forward(x, knots, weight.dtype, is_temporary=True), weight, bias)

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
        expansion = self.get_expansion(kernels)
        bias_grad = grad.sum(0) if needs_input_grad[2] else None
        if product := expansion.select_product(x, weight):
            return *product.backward(grad, needs_input_grad, x, weight, knots), bias_grad, None
        x_grad = weight_grad = None
        if needs_input_grad[0]:
            scratch = allocate_matrix(x, weight.shape[1], weight.dtype, is_temporary=True) if kernels else None
            x_grad = expansion.backward(torch.mm(grad, weight, out=scratch), x, knots)
        if needs_input_grad[1]:
            weight_grad = torch.mm(grad.t(), expansion.forward(x, knots, weight.dtype, is_temporary=True))
        return x_grad, weight_grad, bias_grad, None
