"""Imports Wav-KAN layers: a wavelet on every edge, then a BatchNorm, which is folded into the weights."""

import torch

from kanzoo.bases.mother_wavelets import WAVELETS
from kanzoo.bases.registry import WAVKAN
from kanzoo.errors import KanzooError
from kanzoo.layers.stack import LayerSpec
from kanzoo.models.importers.weights import ImportedLayer, SourceWeights

KEY_SUFFIX = "wavelet_weights"
_BATCH_NORM_EPSILON = 1e-5


def read_layers(weights: SourceWeights, wavelet: str | None = None) -> list[ImportedLayer]:
    if wavelet is None:
        raise KanzooError(f"Wav-KAN does not save its wavelet: pass wavelet= one of {', '.join(WAVELETS)}.")
    layers = []
    for prefix in weights.find_prefixes(KEY_SUFFIX):
        weight = weights.pop_tensor(prefix + KEY_SUFFIX)
        out_features, in_features = weight.shape
        if wavelet == "shannon":
            weight = weight * torch.hamming_window(in_features, periodic=False, dtype=weight.dtype, device="cpu")
        gain, shift, mean, variance = (
            weights.pop_tensor(f"{prefix}bn.{name}") for name in ("weight", "bias", "running_mean", "running_var")
        )
        gain = gain / (variance + _BATCH_NORM_EPSILON).sqrt()
        for unused_name in ("weight1", "bn.num_batches_tracked"):
            weights.pop_optional_tensor(prefix + unused_name)
        tensors = {
            "edges.weight": weight * gain[:, None],
            "edges.bias": shift - mean * gain,
            "edges.shift": weights.pop_tensor(f"{prefix}translation"),
            "edges.inverse_scale": 1 / weights.pop_tensor(f"{prefix}scale"),
        }
        spec = LayerSpec(in_features, out_features, basis=WAVKAN, options={"wavelet": wavelet})
        layers.append(ImportedLayer(spec, tensors))
    return layers
