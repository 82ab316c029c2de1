import sys
import types

import pytest
import torch
from helpers import ROOT, capture_error, capture_output, compute_relative_error, perturb_parameters

import kanzoo
from kanzoo.tasks.gpt import GPTSettings
from kanzoo.tasks.rnn import RNNSettings
from kanzoo.tasks.vision import ClassifierSettings
from kanzoo.tools.example_inputs import create_example_input
from kanzoo.tools.hooks import call_model

MODEL_FACTORIES = {
    "gpt": lambda: kanzoo.KANGPTForCausalLM(GPTSettings("gated", "chebyshev", layers=1, width=8).create_config(9, 0)),
    "convnet": lambda: ClassifierSettings(widths=[2], basis_options={"grid_size": 1}).build_model(8, 1, ["a", "b"]),
    "forecaster": lambda: RNNSettings(basis="chebyshev", kan="input", width=3, window=8, horizon=2).build_model(),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", MODEL_FACTORIES)
def test_export_matches_model_in_onnx_runtime(name, tmp_path, capsys):
    onnxruntime = pytest.importorskip("onnxruntime")
    onnx_path = tmp_path / "model.onnx"
    model = perturb_parameters(MODEL_FACTORIES[name]())
    model.save_pretrained(tmp_path)
    assert "relative error" in capture_output(capsys, "export", tmp_path, "--out", onnx_path)
    assert b"site-packages" not in onnx_path.read_bytes()
    assert str(ROOT).encode() not in onnx_path.read_bytes()
    x = create_example_input(model, batch_size=5, token_count=40)
    (actual,) = onnxruntime.InferenceSession(onnx_path).run(None, {model.main_input_name: x.numpy()})
    assert compute_relative_error(torch.from_numpy(actual), call_model(model, x)) < 1e-4
    assert "new file" in capture_error(["export", tmp_path, "--out", onnx_path])


@pytest.mark.parametrize(("python_version", "suggests_older_python"), [((3, 14), False), ((3, 15), True)])
def test_export_names_missing_package(tmp_path, monkeypatch, python_version, suggests_older_python):
    kanzoo.KAN([2, 1]).save_pretrained(tmp_path)
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    monkeypatch.setattr("kanzoo.tools.onnx.sys", types.SimpleNamespace(version_info=python_version))
    message = capture_error(["export", tmp_path, "--out", tmp_path / "model.onnx"])
    assert "package onnxruntime" in message and "'.[onnx]'" in message
    assert ("Python 3.14" in message) == suggests_older_python
