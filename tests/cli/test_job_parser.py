import pytest
import yaml
from helpers import (
    capture_error,
)

from kanzoo.cli.main import main
from kanzoo.cli.train import read_settings


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("model: {widht: 3}", "Did you mean 'model.width'"),
        ("modle: {width: 3}", "Did you mean 'model.width'"),
        ("model:\n  ffn:\n", "model.ffn has no value"),
        ("model: [", "Problems parsing config"),
        ("model: !!python/object/apply:print [hello]", "Problems parsing config"),
    ],
)
def test_job_parser_rejects_invalid_config_files(tmp_path, text, message):
    (tmp_path / "bad.yaml").write_text(text)
    assert message in capture_error(["train", "gpt", "--config", tmp_path / "bad.yaml"])


def test_flags_override_a_later_config():
    job, *_ = read_settings("gpt", ["--train.steps=7", "--config", "shakespeare"])
    assert (job.train.steps, job.train.eval_every) == (7, 500)


def test_precedence_is_defaults_then_resumed_run_then_configs_then_flags(tmp_path):
    files = {
        "config.yaml": {"seed": 1, "keep": 11, "log_every": 11, "steps": 11},
        "first.yaml": {"keep": 12, "log_every": 12, "steps": 12},
        "second.yaml": {"log_every": 13, "steps": 13},
    }
    for name, settings in files.items():
        (tmp_path / name).write_text(yaml.safe_dump({"train": settings}))
    config_flags = [f"--config={tmp_path / name}" for name in ("first.yaml", "second.yaml")]
    job, *_ = read_settings("gpt", ["--train.steps=14", *config_flags, f"--resume={tmp_path}"])
    train = job.train
    assert (train.clip, train.seed, train.keep, train.log_every, train.steps) == (1.0, 1, 12, 13, 14)


@pytest.mark.parametrize("name", ["shakespeare", "shakespeare.yaml", "configs/gpt/shakespeare.yaml"])
def test_bundled_config_is_found_by_name_or_checkout_path(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    job, *_ = read_settings("gpt", ["--config", name])
    assert job.train.eval_every == 500


@pytest.mark.parametrize("option", ["out", "resume"])
def test_config_cannot_set_the_run_directory(option, tmp_path):
    (tmp_path / "a.yaml").write_text(f"{option}: elsewhere")
    command = ["train", "gpt", "--config", tmp_path / "a.yaml", "--out", tmp_path / "run"]
    assert f"cannot set `{option}`" in capture_error(command)


def test_print_config_includes_config_files_and_flags(capsys):
    with pytest.raises(SystemExit):
        main(["train", "gpt", "--print_config", "--train.steps=7", "--config=shakespeare"])
    settings = yaml.safe_load(capsys.readouterr().out)
    assert (settings["train"]["steps"], settings["train"]["eval_every"]) == (7, 500)
    assert list(settings) == ["out", "resume", "dry_run", "model", "data", "train"]
