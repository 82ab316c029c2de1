"""Jacobi polynomials."""

from kanzoo.bases.polynomial import Polynomial
from kanzoo.bases.registry import register_basis
from kanzoo.errors import check_number


@register_basis("jacobi")
class Jacobi(Polynomial):
    """Jacobi polynomials in `t = tanh(x)`, orthogonal under the weight `(1 - t)^alpha (1 + t)^beta`."""

    alpha: float = 1.0
    beta: float = 1.0

    def __post_init__(self) -> None:
        super().__post_init__()
        check_number("alpha", self.alpha, -1, 16)
        check_number("beta", self.beta, -1, 16)

    def get_recurrence_coefficients(self, degree: int) -> tuple[float, float, float]:
        alpha, beta = self.alpha, self.beta
        if degree == 0:
            return (alpha + beta + 2) / 2, (alpha - beta) / 2, 0
        index_sum = 2 * degree + alpha + beta
        divisor = 2 * (degree + 1) * (degree + alpha + beta + 1) * index_sum
        return (
            (index_sum + 1) * (index_sum + 2) * index_sum / divisor,
            (index_sum + 1) * (alpha**2 - beta**2) / divisor,
            2 * (degree + alpha) * (degree + beta) * (index_sum + 2) / divisor,
        )
