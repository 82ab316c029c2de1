"""Gram (discrete Chebyshev) polynomials."""

from kanzoo.bases.polynomial import Polynomial
from kanzoo.bases.registry import register_basis
from kanzoo.errors import check_int


@register_basis("gram")
class Gram(Polynomial):
    """Polynomials in `tanh(x)` that are orthonormal over `points` evenly spaced values from -1 to 1."""

    points: int = 32

    def __post_init__(self) -> None:
        super().__post_init__()
        check_int("points (which must exceed the degree)", self.points, self.degree + 1)

    def get_recurrence_coefficients(self, degree: int) -> tuple[float, float, float]:
        next_ratio = self._compute_norm_ratio(degree + 1)
        return 1 / next_ratio, 0, self._compute_norm_ratio(degree) / next_ratio

    def _compute_norm_ratio(self, degree: int) -> float:
        """Return the ratio of the norms of the monic polynomials of `degree` and `degree - 1`."""
        return degree / (self.points - 1) * ((self.points**2 - degree**2) / abs(4 * degree**2 - 1)) ** 0.5
