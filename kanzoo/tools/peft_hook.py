"""Extends PEFT with `kanzoo.tools.lora` once both are imported, in either order. It never imports PEFT itself."""

import importlib
import logging
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, SourceFileLoader
from types import ModuleType

logger = logging.getLogger(__name__)


def _extend_peft() -> None:
    try:
        importlib.import_module("kanzoo.tools.lora")
    except (ImportError, AttributeError) as error:
        logger.warning(f"LoRA will skip KAN layers, because this version of PEFT is not supported ({error}).")


class _PeftLoader(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        _extend_peft()


class _PeftFinder:
    """An entry of `sys.meta_path` that makes `_PeftLoader` load the package `peft`, and ignores other modules."""

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name != "peft":
            return None
        specs = (
            finder.find_spec(name, path, target) for finder in sys.meta_path if not isinstance(finder, _PeftFinder)
        )
        spec = next(filter(None, specs), None)
        if spec is not None and isinstance(spec.loader, SourceFileLoader):
            spec.loader = _PeftLoader(name, spec.loader.path)
        return spec


def install_peft_hook() -> None:
    """Extend PEFT now if it is imported, or else when it is."""
    if sys.modules.get("peft") is None:
        sys.meta_path.insert(0, _PeftFinder())
    else:
        _extend_peft()
