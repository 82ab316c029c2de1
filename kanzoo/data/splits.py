"""Split names: assigns files to splits, and selects the split for training or evaluation."""

import re
from collections.abc import Iterable
from pathlib import Path

from kanzoo.errors import KanzooError

# The name of the single split of a source that defines no splits.
ALL_SPLIT = "all"
# Requests the train split, or `ALL_SPLIT` if the source defines no splits.
TRAIN_OR_ALL_SPLIT = "train or all"

SPLIT_ALIASES = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("validation", "valid", "val", "dev"), "validation"),
    **dict.fromkeys(("test", "testing"), "test"),
}


def normalize_split_name(name: str) -> str:
    return SPLIT_ALIASES.get(name.lower(), name)


def find_named_splits(name: str) -> set[str]:
    """Return the splits whose aliases occur as words in the file or directory name `name`."""
    return {SPLIT_ALIASES[word] for word in re.findall("[a-z]+", name.lower()) if word in SPLIT_ALIASES}


def group_by_split(directory: Path, files: list[Path]) -> dict[str, list[Path]]:
    """Group `files` by the split that their paths relative to `directory` name."""
    groups: dict[str, list[Path]] = {}
    for file in files:
        groups.setdefault(_infer_file_split(directory, file), []).append(file)
    if ALL_SPLIT in groups and len(groups) > 1:
        unassigned_file = groups.pop(ALL_SPLIT)[0]
        assigned_file = next(iter(groups.values()))[0]
        raise KanzooError(
            f"{assigned_file} is named after a split and {unassigned_file} is not: "
            "move each file into a train, validation or test subdirectory."
        )
    return groups


def _infer_file_split(directory: Path, file: Path) -> str:
    # The outermost path component takes precedence, so train/the-acid-test.txt belongs to the train split.
    for component in file.relative_to(directory).parts:
        splits = find_named_splits(component)
        if len(splits) > 1:
            raise KanzooError(f"{file} names more than one split ({', '.join(sorted(splits))}): rename it.")
        if splits:
            return splits.pop()
    return ALL_SPLIT


def select_training_split(splits: Iterable[str], source: object) -> str:
    """Return `"train"`, or `ALL_SPLIT` if the source defines no splits. Errors name `source`."""
    names = list(splits)
    if "train" in names:
        return "train"
    if ALL_SPLIT in names:
        return ALL_SPLIT
    raise KanzooError(f"{source} has no train split, only: {', '.join(names)}.")


def select_evaluation_split(splits: Iterable[str], requested_split: str | None, source: object) -> str:
    """Return the normalized `requested_split`: by default `"test"`, or `ALL_SPLIT` if the source defines no splits."""
    names = list(splits)
    if requested_split == TRAIN_OR_ALL_SPLIT:
        return select_training_split(names, source)
    default_split = ALL_SPLIT if ALL_SPLIT in names else "test"
    name = normalize_split_name(requested_split) if requested_split else default_split
    if name not in names:
        hint = "leave out --split to evaluate all of it" if ALL_SPLIT in names else f"pass --split {' or '.join(names)}"
        raise KanzooError(f"{source} has no {name} split: {hint}.")
    return name
