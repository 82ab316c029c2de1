"""Runs a gated cell over an entire sequence, as one node of autograd's graph.

Only what depends on the previous step stays in the loops. The update's derivatives and the weight's gradient are
computed for many steps at once. Tensors are `(steps, batch, ...)`, and a state's components (`h`, and an LSTM's `c`)
are concatenated on the last axis.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from kanzoo.bases import Basis
from kanzoo.ops import backend
from kanzoo.ops.basis_keys import get_basis_key
from kanzoo.ops.dispatch import run_backward
from kanzoo.ops.expansion import Expansion
from kanzoo.ops.linear import Linear
from kanzoo.ops.operation import get_slice_numel
from kanzoo.ops.precision import disable_autocast, to_compute_dtype
from kanzoo.ops.reference import Gradients, compute_gradients
from kanzoo.ops.updates import Update


@dataclass(frozen=True, kw_only=True)
class _IdentityBasis(Basis):
    base: str | None = "identity"

    @property
    def size(self) -> int:
        return 0

    def functions(self, x: Tensor) -> list[Tensor]:
        return []


# With this basis, whose only feature is the input, the linear operation is `nn.Linear`.
IDENTITY_KEY = get_basis_key(_IdentityBasis())


def scan(update: Update, basis_key: str, projected: Tensor, state: Tensor, *parameters: Tensor | None) -> Tensor:
    """Return the initial state, then the state after each step.

    `parameters` are the recurrent projection's weight, bias and knots.
    """
    state = state.to(torch.promote_types(projected.dtype, state.dtype))
    return _ScanFunction.apply(update, Linear(basis_key), projected, state, *parameters)


class _ScanFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, update: Update, linear: Linear, projected: Tensor, state: Tensor, *parameters: Any) -> Tensor:
        weight, bias, _ = parameters
        linear.check_parameters(state.chunk(update.state_count, -1)[0], *parameters)
        states, from_state = _call_kernels_or_loop(
            lambda kernels: kernels.forward(update, projected, state, weight, bias),
            lambda expansion: _run_forward_steps(
                update, partial(linear.forward, expansion), projected, state, parameters
            ),
            linear,
            weight,
            (state, projected, *parameters),
        )
        ctx.update, ctx.linear = update, linear
        ctx.save_for_backward(states, from_state, projected, state, *parameters)
        return states

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        update, linear, needs_input_grad = ctx.update, ctx.linear, ctx.needs_input_grad[2:]
        states, from_state, *inputs = ctx.saved_tensors
        projected, _, weight, bias, knots = inputs
        if backend.needs_reference_gradients(grad):
            with disable_autocast(grad):
                reference = partial(_compute_reference, update, linear)
                return None, None, *compute_gradients(reference, grad, needs_input_grad, *inputs)
        saved = grad, projected, from_state, states, weight
        projected_grad, from_state_grad, state_grad = _call_kernels_or_loop(
            lambda kernels: kernels.backward(update, *saved),
            lambda expansion: _run_backward_steps(update, linear.get_expansion(expansion).backward, *saved, knots),
            linear,
            weight,
            (states, *saved, knots),
        )
        parameter_grads: Gradients = (None, None, None)
        if any(needs_input_grad[2:]):
            hidden = states[:-1].flatten(0, 1).chunk(update.state_count, -1)[0]
            needs_grad = False, *needs_input_grad[2:]
            parameter_grads = run_backward(
                linear, from_state_grad.flatten(0, 1), needs_grad, (hidden, weight, bias, knots)
            )[1:]
        return None, None, projected_grad, state_grad, *parameter_grads


def _call_kernels_or_loop(
    call_kernels: Callable[[Any], Any],
    run_loop: Callable[[Expansion | None], Any],
    linear: Linear,
    weight: Tensor,
    tensors: Sequence[Tensor | None],
) -> Any:
    """Use the sequence kernels if they support the inputs, and otherwise loop over the `expand` kernels."""

    def call_implementation(kernels: Any) -> Any:
        if kernels is not None and kernels.supports_weight(weight):
            return call_kernels(kernels)
        return backend.call_with_kernels(run_loop, "expansion", linear.formula_key, *tensors)

    with disable_autocast(weight):
        return backend.call_with_kernels(call_implementation, "recurrence", linear.formula_key, *tensors)


def _compute_reference(
    update: Update, linear: Linear, projected: Tensor, state: Tensor, *parameters: Tensor | None
) -> Tensor:
    return _run_forward_steps(update, linear.compute_reference, projected, state, parameters)[0]


def _run_forward_steps(
    update: Update,
    project: Callable[..., Tensor],
    projected: Tensor,
    state: Tensor,
    parameters: Sequence[Tensor | None],
) -> tuple[Tensor, Tensor]:
    """Return the initial state and the state after each step, and the recurrent projection's output in each step."""
    components: Sequence[Tensor] = state.chunk(update.state_count, -1)
    states, from_state = [components], []
    for from_input in projected.unbind():
        from_state.append(project(components[0], *parameters))
        components = update(from_input, from_state[-1], components)
        states.append(components)
    joined = torch.cat([torch.stack(component) for component in zip(*states, strict=True)], -1)
    return joined.to(state.dtype), torch.stack(from_state)


def _run_backward_steps(
    update: Update,
    expand_backward: Callable[[Tensor, Tensor, Tensor | None], Tensor],
    grad: Tensor,
    projected: Tensor,
    from_state: Tensor,
    states: Tensor,
    weight: Tensor,
    knots: Tensor | None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the gradients of `projected`, of `from_state` and of the initial state."""
    step_count, batch_size = projected.shape[:2]
    hidden_size = states.shape[-1] // update.state_count
    gate_count = update.gate_count
    grad = to_compute_dtype(grad).unflatten(-1, (update.state_count, hidden_size))
    # The gradients of `projected` and of `from_state`, stacked.
    gates_grad = from_state.new_empty(2, *from_state.shape)
    state_grad = grad[-1]
    step_numel = max(1, batch_size) * update.state_count * (2 * gate_count + update.state_count) * hidden_size
    block_steps = max(1, get_slice_numel(grad) // step_numel)
    for start in reversed(range(0, step_count, block_steps)):
        block = slice(start, min(step_count, start + block_steps))
        jacobians = _differentiate_update(update, projected[block], from_state[block], states[block])
        steps = zip(jacobians.unbind(), grad[block].unbind(), states[block, :, :hidden_size].unbind(), strict=True)
        block_grads = []
        for jacobian, output_grad, hidden in reversed(list(steps)):
            if update.state_count == 1:
                update_grads = jacobian.squeeze(1) * state_grad
            else:
                update_grads = (jacobian * state_grad.unsqueeze(2)).sum(1)
            block_grads.append(update_grads[:, : 2 * gate_count])
            features_grad = update_grads[:, gate_count : 2 * gate_count].flatten(1).to(weight.dtype) @ weight
            state_grad = output_grad + update_grads[:, 2 * gate_count :]
            state_grad[:, 0] += expand_backward(features_grad, hidden, knots)
        gates_grad[:, block] = torch.stack(block_grads[::-1]).flatten(2).unflatten(2, (2, -1)).movedim(2, 0)
    return gates_grad[0], gates_grad[1], state_grad.flatten(1)


def _differentiate_update(update: Update, from_input: Tensor, from_state: Tensor, state: Tensor) -> Tensor:
    """Return the derivative of each component of the next state with respect to each input of the update.

    The shape is `(steps, batch, state_count, 2 * gate_count + state_count, hidden_size)`.
    """
    hidden_size = state.shape[-1] // update.state_count
    with torch.enable_grad():
        arguments = [
            [component.requires_grad_() for component in to_compute_dtype(tensor.detach()).split(hidden_size, -1)]
            for tensor in (from_input, from_state, state)
        ]
        components = update.function(*arguments)
    leaves = [component for argument in arguments for component in argument]
    ones = torch.ones_like(components[0])
    rows = [
        torch.autograd.grad(component, leaves, ones, retain_graph=True, materialize_grads=True)
        for component in components
    ]
    return torch.stack([derivative for row in rows for derivative in row], 2).unflatten(2, (update.state_count, -1))
