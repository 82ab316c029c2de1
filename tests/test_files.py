"""The writes that go through `kanzoo.files` are atomic, and replace only the files that kanzoo created."""

import resource
import shutil
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from helpers import build_train_command, capture_error, run_training
from huggingface_hub import ModelCard
from safetensors import SafetensorError

import kanzoo
from kanzoo.cli.main import main
from kanzoo.training.plots import plot_losses, save_png


@contextmanager
def limit_file_size(byte_count):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (byte_count, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def read_files(directory):
    return {path.relative_to(directory): path.read_bytes() for path in directory.rglob("*") if path.is_file()}


@pytest.fixture
def fit_command(tmp_path):
    (tmp_path / "table.csv").write_text("area,price\n" + "".join(f"{area},{3 * area}\n" for area in range(900)))
    return ["fit", str(tmp_path / "table.csv"), "--target=price", "--hidden=0", "--formula_seconds=0"]


def test_save_pretrained_keeps_the_previous_model_on_failure(tmp_path):
    kanzoo.KAN([3, 200, 1]).save_pretrained(tmp_path)
    expected = read_files(tmp_path)
    with limit_file_size(8000), pytest.raises((OSError, SafetensorError)):
        kanzoo.KAN([3, 200, 1], grid_range=(-1, 1)).save_pretrained(tmp_path)
    assert read_files(tmp_path) == expected


@pytest.mark.parametrize("shard_sizes", [("10KB", "1GB"), ("1GB", "10KB")])
def test_save_pretrained_replaces_old_shards_and_keeps_other_files(tmp_path, shard_sizes):
    (tmp_path / "README.md").write_text("card")
    for shard_size in shard_sizes:
        model = kanzoo.KAN([3, 100, 3])
        model.save_pretrained(tmp_path, max_shard_size=shard_size)
    torch.testing.assert_close(kanzoo.from_pretrained(tmp_path).state_dict(), model.state_dict())
    assert (tmp_path / "README.md").read_text() == "card"
    assert (len(list(tmp_path.glob("model*.safetensors*"))) == 1) == (shard_sizes[-1] == "1GB")


def test_resume_keeps_user_files_in_the_model_directory(story_file, tmp_path):
    run_training(story_file, tmp_path)
    (tmp_path / "model/.git").mkdir()
    (tmp_path / "model/.git/HEAD").write_text("main")
    before = read_files(tmp_path / "model")
    main(["train", "gpt", f"--resume={tmp_path}", "--train.steps=8"])
    after = read_files(tmp_path / "model")
    assert after.keys() == before.keys()
    assert {path.name for path in before if before[path] != after[path]} == {"config.json", "model.safetensors"}


def test_resume_without_checkpoints_keeps_the_finished_model(story_file, tmp_path):
    run_training(story_file, tmp_path)
    shutil.rmtree(tmp_path / "checkpoints")
    expected = read_files(tmp_path)
    assert "finished model but no checkpoint" in capture_error(
        build_train_command(story_file, tmp_path, resume=tmp_path)
    )
    assert read_files(tmp_path) == expected


def test_fit_saves_through_a_symlink_before_it_plots(fit_command, tmp_path, monkeypatch):
    (tmp_path / "storage").mkdir()
    (tmp_path / "run").symlink_to("storage")
    monkeypatch.setattr("kanzoo.cli.fit.plot_predictions", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        main([*fit_command, f"--out={tmp_path / 'run'}"])
    assert (tmp_path / "run").is_symlink() and isinstance(kanzoo.from_pretrained(tmp_path / "storage"), kanzoo.KAN)


def test_fit_checks_its_destination_first(fit_command, tmp_path, monkeypatch):
    monkeypatch.setattr("kanzoo.cli.fit.read_table_examples", None)
    assert "not a writable directory" in capture_error([*fit_command, f"--out={tmp_path / 'table.csv/run'}"])


def test_predict_leaves_no_output_on_failure(fit_command, tmp_path):
    main([*fit_command, f"--out={tmp_path / 'run'}"])
    command = ["predict", str(tmp_path / "run"), str(tmp_path / "table.csv"), f"--out={tmp_path / 'output.csv'}"]
    with limit_file_size(8000):
        assert "too large" in capture_error(command)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["run", "table.csv"]
    main(command)
    assert len((tmp_path / "output.csv").read_text().splitlines()) == 901


def test_push_to_hub_keeps_the_local_save_and_the_readme_on_failure(tmp_path, monkeypatch):
    uploads = []

    def fail_upload(self, directory, repo_id, *args, **kwargs):
        uploads.append((repo_id, Path(directory, "model.safetensors").is_file()))
        raise ConnectionError

    monkeypatch.setattr("huggingface_hub.HfApi.create_repo", lambda _, name, **kwargs: SimpleNamespace(repo_id=name))
    monkeypatch.setattr("transformers.modeling_utils.create_and_tag_model_card", lambda *_, **kwargs: ModelCard("new"))
    monkeypatch.setattr("transformers.PreTrainedModel._upload_modified_files", fail_upload)
    (tmp_path / "README.md").write_text("card")
    model = kanzoo.KAN([3, 200, 1])
    with pytest.raises(ConnectionError):
        model.save_pretrained(tmp_path, push_to_hub=True)
    assert uploads == [(tmp_path.name, True)] and (tmp_path / "README.md").read_text() == "card"
    torch.testing.assert_close(kanzoo.from_pretrained(tmp_path).state_dict(), model.state_dict())

    expected = read_files(tmp_path)
    with limit_file_size(8000), pytest.raises((OSError, SafetensorError)):
        kanzoo.KAN([3, 200, 1], grid_range=(-1, 1)).save_pretrained(tmp_path, push_to_hub=True)
    assert read_files(tmp_path) == expected


def test_save_png_keeps_the_previous_image_on_failure(tmp_path):
    figure = plot_losses([{"step": 1, "loss": 1.0}])
    (tmp_path / "loss.png").write_bytes(b"previous")
    with limit_file_size(100), pytest.raises(OSError, match="too large"):
        save_png(figure, tmp_path / "loss.png")
    assert read_files(tmp_path) == {Path("loss.png"): b"previous"}


def test_train_checks_its_destination_first(story_file, monkeypatch):
    monkeypatch.setattr("kanzoo.tasks.gpt.GPTJob.create_task", None)
    assert "not a writable directory" in capture_error(build_train_command(story_file, story_file / "run"))


@pytest.mark.parametrize("module_name", ["model", "model.layers.0", "model.embed_tokens", "lm_head"])
@pytest.mark.parametrize("passes_state_dict", [False, True])
def test_save_pretrained_unwraps_compiled_submodules(tmp_path, module_name, passes_state_dict):
    sizes = {"vocab_size": 9, "hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = kanzoo.KANGPTForCausalLM(kanzoo.KANGPTConfig(**sizes, tie_word_embeddings=True))
    expected = model.state_dict()
    wrapper = torch.compile(model.get_submodule(module_name), backend="eager")
    model.set_submodule(module_name, wrapper)
    model.save_pretrained(tmp_path, state_dict=model.state_dict() if passes_state_dict else None)
    torch.testing.assert_close(kanzoo.from_pretrained(tmp_path).state_dict(), expected)
    assert model.get_submodule(module_name) is wrapper
