"""Applies the training settings that change the model: freezing, FP8, activation checkpointing and compilation."""

from accelerate import Accelerator
from transformers import PreTrainedModel

from kanzoo.errors import KanzooError
from kanzoo.layers.linear import use_fp8
from kanzoo.ops.backend import can_build_triton
from kanzoo.tools.hooks import find_function_layers
from kanzoo.training.settings import TrainSettings
from kanzoo.training.task import Task


def configure_task(task: Task, settings: TrainSettings, accelerator: Accelerator) -> None:
    """Put `task` in training mode on its device, and apply `settings` to it in place."""
    task.train()
    # FSDP moves one block at a time.
    if not accelerator.is_fsdp2:
        task.to(accelerator.device)
    if settings.only_functions:
        _freeze_all_but_functions(task)
    if settings.precision == "fp8":
        use_fp8(task, device=accelerator.device)
    if settings.recompute:
        _enable_activation_checkpointing(task.model)
    should_compile = can_build_triton(accelerator.device) if settings.compile is None else settings.compile
    if should_compile:
        task.compile_regions()


def _freeze_all_but_functions(task: Task) -> None:
    task.model.requires_grad_(False)
    for layer in find_function_layers(task.model).values():
        layer.requires_grad_(True)
    # A classifier's head may be newly initialized.
    if hasattr(task.model, "classifier"):
        task.get_output_layer().requires_grad_(True)


def _enable_activation_checkpointing(model: PreTrainedModel) -> None:
    if not model.supports_gradient_checkpointing:
        raise KanzooError("train.recompute is for transformers. KAN layers always recompute their basis features.")
    # The method's name differs between the supported versions of transformers.
    enable = getattr(model, "activation_checkpointing_enable", model.gradient_checkpointing_enable)
    enable()
