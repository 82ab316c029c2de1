"""The `channelwise function` primitive on CUDA, for any basis and for the rational function."""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from kanzoo.bases.registry import RATIONAL
from kanzoo.ops.basis_keys import get_basis
from kanzoo.ops.codegen.emit_triton import emit_device_function
from kanzoo.ops.cuda.splines import SplineChannelwise, should_use_windows
from kanzoo.ops.cuda.tiles import (
    choose_tile,
    count_blocks,
    count_tiles,
    create_zero_tiles,
    launch_kernel,
    list_indices,
    load_gate,
    load_row,
    load_tiles,
    locate_program,
    store_tile,
)
from kanzoo.ops.precision import to_buffers
from kanzoo.ops.programs import Programs, trace_channelwise
from kanzoo.ops.reference import Gradients

# A program processes several tiles, which amortizes loading its coefficients and storing their gradients.
_FORWARD_TILE_NUMEL, _FORWARD_MAX_STEPS = 512, 32
_BACKWARD_TILE_NUMEL, _BACKWARD_MAX_STEPS = 256, 64
# A small input takes fewer steps, so that there are enough programs for every multiprocessor.
_MIN_PROGRAM_COUNT = 1024


class FormulaChannelwise:
    def __init__(self, programs: Programs) -> None:
        self.values, self.gradients = map(emit_device_function, programs)

    def forward(self, x: Tensor, gate: Tensor | None, coefficients: Tensor, knots: None) -> Tensor:
        step_count, block_rows, block_columns = _choose_sizes(x, _FORWARD_TILE_NUMEL, _FORWARD_MAX_STEPS)
        y = x.new_empty(x.shape)
        launch_kernel(
            _forward_kernel,
            count_tiles(x.shape, step_count * block_rows, block_columns),
            *(*to_buffers(x, gate, coefficients), y, *x.shape, step_count),
            *(self.values, coefficients.shape[0], block_rows, block_columns),
        )
        return y

    def backward(
        self, grad: Tensor, _: Sequence[bool], x: Tensor, gate: Tensor | None, coefficients: Tensor, knots: None
    ) -> Gradients:
        """Return the gradients. Each program writes a partial sum for the coefficients, so no atomics are needed."""
        step_count, block_rows, block_columns = _choose_sizes(x, _BACKWARD_TILE_NUMEL, _BACKWARD_MAX_STEPS)
        x_grad, gate_grad = x.new_empty(x.shape), None if gate is None else gate.new_empty(gate.shape)
        chunk_count = count_blocks(x.shape[0], step_count * block_rows)
        partials = x.new_empty(chunk_count, *coefficients.shape, dtype=torch.float32)
        launch_kernel(
            _backward_kernel,
            chunk_count * count_blocks(x.shape[1], block_columns),
            *(*to_buffers(x, gate, coefficients, grad), x_grad, gate_grad, partials, *x.shape, step_count),
            *(self.gradients, coefficients.shape[0], block_rows, block_columns),
        )
        return x_grad, gate_grad, partials.sum(0), None


def create_kernels(
    formula_key: str, dtype: torch.dtype, max_feature_count: int
) -> FormulaChannelwise | SplineChannelwise:
    basis = None if formula_key == RATIONAL else get_basis(formula_key)
    if should_use_windows(basis):
        return SplineChannelwise(basis)
    return FormulaChannelwise(trace_channelwise(basis, dtype, max_feature_count))


def _choose_sizes(x: Tensor, tile_numel: int, max_steps: int) -> tuple[int, int, int]:
    """Return a program's number of steps, and the rows and columns of one step's tile."""
    tile = choose_tile(x.shape[1], tile_numel)
    return min(max_steps, count_blocks(count_tiles(x.shape, *tile), _MIN_PROGRAM_COUNT)), *tile


@triton.jit
def _load_coefficients(coefficients_ptr, columns, column_count, COEFFICIENT_COUNT: tl.constexpr):
    tiles = ()
    for k in tl.static_range(COEFFICIENT_COUNT):
        tiles += (load_row(coefficients_ptr, k, columns, column_count),)
    return tiles


@triton.jit(do_not_specialize=["row_count", "step_count"])
def _forward_kernel(
    x_ptr, gate_ptr, coefficients_ptr, y_ptr, row_count, column_count, step_count,
    VALUES: tl.constexpr, COEFFICIENT_COUNT: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK_COLUMNS: tl.constexpr,
):  # fmt: skip
    chunk, columns = locate_program(column_count, BLOCK_COLUMNS)
    coefficients = _load_coefficients(coefficients_ptr, columns, column_count, COEFFICIENT_COUNT)
    for step in range(step_count):
        rows = list_indices(chunk * step_count + step, BLOCK_ROWS)
        x = load_tiles(x_ptr, rows, columns, row_count, column_count, column_count, 1)
        y = VALUES(x + load_gate(gate_ptr, rows, columns, row_count, column_count) + coefficients)[0]
        store_tile(y_ptr, y, rows, columns, row_count, column_count, column_count)


@triton.jit(do_not_specialize=["row_count", "step_count"])
def _backward_kernel(
    x_ptr, gate_ptr, coefficients_ptr, grad_ptr, x_grad_ptr, gate_grad_ptr, partials_ptr,
    row_count, column_count, step_count,
    GRADIENTS: tl.constexpr, COEFFICIENT_COUNT: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK_COLUMNS: tl.constexpr,
):  # fmt: skip
    chunk, columns = locate_program(column_count, BLOCK_COLUMNS)
    coefficients = _load_coefficients(coefficients_ptr, columns, column_count, COEFFICIENT_COUNT)
    totals = create_zero_tiles(COEFFICIENT_COUNT, BLOCK_ROWS, BLOCK_COLUMNS)
    for step in range(step_count):
        rows = list_indices(chunk * step_count + step, BLOCK_ROWS)
        x = load_tiles(x_ptr, rows, columns, row_count, column_count, column_count, 1)
        grad = load_tiles(grad_ptr, rows, columns, row_count, column_count, column_count, 1)
        grads = GRADIENTS(x + load_gate(gate_ptr, rows, columns, row_count, column_count) + coefficients + grad)
        store_tile(x_grad_ptr, grads[0], rows, columns, row_count, column_count, column_count)
        if gate_ptr is not None:
            store_tile(gate_grad_ptr, grads[1], rows, columns, row_count, column_count, column_count)
        updated = ()
        for k in tl.static_range(COEFFICIENT_COUNT):
            updated += (totals[k] + grads[k + 2],)
        totals = updated
    partials_ptr += chunk.to(tl.int64) * COEFFICIENT_COUNT * column_count
    for k in tl.static_range(COEFFICIENT_COUNT):
        tl.store(partials_ptr + k * column_count + columns, tl.sum(totals[k], 0), mask=columns < column_count)
