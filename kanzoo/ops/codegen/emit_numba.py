"""Emits a program as vector instructions into the function that Numba is compiling."""

import math
from collections.abc import Callable, Sequence
from functools import partial

import torch
from llvmlite import ir

from kanzoo.ops.codegen.derivatives import ANNOTATION_RULES
from kanzoo.ops.codegen.elementary import Exponential, approximate_cosine, approximate_erf, approximate_sine
from kanzoo.ops.codegen.program import Program
from kanzoo.ops.codegen.symbols import Rules, apply_opcode, rewrite_program

# Allows fused multiply-adds and ignores the sign of zero. NaN, infinity and the order of operations are preserved.
FAST_MATH_FLAGS = ("contract", "nsz")

_ARITHMETIC = {"add": "fadd", "sub": "fsub", "mul": "fmul", "div": "fdiv", "neg": "fneg"}
_LOGIC = {"and": "and_", "or": "or_", "not": "not_", "select": "select"}
_COMPARISONS = {"lt": "<", "le": "<=", "eq": "=="}
_LLVM_INTRINSICS = {"abs": "fabs", "floor": "floor", "round": "rint", "sqrt": "sqrt"}


def _create_rules(exponential: Exponential) -> dict[str, Callable]:
    relu = {"relu": lambda x: apply_opcode("clamp_min", x, 0)}
    return ANNOTATION_RULES | relu | {"exp": exponential.exp, "sigmoid": exponential.sigmoid, "tanh": exponential.tanh}


_FLOAT32_EXPONENTIAL = Exponential(max_exponent=127, taylor_degree=7)
_FLOAT32_RULES: Rules = _create_rules(_FLOAT32_EXPONENTIAL) | {
    "erf": partial(approximate_erf, exp=_FLOAT32_EXPONENTIAL.exp),
    "sin": approximate_sine,
    "cos": approximate_cosine,
}
_FLOAT64_RULES: Rules = _create_rules(Exponential(max_exponent=1023, taylor_degree=13))


def emit_program(builder: ir.IRBuilder, program: Program, inputs: Sequence[ir.Value]) -> list[ir.Value]:
    """Return the output vectors. All `inputs` are vectors of one type, float32 or float64."""
    vector_type = inputs[0].type
    program = rewrite_program(program, _FLOAT32_RULES if _is_float32(vector_type) else _FLOAT64_RULES)
    values: list[ir.Value] = []
    for opcode, operands, value in program.instructions:
        if opcode == "input":
            values.append(inputs[int(value)])
        elif opcode == "constant":
            values.append(create_constant(vector_type, value))
        else:
            values.append(_emit_instruction(builder, opcode, [values[operand] for operand in operands]))
    return [values[output] for output in program.outputs]


def create_constant(vector_type: ir.VectorType, value: float) -> ir.Constant:
    if _is_float32(vector_type) and abs(value) > torch.finfo(torch.float32).max:
        value = math.copysign(math.inf, value)
    return ir.Constant(vector_type, [value] * vector_type.count)


def call_function(builder: ir.IRBuilder, name: str, return_type: ir.Type, arguments: Sequence[ir.Value]) -> ir.Value:
    """Call an LLVM intrinsic or a C function, declaring it on first use."""
    function_type = ir.FunctionType(return_type, [argument.type for argument in arguments])
    function = builder.module.globals.get(name) or ir.Function(builder.module, function_type, name)
    return builder.call(function, arguments)


def get_type_suffix(vector_type: ir.VectorType) -> str:
    """Return the suffix that selects an overloaded LLVM intrinsic, such as `v8f32`."""
    return f"v{vector_type.count}{vector_type.element.intrinsic_name}"


def _is_float32(vector_type: ir.VectorType) -> bool:
    return isinstance(vector_type.element, ir.FloatType)


def _emit_instruction(builder: ir.IRBuilder, opcode: str, operands: list[ir.Value]) -> ir.Value:
    x = operands[0]
    if opcode in _ARITHMETIC:
        return getattr(builder, _ARITHMETIC[opcode])(*operands, flags=FAST_MATH_FLAGS)
    if opcode in _LOGIC:
        return getattr(builder, _LOGIC[opcode])(*operands)
    if opcode in _COMPARISONS:
        return builder.fcmp_ordered(_COMPARISONS[opcode], *operands)
    if opcode == "ne":
        return builder.fcmp_unordered("!=", *operands)
    if opcode in ("clamp_min", "clamp_max"):
        return builder.select(builder.fcmp_ordered("<" if opcode == "clamp_min" else ">", *operands), operands[1], x)
    if opcode in _LLVM_INTRINSICS:
        return call_function(builder, f"llvm.{_LLVM_INTRINSICS[opcode]}.{get_type_suffix(x.type)}", x.type, [x])
    if opcode == "power_of_two":
        return _emit_power_of_two(builder, x)
    if opcode == "turns":
        return _emit_turns(builder, x)
    return _emit_libm_calls(builder, opcode, operands)


def _emit_power_of_two(builder: ir.IRBuilder, exponent: ir.Value) -> ir.Value:
    """Return `2^exponent`. Adding `2^mantissa_bits` puts the biased exponent in the low bits, which are shifted up."""
    total_bits, mantissa_bits, bias = (32, 23, 127) if _is_float32(exponent.type) else (64, 52, 1023)
    integer_type = ir.VectorType(ir.IntType(total_bits), exponent.type.count)
    biased = builder.fadd(exponent, create_constant(exponent.type, 2.0**mantissa_bits + bias))
    bits = builder.shl(builder.bitcast(biased, integer_type), create_constant(integer_type, mantissa_bits))
    return builder.bitcast(bits, exponent.type)


def _emit_turns(builder: ir.IRBuilder, angle: ir.Value) -> ir.Value:
    """Return `angle / (2 pi)` minus the nearest integer, computed in float64 so that a large angle stays precise."""
    double_type = ir.VectorType(ir.DoubleType(), angle.type.count)
    turns = builder.fmul(builder.fpext(angle, double_type), create_constant(double_type, 1 / math.tau))
    return builder.fptrunc(builder.fsub(turns, _emit_instruction(builder, "round", [turns])), angle.type)


def _emit_libm_calls(builder: ir.IRBuilder, name: str, operands: list[ir.Value]) -> ir.Value:
    """Call the scalar C function on each lane."""
    vector_type = operands[0].type
    name = f"{name}f" if _is_float32(vector_type) else name
    result = create_constant(vector_type, 0.0)
    for lane in map(ir.IntType(32), range(vector_type.count)):
        scalars = [builder.extract_element(operand, lane) for operand in operands]
        result = builder.insert_element(result, call_function(builder, name, vector_type.element, scalars), lane)
    return result
