"""The rational function of the Kolmogorov-Arnold Transformer. It is nonlinear in its coefficients, so not a `Basis`."""

from collections.abc import Sequence

import torch
from torch import Tensor

# The numerator coefficients a0 to a5, then the denominator coefficients b1 to b4.
# Each is a least-squares fit on [-6, 6] with weight 0.15 for |x| > 3, constrained so that f(x) - x/2 is even.
_GELU_COEFFICIENTS = (-0.00228, 2.0, 6.61427, 7.3958, 3.04861, 0.29036, 0.0, 3.6979, 0.0, 0.14518)
INITIAL_COEFFICIENTS = {
    "gelu": _GELU_COEFFICIENTS,
    "gelu_tanh": _GELU_COEFFICIENTS,
    "gelu_new": _GELU_COEFFICIENTS,
    "silu": (0.00002, 2.0, 3.9985, 3.35776, 1.39741, 0.23974, 0.0, 1.67888, 0.0, 0.11987),
    "relu": (0.05088, 2.0, 17.77072, 55.88834, 68.21476, 26.74254, 0.0, 27.94417, 0.0, 13.37127),
    "identity": (0.0, 4.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0),
}
NUM_COEFFICIENTS = 10
_NUMERATOR_TERM_COUNT = 6
# Typical inputs then give |u| < 1, so an optimizer step changes the function similarly through every coefficient.
_INPUT_SCALE = 4
# The fifth power must stay finite in float32.
_INPUT_LIMIT = 1e6


def evaluate_rational(x: Tensor, coefficients: Sequence[Tensor]) -> Tensor:
    """Return `(a0 + a1 u + ... + a5 u^5) / (1 + |b1 u + ... + b4 u^4|)` with `u = x / 4`."""
    u = x.clamp(-_INPUT_LIMIT, _INPUT_LIMIT) * (1 / _INPUT_SCALE)
    denominator_terms = u * _evaluate_polynomial(coefficients[_NUMERATOR_TERM_COUNT:], u)
    numerator = _evaluate_polynomial(coefficients[:_NUMERATOR_TERM_COUNT], u)
    # Autograd gives abs() a derivative of 0 at 0, so a denominator that starts at 1 would never be trained.
    return numerator / (1 + torch.where(denominator_terms < 0, -denominator_terms, denominator_terms))


def _evaluate_polynomial(coefficients: Sequence[Tensor], u: Tensor) -> Tensor:
    """Apply Horner's method to `coefficients` in ascending order of degree."""
    *lower_coefficients, value = coefficients
    for coefficient in reversed(lower_coefficients):
        value = torch.addcmul(coefficient, value, u)
    return value
