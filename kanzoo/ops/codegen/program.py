"""The intermediate representation: a list of element-wise instructions without branches."""

from collections.abc import Sequence
from typing import NamedTuple

# Functions that libm and CUDA's libdevice provide under these names.
LIBRARY_FUNCTIONS = ("acos", "acosh", "asin", "asinh", "atan", "atanh", "cosh", "erfc", "expm1", "log1p", "sinh", "tan")
BOOLEAN_OPCODES = frozenset(("lt", "le", "eq", "ne", "and", "or", "not"))


class TranslationError(Exception):
    """A formula uses an operation that the code generator does not support."""


class Instruction(NamedTuple):
    """`operands` are indices of earlier instructions. `value` is the number of a `constant` or an `input`'s index."""

    opcode: str
    operands: tuple[int, ...] = ()
    value: float = 0


class Program(NamedTuple):
    """`outputs` are indices into `instructions`. Equal programs have equal `repr`, in every process."""

    instructions: tuple[Instruction, ...]
    outputs: tuple[int, ...]


class ProgramBuilder:
    """Collects instructions. Equal instructions share one index, which eliminates common subexpressions."""

    def __init__(self) -> None:
        self.instructions: list[Instruction] = []
        self._indices: dict[Instruction, int] = {}

    def add_instruction(self, instruction: Instruction) -> int:
        """Return the index of `instruction`, appending it if it is new."""
        if instruction not in self._indices:
            self._indices[instruction] = len(self.instructions)
            self.instructions.append(instruction)
        return self._indices[instruction]

    def build_program(self, outputs: Sequence[int]) -> Program:
        """Return a program with only the instructions that `outputs` depend on."""
        live = set(outputs)
        for index in reversed(range(len(self.instructions))):
            if index in live:
                live.update(self.instructions[index].operands)
        new_indices = {index: new_index for new_index, index in enumerate(sorted(live))}
        instructions = tuple(
            Instruction(opcode, tuple(new_indices[operand] for operand in operands), value)
            for opcode, operands, value in (self.instructions[index] for index in new_indices)
        )
        return Program(instructions, tuple(new_indices[output] for output in outputs))
