"""The basic KAN model: a stack of dense KAN layers that maps a tensor to a tensor."""

import itertools
from collections.abc import Sequence
from dataclasses import asdict, field
from typing import Any, cast

from torch import Tensor, nn
from torch.fx import Proxy
from transformers import AutoConfig, AutoModel

from kanzoo.bases.registry import check_basis_name, to_builtin_value
from kanzoo.errors import KanzooError, check_int
from kanzoo.layers.families import DenseLayer
from kanzoo.layers.stack import LayerSpec, StackLayer
from kanzoo.layers.torch_interop import record_forward
from kanzoo.models.base import KANPreTrainedModel
from kanzoo.models.base_config import CheckedConfig


class KANConfig(CheckedConfig):
    """The config of `KAN`. `KAN(widths)` creates it, and `save_pretrained` updates it from the layers.

    Args:
        layers: For each layer, the fields of a `kanzoo.layers.stack.LayerSpec`, such as `in_features`, `sums`,
            `products`, `basis` and `options`.
        in_features: After inputs are pruned, the number of features that the model still takes.
        kept_inputs: After inputs are pruned, the indices of the features that the first layer reads.
        format_version: The version of the saved format. Leave it at its default.
        **kwargs: The arguments of `transformers.PreTrainedConfig`.
    """

    model_type = "kanzoo_kan"

    layers: list[dict[str, Any]] = field(default_factory=list)
    in_features: int | None = None
    kept_inputs: list[int] | None = None

    def resolve_fields(self) -> None:
        super().resolve_fields()
        for spec in self.get_layer_specs():
            check_basis_name(spec.basis)

    def get_layer_specs(self) -> list[LayerSpec]:
        return [LayerSpec(**layer) for layer in self.layers]

    @classmethod
    def from_specs(cls, specs: Sequence[LayerSpec]) -> "KANConfig":
        return cls(layers=[asdict(spec) for spec in specs])


class KAN(KANPreTrainedModel):
    """A Kolmogorov-Arnold network: a stack of layers with a learned function on every edge.

    `KAN([2, 5, 1])` has 2 inputs, 5 hidden nodes and 1 output.

    Args:
        widths: The number of nodes in each layer, from the inputs to the outputs. After the first, an entry may be a
            pair `(sums, products)` of addition nodes and multiplication nodes. Alternatively a `KANConfig`, in which
            case the other arguments are ignored.
        basis: The basis of the edge functions: a name from `list_bases()`, or `wavkan`.
        bias: Whether each layer has a bias.
        mult_arity: The number of sums that each multiplication node multiplies.
        **options: The options of `basis`, such as `grid_size`.
    """

    config: KANConfig
    main_input_name = "x"

    def __init__(
        self,
        widths: Sequence[int | Sequence[int]] | KANConfig,
        *,
        basis: str = "bspline",
        bias: bool = True,
        mult_arity: int = 2,
        **options: Any,
    ) -> None:
        if isinstance(widths, KANConfig):
            config = widths
        else:
            config = KANConfig.from_specs(_create_layer_specs(widths, mult_arity, basis, bias, options))
        super().__init__(config)
        specs = self.config.get_layer_specs()
        for index, (spec, next_spec) in enumerate(itertools.pairwise(specs)):
            if spec.out_features != next_spec.in_features:
                raise KanzooError(
                    f"Layer {index} has {spec.out_features} outputs, but the next takes {next_spec.in_features} inputs."
                )
        self.layers = nn.ModuleList(StackLayer(spec) for spec in specs)
        self.post_init()

    def forward(self, x: Tensor) -> Tensor:
        """Apply the layers in order.

        Args:
            x: Inputs of shape `(..., in_features)`.

        Returns:
            Outputs of shape `(..., out_features)`.
        """
        if isinstance(x, Proxy):
            return record_forward(KAN, self, x)
        x = self.select_kept_inputs(x)
        for layer in self.layers:
            x = layer(x)
        return x

    def select_kept_inputs(self, x: Tensor) -> Tensor:
        """Return the features of `x` that the first layer reads: all of them, unless inputs were pruned."""
        if self.config.kept_inputs is None:
            return x
        if x.shape[-1:] != (self.config.in_features,):
            raise KanzooError(f"This KAN takes {self.config.in_features} features, but got shape {tuple(x.shape)}.")
        return x[..., self.config.kept_inputs]

    def update_config_from_layers(self) -> None:
        self.config.layers = [asdict(layer.get_spec()) for layer in self.layers]  # type: ignore[operator]

    def replace_edges(self, index: int, edges: DenseLayer) -> None:
        """Replace the edge functions of a layer, and update the config so that the model saves and reloads.

        Args:
            index: The index of the layer in `layers`.
            edges: A `KANLinear` or `WavKANLinear` with the `in_features` and `out_features` of `layers[index].edges`.
        """
        layer = cast(StackLayer, self.layers[index])
        in_features, out_features = layer.edges.in_features, layer.edges.out_features
        if (edges.in_features, edges.out_features) != (in_features, out_features):
            raise KanzooError(f"Layer {index} needs edges from {in_features} to {out_features} features.")
        layer.edges = edges
        self.update_config_from_layers()


def _create_layer_specs(
    widths: Sequence[int | Sequence[int]], mult_arity: int, basis: str, bias: bool, options: dict[str, Any]
) -> list[LayerSpec]:
    # Converts NumPy values to Python values, and lists to tuples.
    entries, mult_arity = to_builtin_value(widths), to_builtin_value(mult_arity)
    if not isinstance(entries, tuple) or len(entries) < 2:
        raise KanzooError(f"widths must list at least the inputs and the outputs, as in [2, 5, 1], not {entries!r}.")
    node_counts = [entry if isinstance(entry, tuple) and len(entry) == 2 else (entry, 0) for entry in entries]
    for sum_count, product_count in node_counts:
        check_int("The number of multiplication nodes", product_count, 0)
        check_int("Each width", sum_count, 0 if product_count else 1)
    _, input_product_count = node_counts[0]
    if input_product_count:
        raise KanzooError("The inputs cannot be multiplication nodes: widths[0] must be an integer.")
    return [
        LayerSpec(sum(input_counts), sum_count, [mult_arity] * product_count, basis, options, bool(bias))
        for input_counts, (sum_count, product_count) in itertools.pairwise(node_counts)
    ]


AutoConfig.register(KANConfig.model_type, KANConfig, exist_ok=True)
AutoModel.register(KANConfig, KAN, exist_ok=True)
