"""Detects a run directory whose `model/` is missing or older than its checkpoints."""

import json
from contextlib import suppress
from pathlib import Path

import yaml

from kanzoo.errors import KanzooError


def check_run_finished(run_directory: Path) -> None:
    """Raise if `run_directory` has a checkpoint that its `model/` does not reflect."""
    checkpoints = sorted(run_directory.glob(f"checkpoints/step-{'[0-9]' * 9}/model"))
    if not checkpoints:
        return
    message = f"The run in {run_directory} has not finished. Its newest checkpoint is {checkpoints[-1]}."
    if not (run_directory / "model" / "config.json").is_file():
        raise KanzooError(message)
    if _is_model_stale(run_directory, int(checkpoints[-1].parent.name.removeprefix("step-"))):
        raise KanzooError(
            f"{message} {run_directory / 'model'} is from before the run was extended. "
            f"Give one of those two directories, or finish the run with --resume {run_directory}."
        )


def _is_model_stale(run_directory: Path, checkpoint_step: int) -> bool:
    # Errors are ignored here: loading reports a damaged config.json, and does not need config.yaml.
    with suppress(OSError, ValueError, LookupError, TypeError, yaml.YAMLError):
        model_config = json.loads((run_directory / "model" / "config.json").read_bytes())
        if "training_progress" in model_config:
            return checkpoint_step > model_config["training_progress"]["completed_steps"]
        # A model saved by an earlier release has no `training_progress`.
        return checkpoint_step < yaml.safe_load((run_directory / "config.yaml").read_bytes())["train"]["steps"]
    return False
