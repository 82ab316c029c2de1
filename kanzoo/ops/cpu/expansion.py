"""The `expand` primitive on a CPU."""

import torch
from torch import Tensor

from kanzoo.ops.basis_keys import get_basis
from kanzoo.ops.cpu.launch import Loop
from kanzoo.ops.cpu.splines import SplineExpansion
from kanzoo.ops.expansion import Expansion
from kanzoo.ops.precision import to_buffer
from kanzoo.ops.programs import Programs, trace_expansion
from kanzoo.ops.scratch import allocate_matrix
from kanzoo.ops.splines import is_builtin_spline


def create_kernels(formula_key: str, dtype: torch.dtype, max_feature_count: int) -> Expansion:
    basis = get_basis(formula_key)
    if is_builtin_spline(basis):
        return SplineExpansion(basis, dtype)
    return FormulaExpansion(trace_expansion(basis, dtype, max_feature_count), dtype)


class FormulaExpansion:
    def __init__(self, programs: Programs, dtype: torch.dtype) -> None:
        self.feature_count, self.dtype = programs.output_count, dtype
        self._forward = Loop("loops.expand_forward", programs.values)
        self._backward = Loop("loops.expand_backward", programs.gradients, self.feature_count)

    def forward(self, x: Tensor, knots: Tensor | None, dtype: torch.dtype, is_temporary: bool = False) -> Tensor:
        features = allocate_matrix(x, self.feature_count * x.shape[1], self.dtype, is_temporary)
        self._forward.launch(*x.shape, to_buffer(x, self.dtype), features, x.shape[1], features.shape[1])
        return features.to(dtype)

    def backward(self, features_grad: Tensor, x: Tensor, knots: Tensor | None) -> Tensor:
        x_grad = x.new_empty(x.shape, dtype=self.dtype)
        buffers = to_buffer(x, self.dtype), to_buffer(features_grad, self.dtype), x_grad
        self._backward.launch(*x.shape, *buffers, x.shape[1], self.feature_count * x.shape[1])
        return x_grad

    def select_product(self, x: Tensor, weight: Tensor) -> None:
        return None
