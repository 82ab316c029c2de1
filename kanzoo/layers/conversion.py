"""Converts a trained layer to another basis by a least-squares fit of its functions."""

import copy
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kanzoo.bases.registry import is_nonlinear_basis
from kanzoo.errors import KanzooError
from kanzoo.layers.activation import KANActivation
from kanzoo.layers.base import FunctionLayer, KnotValues
from kanzoo.layers.families import DenseLayer
from kanzoo.layers.float64 import to_float64_device
from kanzoo.layers.least_squares import (
    MAX_SLICE_NUMEL,
    compute_ridge_inverse,
    evaluate_basis_features,
    select_fit_points,
    solve_least_squares,
)
from kanzoo.layers.linear import KANLinear

_DEFAULT_SAMPLE_COUNT = 4096


class Conversion(NamedTuple):
    """The result of `convert_basis`.

    Attributes:
        layer: The new layer.
        error: The RMS change of the output, divided by the RMS of the original output about its mean.
    """

    layer: KANLinear | KANActivation
    error: float


@torch.no_grad()
def convert_basis(
    layer: DenseLayer | KANActivation,
    basis: str,
    x: Tensor | None = None,
    *,
    knots: KnotValues | None = None,
    **options: Any,
) -> Conversion:
    """Create a layer in another basis whose functions are the least-squares fit to those of `layer`.

    Args:
        layer: A `KANLinear`, `WavKANLinear` or `KANActivation`. It is not modified.
        basis: The new basis, a name from `list_bases()`.
        x: Sample inputs of the layer, in the shape that it takes, with at least two rows. The fit covers the range of
            each feature in `x`, and the error is measured on `x`. By default, 4,096 standard normal rows.
        knots: The knots of the new layer, for `basis="uneven_bspline"`. They are passed to `set_knots`.
        **options: The options of the new basis, such as `grid_size` and `degree`.

    Returns:
        A named tuple `(layer, error)`. `layer` is a `KANActivation` if the original is one, and otherwise a `KANLinear`
        with a bias. `error` is the RMS change of the output, divided by the RMS of the original output about its mean.
    """
    if not isinstance(layer, DenseLayer | KANActivation):
        raise KanzooError(
            f"convert_basis takes a KANLinear, WavKANLinear or KANActivation, not {type(layer).__name__}."
        )
    if is_nonlinear_basis(basis):
        raise KanzooError(
            f"convert_basis cannot fit basis={basis!r}, which is not linear in its coefficients. "
            "Choose a basis from kanzoo.list_bases()."
        )
    output_device = next(layer.parameters()).device
    channel_axis = layer.channel_axis
    if channel_axis != -1:
        # The fit works on `(rows, features)`. The shallow copy shares the parameters.
        x = None if x is None else layer.to_channel_rows(torch.as_tensor(x))
        layer = copy.copy(layer)
        layer.channel_axis = -1
    layer = to_float64_device(layer)
    converted = _create_target_layer(layer, basis, options)
    if knots is not None:
        converted.set_knots(knots)
    samples = _prepare_samples(layer, x)
    if isinstance(converted, KANActivation):
        _fit_activation(layer, converted, samples)
    else:
        _fit_edges(layer, converted, samples)
    expected = layer(samples).double()
    actual = converted(samples).double()
    error = (actual - expected).norm() / (expected - expected.mean(0)).norm().clamp(min=1e-30)
    converted.channel_axis = channel_axis
    return Conversion(converted.to(output_device), error.item())


def _create_target_layer(
    source: DenseLayer | KANActivation, basis: str, options: dict[str, Any]
) -> KANLinear | KANActivation:
    parameter = next(source.parameters())
    arguments = {"basis": basis, "device": parameter.device, "dtype": parameter.dtype, **options}
    # Initialization draws random weights, which must not advance the caller's random number generator.
    with torch.random.fork_rng([parameter.device] if parameter.is_cuda else []):
        if isinstance(source, KANActivation):
            return KANActivation(source.num_features, groups=source.groups, init=source.init, **arguments)
        return KANLinear(source.in_features, source.out_features, **arguments)


def _prepare_samples(layer: DenseLayer | KANActivation, x: Tensor | None) -> Tensor:
    """Return `x`, or the default samples, as `(rows, features)` with the device and dtype of `layer`."""
    feature_count = layer.num_features if isinstance(layer, KANActivation) else layer.in_features
    if x is None:
        x = torch.randn(_DEFAULT_SAMPLE_COUNT, feature_count, generator=torch.Generator().manual_seed(0), device="cpu")
    samples = layer.flatten_rows(torch.as_tensor(x), feature_count).to(next(layer.parameters()))
    if len(samples) < 2 or not samples.isfinite().all():
        raise KanzooError("x must hold at least two samples, all finite.")
    return samples


def _fit_edges(source: FunctionLayer, target: KANLinear, samples: Tensor) -> None:
    points = select_fit_points(samples, target.basis.basis_feature_count)
    design = evaluate_basis_features(target.basis, target.knots, points)
    # The fit is centered and the bias absorbs each edge's constant term, so the basis need not span constants.
    design_means = design.mean(1, keepdim=True)
    inverse = compute_ridge_inverse(design - design_means, target.weight.dtype)
    slice_size = max(1, MAX_SLICE_NUMEL // points.numel())
    for start in range(0, target.out_features, slice_size):
        outputs = slice(start, start + slice_size)
        values = source.evaluate_functions(points, outputs).permute(2, 0, 1)
        value_means = values.mean(1, keepdim=True)
        coefficients = (inverse @ (values - value_means)).to(target.weight.dtype)
        target.weight[outputs] = coefficients.permute(2, 1, 0).flatten(1)
        bias = (value_means - design_means @ coefficients.double()).sum((0, 1))
        target.bias[outputs] = bias if source.bias is None else bias + source.bias[outputs]  # type: ignore[index]


def _fit_activation(source: FunctionLayer, target: KANActivation, samples: Tensor) -> None:
    points = select_fit_points(target.get_basis_inputs(samples), target.basis.basis_feature_count)
    design = evaluate_basis_features(target.basis, target.knots, points)
    values = source.evaluate_functions(points).permute(2, 0, 1)
    target.set_coefficients(solve_least_squares(design, values, target.coefficients.dtype).permute(2, 1, 0))
