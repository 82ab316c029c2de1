import math

import pytest
from helpers import (
    ROOT,
    build_train_command,
    capture_error,
    run_training,
)

from kanzoo.cli.train import read_settings


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--model.widht=64", "Did you mean 'model.width'"),
        ("--steps=5", "Did you mean 'train.steps'"),
        ("--model.basis=chebychev", "Did you mean 'chebyshev'"),
        ("--model.basis_options.gridsize=3", "Did you mean 'grid_size'"),
        ("--model.ffn=gate", "Did you mean 'gated'"),
        ("--model.heads=5", "not divisible by 5 heads"),
        ("--model.width=wide", "model.width"),
        ("--model.width=131072", "too large for memory"),
        ("--model.layers=1000000", "from 1 to 1024"),
        ("--train.batch_size=1000000000", "raise --train.accumulation"),
        ("--train.accumulation=9", "make it at least 9"),
        ("--train.steps=0", "train.steps must be"),
        ("--train.learning_rate=.nan", "train.learning_rate must be"),
        ("--train.optimizer=adam", "Did you mean 'adamw'"),
        ("--data.tokenizer=gtp2", "Did you mean 'gpt2'"),
        ("--config=shakespear", "Did you mean 'shakespeare'"),
    ],
)
def test_train_rejects_invalid_settings_before_reading_text(tmp_path, flag, message):
    assert message in capture_error([*build_train_command(tmp_path / "missing.txt", tmp_path / "run"), flag])
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("text", "message"),
    [(None, "No file or directory"), ("", "is empty"), ("x", "too short"), ("too few words", "too short")],
)
def test_train_creates_no_run_directory_for_an_invalid_corpus(tmp_path, text, message):
    if text is not None:
        (tmp_path / "a.txt").write_text(text)
    assert message in capture_error(build_train_command(tmp_path / "a.txt", tmp_path / "run"))
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("config", sorted((ROOT / "configs" / "gpt").iterdir()), ids=lambda path: path.name)
def test_train_runs_every_gpt_config_at_a_reduced_size(config, story_file, tmp_path):
    job, *_ = read_settings("gpt", ["--config", str(config)])
    job.train.check()
    job.data.check()
    job.model.create_config()
    overrides = {"model__heads": 2, "train__accumulation": 1, "data__tokenizer": "bytes"}
    assert run_training(story_file, tmp_path, config=config, **overrides)[-1]["val_loss"] < math.log(257)


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ([], None),
        (["--dry-run"], 3),
        (["--dry_run"], 3),
        (["--dry-run", "--train.steps=2"], 3),
        (["--dry-run", "16"], 16),
        (["--dry_run=16"], 16),
    ],
    ids=str,
)
def test_dry_run_takes_the_process_count_from_its_value_or_the_environment(monkeypatch, flags, expected):
    monkeypatch.setenv("WORLD_SIZE", "3")
    *_, world_size = read_settings("gpt", flags)
    assert world_size == expected
