"""Symbolic scalars: arithmetic on them appends instructions to a `ProgramBuilder`."""

from collections.abc import Callable, Mapping, Sequence
from numbers import Real
from typing import Self

from torch import Tensor

from kanzoo.ops.codegen.program import BOOLEAN_OPCODES, Instruction, Program, ProgramBuilder, TranslationError

type Operand = Symbol | Tensor | float
type Rules = Mapping[str, Callable[..., Symbol]]


class Symbol:
    """The result of instruction `index`."""

    def __init__(self, builder: ProgramBuilder, index: int) -> None:
        self.builder, self.index = builder, index

    @property
    def instruction(self) -> Instruction:
        return self.builder.instructions[self.index]

    @property
    def is_boolean(self) -> bool:
        return self.instruction.opcode in BOOLEAN_OPCODES

    def is_constant(self, value: float) -> bool:
        return self.instruction == Instruction("constant", (), value)

    def convert_operand(self, operand: Operand) -> "Symbol":
        """Return a symbol, a number or a one-element tensor as a symbol of this builder."""
        if isinstance(operand, Symbol):
            return operand
        is_scalar_tensor = isinstance(operand, Tensor) and operand.numel() == 1 and not operand.requires_grad
        if not is_scalar_tensor and not isinstance(operand, Real):
            raise TranslationError(f"a {type(operand).__name__} operand is not a scalar constant")
        return Symbol(self.builder, self.builder.add_instruction(Instruction("constant", (), float(operand))))

    def to_number(self) -> "Symbol":
        """Return 0 or 1 for a boolean symbol, and any other symbol unchanged."""
        return select(self, 1, 0) if self.is_boolean else self

    def __add__(self, other: Operand) -> "Symbol":
        if self.is_boolean and self.convert_operand(other).is_boolean:
            return self | other
        return apply_opcode("add", self, other)

    def __sub__(self, other: Operand) -> "Symbol":
        return apply_opcode("sub", self, other)

    def __rsub__(self, other: Operand) -> "Symbol":
        return apply_opcode("sub", other, self)

    def __mul__(self, other: Operand) -> "Symbol":
        other = self.convert_operand(other)
        if self.is_boolean and other.is_boolean:
            return self & other
        if self.is_constant(1) or other.is_constant(1):
            return (other if self.is_constant(1) else self).to_number()
        return apply_opcode("mul", self, other)

    def __truediv__(self, other: Operand) -> "Symbol":
        return apply_opcode("div", self, other)

    def __rtruediv__(self, other: Operand) -> "Symbol":
        return apply_opcode("div", other, self)

    def __neg__(self) -> "Symbol":
        return apply_opcode("neg", self)

    def __abs__(self) -> "Symbol":
        return apply_opcode("abs", self)

    def __lt__(self, other: Operand) -> "Symbol":
        return apply_opcode("lt", self, other)

    def __le__(self, other: Operand) -> "Symbol":
        return apply_opcode("le", self, other)

    def __gt__(self, other: Operand) -> "Symbol":
        return apply_opcode("lt", other, self)

    def __ge__(self, other: Operand) -> "Symbol":
        return apply_opcode("le", other, self)

    def __and__(self, other: Operand) -> "Symbol":
        return self._apply_logical_opcode("and", self, other)

    def __or__(self, other: Operand) -> "Symbol":
        return self._apply_logical_opcode("or", self, other)

    def __invert__(self) -> "Symbol":
        return self._apply_logical_opcode("not", self)

    def __bool__(self) -> bool:
        raise TranslationError("Python control flow depends on the input")

    __radd__, __rmul__ = __add__, __mul__

    def _apply_logical_opcode(self, opcode: str, *operands: Operand) -> "Symbol":
        symbols = [self.convert_operand(operand) for operand in operands]
        if not all(symbol.is_boolean for symbol in symbols):
            raise TranslationError(f"an operand of {opcode!r} is not the result of a comparison")
        return _append_instruction(opcode, symbols)

    @classmethod
    def create_inputs(cls, input_count: int) -> list[Self]:
        """Return the input symbols of a new builder."""
        builder = ProgramBuilder()
        return [cls(builder, builder.add_instruction(Instruction("input", (), index))) for index in range(input_count)]


def apply_opcode(opcode: str, *operands: Operand) -> Symbol:
    """Append an instruction on numeric operands, of which at least one is a symbol."""
    symbol = next(operand for operand in operands if isinstance(operand, Symbol))
    return _append_instruction(opcode, [symbol.convert_operand(operand).to_number() for operand in operands])


def select(condition: Symbol, if_true: Operand, if_false: Operand) -> Symbol:
    if not isinstance(condition, Symbol) or not condition.is_boolean:
        raise TranslationError("the condition of `where` is not the result of a comparison")
    branches = [condition.convert_operand(branch).to_number() for branch in (if_true, if_false)]
    return _append_instruction("select", [condition, *branches])


def evaluate_polynomial(coefficients: Sequence[float], x: Symbol) -> Symbol:
    """Apply Horner's rule, with the constant coefficient first."""
    total = x.convert_operand(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = total * x + coefficient
    return total


def build_program(outputs: Sequence[Symbol]) -> Program:
    if not outputs:
        return Program((), ())
    return outputs[0].builder.build_program([output.to_number().index for output in outputs])


def rewrite_program(program: Program, rules: Rules) -> Program:
    """Replace each instruction whose opcode is in `rules` by the result of that rule on its operands."""
    builder = ProgramBuilder()
    symbols: list[Symbol] = []
    for opcode, operand_indices, value in program.instructions:
        operands = [symbols[index] for index in operand_indices]
        if opcode in rules:
            symbols.append(rules[opcode](*operands))
        else:
            instruction = Instruction(opcode, tuple(operand.index for operand in operands), value)
            symbols.append(Symbol(builder, builder.add_instruction(instruction)))
    return build_program([symbols[index] for index in program.outputs])


def _append_instruction(opcode: str, operands: Sequence[Symbol]) -> Symbol:
    builder = operands[0].builder
    return Symbol(builder, builder.add_instruction(Instruction(opcode, tuple(operand.index for operand in operands))))
