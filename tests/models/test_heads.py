"""transformers' auto classes and pipelines, the classification heads, hidden states and prompt lookup decoding."""

import pytest
import torch
import torch.nn.functional as F
import transformers
from helpers import perturb_parameters
from safetensors.torch import load_file, save_file
from transformers import AutoModel, AutoModelForSequenceClassification, AutoModelForTokenClassification

import kanzoo
from kanzoo.models.zoo import locate

IDS = torch.tensor([[3, 4, 5, 6, 7]])


def create_language_model(kind, **options):
    sizes = {"vocab_size": 12, "hidden_size": 16, "num_hidden_layers": 2, "max_position_embeddings": 12}
    if kind in ("llama", "gpt2"):
        config = kanzoo.KANGPTConfig(backbone=kind, ffn="gated", ffn_width=8, num_attention_heads=2, **sizes)
        return perturb_parameters(kanzoo.KANGPTForCausalLM(config)).eval()
    config = kanzoo.KANRNNConfig(cell=kind, embedding_size=8, **sizes, **options)
    return perturb_parameters(kanzoo.KANRNNForCausalLM(config)).eval()


@pytest.fixture(params=["llama", "gpt2", "lstm"])
def language_model(request, tmp_path):
    model = create_language_model(request.param)
    model.save_pretrained(tmp_path)
    return model


def test_auto_model_returns_the_features_of_a_language_model(language_model, tmp_path):
    model = AutoModel.from_pretrained(tmp_path)
    torch.testing.assert_close(language_model.lm_head(model(IDS).last_hidden_state), language_model(IDS).logits)
    model.save_pretrained(tmp_path / "resaved")
    torch.testing.assert_close(AutoModel.from_pretrained(tmp_path / "resaved").state_dict(), model.state_dict())
    assert type(AutoModel.from_config(model.config)) is type(model)


@pytest.mark.parametrize("name", ["convkan-fashion-mnist", "vit-fashion-mnist"])
def test_auto_model_returns_the_features_of_an_image_classifier(name):
    classifier = kanzoo.from_pretrained(name)
    config = classifier.config
    x = torch.randn(2, config.num_channels, config.image_size, config.image_size)
    output = AutoModel.from_pretrained(locate(name))(x, output_hidden_states=True)
    expected = classifier(x, output_hidden_states=True)
    features = output.last_hidden_state[:, 0] if "vit" in name else output.pooler_output
    torch.testing.assert_close(classifier.classifier(features), expected.logits)
    torch.testing.assert_close(output.hidden_states, expected.hidden_states)
    assert classifier(x).hidden_states is None
    if "convkan" in name:
        for index, stage in enumerate(classifier.stages):
            torch.testing.assert_close(stage(output.hidden_states[index]), output.hidden_states[index + 1])


def test_auto_model_returns_the_whole_forecaster():
    model = AutoModel.from_pretrained(locate("forecaster-etth1"))
    x = torch.randn(1, model.config.window, len(model.config.columns))
    output = model(x, output_hidden_states=True)
    torch.testing.assert_close(output.predictions, kanzoo.from_pretrained("forecaster-etth1")(x).predictions)
    assert len(output.hidden_states) == model.config.num_hidden_layers + 1


def test_sequence_classifier_reads_the_last_token_with_any_padding(language_model, tmp_path, caplog):
    model = AutoModelForSequenceClassification.from_pretrained(tmp_path, num_labels=3, pad_token_id=0)
    assert "initialized randomly" in caplog.text and 0.005 < model.score.weight.std() < 0.5
    expected = model.score(language_model.model(IDS).last_hidden_state[:, -1]).expand(2, 3)
    padded = torch.cat([F.pad(IDS, (2, 0)), F.pad(IDS, (0, 2))])
    labels = torch.tensor([2, 0])
    output = model(padded, attention_mask=padded > 0, labels=labels)
    torch.testing.assert_close(output.logits, expected)
    torch.testing.assert_close(model(padded).logits, expected)
    torch.testing.assert_close(output.loss, F.cross_entropy(expected, labels))
    output.loss.backward()
    assert all(parameter.grad is not None for parameter in model.parameters())


def test_token_classifier_reloads_and_rejects_a_missing_head(language_model, tmp_path):
    model = AutoModelForTokenClassification.from_pretrained(tmp_path, num_labels=3)
    expected = model.classifier(language_model.model(IDS).last_hidden_state)
    labels = torch.tensor([[0, 2, -100, 1, 1]])
    model.save_pretrained(tmp_path / "tagger")
    output = AutoModelForTokenClassification.from_pretrained(tmp_path / "tagger")(IDS, labels=labels)
    torch.testing.assert_close(output.logits, expected)
    torch.testing.assert_close(output.loss, F.cross_entropy(expected[0], labels[0]))
    path = tmp_path / "tagger" / "model.safetensors"
    save_file({name: tensor.clone() for name, tensor in load_file(path).items() if name != "classifier.bias"}, path)
    with pytest.raises(kanzoo.KanzooError, match="lacks 1 tensor"):
        AutoModelForTokenClassification.from_pretrained(tmp_path / "tagger")


@pytest.mark.parametrize("name", ["gpt-novels-gated", "lstm-shakespeare"])
def test_text_pipelines_give_the_same_result_in_a_batch(name):
    texts = ["It was a dark night", "No"]
    for task in ("text-classification", "token-classification"):
        pipeline = transformers.pipeline(task, locate(name), device="cpu")
        batched, separate = pipeline(texts, batch_size=2)[1], pipeline(texts)[1]
        if task == "token-classification":
            batched, separate = batched[-1], separate[-1]
        assert batched["score"] == pytest.approx(separate["score"], abs=1e-4)
    pipeline = transformers.pipeline("feature-extraction", locate(name), device="cpu")
    assert len(pipeline(texts[0])[0][0]) == pipeline.model.config.hidden_size


@pytest.mark.parametrize(("cell", "kan"), [("gru", "both"), ("tkan", "both"), ("lstm", "none"), ("rnn", "none")])
def test_recurrent_hidden_states_end_in_the_state_of_each_layer(cell, kan):
    model = create_language_model(cell, kan=kan)
    ids = torch.cat([F.pad(IDS, (2, 0)), F.pad(IDS, (0, 2), value=1)])
    inputs = {"attention_mask": ids > 0, "state": model(ids).state}
    expected = model(ids, **inputs)
    embeddings = model.get_input_embeddings()(ids)
    output = model(inputs_embeds=embeddings, output_hidden_states=True, **inputs)
    torch.testing.assert_close((output.logits, output.state), (expected.logits, expected.state))
    assert expected.hidden_states is None and torch.equal(output.hidden_states[0], embeddings)
    torch.testing.assert_close(torch.stack(output.hidden_states[1:])[:, :, -1], expected.state[0])
    output.logits.sum().backward()
    assert all(parameter.grad is not None for parameter in model.parameters())


@pytest.mark.parametrize("options", [{}, {"use_cache": False}, {"num_beams": 2}], ids=str)
def test_recurrent_model_generates_from_embeddings(options):
    model = create_language_model("lstm")
    options = options | {"max_new_tokens": 5, "do_sample": False, "return_dict_in_generate": True}
    embeddings = model.get_input_embeddings()(IDS)
    output = model.generate(inputs_embeds=embeddings, output_hidden_states=True, output_logits=True, **options)
    torch.testing.assert_close(output.logits, model.generate(IDS, output_logits=True, **options).logits)
    assert [len(step) for step in output.hidden_states] == [3] * 5


@pytest.mark.parametrize("backbone", ["llama", "gpt2"])
@pytest.mark.parametrize("prompt_length", [5, 11, 12])
def test_prompt_lookup_matches_greedy_decoding_beyond_context(backbone, prompt_length):
    model = create_language_model(backbone)
    ids = (torch.arange(prompt_length) % 3)[None]
    options = {"max_new_tokens": 12, "do_sample": False, "return_dict_in_generate": True, "output_logits": True}
    output = model.generate(ids, prompt_lookup_num_tokens=4, **options)
    expected = model.generate(ids, **options)
    assert output.sequences.tolist() == expected.sequences.tolist()
    torch.testing.assert_close(output.logits, expected.logits)
