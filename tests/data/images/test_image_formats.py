import numpy as np
import pytest
import torch
from PIL import ExifTags, Image

from kanzoo import KANImageProcessor

GRAY_PIXELS = np.random.default_rng(0).integers(256, size=(6, 8), dtype=np.uint8)


def create_rotated_image():
    image = Image.fromarray(np.rot90(GRAY_PIXELS))
    exif = image.getexif()
    exif[ExifTags.Base.Orientation] = 6
    return image, {"exif": exif}


IMAGE_FACTORIES = {
    "gray.png": lambda: (Image.fromarray(GRAY_PIXELS), {}),
    "rgb.BMP": lambda: (Image.fromarray(GRAY_PIXELS).convert("RGB"), {}),
    "rgba.png": lambda: (Image.fromarray(GRAY_PIXELS).convert("RGBA"), {}),
    "gray-alpha.png": lambda: (Image.fromarray(np.dstack([0 * GRAY_PIXELS, 255 - GRAY_PIXELS])), {}),
    "palette.gif": lambda: (Image.fromarray(GRAY_PIXELS).convert("P"), {}),
    "cmyk.tiff": lambda: (Image.fromarray(GRAY_PIXELS).convert("CMYK"), {}),
    "uint16.png": lambda: (Image.fromarray(GRAY_PIXELS.astype(np.uint16) * 257), {}),
    "rotated.png": create_rotated_image,
}


@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize("name", IMAGE_FACTORIES)
def test_image_processor_gives_equal_pixels_for_every_format_and_mode(tmp_path, name, channels):
    image, options = IMAGE_FACTORIES[name]()
    image.save(tmp_path / name, **options)
    processor = KANImageProcessor(6, [0.5] * channels, [0.25] * channels)
    expected = torch.tensor((GRAY_PIXELS[:, 1:7] / 255 - 0.5) / 0.25, dtype=torch.float32).expand(1, channels, 6, 6)
    with Image.open(tmp_path / name) as opened_image:
        torch.testing.assert_close(processor(opened_image)["pixel_values"], expected)
