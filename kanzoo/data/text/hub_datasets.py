"""Reads the text of a Hub dataset through `datasets`."""

import json
from collections.abc import Iterator
from dataclasses import astuple, dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from kanzoo.data.cache import compute_digest, ensure_cache_entry
from kanzoo.data.hub import is_commit_hash, load_hub_dataset, stream_hub_dataset
from kanzoo.data.text.files import (
    ConversationRecord,
    TextChunk,
    TextSplit,
    find_record_columns,
    find_text_column,
    is_conversation,
    split_documents,
)
from kanzoo.errors import KanzooError, summarize_error

if TYPE_CHECKING:
    from datasets import Dataset, IterableDataset

MAX_PARTITION_COUNT = 256
_ROWS_PER_PARTITION = 10_000
_BATCH_ROWS = 256
_INDEX_FILE = "splits.json"


@dataclass(frozen=True)
class HubDataset:
    """A text column of a Hub dataset. The field values, in this order, form the cache key of its split index."""

    name: str
    subset: str | None
    revision: str | None
    column: str
    stream: bool

    def get_splits(self) -> dict[str, TextSplit]:
        """Return the splits. A commit is immutable, so its split index is cached, and only reading needs a network."""
        if not is_commit_hash(self.revision):
            return self._opened_splits
        index_file = ensure_cache_entry(f"dataset-{compute_digest(*astuple(self))}", self._write_index) / _INDEX_FILE
        return {
            name: self._create_lazy_split(name, entry) for name, entry in json.loads(index_file.read_text()).items()
        }

    def _write_index(self, directory: Path) -> None:
        index = {
            name: {
                "part_count": len(split.partitions),
                "fingerprint": split.get_fingerprint(),
                "estimated_bytes": split.estimated_bytes,
                "has_conversations": split.has_conversations(),
            }
            for name, split in self._opened_splits.items()
        }
        (directory / _INDEX_FILE).write_text(json.dumps(index))

    def _create_lazy_split(self, name: str, index_entry: dict[str, Any]) -> TextSplit:
        partition_count = index_entry["part_count"]

        def read_partition(index: int) -> Iterator[TextChunk]:
            partitions = self._opened_splits[name].partitions
            if len(partitions) != partition_count:
                raise KanzooError(
                    f"This version of `datasets` reads {self.name} in {len(partitions)} partitions, and the token "
                    f"cache has {partition_count}. Restore the earlier version, or set KANZOO_CACHE to an empty "
                    "directory."
                )
            return partitions[index]()

        return TextSplit(
            [partial(read_partition, index) for index in range(partition_count)],
            lambda: index_entry["fingerprint"],
            index_entry["estimated_bytes"],
            has_conversations=lambda: index_entry.get("has_conversations", False),
            read_conversations=lambda: self._opened_splits[name].read_conversations(),
        )

    @cached_property
    def _opened_splits(self) -> dict[str, TextSplit]:
        if self.stream:
            streams = stream_hub_dataset(self.name, self.subset, self.revision)
            return {name: self._create_streamed_split(stream, urls) for name, (stream, urls) in streams.items()}
        tables = load_hub_dataset(self.name, self.subset, self.revision)
        return {name: self._create_table_split(table) for name, table in tables.items()}

    def _create_table_split(self, table: "Dataset") -> TextSplit:
        columns = find_record_columns(self.column, table.column_names, self.name)
        if len(table) and is_conversation([table[0][column] for column in columns]):
            return self._create_conversation_split(table, columns)
        column = find_text_column(self.column, table.column_names, self.name)
        partition_count = min(MAX_PARTITION_COUNT, len(table) // _ROWS_PER_PARTITION + 1)

        def read_partition(index: int) -> Iterator[TextChunk]:
            batches = table.select_columns(column).shard(partition_count, index, contiguous=True).iter(_BATCH_ROWS)
            documents = (document for batch in batches for document in batch[column])
            return split_documents(enumerate(documents, 1), f"{self.name}, shard {index}, row", column)

        return TextSplit(
            [partial(read_partition, index) for index in range(partition_count)],
            lambda: compute_digest(column, table._fingerprint),
            table.data.column(column).nbytes,
        )

    def _create_conversation_split(self, table: "Dataset", columns: list[str]) -> TextSplit:
        def read_conversations() -> Iterator[ConversationRecord]:
            for row_number, row in enumerate(table.select_columns(columns), 1):
                yield ConversationRecord(f"{self.name}, row {row_number}", [row[column] for column in columns])

        return TextSplit(
            [],
            lambda: compute_digest(*columns, table._fingerprint),
            has_conversations=lambda: True,
            read_conversations=read_conversations,
        )

    def _create_streamed_split(self, stream: "IterableDataset", urls: list[str]) -> TextSplit:
        """Wrap `stream`. The files' `urls` contain the commit hash, so they serve as the content's fingerprint."""
        partition_count = min(MAX_PARTITION_COUNT, stream.num_shards)

        def read_documents(index: int) -> Iterator[object]:
            try:
                for batch in stream.shard(partition_count, index, contiguous=True).iter(_BATCH_ROWS):
                    if is_conversation([batch[name][0] for name in find_record_columns(self.column, batch, self.name)]):
                        raise KanzooError(
                            f"{self.name} holds conversations, which are not streamed: remove --data.stream."
                        )
                    yield from batch[find_text_column(self.column, batch, self.name)]
            except KanzooError:
                raise
            except Exception as error:  # each transport and file format has its own exception types
                raise KanzooError(
                    f"The stream of {self.name} broke off ({summarize_error(error)}). "
                    "Run again: finished shards are kept."
                ) from error

        def read_partition(index: int) -> Iterator[TextChunk]:
            documents = read_documents(index)
            return split_documents(enumerate(documents, 1), f"{self.name}, shard {index}, row", self.column)

        split_info = (stream.info.splits or {}).get(str(stream.split))
        return TextSplit(
            [partial(read_partition, index) for index in range(partition_count)],
            lambda: compute_digest(self.column, *urls),
            split_info.num_bytes if split_info and split_info.num_bytes else None,
        )
