"""Loops of the sparse product. `grid_ptr` and `knots_ptr` are as in `spline_loops`.

`table` is the weight as `(columns, features, outputs)`, with columns and outputs padded to multiples of `LANES`.
"""

from kanzoo.ops.cpu.launch import LANES
from kanzoo.ops.cpu.lookups import get_lanes, get_offsets, spill_vectors, sum_scaled_loads, transpose_block
from kanzoo.ops.cpu.spline_loops import load_inputs
from kanzoo.ops.cpu.vectors import (
    add,
    add_strided,
    evaluate_program,
    fill_like,
    load,
    load_strided,
    multiply,
    scale,
    store_strided,
    sum_lanes,
)

# The outputs that are transposed together fill entire cache lines of `table`.
_TILE_OUTPUTS = 32


def transpose_weight(
    begin, end, weight_ptr, table_ptr, column_count, feature_count, output_count, to_table, BLOCK_SIZE
):
    """Copy the weight to `table`, or the reverse if `to_table` is 0. A task is one vector of outputs."""
    weight_stride, table_stride = feature_count * column_count, feature_count * output_count
    for first_output in range(begin * LANES, end * LANES, _TILE_OUTPUTS):
        for feature in range(feature_count):
            for column in range(0, column_count, LANES):
                for output in range(first_output, min(end * LANES, first_output + _TILE_OUTPUTS), LANES):
                    weight_offset = output * weight_stride + feature * column_count + column
                    table_offset, lane_count = (
                        column * table_stride + feature * output_count + output,
                        column_count - column,
                    )
                    if to_table:
                        block = load_strided(weight_ptr, weight_offset, weight_stride, lane_count, BLOCK_SIZE)
                        store_strided(table_ptr, table_offset, table_stride, LANES, transpose_block(block))
                    else:
                        block = load_strided(table_ptr, table_offset, table_stride, LANES, BLOCK_SIZE)
                        store_strided(weight_ptr, weight_offset, weight_stride, lane_count, transpose_block(block))


def sparse_forward(
    begin, end, x_ptr, grid_ptr, knots_ptr, table_ptr, y_ptr, column_count, feature_count, output_count,
    LOCAL_KNOT_COUNT, INDICES, VALUES,
):  # fmt: skip
    """Add the product to `y`. The programs give a term for the base activation and for each function of the window."""
    for column in range(0, column_count, LANES):
        for row in range(begin, end):
            inputs = load_inputs(x_ptr, grid_ptr, knots_ptr, row, column, column_count, LOCAL_KNOT_COUNT)
            indices, values = (
                spill_vectors(evaluate_program(INDICES, inputs)),
                spill_vectors(evaluate_program(VALUES, inputs)),
            )
            for lane in range(min(LANES, column_count - column)):
                offsets = get_offsets(get_lanes(indices, lane), (column + lane) * feature_count, output_count)
                weights = get_lanes(values, lane)
                for output in range(0, output_count, LANES):
                    total = sum_scaled_loads(table_ptr, output, offsets, weights)
                    add_strided(y_ptr, row * output_count + output, 0, LANES, (total,))


def sparse_backward(
    begin, end, x_ptr, grid_ptr, knots_ptr, table_ptr, grad_ptr, x_grad_ptr, table_grad_ptr,
    row_count, column_count, feature_count, output_count, LOCAL_KNOT_COUNT, INDICES, VALUES, DERIVATIVES,
):  # fmt: skip
    """A task is one vector of columns, so no two threads add to the same row of `table_grad`."""
    for column in range(begin * LANES, end * LANES, LANES):
        for row in range(row_count):
            inputs = load_inputs(x_ptr, grid_ptr, knots_ptr, row, column, column_count, LOCAL_KNOT_COUNT)
            indices, values = (
                spill_vectors(evaluate_program(INDICES, inputs)),
                spill_vectors(evaluate_program(VALUES, inputs)),
            )
            derivatives = spill_vectors(evaluate_program(DERIVATIVES, inputs))
            for lane in range(min(LANES, column_count - column)):
                offsets = get_offsets(get_lanes(indices, lane), (column + lane) * feature_count, output_count)
                weights, derivative_weights = get_lanes(values, lane), get_lanes(derivatives, lane)
                x_grad = fill_like(inputs[0], 0.0)
                for output in range(0, output_count, LANES):
                    grad = load(grad_ptr, row * output_count + output, LANES)
                    if x_grad_ptr is not None:
                        edge_derivatives = sum_scaled_loads(table_ptr, output, offsets, derivative_weights)
                        x_grad = add(x_grad, multiply(grad, edge_derivatives))
                    if table_grad_ptr is not None:
                        for term in range(len(offsets)):
                            add_strided(table_grad_ptr, offsets[term] + output, 0, LANES, (scale(grad, weights[term]),))
                if x_grad_ptr is not None:
                    x_grad_ptr[row * column_count + column + lane] = sum_lanes(x_grad)
