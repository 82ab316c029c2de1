"""Recognizes Hugging Face Hub dataset ids, resolves their revisions, and loads or streams their splits."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING

from kanzoo.data.splits import normalize_split_name
from kanzoo.errors import KanzooError, summarize_error

if TYPE_CHECKING:
    from datasets import Dataset, IterableDataset

_DATASET_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")
# A path with one of these extensions is a file name, even though it is also a valid Hub id.
_FILE_EXTENSIONS = {
    *("txt", "text", "md", "tokens", "raw", "json", "jsonl", "ndjson", "csv", "tsv", "xlsx", "parquet", "arrow"),
    *("gz", "bz2", "xz", "zst", "zip", "tar", "tgz", "npy", "npz", "png", "jpg", "jpeg"),
}
_HUB_TIMEOUT_SECONDS = 10


def is_dataset_id(path: str) -> bool:
    """Return whether `path` is a Hub id, as opposed to a local path, a URL or a mistyped file name."""
    if not _DATASET_ID.fullmatch(path) or Path(path).exists():
        return False
    extension = Path(path).suffix.lower().removeprefix(".")
    return extension not in _FILE_EXTENSIONS and not (extension.isalpha() and Path(path).parent.is_dir())


def is_commit_hash(revision: str | None) -> bool:
    return re.fullmatch("[0-9a-f]{40}", revision or "") is not None


def resolve_dataset_revision(path: str | None, revision: str | None = None) -> str | None:
    """Return the commit hash of the branch or tag `revision` (by default `main`) of the Hub dataset `path`.

    `revision` is returned unchanged if `path` is not a dataset id, or if the request fails: loading the dataset then
    uses the `datasets` cache or reports the cause. A commit hash needs no request.
    """
    if path is None or not is_dataset_id(path) or is_commit_hash(revision):
        return revision
    from huggingface_hub import HfApi

    try:
        return HfApi().dataset_info(path, revision=revision, timeout=_HUB_TIMEOUT_SECONDS, expand=["sha"]).sha
    except Exception:  # the exception types depend on the version of the HTTP client
        return revision


def load_hub_dataset(name: str, subset: str | None, revision: str | None = None) -> dict[str, "Dataset"]:
    """Download the splits of the Hub dataset `name`. Call it after ruling out every other meaning of `--data.path`."""
    with _translate_dataset_errors(name) as datasets:
        tables = datasets.load_dataset(name, subset, **_get_revision_arguments(revision))
    # Offline, `datasets` substitutes the most recently cached commit, which names the directory of its Arrow files.
    cached_revisions = {Path(file["filename"]).parent.name for table in tables.values() for file in table.cache_files}
    if is_commit_hash(revision) and any(map(is_commit_hash, cached_revisions - {revision})):
        raise KanzooError(
            f"Revision {revision} of {name} is not cached, and the Hub is unreachable. Retry with network access."
        )
    return {normalize_split_name(str(split)): table for split, table in tables.items()}


def stream_hub_dataset(
    name: str, subset: str | None, revision: str | None = None
) -> dict[str, tuple["IterableDataset", list[str]]]:
    """Return each split of the Hub dataset `name` as an `IterableDataset`, with the URLs of its files."""
    with _translate_dataset_errors(name) as datasets:
        builder = datasets.load_dataset_builder(name, subset, **_get_revision_arguments(revision))
        streams, files = builder.as_streaming_dataset(), builder.config.data_files
        return {normalize_split_name(str(split)): (stream, list(files[split])) for split, stream in streams.items()}


def _get_revision_arguments(revision: str | None) -> dict[str, str]:
    return {} if revision is None else {"revision": revision}


@contextmanager
def _translate_dataset_errors(name: str) -> Iterator[ModuleType]:
    """Yield the `datasets` module, and convert any error from loading the dataset `name` to a `KanzooError`."""
    if not is_dataset_id(name):
        raise KanzooError(
            f"No file or directory at {name!r}: set --data.path to a local path or a dataset id (owner/name)."
        )
    import datasets

    try:
        yield datasets
    except Exception as error:  # each transport and file format has its own exception types
        raise KanzooError(
            f"{name!r} is not a local file or directory, and it failed to load as a dataset: {summarize_error(error)} "
            "Check --data.path, --data.subset and --data.revision."
        ) from error
