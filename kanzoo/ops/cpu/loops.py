"""Loops for any traced formula. Matrices are row-major, and upper-case arguments are compile-time constants."""

from kanzoo.ops.cpu.launch import LANES
from kanzoo.ops.cpu.vectors import (
    add,
    add_strided,
    evaluate_program,
    fill_like,
    load,
    load_strided,
    store,
    store_strided,
    sum_lanes,
)

# The rows of `x` and of its gradient that the wavelet's backward loop keeps in the cache.
_WAVELET_BLOCK_ROWS = 64


def expand_forward(begin, end, x_ptr, features_ptr, column_count, row_stride, VALUES):
    for row in range(begin, end):
        for column in range(0, column_count, LANES):
            lane_count = column_count - column
            features = evaluate_program(VALUES, (load(x_ptr, row * column_count + column, lane_count),))
            store_strided(features_ptr, row * row_stride + column, column_count, lane_count, features)


def expand_backward(
    begin, end, x_ptr, features_grad_ptr, x_grad_ptr, column_count, row_stride, GRADIENTS, FEATURE_COUNT
):
    for row in range(begin, end):
        for column in range(0, column_count, LANES):
            offset, lane_count = row * column_count + column, column_count - column
            grads = load_strided(features_grad_ptr, row * row_stride + column, column_count, lane_count, FEATURE_COUNT)
            store(
                x_grad_ptr,
                offset,
                lane_count,
                evaluate_program(GRADIENTS, (load(x_ptr, offset, lane_count),) + grads)[0],
            )


def channelwise_forward(begin, end, x_ptr, gate_ptr, coefficients_ptr, y_ptr, column_count, VALUES, COEFFICIENT_COUNT):
    for row in range(begin, end):
        for column in range(0, column_count, LANES):
            offset, lane_count = row * column_count + column, column_count - column
            x = load(x_ptr, offset, lane_count)
            gate = fill_like(x, 1.0) if gate_ptr is None else load(gate_ptr, offset, lane_count)
            coefficients = load_strided(coefficients_ptr, column, column_count, lane_count, COEFFICIENT_COUNT)
            store(y_ptr, offset, lane_count, evaluate_program(VALUES, (x, gate) + coefficients)[0])


def channelwise_backward(
    begin, end, x_ptr, gate_ptr, coefficients_ptr, grad_ptr, x_grad_ptr, gate_grad_ptr, partials_ptr,
    row_count, column_count, chunk_rows, GRADIENTS, COEFFICIENT_COUNT,
):  # fmt: skip
    """Each chunk of rows adds the coefficients' gradient to a separate matrix in `partials`."""
    for chunk in range(begin, end):
        for row in range(chunk * chunk_rows, min(row_count, (chunk + 1) * chunk_rows)):
            for column in range(0, column_count, LANES):
                offset, lane_count = row * column_count + column, column_count - column
                x = load(x_ptr, offset, lane_count)
                gate = fill_like(x, 1.0) if gate_ptr is None else load(gate_ptr, offset, lane_count)
                coefficients = load_strided(coefficients_ptr, column, column_count, lane_count, COEFFICIENT_COUNT)
                grads = evaluate_program(GRADIENTS, (x, gate) + coefficients + (load(grad_ptr, offset, lane_count),))
                store(x_grad_ptr, offset, lane_count, grads[0])
                if gate_grad_ptr is not None:
                    store(gate_grad_ptr, offset, lane_count, grads[1])
                partial_offset = chunk * len(coefficients) * column_count + column
                add_strided(partials_ptr, partial_offset, column_count, lane_count, grads[2:])


def wavelet_forward(begin, end, x_ptr, parameters_ptr, y_ptr, column_count, output_count, VALUES, PARAMETER_COUNT):
    """`parameters` is `(outputs, PARAMETER_COUNT, columns)`. A lane past the last column has a weight of zero."""
    for output in range(begin, end):
        row, output_index = output // output_count, output % output_count
        total = load(x_ptr, 0, 0)
        for column in range(0, column_count, LANES):
            lane_count = column_count - column
            parameter_offset = 3 * output_index * column_count + column
            parameters = load_strided(parameters_ptr, parameter_offset, column_count, lane_count, PARAMETER_COUNT)
            total = add(
                total, evaluate_program(VALUES, (load(x_ptr, row * column_count + column, lane_count),) + parameters)[0]
            )
        y_ptr[output] = sum_lanes(total)


def wavelet_backward(
    begin, end, x_ptr, parameters_ptr, grad_ptr, x_grad_ptr, parameters_grad_ptr,
    row_count, column_count, output_count, GRADIENTS, PARAMETER_COUNT,
):  # fmt: skip
    """A task is one vector of columns, so no two threads add to the same gradient."""
    for column in range(begin * LANES, end * LANES, LANES):
        lane_count = column_count - column
        for first_row in range(0, row_count, _WAVELET_BLOCK_ROWS):
            for output_index in range(output_count):
                parameter_offset = 3 * output_index * column_count + column
                parameters = load_strided(parameters_ptr, parameter_offset, column_count, lane_count, PARAMETER_COUNT)
                zero = fill_like(parameters[0], 0.0)
                totals = (zero, zero, zero)
                for row in range(first_row, min(row_count, first_row + _WAVELET_BLOCK_ROWS)):
                    offset = row * column_count + column
                    grad = fill_like(zero, grad_ptr[row * output_count + output_index])
                    grads = evaluate_program(GRADIENTS, (load(x_ptr, offset, lane_count),) + parameters + (grad,))
                    add_strided(x_grad_ptr, offset, 0, lane_count, grads[:1])
                    totals = add(totals[0], grads[1]), add(totals[1], grads[2]), add(totals[2], grads[3])
                add_strided(parameters_grad_ptr, parameter_offset, column_count, lane_count, totals)
