"""Loops for the built-in splines, which evaluate only each element's window. See `SplinePrograms` for the programs.

On a uniform grid, `grid_ptr` holds `(size, low, inverse_spacing)` and `knots_ptr` is `None`. Otherwise `grid_ptr` holds
`size` first, and `knots_ptr` is `(size + 3 * degree + 1, columns)`: the knots, with each end repeated `degree` times.
"""

from numba import types
from numba.extending import overload

from kanzoo.ops.cpu.launch import LANES
from kanzoo.ops.cpu.lookups import (
    add_windows,
    gather,
    load_windows,
    select_window,
    store_window,
)
from kanzoo.ops.cpu.vectors import (
    add,
    add_strided,
    compare_less_equal,
    create_range,
    evaluate_program,
    fill_like,
    get_constant_value,
    load,
    load_strided,
    store,
    store_strided,
)


def load_inputs(x_ptr, grid_ptr, knots_ptr, row, column, column_count, LOCAL_KNOT_COUNT):
    """Return the inputs with which every spline program starts. Numba replaces this function by its overload."""


@overload(load_inputs, jit_options={"forceinline": True, "error_model": "numpy"})
def _select_load_inputs(x_ptr, grid_ptr, knots_ptr, row, column, column_count, LOCAL_KNOT_COUNT):
    return _load_uniform_inputs if knots_ptr == types.none else _load_knot_inputs


def _load_uniform_inputs(x_ptr, grid_ptr, knots_ptr, row, column, column_count, LOCAL_KNOT_COUNT):
    x = load(x_ptr, row * column_count + column, column_count - column)
    return x, fill_like(x, grid_ptr[0]), fill_like(x, grid_ptr[1]), fill_like(x, grid_ptr[2])


def _load_knot_inputs(x_ptr, grid_ptr, knots_ptr, row, column, column_count, LOCAL_KNOT_COUNT):
    lane_count = column_count - column
    x = load(x_ptr, row * column_count + column, lane_count)
    degree = get_constant_value(LOCAL_KNOT_COUNT) // 2
    knot_rank = fill_like(x, 0.0)
    for index in range(degree, int(grid_ptr[0]) + 2 * degree + 1):
        knot_rank = add(knot_rank, compare_less_equal(load(knots_ptr, index * column_count + column, lane_count), x))
    local_knots = gather(knots_ptr, column, column_count, lane_count, create_range(knot_rank, LOCAL_KNOT_COUNT))
    return (x, fill_like(x, grid_ptr[0]), knot_rank) + local_knots


def expand_forward(
    begin, end, x_ptr, grid_ptr, knots_ptr, features_ptr, column_count, row_stride,
    LOCAL_KNOT_COUNT, BASE, FIRST_INDEX, VALUES,
):  # fmt: skip
    size = int(grid_ptr[0])
    for row in range(begin, end):
        for column in range(0, column_count, LANES):
            offset, lane_count = row * row_stride + column, column_count - column
            inputs = load_inputs(x_ptr, grid_ptr, knots_ptr, row, column, column_count, LOCAL_KNOT_COUNT)
            base, first_index = evaluate_program(BASE, inputs), evaluate_program(FIRST_INDEX, inputs)[0]
            store_strided(features_ptr, offset, column_count, lane_count, base)
            offset += len(base) * column_count
            store_window(
                features_ptr, offset, column_count, lane_count, size, first_index, evaluate_program(VALUES, inputs)
            )


def expand_backward(
    begin, end, x_ptr, grid_ptr, knots_ptr, features_grad_ptr, x_grad_ptr, column_count, row_stride,
    LOCAL_KNOT_COUNT, BASE_COUNT, WINDOW_SIZE, FIRST_INDEX, GRADIENTS,
):  # fmt: skip
    size = int(grid_ptr[0])
    for row in range(begin, end):
        for column in range(0, column_count, LANES):
            offset, lane_count = row * row_stride + column, column_count - column
            inputs = load_inputs(x_ptr, grid_ptr, knots_ptr, row, column, column_count, LOCAL_KNOT_COUNT)
            base_grad = load_strided(features_grad_ptr, offset, column_count, lane_count, BASE_COUNT)
            offset, first_index = offset + len(base_grad) * column_count, evaluate_program(FIRST_INDEX, inputs)[0]
            window_grads = select_window(
                features_grad_ptr, offset, column_count, lane_count, size, first_index, WINDOW_SIZE
            )
            x_grad = evaluate_program(GRADIENTS, inputs + base_grad + window_grads)[0]
            store(x_grad_ptr, row * column_count + column, lane_count, x_grad)


def channelwise_forward(
    begin, end, x_ptr, grid_ptr, knots_ptr, gate_ptr, base_ptr, table_ptr, y_ptr, column_count, table_stride,
    LOCAL_KNOT_COUNT, WINDOW_SIZE, FIRST_INDEX, VALUES,
):  # fmt: skip
    """`base_ptr` holds the base activation's coefficients. `table_ptr` holds the others, as one row for each column
    with `WINDOW_SIZE` zeros at each end.
    """
    for row in range(begin, end):
        for column in range(0, column_count, LANES):
            offset, lane_count = row * column_count + column, column_count - column
            inputs = load_inputs(x_ptr, grid_ptr, knots_ptr, row, column, column_count, LOCAL_KNOT_COUNT)
            gate = fill_like(inputs[0], 1.0) if gate_ptr is None else load(gate_ptr, offset, lane_count)
            table_offset, first_index = (
                column * table_stride + get_constant_value(WINDOW_SIZE),
                evaluate_program(FIRST_INDEX, inputs)[0],
            )
            window = load_windows(table_ptr, table_offset, table_stride, lane_count, first_index, WINDOW_SIZE)
            store(
                y_ptr,
                offset,
                lane_count,
                evaluate_program(VALUES, inputs + (gate, load(base_ptr, column, lane_count)) + window)[0],
            )


def channelwise_backward(
    begin, end, x_ptr, grid_ptr, knots_ptr, gate_ptr, base_ptr, table_ptr, grad_ptr, x_grad_ptr, gate_grad_ptr,
    base_partials_ptr, table_partials_ptr, row_count, column_count, table_stride, chunk_rows,
    LOCAL_KNOT_COUNT, WINDOW_SIZE, FIRST_INDEX, GRADIENTS,
):  # fmt: skip
    """Each chunk of rows adds the coefficients' gradients to a separate copy of `base` and of `table`."""
    for chunk in range(begin, end):
        for row in range(chunk * chunk_rows, min(row_count, (chunk + 1) * chunk_rows)):
            for column in range(0, column_count, LANES):
                offset, lane_count = row * column_count + column, column_count - column
                inputs = load_inputs(x_ptr, grid_ptr, knots_ptr, row, column, column_count, LOCAL_KNOT_COUNT)
                gate = fill_like(inputs[0], 1.0) if gate_ptr is None else load(gate_ptr, offset, lane_count)
                table_offset = column * table_stride + get_constant_value(WINDOW_SIZE)
                first_index = evaluate_program(FIRST_INDEX, inputs)[0]
                window = load_windows(table_ptr, table_offset, table_stride, lane_count, first_index, WINDOW_SIZE)
                inputs_after_grid = (
                    (gate, load(base_ptr, column, lane_count)) + window + (load(grad_ptr, offset, lane_count),)
                )
                grads = evaluate_program(GRADIENTS, inputs + inputs_after_grid)
                store(x_grad_ptr, offset, lane_count, grads[0])
                if gate_grad_ptr is not None:
                    store(gate_grad_ptr, offset, lane_count, grads[1])
                add_strided(base_partials_ptr, chunk * column_count + column, 0, lane_count, grads[2:3])
                table_offset += chunk * column_count * table_stride
                add_windows(table_partials_ptr, table_offset, table_stride, lane_count, first_index, grads[3:])
