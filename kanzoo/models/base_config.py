"""The base classes of kanzoo's configs, which add validation and a format version to transformers' config."""

import json
import os
from dataclasses import fields
from typing import Any, ClassVar

from transformers import PreTrainedConfig

from kanzoo.bases.registry import to_builtin_value
from kanzoo.errors import KanzooError, check_int, create_unknown_name_error
from kanzoo.layers.families import resolve_basis_options
from kanzoo.models.remote_code import InstalledCodeMixin, create_auto_map, write_stub_module
from kanzoo.plugins import report_missing_plugin

FORMAT_VERSION = 1

# Constructor arguments that are valid although they are not dataclass fields.
_EXTRA_CONFIG_KEYS = (
    "attn_implementation",
    "auto_map",
    "experts_implementation",
    "model_type",
    "name_or_path",
    "num_labels",
    "output_attentions",
    "rope_scaling",
    "rope_theta",
    "torch_dtype",
    "training_progress",
)


class CheckedConfig(InstalledCodeMixin, PreTrainedConfig):
    """A config that rejects unknown keys, invalid values and a `format_version` newer than `FORMAT_VERSION`."""

    format_version: int = FORMAT_VERSION

    # The maximum of each field that must be a positive integer.
    size_limits: ClassVar[dict[str, int]] = {}

    def __post_init__(self, **kwargs: Any) -> None:
        if not isinstance(self.format_version, int) or self.format_version > FORMAT_VERSION:
            raise KanzooError(
                f"This model is saved in format {self.format_version}, but this version of kanzoo reads formats up to "
                f"{FORMAT_VERSION}: upgrade kanzoo."
            )
        # Only a saved config has a `transformers_version`. Its keys are not checked, because other tools add to them.
        if self.transformers_version is None:
            for key in kwargs:
                if not key.startswith("_") and key not in _EXTRA_CONFIG_KEYS:
                    field_names = [field.name for field in fields(self)]
                    raise create_unknown_name_error(f"{type(self).__name__} key", key, field_names)
            self.resolve_fields()
        else:
            with report_missing_plugin("This model"):
                self.resolve_fields()
        super().__post_init__(**kwargs)

    def __setattr__(self, name: str, value: object) -> None:
        # NumPy values cannot be saved as JSON.
        items = value if isinstance(value, list) else [value]
        if any(hasattr(item, "tolist") for item in items):
            value = json.loads(json.dumps(to_builtin_value(value)))
        super().__setattr__(name, value)

    def save_pretrained(self, save_directory: str | os.PathLike[str], *args: Any, **kwargs: Any) -> None:
        """Write config.json, and the stub module with which `trust_remote_code=True` finds kanzoo's classes.

        Args:
            save_directory: The output directory. It is created if it does not exist.
            *args: Passed to `transformers.PreTrainedConfig.save_pretrained`.
            **kwargs: Passed to `transformers.PreTrainedConfig.save_pretrained`.
        """
        self.auto_map = create_auto_map(type(self).__name__, *(self.architectures or ()))
        write_stub_module(save_directory)
        super().save_pretrained(save_directory, *args, **kwargs)

    def resolve_fields(self) -> None:
        """Validate the fields and store computed defaults, so that a later default cannot change a saved model."""
        for name, limit in self.size_limits.items():
            check_int(name, getattr(self, name), 1, limit)


class BasisConfig(CheckedConfig):
    """The config of a model whose KAN layers all have the same `basis` and `basis_options`."""

    basis: str = "bspline"
    basis_options: dict[str, Any] | None = None

    def resolve_fields(self) -> None:
        super().resolve_fields()
        self.basis_options = resolve_basis_options(self.basis, self.basis_options or {})

    def _expand_pattern[Value](
        self, field_name: str, value: Value | list[Value], length: int, plural_noun: str
    ) -> list[Value]:
        """Repeat a single value, or a list of values, to `length` entries. The two names are for the error message."""
        pattern = list(value) if isinstance(value, list | tuple) else [value]
        if not pattern or length % len(pattern):
            raise KanzooError(
                f"{field_name} lists {len(pattern)} entries for {length} {plural_noun}: "
                f"list {length} entries, or a pattern whose length divides {length}."
            )
        return pattern * (length // len(pattern))
