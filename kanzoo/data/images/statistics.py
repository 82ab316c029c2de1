"""Fits an image processor's size, channels, value range and statistics to a sample of the training images."""

import math

import numpy as np

from kanzoo.data.images.image_split import ImageSplit
from kanzoo.errors import KanzooError
from kanzoo.models.image_decoding import UINT16_RANGE, HighDepthImage, is_high_depth
from kanzoo.models.image_processing import KANImageProcessor

_SAMPLE_IMAGE_COUNT = 512
_SIZE_SAMPLE_IMAGE_COUNT = 32
_SAMPLE_VALUES_PER_STRIP = 1024
_MAX_DEFAULT_SIZE = 64
_MAX_SAMPLE_SIZE = 128
_RANGE_QUANTILES = (0.01, 0.99)
# 16-bit images whose values span at least this range are scaled by `UINT16_RANGE`, consistently with 8-bit images.
_MIN_NOMINAL_SPAN = 1 << 14
# Floating-point values that differ by less than this fraction of their magnitude differ by rounding error.
_FLOAT_TOLERANCE = 1e-6
# A nearly constant channel is amplified at most 10 times as much as the channel with the largest deviation.
_MIN_RELATIVE_STD = 0.1


def select_sample_indices(indices: np.ndarray) -> np.ndarray:
    """Return an evenly spaced subset of `indices`."""
    return indices[np.linspace(0, len(indices) - 1, min(_SAMPLE_IMAGE_COUNT, len(indices))).astype(int)]


def fit_value_range(images: ImageSplit, indices: np.ndarray) -> list[float] | None:
    """Return the `value_range` of a processor for these images, which is `None` if they all have 8 bits."""
    samples: list[np.ndarray] = []
    extrema = []
    has_floats = False
    low_depth_index = high_depth_index = -1
    for index in indices:
        with images.open_image(index) as image:
            if not is_high_depth(image):
                low_depth_index = index
                continue
            high_depth_index = index
            has_floats |= image.mode == "F"
            generator = np.random.default_rng(len(samples))
            for _, values in HighDepthImage(image).iterate_strips():
                samples.append(generator.choice(values.ravel(), _SAMPLE_VALUES_PER_STRIP))
                extrema += [values.min(), values.max()]
    if not samples:
        return None
    minimum, maximum = min(extrema), max(extrema)
    low, high = np.quantile(np.concatenate(samples), _RANGE_QUANTILES)
    tolerance = _FLOAT_TOLERANCE * max(abs(low), abs(high)) if has_floats else 0
    if high - low <= tolerance:  # sparse images
        low, high = minimum, maximum
    fits_16_bits = not has_floats and UINT16_RANGE[0] <= minimum <= maximum <= UINT16_RANGE[1]
    has_8_bit_images = low_depth_index >= 0
    span = high if has_8_bit_images else high - low
    if fits_16_bits and span >= _MIN_NOMINAL_SPAN:
        return list(UINT16_RANGE)
    if has_8_bit_images:
        raise KanzooError(
            f"The image {images.get_name(low_depth_index)} has 8 bits per channel, but others, such as "
            f"{images.get_name(high_depth_index)}, have more, with values from {minimum:g} to {maximum:g}. "
            "They have no common scale: save all of the images in one format."
        )
    if high - low <= tolerance:  # constant images
        high = low + max(1, math.fabs(low))
    return [float(low), float(high)]


def load_sample_pixels(
    images: ImageSplit, indices: np.ndarray, size: int, channels: int | None, value_range: list[float] | None
) -> np.ndarray:
    """Return the pixels that statistics are computed from. Without `channels`, grayscale images get one channel."""
    processor = KANImageProcessor(min(size, _MAX_SAMPLE_SIZE), [0.0] * (channels or 3), value_range=value_range)
    sample = np.stack([images.load_pixels(index, processor) for index in indices])
    first_channel = sample[..., :1]
    if channels is None and (sample == first_channel).all():
        return first_channel
    return sample


def choose_image_size(images: ImageSplit, indices: np.ndarray) -> int:
    """Return the median shorter side of a sample of the images, up to `_MAX_DEFAULT_SIZE`."""
    shorter_sides = []
    for index in indices[:: max(1, len(indices) // _SIZE_SAMPLE_IMAGE_COUNT)]:
        with images.open_image(index) as image:
            shorter_sides.append(min(image.size))
    return min(int(np.median(shorter_sides)), _MAX_DEFAULT_SIZE)


def compute_mean_and_std(sample: np.ndarray, is_legacy_run: bool) -> tuple[list[float], list[float]]:
    """Return each channel's mean and standard deviation, on a scale of 0 to 1.

    With `is_legacy_run`, as in kanzoo 0.2, the lower bound `_MIN_RELATIVE_STD` does not apply.
    """
    mean, std = sample.mean((0, 1, 2), np.float64), sample.std((0, 1, 2), np.float64)
    min_std = 1 if is_legacy_run else max(1, _MIN_RELATIVE_STD * std.max())
    return (mean / 255).tolist(), (std.clip(min=min_std) / 255).tolist()
