import pytest
from helpers import capture_error, write_images
from image_helpers import load_directory, write_distinct_images

from kanzoo import KanzooError
from kanzoo.data.images.examples import ImageSettings, load_image_set
from kanzoo.data.images.sources import ImageSource


@pytest.mark.parametrize("name", ["a.HEIC", "a.CR2", "a.dcm", "a.nii.gz", "a.jxl"])
def test_select_image_files_rejects_unsupported_formats(tmp_path, name):
    write_distinct_images(tmp_path, ["cat/a.png", "cat/b.png", "dog/a.png", f"fox/{name}"])
    with pytest.raises(KanzooError, match=f"fox/{name}: its format is not supported"):
        load_directory(tmp_path)
    assert f"fox/{name}" in capture_error(["predict", "convkan-mnist", tmp_path])


def test_select_image_files_recognizes_content_without_a_suffix(tmp_path):
    write_distinct_images(tmp_path, ["cat/a", "cat/b.jpg_large", "cat/c.jpe"])
    (tmp_path / "cat" / "LICENSE").write_text("text")
    assert len(ImageSource(str(tmp_path)).load_splits()["all"].labels) == 3
    write_distinct_images(tmp_path, ["dog/a.png"])
    (tmp_path / "dog" / "IM0001").write_bytes(bytes(128) + b"DICM")
    with pytest.raises(KanzooError, match="IM0001: it is corrupt or in an unsupported format"):
        load_directory(tmp_path)


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["train/cat.0.png", "train/dog.0.png", "test/0.png"], r"cat\.0\.png has no class"),
        (["Train_set/0.png", "Test_set/0.png"], "has no class"),
        (["cat/a.png", "dog/a.png", "test/a.png"], "split directory test next to cat"),
        (["cat/a.png", "dog/a.png", "unlabeled.png"], r"unlabeled\.png has no class"),
        (["train/cat/a.png", "train/dog/a.png", "train/unlabeled.png"], r"unlabeled\.png has no class"),
        (["cat/train/a.png", "cat/test/a.png", "dog/train/a.png"], "cat/test is named after a split"),
        (["data/train/cat/a.png", "data/val/cat/a.png"], "data/train is named after a split"),
        (["train/cat/a.png", "train/dog/a.png", "val/Cats/a.png", "val/dog/a.png"], "'Cats' .* is 'cat'"),
        (["train/cat/a.png", "train/dog/a.png", "val/images/a.png"], "No class of the validation split"),
        (["cat/a.png", "dog/a.png"], "only one image"),
    ],
)
def test_load_image_set_rejects_invalid_layouts(tmp_path, names, message):
    write_distinct_images(tmp_path, names)
    with pytest.raises(KanzooError, match=message):
        load_directory(tmp_path)


@pytest.mark.parametrize(
    ("directories", "classes"),
    [
        (["seg_train/cat", "seg_train/dog", "seg_test/cat"], ["cat", "dog"]),
        (["train/boat", "train/train", "test/unknown"], ["boat", "train"]),
        (["bullet_train", "cat", "test_tube"], ["bullet_train", "cat", "test_tube"]),
        (["invalid", "valid"], ["invalid", "valid"]),
        (["cat", "cat/2020", "dog/2021"], ["cat", "dog"]),
    ],
)
def test_load_image_set_distinguishes_classes_from_splits(tmp_path, directories, classes):
    write_distinct_images(tmp_path, [f"{directory}/{index}.png" for directory in directories for index in range(2)])
    assert load_directory(tmp_path).classes == classes


def test_load_image_set_accepts_a_class_named_train(tmp_path):
    write_images(tmp_path, ["boat", "train"], 10)
    data = load_image_set(ImageSettings(str(tmp_path)))
    assert data.classes == ["boat", "train"] and len(data.processor.image_mean) == 3
    assert len(data.validation) == 2 and sorted([*data.train.indices, *data.validation.indices]) == list(range(20))
