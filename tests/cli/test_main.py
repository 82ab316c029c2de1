import pytest
import torch
from helpers import capture_error

import kanzoo
from kanzoo.cli.main import COMMANDS, main


def test_main_suggests_the_nearest_command():
    assert "Did you mean 'eval'" in capture_error(["evel"])


@pytest.mark.parametrize(
    "command",
    [["train", job] for job in ("gpt", "vision", "rnn", "pde")]
    + [["compare", job] for job in ("gpt", "vision", "rnn", "table")]
    + [[name] for name in COMMANDS if name not in ("train", "compare")],
    ids=str,
)
def test_every_command_prints_help(command, capsys):
    with pytest.raises(SystemExit) as exit_info:
        main([*command, "--help"])
    assert exit_info.value.code == 0 and capsys.readouterr().out.startswith(f"usage: kanzoo {' '.join(command)}")


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_commands_reject_non_finite_weights(gpt_run, story_file, tmp_path, value):
    model = kanzoo.from_pretrained(gpt_run)
    next(model.parameters()).detach()[0, 0] = value
    model.save_pretrained(tmp_path)
    for command, *options in (
        ["generate"],
        ["predict", story_file],
        ["eval", "--data.path", story_file],
        ["export", "--out", tmp_path / "model.onnx"],
        ["plot", "--out", tmp_path / "plot.png"],
    ):
        assert "embed_tokens.weight holds NaN or infinity" in capture_error([command, tmp_path, *options])
