"""Models and resume state in every released format must still load and give the same results.

`formats/N` is written once, by `python tests/test_saved_formats.py`, when format N is introduced.
"""

import json
import shutil
import tempfile
from pathlib import Path

import pytest
import torch
import yaml
from helpers import generate_text, perturb_parameters, run_training

import kanzoo
from kanzoo.cli.main import main
from kanzoo.models.base_config import FORMAT_VERSION
from kanzoo.tasks.gpt import GPTSettings
from kanzoo.tasks.rnn import RNNSettings
from kanzoo.tasks.vision import ClassifierSettings
from kanzoo.training.metrics import read_metrics

FORMATS = Path(__file__).parent / "formats"
INPUTS = {
    "x": torch.linspace(-3, 3, 8).view(4, 2),
    "input_ids": torch.arange(6)[None],
    "past_values": torch.linspace(-9, 9, 6).sin().view(1, 6, 1),
    "pixel_values": torch.linspace(-9, 9, 64).sin().view(1, 1, 8, 8),
}


def compute_output(model):
    y = model.eval()(INPUTS[model.main_input_name])
    return (y if torch.is_tensor(y) else y[0]).flatten().tolist()


@pytest.mark.parametrize(
    "directory", sorted(FORMATS.glob("*/models/*")), ids=lambda path: f"{path.parts[-3]}-{path.name}"
)
def test_saved_model_reproduces_stored_output(directory):
    # The 15 layers of `kan` amplify float32 rounding error, which the stored output also contains.
    tolerance = 2e-4 if directory.name == "kan" else 1e-5
    expected = json.loads((directory / "output.json").read_text())
    assert compute_output(kanzoo.from_pretrained(directory)) == pytest.approx(expected, abs=tolerance)


@pytest.mark.parametrize("run", sorted(FORMATS.glob("*/run")), ids=lambda path: path.parent.name)
def test_saved_run_resumes_to_stored_loss(run, story_file, tmp_path):
    main(["train", "gpt", "--resume", str(run), "--out", str(tmp_path), "--data.path", str(story_file)])
    expected_loss = list(read_metrics(run))[-1]["val_loss"]
    assert list(read_metrics(tmp_path))[-1]["val_loss"] == pytest.approx(expected_loss, abs=1e-3)


def test_current_format_has_fixture_directory():
    assert (FORMATS / str(FORMAT_VERSION) / "run").is_dir()


@pytest.mark.parametrize("directory", sorted(FORMATS.glob("*/adapter")), ids=lambda path: path.parent.name)
def test_saved_adapter_gives_stored_output(directory):
    base_model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.ReLU())
    for parameter in base_model.parameters():
        torch.nn.init.constant_(parameter, 0.5)
    output = kanzoo.load_adapter(base_model, directory)(torch.tensor([[1.0, -3.0], [0.5, 0.0]]))
    assert output.flatten().tolist() == pytest.approx(json.loads((directory / "output.json").read_text()), abs=1e-5)


def write_current_format(directory):
    sizes = {"layers": 2, "width": 8, "heads": 2}
    units = ["dense", "shared", "bottleneck", "multiresolution"]
    stack = kanzoo.KAN([2, (1, 1), *[2] * len(kanzoo.list_bases())], basis="wavkan")
    for index, basis in enumerate(kanzoo.list_bases(), 1):
        stack.replace_edges(index, kanzoo.KANLinear(2, 2, basis=basis))
    models = {
        "kan": stack,
        "llama": kanzoo.KANGPTForCausalLM(GPTSettings(ffn=["dense", "gated"], **sizes).create_config(6, 5)),
        "gpt2": kanzoo.KANGPTForCausalLM(
            GPTSettings(backbone="gpt2", ffn=["single", "shared"], context=6, **sizes).create_config(6, 5)
        ),
        "convnet": ClassifierSettings(unit=units, widths=[2, 2, 4, 2]).build_model(8, 1, ["a", "b"]),
        "rnn": RNNSettings("language", "tkan", width=3, embedding=2, basis="chebyshev").build_model(vocab_size=6),
        "forecaster": RNNSettings(width=3, embedding=2, window=6, horizon=2).build_model(),
        "vit": ClassifierSettings("vit", "rational", ffn="shared", **sizes).build_model(8, 1, ["a", "b"]),
    }
    for name, model in models.items():
        perturb_parameters(model, 0.2).save_pretrained(directory / "models" / name)
        (directory / "models" / name / "output.json").write_text(json.dumps(compute_output(model)))

    run = directory / "run"
    with tempfile.TemporaryDirectory() as temporary_directory:
        text_path = Path(temporary_directory, "story.txt")
        text_path.write_text(generate_text(), encoding="utf-8")
        run_training(
            text_path, run, model__width=8, model__layers=1, train__learning_rate=0.05, train__checkpoint_every=3
        )
    for name in ("model", "tensorboard", "checkpoints/step-000000006"):
        shutil.rmtree(run / name)
    for name in ("loss.png", ".lock"):
        (run / name).unlink(missing_ok=True)
    config = yaml.safe_load((run / "config.yaml").read_text())
    config["data"]["path"] = None
    (run / "config.yaml").write_text(yaml.safe_dump(config, sort_keys=False))


if __name__ == "__main__":
    (FORMATS / str(FORMAT_VERSION)).mkdir(parents=True)
    write_current_format(FORMATS / str(FORMAT_VERSION))
