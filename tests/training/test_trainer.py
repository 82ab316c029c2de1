import collections
import json
import math

import pytest
import torch
from helpers import build_train_command, capture_error, run_training
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import kanzoo
from kanzoo.training.metrics import read_metrics


def compute_unigram_entropy(text):
    counts = collections.Counter(text.encode()).values()
    return -sum(count * math.log(count / sum(counts)) for count in counts) / sum(counts)


def get_losses(rows):
    return torch.tensor([row["loss"] for row in rows] + [rows[-1]["val_loss"]], dtype=torch.float64)


@pytest.mark.parametrize(
    "settings",
    [{"model__basis": basis} for basis in kanzoo.list_bases()]
    + [{"model__basis": "wavkan"}, {"model__basis": "rational", "model__ffn": "shared"}]
    + [{"model__ffn": kind} for kind in ("shared", "gated", "single")]
    + [{"model__backbone": "gpt2", "model__kan_attention": True}, {"train__precision": "bf16"}]
    + [{"train__optimizer": "adamw", "train__learning_rate": 0.01}],
    ids=str,
)
def test_trainer_beats_the_unigram_entropy(story, story_file, tmp_path, settings):
    rows = run_training(story_file, tmp_path, train__steps=80, **settings)
    assert rows[-1]["val_loss"] < compute_unigram_entropy(story) - 0.5


def test_trainer_writes_metrics_tensorboard_events_and_loss_plot(story_file, tmp_path):
    rows = run_training(
        story_file, tmp_path, train__steps=9, train__log_every=2, train__eval_every=4, train__checkpoint_every=2
    )
    assert [(row["step"], row["world_size"]) for row in rows] == [(step, 1) for step in (2, 4, 6, 8, 9)]
    evaluated_rows = [row for row in rows if "val_loss" in row]
    assert [row["step"] for row in evaluated_rows] == [4, 8, 9]
    assert evaluated_rows[-1]["val_bits_per_byte"] == pytest.approx(evaluated_rows[-1]["val_loss"] / math.log(2))
    events = EventAccumulator(str(tmp_path / "tensorboard")).Reload().Scalars("loss")
    assert [event.value for event in events] == pytest.approx([row["loss"] for row in rows])
    assert (tmp_path / "loss.png").read_bytes().startswith(b"\x89PNG")
    assert sorted(path.name for path in (tmp_path / "checkpoints").iterdir()) == ["step-000000008", "step-000000009"]


def test_accumulation_with_unequal_micro_batches_matches_one_batch(story_file, tmp_path):
    settings = {"train__log_every": 1, "train__optimizer": "adamw", "train__steps": 10}
    expected = run_training(story_file, tmp_path / "single", **settings)
    actual = run_training(story_file, tmp_path / "accumulated", train__accumulation=3, **settings)
    assert (get_losses(expected) - get_losses(actual)).abs().max() < 1e-5
    assert actual[0]["grad_norm"] == pytest.approx(expected[0]["grad_norm"], rel=1e-5)


def test_trainer_stops_on_a_non_finite_loss_and_keeps_the_last_checkpoint(story_file, tmp_path):
    run_training(story_file, tmp_path)
    command = build_train_command(story_file, None, resume=tmp_path, train__steps=99, train__checkpoint_every=1)
    message = capture_error([*command, "--train.learning_rate=1e30"])
    latest_checkpoint = max((tmp_path / "checkpoints").iterdir())
    assert "not finite at step" in message and f"last good checkpoint is {latest_checkpoint}" in message
    assert kanzoo.from_pretrained(latest_checkpoint)(torch.arange(16)[None]).logits.isfinite().all()
    assert all(json.dumps(row, allow_nan=False) for row in read_metrics(tmp_path))
