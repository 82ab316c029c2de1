"""Launching and addressing, shared by all kernels. Row indices are 64-bit, so tensors may exceed 2^31 elements."""

from typing import Any

import torch
import triton
import triton.language as tl

from kanzoo.errors import KernelBuildError, summarize_error

_MAX_TILE_COLUMNS = 128


def launch_kernel(kernel: triton.JITFunction, program_count: int, *arguments: Any, **options: Any) -> None:
    """Run `kernel` on the device of its first argument. Triton compiles it for each new combination of types."""
    try:
        with torch.cuda.device_of(arguments[0]):
            kernel[(program_count,)](*arguments, **options)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        # A missing C compiler or header, an option that ROCm lacks and a read-only cache each raise another type.
        raise KernelBuildError(f"{type(error).__name__}: {summarize_error(error)}") from error


def launch_probe(device: torch.device) -> None:
    """Run a trivial kernel, which raises `KernelBuildError` if Triton cannot build on this machine."""
    launch_kernel(_probe_kernel, 1, torch.empty(1, device=device))


def count_blocks(size: int, block_size: int) -> int:
    return (size + block_size - 1) // block_size


def count_tiles(shape: tuple[int, ...], block_rows: int, block_columns: int) -> int:
    return count_blocks(shape[0], block_rows) * count_blocks(shape[1], block_columns)


def choose_tile(column_count: int, numel: int) -> tuple[int, int]:
    """Return the rows and columns of a tile with `numel` elements that is no wider than the matrix needs."""
    block_columns = min(_MAX_TILE_COLUMNS, 1 << (column_count - 1).bit_length())
    return numel // block_columns, block_columns


@triton.jit
def _probe_kernel(x_ptr):
    tl.store(x_ptr, 0.0)


@triton.jit
def list_indices(block, SIZE: tl.constexpr):
    return block.to(tl.int64) * SIZE + tl.arange(0, SIZE)


@triton.jit
def locate_program(column_count, BLOCK_COLUMNS: tl.constexpr):
    """Return this program's block of rows and its columns. Only the grid's first axis is long enough for both."""
    blocks_per_row = tl.cdiv(column_count, BLOCK_COLUMNS)
    return tl.program_id(0) // blocks_per_row, list_indices(tl.program_id(0) % blocks_per_row, BLOCK_COLUMNS)


@triton.jit
def create_mask(rows, columns, row_count, column_count):
    return (rows < row_count)[:, None] & (columns < column_count)[None, :]


@triton.jit
def load_tile(pointer, rows, columns, row_count, column_count, stride):
    """Load a tile of a row-major matrix, with zeros beyond its edges."""
    mask = create_mask(rows, columns, row_count, column_count)
    return tl.load(pointer + rows[:, None] * stride + columns[None, :], mask=mask, other=0.0)


@triton.jit
def load_tiles(pointer, rows, columns, row_count, column_count, stride, TILE_COUNT: tl.constexpr):
    """Load the same columns, as float32, from each of `TILE_COUNT` matrices that are concatenated by columns."""
    tiles = ()
    for index in tl.static_range(TILE_COUNT):
        tiles += (
            load_tile(pointer + index * column_count, rows, columns, row_count, column_count, stride).to(tl.float32),
        )
    return tiles


@triton.jit
def load_row(pointer, row, columns, column_count):
    """Load `columns` of one row as a float32 tile of shape `(1, len(columns))`."""
    values = tl.load(pointer + tl.cast(row, tl.int64) * column_count + columns, mask=columns < column_count, other=0.0)
    return values.to(tl.float32)[None, :]


@triton.jit
def store_tile(pointer, tile, rows, columns, row_count, column_count, stride):
    mask = create_mask(rows, columns, row_count, column_count)
    tl.store(pointer + rows[:, None] * stride + columns[None, :], tile.to(pointer.dtype.element_ty), mask=mask)


@triton.jit
def create_zero_tiles(TILE_COUNT: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    tiles = ()
    for _ in tl.static_range(TILE_COUNT):
        tiles += (tl.zeros((ROWS, COLUMNS), tl.float32),)
    return tiles


@triton.jit
def load_gate(gate_ptr, rows, columns, row_count, column_count):
    """Return a tuple with the gate's tile, or with the number 1 if there is no gate."""
    if gate_ptr is None:
        gate = (tl.full((), 1.0, tl.float32),)
    else:
        gate = load_tiles(gate_ptr, rows, columns, row_count, column_count, column_count, 1)
    return gate
