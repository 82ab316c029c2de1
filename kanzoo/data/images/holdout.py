"""Hashes the content of images, and holds out a validation split that is grouped and stratified."""

import hashlib
import math
from collections import Counter
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np

from kanzoo.data.cache import compute_digest, ensure_cache_entry
from kanzoo.data.images.image_split import ImageSplit
from kanzoo.data.images.labels import encode_labels
from kanzoo.data.prefetch import prefetch_batches
from kanzoo.errors import KanzooError
from kanzoo.models.image_decoding import HighDepthImage, decode_image, is_high_depth, iterate_strip_boxes, open_image

MAX_VALIDATION_IMAGES = 5000
# Above this total size of the files, their hashes are cached, and duplicates are found by those hashes alone.
MAX_SMALL_SOURCE_BYTES = 1 << 28
_HASH_BYTES = 16
_HASHES_FILE = "hashes.npy"
_IMAGES_PER_REQUEST = 512
_RESTORE_NUM_WORKERS = 2


class HashedImages:
    """A split with a hash of each image's content, which is independent of its name, location and timestamps."""

    def __init__(self, images: ImageSplit, num_workers: int) -> None:
        self.images = images
        self.num_workers = 0 if isinstance(images.items, np.ndarray) else num_workers
        file_states = [_get_file_state(file) for file in images.storage_files]
        if sum(byte_count for byte_count, *_ in file_states) <= MAX_SMALL_SOURCE_BYTES:
            self.hashes = self._hash_all_images(_hash_content)
            return

        def write_hashes(directory: Path) -> None:
            np.save(directory / _HASHES_FILE, self._hash_all_images(_hash_content))

        key = compute_digest(file_states, getattr(images.items, "column_names", None), len(images.labels))
        self.hashes = np.load(ensure_cache_entry(f"image-hashes-{key}", write_hashes) / _HASHES_FILE)

    def compute_fingerprint(self, indices: np.ndarray) -> str:
        labels = [self.images.labels[index] for index in indices]
        return compute_digest(hashlib.sha256(self.hashes[indices, :_HASH_BYTES].tobytes()).hexdigest(), labels)

    def find_duplicate_groups(self) -> np.ndarray:
        """Return a group index for each image. Duplicates have equal bytes or, in a small source, equal pixels."""
        # Sum the images' encoded sizes, because the size of a table on disk changes when it is resharded.
        encoded_size = self.hashes[:, _HASH_BYTES:].copy().view("<u8").sum()
        compares_pixels = encoded_size <= MAX_SMALL_SOURCE_BYTES and not isinstance(self.images.items, np.ndarray)
        hashes = self._hash_all_images(_hash_pixels) if compares_pixels else self.hashes
        group_by_hash: dict[bytes, int] = {}
        return np.array([group_by_hash.setdefault(row.tobytes(), len(group_by_hash)) for row in hashes])

    def _hash_all_images(self, hash_image: Callable[[ImageSplit, int], bytes]) -> np.ndarray:
        indices = range(len(self.images.labels))
        requests = [indices[start : start + _IMAGES_PER_REQUEST] for start in indices[::_IMAGES_PER_REQUEST]]
        num_workers = self.num_workers if len(requests) > 1 else 0
        chunks = prefetch_batches(partial(_hash_chunk, hash_image, self.images), requests, num_workers)
        return np.frombuffer(b"".join(chunks), np.uint8).reshape(len(indices), -1)


def _get_file_state(file: Path) -> tuple[int, int, int, int]:
    """Return the size, inode, mtime and ctime. The ctime detects an edit that preserves the size and the mtime."""
    status = file.stat()
    return status.st_size, status.st_ino, status.st_mtime_ns, status.st_ctime_ns


def _hash_chunk(hash_image: Callable[[ImageSplit, int], bytes], images: ImageSplit, indices: range) -> bytes:
    return b"".join(hash_image(images, index) for index in indices)


def _hash_content(images: ImageSplit, index: int) -> bytes:
    """Return the hash followed by the size in bytes. A file's header is validated too."""
    item = images.items[index]
    if isinstance(item, np.ndarray):
        hasher, size = hashlib.sha256(item.tobytes()), item.nbytes
    else:
        with open_image(item):
            if isinstance(item, Path):
                with item.open("rb") as stream:
                    hasher, size = hashlib.file_digest(stream, "sha256"), stream.tell()
            else:
                hasher, size = hashlib.sha256(item[1]), len(item[1])
    return hasher.digest()[:_HASH_BYTES] + size.to_bytes(8, "little")


def _hash_pixels(images: ImageSplit, index: int) -> bytes:
    hasher = hashlib.sha256()
    with images.open_image(index) as image:
        if is_high_depth(image):
            for _, values in HighDepthImage(image).iterate_strips():
                hasher.update(repr(values.shape).encode() + values.tobytes())
        else:
            (decoded,) = decode_image(image, None)
            for box in iterate_strip_boxes(decoded):
                hasher.update(repr(box).encode() + decoded.crop(box).convert("RGB").tobytes())
    return hasher.digest()[:_HASH_BYTES]


def create_validation_split(
    hashed_images: HashedImages, labels: np.ndarray, fraction: float
) -> tuple[np.ndarray, list[str]]:
    """Return the indices of the validation images, and a warning if they had to be duplicates of training images."""
    indices = select_validation_indices(labels, hashed_images.find_duplicate_groups(), fraction)
    if len(indices):
        return indices, []
    indices = select_validation_indices(labels, np.arange(len(labels)), fraction)
    if not len(indices):
        raise KanzooError("Every class has only one image, so none can be held out for validation: add more images.")
    return indices, ["No class has two distinct images, so the validation images are copies of training images."]


def restore_validation_split(
    images: ImageSplit, classes: list[str], path: str | None, fraction: float, fingerprint: str
) -> np.ndarray:
    """Recompute the indices that a run held out of `images`, and verify them against its saved `fingerprint`."""
    hashed_images = HashedImages(images, _RESTORE_NUM_WORKERS)
    indices, _ = create_validation_split(hashed_images, encode_labels(images, classes), fraction)
    if hashed_images.compute_fingerprint(indices) != fingerprint:
        raise KanzooError(
            f"{path} has no validation split, and its training images differ from those of the model's run, so that "
            "run's validation split cannot be recomputed: restore the images, or choose another split with --split."
        )
    return indices


def select_validation_indices(labels: np.ndarray, groups: np.ndarray, fraction: float) -> np.ndarray:
    """Select about `fraction` of each class, in whole groups. Every class keeps at least one training image.

    `labels` and `groups` hold an index for each image. The result is empty if no group can be held out.
    """
    class_sizes = np.bincount(labels)
    validation_count = _count_validation_images(len(labels), fraction)
    # Rounding the cumulative sums makes the classes' quotas add up to `validation_count`.
    cumulative_quotas = np.round(class_sizes.cumsum() * validation_count / len(labels))
    quotas = np.diff(cumulative_quotas, prepend=0)
    if quotas.clip(min=1).sum() <= MAX_VALIDATION_IMAGES:
        quotas = quotas.clip(min=1)
    group_labels: list[list[int]] = [[] for _ in range(groups.max() + 1)]
    for group, label in zip(groups.tolist(), labels.tolist(), strict=True):
        group_labels[group].append(label)

    selected_groups: list[int] = []
    selected_counts = np.zeros_like(class_sizes)
    # A fixed seed, so that runs with different seeds are validated on the same images.
    shuffled_groups = np.random.default_rng(0).permutation(len(group_labels)).tolist()
    # The second pass handles the classes whose groups are all larger than their quota, smallest group first.
    for is_second_pass in (False, True):
        if is_second_pass:
            shuffled_groups.sort(key=lambda group: len(group_labels[group]))
        for group in shuffled_groups:
            member_labels = group_labels[group]
            selected_count, quota = selected_counts[member_labels[0]], quotas[member_labels[0]]
            if is_second_pass:
                fits_quota = selected_count == 0 and quota > 0
            else:
                fits_quota = selected_count + len(member_labels) <= quota
            if not fits_quota or selected_counts.sum() + len(member_labels) > MAX_VALIDATION_IMAGES:
                continue
            keeps_training_images = all(
                selected_counts[label] + image_count < class_sizes[label]
                for label, image_count in Counter(member_labels).items()
            )
            if keeps_training_images:
                selected_groups.append(group)
                np.add.at(selected_counts, member_labels, 1)
    return np.flatnonzero(np.isin(groups, selected_groups))


def select_legacy_validation_indices(image_count: int, fraction: float) -> np.ndarray:
    """Return the ungrouped, unstratified validation split of kanzoo 0.2, for resuming its runs."""
    permutation = np.random.default_rng(0).permutation(np.arange(image_count))
    return np.sort(permutation[: _count_validation_images(image_count, fraction)])


def _count_validation_images(image_count: int, fraction: float) -> int:
    return min(math.ceil(fraction * image_count), MAX_VALIDATION_IMAGES)
