"""Atomic writes of files and directories, file checksums, and the locations of the cache and the bundled data."""

import hashlib
import os
import re
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from kanzoo.errors import KanzooError

_CONFIG_FILE = "config.json"
_WEIGHT_FILE = re.compile(r"model(-\d{5}-of-\d{5})?\.safetensors(\.index\.json)?")


def check_writable(option: str, path: Path) -> None:
    """Raise an error that names `option` if `path` cannot be created. Call it before the work that writes `path`."""
    resolved = path.resolve()
    directory = next(parent for parent in (resolved, *resolved.parents) if parent.exists())
    if not directory.is_dir() or not os.access(directory, os.W_OK | os.X_OK):
        raise KanzooError(f"{option} cannot be created at {path}, because {directory} is not a writable directory.")


def write_atomically(path: Path, content: str | bytes) -> None:
    """Create or replace `path`. After a failure, it has its previous content."""
    temporary_path = get_partial_path(path)
    try:
        temporary_path.write_bytes(content.encode() if isinstance(content, str) else content)
        sync_file(temporary_path)
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


@contextmanager
def write_directory_atomically(path: Path) -> Iterator[Path]:
    """Yield an empty directory that replaces `path` if the block ends without an error.

    The caller must be the only writer of `path`.
    """
    # Renaming onto a symbolic link would replace the link, and not the directory that it names.
    path = path.resolve()
    temporary_path = get_partial_path(path)
    shutil.rmtree(temporary_path, ignore_errors=True)
    temporary_path.mkdir(parents=True)
    try:
        yield temporary_path
        for file in temporary_path.rglob("*"):
            if file.is_file():
                sync_file(file)
        remove_directory(path)
        temporary_path.rename(path)
    finally:
        shutil.rmtree(temporary_path, ignore_errors=True)


@contextmanager
def create_file_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path that becomes the new file `path` if the block ends without an error."""
    with tempfile.TemporaryDirectory(prefix=".", suffix=".partial", dir=path.parent) as directory:
        temporary_path = Path(directory, path.name)
        yield temporary_path
        sync_file(temporary_path)
        if path.exists():
            raise FileExistsError(f"{path} already exists and will not be overwritten.")
        temporary_path.replace(path)


@contextmanager
def update_model_directory(path: Path) -> Iterator[Path]:
    """Yield an empty directory whose files replace those in `path` if the block ends without an error.

    Other files in `path` stay, except the weight shards of an earlier save. `config.json` is removed first and moved
    last, so a process that is killed in between never leaves one model's config with another's weights.
    """
    path.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".", suffix=".partial", dir=path) as directory:
        yield Path(directory)
        new_files = sorted(Path(directory).iterdir(), key=lambda file: file.name == _CONFIG_FILE)
        for file in filter(Path.is_file, new_files):
            sync_file(file)
        if any(_WEIGHT_FILE.fullmatch(file.name) for file in new_files):
            old_weight_files = [file for file in path.iterdir() if _WEIGHT_FILE.fullmatch(file.name)]
            for old_file in [path / _CONFIG_FILE, *old_weight_files]:
                old_file.unlink(missing_ok=True)
        for file in new_files:
            if file.is_dir():
                shutil.copytree(file, path / file.name, dirs_exist_ok=True)
            else:
                file.replace(path / file.name)


def remove_directory(path: Path) -> None:
    """Delete `path` if it exists. It is renamed first, so an interruption never leaves it partially deleted."""
    deletion_path = _get_hidden_sibling(path, "removed")
    shutil.rmtree(deletion_path, ignore_errors=True)
    if path.exists():
        shutil.rmtree(path.rename(deletion_path))


def remove_partial_directories(directory: Path) -> None:
    """Delete the partially written and partially deleted directories that a killed process left in `directory`."""
    for stale_path in (*directory.glob(".*.partial"), *directory.glob(".*.removed")):
        shutil.rmtree(stale_path, ignore_errors=True)


def compute_file_checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def get_bundled_directory(name: str) -> Path:
    """Return the top-level project directory `name`: inside the package in a wheel, and its sibling in a checkout."""
    package = Path(__file__).parent
    return package / name if (package / name).is_dir() else package.parent / name


def get_cache_directory() -> Path:
    return Path(os.environ.get("KANZOO_CACHE") or Path.home() / ".cache" / "kanzoo")


def get_partial_path(path: Path) -> Path:
    """Return the hidden temporary path that is written first and then renamed to `path`."""
    return _get_hidden_sibling(path, "partial")


def _get_hidden_sibling(path: Path, suffix: str) -> Path:
    return path.with_name(f".{path.name}.{suffix}")


def sync_file(file: Path) -> None:
    """Flush `file` to the storage device."""
    with file.open("rb+") as stream:
        os.fsync(stream.fileno())
