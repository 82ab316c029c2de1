import os
import subprocess
import sys
import zipfile

import pytest
import torch
from helpers import ROOT, TINY_GPT_SETTINGS, format_flags

import kanzoo
from kanzoo.training.metrics import read_metrics

LAUNCH = [sys.executable, "-m", "accelerate.commands.launch", "--num_processes=1"]


def run_process(command, directory, **environment):
    result = subprocess.run(command, cwd=directory, env=os.environ | environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-2000:]
    return result.stderr


@pytest.mark.slow
def test_gpt_script_trains_without_arguments(tmp_path):
    stderr = run_process(
        [*LAUNCH, ROOT / "train" / "gpt.py", *format_flags(TINY_GPT_SETTINGS)],
        tmp_path,
        KANZOO_CACHE=str(tmp_path / "cache"),
    )
    assert "leaked" not in stderr and "Warning" not in stderr
    assert torch.cuda.is_available() or list((tmp_path / "cache/kernels").iterdir())
    (run_directory,) = (tmp_path / "runs").iterdir()
    assert (
        "val_loss" in list(read_metrics(run_directory))[-1]
        and (run_directory / "model" / "model.safetensors").is_file()
    )


@pytest.mark.slow
def test_wheel_runs_bundled_config_outside_checkout(story_file, tmp_path):
    run_process([sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path], ROOT)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(tmp_path / "site")
    assert (tmp_path / "site/kanzoo/py.typed").is_file()
    assert (tmp_path / f"site/kanzoo-{kanzoo.__version__}.dist-info").is_dir()
    # A value that only the wheel's copy has shows which copy was read.
    with (tmp_path / "site/kanzoo/configs/gpt/shakespeare.yaml").open("a") as config:
        config.write("  seed: 4321\n")
    arguments = [
        "--config",
        "configs/gpt/shakespeare.yaml",
        "--data.path",
        story_file,
        "--out",
        "run",
        *format_flags(TINY_GPT_SETTINGS),
    ]
    run_process([*LAUNCH, "-m", "kanzoo", "train", "gpt", *arguments], tmp_path, PYTHONPATH=str(tmp_path / "site"))
    assert "seed: 4321" in (tmp_path / "run" / "config.yaml").read_text()
