"""Estimates and measures the memory that training needs.

An activation count is the number of values that one example saves for the backward pass. `--dry-run` prints an
estimate from a traced count. Before a run, `check_memory` takes a lower bound, so it never rejects a job that fits.
"""

from dataclasses import dataclass

import psutil
import torch
from accelerate import Accelerator
from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel

from kanzoo.errors import KanzooError
from kanzoo.layers.base import FunctionLayer
from kanzoo.training.settings import TrainSettings

_FLOAT32_BYTES = 4
_BFLOAT16_BYTES = 2
# The minimum number of hidden vectors that a transformer block saves per token, without activation checkpointing.
_MIN_VECTORS_PER_BLOCK = 8
# The minimum number of saved copies of a ConvNet's first feature map.
_MIN_FEATURE_MAP_COPIES = 3
# The number of copies of the logits in a traced activation count.
_TRACED_LOGIT_COPIES = 3


@dataclass(frozen=True)
class MemoryEstimate:
    """The memory of one process, without sharding.

    Attributes:
        state_bytes: The size of the weights, the gradients and the optimizer state.
        ema_bytes: The size of the moving average of the weights.
        activation_count: The number of values that one micro-batch saves for the backward pass.
    """

    state_bytes: int
    ema_bytes: int
    activation_count: float

    def get_activation_bytes(self, precision: str) -> float:
        return self.activation_count * (_BFLOAT16_BYTES if precision == "bf16" else _FLOAT32_BYTES)


def estimate_memory(
    model: PreTrainedModel, activations_per_example: float, settings: TrainSettings, world_size: int
) -> MemoryEstimate:
    """Estimate the memory to train `model`, which may be on the meta device, on each of `world_size` processes."""
    weight_bytes = _FLOAT32_BYTES * model.num_parameters()
    moment_count = 1 if settings.optimizer == "muon" else 2
    trained_bytes = weight_bytes
    if settings.only_functions:
        layers = nn.ModuleList(module for module in model.modules() if isinstance(module, FunctionLayer))
        trained_bytes = _FLOAT32_BYTES * sum(parameter.numel() for parameter in layers.parameters())
    return MemoryEstimate(
        state_bytes=weight_bytes + (1 + moment_count) * trained_bytes,
        ema_bytes=weight_bytes if settings.average else 0,
        activation_count=activations_per_example * settings.get_micro_batch_size(world_size),
    )


def check_memory(
    model: PreTrainedModel, activations_per_example: int, settings: TrainSettings, accelerator: Accelerator
) -> None:
    """Raise if the estimate for a lower bound on `activations_per_example` exceeds the device's free memory."""
    estimate = estimate_memory(model, activations_per_example, settings, accelerator.num_processes)
    state_bytes = estimate.state_bytes // (accelerator.num_processes if accelerator.is_fsdp2 else 1)
    activation_bytes = estimate.get_activation_bytes(accelerator.mixed_precision)
    device = accelerator.device
    free_bytes = torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else psutil.virtual_memory().available
    if state_bytes + activation_bytes <= free_bytes:
        return
    if state_bytes > free_bytes:
        advice = "make the model smaller, or shard it with FSDP2"
    else:
        advice = "raise --train.accumulation or lower --train.batch_size"
    raise KanzooError(
        f"This model is too large for memory: its {model.num_parameters():,} parameters take "
        f"{state_bytes / 1e9:,.1f} GB to train and a batch at least {activation_bytes / 1e9:,.1f} GB, "
        f"but {device} has {free_bytes / 1e9:,.1f} GB free. To fit, {advice}."
    )


def count_min_transformer_activations(config: PreTrainedConfig, token_count: int, recompute: bool) -> int:
    """Return a lower bound for a language model: each block's hidden vectors, and the logits with their gradient."""
    vectors_per_block = 1 if recompute else _MIN_VECTORS_PER_BLOCK
    return token_count * (vectors_per_block * config.num_hidden_layers * config.hidden_size + 2 * config.vocab_size)


def count_min_recurrent_activations(config: PreTrainedConfig, step_count: int) -> int:
    """Return a lower bound for a recurrent model: two hidden vectors per sequence, step and layer."""
    sequence_count = 1 if config.mix_series else len(config.columns)
    return sequence_count * step_count * 2 * config.num_hidden_layers * config.hidden_size


def count_min_image_activations(image_size: int, channel_count: int, features_per_pixel: int) -> int:
    """Return a lower bound for a classifier: the image, and the first feature map of `features_per_pixel` values."""
    return image_size**2 * (channel_count + _MIN_FEATURE_MAP_COPIES * features_per_pixel)


def count_checkpointed_activations(model: PreTrainedModel, traced_count: float) -> float:
    """Reduce the count that `compute_model_costs` traced to what activation checkpointing saves.

    That is the logits, the activations of one block, and the input of every block.
    """
    block_count = len(getattr(model.base_model, "blocks", ()))
    if not block_count:
        return traced_count
    logit_count = _TRACED_LOGIT_COPIES * getattr(model.config, "vocab_size", 0)
    return logit_count + (traced_count - logit_count) / block_count + block_count * model.config.hidden_size


def measure_memory_gb(device: torch.device) -> float:
    """Return a CUDA device's peak allocation since the last call, or else the process's current resident set size."""
    if device.type != "cuda":
        return psutil.Process().memory_info().rss / 1e9
    peak_bytes = torch.cuda.max_memory_allocated(device)
    torch.cuda.reset_peak_memory_stats(device)
    return peak_bytes / 1e9
