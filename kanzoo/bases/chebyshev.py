"""Chebyshev polynomials of the first kind."""

from kanzoo.bases.polynomial import Polynomial
from kanzoo.bases.registry import register_basis


@register_basis("chebyshev")
class Chebyshev(Polynomial):
    """Chebyshev polynomials of the first kind in `tanh(x)` (ChebyKAN)."""

    def get_recurrence_coefficients(self, degree: int) -> tuple[float, float, float]:
        return (1 if degree == 0 else 2), 0, 1
