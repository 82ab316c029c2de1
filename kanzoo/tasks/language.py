"""Next-token prediction, for any causal language model."""

import math
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import PreTrainedModel, PreTrainedTokenizerFast
from transformers.tokenization_utils_base import LARGE_INTEGER

from kanzoo.data.text.corpus import Corpus, TextSettings, load_split
from kanzoo.data.text.token_files import TokenFiles
from kanzoo.data.text.tokenizers import Tokenizer
from kanzoo.data.text.windows import count_evaluation_windows, get_evaluation_windows
from kanzoo.tasks.language_models import LANGUAGE_MODEL_CLASSES, get_context_length, resolve_context
from kanzoo.training.task import Batch, Evaluator, MetricSums, Task

IGNORE_INDEX = -100
# `math.exp` overflows above about 709.
_MAX_LOG_PERPLEXITY = 700
# Tensor cores are fastest when the vocabulary size is a multiple of this.
_VOCAB_ALIGNMENT = 64


def compute_next_token_loss(hidden_states: Tensor, head_weight: Tensor, targets: Tensor, alignment: int = 1) -> Tensor:
    """Return the summed cross-entropy of `targets`.

    The vocabulary is padded to a multiple of `alignment` here, so that the model itself has no unused token ids.
    """
    vocab_size = len(head_weight)
    padding_size = -vocab_size % alignment
    if padding_size:
        head_weight = F.pad(head_weight, (0, 0, 0, padding_size))
    logits = F.linear(hidden_states.flatten(0, 1), head_weight).float()
    if padding_size:
        is_padding = torch.arange(vocab_size + padding_size, device=logits.device) >= vocab_size
        logits = logits.masked_fill(is_padding, -math.inf)
    return F.cross_entropy(logits, targets.flatten(), ignore_index=IGNORE_INDEX, reduction="sum")


def compute_target_nats(
    model: PreTrainedModel,
    inputs: Tensor,
    targets: Tensor,
    loss_function: Callable[[Tensor, Tensor, Tensor], Tensor] = compute_next_token_loss,
) -> Tensor:
    """Return the summed cross-entropy of `targets`. kanzoo's own models compute it with `loss_function`."""
    if isinstance(model, LANGUAGE_MODEL_CLASSES):
        hidden_states = model.base_model(input_ids=inputs, use_cache=False).last_hidden_state
        return loss_function(hidden_states, model.lm_head.weight, targets)
    # Other architectures may add a bias to the head's output, or scale or cap it.
    logits = model(input_ids=inputs, use_cache=False).logits.flatten(0, 1).float()
    return F.cross_entropy(logits, targets.flatten(), ignore_index=IGNORE_INDEX, reduction="sum")


class NextTokenEvaluator(Evaluator):
    """Evaluates batches of input ids, target ids, and the number of text bytes that the targets encode."""

    def compute_sums(self, batch: Batch) -> dict[str, Tensor]:
        inputs, targets, byte_count = batch
        nats = compute_target_nats(self.model, inputs, targets)
        return {"nats": nats, "tokens": (targets != IGNORE_INDEX).sum(), "bytes": byte_count}

    def compute_metrics(self, totals: MetricSums) -> dict[str, float]:
        loss = float(totals["nats"] / totals["tokens"])
        return {
            "loss": loss,
            "perplexity": math.exp(min(loss, _MAX_LOG_PERPLEXITY)),
            "bits_per_byte": float(totals["nats"] / max(totals["bytes"], 1)) / math.log(2),
        }


class LanguageEvaluator(NextTokenEvaluator):
    """Evaluates every token except document separators once, in non-overlapping windows of `context` tokens."""

    def __init__(
        self, model: PreTrainedModel, tokenizer: Tokenizer, ids: TokenFiles, context: int | None = None
    ) -> None:
        self.model = model
        self.tokenizer = tokenizer
        self.ids = ids
        self.context = min(resolve_context(model, context), len(ids) - 1)

    def __len__(self) -> int:
        return count_evaluation_windows(self.ids, self.context)

    def iterate_batches(self, requests: Iterable[range]) -> Iterator[Batch]:
        return map(self._load_batch, requests)

    def _load_batch(self, indices: range) -> Batch:
        tokenizer = self.tokenizer
        windows = get_evaluation_windows(self.ids, self.context, indices, pad_token_id=tokenizer.end_of_text)
        targets = np.where(np.isin(windows[:, 1:], tokenizer.separator_ids), IGNORE_INDEX, windows[:, 1:])
        if tokenizer.is_byte_level:
            byte_count = tokenizer.byte_lengths[windows[:, 1:]].sum()
        else:
            # Only the size of the whole text is known, so the first batch accounts for all of it.
            byte_count = self.ids.text_bytes if indices.start == 0 else 0
        return torch.from_numpy(windows[:, :-1]), torch.from_numpy(targets), torch.tensor(byte_count)


class NextTokenTask(Task):
    """The part of training a causal language model that does not depend on the form of the data."""

    unit = "tokens"

    def __init__(self, model: PreTrainedModel, tokenizer: Tokenizer) -> None:
        super().__init__()
        self.model = model
        self.tokenizer = tokenizer
        # transformers sets `name_or_path` on a model that it loads.
        self.is_pretrained = bool(model.name_or_path)
        if not self.is_pretrained:
            model.generation_config.pad_token_id = tokenizer.end_of_text
            model.generation_config.suppress_tokens = tokenizer.get_unused_ids() or None
        self.loss_function: Callable[[Tensor, Tensor, Tensor], Tensor] = compute_next_token_loss

    def get_output_layer(self) -> nn.Module:
        return self.model.lm_head if hasattr(self.model, "lm_head") else self.model.get_output_embeddings()

    def get_blocks(self) -> list[nn.Module]:
        if isinstance(self.model, LANGUAGE_MODEL_CLASSES):
            return super().get_blocks()
        block_class_names = self.model._no_split_modules or ()
        return [module for module in self.model.modules() if type(module).__name__ in block_class_names]

    def compile_regions(self) -> None:
        super().compile_regions()
        # The compiler fuses the padding into other kernels. In eager mode it would cost an extra pass.
        self.loss_function = partial(torch.compile(compute_next_token_loss, dynamic=False), alignment=_VOCAB_ALIGNMENT)

    def save_preprocessing(self, directory: Path) -> None:
        self.create_saved_tokenizer().save_pretrained(directory)

    def create_saved_tokenizer(self) -> PreTrainedTokenizerFast:
        tokenizer = self.tokenizer.to_transformers()
        # transformers represents an unset `model_max_length` by a value above `LARGE_INTEGER`.
        if not self.is_pretrained or tokenizer.model_max_length > LARGE_INTEGER:
            tokenizer.model_max_length = get_context_length(self.model) or tokenizer.model_max_length
        return tokenizer


class LanguageTask(NextTokenTask):
    """Trains a causal language model on windows of `context` tokens."""

    def __init__(self, model: PreTrainedModel, corpus: Corpus, context: int) -> None:
        super().__init__(model, corpus.tokenizer)
        self.corpus = corpus
        self.units_per_example = context
        self.validation = LanguageEvaluator(model, corpus.tokenizer, corpus.validation, context)
        self.identity = {
            "the text or its tokenizer": corpus.fingerprint,
            "the validation text": corpus.validation.compute_checksum(),
        }

    def iterate_batches(self, requests: Iterable[range], seed: int) -> Iterator[Batch]:
        for positions in requests:
            windows = torch.from_numpy(self.corpus.get_training_windows(self.units_per_example, positions, seed))
            yield windows[:, :-1].contiguous(), windows[:, 1:].contiguous()

    def forward(self, *batch: Tensor) -> Tensor:
        inputs, targets = batch
        return compute_target_nats(self.model, inputs, targets, self.loss_function) / targets.numel()

    def count_training_examples(self) -> int:
        return self.corpus.count_windows(self.units_per_example)

    def create_test_evaluator(self, data: TextSettings) -> Evaluator | None:
        if "test" not in data.load_splits():
            return None
        ids = load_split(data, "test", self.tokenizer)
        return LanguageEvaluator(self.model, self.tokenizer, ids, self.units_per_example)
