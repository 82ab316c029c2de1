"""Bernstein polynomials."""

import math

import torch
from torch import Tensor

from kanzoo.bases.contract import Basis
from kanzoo.bases.registry import register_basis
from kanzoo.errors import check_int

# At higher degrees, the powers fall outside the range of float32.
MAX_DEGREE = 64
_BINOMIALS = [[float(math.comb(degree, k)) for k in range(degree + 1)] for degree in range(MAX_DEGREE + 1)]


@register_basis("bernstein")
class Bernstein(Basis):
    """The Bernstein polynomials of `degree` in `t = (1 + tanh(x)) / 2`. They are positive and sum to 1."""

    degree: int = 6

    def __post_init__(self) -> None:
        super().__post_init__()
        check_int("degree", self.degree, 1, MAX_DEGREE)

    @property
    def size(self) -> int:
        return self.degree + 1

    def functions(self, x: Tensor) -> list[Tensor]:
        # Powers 1 to `degree` of t = sigmoid(2 x) and of its complement 1 - t.
        t_powers = [torch.sigmoid(2 * x)]
        complement_powers = [torch.sigmoid(-2 * x)]
        for powers in (t_powers, complement_powers):
            for _ in range(self.degree - 1):
                powers.append(powers[-1] * powers[0])
        binomials = _BINOMIALS[self.degree]
        interior = [binomials[k] * t_powers[k - 1] * complement_powers[-k - 1] for k in range(1, self.degree)]
        return [complement_powers[-1], *interior, t_powers[-1]]
