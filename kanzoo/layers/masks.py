"""Recreates the masks of pruned KAN layers, which a saved model has and a newly constructed model lacks."""

from collections.abc import Collection, Iterator

from torch import nn

from kanzoo.layers.base import FunctionLayer


def list_masked_layers(model: nn.Module, prefix: str = "") -> list[str]:
    """Return the names of the KAN layers that have a mask, without the leading `prefix`.

    With the backbone's name as `prefix`, a model and its backbone, which share a config, give the same names.
    """
    return [name for name, layer in _iterate_layers(model, prefix) if layer.mask is not None]


def create_masks(model: nn.Module, names: Collection[str], prefix: str = "") -> None:
    """Give a mask to each layer in `names`, which is a result of `list_masked_layers`."""
    for name, layer in _iterate_layers(model, prefix):
        if name in names:
            layer.create_mask()


def _iterate_layers(model: nn.Module, prefix: str) -> Iterator[tuple[str, FunctionLayer]]:
    for name, module in model.named_modules():
        if isinstance(module, FunctionLayer):
            yield name.removeprefix(prefix), module
