import shutil

import pytest
import torch
from helpers import capture_error, write_images
from safetensors.torch import load_file
from test_kanify import save_source_model

import kanzoo
from kanzoo.cli.main import main
from kanzoo.training.ema import BestWeightsTracker


@pytest.mark.parametrize("name", ["llama", "vit"])
def test_only_functions_checkpoint_omits_frozen_weights_and_resumes_exactly(name, story_file, tmp_path):
    save_source_model(name, tmp_path / "source")
    main(["convert", str(tmp_path / "source"), f"--out={tmp_path / 'kan'}"])
    if name == "vit":
        write_images(tmp_path / "photos", ["red", "green"], 10)
        job = ["vision", f"--data.path={tmp_path / 'photos'}", "--data.workers=0"]
    else:
        job = ["gpt", f"--data.path={story_file}", "--model.context=16", "--train.extend={1: 6}"]
    run = tmp_path / "run"
    flags = "--train.only_functions=true", "--train.steps=4", "--train.checkpoint_every=2", "--train.batch_size=4"
    main(["train", *job, f"--model.pretrained={tmp_path / 'kan'}", *flags, "--train.average=0", f"--out={run}"])
    expected = kanzoo.from_pretrained(run).state_dict()

    last_checkpoint = run / "checkpoints/step-000000004"
    (weights_file,) = last_checkpoint.glob("model/*.safetensors")
    assert all(key.endswith(("coefficients", "knots")) or "classifier" in key for key in load_file(weights_file))
    state = torch.load(last_checkpoint / "state.pt", weights_only=True)
    assert len(state["selection"]["best"] or ()) <= len(load_file(weights_file))
    torch.testing.assert_close(kanzoo.from_pretrained(last_checkpoint / "model").state_dict(), expected, atol=0, rtol=0)

    for directory in (last_checkpoint, run / "model"):
        shutil.rmtree(directory)
    main(["train", job[0], f"--resume={run}"])
    torch.testing.assert_close(kanzoo.from_pretrained(run).state_dict(), expected, atol=0, rtol=0)

    changed_model = kanzoo.from_pretrained(tmp_path / "kan")
    next(changed_model.parameters()).data += 1
    changed_model.save_pretrained(tmp_path / "kan")
    assert "not those that the run started from" in capture_error(["generate", last_checkpoint / "model"])


def test_best_weights_load_state_that_includes_frozen_parameters():
    model = torch.nn.Linear(2, 1)
    model.weight.requires_grad_(False)
    tracker = BestWeightsTracker(model)
    tracker.load_state_dict({"best": [model.weight.clone(), torch.tensor([7.0])], "best_step": 1, "best_score": [0.0]})
    with tracker.use_weights():
        assert model.bias.item() == 7
