"""A wavelet on every edge, on CUDA. The edges' values exist only in registers."""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from kanzoo.ops.codegen.emit_triton import emit_device_function
from kanzoo.ops.cuda.tiles import (
    count_blocks,
    count_tiles,
    create_zero_tiles,
    launch_kernel,
    list_indices,
    load_row,
    load_tiles,
    locate_program,
    store_tile,
)
from kanzoo.ops.precision import to_buffers
from kanzoo.ops.programs import Programs, trace_wavelet
from kanzoo.ops.reference import Gradients

_TILE = 32, 32
# The target number of programs for the parameter gradients: a few for each multiprocessor of an H100.
_PROGRAM_COUNT = 1024


class WaveletKernels:
    def __init__(self, programs: Programs) -> None:
        self.values, self.gradients = map(emit_device_function, programs)

    def forward(self, x: Tensor, *parameters: Tensor) -> Tensor:
        y = parameters[0].new_empty(x.shape[0], parameters[0].shape[0])
        # Transposed, so that each step of the kernel reads contiguous memory.
        transposed = torch.stack([parameter.T for parameter in parameters])
        arguments = *to_buffers(x, transposed), y, *x.shape, y.shape[1], self.values, *_TILE
        launch_kernel(_forward_kernel, count_tiles(y.shape, *_TILE), *arguments)
        return y

    def backward(self, grad: Tensor, needs_input_grad: Sequence[bool], x: Tensor, *parameters: Tensor) -> Gradients:
        """Return the gradients. The edges are evaluated for `x` and again for the parameters, to avoid atomics."""
        x, stacked, grad = to_buffers(x, torch.stack(parameters), grad)
        sizes = (*x.shape, grad.shape[1])
        x_grad = None
        if needs_input_grad[0]:
            x_grad = torch.empty_like(x)
            arguments = x, stacked, grad, x_grad, *sizes, self.gradients, *_TILE
            launch_kernel(_input_grad_kernel, count_tiles(x.shape, *_TILE), *arguments)
        tile_count = count_tiles(parameters[0].shape, *_TILE)
        chunk_rows = count_blocks(x.shape[0], count_blocks(_PROGRAM_COUNT, tile_count))
        partials = x.new_empty(count_blocks(x.shape[0], chunk_rows), *stacked.shape, dtype=torch.float32)
        arguments = x, stacked, grad, partials, *sizes, chunk_rows, self.gradients, *_TILE
        launch_kernel(_parameter_grad_kernel, len(partials) * tile_count, *arguments)
        return x_grad, *partials.sum(0).unbind()


def create_kernels(wavelet: str, dtype: torch.dtype, max_feature_count: int) -> WaveletKernels:
    return WaveletKernels(trace_wavelet(wavelet, dtype))


@triton.jit
def _load_column(pointer, rows, column, row_count, stride):
    return tl.load(pointer + rows * stride + column, mask=rows < row_count, other=0.0).to(tl.float32)[:, None]


@triton.jit(do_not_specialize=["row_count"])
def _forward_kernel(
    x_ptr, transposed_ptr, y_ptr, row_count, column_count, output_count,
    VALUES: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK_COLUMNS: tl.constexpr,
):  # fmt: skip
    block, outputs = locate_program(output_count, BLOCK_COLUMNS)
    rows, total = list_indices(block, BLOCK_ROWS), tl.zeros((BLOCK_ROWS, BLOCK_COLUMNS), tl.float32)
    for column in range(column_count):
        tiles = (tl.broadcast_to(_load_column(x_ptr, rows, column, row_count, column_count), total.shape),)
        for k in tl.static_range(3):
            tiles += (load_row(transposed_ptr, k * column_count + column, outputs, output_count),)
        total += VALUES(tiles)[0]
    store_tile(y_ptr, total, rows, outputs, row_count, output_count, output_count)


@triton.jit(do_not_specialize=["row_count"])
def _input_grad_kernel(
    x_ptr, stacked_ptr, grad_ptr, x_grad_ptr, row_count, column_count, output_count,
    GRADIENTS: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK_COLUMNS: tl.constexpr,
):  # fmt: skip
    block, columns = locate_program(column_count, BLOCK_COLUMNS)
    rows, total = list_indices(block, BLOCK_ROWS), tl.zeros((BLOCK_ROWS, BLOCK_COLUMNS), tl.float32)
    x = load_tiles(x_ptr, rows, columns, row_count, column_count, column_count, 1)
    for output in range(output_count):
        tiles = x
        for k in tl.static_range(3):
            tiles += (load_row(stacked_ptr, k * output_count + output, columns, column_count),)
        total += GRADIENTS(tiles + (_load_column(grad_ptr, rows, output, row_count, output_count),))[0]
    store_tile(x_grad_ptr, total, rows, columns, row_count, column_count, column_count)


@triton.jit(do_not_specialize=["row_count", "chunk_rows"])
def _parameter_grad_kernel(
    x_ptr, stacked_ptr, grad_ptr, partials_ptr, row_count, column_count, output_count, chunk_rows,
    GRADIENTS: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK_COLUMNS: tl.constexpr,
):  # fmt: skip
    block, columns = locate_program(column_count, BLOCK_COLUMNS)
    output_blocks, matrix_numel = tl.cdiv(output_count, BLOCK_ROWS), tl.cast(output_count, tl.int64) * column_count
    outputs, chunk = list_indices(block % output_blocks, BLOCK_ROWS), (block // output_blocks).to(tl.int64)
    parameters = ()
    for k in tl.static_range(3):
        parameters += load_tiles(
            stacked_ptr + k * matrix_numel, outputs, columns, output_count, column_count, column_count, 1
        )
    totals = create_zero_tiles(3, BLOCK_ROWS, BLOCK_COLUMNS)
    for row in range(chunk * chunk_rows, tl.minimum((chunk + 1) * chunk_rows, row_count)):
        x, grad = load_row(x_ptr, row, columns, column_count), tl.trans(load_row(grad_ptr, row, outputs, output_count))
        grads = GRADIENTS((x,) + parameters + (grad,))
        totals = totals[0] + grads[1], totals[1] + grads[2], totals[2] + grads[3]
    for k in tl.static_range(3):
        matrix_ptr = partials_ptr + (3 * chunk + k) * matrix_numel
        store_tile(matrix_ptr, totals[k], outputs, columns, output_count, column_count, column_count)
