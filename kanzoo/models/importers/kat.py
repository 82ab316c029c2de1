"""Imports the Kolmogorov-Arnold Transformer (KAT): timm's ViT, with two rational activations in each block."""

import math

import torch
from torch import Tensor

import kanzoo.layers.kat  # noqa: F401  (registers the feed-forward kind)
from kanzoo.bases.registry import RATIONAL
from kanzoo.errors import KanzooError
from kanzoo.models.importers.weights import SourceWeights
from kanzoo.models.vit import KANViTConfig, KANViTForImageClassification

KEY_SUFFIX = "act1.weight_denominator"

# The file does not store these. They are the same in the tiny, small and base models.
_HEAD_SIZE = 64
_LAYER_NORM_EPSILON = 1e-6
# kanzoo's rational functions are polynomials in `x / 4`. These are the degrees of their coefficients.
_INPUT_SCALE = 4.0
_COEFFICIENT_DEGREES = (0, 1, 2, 3, 4, 5, 1, 2, 3, 4)

# Each maps the name of a module with a weight and a bias to its name in KAT.
_OUTER_MODULES = {
    "vit.embeddings.patch_embeddings.projection": "patch_embed.proj",
    "vit.layernorm": "norm",
    "classifier": "head",
}
_BLOCK_MODULES = {
    "layernorm_before": "norm1",
    "attention.o_proj": "attn.proj",
    "layernorm_after": "norm2",
    "mlp.between.block.up": "mlp.fc1",
    "mlp.between.block.down": "mlp.fc2",
}


def read_model(weights: SourceWeights, num_attention_heads: int | None = None) -> KANViTForImageClassification:
    block_count = len(weights.find_prefixes(KEY_SUFFIX))
    tensors = _pop_modules(weights, _OUTER_MODULES, "")
    tensors["vit.embeddings.cls_token"] = weights.pop_tensor("cls_token")
    tensors["vit.embeddings.position_embeddings"] = weights.pop_tensor("pos_embed")
    for index in range(block_count):
        block_tensors = _pop_block(weights, f"blocks.{index}.")
        tensors |= {f"vit.layers.{index}.{name}": tensor for name, tensor in block_tensors.items()}
    model = KANViTForImageClassification(_infer_config(tensors, block_count, num_attention_heads))
    model.to(weights.dtype).load_state_dict(tensors)
    return model.eval()


def _pop_modules(weights: SourceWeights, source_names: dict[str, str], prefix: str) -> dict[str, Tensor]:
    return {
        f"{name}.{parameter}": weights.pop_tensor(f"{prefix}{source_name}.{parameter}")
        for name, source_name in source_names.items()
        for parameter in ("weight", "bias")
    }


def _pop_block(weights: SourceWeights, prefix: str) -> dict[str, Tensor]:
    tensors = _pop_modules(weights, _BLOCK_MODULES, prefix)
    for parameter in ("weight", "bias"):
        chunks = weights.pop_tensor(f"{prefix}attn.qkv.{parameter}").chunk(3)
        tensors |= {f"attention.{name}_proj.{parameter}": chunk for name, chunk in zip("qkv", chunks, strict=True)}
    for name, source_name in (("input_activation", "act1"), ("between", "act2")):
        denominators = weights.pop_tensor(f"{prefix}mlp.{source_name}.weight_denominator")
        # KAT's groups share one numerator.
        numerators = weights.pop_tensor(f"{prefix}mlp.{source_name}.weight_numerator").expand(len(denominators), -1)
        scales = _INPUT_SCALE ** denominators.new_tensor(_COEFFICIENT_DEGREES)
        tensors[f"mlp.between.block.{name}.coefficients"] = (torch.cat([numerators, denominators], dim=1) * scales).T
    return tensors


def _infer_config(tensors: dict[str, Tensor], block_count: int, head_count: int | None) -> KANViTConfig:
    hidden_size, channel_count, patch_size, _ = tensors["vit.embeddings.patch_embeddings.projection.weight"].shape
    if head_count is None and hidden_size % _HEAD_SIZE:
        raise KanzooError(f"The width {hidden_size} is not a multiple of {_HEAD_SIZE}: pass num_attention_heads.")
    patch_count = tensors["vit.embeddings.position_embeddings"].shape[1] - 1
    return KANViTConfig(
        hidden_size=hidden_size,
        num_hidden_layers=block_count,
        num_attention_heads=hidden_size // _HEAD_SIZE if head_count is None else head_count,
        image_size=math.isqrt(patch_count) * patch_size,
        patch_size=patch_size,
        num_channels=channel_count,
        num_labels=len(tensors["classifier.bias"]),
        layer_norm_eps=_LAYER_NORM_EPSILON,
        ffn="kat",
        ffn_width=len(tensors["vit.layers.0.mlp.between.block.up.bias"]),
        groups=tensors["vit.layers.0.mlp.between.block.between.coefficients"].shape[1],
        basis=RATIONAL,
    )
