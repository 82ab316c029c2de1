import datasets
import pyarrow
import pyarrow.parquet
import pytest
from image_helpers import encode_image, get_first_pixels_by_class

from kanzoo import KanzooError
from kanzoo.data.images.examples import ImageSettings, load_image_examples, load_image_set
from kanzoo.data.images.sources import ImageSource


@pytest.mark.parametrize(
    ("labels", "names", "classes"),
    [([10, 2], None, ["10", "2"]), (["b", "a"], None, ["b", "a"]), ([2, 0], ["x", "y", "z"], ["z", "x"])],
)
def test_parquet_source_reads_images_and_labels(tmp_path, labels, names, classes):
    for split in ("train", "validation"):
        table = pyarrow.table({"img": [encode_image(1), encode_image(2)], "Label": labels})
        pyarrow.parquet.write_table(table, tmp_path / f"{split}-00000.parquet")
    data = load_image_set(ImageSettings(str(tmp_path), labels=names))
    assert get_first_pixels_by_class(data.train, data.classes) == {classes[0]: {1}, classes[1]: {2}}
    with pytest.raises(KanzooError, match=r"Unknown label column 'kind'.*--data.label_column"):
        load_image_set(ImageSettings(str(tmp_path), label_column="kind"))


def test_hub_source_keeps_its_declared_classes(monkeypatch):
    features = datasets.Features({"photo": datasets.Image(), "label": datasets.ClassLabel(names=["z", "y", "x"])})
    labels = {"train": [2, 0], "validation": [0, 2], "test": [-1, -1]}
    tables = {
        split: datasets.Dataset.from_dict({"photo": [encode_image(1), encode_image(2)], "label": values}, features)
        for split, values in labels.items()
    }
    monkeypatch.setattr(datasets, "load_dataset", lambda name, subset: tables)
    data = load_image_set(ImageSettings("someone/photos"))
    assert data.classes == ["z", "y", "x"] and get_first_pixels_by_class(data.train, data.classes) == {
        "x": {1},
        "z": {2},
    }
    with pytest.raises(KanzooError, match="row 1 of someone/photos has no class"):
        load_image_examples(ImageSource("someone/photos"), "test", data.classes, data.processor)


def test_image_settings_pin_the_hub_revision(monkeypatch):
    monkeypatch.setattr("kanzoo.data.images.examples.resolve_dataset_revision", lambda path, revision: "a" * 40)
    requests = []
    monkeypatch.setattr("datasets.load_dataset", lambda *arguments, revision: requests.append(revision) or {})
    settings = ImageSettings("someone/photos")
    settings.resolve_paths()
    settings.load_splits()
    assert requests == [settings.revision] == ["a" * 40]


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (["notes.txt"], "contains no images"),
        (["a.png"], "have no classes"),
        (["cat/a.png", "cat/b.png"], "two classes"),
        (["train/cat/a.png", "extra/cat/a.png"], "split directory train next to extra"),
        (["train/cat/a.png", "train/dog/a.png", "val/a.png"], r"val.a\.png has no class"),
        (["broken.parquet"], "cannot be read as Parquet"),
        (["train-images-idx3-ubyte"], "damaged"),
    ],
)
def test_load_image_set_rejects_invalid_directories(tmp_path, files, message):
    for name in files:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_bytes(encode_image(1)["bytes"])
    with pytest.raises(KanzooError, match=message):
        load_image_set(ImageSettings(str(tmp_path)))
