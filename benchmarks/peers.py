"""Other libraries' spline layers, for comparison. They are optional: `pip install --no-deps inkan kan-gpt pykan`."""

import importlib
import importlib.util
from collections.abc import Callable

from torch import Tensor, nn

from benchmarks.timing import DEVICE

# Takes `in_features`, `out_features` and `grid_size`.
LayerFactory = Callable[[int, int, int], nn.Module]
_GRID_RANGE = [-2.5, 2.5]


class _PykanLayer(nn.Module):
    """Wraps pykan's layer, which returns every edge's value after its output."""

    def __init__(self, in_features: int, out_features: int, grid_size: int) -> None:
        super().__init__()
        layer_class = importlib.import_module("kan.KANLayer").KANLayer
        self.layer = layer_class(in_features, out_features, grid_size, grid_range=_GRID_RANGE, device=DEVICE)

    def forward(self, x: Tensor) -> Tensor:
        return self.layer(x)[0]


def _create_inkan_layer(in_features: int, out_features: int, grid_size: int) -> nn.Module:
    return importlib.import_module("inkan").KANLayer(in_features, out_features, grid_size, grid_range=_GRID_RANGE)


def _create_efficient_kan_layer(in_features: int, out_features: int, grid_size: int) -> nn.Module:
    layer_class = importlib.import_module("kan_gpt.efficient_kan.model").KANLinear
    return layer_class(in_features, out_features, grid_size, grid_range=_GRID_RANGE)


def find_installed_layers() -> dict[str, LayerFactory]:
    peers: dict[str, tuple[str, LayerFactory]] = {
        "inkan": ("inkan", _create_inkan_layer),
        "efficient-kan": ("kan_gpt", _create_efficient_kan_layer),
        "pykan": ("kan", _PykanLayer),
    }
    return {name: factory for name, (package, factory) in peers.items() if importlib.util.find_spec(package)}
