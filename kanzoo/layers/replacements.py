"""The modules that `kanify` and `distil` insert into a host model, and the JSON records that rebuild them."""

import copy
from collections.abc import Iterator, Mapping
from typing import Any, cast

import torch
from torch import Tensor, nn

from kanzoo.errors import KanzooError
from kanzoo.layers.activation import KANActivation
from kanzoo.layers.base import FunctionLayer
from kanzoo.layers.feedforward import FeedForward, FeedForwardFactory
from kanzoo.layers.masks import create_masks, list_masked_layers

# A record has a `kind`. `"functions"` replaces an activation, `"residual"` is added to the output of an activation that
# has no formula in kanzoo, and `"dense"` replaces a feed-forward block.
Record = dict[str, Any]

_RESIDUAL_NAME = "learned_residual"


class ActivationDispatcher(nn.ModuleList):
    """Replaces an activation that works in place, or that its parent calls on inputs of several widths.

    Args:
        functions: One `KANActivation` for each width. An input goes to the first that fits its shape.
        inplace: Whether to write the result into the input. The host may depend on that side effect.
    """

    def __init__(self, functions: list[KANActivation], inplace: bool = False) -> None:
        super().__init__(functions)
        self.inplace = inplace

    def forward(self, x: Tensor) -> Tensor:
        for function in cast("list[KANActivation]", self):
            if -x.ndim <= function.channel_dim < x.ndim and x.shape[function.channel_dim] == function.num_features:
                return x.copy_(function(x.clone())) if self.inplace else function(x)
        widths = ", ".join(f"{function.num_features} features on axis {function.channel_dim}" for function in self)
        raise KanzooError(f"This converted activation takes {widths}, but got shape {tuple(x.shape)}.")


def insert_replacement(model: nn.Module, name: str, record: Record) -> None:
    """Build the module that `record` describes, and install it at the submodule `name` of `model`."""
    parameter = _find_nearest_parameter(model, name)
    with torch.device(parameter.device):
        replacement = _build_module(record).to(parameter.dtype).train(model.get_submodule(name).training)
    create_masks(replacement, record.get("masked_layers", ()))
    install_replacement(model, name, replacement, record["kind"])


def install_replacement(model: nn.Module, name: str, replacement: nn.Module, kind: str) -> None:
    """Replace the submodule `name` of `model`, or for the `kind` `"residual"` add to its output."""
    replacement.replacement_kind = kind  # type: ignore[assignment]
    if kind != "residual":
        model.set_submodule(name, replacement)
        return
    # The original stays, so that its parameters keep their names. It may also be registered under other names.
    activation = copy_with_shared_tensors(model.get_submodule(name))
    activation.add_module(_RESIDUAL_NAME, replacement)
    if getattr(activation, "inplace", False):
        activation.inplace = False  # type: ignore[assignment]
    activation.register_forward_hook(_add_residual)
    model.set_submodule(name, activation)


def copy_with_shared_tensors(module: nn.Module) -> nn.Module:
    """Return a deep copy of `module` that has the same parameter and buffer objects."""
    return copy.deepcopy(module, {id(tensor): tensor for tensor in (*module.parameters(), *module.buffers())})


def _find_nearest_parameter(model: nn.Module, name: str) -> Tensor:
    """Return a floating-point parameter of the closest ancestor of `name` that has one, for its device and dtype."""
    while name:
        name = name.rpartition(".")[0]
        for parameter in model.get_submodule(name).parameters():
            if parameter.is_floating_point():
                return parameter
    return torch.empty(0)


def _build_module(record: Record) -> nn.Module:
    if record["kind"] == "dense":
        factory = FeedForwardFactory(record["model_size"], record["basis"], record["options"], bias=record["bias"])
        return factory.build_block("dense", record["hidden_size"])
    functions = [KANActivation(**arguments) for arguments in record["functions"]]
    if len(functions) == 1 and not record["inplace"]:
        return functions[0]
    return ActivationDispatcher(functions, record["inplace"])


def _add_residual(activation: nn.Module, inputs: tuple[Tensor], output: Tensor) -> Tensor:
    return output + getattr(activation, _RESIDUAL_NAME)(inputs[0])


def find_replacements(model: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    """Yield each module that `insert_replacement` inserted into `model`, with its name."""
    for name, module in model.named_modules():
        if hasattr(module, "replacement_kind"):
            yield name, module


def describe_replacements(model: nn.Module) -> dict[str, Record]:
    """Return the records that rebuild the inserted modules of `model` with their current grids, by name."""
    return {
        name.removesuffix(f".{_RESIDUAL_NAME}"): _describe_module(module) | _describe_masks(module)
        for name, module in find_replacements(model)
    }


def _describe_masks(module: nn.Module) -> Record:
    names = list_masked_layers(module)
    return {"masked_layers": names} if names else {}


def _describe_module(module: nn.Module) -> Record:
    if isinstance(module, FeedForward):
        layer = cast("FunctionLayer", module.up)
        return {
            "kind": "dense",
            "model_size": layer.in_features,
            "hidden_size": layer.out_features,
            "bias": layer.bias is not None,
            "basis": layer.basis_name,
            "options": layer.get_options(),
        }
    functions = [
        {
            "num_features": function.num_features,
            "channel_dim": function.channel_dim,
            "groups": function.groups,
            "init": function.init,
            "basis": function.basis_name,
            **function.get_options(),
        }
        for function in module.modules()
        if isinstance(function, KANActivation)
    ]
    return {"kind": module.replacement_kind, "inplace": getattr(module, "inplace", False), "functions": functions}


def get_host_tensors(model: nn.Module, state_dict: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Return the entries of `state_dict` that do not belong to an inserted module of `model`."""
    prefixes = tuple(f"{name}." for name, _ in find_replacements(model))
    return {name: tensor for name, tensor in state_dict.items() if not name.startswith(prefixes)}
