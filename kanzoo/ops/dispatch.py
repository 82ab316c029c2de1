"""Runs an operation so that backward keeps only its inputs: in eager mode, and inside a caller's `torch.compile`."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from kanzoo.ops import backend
from kanzoo.ops.operation import Operation
from kanzoo.ops.precision import disable_autocast
from kanzoo.ops.reference import Gradients, compute_gradients


def run_operation(operation: Operation, *inputs: Any) -> Tensor:
    if backend.needs_reference_graph():
        return operation.compute_reference(*inputs)
    if torch.compiler.is_compiling():
        return _trace_operation(operation, inputs)
    if torch.is_grad_enabled():
        return _OperationFunction.apply(operation, *inputs)
    return run_forward(operation, inputs)


def run_forward(operation: Operation, inputs: Sequence[Any]) -> Tensor:
    operation.check_parameters(*inputs)
    with disable_autocast(inputs[0]):
        return backend.call_with_kernels(
            lambda kernels: operation.forward_in_slices(kernels, inputs),
            operation.primitive,
            operation.formula_key,
            *inputs,
        )


def run_backward(
    operation: Operation, grad: Tensor, needs_input_grad: Sequence[bool], inputs: Sequence[Any]
) -> Gradients:
    with disable_autocast(grad):
        if backend.needs_reference_gradients(grad):
            return compute_gradients(operation.compute_reference, grad, needs_input_grad, *inputs)
        return backend.call_with_kernels(
            lambda kernels: operation.backward_in_slices(kernels, grad, needs_input_grad, inputs),
            operation.primitive,
            operation.formula_key,
            *inputs,
            grad,
        )


class _OperationFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, operation: Operation, *inputs: Any) -> Tensor:
        ctx.operation = operation
        ctx.save_for_backward(*inputs)
        # Detached, because autograd forbids in-place changes to an output that is a view.
        return run_forward(operation, inputs).detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        return None, *run_backward(ctx.operation, grad, ctx.needs_input_grad[1:], ctx.saved_tensors)


def _trace_operation(operation: Operation, inputs: Sequence[Any]) -> Tensor:
    """Add the operation to a caller's graph: as one operator if it has kernels, and otherwise as its reference."""
    x = inputs[0]
    if _has_kernels(operation.primitive, operation.formula_key, x.device, x.dtype, backend.get_backend()):
        return getattr(torch.ops.kanzoo, operation.name)(operation.formula_key, list(operation.options), *inputs)
    # Without the checkpoint, the compiler would keep the features for backward.
    return checkpoint(operation.compute_reference, *inputs, use_reentrant=False)


def _has_kernels(*fields: Any) -> bool:
    return backend.resolve_kernels(backend.KernelRequest(*fields)) is not None


torch.compiler.assume_constant_result(_has_kernels)
