"""Data augmentation for training images. An image's random values depend only on the seed and its position."""

import math
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from kanzoo.errors import check_fraction, check_int, check_number
from kanzoo.models.image_processing import Box

# Columns 0 to 4 parameterize the affine transform, and the last four the crop.
_RANDOM_VALUES_PER_IMAGE = 12
_VALUES_PER_PHILOX_COUNTER = 4
_MAX_CROP_ASPECT_RATIO = 4 / 3


def draw_random_values(positions: range, seed: int) -> np.ndarray:
    """Return uniform random values in [0, 1), with a row for each of `positions` in the training order."""
    counter = positions.start * _RANDOM_VALUES_PER_IMAGE // _VALUES_PER_PHILOX_COUNTER
    generator = np.random.Generator(np.random.Philox(key=seed, counter=counter))
    return generator.random((len(positions), _RANDOM_VALUES_PER_IMAGE))


@dataclass
class Augmentation:
    """Data augmentation of the training images and their labels.

    Args:
        flip: Whether to apply a random horizontal flip, with probability 0.5.
        shift: The maximum random translation along each axis, in pixels. It equals a random crop with padding.
        rotate: The maximum random rotation, in degrees.
        zoom: The maximum random scale change, as a fraction of the image size.
        crop: The minimum area fraction of a random resized crop of the full-size image. 1 disables it.
        mixup: The mixup alpha: the Beta distribution parameter for mixing pairs of images and labels. 0 disables it.
        label_smoothing: The label smoothing: the fraction of each label's probability that is spread over all classes.
    """

    flip: bool = False
    shift: int = 0
    rotate: float = 0.0
    zoom: float = 0.0
    crop: float = 1.0
    mixup: float = 0.0
    label_smoothing: float = 0.1

    def check(self) -> None:
        check_int("augment.shift", self.shift, 0, 4096)
        for name in ("crop", "label_smoothing"):
            check_fraction(f"augment.{name}", getattr(self, name))
        for name, upper_bound in (("rotate", 360), ("zoom", 1), ("mixup", 100)):
            if getattr(self, name) != 0:
                check_number(f"augment.{name}", getattr(self, name), 0, upper_bound)

    def sample_crop_box(self, random_values: np.ndarray, width: int, height: int) -> Box:
        """Return a box with an aspect ratio from 3:4 to 4:3, given one row of `draw_random_values`."""
        area_quantile, aspect_quantile, left_fraction, top_fraction = random_values[-4:]
        area_fraction = self.crop + (1 - self.crop) * area_quantile
        square_side = math.sqrt(width * height * area_fraction)
        sqrt_aspect = _MAX_CROP_ASPECT_RATIO ** (aspect_quantile - 0.5)
        # Shrink a box that exceeds the image, preserving its aspect ratio.
        scale = min(1, width / (square_side * sqrt_aspect), height * sqrt_aspect / square_side) if square_side else 0
        box_width = min(width, max(1, square_side * sqrt_aspect * scale))
        box_height = min(height, max(1, square_side / sqrt_aspect * scale))
        left = left_fraction * (width - box_width)
        top = top_fraction * (height - box_height)
        return left, top, min(width, left + box_width), min(height, top + box_height)

    def apply_affine_transform(self, images: Tensor, random_values: np.ndarray) -> Tensor:
        """Flip, translate, rotate and scale `images` in one resampling step, with border padding.

        Args:
            images: Square images, `(batch, channels, size, size)`.
            random_values: A row of `draw_random_values` for each image.
        """
        if not (self.flip or self.shift or self.rotate or self.zoom):
            return images
        flip_sign = np.where(self.flip & (random_values[:, 0] < 0.5), -1, 1)
        pixel_shifts = np.floor(random_values[:, 1:3].T * (2 * self.shift + 1)) - self.shift
        shift_x, shift_y = pixel_shifts * 2 / images.shape[-1]
        angle = np.radians(self.rotate) * (2 * random_values[:, 3] - 1)
        scale = 1 + self.zoom * (2 * random_values[:, 4] - 1)
        cosine, sine = scale * np.cos(angle), scale * np.sin(angle)
        entries = [flip_sign * cosine, -sine, shift_x, flip_sign * sine, cosine, shift_y]
        matrices = torch.from_numpy(np.stack(entries, axis=1, dtype=np.float32)).view(-1, 2, 3)
        grid = F.affine_grid(matrices.to(images.device, non_blocking=True), list(images.shape), align_corners=False)
        return F.grid_sample(images, grid, padding_mode="border", align_corners=False)

    def compute_loss(self, model: torch.nn.Module, images: Tensor, labels: Tensor) -> Tensor:
        """Return the cross-entropy of `model`, with label smoothing. Mixup pairs each image with the previous one."""
        weight = 1.0
        if self.mixup:
            weight = torch.distributions.Beta(self.mixup, self.mixup).sample().item()
            images = torch.lerp(images.roll(1, 0), images, weight)
        logits = model(images).logits.float()
        label_loss = F.cross_entropy(logits, labels, label_smoothing=self.label_smoothing)
        rolled_label_loss = F.cross_entropy(logits, labels.roll(1), label_smoothing=self.label_smoothing)
        return weight * label_loss + (1 - weight) * rolled_label_loss
