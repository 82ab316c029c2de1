"""The base class of polynomial bases that follow a three-term recurrence."""

from abc import abstractmethod
from dataclasses import dataclass

import torch
from torch import Tensor

from kanzoo.bases.contract import Basis
from kanzoo.errors import check_int

MAX_DEGREE = 128


@dataclass(frozen=True, kw_only=True)
class Polynomial(Basis):
    """Polynomials of degree 0 to `degree` in `t = tanh(x)`, which maps every input into (-1, 1)."""

    degree: int = 3

    def __post_init__(self) -> None:
        super().__post_init__()
        check_int("degree", self.degree, 1, MAX_DEGREE)

    @property
    def size(self) -> int:
        return self.degree + 1

    @abstractmethod
    def get_recurrence_coefficients(self, degree: int) -> tuple[float, float, float]:
        """Return `(a, b, c)` such that `P[n + 1] = (a t + b) P[n] - c P[n - 1]` for `n = degree`.

        The recurrence starts from `P[0] = 1` and `P[-1] = 0`.
        """

    def functions(self, x: Tensor) -> list[Tensor]:
        t = torch.tanh(x)
        values = [torch.ones_like(t)]
        for degree in range(self.degree):
            a, b, c = self.get_recurrence_coefficients(degree)
            # The branches skip multiplications by 1 and additions of 0.
            value = t if a == 1 else a * t
            if b != 0:
                value = value + b
            if degree > 0:
                value = value * values[degree]
                if c != 0:
                    value = torch.sub(value, values[degree - 1], alpha=c)
            values.append(value)
        return values
