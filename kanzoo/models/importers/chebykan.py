"""Imports ChebyKAN layers: Chebyshev polynomials of `tanh(x)`, with no base activation."""

from kanzoo.layers.stack import LayerSpec
from kanzoo.models.importers.weights import ImportedLayer, SourceWeights, pack_basis_major

KEY_SUFFIX = "cheby_coeffs"


def read_layers(weights: SourceWeights) -> list[ImportedLayer]:
    layers = []
    for prefix in weights.find_prefixes(KEY_SUFFIX):
        coefficients = weights.pop_tensor(prefix + KEY_SUFFIX).transpose(0, 1)
        weights.pop_optional_tensor(f"{prefix}arange")
        out_features, in_features, function_count = coefficients.shape
        options = {"base": None, "degree": function_count - 1}
        spec = LayerSpec(in_features, out_features, basis="chebyshev", options=options, bias=False)
        layers.append(ImportedLayer(spec, {"edges.weight": pack_basis_major(coefficients)}))
    return layers
