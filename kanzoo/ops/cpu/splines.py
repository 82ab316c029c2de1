"""Launches the loops of the built-in splines."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from kanzoo.bases.bspline import BSpline
from kanzoo.ops.codegen.program import Program
from kanzoo.ops.cpu.launch import LANES, Loop, split_into_chunks
from kanzoo.ops.precision import to_buffer, to_buffers
from kanzoo.ops.programs import trace_spline
from kanzoo.ops.reference import Gradients
from kanzoo.ops.scratch import allocate_matrix
from kanzoo.ops.splines import get_uniform_grid, pad_knots

# The sparse product is faster than a dense one from this many features for each term of an edge. A narrow layer
# needs fewer, because its dense product is memory-bound.
MIN_SPARSE_RATIO, MIN_NARROW_SPARSE_RATIO = 3, 1.75
_MAX_NARROW_OUTPUTS = 64
# With fewer rows, transposing the weight takes more time than the sparse product saves.
MIN_SPARSE_ROWS = 128


class _SplineKernels:
    def __init__(self, basis: BSpline, dtype: torch.dtype) -> None:
        has_knots = basis.get_initial_knots() is not None
        self.degree, self.feature_count, self.dtype = basis.degree, basis.basis_feature_count, dtype
        self.programs = trace_spline(basis.degree, basis.base, has_knots, dtype)
        self._grid = torch.tensor(get_uniform_grid(basis), dtype=dtype, device="cpu")

    def create_loop(self, name: str, *constants: Program | int) -> Loop:
        return Loop(name, 2 * self.degree, *constants)

    def prepare_inputs(self, x: Tensor, knots: Tensor | None) -> tuple[Tensor, Tensor, Tensor | None]:
        """Return the first three arguments of every loop."""
        knots = None if knots is None else to_buffer(pad_knots(knots, self.degree).T, self.dtype)
        return to_buffer(x, self.dtype), self._grid, knots


class SplineExpansion(_SplineKernels):
    def __init__(self, basis: BSpline, dtype: torch.dtype) -> None:
        super().__init__(basis, dtype)
        base, first_index, expansion = self.programs.base, self.programs.first_index, self.programs.expansion
        self._forward = self.create_loop("spline_loops.expand_forward", base, first_index, expansion.values)
        self._backward = self.create_loop(
            "spline_loops.expand_backward", len(base.outputs), basis.degree + 1, first_index, expansion.gradients
        )
        self._sparse_product = SparseProduct(basis, dtype)

    def forward(self, x: Tensor, knots: Tensor | None, dtype: torch.dtype, is_temporary: bool = False) -> Tensor:
        row_count, column_count = x.shape
        row_stride = self.feature_count * column_count
        features = allocate_matrix(x, row_stride, self.dtype, is_temporary)
        self._forward.launch(
            row_count, column_count, *self.prepare_inputs(x, knots), features, column_count, row_stride
        )
        return features.to(dtype)

    def backward(self, features_grad: Tensor, x: Tensor, knots: Tensor | None) -> Tensor:
        row_count, column_count = x.shape
        x_grad = x.new_empty(x.shape, dtype=self.dtype)
        buffers = *self.prepare_inputs(x, knots), to_buffer(features_grad, self.dtype), x_grad
        self._backward.launch(row_count, column_count, *buffers, column_count, self.feature_count * column_count)
        return x_grad

    def select_product(self, x: Tensor, weight: Tensor) -> "SparseProduct | None":
        output_count = weight.shape[0]
        if x.shape[0] < max(MIN_SPARSE_ROWS, output_count // 2) or weight.dtype != self.dtype:
            return None
        min_ratio = MIN_NARROW_SPARSE_RATIO if output_count <= _MAX_NARROW_OUTPUTS else MIN_SPARSE_RATIO
        term_count = len(self.programs.term_values.outputs)
        return self._sparse_product if self.feature_count >= min_ratio * term_count else None


class SparseProduct(_SplineKernels):
    """A linear layer in which each element reads only its window's weights, so the time hardly grows with the grid."""

    def __init__(self, basis: BSpline, dtype: torch.dtype) -> None:
        super().__init__(basis, dtype)
        terms = self.programs.term_indices, self.programs.term_values
        self._forward = self.create_loop("sparse_loops.sparse_forward", *terms)
        self._backward = self.create_loop("sparse_loops.sparse_backward", *terms, self.programs.term_derivatives)
        self._transpose = Loop("sparse_loops.transpose_weight", LANES)

    def forward(self, x: Tensor, weight: Tensor, bias: Tensor | None, knots: Tensor | None) -> Tensor:
        row_count, column_count = x.shape
        table = self._create_table(weight)
        y = table.new_zeros(row_count, table.shape[2])
        buffers = *self.prepare_inputs(x, knots), table, y
        self._forward.launch(row_count, column_count, *buffers, column_count, *table.shape[1:])
        y = y[:, : weight.shape[0]].contiguous()
        return y if bias is None else y.add_(bias)

    def backward(
        self, grad: Tensor, needs_input_grad: Sequence[bool], x: Tensor, weight: Tensor, knots: Tensor | None
    ) -> Gradients:
        table = self._create_table(weight)
        x_grad = table.new_empty(x.shape) if needs_input_grad[0] else None
        table_grad = torch.zeros_like(table) if needs_input_grad[1] else None
        grad = to_buffer(_pad_to_lanes(grad, 1), self.dtype)
        buffers = *self.prepare_inputs(x, knots), table, grad, x_grad, table_grad
        self._backward.launch(len(table) // LANES, LANES * x.shape[0], *buffers, *x.shape, *table.shape[1:])
        if table_grad is None:
            return x_grad, None
        weight_grad = table.new_empty(table.shape[2], weight.shape[1])
        self._copy_weight(weight_grad, table_grad, to_table=False)
        return x_grad, weight_grad[: weight.shape[0]]

    def _create_table(self, weight: Tensor) -> Tensor:
        weight, column_count = to_buffer(_pad_to_lanes(weight, 0)), weight.shape[1] // self.feature_count
        table = weight.new_empty(column_count + -column_count % LANES, self.feature_count, weight.shape[0])
        self._copy_weight(weight, table, to_table=True)
        return table

    def _copy_weight(self, weight: Tensor, table: Tensor, to_table: bool) -> None:
        sizes = weight.shape[1] // self.feature_count, *table.shape[1:]
        self._transpose.launch(weight.shape[0] // LANES, weight.shape[1], weight, table, *sizes, to_table)


def _pad_to_lanes(matrix: Tensor, dim: int) -> Tensor:
    padding = -matrix.shape[dim] % LANES
    return F.pad(matrix, (0, padding) if dim == 1 else (0, 0, 0, padding)) if padding else matrix


class SplineChannelwise(_SplineKernels):
    """Channelwise spline functions. `basis` must have a base activation, which `KANActivation` guarantees."""

    def __init__(self, basis: BSpline, dtype: torch.dtype) -> None:
        super().__init__(basis, dtype)
        self._window_size = basis.degree + 1
        values, gradients = self.programs.channelwise
        self._forward = self.create_loop(
            "spline_loops.channelwise_forward", self._window_size, self.programs.first_index, values
        )
        self._backward = self.create_loop(
            "spline_loops.channelwise_backward", self._window_size, self.programs.first_index, gradients
        )

    def forward(self, x: Tensor, gate: Tensor | None, coefficients: Tensor, knots: Tensor | None) -> Tensor:
        base, table = self._split_coefficients(coefficients)
        y = x.new_empty(x.shape, dtype=self.dtype)
        (gate,) = to_buffers(gate, dtype=self.dtype)
        self._forward.launch(*x.shape, *self.prepare_inputs(x, knots), gate, base, table, y, *table.shape)
        return y.to(x.dtype)

    def backward(
        self,
        grad: Tensor,
        needs_input_grad: Sequence[bool],
        x: Tensor,
        gate: Tensor | None,
        coefficients: Tensor,
        knots: Tensor | None,
    ) -> Gradients:
        base, table = self._split_coefficients(coefficients)
        chunk_count, chunk_rows = split_into_chunks(len(x))
        (gate,) = to_buffers(gate, dtype=self.dtype)
        x_grad, gate_grad = base.new_empty(x.shape), None if gate is None else torch.empty_like(gate)
        base_partials = base.new_zeros(chunk_count, len(base))
        table_partials = base.new_zeros(chunk_count, *table.shape)
        self._backward.launch(
            *(chunk_count, chunk_rows * len(base), *self.prepare_inputs(x, knots), gate, base, table),
            *(to_buffer(grad, self.dtype), x_grad, gate_grad, base_partials, table_partials),
            *(len(x), *table.shape, chunk_rows),
        )
        table_grad = table_partials.sum(0)[:, self._window_size : -self._window_size]
        return x_grad, gate_grad, torch.cat([base_partials.sum(0, keepdim=True), table_grad.T]), None

    def _split_coefficients(self, coefficients: Tensor) -> tuple[Tensor, Tensor]:
        """Return the loops' `base` and `table`."""
        table = F.pad(coefficients[1:].T, (self._window_size, self._window_size))
        return to_buffer(coefficients[0], self.dtype), to_buffer(table, self.dtype)
