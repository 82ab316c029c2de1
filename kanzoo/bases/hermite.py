"""Hermite polynomials."""

from kanzoo.bases.polynomial import Polynomial
from kanzoo.bases.registry import register_basis


@register_basis("hermite")
class Hermite(Polynomial):
    """The probabilists' Hermite polynomials `He_n(tanh(x)) / sqrt(n!)`, normalized to a magnitude near 1."""

    def get_recurrence_coefficients(self, degree: int) -> tuple[float, float, float]:
        return (degree + 1) ** -0.5, 0, (degree / (degree + 1)) ** 0.5
