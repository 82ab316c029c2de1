"""B-splines on uniform knots."""

import math
from fractions import Fraction

import torch
from torch import Tensor

from kanzoo.bases.contract import GridBasis, ValuesAndDerivatives
from kanzoo.bases.registry import register_basis
from kanzoo.errors import check_int

# Cancellation in the truncated power formula grows with the degree. At degree 15, float32 keeps four digits.
MAX_DEGREE = 15

# The cardinal B-spline is `sum_j POWER_WEIGHTS[degree][j] * max(t - j, 0)^degree`,
# where `t` is the distance from either end of its support.
POWER_WEIGHTS = [
    [Fraction((-1) ** j * math.comb(degree + 1, j), math.factorial(degree)) for j in range(degree + 1)]
    for degree in range(MAX_DEGREE + 1)
]
# Measured from the nearer end of the support, only the first half of the terms can be nonzero.
_HALF_POWER_WEIGHTS = [
    [float(weight) for weight in weights[: degree // 2 + 1]] for degree, weights in enumerate(POWER_WEIGHTS)
]


@register_basis("bspline")
class BSpline(GridBasis):
    """B-splines of `degree` on `grid_size` equal intervals. They decay to zero over `degree` more on each side."""

    degree: int = 3

    def __post_init__(self) -> None:
        super().__post_init__()
        check_int("degree", self.degree, 0, MAX_DEGREE)

    @property
    def size(self) -> int:
        return self.grid_size + self.degree

    @property
    def spacing(self) -> float:
        """The distance between adjacent knots."""
        return (self.grid_range[1] - self.grid_range[0]) / self.grid_size

    def _to_grid_position(self, x: Tensor) -> Tensor:
        """Return `x` in knot spacings from the start of the grid. Function `k` has the support [k - degree, k + 1]."""
        return (x - self.grid_range[0]) * (1 / self.spacing)

    def _get_centers(self) -> list[float]:
        return [k + (1 - self.degree) / 2 for k in range(self.size)]

    def _get_power_terms(self) -> list[tuple[float, float]]:
        """Return `(weight, radius)` pairs. A B-spline sums `weight * max(radius - |position - center|, 0)^degree`."""
        return [(weight, (self.degree + 1) / 2 - j) for j, weight in enumerate(_HALF_POWER_WEIGHTS[self.degree])]

    def functions(self, x: Tensor) -> list[Tensor]:
        position = self._to_grid_position(x)
        if self.degree == 0:
            return [((position >= k) & (position < k + 1)).to(x.dtype) for k in range(self.size)]
        return [self._evaluate_cardinal_bspline(position - center) for center in self._get_centers()]

    def _evaluate_cardinal_bspline(self, offset: Tensor) -> Tensor:
        # Autograd gives abs() a derivative of 0 at 0, which would make the second derivative 0 at a knot.
        distance = torch.where(offset < 0, -offset, offset)
        terms = [weight * torch.relu(radius - distance) ** self.degree for weight, radius in self._get_power_terms()]
        return sum(terms[1:], terms[0])

    @property
    def has_custom_derivatives(self) -> bool:
        # Degrees 0 and 1 are not differentiable at the knots, where the derivative is defined as autograd's result.
        return super().has_custom_derivatives and self.degree >= 2

    def with_slopes(self, x: Tensor) -> ValuesAndDerivatives:
        """Evaluate the formula of `functions` and its derivative, with each weight moved inside its power.

        Each term then costs one multiply-add for the value and one for the derivative.
        """
        position = self._to_grid_position(x)
        values, derivatives = [], []
        for center in self._get_centers():
            offset = position - center
            value_terms, derivative_terms = [], []
            for weight, radius in self._get_power_terms():
                scale = abs(weight) ** (1 / self.degree)
                truncated = torch.relu(scale * radius - scale * offset.abs())
                power = truncated ** (self.degree - 1)
                value_terms.append(power * (truncated if weight > 0 else -truncated))
                derivative_terms.append(power * math.copysign(scale * self.degree / self.spacing, weight))
            # The derivative to the left of the center. By symmetry, it has the opposite sign to the right.
            left_derivative = sum(derivative_terms[1:], derivative_terms[0])
            values.append(sum(value_terms[1:], value_terms[0]))
            derivatives.append(torch.where(offset < 0, left_derivative, -left_derivative))
        return values, derivatives
