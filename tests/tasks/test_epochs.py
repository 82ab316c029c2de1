import pytest
import yaml
from helpers import build_train_command, capture_error, capture_output, run_training, write_images

from kanzoo.cli.main import main
from kanzoo.training.settings import TrainSettings


def read_saved_length(run):
    settings = yaml.safe_load((run / "config.yaml").read_text())["train"]
    return settings["steps"], settings["epochs"]


@pytest.mark.parametrize(("epochs", "example_count", "expected"), [(1, 25, 3), (1.1, 100, 11), (1e-3, 5, 1)])
def test_resolve_epochs_rounds_up_to_whole_steps(epochs, example_count, expected):
    settings = TrainSettings(epochs=epochs, batch_size=10)
    settings.resolve_epochs(example_count)
    assert (settings.steps, settings.epochs) == (expected, None)


def test_epochs_are_saved_as_steps_and_resume_with_either_flag(tmp_path):
    text, run = tmp_path / "text.txt", tmp_path / "run"
    # 270 training bytes and a separator hold 15 windows of 16 tokens, with room for an epoch's offset.
    text.write_text("abcdefghij" * 30)
    assert run_training(text, run, train__steps=None, train__epochs=1)[-1]["step"] == 2
    assert read_saved_length(run) == (2, None)
    main(["train", "gpt", f"--resume={run}", "--train.epochs=2"])
    assert read_saved_length(run) == (4, None)
    (tmp_path / "epochs.yaml").write_text("train: {epochs: 9}")
    main(["train", "gpt", f"--resume={run}", f"--config={tmp_path / 'epochs.yaml'}", "--train.steps=5"])
    assert read_saved_length(run) == (5, None)


def test_epochs_count_images_and_forecast_windows(tmp_path):
    write_images(tmp_path / "images" / "train", ["red", "green"], 5)
    write_images(tmp_path / "images" / "val", ["red", "green"], 2)
    flags = "--train.epochs=2", "--train.batch_size=8"
    main(["train", "vision", f"--data.path={tmp_path / 'images'}", f"--out={tmp_path / 'vision'}", *flags])
    assert read_saved_length(tmp_path / "vision") == (3, None)

    (tmp_path / "series.csv").write_text("y\n" + "".join(f"{index % 7}\n" for index in range(40)))
    flags += "--model.window=8", "--model.horizon=2"
    main(["train", "rnn", f"--data.path={tmp_path / 'series.csv'}", f"--out={tmp_path / 'rnn'}", *flags])
    # 28 training rows hold 19 windows of 10 rows.
    assert read_saved_length(tmp_path / "rnn") == (5, None)


def test_epochs_reject_invalid_uses(tmp_path, capsys):
    assert "give only one" in capture_error(build_train_command(None, tmp_path, train__epochs=1))
    assert "train.epochs must be" in capture_error(["train", "gpt", "--train.epochs=0"])
    assert "set --train.steps" in capture_error(["train", "pde", "--train.epochs=1", f"--out={tmp_path}"])
    assert "FLOPs of a step" in capture_output(capsys, "train", "gpt", "--train.epochs=1", "--dry-run")
