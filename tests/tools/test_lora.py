import copy
import sys

import pytest
import torch
from helpers import perturb_parameters, start_process
from torch import nn

import kanzoo
from kanzoo.tools.example_inputs import create_example_input

GPT_SIZES = {"vocab_size": 20, "hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
MODELS = {
    "llama": lambda: kanzoo.KANGPTForCausalLM(kanzoo.KANGPTConfig(**GPT_SIZES)),
    "gpt2": lambda: kanzoo.KANGPTForCausalLM(kanzoo.KANGPTConfig(backbone="gpt2", ffn="single", **GPT_SIZES)),
    "rnn": lambda: kanzoo.KANRNNForCausalLM(kanzoo.KANRNNConfig(vocab_size=20, hidden_size=4, embedding_size=4)),
    "forecaster": lambda: kanzoo.KANRNNForForecasting(kanzoo.KANRNNConfig(hidden_size=4, cell="tkan", window=8)),
    "convnet": lambda: kanzoo.KANConvNetForImageClassification(kanzoo.KANConvNetConfig(image_size=8)),
    "vit": lambda: kanzoo.KANViTForImageClassification(
        kanzoo.KANViTConfig(image_size=32, hidden_size=8, num_hidden_layers=1, num_attention_heads=2, ffn="dense")
    ),
}


@pytest.fixture
def peft():
    return pytest.importorskip("peft")


@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
@pytest.mark.parametrize("name", MODELS)
def test_default_lora_trains_saves_reloads_and_merges(peft, tmp_path, name):
    base = perturb_parameters(MODELS[name](), 0.05).eval()
    x = create_example_input(base, batch_size=2)
    model = peft.get_peft_model(copy.deepcopy(base), peft.LoraConfig(r=2))
    initial_output = model(x)[0]
    torch.testing.assert_close(initial_output, base(x)[0])
    initial_output.square().mean().backward()
    kan_names = [
        name for name, module in base.named_modules() if isinstance(module, kanzoo.KANLinear | kanzoo.KANConv2d)
    ]
    layers = [model.get_base_model().get_submodule(name) for name in kan_names]
    assert layers and all(layer.lora_B.default.weight.grad.any() and layer.weight.grad is None for layer in layers)
    torch.optim.Adam(model.parameters(), lr=0.02).step()
    expected = model(x)[0]
    assert not torch.allclose(expected, initial_output, atol=1e-3)

    model.save_pretrained(tmp_path / "adapter")
    reloaded = peft.PeftModel.from_pretrained(base, tmp_path / "adapter")
    torch.testing.assert_close(reloaded(x)[0], expected)
    with reloaded.disable_adapter():
        torch.testing.assert_close(reloaded(x)[0], initial_output)
    reloaded.merge_and_unload().save_pretrained(tmp_path / "merged")
    torch.testing.assert_close(kanzoo.from_pretrained(tmp_path / "merged")(x)[0], expected, atol=1e-4, rtol=1e-4)


def test_all_linear_adds_a_scaled_low_rank_update_to_unpruned_edges(peft):
    base = nn.Sequential(kanzoo.KANLinear(3, 4), nn.Linear(4, 2))
    base[0].mask = torch.arange(12).view(4, 3) > 1
    config = peft.LoraConfig(target_modules="all-linear", r=2, lora_alpha=6, init_lora_weights=False)
    model = peft.get_peft_model(copy.deepcopy(base), config)
    for layer, adapted in zip(base, model.get_base_model(), strict=True):
        layer.weight.data += 3 * adapted.lora_B.default.weight @ adapted.lora_A.default.weight
    x = torch.randn(5, 3)
    torch.testing.assert_close(model(x), base(x))
    with pytest.raises(ValueError, match="use_dora"):
        peft.get_peft_model(base, peft.LoraConfig(target_modules="all-linear", use_dora=True))


def check_peft_is_extended_on_import():
    assert "peft" not in sys.modules
    import peft

    model = peft.get_peft_model(nn.Sequential(kanzoo.KANLinear(3, 4)), peft.LoraConfig(target_modules="all-linear"))
    assert model.get_nb_trainable_parameters()[0] > 0


def test_peft_is_imported_only_by_the_user(peft):
    process = start_process(check_peft_is_extended_on_import)
    process.join(timeout=120)
    assert process.exitcode == 0
