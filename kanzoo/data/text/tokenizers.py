"""Tokenizers. Each is saved as a transformers tokenizer, and encodes with its fastest implementation."""

import copy
import itertools
import os
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property

import numpy as np
import tiktoken
import tokenizers
from huggingface_hub import hf_hub_download
from tiktoken.load import data_gym_to_mergeable_bpe_ranks
from tiktoken_ext.openai_public import r50k_pat_str
from tokenizers import decoders, models, pre_tokenizers, trainers
from transformers import AutoTokenizer, PreTrainedTokenizerFast
from transformers.convert_slow_tokenizer import TikTokenConverter, bytes_to_unicode
from transformers.utils import cached_file

from kanzoo.data.cache import compute_digest
from kanzoo.errors import KanzooError, summarize_error

END_OF_TEXT = "<|endoftext|>"
BYTE_VOCAB_SIZE = 257
GPT2_VOCAB_SIZE = 50257

Encoder = Callable[[list[str]], Sequence[np.ndarray]]


class Tokenizer:
    """A tokenizer, with the token that separates documents.

    Args:
        backend: The `tokenizers` pipeline, which this object reconfigures for encoding whole documents.
        encode: A faster function that gives the same ids as `backend`.
        separator: The token that precedes each document.
        split_special_tokens: Whether text that spells a special token is encoded as ordinary text.
        original: The transformers tokenizer that this one was loaded from, which `to_transformers` returns.

    Attributes:
        is_byte_level: Whether every token stands for a fixed sequence of bytes, unlike in SentencePiece or WordPiece.
        prompt_prefix_ids: The `bos_token_id`, if transformers puts it before a text. Otherwise it is empty.
        separator_ids: The tokens before each document.
    """

    def __init__(
        self,
        backend: tokenizers.Tokenizer,
        encode: Encoder | None = None,
        separator: str = END_OF_TEXT,
        split_special_tokens: bool = True,
        original: PreTrainedTokenizerFast | None = None,
    ) -> None:
        backend.encode_special_tokens = split_special_tokens
        backend.no_truncation()
        backend.no_padding()
        self.backend = backend
        self.original = original
        self.vocabulary: dict[str, int] = backend.get_vocab()
        self.end_of_text = self.vocabulary[separator]
        self.is_byte_level = isinstance(backend.decoder, decoders.ByteLevel)
        self.prompt_prefix_ids = [] if original is None else _get_prompt_prefix_ids(original)
        # A byte-level tokenizer has a single separator, on which the fingerprints of saved runs depend.
        prefix_ids = [] if self.is_byte_level else self.prompt_prefix_ids
        self.separator_ids = list(dict.fromkeys([self.end_of_text, *prefix_ids]))
        self.size = max(self.vocabulary.values()) + 1
        self._has_default_special_tokens = separator == END_OF_TEXT and split_special_tokens
        byte_vocabulary = _create_byte_vocabulary() | {END_OF_TEXT: BYTE_VOCAB_SIZE - 1}
        self.is_byte_tokenizer = split_special_tokens and self.vocabulary == byte_vocabulary
        self.encode: Encoder = encode or (_encode_bytes if self.is_byte_tokenizer else self._encode_with_backend)

    def _encode_with_backend(self, texts: list[str]) -> list[np.ndarray]:
        encodings = self.backend.encode_batch_fast(texts, add_special_tokens=False)
        return [np.array(encoding.ids) for encoding in encodings]

    @cached_property
    def fingerprint(self) -> str:
        if not self.is_byte_level:
            return compute_digest(self.backend.to_str(), self.separator_ids, self.backend.encode_special_tokens)
        if self._has_default_special_tokens:
            return compute_digest(self.backend.to_str())
        return compute_digest(self.backend.to_str(), self.end_of_text, self.backend.encode_special_tokens)

    @cached_property
    def byte_lengths(self) -> np.ndarray:
        """Each token's length in UTF-8 bytes, by id, if `is_byte_level`. It is 0 for the separator and unused ids."""
        lengths = np.zeros(self.size, dtype=np.int64)
        lengths[list(self.vocabulary.values())] = [len(token) for token in self.vocabulary]
        # Added tokens are stored as text, and not with one character for each byte.
        for token_id, token in self.backend.get_added_tokens_decoder().items():
            lengths[token_id] = len(token.content.encode())
        lengths[self.end_of_text] = 0
        return lengths

    def get_unused_ids(self) -> list[int]:
        return sorted(set(range(self.size)) - set(self.vocabulary.values()))

    def to_transformers(self) -> PreTrainedTokenizerFast:
        if self.original is not None:
            return self.original
        return PreTrainedTokenizerFast(
            tokenizer_object=self.backend,
            bos_token=END_OF_TEXT,
            eos_token=END_OF_TEXT,
            pad_token=END_OF_TEXT,
            padding_side="left",
            split_special_tokens=True,
            clean_up_tokenization_spaces=False,
            model_input_names=["input_ids", "attention_mask"],
        )


def list_tokenizer_names() -> list[str]:
    return ["bytes", "bpe", *tiktoken.list_encoding_names()]


def create_byte_tokenizer() -> Tokenizer:
    """Return the tokenizer whose ids are the byte values, with 256 as the document separator."""
    backend = _create_byte_level_backend(models.BPE(_create_byte_vocabulary(), []), split_words=False)
    backend.add_special_tokens([END_OF_TEXT])
    return Tokenizer(backend)


def train_bpe(texts: Iterable[str], vocab_size: int) -> Tokenizer:
    backend = _create_byte_level_backend(models.BPE(), split_words=True)
    trainer = trainers.BpeTrainer(
        vocab_size=vocab_size,
        special_tokens=[END_OF_TEXT],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    backend.train_from_iterator(texts, trainer)
    return Tokenizer(backend)


def load_tokenizer(source: str, legacy_encoding: bool = False) -> Tokenizer:
    """Load the tokenizer of a model directory or Hub repository. Its `eos_token` or `sep_token` separates documents.

    With `legacy_encoding`, as in pipeline version 1, `END_OF_TEXT` separates them and special tokens are split.
    """
    original = _load_transformers_tokenizer(source)
    separator = None if legacy_encoding else original.eos_token or original.sep_token
    if separator is None:
        file_backend = load_tokenizer_file(source)
        if file_backend.token_to_id(END_OF_TEXT) is None:
            raise KanzooError(
                f"The tokenizer of {source} has no eos_token or sep_token to separate documents: add one."
            )
        return Tokenizer(file_backend, original=None if original.eos_token is None else original)
    # A tokenizer class may rebuild the pipeline of tokenizer.json, and inference uses the rebuilt one.
    backend = copy.deepcopy(original.backend_tokenizer)
    return Tokenizer(
        backend, separator=separator, split_special_tokens=original.split_special_tokens, original=original
    )


def _load_transformers_tokenizer(source: str) -> PreTrainedTokenizerFast:
    try:
        tokenizer = AutoTokenizer.from_pretrained(source, trust_remote_code=False)
        backend = tokenizer.backend_tokenizer
    except Exception as error:  # `tokenizers` raises bare Exceptions
        # This reports a missing or damaged tokenizer.json, which is the usual cause.
        load_tokenizer_file(source)
        raise KanzooError(f"Cannot read the tokenizer of {source}: {summarize_error(error)}") from error
    # Without vocabulary files, transformers builds a placeholder that has little more than its special tokens.
    if backend.get_vocab_size() - len(backend.get_added_tokens_decoder()) <= 1:
        raise KanzooError(f"Cannot read the tokenizer.json of {source}: save the model's tokenizer there.")
    return tokenizer


def _get_prompt_prefix_ids(tokenizer: PreTrainedTokenizerFast) -> list[int]:
    return [token_id for token_id in tokenizer("").input_ids[:1] if token_id == tokenizer.bos_token_id]


def load_tokenizer_file(source: str) -> tokenizers.Tokenizer:
    try:
        return tokenizers.Tokenizer.from_file(cached_file(source, "tokenizer.json"))
    except Exception as error:  # `tokenizers` raises bare Exceptions
        raise KanzooError(f"Cannot read the tokenizer.json of {source}: {summarize_error(error)}") from error


def load_tiktoken_tokenizer(name: str) -> Tokenizer:
    try:
        encoding = _load_gpt2_encoding() if name == "gpt2" else tiktoken.get_encoding(name)
    except Exception as error:  # each transport has its own exception types
        raise KanzooError(
            f"Cannot download the {name} tokenizer ({summarize_error(error)}). `--data.tokenizer bpe` needs no network."
        ) from error
    return convert_tiktoken_encoding(encoding)


def convert_tiktoken_encoding(encoding: tiktoken.Encoding) -> Tokenizer:
    """Return a tokenizer that encodes with `encoding`, and is saved as an equivalent `tokenizers` pipeline."""

    class Converter(TikTokenConverter):
        def extract_vocab_merges_from_model(self, _: str) -> tuple[dict[str, int], list[tuple[str, str]]]:
            vocabulary, merges = super().extract_vocab_merges_from_model(_)
            return vocabulary | {END_OF_TEXT: encoding.eot_token}, merges

        @staticmethod
        def load_tiktoken_bpe(_: str) -> dict[bytes, int]:
            return encoding._mergeable_ranks

    def encode_group(texts: list[str]) -> list[np.ndarray]:
        return [encoding.encode_to_numpy(text, disallowed_special=()) for text in texts]

    def encode_texts(texts: list[str]) -> list[np.ndarray]:
        # One task per thread, because the overhead of a task exceeds the time to encode a short text.
        thread_count = os.cpu_count() or 1
        boundaries = [len(texts) * index // thread_count for index in range(thread_count + 1)]
        groups = [texts[start:stop] for start, stop in itertools.pairwise(boundaries)]
        with ThreadPoolExecutor(thread_count) as pool:
            return list(itertools.chain.from_iterable(pool.map(encode_group, groups)))

    # In the regex dialect of `tokenizers`, `{1,3}+` is a nested quantifier and `$` matches at every line's end.
    pattern = encoding._pat_str.replace("{1,3}+", "{1,3}").replace("$", r"\z")
    return Tokenizer(Converter(pattern=pattern, extra_special_tokens=[END_OF_TEXT]).converted(), encode_texts)


def _load_gpt2_encoding() -> tiktoken.Encoding:
    merges, vocabulary = (hf_hub_download("openai-community/gpt2", file) for file in ("merges.txt", "vocab.json"))
    ranks = data_gym_to_mergeable_bpe_ranks(merges, vocabulary)
    special_tokens = {END_OF_TEXT: GPT2_VOCAB_SIZE - 1}
    return tiktoken.Encoding("gpt2", pat_str=r50k_pat_str, mergeable_ranks=ranks, special_tokens=special_tokens)


def _create_byte_vocabulary() -> dict[str, int]:
    return {character: byte for byte, character in bytes_to_unicode().items()}


def _create_byte_level_backend(model: models.BPE, split_words: bool) -> tokenizers.Tokenizer:
    backend = tokenizers.Tokenizer(model)
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=split_words)
    backend.decoder = decoders.ByteLevel()
    return backend


def _encode_bytes(texts: list[str]) -> list[np.ndarray]:
    return [np.frombuffer(text.encode(), dtype=np.uint8) for text in texts]
