import json
import pickle

import pytest
import torch
import transformers as hf
from helpers import perturb_parameters, start_process
from safetensors.torch import load_file, save_file
from torch import nn

import kanzoo
from kanzoo.tasks.vision import _replace_head
from kanzoo.tools.adapters import load_adapter, save_adapter

SIZES = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 4, "intermediate_size": 24}
DECODER_SIZES = SIZES | {"vocab_size": 50, "num_key_value_heads": 2, "head_dim": 4}
TEXT = {"input_ids": torch.arange(14).view(2, 7)}
IMAGES = torch.linspace(-3, 3, 2 * 3 * 32 * 32).sin().view(2, 3, 32, 32)
TRANSFORMERS_MODELS = {
    "bert": (lambda: hf.BertForMaskedLM(hf.BertConfig(**SIZES, vocab_size=50)), TEXT),
    "t5": (
        lambda: hf.T5ForConditionalGeneration(hf.T5Config(d_model=16, d_ff=24, num_layers=1, d_kv=2, vocab_size=50)),
        TEXT | {"decoder_input_ids": TEXT["input_ids"]},
    ),
    "qwen3": (lambda: hf.Qwen3ForCausalLM(hf.Qwen3Config(**DECODER_SIZES)), TEXT),
    "gemma3": (lambda: hf.Gemma3ForCausalLM(hf.Gemma3TextConfig(**DECODER_SIZES)), TEXT),
    "dinov2": (lambda: hf.Dinov2Model(hf.Dinov2Config(**SIZES, image_size=32, patch_size=8)), {"pixel_values": IMAGES}),
}


class SharedActivationNet(nn.Module):
    """Calls one in-place activation on two widths and axes, and depends on its side effect."""

    def __init__(self):
        super().__init__()
        self.conv, self.linear, self.relu = nn.Conv2d(3, 32, 1), nn.Linear(32, 6), nn.ReLU(inplace=True)

    def forward(self, x):
        features = self.conv(x)
        self.relu(features)
        return self.relu(self.linear(features.mean((2, 3))))


def list_functions(model):
    return [module for module in model.modules() if isinstance(module, kanzoo.KANActivation)]


def train_functions(model, compute_output):
    """Take one step on the functions alone, and return the new output."""
    initial_output = compute_output(model)
    initial_output.square().mean().backward()
    with torch.no_grad():
        for function in list_functions(model):
            assert function.coefficients.grad.any()
            function.coefficients -= 0.05 * function.coefficients.grad.sign()
        output = compute_output(model)
    assert not torch.allclose(output, initial_output)
    return output


def create_qwen3():
    return perturb_parameters(TRANSFORMERS_MODELS["qwen3"][0](), 0.2).eval()


def check_saved_models(directory):
    for name, (_, inputs) in TRANSFORMERS_MODELS.items():
        expected = load_file(directory / f"{name}.safetensors")["output"]
        torch.testing.assert_close(kanzoo.from_pretrained(directory / name)(**inputs)[0], expected)


def test_transformers_models_convert_train_and_reload_in_new_process(tmp_path):
    for name, (create_model, inputs) in TRANSFORMERS_MODELS.items():
        original = perturb_parameters(create_model(), 0.2).eval()
        model = kanzoo.kanify(original)
        torch.testing.assert_close(model(**inputs)[0], original(**inputs)[0], atol=1e-5, rtol=1e-5)
        assert isinstance(model, type(original)) and model.state_dict().keys() > original.state_dict().keys()
        assert not list_functions(original) and not hasattr(original.config, "kanify")
        output = train_functions(model, lambda model, inputs=inputs: model(**inputs)[0])
        model.save_pretrained(tmp_path / name)
        save_file({"output": output}, tmp_path / f"{name}.safetensors")
    process = start_process(check_saved_models, tmp_path)
    process.join(timeout=120)
    assert process.exitcode == 0


@pytest.mark.parametrize(
    ("name", "arguments", "channel_dim"),
    [
        ("test_resnet", {"zero_init_last": False}, 1),
        ("test_convnext", {"ls_init_value": 1.0}, -1),
        ("test_vit", {"img_size": 32}, -1),
    ],
)
def test_timm_model_converts_trains_and_reloads(name, arguments, channel_dim, tmp_path):
    original = pytest.importorskip("timm").create_model(name, num_classes=3, **arguments).eval()
    model = kanzoo.kanify(original, example_inputs=(IMAGES,))
    torch.testing.assert_close(model(IMAGES), original(IMAGES))
    assert {function.channel_dim for function in list_functions(model)} == {channel_dim}
    output = train_functions(model, lambda model: model(IMAGES))
    save_adapter(model, tmp_path)
    torch.testing.assert_close(load_adapter(original, tmp_path)(IMAGES), output)


def test_new_head_of_converted_timm_model_saves_its_class_names(tmp_path):
    pytest.importorskip("timm")
    config = hf.TimmWrapperConfig.from_dict({"architecture": "test_resnet", "label_names": [*"abc"], "num_classes": 3})
    _replace_head(kanzoo.kanify(hf.TimmWrapperForImageClassification(config)), ["cat", "dog"]).save_pretrained(tmp_path)
    assert kanzoo.from_pretrained(tmp_path).config.id2label == {0: "cat", 1: "dog"}


def test_kanify_keeps_activation_settings_and_final_sigmoid(tmp_path):
    leaky_relu = nn.LeakyReLU(0.2)
    layers = [nn.Linear(3, 4), leaky_relu, nn.Linear(4, 5), leaky_relu, nn.PReLU(5, -0.7), nn.Hardtanh(-0.1, 0.4, True)]
    original = nn.Sequential(*layers, nn.Linear(5, 1), nn.Sigmoid())
    x = 3 * torch.randn(20, 3)
    model = kanzoo.kanify(original, example_inputs=(x,))
    torch.testing.assert_close(model(x), original(x))
    assert (model[1].num_features, model[3].num_features, len(list_functions(model))) == (4, 5, 4)
    assert "4.weight" in model.state_dict() and type(model[-1]) is nn.Sigmoid
    output = train_functions(model, lambda model: model(x))
    save_adapter(model, tmp_path)
    torch.testing.assert_close(load_adapter(original, tmp_path)(x), output)


def test_kanify_handles_inplace_activation_with_several_widths():
    original = SharedActivationNet()
    model = kanzoo.kanify(original, example_inputs=(IMAGES,))
    assert [(function.num_features, function.channel_dim) for function in list_functions(model)] == [(32, 1), (6, -1)]
    torch.testing.assert_close(model(IMAGES[:, :, :9]), original(IMAGES[:, :, :9]))
    train_functions(model, lambda model: model(IMAGES))


@pytest.mark.parametrize("target_modules", [["3"], "[2-3]?3", [nn.Tanh]])
def test_target_modules_selects_activations(target_modules):
    original = nn.Sequential(nn.Linear(3, 4), nn.ReLU(), nn.Linear(4, 5), nn.Tanh())
    model = kanzoo.kanify(original, target_modules=target_modules, example_inputs=(torch.ones(2, 3),))
    assert list_functions(model) == [model[3]]


@pytest.mark.parametrize(
    ("activation", "arguments", "message"),
    [
        (nn.Dropout(), {}, "has no activation module"),
        (nn.ReLU(), {"example_inputs": None}, "Pass example_inputs"),
        (nn.ReLU(), {"example_inputs": (torch.ones(2, 7),)}, "failed .*shapes cannot be multiplied"),
        (nn.ReLU(), {"target_modules": ["act"]}, "'act' matches no module"),
        (nn.ReLU(), {"target_modules": ["0"]}, "0, a Linear, which is not an element-wise"),
    ],
)
def test_kanify_rejects_bad_input(activation, arguments, message):
    with pytest.raises(kanzoo.KanzooError, match=message):
        kanzoo.kanify(nn.Sequential(nn.Linear(3, 3), activation), **{"example_inputs": (torch.ones(2, 3),)} | arguments)


def test_loaders_never_drop_functions(tmp_path):
    model = perturb_parameters(kanzoo.kanify(create_qwen3()), 0.2)
    model.save_pretrained(tmp_path)
    for loaded in (hf.AutoModelForCausalLM.from_pretrained(tmp_path), pickle.loads(pickle.dumps(model))):
        torch.testing.assert_close(loaded(**TEXT).logits, model(**TEXT).logits)
    torch.testing.assert_close(hf.AutoModel.from_pretrained(tmp_path)(**TEXT)[0], model.model(**TEXT)[0])
    with pytest.raises(ValueError, match="has KAN functions"):
        hf.Qwen3ForCausalLM.from_pretrained(tmp_path)
    # Without kanzoo, the Auto classes reject a `model_type` that is not one of transformers' own.
    model_type = json.loads((tmp_path / "config.json").read_text())["model_type"]
    assert model_type not in hf.models.auto.configuration_auto.CONFIG_MAPPING_NAMES
    model.save_pretrained(tmp_path, state_dict=create_qwen3().state_dict())
    for auto_class in (hf.AutoModel, hf.AutoModelForCausalLM):
        with pytest.raises(kanzoo.KanzooError):
            auto_class.from_pretrained(tmp_path)


def test_adapter_stores_only_new_and_changed_tensors(tmp_path):
    base_model = create_qwen3()
    model = kanzoo.kanify(base_model)
    model.model.norm.weight.data += 1e-6
    save_adapter(model, tmp_path / "float32")
    save_adapter(kanzoo.kanify(base_model).bfloat16(), tmp_path / "bfloat16")
    function_name = "model.layers.0.mlp.act_fn.coefficients"
    assert load_file(tmp_path / "float32/kanzoo_adapter.safetensors").keys() == {function_name, "model.norm.weight"}
    assert load_file(tmp_path / "bfloat16/kanzoo_adapter.safetensors").keys() == {function_name}
    loaded = load_adapter(base_model, tmp_path / "float32")
    torch.testing.assert_close(loaded.state_dict(), model.state_dict(), atol=0, rtol=0)
    assert not list_functions(base_model)
    for other_model, problem in [(create_qwen3(), "different values in"), (nn.Linear(1, 1), "no module")]:
        with pytest.raises(kanzoo.KanzooError, match=f"another base model: .* has {problem} model"):
            load_adapter(other_model, tmp_path / "float32")
    base_model.save_pretrained(tmp_path / "whole")
    with pytest.raises(kanzoo.KanzooError, match="will not be overwritten"):
        save_adapter(model, tmp_path / "whole")


def test_from_pretrained_loads_adapter_base_by_hub_id(tmp_path):
    repository, revision = tmp_path / "cache/models--owner--base", "a" * 40
    create_qwen3().save_pretrained(repository / "snapshots" / revision)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(revision)
    base_model = hf.AutoModelForCausalLM.from_pretrained(
        "owner/base", cache_dir=tmp_path / "cache", local_files_only=True
    )
    model = kanzoo.kanify(base_model)
    output = train_functions(model, lambda model: model(**TEXT).logits)
    save_adapter(model, tmp_path / "adapter")
    for load in (kanzoo.from_pretrained, hf.AutoModelForCausalLM.from_pretrained):
        loaded = load(tmp_path / "adapter", cache_dir=tmp_path / "cache", local_files_only=True)
        torch.testing.assert_close(loaded(**TEXT).logits, output)
    with pytest.raises(kanzoo.KanzooError, match="needs the base model owner/base"):
        kanzoo.from_pretrained(tmp_path / "adapter", cache_dir=tmp_path / "empty", local_files_only=True)

    save_adapter(kanzoo.kanify(hf.AutoModel.from_pretrained(repository / "snapshots" / revision)), tmp_path / "local")
    assert not any(str(tmp_path) in path.read_text() for path in (tmp_path / "local").glob("*.json"))
    with pytest.raises(kanzoo.KanzooError, match="names no base model"):
        kanzoo.from_pretrained(tmp_path / "local")
