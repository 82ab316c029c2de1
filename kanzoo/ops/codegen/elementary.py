"""Elementary functions as branch-free arithmetic, for targets whose built-in versions are scalar or slow."""

import math
from collections.abc import Callable
from typing import NamedTuple

from kanzoo.ops.codegen.symbols import Symbol, apply_opcode, evaluate_polynomial, select

# ln 2 as a sum. The first term has so few bits that its product with an exponent is exact.
_LN2_HIGH, _LN2_LOW = 0.693359375, -2.1219444005469058277e-4
# Abramowitz and Stegun, formula 7.1.26. Its absolute error is at most 1.5e-7.
_ERF_SCALE = 0.3275911
_ERF_COEFFICIENTS = (0.254829592, -0.284496736, 1.421413741, -1.453152027, 1.061405429)
_SINE_COEFFICIENTS = [(-1) ** term / math.factorial(2 * term + 1) for term in range(7)]


class Exponential(NamedTuple):
    """Functions built on `exp(x) = 2^n exp(r)` with `|r| <= ln(2) / 2`, for one floating-point format."""

    max_exponent: int
    taylor_degree: int

    def exp(self, x: Symbol) -> Symbol:
        """Return `exp(x)`, flushed to zero below the smallest normal number."""
        half_scale, series = self._reduce_argument(x)
        return (series * 2 + 2) * half_scale

    def sigmoid(self, x: Symbol) -> Symbol:
        return 1 / (self.exp(-x) + 1)

    def tanh(self, x: Symbol) -> Symbol:
        """Compute tanh from `exp(2x) - 1`, which keeps its relative precision near zero. tanh(20) rounds to 1."""
        half_scale, series = self._reduce_argument(apply_opcode("clamp_max", x, 20) * 2)
        expm1 = half_scale * 2 * series + (half_scale * 2 - 1)
        return expm1 / (expm1 + 2)

    def _reduce_argument(self, x: Symbol) -> tuple[Symbol, Symbol]:
        """Return `2^(n - 1)`, which is 0 or infinite at the ends of the range, and `exp(r) - 1`."""
        x = apply_opcode("clamp_min", x, (1 - self.max_exponent) * math.log(2))
        x = apply_opcode("clamp_max", x, (2 + self.max_exponent) * math.log(2))
        exponent = apply_opcode("round", x * (1 / math.log(2)))
        remainder = x - exponent * _LN2_HIGH - exponent * _LN2_LOW
        coefficients = [1 / math.factorial(power) for power in range(1, self.taylor_degree + 1)]
        return apply_opcode("power_of_two", exponent - 1), remainder * evaluate_polynomial(coefficients, remainder)


def approximate_erf(x: Symbol, exp: Callable[[Symbol], Symbol]) -> Symbol:
    """Return `erf(x)` in float32. Its derivative needs the same `exp(-x^2)`, so a backward program computes it once."""
    t = 1 / (abs(x) * _ERF_SCALE + 1)
    magnitude = 1 - t * evaluate_polynomial(_ERF_COEFFICIENTS, t) * exp(-(x * x))
    return select(x < 0, -magnitude, magnitude)


def approximate_sine(x: Symbol) -> Symbol:
    """Return `sin(x)` in float32. The opcode `turns` gives `x / (2 pi)` minus the nearest integer."""
    turns = apply_opcode("turns", x)
    return _evaluate_sine(select(turns > 0.25, 0.5 - turns, select(turns < -0.25, -0.5 - turns, turns)))


def approximate_cosine(x: Symbol) -> Symbol:
    return _evaluate_sine(0.25 - abs(apply_opcode("turns", x)))


def _evaluate_sine(turns: Symbol) -> Symbol:
    """Evaluate the Taylor series of `sin(2 pi turns)`, for `|turns| <= 1/4`."""
    angle = turns * math.tau
    return angle * evaluate_polynomial(_SINE_COEFFICIENTS, angle * angle)
