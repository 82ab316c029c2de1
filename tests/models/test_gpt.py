import json
import pickle
import subprocess
import sys

import numpy as np
import pytest
import torch
from helpers import perturb_parameters
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, GPT2Config, GPT2LMHeadModel, LlamaConfig, LlamaForCausalLM

import kanzoo
from kanzoo.layers.feedforward import FFN_KINDS

BACKBONES = ["llama", "gpt2"]
TINY_SIZES = {"vocab_size": 50, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
VARIANTS = [{"ffn": kind} for kind in FFN_KINDS] + [{"ffn": ["gated", "dense"]}, {"kan_attention": True}]


def create_tiny_gpt(**settings):
    config = kanzoo.KANGPTConfig(**(TINY_SIZES | {"max_position_embeddings": 12} | settings))
    return perturb_parameters(kanzoo.KANGPTForCausalLM(config), 0.2).eval()


@pytest.fixture(params=[{"backbone": backbone, **variant} for backbone in BACKBONES for variant in VARIANTS], ids=str)
def model(request):
    return create_tiny_gpt(**request.param)


def test_gpt_is_causal_and_trains_every_parameter(model):
    ids = torch.randint(49, (2, 10))
    changed_ids = torch.cat([ids[:, :-1], ids[:, -1:] + 1], dim=1)
    output = model(ids, labels=ids)
    changed_logits = model(changed_ids).logits
    assert torch.equal(output.logits[:, :-1], changed_logits[:, :-1]) and not torch.equal(output.logits, changed_logits)
    expected = torch.nn.functional.cross_entropy(output.logits[:, :-1].flatten(0, 1), ids[:, 1:].flatten())
    torch.testing.assert_close(output.loss, expected)
    output.loss.backward()
    assert all(parameter.grad.abs().sum() > 0 for parameter in model.parameters())


def decode_greedily(model, prompt, token_count):
    """Predict each token from at most the last 12, which is the context length."""
    ids = list(prompt)
    for _ in range(token_count):
        ids.append(model(torch.tensor([ids[-12:]])).logits[0, -1].argmax().item())
    return ids[len(prompt) :]


@pytest.mark.parametrize("use_cache", [True, False])
def test_generate_with_padding_matches_greedy_decoding_beyond_context(model, use_cache):
    prompts = [[3, 4, 5, 6, 7], [8, 9]]
    ids = torch.tensor([prompts[0], [0, 0, 0, *prompts[1]]])
    generated = model.generate(
        ids, attention_mask=(ids > 0).long(), max_new_tokens=14, do_sample=False, use_cache=use_cache, pad_token_id=0
    )
    assert generated[:, 5:].tolist() == [decode_greedily(model, prompt, 14) for prompt in prompts]


@pytest.mark.parametrize("backbone", BACKBONES)
def test_generate_with_cache_processes_one_token_per_step(backbone):
    model = create_tiny_gpt(backbone=backbone)
    lengths = []
    model.model.blocks[0].mlp.register_forward_pre_hook(lambda _, inputs: lengths.append(inputs[0].shape[1]))
    model.generate(torch.tensor([[1, 2, 3]]), max_new_tokens=4, do_sample=False)
    assert lengths == [3, 1, 1, 1]


@pytest.mark.parametrize("backbone", BACKBONES)
def test_beam_search_is_independent_of_cache(backbone):
    model = create_tiny_gpt(backbone=backbone)
    ids = torch.tensor([[1, 2, 3]])
    cached = model.generate(ids, max_new_tokens=14, num_beams=3, use_cache=True)
    uncached = model.generate(ids, max_new_tokens=14, num_beams=3, use_cache=False)
    assert torch.equal(cached, uncached)


@pytest.mark.parametrize("backbone", BACKBONES)
def test_gpt_rejects_input_longer_than_context(backbone):
    model = create_tiny_gpt(backbone=backbone)
    ids = torch.ones(1, 13, dtype=torch.long)
    for call in (lambda: model(ids), lambda: model.generate(ids, max_new_tokens=2)):
        with pytest.raises(kanzoo.KanzooError, match=r"13 tokens.*context is 12"):
            call()


def test_swiglu_baseline_matches_llama():
    model = create_tiny_gpt(ffn="swiglu", ffn_width=40)
    reference = LlamaForCausalLM(LlamaConfig(**TINY_SIZES, intermediate_size=40, tie_word_embeddings=True))
    weights = {
        name.replace(".weight", "_proj.weight") if ".mlp." in name else name: tensor
        for name, tensor in model.state_dict().items()
    }
    reference.load_state_dict(weights)
    ids = torch.randint(50, (2, 10))
    torch.testing.assert_close(model(ids).logits, reference(ids).logits)


def test_gelu_baseline_matches_gpt2():
    model = create_tiny_gpt(backbone="gpt2", ffn="gelu", ffn_width=128)
    reference = GPT2LMHeadModel(
        GPT2Config(**TINY_SIZES, n_positions=12, activation_function="gelu", layer_norm_epsilon=1e-6)
    )
    weights = {}
    for name, tensor in model.state_dict().items():
        reference_name = name.replace("model.", "transformer.").replace(".up.", ".c_fc.").replace(".down.", ".c_proj.")
        weights[reference_name] = tensor.t() if ".mlp." in name else tensor
    reference.load_state_dict(weights)
    ids = torch.randint(50, (2, 10))
    torch.testing.assert_close(model(ids).logits, reference.eval()(ids).logits)


def test_default_config_has_size_of_gpt2_small():
    with torch.device("meta"):
        assert round(kanzoo.KANGPTForCausalLM(kanzoo.KANGPTConfig()).num_parameters() / 1e6) == 124


def test_kan_attention_replaces_every_linear_layer_except_head():
    for backbone in BACKBONES:
        modules = create_tiny_gpt(backbone=backbone, kan_attention=True).named_modules()
        assert [name for name, module in modules if type(module).__name__ in ("Linear", "Conv1D")] == ["lm_head"]


@pytest.mark.parametrize("backbone", BACKBONES)
def test_gpt_uses_kan_layer_initialization(backbone):
    config = kanzoo.KANGPTConfig(**TINY_SIZES, backbone=backbone, ffn=["dense", "shared"])
    dense, shared = (block.mlp for block in kanzoo.KANGPTForCausalLM(config).model.blocks)
    x = torch.randn(512, 32)
    assert 0.7 < dense.up(x).std(0).mean() < 1.3
    assert not dense(x).any() and not shared(x).any()
    assert (shared.between.coefficients[0] == 1).all()


RELOAD_SCRIPT = """
import pathlib, sys, torch, transformers, kanzoo
from safetensors.torch import load_file
for directory in pathlib.Path(sys.argv[1]).iterdir():
    case = load_file(directory / "case")
    for load in (kanzoo.from_pretrained, transformers.AutoModelForCausalLM.from_pretrained):
        model = load(directory)
        assert type(model) is kanzoo.KANGPTForCausalLM
        assert (model(case["ids"]).logits - case["logits"]).abs().max() < 1e-5, directory
    print(directory.name)
"""


@pytest.mark.slow
def test_from_pretrained_reproduces_logits_in_new_process(tmp_path):
    extra_variants = [{"basis": basis} for basis in kanzoo.list_bases()] + [
        {"basis": "wavkan"},
        {"basis": "rational", "ffn": ["shared", "gated"]},
        {"basis": "uneven_bspline", "ffn": ["shared", "gated"]},
        {"tie_word_embeddings": False},
        {"hidden_size": np.int64(32), "basis_options": {"grid_size": np.int64(9), "grid_range": [-1, 3]}},
    ]
    variants = [{"backbone": backbone, **variant} for backbone in BACKBONES for variant in VARIANTS + extra_variants]
    ids = torch.randint(50, (2, 10))
    for index, variant in enumerate(variants):
        model = create_tiny_gpt(**variant)
        model.save_pretrained(tmp_path / str(index))
        save_file({"ids": ids, "logits": model(ids).logits}, tmp_path / str(index) / "case")
    process = subprocess.run([sys.executable, "-c", RELOAD_SCRIPT, tmp_path], capture_output=True, text=True)
    assert len(process.stdout.split()) == len(variants), process.stderr[-2000:]


def test_tied_weights_survive_reload_and_pickle(model, tmp_path):
    model.save_pretrained(tmp_path)
    for restored in (AutoModelForCausalLM.from_pretrained(tmp_path), pickle.loads(pickle.dumps(model))):
        assert restored.lm_head.weight is restored.get_input_embeddings().weight


def edit_config(directory, **changes):
    path = directory / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def delete_tensor(directory):
    tensors = load_file(directory / "model.safetensors")
    del tensors["model.layers.1.mlp.up.weight"]
    save_file(tensors, directory / "model.safetensors")


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (delete_tensor, "lacks 1 tensor"),
        (lambda directory: edit_config(directory, num_hidden_layers=1), "unexpected tensor"),
        (lambda directory: edit_config(directory, ffn_width=8), "wrong shape"),
        (lambda directory: edit_config(directory, format_version=99), "format 99.*upgrade kanzoo"),
        (lambda directory: edit_config(directory, model_type="llama"), "'llama' model"),
        (lambda directory: edit_config(directory, rms_norm_eps="small"), "damaged"),
        (lambda directory: (directory / "model.safetensors").write_bytes(b"short"), "damaged"),
        (lambda directory: (directory / "model.safetensors").unlink(), "damaged"),
        (lambda directory: (directory / "config.json").write_text("{"), "damaged"),
        (lambda directory: (directory / "config.json").unlink(), "no config.json"),
    ],
)
def test_from_pretrained_rejects_damaged_model(tmp_path, damage, message):
    create_tiny_gpt().save_pretrained(tmp_path)
    damage(tmp_path)
    with pytest.raises(kanzoo.KanzooError, match=message):
        kanzoo.from_pretrained(tmp_path)


def test_save_pretrained_stores_resolved_defaults(tmp_path):
    create_tiny_gpt().save_pretrained(tmp_path)
    saved = json.loads((tmp_path / "config.json").read_text())
    assert saved["format_version"] == 1 and saved["ffn_width"] == {"dense": 16}
    assert saved["basis_options"] == {"base": "silu", "degree": 3, "grid_range": [-2.5, 2.5], "grid_size": 4}


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"hiden_size": 64}, "Did you mean 'hidden_size'"),
        ({"ffn": "dens"}, "Did you mean 'dense'"),
        ({"ffn": ["dense", "gelu", "gelu"]}, "3 entries for 2 blocks"),
        ({"backbone": "gpt-2"}, "Did you mean 'gpt2'"),
        ({"num_attention_heads": 5}, "width 32 is not divisible by 5 heads"),
        ({"num_attention_heads": 32}, "even head size"),
        ({"basis": "rational"}, "'rational' does not work here.*shared and gated"),
        ({"basis": "wavkan", "ffn": "gated"}, "'wavkan' does not work here"),
        ({"intermediate_size": 64}, "set ffn_width"),
        ({"basis": "rbf", "basis_options": {"degree": 2}}, "Unknown rbf option 'degree'"),
        ({"ffn": "shared", "groups": 3, "ffn_width": 8}, "groups=3 does not divide"),
    ],
)
def test_gpt_config_rejects_invalid_fields(settings, message):
    with pytest.raises(kanzoo.KanzooError, match=message):
        create_tiny_gpt(**settings)
