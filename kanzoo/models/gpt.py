"""A causal language model: transformers' Llama or GPT-2, with KAN feed-forward blocks."""

import functools
from typing import Any

from torch import Tensor, nn
from transformers import (
    AutoConfig,
    AutoModel,
    AutoModelForCausalLM,
    GPT2Model,
    LlamaForCausalLM,
    LlamaModel,
    LlamaPreTrainedModel,
)
from transformers.generation.candidate_generator import CandidateGenerator
from transformers.models.gpt2.modeling_gpt2 import GPT2Block
from transformers.models.llama.modeling_llama import LlamaDecoderLayer

from kanzoo.models.base import KANPreTrainedModel, mark_zero_initialized
from kanzoo.models.gpt_config import KANGPTConfig
from kanzoo.models.heads import SequenceClassifier, TextEncoder, TokenClassifier, register_text_classifiers
from kanzoo.models.transformer import TransformerBackbone


class _LanguageBackbone(TransformerBackbone):
    config: KANGPTConfig
    base_model_prefix = "model"

    def post_init(self) -> None:
        self.register_forward_pre_hook(_check_input_length, with_kwargs=True)
        super().post_init()


class KANLlamaModel(_LanguageBackbone, LlamaModel):
    def replace_attention_projections(self, block: LlamaDecoderLayer) -> None:
        if not self.config.kan_attention:
            return
        factory = self.config.create_block_factory()
        for name in ("q_proj", "k_proj", "v_proj", "o_proj"):
            linear = getattr(block.self_attn, name)
            setattr(block.self_attn, name, factory.build_kan_layer(linear.in_features, linear.out_features))
        mark_zero_initialized(block.self_attn.o_proj)


class KANGPT2Model(_LanguageBackbone, GPT2Model):
    @property
    def blocks(self) -> nn.ModuleList:
        return self.h

    def replace_attention_projections(self, block: GPT2Block) -> None:
        if not self.config.kan_attention:
            return
        factory = self.config.create_block_factory()
        hidden_size = self.config.hidden_size
        block.attn.c_attn = factory.build_kan_layer(hidden_size, 3 * hidden_size)
        block.attn.c_proj = mark_zero_initialized(factory.build_kan_layer(hidden_size, hidden_size))


class _GPTPreTrainedModel(KANPreTrainedModel, LlamaPreTrainedModel):
    config: KANGPTConfig

    @staticmethod
    def build_backbone(config: KANGPTConfig) -> _LanguageBackbone:
        return KANLlamaModel(config) if config.backbone == "llama" else KANGPT2Model(config)


class KANGPTModel(TextEncoder, _GPTPreTrainedModel):
    """A GPT without a head, which returns the features of every token. `transformers.AutoModel` loads this class.

    Args:
        config: The backbone, its sizes, the kind of feed-forward block and the basis.
    """

    config: KANGPTConfig


class KANGPTForSequenceClassification(SequenceClassifier, _GPTPreTrainedModel):
    """A GPT that classifies a sequence from the features of its last token.

    Args:
        config: The config of the GPT, with `num_labels` or `id2label`.
    """

    config: KANGPTConfig


class KANGPTForTokenClassification(TokenClassifier, _GPTPreTrainedModel):
    """A GPT that classifies each token.

    Args:
        config: The config of the GPT, with `num_labels` or `id2label`.
    """

    config: KANGPTConfig


class KANGPTForCausalLM(_GPTPreTrainedModel, LlamaForCausalLM):
    """A GPT language model with KAN feed-forward blocks.

    With either backbone, `forward` and `generate` are those of `transformers.LlamaForCausalLM`. `forward` takes
    `input_ids`, and optionally `attention_mask` and `labels`, of shape `(batch, tokens)`. It returns an output with
    `logits` of shape `(batch, tokens, vocab_size)` and, if `labels` is passed, the scalar `loss`.

    An input longer than `config.max_position_embeddings` raises `KanzooError`. `generate` may continue beyond that
    length, with a sliding window.

    Args:
        config: The backbone, its sizes, the kind of feed-forward block and the basis.
    """

    config: KANGPTConfig

    def __init__(self, config: KANGPTConfig) -> None:
        # Skips LlamaForCausalLM's constructor, which would build an unmodified backbone.
        LlamaPreTrainedModel.__init__(self, config)
        self.model = self.build_backbone(config)
        self.vocab_size = config.vocab_size
        self.lm_head = nn.Linear(config.hidden_size, config.vocab_size, bias=False)
        embedding_name = "embed_tokens" if config.backbone == "llama" else "wte"
        self._tied_weights_keys = {"lm_head.weight": f"model.{embedding_name}.weight"}
        self.post_init()

    # `generate` inspects this method's parameter names, which differ between transformers versions.
    @functools.wraps(LlamaForCausalLM.prepare_inputs_for_generation)
    def prepare_inputs_for_generation(self, input_ids: Tensor, **kwargs: Any) -> dict[str, Any]:
        context_length = self.config.max_position_embeddings
        if input_ids.shape[1] <= context_length or kwargs.get("is_first_iteration"):
            return super().prepare_inputs_for_generation(input_ids, **kwargs)
        # Beyond the context length, each token is predicted from the last `context_length` tokens, as in training.
        # The new cache is never read, but prompt lookup decoding requires one in every output.
        use_cache = kwargs.get("use_cache", True)
        inputs = {"input_ids": input_ids[:, -context_length:], "use_cache": use_cache, "logits_to_keep": 1}
        if (mask := kwargs.get("attention_mask")) is not None:
            mask = mask[:, -context_length:]
            inputs |= {"attention_mask": mask, "position_ids": (mask.cumsum(1) - 1).clamp(min=0)}
        return inputs

    def _get_candidate_generator(self, *args: Any, **kwargs: Any) -> CandidateGenerator:
        """End the draft tokens at the context length, beyond which one forward pass can verify only one token."""
        generator = super()._get_candidate_generator(*args, **kwargs)
        get_candidates = generator.get_candidates

        def get_candidates_in_context(input_ids: Tensor, **options: Any) -> tuple[Tensor, Tensor | None]:
            max_draft_length = self.config.max_position_embeddings - input_ids.shape[1]
            if max_draft_length <= 0:
                return input_ids, None
            candidate_ids, logits = get_candidates(input_ids, **options)
            candidate_ids = candidate_ids[:, : self.config.max_position_embeddings]
            return candidate_ids, None if logits is None else logits[:, :max_draft_length]

        generator.get_candidates = get_candidates_in_context
        return generator


def _check_input_length(backbone: _LanguageBackbone, args: tuple[Tensor | None, ...], kwargs: dict[str, Any]) -> None:
    for sequence in (*args[:1], kwargs.get("input_ids"), kwargs.get("inputs_embeds")):
        if sequence is not None and sequence.ndim > 1:
            backbone.config.check_length(sequence.shape[1])


AutoConfig.register(KANGPTConfig.model_type, KANGPTConfig, exist_ok=True)
AutoModel.register(KANGPTConfig, KANGPTModel, exist_ok=True)
register_text_classifiers(KANGPTForSequenceClassification, KANGPTForTokenClassification)
AutoModelForCausalLM.register(KANGPTConfig, KANGPTForCausalLM, exist_ok=True)
