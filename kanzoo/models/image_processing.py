"""Converts images to a model's input, identically for training, prediction and transformers' pipeline."""

from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from transformers import (
    AutoConfig,
    AutoImageProcessor,
    AutoModelForImageClassification,
    AutoVideoProcessor,
    BaseImageProcessor,
    BatchFeature,
    PreTrainedModel,
)

from kanzoo.errors import KanzooError
from kanzoo.models.image_decoding import decode_image, needs_float_pixels
from kanzoo.models.image_pipeline import patch_pipeline
from kanzoo.models.remote_code import InstalledCodeMixin, create_auto_map

# The (left, top, right, bottom) of an image region, in pixels.
Box = tuple[float, float, float, float]
ImageInput = Image.Image | np.ndarray | Tensor

# ITU-R BT.601, as in Pillow's conversion to grayscale.
_LUMA_WEIGHTS = np.array([[0.299], [0.587], [0.114]], np.float32)
_HIGH_DEPTH_DTYPES = (np.uint16, np.int16, np.int32, np.float32, np.float64)


class KANImageProcessor(InstalledCodeMixin, BaseImageProcessor):
    """Crops the central square, resizes it to `image_size`, and standardizes each channel.

    Args:
        image_size: The side of the output, in pixels.
        image_mean: The mean of each channel, on a scale of 0 to 1. A single value selects grayscale.
        image_std: The standard deviation of each channel, on the same scale.
        crop: If false, the whole image is resized to a square, as `transformers.ViTImageProcessor` does.
        value_range: For a model trained on more than 8 bits per channel, the pixel values that map to 0 and 1.
        validation_split: If validation images were held out from the training set, the `fraction` and `fingerprint`
            with which `kanzoo eval` reproduces that split.
        **kwargs: Passed to `transformers.BaseImageProcessor`.
    """

    def __init__(
        self,
        image_size: int = 32,
        image_mean: Sequence[float] = (0.5,) * 3,
        image_std: Sequence[float] = (0.25,) * 3,
        crop: bool = True,
        value_range: Sequence[float] | None = None,
        validation_split: dict[str, Any] | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        if value_range is not None and not (len(value_range) == 2 and value_range[0] < value_range[1]):
            raise KanzooError(f"value_range must be [low, high] with low < high, not {value_range!r}.")
        self.crop = crop
        self.auto_map = create_auto_map(type(self).__name__)
        self.image_size = image_size
        self.image_mean = list(image_mean)
        self.image_std = list(image_std)
        self.value_range = None if value_range is None else list(value_range)
        self.validation_split = validation_split
        patch_pipeline(KANImageProcessor)

    @property
    def pixel_dtype(self) -> np.dtype:
        """The dtype of `to_pixels` results: float32 if `value_range` needs it, and otherwise uint8."""
        return np.dtype(np.float32 if needs_float_pixels(self.value_range) else np.uint8)

    def to_pixels(self, image: Image.Image, choose_box: Callable[[int, int], Box] | None = None) -> np.ndarray:
        """Decode, crop and resize an image, without standardizing it.

        Args:
            image: A PIL image of any mode.
            choose_box: Takes the width and height of the image, and returns the `(left, top, right, bottom)` region to
                use instead of the central square.

        Returns:
            An array of shape `(image_size, image_size, channels)` and dtype `pixel_dtype`, on a scale of 0 to 255.
        """
        bands = decode_image(image, self.value_range)
        width, height = bands[0].size
        side = min(width, height)
        box = choose_box(width, height) if choose_box else None
        if box is None and self.crop:
            box = (width - side) / 2, (height - side) / 2, (width + side) / 2, (height + side) / 2
        size = (self.image_size, self.image_size)
        channel_count = len(self.image_mean)
        if channel_count == 1 and bands[0].mode == "RGB":
            bands = [bands[0].convert("L")]
        pixels = np.dstack([np.asarray(band.resize(size, Image.Resampling.BILINEAR, box)) for band in bands])
        if pixels.shape[-1] > channel_count:
            return pixels @ _LUMA_WEIGHTS
        return pixels.repeat(channel_count // pixels.shape[-1], axis=-1)

    def standardize(self, pixels: Tensor) -> Tensor:
        """Subtract `image_mean` and divide by `image_std`.

        Args:
            pixels: Stacked `to_pixels` results, of shape `(batch, image_size, image_size, channels)`.

        Returns:
            A float tensor of shape `(batch, channels, image_size, image_size)`.
        """
        mean, std = 255 * torch.tensor([self.image_mean, self.image_std]).to(pixels.device, non_blocking=True)
        return ((pixels - mean) / std).movedim(-1, 1)

    def preprocess(
        self,
        images: ImageInput | list[ImageInput] | tuple[ImageInput, ...],
        return_tensors: str | None = "pt",
        **kwargs: object,
    ) -> BatchFeature:
        """Convert images to the input of a model. Calling the processor calls this method.

        Args:
            images: A PIL image or an array of shape `(height, width[, channels])`, or a list of them. An array must be
                uint8 or, if `value_range` is set, grayscale with 16-bit, 32-bit or floating-point values.
            return_tensors: The tensor type of the result: `pt` or `np`.
            **kwargs: Ignored. They are accepted for compatibility with transformers' image processors.

        Returns:
            A mapping with `pixel_values` of shape `(batch, channels, image_size, image_size)`.
        """
        inputs = images if isinstance(images, list | tuple) else [images]
        pil_images = [item if isinstance(item, Image.Image) else self._convert_array(item) for item in inputs]
        pixels = torch.from_numpy(np.stack([self.to_pixels(image) for image in pil_images]))
        return BatchFeature({"pixel_values": self.standardize(pixels).contiguous()}, tensor_type=return_tensors)

    def _convert_array(self, values: np.ndarray | Tensor) -> Image.Image:
        array = np.asarray(values)
        is_gray = array.ndim >= 2 and array.shape[2:] in ((), (1,))
        is_8_bit = array.dtype == np.uint8 and (is_gray or array.shape[2:] in ((3,), (4,)))
        is_high_depth = is_gray and self.value_range is not None and array.dtype in _HIGH_DEPTH_DTYPES
        if not (is_8_bit or is_high_depth):
            raise KanzooError(
                f"An image array must be uint8 and (height, width[, channels]), not {array.dtype} {array.shape}. "
                "A processor with a value_range also accepts grayscale arrays of 16-bit, 32-bit or float values."
            )
        return Image.fromarray(array.reshape(array.shape[:2]) if is_gray else array)


class _NoVideoProcessor:
    """A placeholder. If no video processor is registered, `pipeline` asks whether to run the model's remote code."""

    @classmethod
    def from_pretrained(cls, *_: object, **__: object) -> NoReturn:
        raise KanzooError("kanzoo's image classifiers have no video processor: use AutoImageProcessor.")

    from_dict = from_pretrained


def register_image_classifier(model_class: type[PreTrainedModel]) -> None:
    """Register `model_class`, its config and `KANImageProcessor` with transformers' auto classes."""
    config_class = model_class.config_class
    AutoConfig.register(config_class.model_type, config_class, exist_ok=True)
    AutoModelForImageClassification.register(config_class, model_class, exist_ok=True)
    backends = dict.fromkeys(("pil", "torchvision"), KANImageProcessor)
    AutoImageProcessor.register(config_class, image_processor_classes=backends, exist_ok=True)
    AutoVideoProcessor.register(config_class, _NoVideoProcessor, exist_ok=True)
