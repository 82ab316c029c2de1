"""Collects and validates the class names of an image dataset, and encodes its labels as class indices."""

import re
import unicodedata
from collections.abc import Iterable, Sequence

import numpy as np

from kanzoo.data.images.directories import UNLABELED
from kanzoo.data.images.image_split import ImageSplit
from kanzoo.errors import KanzooError, check_choice

_MAX_LISTED_CLASSES = 10


def collect_classes(splits: Iterable[ImageSplit]) -> list[str]:
    """Return the classes of all splits, so that labels agree between them: in declared order, then natural order."""
    declared_classes: dict[str, None] = {}
    observed_labels: set[str] = set()
    for images in splits:
        declared_classes |= dict.fromkeys(images.classes)
        observed_labels |= set(images.labels)
    undeclared_classes = observed_labels - declared_classes.keys() - {UNLABELED}
    return [*declared_classes, *sorted(undeclared_classes, key=_get_natural_sort_key)]


def _get_natural_sort_key(name: str) -> tuple[list[int | str], str]:
    """Return a key that compares runs of digits numerically, so that class2 sorts before class10."""
    # Splitting on a capture group puts the digit runs at the odd indices.
    segments = re.split(r"(\d+)", name)
    return [int(segment) if index % 2 else segment for index, segment in enumerate(segments)], name


def check_class_coverage(splits: dict[str, ImageSplit], train_images: ImageSplit, path: str | None) -> list[str]:
    """Reject class names that disagree between splits. Return a warning for each split with classes not in training."""
    train_classes = set(train_images.labels)
    warnings = []
    train_name_by_normalized_name = {_normalize_class_name(name): name for name in sorted(train_classes)}
    for split, images in splits.items():
        split_classes = set(images.labels) - {UNLABELED}
        missing_classes = sorted(split_classes - train_classes)
        if not missing_classes:
            continue
        for name in missing_classes:
            train_name = train_name_by_normalized_name.get(_normalize_class_name(name))
            if train_name is not None and train_name not in split_classes:
                raise KanzooError(
                    f"The class {name!r} of the {split} split of {path} is {train_name!r} in the train split: "
                    "rename one of them."
                )
        names = ", ".join(missing_classes[:_MAX_LISTED_CLASSES])
        if train_classes.isdisjoint(split_classes):
            raise KanzooError(
                f"No class of the {split} split of {path} ({names}) is in the train split: use the same class names."
            )
        warnings.append(f"{len(missing_classes)} class(es) of the {split} split have no training images: {names}.")
    return warnings


def _normalize_class_name(name: str) -> str:
    """Return `name` normalized for letter case, punctuation, leading zeros, Unicode composition and a plural `s`."""
    words = re.findall(r"\d+|[^\W\d_]+", unicodedata.normalize("NFC", name).casefold())
    return "".join(word.lstrip("0") or "0" for word in words).removesuffix("s")


def encode_labels(images: ImageSplit, classes: Sequence[str]) -> np.ndarray:
    """Return each image's index into `classes`."""
    class_indices = {name: index for index, name in enumerate(classes)}
    # Numeric labels index into `classes`, unless the class names are numbers too.
    if not any(name.isdigit() for name in classes):
        class_indices |= {str(index): index for index in range(len(classes))}
    if UNLABELED in images.labels:
        name = images.get_name(images.labels.index(UNLABELED))
        raise KanzooError(f"The image {name} has no class: label it (in a directory, as SPLIT/CLASS/...) or remove it.")
    if unknown_labels := set(images.labels) - class_indices.keys():
        check_choice("class", min(unknown_labels), classes)
    return np.array([class_indices[label] for label in images.labels], dtype=np.int64)
