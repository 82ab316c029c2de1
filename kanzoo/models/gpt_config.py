"""The config of the GPT language model."""

from dataclasses import replace
from typing import Any, ClassVar

from transformers import LlamaConfig

from kanzoo.errors import KanzooError, check_choice, check_fraction
from kanzoo.layers.feedforward import FeedForwardFactory
from kanzoo.models.transformer import TransformerConfig

BACKBONES = ("llama", "gpt2")


class KANGPTConfig(TransformerConfig, LlamaConfig):
    """The config of `KANGPTForCausalLM`. Both backbones use the field names of `transformers.LlamaConfig`.

    Args:
        vocab_size: The number of tokens in the vocabulary.
        hidden_size: The size of the embeddings and hidden states.
        num_hidden_layers: The number of transformer blocks.
        num_attention_heads: The number of attention heads. It must divide `hidden_size`.
        max_position_embeddings: The context length, in tokens.
        tie_word_embeddings: Whether the output projection shares its weight with the input embedding.
        bos_token_id: The id of the beginning-of-sequence token.
        eos_token_id: The id, or ids, of the end-of-sequence token.
        backbone: `llama` (RoPE, RMSNorm, no biases) or `gpt2` (learned position embeddings, LayerNorm, biases).
        kan_attention: Whether the attention projections are also KAN layers.
        dropout: The dropout probability on the output of each feed-forward block. With `gpt2`, it also applies to the
            embeddings and the attention output.
        ffn: The kind of feed-forward block (`dense`, `shared`, `gated`, `single`, `gelu` or `swiglu`), or a list of
            kinds that repeats over the blocks.
        ffn_width: The hidden size of the feed-forward blocks, or a mapping from kind to hidden size. The default gives
            each block about `8 * hidden_size**2` parameters.
        groups: The number of learned functions in a `shared` block (8 by default) or a `gated` block (one per channel
            by default).
        ffn_init: The activation to which those functions are initialized. The default is `gelu` for `shared` and
            `silu` for `gated`.
        intermediate_size: Not used, and must be 1. Set `ffn_width` instead.
        basis: The basis of every KAN layer.
        basis_options: The options of `basis`, such as `{"grid_size": 8}`.
        format_version: The version of the saved format. Leave it at its default.
        **kwargs: The other arguments of `transformers.LlamaConfig`, such as `num_key_value_heads`.
    """

    model_type = "kan_gpt"

    vocab_size: int = 50257
    hidden_size: int = 768
    num_hidden_layers: int = 12
    num_attention_heads: int = 12
    max_position_embeddings: int = 1024
    tie_word_embeddings: bool = True
    bos_token_id: int | None = None
    eos_token_id: int | list[int] | None = None

    backbone: str = "llama"
    kan_attention: bool = False
    dropout: float = 0.0

    size_limits: ClassVar = TransformerConfig.size_limits | {"vocab_size": 1 << 24, "max_position_embeddings": 1 << 24}

    # Maps the attribute names that GPT-2's modules read to the fields of this config.
    attribute_map: ClassVar = {
        "n_embd": "hidden_size",
        "n_layer": "num_hidden_layers",
        "n_head": "num_attention_heads",
        "n_positions": "max_position_embeddings",
        "n_inner": "intermediate_size",
        "activation_function": "hidden_act",
        "layer_norm_epsilon": "rms_norm_eps",
        "attn_pdrop": "attention_dropout",
        "embd_pdrop": "dropout",
        "resid_pdrop": "dropout",
    }
    add_cross_attention: ClassVar = False
    reorder_and_upcast_attn: ClassVar = False
    scale_attn_by_inverse_layer_idx: ClassVar = False
    scale_attn_weights: ClassVar = True
    # Llama's tensor-parallel plan refers to layers of the MLP that is replaced.
    base_model_tp_plan: ClassVar = None

    def __post_init__(self, **kwargs: Any) -> None:
        for name in kwargs.keys() & self.attribute_map.keys():
            setattr(self, name, kwargs.pop(name))
        super().__post_init__(**kwargs)

    def resolve_fields(self) -> None:
        check_choice("backbone", self.backbone, BACKBONES)
        check_fraction("dropout", self.dropout)
        super().resolve_fields()
        head_size = self.head_dim or self.hidden_size // self.num_attention_heads
        if self.backbone == "llama" and head_size % 2:
            raise KanzooError(
                f"Rotary position embeddings need an even head size, not {head_size}: "
                f"make the width a multiple of {2 * self.num_attention_heads}."
            )

    def check_length(self, token_count: int) -> None:
        """Raise `KanzooError` if an input of `token_count` tokens exceeds the context length."""
        if token_count > self.max_position_embeddings:
            raise KanzooError(
                f"The input has {token_count} tokens, but this model's context is {self.max_position_embeddings}: "
                "shorten the input."
            )

    def create_block_factory(self) -> FeedForwardFactory:
        has_bias = self.backbone == "gpt2" or self.mlp_bias
        return replace(super().create_block_factory(), bias=has_bias, dropout=self.dropout)
