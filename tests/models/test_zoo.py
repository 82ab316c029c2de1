import json
from pathlib import Path

import pytest
import torch
import transformers
from helpers import ROOT, capture_error, capture_output

import kanzoo
from kanzoo.models.zoo import locate
from tools.bundle import compute_reference_output


def read_card(name):
    return json.loads(Path(locate(name), "card.json").read_text())


@pytest.mark.parametrize("name", kanzoo.list_pretrained())
def test_bundled_model_matches_reference_output(name):
    model = kanzoo.from_pretrained(name)
    assert model.dtype == torch.float32
    assert compute_reference_output(model) == pytest.approx(read_card(name)["reference_output"], abs=1e-3)
    assert f"{read_card(name)['figure']:.4f}" in Path(locate(name), "README.md").read_text()
    assert f"(../checkpoints/{name}/README.md)" in (ROOT / "docs" / "zoo.md").read_text()


def test_bundled_models_fit_wheel_size_limit():
    assert sum(file.stat().st_size for file in (ROOT / "checkpoints").rglob("*")) < 24e6


def test_eval_reproduces_model_card_metric(outside_data, capsys):
    output = capture_output(
        capsys, "eval", "forecaster-etth1", "--data.path", outside_data / "data/ett/ETTh1.csv", "--format=json"
    )
    assert json.loads(output)["mse"] == pytest.approx(read_card("forecaster-etth1")["figure"], rel=1e-4)


@pytest.mark.parametrize("name", ["gpt-novels-3m", "gpt-novels-gated", "gpt-novels-dense", "lstm-shakespeare"])
def test_bundled_language_model_prefers_english_word_order(name):
    model = kanzoo.from_pretrained(name)
    tokenizer = transformers.AutoTokenizer.from_pretrained(locate(name))

    def compute_loss(text):
        ids = torch.tensor([tokenizer.encode(text)])
        return model(ids, labels=ids).loss

    ordered_loss = compute_loss("I do not know what you have said to him.")
    shuffled_loss = compute_loss("know I to not him you do have what said.")
    assert ordered_loss < shuffled_loss - 0.3


def test_locate_suggests_nearest_bundled_name():
    assert "Did you mean 'convkan-mnist'" in capture_error(["predict", "convkan-minst", "a.png"])
