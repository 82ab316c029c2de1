"""Counts the inputs of a model's KAN layers that lie outside their grids."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from kanzoo.layers.base import BasisModule
from kanzoo.layers.linear import ProductLayer
from kanzoo.tools.hooks import register_forward_hooks


@contextmanager
def count_out_of_range(model: nn.Module) -> Iterator[Tensor]:
    """Count the inputs that the layers with a `grid_range` receive within the context.

    Yields:
        A tensor of shape `(2,)` that is updated in place: the number of inputs outside the grid, and the total number.
    """
    layers = {
        name: module
        for name, module in model.named_modules()
        if isinstance(module, BasisModule) and module.is_univariate and "grid_range" in module.get_options()
    }
    counts = torch.zeros(2, dtype=torch.long, device=next(model.parameters()).device)

    def record_input(name: str, x: Tensor, _: Tensor) -> None:
        layer = layers[name]
        # The basis inputs of a convolution include its padding.
        rows = layer.to_channel_rows(x) if isinstance(layer, ProductLayer) else layer.get_basis_inputs(x)
        counts[0] += layer.basis.is_off_grid(rows, layer.knots).count_nonzero()
        counts[1] += rows.numel()

    with register_forward_hooks(layers, record_input):
        yield counts
