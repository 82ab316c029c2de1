"""Creates a synthetic input for any kanzoo model, and for most other transformers models."""

import inspect
import math
from contextlib import suppress

import torch
from torch import Tensor
from transformers import PreTrainedModel

_DEFAULT_IMAGE_SIZE = 224
_AUDIO_SAMPLE_COUNT = 4000
# A prime, so that the token axis is unlikely to have the size of a channel axis.
_ARGUMENT_TOKEN_COUNT = 11
_INPUT_NAMES = ("input_ids", "pixel_values", "input_values", "input_features")


def create_example_input(model: PreTrainedModel, batch_size: int = 1, token_count: int = 12) -> Tensor:
    """Return a deterministic main input for `model`, with values that vary between elements.

    `token_count` applies to language models, and is limited to `max_position_embeddings`.
    """
    return _create_input(model, model.main_input_name, batch_size, token_count)


def list_example_arguments(model: PreTrainedModel) -> list[dict[str, Tensor]]:
    """Return keyword arguments that `model` may accept: with every modality that it takes, then with only one."""
    parameter_names = inspect.signature(model.forward).parameters
    inputs = {}
    for name in dict.fromkeys([model.main_input_name, *_INPUT_NAMES]):
        # The config lacks the sizes of an input that the model does not use.
        with suppress(AttributeError, TypeError):
            if name in parameter_names or name == model.main_input_name:
                inputs[name] = _create_input(model, name, 1, _ARGUMENT_TOKEN_COUNT)
    candidates = [inputs] + [{name: x} for name, x in inputs.items() if len(inputs) > 1]
    if "decoder_input_ids" in parameter_names:
        decoder_input_ids = torch.zeros(1, 3, dtype=torch.long, device=model.device)
        return [arguments | {"decoder_input_ids": decoder_input_ids} for arguments in candidates]
    return candidates


def _create_input(model: PreTrainedModel, name: str, batch_size: int, token_count: int) -> Tensor:
    if name == "input_ids":
        config = model.config.get_text_config()
        context_length = getattr(config, "max_position_embeddings", None) or 0
        token_count = min(token_count, context_length) if context_length > 0 else token_count
        indices = torch.arange(batch_size * token_count, device=model.device).view(batch_size, -1)
        # The constants here and below are arbitrary, but the reference outputs of the bundled models depend on them.
        return (indices * 37 + 5) % config.vocab_size
    shape = _get_example_shape(model, name)
    indices = torch.arange(batch_size * math.prod(shape), dtype=torch.float64, device="cpu")
    return (0.7 * indices + 1).sin().view(batch_size, *shape).to(model.device, model.dtype)


def _get_example_shape(model: PreTrainedModel, name: str) -> list[int]:
    """Return the shape of the floating-point input `name`, without the batch dimension."""
    config = model.config
    if name == "pixel_values":
        if input_size := getattr(config, "pretrained_cfg", {}).get("input_size"):  # A timm model.
            return list(input_size)
        config = getattr(config, "vision_config", None) or getattr(config, "encoder", None) or config
        size = getattr(config, "image_size", None) or _DEFAULT_IMAGE_SIZE
        return [getattr(config, "num_channels", 3), *([size, size] if isinstance(size, int) else size)]
    if name == "input_values":
        return [_AUDIO_SAMPLE_COUNT]
    if name == "input_features":
        return [config.num_mel_bins, 2 * config.max_source_positions]
    if name == "past_values":
        return [config.window, len(config.columns)]
    if name == "points":
        return [len(config.coordinates)]
    return [config.in_features or config.layers[0]["in_features"]]
