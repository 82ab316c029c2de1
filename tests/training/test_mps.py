"""Apple's MPS device has no float64. These tests simulate that restriction on the CPU."""

import pytest
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map

import kanzoo
from kanzoo import science
from kanzoo.cli.main import main
from kanzoo.tools.distillation import distil
from kanzoo.training.metrics import read_metrics

CPU, MPS = torch.device("cpu"), torch.device("mps")


class SimulatedMPS(TorchFunctionMode):
    """Computes on the CPU, tracks which storages would be on MPS, and rejects float64 results there."""

    def __init__(self):
        super().__init__()
        self.storages = {}

    def is_on_mps(self, value):
        return isinstance(value, Tensor) and id(value.untyped_storage()) in self.storages

    def __torch_function__(self, function, types, args=(), kwargs=None):
        name, inputs = function.__name__, tree_leaves((args, kwargs or {}))
        if function == Tensor.device.__get__:
            return MPS if self.is_on_mps(args[0]) else CPU
        if name in ("_parse_to", "device"):
            return function(*args, **kwargs or {})
        devices = [value for value in inputs if isinstance(value, torch.device)]
        if name == "cpu" or "cpu" in [value for value in inputs if isinstance(value, str)]:
            devices = [CPU]
        sources = inputs[1:2] if name == "to" and isinstance(inputs[1], Tensor) else inputs
        returns_mps = devices[0] == MPS if devices else any(map(self.is_on_mps, sources))
        args, kwargs = tree_map(lambda value: CPU if isinstance(value, torch.device) else value, (args, kwargs or {}))
        result = function(*args, **kwargs)
        if name in ("to", "cpu", "as_tensor") and self.is_on_mps(result) != returns_mps:
            result = result.clone()
        for tensor in tree_leaves(result) if returns_mps else ():
            if isinstance(tensor, Tensor):
                if tensor.dtype == torch.float64:
                    raise TypeError(f"{name} creates a float64 tensor on MPS.")
                self.storages[id(tensor.untyped_storage())] = tensor.untyped_storage()
        return result


@pytest.fixture
def simulated_mps():
    kanzoo.set_backend("eager")
    with SimulatedMPS():
        with pytest.raises(TypeError, match="float64 tensor on MPS"):
            torch.ones(1).to(MPS).double()
        yield


@pytest.mark.usefixtures("simulated_mps")
def test_grid_updates_keep_the_function_on_mps():
    layer, x = kanzoo.KANLinear(3, 2).to(MPS), torch.randn(200, 3).to(MPS)
    expected = layer(x)
    science.extend_grid(layer, x, grid_size=12)
    science.adapt_grid(layer, x)
    assert layer.weight.device == layer.knots.device == MPS
    torch.testing.assert_close(layer(x), expected, atol=0.05, rtol=0)


@pytest.mark.usefixtures("simulated_mps")
def test_convert_basis_returns_a_layer_on_mps():
    layer, error = kanzoo.convert_basis(kanzoo.KANLinear(3, 2).to(MPS), "bspline", grid_size=20)
    assert layer.weight.device == MPS and error < 0.05


@pytest.mark.usefixtures("simulated_mps")
def test_distil_runs_on_mps():
    config = kanzoo.KANGPTConfig(vocab_size=9, hidden_size=8, num_hidden_layers=1, num_attention_heads=2, ffn="gelu")
    model = kanzoo.KANGPTForCausalLM(config).to(MPS)
    assert distil(model, [torch.randint(9, (4, 16))], [0], steps=2)[0] < 2


def test_pde_job_uses_the_cpu_when_mps_is_the_default(tmp_path, monkeypatch, capsys):
    monkeypatch.delenv("ACCELERATE_USE_CPU", raising=False)
    monkeypatch.setattr("torch.backends.mps.is_available", lambda: True)
    monkeypatch.setattr("accelerate.PartialState.default_device", MPS)
    main(["train", "pde", f"--out={tmp_path}", "--train.steps=1", "--train.batch_size=16", "--model.widths=[2]"])
    assert "Training on 1 x cpu" in capsys.readouterr().out
    assert [row["step"] for row in read_metrics(tmp_path)] == [1]
