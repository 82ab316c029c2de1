"""A layer of learnable bivariate functions."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from kanzoo.errors import KanzooError, check_choice, check_int
from kanzoo.layers.initialization import sample_bivariate_weights
from kanzoo.layers.linear import ProductLayer
from kanzoo.ops.bivariate import Bivariate
from kanzoo.ops.operation import Operation

MAX_PAIR_COUNT = 1 << 20


class KANBivariate(ProductLayer):
    """A layer in which each output is a sum of learnable bivariate functions, one for each pair of inputs.

    The function of a pair `(a, b)` is `w_a * base(a) + w_b * base(b) + sum_jk c_jk * B_j(a) * B_k(b)`. The layer maps
    `(..., in_features)` to `(..., out_features)`.

    Args:
        in_features: The size of the input's last axis.
        out_features: The size of the output's last axis.
        bias: Whether to add a learnable bias.
        basis: A name from `list_bases()`.
        pairs: `"adjacent"` (0 with 1, 2 with 3, and an unpaired last input with 0), `"all"`, or a list of pairs of
            input indices.
        device: The device of the parameters.
        dtype: The dtype of the parameters.
        **options: The options of the basis, such as `grid_size`, `degree` and `base`.

    Attributes:
        weight: The coefficients, of shape `(out_features, (2 + basis.size^2) * pair_count)`. There are `pair_count`
            columns for each of the two base activations, if there is a `base`, then as many for each product.
        pairs: The input indices, of shape `(2, pair_count)`.
    """

    pairs: Tensor
    is_univariate = False

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        *,
        basis: str = "bspline",
        pairs: str | Sequence[Sequence[int]] = "adjacent",
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        **options: Any,
    ) -> None:
        prototype = torch.empty(0, device=device, dtype=dtype)
        super().__init__(in_features, out_features, basis, options, prototype)
        self._given_pairs = _resolve_pairs(pairs, self.in_features)
        # This layer is never masked, and `torch.export` fails if two buffers that are `None` precede a tensor.
        del self.mask
        self.mask = None
        self.register_buffer("pairs", prototype.new_empty(2, len(self._given_pairs), dtype=torch.long))
        feature_count = self.basis.size**2 + (0 if self.basis.base is None else 2)
        self.allocate_parameters(feature_count * len(self._given_pairs), bias, prototype)

    def create_initial_weights(self) -> tuple[Tensor, Tensor]:
        return sample_bivariate_weights(self.basis, self.out_features, len(self._given_pairs), self.weight)

    def create_initial_tensors(self) -> dict[str, Tensor]:
        return super().create_initial_tensors() | {"pairs": self.pairs.new_tensor(self._given_pairs).T}

    def create_operation(self) -> Operation:
        return Bivariate(self.basis_key)

    def get_operation_parameters(self) -> tuple[Tensor | None, ...]:
        return *super().get_operation_parameters(), self.pairs


def _resolve_pairs(pairs: str | Sequence[Sequence[int]], in_features: int) -> list[tuple[int, int]]:
    if isinstance(pairs, str):
        check_choice("pairs", pairs, ("adjacent", "all"))
        if pairs == "adjacent" or in_features == 1:
            return [(index, (index + 1) % in_features) for index in range(0, in_features, 2)]
        check_int("The number of pairs", in_features * (in_features - 1) // 2, 1, MAX_PAIR_COUNT)
        return list(itertools.combinations(range(in_features), 2))
    if len(pairs) == 0 or any(not hasattr(pair, "__len__") or len(pair) != 2 for pair in pairs):
        raise KanzooError(f"pairs must list pairs of input indices, such as [(0, 1), (0, 2)], not {pairs!r}.")
    for index in itertools.chain.from_iterable(pairs):
        check_int("Each index in pairs", index, 0, in_features - 1)
    return [(int(first), int(second)) for first, second in pairs]
