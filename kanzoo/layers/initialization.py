"""Variance-preserving initial weights, derived from the basis by quadrature."""

from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from kanzoo.bases import Basis
from kanzoo.ops.precision import to_compute_dtype

_QUADRATURE_LIMIT = 6
_QUADRATURE_POINT_COUNT = 4001


class _FeatureStatistics(NamedTuple):
    """One value for each basis feature, under a standard normal input."""

    relative_weight_variances: Tensor
    means: Tensor
    variances: Tensor


def sample_edge_weights(basis: Basis, out_features: int, in_features: int, prototype: Tensor) -> tuple[Tensor, Tensor]:
    """Sample a weight and a bias that map a standard normal input to mean 0 and variance 1.

    The weight is `(out_features, basis_feature_count, in_features)`. Both tensors have the device of `prototype`, and
    its dtype if that is float32 or better.
    """
    return _sample_weights(_compute_feature_statistics(basis), out_features, in_features, prototype)


def sample_bivariate_weights(
    basis: Basis, out_features: int, pair_count: int, prototype: Tensor
) -> tuple[Tensor, Tensor]:
    """Sample weights like `sample_edge_weights`, for pairs of independent inputs.

    The features of a pair are the base activation of each input, then all products of their basis functions.
    """
    statistics = _compute_feature_statistics(basis)
    weight_variances, means, variances = (values[-basis.size :] for values in statistics)
    second_moments = variances + means.square()
    product_means = torch.outer(means, means)
    product_statistics = (
        torch.outer(weight_variances, weight_variances) / (weight_variances @ second_moments).clamp(min=1e-12),
        product_means,
        torch.outer(second_moments, second_moments) - product_means.square(),
    )
    pair_statistics = [
        torch.cat([values[: -basis.size].repeat(2), product_values.flatten()])
        for values, product_values in zip(statistics, product_statistics, strict=True)
    ]
    return _sample_weights(_FeatureStatistics(*pair_statistics), out_features, pair_count, prototype)


def create_normal_quadrature() -> tuple[Tensor, Tensor]:
    """Return evenly spaced points, and weights that give the expectation under a standard normal distribution."""
    x = torch.linspace(
        -_QUADRATURE_LIMIT, _QUADRATURE_LIMIT, _QUADRATURE_POINT_COUNT, dtype=torch.float64, device="cpu"
    )
    return x, torch.softmax(-x * x / 2, dim=0)


def _sample_weights(
    statistics: _FeatureStatistics, out_features: int, in_features: int, prototype: Tensor
) -> tuple[Tensor, Tensor]:
    weight_variances, means, variances = statistics
    prototype = to_compute_dtype(prototype.new_empty(0))
    scales = (weight_variances / (in_features * (weight_variances @ variances).clamp(min=1e-6))).sqrt()
    weight = prototype.new_empty(out_features, len(scales), in_features).normal_().mul_(scales.to(prototype)[:, None])
    bias = -(weight.sum(2) * means.to(prototype)).sum(1)
    return weight, bias


@cache
def _compute_feature_statistics(basis: Basis) -> _FeatureStatistics:
    x, density = create_normal_quadrature()
    features = torch.stack(basis.planes(x))
    means = features @ density
    variances = (features - means[:, None]).square() @ density
    mean_squared_derivatives = torch.gradient(features, spacing=float(x[1] - x[0]), dim=1)[0].square() @ density

    # Constant features get zero weights.
    weight_variances = (variances > 1e-20).double()
    if basis.base is not None:
        # Together, the basis functions get the same mean squared derivative as the base activation. A fine grid
        # therefore starts as a small perturbation of a smooth function, and does not amplify gradients across layers.
        basis_total = torch.maximum(mean_squared_derivatives, variances)[1:].sum().clamp(min=1e-3)
        weight_variances[1:] *= mean_squared_derivatives[0] / basis_total
    return _FeatureStatistics(weight_variances, means, variances)
