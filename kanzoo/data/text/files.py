"""Reads text, JSON Lines, CSV and Parquet files as a stream of chunks of bounded size."""

import csv
import gzip
import itertools
import json
import re
import zlib
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import IO, NamedTuple

from kanzoo.data.columns import find_column
from kanzoo.errors import KanzooError, summarize_error

CHUNK_CHARACTERS = 1 << 17
MAX_RECORD_CHARACTERS = 1 << 28
# The csv module buffers 4 bytes per character.
MAX_CSV_FIELD_CHARACTERS = 1 << 24
# The maximum decompressed size of the first MiB of a gzip file. Natural text gives 3 to 10 MiB.
MAX_GZIP_SAMPLE_BYTES = 1 << 28

JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
CSV_SUFFIXES = (".csv", ".tsv")
_RECORD_SUFFIXES = (".parquet", *JSON_SUFFIXES, *CSV_SUFFIXES)
CORPUS_SUFFIXES = (".txt", ".text", ".md", ".tokens", ".raw", *_RECORD_SUFFIXES)
DEFAULT_COLUMN = "text"

_MEBIBYTE = 1 << 20
_PARQUET_BATCH_ROWS = 256
_PARQUET_BATCH_BYTES = 1 << 24
# No supported tokenizer merges across the start of a space that follows a visible character.
_LAST_TOKEN_BOUNDARY = re.compile(r".*\S(?= )", re.DOTALL)
_SURROGATE = re.compile("[\ud800-\udfff]")


class TextChunk(NamedTuple):
    """A substring of one document, which can be tokenized independently."""

    text: str
    starts_document: bool


class ConversationRecord(NamedTuple):
    """The unvalidated values of a record's conversation columns, and its location for error messages."""

    location: str
    values: Sequence[object]


PartitionReader = Callable[[], Iterator[TextChunk]]
# Takes the available columns and the location for error messages, and returns the columns to read.
_ColumnSelector = Callable[[Collection[str], str], list[str]]
# A line or row number, and the values of the selected columns.
_Record = tuple[int, Sequence[object]]


@dataclass(frozen=True)
class TextSplit:
    """Text in partitions that can be read independently and repeatedly.

    Args:
        partitions: A reader for each partition, in text order.
        get_fingerprint: Returns a hash of the content, independent of paths and modification times.
        estimated_bytes: The approximate size of the text, or `None` if it is unknown.
        has_conversations: Returns whether the first record is a conversation. If so, `partitions` do not apply.
        read_conversations: Yields every record of a split that has conversations.
    """

    partitions: list[PartitionReader]
    get_fingerprint: Callable[[], str]
    estimated_bytes: int | None = None
    has_conversations: Callable[[], bool] = lambda: False
    read_conversations: Callable[[], Iterator[ConversationRecord]] = lambda: iter(())

    def read(self) -> Iterator[TextChunk]:
        return itertools.chain.from_iterable(read_partition() for read_partition in self.partitions)


def get_format_suffix(name: str) -> str:
    """Return the lowercase suffix of the file name `name`, ignoring `.gz`."""
    return Path(name.lower().removesuffix(".gz")).suffix


def read_file(path: Path, name: str, column: str) -> Iterator[TextChunk]:
    """Read `path` in the format that `name` implies. A text file is one document, as is each record of the others."""
    suffix = get_format_suffix(name)
    if suffix == ".xlsx":
        raise KanzooError(f"{name} is a workbook: save it as CSV, JSON Lines or Parquet.")
    if suffix in _RECORD_SUFFIXES:
        records = _read_records(path, name, lambda columns, source: [find_text_column(column, columns, source)])
        yield from split_documents(((number, values[0]) for number, values in records), _get_location(name), column)
        return
    with _translate_read_errors(name), _open_text(path, name) as stream:
        yield from _split_into_chunks(_read_text_blocks(stream, name))


def read_conversation_file(path: Path, name: str, column: str) -> Iterator[ConversationRecord]:
    """Read the conversation columns of each record of `path`, in the format that `name` implies."""
    if get_format_suffix(name) not in _RECORD_SUFFIXES:
        raise KanzooError(f"{name} is plain text, but other files hold conversations: keep them in separate datasets.")
    for number, values in _read_records(path, name, partial(find_record_columns, column)):
        yield ConversationRecord(f"{_get_location(name)} {number}", values)


def starts_with_conversation(path: Path, name: str, column: str) -> bool:
    if get_format_suffix(name) not in _RECORD_SUFFIXES:
        return False
    return any(
        is_conversation(record.values) for record in itertools.islice(read_conversation_file(path, name, column), 1)
    )


def is_conversation(values: Sequence[object]) -> bool:
    """Return whether the `values` of `find_record_columns` are a prompt and a completion, or a list of messages."""
    return len(values) == 2 or (isinstance(values[0], list) and any(isinstance(item, dict) for item in values[0]))


def find_record_columns(column: str, columns: Collection[str], source: str) -> list[str]:
    """Return `[column]`, or if the default column is missing, `["messages"]` or `["prompt", "completion"]`."""
    if column == DEFAULT_COLUMN and not any(name.strip().lower() == column for name in columns):
        for candidates in (["messages"], ["prompt", "completion"]):
            if all(candidate in columns for candidate in candidates):
                return candidates
    return [find_text_column(column, columns, source)]


def _get_location(name: str) -> str:
    return f"{name}, row" if get_format_suffix(name) == ".parquet" else f"{name}, line"


def _read_records(path: Path, name: str, select_columns: _ColumnSelector) -> Iterator[_Record]:
    suffix = get_format_suffix(name)
    with _translate_read_errors(name):
        if suffix == ".parquet":
            yield from enumerate(_read_parquet(path, name, select_columns), 1)
            return
        with _open_text(path, name) as stream:
            yield from (_read_json_lines if suffix in JSON_SUFFIXES else _read_csv)(stream, name, select_columns)


@contextmanager
def _translate_read_errors(name: str) -> Iterator[None]:
    try:
        yield
    except UnicodeError as error:
        raise KanzooError(f"{name} is not UTF-8 text: save it as UTF-8.") from error
    except (OSError, EOFError, zlib.error) as error:
        raise KanzooError(f"{name} is damaged or cannot be read: {summarize_error(error)}") from error


def split_documents(documents: Iterable[tuple[int, object]], location: str, column: str) -> Iterator[TextChunk]:
    """Split numbered documents into chunks, skipping null and empty ones. Errors name `location` and the number."""
    for row_number, document in documents:
        if document is None:
            continue
        if not isinstance(document, str):
            raise KanzooError(
                f"{location} {row_number}: {column!r} has type {type(document).__name__}, not str. "
                "Set the text column with --data.column."
            )
        if not document.isascii() and _SURROGATE.search(document):
            raise KanzooError(f"{location} {row_number}: the text contains an unpaired surrogate. Remove it.")
        starts = range(0, len(document), CHUNK_CHARACTERS)
        yield from _split_into_chunks(document[start : start + CHUNK_CHARACTERS] for start in starts)


def find_text_column(column: str, columns: Iterable[str], source: str) -> str:
    return find_column("text", column, columns, source, "--data.column")


def _open_text(path: Path, name: str) -> IO[str]:
    if not name.lower().endswith(".gz"):
        return path.open(encoding="utf-8-sig")
    with path.open("rb") as compressed, gzip.open(compressed) as decompressed:
        while compressed.tell() <= _MEBIBYTE and decompressed.read(_MEBIBYTE):
            if decompressed.tell() > MAX_GZIP_SAMPLE_BYTES:
                raise KanzooError(
                    f"The first MiB of {name} decompresses to more than the limit of {MAX_GZIP_SAMPLE_BYTES:,} bytes. "
                    "If it is text, decompress the file first."
                )
    return gzip.open(path, "rt", encoding="utf-8-sig")


def _split_into_chunks(blocks: Iterable[str]) -> Iterator[TextChunk]:
    """Move the boundaries between one document's blocks to offsets at which splitting does not change the tokens."""
    buffer, is_first = "", True
    for block in blocks:
        if buffer:
            match = _LAST_TOKEN_BOUNDARY.match(buffer)
            end = match.end() if match else len(buffer)
            yield TextChunk(buffer[:end], is_first)
            buffer, is_first = buffer[end:], False
        buffer += block
    if buffer:
        yield TextChunk(buffer, is_first)


def _check_no_nul(text: str, name: str) -> None:
    if "\0" in text:
        raise KanzooError(f"{name} contains NUL bytes, so it is binary or UTF-16: save it as UTF-8 text.")


def _read_text_blocks(stream: IO[str], name: str) -> Iterator[str]:
    while block := stream.read(CHUNK_CHARACTERS):
        _check_no_nul(block, name)
        yield block


def _read_lines(stream: IO[str], name: str, max_characters: int) -> Iterator[str]:
    for line_number, line in enumerate(iter(lambda: stream.readline(max_characters), ""), 1):
        if len(line) == max_characters:
            raise KanzooError(f"{name}, line {line_number} is over {max_characters:,} characters long: split it.")
        _check_no_nul(line, name)
        yield line


def _read_json_lines(stream: IO[str], name: str, select_columns: _ColumnSelector) -> Iterator[_Record]:
    for line_number, line in enumerate(_read_lines(stream, name, MAX_RECORD_CHARACTERS), 1):
        if line.isspace():
            continue
        location = f"{name}, line {line_number}"
        try:
            record = json.loads(line)
        except (ValueError, RecursionError):
            record = None
        if not isinstance(record, dict):
            raise KanzooError(f"{location} is not a JSON object. JSON Lines requires one complete object per line.")
        yield line_number, [record[column] for column in select_columns(record, location)]


def _read_csv(stream: IO[str], name: str, select_columns: _ColumnSelector) -> Iterator[_Record]:
    """Yield each row's first line number and values. The delimiter is the one that is most frequent in the header."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_CSV_FIELD_CHARACTERS))
    lines = _read_lines(stream, name, MAX_CSV_FIELD_CHARACTERS)
    header_line = next(lines, "")
    # The first candidate wins a tie.
    candidates = "\t,;|" if get_format_suffix(name) == ".tsv" else ",\t;|"
    delimiter = max(candidates, key=header_line.count)
    # A leading space belongs to the text, unless the header also has one after the delimiter.
    is_padded = f"{delimiter} " in header_line
    lines = itertools.chain([header_line], lines)
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=is_padded, strict=True)
    line_number = 1
    try:
        header = next(reader)
        column_indices = [header.index(column) for column in select_columns(header, f"{name}, line 1")]
        for index in column_indices:
            if header.count(header[index]) > 1:
                raise KanzooError(f"{name} has two columns named {header[index]!r}: rename one.")
        line_number = reader.line_num + 1
        for row in reader:
            if len(row) == len(header):
                yield line_number, [row[index] for index in column_indices]
            elif any(map(str.strip, row)):
                raise KanzooError(
                    f"{name}, line {line_number}: the row has {len(row)} field(s) and the header has {len(header)}. "
                    f"Quote fields that contain {delimiter!r} or a line break."
                )
            line_number = reader.line_num + 1
    except csv.Error as error:
        raise KanzooError(
            f"{name}, line {line_number}: a quoted field is not closed correctly ({error}). "
            "End it with a quote, and double each quote inside it."
        ) from error


def _read_parquet(path: Path, name: str, select_columns: _ColumnSelector) -> Iterator[Sequence[object]]:
    import pyarrow.parquet

    try:
        with pyarrow.parquet.ParquetFile(path, buffer_size=_MEBIBYTE, pre_buffer=False) as file:
            columns = select_columns(file.schema_arrow.names, name)
            for group_index in range(file.num_row_groups):
                group = file.metadata.row_group(group_index)
                group_bytes = sum(
                    metadata.total_uncompressed_size
                    for metadata in map(group.column, range(group.num_columns))
                    if metadata.path_in_schema in columns or metadata.path_in_schema.partition(".")[0] in columns
                )
                row_bytes = group_bytes // max(1, group.num_rows) + 1
                if row_bytes > MAX_RECORD_CHARACTERS:
                    raise KanzooError(f"{name} has rows of over {MAX_RECORD_CHARACTERS:,} bytes: split them.")
                batch_size = min(_PARQUET_BATCH_ROWS, _PARQUET_BATCH_BYTES // row_bytes + 1)
                for batch in file.iter_batches(batch_size, [group_index], columns):
                    yield from zip(*(batch.column(column).to_pylist() for column in columns), strict=True)
    except pyarrow.ArrowException as error:
        raise OSError(error) from error
