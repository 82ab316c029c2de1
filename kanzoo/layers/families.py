"""Selects the options and the layer class for any basis name, including `"rational"` and `"wavkan"`."""

from dataclasses import asdict, dataclass
from typing import Any

from kanzoo.bases import create_basis
from kanzoo.bases.mother_wavelets import WAVELETS
from kanzoo.bases.registry import RATIONAL, WAVKAN, create_from_options, is_nonlinear_basis
from kanzoo.errors import check_choice
from kanzoo.layers.linear import KANLinear
from kanzoo.layers.wavkan import WavKANLinear

DenseLayer = KANLinear | WavKANLinear


@dataclass(frozen=True)
class _RationalOptions:
    """The rational function has no options."""


@dataclass(frozen=True)
class _WavKANOptions:
    wavelet: str = "mexican_hat"

    def __post_init__(self) -> None:
        check_choice("wavelet", self.wavelet, WAVELETS)


_NONLINEAR_OPTION_CLASSES: dict[str, type] = {RATIONAL: _RationalOptions, WAVKAN: _WavKANOptions}


def resolve_basis_options(basis: str, options: dict[str, Any]) -> dict[str, Any]:
    """Validate the `options` of `basis`, and return them with defaults filled in, as JSON types."""
    if is_nonlinear_basis(basis):
        return asdict(create_from_options(_NONLINEAR_OPTION_CLASSES[basis], basis, options))
    return create_basis(basis, **options).get_options()


def get_activation_options(options: dict[str, Any]) -> dict[str, Any]:
    """Return the basis options that `KANActivation` takes: all except `base`, which its `init` replaces."""
    return {name: value for name, value in options.items() if name != "base"}


def create_edge_layer(
    in_features: int, out_features: int, bias: bool, basis: str, options: dict[str, Any]
) -> DenseLayer:
    """Create a layer with a learnable function on every edge."""
    if basis == WAVKAN:
        return WavKANLinear(in_features, out_features, bias=bias, **resolve_basis_options(basis, options))
    return KANLinear(in_features, out_features, bias, basis=basis, **options)
