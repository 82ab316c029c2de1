"""A model of a function of a few coordinates, such as the solution of a differential equation."""

import itertools
from collections.abc import Callable
from dataclasses import field

import torch
from torch import Tensor, nn
from transformers import AutoConfig, AutoModel, initialization

from kanzoo.bases import create_basis
from kanzoo.errors import KanzooError, check_choice, check_int
from kanzoo.layers.linear import KANLinear
from kanzoo.models.base import KANPreTrainedModel
from kanzoo.models.base_config import BasisConfig
from kanzoo.models.baselines import find_baseline_config

# The degree is 5 because the second derivative of a cubic spline is only piecewise linear.
_DEFAULT_SPLINE_OPTIONS = {"degree": 5, "grid_size": 10}
_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {"tanh": torch.tanh, "gelu": nn.functional.gelu}
_MAX_WIDTH = 1 << 14
_MAX_BASELINE_WIDTH = 1 << 12
# Scales the initial KAN weights, so that the hidden values start well inside the grid range.
_KAN_INIT_SCALE = 0.3


class KANFieldConfig(BasisConfig):
    """The config of `KANField`.

    Args:
        coordinates: The name of each input.
        ranges: The `[low, high]` range of each input. It is mapped linearly to the grid range of the first layer.
        field_names: The name of each output.
        unknown_names: The names of scalar coefficients that are learned together with the fields.
        widths: The size of each hidden layer.
        plain: Whether the model is an MLP instead of a KAN.
        activation: The activation of that MLP: `tanh` or `gelu`.
        basis: The basis of every KAN layer.
        basis_options: The options of `basis`. For splines, the defaults are `degree=5` and `grid_size=10`.
        format_version: The version of the saved format. Leave it at its default.
        **kwargs: The arguments of `transformers.PreTrainedConfig`.
    """

    model_type = "kan_field"

    coordinates: list[str] = field(default_factory=lambda: ["x"])
    ranges: list[list[float]] = field(default_factory=lambda: [[-1.0, 1.0]])
    field_names: list[str] = field(default_factory=lambda: ["u"])
    unknown_names: list[str] = field(default_factory=list)
    widths: list[int] = field(default_factory=lambda: [8])
    plain: bool = False
    activation: str = "tanh"

    def resolve_fields(self) -> None:
        if self.basis in ("bspline", "uneven_bspline"):
            self.basis_options = _DEFAULT_SPLINE_OPTIONS | (self.basis_options or {})
        # Rejects a basis that `KANLinear` does not support.
        create_basis(self.basis, **(self.basis_options or {}))
        super().resolve_fields()
        check_choice("activation", self.activation, _ACTIVATIONS)
        for width in self.widths:
            check_int("Each width", width, 1, _MAX_WIDTH)

    def twin(self) -> "KANFieldConfig":
        """Create the config of the MLP baseline.

        Returns:
            An MLP with the nearest parameter count. It has one more hidden layer, because every KAN layer is
            nonlinear, including the last.
        """

        def create_baseline(width: int) -> KANFieldConfig:
            widths = [width] * (len(self.widths) + 1)
            return KANFieldConfig.from_dict(self.to_dict() | {"plain": True, "widths": widths})

        return find_baseline_config(self, KANField, create_baseline, range(1, _MAX_BASELINE_WIDTH + 1))


class KANField(KANPreTrainedModel):
    """A KAN, or its MLP baseline, that maps coordinates to the values of one or more fields.

    Args:
        config: The names and ranges of the coordinates, the names of the fields, and the layer sizes.
    """

    config: KANFieldConfig
    main_input_name = "points"

    def __init__(self, config: KANFieldConfig) -> None:
        super().__init__(config)
        self.layers = nn.ModuleList()
        sizes = [len(config.coordinates), *config.widths, len(config.field_names)]
        options = config.basis_options or {}
        for in_features, out_features in itertools.pairwise(sizes):
            if config.plain:
                self.layers.append(nn.Linear(in_features, out_features))
            else:
                self.layers.append(KANLinear(in_features, out_features, basis=config.basis, **options))
        self.unknowns = nn.Parameter(torch.zeros(len(config.unknown_names))) if config.unknown_names else None
        self.post_init()

    def _init_weights(self, module: nn.Module) -> None:
        super()._init_weights(module)
        if isinstance(module, nn.Linear):
            initialization.xavier_normal_(module.weight)
            initialization.normal_(module.bias, std=0.5)
        elif isinstance(module, KANLinear):
            for name in ("weight", "bias"):
                parameter = getattr(module, name)
                initialization.copy_(parameter, parameter * _KAN_INIT_SCALE)

    def forward(self, points: Tensor) -> Tensor:
        """Evaluate the fields.

        Args:
            points: Coordinates in their original units, of shape `(..., len(config.coordinates))`.

        Returns:
            The values of the fields, of shape `(..., len(config.field_names))`.
        """
        config = self.config
        if points.shape[-1:] != (len(config.coordinates),):
            raise KanzooError(
                f"The last axis must hold {config.coordinates}, but points has shape {tuple(points.shape)}."
            )
        low, high = torch.tensor(config.ranges, dtype=self.dtype, device=points.device).T
        grid_low, grid_high = (config.basis_options or {}).get("grid_range", (-1.0, 1.0))
        x = grid_low + (points - low) * ((grid_high - grid_low) / (high - low))
        for index, layer in enumerate(self.layers):
            if config.plain and index > 0:
                x = _ACTIVATIONS[config.activation](x)
            x = layer(x)
        return x

    def unknown_values(self) -> dict[str, float]:
        """Get the learned scalar coefficients.

        Returns:
            The current value for each name in `config.unknown_names`.
        """
        values = [] if self.unknowns is None else self.unknowns.tolist()
        return dict(zip(self.config.unknown_names, values, strict=True))


AutoConfig.register(KANFieldConfig.model_type, KANFieldConfig, exist_ok=True)
AutoModel.register(KANFieldConfig, KANField, exist_ok=True)
