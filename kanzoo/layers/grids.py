"""Moves one layer to new knots or a larger basis while preserving its functions.

For each input, every old basis feature is fitted by the new basis features. The resulting transfer matrix then maps
the coefficients of all the functions of that input.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, nn

from kanzoo.bases import Basis, create_basis
from kanzoo.bases.bspline import BSpline
from kanzoo.errors import KanzooError
from kanzoo.layers.base import BasisModule
from kanzoo.layers.least_squares import MAX_SLICE_NUMEL, evaluate_basis_features, select_fit_points, solve_least_squares
from kanzoo.layers.state_dicts import KNOT_SPLINE
from kanzoo.ops.precision import to_compute_dtype
from kanzoo.ops.splines import is_builtin_spline

# Anchor points cover the whole old grid, and determine the fit where there are no samples. This is their least weight.
_MIN_ANCHOR_WEIGHT = 1e-6
# The positions of the anchor points within each knot interval.
_ANCHOR_FRACTIONS = (0.15, 0.5, 0.85)
# If new knots exceed the tolerance, these fractions of the distance from the old knots are tried in order.
_FALLBACK_STEP_FRACTIONS = (0.5, 0.2, 0.0)
# The width of the default `grid_range`.
_DEFAULT_RANGE_WIDTH = 5.0


class _BasisOnKnots(NamedTuple):
    basis: Basis
    knots: Tensor | None


@dataclass
class GridChange:
    """A change of basis that has been computed but not yet applied.

    Attributes:
        layer: The layer that `apply` modifies.
        basis_name: The name of the new basis.
        options: The options of the new basis.
        knots: The new knots, `(inputs, knot_count)`, if the basis has any.
        coefficients: The new coefficients, `(functions, basis features, inputs)`.
        errors: The relative RMS change of the functions of each input, `(inputs,)`.
    """

    layer: BasisModule
    basis_name: str
    options: dict[str, Any]
    knots: Tensor | None
    coefficients: Tensor
    errors: Tensor

    def apply(self) -> None:
        input_count = self.coefficients.shape[2]
        self.layer.set_basis(self.basis_name, self.options, input_count, next(self.layer.parameters()))
        if self.knots is not None:
            self.layer.set_knots(self.knots)
        self.layer.set_coefficients(self.coefficients)


def has_spline_basis(layer: nn.Module) -> bool:
    """Return whether the layer's basis is `bspline` or `uneven_bspline`, whose knots can be moved."""
    return is_builtin_spline(getattr(layer, "basis", None))


def plan_extension(layer: BasisModule, samples: Tensor, changes: dict[str, Any]) -> GridChange:
    """Plan a larger basis, whose options are the layer's options updated with `changes`.

    A spline keeps all its knots and gains more where `samples` are dense. If its degree is unchanged, its functions
    are therefore preserved exactly.
    """
    options = layer.basis.get_options() | changes
    old_basis = layer.basis
    new_basis = create_basis(layer.basis_name, **options)
    added_interval_count = getattr(new_basis, "grid_size", 0) - getattr(old_basis, "grid_size", 0)
    if new_basis.size < old_basis.size or added_interval_count < 0:
        raise KanzooError(f"{changes} would shrink the layer's basis ({layer.format_basis()}). Use convert_basis.")
    if not has_spline_basis(layer):
        return _plan_change(layer, samples, layer.basis_name, options, None)
    degree_change = cast(BSpline, new_basis).degree - cast(BSpline, old_basis).degree
    knots = _resize_outer_knots(_get_knots(layer, samples), degree_change)
    return _plan_change(layer, samples, KNOT_SPLINE, options, _insert_knots(knots, samples, added_interval_count))


def plan_adaptation(
    layer: BasisModule, samples: Tensor, evenness: float, tolerance: float, grid_size: int | None = None
) -> GridChange:
    """Plan new knots for a spline layer, interpolated by `evenness` from the quantiles of `samples` to uniform knots.

    An input whose error exceeds `tolerance` gets knots closer to its old ones. If `grid_size` is given, it sets the new
    number of intervals and `tolerance` is ignored.
    """
    basis = cast(BSpline, layer.basis)
    options = basis.get_options() | {"grid_size": grid_size or basis.grid_size}
    old_knots = _get_knots(layer, samples)
    target_knots = _compute_quantile_knots(samples, old_knots, options["grid_size"], basis.degree, evenness)
    change = _plan_change(layer, samples, KNOT_SPLINE, options, target_knots)
    if grid_size:
        return change
    for fraction in _FALLBACK_STEP_FRACTIONS:
        exceeds_tolerance = change.errors > tolerance
        if not exceeds_tolerance.any():
            break
        assert change.knots is not None
        knots = torch.where(exceeds_tolerance[:, None], torch.lerp(old_knots, target_knots, fraction), change.knots)
        change = _plan_change(layer, samples, KNOT_SPLINE, options, knots)
    return change


def _get_knots(layer: BasisModule, samples: Tensor) -> Tensor:
    """Return a spline layer's stored or uniform knots in float64, as `(inputs, knot_count)`."""
    if layer.knots is not None:
        return layer.knots.double()
    uniform_knots = create_basis(KNOT_SPLINE, **layer.basis.get_options()).get_initial_knots()
    return torch.tensor(uniform_knots, dtype=torch.float64, device=samples.device).expand(samples.shape[1], -1)


def _resize_outer_knots(knots: Tensor, degree_change: int) -> Tensor:
    """Add `degree_change` knots at each end, or remove them if it is negative."""
    if degree_change < 0:
        return knots[:, -degree_change:degree_change]
    steps = torch.arange(1, degree_change + 1, device=knots.device)
    left_knots = knots[:, :1] - knots[:, :2].diff() * steps.flip(0)
    right_knots = knots[:, -1:] + knots[:, -2:].diff() * steps
    return torch.cat([left_knots, knots, right_knots], dim=1)


def _insert_knots(knots: Tensor, samples: Tensor, added_knot_count: int) -> Tensor:
    """Split the intervals into equal subintervals. Intervals that are wider or contain more samples get more."""
    widths = knots.diff()
    sample_counts = torch.searchsorted(samples.T.double().sort().values.contiguous(), knots.contiguous()).diff()
    priorities = widths * (sample_counts + 1e-3) ** 0.25
    subinterval_counts = torch.ones_like(priorities, dtype=torch.long)
    increment = subinterval_counts.new_ones(len(knots), 1)
    for _ in range(added_knot_count):
        subinterval_counts.scatter_add_(1, (priorities / subinterval_counts).argmax(1, keepdim=True), increment)

    # For each subinterval, find the old interval that contains it and its relative position there.
    total_count = knots.shape[1] + added_knot_count - 1
    indices = torch.arange(total_count, device=knots.device).expand(len(knots), -1).contiguous()
    end_indices = subinterval_counts.cumsum(1)
    intervals = torch.searchsorted(end_indices, indices, right=True)
    start_indices = (end_indices - subinterval_counts).gather(1, intervals)
    fractions = (indices - start_indices).double() / subinterval_counts.gather(1, intervals)
    left_knots = torch.addcmul(knots.gather(1, intervals), widths.gather(1, intervals), fractions)
    return torch.cat([left_knots, knots[:, -1:]], dim=1)


def _estimate_input_range(samples: Tensor, prior_width: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return the lower and upper bound of future inputs and the uncertainty of that range, each of shape `(inputs,)`.

    The uncertainty is between 0 and 1, and is higher with fewer distinct samples. It is the fraction of `prior_width`
    that is added on each side.
    """
    sorted_samples = samples.double().sort(dim=0).values
    low, high = sorted_samples[0], sorted_samples[-1]
    distinct_count = 1 + (sorted_samples.diff(dim=0) > 0).sum(0)
    uncertainty = (4 / (distinct_count + 4)) ** 3
    margin = (high - low) * 0.5 / distinct_count.sqrt() + prior_width * uncertainty
    # A sparse tail extends further, so add the distance that the most extreme samples span.
    tail_count = min(8, len(sorted_samples) // 50)
    low_tail_width = sorted_samples[tail_count] - low
    high_tail_width = high - sorted_samples[-1 - tail_count]
    return low - margin - low_tail_width, high + margin + high_tail_width, uncertainty


def _compute_quantile_knots(samples: Tensor, old_knots: Tensor, grid_size: int, degree: int, evenness: float) -> Tensor:
    old_width = old_knots[:, -degree - 1] - old_knots[:, degree]
    low, high, _ = _estimate_input_range(samples, old_width)
    low, high = low[:, None], high[:, None]
    fractions = torch.linspace(0, 1, grid_size + 1, dtype=torch.float64, device=samples.device)
    quantiles = samples.T.double().sort().values[:, (fractions * (len(samples) - 1)).round().long()]
    quantiles[:, :1] = low
    quantiles[:, -1:] = high
    # The uniform component also sets the minimum distance between knots.
    inner_knots = torch.lerp(quantiles, torch.lerp(low, high, fractions), evenness)

    # The outer knots extend at least as far as the old ones, so that the support of the functions does not shrink.
    min_extent = (high - low) * max(degree / grid_size, 0.5)
    left_extent = torch.maximum(low - old_knots[:, :1], min_extent)
    right_extent = torch.maximum(old_knots[:, -1:] - high, min_extent)
    steps = torch.arange(1, degree + 1, device=old_knots.device) / degree
    return torch.cat([low - left_extent * steps.flip(0), inner_knots, high + right_extent * steps], dim=1)


def _plan_change(
    layer: BasisModule, samples: Tensor, basis_name: str, options: dict[str, Any], knots: Tensor | None
) -> GridChange:
    """Fit the layer's functions in the given basis and knots, for one slice of the inputs at a time."""
    coefficients = layer.get_coefficients().detach()
    basis = create_basis(basis_name, **options)
    if knots is not None:
        # Round the knots to the dtype in which the layer will store them.
        knots = knots.to(to_compute_dtype(coefficients).dtype).double()
    old_knots = _get_knots(layer, samples) if has_spline_basis(layer) else None

    estimated_point_count = max(512, 24 * basis.basis_feature_count)
    numel_per_input = estimated_point_count * basis.basis_feature_count + coefficients[:, :, 0].numel()
    slice_size = max(1, MAX_SLICE_NUMEL // numel_per_input)
    coefficient_slices, error_slices = [], []
    for start in range(0, samples.shape[1], slice_size):
        inputs = slice(start, start + slice_size)
        if knots is not None and old_knots is not None:
            source = _BasisOnKnots(create_basis(KNOT_SPLINE, **layer.basis.get_options()), old_knots[inputs])
            target = _BasisOnKnots(basis, knots[inputs])
            anchors = _select_anchor_points(torch.cat([old_knots[inputs], knots[inputs]], dim=1))
        else:
            source = _BasisOnKnots(layer.basis, None)
            target = _BasisOnKnots(basis, None)
            anchors = None
        fitted, errors = _transfer_coefficients(coefficients[:, :, inputs], source, target, samples[:, inputs], anchors)
        coefficient_slices.append(fitted)
        error_slices.append(errors)
    return GridChange(layer, basis_name, options, knots, torch.cat(coefficient_slices, dim=2), torch.cat(error_slices))


def _select_anchor_points(knots: Tensor) -> Tensor:
    """Return three points inside every knot interval, as `(points, inputs)`."""
    sorted_knots = knots.sort().values.T
    return torch.cat([torch.lerp(sorted_knots[:-1], sorted_knots[1:], fraction) for fraction in _ANCHOR_FRACTIONS])


def _transfer_coefficients(
    coefficients: Tensor, source: _BasisOnKnots, target: _BasisOnKnots, samples: Tensor, anchors: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Return the coefficients in the `target` basis, and the relative RMS change of the functions of each input."""
    low, high, uncertainty = _estimate_input_range(samples, samples.new_tensor(_DEFAULT_RANGE_WIDTH))
    range_points = torch.lerp(low, high, torch.linspace(0, 1, 2 * target.basis.size + 16).to(low)[:, None])
    data_points = torch.cat([select_fit_points(samples, target.basis.size // 2), range_points])
    if anchors is None:
        # A range with the same center and three times the width.
        anchors = 3 * range_points - (low + high)
    points = torch.cat([data_points, anchors])
    anchor_weights = uncertainty.clamp(min=_MIN_ANCHOR_WEIGHT).expand_as(anchors)
    weights = torch.cat([torch.ones_like(data_points), anchor_weights]).T[..., None]
    source_design = evaluate_basis_features(source.basis, source.knots, points) * weights
    target_design = evaluate_basis_features(target.basis, target.knots, points) * weights

    # The coefficient of the base activation is copied, and only the basis functions are fitted.
    base_count = 0 if source.basis.base is None else 1
    transfer = source_design.new_zeros(
        len(source_design), target.basis.basis_feature_count, source.basis.basis_feature_count
    )
    transfer[:, :base_count, :base_count] = 1
    transfer[:, base_count:, base_count:] = solve_least_squares(
        target_design[..., base_count:], source_design[..., base_count:], torch.float64
    )
    fitted = torch.einsum("ink,oki->oni", transfer, coefficients.double()).to(coefficients.dtype)

    coefficient_gram = torch.einsum("oki,oli->ikl", coefficients.double(), coefficients.double())
    data_design = source_design[:, : len(data_points)]
    squared_error = _sum_squared_values(target_design @ transfer - source_design, coefficient_gram)
    squared_deviation = _sum_squared_values(data_design - data_design.mean(1, keepdim=True), coefficient_gram)
    return fitted, (squared_error.clamp(min=0) / squared_deviation.clamp(min=1e-30)).sqrt()


def _sum_squared_values(design: Tensor, coefficient_gram: Tensor) -> Tensor:
    """For each input, sum `(design @ coefficients)^2` over all points and functions without forming that product."""
    return ((design.mT @ design) * coefficient_gram).sum((1, 2))
