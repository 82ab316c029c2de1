"""Loads weights saved by other KAN libraries into a `KAN` or a ViT, without executing any code from the files."""

import inspect
import os
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch

from kanzoo.errors import KanzooError, check_choice, summarize_error
from kanzoo.models.base import KANPreTrainedModel
from kanzoo.models.importers import chebykan, efficient_kan, fastkan, kat, pykan, wavkan
from kanzoo.models.importers.weights import ImportedLayer, SourceWeights
from kanzoo.models.kan import KAN, KANConfig


class Importer(NamedTuple):
    """The suffix of a state dict key that identifies a library, and the function that converts its layers or model."""

    key_suffix: str
    read: Callable[..., list[ImportedLayer] | KANPreTrainedModel]


SOURCES = {
    "efficient-kan": Importer(efficient_kan.KEY_SUFFIX, efficient_kan.read_layers),
    "fastkan": Importer(fastkan.KEY_SUFFIX, fastkan.read_layers),
    "chebykan": Importer(chebykan.KEY_SUFFIX, chebykan.read_layers),
    "wav-kan": Importer(wavkan.KEY_SUFFIX, wavkan.read_layers),
    "pykan": Importer(pykan.KEY_SUFFIX, pykan.read_layers),
    "kat": Importer(kat.KEY_SUFFIX, kat.read_model),
}


def import_weights(path: str | os.PathLike[str], source: str, **options: str | int) -> KANPreTrainedModel:
    """Load weights saved by another KAN library. The layer sizes are inferred from the tensor shapes.

    Args:
        path: A state dict saved by `torch.save` or as `.safetensors`. For pykan, the prefix passed to `saveckpt`.
        source: The library: `efficient-kan`, `fastkan`, `chebykan`, `wav-kan`, `pykan`, or `kat` for the
            Kolmogorov-Arnold Transformer.
        **options: Settings that the file does not store. `wav-kan` requires `wavelet`. `efficient-kan` accepts
            `base`, the name of its base activation (`silu` by default). `kat` accepts `num_attention_heads` (by
            default, one for every 64 channels).

    Returns:
        A trainable `KAN` in evaluation mode, whose outputs equal those of the source model in evaluation mode. For
        `kat`, a `KANViTForImageClassification`.

    Raises:
        KanzooError: If the file is damaged, was not saved by `source`, or contains tensors of other modules.
    """
    check_choice("source", source, SOURCES)
    importer = SOURCES[source]
    option_names = list(inspect.signature(importer.read).parameters)[1:]
    for option in options:
        check_choice(f"{source} option", option, option_names)
    weights = SourceWeights.from_file(Path(path).expanduser())
    if not weights.find_prefixes(importer.key_suffix):
        raise KanzooError(f"{path} was not saved by {source}. {_describe_source_mismatch(weights, importer)}")
    try:
        result = importer.read(weights, **options)
        weights.check_all_tensors_used(source)
        return _build_model(result, weights.dtype) if isinstance(result, list) else result
    except KanzooError:
        raise
    except (RuntimeError, ValueError, IndexError, KeyError, TypeError) as error:
        raise KanzooError(
            f"The contents of {path} are not consistent with a {source} model: {summarize_error(error)}"
        ) from error


def _describe_source_mismatch(weights: SourceWeights, requested_importer: Importer) -> str:
    for source, importer in SOURCES.items():
        if weights.find_prefixes(importer.key_suffix):
            return f"Its keys match {source}: pass source={source!r}."
    return f"No key ends in {requested_importer.key_suffix}."


def _build_model(layers: list[ImportedLayer], dtype: torch.dtype) -> KAN:
    # Nothing is initialized on the meta device, so every tensor must come from an importer.
    with torch.device("meta"):
        model = KAN(KANConfig.from_specs([layer.spec for layer in layers]))
    state_dict = {
        f"layers.{index}.{name}": tensor.to(dtype, copy=True).contiguous()
        for index, layer in enumerate(layers)
        for name, tensor in layer.tensors.items()
    }
    model.load_state_dict(state_dict, assign=True)
    return model.eval()
