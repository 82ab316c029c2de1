"""The local form of the built-in B-splines: at any input only a window of `degree + 1` functions is non-zero.

The cost of a window does not depend on the grid size. These formulas are element-wise, so the reference runs them on
tensors and the code generator traces them.
"""

import math
from collections.abc import Sequence
from functools import cache
from typing import Any, TypeGuard

import torch
import torch.nn.functional as F
from torch import Tensor

from kanzoo.bases import Basis
from kanzoo.bases.bspline import POWER_WEIGHTS, BSpline
from kanzoo.bases.uneven_bspline import UnevenBSpline, invert_width


def is_builtin_spline(basis: Basis | None) -> TypeGuard[BSpline]:
    """Return whether `basis` is exactly a built-in spline type. A subclass may define other functions."""
    return type(basis) in (BSpline, UnevenBSpline)


def get_uniform_grid(basis: BSpline) -> tuple[float, float, float]:
    """Return the `size`, `low` and `inverse_spacing` arguments of `find_uniform_interval`."""
    return basis.size, basis.grid_range[0], 1 / basis.spacing


def pad_knots(knots: Tensor, degree: int) -> Tensor:
    """Repeat the first and last knot of each row `degree` times. The knots around any `x` are then in bounds."""
    return F.pad(knots, (degree, degree), mode="replicate")


def find_uniform_interval(x: Tensor, degree: int, size: Any, low: Any, inverse_spacing: Any) -> tuple[Tensor, Tensor]:
    """Return the index of the window's first function, as a float, and the position of `x` in its interval (0 to 1).

    The index is from `-degree - 1` to `size`, so a window may extend past either end of the basis.
    """
    position = ((x - low) * inverse_spacing).clamp(-degree - 1, size)
    first_index = _reset_index_of_nan(position.detach().floor(), position)
    return first_index, position - first_index


def evaluate_uniform_window(fraction: Tensor, degree: int) -> list[Tensor]:
    return [_evaluate_polynomial_piece(coefficients, fraction) for coefficients in _compute_piece_coefficients(degree)]


def find_knot_interval(x: Tensor, degree: int, knot_rank: Tensor) -> Tensor:
    """Return the index of the window's first function. `knot_rank` is the number of knots that are at most `x`."""
    return _reset_index_of_nan(knot_rank - (degree + 1), x)


def evaluate_knot_window(x: Tensor, local_knots: Sequence[Tensor]) -> list[Tensor]:
    """Apply the Cox-de Boor recursion to `local_knots`: the `degree` knots on each side of `x`."""
    degree = len(local_knots) // 2
    if degree == 0:
        return [_evaluate_polynomial_piece([1.0], x)]
    # This keeps the values finite outside the knots. Unlike `clamp`, it keeps the whole derivative on a knot.
    start, end = local_knots[degree - 1 : degree + 1]
    x = torch.where(x < start, start, torch.where(x > end, end, x))
    values = [torch.ones_like(x)]
    for order in range(1, degree + 1):
        supports = zip(values, local_knots[degree - order :], local_knots[degree:], strict=False)
        rising = [value * invert_width(high - low) * (x - low) for value, low, high in supports]
        falling = [value - term for value, term in zip(values, rising, strict=True)]
        values = [falling[0], *(falling[k] + rising[k - 1] for k in range(1, order)), rising[-1]]
    return values


def stack_functions(x: Tensor, basis: BSpline, knots: Tensor | None) -> Tensor:
    """Return all functions as `(..., size, features)`, in a few torch operations that have derivatives of any order."""
    degree, window_size = basis.degree, basis.degree + 1
    if knots is None:
        first_index, fraction = find_uniform_interval(x.detach(), degree, *get_uniform_grid(basis))
        # The added term is zero. It gives the fraction its derivative, at less cost than autograd through the search.
        fraction = fraction + (x - x.detach()) / basis.spacing
        values = _evaluate_polynomial_piece(
            x.new_tensor(_compute_piece_coefficients(degree)).T[..., None].unbind(), fraction[..., None, :]
        )
    else:
        knots = knots.to(x.dtype)
        knot_rank = (knots <= x[..., None]).sum(-1)
        padded_knots = pad_knots(knots, degree)
        columns = torch.arange(len(knots), device=x.device)
        local_knots = [padded_knots[columns, knot_rank + offset] for offset in range(2 * degree)]
        first_index = find_knot_interval(x, degree, knot_rank)
        values = torch.stack(evaluate_knot_window(x, local_knots), dim=-2)
    indices = first_index.long()[..., None, :] + torch.arange(window_size, 2 * window_size, device=x.device)[:, None]
    padded = values.new_zeros(*x.shape[:-1], basis.size + 2 * window_size, x.shape[-1])
    return padded.scatter(-2, indices, values)[..., window_size:-window_size, :]


def _reset_index_of_nan(first_index: Tensor, x: Tensor) -> Tensor:
    """Return index 0 where `x` is NaN. Its index is then valid, and its NaN values reach the output."""
    return torch.where(x.isnan(), 0, first_index)


def _evaluate_polynomial_piece(coefficients: Sequence[Any], fraction: Tensor) -> Tensor:
    """Apply Horner's rule, with the highest power first. NaN propagates, also through a constant."""
    if len(coefficients) == 1:
        return torch.where(fraction.isnan(), fraction, coefficients[0])
    total = coefficients[0]
    for coefficient in coefficients[1:]:
        total = fraction * total + coefficient
    return total


@cache
def _compute_piece_coefficients(degree: int) -> list[list[float]]:
    """Return each function of a uniform window as a polynomial in the interval's fraction, highest power first."""

    def compute_coefficient(piece: int, power: int) -> float:
        terms = (POWER_WEIGHTS[degree][j] * (piece - j) ** (degree - power) for j in range(piece + 1))
        return float(math.comb(degree, power) * sum(terms))

    descending = range(degree, -1, -1)
    return [[compute_coefficient(piece, power) for power in descending] for piece in descending]
