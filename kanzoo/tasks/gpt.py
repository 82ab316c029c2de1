"""The job that pretrains or fine-tunes a transformer language model."""

import copy
import logging
from dataclasses import dataclass, field
from typing import Any

import torch
from accelerate import Accelerator
from transformers import PreTrainedModel

from kanzoo.data.text.corpus import TextSettings, load_conversation_corpus, load_corpus
from kanzoo.data.text.tokenizers import Tokenizer
from kanzoo.errors import KanzooError, check_int
from kanzoo.models.gpt import KANGPTForCausalLM
from kanzoo.models.gpt_config import KANGPTConfig
from kanzoo.models.rnn import KANRNNForCausalLM
from kanzoo.tasks.conversation import ConversationTask
from kanzoo.tasks.language import LanguageTask
from kanzoo.tasks.language_models import (
    build_from_saved_config,
    check_vocabulary,
    is_causal_language_model,
    load_model,
    resolve_context,
)
from kanzoo.tasks.pretrained import apply_fine_tuning_settings, use_pretrained_tokenizer
from kanzoo.training.memory import check_memory, count_min_transformer_activations
from kanzoo.training.settings import TrainSettings
from kanzoo.training.task import Task

logger = logging.getLogger(__name__)


@dataclass
class GPTSettings:
    """The model settings.

    Args:
        ffn: The feed-forward kind (dense, shared, gated, single, gelu, swiglu), or a list that repeats over blocks.
        basis: The basis of every KAN layer.
        basis_options: The options of the basis, as in --model.basis_options.grid_size 8.
        backbone: The transformer architecture: llama or gpt2.
        layers: The number of transformer blocks (`num_hidden_layers`, `n_layer`).
        width: The size of the residual stream (`hidden_size`, `d_model`, `n_embd`).
        heads: The number of attention heads (`num_attention_heads`, `n_head`).
        context: The sequence length in tokens (`seq_len`, `max_position_embeddings`, `block_size`). When a
            pretrained model trains on conversations, the default stands for that model's context length.
        ffn_width: The hidden size of the feed-forward blocks (`intermediate_size`). By default every kind gets
            8 * width^2 parameters.
        groups: The number of functions in a shared block (8 by default) or a gated block (one per channel).
        kan_attention: Whether the attention projections are KAN layers too.
        tie_embeddings: Whether the output head shares its weights with the embedding (`tie_word_embeddings`).
        dropout: The dropout probability of the attention weights and of each block's output.
        pretrained: The model to fine-tune (`model_name_or_path`): a bundled name, or the directory or Hub id of any
            causal language model. It determines every model setting except context.
    """

    ffn: str | list[str] = "dense"
    basis: str = "bspline"
    basis_options: dict[str, Any] = field(default_factory=dict)
    backbone: str = "llama"
    layers: int = 4
    width: int = 128
    heads: int = 2
    context: int = 64
    ffn_width: int | None = None
    groups: int | None = None
    kan_attention: bool = False
    tie_embeddings: bool = True
    dropout: float = 0.0
    pretrained: str | None = None

    def create_config(self, vocab_size: int = 257, separator_id: int = 256) -> KANGPTConfig:
        """Return the model config. The defaults of `vocab_size` and `separator_id` are those of the byte tokenizer."""
        for name in ("layers", "width", "heads", "context"):
            check_int(f"model.{name}", getattr(self, name))
        return KANGPTConfig(
            ffn=copy.copy(self.ffn),
            basis=self.basis,
            basis_options=copy.deepcopy(self.basis_options),
            backbone=self.backbone,
            num_hidden_layers=self.layers,
            hidden_size=self.width,
            num_attention_heads=self.heads,
            max_position_embeddings=self.context,
            ffn_width=self.ffn_width,
            groups=self.groups,
            kan_attention=self.kan_attention,
            tie_word_embeddings=self.tie_embeddings,
            dropout=self.dropout,
            attention_dropout=self.dropout,
            vocab_size=vocab_size,
            bos_token_id=separator_id,
            eos_token_id=separator_id,
        )


@dataclass
class GPTJob:
    """Pretrains a GPT with KAN blocks, or its MLP baseline, on text."""

    model: GPTSettings = field(default_factory=GPTSettings)
    data: TextSettings = field(default_factory=TextSettings)
    train: TrainSettings = field(default_factory=TrainSettings)

    def build_meta_model(self) -> PreTrainedModel:
        """Build the model without reading data, with an estimated vocabulary size."""
        self.data.check()
        return self._build_model(self.data.estimate_vocab_size(), separator_id=0)

    def create_task(self, accelerator: Accelerator) -> Task:
        with torch.device("meta"):
            meta_model = self.build_meta_model()
        # This check precedes any download. The sequence length depends on the kind of data, so it is repeated.
        self._check_memory(meta_model, 1, accelerator)
        if self.data.has_conversations():
            return self._create_conversation_task(meta_model, accelerator)
        context = self.model.context
        self._check_memory(meta_model, context, accelerator)
        corpus = load_corpus(self.data, context, self.train.count_examples())
        data_summary = f"{len(corpus.train):,} training and {len(corpus.validation) - 1:,} validation tokens"
        return LanguageTask(self._initialize_model(corpus.tokenizer, data_summary), corpus, context)

    def _create_conversation_task(self, meta_model: PreTrainedModel, accelerator: Accelerator) -> ConversationTask:
        # The default context suits small models that train from scratch, and would truncate most conversations.
        uses_model_context = self.model.pretrained is not None and self.model.context == GPTSettings.context
        context = resolve_context(meta_model, None if uses_model_context else self.model.context)
        corpus = load_conversation_corpus(self.data, context)
        self._check_memory(meta_model, corpus.train.get_mean_length(), accelerator)
        data_summary = f"{len(corpus.train):,} training and {len(corpus.validation):,} validation examples"
        return ConversationTask(self._initialize_model(corpus.tokenizer, data_summary), corpus, self.train.batch_size)

    def _check_memory(self, meta_model: PreTrainedModel, token_count: int, accelerator: Accelerator) -> None:
        config = meta_model.config.get_text_config()
        activations = count_min_transformer_activations(config, token_count, self.train.recompute)
        check_memory(meta_model, activations, self.train, accelerator)

    def _initialize_model(self, tokenizer: Tokenizer, data_summary: str) -> PreTrainedModel:
        """Build the model with the run's seed, and log its size with `data_summary`."""
        torch.manual_seed(self.train.seed)
        model = self._build_model(tokenizer.size, tokenizer.end_of_text)
        if self.model.pretrained is not None:
            check_vocabulary(model, tokenizer, self.model.pretrained)
        size_summary = f"{model.num_parameters():,} parameters"
        if count := sum(weight.numel() for name, weight in model.named_parameters() if ".mlp." in name):
            size_summary += f", {count:,} of them feed-forward"
        logger.info(f"{size_summary}; {data_summary}.")
        return model

    def _build_model(self, vocab_size: int, separator_id: int) -> PreTrainedModel:
        if self.model.pretrained is None:
            return KANGPTForCausalLM(self.model.create_config(vocab_size, separator_id))
        name_or_path = apply_fine_tuning_settings(self.model, self.train, overridable_settings=["context"])
        is_meta = torch.get_default_device().type == "meta"
        model = build_from_saved_config(name_or_path) if is_meta else load_model(name_or_path)
        if not is_causal_language_model(model) or isinstance(model, KANRNNForCausalLM):
            raise KanzooError(f"{name_or_path} holds a {type(model).__name__}, which this job does not train.")
        resolve_context(model, self.model.context)
        use_pretrained_tokenizer(self.data, name_or_path)
        return model
