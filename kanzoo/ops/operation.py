"""The base class of operations, which runs them on slices of rows to bound memory."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from itertools import pairwise
from typing import Any, ClassVar

import torch
from torch import Tensor

from kanzoo.bases import Basis
from kanzoo.errors import KanzooError
from kanzoo.ops.precision import to_compute_dtype
from kanzoo.ops.reference import Gradients, compute_gradients
from kanzoo.ops.splines import is_builtin_spline

# The size of the intermediates of one slice of rows. On a CPU they should stay in the cache, and on a GPU the limit
# only bounds memory.
CPU_SLICE_NUMEL = 1 << 20
GPU_SLICE_NUMEL = 1 << 28


class Operation(ABC):
    """A function that is independent across the rows of its first `row_input_count` inputs. The rest are parameters.

    Any input but the first may be `None`. A `kernels` argument is the backend's implementation of `primitive`, or
    `None` for the reference.

    Args:
        formula_key: The key of a basis, or the name of a function that is not a basis.
        options: Integer settings, such as a convolution's strides.
    """

    name: ClassVar[str]
    primitive: ClassVar[str | None] = None
    row_input_count: ClassVar[int] = 1

    def __init__(self, formula_key: str, options: Sequence[int] = ()) -> None:
        self.formula_key, self.options = formula_key, options

    @abstractmethod
    def compute_reference(self, *inputs: Any, **_: Any) -> Tensor:
        """Define the result in plain torch."""

    @abstractmethod
    def get_row_numel(self, kernels: Any, *inputs: Any, **_: Any) -> int:
        """Return the number of intermediate values for one row."""

    def check_parameters(self, *inputs: Any, **_: Any) -> None:  # noqa: B027
        """Raise an error if a parameter's shape does not fit `x`. A kernel would read out of bounds."""

    def create_output(self, *inputs: Any, **_: Any) -> Tensor:
        """Return an uninitialized tensor with the output's shape and dtype."""
        x, weight = inputs[:2]
        return weight.new_empty(x.shape[0], weight.shape[0])

    def forward(self, kernels: Any, *inputs: Any, **_: Any) -> Tensor:
        return self.compute_reference(*inputs) if kernels is None else kernels.forward(*inputs)

    def backward(
        self, kernels: Any, grad: Tensor, needs_input_grad: Sequence[bool], *inputs: Any, **_: Any
    ) -> Gradients:
        if kernels is None:
            return compute_gradients(self.compute_reference, grad, needs_input_grad, *inputs)
        return kernels.backward(grad, needs_input_grad, *inputs)

    def forward_in_slices(self, kernels: Any, inputs: Sequence[Any]) -> Tensor:
        if (slices := self._split_rows(kernels, inputs)) is None:
            return self.forward(kernels, *inputs)
        return torch.cat([self.forward(kernels, *self._slice_inputs(inputs, rows)) for rows in slices])

    def backward_in_slices(
        self, kernels: Any, grad: Tensor, needs_input_grad: Sequence[bool], inputs: Sequence[Any]
    ) -> Gradients:
        if (slices := self._split_rows(kernels, inputs)) is None:
            return self.backward(kernels, grad, needs_input_grad, *inputs)
        totals: list[Any] = [None] * len(inputs)
        for rows in slices:
            slice_grads = self.backward(kernels, grad[rows], needs_input_grad, *self._slice_inputs(inputs, rows))
            for index, slice_grad in enumerate(slice_grads):
                if slice_grad is None:
                    continue
                if index >= self.row_input_count:
                    is_first = totals[index] is None
                    totals[index] = to_compute_dtype(slice_grad) if is_first else totals[index].add_(slice_grad)
                    continue
                if totals[index] is None:
                    totals[index] = torch.empty_like(inputs[index])
                totals[index][rows] = slice_grad
        return totals

    def _split_rows(self, kernels: Any, inputs: Sequence[Any]) -> list[slice] | None:
        """Return slices of nearly equal size, or `None` if one slice holds all rows."""
        row_count = inputs[0].shape[0]
        numel, max_numel = row_count * self.get_row_numel(kernels, *inputs), get_slice_numel(inputs[0])
        if numel <= max_numel:
            return None
        # Every slice reads all the parameters, so the slices grow with them.
        parameter_numel = sum(tensor.numel() for tensor in inputs[self.row_input_count :] if tensor is not None)
        slice_count = min(row_count, round(numel / max(max_numel, 4 * parameter_numel)))
        if slice_count <= 1:
            return None
        bounds = [row_count * index // slice_count for index in range(slice_count + 1)]
        return [slice(start, stop) for start, stop in pairwise(bounds)]

    def _slice_inputs(self, inputs: Sequence[Any], rows: slice) -> list[Any]:
        row_inputs = [None if tensor is None else tensor[rows] for tensor in inputs[: self.row_input_count]]
        return [*row_inputs, *inputs[self.row_input_count :]]


def check_shape(name: str, tensor: Tensor | None, *expected: int) -> None:
    if tensor is not None and tensor.shape != expected:
        raise KanzooError(
            f"The layer's {name} has shape {tuple(tensor.shape)}, but its basis and size need {expected}."
        )


def check_knots(knots: Tensor | None, basis: Basis, column_count: int) -> None:
    if knots is not None and is_builtin_spline(basis):
        check_shape("knots", knots, column_count, basis.size + basis.degree + 1)


def get_slice_numel(x: Tensor) -> int:
    return CPU_SLICE_NUMEL if x.is_cpu else GPU_SLICE_NUMEL
