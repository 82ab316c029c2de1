"""Converts any model to a KAN model whose learned functions are initialized to its activations."""

import copy
import logging
from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from kanzoo.bases.registry import RATIONAL
from kanzoo.errors import KanzooError, summarize_error
from kanzoo.layers.families import resolve_basis_options
from kanzoo.layers.replacements import insert_replacement
from kanzoo.models.adapter_files import record_base_model
from kanzoo.models.kanified import convert_model_classes
from kanzoo.tools.activation_search import TargetModules, find_activation_sites
from kanzoo.tools.example_inputs import list_example_arguments

logger = logging.getLogger(__name__)

ExampleInputs = tuple[Any, ...] | Tensor | Mapping[str, Any]


def kanify[Model: nn.Module](
    model: Model,
    *,
    target_modules: TargetModules | None = None,
    example_inputs: ExampleInputs | None = None,
    basis: str = "bspline",
    groups: int | None = None,
    **options: Any,
) -> Model:
    """Return a copy of a model in which learned functions replace the activation modules. The outputs are the same.

    Args:
        model: Any `nn.Module`. It is not modified.
        target_modules: The activations to convert: a list of classes, of names or their last components, or of
            regular expressions for whole names. The default is every activation module, except a final sigmoid, tanh
            or softplus.
        example_inputs: A tuple of positional inputs, or a mapping of keyword inputs, for one forward pass, which gives
            the width and the channel axis of each activation. It is optional for a transformers model.
        basis: The basis of the learned functions: a name from `list_bases()`.
        groups: The number of functions for each activation. Each applies to a contiguous group of channels. The
            default is one function per channel.
        **options: The options of `basis`, such as `grid_size`.

    Returns:
        An instance of the class of `model`, with its parameter names, device, dtype and training mode. A transformers
        model saves its functions in `save_pretrained`, and `kanzoo.from_pretrained` restores them.

    Raises:
        KanzooError: If the model has no activation module, or the forward pass fails.
    """
    if not isinstance(model, nn.Module):
        raise KanzooError(f"kanify takes an nn.Module, not a {type(model).__name__}.")
    if basis == RATIONAL:
        raise KanzooError(
            "kanify does not support basis='rational': a rational function only approximates an activation, "
            "so it would change the outputs."
        )
    resolve_basis_options(basis, options)
    converted = copy.deepcopy(model)
    with torch.random.fork_rng([]):
        sites = find_activation_sites(converted, target_modules, partial(run_example, example_inputs=example_inputs))
    unused_names = [name for name, site in sites.items() if not site.layouts]
    if len(unused_names) == len(sites):
        raise KanzooError(
            f"No activation module of this {type(model).__name__} ran on the example inputs. "
            "Pass example_inputs that reach one."
        )
    if unused_names:
        logger.warning(
            "%d activation(s), such as %s, did not run on the example inputs, and were not converted. "
            "To convert them, pass example_inputs that reach them.",
            len(unused_names),
            unused_names[0],
        )
    record_base_model(converted)
    for name, site in sites.items():
        arguments = {"groups": groups, "init": site.formula or "zero", "basis": basis, **options}
        if functions := [layout._asdict() | arguments for layout in site.layouts]:
            kind = "residual" if site.formula is None else "functions"
            inplace = site.inplace and site.formula is not None
            insert_replacement(converted, name, {"kind": kind, "inplace": inplace, "functions": functions})
    convert_model_classes(converted)
    return converted


def run_example(model: nn.Module, example_inputs: ExampleInputs | None = None) -> Any:
    """Return the output for `example_inputs`, or else on the first synthetic input that the model accepts."""
    candidates: list[ExampleInputs] = []
    if example_inputs is not None:
        candidates = [example_inputs]
    elif isinstance(model, PreTrainedModel):
        candidates = [*list_example_arguments(model)]
    last_error = None
    for inputs in candidates:
        try:
            if isinstance(inputs, Mapping):
                return model(**inputs)
            return model(*(inputs if isinstance(inputs, tuple | list) else (inputs,)))
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # The host's code may raise any type.
            last_error = error
    cause = "" if last_error is None else f", and it failed ({summarize_error(last_error)})"
    raise KanzooError(
        f"kanify needs one forward pass of this {type(model).__name__}{cause}. "
        "Pass example_inputs, a tuple of positional inputs that it accepts, such as (x,)."
    ) from last_error
