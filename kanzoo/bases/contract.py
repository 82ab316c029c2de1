"""The interface of a basis. An edge function is `w * base(x) + sum_k c_k * B_k(x)`, and a basis defines the `B_k`."""

from abc import ABC, abstractmethod
from dataclasses import asdict, dataclass
from typing import Any

import torch
from torch import Tensor

from kanzoo.bases.activations import check_activation, get_activation
from kanzoo.errors import KanzooError, check_int, check_number

MAX_FUNCTION_COUNT = 2048
MAX_GRID_SIZE = 2000

ValuesAndDerivatives = tuple[list[Tensor], list[Tensor]]


@dataclass(frozen=True, kw_only=True)
class Basis(ABC):
    """A set of univariate functions `B_k`, from which layers build their learnable functions.

    A basis is an immutable dataclass that holds no tensors. Its fields are the options that layers accept.
    A subclass defines `size` and `functions`, validates its options in `__post_init__`, and is registered with
    `register_basis`. It may also define `with_slopes`. If it defines `get_initial_knots`, the layer stores knots
    and passes them to `functions` as a second argument.

    Args:
        base: The base activation, which is the first basis feature: `"silu"`, `"gelu"`, `"gelu_tanh"`,
            `"gelu_new"`, `"relu"`, `"identity"`, another `init` of `KANActivation`, or `None` to omit it.
    """

    base: str | None = "silu"

    def __post_init__(self) -> None:
        if self.base is not None:
            check_activation("base activation", self.base)

    @property
    @abstractmethod
    def size(self) -> int:
        """The number of basis functions, excluding the base activation."""

    @abstractmethod
    def functions(self, x: Tensor) -> list[Tensor]:
        """Evaluate each basis function element-wise.

        Args:
            x: A float32 or float64 tensor of any shape. It may hold any finite value.

        Returns:
            `size` tensors, each with the shape of `x`.
        """

    @property
    def basis_feature_count(self) -> int:
        """The number of basis features for each input: `size`, plus 1 if there is a base activation."""
        return self.size if self.base is None else self.size + 1

    def planes(self, x: Tensor, knots: Tensor | None = None) -> list[Tensor]:
        """Evaluate the base activation and then the basis functions, which is the order of a layer's coefficients.

        Args:
            x: The inputs, of shape `(..., in_features)`.
            knots: The layer's knots, of shape `(in_features, knot_count)`, if the basis has any.

        Returns:
            `basis_feature_count` tensors, each with the shape of `x`.
        """
        values = self.functions(x) if knots is None else self.functions(x, knots)  # type: ignore[call-arg]
        return [*self.evaluate_base(x), *values]

    def evaluate_base(self, x: Tensor) -> list[Tensor]:
        """Evaluate the base activation.

        Args:
            x: A tensor of any shape.

        Returns:
            A list of one tensor with the shape of `x`, or an empty list if `base` is `None`.
        """
        return [] if self.base is None else [get_activation(self.base)(x)]

    @property
    def has_custom_derivatives(self) -> bool:
        """Whether `with_slopes` matches `functions`. It is false if a subclass overrides only `functions`."""
        defining_class = next(cls for cls in type(self).__mro__ if vars(cls).keys() & {"functions", "with_slopes"})
        return "with_slopes" in vars(defining_class)

    def with_slopes(self, x: Tensor) -> ValuesAndDerivatives:
        """Evaluate each basis function and its first derivative.

        This method is optional. If a subclass defines it, generated kernels use it instead of differentiating
        `functions`.

        Args:
            x: A float32 or float64 tensor of any shape.

        Returns:
            The values and the derivatives: two lists of `size` tensors, each with the shape of `x`.
        """
        raise NotImplementedError

    def is_off_grid(self, x: Tensor, knots: Tensor | None = None) -> Tensor:
        """Test which inputs lie outside the interval that the basis functions cover.

        Args:
            x: The inputs, of shape `(..., in_features)`.
            knots: The layer's knots, of shape `(in_features, knot_count)`, if the basis has any.

        Returns:
            A boolean tensor with the shape of `x`.
        """
        return torch.zeros_like(x, dtype=torch.bool)

    def get_initial_knots(self) -> list[float] | None:
        """Return the initial knots, of which a layer stores one copy for each input.

        Returns:
            The knots, or `None` if the layer stores no knots.
        """
        return None

    def get_options(self) -> dict[str, Any]:
        """Return the options that rebuild this basis.

        Returns:
            Every option by name, including defaults, as JSON types.
        """
        return {name: list(value) if isinstance(value, tuple) else value for name, value in asdict(self).items()}


@dataclass(frozen=True, kw_only=True)
class RangeBasis(Basis):
    """A basis whose functions cover `grid_range`. The default range contains 98.8% of a standard normal input."""

    grid_range: tuple[float, float] = (-2.5, 2.5)

    def __post_init__(self) -> None:
        super().__post_init__()
        if not isinstance(self.grid_range, tuple) or len(self.grid_range) != 2:
            raise KanzooError(f"grid_range must be two numbers, such as (-1, 1), not {self.grid_range!r}.")
        for bound in self.grid_range:
            check_number("Each bound of grid_range", bound)
        if self.grid_range[0] >= self.grid_range[1]:
            raise KanzooError(f"grid_range={self.grid_range} is reversed or empty. Pass (low, high) with low < high.")

    def is_off_grid(self, x: Tensor, knots: Tensor | None = None) -> Tensor:
        return (x < self.grid_range[0]) | (x > self.grid_range[1])

    def normalize_input(self, x: Tensor) -> Tensor:
        """Apply the affine map that takes `grid_range` to [0, 1]."""
        low, high = self.grid_range
        return (x - low) * (1 / (high - low))


@dataclass(frozen=True, kw_only=True)
class GridBasis(RangeBasis):
    """A basis whose resolution over `grid_range` is set by `grid_size`."""

    grid_size: int = 4

    def __post_init__(self) -> None:
        super().__post_init__()
        check_int("grid_size", self.grid_size, 1, MAX_GRID_SIZE)
