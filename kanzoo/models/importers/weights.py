"""Reads a state dict saved by another KAN library, and converts its tensors to kanzoo's layout."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors.torch import load_file
from torch import Tensor

from kanzoo.errors import KanzooError
from kanzoo.layers.stack import LayerSpec

# The maximum deviation of uniform knots, as a fraction of their spacing.
_UNIFORM_KNOT_TOLERANCE = 1e-6
_MAX_LISTED_KEYS = 3


class ImportedLayer(NamedTuple):
    """The spec of a `StackLayer`, and its state dict."""

    spec: LayerSpec
    tensors: dict[str, Tensor]


@dataclass
class SourceWeights:
    """A state dict from which each tensor is removed when it is read, so that unused tensors can be detected."""

    path: Path
    tensors: dict[str, Tensor]
    dtype: torch.dtype

    @classmethod
    def from_file(cls, path: Path) -> "SourceWeights":
        """Load the only state dict in the file at `path`, which may omit the `_state` suffix that pykan appends."""
        if not path.is_file():
            if not Path(f"{path}_state").is_file():
                raise KanzooError(f"There is no file at {path}, nor at {path}_state.")
            path = Path(f"{path}_state")
        try:
            content = load_file(path) if path.suffix == ".safetensors" else torch.load(path, "cpu", weights_only=True)
        except Exception as error:  # a file in another format can raise any exception type
            raise KanzooError(
                f"{path} is damaged, or holds Python objects other than tensors. "
                "Save it with torch.save(model.state_dict(), path)."
            ) from error
        # A training checkpoint stores the state dict under one of its keys.
        candidates = [content, *content.values()] if isinstance(content, dict) else []
        state_dicts = [candidate for candidate in candidates if _is_state_dict(candidate)]
        if len(state_dicts) != 1:
            raise KanzooError(f"{path} holds {len(state_dicts)} state dicts: save exactly one.")
        tensors = dict(state_dicts[0])
        has_float64 = any(tensor.dtype == torch.float64 for tensor in tensors.values())
        return cls(path, tensors, torch.float64 if has_float64 else torch.float32)

    def find_prefixes(self, suffix: str) -> list[str]:
        """Return the prefix of each key that ends with `suffix`, in layer order."""
        prefixes = [key.removesuffix(suffix) for key in self.tensors if key == suffix or key.endswith(f".{suffix}")]
        differ_only_in_indices = len({re.sub(r"\d+", "#", prefix) for prefix in prefixes}) == 1
        if differ_only_in_indices:
            prefixes.sort(key=lambda prefix: [int(index) for index in re.findall(r"\d+", prefix)])
        return prefixes

    def pop_tensor(self, key: str) -> Tensor:
        """Remove a tensor and return it as float64, so that combining it with others adds no rounding error."""
        if key not in self.tensors:
            raise KanzooError(f"{self.path} lacks the tensor {key}.")
        return self.tensors.pop(key).detach().double()

    def pop_optional_tensor(self, key: str) -> Tensor | None:
        return self.pop_tensor(key) if key in self.tensors else None

    def check_all_tensors_used(self, source: str) -> None:
        if self.tensors:
            unused_keys = ", ".join(list(self.tensors)[:_MAX_LISTED_KEYS])
            raise KanzooError(
                f"{self.path} also holds {unused_keys}, which no {source} layer has. "
                "Save the state dict of each KAN submodule separately, and import those files."
            )


def pack_basis_major(coefficients: Tensor, base_weight: Tensor | None = None) -> Tensor:
    """Return the `KANLinear` weight for `(out, in, functions)` coefficients and an `(out, in)` base weight."""
    if base_weight is not None:
        coefficients = torch.cat([base_weight[..., None], coefficients], dim=2)
    return coefficients.mT.flatten(1)


def select_spline_basis(
    knots: Tensor, function_count: int, base: str | None
) -> tuple[str, dict[str, Any], dict[str, Tensor]]:
    """Return the basis name, options and tensors for `function_count` B-splines on `(in, knot_count)` knots.

    The basis is `bspline`, which is faster, if all inputs have the same uniform knots. Otherwise it is
    `uneven_bspline`.
    """
    if not knots.isfinite().all() or (knots.diff() < 0).any():
        raise KanzooError("The file is damaged: its spline knots are not finite and in ascending order.")
    knot_count = knots.shape[1]
    degree = knot_count - function_count - 1
    options = {"base": base, "degree": degree, "grid_size": function_count - degree}
    uniform_knots = torch.linspace(knots[0, 0].item(), knots[0, -1].item(), knot_count, dtype=knots.dtype, device="cpu")
    spacing = uniform_knots[1] - uniform_knots[0]
    if (knots - uniform_knots).abs().max() < _UNIFORM_KNOT_TOLERANCE * spacing:
        grid_range = [uniform_knots[degree].item(), uniform_knots[function_count].item()]
        return "bspline", options | {"grid_range": grid_range}, {}
    return "uneven_bspline", options, {"edges.knots": knots}


def _is_state_dict(value: object) -> bool:
    return (
        isinstance(value, dict)
        and len(value) > 0
        and all(isinstance(key, str) and isinstance(tensor, Tensor) for key, tensor in value.items())
    )
