"""The representation of a candidate formula, its value and its derivatives.

An expression is a list of terms, which are added. A term is `c * x1^e1 * ... * xd^ed * f1(u1)^p1 * f2(u2)^p2 * ...`:
a coefficient, a monomial with an exponent for each input, and factors. Each factor is a power of a function of another
expression. This is a KAN with sum and product nodes, whose edges are powers and named functions.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import numpy as np

Array = np.ndarray
# The function name of a factor that is a plain power of its argument.
POWER = "power"

# For each name: the function, and its derivative in terms of its argument `u` and its value `f`.
FUNCTIONS: dict[str, tuple[Callable[[Array], Array], Callable[[Array, Array], Array | float]]] = {
    POWER: (lambda u: u, lambda u, f: 1.0),
    "exp": (np.exp, lambda u, f: f),
    "log": (np.log, lambda u, f: 1 / u),
    "sin": (np.sin, lambda u, f: np.cos(u)),
    "tanh": (np.tanh, lambda u, f: 1 - f * f),
    "asin": (np.arcsin, lambda u, f: (1 - u * u) ** -0.5),
    "atan": (np.arctan, lambda u, f: 1 / (1 + u * u)),
}


class Inputs:
    """Input rows, prepared for evaluating monomials of `x / scales`.

    The scaling decorrelates a term's coefficient from its exponents, which conditions their fit.

    Args:
        x: The inputs in their original units, `(rows, inputs)`.
        scales: The typical magnitude of each input.
        is_positive: Whether each input is positive on all rows. Only such inputs may have fractional exponents.
    """

    def __init__(self, x: Array, scales: Array, is_positive: Array) -> None:
        self.x = x
        self.scales = scales
        self.is_positive = is_positive
        self.input_count = len(scales)
        self.log_magnitudes = np.log(np.maximum(np.abs(x) / scales, 1e-150))
        self.negative_mask = (x < 0).astype(float) if (x < 0).any() else None

    def __getitem__(self, rows: slice | Array) -> "Inputs":
        return Inputs(self.x[rows], self.scales, self.is_positive)

    def evaluate_monomials(self, exponents: Array) -> Array:
        """Return `(rows,)` values for `(inputs,)` exponents, or `(rows, monomials)` for `(inputs, monomials)`."""
        magnitudes = np.exp(self.log_magnitudes @ exponents)
        if self.negative_mask is None:
            return magnitudes
        return magnitudes * (1 - 2 * (self.negative_mask @ exponents.round() % 2))

    def compute_monomial_scale(self, exponents: Array) -> float:
        """Return the ratio of a monomial of `x` to the same monomial of `x / scales`."""
        return np.prod(self.scales**exponents)


@dataclass(eq=False)
class Term:
    """A product of a coefficient, a monomial of the scaled inputs, and factors.

    Attributes:
        parameters: The coefficient, then each input's exponent, then each factor's power.
        is_free: Which of `parameters` are fitted.
        factors: Each factor's function name and argument.
        unit_value: The term's value with a coefficient of 1. Set by `evaluate_expression`.
        factor_values: Each factor's argument value and function value. Set by `evaluate_expression`.
        adjoint: The derivative of the output with respect to this term. Set by `compute_jacobian_blocks`.
    """

    parameters: Array
    is_free: Array
    factors: list[tuple[str, "Expression"]] = field(default_factory=list)
    unit_value: Array = field(init=False, repr=False)
    factor_values: list[tuple[Array, Array]] = field(init=False, repr=False)
    adjoint: Array = field(init=False, repr=False)

    @property
    def exponents(self) -> Array:
        """A view of the inputs' exponents in `parameters`."""
        return self.parameters[1 : len(self.parameters) - len(self.factors)]

    @property
    def powers(self) -> Array:
        """A view of the factors' powers in `parameters`."""
        return self.parameters[len(self.parameters) - len(self.factors) :]

    @property
    def is_constant(self) -> bool:
        return not (self.factors or self.exponents.any())

    def add_factor(self, name: str, argument: "Expression", power: float = 1.0, is_free: bool = False) -> "Term":
        """Multiply this term in place by `name(argument) ** power`, and return it. `is_free` applies to `power`."""
        self.parameters = np.append(self.parameters, power)
        self.is_free = np.append(self.is_free, is_free)
        self.factors.append((name, argument))
        return self

    def remove_factor(self, factor_index: int) -> None:
        parameter_index = len(self.parameters) - len(self.factors) + factor_index
        self.parameters = np.delete(self.parameters, parameter_index)
        self.is_free = np.delete(self.is_free, parameter_index)
        del self.factors[factor_index]

    def compute_unscaled_coefficient(self, inputs: Inputs) -> float:
        """Return the coefficient for inputs in their original units."""
        return float(self.parameters[0] / inputs.compute_monomial_scale(self.exponents))


Expression = list[Term]


def create_term(coefficient: float, exponents: Array, is_free: bool = True) -> Term:
    """Return a term without factors. `is_free` applies to `coefficient`; the exponents are fixed."""
    return Term(np.append(coefficient, exponents), np.append(is_free, np.zeros(len(exponents), bool)))


def copy_expression(expression: Expression) -> Expression:
    """Return a deep copy, without the values that evaluation caches on the terms."""
    return [
        Term(
            term.parameters.copy(),
            term.is_free.copy(),
            [(name, copy_expression(argument)) for name, argument in term.factors],
        )
        for term in expression
    ]


def walk_terms(expression: Expression) -> Iterator[tuple[Expression, Term]]:
    """Yield `(parent, term)` for every term at every depth, in pre-order. `parent` is the sum that contains `term`."""
    for term in expression:
        yield expression, term
        for _, argument in term.factors:
            yield from walk_terms(argument)


def list_terms(expression: Expression) -> list[Term]:
    """Return every term at every depth, in the order of `walk_terms`."""
    return [term for _, term in walk_terms(expression)]


def count_operations(expression: Expression) -> int:
    """Return the number of additions and named function calls. Products and powers do not count."""
    operation_count = len(expression) - 1
    for term in expression:
        for name, argument in term.factors:
            if name != POWER:
                operation_count += 1
            operation_count += count_operations(argument)
    return operation_count


def evaluate_expression(expression: Expression, inputs: Inputs) -> Array:
    """Return the value on each row, and cache `unit_value` and `factor_values` on every term."""
    total: Array = 0.0  # type: ignore[assignment]
    for term in expression:
        unit_value = inputs.evaluate_monomials(term.exponents)
        term.factor_values = []
        for (name, argument), power in zip(term.factors, term.powers, strict=True):
            function, _ = FUNCTIONS[name]
            argument_value = evaluate_expression(argument, inputs)
            function_value = function(argument_value)
            term.factor_values.append((argument_value, function_value))
            unit_value = unit_value * (function_value if power == 1 else function_value**power)
        term.unit_value = unit_value
        total = total + term.parameters[0] * unit_value
    return total


def compute_jacobian_blocks(expression: Expression, inputs: Inputs, adjoint: Array) -> Iterator[Array]:
    """Yield the output's derivatives with respect to each term's parameters, by reverse-mode differentiation.

    Call `evaluate_expression` first. The blocks are `(parameters, rows)`, in the order of `walk_terms`, and are zero
    for fixed powers. `adjoint` is the derivative of the output with respect to `expression` on each row.
    """
    first_power_index = 1 + inputs.input_count
    for term in expression:
        term.adjoint = adjoint
        block = np.empty((len(term.parameters), len(adjoint)))
        np.multiply(adjoint, term.unit_value, out=block[0])
        # The derivative of the output with respect to the logarithm of the term.
        log_adjoint = block[0] * term.parameters[0]
        np.multiply(inputs.log_magnitudes.T, log_adjoint, out=block[1:first_power_index])
        for index, (_, function_value) in enumerate(term.factor_values, first_power_index):
            block[index] = log_adjoint * np.log(np.abs(function_value)) if term.is_free[index] else 0
        yield block
        factors = zip(term.factors, term.powers, term.factor_values, strict=True)
        for (name, argument), power, (argument_value, function_value) in factors:
            _, derivative = FUNCTIONS[name]
            argument_adjoint = log_adjoint * power / function_value * derivative(argument_value, function_value)
            yield from compute_jacobian_blocks(argument, inputs, argument_adjoint)
