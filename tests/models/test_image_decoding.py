import struct
import zlib

import numpy as np
import pytest
import torch
from PIL import Image

from kanzoo import KANImageProcessor, KanzooError
from kanzoo.data.images.examples import ImageSettings, load_image_set
from kanzoo.models.image_decoding import open_image

CLASSES = ["a", "b"]
PATTERN = np.random.default_rng(0).integers(101, size=(12, 8, 8))


def write_png(path, width, height, bit_depth, color_type, scanlines=b""):
    """Write a PNG directly, because Pillow cannot write 16-bit color or a header without pixels."""
    header = struct.pack(">IIBBBBB", width, height, bit_depth, color_type, 0, 0, 0)
    chunks = [b"IHDR" + header, b"IDAT" + zlib.compress(scanlines), b"IEND"]
    encoded = [struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk)) for chunk in chunks]
    path.write_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(encoded))


def write_dataset(directory, arrays):
    for index, array in enumerate(arrays):
        path = directory / CLASSES[index % 2] / f"{index:02}.tif"
        path.parent.mkdir(parents=True, exist_ok=True)
        if array.ndim == 3:
            write_png(path.with_suffix(".png"), 8, 8, 16, 2, b"".join(b"\0" + row.tobytes() for row in array))
        else:
            Image.fromarray(array).save(path)


def load_inputs(directory):
    data = load_image_set(ImageSettings(str(directory), workers=0))
    return data.processor.standardize(data.train.load_batch(np.arange(len(data.train)))[0])


@pytest.mark.parametrize(
    ("dtype", "scale", "offset"),
    [
        ("uint16", 1, 0),
        ("uint16", 1, 30_000),
        ("uint16", 600, 0),
        ("int32", 1, -2_000_000_000),
        ("int32", 1_000_000, 0),
        ("float32", 1e-9, 0),
        ("float32", 0.01, 273),
        (">u2", 3, 1000),
    ],
)
def test_load_image_set_scales_any_value_range_like_8_bits(tmp_path, dtype, scale, offset):
    arrays = (PATTERN * scale + offset).astype(dtype)
    write_dataset(tmp_path / "high-depth", arrays[..., None].repeat(3, -1) if dtype == ">u2" else arrays)
    write_dataset(tmp_path / "8-bit", PATTERN.astype(np.uint8))
    torch.testing.assert_close(load_inputs(tmp_path / "high-depth"), load_inputs(tmp_path / "8-bit"), atol=0.01, rtol=0)


def test_load_image_set_keeps_contrast_despite_a_hot_pixel(tmp_path):
    arrays = PATTERN.astype(np.uint16)
    arrays[:2, 0, 0] = 65535
    write_dataset(tmp_path, arrays)
    assert load_inputs(tmp_path)[..., 1:].std() > 0.4


def test_load_image_set_does_not_amplify_rounding_error(tmp_path):
    write_dataset(tmp_path, (1000 + PATTERN * 1e-6).astype(np.float32))
    assert load_inputs(tmp_path).abs().max() < 0.001


def test_load_image_set_bounds_the_gain_of_a_nearly_constant_channel(tmp_path):
    for index, values in enumerate(PATTERN.astype(np.uint8)):
        class_directory = tmp_path / CLASSES[index % 2]
        class_directory.mkdir(exist_ok=True)
        Image.fromarray(np.dstack([2 * values, values, values // 100])).save(class_directory / f"{index}.png")
    std = load_image_set(ImageSettings(str(tmp_path))).processor.image_std
    assert std[2] == pytest.approx(std[0] / 10)


def test_load_image_set_mixes_8_bits_only_with_full_range_16_bits(tmp_path):
    write_dataset(tmp_path / "8-bit", PATTERN.astype(np.uint8))
    write_dataset(tmp_path / "full", [*PATTERN[:6].astype(np.uint8), *(257 * PATTERN[6:]).astype(np.uint16)])
    assert torch.equal(load_inputs(tmp_path / "full"), load_inputs(tmp_path / "8-bit"))
    write_dataset(tmp_path / "narrow", [*PATTERN[:6].astype(np.uint8), *PATTERN[6:].astype(np.uint16)])
    with pytest.raises(KanzooError, match=r"\.tif has 8 bits per channel.*no common scale"):
        load_inputs(tmp_path / "narrow")


@pytest.mark.parametrize(
    ("array", "value_range", "message"),
    [
        (PATTERN[0].astype(np.uint16), None, "values are from"),
        (PATTERN[0].astype(np.int32) * 10_000, None, "values are from"),
        (PATTERN[0].astype(np.float32), None, "floating-point pixels"),
        (PATTERN[0].astype(np.uint8), [0, 4095], "8 bits per channel"),
        (np.full((8, 8), np.nan, np.float32), [0, 1], "NaN"),
    ],
)
def test_processor_rejects_values_incompatible_with_model(array, value_range, message):
    with pytest.raises(KanzooError, match=message):
        KANImageProcessor(value_range=value_range)(Image.fromarray(array))


@pytest.mark.parametrize(
    ("width", "height", "bit_depth"), [(12_000, 12_000, 8), (50_000, 50_000, 8), (9000, 9000, 16), (1, 10**8, 8)]
)
def test_open_image_rejects_large_image_from_header(tmp_path, width, height, bit_depth):
    write_png(tmp_path / "large.png", width, height, bit_depth, 2)
    with pytest.raises(KanzooError, match=r"large\.png: .*exceeds the limit"), open_image(tmp_path / "large.png"):
        pass


def test_processor_accepts_a_50_megapixel_image():
    assert KANImageProcessor(4, [0], [1])(Image.new("L", (8660, 5774), 255))["pixel_values"].eq(1).all()
