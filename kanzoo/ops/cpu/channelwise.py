"""The `channelwise function` primitive on a CPU."""

from collections.abc import Sequence

import torch
from torch import Tensor

from kanzoo.bases.registry import RATIONAL
from kanzoo.ops.basis_keys import get_basis
from kanzoo.ops.cpu.launch import Loop, split_into_chunks
from kanzoo.ops.cpu.splines import SplineChannelwise
from kanzoo.ops.precision import to_buffers
from kanzoo.ops.programs import Programs, trace_channelwise
from kanzoo.ops.reference import Gradients
from kanzoo.ops.splines import is_builtin_spline


class FormulaChannelwise:
    def __init__(self, programs: Programs, dtype: torch.dtype) -> None:
        self.dtype = dtype
        # The first two gradients are those of `x` and `gate`.
        coefficient_count = len(programs.gradients.outputs) - 2
        self._forward = Loop("loops.channelwise_forward", programs.values, coefficient_count)
        self._backward = Loop("loops.channelwise_backward", programs.gradients, coefficient_count)

    def forward(self, x: Tensor, gate: Tensor | None, coefficients: Tensor, knots: None) -> Tensor:
        y = x.new_empty(x.shape, dtype=self.dtype)
        self._forward.launch(*x.shape, *to_buffers(x, gate, coefficients, dtype=self.dtype), y, x.shape[1])
        return y.to(x.dtype)

    def backward(
        self, grad: Tensor, _: Sequence[bool], x: Tensor, gate: Tensor | None, coefficients: Tensor, knots: None
    ) -> Gradients:
        chunk_count, chunk_rows = split_into_chunks(len(x))
        x_grad = x.new_empty(x.shape, dtype=self.dtype)
        gate_grad = None if gate is None else torch.empty_like(x_grad)
        partials = x_grad.new_zeros(chunk_count, *coefficients.shape)
        buffers = *to_buffers(x, gate, coefficients, grad, dtype=self.dtype), x_grad, gate_grad, partials
        self._backward.launch(chunk_count, chunk_rows * x.shape[1], *buffers, *x.shape, chunk_rows)
        return x_grad, gate_grad, partials.sum(0), None


def create_kernels(
    formula_key: str, dtype: torch.dtype, max_feature_count: int
) -> FormulaChannelwise | SplineChannelwise:
    basis = None if formula_key == RATIONAL else get_basis(formula_key)
    if is_builtin_spline(basis):
        return SplineChannelwise(basis, dtype)
    return FormulaChannelwise(trace_channelwise(basis, dtype, max_feature_count), dtype)
