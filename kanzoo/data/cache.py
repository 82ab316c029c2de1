"""The disk cache of expensive results. Each entry is a directory that is named after a hash of its inputs."""

import hashlib
import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock

from kanzoo.files import get_cache_directory, remove_directory, write_atomically, write_directory_atomically

# Included in every entry's name. Increment it when the same inputs produce a different result.
CACHE_VERSION = 2
_MANIFEST_FILE = ".sizes"


def compute_digest(*values: object) -> str:
    """Return 32 hexadecimal digits of the SHA-256 hash of `repr(values)`."""
    return hashlib.sha256(repr(values).encode()).hexdigest()[:32]


def ensure_cache_entry(name: str, build: Callable[[Path], object]) -> Path:
    """Return the cache directory `name`, after calling `build` to fill it if it is missing or truncated."""
    with _lock_entry(name) as entry:
        if _read_manifest(entry) != _get_file_sizes(entry):
            with write_directory_atomically(entry) as directory:
                build(directory)
                _write_manifest(directory)
    return entry


@contextmanager
def extend_cache_entry(name: str) -> Iterator[Path]:
    """Yield the cache directory `name` for adding files. It is emptied first if a file was removed or truncated."""
    with _lock_entry(name) as entry:
        manifest = _read_manifest(entry) or {}
        if not manifest.items() <= _get_file_sizes(entry).items():
            remove_directory(entry)
        entry.mkdir(exist_ok=True)
        try:
            yield entry
        finally:
            if _read_manifest(entry) != _get_file_sizes(entry):
                _write_manifest(entry)


@contextmanager
def _lock_entry(name: str) -> Iterator[Path]:
    """Yield the path of the cache directory `name` while holding its inter-process lock."""
    entry = get_cache_directory() / f"{name}-v{CACHE_VERSION}"
    entry.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(entry.with_name(f".{entry.name}.lock")):
        yield entry


def _get_file_sizes(directory: Path) -> dict[str, int]:
    return {file.name: file.stat().st_size for file in sorted(directory.glob("[!.]*"))}


def _read_manifest(directory: Path) -> dict[str, int] | None:
    try:
        return json.loads((directory / _MANIFEST_FILE).read_text())
    except (FileNotFoundError, ValueError):
        return None


def _write_manifest(directory: Path) -> None:
    write_atomically(directory / _MANIFEST_FILE, json.dumps(_get_file_sizes(directory)))
