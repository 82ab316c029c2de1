"""Loads labeled images as model inputs. Small splits are cached in memory, and large ones are decoded per batch."""

import copy
import hashlib
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor

from kanzoo.data.cache import compute_digest
from kanzoo.data.hub import resolve_dataset_revision
from kanzoo.data.images.holdout import (
    HashedImages,
    create_validation_split,
    restore_validation_split,
    select_legacy_validation_indices,
)
from kanzoo.data.images.image_split import ImageSplit
from kanzoo.data.images.labels import check_class_coverage, collect_classes, encode_labels
from kanzoo.data.images.sources import ImageSource
from kanzoo.data.images.statistics import (
    choose_image_size,
    compute_mean_and_std,
    fit_value_range,
    load_sample_pixels,
    select_sample_indices,
)
from kanzoo.data.paths import to_absolute_path
from kanzoo.data.prefetch import prefetch_batches
from kanzoo.data.splits import ALL_SPLIT, normalize_split_name, select_evaluation_split, select_training_split
from kanzoo.errors import KanzooError, check_choice, check_int, check_number
from kanzoo.models.image_decoding import UINT16_RANGE
from kanzoo.models.image_processing import Box, KANImageProcessor

MAX_IN_MEMORY_BYTES = 1 << 31
# The identity key that only runs started by kanzoo 0.2 have. They keep its file selection, split and scaling.
LEGACY_IDENTITY_KEY = "the set of images"
_IMAGES_PER_REQUEST = 256


@dataclass
class ImageSettings(ImageSource):
    """The training images. The default is scikit-learn's 8x8 digits dataset.

    Args:
        size: The image size (resolution) of the model's square input, in pixels. By default the median of the images'
            shorter sides, up to 64.
        channels: The number of input channels (num_channels), 1 or 3. By default 1 if the images are grayscale.
        labels: The class names, in index order from 0, for a dataset with integer labels.
        held_out: The validation fraction of each class, used if there is no validation split (at most 5,000 images).
        workers: The number of data loader processes that decode images (num_workers).
    """

    size: int | None = None
    channels: int | None = None
    labels: list[str] | None = None
    held_out: float = 0.1
    workers: int = 4

    def resolve_paths(self) -> None:
        """Make a local path absolute, and pin a dataset's revision to a commit hash."""
        self.path = to_absolute_path(self.path)
        self.revision = resolve_dataset_revision(self.path, self.revision)

    def check(self) -> None:
        if self.size is not None:
            check_int("data.size", self.size, 1, 4096)
        if self.channels is not None:
            check_choice("data.channels", str(self.channels), ("1", "3"))
        if self.labels is not None and len(set(self.labels)) < len(self.labels):
            raise KanzooError("data.labels contains a duplicate class name.")
        check_number("data.held_out", self.held_out, 0, 1)
        check_int("data.workers", self.workers, 0, 256)


class ImageExamples:
    """The images at `indices` of a split, with their class indices. A batch is `(pixels, labels)`."""

    def __init__(
        self, images: ImageSplit, indices: np.ndarray, classes: Sequence[str], processor: KANImageProcessor
    ) -> None:
        self.images = images
        self.indices = indices
        self.processor = processor
        self.labels = torch.from_numpy(encode_labels(images, classes)[indices])
        self.pixels: Tensor | None = None
        self.description = f"{len(indices):,} images"

    def __len__(self) -> int:
        return len(self.indices)

    def _allocate_pixels(self, image_count: int) -> np.ndarray:
        size, channel_count = self.processor.image_size, len(self.processor.image_mean)
        return np.empty((image_count, size, size, channel_count), self.processor.pixel_dtype)

    def cache_if_small(self, device: torch.device, num_workers: int = 0) -> None:
        """Decode every image now and keep the pixels on `device`, unless they exceed `MAX_IN_MEMORY_BYTES`."""
        template = self._allocate_pixels(1)[0]
        if len(self) * template.nbytes > MAX_IN_MEMORY_BYTES:
            return
        items = self.images.items
        if (
            isinstance(items, np.ndarray)
            and items.dtype == template.dtype
            and np.atleast_3d(items[0]).shape == template.shape
        ):
            pixels = torch.from_numpy(items[self.indices].reshape(-1, *template.shape))
        else:
            pixels = torch.from_numpy(self._allocate_pixels(len(self)))
            requests = np.array_split(np.arange(len(self)), math.ceil(len(self) / _IMAGES_PER_REQUEST))
            batches = prefetch_batches(self.load_batch, requests, num_workers if len(requests) > 1 else 0)
            for positions, (batch_pixels, _) in zip(requests, batches, strict=True):
                pixels[positions] = batch_pixels
        self.pixels, self.labels = pixels.to(device), self.labels.to(device)

    def load_batch(
        self, positions: np.ndarray, crop: Callable[[int, int, int], Box] | None = None
    ) -> tuple[Tensor, Tensor]:
        """Return the pixels `(batch, size, size, channels)` and the labels `(batch,)` of the examples at `positions`.

        `crop(row, width, height)` returns the crop box for that row of the batch. It is ignored once pixels are cached.
        """
        selection = torch.from_numpy(positions).to(self.labels.device, non_blocking=True)
        if self.pixels is not None:
            return self.pixels[selection], self.labels[selection]
        pixels = self._allocate_pixels(len(positions))
        for row, index in enumerate(self.indices[positions]):
            pixels[row] = self.images.load_pixels(index, self.processor, partial(crop, row) if crop else None)
        return torch.from_numpy(pixels), self.labels[selection]


@dataclass(frozen=True)
class ImageSet:
    """The training and validation data of a run.

    Args:
        processor: The preprocessing that the examples use, which is saved with the model.
        classes: The class names, in index order.
        train: The training examples.
        validation: The validation examples.
        identity: The fingerprints that a resumed run must match.
        notes: Warnings about the data, for the caller to log.
    """

    processor: KANImageProcessor
    classes: list[str]
    train: ImageExamples
    validation: ImageExamples
    identity: dict[str, str]
    notes: list[str]


def load_image_set(
    settings: ImageSettings, pretrained: KANImageProcessor | None = None, is_legacy_run: bool = False
) -> ImageSet:
    """Load the training and validation examples, and fit an image processor to the training images.

    Args:
        settings: The data source and its options.
        pretrained: A processor whose image size, channels and statistics are used instead of fitted ones.
        is_legacy_run: Whether to reproduce the file selection, split and scaling of kanzoo 0.2.
    """
    if pretrained is not None and (settings.size or settings.channels):
        raise KanzooError("data.size and data.channels cannot be set together with model.pretrained.")
    splits = settings.load_splits(is_legacy_run)
    train_images = splits[select_training_split(splits, settings.path)]
    validation_images = splits.get("validation", train_images)
    classes = settings.labels or collect_classes(splits.values())
    labels = encode_labels(train_images, classes)
    validation_indices = np.arange(len(encode_labels(validation_images, classes)))
    if not len(labels) or not len(validation_indices) or len(classes) < 2:
        raise KanzooError(
            f"{settings.path} has {len(labels)} training image(s) in {len(classes)} class(es): "
            "it needs at least two classes, and no empty split."
        )
    notes = [] if is_legacy_run else check_class_coverage(splits, train_images, settings.path)

    train_hashes = validation_hashes = HashedImages(train_images, settings.workers)
    train_indices = np.arange(len(labels))
    if "validation" in splits:
        validation_hashes = HashedImages(validation_images, settings.workers)
    else:
        if is_legacy_run:
            validation_indices = select_legacy_validation_indices(len(labels), settings.held_out)
        else:
            validation_indices, split_notes = create_validation_split(train_hashes, labels, settings.held_out)
            notes += split_notes
        train_indices = np.setdiff1d(train_indices, validation_indices)

    sample_indices = select_sample_indices(train_indices)
    value_range = list(UINT16_RANGE) if is_legacy_run else fit_value_range(train_images, sample_indices)
    size = settings.size or choose_image_size(train_images, sample_indices)
    sample = load_sample_pixels(train_images, sample_indices, size, settings.channels, value_range)
    if pretrained is None:
        processor = KANImageProcessor(size, *compute_mean_and_std(sample, is_legacy_run))
    else:
        processor = copy.copy(pretrained)
    processor.value_range = value_range
    processor.validation_split = None

    validation_fingerprint = validation_hashes.compute_fingerprint(validation_indices)
    identity = {
        "the content of the training images": train_hashes.compute_fingerprint(train_indices),
        "the content of the validation images": validation_fingerprint,
        "the list of classes": compute_digest(list(classes)),
    }
    if is_legacy_run:
        sample_hash = hashlib.sha256(sample.tobytes() + labels[train_indices].tobytes()).hexdigest()
        identity[LEGACY_IDENTITY_KEY] = compute_digest(sample_hash, classes)
    elif "validation" not in splits:
        processor.validation_split = {"fraction": settings.held_out, "fingerprint": validation_fingerprint}
    train = ImageExamples(train_images, train_indices, classes, processor)
    validation = ImageExamples(validation_images, validation_indices, classes, processor)
    return ImageSet(processor, classes, train, validation, identity, notes)


def load_image_examples(
    source: ImageSource, split: str | None, classes: list[str], processor: KANImageProcessor
) -> ImageExamples:
    """Return the examples to evaluate: by default the test split, or the validation split if that has no labels."""
    splits = source.load_splits()
    has_unlabeled_default_split = split is None and "test" in splits and splits["test"].is_unlabeled
    if has_unlabeled_default_split:
        split = "validation"
    needs_holdout = split is not None and normalize_split_name(split) == "validation" and "validation" not in splits
    if needs_holdout and processor.validation_split is not None:
        split_name = "validation"
        images = splits[select_training_split(splits, source.path)]
        indices = restore_validation_split(images, classes, source.path, **processor.validation_split)
    elif needs_holdout and has_unlabeled_default_split:
        raise KanzooError(
            f"The test split of {source.path} has no labels, and there is no validation split: "
            "set --data.path to labeled images, or choose another split with --split."
        )
    else:
        split_name = select_evaluation_split(splits, split, source.path)
        images = splits[split_name]
        indices = np.arange(len(images.labels))
    if not len(indices):
        raise KanzooError(f"There are no images to evaluate in {source.path}.")
    examples = ImageExamples(images, indices, classes, processor)
    subset = "all" if split_name == ALL_SPLIT else f"the {split_name} split"
    examples.description = f"{subset} of {source.path} ({len(examples):,} images)"
    if has_unlabeled_default_split:
        examples.description += ", because the test split has no labels"
    return examples
