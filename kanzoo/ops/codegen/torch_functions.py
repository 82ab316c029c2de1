"""The torch functions that a formula may call, each written in the program's opcodes."""

import math
import operator
from collections.abc import Callable
from functools import partial

from kanzoo.ops.codegen.program import LIBRARY_FUNCTIONS, TranslationError
from kanzoo.ops.codegen.symbols import Operand, Symbol, apply_opcode, select

_UNARY_OPCODES = ("abs", "cos", "detach", "erf", "exp", "floor", "log", "neg", "relu", "sigmoid", "sin", "sqrt", "tanh")


def _trace_power(base: Symbol, exponent: Operand) -> Symbol:
    opcode, _, value = base.convert_operand(exponent).instruction
    if base.instruction.opcode == "constant" and base.instruction.value > 0:
        return apply_opcode("exp", base.convert_operand(exponent) * math.log(base.instruction.value))
    if opcode != "constant":
        raise TranslationError("both the base and the exponent of `pow` depend on the input")
    if abs(value) == 0.5:
        return apply_opcode("sqrt", base) if value > 0 else 1 / apply_opcode("sqrt", base)
    if not value.is_integer():
        return apply_opcode("pow", base, value)
    if value <= 0:
        return _trace_power(1 / base, -value) if value else base.convert_operand(1)
    root = _trace_power(base, value // 2)
    return root * root * (base if value % 2 else 1)


def _trace_clamp(x: Symbol, min: Operand | None = None, max: Operand | None = None) -> Symbol:
    x = x if min is None else apply_opcode("clamp_min", x, min)
    return x if max is None else apply_opcode("clamp_max", x, max)


def _trace_maximum(left: Symbol, right: Symbol) -> Symbol:
    """Return the maximum. As in torch, NaN propagates and a tie gives each operand half of the gradient."""
    if not isinstance(right, Symbol):
        raise TranslationError("a reduction along an axis is not element-wise")
    return select(left > right, left, select(left < right, right, left * 0.5 + right * 0.5))


def _trace_gelu(x: Symbol, approximate: str = "none") -> Symbol:
    if approximate == "tanh":
        return x * apply_opcode("sigmoid", x * (x * x * 0.044715 + 1) * math.sqrt(8 / math.pi))
    return x * (apply_opcode("erf", x * math.sqrt(0.5)) * 0.5 + 0.5)


def _trace_softplus(x: Symbol, beta: float = 1.0, threshold: float = 20.0) -> Symbol:
    bounded = select(x * beta > threshold, 0, x * beta)
    return select(x * beta > threshold, x, apply_opcode("log1p", apply_opcode("exp", bounded)) / beta)


def _trace_sign(x: Symbol) -> Symbol:
    return select(x > 0, 1, select(x < 0, -1, 0))


FUNCTIONS: dict[str, Callable[..., Symbol]] = {
    **{name: partial(apply_opcode, name) for name in (*_UNARY_OPCODES, *LIBRARY_FUNCTIONS, "eq", "ne")},
    **{f"arc{name[1:]}": partial(apply_opcode, name) for name in LIBRARY_FUNCTIONS if name.startswith("a")},
    **{name: getattr(operator, name) for name in ("truediv", "lt", "le", "gt", "ge", "invert")},
    **dict.fromkeys(("and", "logical_and"), operator.and_),
    **dict.fromkeys(("or", "logical_or"), operator.or_),
    **dict.fromkeys(("clamp", "clip"), _trace_clamp),
    **dict.fromkeys(("sign", "sgn"), _trace_sign),
    "add": lambda x, other, *, alpha=1: x + (other if alpha == 1 else other * alpha),
    "sub": lambda x, other, *, alpha=1: x - other * alpha,
    "mul": lambda x, other: x * other,
    "div": lambda x, other: x / other,
    "logical_not": operator.invert,
    "pow": _trace_power,
    "square": lambda x: x * x,
    "reciprocal": lambda x: 1 / x,
    "rsqrt": lambda x: _trace_power(x, -0.5),
    "exp2": lambda x: apply_opcode("exp", x * math.log(2)),
    "log2": lambda x: apply_opcode("log", x) / math.log(2),
    "log10": lambda x: apply_opcode("log", x) / math.log(10),
    "ceil": lambda x: -apply_opcode("floor", -x),
    "addcmul": lambda x, left, right, *, value=1: x + left * right * value,
    "lerp": lambda start, end, weight: start + (end - start) * weight,
    "clamp_min": lambda x, min: _trace_clamp(x, min=min),
    "clamp_max": lambda x, max: _trace_clamp(x, max=max),
    **dict.fromkeys(("maximum", "max"), _trace_maximum),
    **dict.fromkeys(("minimum", "min"), lambda left, right: -_trace_maximum(-left, -right)),
    "where": select,
    "masked_fill": lambda x, mask, value: select(mask, value, x),
    "isnan": lambda x: apply_opcode("ne", x, x),
    "clone": lambda x: x,
    "zeros_like": lambda x: x.convert_operand(0),
    "ones_like": lambda x: x.convert_operand(1),
    "full_like": lambda x, fill_value: x.convert_operand(fill_value),
    "silu": lambda x: x * apply_opcode("sigmoid", x),
    "gelu": _trace_gelu,
    "softplus": _trace_softplus,
    "mish": lambda x: x * apply_opcode("tanh", _trace_softplus(x)),
    "softsign": lambda x: x / (abs(x) + 1),
    "leaky_relu": lambda x, negative_slope=0.01: select(x > 0, x, x * negative_slope),
    "elu": lambda x, alpha=1.0: select(x > 0, x, apply_opcode("expm1", select(x > 0, 0, x)) * alpha),
}
