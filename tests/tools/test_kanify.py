import json

import pytest
import torch
import transformers as hf
from helpers import capture_error, capture_output, perturb_parameters, write_images
from PIL import Image
from safetensors.torch import load_file

import kanzoo
from kanzoo.cli.main import main
from kanzoo.data.text.tokenizers import create_byte_tokenizer, load_tokenizer
from kanzoo.tools.example_inputs import create_example_input
from kanzoo.training.metrics import read_metrics

SIZES = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 24}
TEXT_FIELDS = {"vocab_size": 257, "bos_token_id": 256, "eos_token_id": 256, "max_position_embeddings": 64}
GROUPED_QUERY_FIELDS = SIZES | TEXT_FIELDS | {"num_key_value_heads": 2}
SOURCE_FACTORIES = {
    "gpt2": lambda: hf.GPT2LMHeadModel(hf.GPT2Config(n_embd=16, n_layer=2, n_head=4, **TEXT_FIELDS)),
    "llama": lambda: hf.LlamaForCausalLM(
        hf.LlamaConfig(**GROUPED_QUERY_FIELDS, rope_theta=50.0, tie_word_embeddings=True)
    ),
    "mistral": lambda: hf.MistralForCausalLM(
        hf.MistralConfig(**GROUPED_QUERY_FIELDS, sliding_window=32, hidden_act="gelu")
    ),
    "qwen2": lambda: hf.Qwen2ForCausalLM(hf.Qwen2Config(**GROUPED_QUERY_FIELDS)),
    "vit": lambda: hf.ViTForImageClassification(hf.ViTConfig(**SIZES, image_size=8, patch_size=4, num_labels=3)),
}


def save_source_model(name, directory):
    model = perturb_parameters(SOURCE_FACTORIES[name](), 0.2).eval()
    model.save_pretrained(directory)
    preprocessor = hf.ViTImageProcessor(size=8) if name == "vit" else create_byte_tokenizer().to_transformers()
    preprocessor.save_pretrained(directory)
    return model


@pytest.mark.parametrize("basis", ["bspline", "chebyshev"])
@pytest.mark.parametrize("name", SOURCE_FACTORIES)
def test_kanify_preserves_outputs_and_reloads(name, basis, tmp_path):
    original = perturb_parameters(SOURCE_FACTORIES[name](), 0.3).eval()
    model = kanzoo.kanify(original, basis=basis)
    model.save_pretrained(tmp_path)
    x = create_example_input(model, 2)
    for converted in (model, kanzoo.from_pretrained(tmp_path)):
        assert (converted(x).logits - original(x).logits).abs().max() < 1e-5
    assert sum(isinstance(module, kanzoo.KANActivation) for module in model.modules()) == 2


@pytest.mark.parametrize("name", ["gpt2", "llama"])
def test_only_functions_lowers_loss_and_changes_only_coefficients(name, story_file, tmp_path, capsys):
    save_source_model(name, tmp_path / "source")
    main(["convert", str(tmp_path / "source"), f"--out={tmp_path / 'kan'}"])
    command = [
        "train",
        "gpt",
        f"--data.path={story_file}",
        f"--model.pretrained={tmp_path / 'kan'}",
        "--model.context=16",
    ]
    main([*command, "--train.only_functions=true", "--train.steps=20", f"--out={tmp_path / 'run'}"])
    eval_flags = "--data.path", story_file, "--format=json", "--context=16"
    loss_before, loss_after = (
        json.loads(capture_output(capsys, "eval", tmp_path / directory, *eval_flags))["loss"]
        for directory in ("kan", "run")
    )
    weights_before, weights_after = (
        load_file(tmp_path / directory / "model.safetensors") for directory in ("kan", "run/model")
    )
    assert loss_after < loss_before - 0.01
    changed_keys = {key for key in weights_before if not torch.equal(weights_before[key], weights_after[key])}
    assert changed_keys == {key for key in weights_before if "coefficients" in key}
    assert "cannot be set together" in capture_error([*command, "--model.layers=3"])
    assert "context is 64" in capture_error([*command, "--model.context=65"])


def test_fine_tuning_preserves_pretrained_tokenizer(tmp_path):
    backend = create_byte_tokenizer().backend
    backend.add_special_tokens(["<|im_start|>", "<|im_end|>"])
    special_tokens = {"bos_token": "<|im_start|>", "eos_token": "<|im_end|>"}
    chat_template = "{% for m in messages %}<|im_start|>{{ m.content }}<|im_end|>{% endfor %}"
    hf.PreTrainedTokenizerFast(
        tokenizer_object=backend, chat_template=chat_template, model_max_length=48, **special_tokens
    ).save_pretrained(tmp_path / "source")
    source_model = hf.LlamaForCausalLM(
        hf.LlamaConfig(**GROUPED_QUERY_FIELDS | {"vocab_size": 259, "eos_token_id": 258})
    )
    source_model.generation_config = hf.GenerationConfig(eos_token_id=[258, 256], pad_token_id=7, suppress_tokens=[5])
    source_model.save_pretrained(tmp_path / "source")
    (tmp_path / "chat.txt").write_text("<|im_start|>Hello, how are you?<|im_end|>" * 20)
    main(["convert", str(tmp_path / "source"), f"--out={tmp_path / 'kan'}"])
    flags = f"--model.pretrained={tmp_path / 'kan'}", "--model.context=16", "--train.steps=1"
    main(["train", "gpt", f"--data.path={tmp_path / 'chat.txt'}", f"--out={tmp_path / 'run'}", *flags])

    for name in ("tokenizer.json", "tokenizer_config.json", "chat_template.jinja", "generation_config.json"):
        assert (tmp_path / "run" / "model" / name).read_text() == (tmp_path / "kan" / name).read_text()
    generation_config = hf.GenerationConfig.from_pretrained(tmp_path / "run" / "model")
    assert (generation_config.eos_token_id, generation_config.suppress_tokens) == ([258, 256], [5])
    tokenizer, legacy = (load_tokenizer(str(tmp_path / "run" / "model"), is_legacy) for is_legacy in (False, True))
    assert tokenizer.encode(["<|im_start|>a<|im_end|>"])[0].tolist() == [257, 97, 258] and tokenizer.end_of_text == 258
    assert legacy.encode(["<|im_end|>"])[0].tolist() == list(b"<|im_end|>") and legacy.end_of_text == 256
    assert legacy.fingerprint != tokenizer.fingerprint


def test_converted_vit_preserves_preprocessing_and_fine_tunes_on_new_classes(tmp_path):
    save_source_model("vit", tmp_path / "source")
    write_images(tmp_path / "photos", ["red", "green"], 10)
    main(["convert", str(tmp_path / "source"), f"--out={tmp_path / 'kan'}"])
    image = Image.open(tmp_path / "photos" / "red" / "0.png")
    expected, actual = (
        hf.AutoImageProcessor.from_pretrained(tmp_path / directory)(image, return_tensors="pt")
        for directory in ("source", "kan")
    )
    torch.testing.assert_close(actual["pixel_values"], expected["pixel_values"], atol=0.02, rtol=0)
    flags = f"--model.pretrained={tmp_path / 'kan'}", "--train.steps=30", "--train.learning_rate=0.02"
    main(["train", "vision", f"--data.path={tmp_path / 'photos'}", f"--out={tmp_path / 'run'}", *flags])
    assert list(read_metrics(tmp_path / "run"))[-1]["val_accuracy"] == 1
    assert kanzoo.from_pretrained(tmp_path / "run").config.id2label == {0: "green", 1: "red"}


def test_convert_rejects_unknown_and_damaged_models(tmp_path):
    hf.BertConfig(architectures=["CustomModel"]).save_pretrained(tmp_path / "bert")
    assert "not a class of transformers" in capture_error(["convert", tmp_path / "bert", "--out", tmp_path / "out"])
    model = save_source_model("llama", tmp_path / "source")
    model.save_pretrained(tmp_path / "source", state_dict=dict(list(model.state_dict().items())[:5]))
    assert "lacks" in capture_error(["convert", tmp_path / "source", "--out", tmp_path / "out"])
    assert "not be overwritten" in capture_error(["convert", tmp_path / "source", "--out", tmp_path / "bert"])
    assert not (tmp_path / "out").exists()
