"""Kernels for splines on knots or on a fine grid, which evaluate only each element's window.

See `SplinePrograms` for the programs. `knots_ptr` is `None` on a uniform grid. Otherwise it is
`(size + 3 * degree + 1, columns)`: the knots, with each end repeated `degree` times.
"""

from collections.abc import Sequence
from typing import Any, TypeGuard

import torch
import triton
import triton.language as tl
from torch import Tensor

from kanzoo.bases import Basis
from kanzoo.bases.bspline import BSpline
from kanzoo.ops.codegen.emit_triton import emit_device_function
from kanzoo.ops.cuda.fp8 import MatrixQuantizer
from kanzoo.ops.cuda.tiles import (
    choose_tile,
    count_blocks,
    count_tiles,
    create_mask,
    launch_kernel,
    list_indices,
    load_gate,
    load_row,
    load_tiles,
    locate_program,
    store_tile,
)
from kanzoo.ops.precision import to_buffers
from kanzoo.ops.programs import trace_spline
from kanzoo.ops.reference import Gradients
from kanzoo.ops.splines import get_uniform_grid, is_builtin_spline, pad_knots

# Up to these limits, evaluating every function in registers is faster than a window's scattered memory accesses.
MAX_FORMULA_SIZE, MAX_FORMULA_DEGREE = 16, 5
_TILE_NUMEL = 512
# The channelwise backward kernel has about this many programs, each with one thread for each of its columns.
_BACKWARD_PROGRAM_COUNT, _BACKWARD_COLUMNS = 4096, 64


def should_use_windows(basis: Basis | None) -> TypeGuard[BSpline]:
    if not is_builtin_spline(basis):
        return False
    return basis.get_initial_knots() is not None or basis.size > MAX_FORMULA_SIZE or basis.degree > MAX_FORMULA_DEGREE


class _SplineKernels:
    def __init__(self, basis: BSpline) -> None:
        self.degree, self.feature_count = basis.degree, basis.basis_feature_count
        self.programs = trace_spline(basis.degree, basis.base, basis.get_initial_knots() is not None, torch.float32)
        size, low, inverse_spacing = get_uniform_grid(basis)
        self._grid = size, float(low), inverse_spacing

    def prepare_inputs(self, x: Tensor, knots: Tensor | None) -> tuple[Any, ...]:
        """Return the first arguments of every kernel."""
        knots = None if knots is None else pad_knots(knots, self.degree).T
        return *to_buffers(x, knots), *x.shape, *self._grid, self.degree


class SplineExpansion(_SplineKernels, MatrixQuantizer):
    def __init__(self, basis: BSpline) -> None:
        super().__init__(basis)
        self._base_count = len(self.programs.base.outputs)
        programs = self.programs.base, self.programs.first_index, *self.programs.expansion
        self._base, self._first_index, self._values, self._gradients = map(emit_device_function, programs)

    def forward(self, x: Tensor, knots: Tensor | None, dtype: torch.dtype, is_temporary: bool = False) -> Tensor:
        features = x.new_empty(x.shape[0], self.feature_count * x.shape[1], dtype=dtype)
        tile = choose_tile(x.shape[1], 2 * _TILE_NUMEL)
        arguments = features, self._base_count, self._base, self._first_index, self._values, *tile
        launch_kernel(_expand_forward_kernel, count_tiles(x.shape, *tile), *self.prepare_inputs(x, knots), *arguments)
        return features

    def backward(self, features_grad: Tensor, x: Tensor, knots: Tensor | None) -> Tensor:
        x_grad, tile = x.new_empty(x.shape), choose_tile(x.shape[1], _TILE_NUMEL)
        arguments = *to_buffers(features_grad), x_grad, self._base_count, self._first_index, self._gradients, *tile
        launch_kernel(_expand_backward_kernel, count_tiles(x.shape, *tile), *self.prepare_inputs(x, knots), *arguments)
        return x_grad

    def select_product(self, x: Tensor, weight: Tensor) -> None:
        return None


class SplineChannelwise(_SplineKernels):
    """Channelwise spline functions. `basis` must have a base activation, which `KANActivation` guarantees."""

    def __init__(self, basis: BSpline) -> None:
        super().__init__(basis)
        programs = self.programs.first_index, *self.programs.channelwise
        self._first_index, self._values, self._gradients = map(emit_device_function, programs)

    def forward(self, x: Tensor, gate: Tensor | None, coefficients: Tensor, knots: Tensor | None) -> Tensor:
        y, tile = x.new_empty(x.shape), choose_tile(x.shape[1], _TILE_NUMEL)
        arguments = *to_buffers(gate, coefficients), y, self._first_index, self._values, *tile
        launch_kernel(
            _channelwise_forward_kernel, count_tiles(x.shape, *tile), *self.prepare_inputs(x, knots), *arguments
        )
        return y

    def backward(
        self,
        grad: Tensor,
        needs_input_grad: Sequence[bool],
        x: Tensor,
        gate: Tensor | None,
        coefficients: Tensor,
        knots: Tensor | None,
    ) -> Gradients:
        x_grad, gate_grad = x.new_empty(x.shape), None if gate is None else gate.new_empty(gate.shape)
        column_blocks = count_blocks(x.shape[1], _BACKWARD_COLUMNS)
        # A chunk has at least as many rows as its partial sums have, so those take no more memory than `x` does.
        chunk_rows = max(self.feature_count, count_blocks(x.shape[0] * column_blocks, _BACKWARD_PROGRAM_COUNT))
        partials = x.new_zeros(count_blocks(x.shape[0], chunk_rows), *coefficients.shape, dtype=torch.float32)
        launch_kernel(
            _channelwise_backward_kernel,
            len(partials) * column_blocks,
            *self.prepare_inputs(x, knots),
            *(*to_buffers(gate, coefficients, grad), x_grad, gate_grad, partials, chunk_rows),
            *(self._first_index, self._gradients, _BACKWARD_COLUMNS),
            num_warps=_BACKWARD_COLUMNS // 64,
        )
        return x_grad, gate_grad, partials.sum(0), None


@triton.jit
def _load_inputs(
    x_ptr, knots_ptr, rows, columns, row_count, column_count, size, low, inverse_spacing, DEGREE: tl.constexpr
):
    """Return the inputs with which every spline program starts."""
    x = load_tiles(x_ptr, rows, columns, row_count, column_count, column_count, 1)[0]
    inputs = (x, tl.cast(size, tl.float32))
    if knots_ptr is None:
        inputs += (tl.cast(low, tl.float32), tl.cast(inverse_spacing, tl.float32))
    else:
        knot_rank = tl.zeros(x.shape, tl.int32)
        for index in range(DEGREE, size + 2 * DEGREE + 1):
            knot_rank += (load_row(knots_ptr, index, columns, column_count) <= x).to(tl.int32)
        inputs += (knot_rank.to(tl.float32),)
        for k in tl.static_range(2 * DEGREE):
            offsets = (knot_rank + k) * column_count + columns[None, :]
            inputs += (tl.load(knots_ptr + offsets, mask=(columns < column_count)[None, :], other=0.0).to(tl.float32),)
    return inputs


@triton.jit
def _load_window(coefficients_ptr, first_index, columns, column_count, size, DEGREE: tl.constexpr):
    """Return the coefficients of the base activation and of each element's window, with zeros outside the basis."""
    tiles = (load_row(coefficients_ptr, 0, columns, column_count),)
    for k in tl.static_range(DEGREE + 1):
        offsets, mask = _locate_coefficient(first_index + k, columns, column_count, size)
        tiles += (tl.load(coefficients_ptr + offsets, mask=mask, other=0.0).to(tl.float32),)
    return tiles


@triton.jit
def _locate_coefficient(index, columns, column_count, size):
    mask = (index >= 0) & (index < size) & (columns < column_count)[None, :]
    return (index + 1) * column_count + columns[None, :], mask


@triton.jit(do_not_specialize=["row_count", "size"])
def _expand_forward_kernel(
    x_ptr, knots_ptr, row_count, column_count, size, low, inverse_spacing, DEGREE: tl.constexpr, features_ptr,
    BASE_COUNT: tl.constexpr, BASE: tl.constexpr, FIRST_INDEX: tl.constexpr, VALUES: tl.constexpr,
    BLOCK_ROWS: tl.constexpr, BLOCK_COLUMNS: tl.constexpr,
):  # fmt: skip
    block, columns = locate_program(column_count, BLOCK_COLUMNS)
    rows, stride = list_indices(block, BLOCK_ROWS), (BASE_COUNT + size) * column_count
    inputs = _load_inputs(x_ptr, knots_ptr, rows, columns, row_count, column_count, size, low, inverse_spacing, DEGREE)
    if BASE_COUNT:
        store_tile(features_ptr, BASE(inputs)[0], rows, columns, row_count, column_count, stride)
    first_index, values = FIRST_INDEX(inputs)[0].to(tl.int32), VALUES(inputs)
    for index in range(size):
        feature = tl.zeros((BLOCK_ROWS, BLOCK_COLUMNS), tl.float32)
        for k in tl.static_range(DEGREE + 1):
            feature = tl.where(first_index == index - k, values[k], feature)
        store_tile(
            features_ptr + (BASE_COUNT + index) * column_count, feature, rows, columns, row_count, column_count, stride
        )


@triton.jit(do_not_specialize=["row_count", "size"])
def _expand_backward_kernel(
    x_ptr, knots_ptr, row_count, column_count, size, low, inverse_spacing, DEGREE: tl.constexpr,
    features_grad_ptr, x_grad_ptr, BASE_COUNT: tl.constexpr, FIRST_INDEX: tl.constexpr, GRADIENTS: tl.constexpr,
    BLOCK_ROWS: tl.constexpr, BLOCK_COLUMNS: tl.constexpr,
):  # fmt: skip
    block, columns = locate_program(column_count, BLOCK_COLUMNS)
    rows, stride = list_indices(block, BLOCK_ROWS), (BASE_COUNT + size) * column_count
    inputs = _load_inputs(x_ptr, knots_ptr, rows, columns, row_count, column_count, size, low, inverse_spacing, DEGREE)
    first_index, tile_mask = FIRST_INDEX(inputs)[0].to(tl.int32), create_mask(rows, columns, row_count, column_count)
    if BASE_COUNT:
        inputs += load_tiles(features_grad_ptr, rows, columns, row_count, column_count, stride, 1)
    for k in tl.static_range(DEGREE + 1):
        offsets = rows[:, None] * stride + (BASE_COUNT + first_index + k) * column_count + columns[None, :]
        mask = tile_mask & (first_index + k >= 0) & (first_index + k < size)
        inputs += (tl.load(features_grad_ptr + offsets, mask=mask, other=0.0).to(tl.float32),)
    store_tile(x_grad_ptr, GRADIENTS(inputs)[0], rows, columns, row_count, column_count, column_count)


@triton.jit(do_not_specialize=["row_count", "size"])
def _channelwise_forward_kernel(
    x_ptr, knots_ptr, row_count, column_count, size, low, inverse_spacing, DEGREE: tl.constexpr,
    gate_ptr, coefficients_ptr, y_ptr, FIRST_INDEX: tl.constexpr, VALUES: tl.constexpr,
    BLOCK_ROWS: tl.constexpr, BLOCK_COLUMNS: tl.constexpr,
):  # fmt: skip
    block, columns = locate_program(column_count, BLOCK_COLUMNS)
    rows = list_indices(block, BLOCK_ROWS)
    inputs = _load_inputs(x_ptr, knots_ptr, rows, columns, row_count, column_count, size, low, inverse_spacing, DEGREE)
    window = _load_window(coefficients_ptr, FIRST_INDEX(inputs)[0].to(tl.int32), columns, column_count, size, DEGREE)
    y = VALUES(inputs + load_gate(gate_ptr, rows, columns, row_count, column_count) + window)[0]
    store_tile(y_ptr, y, rows, columns, row_count, column_count, column_count)


@triton.jit(do_not_specialize=["row_count", "size", "chunk_rows"])
def _channelwise_backward_kernel(
    x_ptr, knots_ptr, row_count, column_count, size, low, inverse_spacing, DEGREE: tl.constexpr,
    gate_ptr, coefficients_ptr, grad_ptr, x_grad_ptr, gate_grad_ptr, partials_ptr, chunk_rows,
    FIRST_INDEX: tl.constexpr, GRADIENTS: tl.constexpr, BLOCK_COLUMNS: tl.constexpr,
):  # fmt: skip
    """Only one thread adds to each partial sum, row by row, so the order of the atomic additions is fixed."""
    chunk, columns = locate_program(column_count, BLOCK_COLUMNS)
    partials_ptr += chunk.to(tl.int64) * (size + 1) * column_count
    base_total = tl.zeros((1, BLOCK_COLUMNS), tl.float32)
    for step in range(tl.minimum(chunk_rows, row_count - chunk * chunk_rows)):
        rows = list_indices(chunk * chunk_rows + step, 1)
        inputs = _load_inputs(
            x_ptr, knots_ptr, rows, columns, row_count, column_count, size, low, inverse_spacing, DEGREE
        )
        first_index = FIRST_INDEX(inputs)[0].to(tl.int32)
        window = _load_window(coefficients_ptr, first_index, columns, column_count, size, DEGREE)
        grad = load_tiles(grad_ptr, rows, columns, row_count, column_count, column_count, 1)
        grads = GRADIENTS(inputs + load_gate(gate_ptr, rows, columns, row_count, column_count) + window + grad)
        store_tile(x_grad_ptr, grads[0], rows, columns, row_count, column_count, column_count)
        if gate_ptr is not None:
            store_tile(gate_grad_ptr, grads[1], rows, columns, row_count, column_count, column_count)
        base_total += grads[2]
        for k in tl.static_range(DEGREE + 1):
            offsets, mask = _locate_coefficient(first_index + k, columns, column_count, size)
            tl.atomic_add(partials_ptr + offsets, grads[3 + k], mask=mask, sem="relaxed", scope="cta")
    tl.store(partials_ptr + columns[None, :], base_total, mask=(columns < column_count)[None, :])
