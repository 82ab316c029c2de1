"""Resolves `--data.path` to named splits of labeled images."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from kanzoo.data.columns import find_column
from kanzoo.data.hub import load_hub_dataset
from kanzoo.data.images.directories import UNLABELED, parse_layout, parse_legacy_layout, select_image_files
from kanzoo.data.images.image_split import EncodedImageColumn, ImageSplit
from kanzoo.data.images.standard_datasets import load_digits_splits, load_idx_splits, load_torchvision_splits
from kanzoo.data.paths import list_visible_files
from kanzoo.data.splits import ALL_SPLIT, group_by_split
from kanzoo.errors import KanzooError, summarize_error
from kanzoo.files import get_cache_directory

if TYPE_CHECKING:
    from datasets import Dataset

TORCHVISION_NAMES = {"mnist": "MNIST", "fashion-mnist": "FashionMNIST", "cifar10": "CIFAR10", "cifar100": "CIFAR100"}
_CIFAR_DIRECTORIES = {"cifar-10-batches-py": "CIFAR10", "cifar-100-python": "CIFAR100"}
_IDX_IMAGE_FILE = re.compile(r"(train|t10k)-images[-.]idx3-ubyte(\.gz)?")


@dataclass
class ImageSource:
    """The location of an image dataset.

    Args:
        path: The dataset: an image directory, a Parquet file or directory, a directory of MNIST or CIFAR files, a Hub
            dataset id, or one of mnist, fashion-mnist, cifar10 and cifar100, which torchvision downloads.
        column: The image column of Parquet files and Hub datasets. By default the only column of images.
        label_column: The label (target) column of Parquet files and Hub datasets.
        subset: The dataset config name, for a Hub dataset that has several.
        revision: The branch, tag or commit hash of a Hub dataset. A run records the commit hash, and resumes with it.
    """

    path: str | None = None
    column: str | None = None
    label_column: str = "label"
    subset: str | None = None
    revision: str | None = None

    def load_splits(self, is_legacy_run: bool = False) -> dict[str, ImageSplit]:
        """Load every split. With `is_legacy_run`, a directory's files are selected and labeled as in kanzoo 0.2."""
        if self.path is None:
            return load_digits_splits()
        path = Path(self.path).expanduser()
        if self.path and path.is_dir():
            return self._read_directory(path, is_legacy_run)
        if path.is_file():
            return {ALL_SPLIT: self._read_parquet([path])}
        if self.path in TORCHVISION_NAMES:
            root = get_cache_directory() / "torchvision"
            return load_torchvision_splits(TORCHVISION_NAMES[self.path], root, download=True)
        tables = load_hub_dataset(self.path, self.subset, self.revision)
        return {name: self._create_table_split(table) for name, table in tables.items()}

    def _read_directory(self, directory: Path, is_legacy_run: bool) -> dict[str, ImageSplit]:
        for name, class_name in _CIFAR_DIRECTORIES.items():
            if directory.name == name or (directory / name).is_dir():
                root = directory.parent if directory.name == name else directory
                return load_torchvision_splits(class_name, root, download=False)
        files = list_visible_files(directory, lambda _: True)
        if idx_files := [file for file in files if _IDX_IMAGE_FILE.fullmatch(file.name)]:
            return load_idx_splits(idx_files)
        if parquet_files := [file for file in files if file.suffix.lower() == ".parquet"]:
            return {name: self._read_parquet(group) for name, group in group_by_split(directory, parquet_files).items()}
        if is_legacy_run:
            layout = parse_legacy_layout(directory, files)
        elif image_files := select_image_files(files):
            layout = parse_layout(directory, image_files)
        else:
            raise KanzooError(f"{directory} contains no images, and no Parquet, MNIST or CIFAR files.")
        return {name: ImageSplit(paths, labels, storage_files=paths) for name, (paths, labels) in layout.items()}

    def _read_parquet(self, files: list[Path]) -> ImageSplit:
        import datasets

        try:
            table = datasets.Dataset.from_parquet(
                [str(file) for file in files], cache_dir=str(get_cache_directory() / "tables")
            )
        except Exception as error:  # `datasets` and pyarrow raise many exception types
            raise KanzooError(
                f"{files[0]} cannot be read as Parquet: {summarize_error(error.__cause__ or error)}"
            ) from error
        return self._create_table_split(table)

    def _create_table_split(self, table: "Dataset") -> ImageSplit:
        source = str(self.path)
        image_columns = [name for name, feature in table.features.items() if _is_image_feature(feature)]
        default_column = image_columns[0] if len(image_columns) == 1 else "image"
        image_column = find_column("image", self.column or default_column, image_columns, source, "--data.column")
        label_column = find_column("label", self.label_column, table.column_names, source, "--data.label_column")
        arrow_table = table.with_format("arrow")
        classes = getattr(table.features[label_column], "names", ())
        labels = [_get_class_name(value, classes) for value in arrow_table[:][label_column].to_pylist()]
        storage_files = [Path(file["filename"]) for file in table.cache_files]
        items = EncodedImageColumn(arrow_table.select_columns(image_column), source)
        return ImageSplit(items, labels, classes, storage_files)


def _is_image_feature(feature: object) -> bool:
    import datasets

    has_bytes_field = isinstance(feature, dict) and "bytes" in feature
    return has_bytes_field or getattr(feature, "dtype", "") == "binary" or isinstance(feature, datasets.Image)


def _get_class_name(label: object, classes: Sequence[str]) -> str:
    """Return the class name of a label column's value, which is an index if the column declares `classes`."""
    # `datasets` marks an unlabeled row with -1, and pandas with NaN.
    if label is None or label == -1 or (isinstance(label, float) and math.isnan(label)):
        return UNLABELED
    return classes[label] if classes and isinstance(label, int) else str(label)
