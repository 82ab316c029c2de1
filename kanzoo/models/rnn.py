"""A recurrent language model. In `generate`, its fixed-size recurrent state replaces the key-value cache."""

import os
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn
from transformers import AutoModel, AutoModelForCausalLM, GenerationMixin
from transformers.generation.utils import ALL_CACHE_NAMES
from transformers.utils import ModelOutput

from kanzoo.errors import KanzooError
from kanzoo.layers.cells import State
from kanzoo.models.forecaster import KANRNNForForecasting
from kanzoo.models.heads import SequenceClassifier, TextEncoder, TokenClassifier, register_text_classifiers
from kanzoo.models.rnn_base import RecurrentPreTrainedModel, run_recurrent_stack
from kanzoo.models.rnn_config import KANRNNConfig

# The key under which the installed version of `generate` looks for the cache that beam search reorders.
_CACHE_KEY = ALL_CACHE_NAMES[0]


@dataclass
class RecurrentOutput(ModelOutput):
    """The output of the recurrent language model, or of its backbone."""

    loss: Tensor | None = None
    logits: Tensor | None = None
    last_hidden_state: Tensor | None = None
    state: State | None = None
    hidden_states: tuple[Tensor, ...] | None = None


class _RecurrentBackbone(nn.Module):
    def __init__(self, config: KANRNNConfig) -> None:
        super().__init__()
        self.config = config
        self.embed_tokens = nn.Embedding(config.vocab_size, config.embedding_size)
        self.recurrent = config.build_recurrent_stack()
        self.dropout = nn.Dropout(config.dropout)

    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        state: State | None = None,
        inputs_embeds: Tensor | None = None,
        output_hidden_states: bool | None = None,
        **_: Any,
    ) -> RecurrentOutput:
        if (input_ids is None) == (inputs_embeds is None):
            raise KanzooError("Pass exactly one of input_ids and inputs_embeds.")
        x = self.embed_tokens(input_ids) if inputs_embeds is None else inputs_embeds
        if x.ndim != 3 or x.shape[-1] != self.config.embedding_size:
            raise KanzooError(
                f"input_ids must be (batch, tokens), and inputs_embeds (batch, tokens, {self.config.embedding_size}), "
                f"but the embeddings have shape {tuple(x.shape)}."
            )
        if output_hidden_states is None:
            output_hidden_states = self.config.output_hidden_states
        mask = None if attention_mask is None else attention_mask[:, -x.shape[1] :].bool()
        outputs, final_state = run_recurrent_stack(self.recurrent, x, state, mask, output_hidden_states)
        last_hidden_state = self.dropout(outputs[-1])
        hidden_states = (x, *outputs[:-1], last_hidden_state) if output_hidden_states else None
        return RecurrentOutput(last_hidden_state=last_hidden_state, state=final_state, hidden_states=hidden_states)


class _RecurrentTextModel(RecurrentPreTrainedModel):
    @staticmethod
    def build_backbone(config: KANRNNConfig) -> _RecurrentBackbone:
        return _RecurrentBackbone(config)


class KANRNNModel(TextEncoder, _RecurrentTextModel):
    """A recurrent text model without a head, which returns the features of every token, and its final `state`.

    Args:
        config: The recurrent cell, its sizes, the vocabulary size and the basis.
    """

    config: KANRNNConfig


class KANRNNForSequenceClassification(SequenceClassifier, _RecurrentTextModel):
    """A recurrent model that classifies a sequence from the features of its last token.

    Args:
        config: The config of the recurrent model, with `num_labels` or `id2label`.
    """

    config: KANRNNConfig


class KANRNNForTokenClassification(TokenClassifier, _RecurrentTextModel):
    """A recurrent model that classifies each token.

    Args:
        config: The config of the recurrent model, with `num_labels` or `id2label`.
    """

    config: KANRNNConfig


class KANRNNForCausalLM(RecurrentPreTrainedModel, GenerationMixin):
    """A language model built on a recurrent KAN. It supports `generate`, including beam search.

    Args:
        config: The recurrent cell, its sizes, the vocabulary size and the basis.
    """

    base_model_prefix = "model"

    def __init__(self, config: KANRNNConfig) -> None:
        super().__init__(config)
        self.model = _RecurrentBackbone(config)
        self.lm_head = nn.Linear(config.hidden_size, config.vocab_size, bias=False)
        self.post_init()

    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        state: State | None = None,
        labels: Tensor | None = None,
        inputs_embeds: Tensor | None = None,
        output_hidden_states: bool | None = None,
        **kwargs: Any,
    ) -> RecurrentOutput:
        """Compute the logits of the next token at every position.

        Args:
            input_ids: Token ids of shape `(batch, tokens)`.
            attention_mask: 1 for tokens and 0 for padding, of shape `(batch, tokens)`. Padding does not change the
                state.
            state: The `state` of an earlier output, to continue that sequence.
            labels: Token ids of shape `(batch, tokens)`, to compute the loss. They are shifted inside the model, and
                -100 is ignored.
            inputs_embeds: Embeddings of shape `(batch, tokens, embedding_size)`, instead of `input_ids`.
            output_hidden_states: Whether to return `hidden_states`: the embeddings, then each layer's output of shape
                `(batch, tokens, hidden_size)`. The default is `config.output_hidden_states`.
            **kwargs: Passed to transformers' loss function.

        Returns:
            An output with `logits` of shape `(batch, tokens, vocab_size)`, the final `state` as a tuple of tensors of
            shape `(num_hidden_layers, batch, ...)` and, if `labels` is passed, the scalar `loss`.
        """
        output = self.model(input_ids, attention_mask, state, inputs_embeds, output_hidden_states)
        logits = self.lm_head(output.last_hidden_state)
        loss = None if labels is None else self.loss_function(logits, labels, self.config.vocab_size, **kwargs)
        return RecurrentOutput(loss=loss, logits=logits, state=output.state, hidden_states=output.hidden_states)

    @classmethod
    def _supports_default_dynamic_cache(cls) -> bool:
        return False

    def prepare_inputs_for_generation(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        inputs_embeds: Tensor | None = None,
        **kwargs: Any,
    ) -> dict[str, Any]:
        inputs = {"output_hidden_states": kwargs.get("output_hidden_states")}
        if kwargs.get("use_cache", True) and kwargs.get(_CACHE_KEY) is not None:
            return inputs | {"input_ids": input_ids[:, -1:], "state": kwargs[_CACHE_KEY]}
        inputs |= {"attention_mask": attention_mask, "state": kwargs.get("state")}
        if inputs_embeds is None:
            return inputs | {"input_ids": input_ids}
        # `generate` always uses the cache with `inputs_embeds`, so this is its first step.
        return inputs | {"inputs_embeds": inputs_embeds}

    def _update_model_kwargs_for_generation(
        self, outputs: RecurrentOutput, model_kwargs: dict[str, Any], **kwargs: Any
    ) -> dict[str, Any]:
        # Some versions of transformers would store `outputs.state` under a different key.
        outputs_without_state = RecurrentOutput(logits=outputs.logits)
        model_kwargs = super()._update_model_kwargs_for_generation(outputs_without_state, model_kwargs, **kwargs)
        return model_kwargs | {_CACHE_KEY: outputs.state}

    def _reorder_cache(self, state: State, beam_indices: Tensor) -> State:
        return tuple(tensor.index_select(1, beam_indices) for tensor in state)


class _AutoRecurrentModel:
    """Selects the class for `AutoModel`, which maps a config class to one model class. A forecaster stays whole."""

    config_class = KANRNNConfig

    @staticmethod
    def _select_class(config: KANRNNConfig) -> type[RecurrentPreTrainedModel]:
        return KANRNNForForecasting if KANRNNForForecasting.__name__ in (config.architectures or ()) else KANRNNModel

    @classmethod
    def from_pretrained(
        cls, name_or_path: str | os.PathLike[str], *args: Any, config: KANRNNConfig, **kwargs: Any
    ) -> Any:
        return cls._select_class(config).from_pretrained(name_or_path, *args, config=config, **kwargs)

    @classmethod
    def _from_config(cls, config: KANRNNConfig, **kwargs: Any) -> RecurrentPreTrainedModel:
        return cls._select_class(config)._from_config(config, **kwargs)


AutoModel.register(KANRNNConfig, _AutoRecurrentModel, exist_ok=True)
register_text_classifiers(KANRNNForSequenceClassification, KANRNNForTokenClassification)
AutoModelForCausalLM.register(KANRNNConfig, KANRNNForCausalLM, exist_ok=True)
