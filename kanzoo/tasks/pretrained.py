"""Loads a saved model for fine-tuning."""

from collections.abc import Collection
from dataclasses import Field, asdict
from typing import Any, ClassVar, Protocol

import torch
from transformers import PreTrainedModel

from kanzoo.data.text.corpus import TextSettings
from kanzoo.errors import KanzooError
from kanzoo.models.zoo import find_model_class, from_pretrained, locate
from kanzoo.training.settings import TrainSettings

# The learning rates for training from scratch would overwrite what a pretrained model has learned.
_FINE_TUNING_LEARNING_RATE = 1e-4
_ONLY_FUNCTIONS_LEARNING_RATE = 1e-3


class _ModelSettings(Protocol):
    __dataclass_fields__: ClassVar[dict[str, Field[Any]]]

    pretrained: str | None


def load_pretrained_model(
    model_settings: _ModelSettings,
    train_settings: TrainSettings,
    model_classes: Collection[type],
    overridable_settings: Collection[str] = (),
) -> PreTrainedModel:
    """Load `model_settings.pretrained`, or only its config if the default device is the meta device.

    Args:
        model_settings: The job's model settings, which must have their default values unless they are overridable.
        train_settings: The job's training settings. A `learning_rate` of `None` is set to the fine-tuning default.
        model_classes: The classes that the job can train.
        overridable_settings: The names of the model settings that the saved model does not determine.
    """
    name_or_path = apply_fine_tuning_settings(model_settings, train_settings, overridable_settings)
    model_class = find_model_class(name_or_path)
    if model_class not in model_classes:
        raise KanzooError(f"{name_or_path} holds a {model_class.__name__}, which this job does not train.")
    if torch.get_default_device().type == "meta":
        return model_class(model_class.config_class.from_pretrained(locate(name_or_path)))
    return from_pretrained(name_or_path, dtype=torch.float32)


def apply_fine_tuning_settings(
    model_settings: _ModelSettings, train_settings: TrainSettings, overridable_settings: Collection[str]
) -> str:
    """Check and complete the settings as `load_pretrained_model` describes, and return `model_settings.pretrained`."""
    assert model_settings.pretrained is not None
    for name, default in asdict(type(model_settings)()).items():
        if name not in ("pretrained", *overridable_settings) and getattr(model_settings, name) != default:
            raise KanzooError(f"model.{name} cannot be set together with model.pretrained, whose config determines it.")
    if train_settings.learning_rate is None:
        train_settings.learning_rate = (
            _ONLY_FUNCTIONS_LEARNING_RATE if train_settings.only_functions else _FINE_TUNING_LEARNING_RATE
        )
    return model_settings.pretrained


def use_pretrained_tokenizer(text_settings: TextSettings, name_or_path: str) -> None:
    """Set `text_settings.tokenizer` to the saved model's tokenizer. Raise if the user chose a different one."""
    if text_settings.tokenizer not in (TextSettings.tokenizer, locate(name_or_path)):
        raise KanzooError("data.tokenizer cannot be set together with model.pretrained, which includes a tokenizer.")
    text_settings.tokenizer = locate(name_or_path)
