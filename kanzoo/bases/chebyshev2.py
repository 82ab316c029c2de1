"""Chebyshev polynomials of the second kind."""

from kanzoo.bases.polynomial import Polynomial
from kanzoo.bases.registry import register_basis


@register_basis("chebyshev2")
class Chebyshev2(Polynomial):
    """Chebyshev polynomials of the second kind in `tanh(x)`."""

    def get_recurrence_coefficients(self, degree: int) -> tuple[float, float, float]:
        return 2, 0, 1
