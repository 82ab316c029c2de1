import errno
import itertools
import json
import multiprocessing
import os
import random
import re
import shutil
import signal
import time

import psutil
import pytest
import yaml
from filelock import FileLock
from helpers import build_train_command, capture_error, have_equal_weights, run_training, start_process

import kanzoo
from kanzoo.cli.main import main
from kanzoo.cli.train import read_settings
from kanzoo.tasks.language import LanguageTask
from kanzoo.training.checkpoint import list_checkpoints, remove_old_checkpoints
from kanzoo.training.metrics import read_metrics
from kanzoo.training.reporting import Reporter

pytestmark = pytest.mark.usefixtures("use_cpu")
STATEFUL_SETTINGS = {
    "model__dropout": 0.1,
    "model__ffn": "[dense,gated]",
    "train__checkpoint_every": 1,
    "train__steps": 40,
    "train__average": 0.9,
}


@pytest.fixture
def use_cpu(monkeypatch):
    monkeypatch.setenv("ACCELERATE_USE_CPU", "true")


@pytest.fixture
def run_directory(story_file, tmp_path):
    run_training(story_file, tmp_path / "run", train__checkpoint_every=3)
    return tmp_path / "run"


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def read_losses(run_directory):
    return [(row["step"], row["loss"]) for row in read_metrics(run_directory)]


def run_on_cpu(command):
    os.environ["ACCELERATE_USE_CPU"] = "true"
    multiprocessing.set_start_method("fork", force=True)
    main(command)


def get_latest_checkpoint_step(run_directory):
    """Return the step of the latest complete or partial checkpoint: 0 if none, and -1 before the run starts."""
    steps = [int(re.search(r"\d+", path.name)[0]) for path in run_directory.glob("checkpoints/*")]
    return max(steps, default=0 if (run_directory / "config.yaml").exists() else -1)


@pytest.mark.slow
def test_resume_after_kills_at_random_times_is_exact(story_file, tmp_path):
    run_training(story_file, tmp_path / "uninterrupted", **STATEFUL_SETTINGS)
    killed = tmp_path / "killed"
    generator = random.Random(0)
    command = build_train_command(story_file, killed, resume=killed, **STATEFUL_SETTINGS)
    # The first kill precedes any checkpoint. The others follow the start of a save by a random delay.
    for step in range(20):
        process = start_process(run_on_cpu, command)
        while process.is_alive() and get_latest_checkpoint_step(killed) < step:
            time.sleep(0.001)
        time.sleep(generator.uniform(0, 0.03))
        process.kill()
        process.join()
    assert not (killed / "model").exists()
    main(["train", "gpt", "--resume", str(killed)])
    assert have_equal_weights(tmp_path / "uninterrupted", killed) and read_losses(killed) == read_losses(
        tmp_path / "uninterrupted"
    )
    assert [path.name for path in sorted((killed / "checkpoints").iterdir())] == ["step-000000039", "step-000000040"]


@pytest.mark.slow
@pytest.mark.parametrize("signal_number", [signal.SIGTERM, signal.SIGINT, signal.SIGUSR1])
def test_stop_signal_saves_a_checkpoint_that_resumes_exactly(story_file, tmp_path, signal_number):
    settings = STATEFUL_SETTINGS | {"train__checkpoint_every": 0, "train__log_every": 1}
    run_training(story_file, tmp_path / "uninterrupted", **settings)
    process = start_process(run_on_cpu, build_train_command(story_file, tmp_path / "interrupted", **settings))
    while process.is_alive() and not list(read_metrics(tmp_path / "interrupted")):
        time.sleep(0.001)
    for _ in range(2):  # From the terminal and from the launcher.
        os.kill(process.pid, signal_number)
        time.sleep(0.002)
    process.join()
    assert process.exitcode == 128 + signal_number
    assert get_latest_checkpoint_step(tmp_path / "interrupted") == read_losses(tmp_path / "interrupted")[-1][0] < 40
    main(["train", "gpt", "--resume", str(tmp_path / "interrupted")])
    assert have_equal_weights(tmp_path / "uninterrupted", tmp_path / "interrupted")


@pytest.mark.slow
def test_stop_signal_saves_after_the_image_workers_terminate(tmp_path):
    command = ["train", "vision", f"--out={tmp_path}", "--augment.crop=0.5", "--data.workers=1", "--model.widths=[2]"]
    process = start_process(run_on_cpu, [*command, "--train.steps=99999", "--train.eval_every=0"])
    while process.is_alive() and not list(read_metrics(tmp_path)):
        time.sleep(0.01)
    for worker in psutil.Process(process.pid).children():
        worker.terminate()
    time.sleep(0.3)
    process.terminate()
    process.join(20)
    assert process.exitcode == 143 and get_latest_checkpoint_step(tmp_path) == read_losses(tmp_path)[-1][0]


def test_remove_old_checkpoints_keeps_the_latest_and_the_best(tmp_path):
    for step, score in enumerate([[0.1], [0.7], None, [0.3], [0.2], None]):
        directory = tmp_path / "checkpoints" / f"step-{step:09d}"
        directory.mkdir(parents=True)
        (directory / "state.json").write_text(json.dumps({"score": score}))
        remove_old_checkpoints(tmp_path, 2)
    assert [directory.name[-1] for directory in list_checkpoints(tmp_path)] == ["1", "4", "5"]


def test_resume_works_with_new_working_and_output_directories(story_file, tmp_path, monkeypatch):
    monkeypatch.chdir(story_file.parent)
    run_training(story_file.name, tmp_path / "first", data__tokenizer="bpe")
    files_before = read_files(tmp_path / "first")
    monkeypatch.chdir(tmp_path)
    main(["train", "gpt", "--resume", "first", "--out", "second", "--train.steps", "8"])
    assert [step for step, _ in read_losses(tmp_path / "second")] == [6, 8] and read_files(
        tmp_path / "first"
    ) == files_before


def flip_bit(path):
    content = bytearray(path.read_bytes())
    content[-200] ^= 1
    path.write_bytes(content)


def write_newer_format_version(directory):
    (directory / "state.json").write_text(json.dumps({"format_version": 99}))


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda directory: flip_bit(directory / "model" / "model.safetensors"), "damaged (model/model.safetensors has"),
        (lambda directory: (directory / "state.pt").unlink(), "is damaged"),
        (lambda directory: (directory / "state.json").write_text("{"), "Delete it to resume from the one before"),
        (write_newer_format_version, "format 99"),
    ],
)
def test_resume_rejects_a_corrupt_checkpoint_and_accepts_the_previous(run_directory, tmp_path, corrupt, message):
    shutil.copytree(run_directory, tmp_path / "original")
    latest_checkpoint = list_checkpoints(run_directory)[-1]
    corrupt(latest_checkpoint)
    files_before = read_files(run_directory)
    assert (
        message in capture_error(["train", "gpt", "--resume", run_directory])
        and read_files(run_directory) == files_before
    )
    shutil.rmtree(latest_checkpoint)
    main(["train", "gpt", "--resume", str(run_directory)])
    assert have_equal_weights(run_directory, tmp_path / "original")


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--model.basis=rbf", "model.basis is not what the run was trained with (then bspline, now rbf)"),
        ("--train.optimizer=adamw", "train.optimizer is not"),
        ("--train.batch_size=4", "train.batch_size is not"),
        ("--data.tokenizer=bpe", "the text or its tokenizer is not"),
        (f"--data.path={__file__}", "the text or its tokenizer is not"),
        ("--train.steps=2", "already taken 6 steps"),
    ],
)
def test_resume_rejects_changed_settings(run_directory, flag, message):
    files_before = read_files(run_directory)
    assert (
        message in capture_error(["train", "gpt", "--resume", run_directory, flag])
        and read_files(run_directory) == files_before
    )


def test_run_directory_is_never_overwritten(story_file, run_directory, tmp_path):
    files_before = read_files(run_directory)
    assert f"--resume {run_directory}" in capture_error(build_train_command(story_file, run_directory))
    assert "will not be overwritten" in capture_error(build_train_command(story_file, tmp_path))
    assert "will not be overwritten" in capture_error(build_train_command(story_file, tmp_path, resume=tmp_path))
    assert "no run to resume" in capture_error(build_train_command(story_file, None, resume=tmp_path / "typo"))
    assert read_files(run_directory) == files_before


def test_run_directory_lock_rejects_a_second_run(run_directory):
    with FileLock(run_directory / ".lock"):
        assert "Another run is writing" in capture_error(["train", "gpt", "--resume", run_directory])


def test_save_checkpoint_on_a_full_disk_keeps_existing_checkpoints(run_directory, monkeypatch):
    def raise_disk_full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    files_before = read_files(run_directory / "checkpoints")
    monkeypatch.setattr("torch.save", raise_disk_full)
    assert "No space left" in capture_error(["train", "gpt", "--resume", run_directory, "--train.steps=9"])
    assert read_files(run_directory / "checkpoints") == files_before


def send_signal_at_step(monkeypatch, target_step):
    record = Reporter.record

    def record_and_signal(self, row):
        record(self, row)
        if row["step"] == target_step:
            signal.raise_signal(signal.SIGTERM)

    monkeypatch.setattr(Reporter, "record", record_and_signal)


@pytest.mark.parametrize("has_recorded_step", [True, False])
def test_interrupted_extension_does_not_load_the_stale_model(run_directory, monkeypatch, has_recorded_step):
    if not has_recorded_step:
        kanzoo.from_pretrained(run_directory).save_pretrained(run_directory / "model")
    send_signal_at_step(monkeypatch, 10)
    with pytest.raises(SystemExit, match="143"):
        main(["train", "gpt", f"--resume={run_directory}", "--train.steps=12"])
    assert "step-000000010" in capture_error(["generate", run_directory])
    progress = getattr(kanzoo.from_pretrained(run_directory / "model").config, "training_progress", None)
    assert progress == ({"weights_step": 6, "completed_steps": 6} if has_recorded_step else None)
    main(["train", "gpt", f"--resume={run_directory}"])
    assert kanzoo.from_pretrained(run_directory).config.training_progress["weights_step"] == 12


def test_saved_model_records_the_step_of_the_best_weights(story_file, tmp_path, monkeypatch):
    monkeypatch.setattr(LanguageTask, "compute_score", lambda _, metrics: [0.0])
    run_training(story_file, tmp_path, train__eval_every=3)
    assert kanzoo.from_pretrained(tmp_path).config.training_progress == {"weights_step": 3, "completed_steps": 6}


def test_stop_signal_saves_when_loading_a_batch_fails(story_file, tmp_path, monkeypatch):
    create_batches = LanguageTask.iterate_batches

    def fail_at_step_4(self, requests, seed):
        yield from itertools.islice(create_batches(self, requests, seed), 3)
        signal.raise_signal(signal.SIGTERM)
        raise RuntimeError("DataLoader worker exited unexpectedly")

    monkeypatch.setattr(LanguageTask, "iterate_batches", fail_at_step_4)
    with pytest.raises(SystemExit, match="143"):
        run_training(story_file, tmp_path)
    assert get_latest_checkpoint_step(tmp_path) == read_losses(tmp_path)[-1][0] == 3


def test_resume_selects_pipeline_version_1_for_a_config_without_one(run_directory):
    assert read_settings("gpt", [f"--resume={run_directory}"])[0].data.pipeline_version == 2
    config = yaml.safe_load((run_directory / "config.yaml").read_text())
    del config["data"]["pipeline_version"]
    (run_directory / "config.yaml").write_text(yaml.safe_dump(config))
    assert read_settings("gpt", [f"--resume={run_directory}"])[0].data.pipeline_version == 1
