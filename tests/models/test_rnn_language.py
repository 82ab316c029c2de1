import json

import pytest
import torch
import transformers
from helpers import capture_output, format_flags, perturb_parameters

import kanzoo
from kanzoo.cli.main import main
from kanzoo.tasks.rnn import RNNSettings
from kanzoo.training.metrics import read_metrics

VARIANTS = [{"cell": cell} for cell in ("lstm", "gru", "rnn", "tkan")] + [{"kan": "none"}, {"kan": "input"}]


@pytest.fixture(params=VARIANTS, ids=str)
def model(request):
    config = kanzoo.KANRNNConfig(vocab_size=30, hidden_size=12, embedding_size=6, num_hidden_layers=2, **request.param)
    return perturb_parameters(kanzoo.KANRNNForCausalLM(config), 0.3).eval()


def decode_greedily(model, prompt, token_count):
    ids = list(prompt)
    for _ in range(token_count):
        ids.append(model(torch.tensor([ids])).logits[0, -1].argmax().item())
    return ids[len(prompt) :]


@pytest.mark.parametrize("use_cache", [True, False])
def test_generate_with_padding_matches_greedy_decoding(model, use_cache):
    prompts = [[3, 4, 5, 6], [8, 9]]
    lengths = []
    ids = torch.tensor([prompts[0], [0, 0, *prompts[1]]])
    hook = model.model.embed_tokens.register_forward_pre_hook(lambda _, inputs: lengths.append(inputs[0].shape[1]))
    generated = model.generate(
        ids, attention_mask=(ids > 0).long(), max_new_tokens=5, use_cache=use_cache, pad_token_id=0
    )
    hook.remove()
    assert generated[:, 4:].tolist() == [decode_greedily(model, prompt, 5) for prompt in prompts]
    assert lengths == ([4, 1, 1, 1, 1] if use_cache else [4, 5, 6, 7, 8])


def test_beam_search_is_independent_of_cache(model):
    ids = torch.tensor([[1, 2, 3]])
    cached = model.generate(ids, max_new_tokens=8, num_beams=3, use_cache=True)
    uncached = model.generate(ids, max_new_tokens=8, num_beams=3, use_cache=False)
    assert torch.equal(cached, uncached)


def test_rnn_continues_from_state_and_reloads(model, tmp_path):
    ids = torch.randint(30, (2, 9))
    full_output = model(ids, labels=ids)
    torch.testing.assert_close(model(ids[:, 4:], state=model(ids[:, :4]).state).logits, full_output.logits[:, 4:])
    expected = torch.nn.functional.cross_entropy(full_output.logits[:, :-1].flatten(0, 1), ids[:, 1:].flatten())
    torch.testing.assert_close(full_output.loss, expected)
    model.save_pretrained(tmp_path)
    for load in (kanzoo.from_pretrained, transformers.AutoModelForCausalLM.from_pretrained):
        torch.testing.assert_close(load(tmp_path)(ids).logits, full_output.logits)


@pytest.mark.parametrize("cell", ["lstm", "gru", "rnn", "tkan"])
@pytest.mark.parametrize("task", ["language", "forecast"])
def test_mlp_baseline_uses_torch_layer_and_matches_parameter_count(task, cell):
    with torch.device("meta"):
        model = RNNSettings(task, cell, width=64).build_model()
        baseline = RNNSettings(task, cell, width=64, twin=True).build_model()
    assert baseline.num_parameters() == pytest.approx(model.num_parameters(), rel=0.02)
    assert any(isinstance(module, torch.nn.RNNBase) for module in baseline.modules())


@pytest.mark.parametrize("is_baseline", [False, True])
def test_rnn_commands_train_evaluate_and_generate(story_file, tmp_path, capsys, is_baseline):
    settings = {
        "model.width": 16,
        "model.context": 16,
        "model.twin": is_baseline,
        "train.steps": 60,
        "train.learning_rate": 0.03,
    }
    main(["train", "rnn", "--config=shakespeare", *format_flags({"data.path": story_file, "out": tmp_path} | settings)])
    assert list(read_metrics(tmp_path))[-1]["val_loss"] < 2.5  # the unigram entropy is 3.1
    metrics = json.loads(capture_output(capsys, "eval", tmp_path, "--data.path", story_file, "--format=json"))
    assert metrics["loss"] < 2.5
    prompt = "A prompt that is longer than the window"
    printed = capture_output(capsys, "generate", tmp_path, "--prompt", prompt, "--temperature=0", "--max_new_tokens=9")
    results = transformers.pipeline("text-generation", str(tmp_path / "model"))(
        prompt, do_sample=False, max_new_tokens=9
    )
    assert printed == results[0]["generated_text"] + "\n"


@pytest.mark.parametrize("task", ["language", "forecast"])
def test_rnn_fine_tuning_starts_from_pretrained_weights(task, story_file, tmp_path):
    command = ["train", "rnn", f"--model.task={task}", "--model.context=8"]
    if task == "language":
        command.append(f"--data.path={story_file}")
    pretrained_run, fine_tuned_run = tmp_path / "pretrained", tmp_path / "fine-tuned"
    main([*command, "--model.width=8", "--train.steps=20", f"--out={pretrained_run}"])
    main([*command, f"--model.pretrained={pretrained_run}", "--train.steps=1", f"--out={fine_tuned_run}"])
    pretrained_loss = list(read_metrics(pretrained_run))[-1]["val_loss"]
    fine_tuned_loss = list(read_metrics(fine_tuned_run))[-1]["val_loss"]
    assert fine_tuned_loss == pytest.approx(pretrained_loss, rel=0.02)
    assert fine_tuned_loss != pretrained_loss
