"""Supervised fine-tuning of a causal language model on conversations, with the loss on the answers only."""

from collections.abc import Iterable, Iterator

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel, PreTrainedTokenizerFast

from kanzoo.data.order import get_shuffled_indices
from kanzoo.data.text.conversation_corpus import ConversationCorpus, ConversationExamples, tokenize_conversations
from kanzoo.data.text.conversations import get_chat_template
from kanzoo.data.text.corpus import TextSettings
from kanzoo.tasks.language import IGNORE_INDEX, NextTokenEvaluator, NextTokenTask, compute_target_nats
from kanzoo.training.task import Batch, Evaluator

# Compiled regions have static shapes, so their inputs are padded to a power of two that is at least this.
_MIN_COMPILED_LENGTH = 128


def _load_batch(examples: ConversationExamples, indices: np.ndarray, input_length: int) -> Batch:
    """Return the input ids, the target ids and the answers' size in bytes.

    A causal model needs no attention mask for padding on the right.
    """
    batch = examples.read_batch(indices, input_length + 1)
    ids = batch.ids.astype(np.int64)
    targets = np.where(batch.is_target, ids, IGNORE_INDEX)
    return torch.tensor(ids[:, :-1]), torch.tensor(targets[:, 1:]), torch.tensor(batch.byte_counts.sum())


class ConversationEvaluator(NextTokenEvaluator):
    """Evaluates the answer tokens of every example."""

    def __init__(self, model: PreTrainedModel, examples: ConversationExamples) -> None:
        self.model = model
        self.examples = examples

    def __len__(self) -> int:
        return len(self.examples)

    def iterate_batches(self, requests: Iterable[range]) -> Iterator[Batch]:
        for indices in map(np.array, requests):
            yield _load_batch(self.examples, indices, int(self.examples.lengths[indices].max()) - 1)


class ConversationTask(NextTokenTask):
    """Minimizes the mean loss over all answer tokens in a step of `batch_size` examples."""

    def __init__(self, model: PreTrainedModel, corpus: ConversationCorpus, batch_size: int) -> None:
        super().__init__(model, corpus.tokenizer)
        self.corpus = corpus
        self.batch_size = batch_size
        self.is_compiled = False
        self.units_per_example = corpus.train.get_mean_length()
        self.validation = ConversationEvaluator(model, corpus.validation)
        self.identity = {
            "the conversations or their tokenizer": corpus.train.fingerprint,
            "the validation conversations": corpus.validation.fingerprint,
        }

    def iterate_batches(self, requests: Iterable[range], seed: int) -> Iterator[Batch]:
        examples = self.corpus.train
        for positions in requests:
            _, indices = get_shuffled_indices(positions, len(examples), seed)
            input_length = int(examples.lengths[indices].max()) - 1
            if self.is_compiled:
                padded_length = max(_MIN_COMPILED_LENGTH, 1 << (input_length - 1).bit_length())
                input_length = min(padded_length, self.corpus.context)
            inputs, targets, _ = _load_batch(examples, indices, input_length)
            # The trainer weights a micro-batch by its examples. Dividing by the mean target count of the whole step
            # gives every token the same weight, for any accumulation and number of processes.
            step_start = positions.start - positions.start % self.batch_size
            _, step_indices = get_shuffled_indices(range(step_start, step_start + self.batch_size), len(examples), seed)
            divisor = len(positions) * examples.target_counts[step_indices].mean()
            yield inputs, targets, torch.tensor(divisor, dtype=torch.float32)

    def forward(self, *batch: Tensor) -> Tensor:
        inputs, targets, divisor = batch
        return compute_target_nats(self.model, inputs, targets, self.loss_function) / divisor

    def count_training_examples(self) -> int:
        return len(self.corpus.train)

    def create_test_evaluator(self, data: TextSettings) -> Evaluator | None:
        if (split := data.load_splits().get("test")) is None:
            return None
        return ConversationEvaluator(
            self.model, tokenize_conversations(split, self.tokenizer, self.corpus.context, "test")
        )

    def compile_regions(self) -> None:
        super().compile_regions()
        self.is_compiled = True

    def create_saved_tokenizer(self) -> PreTrainedTokenizerFast:
        tokenizer = super().create_saved_tokenizer()
        if not tokenizer.chat_template:
            tokenizer.chat_template = get_chat_template(self.tokenizer)
            # The template spells out the end-of-text token.
            tokenizer.split_special_tokens = tokenizer.init_kwargs["split_special_tokens"] = False
        return tokenizer
