"""Creates the accelerator, the task and the trainer of a job, for `kanzoo train` and `kanzoo compare`."""

import hashlib
import json
import logging
from dataclasses import asdict, replace
from typing import Any

from accelerate import Accelerator
from transformers import PreTrainedConfig

from kanzoo.errors import KanzooError
from kanzoo.models.zoo import locate
from kanzoo.training.devices import configure_cpu_training, create_accelerator, synchronize_without_timeout
from kanzoo.training.paths import is_local_path
from kanzoo.training.run_directory import RunDirectory
from kanzoo.training.settings import TrainSettings
from kanzoo.training.task import Job, Task
from kanzoo.training.trainer import Trainer

logger = logging.getLogger(__name__)

# Keys of config.json that do not affect the architecture.
_METADATA_KEYS = ("_commit_hash", "_name_or_path", "training_progress", "transformers_version")


def create_job_accelerator(job: Job, can_shard: bool = True) -> Accelerator:
    needs_float64 = getattr(job, "needs_float64", False)
    return create_accelerator(job.train.precision, job.train.timeout, can_shard, needs_float64)


def prepare_run(job: Job, run_directory: RunDirectory, accelerator: Accelerator) -> tuple[Task, Trainer]:
    """Check `run_directory`, load the data and the model of `job`, and return its task and trainer."""
    configure_cpu_training(accelerator, job.train.threads)
    if accelerator.is_main_process:
        run_directory.check_available()
    if run_directory.resume is not None and hasattr(job, "prepare_resume"):
        job.prepare_resume(run_directory.resume)
    with synchronize_without_timeout(accelerator):
        task = job.create_task(accelerator)
    if job.train.epochs is not None:
        run_directory = _resolve_epochs(job.train, task, run_directory)
    devices = f"{accelerator.num_processes} x {accelerator.device.type}"
    if accelerator.is_fsdp2:
        devices += " with FSDP2"
    logger.info("Training on %s, into %s", devices, run_directory.path)
    task.identity = _compute_model_identity(asdict(job.model)) | task.identity
    return task, Trainer(task, job.train, accelerator, run_directory)


def _resolve_epochs(settings: TrainSettings, task: Task, run_directory: RunDirectory) -> RunDirectory:
    """Convert `settings.epochs` to steps, and return `run_directory` with those steps in the settings that it saves."""
    epochs, example_count = settings.epochs, task.count_training_examples()
    if example_count is None:
        raise KanzooError("train.epochs needs a training set that is read in batches: set --train.steps for this job.")
    settings.resolve_epochs(example_count)
    logger.info(f"{epochs:g} epoch(s) over {example_count:,} examples take {settings.steps:,} steps.")
    saved_settings = dict(run_directory.settings)
    saved_settings["train"] = {**saved_settings["train"], "steps": settings.steps, "epochs": None}
    return replace(run_directory, settings=saved_settings)


def _compute_model_identity(model_settings: dict[str, Any]) -> dict[str, Any]:
    """Return the model settings that a resumed run must repeat. Paths are excluded, so that a project can move."""
    pretrained = model_settings.pop("pretrained", None)
    identity = {f"model.{name}": value for name, value in model_settings.items() if not is_local_path(value)}
    config_digest = None
    if pretrained:
        config, _ = PreTrainedConfig.get_config_dict(locate(pretrained))
        architecture = {name: value for name, value in config.items() if name not in _METADATA_KEYS}
        config_digest = hashlib.sha256(json.dumps(architecture, sort_keys=True).encode()).hexdigest()[:32]
    return identity | {"the config.json of model.pretrained": config_digest}
