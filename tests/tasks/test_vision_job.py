import json
import shutil

import pytest
import torch
import transformers
from helpers import (
    ROOT,
    capture_error,
    capture_output,
    format_flags,
    have_equal_weights,
    run_on_two_processes,
    write_images,
)
from safetensors.torch import load_file

import kanzoo
from kanzoo.cli.main import main
from kanzoo.cli.train import read_settings
from kanzoo.tasks.classification import ClassificationTask
from kanzoo.training.metrics import read_metrics

CLASSES = ["$x_", "green", "blue"]
AUGMENTATION_SETTINGS = {"augment.flip": True, "augment.shift": 1, "augment.rotate": 10}


@pytest.fixture(autouse=True)
def use_cpu(monkeypatch):
    monkeypatch.setenv("ACCELERATE_USE_CPU", "true")


@pytest.fixture(scope="module")
def image_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("images")
    for split, image_count in (("train", 8), ("val", 3), ("test", 2)):
        write_images(directory / split, CLASSES, image_count)
    return directory


def build_command(data, out, settings=None):
    defaults = {
        "model.widths": "[4,8]",
        "train.steps": 30,
        "train.batch_size": 8,
        "train.eval_every": 10,
        "data.workers": 1,
    }
    return ["train", "vision", *format_flags({"data.path": data, "out": out} | defaults | (settings or {}))]


def train_classifier(data, out, settings=None):
    main(build_command(data, out, settings))
    return list(read_metrics(out))


@pytest.fixture(scope="module")
def run_directory(image_directory, tmp_path_factory):
    directory = tmp_path_factory.mktemp("run")
    train_classifier(image_directory, directory, {"train.steps": 60})
    return directory


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [
        {"model.widths": "[8,16]"},
        {"model.architecture": "flat", "model.widths": "[16]"},
        {"model.architecture": "vit", "model.widths": None, "model.layers": 1, "model.width": 48},
    ],
    ids=str,
)
def test_classifier_learns_the_digits(tmp_path, settings):
    rows = train_classifier(
        None, tmp_path, settings | {"train.steps": 150, "train.batch_size": 32, "train.eval_every": 0}
    )
    assert rows[-1]["val_accuracy"] > 0.8


def test_pipeline_does_not_prompt_for_remote_code(monkeypatch):
    prompts = []
    monkeypatch.setattr("builtins.input", lambda prompt: prompts.append(prompt) or "n")
    pipeline = transformers.pipeline("image-classification", kanzoo.models.zoo.locate("convkan-mnist"))
    assert not prompts and isinstance(pipeline.image_processor, kanzoo.KANImageProcessor)


def test_eval_predict_and_the_pipeline_agree(run_directory, image_directory, tmp_path, capsys):
    files = sorted(image_directory.glob("test/*/*"))
    predictions = [
        json.loads(line)
        for line in capture_output(
            capsys, "predict", run_directory, image_directory / "test", "--format=json"
        ).splitlines()
    ]
    assert [(row["image"], row["label"]) for row in predictions] == [(str(file), file.parent.name) for file in files]
    pipeline_outputs = transformers.pipeline("image-classification", str(run_directory / "model"))(
        [str(file) for file in files]
    )
    for prediction, pipeline_output in zip(predictions, pipeline_outputs, strict=True):
        assert prediction["scores"] == pytest.approx(
            {entry["label"]: entry["score"] for entry in pipeline_output}, abs=1e-5
        )
    output = capture_output(
        capsys,
        "eval",
        run_directory,
        "--data.path",
        image_directory,
        "--format=json",
        "--plot",
        tmp_path / "matrix.png",
    )
    loss = -torch.tensor([row["scores"][row["label"]] for row in predictions]).log().mean().item()
    metrics = json.loads(output)
    assert metrics["scored"] == f"the test split of {image_directory} (6 images)"
    assert [metrics[name] for name in ("loss", "accuracy", "top5_accuracy")] == pytest.approx([loss, 1, 1], abs=1e-5)
    assert (tmp_path / "matrix.png").read_bytes().startswith(b"\x89PNG")
    assert "new file" in capture_error(
        ["eval", run_directory, "--data.path", image_directory, "--plot", tmp_path / "matrix.png"]
    )


def test_predict_rejects_invalid_input(run_directory, tmp_path):
    (tmp_path / "a.jpg").write_text("text")
    assert f"Cannot read the image {tmp_path / 'a.jpg'}" in capture_error(["predict", run_directory, tmp_path])
    assert "no image at" in capture_error(["predict", run_directory, tmp_path / "missing.png"])
    assert "not a language model" in capture_error(["generate", run_directory])


def test_trainer_exports_the_best_weights_without_reading_the_test_split(
    image_directory, tmp_path, monkeypatch, capsys
):
    shutil.copytree(image_directory, tmp_path / "data")
    for file in (tmp_path / "data").glob("test/*/*"):
        file.write_text("unreadable")
    scores = iter([[0.1], [0.9], [0.5]])
    monkeypatch.setattr(ClassificationTask, "compute_score", lambda *_: next(scores))
    rows = train_classifier(tmp_path / "data", tmp_path / "run")
    output = capture_output(
        capsys, "eval", tmp_path / "run", "--data.path", image_directory, "--split=val", "--format=json"
    )
    assert json.loads(output)["loss"] == pytest.approx(rows[1]["val_loss"], abs=1e-5)
    assert abs(rows[1]["val_loss"] - rows[2]["val_loss"]) > 1e-3


def test_ema_equals_the_weighted_sum_of_the_checkpoints(image_directory, tmp_path, monkeypatch):
    monkeypatch.setattr(ClassificationTask, "compute_score", lambda *_: None)
    train_classifier(
        image_directory,
        tmp_path,
        {"train.steps": 8, "train.average": 0.1, "train.keep": 9, "train.checkpoint_every": 1},
    )
    state_dicts = [load_file(file) for file in sorted(tmp_path.glob("checkpoints/*/model/model.safetensors"))]
    for name, averaged in load_file(tmp_path / "model" / "model.safetensors").items():
        if averaged.is_floating_point():
            expected = sum(0.9 * 0.1**age * state[name] for age, state in enumerate(reversed(state_dicts)))
            torch.testing.assert_close(averaged, expected)


def test_streamed_images_give_the_same_weights_as_cached_images(image_directory, tmp_path, monkeypatch):
    train_classifier(image_directory, tmp_path / "cached", AUGMENTATION_SETTINGS)
    monkeypatch.setattr("kanzoo.data.images.examples.MAX_IN_MEMORY_BYTES", 0)
    train_classifier(image_directory, tmp_path / "streamed", AUGMENTATION_SETTINGS)
    assert have_equal_weights(tmp_path / "cached", tmp_path / "streamed")


@pytest.mark.parametrize("extra_settings", [{"augment.mixup": 0.5}, {"augment.crop": 0.5}], ids=str)
def test_classification_task_resumes_exactly(image_directory, tmp_path, extra_settings):
    train_classifier(
        image_directory,
        tmp_path / "uninterrupted",
        AUGMENTATION_SETTINGS | extra_settings | {"train.checkpoint_every": 25, "model.dropout": 0.2},
    )
    shutil.copytree(
        tmp_path / "uninterrupted", tmp_path / "interrupted", ignore=shutil.ignore_patterns("step-000000030")
    )
    shutil.rmtree(tmp_path / "interrupted" / "model")
    main(["train", "vision", "--resume", str(tmp_path / "interrupted")])
    assert have_equal_weights(tmp_path / "uninterrupted", tmp_path / "interrupted")


def test_resume_accepts_copied_images_and_refuses_changed_ones(run_directory, image_directory, tmp_path):
    data = shutil.copytree(image_directory, tmp_path / "data")
    arguments = ["train", "vision", "--resume", str(run_directory), "--data.path", str(data), "--train.steps", "61"]
    main([*arguments, "--out", str(tmp_path / "copied")])
    assert list(read_metrics(tmp_path / "copied"))[-1]["step"] == 61
    shutil.copy(data / "val" / "blue" / "0.png", data / "val" / "blue" / "1.png")
    assert "content of the validation images" in capture_error([*arguments, "--out", tmp_path / "changed"])


def test_resume_accepts_a_checkpoint_with_the_legacy_identity(tmp_path):
    write_images(tmp_path / "data", ["cat", "dog"], 10)
    train_classifier(tmp_path / "data", tmp_path / "run", {"train.steps": 1})
    (manifest_path,) = tmp_path.glob("run/checkpoints/*/state.json")
    # As written by kanzoo 0.2.0 for these images.
    identity = {"the set of images": "bab44cf9b0e622f65f2f07af94bb8a59"}
    manifest_path.write_text(json.dumps(json.loads(manifest_path.read_text()) | {"identity": identity}))
    for step in (2, 3):
        main(["train", "vision", "--resume", str(tmp_path / "run"), f"--train.steps={step}"])
        assert list(read_metrics(tmp_path / "run"))[-1]["step"] == step


def test_eval_names_the_validation_split_if_the_test_split_is_unlabeled(
    run_directory, image_directory, tmp_path, capsys
):
    shutil.copytree(image_directory / "val", tmp_path / "val")
    shutil.copytree(image_directory / "test" / "blue", tmp_path / "test")
    metrics = json.loads(capture_output(capsys, "eval", run_directory, "--data.path", tmp_path, "--format=json"))
    assert metrics["scored"] == f"the validation split of {tmp_path} (9 images), because the test split has no labels"


@pytest.mark.slow
def test_ddp_validation_loss_matches_the_saved_batch_norm_model(image_directory, tmp_path, capsys):
    run_on_two_processes(build_command(image_directory, tmp_path, {"train.eval_every": 0, "train.average": 0}))
    output = capture_output(capsys, "eval", tmp_path, "--data.path", image_directory, "--split=val", "--format=json")
    assert json.loads(output)["loss"] == pytest.approx(list(read_metrics(tmp_path))[-1]["val_loss"], abs=1e-5)


@pytest.mark.parametrize("config", sorted((ROOT / "configs" / "vision").iterdir()), ids=lambda path: path.name)
def test_bundled_config_trains_one_step_on_the_digits(config, tmp_path):
    job, *_ = read_settings("vision", ["--config", str(config)])
    overrides = {
        "data.path": "null",
        "data.size": 2 * job.model.patch,
        "data.held_out": 0.002,
        "data.workers": 0,
        "train.steps": 1,
    }
    overrides |= {"train.batch_size": 4, "train.optimizer": "adamw"}
    main(["train", "vision", "--config", str(config), "--out", str(tmp_path), *format_flags(overrides)])
    assert list(kanzoo.from_pretrained(tmp_path).config.id2label.values()) == (job.data.labels or list("0123456789"))
