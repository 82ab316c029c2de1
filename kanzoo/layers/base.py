"""The base classes of KAN layers."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from kanzoo._compat import FullPrecisionKnots
from kanzoo.bases import Basis, create_basis
from kanzoo.bases.registry import is_nonlinear_basis
from kanzoo.errors import KanzooError, check_int
from kanzoo.layers.state_dicts import register_basis_hooks
from kanzoo.layers.torch_interop import disable_encoder_fast_path
from kanzoo.ops.basis_keys import get_basis_key
from kanzoo.ops.precision import to_compute_dtype

KnotValues = Tensor | Sequence[float] | Sequence[Sequence[float]]


class OperationCounts(NamedTuple):
    """The arithmetic that a layer performs for one row of output."""

    multiply_adds: int
    basis_evaluations: int


class KANModule(nn.Module, ABC):
    """A module that holds parameters directly and defines their initial values."""

    # The axis of the features in both the input and the output.
    channel_axis = -1

    @abstractmethod
    def create_initial_tensors(self) -> dict[str, Tensor]:
        """Return initial values for the module's direct parameters and buffers, by name.

        They are returned instead of assigned, because transformers assigns only those that it has not loaded.
        """

    def reset_parameters(self) -> None:
        """Reinitialize the module's parameters and buffers in place."""
        if any(parameter.is_meta for parameter in self.parameters(recurse=False)):
            return
        with torch.no_grad():
            for name, value in self.create_initial_tensors().items():
                getattr(self, name).copy_(value)

    def to_channel_rows(self, x: Tensor) -> Tensor:
        """Reshape an input or an output to `(rows, channels)`."""
        return x.movedim(self.channel_axis, -1).reshape(-1, x.shape[self.channel_axis])

    def get_basis_inputs(self, x: Tensor) -> Tensor:
        """Return the values at which the module evaluates its functions for the input `x`, as `(rows, inputs)`."""
        return self.to_channel_rows(x)

    def expand_to_functions(self, per_output: Tensor) -> Tensor:
        """Give each function the value of the output that it feeds. The result broadcasts to `(functions, inputs)`."""
        return per_output[:, None]

    def flatten_rows(self, x: Tensor, feature_count: int) -> Tensor:
        """Check that `x` has shape `(..., feature_count)`, and reshape it to `(rows, feature_count)`."""
        if x.ndim == 0 or x.shape[-1] != feature_count:
            raise KanzooError(
                f"{type(self).__name__} takes {feature_count} features on the last axis, "
                f"but got shape {tuple(x.shape)}."
            )
        return x if x.ndim == 2 else x.reshape(-1, feature_count)


disable_encoder_fast_path(KANModule)


class MaskedEdges(nn.Module):
    """A mixin that applies `FunctionLayer.mask` to a dense layer, where its shape is `(out_features, in_features)`."""

    in_features: int
    out_features: int
    weight: nn.Parameter
    mask: Tensor | None

    def get_function_shape(self) -> tuple[int, int]:
        return self.out_features, self.in_features

    def get_active_edges(self) -> Tensor:
        """Return a boolean tensor of shape `(out_features, in_features)` that is true for each active edge."""
        if self.mask is None:
            return self.weight.new_ones(self.out_features, self.in_features, dtype=torch.bool)
        return self.mask

    def get_masked_weight(self) -> Tensor:
        """Return `weight` with zeros for the disabled edges."""
        if self.mask is None:
            return self.weight
        return (torch.unflatten(self.weight, 1, (-1, self.in_features)) * self.mask[:, None]).flatten(1)


class FunctionLayer(KANModule):
    """A layer of learnable functions, from a registered basis or from `"rational"` or `"wavkan"`.

    Tools use this interface, and `is_linear_in_parameters`, instead of testing for a particular class or basis name.

    Attributes:
        mask: `None`, or a boolean buffer of shape `(functions of each input, inputs)`. Where it is false, the function
            is zero whatever its parameters are, so no optimizer can restore it.
    """

    basis_name: str
    mask: Tensor | None
    # Whether each learnable function takes one variable.
    is_univariate = True

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("mask", None)
        register_basis_hooks(self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        # Earlier releases pickled convolutions and activations without this buffer.
        if not hasattr(self, "mask"):
            self.register_buffer("mask", None)

    @abstractmethod
    def get_function_shape(self) -> tuple[int, int]:
        """Return the number of functions of each input, and the number of inputs."""

    def create_mask(self) -> Tensor:
        """Return `mask`. If the layer has none, first create one in which every function is active."""
        if self.mask is None:
            self.mask = next(self.parameters()).new_ones(self.get_function_shape(), dtype=torch.bool)
        return self.mask

    @property
    def is_linear_in_parameters(self) -> bool:
        """Whether the functions are linear combinations of basis features. Only then does the layer have a `basis`."""
        return not is_nonlinear_basis(self.basis_name)

    @abstractmethod
    def get_options(self) -> dict[str, Any]:
        """Return the basis options that the layer's constructor takes, as JSON types."""

    @abstractmethod
    def evaluate_functions(self, x: Tensor, functions: slice = slice(None)) -> Tensor:
        """Evaluate the selected `functions` of each input at `x`, `(rows, inputs)`, as `(rows, functions, inputs)`."""

    @abstractmethod
    def count_operations(self) -> OperationCounts:
        """Count the operations for one row of output."""


class BasisModule(FullPrecisionKnots, FunctionLayer):
    """A layer that holds a `Basis`, and its knots if it has any. `knots` has one row for each input."""

    basis: Basis

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        # A key is valid only in the process that created it.
        self.basis_key = get_basis_key(self.basis) if self.is_linear_in_parameters else self.basis_name

    def set_basis(self, name: str, options: dict[str, Any], input_count: int, prototype: Tensor) -> None:
        """Create the basis, and allocate uninitialized knots on the device of `prototype`, in float32 or better."""
        self.basis = create_basis(name, **options)
        self.basis_name = name
        self.basis_key = get_basis_key(self.basis)
        knot_values = self.basis.get_initial_knots()
        knots = None if knot_values is None else to_compute_dtype(prototype).new_empty(input_count, len(knot_values))
        self.register_buffer("knots", knots)

    def create_initial_tensors(self) -> dict[str, Tensor]:
        return {} if self.knots is None else {"knots": self.knots.new_tensor(self.basis.get_initial_knots())}

    def get_coefficients(self) -> Tensor:
        """Return the coefficients as `(functions of each input, basis features, inputs)`."""
        raise KanzooError(f"{type(self).__name__} has no univariate functions.")

    def get_function_shape(self) -> tuple[int, int]:
        function_count, _, input_count = self.get_coefficients().shape
        return function_count, input_count

    def set_coefficients(self, coefficients: Tensor) -> None:
        """Set coefficients in the layout of `get_coefficients`. The number of basis features may change."""
        raise NotImplementedError

    def evaluate_functions(self, x: Tensor, functions: slice = slice(None)) -> Tensor:
        features = torch.stack(self.basis.planes(to_compute_dtype(x), self.knots), dim=1)
        return torch.einsum("rki,oki->roi", features, self.get_coefficients()[functions].to(features))

    def assign_parameter(self, name: str, value: Tensor) -> None:
        """Set the parameter `name`. If its shape is unchanged, write in place, so that optimizers still update it."""
        parameter = getattr(self, name)
        if parameter.shape == value.shape:
            parameter.detach().copy_(value)
        else:
            setattr(self, name, nn.Parameter(value.to(parameter).contiguous(), parameter.requires_grad))

    def set_knots(self, knots: KnotValues) -> None:
        """Replace the knots of an `uneven_bspline` layer. The coefficients are unchanged, so the functions change.

        Args:
            knots: Finite, non-decreasing knots, of shape `(grid_size + 2 * degree + 1,)` for all inputs, or
                `(inputs, grid_size + 2 * degree + 1)`. `KANActivation` has one row for each group.
        """
        if self.knots is None:
            raise KanzooError(f"The {self.basis_name} basis stores no knots. Use basis='uneven_bspline'.")
        values = torch.as_tensor(knots, dtype=self.knots.dtype, device=self.knots.device)
        if values.shape not in (self.knots.shape, self.knots.shape[1:]):
            raise KanzooError(f"The knots must have shape {tuple(self.knots.shape)}, not {tuple(values.shape)}.")
        if not values.isfinite().all() or (values.diff() < 0).any():
            raise KanzooError("The knots must be finite and in rising order.")
        self.knots.copy_(values.detach())

    def get_options(self) -> dict[str, Any]:
        return self.basis.get_options()

    def format_basis(self) -> str:
        """Format the basis and its options as keyword arguments."""
        arguments = {"basis": self.basis_name, **self.get_options()}
        return ", ".join(f"{name}={value!r}" for name, value in arguments.items())


def validate_sizes(**sizes: int) -> list[int]:
    """Check that each value is a positive integer, and return the values as Python integers."""
    for name, size in sizes.items():
        check_int(name, size)
    return [int(size) for size in sizes.values()]
