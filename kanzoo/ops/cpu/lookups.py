"""Memory accesses whose address differs from lane to lane. Indices are vectors of floats that hold integers.

The lanes past `lane_count` load from the column of lane 0, and are skipped in a store.
"""

from collections.abc import Iterator

from llvmlite import ir
from numba import types
from numba.core import cgutils

from kanzoo.ops.codegen.emit_numba import FAST_MATH_FLAGS, create_constant
from kanzoo.ops.cpu.launch import LANES
from kanzoo.ops.cpu.vectors import (
    INT32,
    INT64,
    broadcast_scalar,
    define_intrinsic,
    emit_loads,
    emit_stores,
    get_none_type,
    get_tuple_type,
    get_vector_pointer,
    get_vector_type,
    list_lanes,
    shuffle_lanes,
)


@define_intrinsic(lambda pointer, offset, stride, lane_count, indices: indices)
def gather(
    builder: ir.IRBuilder,
    pointer: ir.Value,
    offset: ir.Value,
    stride: ir.Value,
    lane_count: ir.Value,
    indices: list[ir.Value],
) -> list[ir.Value]:
    """For each vector of `indices`, load `pointer[offset + index * stride + lane]`."""
    base = builder.gep(pointer, [offset])
    vectors = []
    for index in indices:
        vector = create_constant(index.type, 0.0)
        for lane, lane_offset in enumerate(_compute_offsets(builder, index, stride, INT64(1), lane_count)):
            vector = builder.insert_element(vector, builder.load(builder.gep(base, [lane_offset])), INT32(lane))
        vectors.append(vector)
    return vectors


@define_intrinsic(get_none_type)
def store_window(
    builder: ir.IRBuilder,
    pointer: ir.Value,
    offset: ir.Value,
    stride: ir.Value,
    lane_count: ir.Value,
    size: ir.Value,
    first_index: ir.Value,
    window: list[ir.Value],
) -> None:
    """Store `size` vectors, `stride` apart: `window[k]` in each lane's vector `first_index + k`, zero elsewhere."""
    for feature_offset, masks in _iterate_features(builder, offset, stride, size, first_index, len(window)):
        feature = create_constant(first_index.type, 0.0)
        for mask, value in zip(masks, window, strict=True):
            feature = builder.select(mask, value, feature)
        emit_stores(builder, pointer, [feature_offset], lane_count, [feature])


@define_intrinsic(get_tuple_type)
def select_window(
    builder: ir.IRBuilder,
    pointer: ir.Value,
    offset: ir.Value,
    stride: ir.Value,
    lane_count: ir.Value,
    size: ir.Value,
    first_index: ir.Value,
    window_size: int,
) -> list[ir.Value]:
    """Load the window from where `store_window` stores it, with zeros outside the `size` vectors."""
    slots = [cgutils.alloca_once_value(builder, create_constant(first_index.type, 0.0)) for _ in range(window_size)]
    for feature_offset, masks in _iterate_features(builder, offset, stride, size, first_index, window_size):
        (feature,) = emit_loads(builder, pointer, [feature_offset], lane_count)
        for mask, slot in zip(masks, slots, strict=True):
            builder.store(builder.select(mask, feature, builder.load(slot)), slot)
    return [builder.load(slot) for slot in slots]


@define_intrinsic(get_tuple_type)
def load_windows(
    builder: ir.IRBuilder,
    pointer: ir.Value,
    offset: ir.Value,
    stride: ir.Value,
    lane_count: ir.Value,
    first_index: ir.Value,
    window_size: int,
) -> list[ir.Value]:
    """Return a vector for each `k < window_size`, of `pointer[offset + lane * stride + first_index + k]`.

    A lane's window is contiguous, so it takes one load, and a transposition gives the vectors.
    """
    base = builder.gep(pointer, [offset])
    windows = [
        builder.load(get_vector_pointer(builder, base, lane_offset, window_size), align=1)
        for lane_offset in _compute_offsets(builder, first_index, INT64(1), stride, lane_count)
    ]
    return _transpose(builder, windows)


@define_intrinsic(get_none_type)
def add_windows(
    builder: ir.IRBuilder,
    pointer: ir.Value,
    offset: ir.Value,
    stride: ir.Value,
    lane_count: ir.Value,
    first_index: ir.Value,
    vectors: list[ir.Value],
) -> None:
    """Add `vectors` to the memory that `load_windows` reads."""
    base, windows = builder.gep(pointer, [offset]), _transpose(builder, vectors)
    offsets = _compute_offsets(builder, first_index, INT64(1), stride, lane_count)
    for lane in _iterate_valid_lanes(builder, lane_count):
        address = get_vector_pointer(builder, base, offsets[lane], len(vectors))
        builder.store(builder.fadd(builder.load(address, align=1), windows[lane]), address, align=1)


@define_intrinsic(lambda vectors: types.UniTuple(types.CPointer(vectors[0].dtype), len(vectors)))
def spill_vectors(builder: ir.IRBuilder, vectors: list[ir.Value]) -> list[ir.Value]:
    """Store each vector on the stack and return pointers to them, from which a loop over the lanes reads scalars."""
    slots = [cgutils.alloca_once_value(builder, vector) for vector in vectors]
    return [builder.bitcast(slot, vectors[0].type.element.as_pointer()) for slot in slots]


@define_intrinsic(lambda pointers, lane: types.UniTuple(pointers[0].dtype, len(pointers)))
def get_lanes(builder: ir.IRBuilder, pointers: list[ir.Value], lane: ir.Value) -> list[ir.Value]:
    """Return one lane of each spilled vector."""
    return [builder.load(builder.gep(pointer, [lane])) for pointer in pointers]


@define_intrinsic(lambda indices, *_: types.UniTuple(types.int64, len(indices)))
def get_offsets(
    builder: ir.IRBuilder, indices: list[ir.Value], first_row: ir.Value, stride: ir.Value
) -> list[ir.Value]:
    """Return `(first_row + index) * stride` for each scalar of `indices`."""
    return [builder.mul(builder.add(first_row, builder.fptosi(index, INT64)), stride) for index in indices]


@define_intrinsic(get_vector_type)
def sum_scaled_loads(
    builder: ir.IRBuilder, pointer: ir.Value, shift: ir.Value, offsets: list[ir.Value], scalars: list[ir.Value]
) -> ir.Value:
    """Return the sum of the full vectors at `offset + shift`, each multiplied by its scalar."""
    total = create_constant(ir.VectorType(pointer.type.pointee, LANES), 0.0)
    for offset, scalar in zip(offsets, scalars, strict=True):
        vector = builder.load(get_vector_pointer(builder, pointer, builder.add(offset, shift)), align=1)
        term = builder.fmul(vector, broadcast_scalar(builder, scalar), flags=FAST_MATH_FLAGS)
        total = builder.fadd(total, term, flags=FAST_MATH_FLAGS)
    return total


@define_intrinsic(lambda vectors: vectors)
def transpose_block(builder: ir.IRBuilder, vectors: list[ir.Value]) -> list[ir.Value]:
    """Transpose a tuple of 8 vectors of 8 lanes."""
    return [
        column
        for lanes in ((0, 1, 2, 3, 8, 9, 10, 11), (4, 5, 6, 7, 12, 13, 14, 15))
        for column in _transpose_halves(
            builder, [shuffle_lanes(builder, vectors[k], vectors[k + 4], lanes) for k in range(4)]
        )
    ]


def _compute_offsets(
    builder: ir.IRBuilder, index: ir.Value, index_stride: ir.Value, lane_stride: ir.Value, lane_count: ir.Value
) -> list[ir.Value]:
    """Return `index * index_stride + lane * lane_stride` for each lane."""
    index_stride, lane_stride, lane_count = (
        broadcast_scalar(builder, builder.trunc(value, INT32)) for value in (index_stride, lane_stride, lane_count)
    )
    lanes = list_lanes(INT32)
    lanes = builder.select(builder.icmp_signed("<", lanes, lane_count), lanes, create_constant(lanes.type, 0))
    offsets = builder.add(builder.mul(builder.fptosi(index, lanes.type), index_stride), builder.mul(lanes, lane_stride))
    return [builder.sext(builder.extract_element(offsets, INT32(lane)), INT64) for lane in range(LANES)]


def _iterate_features(
    builder: ir.IRBuilder, offset: ir.Value, stride: ir.Value, size: ir.Value, first_index: ir.Value, window_size: int
) -> Iterator[tuple[ir.Value, list[ir.Value]]]:
    """Yield once, inside a loop over `index < size`: that feature's offset, and the masks `first_index + k == index`.

    Selecting among all features takes fewer instructions than a scalar access for each lane.
    """
    distance = cgutils.alloca_once_value(builder, first_index)
    with cgutils.for_range(builder, size) as loop:
        current = builder.load(distance)
        builder.store(builder.fsub(current, create_constant(current.type, 1.0)), distance)
        masks = [
            builder.fcmp_ordered("==", current, create_constant(current.type, -float(k))) for k in range(window_size)
        ]
        yield builder.add(offset, builder.mul(loop.index, stride)), masks


def _iterate_valid_lanes(builder: ir.IRBuilder, lane_count: ir.Value) -> Iterator[int]:
    """Yield each lane twice: in the branch for a full vector, and under a test of `lane_count` for a partial one."""
    with builder.if_else(builder.icmp_signed(">=", lane_count, INT64(LANES)), likely=True) as (if_full, if_partial):
        with if_full:
            yield from range(LANES)
        with if_partial:
            for lane in range(LANES - 1):
                with builder.if_then(builder.icmp_signed(">", lane_count, INT64(lane))):
                    yield lane


def _transpose(builder: ir.IRBuilder, rows: list[ir.Value]) -> list[ir.Value]:
    """Return the columns of the matrix whose rows are the vectors `rows`."""
    row_count, column_count = len(rows), rows[0].type.count
    # These are the shapes for a cubic spline. LLVM finds no short shuffle sequence for them by itself.
    if (row_count, column_count) == (8, 4):
        return _transpose_halves(builder, [shuffle_lanes(builder, rows[k], rows[k + 4], range(8)) for k in range(4)])
    if (row_count, column_count) == (4, 8):
        pairs = _transpose_halves(builder, rows)
        return [shuffle_lanes(builder, pair, pair, half) for half in (range(4), range(4, 8)) for pair in pairs]
    while len(rows) > 1:
        neighbors = zip(rows[::2], [*rows[1::2], rows[-1]], strict=False)
        rows = [shuffle_lanes(builder, left, right, range(2 * left.type.count)) for left, right in neighbors]
    numel = row_count * column_count
    return [
        shuffle_lanes(builder, rows[0], rows[0], range(column, numel, column_count)) for column in range(column_count)
    ]


def _transpose_halves(builder: ir.IRBuilder, rows: list[ir.Value]) -> list[ir.Value]:
    """Transpose the 4 x 4 matrix in the low halves of four vectors of 8 lanes, and the one in their high halves."""
    low, high = (0, 8, 1, 9, 4, 12, 5, 13), (2, 10, 3, 11, 6, 14, 7, 15)
    for _ in range(2):
        rows = [shuffle_lanes(builder, rows[k], rows[k + 2], lanes) for k in range(2) for lanes in (low, high)]
    return rows
