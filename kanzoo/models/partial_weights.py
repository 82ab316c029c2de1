"""Stores a fine-tuned model without its frozen parameters, which equal those of the run's `model.pretrained`."""

import copy
import hashlib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import torch
import yaml
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor
from transformers import PreTrainedModel

from kanzoo.errors import KanzooError
from kanzoo.models.adapter_files import FORMAT_VERSION, check_format_version, compute_checksum, get_unique_tensors

PARTIAL_WEIGHTS_FILE = "trained.safetensors"


def save_partial_weights(
    model: PreTrainedModel, state_dict: Mapping[str, Tensor], directory: Path, training_progress: dict[str, int]
) -> None:
    """Write the config of `model`, and the entries of `state_dict` that are buffers or trainable parameters."""
    frozen_names = {name for name, parameter in model.named_parameters() if not parameter.requires_grad}
    tensors = {name: state_dict[name].contiguous() for name in get_unique_tensors(model) if name not in frozen_names}
    metadata = {
        "format_version": str(FORMAT_VERSION),
        "frozen_checksum": _combine_checksums({name: state_dict[name] for name in frozen_names}),
    }
    model.update_config_from_layers()
    config = copy.deepcopy(model.config)
    config.architectures = [type(model).__name__.removeprefix("FSDP")]
    config.training_progress = training_progress
    config.save_pretrained(directory)
    if model.can_generate():
        model.generation_config.save_pretrained(directory)
    save_file(tensors, directory / PARTIAL_WEIGHTS_FILE, metadata)


def _combine_checksums(tensors: Mapping[str, Tensor]) -> str:
    """Return one checksum of `tensors`, which depends neither on their order nor on their names."""
    return hashlib.sha256("".join(sorted(map(compute_checksum, tensors.values()))).encode()).hexdigest()


def find_pretrained_source(directory: Path) -> str:
    """Return `model.pretrained` of the run that contains `directory`, which is `RUN/checkpoints/step-N/model`."""
    run_directory = directory.resolve().parent.parent.parent
    try:
        source = yaml.safe_load((run_directory / "config.yaml").read_bytes())["model"]["pretrained"]
        return str((run_directory / source).resolve()) if source.startswith(("./", "../")) else source
    except (OSError, LookupError, TypeError, AttributeError, yaml.YAMLError) as error:
        raise KanzooError(
            f"{directory} holds only the trained tensors of a checkpoint, and needs model.pretrained from its run's "
            "config.yaml. Load it from inside its run directory."
        ) from error


@dataclass(frozen=True)
class PartialWeights:
    """The `tensors` that `save_partial_weights` wrote to `directory`, and the checksum of those that it omitted."""

    directory: Path
    tensors: dict[str, Tensor]
    frozen_checksum: str

    @classmethod
    def read(cls, directory: Path) -> Self:
        with safe_open(directory / PARTIAL_WEIGHTS_FILE, "pt") as file:
            metadata = file.metadata()
            check_format_version(int(metadata["format_version"]), f"The checkpoint {directory}")
            return cls(directory, {name: file.get_tensor(name) for name in file.keys()}, metadata["frozen_checksum"])  # noqa: SIM118

    def _create_state_dict(self, model: PreTrainedModel, pretrained_model: PreTrainedModel) -> dict[str, Tensor]:
        """Return every unique tensor of `model`: the saved ones, and the others from `pretrained_model`."""
        pretrained_tensors = pretrained_model.state_dict()
        frozen_names = (get_unique_tensors(model).keys() - self.tensors.keys()) & pretrained_tensors.keys()
        frozen_tensors = {name: pretrained_tensors[name] for name in frozen_names}
        if _combine_checksums(frozen_tensors) != self.frozen_checksum:
            raise KanzooError(
                f"The checkpoint {self.directory} holds only the trained tensors, and the other weights of "
                "model.pretrained are not those that the run started from. Restore that model, or start a new run."
            )
        return frozen_tensors | self.tensors

    def build_model(self, pretrained_model: PreTrainedModel, model_class: type[PreTrainedModel]) -> PreTrainedModel:
        """Return the whole model in evaluation mode, with the frozen parameters of `pretrained_model`."""
        with torch.random.fork_rng([]):
            model = model_class(model_class.config_class.from_pretrained(self.directory))
        # Not strict, because a tied tensor has only its first name.
        model.load_state_dict(self._create_state_dict(model, pretrained_model), strict=False)
        if model.can_generate():
            model.generation_config = pretrained_model.generation_config
        model.name_or_path = str(self.directory)
        return model.eval()
