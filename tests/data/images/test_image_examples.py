import numpy as np
import pytest
from accelerate import Accelerator
from helpers import write_images
from image_helpers import get_first_pixels_by_class, write_distinct_images
from PIL import Image

from kanzoo import KANImageProcessor, KanzooError
from kanzoo.data.images.examples import ImageSettings, load_image_examples, load_image_set
from kanzoo.data.images.sources import ImageSource
from kanzoo.data.prefetch import prefetch_batches
from kanzoo.tasks.vision import VisionJob


def test_class_indices_agree_between_splits_with_missing_classes(tmp_path):
    intensities = {"ant": 10, "bee": 20, "class2": 30, "class10": 40}
    for split, missing_class in (("Train", "bee"), ("val", "ant"), ("test", "class2")):
        for name in intensities.keys() - {missing_class}:
            (tmp_path / split / name).mkdir(parents=True)
            Image.new("L", (4, 4), intensities[name]).save(tmp_path / split / name / "a.PNG")
            for non_image_name in (".DS_Store", "._a.PNG", "Thumbs.db", "notes.txt"):
                (tmp_path / split / name / non_image_name).write_text("not an image")
    data = load_image_set(ImageSettings(str(tmp_path)))
    assert data.classes == list(intensities) and (data.processor.image_size, len(data.processor.image_mean)) == (4, 1)
    test_examples = load_image_examples(ImageSource(str(tmp_path)), None, data.classes, data.processor)
    for examples, missing_class in ((data.train, "bee"), (data.validation, "ant"), (test_examples, "class2")):
        assert get_first_pixels_by_class(examples, data.classes) == {
            name: {intensity} for name, intensity in intensities.items() if name != missing_class
        }
    with pytest.raises(KanzooError, match="Unknown class 'bee'"):
        load_image_examples(ImageSource(str(tmp_path)), None, ["ant", "class10"], data.processor)


@pytest.mark.parametrize("num_workers", [0, 1])
def test_image_examples_name_the_corrupt_file_in_the_error(tmp_path, num_workers):
    write_images(tmp_path, ["a", "b"], 2)
    corrupt_file = next(tmp_path.glob("b/*"))
    corrupt_file.write_bytes(corrupt_file.read_bytes()[:60])
    examples = load_image_examples(ImageSource(str(tmp_path)), None, ["a", "b"], KANImageProcessor())
    with pytest.raises(KanzooError, match=f"^Cannot read the image {corrupt_file}: [^\n]*$"):
        list(prefetch_batches(examples.load_batch, [np.arange(4)], num_workers))


@pytest.mark.parametrize("has_validation_split", [True, False])
def test_load_image_examples_uses_validation_if_the_test_split_is_unlabeled(tmp_path, has_validation_split):
    for split in ("train", "val") if has_validation_split else ("train",):
        write_images(tmp_path / split, ["cat", "dog"], 5)
    write_distinct_images(tmp_path, ["test/0.png"])
    job = VisionJob(data=ImageSettings(str(tmp_path), held_out=0.4))
    task = job.create_task(Accelerator(cpu=True))
    assert task.create_test_evaluator(job.data) is None
    examples = load_image_examples(job.data, None, task.data.classes, task.data.processor)
    assert examples.indices.tolist() == task.data.validation.indices.tolist()
    assert examples.description == (
        f"the validation split of {tmp_path} ({len(examples)} images), because the test split has no labels"
    )
