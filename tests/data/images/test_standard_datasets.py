import gzip
import pickle

import numpy as np
import pytest
import torchvision
from image_helpers import get_first_pixels_by_class

from kanzoo import KanzooError
from kanzoo.data.images.examples import ImageSettings, load_image_examples, load_image_set
from kanzoo.data.images.sources import ImageSource


def write_idx(directory, compress):
    directory.mkdir(parents=True)
    for split, labels in (("train", [7, 3] * 5), ("t10k", [3])):
        arrays = {
            "labels-idx1": np.uint8(labels),
            "images-idx3": np.uint8(labels)[:, None, None].repeat(28, 1).repeat(28, 2),
        }
        for name, array in arrays.items():
            content = bytes([0, 0, 8, array.ndim]) + np.array(array.shape, ">u4").tobytes() + array.tobytes()
            if compress:
                (directory / f"{split}-{name}-ubyte.gz").write_bytes(gzip.compress(content))
            else:
                (directory / f"{split}-{name}-ubyte").write_bytes(content)


@pytest.mark.parametrize("by_name", [False, True])
def test_mnist_loads_equally_from_idx_files_and_torchvision(tmp_path, monkeypatch, by_name):
    # torchvision downloads nothing when it finds its files.
    monkeypatch.setenv("KANZOO_CACHE", str(tmp_path))
    write_idx(tmp_path / "torchvision" / "MNIST" / "raw", compress=not by_name)
    source = "mnist" if by_name else str(tmp_path / "torchvision")
    data = load_image_set(ImageSettings(source))
    assert get_first_pixels_by_class(data.train, data.classes) == {"3": {3}, "7": {7}}
    test_examples = load_image_examples(ImageSource(source), None, data.classes, data.processor)
    assert get_first_pixels_by_class(test_examples, data.classes) == {"3": {3}}


def test_cifar_files_are_unpickled_only_with_the_published_checksums(tmp_path, monkeypatch):
    directory = tmp_path / "cifar-10-batches-py"
    directory.mkdir()
    batch = {"data": np.uint8([[5], [9]]).repeat(3072, 1), "labels": [1, 0], "label_names": ["plane", "car"]}
    for name in ("batches.meta", "test_batch", *(f"data_batch_{number}" for number in range(1, 6))):
        (directory / name).write_bytes(pickle.dumps(batch))
    with pytest.raises(KanzooError, match="Cannot load CIFAR10"):
        load_image_set(ImageSettings(str(directory)))
    monkeypatch.setattr(torchvision.datasets.cifar, "check_integrity", lambda *_: True)
    data = load_image_set(ImageSettings(str(tmp_path)))
    assert get_first_pixels_by_class(data.train, data.classes) == {"car": {5}, "plane": {9}}
