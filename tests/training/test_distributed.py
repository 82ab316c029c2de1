"""DDP and FSDP2 on two CPU processes. Starting them is slow, so each launch runs several jobs."""

import contextlib
import functools
import json
import os
import shutil
import signal
import time
from unittest import mock

import pytest
import torch
from helpers import (
    build_train_command,
    capture_output,
    format_flags,
    have_equal_weights,
    run_on_two_processes,
    start_process,
)
from safetensors.torch import load_file
from torch.distributed.tensor import DTensor

from kanzoo.cli.main import main
from kanzoo.files import remove_directory
from kanzoo.training.metrics import read_metrics
from kanzoo.training.trainer import Trainer

pytestmark = pytest.mark.slow

FIFTY_STEP_SETTINGS = {"train.steps": 50, "train.log_every": 1, "train.batch_size": 9, "train.checkpoint_every": 30}
VIT_SETTINGS = {"model.architecture": "vit", "model.layers": 2, "model.width": 12, "model.ffn": "[dense,gated]"}
TOLERANCES = {"adamw": 1e-5, "muon": 1e-3}


@pytest.fixture(autouse=True)
def use_cpu(monkeypatch):
    monkeypatch.setenv("ACCELERATE_USE_CPU", "true")


def iterate_commands(story_file, directory):
    for optimizer in TOLERANCES:
        flags = format_flags(
            FIFTY_STEP_SETTINGS | {"train.optimizer": optimizer, "train.accumulation": 2, "train.average": 0.9}
        )
        yield [*build_train_command(story_file, directory / f"gpt-{optimizer}", model__ffn="[dense,gated]"), *flags]
        yield ["train", "vision", f"--out={directory / f'vision-{optimizer}'}", *format_flags(VIT_SETTINGS), *flags]


def run_commands(commands_and_outputs, sharded):
    if sharded:
        os.environ |= {"ACCELERATE_USE_FSDP": "true", "FSDP_VERSION": "2"}
    run_step = Trainer._run_step

    def check_sharding_and_run_step(self, *arguments):
        assert all(isinstance(parameter, DTensor) == sharded for parameter in self.parameters)
        local_numel = sum((parameter.to_local() if sharded else parameter).numel() for parameter in self.parameters)
        assert (local_numel < 0.6 * sum(parameter.numel() for parameter in self.parameters)) == sharded
        return run_step(self, *arguments)

    Trainer._run_step = check_sharding_and_run_step
    torch.distributed.destroy_process_group = lambda *_: None
    for command, output in commands_and_outputs:
        with output.open("a") if output else contextlib.nullcontext() as file, contextlib.redirect_stdout(file):
            main([str(argument) for argument in command])


def read_losses(run):
    rows = list(read_metrics(run))
    return torch.tensor([row["loss"] for row in rows] + [rows[-1]["val_loss"]], dtype=torch.float64)


def copy_interrupted_run(run, destination):
    """Copy `run` as if it had error after step 30, and return the command that resumes the copy."""
    shutil.copytree(run, destination)
    for directory in (destination / "model", destination / "checkpoints" / "step-000000050"):
        remove_directory(directory)
    return ["train", run.name.partition("-")[0], "--resume", str(destination)]


@pytest.mark.parametrize("sharded", [False, True], ids=["ddp", "fsdp2"])
def test_distributed_training_eval_and_resume_match_one_process(story_file, tmp_path, sharded, capsys):
    single_root, parallel_root = tmp_path / "single", tmp_path / "parallel"
    for command in iterate_commands(story_file, single_root):
        main(command)
    eval_command = ["eval", single_root / "gpt-muon", "--data.path", story_file, "--format=json", "--batch_size=250"]
    jobs = [
        *iterate_commands(story_file, parallel_root),
        copy_interrupted_run(single_root / "vision-adamw", tmp_path / "one-then-two"),
    ]
    jobs += [["train", job, f"--out={parallel_root / job}", "--train.steps=2"] for job in ("rnn", "vision")]
    run_on_two_processes(
        [*((job, None) for job in jobs), (eval_command, tmp_path / "metrics.json")], sharded, function=run_commands
    )

    for run in single_root.iterdir():
        assert {row["world_size"] for row in read_metrics(parallel_root / run.name)} == {2}
        assert (read_losses(run) - read_losses(parallel_root / run.name)).abs().max() < TOLERANCES[
            run.name.partition("-")[2]
        ]
    weights = (
        load_file(directory / "gpt-adamw" / "model" / "model.safetensors") for directory in (single_root, parallel_root)
    )
    torch.testing.assert_close(*weights, atol=2e-4, rtol=0)
    assert len(list((parallel_root / "gpt-muon" / "checkpoints").glob("*30/state*.pt"))) == (2 if sharded else 1)
    # The three batches of the text do not divide between two processes.
    assert json.loads((tmp_path / "metrics.json").read_text()) == pytest.approx(
        json.loads(capture_output(capsys, *eval_command))
    )

    main(copy_interrupted_run(parallel_root / "gpt-adamw", tmp_path / "two-then-one"))
    for resumed, name in (("one-then-two", "vision-adamw"), ("two-then-one", "gpt-adamw")):
        assert (read_losses(tmp_path / resumed) - read_losses(single_root / name)).abs().max() < 1e-5
    run_on_two_processes(
        [(copy_interrupted_run(parallel_root / "gpt-muon", tmp_path / "resumed"), None)], sharded, function=run_commands
    )
    assert have_equal_weights(parallel_root / "gpt-muon", tmp_path / "resumed")


def train_with_skewed_clocks(command, working_directory):
    os.chdir(working_directory)
    with mock.patch("time.strftime", lambda *_: f"clock-{os.getpid()}"):
        run_commands([(command, None)], sharded=True)


def test_ranks_share_the_generated_run_directory(story_file, tmp_path):
    run_on_two_processes(
        build_train_command(story_file, None, train__steps=1), tmp_path, function=train_with_skewed_clocks
    )
    (run_directory,) = (tmp_path / "runs").iterdir()
    assert len(list(run_directory.glob("checkpoints/*/state-*.pt"))) == 2


def run_as_rank(rank, command, directory):
    """Run without a launcher, which would terminate the surviving process."""
    os.environ |= {"ACCELERATE_USE_CPU": "true", "GLOO_SOCKET_IFNAME": "lo", "MASTER_ADDR": "127.0.0.1"}
    os.environ |= {"RANK": str(rank), "LOCAL_RANK": str(rank), "WORLD_SIZE": "2"}
    rendezvous = {"init_method": f"file://{directory / 'rendezvous'}", "rank": rank, "world_size": 2}
    torch.distributed.init_process_group = functools.partial(torch.distributed.init_process_group, **rendezvous)
    with (directory / f"errors-{rank}").open("w") as file, contextlib.redirect_stderr(file):
        try:
            main(command)
        except SystemExit as error:
            print(error.code, file=file)


@pytest.mark.parametrize(
    ("signal_number", "message"),
    [
        (signal.SIGTERM, "Saved step"),
        (signal.SIGKILL, "error: Another process of this job has died"),
        (signal.SIGSTOP, "error: Another process of this job has died"),
    ],
    ids=["terminated", "killed", "suspended"],
)
def test_main_process_exits_with_a_message_when_another_rank_stops(story_file, tmp_path, signal_number, message):
    command = build_train_command(story_file, tmp_path / "run", train__steps=10**6, train__timeout=4)
    main_process, worker = (start_process(run_as_rank, rank, command, tmp_path) for rank in range(2))
    try:
        while main_process.is_alive() and not list(read_metrics(tmp_path / "run")):
            time.sleep(0.01)
        os.kill(worker.pid, signal_number)
        main_process.join(60)
        assert main_process.exitcode == 0 and message in (tmp_path / "errors-0").read_text()
    finally:
        main_process.kill()
        worker.kill()
