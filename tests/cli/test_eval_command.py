import json
import math

import pytest
import torch
import torch.nn.functional as F
import transformers
from helpers import (
    capture_error,
    capture_output,
    run_training,
)

import kanzoo


@pytest.mark.parametrize("batch_size", [1, 7])
def test_eval_covers_every_token_of_a_file(gpt_run, story, tmp_path, capsys, batch_size):
    text = story[:700]
    (tmp_path / "a.txt").write_text(text, encoding="utf-8")
    model = kanzoo.from_pretrained(gpt_run)
    tokenizer = transformers.AutoTokenizer.from_pretrained(gpt_run / "model")
    ids = torch.tensor([tokenizer.bos_token_id, *tokenizer(text).input_ids])
    windows = zip(ids[:-1].split(16), ids[1:].split(16), strict=True)
    total_loss = sum(F.cross_entropy(model(x[None]).logits[0], y, reduction="sum").item() for x, y in windows)
    command = "eval", gpt_run, "--data.path", tmp_path / "a.txt", "--format=json", "--batch_size", batch_size
    loss = total_loss / (len(ids) - 1)
    expected = {
        "loss": loss,
        "perplexity": math.exp(loss),
        "bits_per_byte": total_loss / math.log(2) / len(text.encode()),
    }
    results = json.loads(capture_output(capsys, *command))
    assert results.pop("scored") == f"all of {tmp_path / 'a.txt'} ({len(ids) - 1} tokens)"
    assert results.pop("step") == 60
    assert results == pytest.approx(expected, rel=1e-5)


def test_eval_defaults_to_the_test_split_and_reproduces_the_validation_loss(story, tmp_path, capsys):
    for name, text in {"train": story[:5000], "validation": story[5000:6000], "test": "qqqq"}.items():
        (tmp_path / f"{name}.txt").write_text(text, encoding="utf-8")
    rows = run_training(tmp_path, tmp_path / ".run", train__precision="fp32")
    command = "eval", tmp_path / ".run" / "model", "--data.path", tmp_path, "--format", "json"
    validation_results = json.loads(capture_output(capsys, *command, "--split=validation"))
    assert validation_results["loss"] == pytest.approx(rows[-1]["val_loss"])
    split_results = json.loads(capture_output(capsys, *command))
    file_results = json.loads(capture_output(capsys, *command, "--data.path", tmp_path / "test.txt"))
    assert split_results == file_results | {"scored": f"the test split of {tmp_path} (4 tokens)"}


def test_eval_rejects_missing_data_and_an_unavailable_split(gpt_run, story_file):
    assert "data.path" in capture_error(["eval", gpt_run])
    assert "leave out --split" in capture_error(["eval", gpt_run, "--data.path", story_file, "--split=test"])
