"""Registers an operation's forward and backward through `torch.library`, so that a compiled graph can call them."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from kanzoo.ops import backend
from kanzoo.ops.dispatch import run_forward
from kanzoo.ops.operation import Operation
from kanzoo.ops.precision import disable_autocast
from kanzoo.ops.reference import Gradients

_OPERATOR_ARGUMENTS = "str formula_key, int[] options, Tensor x, Tensor? input1, Tensor? input2, Tensor? input3"


def register_operators[OperationClass: type[Operation]](cls: OperationClass) -> OperationClass:
    """Class decorator: register `kanzoo::NAME` and `kanzoo::NAME_backward` for an operation that takes four inputs."""

    def compute_output(formula_key: str, options: list[int], *inputs: Any) -> Tensor:
        return run_forward(cls(formula_key, options), inputs).contiguous()

    def create_output(formula_key: str, options: list[int], *inputs: Any) -> Tensor:
        return cls(formula_key, options).create_output(*inputs)

    def compute_input_grads(grad: Tensor, needs_input_grad: list[bool], *arguments: Any) -> list[Tensor]:
        operation, inputs = cls(*arguments[:2]), arguments[2:]

        def differentiate(kernels: Any) -> Gradients:
            if kernels is None:
                return _compute_vjp(operation, grad, inputs)
            return operation.backward_in_slices(kernels, grad, needs_input_grad, inputs)

        with disable_autocast(grad):
            grads = backend.call_with_kernels(differentiate, cls.primitive, operation.formula_key, *inputs, grad)
        return [
            _to_independent_tensor(input_grad.to(tensor.dtype))
            for input_grad, tensor, needs_grad in zip(grads, inputs, needs_input_grad, strict=True)
            if needs_grad and input_grad is not None
        ]

    def create_input_grads(grad: Tensor, needs_input_grad: list[bool], *arguments: Any) -> list[Tensor]:
        pairs = zip(arguments[2:], needs_input_grad, strict=True)
        return [tensor.new_empty(tensor.shape) for tensor, needs_grad in pairs if needs_grad]

    def save_inputs(ctx: Any, inputs: Sequence[Any], output: Tensor) -> None:
        ctx.settings = inputs[:2]
        ctx.save_for_backward(*inputs[2:])

    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        needs_input_grad = list(ctx.needs_input_grad[2:])
        grads = iter(backward_operator(grad, needs_input_grad, *ctx.settings, *ctx.saved_tensors))
        return None, None, *(next(grads) if needs_grad else None for needs_grad in needs_input_grad)

    schema = f"({_OPERATOR_ARGUMENTS}) -> Tensor"
    operator = torch.library.custom_op(f"kanzoo::{cls.name}", compute_output, mutates_args=(), schema=schema)
    operator.register_fake(create_output)
    operator.register_autograd(backward, setup_context=save_inputs)
    schema = f"(Tensor grad, bool[] needs_input_grad, {_OPERATOR_ARGUMENTS}) -> Tensor[]"
    backward_operator = torch.library.custom_op(
        f"kanzoo::{cls.name}_backward", compute_input_grads, mutates_args=(), schema=schema
    )
    backward_operator.register_fake(create_input_grads)
    return cls


def _to_independent_tensor(tensor: Tensor) -> Tensor:
    """Return a contiguous `tensor` at storage offset 0. An operator's outputs must not be views of one tensor."""
    return tensor.clone(memory_format=torch.contiguous_format) if tensor.storage_offset() else tensor.contiguous()


def _compute_vjp(operation: Operation, grad: Tensor, inputs: Sequence[Any]) -> Gradients:
    """Autograd is disabled inside an operator, so `torch.func` differentiates the reference there."""
    tensors = {index: tensor for index, tensor in enumerate(inputs) if tensor is not None}
    _, apply_vjp, *_ = torch.func.vjp(
        lambda tensors: operation.compute_reference(*(tensors.get(index) for index in range(len(inputs)))), tensors
    )
    (grads,) = apply_vjp(grad)
    return [grads.get(index) for index in range(len(inputs))]
