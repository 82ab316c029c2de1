"""Helpers shared by the tests of `kanzoo.data.images`."""

import io

import numpy as np
import torch
from PIL import Image

from kanzoo.data.images.examples import ImageSettings, load_image_set


def encode_image(intensity):
    Image.new("L", (4, 4), intensity).save(file := io.BytesIO(), "png")
    return {"bytes": file.getvalue(), "path": None}


def write_distinct_images(directory, names):
    for index, name in enumerate(names):
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("L", (4, 4), index).save(directory / name, "png")


def load_directory(directory, **settings):
    return load_image_set(ImageSettings(str(directory), workers=0, **settings))


def get_first_pixels_by_class(examples, classes):
    """Map each class name to the set of its images' top-left pixel values."""
    examples.cache_if_small(torch.device("cpu"))
    pixels_by_class = {}
    for pixels, label in zip(*examples.load_batch(np.arange(len(examples))), strict=True):
        pixels_by_class.setdefault(classes[label], set()).add(pixels[0, 0, 0].item())
    return pixels_by_class
