"""Creates a validation split for text that has none, excluding documents that also occur in the training text."""

import hashlib
import json
import logging
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np

from kanzoo.data.cache import compute_digest, ensure_cache_entry
from kanzoo.data.text.files import PartitionReader, TextChunk, TextSplit
from kanzoo.data.text.token_cache import TokenizedSplit
from kanzoo.data.text.token_files import TokenFiles
from kanzoo.data.text.tokenizers import Tokenizer

MAX_HELD_OUT_BYTES = 1 << 24
# A stream up to this size is tokenized entirely. The validation text of a longer one is a fraction of this prefix.
STREAM_PREFIX_BYTES = 1 << 25
_SCAN_TOKEN_COUNT = 1 << 22
_CHUNKS_FILE = "pieces.json"
_TOKENS_FILE = "tokens.bin"
_DUPLICATE_WARNING = (
    "Every held-out document also occurs in the training text, so the validation loss measures memorization. "
    "Remove the duplicates, or provide a validation split."
)

logger = logging.getLogger(__name__)


def get_held_out_bytes(total_bytes: int, fraction: float) -> float:
    return min(fraction * total_bytes, MAX_HELD_OUT_BYTES)


def find_held_out_start(tokens: TokenizedSplit, tokenizer: Tokenizer, fraction: float) -> int:
    """Return the index of the first held-out token. `fraction` is in bytes, so it is tokenizer-independent."""
    held_out_bytes = get_held_out_bytes(tokens.num_bytes, fraction)
    # At most every other token is a separator, which has no bytes.
    reversed_tail = np.asarray(tokens.ids[-2 * int(held_out_bytes + 1) :])[::-1]
    cumulative_bytes = np.cumsum(tokenizer.byte_lengths.astype(np.int32)[reversed_tail], dtype=np.int64)
    return len(tokens.ids) - max(1, int(np.searchsorted(cumulative_bytes, held_out_bytes, side="right")))


def deduplicate_validation(tokens: TokenizedSplit, start: int, separator: int) -> TokenFiles:
    """Return `tokens.ids[start - 1:]` without the documents that also occur before `start`."""
    validation = tokens.ids[start - 1 :]

    def write_unique_documents(directory: Path) -> None:
        # The first document may begin in the training text, and it is compared as a whole.
        boundary = _find_document_start(tokens.ids, start - 1, separator)
        documents = list(_hash_documents(tokens.ids[boundary:], separator))
        unique_hashes = {document_hash for document_hash, _ in documents}
        training_documents = _hash_documents(tokens.ids[:boundary], separator)
        unique_hashes.difference_update(document_hash for document_hash, _ in training_documents)
        is_unique = np.array([document_hash in unique_hashes for document_hash, _ in documents])
        if not is_unique.all():
            lengths = [length for _, length in documents]
            lengths[0] -= start - 1 - boundary
            np.asarray(validation)[np.repeat(is_unique, lengths)].tofile(directory / _TOKENS_FILE)

    key = compute_digest(tokens.fingerprint, start)
    file = ensure_cache_entry(f"validation-{key}", write_unique_documents) / _TOKENS_FILE
    if not file.exists():
        return validation
    unique_ids = TokenFiles([file], validation.dtype)
    if np.any(np.asarray(unique_ids[1:]) != separator):
        return unique_ids
    logger.warning(_DUPLICATE_WARNING)
    return validation


def _find_document_start(ids: TokenFiles, index: int, separator: int) -> int:
    """Return the index of the last separator at or before `index`."""
    for end in range(index + 1, 0, -_SCAN_TOKEN_COUNT):
        start = max(0, end - _SCAN_TOKEN_COUNT)
        offsets = np.flatnonzero(np.asarray(ids[start:end]) == separator)
        if len(offsets):
            return start + int(offsets[-1])
    return 0


def _hash_documents(ids: TokenFiles, separator: int) -> Iterator[tuple[bytes, int]]:
    """Yield the hash and the token count of each document, including the separator that starts it."""
    hasher, length = hashlib.sha256(), 0
    for start in range(0, len(ids), _SCAN_TOKEN_COUNT):
        chunk = np.asarray(ids[start : start + _SCAN_TOKEN_COUNT])
        offset = 0
        for end in [*np.flatnonzero(chunk == separator).tolist(), len(chunk)]:
            hasher.update(chunk[offset:end].data)
            length += end - offset
            offset = end
            if end < len(chunk) and length:
                yield hasher.digest(), length
                hasher, length = hashlib.sha256(), 0
    if length:
        yield hasher.digest(), length


def split_text_tail(source: TextSplit, fraction: float) -> tuple[TextSplit, TextSplit]:
    """Return `source` without its last `fraction`, and that part without the documents that also occur in the rest.

    The text is split before it is tokenized, for tokenizers whose tokens do not determine the number of bytes.
    """

    def write_chunks(directory: Path) -> None:
        boundary, tail = _find_text_tail(source, fraction)
        unique_texts = {chunk.text for chunk in tail}
        unique_texts.difference_update(chunk.text for chunk in _truncate_split(source, *boundary).read())
        if not unique_texts:
            logger.warning(_DUPLICATE_WARNING)
        unique_chunks = [chunk for chunk in tail if chunk.text in unique_texts] or tail
        (directory / _CHUNKS_FILE).write_text(json.dumps([boundary, unique_chunks]))

    key = compute_digest(source.get_fingerprint(), fraction)
    boundary, tail = json.loads((ensure_cache_entry(f"tail-{key}", write_chunks) / _CHUNKS_FILE).read_text())
    # The first token of a split is never a target, so the tail must start with a separator.
    chunks = [TextChunk(text, starts_document or index == 0) for index, (text, starts_document) in enumerate(tail)]
    return _truncate_split(source, *boundary), TextSplit([lambda: iter(chunks)], lambda: compute_digest(key, "tail"))


def _find_text_tail(source: TextSplit, fraction: float) -> tuple[tuple[int, int], list[TextChunk]]:
    """Return the partition index and the character offset in it at which the held-out text starts, and that text."""
    total_bytes = sum(len(chunk.text.encode()) for chunk in source.read())
    remaining_bytes = total_bytes - max(1, int(get_held_out_bytes(total_bytes, fraction)))
    boundary, tail = (0, 0), list[TextChunk]()
    for partition_index, read_partition in enumerate(source.partitions):
        offset = 0
        for chunk in read_partition():
            encoded = chunk.text.encode()
            if tail:
                tail.append(chunk)
            elif len(encoded) > remaining_bytes:
                length = len(encoded[:remaining_bytes].decode(errors="ignore"))
                boundary = partition_index, offset + length
                tail.append(TextChunk(chunk.text[length:], True))
            remaining_bytes -= len(encoded)
            offset += len(chunk.text)
    return boundary, tail


def _truncate_split(source: TextSplit, partition_index: int, character_count: int) -> TextSplit:
    """Return `source` up to the first `character_count` characters of the partition `partition_index`."""

    def read_last_partition() -> Iterator[TextChunk]:
        remaining_count = character_count
        for chunk in source.partitions[partition_index]():
            if remaining_count <= 0:
                return
            yield TextChunk(chunk.text[:remaining_count], chunk.starts_document)
            remaining_count -= len(chunk.text)

    return TextSplit(
        [*source.partitions[:partition_index], read_last_partition],
        lambda: compute_digest(source.get_fingerprint(), partition_index, character_count),
        source.estimated_bytes,
    )


def read_stream_holdout(source: TextSplit, fraction: float) -> list[TextChunk] | None:
    """Return the first `fraction` of the first `STREAM_PREFIX_BYTES` of `source`, or `None` if it is shorter."""
    held_out_bytes = get_held_out_bytes(STREAM_PREFIX_BYTES, fraction)

    def write_chunks(directory: Path) -> None:
        chunks, total_bytes = [], 0
        for chunk in source.read():
            if total_bytes < held_out_bytes:
                chunks.append(chunk)
            total_bytes += len(chunk.text.encode())
            if total_bytes > STREAM_PREFIX_BYTES:
                (directory / _CHUNKS_FILE).write_text(json.dumps(chunks))
                return

    key = compute_digest(source.get_fingerprint(), STREAM_PREFIX_BYTES, fraction)
    file = ensure_cache_entry(f"holdout-{key}", write_chunks) / _CHUNKS_FILE
    return [TextChunk(*fields) for fields in json.loads(file.read_text())] if file.exists() else None


def split_stream(source: TextSplit, held_out_chunks: list[TextChunk]) -> tuple[TextSplit, TextSplit]:
    """Return `source` without any occurrence of `held_out_chunks`, and those chunks as the validation split."""
    held_out_texts = {chunk.text for chunk in held_out_chunks}
    held_out_hash = compute_digest(*map(tuple, held_out_chunks))

    def read_training_partition(read_partition: PartitionReader) -> Iterator[TextChunk]:
        return (chunk for chunk in read_partition() if chunk.text not in held_out_texts)

    training = TextSplit(
        [partial(read_training_partition, read_partition) for read_partition in source.partitions],
        lambda: compute_digest(source.get_fingerprint(), held_out_hash),
        source.estimated_bytes,
    )
    return training, TextSplit([lambda: iter(held_out_chunks)], lambda: held_out_hash)
