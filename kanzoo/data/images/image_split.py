"""One split of an image dataset: its labels, and random access to its arrays, files or encoded rows."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from PIL import Image

from kanzoo.data.images.directories import UNLABELED
from kanzoo.models.image_decoding import ImageFile, open_image
from kanzoo.models.image_processing import Box, KANImageProcessor

if TYPE_CHECKING:
    from datasets import Dataset


@dataclass(frozen=True)
class EncodedImageColumn:
    """A column of encoded images, read row by row from a memory-mapped Arrow table. Errors name `source`."""

    table: "Dataset"
    source: str

    @property
    def column_names(self) -> list[str]:
        return self.table.column_names

    def __getitem__(self, index: int) -> ImageFile:
        value = self.table[int(index)].column(0)[0].as_py()
        content, path = (value["bytes"], value.get("path")) if isinstance(value, dict) else (value, None)
        if content is None and path:
            return Path(path)
        return f"in row {index + 1} of {self.source}", content or b""


@dataclass(frozen=True)
class ImageSplit:
    """The images and labels of one split.

    Args:
        items: For each index, a uint8 array or an `ImageFile`.
        labels: Each image's class name, or `UNLABELED`.
        classes: The class names that the source declares, if any.
        storage_files: The files from which `items` are read on demand.
    """

    items: np.ndarray | Sequence[Path] | EncodedImageColumn
    labels: Sequence[str]
    classes: Sequence[str] = ()
    storage_files: Sequence[Path] = ()

    @property
    def is_unlabeled(self) -> bool:
        return all(label == UNLABELED for label in self.labels)

    def get_name(self, index: int) -> str:
        """Return the text that follows "The image" in an error message: a path, a row or an index."""
        item = self.items[index]
        if isinstance(item, tuple):
            return item[0]
        return str(item) if isinstance(item, Path) else f"at index {index}"

    def open_image(self, index: int) -> AbstractContextManager[Image.Image]:
        item = self.items[index]
        return nullcontext(Image.fromarray(item)) if isinstance(item, np.ndarray) else open_image(item)

    def load_pixels(
        self, index: int, processor: KANImageProcessor, choose_box: Callable[[int, int], Box] | None = None
    ) -> np.ndarray:
        with self.open_image(index) as image:
            return processor.to_pixels(image, choose_box)
