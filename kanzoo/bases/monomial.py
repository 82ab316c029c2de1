"""Monomials."""

from kanzoo.bases.polynomial import Polynomial
from kanzoo.bases.registry import register_basis


@register_basis("monomial")
class Monomial(Polynomial):
    """Powers of `tanh(x)`."""

    def get_recurrence_coefficients(self, degree: int) -> tuple[float, float, float]:
        return 1, 0, 0
