"""The text models without a language modeling head: features, sequence classification and token classification.

Each class is listed before a base class that supplies `build_backbone`, so the GPT and the RNN share them. The backbone
is `self.model`, as in the language models, so that each loads the others' backbone weights.
"""

import logging
import os
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from transformers import AutoModelForSequenceClassification, AutoModelForTokenClassification, PreTrainedConfig
from transformers.modeling_outputs import SequenceClassifierOutput, TokenClassifierOutput
from transformers.utils import ModelOutput, can_return_tuple

from kanzoo.errors import KanzooError
from kanzoo.models.base import KANPreTrainedModel

logger = logging.getLogger(__name__)

_HEAD_NAMES = ("lm_head", "score", "classifier")


class _TextModel(KANPreTrainedModel):
    """A backbone, and a linear head named `head_name` unless that is `None`."""

    base_model_prefix = "model"
    head_name: ClassVar[str | None] = None
    # The losses are means over one batch, so transformers' `Trainer` must divide them by the accumulation steps.
    accepts_loss_kwargs = False

    def __init__(self, config: PreTrainedConfig) -> None:
        super().__init__(config)
        self.model = self.build_backbone(config)
        self._keys_to_ignore_on_load_unexpected = {rf"^{name}\." for name in _HEAD_NAMES if name != self.head_name}
        if self.head_name is not None:
            self.num_labels = config.num_labels
            self.add_module(self.head_name, nn.Linear(config.hidden_size, config.num_labels))
            # If this class saved the model, a missing head means that the file is damaged.
            if self._has_new_head():
                self._keys_to_ignore_on_load_missing = {rf"^{self.head_name}\."}
        self.post_init()

    def _has_new_head(self) -> bool:
        return self.head_name is not None and type(self).__name__ not in (self.config.architectures or ())

    @classmethod
    def from_pretrained(cls, name_or_path: str | os.PathLike[str], *args: Any, **kwargs: Any) -> Any:
        """Load a saved model that has this backbone and any head. A head that it lacks is initialized randomly.

        Args:
            name_or_path: A model directory or a Hub id.
            *args: Passed to `KANPreTrainedModel.from_pretrained`.
            **kwargs: Passed to `KANPreTrainedModel.from_pretrained`, such as `num_labels`.

        Returns:
            The model in evaluation mode, or `(model, loading_info)` if `output_loading_info` is true.
        """
        result = super().from_pretrained(name_or_path, *args, **kwargs)
        model = result[0] if kwargs.get("output_loading_info") else result
        if model._has_new_head():
            logger.warning("%s has no %s head, so it is initialized randomly: train it.", name_or_path, cls.__name__)
        return result

    def _run_backbone(
        self, input_ids: Tensor | None, attention_mask: Tensor | None, inputs_embeds: Tensor | None, **kwargs: Any
    ) -> ModelOutput:
        # A GPT-2 backbone would add the embeddings of `token_type_ids`, which some tokenizers return.
        kwargs.pop("token_type_ids", None)
        kwargs.setdefault("use_cache", False)
        sequence = input_ids if inputs_embeds is None else inputs_embeds
        if sequence is not None and attention_mask is not None and attention_mask.shape == sequence.shape[:2]:
            # Left padding must not shift the learned position embeddings.
            kwargs.setdefault("position_ids", (attention_mask.long().cumsum(1) - 1).clamp(min=0))
        return self.model(
            input_ids=input_ids, attention_mask=attention_mask, inputs_embeds=inputs_embeds, return_dict=True, **kwargs
        )


class TextEncoder(_TextModel):
    """A backbone without a head."""

    @can_return_tuple
    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        inputs_embeds: Tensor | None = None,
        **kwargs: Any,
    ) -> ModelOutput:
        """Compute the features of every token.

        Args:
            input_ids: Token ids of shape `(batch, tokens)`.
            attention_mask: 1 for tokens and 0 for padding, of shape `(batch, tokens)`.
            inputs_embeds: Embeddings of shape `(batch, tokens, embedding_size)`, instead of `input_ids`.
            **kwargs: Passed to the backbone, such as `output_hidden_states`.

        Returns:
            An output with `last_hidden_state` of shape `(batch, tokens, hidden_size)`.
        """
        return self._run_backbone(input_ids, attention_mask, inputs_embeds, **kwargs)


class SequenceClassifier(_TextModel):
    """A backbone, and a linear head on the features of the last token that is not padding."""

    head_name = "score"

    @can_return_tuple
    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        inputs_embeds: Tensor | None = None,
        labels: Tensor | None = None,
        **kwargs: Any,
    ) -> SequenceClassifierOutput:
        """Classify each sequence.

        Args:
            input_ids: Token ids of shape `(batch, tokens)`.
            attention_mask: 1 for tokens and 0 for padding, of shape `(batch, tokens)`. By default, the tokens that
                equal `config.pad_token_id` are padding.
            inputs_embeds: Embeddings of shape `(batch, tokens, embedding_size)`, instead of `input_ids`.
            labels: To compute the loss: class indices of shape `(batch,)` or, for regression and multi-label
                classification (`config.problem_type`), floats of shape `(batch, num_labels)`.
            **kwargs: Passed to the backbone, such as `output_hidden_states`.

        Returns:
            An output with `logits` of shape `(batch, num_labels)` and, if `labels` is passed, the scalar `loss`.
        """
        if attention_mask is None and input_ids is not None and self.config.pad_token_id is not None:
            attention_mask = (input_ids != self.config.pad_token_id).long()
        output = self._run_backbone(input_ids, attention_mask, inputs_embeds, **kwargs)
        features = output.last_hidden_state
        if attention_mask is None:
            last_features = features[:, -1]
        else:
            if attention_mask.shape != features.shape[:2]:
                raise KanzooError(
                    f"attention_mask must have shape {tuple(features.shape[:2])}, not {tuple(attention_mask.shape)}."
                )
            # The cumulative sum first reaches its maximum at the last unmasked token.
            last_indices = attention_mask.long().cumsum(1).argmax(1)
            last_features = features[torch.arange(len(features), device=features.device), last_indices]
        logits = self.score(last_features)
        loss = None if labels is None else self.loss_function(labels=labels, pooled_logits=logits, config=self.config)
        return SequenceClassifierOutput(loss, logits, output.hidden_states, output.get("attentions"))


class TokenClassifier(_TextModel):
    """A backbone, and a linear head on the features of every token."""

    head_name = "classifier"

    @can_return_tuple
    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        inputs_embeds: Tensor | None = None,
        labels: Tensor | None = None,
        **kwargs: Any,
    ) -> TokenClassifierOutput:
        """Classify each token, from that token and the earlier ones.

        Args:
            input_ids: Token ids of shape `(batch, tokens)`.
            attention_mask: 1 for tokens and 0 for padding, of shape `(batch, tokens)`.
            inputs_embeds: Embeddings of shape `(batch, tokens, embedding_size)`, instead of `input_ids`.
            labels: Class indices of shape `(batch, tokens)`, to compute the loss. -100 is ignored.
            **kwargs: Passed to the backbone, such as `output_hidden_states`.

        Returns:
            An output with `logits` of shape `(batch, tokens, num_labels)` and, if `labels` is passed, the scalar
            `loss`.
        """
        output = self._run_backbone(input_ids, attention_mask, inputs_embeds, **kwargs)
        logits = self.classifier(output.last_hidden_state)
        loss = None if labels is None else self.loss_function(logits, labels, self.config)
        return TokenClassifierOutput(loss, logits, output.hidden_states, output.get("attentions"))


def register_text_classifiers(sequence_class: type[SequenceClassifier], token_class: type[TokenClassifier]) -> None:
    """Register both classes with transformers' auto classes."""
    AutoModelForSequenceClassification.register(sequence_class.config_class, sequence_class, exist_ok=True)
    AutoModelForTokenClassification.register(token_class.config_class, token_class, exist_ok=True)
