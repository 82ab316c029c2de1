"""Pruning of models other than a plain `KAN`, whose removed functions are masked."""

import copy

import pytest
import torch
import transformers
from helpers import perturb_parameters, run_training
from science_helpers import MODEL_FACTORIES
from torch import nn

import kanzoo
from kanzoo import science
from kanzoo.tools.adapters import load_adapter, save_adapter
from kanzoo.tools.hooks import find_function_layers

# Each entry is a factory and the shape of a batch.
MODULES = {
    "linear": (lambda: kanzoo.KANLinear(4, 4), (32, 4)),
    "wavkan": (lambda: kanzoo.WavKANLinear(4, 4), (32, 4)),
    "convolution": (lambda: kanzoo.KANConv1d(4, 6, 3, groups=2), (8, 4, 6)),
    "activation": (lambda: kanzoo.KANActivation(16, groups=8), (32, 16)),
    "rational": (lambda: kanzoo.KANActivation(8, basis="rational"), (32, 8)),
    "stack": (lambda: kanzoo.KAN([4, 4]), (32, 4)),
}


def find_zero_functions(model):
    """Return a flat boolean tensor that is true for each function that is zero at several points."""
    results = []
    for layer in find_function_layers(model).values():
        points = torch.linspace(-2, 2, 6)[:, None].expand(-1, layer.get_function_shape()[1])
        results.append((layer.evaluate_functions(points) == 0).all(0).flatten())
    return torch.cat(results)


@pytest.mark.parametrize("name", MODULES)
def test_prune_keeps_functions_at_zero_after_any_update_and_state_dict_reload(name):
    create_module, shape = MODULES[name]
    model, x = nn.Sequential(perturb_parameters(create_module())), torch.randn(shape)
    original_state, original_output = copy.deepcopy(model.state_dict()), model(x)
    assert 0 < science.prune(model, x, 0.6) <= 0.6
    is_zero, pruned_output = find_zero_functions(model), model(x)
    assert is_zero.any() and not is_zero.all()

    # Noise on the parameters that are zero is an update by an arbitrary optimizer.
    for parameter in model.parameters():
        parameter.detach().add_(torch.randn_like(parameter) * (parameter == 0))
    reloaded = nn.Sequential(create_module())
    reloaded.load_state_dict(model.state_dict())
    torch.testing.assert_close(reloaded(x), pruned_output)
    assert torch.equal(find_zero_functions(perturb_parameters(reloaded)), is_zero)

    model.load_state_dict(original_state)
    torch.testing.assert_close(model(x), original_output)


def test_pruned_convnet_reloads_with_its_masks(tmp_path):
    model, x = MODEL_FACTORIES["convnet"]()
    science.prune(perturb_parameters(model).eval(), x, 0.3)
    model.save_pretrained(tmp_path)
    reloaded = kanzoo.from_pretrained(tmp_path)
    torch.testing.assert_close(reloaded(x).logits, model(x).logits)
    is_zero = find_zero_functions(model)
    assert is_zero.any() and torch.equal(find_zero_functions(perturb_parameters(reloaded)), is_zero)


def test_pruned_kanified_model_reloads_whole_and_as_an_adapter(tmp_path):
    base_model = transformers.GPT2LMHeadModel(transformers.GPT2Config(n_layer=1, n_embd=12, vocab_size=20)).eval()
    model, ids = kanzoo.kanify(copy.deepcopy(base_model)), torch.randint(20, (4, 8))
    science.prune(model, ids, 0.02)
    is_zero = find_zero_functions(model)
    assert is_zero.any()
    model.save_pretrained(tmp_path / "model")
    save_adapter(model, tmp_path / "adapter")
    for reloaded in (kanzoo.from_pretrained(tmp_path / "model"), load_adapter(base_model, tmp_path / "adapter")):
        torch.testing.assert_close(reloaded(ids).logits, model(ids).logits)
        assert torch.equal(find_zero_functions(perturb_parameters(reloaded)), is_zero)


def test_pruned_gpt_stays_pruned_through_fine_tuning_and_resuming(story_file, tmp_path):
    run_training(story_file, tmp_path / "base", model__ffn="[dense,gated]", model__width=16, train__steps=2)
    model = kanzoo.from_pretrained(tmp_path / "base")
    science.prune(model, torch.randint(256, (4, 16)), 0.01)
    model.save_pretrained(tmp_path / "base" / "model")
    settings = {"model__pretrained": tmp_path / "base", "model__layers": None, "model__width": None}
    run_training(story_file, tmp_path / "tuned", train__steps=1, **settings)
    run_training(story_file, tmp_path / "tuned", train__steps=2, resume=tmp_path / "tuned", **settings)
    is_zero = find_zero_functions(model)
    assert is_zero.any() and torch.equal(find_zero_functions(kanzoo.from_pretrained(tmp_path / "tuned")), is_zero)
