"""Lists the files of a data directory, and makes local data paths absolute."""

from collections.abc import Callable
from pathlib import Path


def list_visible_files(directory: Path, predicate: Callable[[Path], bool]) -> list[Path]:
    """Return the files under `directory` that satisfy `predicate`, recursively and sorted by name.

    Symbolic links are followed, except those to an ancestor. Hidden entries and the `__MACOSX` directory of macOS zip
    archives are skipped.
    """
    files: list[Path] = []
    for entry in sorted(directory.iterdir()):
        if entry.name.startswith(".") or entry.name == "__MACOSX":
            continue
        if entry.is_dir():
            links_to_ancestor = directory.resolve().is_relative_to(entry.resolve())
            if not links_to_ancestor:
                files += list_visible_files(entry, predicate)
        elif predicate(entry):
            files.append(entry)
    return files


def to_absolute_path(path: str | None) -> str | None:
    """Make an existing local `path` absolute, so a run resumes from any working directory. Return others unchanged."""
    if path and Path(path).expanduser().exists():
        return str(Path(path).expanduser().absolute())
    return path
