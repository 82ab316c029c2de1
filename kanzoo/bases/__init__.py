"""The basis contract, the registry and the built-in bases."""

from kanzoo.bases import (  # noqa: F401  (importing a module registers its basis)
    bernstein,
    bspline,
    chebyshev,
    chebyshev2,
    cosine,
    fourier,
    gram,
    hermite,
    jacobi,
    legendre,
    monomial,
    rbf,
    uneven_bspline,
    wavelet,
)
from kanzoo.bases.activations import BASE_ACTIVATIONS
from kanzoo.bases.contract import Basis
from kanzoo.bases.registry import create_basis, list_bases, register_basis

__all__ = ["BASE_ACTIVATIONS", "Basis", "create_basis", "list_bases", "register_basis"]
