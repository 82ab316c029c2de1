"""Converts a KAN whose edges are all named functions to SymPy, and SymPy expressions to LaTeX.

Input names are only made into symbols. They are never parsed.
"""

import math
import re
from collections.abc import Callable, Sequence

import sympy

from kanzoo.errors import KanzooError
from kanzoo.layers.stack import StackLayer
from kanzoo.layers.symbolic import NAMED_FUNCTIONS
from kanzoo.models.kan import KAN
from kanzoo.science.layer_types import get_stack_layers
from kanzoo.science.symbolic_regression.exact_constants import find_exact_constant

# Matches the names "x", "1/x", "x^2", "1/x^0.5" and so on.
_POWER_NAME = re.compile(r"(?P<reciprocal>1/)?x(?:\^(?P<exponent>.+))?")
# The other names in `NAMED_FUNCTIONS`.
_SYMPY_FUNCTIONS: dict[str, Callable[[sympy.Expr], sympy.Expr]] = {
    "0": lambda u: sympy.S.Zero,
    "1/sqrt(x)": lambda u: 1 / sympy.sqrt(u),
    "gaussian": lambda u: sympy.exp(-(u**2)),
    "abs": sympy.Abs,
    "sgn": sympy.sign,
    **{name: getattr(sympy, name) for name in ("sqrt", "exp", "log", "sin", "cos", "tan", "tanh")},
    **{name: getattr(sympy, name.replace("arc", "a")) for name in NAMED_FUNCTIONS if name.startswith("arc")},
}
_PLAIN_IDENTIFIER = re.compile(r"[A-Za-z]+_?[A-Za-z0-9]*")
_LATEX_ESCAPES = str.maketrans(
    {"\\": r"\textbackslash{}", "^": r"\textasciicircum{}", "~": r"\textasciitilde{}"}
    | {character: "\\" + character for character in "#$%&_{}"}
)


def formula(model: KAN, names: Sequence[str] | None = None, digits: int = 8) -> sympy.Expr | list[sympy.Expr]:
    """Convert a KAN to SymPy. Each edge must be pruned, or fixed to a named function by `fix_edge` or `fix_all_edges`.

    Args:
        model: The KAN.
        names: A name for each input, including inputs that pruning removed. The default is `x1`, `x2` and so on.
        digits: The significant digits of constants. A constant that equals a simple fraction or a multiple of pi to
            about this accuracy becomes that exact number.

    Returns:
        A SymPy expression, or a list with an expression for each output if the model has several.
    """
    layers = get_stack_layers(model)
    input_count = model.config.in_features or layers[0].edges.in_features
    symbols = create_symbols(names, input_count)
    nodes = [symbols[index] for index in model.config.kept_inputs or range(input_count)]
    for layer_index, layer in enumerate(layers):
        _check_edges_are_symbolic(layer, layer_index)
        nodes = _convert_layer(layer, nodes)
    outputs = [_round_constants(node, digits) for node in nodes]
    return outputs[0] if len(outputs) == 1 else outputs


def latex(expression: sympy.Expr) -> str:
    """Convert an expression to LaTeX as `sympy.latex` does, but set names that are not plain identifiers as text.

    Args:
        expression: A SymPy expression, such as the result of `formula` or `discover`.

    Returns:
        LaTeX for math mode, with the special characters in names such as `price ($)` escaped.
    """
    symbol_names = {
        symbol: rf"\text{{{symbol.name.translate(_LATEX_ESCAPES)}}}"
        for symbol in expression.free_symbols
        if not _PLAIN_IDENTIFIER.fullmatch(symbol.name)
    }
    return sympy.latex(expression, symbol_names=symbol_names)


def create_symbols(names: Sequence[str] | None, input_count: int) -> list[sympy.Symbol]:
    """Return a symbol for each input. The default names are `x1`, `x2` and so on."""
    if names is None:
        names = [f"x{index + 1}" for index in range(input_count)]
    names = [str(name) for name in names]
    if len(names) != input_count or len(set(names)) != input_count:
        raise KanzooError(
            f"There are {input_count} inputs, so names must list {input_count} different names, not {names}."
        )
    return [sympy.Symbol(name) for name in names]


def _check_edges_are_symbolic(layer: StackLayer, layer_index: int) -> None:
    is_learned = layer.edges.get_active_edges()
    if layer.shortcut is not None:
        is_learned = is_learned | (layer.shortcut.weight != 0)
    if is_learned.any():
        output_index, input_index = is_learned.nonzero()[0].tolist()
        raise KanzooError(
            f"Edge {(layer_index, input_index, output_index)} is still a learned curve: "
            "call fix_edge, fix_all_edges or prune first."
        )


def _convert_layer(layer: StackLayer, inputs: list[sympy.Expr]) -> list[sympy.Expr]:
    """Return an expression for each of the layer's nodes."""
    biases = [0.0] * layer.edges.out_features if layer.edges.bias is None else layer.edges.bias.tolist()
    sums = [sympy.Float(bias) for bias in biases]
    if layer.symbolic is not None:
        edges = zip(layer.symbolic.edges, layer.symbolic.affine.tolist(), strict=True)
        for (output_index, input_index, name), (a, b, c, d) in edges:
            argument = sympy.expand_mul(a * inputs[input_index] + b, deep=False)
            sums[output_index] += _convert_named_function(name, argument, c) + d

    # A multiplication node has several sums as its factors, and any other node has one.
    node_indices = layer.get_node_indices()
    factors_by_node: list[list[sympy.Expr]] = [[] for _ in range(node_indices[-1] + 1)]
    for node_index, edge_sum in zip(node_indices, sums, strict=True):
        factors_by_node[node_index].append(edge_sum)
    nodes = [sympy.Mul(*factors) for factors in factors_by_node]
    if layer.node_affine is None:
        return nodes
    scales, shifts = layer.node_affine.scale.tolist(), layer.node_affine.shift.tolist()
    return [scale * node + shift for node, scale, shift in zip(nodes, scales, shifts, strict=True)]


def _convert_named_function(name: str, argument: sympy.Expr, coefficient: float) -> sympy.Expr:
    """Return `coefficient * name(argument)` in a canonical form, without redundant constants.

    The shift in the argument of `exp`, and the scale of the argument of a power, move into the coefficient. `sin` gets
    a positive leading coefficient in its argument and a phase of at most pi/4, and may become `cos`.
    """
    shift, unshifted = argument.as_coeff_Add()
    leading_coefficient = max((term.as_coeff_Mul()[0] for term in sympy.Add.make_args(unshifted)), key=abs)
    if name == "exp":
        return coefficient * sympy.exp(shift) * sympy.exp(unshifted)
    if name == "sin" and leading_coefficient != 0:
        sign = 1 if leading_coefficient > 0 else -1
        quarter_periods = round(float(sign * shift) / (math.pi / 2))
        function = sympy.cos if quarter_periods % 2 else sympy.sin
        reduced_argument = sign * (unshifted + shift) - quarter_periods * math.pi / 2
        return sign * coefficient * (-1) ** (quarter_periods // 2) * function(reduced_argument)
    match = _POWER_NAME.fullmatch(name)
    if match is None:
        return coefficient * _SYMPY_FUNCTIONS[name](argument)
    exponent = sympy.Rational(match["exponent"] or 1)
    if match["reciprocal"]:
        exponent = -exponent
    scale = (leading_coefficient if exponent.is_integer else abs(leading_coefficient)) or 1
    return coefficient * scale**exponent * (argument / scale) ** exponent


def _round_constants(expression: sympy.Expr, digits: int) -> sympy.Expr:
    """Round floats to `digits` or to exact constants, and drop constant terms that are negligible in their sum."""
    tolerance = 10.0**-digits
    if expression.is_Float:
        constant = find_exact_constant(float(expression), 10 * tolerance)
        return sympy.Float(expression, digits) if constant is None else constant
    if expression.is_Add:
        threshold = tolerance * max(abs(term.as_coeff_Mul()[0]) for term in expression.args)
        terms = [term for term in expression.args if not (term.is_Number and abs(term) < threshold)]
        return sympy.Add(*(_round_constants(term, digits) for term in terms))
    if not expression.args:
        return expression
    return expression.func(*(_round_constants(argument, digits) for argument in expression.args))
