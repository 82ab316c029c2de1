"""Makes transformers' image classification pipeline pass undecoded images to kanzoo's image processor."""

import base64
import functools
import os
import urllib.request
from pathlib import Path

from PIL import Image
from transformers import BaseImageProcessor, BatchFeature

from kanzoo.errors import KanzooError
from kanzoo.models.image_decoding import ImageFile, open_image

# The number of characters of a URL or base64 string that an error message shows.
_MAX_DISPLAYED_LENGTH = 200


@functools.cache
def patch_pipeline(processor_class: type[BaseImageProcessor]) -> None:
    """Skip the pipeline's conversion to RGB, which clips 16-bit values and drops transparency.

    Only pipelines whose processor is a `processor_class` are affected. Registering a pipeline subclass does not work:
    `transformers.pipeline` chooses the class before it imports a model's code.
    """
    from transformers import ImageClassificationPipeline

    original_preprocess = ImageClassificationPipeline.preprocess

    @functools.wraps(original_preprocess)
    def preprocess(
        self: ImageClassificationPipeline, image: str | Image.Image, timeout: float | None = None
    ) -> BatchFeature:
        if not isinstance(self.image_processor, processor_class):
            return original_preprocess(self, image, timeout)
        if not isinstance(image, str):
            return self.image_processor(image).to(self.dtype)
        with open_image(_resolve_image_string(image, timeout)) as opened_image:
            return self.image_processor(opened_image).to(self.dtype)

    ImageClassificationPipeline.preprocess = preprocess


def _resolve_image_string(source: str, timeout: float | None) -> ImageFile:
    """Return the image file for a URL, a path or a base64 string, which are the forms that the pipeline documents."""
    if source.startswith(("http://", "https://", "data:image/")):
        request = urllib.request.Request(source, headers={"User-Agent": "kanzoo"})
        with urllib.request.urlopen(request, timeout=timeout) as response:
            return source[:_MAX_DISPLAYED_LENGTH], response.read()
    if os.path.isfile(source):  # noqa: PTH113 (Path.is_file raises for a long base64 string before Python 3.14)
        return Path(source)
    try:
        return "given as base64", base64.b64decode("".join(source.split()), validate=True)
    except ValueError:
        raise KanzooError(
            f"{source[:_MAX_DISPLAYED_LENGTH]!r} is not an image file, a URL or a base64 string."
        ) from None
