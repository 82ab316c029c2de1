"""`adapt_grid` and `extend_grid` on layers and models."""

import copy

import numpy as np
import pytest
import torch
from helpers import (
    DEVICES,
    compute_relative_error,
    perturb_parameters,
)
from hypothesis import given
from hypothesis import strategies as st

import kanzoo
from kanzoo import science
from kanzoo.tasks.gpt import GPTSettings
from kanzoo.tasks.rnn import RNNSettings

MODULE_FACTORIES = {
    "linear": (lambda **options: kanzoo.KANLinear(4, 3, **options), (4,)),
    "grouped conv": (lambda **options: kanzoo.KANConv2d(4, 6, (3, 2), padding=1, groups=2, **options), (4, 3, 3)),
    "activation": (lambda **options: kanzoo.KANActivation(4, groups=2, **options), (4,)),
    "stack": (lambda **options: kanzoo.KAN([4, (2, 1), 2], **options), (4,)),
    "gru": (lambda **options: kanzoo.KANGRU(4, 3, batch_first=True, **options), (3, 4)),
}


def compute_output(model, x):
    y = model(x)
    return (y if torch.is_tensor(y) else y[0]).detach()


def compute_output_change(before, after, x):
    """Return the RMS change of the output, relative to the RMS of the original output about its mean."""
    expected = compute_output(before, x)
    return ((compute_output(after, x) - expected).norm() / (expected - expected.mean(0)).norm()).item()


@pytest.mark.parametrize("module_kind", MODULE_FACTORIES)
@pytest.mark.parametrize("size", [5, 8, 31])
def test_extend_grid_preserves_spline_everywhere(module_kind, size):
    create_module, shape = MODULE_FACTORIES[module_kind]
    model = perturb_parameters(
        create_module(dtype=torch.float64) if module_kind != "stack" else create_module().double(), 0.3
    )
    before = copy.deepcopy(model)
    assert science.extend_grid(model, torch.randn(200, *shape), grid_size=size) < 1e-6
    assert compute_output_change(before, model, 3 * torch.randn(500, *shape, dtype=torch.float64)) < 1e-6
    assert {layer.basis.grid_size for layer in model.modules() if hasattr(layer, "knots")} == {size}


@pytest.mark.parametrize("basis", kanzoo.list_bases())
def test_extend_grid_supports_every_basis(basis):
    layer = perturb_parameters(kanzoo.KANLinear(3, 2, basis=basis, dtype=torch.float64))
    before, options = copy.deepcopy(layer), layer.get_options()
    name = next(name for name in ("grid_size", "degree", "levels") if name in options)
    science.extend_grid(layer, torch.randn(1000, 3), **{name: 2 * options[name]})
    assert layer.weight.numel() > before.weight.numel()
    # Narrower Gaussians do not span wider ones exactly.
    assert compute_output_change(before, layer, torch.randn(1000, 3, dtype=torch.float64)) < (
        0.05 if basis == "rbf" else 1e-6
    )


def test_extend_grid_to_higher_degree_approximates_spline():
    layer = kanzoo.KANLinear(3, 2, grid_size=8)
    before = copy.deepcopy(layer)
    science.extend_grid(layer, torch.randn(1000, 3), degree=5, grid_size=16)
    assert layer.basis.degree == 5 and compute_output_change(before, layer, torch.randn(1000, 3)) < 0.005


@pytest.mark.parametrize("module_kind", MODULE_FACTORIES)
def test_adapt_grid_preserves_output_on_unseen_inputs(module_kind):
    create_module, shape = MODULE_FACTORIES[module_kind]
    model = perturb_parameters(create_module(grid_size=8))
    before = copy.deepcopy(model)
    science.adapt_grid(model, 0.3 * torch.randn(500, *shape) + 0.5)
    assert compute_output_change(before, model, 0.3 * torch.randn(500, *shape) + 0.5) < 0.015


def test_adapt_grid_moves_knots_to_data_range():
    layer, x = kanzoo.KANLinear(2, 1), torch.rand(1000, 2) * torch.tensor([0.1, 5]) + torch.tensor([0, 50])
    assert layer.off_grid_share(x) == 0.5
    science.adapt_grid(layer, x)
    assert layer.off_grid_share(x) == 0 and (layer.knots[:, 7] - layer.knots[:, 3] < torch.tensor([0.12, 6])).all()


@pytest.mark.gpu
@pytest.mark.parametrize("device", DEVICES)
@given(st.sampled_from([[0.7] * 50, [0.0, 1.0] * 25, [0.3], [-1.0, 0.2, 0.21], [1e4] * 3]), st.booleans())
def test_refit_preserves_functions_with_few_distinct_samples(device, values, extend):
    torch.manual_seed(0)
    layer, x = kanzoo.KANLinear(1, 2), torch.tensor(values)[:, None]
    before, device_layer = copy.deepcopy(layer), copy.deepcopy(layer).to(device)
    for target in (layer, device_layer):
        if extend:
            science.extend_grid(target, x, grid_size=9)
        else:
            science.adapt_grid(target, x)
    assert layer.knots.diff().min() > 0.01 and compute_output_change(before, layer, torch.randn(300, 1)) < 0.05
    assert compute_relative_error(device_layer.weight.cpu(), layer.weight) < 1e-4


@pytest.mark.parametrize("refit", [science.adapt_grid, lambda model, x: science.extend_grid(model, x, grid_size=9)])
def test_refit_rejects_nan_without_modifying_model(refit):
    model, x = kanzoo.KAN([2, 2, 1]), torch.randn(20_000, 2)
    x[12_345, 1] = torch.nan
    before = copy.deepcopy(model)
    with pytest.raises(kanzoo.KanzooError, match="NaN"):
        refit(model, x)
    torch.testing.assert_close(model.state_dict(), before.state_dict())
    assert model.config.layers == before.config.layers


def test_refit_rejects_unsupported_changes():
    x = torch.randn(9, 2)
    with pytest.raises(kanzoo.KanzooError, match="has no grid"):
        science.adapt_grid(kanzoo.KANLinear(2, 1, basis="chebyshev"), x)
    with pytest.raises(kanzoo.KanzooError, match="shrink"):
        science.extend_grid(kanzoo.KANLinear(2, 1), x, grid_size=3)
    with pytest.raises(kanzoo.KanzooError, match="no KAN layer"):
        science.adapt_grid(torch.nn.Linear(2, 1), x)


MODELS = {
    "stack": lambda: (kanzoo.KAN([3, 2, 1]), torch.randn(50, 3)),
    "gpt": lambda: (
        kanzoo.KANGPTForCausalLM(GPTSettings(ffn=["gated", "dense", "shared"], layers=3, width=16).create_config()),
        torch.randint(257, (4, 16)),
    ),
    "rnn": lambda: (RNNSettings("language", width=4, embedding=4).build_model(vocab_size=9), torch.randint(9, (8, 16))),
    "convnet": lambda: (
        kanzoo.KANConvNetForImageClassification(kanzoo.KANConvNetConfig(widths=[4, 4], unit=["shared", "dense"])),
        torch.randn(4, 3, 8, 8),
    ),
}


@pytest.mark.parametrize("name", MODELS)
def test_refit_model_saves_and_reloads(name, tmp_path):
    model, x = MODELS[name]()
    before = copy.deepcopy(perturb_parameters(model).eval())
    science.extend_grid(model, x, grid_size=np.int64(7))
    science.adapt_grid(model, x)
    model.save_pretrained(tmp_path)
    assert compute_relative_error(compute_output(kanzoo.from_pretrained(tmp_path), x), compute_output(model, x)) < 1e-5
    assert compute_relative_error(compute_output(model, x), compute_output(before, x)) < 0.02


def test_refit_of_submodule_saves_only_if_config_can_describe_it(tmp_path):
    stack, x = MODELS["stack"]()
    gpt, _ = MODELS["gpt"]()
    science.extend_grid(stack.layers[0], x, grid_size=9)
    stack.save_pretrained(tmp_path / "stack")
    assert compute_relative_error(kanzoo.from_pretrained(tmp_path / "stack")(x), stack(x)) < 1e-5
    science.extend_grid(gpt.model.layers[0].mlp, torch.randn(9, 16), grid_size=9)
    with pytest.raises(kanzoo.KanzooError, match="differ in basis"):
        gpt.save_pretrained(tmp_path / "gpt")
