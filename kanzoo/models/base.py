"""The base class of kanzoo's models, which adds KAN initialization, atomic saving and strict loading."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel, initialization

from kanzoo._compat import remove_compiled_prefixes, unwrap_compiled_modules
from kanzoo.errors import KanzooError
from kanzoo.files import update_model_directory
from kanzoo.layers.base import BasisModule, KANModule
from kanzoo.layers.masks import create_masks, list_masked_layers
from kanzoo.models.remote_code import InstalledCodeMixin

# A layer may choose these options itself, and no grid change affects them, so they are not copied to the config.
_PER_LAYER_OPTIONS = ("base", "grid_range")


def mark_zero_initialized[Layer: nn.Module](layer: Layer) -> Layer:
    """Make `KANPreTrainedModel` initialize the weight and bias of `layer` to zero, and return `layer`."""
    layer.is_zero_initialized = True  # type: ignore[assignment]
    return layer


def is_zero_initialized(layer: nn.Module) -> bool:
    return getattr(layer, "is_zero_initialized", False)


@contextmanager
def _override_training_progress(config: PreTrainedConfig, progress: dict[str, int] | None) -> Iterator[None]:
    """Temporarily set `config.training_progress`, or remove it if `progress` is `None`."""
    loaded_progress = vars(config).pop("training_progress", None)
    if progress is not None:
        config.training_progress = progress
    try:
        yield
    finally:
        vars(config).pop("training_progress", None)
        if loaded_progress is not None:
            config.training_progress = loaded_progress


def _get_model_wide_options(layer: BasisModule) -> dict[str, Any]:
    return {name: value for name, value in layer.get_options().items() if name not in _PER_LAYER_OPTIONS}


class KANPreTrainedModel(InstalledCodeMixin, PreTrainedModel):
    """The base class of every kanzoo model and backbone. List it before any transformers base class."""

    def post_init(self) -> None:
        """Give pruned layers their masks, so that saved masks load, and then initialize the weights."""
        create_masks(self, getattr(self.config, "masked_layers", ()), f"{self.base_model_prefix}.")
        super().post_init()

    def _init_weights(self, module: nn.Module) -> None:
        if isinstance(module, KANModule):
            for name, value in module.create_initial_tensors().items():
                initialization.copy_(getattr(module, name), value)
        else:
            super()._init_weights(module)
        if is_zero_initialized(module):
            for parameter in (module.weight, module.bias):
                if parameter is not None:
                    initialization.zeros_(parameter)

    def update_config_from_layers(self) -> None:
        """Copy the layers' current basis and options to the config, so that a refitted model saves and reloads."""
        if masked_layers := list_masked_layers(self, f"{self.base_model_prefix}."):
            self.config.masked_layers = masked_layers
        layers = [module for module in self.modules() if isinstance(module, BasisModule)]
        if not layers:
            return
        basis = layers[0].basis_name
        options = _get_model_wide_options(layers[0])
        if any(layer.basis_name != basis or _get_model_wide_options(layer) != options for layer in layers):
            raise KanzooError(
                f"The layers of this {type(self).__name__} differ in basis or basis options, but its config stores "
                "them once for all layers: change the grids of the whole model, not of a submodule."
            )
        self.config.basis = basis
        self.config.basis_options = self.config.basis_options | options

    def save_pretrained(
        self,
        save_directory: str | os.PathLike[str],
        is_main_process: bool = True,
        state_dict: dict[str, Tensor] | None = None,
        push_to_hub: bool = False,
        *args: Any,
        training_progress: dict[str, int] | None = None,
        **kwargs: Any,
    ) -> None:
        """Save the config and weights, as transformers does. A failed save leaves the directory's earlier model intact.

        Args:
            save_directory: The output directory. It is created if it does not exist.
            is_main_process: Whether this process writes the files, in distributed training.
            state_dict: The tensors to save. The default is `self.state_dict()`.
            push_to_hub: Whether to also upload the model to the Hugging Face Hub.
            *args: Passed to `transformers.PreTrainedModel.save_pretrained`.
            training_progress: Step counts to write to config.json. A value that was loaded with the model is not
                written again, because the weights may have changed.
            **kwargs: Passed to `transformers.PreTrainedModel.save_pretrained`.
        """
        save_in_place = super().save_pretrained

        def save_model(directory: str | os.PathLike[str], upload: bool) -> None:
            tensors = None if state_dict is None else remove_compiled_prefixes(state_dict)
            save_in_place(directory, is_main_process, tensors, upload, *args, **kwargs)

        with unwrap_compiled_modules(self), _override_training_progress(self.config, training_progress):
            self.update_config_from_layers()
            # A distributed save needs the same directory in every process.
            if not is_main_process or kwargs.get("distributed_checkpoint"):
                save_model(save_directory, push_to_hub)
                return
            with update_model_directory(Path(save_directory)) as directory:
                save_model(directory, upload=False)
            if push_to_hub:
                # transformers uploads from the directory that it writes, and replaces the README.md there.
                kwargs.setdefault("repo_id", Path(save_directory).absolute().name)
                with tempfile.TemporaryDirectory(prefix=".", suffix=".partial", dir=save_directory) as upload_directory:
                    save_model(upload_directory, upload=True)

    @classmethod
    def count_parameters(cls, config: PreTrainedConfig) -> int:
        """Count the parameters of a model without allocating them.

        Args:
            config: The config of the model.

        Returns:
            The number of parameters of `cls(config)`.
        """
        with torch.device("meta"):
            return cls(config).num_parameters()

    @classmethod
    def from_pretrained(
        cls, name_or_path: str | os.PathLike[str], *args: Any, output_loading_info: bool = False, **kwargs: Any
    ) -> PreTrainedModel:
        """Load a saved model, as transformers does, but raise an error instead of initializing missing tensors.

        Args:
            name_or_path: A model directory or a Hub id.
            *args: Passed to `transformers.PreTrainedModel.from_pretrained`.
            output_loading_info: Whether to also return transformers' loading report.
            **kwargs: Passed to `transformers.PreTrainedModel.from_pretrained`. With `ignore_mismatched_sizes=True`,
                tensors of the wrong shape are initialized again.

        Returns:
            The model in evaluation mode, or `(model, loading_info)` if `output_loading_info` is true.

        Raises:
            KanzooError: If a saved tensor is missing, unexpected or of the wrong shape.
        """
        problems = {"missing_keys": "lacks {} tensor(s)", "unexpected_keys": "has {} unexpected tensor(s)"}
        if not kwargs.pop("ignore_mismatched_sizes", False):
            problems["mismatched_keys"] = "has the wrong shape in {} tensor(s)"
        kwargs |= {"output_loading_info": True, "ignore_mismatched_sizes": True}
        model, loading_info = super().from_pretrained(name_or_path, *args, **kwargs)
        for key, problem in problems.items():
            if names := sorted(loading_info[key]):
                raise KanzooError(
                    f"The model at {name_or_path} {problem.format(len(names))}, such as {names[0]}: "
                    "its weights do not match its config.json. Restore the directory from its source."
                )
        return (model, loading_info) if output_loading_info else model
