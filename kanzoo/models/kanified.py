"""Makes a transformers model that `kanify` converted save and reload with its learned functions.

The model and its config become instances of subclasses of their own classes, which are created on demand. In memory the
config keeps the host's `model_type`, on which transformers and PEFT depend. In config.json it has `kanified`.
"""

import json
import os
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import transformers
from huggingface_hub import snapshot_download
from torch import nn
from transformers import AutoConfig, GenerationConfig, PreTrainedConfig, PreTrainedModel
from transformers.models.auto import modeling_auto
from transformers.utils import GENERATION_CONFIG_NAME

from kanzoo.errors import KanzooError, summarize_error
from kanzoo.layers.replacements import describe_replacements, find_replacements, insert_replacement
from kanzoo.models.adapter_files import BASE_ATTRIBUTE, FORMAT_VERSION, TENSOR_FILE, Adapter, check_format_version
from kanzoo.models.base import KANPreTrainedModel
from kanzoo.models.remote_code import InstalledCodeMixin

MODEL_TYPE = "kanified"
# A stock class, such as `LlamaForCausalLM`, ignores `model_type`, and would load the model without its functions. It
# raises an error that quotes this field, because the value is not the name of a weights file.
_STOCK_CLASS_GUARD = {"transformers_weights": "this model has KAN functions, so load it with kanzoo.from_pretrained"}
# With `trust_remote_code=True`, transformers imports this module from the model's directory.
_STUB_MODULE_NAME = "configuration_kanified"
_STUB_MODULE_SOURCE = '''"""This model's code is the kanzoo package, which must be installed."""

from kanzoo.models.kanified import KanifiedConfig  # noqa: F401
'''
_HUB_ARGUMENTS = ("cache_dir", "force_download", "local_files_only", "revision", "token")


class KanifiedConfig(InstalledCodeMixin, PreTrainedConfig):
    """The class that `AutoConfig` finds for a converted model. It returns a subclass of the host's config class."""

    model_type = MODEL_TYPE

    @classmethod
    def from_dict(cls, config_dict: dict[str, Any], **kwargs: Any) -> Any:
        return _create_config_class(_find_host_config_class(config_dict)).from_dict(config_dict, **kwargs)


class _KanifiedConfigMixin(InstalledCodeMixin):
    """Converts between the host's config and config.json. The field `kanify` holds the records of the conversion."""

    host_class: type[PreTrainedConfig]

    def __reduce__(self) -> tuple[Any, ...]:
        return _allocate_config, (self.host_class,), vars(self)

    def to_json_string(self, use_diff: bool = True) -> str:
        fields = json.loads(super().to_json_string(use_diff))  # type: ignore[misc]
        auto_map = {"AutoConfig": f"{_STUB_MODULE_NAME}.{KanifiedConfig.__name__}"}
        fields |= {"model_type": MODEL_TYPE, "host_model_type": self.host_class.model_type, "auto_map": auto_map}
        return json.dumps(fields | _STOCK_CLASS_GUARD, indent=2, sort_keys=True) + "\n"

    def save_pretrained(self, save_directory: str | os.PathLike[str], *args: Any, **kwargs: Any) -> None:
        Path(save_directory).mkdir(parents=True, exist_ok=True)
        Path(save_directory, f"{_STUB_MODULE_NAME}.py").write_text(_STUB_MODULE_SOURCE)
        super().save_pretrained(save_directory, *args, **kwargs)  # type: ignore[misc]

    @classmethod
    def get_config_dict(cls, *args: Any, **kwargs: Any) -> tuple[dict[str, Any], dict[str, Any]]:
        fields, unused_arguments = super().get_config_dict(*args, **kwargs)  # type: ignore[misc]
        return cls._to_host_fields(fields), unused_arguments

    @classmethod
    def from_dict(cls, config_dict: dict[str, Any], **kwargs: Any) -> Any:
        return super().from_dict(cls._to_host_fields(config_dict), **kwargs)  # type: ignore[misc]

    @classmethod
    def _to_host_fields(cls, fields: dict[str, Any]) -> dict[str, Any]:
        if fields.get("model_type") != MODEL_TYPE:
            return fields
        if not isinstance(fields.get("kanify"), dict):
            raise KanzooError("The config.json of this converted model lacks its `kanify` field. Restore the file.")
        check_format_version(fields["kanify"]["format_version"], "This converted model")
        removed_names = ("host_model_type", "auto_map", *_STOCK_CLASS_GUARD)
        host_fields = {name: value for name, value in fields.items() if name not in removed_names}
        return host_fields | {"model_type": cls.host_class.model_type}


class KanifiedModel(KANPreTrainedModel):
    """The base class of converted transformers models. It is listed before `host_class`."""

    host_class: type[PreTrainedModel]

    def __init__(self, config: PreTrainedConfig, *args: Any, **kwargs: Any) -> None:
        super().__init__(config, *args, **kwargs)
        records = config.kanify
        for name, record in records["replacements"].items():
            if (local_name := self._find_local_name(name, records["backbone_prefix"])) is not None:
                insert_replacement(self, local_name, record)
        if records["host_class"] == self.host_class.__name__:
            setattr(self, BASE_ATTRIBUTE, records["base"])
        self.expose_blocks()

    def __reduce__(self) -> tuple[Any, ...]:
        return _allocate_model, (self.host_class,), self.__getstate__()

    def expose_blocks(self) -> None:
        """Give the backbone the attribute `blocks` that kanzoo's own backbones have, if it has one list of blocks."""
        block_lists = [child for child in self.base_model.children() if type(child) is nn.ModuleList]
        if len(block_lists) == 1 and not hasattr(self.base_model, "blocks"):
            # `setattr` would register the blocks, and so their parameters, under a second name.
            object.__setattr__(self.base_model, "blocks", block_lists[0])

    def _get_backbone_prefix(self) -> str:
        return "" if self.base_model is self else f"{self.base_model_prefix}."

    def _find_local_name(self, name: str, saved_prefix: str) -> str | None:
        """Return this model's name for a module of the saved model, whose head may differ, or `None` if it has none."""
        for local_name in (name, self._get_backbone_prefix() + name.removeprefix(saved_prefix)):
            with suppress(AttributeError):
                self.get_submodule(local_name)
                return local_name
        return None

    def update_config_from_layers(self) -> None:
        """Copy the records of the inserted modules to the config."""
        if issubclass(self.host_class, KANPreTrainedModel):
            super().update_config_from_layers()
        self.config.kanify = {
            "format_version": FORMAT_VERSION,
            "host_class": self.host_class.__name__,
            "backbone_prefix": self._get_backbone_prefix(),
            "replacements": describe_replacements(self),
            "base": getattr(self, BASE_ATTRIBUTE, None),
        }

    @classmethod
    def from_pretrained(cls, name_or_path: str | os.PathLike[str], *args: Any, **kwargs: Any) -> PreTrainedModel:
        """Load a converted model or an adapter. A missing function is an error, and a new head is initialized."""
        hub_arguments = {name: kwargs[name] for name in _HUB_ARGUMENTS if name in kwargs}
        fields, _ = PreTrainedConfig.get_config_dict(
            name_or_path, subfolder=kwargs.get("subfolder", ""), **hub_arguments
        )
        if fields.get("model_type") != MODEL_TYPE:
            raise KanzooError(f"{name_or_path} holds no converted model. Load it with transformers, and call kanify.")
        if fields.get("kanify", {}).get("is_adapter"):
            if not Path(name_or_path).is_dir():
                name_or_path = snapshot_download(
                    str(name_or_path), allow_patterns=["*.json", TENSOR_FILE], **hub_arguments
                )
            return cls._load_adapter(Path(name_or_path, kwargs.pop("subfolder", "")), **kwargs)
        if fields.get("architectures") == [cls.__name__] and not kwargs.get("ignore_mismatched_sizes"):
            return super().from_pretrained(name_or_path, *args, **kwargs)
        return cls._load_with_new_head(name_or_path, *args, **kwargs)

    @classmethod
    def _load_with_new_head(
        cls, name_or_path: str | os.PathLike[str], *args: Any, output_loading_info: bool = False, **kwargs: Any
    ) -> Any:
        load_leniently = super(KANPreTrainedModel, cls).from_pretrained
        model, loading_info = load_leniently(name_or_path, *args, output_loading_info=True, **kwargs)
        prefixes = tuple(f"{name}." for name, _ in find_replacements(model))
        lost_names = [name for name in loading_info["missing_keys"] if name.startswith(prefixes)]
        # The saved functions of the backbone must all have a module to load into.
        records = model.config.kanify
        for name in records["replacements"]:
            is_in_backbone = name.startswith(records["backbone_prefix"]) and not name.startswith("pooler.")
            if (
                is_in_backbone
                and ".pooler." not in name
                and not model._find_local_name(name, records["backbone_prefix"])
            ):
                lost_names.append(name)
        if lost_names or not prefixes:
            raise KanzooError(
                f"A {cls.__name__} cannot load the functions of the model at {name_or_path}. "
                "Load it with kanzoo.from_pretrained."
            )
        return (model, loading_info) if output_loading_info else model

    @classmethod
    def _load_adapter(
        cls, directory: Path, config: PreTrainedConfig | None = None, output_loading_info: bool = False, **kwargs: Any
    ) -> Any:
        """Load the base model by its Hub id, and apply the adapter in `directory`."""
        adapter = Adapter.read(directory)
        model_id = adapter.base["model_id"]
        if model_id is None:
            raise KanzooError(
                f"The adapter at {directory} names no base model on the Hub. Load the base model yourself, and call "
                "kanzoo.load_adapter(base_model, directory)."
            )
        config = config or cls.config_class.from_pretrained(directory)
        # The adapter holds the head if that has another shape, and `Adapter.apply` verifies every other tensor.
        kwargs |= {"ignore_mismatched_sizes": True, "use_safetensors": True}
        for name in ("adapter_kwargs", "revision", "_commit_hash"):  # These refer to the adapter, not to its base.
            kwargs.pop(name, None)
        config._commit_hash = None
        try:
            model, loading_info = cls.host_class.from_pretrained(
                model_id, config=config, output_loading_info=True, **kwargs
            )
        except OSError as error:
            raise KanzooError(
                f"The adapter at {directory} needs the base model {model_id}, which is not in the cache and cannot be "
                f"downloaded ({summarize_error(error)}). Load it once with access to the Hugging Face Hub."
            ) from error
        adapter.apply(model)
        convert_model_classes(model)
        model.name_or_path = model.config.name_or_path = str(directory)
        if (directory / GENERATION_CONFIG_NAME).is_file():
            model.generation_config = GenerationConfig.from_pretrained(directory)
        return (model, loading_info) if output_loading_info else model


def convert_model_classes(model: nn.Module) -> None:
    """Make each outermost transformers model in `model` that has inserted modules a `KanifiedModel`, in place."""
    if not isinstance(model, PreTrainedModel):
        for child in model.children():
            convert_model_classes(child)
    elif any(find_replacements(model)):
        if not isinstance(model, KanifiedModel):
            model.__class__ = _create_model_class(type(model))
        if not isinstance(model.config, _KanifiedConfigMixin):
            model.config.__class__ = _create_config_class(type(model.config))
        assert isinstance(model, KanifiedModel)
        model.expose_blocks()
        model.update_config_from_layers()


def find_kanified_class(fields: dict[str, Any]) -> type[KanifiedModel]:
    """Return the class of the converted model whose config.json has `fields`."""
    config_class = _find_host_config_class(fields)
    class_name = (fields.get("architectures") or [""])[0]
    for host_class in (getattr(transformers, class_name, None), *_find_auto_classes(config_class).values()):
        if (
            isinstance(host_class, type)
            and issubclass(host_class, PreTrainedModel)
            and host_class.__name__ == class_name
        ):
            return _create_model_class(host_class)
    raise KanzooError(
        f"This converted model is a {class_name!r}, which is not a class of transformers. Import the code that "
        "registers it with an Auto class, or store the model with kanzoo.save_adapter."
    )


def _find_host_config_class(fields: dict[str, Any]) -> type[PreTrainedConfig]:
    model_type = fields.get("host_model_type")
    if model_type not in transformers.CONFIG_MAPPING:
        raise KanzooError(
            f"This model was converted from a {model_type!r} model, which transformers does not know. "
            "Upgrade transformers, or import the code that registers that model."
        )
    return transformers.CONFIG_MAPPING[model_type]


def _find_auto_classes(config_class: type[PreTrainedConfig]) -> dict[Any, type[PreTrainedModel]]:
    """Return each `AutoModel...` class that supports `config_class`, with the model class that it selects."""
    model_classes = {}
    for name, auto_class in vars(modeling_auto).items():
        mapping = getattr(auto_class, "_model_mapping", None) if name.startswith("AutoModel") else None
        if mapping is not None and config_class in mapping:
            with suppress(ImportError, ValueError):  # The class needs a package that is not installed.
                model_class = mapping[config_class]
                if isinstance(model_class, type) and issubclass(model_class, PreTrainedModel):
                    model_classes[auto_class] = model_class
    return model_classes


def _cache_by_class[Result](function: Callable[[Any], Result]) -> Callable[[Any], Result]:
    """Apply `functools.cache`, whose own annotations reject a class as an argument."""
    return cache(function)


@_cache_by_class
def _define_config_class(host_class: type[PreTrainedConfig]) -> type[PreTrainedConfig]:
    # The name must differ from the host's, because the Auto classes also look a config class up by name.
    namespace = {"host_class": host_class, "__module__": __name__, "__init__": host_class.__init__}
    return type(f"Kanified{host_class.__name__}", (_KanifiedConfigMixin, host_class), namespace)


@_cache_by_class
def _create_config_class(host_class: type[PreTrainedConfig]) -> type[PreTrainedConfig]:
    """Return the converted config class, and register its model classes with the Auto classes."""
    config_class = _define_config_class(host_class)
    for auto_class, host_model_class in _find_auto_classes(host_class).items():
        auto_class._model_mapping.register(config_class, _create_model_class(host_model_class), exist_ok=True)
    return config_class


@_cache_by_class
def _create_model_class(host_class: type[PreTrainedModel]) -> type[KanifiedModel]:
    # transformers selects the loss, the attention kernels and the checkpoint key mapping by class name and module.
    namespace = {
        "host_class": host_class,
        "config_class": _define_config_class(host_class.config_class or PreTrainedConfig),
        "__module__": host_class.__module__,
    }
    return type(host_class.__name__, (KanifiedModel, host_class), namespace)


def _allocate_config(host_class: type[PreTrainedConfig]) -> PreTrainedConfig:
    return object.__new__(_create_config_class(host_class))


def _allocate_model(host_class: type[PreTrainedModel]) -> KanifiedModel:
    return object.__new__(_create_model_class(host_class))


AutoConfig.register(MODEL_TYPE, KanifiedConfig, exist_ok=True)
