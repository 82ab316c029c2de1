"""Converts the local paths in a job's settings to and from the relocatable form that a run directory stores."""

import os
from collections.abc import Mapping
from pathlib import Path

# Setting values by section and name, as in `settings["data"]["path"]`.
Settings = Mapping[str, Mapping[str, object]]

# A stored path always has one of these prefixes, which distinguishes it from a Hub id or a bundled name.
_STORED_PREFIXES = ("./", "../", "~/")


def is_local_path(value: object) -> bool:
    """Return whether a parsed setting names a local file or directory. Parsing makes each such setting absolute."""
    return isinstance(value, str) and Path(value).is_absolute() and Path(value).exists()


def make_paths_relative(settings: Settings, run_directory: Path) -> Settings:
    """Return a copy of `settings` whose local paths are relative to `run_directory`."""
    return {
        section: {
            name: _make_relative(Path(str(value)), run_directory.resolve()) if is_local_path(value) else value
            for name, value in values.items()
        }
        for section, values in settings.items()
    }


def resolve_stored_paths(settings: Settings, run_directory: Path, search_ancestors: bool = False) -> dict[str, str]:
    """Return the absolute path for each setting that `make_paths_relative` converted, keyed by `section.name`.

    With `search_ancestors`, a missing `../../data/text` is looked up as `data/text` in each ancestor of
    `run_directory`, which handles a run that moved without its data. The caller must then verify the content.
    """
    return {
        f"{section}.{name}": str(_resolve_path(value, run_directory.resolve(), search_ancestors))
        for section, values in settings.items()
        for name, value in values.items()
        if isinstance(value, str) and value.startswith(_STORED_PREFIXES)
    }


def _make_relative(path: Path, run_directory: Path) -> str:
    # The last component is not resolved, because its name can select the file format or the split.
    physical_path = Path(os.path.normpath(path.parent.resolve() / path.name))
    home = Path.home().resolve()
    if physical_path.is_relative_to(home) and not run_directory.is_relative_to(home):
        # A relative path would contain the user name.
        return f"~/{physical_path.relative_to(home).as_posix()}"
    if physical_path.anchor != run_directory.anchor:
        return str(path)  # Windows has no relative path between two drives.
    # A symbolic link inside the project moves with the project, and its target does not.
    candidates = [physical_path] if ".." in path.parts or path.anchor != run_directory.anchor else [physical_path, path]
    relative_path = min(
        (candidate.relative_to(run_directory, walk_up=True) for candidate in candidates),
        key=lambda candidate: candidate.parts.count(".."),
    ).as_posix()
    return relative_path if relative_path.startswith("../") else f"./{relative_path}"


def _resolve_path(stored_path: str, run_directory: Path, search_ancestors: bool) -> Path:
    if stored_path.startswith("~/"):
        return Path(stored_path).expanduser()
    path = Path(os.path.normpath(run_directory / stored_path))
    trailing_parts = [component for component in Path(stored_path).parts if component != ".."]
    # A Python file is executed before its fingerprint is checked, so its location is never inferred.
    if path.exists() or not search_ancestors or not trailing_parts or path.suffix == ".py":
        return path
    candidates = (ancestor.joinpath(*trailing_parts) for ancestor in run_directory.parents)
    return next(filter(Path.exists, candidates), path)
