"""Imports FastKAN layers: Gaussians of the normalized input, plus a linear map of the SiLU of the raw input."""

import torch

from kanzoo.errors import KanzooError
from kanzoo.layers.stack import LayerSpec
from kanzoo.models.importers.weights import ImportedLayer, SourceWeights, pack_basis_major

KEY_SUFFIX = "rbf.grid"

# Maps kanzoo's names to FastKAN's.
_OPTIONAL_TENSOR_NAMES = {
    "norm.weight": "layernorm.weight",
    "norm.bias": "layernorm.bias",
    "shortcut.weight": "base_linear.weight",
    "edges.bias": "base_linear.bias",
}


def read_layers(weights: SourceWeights) -> list[ImportedLayer]:
    layers = []
    for prefix in weights.find_prefixes(KEY_SUFFIX):
        grid = weights.pop_tensor(prefix + KEY_SUFFIX)
        if not torch.allclose(grid.diff(), grid.diff().mean(), rtol=1e-3):
            raise KanzooError(f"{prefix}{KEY_SUFFIX} is not evenly spaced, as FastKAN's grids are.")
        coefficients = weights.pop_tensor(f"{prefix}spline_linear.weight").unflatten(1, (-1, len(grid)))
        out_features, in_features, _ = coefficients.shape
        tensors = {}
        for name, source_name in _OPTIONAL_TENSOR_NAMES.items():
            if (tensor := weights.pop_optional_tensor(prefix + source_name)) is not None:
                tensors[name] = tensor
        spec = LayerSpec(
            in_features,
            out_features,
            basis="rbf",
            options={"base": None, "grid_size": len(grid), "grid_range": [grid[0].item(), grid[-1].item()]},
            bias="edges.bias" in tensors,
            norm="norm.weight" in tensors,
            shortcut="shortcut.weight" in tensors,
        )
        layers.append(ImportedLayer(spec, tensors | {"edges.weight": pack_basis_major(coefficients)}))
    return layers
