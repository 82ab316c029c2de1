import pytest
import torch
from helpers import capture_output
from test_kanify import save_source_model

import kanzoo


def test_distil_reports_measured_error(story_file, tmp_path, capsys):
    teacher = save_source_model("llama", tmp_path / "source")
    flags = "--distil=1", "--distil_steps=150", "--data.path", story_file, "--distil_batches=2"
    printed = capture_output(capsys, "convert", tmp_path / "source", "--out", tmp_path / "kan", *flags)
    student = kanzoo.from_pretrained(tmp_path / "kan")
    ids = torch.tensor(list(story_file.read_bytes()[-640:])).view(10, 64)
    block_outputs = []
    for model in (teacher, student):
        model.model.layers[1].mlp.register_forward_hook(lambda module, inputs, output: block_outputs.append(output))
        model(ids)
    expected, actual = block_outputs
    measured_error = ((actual - expected).norm(dim=-1) / expected.norm(dim=-1)).median().item()
    reported_percentage = float(printed.split("error of ")[1].split("%")[0])
    assert "loss went from" in printed
    first_mlp, second_mlp = (block.mlp for block in student.model.layers)
    assert isinstance(first_mlp.act_fn, kanzoo.KANActivation) and isinstance(second_mlp.up, kanzoo.KANLinear)
    assert measured_error < 0.9
    assert 100 * measured_error == pytest.approx(reported_percentage, rel=0.2)
