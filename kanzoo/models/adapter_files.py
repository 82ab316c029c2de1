"""Reads and writes adapters: the tensors in which a converted model differs from its base model."""

import json
import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from kanzoo.errors import KanzooError, summarize_error
from kanzoo.layers.replacements import Record, describe_replacements, get_host_tensors, insert_replacement

FORMAT_VERSION = 1
MANIFEST_FILE = "kanzoo_adapter.json"
TENSOR_FILE = "kanzoo_adapter.safetensors"
# The attribute of a converted model that holds `{"model_id", "checksums"}` of the model that it was.
BASE_ATTRIBUTE = "kanify_base"

# A tensor has a checksum in each of these, so that casting a model does not count as training it.
_CHECKSUM_DTYPES = (torch.float32, torch.bfloat16, torch.float16)


def compute_checksum(tensor: Tensor, dtype: torch.dtype = torch.float32) -> str:
    """Return the CRC-32 of the values of `tensor` in `dtype`."""
    if tensor.is_meta:
        return "meta"
    values = tensor.detach().to("cpu", dtype).contiguous().flatten()
    return f"{zlib.crc32(values.view(torch.uint8).numpy().data):08x}"


def get_unique_tensors(model: nn.Module) -> dict[str, Tensor]:
    """Return the tensors of the model's state dict. A tied tensor appears once, under its first name."""
    entries: dict[int, tuple[str, Tensor]] = {}
    for name, tensor in model.state_dict(keep_vars=True).items():
        if isinstance(tensor, Tensor):
            entries.setdefault(id(tensor), (name, tensor))
    return dict(entries.values())


def record_base_model(model: nn.Module) -> None:
    """Store the Hub id and the current checksums of `model` on it, unless an earlier conversion did."""
    if getattr(model, BASE_ATTRIBUTE, None):
        return
    checksums = {
        name: " ".join(compute_checksum(tensor, dtype) for dtype in _CHECKSUM_DTYPES)
        for name, tensor in get_unique_tensors(model).items()
    }
    model_id = getattr(model, "name_or_path", None)
    is_hub_id = isinstance(model_id, str) and model_id.count("/") <= 1 and not Path(model_id).exists()
    setattr(model, BASE_ATTRIBUTE, {"model_id": model_id if is_hub_id else None, "checksums": checksums})


def _matches_checksums(tensor: Tensor, checksums: str, dtype: torch.dtype) -> bool:
    """Return whether `tensor` has the recorded values, at the precision of `dtype`."""
    index = _CHECKSUM_DTYPES.index(dtype) if dtype in _CHECKSUM_DTYPES else 0
    return checksums.split()[index : index + 1] == [compute_checksum(tensor, _CHECKSUM_DTYPES[index])]


def check_format_version(version: int, source: object) -> None:
    if version > FORMAT_VERSION:
        raise KanzooError(
            f"{source} is in format {version}, and this kanzoo reads up to {FORMAT_VERSION}: upgrade kanzoo."
        )


@dataclass(frozen=True)
class Adapter:
    """The difference between a converted model and its base model.

    Attributes:
        base: The Hub id and the checksums of the base model.
        replacements: The records of the inserted modules, by name.
        tensors: The tensors of those modules, and the host's tensors that differ from the base model's.
        required_names: The names of the tensors that the base model supplies.
    """

    base: dict[str, Any]
    replacements: dict[str, Record]
    tensors: dict[str, Tensor]
    required_names: list[str]

    @classmethod
    def extract(cls, model: nn.Module) -> Self:
        """Return the adapter of a model that `kanify` converted."""
        base = getattr(model, BASE_ATTRIBUTE, None)
        if not base:
            raise KanzooError(
                f"This {type(model).__name__} has no record of a base model. Pass a model that kanify returned."
            )
        tensors = get_unique_tensors(model)
        unchanged_names = [
            name
            for name, tensor in get_host_tensors(model, tensors).items()
            if _matches_checksums(tensor, base["checksums"].get(name, ""), tensor.dtype)
        ]
        for name in unchanged_names:
            del tensors[name]
        return cls(base, describe_replacements(model), tensors, unchanged_names)

    def write(self, directory: Path) -> None:
        save_file(
            {name: tensor.detach().contiguous() for name, tensor in self.tensors.items()}, directory / TENSOR_FILE
        )
        manifest = {
            "format_version": FORMAT_VERSION,
            "base": self.base,
            "replacements": self.replacements,
            "tensor_names": list(self.tensors),
            "required_names": self.required_names,
        }
        (directory / MANIFEST_FILE).write_text(json.dumps(manifest, indent=1))

    @classmethod
    def read(cls, directory: Path) -> Self:
        if not (directory / MANIFEST_FILE).is_file():
            raise KanzooError(f"{directory} is not an adapter directory: it contains no {MANIFEST_FILE}.")
        try:
            manifest = json.loads((directory / MANIFEST_FILE).read_text())
            check_format_version(manifest["format_version"], f"The adapter at {directory}")
            stored_tensors = load_file(directory / TENSOR_FILE)
            tensors = {name: stored_tensors[name] for name in manifest["tensor_names"]}
            adapter = cls(manifest["base"], manifest["replacements"], tensors, manifest["required_names"])
        except (OSError, json.JSONDecodeError, UnicodeError, KeyError, TypeError, SafetensorError) as error:
            raise KanzooError(f"The adapter at {directory} is damaged: {summarize_error(error)}") from error
        for name, tensor in tensors.items():
            if not tensor.isfinite().all():
                raise KanzooError(f"The adapter at {directory} is not finite: {name} holds NaN or infinity.")
        return adapter

    def apply(self, model: nn.Module) -> None:
        """Insert the modules into the base `model`, and load the tensors. Raise if it is another model."""
        for name, record in self.replacements.items():
            try:
                model.get_submodule(name)
            except AttributeError as error:
                raise self._create_mismatch_error(model, f"has no module {name}") from error
            insert_replacement(model, name, record)
        tensors = get_unique_tensors(model)
        expected_names = {*self.tensors, *self.required_names}
        if missing_names := expected_names - tensors.keys():
            raise self._create_mismatch_error(model, f"has no tensor {min(missing_names)}")
        if extra_names := tensors.keys() - expected_names:
            raise self._create_mismatch_error(model, f"has the additional tensor {min(extra_names)}")
        for name in self.required_names:
            checksums = self.base["checksums"][name]
            # Either model may have been loaded at a lower precision.
            if not any(_matches_checksums(tensors[name], checksums, dtype) for dtype in _CHECKSUM_DTYPES):
                raise self._create_mismatch_error(model, f"has different values in {name}")
        self._load_tensors(model, tensors)
        setattr(model, BASE_ATTRIBUTE, self.base)

    @torch.no_grad()
    def _load_tensors(self, model: nn.Module, targets: Mapping[str, Tensor]) -> None:
        for name, tensor in self.tensors.items():
            if targets[name].shape != tensor.shape:
                shapes = f"{tuple(targets[name].shape)} instead of {tuple(tensor.shape)}"
                raise self._create_mismatch_error(model, f"has the shape {shapes} in {name}")
            targets[name].copy_(tensor)

    def _create_mismatch_error(self, model: nn.Module, problem: str) -> KanzooError:
        return KanzooError(
            f"The adapter is for another base model: this {type(model).__name__} {problem}. "
            f"Load it into {self.base['model_id'] or 'the model that was passed to kanify'}."
        )
