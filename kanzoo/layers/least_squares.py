"""Fits basis coefficients to target functions by regularized least squares, with one fit for each input."""

import torch
from torch import Tensor

from kanzoo.bases import Basis
from kanzoo.ops.expansion import compute_features

# Refits work in slices, so that no temporary tensor has many more elements than this.
MAX_SLICE_NUMEL = 1 << 24
_MIN_UNIFORM_POINT_COUNT = 128
# The ridge term, relative to the largest singular value, for each dtype of the coefficients.
# It prevents large coefficients that cancel between nearly dependent basis features.
_RELATIVE_RIDGES = {torch.float64: 1e-10, torch.float32: 1e-6}
_HALF_PRECISION_RELATIVE_RIDGE = 1e-3


def select_fit_points(samples: Tensor, function_count: int) -> Tensor:
    """Return enough float64 points, `(points, inputs)`, to fit `function_count` functions of each column of `samples`.

    Three quarters are quantiles of the column. The rest are evenly spaced over its range, to cover sparse regions.
    """
    uniform_count = max(_MIN_UNIFORM_POINT_COUNT, 4 * function_count)
    quantile_count = 3 * uniform_count
    sorted_samples = samples.sort(dim=0).values.double()
    ranks = (torch.arange(quantile_count, device=samples.device) + 0.5) * (len(samples) / quantile_count)
    fractions = torch.linspace(0, 1, uniform_count, dtype=torch.float64, device=samples.device)[:, None]
    return torch.cat([sorted_samples[ranks.long()], torch.lerp(sorted_samples[:1], sorted_samples[-1:], fractions)])


def evaluate_basis_features(basis: Basis, knots: Tensor | None, points: Tensor) -> Tensor:
    """Return the design matrices `(inputs, points, basis features)` at `(points, inputs)`, outside autograd."""
    return compute_features(points, basis, knots).unflatten(1, (-1, points.shape[1])).permute(2, 0, 1)


def compute_ridge_inverse(design: Tensor, dtype: torch.dtype) -> Tensor:
    """Return the ridge-regularized pseudoinverse of each matrix in `design`, `(inputs, points, basis features)`.

    `dtype` is the dtype in which the coefficients will be stored. Lower precision gets a stronger ridge term.
    """
    left_vectors, singular_values, right_vectors = torch.linalg.svd(design, full_matrices=False)
    ridge = _RELATIVE_RIDGES.get(dtype, _HALF_PRECISION_RELATIVE_RIDGE) * singular_values[:, :1].clamp(min=1)
    inverse_values = singular_values / (singular_values.square() + ridge.square())
    return right_vectors.mT * inverse_values[:, None] @ left_vectors.mT


def solve_least_squares(design: Tensor, targets: Tensor, dtype: torch.dtype) -> Tensor:
    """Return the coefficients `(inputs, basis features, functions)` that fit `targets`, `(inputs, points, functions)`.

    `design` and `dtype` are as in `compute_ridge_inverse`.
    """
    return compute_ridge_inverse(design, dtype) @ targets
