"""Tokenizes a split of conversations once, into memory-mapped arrays in the cache directory."""

import logging
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

import numpy as np
from rich.console import Console

from kanzoo.data.cache import compute_digest, ensure_cache_entry
from kanzoo.data.text.conversations import ConversationEncoder, EncodedExample, get_chat_template
from kanzoo.data.text.files import ConversationRecord, TextSplit
from kanzoo.data.text.tokenizers import Tokenizer
from kanzoo.errors import KanzooError

MAX_HELD_OUT_CONVERSATIONS = 2000
_INDEX_FILE = "index.npy"
# One file for each field of `EncodedExample`.
_TOKEN_FILES = {"ids.bin": np.int32, "is_target.bin": np.bool_, "byte_counts.bin": np.int32}

logger = logging.getLogger(__name__)


class ConversationExamples:
    """The examples in the cache entry `directory` that have an answer token within the context.

    Attributes:
        lengths: Each example's number of tokens, up to its last target.
        target_counts: Each example's number of answer tokens.
        untruncated_lengths: The length of every example before truncation, including the examples that it removed.
    """

    def __init__(self, directory: Path, fingerprint: str) -> None:
        self.directory = directory
        self.fingerprint = fingerprint
        lengths, target_counts, self.untruncated_lengths = np.load(directory / _INDEX_FILE).reshape(-1, 3).T
        self.lengths, self.target_counts = lengths[lengths > 0], target_counts[lengths > 0]
        self.starts = np.cumsum(self.lengths) - self.lengths

    def __len__(self) -> int:
        return len(self.lengths)

    def get_mean_length(self) -> int:
        return round(self.lengths.mean())

    def read_batch(self, indices: np.ndarray, length: int) -> EncodedExample:
        """Return arrays of shape `(len(indices), length)`, padded on the right with zeros."""
        is_token = np.arange(length) < self.lengths[indices, None]
        offsets = np.where(is_token, self.starts[indices, None] + np.arange(length), 0)
        arrays = (np.memmap(self.directory / name, dtype, "r") for name, dtype in _TOKEN_FILES.items())
        return EncodedExample(*(np.asarray(array[offsets]) * is_token for array in arrays))


@dataclass(frozen=True)
class ConversationCorpus:
    """The training and validation examples of a run, each with at most `context` input tokens."""

    tokenizer: Tokenizer
    train: ConversationExamples
    validation: ConversationExamples
    context: int


def build_conversation_corpus(
    training: TextSplit, validation: TextSplit, tokenizer: Tokenizer, context: int
) -> ConversationCorpus:
    return ConversationCorpus(
        tokenizer,
        tokenize_conversations(training, tokenizer, context, "train"),
        tokenize_conversations(validation, tokenizer, context, "validation"),
        context,
    )


def split_conversations(source: TextSplit, fraction: float) -> tuple[TextSplit, TextSplit]:
    """Return the training and validation splits of `source`.

    The held-out records are the `fraction` with the lowest hashes, so the order of the file does not bias them, and
    all copies of a record are in the same split.
    """

    @cache
    def find_held_out_hashes() -> set[str]:
        hashes = sorted({compute_digest(*record.values) for record in source.read_conversations()})
        if len(hashes) < 2:
            raise KanzooError("One conversation is too few to hold any out: add more, or provide a validation split.")
        return set(hashes[: min(max(1, int(fraction * len(hashes))), MAX_HELD_OUT_CONVERSATIONS)])

    def select_records(is_held_out: bool) -> TextSplit:
        def read_conversations() -> Iterator[ConversationRecord]:
            for record in source.read_conversations():
                if (compute_digest(*record.values) in find_held_out_hashes()) == is_held_out:
                    yield record

        return replace(
            source,
            get_fingerprint=lambda: compute_digest(source.get_fingerprint(), fraction, is_held_out),
            read_conversations=read_conversations,
        )

    return select_records(is_held_out=False), select_records(is_held_out=True)


def tokenize_conversations(split: TextSplit, tokenizer: Tokenizer, context: int, name: str) -> ConversationExamples:
    """Return the examples of the split `name`, with a warning if truncation to `context` input tokens affects any."""

    def write_entry(directory: Path) -> None:
        with Console(stderr=True).status("Tokenizing"):
            _write_examples(directory, split, ConversationEncoder(tokenizer), context)

    fingerprint = compute_digest(split.get_fingerprint(), tokenizer.fingerprint, get_chat_template(tokenizer), context)
    examples = ConversationExamples(ensure_cache_entry(f"conversations-{fingerprint}", write_entry), fingerprint)
    input_lengths = examples.untruncated_lengths - 1
    if not len(input_lengths):
        raise KanzooError(f"The split {name!r} has no conversations: add some.")
    advice = f"The longest needs a context of {input_lengths.max():,}."
    if not len(examples):
        raise KanzooError(f"No answer in the split {name!r} starts within the context of {context:,} tokens. {advice}")
    if truncated_count := np.count_nonzero(input_lengths > context):
        logger.warning(
            f"{truncated_count:,} of the {len(input_lengths):,} examples in the split {name!r} are truncated to "
            f"{context:,} tokens, which leaves {len(input_lengths) - len(examples):,} without an answer. {advice}"
        )
    return examples


def _write_examples(directory: Path, split: TextSplit, encoder: ConversationEncoder, context: int) -> None:
    index = []
    with ExitStack() as stack:
        files = [stack.enter_context((directory / name).open("wb")) for name in _TOKEN_FILES]
        for record in split.read_conversations():
            for example in encoder.encode_record(record):
                target_indices = np.flatnonzero(example.is_target[: context + 1])
                length = target_indices.max(initial=-1) + 1
                index.append((length, len(target_indices), len(example.ids)))
                for file, array in zip(files, example, strict=True):
                    file.write(array[:length].tobytes())
    np.save(directory / _INDEX_FILE, np.array(index, np.int64))
