"""Typed accessors for the layers that `kanzoo.science` works on."""

from typing import cast

from kanzoo.bases.bspline import BSpline
from kanzoo.layers.base import FunctionLayer
from kanzoo.layers.linear import KANLinear
from kanzoo.layers.stack import StackLayer
from kanzoo.models.kan import KAN

# A module with learned univariate functions, or the `StackLayer` that contains one.
type ScoredLayer = FunctionLayer | StackLayer


def get_stack_layers(model: KAN) -> list[StackLayer]:
    return cast(list[StackLayer], list(model.layers))


def get_linear_edges(model: KAN) -> list[KANLinear]:
    """Return the `edges` module of each layer. The caller ensures that none of them is a `WavKANLinear`."""
    return [cast(KANLinear, layer.edges) for layer in get_stack_layers(model)]


def get_spline_basis(layer: FunctionLayer) -> BSpline:
    """Return `layer.basis`. The caller ensures that it is a spline."""
    return cast(BSpline, layer.basis)
