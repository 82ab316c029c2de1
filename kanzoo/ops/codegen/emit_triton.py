"""Emits a program as a Triton device function from a tuple of float32 tiles to a tuple of tiles."""

import hashlib
import linecache
from functools import cache, partial

import triton
import triton.language as tl
from triton.language.extra import libdevice

from kanzoo.ops.codegen.derivatives import ANNOTATION_RULES
from kanzoo.ops.codegen.elementary import approximate_erf
from kanzoo.ops.codegen.program import LIBRARY_FUNCTIONS, Program, TranslationError
from kanzoo.ops.codegen.symbols import Rules, Symbol, apply_opcode, evaluate_polynomial, rewrite_program, select

_OPERATORS = {"add": "+", "sub": "-", "mul": "*", "div": "/", "and": "&", "or": "|"}
_COMPARISONS = {"lt": "<", "le": "<=", "eq": "==", "ne": "!="}
_LIBDEVICE_TEMPLATES = {name: f"libdevice.{name}({{}})" for name in LIBRARY_FUNCTIONS} | {
    "pow": "libdevice.pow({}, {})"
}
_TEMPLATES = {
    **{opcode: f"{{}} {symbol} {{}}" for opcode, symbol in (_OPERATORS | _COMPARISONS).items()},
    **{name: f"tl.{name}({{}})" for name in ("abs", "cos", "exp", "floor", "log", "sin", "sqrt")},
    **_LIBDEVICE_TEMPLATES,
    "neg": "-{}",
    "not": "~{}",
    "select": "tl.where({}, {}, {})",
    "relu": "tl.maximum({}, 0.0, tl.PropagateNan.ALL)",
    "clamp_min": "tl.maximum({}, {}, tl.PropagateNan.ALL)",
    "clamp_max": "tl.minimum({}, {}, tl.PropagateNan.ALL)",
}


def _expand_sigmoid(x: Symbol) -> Symbol:
    return 1 / (apply_opcode("exp", -x) + 1)


def _expand_tanh(x: Symbol) -> Symbol:
    """Return `2 * sigmoid(2x) - 1`, or the Taylor series near zero, where that form loses its relative precision."""
    series = x * evaluate_polynomial((1, -1 / 3, 2 / 15, -17 / 315), x * x)
    return select(abs(x) < 0.2, series, _expand_sigmoid(x * 2) * 2 - 1)


_RULES: Rules = {
    **ANNOTATION_RULES,
    "sigmoid": _expand_sigmoid,
    "tanh": _expand_tanh,
    "erf": partial(approximate_erf, exp=partial(apply_opcode, "exp")),
}


@cache
def emit_device_function(program: Program) -> triton.JITFunction:
    """Return `program` as a device function. A constant output is broadcast to the shape of the first input."""
    program = rewrite_program(program, _RULES)
    lines = []
    for index, (opcode, operands, value) in enumerate(program.instructions):
        if opcode == "input":
            expression = f"tiles[{value}]"
        elif opcode == "constant":
            expression = f"tl.full((), float('{value}'), tl.float32)"
        elif opcode in _LIBDEVICE_TEMPLATES and triton.knobs.runtime.interpret:
            raise TranslationError(f"Triton's interpreter has no {opcode}")
        else:
            expression = _TEMPLATES[opcode].format(*(f"v{operand}" for operand in operands))
        lines.append(f"v{index} = {expression}")
    outputs = "".join(f"tl.broadcast(v{output}, tiles[0])[0], " for output in program.outputs)
    return _define_function("\n    ".join(["(tiles):", *lines, f"return ({outputs})\n"]))


def _define_function(body: str) -> triton.JITFunction:
    # Triton's cache identifies a function argument by its name, so the name must follow from the code.
    name = f"formula_{hashlib.sha256(body.encode()).hexdigest()[:16]}"
    source, filename = f"def {name}{body}", f"<{name}>"
    # Triton reads a function's source through `inspect`. This source holds only numbers and the templates above.
    linecache.cache[filename] = len(source), None, source.splitlines(keepends=True), filename
    namespace = {"tl": tl, "libdevice": libdevice, "__name__": __name__}
    exec(compile(source, filename, "exec"), namespace)
    return triton.jit(namespace[name])
