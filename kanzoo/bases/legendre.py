"""Legendre polynomials."""

from kanzoo.bases.polynomial import Polynomial
from kanzoo.bases.registry import register_basis


@register_basis("legendre")
class Legendre(Polynomial):
    """Legendre polynomials in `tanh(x)`."""

    def get_recurrence_coefficients(self, degree: int) -> tuple[float, float, float]:
        return (2 * degree + 1) / (degree + 1), 0, degree / (degree + 1)
