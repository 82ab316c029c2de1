"""Loads the standard image datasets: scikit-learn's digits, IDX (MNIST-format) files, and torchvision's datasets."""

import gzip
import math
import re
import zlib
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from kanzoo.data.cache import ensure_cache_entry
from kanzoo.data.images.image_split import ImageSplit
from kanzoo.data.splits import ALL_SPLIT
from kanzoo.errors import KanzooError, summarize_error

if TYPE_CHECKING:
    from torchvision.datasets import CIFAR10, MNIST

MAX_IDX_BYTES = 1 << 30
_DIGITS_MAX_VALUE = 16


def load_digits_splits() -> dict[str, ImageSplit]:
    from sklearn.datasets import load_digits

    digits = load_digits()
    pixels = (digits.images * (255 / _DIGITS_MAX_VALUE)).round().astype(np.uint8)
    return {ALL_SPLIT: ImageSplit(pixels, digits.target.astype(str).tolist())}


def load_idx_splits(image_files: list[Path]) -> dict[str, ImageSplit]:
    """Read each of `image_files` with the label file of the corresponding name."""
    if len({file.parent for file in image_files}) > 1:
        raise KanzooError(
            f"{image_files[0].parent} and {image_files[-1].parent} both contain MNIST files: "
            "set --data.path to one of them."
        )
    splits = {}
    for image_file in image_files:
        label_file = image_file.with_name(re.sub("images(.)idx3", r"labels\1idx1", image_file.name))
        pixels, labels = _read_idx(image_file), _read_idx(label_file)
        if pixels.ndim != 3 or labels.shape != pixels.shape[:1]:
            raise KanzooError(f"{image_file} and its label file do not contain the same number of examples.")
        split = "train" if image_file.name.startswith("train") else "test"
        splits[split] = ImageSplit(pixels, labels.astype(str).tolist())
    return splits


def _read_idx(file: Path) -> np.ndarray:
    try:
        with gzip.open(file) if file.suffix == ".gz" else file.open("rb") as stream:
            dimension_count = stream.read(4)[3]
            shape = np.frombuffer(stream.read(4 * dimension_count), ">u4").tolist()
            byte_count = math.prod(shape)
            if byte_count > MAX_IDX_BYTES:
                raise ValueError(f"its header declares {byte_count:,} bytes, above the limit of {MAX_IDX_BYTES:,}")
            # One more byte, so that a file that is longer than its header declares fails to reshape.
            return np.frombuffer(stream.read(byte_count + 1), np.uint8).reshape(shape)
    except (OSError, EOFError, zlib.error, ValueError, IndexError) as error:
        raise KanzooError(f"{file} is damaged or cannot be read: {summarize_error(error)}") from error


def load_torchvision_splits(class_name: str, root: Path, download: bool) -> dict[str, ImageSplit]:
    """Load `torchvision.datasets.<class_name>` from `root`.

    torchvision unpickles CIFAR's files only after verifying their published checksums.
    """
    import torchvision

    def load_dataset(train: bool, download: bool = False) -> "MNIST | CIFAR10":
        return getattr(torchvision.datasets, class_name)(str(root), train=train, download=download)

    try:
        if download:
            ensure_cache_entry(f"downloaded-{class_name}", lambda _: load_dataset(train=True, download=True))
        datasets = {"train": load_dataset(train=True), "test": load_dataset(train=False)}
    except (OSError, RuntimeError) as error:
        raise KanzooError(
            f"Cannot load {class_name} ({summarize_error(error)}). Set --data.path to a directory of its files."
        ) from error
    # torchvision names MNIST's classes "0 - zero" and so on. Keep only "0", to match the labels of the IDX files.
    classes = [name.partition(" - ")[0] for name in datasets["train"].classes]
    return {
        split: ImageSplit(np.asarray(dataset.data), [classes[target] for target in dataset.targets], classes)
        for split, dataset in datasets.items()
    }
