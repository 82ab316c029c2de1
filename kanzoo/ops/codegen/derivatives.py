"""Reverse-mode differentiation of symbols.

At a kink, each rule gives the derivative of the newest torch. Torch 2.11 differs exactly on a bound of `clamp`.
"""

import math
from collections.abc import Callable, Sequence

from kanzoo.ops.codegen.symbols import Symbol, apply_opcode, select

_ERF_SCALE = 2 / math.sqrt(math.pi)

# The derivative of a function of one variable, from its input `x` and its output `y`.
_DERIVATIVES: dict[str, Callable[[Symbol, Symbol], Symbol]] = {
    "sqrt": lambda x, y: 0.5 / y,
    "exp": lambda x, y: y,
    "expm1": lambda x, y: y + 1,
    "log": lambda x, y: 1 / x,
    "log1p": lambda x, y: 1 / (x + 1),
    "sigmoid": lambda x, y: y * (1 - y),
    "tanh": lambda x, y: 1 - y * y,
    "erf": lambda x, y: apply_opcode("exp", -(x * x)) * _ERF_SCALE,
    "erfc": lambda x, y: apply_opcode("exp", -(x * x)) * -_ERF_SCALE,
    "sin": lambda x, y: apply_opcode("cos", x),
    "cos": lambda x, y: -apply_opcode("sin", x),
    "tan": lambda x, y: 1 + y * y,
    "sinh": lambda x, y: apply_opcode("cosh", x),
    "cosh": lambda x, y: apply_opcode("sinh", x),
    "asin": lambda x, y: 1 / apply_opcode("sqrt", 1 - x * x),
    "acos": lambda x, y: -1 / apply_opcode("sqrt", 1 - x * x),
    "atan": lambda x, y: 1 / (1 + x * x),
    "asinh": lambda x, y: 1 / apply_opcode("sqrt", x * x + 1),
    "acosh": lambda x, y: 1 / apply_opcode("sqrt", x * x - 1),
    "atanh": lambda x, y: 1 / (1 - x * x),
}

# The gradient of each operand, or `None`, from the output's gradient, the output `y` and the operands.
_GRADIENTS: dict[str, Callable[..., Sequence[Symbol | None]]] = {
    "add": lambda grad, y, left, right: (grad, grad),
    "sub": lambda grad, y, left, right: (grad, -grad),
    "mul": lambda grad, y, left, right: (grad * right, grad * left),
    "div": lambda grad, y, left, right: (grad * (1 / right), -(grad * (1 / right)) * y),
    "neg": lambda grad, y, x: (-grad,),
    "abs": lambda grad, y, x: (select(x > 0, grad, select(x < 0, -grad, 0)),),
    "relu": lambda grad, y, x: (select(x <= 0, 0, grad),),
    "clamp_min": lambda grad, y, x, bound: (select(x <= bound, 0, grad), select(x <= bound, grad, 0)),
    "clamp_max": lambda grad, y, x, bound: (select(x >= bound, 0, grad), select(x >= bound, grad, 0)),
    "select": lambda grad, y, condition, *_: (None, select(condition, grad, 0), select(condition, 0, grad)),
    "pow": lambda grad, y, x, exponent: (grad * exponent * apply_opcode("pow", x, exponent - 1), None),
    "floor": lambda grad, y, x: (None,),
    "detach": lambda grad, y, x: (None,),
    "with_derivative": lambda grad, y, value, x, derivative: (None, grad * derivative, None),
    "constant": lambda grad, y: (),
    "input": lambda grad, y: (),
}

# Opcodes that only direct differentiation. The emitters replace each by its first operand.
ANNOTATION_RULES: dict[str, Callable[..., Symbol]] = dict.fromkeys(("detach", "with_derivative"), lambda x, *_: x)


def attach_derivative(value: Symbol, x: Symbol, derivative: Symbol) -> Symbol:
    """Return `value`, with `derivative` as its derivative with respect to `x`."""
    return apply_opcode("with_derivative", value, x, derivative)


def differentiate(outputs: Sequence[Symbol], output_grads: Sequence[Symbol], inputs: Sequence[Symbol]) -> list[Symbol]:
    """Return the gradient of each of `inputs`, given the gradient of each of `outputs`."""
    builder = inputs[0].builder
    grads: dict[int, Symbol] = {}

    def accumulate_gradient(symbol: Symbol, grad: Symbol | None) -> None:
        if grad is not None and not symbol.is_boolean:
            grads[symbol.index] = grads[symbol.index] + grad if symbol.index in grads else grad

    for output, output_grad in zip(outputs, output_grads, strict=True):
        accumulate_gradient(output, output_grad)
    for index in reversed(range(len(builder.instructions))):
        if index not in grads:
            continue
        y = Symbol(builder, index)
        opcode, operands = y.instruction.opcode, [Symbol(builder, operand) for operand in y.instruction.operands]
        if opcode in _DERIVATIVES:
            accumulate_gradient(operands[0], grads[index] * _DERIVATIVES[opcode](operands[0], y))
        else:
            for operand, grad in zip(operands, _GRADIENTS[opcode](grads[index], y, *operands), strict=True):
                accumulate_gradient(operand, grad)
    return [grads[symbol.index] if symbol.index in grads else symbol.convert_operand(0) for symbol in inputs]
