"""Saves and loads only the tensors that `kanify` added to a model, or that training changed."""

import copy
import os
from dataclasses import replace
from pathlib import Path

from torch import nn

from kanzoo._compat import unwrap_compiled_modules
from kanzoo.errors import KanzooError
from kanzoo.files import check_writable, update_model_directory
from kanzoo.models.adapter_files import MANIFEST_FILE, Adapter
from kanzoo.models.kanified import KanifiedModel, convert_model_classes


def save_adapter(model: nn.Module, directory: str | os.PathLike[str], *, base_model_id: str | None = None) -> None:
    """Save the learned functions of a converted model, and each other tensor that has changed since `kanify`.

    Args:
        model: A model that `kanify`, `load_adapter` or `from_pretrained` returned.
        directory: The output directory. An earlier adapter in it is replaced, and other files stay.
        base_model_id: The Hub id from which `from_pretrained` loads the base model. The default is the id from which
            the base model was loaded, if any.

    Raises:
        KanzooError: If the model was not converted, or `directory` holds a whole model.
    """
    path = Path(directory).expanduser()
    check_writable("directory", path)
    has_other_config = (path / "config.json").exists() and not (path / MANIFEST_FILE).exists()
    if has_other_config or any(path.glob("model*.safetensors")):
        raise KanzooError(f"{path} holds a whole model, which will not be overwritten. Choose another directory.")
    with unwrap_compiled_modules(model):
        adapter = Adapter.extract(model)
    if base_model_id is not None:
        adapter = replace(adapter, base=adapter.base | {"model_id": base_model_id})
    with update_model_directory(path) as temporary_directory:
        adapter.write(temporary_directory)
        if isinstance(model, KanifiedModel):
            _save_configs(model, adapter, temporary_directory)


def _save_configs(model: KanifiedModel, adapter: Adapter, directory: Path) -> None:
    config = copy.deepcopy(model.config)
    config.architectures = [type(model).__name__]
    config.kanify |= {"is_adapter": True, "replacements": adapter.replacements, "base": None}
    config.save_pretrained(directory)
    if model.can_generate():
        model.generation_config.save_pretrained(directory)


def load_adapter[Model: nn.Module](base_model: Model, directory: str | os.PathLike[str]) -> Model:
    """Convert a copy of a base model as the saved model was converted, and load the adapter's tensors into it.

    Args:
        base_model: The model that was passed to `kanify`, with the same weights. It is not modified.
        directory: A directory that `save_adapter` wrote.

    Returns:
        The converted model, with the device, dtype and training mode of `base_model`.

    Raises:
        KanzooError: If the adapter is for another base model, or its files are damaged.
    """
    adapter = Adapter.read(Path(directory).expanduser())
    model = copy.deepcopy(base_model)
    adapter.apply(model)
    convert_model_classes(model)
    return model
