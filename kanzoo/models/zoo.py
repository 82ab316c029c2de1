"""Resolves a bundled name, a path or a Hub id to a saved model, and loads it with its class."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from huggingface_hub.errors import StrictDataclassError
from safetensors import SafetensorError
from transformers import PreTrainedConfig, PreTrainedModel

from kanzoo.errors import KanzooError, create_unknown_name_error, summarize_error
from kanzoo.files import get_bundled_directory
from kanzoo.models.adapter_files import MANIFEST_FILE
from kanzoo.models.base import KANPreTrainedModel
from kanzoo.models.convnet import KANConvNetForImageClassification, KANConvNetModel
from kanzoo.models.field import KANField
from kanzoo.models.forecaster import KANRNNForForecasting
from kanzoo.models.gpt import (
    KANGPTForCausalLM,
    KANGPTForSequenceClassification,
    KANGPTForTokenClassification,
    KANGPTModel,
)
from kanzoo.models.kan import KAN
from kanzoo.models.kanified import MODEL_TYPE as KANIFIED_MODEL_TYPE
from kanzoo.models.kanified import find_kanified_class
from kanzoo.models.partial_weights import PARTIAL_WEIGHTS_FILE, PartialWeights, find_pretrained_source
from kanzoo.models.rnn import (
    KANRNNForCausalLM,
    KANRNNForSequenceClassification,
    KANRNNForTokenClassification,
    KANRNNModel,
)
from kanzoo.models.run_status import check_run_finished
from kanzoo.models.vit import KANViTForImageClassification, KANViTModel

MODEL_CLASSES: tuple[type[KANPreTrainedModel], ...] = (
    KAN,
    KANConvNetForImageClassification,
    KANField,
    KANGPTForCausalLM,
    KANRNNForCausalLM,
    KANRNNForForecasting,
    KANViTForImageClassification,
    KANConvNetModel,
    KANGPTForSequenceClassification,
    KANGPTForTokenClassification,
    KANGPTModel,
    KANRNNForSequenceClassification,
    KANRNNForTokenClassification,
    KANRNNModel,
    KANViTModel,
)


def list_pretrained() -> list[str]:
    """List the pretrained models that are bundled with kanzoo.

    Returns:
        The sorted names, each of which `from_pretrained` accepts.
    """
    return sorted(path.parent.name for path in get_bundled_directory("checkpoints").glob("*/config.json"))


def locate(name_or_path: str | os.PathLike[str]) -> str:
    """Resolve a path or a bundled name to a model directory (a run's is `model/`). Return a Hub id unchanged."""
    path = Path(name_or_path).expanduser()
    if (path / "config.json").is_file():
        return str(path)
    check_run_finished(path)
    if (path / "model" / "config.json").is_file():
        return str(path / "model")
    if str(name_or_path) in list_pretrained():
        return str(get_bundled_directory("checkpoints") / name_or_path)
    if (path / MANIFEST_FILE).is_file():
        raise KanzooError(
            f"{path} holds an adapter for a model that is not a transformers model. Build the base model, and call "
            "kanzoo.load_adapter(base_model, directory)."
        )
    if path.exists():
        raise KanzooError(f"{path} is not a model directory: it contains no config.json.")
    if len(path.parts) == 1:
        unknown_name_error = create_unknown_name_error("model", str(path), list_pretrained())
        raise KanzooError(f"{unknown_name_error} Or pass a directory, or a Hub id such as owner/name.")
    may_be_hub_id = not path.is_absolute() and len(path.parts) == 2 and not path.parent.is_dir()
    if not may_be_hub_id:
        raise KanzooError(
            f"No model at {path}: pass a model directory, a run directory or a Hub id such as owner/name."
        )
    return str(name_or_path)


def find_model_class(name_or_path: str | os.PathLike[str], **kwargs: Any) -> type[KANPreTrainedModel]:
    """Return the class of a saved model. `kwargs` are passed to `PreTrainedConfig.get_config_dict`."""
    source = locate(name_or_path)
    with translate_load_errors(source):
        config, _ = PreTrainedConfig.get_config_dict(source, **kwargs)
    model_type = config.get("model_type")
    if model_type == KANIFIED_MODEL_TYPE:
        return find_kanified_class(config)
    candidates = [model_class for model_class in MODEL_CLASSES if model_class.config_class.model_type == model_type]
    if not candidates:
        raise KanzooError(f"{source} holds a {model_type!r} model, which is not one of kanzoo's: see `kanzoo convert`.")
    # The recurrent models have the same `model_type`, so `architectures` distinguishes them.
    for model_class in candidates:
        if model_class.__name__ in (config.get("architectures") or ()):
            return model_class
    return candidates[0]


def from_pretrained(name_or_path: str | os.PathLike[str], **kwargs: Any) -> PreTrainedModel:
    """Load any saved kanzoo model.

    Args:
        name_or_path: A name from `list_pretrained()`, a model directory, a run directory or a Hub id. For an
            adapter, the base model is loaded by its Hub id.
        **kwargs: Passed to `transformers.PreTrainedModel.from_pretrained`, such as `dtype` or `revision`.

    Returns:
        The model in evaluation mode, as an instance of the class that saved it. With `output_loading_info=True`, the
        pair `(model, loading_info)`.

    Raises:
        KanzooError: If there is no such model, its run has not finished, or its files are damaged.
    """
    source = locate(name_or_path)
    with translate_load_errors(source):
        if Path(source, PARTIAL_WEIGHTS_FILE).is_file():
            return _load_partial_checkpoint(Path(source), **kwargs)
        result = find_model_class(source, **kwargs).from_pretrained(source, **{"use_safetensors": True, **kwargs})
    model = result[0] if kwargs.get("output_loading_info") else result
    check_finite_weights(model, source)
    return result


def _load_partial_checkpoint(
    directory: Path, dtype: torch.dtype | str | None = None, output_loading_info: bool = False, **kwargs: Any
) -> Any:
    """Load the `model/` of a checkpoint that omits the frozen parameters."""
    pretrained_model, loading_info = from_pretrained(
        find_pretrained_source(directory), dtype=torch.float32, output_loading_info=True, **kwargs
    )
    model = PartialWeights.read(directory).build_model(pretrained_model, find_model_class(directory))
    model.to(pretrained_model.device, dtype if isinstance(dtype, torch.dtype) else None)
    return (model, loading_info) if output_loading_info else model


def check_finite_weights(model: torch.nn.Module, source: str) -> None:
    """Raise if a parameter or a saved buffer of the model loaded from `source` holds NaN or infinity."""
    for name, tensor in model.state_dict().items():
        if not tensor.is_meta and not tensor.isfinite().all():
            raise KanzooError(
                f"The weights of the model at {source} are not finite: {name} holds NaN or infinity. "
                "The file is damaged or training diverged: use an earlier checkpoint, or restore the file."
            )


@contextmanager
def translate_load_errors(source: str) -> Iterator[None]:
    """Convert errors from loading the model at `source` to `KanzooError`. Out-of-memory errors are not converted."""
    try:
        yield
    except torch.OutOfMemoryError:
        raise
    except (OSError, RuntimeError, TypeError, SafetensorError, StrictDataclassError) as error:
        raise KanzooError(f"The model at {source} is damaged or cannot be read: {summarize_error(error)}") from error
