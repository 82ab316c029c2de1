"""The plain torch implementations that define every result, and their gradients by autograd."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from kanzoo.bases import Basis
from kanzoo.ops.precision import to_compute_dtype
from kanzoo.ops.splines import is_builtin_spline, stack_functions

type Gradients = Sequence[Tensor | None]

# Above this number of functions, a spline's local form takes less time than one formula for each function.
_MAX_UNSTACKED_SIZE = 8


def expand(x: Tensor, basis: Basis, knots: Tensor | None, dtype: torch.dtype) -> Tensor:
    """Return the basis-major features `(..., basis_feature_count * columns)` of `x`, which is `(..., columns)`."""
    x = to_compute_dtype(x)
    if is_builtin_spline(basis) and basis.size > _MAX_UNSTACKED_SIZE and not torch.compiler.is_compiling():
        features = [*basis.evaluate_base(x), stack_functions(x, basis, knots).flatten(-2)]
    else:
        features = basis.planes(x, knots)
    return torch.cat(features, dim=-1).to(dtype)


def sum_products(left: Sequence[Tensor], right: Sequence[Tensor]) -> Tensor:
    total = left[0] * right[0]
    for index in range(1, len(left)):
        total = torch.addcmul(total, left[index], right[index])
    return total


def compute_gradients(
    function: Callable[..., Tensor], grad: Tensor, needs_input_grad: Sequence[bool], *inputs: Tensor | None
) -> Gradients:
    """Differentiate `function(*inputs)` by autograd. With grad mode on, the gradients are differentiable too."""
    create_graph = torch.is_grad_enabled()
    aliases = list(inputs)
    leaves = []
    with torch.enable_grad():
        for index, tensor in enumerate(inputs):
            if needs_input_grad[index] and tensor is not None:
                # An alias keeps autograd from also differentiating through an input that another was computed from.
                leaves.append(tensor.view_as(tensor) if create_graph else tensor.detach().requires_grad_())
                aliases[index] = leaves[-1]
        output = function(*aliases)
    if output.requires_grad:
        grads = iter(torch.autograd.grad(output, leaves, grad, create_graph=create_graph, materialize_grads=True))
    else:
        grads = map(torch.zeros_like, leaves)
    return [next(grads) if needs_grad else None for needs_grad in needs_input_grad]


class ReferenceExpansion:
    """The `Expansion` primitive without a kernel."""

    def __init__(self, basis: Basis) -> None:
        self.basis = basis

    def forward(self, x: Tensor, knots: Tensor | None, dtype: torch.dtype, is_temporary: bool = False) -> Tensor:
        return expand(x, self.basis, knots, dtype)

    def backward(self, features_grad: Tensor, x: Tensor, knots: Tensor | None) -> Tensor:
        (x_grad,) = compute_gradients(lambda x: self.forward(x, knots, features_grad.dtype), features_grad, [True], x)
        assert x_grad is not None
        return x_grad

    def select_product(self, x: Tensor, weight: Tensor) -> None:
        return None
