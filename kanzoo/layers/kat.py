"""The feed-forward block of the published Kolmogorov-Arnold Transformer (KAT), as the kind `kat`."""

import math
from collections import OrderedDict

import torch
from torch import Tensor, nn

from kanzoo.bases.rational import evaluate_rational
from kanzoo.bases.registry import RATIONAL
from kanzoo.errors import KanzooError
from kanzoo.layers.activation import KANActivation
from kanzoo.layers.feedforward import DEFAULT_SHARED_GROUP_COUNT, FeedForwardFactory, register_feed_forward
from kanzoo.ops.precision import to_compute_dtype


class TermwiseRationalActivation(KANActivation):
    """A rational activation whose denominator is `1 + |b1 u| + ... + |b4 u^4|`. It has no generated kernel.

    The initial coefficients of `basis="rational"` apply unchanged, because their denominators have only even powers.
    """

    def forward(self, x: Tensor, times: Tensor | None = None) -> Tensor:
        rows = to_compute_dtype(self.flatten_rows(x, self.num_features))
        grouped = rows.unflatten(1, (self.groups, -1))
        y = _evaluate_termwise_rational(grouped, self.coefficients.to(rows)[..., None]).reshape(x.shape).to(x.dtype)
        return y if times is None else y * times

    def evaluate_functions(self, x: Tensor, functions: slice = slice(None)) -> Tensor:
        return _evaluate_termwise_rational(x, self.coefficients.to(x))[:, None]


def _evaluate_termwise_rational(x: Tensor, coefficients: Tensor) -> Tensor:
    """Reduce to `evaluate_rational`, by giving each denominator coefficient the sign that makes its term positive."""
    *numerator, b1, b2, b3, b4 = coefficients
    # Autograd gives abs() a derivative of 0 at 0, so a coefficient that starts at 0 would never be trained.
    b1, b2, b3, b4 = (torch.where(value < 0, -value, value) for value in (b1, b2, b3, b4))
    sign = x.sign()
    return evaluate_rational(x, [*numerator, b1 * sign, b2, b3 * sign, b4])


@register_feed_forward("kat")
def build_kat_block(factory: FeedForwardFactory, hidden_size: int) -> nn.Module:
    """The block of imported KAT weights: rational, linear, rational, linear. It needs the basis rational."""
    if factory.basis != RATIONAL:
        raise KanzooError(f"basis must be 'rational', not {factory.basis!r}.")

    def build_activation(size: int, init: str) -> nn.Module:
        groups = factory.groups or math.gcd(DEFAULT_SHARED_GROUP_COUNT, size)
        return TermwiseRationalActivation(size, basis=RATIONAL, groups=groups, init=init)

    return nn.Sequential(
        OrderedDict(
            input_activation=build_activation(factory.model_size, "identity"),
            up=nn.Linear(factory.model_size, hidden_size, factory.bias),
            between=build_activation(hidden_size, factory.init or "silu"),
            down=nn.Linear(hidden_size, factory.model_size, factory.bias),
        )
    )
