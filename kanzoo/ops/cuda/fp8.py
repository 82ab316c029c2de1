"""Kernels that write a matrix, or its basis features, directly in FP8, in the layouts that the products need."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from kanzoo.ops.cuda.tiles import (
    count_tiles,
    launch_kernel,
    list_indices,
    load_tiles,
    locate_program,
    store_tile,
)
from kanzoo.ops.precision import QuantizedMatrix, to_buffers

_AMAX_TILE, _QUANTIZE_TILE = (32, 128), (64, 64)


class MatrixQuantizer:
    """Adds the FP8 conversion kernels to an `Expansion`."""

    def quantize_matrix(self, matrix: Tensor, dtype: torch.dtype, row_major: bool, transposed: bool) -> QuantizedMatrix:
        return quantize_features(matrix, _identity, 1, dtype, row_major, transposed)


def quantize_features(
    x: Tensor, values: triton.JITFunction, feature_count: int, dtype: torch.dtype, row_major: bool, transposed: bool
) -> QuantizedMatrix:
    """Return the features of `x` in the FP8 `dtype`. The device function `values` gives `feature_count` per input."""
    (x,) = to_buffers(x)
    row_count, column_count = x.shape
    amax, scale = x.new_zeros((), dtype=torch.float32), x.new_empty((), dtype=torch.float32)
    launch_kernel(
        _amax_kernel,
        count_tiles(x.shape, *_AMAX_TILE),
        x,
        amax,
        *x.shape,
        values,
        feature_count,
        *_AMAX_TILE,
        num_warps=8,
    )
    matrix = x.new_empty(row_count, feature_count * column_count, dtype=dtype) if row_major else None
    matrix_t = x.new_empty(feature_count * column_count, row_count, dtype=dtype) if transposed else None
    launch_kernel(
        _quantize_kernel,
        count_tiles(x.shape, *_QUANTIZE_TILE),
        *(x, amax, scale, matrix, matrix_t, *x.shape),
        *(torch.finfo(dtype).max, values, feature_count, *_QUANTIZE_TILE),
        num_warps=8,
    )
    return matrix, matrix_t, scale


@triton.jit
def _identity(tiles):
    return tiles


@triton.jit(do_not_specialize=["row_count"])
def _amax_kernel(
    x_ptr, amax_ptr, row_count, column_count,
    VALUES: tl.constexpr, FEATURE_COUNT: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK_COLUMNS: tl.constexpr,
):  # fmt: skip
    block, columns = locate_program(column_count, BLOCK_COLUMNS)
    rows, amax = list_indices(block, BLOCK_ROWS), tl.zeros((BLOCK_ROWS, BLOCK_COLUMNS), tl.float32)
    features = VALUES(load_tiles(x_ptr, rows, columns, row_count, column_count, column_count, 1))
    for k in tl.static_range(FEATURE_COUNT):
        amax = tl.maximum(amax, tl.abs(features[k]))
    tl.atomic_max(amax_ptr, tl.max(tl.where(amax < float("inf"), amax, 0.0)), sem="relaxed")


@triton.jit
def _quantize_kernel(
    x_ptr, amax_ptr, scale_ptr, matrix_ptr, transposed_ptr, row_count, column_count, LIMIT: tl.constexpr,
    VALUES: tl.constexpr, FEATURE_COUNT: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK_COLUMNS: tl.constexpr,
):  # fmt: skip
    """The conversion to FP8 saturates, so the values need no clamp."""
    block, columns = locate_program(column_count, BLOCK_COLUMNS)
    rows, scale = list_indices(block, BLOCK_ROWS), tl.maximum(tl.load(amax_ptr), 1e-12) / LIMIT
    tl.store(scale_ptr, scale, mask=tl.program_id(0) == 0)
    features = VALUES(load_tiles(x_ptr, rows, columns, row_count, column_count, column_count, 1))
    for k in tl.static_range(FEATURE_COUNT):
        tile = features[k] * (1.0 / scale)
        if matrix_ptr is not None:
            store_tile(
                matrix_ptr + k * column_count,
                tile,
                rows,
                columns,
                row_count,
                column_count,
                FEATURE_COUNT * column_count,
            )
        if transposed_ptr is not None:
            feature_ptr = transposed_ptr + tl.cast(k * column_count, tl.int64) * row_count
            tile = tile.to(transposed_ptr.dtype.element_ty)
            store_tile(feature_ptr, tl.trans(tile), columns, rows, column_count, row_count, row_count)
