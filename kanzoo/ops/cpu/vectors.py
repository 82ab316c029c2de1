"""SIMD vectors for Numba loops. LLVM does not vectorize a loop that writes many features, so the loops do it.

A vector has `LANES` elements. Each memory access takes a `pointer`, an element `offset` and a `lane_count`. Only the
first `lane_count` lanes access memory, and the others load as zero. `lane_count` may exceed `LANES`.
"""

import hashlib
from collections.abc import Callable, Sequence
from functools import partial, wraps
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, register_model

from kanzoo.ops.codegen.emit_numba import FAST_MATH_FLAGS, call_function, create_constant, emit_program, get_type_suffix
from kanzoo.ops.codegen.program import Program
from kanzoo.ops.cpu.launch import LANES

INT32, INT64 = ir.IntType(32), ir.IntType(64)


class VectorType(types.Type):
    def __init__(self, dtype: Any) -> None:
        self.dtype = dtype
        super().__init__(f"Vector({dtype})")


class ConstantType(types.Dummy):
    """An argument whose value is known at compile time."""

    def __init__(self, value: Program | int) -> None:
        self.value: Any = value
        super().__init__(f"Constant({hashlib.sha256(repr(value).encode()).hexdigest()[:32]})")


@register_model(VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector_type: VectorType) -> None:
        super().__init__(manager, vector_type, ir.VectorType(manager.lookup(vector_type.dtype).get_value_type(), LANES))


register_model(ConstantType)(models.OpaqueModel)


def define_intrinsic(get_result_type: Callable[..., Any]) -> Callable[[Callable[..., Any]], Any]:
    """Turn `emit(builder, *arguments)` into a function that loops can call.

    `get_result_type` takes the arguments' Numba types. `emit` takes LLVM values, with a list for a tuple, the Python
    value for a constant and `None` for `None`. It returns a value, a list for a tuple, or nothing.
    """

    def decorate(emit: Callable[..., Any]) -> Any:
        def generate(context: Any, builder: ir.IRBuilder, signature: Any, values: Sequence[ir.Value]) -> ir.Value:
            result = emit(builder, *map(partial(_unpack_argument, builder), signature.args, values))
            if isinstance(result, list):
                return context.make_tuple(builder, signature.return_type, result)
            return context.get_dummy_value() if result is None else result

        @wraps(emit)
        def infer_signature(typing_context: Any, *argument_types: Any) -> Any:
            return get_result_type(*argument_types)(*argument_types), generate

        return intrinsic(infer_signature)

    return decorate


def get_vector_type(pointer: Any, *_: Any) -> VectorType:
    return VectorType(pointer.dtype)


def get_tuple_type(pointer: Any, *arguments: Any) -> Any:
    """Return the type of a tuple of vectors, whose length is the last argument, a constant."""
    return types.Tuple([VectorType(pointer.dtype)] * arguments[-1].value)


def get_none_type(*_: Any) -> Any:
    return types.none


@define_intrinsic(lambda program, inputs: types.Tuple([inputs[0]] * len(program.value.outputs)))
def evaluate_program(builder: ir.IRBuilder, program: Program, inputs: list[ir.Value]) -> list[ir.Value]:
    """Return the program's outputs for a tuple of input vectors."""
    return emit_program(builder, program, inputs)


@define_intrinsic(get_vector_type)
def load(builder: ir.IRBuilder, pointer: ir.Value, offset: ir.Value, lane_count: ir.Value) -> ir.Value:
    return emit_loads(builder, pointer, [offset], lane_count)[0]


@define_intrinsic(get_none_type)
def store(builder: ir.IRBuilder, pointer: ir.Value, offset: ir.Value, lane_count: ir.Value, vector: ir.Value) -> None:
    emit_stores(builder, pointer, [offset], lane_count, [vector])


@define_intrinsic(get_tuple_type)
def load_strided(
    builder: ir.IRBuilder,
    pointer: ir.Value,
    offset: ir.Value,
    stride: ir.Value,
    lane_count: ir.Value,
    vector_count: int,
) -> list[ir.Value]:
    """Load a tuple of vectors that lie `stride` elements apart."""
    return emit_loads(builder, pointer, _list_offsets(builder, offset, stride, vector_count), lane_count)


@define_intrinsic(get_none_type)
def store_strided(
    builder: ir.IRBuilder,
    pointer: ir.Value,
    offset: ir.Value,
    stride: ir.Value,
    lane_count: ir.Value,
    vectors: list[ir.Value],
) -> None:
    emit_stores(builder, pointer, _list_offsets(builder, offset, stride, len(vectors)), lane_count, vectors)


@define_intrinsic(get_none_type)
def add_strided(
    builder: ir.IRBuilder,
    pointer: ir.Value,
    offset: ir.Value,
    stride: ir.Value,
    lane_count: ir.Value,
    vectors: list[ir.Value],
) -> None:
    """Add a tuple of vectors to memory."""
    offsets = _list_offsets(builder, offset, stride, len(vectors))
    pairs = zip(emit_loads(builder, pointer, offsets, lane_count), vectors, strict=True)
    emit_stores(builder, pointer, offsets, lane_count, [builder.fadd(*pair, flags=FAST_MATH_FLAGS) for pair in pairs])


@define_intrinsic(lambda vector, value: vector)
def fill_like(builder: ir.IRBuilder, vector: ir.Value, value: ir.Value) -> ir.Value:
    """Return a vector of the type of `vector` with the float `value` in each lane."""
    element_type = vector.type.element
    return broadcast_scalar(builder, value if value.type == element_type else builder.fptrunc(value, element_type))


@define_intrinsic(lambda constant: types.int64)
def get_constant_value(builder: ir.IRBuilder, constant: int) -> ir.Value:
    """Return a constant argument as an integer."""
    return INT64(constant)


@define_intrinsic(get_tuple_type)
def create_range(builder: ir.IRBuilder, start: ir.Value, vector_count: int) -> list[ir.Value]:
    """Return the tuple `(start, start + 1, ...)`."""
    return [builder.fadd(start, create_constant(start.type, float(step))) for step in range(vector_count)]


@define_intrinsic(lambda vector: vector.dtype)
def sum_lanes(builder: ir.IRBuilder, vector: ir.Value) -> ir.Value:
    while (half := vector.type.count // 2) > 0:
        halves = (shuffle_lanes(builder, vector, vector, range(start, start + half)) for start in (0, half))
        vector = builder.fadd(*halves)
    return builder.extract_element(vector, INT32(0))


@define_intrinsic(lambda left, right: left)
def add(builder: ir.IRBuilder, left: ir.Value, right: ir.Value) -> ir.Value:
    return builder.fadd(left, right, flags=FAST_MATH_FLAGS)


@define_intrinsic(lambda vector, scalar: vector)
def scale(builder: ir.IRBuilder, vector: ir.Value, scalar: ir.Value) -> ir.Value:
    return builder.fmul(vector, broadcast_scalar(builder, scalar), flags=FAST_MATH_FLAGS)


@define_intrinsic(lambda left, right: left)
def multiply(builder: ir.IRBuilder, left: ir.Value, right: ir.Value) -> ir.Value:
    return builder.fmul(left, right, flags=FAST_MATH_FLAGS)


@define_intrinsic(lambda left, right: left)
def compare_less_equal(builder: ir.IRBuilder, left: ir.Value, right: ir.Value) -> ir.Value:
    """Return 1 in each lane where `left <= right`, and 0 in the others."""
    return builder.uitofp(builder.fcmp_ordered("<=", left, right), left.type)


def broadcast_scalar(builder: ir.IRBuilder, scalar: ir.Value) -> ir.Value:
    vector = builder.insert_element(ir.Constant(ir.VectorType(scalar.type, LANES), None), scalar, INT32(0))
    return shuffle_lanes(builder, vector, vector, [0] * LANES)


def shuffle_lanes(builder: ir.IRBuilder, left: ir.Value, right: ir.Value, lanes: Sequence[int]) -> ir.Value:
    """Return the given lanes of the concatenation of `left` and `right`."""
    return builder.shuffle_vector(left, right, ir.Constant(ir.VectorType(INT32, len(lanes)), list(lanes)))


def list_lanes(integer_type: ir.IntType) -> ir.Constant:
    return ir.Constant(ir.VectorType(integer_type, LANES), list(range(LANES)))


def get_vector_pointer(builder: ir.IRBuilder, pointer: ir.Value, offset: ir.Value, lane_count: int = LANES) -> ir.Value:
    vector_type = ir.VectorType(pointer.type.pointee, lane_count)
    return builder.bitcast(builder.gep(pointer, [offset]), vector_type.as_pointer())


def _unpack_argument(builder: ir.IRBuilder, numba_type: Any, value: ir.Value) -> Any:
    if isinstance(numba_type, ConstantType):
        return numba_type.value
    if isinstance(numba_type, types.BaseTuple):
        return cgutils.unpack_tuple(builder, value, len(numba_type))
    return None if numba_type == types.none else value


def _list_offsets(builder: ir.IRBuilder, offset: ir.Value, stride: ir.Value, vector_count: int) -> list[ir.Value]:
    return [builder.add(offset, builder.mul(stride, INT64(index))) for index in range(vector_count)]


def _create_mask(builder: ir.IRBuilder, lane_count: ir.Value) -> ir.Value:
    return builder.icmp_signed("<", list_lanes(INT32), broadcast_scalar(builder, builder.trunc(lane_count, INT32)))


def emit_loads(
    builder: ir.IRBuilder, pointer: ir.Value, offsets: list[ir.Value], lane_count: ir.Value
) -> list[ir.Value]:
    """Load a vector at each of `offsets`. Full vectors use no mask, because masked accesses are slow on many CPUs."""
    vector_type = ir.VectorType(pointer.type.pointee, LANES)
    pointers = [get_vector_pointer(builder, pointer, offset) for offset in offsets]
    with builder.if_else(builder.icmp_signed(">=", lane_count, INT64(LANES)), likely=True) as (if_full, if_partial):
        with if_full:
            full_block, unmasked = builder.block, [builder.load(address, align=1) for address in pointers]
        with if_partial:
            name = f"llvm.masked.load.{get_type_suffix(vector_type)}.p0"
            arguments = INT32(1), _create_mask(builder, lane_count), create_constant(vector_type, 0.0)
            partial_block = builder.block
            masked = [call_function(builder, name, vector_type, [address, *arguments]) for address in pointers]
    vectors = [builder.phi(vector_type) for _ in pointers]
    for vector, unmasked_vector, masked_vector in zip(vectors, unmasked, masked, strict=True):
        vector.add_incoming(unmasked_vector, full_block)
        vector.add_incoming(masked_vector, partial_block)
    return vectors


def emit_stores(
    builder: ir.IRBuilder, pointer: ir.Value, offsets: list[ir.Value], lane_count: ir.Value, vectors: list[ir.Value]
) -> None:
    pairs = list(zip(vectors, (get_vector_pointer(builder, pointer, offset) for offset in offsets), strict=True))
    with builder.if_else(builder.icmp_signed(">=", lane_count, INT64(LANES)), likely=True) as (if_full, if_partial):
        with if_full:
            for vector, address in pairs:
                builder.store(vector, address, align=1)
        with if_partial:
            for vector, address in pairs:
                name = f"llvm.masked.store.{get_type_suffix(vector.type)}.p0"
                call_function(
                    builder, name, ir.VoidType(), [vector, address, INT32(1), _create_mask(builder, lane_count)]
                )
