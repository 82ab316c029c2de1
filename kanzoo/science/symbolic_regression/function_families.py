"""The functions that dictionary entries apply to a multiple `u` of an atom."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np

from kanzoo.science.symbolic_regression.expression import POWER, Array, Expression, Term, create_term


@dataclass(frozen=True, eq=False)
class FunctionFamily:
    """A function of `u = multiplier * atom`, and the multipliers with which the dictionary includes it.

    Attributes:
        evaluate: Computes the function from the values of `u`.
        build_term: Builds the same function as a `Term` from the expression `u`.
        relative_multipliers: Multipliers of the atom divided by its median magnitude.
        absolute_multipliers: Multipliers of the atom in the inputs' original units.
        is_common: Whether the function is frequent in formulas, which moves its entries forward in the dictionary.
    """

    evaluate: Callable[[Array], Array]
    build_term: Callable[[Expression], Term]
    relative_multipliers: tuple[float, ...] = ()
    absolute_multipliers: tuple[float, ...] = ()
    is_common: bool = False


def _create_constant(value: float, u: Expression, is_free: bool = True) -> Term:
    """Return a constant term with as many inputs as `u`."""
    return create_term(value, np.zeros(len(u[0].exponents)), is_free)


def _build_function(name: str, u: Expression, power: int = 1) -> Term:
    return _create_constant(1, u).add_factor(name, u, power)


def _build_identity(u: Expression) -> Term:
    if len(u) == 1:
        return u[0]
    # The outer coefficient sets the scale of the sum, so a free first coefficient would be redundant.
    u[0].is_free[:] = False
    return _build_function(POWER, u)


def _build_shifted(shift: float, u: Expression) -> Term:
    return _build_function(POWER, [_create_constant(shift, u, is_free=False), *u])


def _build_shifted_exp(shift: float, u: Expression) -> Term:
    return _build_shifted(shift, [_build_function("exp", u)])


def _build_log1p(u: Expression) -> Term:
    return _build_function("log", [_create_constant(1, u), *u])


def _build_sine(phase: float, u: Expression, power: int = 1) -> Term:
    return _build_function("sin", [*u, _create_constant(phase, u)], power)


def _create_sine_family(phase: float) -> FunctionFamily:
    return FunctionFamily(lambda u: np.sin(u + phase), partial(_build_sine, phase))


_ANGULAR_FREQUENCIES = (0.5, 1.0, 2.0, math.pi, 2 * math.pi)

# The columns are: evaluate, build_term, relative_multipliers, absolute_multipliers.
FAMILIES = {
    "u": FunctionFamily(lambda u: u, _build_identity, (1.0,)),
    "1 + u": FunctionFamily(
        lambda u: 1 + u, partial(_build_shifted, 1), (-0.1, 0.3, 1.0, 3.0), (-1.0, 1.0), is_common=True
    ),
    "exp(u)": FunctionFamily(np.exp, partial(_build_function, "exp"), (-2.0, -0.5, 1.0), (-1.0, 1.0)),
    "exp(u) - 1": FunctionFamily(np.expm1, partial(_build_shifted_exp, -1), (-1.0, 1.0), (-1.0, 1.0)),
    "exp(u) + 1": FunctionFamily(lambda u: np.exp(u) + 1, partial(_build_shifted_exp, 1), (-2.0, 2.0)),
    "sin(u)": FunctionFamily(np.sin, partial(_build_sine, 0), (), _ANGULAR_FREQUENCIES, is_common=True),
    "cos(u)": FunctionFamily(np.cos, partial(_build_sine, math.pi / 2), (), _ANGULAR_FREQUENCIES, is_common=True),
    "sin(u)^2": FunctionFamily(lambda u: np.sin(u) ** 2, partial(_build_sine, 0, power=2), (), (0.5, 1.0)),
    "log(u)": FunctionFamily(np.log, partial(_build_function, "log"), (), (1.0,), is_common=True),
    "log(1 + u)": FunctionFamily(np.log1p, _build_log1p, (1.0,), (1.0,)),
    "tanh(u)": FunctionFamily(np.tanh, partial(_build_function, "tanh"), (1.0,), (1.0,)),
}
IDENTITY_FAMILY = FAMILIES["u"]
# `sin(u + phase)` for four phases. The dictionary applies these to single inputs, over a sweep of frequencies.
SINE_SWEEP_FAMILIES = [_create_sine_family(phase) for phase in np.arange(4) * math.pi / 4]
