"""Tokenizes a split once, into shards in a cache directory that is named after the text and the tokenizer."""

import itertools
import math
import shutil
import threading
from collections.abc import Iterator
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import joblib
import numpy as np
from rich.console import Console

from kanzoo.data.cache import compute_digest, extend_cache_entry
from kanzoo.data.text.files import TextChunk, TextSplit
from kanzoo.data.text.token_files import TokenFiles
from kanzoo.data.text.tokenizers import Tokenizer
from kanzoo.errors import KanzooError
from kanzoo.files import get_partial_path, sync_file

_BATCH_CHARACTERS = 1 << 21
_BATCH_CHUNKS = 1 << 14
# About 64 MB of text, which is the most work that an interruption can lose in each partition.
BATCHES_PER_SHARD = 32
_MAX_THREAD_COUNT = 4
# A high estimate for a BPE, so that the disk space check rejects only a corpus that cannot fit.
_BPE_BYTES_PER_TOKEN = 5


@dataclass(frozen=True)
class TokenizedSplit:
    """Token ids in which a separator comes before each document. The first id is context only, never a target."""

    ids: TokenFiles
    num_bytes: int
    fingerprint: str


class _Shard(NamedTuple):
    """The metadata of a shard. It is encoded in the file name, so one rename commits both data and metadata."""

    partition_index: int
    cumulative_chunk_count: int
    num_bytes: int

    @property
    def file_name(self) -> str:
        return f"{self.partition_index:04d}-{self.cumulative_chunk_count:012d}-{self.num_bytes}.bin"


def tokenize_split(split: TextSplit, tokenizer: Tokenizer, token_count: float = math.inf) -> TokenizedSplit:
    """Return a prefix of the split's tokens that has at least `token_count` tokens, or else all of them.

    Cached shards are reused, including those of an interrupted call or a smaller `token_count`.
    """
    fingerprint = compute_digest(split.get_fingerprint(), tokenizer.fingerprint)
    with extend_cache_entry(f"tokens-{fingerprint}") as directory:
        writer = _ShardWriter(directory, split, tokenizer, token_count)
        writer.write_missing_shards()
        shards = writer.list_contiguous_shards()
    num_bytes = sum(shard.num_bytes for shard in shards)
    ids = TokenFiles([directory / shard.file_name for shard in shards], writer.dtype, num_bytes)
    return TokenizedSplit(ids, num_bytes, fingerprint)


class _ShardWriter:
    """Tokenizes a split's partitions concurrently, until all of them or the first `token_count` tokens are cached."""

    def __init__(self, directory: Path, split: TextSplit, tokenizer: Tokenizer, token_count: float) -> None:
        self.directory = directory
        self.split = split
        self.tokenizer = tokenizer
        self.token_count = token_count
        self.dtype = np.dtype("<u2" if tokenizer.size <= 1 << 16 else "<u4")
        self.stop_event = threading.Event()
        self.partition_token_counts = [0] * len(split.partitions)
        for shard in self._list_shards():
            shard_bytes = (directory / shard.file_name).stat().st_size
            self.partition_token_counts[shard.partition_index] += shard_bytes // self.dtype.itemsize

    def write_missing_shards(self) -> None:
        partition_indices = [index for index in range(len(self.split.partitions)) if self._needs_tokens(index)]
        if not partition_indices:
            return
        self._check_disk_space()
        thread_count = min(_MAX_THREAD_COUNT, joblib.cpu_count())
        with Console(stderr=True).status("Tokenizing") as status, ThreadPoolExecutor(thread_count) as pool:
            futures = [pool.submit(self._write_partition, index) for index in partition_indices]
            try:
                while True:
                    done, pending = wait(futures, timeout=1, return_when=FIRST_EXCEPTION)
                    if not pending or any(future.exception() for future in done):
                        break
                    status.update(f"Tokenizing: {sum(self.partition_token_counts):,} tokens")
            finally:
                self.stop_event.set()
        for future in futures:
            future.result()

    def list_contiguous_shards(self) -> list[_Shard]:
        """Return the shards up to the end of the first incomplete partition."""
        partition_indices = range(len(self.split.partitions))
        last_index = next((index for index in partition_indices if not self._get_marker_path(index).exists()), math.inf)
        return [shard for shard in self._list_shards() if shard.partition_index <= last_index]

    def _list_shards(self) -> list[_Shard]:
        return sorted(_Shard(*map(int, file.stem.split("-"))) for file in self.directory.glob("[0-9]*.bin"))

    def _get_marker_path(self, partition_index: int) -> Path:
        """Return the path of the file whose existence marks the partition as complete."""
        return self.directory / f"{partition_index:04d}.done"

    def _needs_tokens(self, partition_index: int) -> bool:
        # Earlier partitions only grow, so once this sum reaches `token_count`, later tokens lie beyond the prefix.
        is_in_prefix = sum(self.partition_token_counts[: partition_index + 1]) < self.token_count
        return is_in_prefix and not self._get_marker_path(partition_index).exists()

    def _check_disk_space(self) -> None:
        expected_count = self.token_count
        if self.split.estimated_bytes is not None:
            bytes_per_token = 1 if self.tokenizer.is_byte_tokenizer else _BPE_BYTES_PER_TOKEN
            expected_count = min(expected_count, self.split.estimated_bytes / bytes_per_token)
        required_bytes = (expected_count - sum(self.partition_token_counts)) * self.dtype.itemsize
        free_bytes = shutil.disk_usage(self.directory).free
        if free_bytes < required_bytes < math.inf:
            raise KanzooError(
                f"The tokens need about {required_bytes / 1e9:,.2f} GB of disk space in {self.directory.parent}, which "
                f"has {free_bytes / 1e9:,.2f} GB free. Set KANZOO_CACHE to a directory on a larger disk, or tokenize "
                "less: with --data.stream true, only what --train.steps needs is tokenized."
            )

    def _write_partition(self, partition_index: int) -> None:
        if self.stop_event.is_set() or not self._needs_tokens(partition_index):
            return
        shards = [shard for shard in self._list_shards() if shard.partition_index == partition_index]
        chunk_count = shards[-1].cumulative_chunk_count if shards else 0
        batches = _batch_chunks(itertools.islice(self.split.partitions[partition_index](), chunk_count, None))
        temporary_path = get_partial_path(self.directory / str(partition_index))
        for first_batch in batches:
            num_bytes = 0
            with temporary_path.open("wb") as file:
                for batch in itertools.chain([first_batch], itertools.islice(batches, BATCHES_PER_SHARD - 1)):
                    if self.stop_event.is_set():
                        return
                    ids = self._encode_batch(batch)
                    file.write(ids.data)
                    self.partition_token_counts[partition_index] += len(ids)
                    num_bytes += sum(len(chunk.text.encode()) for chunk in batch)
                    chunk_count += len(batch)
                    if not self._needs_tokens(partition_index):
                        break
            sync_file(temporary_path)
            temporary_path.rename(self.directory / _Shard(partition_index, chunk_count, num_bytes).file_name)
            if not self._needs_tokens(partition_index):
                return
        self._get_marker_path(partition_index).touch()

    def _encode_batch(self, batch: list[TextChunk]) -> np.ndarray:
        separator = np.array(self.tokenizer.separator_ids)
        arrays = []
        for chunk, ids in zip(batch, self.tokenizer.encode([chunk.text for chunk in batch]), strict=True):
            if chunk.starts_document:
                arrays.append(separator)
            arrays.append(ids)
        return np.concatenate(arrays, dtype=self.dtype, casting="unsafe")


def _batch_chunks(chunks: Iterator[TextChunk]) -> Iterator[list[TextChunk]]:
    batch: list[TextChunk] = []
    character_count = 0
    for chunk in chunks:
        batch.append(chunk)
        character_count += len(chunk.text)
        if character_count >= _BATCH_CHARACTERS or len(batch) >= _BATCH_CHUNKS:
            yield batch
            batch, character_count = [], 0
    if batch:
        yield batch
