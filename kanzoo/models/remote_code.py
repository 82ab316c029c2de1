"""Lets a program that has not imported kanzoo load a saved model, with `trust_remote_code=True`."""

import os
from pathlib import Path

_STUB_MODULE_NAME = "modeling_kanzoo"
_STUB_MODULE_SOURCE = '''"""This model's code is the kanzoo package, which must be installed."""

from kanzoo import *  # noqa: F403
'''
_AUTO_CLASS_BY_SUFFIX = {
    "ForCausalLM": "AutoModelForCausalLM",
    "ForImageClassification": "AutoModelForImageClassification",
    "ImageProcessor": "AutoImageProcessor",
    "Config": "AutoConfig",
}


def create_auto_map(*class_names: str) -> dict[str, str]:
    """Return the `auto_map` that points each class's transformers auto class to the stub module."""
    return {_find_auto_class(name): f"{_STUB_MODULE_NAME}.{name}" for name in class_names}


def _find_auto_class(class_name: str) -> str:
    for suffix, auto_class in _AUTO_CLASS_BY_SUFFIX.items():
        if class_name.endswith(suffix):
            return auto_class
    return "AutoModel"


def write_stub_module(directory: str | os.PathLike[str]) -> None:
    """Write the module that re-exports the installed kanzoo package."""
    Path(directory).mkdir(parents=True, exist_ok=True)
    Path(directory, f"{_STUB_MODULE_NAME}.py").write_text(_STUB_MODULE_SOURCE)


class InstalledCodeMixin:
    """Stops transformers from treating a class as remote code. List it before the transformers base class."""

    @classmethod
    def register_for_auto_class(cls, *_: object, **__: object) -> None:
        """Do nothing. A registered class would copy its source files into every directory that it saves."""
