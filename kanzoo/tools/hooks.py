"""Runs a model with forward hooks, and collects the inputs of its KAN layers."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn

from kanzoo.errors import KanzooError
from kanzoo.layers.base import FunctionLayer

# The limits on the rows that are collected for one layer. Wide layers keep fewer rows, to limit the memory.
MAX_SAMPLE_COUNT = 8192
_MIN_SAMPLE_COUNT = 256
_MAX_SAMPLE_NUMEL = 1 << 22

# A model's first argument, a mapping of its keyword arguments, or a function that takes the model and calls it.
ModelInputs = Tensor | ArrayLike | Mapping[str, Any] | Callable[[Any], Any]


def find_function_layers(model: nn.Module) -> dict[str, Any]:
    """Return each `FunctionLayer` that has univariate functions, by name."""
    layers = {
        name: module
        for name, module in model.named_modules()
        if isinstance(module, FunctionLayer) and module.is_univariate
    }
    if not layers:
        raise KanzooError(f"This {type(model).__name__} has no KAN layer with univariate functions.")
    return layers


def to_model_input(model: nn.Module, x: Tensor | ArrayLike) -> Tensor:
    """Convert an array, a data frame or a tensor to the model's device and, unless it holds token ids, its dtype."""
    parameter = next(model.parameters())
    try:
        tensor = x if isinstance(x, Tensor) else torch.from_numpy(np.array(x))
    except (TypeError, ValueError, RuntimeError) as error:
        raise KanzooError(f"The inputs must be an array of numbers: {error}") from error
    is_token_ids = not tensor.is_floating_point() and any(
        isinstance(module, nn.Embedding) for module in model.modules()
    )
    return tensor.detach().to(parameter.device, None if is_token_ids else parameter.dtype)


def call_model(model: nn.Module, inputs: ModelInputs) -> Tensor:
    """Return the model's first output, computed in evaluation mode without `torch.compile`."""
    with ExitStack() as stack:
        for module in model.modules():
            stack.callback(setattr, module, "training", module.training)
        stack.enter_context(torch.compiler.set_stance("force_eager"))
        model.eval()
        if isinstance(inputs, Mapping):
            output = model(**inputs)
        elif callable(inputs):
            output = inputs(model)
        else:
            output = model(to_model_input(model, inputs))
    return output if isinstance(output, Tensor) else output[0]


@contextmanager
def register_forward_hooks(layers: Mapping[str, nn.Module], callback: Callable[..., None]) -> Iterator[None]:
    """Call `callback(name, input, output)` after each forward pass of `layers` within the context."""
    with ExitStack() as stack:
        for name, layer in layers.items():
            handle = layer.register_forward_hook(lambda _, args, output, name=name: callback(name, args[0], output))
            stack.enter_context(handle)
        yield


@torch.no_grad()
def collect_layer_inputs(model: nn.Module, inputs: ModelInputs) -> dict[str, Tensor]:
    """Return `(rows, inputs)` samples of the basis inputs of each KAN layer that runs, including the extreme values."""
    layers = find_function_layers(model)
    chunks_by_layer: dict[str, list[Tensor]] = {}

    def record_input(name: str, x: Tensor, _: Tensor) -> None:
        rows = layers[name].get_basis_inputs(x)
        if not rows.isfinite().all():
            raise KanzooError(f"The inputs give NaN or infinite values at {name or 'the layer'}. Remove those rows.")
        chunks_by_layer.setdefault(name, []).append(_subsample_rows(rows))

    with register_forward_hooks(layers, record_input):
        call_model(model, inputs)
    samples = {name: _subsample_rows(torch.cat(chunks)) for name, chunks in chunks_by_layer.items()}
    if any(len(rows) == 0 for rows in samples.values()):
        raise KanzooError("The inputs are empty. Pass at least one example.")
    return samples


def _subsample_rows(rows: Tensor) -> Tensor:
    """Return a copy of `rows`, or if there are too many, a fixed random subset and the columns' minima and maxima."""
    max_row_count = min(MAX_SAMPLE_COUNT, max(_MIN_SAMPLE_COUNT, _MAX_SAMPLE_NUMEL // rows.shape[1]))
    if len(rows) <= max_row_count:
        return rows.clone()
    indices = torch.randperm(len(rows), generator=torch.Generator().manual_seed(0), device="cpu")[: max_row_count - 2]
    return torch.cat([rows[indices.to(rows.device)], torch.stack(rows.aminmax(dim=0))])
