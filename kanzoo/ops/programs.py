"""Traces the programs that both targets' kernels evaluate: values and gradients of each primitive."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from kanzoo.bases import Basis
from kanzoo.bases.activations import get_activation
from kanzoo.bases.mother_wavelets import evaluate_edge
from kanzoo.bases.rational import NUM_COEFFICIENTS, evaluate_rational
from kanzoo.ops import splines
from kanzoo.ops.codegen.derivatives import attach_derivative, differentiate
from kanzoo.ops.codegen.program import Program, TranslationError
from kanzoo.ops.codegen.symbols import Symbol, build_program, select
from kanzoo.ops.codegen.trace import trace_formula


class Programs(NamedTuple):
    """`values` maps the inputs to the outputs. `gradients` maps the inputs and the outputs' gradients to gradients."""

    values: Program
    gradients: Program

    @property
    def output_count(self) -> int:
        return len(self.values.outputs)


class SplinePrograms(NamedTuple):
    """Programs on one window of a spline. They do not depend on the grid's size or range.

    Their inputs start with `x` and the number of functions. A uniform grid adds `low` and `inverse_spacing`, and
    knots add the number of knots that are at most `x` and the `2 * degree` knots around `x`.

    Attributes:
        base: The base activation. It has no output if the basis has none.
        first_index: The index of the window's first function.
        expansion: The window's values. Its `gradients` program takes their gradients, after the base activation's.
        channelwise: As `trace_channelwise`, on the coefficients of the base activation and of the window.
        term_indices: The feature index of each term of an edge: the base activation, then the window. A function
            outside the basis has index 0 and value 0.
        term_values: The value of each term.
        term_derivatives: The derivative of each term.
    """

    base: Program
    first_index: Program
    expansion: Programs
    channelwise: Programs
    term_indices: Program
    term_values: Program
    term_derivatives: Program


def trace_expansion(basis: Basis, dtype: torch.dtype, max_feature_count: int) -> Programs:
    """Trace the map from `x` to its features. The only gradient is that of `x`."""
    x, *feature_grads = Symbol.create_inputs(1 + basis.basis_feature_count)
    features = _trace_features(basis, x, dtype, max_feature_count)
    return Programs(build_program(features), build_program(differentiate(features, feature_grads, [x])))


def trace_channelwise(basis: Basis | None, dtype: torch.dtype, max_feature_count: int) -> Programs:
    """Trace the map from `(x, gate, *coefficients)` to the output. A `basis` of `None` is the rational function."""
    coefficient_count = NUM_COEFFICIENTS if basis is None else basis.basis_feature_count
    x, gate, *coefficients, grad = Symbol.create_inputs(3 + coefficient_count)
    if basis is None:
        (y,) = trace_formula(lambda x, *terms: [evaluate_rational(x, terms)], [x, *coefficients], dtype)
    else:
        y = _sum_products(_trace_features(basis, x, dtype, max_feature_count), coefficients)
    return _build_channelwise(y, x, gate, coefficients, grad)


def trace_wavelet(wavelet: str, dtype: torch.dtype) -> Programs:
    """Trace the map from `(x, weight, shift, inverse_scale)` to the edge's value, with a gradient for each input."""
    return trace_elementwise(lambda *inputs: [evaluate_edge(wavelet, *inputs)], 4, 1, dtype)


def trace_elementwise(
    formula: Callable[..., Sequence[Tensor]], input_count: int, output_count: int, dtype: torch.dtype
) -> Programs:
    symbols = Symbol.create_inputs(input_count + output_count)
    inputs, output_grads = symbols[:input_count], symbols[input_count:]
    outputs = trace_formula(formula, inputs, dtype)
    return Programs(build_program(outputs), build_program(differentiate(outputs, output_grads, inputs)))


@cache
def trace_spline(degree: int, base: str | None, has_knots: bool, dtype: torch.dtype) -> SplinePrograms:
    grid_count = 2 + 2 * degree if has_knots else 3
    term_count = degree + 1 if base is None else degree + 2
    x, *symbols = Symbol.create_inputs(1 + grid_count + term_count + 2)
    grid, extra_inputs = symbols[:grid_count], symbols[grid_count:]

    def evaluate_window(x: Tensor, size: Tensor, *grid: Tensor) -> list[Tensor]:
        if has_knots:
            return [splines.find_knot_interval(x, degree, grid[0]), *splines.evaluate_knot_window(x, grid[1:])]
        first_index, fraction = splines.find_uniform_interval(x, degree, size, *grid)
        return [first_index, *splines.evaluate_uniform_window(fraction, degree)]

    first_index, *values = trace_formula(evaluate_window, [x, *grid], dtype)
    base_values = trace_formula(lambda x: [] if base is None else [get_activation(base)(x)], [x], dtype)
    size = grid[0]
    zero, unit_grad = x.convert_operand(0), x.convert_operand(1)
    term_indices, terms = [zero] * len(base_values), list(base_values)
    for offset, value in enumerate(values):
        index = first_index + offset
        is_in_basis = (index >= 0) & (index < size)
        term_indices.append(select(is_in_basis, index + len(base_values), 0))
        terms.append(select(is_in_basis, value, 0))
    x_grads = differentiate([*base_values, *values], extra_inputs[:term_count], [x])
    gate, *coefficients, grad = extra_inputs
    return SplinePrograms(
        base=build_program(base_values),
        first_index=build_program([first_index]),
        expansion=Programs(build_program(values), build_program(x_grads)),
        channelwise=_build_channelwise(
            _sum_products([*base_values, *values], coefficients), x, gate, coefficients, grad
        ),
        term_indices=build_program(term_indices),
        term_values=build_program(terms),
        term_derivatives=build_program([differentiate([term], [unit_grad], [x])[0] for term in terms]),
    )


def _trace_features(basis: Basis, x: Symbol, dtype: torch.dtype, max_feature_count: int) -> list[Symbol]:
    if basis.basis_feature_count > max_feature_count:
        raise TranslationError(f"it has {basis.basis_feature_count} features, and the limit is {max_feature_count}")
    if basis.get_initial_knots() is not None:
        raise TranslationError("only the built-in spline has kernels on knots")
    if basis.has_custom_derivatives:
        symbols = trace_formula(lambda x: [tensor for group in basis.with_slopes(x) for tensor in group], [x], dtype)
        values, derivatives = symbols[: basis.size], symbols[basis.size :]
        functions = [
            attach_derivative(value, x, derivative) for value, derivative in zip(values, derivatives, strict=True)
        ]
    else:
        functions = trace_formula(basis.functions, [x], dtype)
    if len(functions) != basis.size:
        raise TranslationError(f"`functions` returns {len(functions)} values, but `size` is {basis.size}")
    return [*trace_formula(basis.evaluate_base, [x], dtype), *functions]


def _sum_products(features: Sequence[Symbol], coefficients: Sequence[Symbol]) -> Symbol:
    first, *others = (feature * coefficient for feature, coefficient in zip(features, coefficients, strict=True))
    return sum(others, first)


def _build_channelwise(y: Symbol, x: Symbol, gate: Symbol, coefficients: Sequence[Symbol], grad: Symbol) -> Programs:
    # Differentiating with a seed of 1 saves a product for each term.
    x_grad, *coefficient_grads = (
        derivative * (grad * gate) for derivative in differentiate([y], [y.convert_operand(1)], [x, *coefficients])
    )
    return Programs(build_program([y * gate]), build_program([x_grad, grad * y, *coefficient_grads]))
