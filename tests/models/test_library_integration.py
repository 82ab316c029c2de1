"""The models work with `transformers.Trainer` and lm-eval."""

import json

import pytest
import torch
import torch.nn.functional as F
import transformers
from helpers import compute_relative_error, run_training
from test_saved_formats import FORMATS

import kanzoo
from kanzoo.tools.example_inputs import create_example_input
from kanzoo.tools.hooks import call_model


@pytest.mark.parametrize("name", ["llama", "gpt2", "rnn", "vit", "convnet"])
def test_transformers_trainer_lowers_loss_and_saves_checkpoint(name, tmp_path):
    model = kanzoo.from_pretrained(FORMATS / "1" / "models" / name)
    x = create_example_input(model, batch_size=4, token_count=6)
    labels = x if model.can_generate() else torch.tensor([0, 1, 1, 0])
    examples = [{model.main_input_name: row, "labels": label} for row, label in zip(x, labels, strict=True)]
    arguments = transformers.TrainingArguments(tmp_path, max_steps=8, learning_rate=0.01, logging_steps=1, use_cpu=True)
    trainer = transformers.Trainer(model, arguments, train_dataset=examples, eval_dataset=examples)
    trainer.train()
    losses = [row["loss"] for row in trainer.state.log_history if "loss" in row]
    assert losses[-1] < losses[0]
    assert trainer.evaluate()["eval_loss"] > 0
    reloaded = kanzoo.from_pretrained(tmp_path / "checkpoint-8")
    assert compute_relative_error(call_model(reloaded, x), call_model(model, x)) < 1e-5


@pytest.mark.slow
def test_lm_eval_scores_local_task(story_file, tmp_path):
    lm_eval = pytest.importorskip("lm_eval")
    from lm_eval.models.huggingface import HFLM
    from lm_eval.tasks import TaskManager

    run_training(story_file, tmp_path / "run", train__steps=60)
    choices = [" the moon", " qzx vjk"]
    (tmp_path / "task.jsonl").write_text(json.dumps({"text": "A dog", "choices": choices, "answer": 0}))
    task = {
        "task": "local",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": str(tmp_path / "task.jsonl"), "cache_dir": str(tmp_path)},
        "test_split": "train",
        "output_type": "multiple_choice",
        "doc_to_text": "text",
        "doc_to_choice": "choices",
        "doc_to_target": "answer",
        "target_delimiter": "",
    }
    manager = TaskManager(include_defaults=False)
    result = lm_eval.simple_evaluate(
        HFLM(str(tmp_path / "run" / "model"), device="cpu"), tasks=[task], task_manager=manager
    )
    ids = torch.tensor(list(b"A dog the moon"))
    logits = kanzoo.from_pretrained(tmp_path / "run")(ids[None]).logits
    log_likelihood = -F.cross_entropy(logits[0, 4:-1], ids[5:], reduction="sum").item()
    assert result["results"]["local"]["acc,none"] == 1
    assert result["samples"]["local"][0]["filtered_resps"][0][0] == pytest.approx(log_likelihood, rel=1e-4)
