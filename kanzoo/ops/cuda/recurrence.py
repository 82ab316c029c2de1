"""Kernels that run a gated cell over an entire sequence: one launch for forward and one for backward.

A program runs all steps for a few rows of the batch, so programs need no synchronization. Within a step it
alternates a product and the gates, which pass their results through scratch memory behind a barrier.
"""

from functools import cache

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from kanzoo.ops.codegen.emit_triton import emit_device_function
from kanzoo.ops.cuda import expansion
from kanzoo.ops.cuda.tiles import (
    count_blocks,
    launch_kernel,
    list_indices,
    load_row,
    load_tiles,
    store_tile,
)
from kanzoo.ops.precision import to_buffers
from kanzoo.ops.programs import trace_elementwise
from kanzoo.ops.updates import Update

# Each program reads the entire weight at every step, so the weight must stay in the GPU's cache.
MAX_WEIGHT_NUMEL = 1 << 21
_BLOCK_ROWS, _BLOCK_COLUMNS = 16, 32
_BLOCK_DEPTH, _BLOCK_OUTPUTS = 64, 128


class RecurrenceKernels:
    """`forward` and `backward` give the results of the loops in `kanzoo.ops.recurrence`."""

    def __init__(self, features: expansion.FormulaExpansion) -> None:
        self.features = features

    def supports_weight(self, weight: Tensor) -> bool:
        return weight.numel() <= MAX_WEIGHT_NUMEL and weight.dtype != torch.float64

    def forward(
        self, update: Update, projected: Tensor, state: Tensor, weight: Tensor, bias: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        step_count, batch_size = projected.shape[:2]
        hidden_size = state.shape[1] // update.state_count
        states, from_state = state.new_empty(step_count + 1, *state.shape), weight.new_empty(projected.shape)
        states[0] = state
        left, right, product = _create_scratch(batch_size, weight.T)
        left[:batch_size, : weight.shape[1]] = self.features.forward(state[:, :hidden_size], None, weight.dtype)
        launch_kernel(
            _forward_kernel,
            count_blocks(batch_size, _BLOCK_ROWS),
            *(*to_buffers(projected, bias), states, from_state),
            *(left, right, product, step_count, batch_size, hidden_size, _emit_update(update)[0], self.features.values),
            **self._get_sizes(update, right),
        )
        return states, from_state

    def backward(
        self, update: Update, grad: Tensor, projected: Tensor, from_state: Tensor, states: Tensor, weight: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        step_count, batch_size = projected.shape[:2]
        hidden_size = states.shape[2] // update.state_count
        projected_grad, from_state_grad = projected.new_empty(projected.shape), torch.empty_like(from_state)
        # Each state's gradient, without the term that is backpropagated through its features.
        states_grad = grad.new_empty(grad.shape, dtype=torch.float32)
        states_grad[-1] = grad[-1]
        left, right, product = _create_scratch(batch_size, weight)
        launch_kernel(
            _backward_kernel,
            count_blocks(batch_size, _BLOCK_ROWS),
            *to_buffers(grad, projected, from_state, states),
            *(projected_grad, from_state_grad, states_grad, left, right, product, step_count, batch_size, hidden_size),
            *(_emit_update(update)[1], self.features.gradients),
            **self._get_sizes(update, right),
        )
        features_grad = product[:batch_size, : weight.shape[1]]
        states_grad[0, :, :hidden_size] += self.features.backward(features_grad, states[0, :, :hidden_size], None)
        return projected_grad, from_state_grad, states_grad[0].clone()

    def _get_sizes(self, update: Update, right: Tensor) -> dict[str, int]:
        return {
            "GATE_COUNT": update.gate_count,
            "STATE_COUNT": update.state_count,
            "FEATURE_COUNT": self.features.feature_count,
            "DEPTH": right.shape[0],
            "OUTPUTS": right.shape[1],
            "BLOCK_DEPTH": _BLOCK_DEPTH,
            "BLOCK_OUTPUTS": _BLOCK_OUTPUTS,
            "BLOCK_ROWS": _BLOCK_ROWS,
            "BLOCK_COLUMNS": _BLOCK_COLUMNS,
            "num_warps": 8,
        }


def create_kernels(formula_key: str, dtype: torch.dtype, max_feature_count: int) -> RecurrenceKernels | None:
    features = expansion.create_kernels(formula_key, dtype, max_feature_count)
    return RecurrenceKernels(features) if isinstance(features, expansion.FormulaExpansion) else None


@cache
def _emit_update(update: Update) -> list[triton.JITFunction]:
    """Return the device functions of the update's values and gradients."""
    gate_count, state_count = update.gate_count, update.state_count

    def apply_update(*tiles: Tensor) -> tuple[Tensor, ...]:
        return update.function(tiles[:gate_count], tiles[gate_count : 2 * gate_count], tiles[2 * gate_count :])

    programs = trace_elementwise(apply_update, 2 * gate_count + state_count, state_count, torch.float32)
    return [emit_device_function(program) for program in programs]


def _create_scratch(batch_size: int, matrix: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return the two operands of a product with `matrix`, and its result, padded with zeros to full tiles."""
    right = F.pad(matrix, (0, -matrix.shape[1] % _BLOCK_OUTPUTS, 0, -matrix.shape[0] % _BLOCK_DEPTH)).contiguous()
    row_count = batch_size + -batch_size % _BLOCK_ROWS
    return (
        right.new_zeros(row_count, len(right)),
        right,
        right.new_zeros(row_count, right.shape[1], dtype=torch.float32),
    )


@triton.jit
def _multiply_scratch(
    left_ptr, right_ptr, product_ptr, rows,
    DEPTH: tl.constexpr, OUTPUTS: tl.constexpr, BLOCK_DEPTH: tl.constexpr, BLOCK_OUTPUTS: tl.constexpr,
):  # fmt: skip
    tl.debug_barrier()
    for first_output in range(0, OUTPUTS, BLOCK_OUTPUTS):
        outputs = first_output + tl.arange(0, BLOCK_OUTPUTS)
        total = tl.zeros((rows.shape[0], BLOCK_OUTPUTS), tl.float32)
        for start in range(0, DEPTH, BLOCK_DEPTH):
            inner = start + tl.arange(0, BLOCK_DEPTH)
            left = tl.load(left_ptr + rows[:, None] * DEPTH + inner[None, :])
            right = tl.load(right_ptr + inner[:, None] * OUTPUTS + outputs[None, :])
            # Three TF32 products have float32's precision. 16-bit operands ignore this option.
            total = tl.dot(left, right, total, input_precision="tf32x3")
        tl.store(product_ptr + rows[:, None] * OUTPUTS + outputs[None, :], total)
    tl.debug_barrier()


@triton.jit(do_not_specialize=["step_count", "batch_size"])
def _forward_kernel(
    projected_ptr, bias_ptr, states_ptr, from_state_ptr, left_ptr, right_ptr, product_ptr,
    step_count, batch_size, hidden_size, UPDATE: tl.constexpr, FEATURES: tl.constexpr,
    GATE_COUNT: tl.constexpr, STATE_COUNT: tl.constexpr, FEATURE_COUNT: tl.constexpr,
    DEPTH: tl.constexpr, OUTPUTS: tl.constexpr, BLOCK_DEPTH: tl.constexpr, BLOCK_OUTPUTS: tl.constexpr,
    BLOCK_ROWS: tl.constexpr, BLOCK_COLUMNS: tl.constexpr,
):  # fmt: skip
    rows = list_indices(tl.program_id(0), BLOCK_ROWS)
    gate_stride, state_stride = GATE_COUNT * hidden_size, STATE_COUNT * hidden_size
    for step in range(step_count):
        _multiply_scratch(left_ptr, right_ptr, product_ptr, rows, DEPTH, OUTPUTS, BLOCK_DEPTH, BLOCK_OUTPUTS)
        first_row = step * batch_size.to(tl.int64)
        gates_offset, state_ptr = first_row * gate_stride, states_ptr + first_row * state_stride
        next_state_ptr = states_ptr + (first_row + batch_size) * state_stride
        for start in range(0, hidden_size, BLOCK_COLUMNS):
            columns = start + tl.arange(0, BLOCK_COLUMNS)
            tiles = load_tiles(
                projected_ptr + gates_offset, rows, columns, batch_size, hidden_size, gate_stride, GATE_COUNT
            )
            gates = load_tiles(product_ptr, rows, columns, batch_size, hidden_size, OUTPUTS, GATE_COUNT)
            for index in tl.static_range(GATE_COUNT):
                gate = gates[index]
                if bias_ptr is not None:
                    gate += load_row(bias_ptr, index, columns, hidden_size)
                gate_ptr = from_state_ptr + gates_offset + index * hidden_size
                store_tile(gate_ptr, gate, rows, columns, batch_size, hidden_size, gate_stride)
                tiles += (gate,)
            state = UPDATE(
                tiles + load_tiles(state_ptr, rows, columns, batch_size, hidden_size, state_stride, STATE_COUNT)
            )
            for index in tl.static_range(STATE_COUNT):
                component_ptr = next_state_ptr + index * hidden_size
                store_tile(component_ptr, state[index], rows, columns, batch_size, hidden_size, state_stride)
            # The features are those of the state as it is stored, which is what backward reads.
            features = FEATURES((state[0].to(states_ptr.dtype.element_ty).to(tl.float32),))
            for k in tl.static_range(FEATURE_COUNT):
                store_tile(left_ptr + k * hidden_size, features[k], rows, columns, batch_size, hidden_size, DEPTH)


@triton.jit(do_not_specialize=["step_count", "batch_size"])
def _backward_kernel(
    grad_ptr, projected_ptr, from_state_ptr, states_ptr, projected_grad_ptr, from_state_grad_ptr, states_grad_ptr,
    left_ptr, right_ptr, product_ptr, step_count, batch_size, hidden_size,
    UPDATE_GRADIENTS: tl.constexpr, FEATURE_GRADIENTS: tl.constexpr,
    GATE_COUNT: tl.constexpr, STATE_COUNT: tl.constexpr, FEATURE_COUNT: tl.constexpr,
    DEPTH: tl.constexpr, OUTPUTS: tl.constexpr, BLOCK_DEPTH: tl.constexpr, BLOCK_OUTPUTS: tl.constexpr,
    BLOCK_ROWS: tl.constexpr, BLOCK_COLUMNS: tl.constexpr,
):  # fmt: skip
    rows = list_indices(tl.program_id(0), BLOCK_ROWS)
    gate_stride, state_stride = GATE_COUNT * hidden_size, STATE_COUNT * hidden_size
    for steps_done in range(step_count):
        first_row = (step_count - 1 - steps_done) * batch_size.to(tl.int64)
        gates_offset, offset = first_row * gate_stride, first_row * state_stride
        next_offset = (first_row + batch_size) * state_stride
        for start in range(0, hidden_size, BLOCK_COLUMNS):
            columns = start + tl.arange(0, BLOCK_COLUMNS)
            hidden = load_tiles(states_ptr + next_offset, rows, columns, batch_size, hidden_size, state_stride, 1)
            features_grad = load_tiles(product_ptr, rows, columns, batch_size, hidden_size, OUTPUTS, FEATURE_COUNT)
            next_grad = load_tiles(
                states_grad_ptr + next_offset, rows, columns, batch_size, hidden_size, state_stride, STATE_COUNT
            )
            tiles = load_tiles(
                projected_ptr + gates_offset, rows, columns, batch_size, hidden_size, gate_stride, GATE_COUNT
            )
            tiles += load_tiles(
                from_state_ptr + gates_offset, rows, columns, batch_size, hidden_size, gate_stride, GATE_COUNT
            )
            tiles += load_tiles(states_ptr + offset, rows, columns, batch_size, hidden_size, state_stride, STATE_COUNT)
            tiles += (next_grad[0] + FEATURE_GRADIENTS(hidden + features_grad)[0],)
            for index in tl.static_range(1, STATE_COUNT):
                tiles += (next_grad[index],)
            grads = UPDATE_GRADIENTS(tiles)
            for index in tl.static_range(GATE_COUNT):
                gate_offset, gate_grad = gates_offset + index * hidden_size, grads[GATE_COUNT + index]
                store_tile(
                    projected_grad_ptr + gate_offset, grads[index], rows, columns, batch_size, hidden_size, gate_stride
                )
                store_tile(
                    from_state_grad_ptr + gate_offset, gate_grad, rows, columns, batch_size, hidden_size, gate_stride
                )
                store_tile(left_ptr + index * hidden_size, gate_grad, rows, columns, batch_size, hidden_size, DEPTH)
            output_grad = load_tiles(
                grad_ptr + offset, rows, columns, batch_size, hidden_size, state_stride, STATE_COUNT
            )
            for index in tl.static_range(STATE_COUNT):
                state_grad = output_grad[index] + grads[2 * GATE_COUNT + index]
                component_grad_ptr = states_grad_ptr + offset + index * hidden_size
                store_tile(component_grad_ptr, state_grad, rows, columns, batch_size, hidden_size, state_stride)
        _multiply_scratch(left_ptr, right_ptr, product_ptr, rows, DEPTH, OUTPUTS, BLOCK_DEPTH, BLOCK_OUTPUTS)
