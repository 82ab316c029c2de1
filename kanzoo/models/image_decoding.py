"""Decodes image files of any bit depth, within size limits."""

import io
import math
import re
import sys
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, ImageOps

from kanzoo.errors import KanzooError, summarize_error

# A path, or a name for error messages with the content of a file.
ImageFile = Path | tuple[str, bytes]

MAX_PIXELS = 128_000_000
MAX_HIGH_DEPTH_PIXELS = 64_000_000
MAX_SIDE = 100_000
UINT16_RANGE: list[float] = [0, 65535]
_STRIP_PIXELS = 1 << 20
# 65535 / 255: the number of 16-bit levels per 8-bit level.
_UINT16_PER_UINT8 = 257
_16_BIT_COLOR_RAW_MODE = re.compile(r"(RGB[AX]?;16)([BLN])")


@contextmanager
def open_image(file: ImageFile) -> Iterator[Image.Image]:
    """Yield the image with only its header read. An error in the block becomes a `KanzooError` that names `file`."""
    name = file if isinstance(file, Path) else file[0]
    source = file if isinstance(file, Path) else io.BytesIO(file[1])
    try:
        # Pillow's warning threshold is lower than MAX_PIXELS.
        with (
            warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning),
            Image.open(source) as image,
        ):
            check_image_size(image)
            yield image
    except Image.DecompressionBombError as error:
        raise KanzooError(
            f"Cannot read the image {name}: it exceeds the limit of {MAX_PIXELS:,} pixels. Resize it."
        ) from error
    except Image.UnidentifiedImageError as error:
        raise KanzooError(
            f"Cannot read the image {name}: it is corrupt or in an unsupported format. Convert it to PNG, JPEG or TIFF."
        ) from error
    except Exception as error:  # each decoder has its own exception types
        raise KanzooError(f"Cannot read the image {name}: {summarize_error(error)}") from error


def check_image_size(image: Image.Image) -> None:
    max_pixels = MAX_HIGH_DEPTH_PIXELS if is_high_depth(image) else MAX_PIXELS
    if image.width * image.height > max_pixels or max(image.size) > MAX_SIDE:
        raise KanzooError(
            f"its size of {image.width}x{image.height} exceeds the limit of {max_pixels:,} pixels, "
            f"or {MAX_SIDE:,} per side. Resize it."
        )


def is_high_depth(image: Image.Image) -> bool:
    """Return whether `image` has more than 8 bits per channel.

    Call this before `image.load()`, which discards the low bytes of a color image.
    """
    return image.mode.startswith(("I", "F")) or _is_16_bit_color(image)


def needs_float_pixels(value_range: Sequence[float] | None) -> bool:
    return value_range is not None and list(value_range) != UINT16_RANGE


def decode_image(image: Image.Image, value_range: Sequence[float] | None) -> list[Image.Image]:
    """Return `image` upright, opaque and on a scale of 0 to 255.

    The result is one `L` or `RGB` image or, if `needs_float_pixels(value_range)`, an `F` image for each channel.
    """
    check_image_size(image)
    if value_range is not None and needs_float_pixels(value_range):
        if not is_high_depth(image):
            raise KanzooError(
                f"it has 8 bits per channel, but the model is for 16-bit, 32-bit or floating-point values from about "
                f"{value_range[0]:g} to {value_range[1]:g}. Save it in the format of the training images."
            )
        return _scale_to_float(HighDepthImage(image), *value_range)
    if image.mode == "F":
        raise KanzooError("it has floating-point pixels, but the model is for integers. Save it with 8 or 16 bits.")
    if is_high_depth(image):
        source = HighDepthImage(image)
        if value_range is None:
            _check_fits_8_bits(*source.compute_extrema())
        image = source.image if source.is_color else _scale_to_8_bits(source)
    return [_remove_transparency(load_upright(image))]


def load_upright(image: Image.Image) -> Image.Image:
    """Apply the EXIF orientation, without copying an image that is already upright."""
    image.load()
    return image if image.getexif().get(ExifTags.Base.Orientation, 1) == 1 else ImageOps.exif_transpose(image)


def iterate_strip_boxes(image: Image.Image) -> Iterator[tuple[int, int, int, int]]:
    """Yield horizontal strips that cover `image`, to bound the size of temporary arrays."""
    row_count = max(1, _STRIP_PIXELS // image.width)
    for top in range(0, image.height, row_count):
        yield 0, top, image.width, min(top + row_count, image.height)


class HighDepthImage:
    """The exact, upright pixel values of an image for which `is_high_depth` holds."""

    def __init__(self, image: Image.Image) -> None:
        self.is_color = _is_16_bit_color(image)
        self.low_bytes = load_upright(_open_low_bytes(image)) if self.is_color else None
        self.image = load_upright(image)

    def iterate_strips(self) -> Iterator[tuple[tuple[int, int, int, int], np.ndarray]]:
        """Yield each strip's box and its float64 values, of shape `(height, width, 1 or 3)`."""
        for box in iterate_strip_boxes(self.image):
            values = np.atleast_3d(np.asarray(self.image.crop(box), dtype=np.float64))
            if self.low_bytes is not None:
                values = 256 * values + np.asarray(self.low_bytes.crop(box))
            if not np.isfinite(values).all():
                raise KanzooError("it has NaN or infinite pixels. Replace them with numbers.")
            yield box, values[..., :3]

    def compute_extrema(self) -> tuple[float, float]:
        minimum, maximum = math.inf, -math.inf
        for _, values in self.iterate_strips():
            minimum, maximum = min(minimum, values.min()), max(maximum, values.max())
        return minimum, maximum


def _get_raw_mode(decoder_arguments: object) -> str:
    if isinstance(decoder_arguments, tuple) and decoder_arguments:
        return str(decoder_arguments[0])
    return str(decoder_arguments)


def _is_16_bit_color(image: Image.Image) -> bool:
    tiles = getattr(image, "tile", None)
    return bool(tiles and _16_BIT_COLOR_RAW_MODE.fullmatch(_get_raw_mode(tiles[0][3])))


def _open_low_bytes(image: Image.Image) -> Image.Image:
    """Reopen a 16-bit color image so that it decodes to the low byte of each sample.

    Pillow keeps only the high byte, so decoding with the opposite byte order gives the low byte.
    """
    reopened = Image.open(image.fp)  # type: ignore[attr-defined]
    raw_mode = _get_raw_mode(reopened.tile[0].args)
    is_big_endian = raw_mode.endswith("B") or (raw_mode.endswith("N") and sys.byteorder == "big")
    swapped_mode = raw_mode[:-1] + ("L" if is_big_endian else "B")
    reopened.tile = [
        tile._replace(args=(swapped_mode, *tile.args[1:]) if isinstance(tile.args, tuple) else swapped_mode)
        for tile in reopened.tile
    ]
    return reopened


def _check_fits_8_bits(minimum: float, maximum: float) -> None:
    """Reject values that division by 257 would clip, or reduce to less than one 8-bit level."""
    if minimum < UINT16_RANGE[0] or maximum > UINT16_RANGE[1] or 0 < maximum - minimum < _UINT16_PER_UINT8:
        raise KanzooError(
            f"its values are from {minimum:g} to {maximum:g}, but the model is for 8-bit images, or 16-bit images "
            "that use the range 0 to 65535. Rescale it, or train on images of its format."
        )


def _scale_to_8_bits(source: HighDepthImage) -> Image.Image:
    result = Image.new("L", source.image.size)
    for box, values in source.iterate_strips():
        strip = (values[..., 0] / _UINT16_PER_UINT8).round().clip(0, 255).astype(np.uint8)
        result.paste(Image.fromarray(strip), box)
    return result


def _scale_to_float(source: HighDepthImage, low: float, high: float) -> list[Image.Image]:
    """Map `low` to 0 and `high` to 255. Values beyond them, such as hot pixels, are compressed logarithmically."""
    channels = [Image.new("F", source.image.size) for _ in range(3 if source.is_color else 1)]
    for box, values in source.iterate_strips():
        scaled = (values - low) / (high - low)
        excess = scaled - scaled.clip(0, 1)
        scaled = scaled.clip(0, 1) + np.sign(excess) * np.log1p(np.abs(excess))
        if source.image.mode == "RGBA":
            # Composites on white.
            alpha = np.asarray(source.image.crop(box))[..., 3:] / 255
            scaled = 1 + (scaled - 1) * alpha
        for index, channel in enumerate(channels):
            channel.paste(Image.fromarray((255 * scaled[..., index]).astype(np.float32)), box)
    return channels


def _remove_transparency(image: Image.Image) -> Image.Image:
    """Composite on white, and convert to `L` or `RGB`."""
    if not image.has_transparency_data:
        return image if image.mode in ("L", "RGB") else image.convert("RGB")
    result = Image.new("RGB", image.size)
    for box in iterate_strip_boxes(image):
        strip = image.crop(box).convert("RGBA")
        result.paste(Image.alpha_composite(Image.new("RGBA", strip.size, "white"), strip).convert("RGB"), box)
    return result
