"""The text data settings, and the loading of a tokenized corpus with its training and validation splits."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from kanzoo.data.cache import compute_digest, ensure_cache_entry
from kanzoo.data.hub import is_dataset_id, resolve_dataset_revision
from kanzoo.data.paths import to_absolute_path
from kanzoo.data.splits import select_evaluation_split, select_training_split
from kanzoo.data.text.conversation_corpus import ConversationCorpus, build_conversation_corpus, split_conversations
from kanzoo.data.text.conversations import read_conversation_texts
from kanzoo.data.text.files import DEFAULT_COLUMN, TextChunk, TextSplit
from kanzoo.data.text.holdout import (
    MAX_HELD_OUT_BYTES,
    deduplicate_validation,
    find_held_out_start,
    get_held_out_bytes,
    read_stream_holdout,
    split_stream,
    split_text_tail,
)
from kanzoo.data.text.sources import find_splits
from kanzoo.data.text.token_cache import TokenizedSplit, tokenize_split
from kanzoo.data.text.token_files import TokenFiles
from kanzoo.data.text.tokenizers import (
    BYTE_VOCAB_SIZE,
    GPT2_VOCAB_SIZE,
    Tokenizer,
    create_byte_tokenizer,
    list_tokenizer_names,
    load_tiktoken_tokenizer,
    load_tokenizer,
    load_tokenizer_file,
    train_bpe,
)
from kanzoo.data.text.windows import (
    count_block_tokens,
    count_shuffled_windows,
    get_block_shuffled_windows,
    get_shuffled_windows,
)
from kanzoo.errors import KanzooError, check_choice, check_int, check_number

PIPELINE_VERSION = 2
BPE_SAMPLE_BYTES = 1 << 26


@dataclass
class TextSource:
    """The location of a text dataset.

    Args:
        path: The dataset: a text, JSON Lines, CSV or Parquet file or its URL, a directory of them, or a Hub dataset id.
        column: The text column (field) of JSON Lines, CSV and Parquet files and of Hub datasets. Records without
            `text` are read as conversations, from `messages`, or from `prompt` and `completion`.
        subset: The dataset config name, for a Hub dataset that has several.
        stream: Whether to use streaming, which reads and tokenizes only as much text as the run needs. A Hub dataset's
            files are not cached.
        revision: The branch, tag or commit hash of a Hub dataset. A run records the commit hash in its config.yaml.
    """

    path: str | None = None
    column: str = DEFAULT_COLUMN
    subset: str | None = None
    stream: bool = False
    revision: str | None = None

    def load_splits(self) -> dict[str, TextSplit]:
        return find_splits(self.path, self.column, self.subset, self.stream, self.revision)


@dataclass
class TextSettings(TextSource):
    """The training text. The default is the language reference that is distributed with Python.

    Args:
        tokenizer: The tokenizer: bytes, bpe (trained on the text), a tiktoken encoding such as gpt2, or the directory
            or Hub id of a transformers tokenizer.
        vocab_size: The vocabulary size of the bpe tokenizer.
        held_out: The validation fraction of the text, used if there is no validation split (at most 16 MiB).
        pipeline_version: The version of the text preprocessing and batching. A resumed run keeps its version.
    """

    tokenizer: str = "bytes"
    vocab_size: int = 8192
    held_out: float = 0.1
    pipeline_version: int = PIPELINE_VERSION

    @property
    def is_legacy(self) -> bool:
        return self.pipeline_version == 1

    def load_splits(self) -> dict[str, TextSplit]:
        return find_splits(self.path, self.column, self.subset, self.stream, self.revision, self.is_legacy)

    def has_conversations(self) -> bool:
        splits = self.load_splits()
        return splits[select_training_split(splits, self.path)].has_conversations()

    def resolve_paths(self) -> None:
        """Make local paths absolute, and pin a dataset's revision to a commit hash."""
        self.path = to_absolute_path(self.path)
        self.revision = resolve_dataset_revision(self.path, self.revision)
        if self.tokenizer not in list_tokenizer_names():
            self.tokenizer = str(to_absolute_path(self.tokenizer))

    def check(self) -> None:
        if not Path(self.tokenizer).is_dir() and not is_dataset_id(self.tokenizer):
            check_choice("tokenizer", self.tokenizer, list_tokenizer_names())
        check_int("data.vocab_size", self.vocab_size, BYTE_VOCAB_SIZE, 1 << 20)
        check_number("data.held_out", self.held_out, 0, 1)
        check_int("data.pipeline_version", self.pipeline_version, 1, PIPELINE_VERSION)

    def estimate_vocab_size(self) -> int:
        """Return the tokenizer's vocabulary size, or its upper bound for bpe, without reading the text."""
        known_sizes = {"bytes": BYTE_VOCAB_SIZE, "bpe": self.vocab_size, "gpt2": GPT2_VOCAB_SIZE}
        return known_sizes.get(self.tokenizer) or _load_pretrained_tokenizer(self).size


@dataclass(frozen=True)
class Corpus:
    """The training and validation tokens of a run.

    With `is_streamed`, `train` is a prefix of the source. Its length affects neither the order nor `fingerprint`.
    """

    tokenizer: Tokenizer
    train: TokenFiles
    validation: TokenFiles
    fingerprint: str
    is_streamed: bool = False

    def count_windows(self, context: int) -> int:
        """Return the number of windows in the first epoch over `train`."""
        return (len(self.train) - 1) // context if self.is_streamed else count_shuffled_windows(self.train, context)

    def get_training_windows(self, context: int, positions: range, seed: int) -> np.ndarray:
        """Return the token ids `(len(positions), context + 1)` at `positions` of the training order."""
        get_windows = get_block_shuffled_windows if self.is_streamed else get_shuffled_windows
        return get_windows(self.train, context, positions, seed)


def load_corpus(settings: TextSettings, context: int, window_count: int | None = None) -> Corpus:
    """Tokenize the text. With `settings.stream`, stop after the run's `window_count` (steps x batch size) windows."""
    splits = settings.load_splits()
    source = splits[select_training_split(splits, settings.path)]
    validation = splits.get("validation")
    is_streamed = False
    if settings.stream and not settings.is_legacy:
        held_out_chunks = read_stream_holdout(source, settings.held_out)
        is_streamed = held_out_chunks is not None
        if held_out_chunks is not None and validation is None:
            source, validation = split_stream(source, held_out_chunks)
    tokenizer = _create_tokenizer(settings, source, settings.held_out if validation is None else 0.0)
    if validation is None and not tokenizer.is_byte_level:
        source, validation = split_text_tail(source, settings.held_out)
    token_count = count_block_tokens(window_count, context) if is_streamed and window_count is not None else math.inf
    tokens = _require_text(tokenize_split(source, tokenizer, token_count), f"The training text in {settings.path}")
    if validation is None:
        start = find_held_out_start(tokens, tokenizer, settings.held_out)
        train_ids, validation_ids = tokens.ids[:start], tokens.ids[start - 1 :]
        if not settings.is_legacy:
            validation_ids = deduplicate_validation(tokens, start, tokenizer.end_of_text)
    else:
        train_ids = tokens.ids
        validation_tokens = tokenize_split(validation, tokenizer)
        validation_ids = _require_text(validation_tokens, f"The validation split of {settings.path}").ids
    if len(train_ids) <= context:
        raise KanzooError(
            f"The training text is too short: it has {len(train_ids)} tokens, and one window needs {context + 1}. "
            "Add more text, or reduce --model.context."
        )
    fingerprint = compute_digest(tokens.fingerprint, "streamed" if is_streamed else len(train_ids))
    return Corpus(tokenizer, train_ids, validation_ids, fingerprint, is_streamed)


def load_conversation_corpus(settings: TextSettings, context: int) -> ConversationCorpus:
    """Tokenize the conversations, truncating each to `context` input tokens."""
    splits = settings.load_splits()
    source = splits[select_training_split(splits, settings.path)]
    validation = splits.get("validation")
    if validation is None:
        source, validation = split_conversations(source, settings.held_out)
    texts = TextSplit(
        [lambda: (TextChunk(text, True) for text in read_conversation_texts(source))], source.get_fingerprint
    )
    return build_conversation_corpus(source, validation, _create_tokenizer(settings, texts, 0.0), context)


def load_split(source: TextSource, split: str | None, tokenizer: Tokenizer) -> TokenFiles:
    """Return the token ids of `split`: by default the test split, or all of a source that has no splits."""
    splits = source.load_splits()
    name = select_evaluation_split(splits, split, source.path)
    return _require_text(tokenize_split(splits[name], tokenizer), f"The text in {source.path}").ids


def _require_text(tokens: TokenizedSplit, description: str) -> TokenizedSplit:
    if not tokens.num_bytes:
        raise KanzooError(f"{description} is empty: set --data.path to a source that contains text.")
    return tokens


def _load_pretrained_tokenizer(settings: TextSettings) -> Tokenizer:
    if settings.tokenizer not in list_tokenizer_names():
        return load_tokenizer(settings.tokenizer, legacy_encoding=settings.is_legacy)
    return create_byte_tokenizer() if settings.tokenizer == "bytes" else load_tiktoken_tokenizer(settings.tokenizer)


def _create_tokenizer(settings: TextSettings, source: TextSplit, validation_fraction: float) -> Tokenizer:
    if settings.tokenizer != "bpe":
        return _load_pretrained_tokenizer(settings)

    def write_tokenizer(directory: Path) -> None:
        tokenizer = train_bpe(_read_bpe_sample(source, validation_fraction), settings.vocab_size)
        tokenizer.backend.save(str(directory / "tokenizer.json"))

    name = f"bpe-{compute_digest(source.get_fingerprint(), settings.vocab_size, validation_fraction)}"
    return Tokenizer(load_tokenizer_file(str(ensure_cache_entry(name, write_tokenizer))))


def _read_bpe_sample(source: TextSplit, validation_fraction: float) -> Iterator[str]:
    """Yield at most the first `BPE_SAMPLE_BYTES` of `source`, excluding its last `validation_fraction`."""
    sample, total_bytes = [], 0
    for chunk in source.read():
        sample.append(chunk.text.encode())
        total_bytes += len(sample[-1])
        if total_bytes >= BPE_SAMPLE_BYTES + MAX_HELD_OUT_BYTES:
            break
    remaining_bytes = min(BPE_SAMPLE_BYTES, total_bytes - int(get_held_out_bytes(total_bytes, validation_fraction)))
    for text in sample:
        if remaining_bytes <= 0:
            return
        yield text[:remaining_bytes].decode(errors="ignore")
        remaining_bytes -= len(text)
