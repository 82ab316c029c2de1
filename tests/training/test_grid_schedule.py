"""Grid changes during training, set by `--train.adapt` and `--train.extend`."""

import pytest
from helpers import (
    build_train_command,
    capture_error,
    have_equal_weights,
    run_on_two_processes,
    run_training,
)

import kanzoo
from kanzoo.cli.main import main
from kanzoo.files import remove_directory
from kanzoo.training.metrics import read_metrics

GRID_SCHEDULE = {"train__adapt": "[3]", "train__extend": "{2: 6, 5: 9}", "train__steps": 8, "train__log_every": 1}
GRID_SCHEDULE |= {"model__ffn": "[dense,gated]", "train__average": 0.9, "train__keep": 9, "train__checkpoint_every": 1}


@pytest.mark.slow
@pytest.mark.parametrize("checkpoint_count", [1, 2, 4])
def test_grid_schedule_resumes_exactly(story_file, tmp_path, checkpoint_count, monkeypatch):
    monkeypatch.setenv("ACCELERATE_USE_CPU", "true")
    for name in ("uninterrupted", "resumed"):
        run_training(story_file, tmp_path / name, **GRID_SCHEDULE)
    for checkpoint in sorted((tmp_path / "resumed" / "checkpoints").iterdir())[checkpoint_count:]:
        remove_directory(checkpoint)
    main(["train", "gpt", "--resume", str(tmp_path / "resumed")])
    assert have_equal_weights(tmp_path / "uninterrupted", tmp_path / "resumed")
    assert kanzoo.from_pretrained(tmp_path / "resumed").config.basis_options["grid_size"] == 9


@pytest.mark.slow
def test_grid_schedule_on_two_ranks_matches_single_process(story_file, tmp_path, monkeypatch):
    monkeypatch.setenv("ACCELERATE_USE_CPU", "true")
    settings = GRID_SCHEDULE | {"train__optimizer": "adamw", "train__steps": 16, "train__checkpoint_every": 0}
    run_on_two_processes(build_train_command(story_file, tmp_path / "distributed", **settings))
    expected = run_training(story_file, tmp_path / "single", **settings)
    actual = list(read_metrics(tmp_path / "distributed"))
    assert actual[0]["world_size"] == 2
    assert [row["loss"] for row in actual] == pytest.approx([row["loss"] for row in expected], abs=1e-4)
    assert actual[-1]["val_loss"] == pytest.approx(expected[-1]["val_loss"], abs=1e-4)


@pytest.mark.slow
def test_grid_schedule_applies_to_convnet(tmp_path):
    main(["train", "vision", f"--out={tmp_path}", "--train.steps=4", "--train.extend={2: 6}", "--train.adapt=[3]"])
    assert kanzoo.from_pretrained(tmp_path).config.basis_options["grid_size"] == 6


def test_grid_schedule_is_validated_before_first_step(story_file, tmp_path):
    assert "only raise" in capture_error(build_train_command(story_file, tmp_path, train__extend="{2: 9, 4: 6}"))
    assert "no grid" in capture_error(
        build_train_command(story_file, tmp_path, train__adapt="[2]", model__basis="chebyshev")
    )
    assert not (tmp_path / "metrics.jsonl").exists()
