import base64
import json

import numpy as np
import pytest
import transformers
from helpers import capture_error, capture_output
from PIL import Image

import kanzoo
from kanzoo import KANImageProcessor

PATTERN = np.random.default_rng(0).integers(101, size=(4, 8, 8))


def save_classifier(directory, **processor_options):
    config = kanzoo.KANConvNetConfig(widths=[4], image_size=8, num_channels=1, num_labels=3)
    kanzoo.KANConvNetForImageClassification(config).save_pretrained(directory)
    KANImageProcessor(8, **{"image_mean": [0.5], "image_std": [0.25]} | processor_options).save_pretrained(directory)


@pytest.mark.parametrize(
    ("array", "value_range"),
    [
        (600 * PATTERN[0].astype(np.uint16), None),
        (np.dstack(PATTERN).astype(np.uint8), None),
        (5000 + PATTERN[0].astype(np.uint16), [5000, 5100]),
        (PATTERN[0].astype(np.float32) / 100, [0, 1]),
    ],
)
def test_pipeline_matches_predict(tmp_path, capsys, array, value_range):
    save_classifier(tmp_path / "model", value_range=value_range)
    path = tmp_path / "image.tif"
    Image.fromarray(array).save(path)
    expected = json.loads(capture_output(capsys, "predict", tmp_path / "model", path, "--format=json"))["scores"]
    pipeline = transformers.pipeline("image-classification", str(tmp_path / "model"))
    encoded = base64.b64encode(path.read_bytes()).decode()
    for source in (str(path), Image.fromarray(array), encoded, f"data:image/tiff;base64,{encoded}"):
        assert {result["label"]: result["score"] for result in pipeline(source)} == pytest.approx(expected, abs=1e-6)


def test_predict_rejects_non_finite_outputs(tmp_path):
    save_classifier(tmp_path / "model", image_mean=[float("nan")])
    Image.new("L", (8, 8)).save(tmp_path / "image.png")
    assert "image.png is not finite" in capture_error(["predict", tmp_path / "model", tmp_path / "image.png"])
