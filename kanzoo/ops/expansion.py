"""The `expand` primitive, on which the linear, convolution and recurrent operations are built."""

from collections.abc import Sequence
from typing import Protocol

import torch
from torch import Tensor

from kanzoo.bases import Basis
from kanzoo.ops import backend
from kanzoo.ops.basis_keys import get_basis, get_basis_key
from kanzoo.ops.operation import Operation, check_knots
from kanzoo.ops.reference import Gradients, ReferenceExpansion


class Product(Protocol):
    """Kernels for an entire linear layer, which never write the features to memory."""

    def forward(self, x: Tensor, weight: Tensor, bias: Tensor | None, knots: Tensor | None) -> Tensor: ...

    def backward(
        self, grad: Tensor, needs_input_grad: Sequence[bool], x: Tensor, weight: Tensor, knots: Tensor | None
    ) -> Gradients:
        """Return the gradients of `x` and of `weight`."""


class Expansion(Protocol):
    """Computes the basis features of `x`, and the gradient of `x` from theirs.

    `x` is `(rows, columns)`, the features are `(rows, basis_feature_count * columns)`, and `knots` has a row for each
    column. An implementation may also define `quantize_matrix` and `quantize_features`, which `kanzoo.ops.fp8` then
    calls in place of its conversion in plain torch.
    """

    def forward(self, x: Tensor, knots: Tensor | None, dtype: torch.dtype, is_temporary: bool = False) -> Tensor:
        """Return the features in `dtype`. If `is_temporary`, they may be in memory that the next call overwrites."""

    def backward(self, features_grad: Tensor, x: Tensor, knots: Tensor | None) -> Tensor:
        """Return the gradient of `x`."""

    def select_product(self, x: Tensor, weight: Tensor) -> Product | None:
        """Return the kernels that are faster on these shapes than `forward` and a matrix product, if there are any."""


class ExpansionOperation(Operation):
    """An operation on `(x, weight, bias, knots)` that multiplies the features of `x` by `weight`."""

    primitive = "expansion"

    @property
    def basis(self) -> Basis:
        return get_basis(self.formula_key)

    def get_expansion(self, kernels: Expansion | None) -> Expansion:
        return kernels or ReferenceExpansion(self.basis)


@torch.no_grad()
def compute_features(x: Tensor, basis: Basis, knots: Tensor | None) -> Tensor:
    """Return the features of a 2-D `x` in its dtype, outside autograd."""
    check_knots(knots, basis, x.shape[1])
    return backend.call_with_kernels(
        lambda kernels: (kernels or ReferenceExpansion(basis)).forward(x, knots, x.dtype),
        "expansion",
        get_basis_key(basis),
        x,
        knots,
    )
