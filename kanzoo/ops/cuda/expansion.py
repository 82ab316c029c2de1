"""The `expand` primitive on CUDA: one kernel writes the features for cuBLAS or cuDNN, and one reads their gradient."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from kanzoo.ops.basis_keys import get_basis
from kanzoo.ops.codegen.emit_triton import emit_device_function
from kanzoo.ops.cuda import fp8, fused
from kanzoo.ops.cuda.splines import SplineExpansion, should_use_windows
from kanzoo.ops.cuda.tiles import (
    choose_tile,
    count_tiles,
    launch_kernel,
    list_indices,
    load_tiles,
    locate_program,
    store_tile,
)
from kanzoo.ops.expansion import Expansion
from kanzoo.ops.precision import QuantizedMatrix, to_buffers
from kanzoo.ops.programs import Programs, trace_expansion

_TILE_NUMEL = 1024


def create_kernels(formula_key: str, dtype: torch.dtype, max_feature_count: int) -> Expansion:
    basis = get_basis(formula_key)
    if should_use_windows(basis):
        return SplineExpansion(basis)
    return FormulaExpansion(trace_expansion(basis, dtype, max_feature_count))


class FormulaExpansion(fp8.MatrixQuantizer):
    def __init__(self, programs: Programs) -> None:
        self.feature_count = programs.output_count
        self.values, self.gradients = map(emit_device_function, programs)
        self._fused_product = fused.FusedProduct(self.values, self.gradients, self.feature_count)

    def forward(self, x: Tensor, knots: Tensor | None, dtype: torch.dtype, is_temporary: bool = False) -> Tensor:
        features = x.new_empty(x.shape[0], self.feature_count * x.shape[1], dtype=dtype)
        tile = choose_tile(x.shape[1], _TILE_NUMEL)
        arguments = *to_buffers(x), features, *x.shape, self.values, self.feature_count, *tile
        launch_kernel(_expand_forward_kernel, count_tiles(x.shape, *tile), *arguments)
        return features

    def backward(self, features_grad: Tensor, x: Tensor, knots: Tensor | None) -> Tensor:
        x_grad, tile = x.new_empty(x.shape), choose_tile(x.shape[1], _TILE_NUMEL)
        arguments = *to_buffers(x, features_grad), x_grad, *x.shape, self.gradients, self.feature_count, *tile
        launch_kernel(_expand_backward_kernel, count_tiles(x.shape, *tile), *arguments)
        return x_grad

    def select_product(self, x: Tensor, weight: Tensor) -> fused.FusedProduct | None:
        return self._fused_product if fused.should_fuse(self.feature_count, weight) else None

    def quantize_features(self, x: Tensor, dtype: torch.dtype, row_major: bool, transposed: bool) -> QuantizedMatrix:
        """Return the features of `x` in the FP8 `dtype`, without writing them to memory in another dtype."""
        return fp8.quantize_features(x, self.values, self.feature_count, dtype, row_major, transposed)


@triton.jit(do_not_specialize=["row_count"])
def _expand_forward_kernel(
    x_ptr, features_ptr, row_count, column_count,
    VALUES: tl.constexpr, FEATURE_COUNT: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK_COLUMNS: tl.constexpr,
):  # fmt: skip
    block, columns = locate_program(column_count, BLOCK_COLUMNS)
    rows, stride = list_indices(block, BLOCK_ROWS), FEATURE_COUNT * column_count
    features = VALUES(load_tiles(x_ptr, rows, columns, row_count, column_count, column_count, 1))
    for k in tl.static_range(FEATURE_COUNT):
        store_tile(features_ptr + k * column_count, features[k], rows, columns, row_count, column_count, stride)


@triton.jit(do_not_specialize=["row_count"])
def _expand_backward_kernel(
    x_ptr, features_grad_ptr, x_grad_ptr, row_count, column_count,
    GRADIENTS: tl.constexpr, FEATURE_COUNT: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK_COLUMNS: tl.constexpr,
):  # fmt: skip
    block, columns = locate_program(column_count, BLOCK_COLUMNS)
    rows, stride = list_indices(block, BLOCK_ROWS), FEATURE_COUNT * column_count
    x = load_tiles(x_ptr, rows, columns, row_count, column_count, column_count, 1)
    grads = load_tiles(features_grad_ptr, rows, columns, row_count, column_count, stride, FEATURE_COUNT)
    store_tile(x_grad_ptr, GRADIENTS(x + grads)[0], rows, columns, row_count, column_count, column_count)
