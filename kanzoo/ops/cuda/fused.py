"""A narrow linear layer whose features are computed in registers, inside the product. They never reach memory."""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from kanzoo.ops.cuda.tiles import (
    count_blocks,
    count_tiles,
    create_zero_tiles,
    launch_kernel,
    list_indices,
    load_row,
    load_tile,
    load_tiles,
    locate_program,
    store_tile,
)
from kanzoo.ops.precision import to_buffers
from kanzoo.ops.reference import Gradients

# A program computes entire rows of the output, so that it computes each feature once.
MAX_OUTPUT_COUNT = 128
MAX_FEATURE_COUNT = 12
_BLOCK_ROWS, _BLOCK_COLUMNS = 64, 16
# The target number of programs for the weight gradient: a few for each multiprocessor of an H100.
_PROGRAM_COUNT = 512


def should_fuse(feature_count: int, weight: Tensor) -> bool:
    """Return whether the layer is 16-bit and narrow. A wider product is compute-bound, and cuBLAS is faster."""
    return weight.element_size() == 2 and weight.shape[0] <= MAX_OUTPUT_COUNT and feature_count <= MAX_FEATURE_COUNT


class FusedProduct:
    def __init__(self, values: triton.JITFunction, gradients: triton.JITFunction, feature_count: int) -> None:
        self.values, self.gradients, self.feature_count = values, gradients, feature_count

    def forward(self, x: Tensor, weight: Tensor, bias: Tensor | None, knots: Tensor | None) -> Tensor:
        y = weight.new_empty(x.shape[0], weight.shape[0])
        arguments = *to_buffers(x, weight, bias), y, *x.shape, y.shape[1], self.values, *self._get_sizes(weight)
        launch_kernel(_forward_kernel, count_blocks(x.shape[0], _BLOCK_ROWS), *arguments, num_stages=2)
        return y

    def backward(
        self, grad: Tensor, needs_input_grad: Sequence[bool], x: Tensor, weight: Tensor, knots: Tensor | None
    ) -> Gradients:
        x, weight, grad = to_buffers(x, weight, grad)
        sizes = self._get_sizes(weight)
        tile_count = count_tiles(x.shape, _BLOCK_ROWS, _BLOCK_COLUMNS)
        x_grad = weight_grad = None
        if needs_input_grad[0]:
            x_grad = torch.empty_like(x)
            arguments = x, weight, grad, x_grad, *x.shape, grad.shape[1], self.gradients, *sizes
            launch_kernel(_input_grad_kernel, tile_count, *arguments, num_stages=2, num_warps=8)
        if needs_input_grad[1]:
            # Each program sums a chunk of rows into a separate partial result, so no atomics are needed.
            step_count = count_blocks(tile_count, _PROGRAM_COUNT)
            chunk_rows = step_count * _BLOCK_ROWS
            partials = x.new_empty(count_blocks(x.shape[0], chunk_rows), *weight.shape, dtype=torch.float32)
            arguments = x, grad, partials, *x.shape, grad.shape[1], step_count, self.values, *sizes
            program_count = count_tiles(x.shape, chunk_rows, _BLOCK_COLUMNS)
            launch_kernel(_weight_grad_kernel, program_count, *arguments, num_stages=2, num_warps=8)
            weight_grad = partials.sum(0)
        return x_grad, weight_grad

    def _get_sizes(self, weight: Tensor) -> tuple[int, int, int, int]:
        return self.feature_count, _BLOCK_ROWS, _BLOCK_COLUMNS, max(16, 1 << (weight.shape[0] - 1).bit_length())


@triton.jit(do_not_specialize=["row_count"])
def _forward_kernel(
    x_ptr, weight_ptr, bias_ptr, y_ptr, row_count, column_count, output_count, VALUES: tl.constexpr,
    FEATURE_COUNT: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK_COLUMNS: tl.constexpr, BLOCK_OUTPUTS: tl.constexpr,
):  # fmt: skip
    rows, outputs = list_indices(tl.program_id(0), BLOCK_ROWS), tl.arange(0, BLOCK_OUTPUTS)
    total, stride = tl.zeros((BLOCK_ROWS, BLOCK_OUTPUTS), tl.float32), FEATURE_COUNT * column_count
    for start in range(0, column_count, BLOCK_COLUMNS):
        columns = start + tl.arange(0, BLOCK_COLUMNS)
        features = VALUES(load_tiles(x_ptr, rows, columns, row_count, column_count, column_count, 1))
        for k in tl.static_range(FEATURE_COUNT):
            weight = load_tile(weight_ptr + k * column_count, outputs, columns, output_count, column_count, stride)
            total = tl.dot(features[k].to(weight.dtype), tl.trans(weight), total)
    if bias_ptr is not None:
        total += load_row(bias_ptr, 0, outputs, output_count)
    store_tile(y_ptr, total, rows, outputs, row_count, output_count, output_count)


@triton.jit(do_not_specialize=["row_count"])
def _input_grad_kernel(
    x_ptr, weight_ptr, grad_ptr, x_grad_ptr, row_count, column_count, output_count, GRADIENTS: tl.constexpr,
    FEATURE_COUNT: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK_COLUMNS: tl.constexpr, BLOCK_OUTPUTS: tl.constexpr,
):  # fmt: skip
    block, columns = locate_program(column_count, BLOCK_COLUMNS)
    rows, outputs, stride = list_indices(block, BLOCK_ROWS), tl.arange(0, BLOCK_OUTPUTS), FEATURE_COUNT * column_count
    grad = load_tile(grad_ptr, rows, outputs, row_count, output_count, output_count)
    tiles = load_tiles(x_ptr, rows, columns, row_count, column_count, column_count, 1)
    for k in tl.static_range(FEATURE_COUNT):
        weight = load_tile(weight_ptr + k * column_count, outputs, columns, output_count, column_count, stride)
        tiles += (tl.dot(grad, weight),)
    store_tile(x_grad_ptr, GRADIENTS(tiles)[0], rows, columns, row_count, column_count, column_count)


@triton.jit(do_not_specialize=["row_count", "step_count"])
def _weight_grad_kernel(
    x_ptr, grad_ptr, partials_ptr, row_count, column_count, output_count, step_count, VALUES: tl.constexpr,
    FEATURE_COUNT: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK_COLUMNS: tl.constexpr, BLOCK_OUTPUTS: tl.constexpr,
):  # fmt: skip
    chunk, columns = locate_program(column_count, BLOCK_COLUMNS)
    outputs, stride = tl.arange(0, BLOCK_OUTPUTS), FEATURE_COUNT * column_count
    totals = create_zero_tiles(FEATURE_COUNT, BLOCK_OUTPUTS, BLOCK_COLUMNS)
    for step in range(step_count):
        rows = list_indices(chunk * step_count + step, BLOCK_ROWS)
        grad = tl.trans(load_tile(grad_ptr, rows, outputs, row_count, output_count, output_count))
        features = VALUES(load_tiles(x_ptr, rows, columns, row_count, column_count, column_count, 1))
        updated = ()
        for k in tl.static_range(FEATURE_COUNT):
            updated += (tl.dot(grad, features[k].to(grad.dtype), totals[k]),)
        totals = updated
    partials_ptr += chunk.to(tl.int64) * output_count * stride
    for k in tl.static_range(FEATURE_COUNT):
        store_tile(partials_ptr + k * column_count, totals[k], outputs, columns, output_count, column_count, stride)
