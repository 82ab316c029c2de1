"""Resolves `--data.path` to named splits of text."""

import logging
import re
from collections.abc import Iterator
from functools import cache, partial
from http.client import HTTPException
from pathlib import Path
from pydoc_data.topics import topics
from urllib.parse import urlsplit
from urllib.request import urlretrieve

from kanzoo.data.cache import compute_digest, ensure_cache_entry
from kanzoo.data.paths import list_visible_files
from kanzoo.data.splits import ALL_SPLIT, group_by_split
from kanzoo.data.text.files import (
    CORPUS_SUFFIXES,
    CSV_SUFFIXES,
    PartitionReader,
    TextChunk,
    TextSplit,
    get_format_suffix,
    read_conversation_file,
    read_file,
    split_documents,
    starts_with_conversation,
)
from kanzoo.data.text.hub_datasets import MAX_PARTITION_COUNT, HubDataset
from kanzoo.errors import KanzooError, summarize_error
from kanzoo.files import compute_file_checksum

_DOWNLOAD_FILE = "file"
_METADATA_FILE = re.compile(r"(readme|licen[cs]e|dataset_infos?|dataset_dict)(\..*)?", re.IGNORECASE)
# Scripts, settings, images and other tools' outputs, which often accompany a corpus and are not part of it.
_AUXILIARY_SUFFIXES = {
    *(".py", ".pyc", ".ipynb", ".sh", ".yaml", ".yml", ".toml", ".ini", ".lock"),
    *(".png", ".jpg", ".jpeg", ".gif", ".svg", ".webp", ".db", ".bin", ".pkl", ".npy"),
}

logger = logging.getLogger(__name__)


def find_splits(
    source: str | None,
    column: str = "text",
    subset: str | None = None,
    stream: bool = False,
    revision: str | None = None,
    legacy_file_selection: bool = False,
) -> dict[str, TextSplit]:
    """Return the splits of a file, a directory, a file's URL, a `datasets` id, or Python's language reference (`None`).

    With `legacy_file_selection`, a directory's CSV files and files of unknown formats are skipped, as in pipeline
    version 1.
    """
    if source is None:
        documents = list(topics.values())
        read_topics = partial(split_documents, list(enumerate(documents, 1)), "Python topic", column)
        return {ALL_SPLIT: TextSplit([read_topics], lambda: compute_digest(*documents))}
    if source.startswith(("http://", "https://")):
        return {ALL_SPLIT: _create_file_split({_download_file(source): urlsplit(source).path}, column)}
    path = Path(source).expanduser()
    if source and path.is_dir():
        groups = group_by_split(path, _list_corpus_files(path, legacy_file_selection))
        return {name: _create_file_split({file: str(file) for file in files}, column) for name, files in groups.items()}
    if path.is_file():
        return {ALL_SPLIT: _create_file_split({path: source}, column)}
    return HubDataset(source, subset, revision, column, stream).get_splits()


def _create_file_split(names: dict[Path, str], column: str) -> TextSplit:
    """Return a split of files. `names` maps each file to the name that determines its format and appears in errors."""
    paths = list(names)
    partition_count = min(MAX_PARTITION_COUNT, len(paths))

    def read_partition(index: int) -> Iterator[TextChunk]:
        start = len(paths) * index // partition_count
        stop = len(paths) * (index + 1) // partition_count
        for path in paths[start:stop]:
            yield from read_file(path, names[path], column)

    @cache
    def get_fingerprint() -> str:
        file_keys = [(get_format_suffix(name), compute_file_checksum(path)) for path, name in names.items()]
        return compute_digest(column, *file_keys)

    partitions: list[PartitionReader] = [partial(read_partition, index) for index in range(partition_count)]
    return TextSplit(
        partitions,
        get_fingerprint,
        sum(path.stat().st_size for path in paths),
        has_conversations=partial(starts_with_conversation, paths[0], names[paths[0]], column),
        read_conversations=lambda: (
            record for path, name in names.items() for record in read_conversation_file(path, name, column)
        ),
    )


def _list_corpus_files(directory: Path, legacy_file_selection: bool) -> list[Path]:
    suffixes = [suffix for suffix in CORPUS_SUFFIXES if not (legacy_file_selection and suffix in CSV_SUFFIXES)]
    format_hint = f"Supported suffixes are {', '.join(suffixes)}, each also with .gz."
    corpus_files, skipped_files = [], []
    for file in list_visible_files(directory, lambda file: not _METADATA_FILE.fullmatch(file.name)):
        suffix = get_format_suffix(file.name)
        if suffix in suffixes:
            corpus_files.append(file)
        elif suffix in _AUXILIARY_SUFFIXES or legacy_file_selection:
            skipped_files.append(file)
        else:
            raise KanzooError(f"{file} has an unknown format: rename it, or move it out of {directory}. {format_hint}")
    if not corpus_files:
        raise KanzooError(f"{directory} contains no corpus files. {format_hint}")
    if skipped_files:
        logger.warning(f"Skipping {len(skipped_files):,} file(s) that are not text data, such as {skipped_files[0]}.")
    return corpus_files


def _download_file(url: str) -> Path:
    def write_download(directory: Path) -> None:
        urlretrieve(url, directory / _DOWNLOAD_FILE)

    try:
        return ensure_cache_entry(f"download-{compute_digest(url)}", write_download) / _DOWNLOAD_FILE
    except (OSError, ValueError, HTTPException) as error:
        raise KanzooError(
            f"Cannot download {url} ({summarize_error(error)}). Set --data.path to a local copy."
        ) from error
