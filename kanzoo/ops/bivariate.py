"""The bivariate KAN operation: expand the inputs, multiply each pair's features, then apply one matrix product."""

import torch
import torch.nn.functional as F
from torch import Tensor

from kanzoo.ops.basis_keys import get_basis
from kanzoo.ops.operation import Operation
from kanzoo.ops.precision import to_compute_dtype


class Bivariate(Operation):
    """`x` is `(rows, in)`, `pairs` is `(2, pair_count)`, and `weight` is as in `KANBivariate`. It has no kernels."""

    def compute_reference(
        self, x: Tensor, weight: Tensor, bias: Tensor | None, knots: Tensor | None, pairs: Tensor
    ) -> Tensor:
        basis = get_basis(self.formula_key)
        stacked = torch.stack(basis.planes(to_compute_dtype(x), knots), dim=1)
        first, second = (stacked.index_select(2, indices) for indices in pairs)
        base_count = basis.basis_feature_count - basis.size
        products = (first[:, base_count:, None] * second[:, None, base_count:]).flatten(1, 2)
        features = torch.cat([first[:, :base_count], second[:, :base_count], products], dim=1)
        return F.linear(features.flatten(1).to(weight.dtype), weight, bias)

    def get_row_numel(self, kernels: object, x: Tensor, weight: Tensor, *_: Tensor | None) -> int:
        return weight.shape[1]
