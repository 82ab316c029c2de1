import json
import os
import shutil

import numpy as np
import pytest
from accelerate import Accelerator
from helpers import write_images
from image_helpers import load_directory
from PIL import Image

from kanzoo import KanzooError
from kanzoo.data.images import holdout
from kanzoo.data.images.examples import ImageSettings, load_image_examples
from kanzoo.data.images.holdout import select_validation_indices
from kanzoo.data.images.sources import ImageSource
from kanzoo.tasks.vision import VisionJob


def test_select_validation_indices_stratifies_and_keeps_rare_classes_in_training():
    labels = np.repeat(np.arange(5), [900, 100, 2, 1, 1])
    indices = select_validation_indices(labels, np.arange(len(labels)), 0.5)
    assert np.bincount(labels[indices], minlength=5).tolist() == [450, 50, 1, 0, 0]


def test_select_validation_indices_respects_the_limit():
    labels = np.arange(60_000) % 10
    assert np.bincount(labels[select_validation_indices(labels, np.arange(60_000), 0.5)]).tolist() == [500] * 10


def test_load_image_set_keeps_duplicate_images_in_one_split(tmp_path):
    write_images(tmp_path, ["cat", "dog"], 10)
    for path in list(tmp_path.glob("*/*")):
        shutil.copy(path, tmp_path / "dog" / f"{path.parent.name}-{path.name}")
        with Image.open(path) as image:
            image.save(path.with_suffix(".bmp"))
    data = load_directory(tmp_path, held_out=0.3)
    train, validation = (
        {pixels.numpy().tobytes() for pixels in examples.load_batch(np.arange(len(examples)))[0]}
        for examples in (data.train, data.validation)
    )
    assert len(validation) >= 4 and train.isdisjoint(validation)


@pytest.mark.parametrize("max_small_source_bytes", [0, 1 << 28])
@pytest.mark.parametrize("split", ["train", "val"])
def test_identity_depends_on_content_and_not_on_location(tmp_path, monkeypatch, split, max_small_source_bytes):
    monkeypatch.setattr(holdout, "MAX_SMALL_SOURCE_BYTES", max_small_source_bytes)
    for name in ("train", "val"):
        write_images(tmp_path / "data" / name, ["cat", "dog"], 3)
    Image.new("L", (4, 4), 1).save(path := tmp_path / "data" / split / "dog" / "extra.bmp")
    identity = load_directory(tmp_path / "data").identity
    status = path.stat()
    assert load_directory(shutil.copytree(tmp_path / "data", tmp_path / "copy")).identity == identity
    Image.new("L", (4, 4), 2).save(path)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert path.stat().st_size == status.st_size and load_directory(tmp_path / "data").identity != identity


def test_prepare_resume_keeps_the_split_of_a_legacy_run(tmp_path):
    write_images(tmp_path / "data", ["cat", "dog"], 10)
    # As written by kanzoo 0.2.0.
    identity = {"the set of images": "bab44cf9b0e622f65f2f07af94bb8a59"}
    (checkpoint := tmp_path / "run" / "checkpoints" / "step-000000003").mkdir(parents=True)
    (checkpoint / "state.json").write_text(json.dumps({"identity": identity}))
    job = VisionJob(data=ImageSettings(str(tmp_path / "data")))
    job.prepare_resume(tmp_path / "run")
    task = job.create_task(Accelerator(cpu=True))
    assert identity.items() <= task.identity.items()
    assert task.data.validation.indices.tolist() == [4, 19]


def test_load_image_examples_rejects_recomputing_the_holdout_from_different_images(tmp_path):
    write_images(tmp_path / "original", ["cat", "dog"], 5)
    write_images(tmp_path / "other", ["cat", "dog"], 6)
    data = load_directory(tmp_path / "original")
    with pytest.raises(KanzooError, match="differ from those of the model's run"):
        load_image_examples(ImageSource(str(tmp_path / "other")), "val", data.classes, data.processor)
