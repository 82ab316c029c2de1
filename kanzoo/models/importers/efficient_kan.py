"""Imports efficient-kan layers: `base_weight * silu(x) + spline_scaler * spline(x)`, with knots for each input."""

from kanzoo.layers.stack import LayerSpec
from kanzoo.models.importers.weights import ImportedLayer, SourceWeights, pack_basis_major, select_spline_basis

KEY_SUFFIX = "spline_weight"


def read_layers(weights: SourceWeights, base: str = "silu") -> list[ImportedLayer]:
    layers = []
    for prefix in weights.find_prefixes(KEY_SUFFIX):
        coefficients = weights.pop_tensor(prefix + KEY_SUFFIX)
        out_features, in_features, function_count = coefficients.shape
        if (scaler := weights.pop_optional_tensor(f"{prefix}spline_scaler")) is not None:
            coefficients = coefficients * scaler[..., None]
        basis, options, tensors = select_spline_basis(weights.pop_tensor(f"{prefix}grid"), function_count, base)
        tensors["edges.weight"] = pack_basis_major(coefficients, weights.pop_tensor(f"{prefix}base_weight"))
        spec = LayerSpec(in_features, out_features, basis=basis, options=options, bias=False)
        layers.append(ImportedLayer(spec, tensors))
    return layers
