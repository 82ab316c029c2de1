"""Smooths fitted splines where the data do not constrain them: between sparse samples, and beyond the last sample."""

import torch

from kanzoo.layers.grids import has_spline_basis
from kanzoo.layers.least_squares import evaluate_basis_features
from kanzoo.science.layer_types import get_spline_basis
from kanzoo.science.objective import DataObjective
from kanzoo.science.penalties import MIN_INTERVAL_COUNT, compute_roughness_matrix
from kanzoo.tools.hooks import collect_layer_inputs, find_function_layers

# The null space of this derivative is the polynomials of degree 7, which extrapolate better than cubics.
_DERIVATIVE_ORDER = 8
# In decreasing order: the first one that keeps the training error within its bound is used.
_PENALTY_STRENGTHS = [10.0**exponent for exponent in range(3, -8, -1)]
_RIDGE = 1e-9


@torch.no_grad()
def smooth_splines(objective: DataObjective) -> None:
    """Apply to each spline layer the strongest roughness penalty that keeps the training error within a bound.

    The bound is `error * (1 + min(2, 5 * coefficient_count / target_count))`, a few times the error that the
    coefficients remove by fitting noise. Layers with fewer than `MIN_INTERVAL_COUNT` intervals are not changed.
    """
    layers = find_function_layers(objective.model)
    for name, samples in collect_layer_inputs(objective.model, objective.x).items():
        layer = layers[name]
        if not has_spline_basis(layer) or layer.knots is None:
            continue
        basis = get_spline_basis(layer)
        if basis.grid_size < MIN_INTERVAL_COUNT:
            continue
        coefficients = layer.get_coefficients().clone()
        max_error = objective.compute_data_loss() * (1 + min(2.0, 5 * coefficients.numel() / objective.y.numel()))
        data_factor = torch.linalg.qr(evaluate_basis_features(basis, layer.knots, samples.double()), mode="r").R
        low, high = layer.knots[:, [basis.degree, -basis.degree - 1]].double().T
        roughness_factor = torch.linalg.qr(compute_roughness_matrix(layer, low, high, _DERIVATIVE_ORDER), mode="r").R
        roughness_factor = roughness_factor * (len(samples) ** 0.5 / basis.grid_size**_DERIVATIVE_ORDER)
        ridge_factor = _RIDGE * torch.eye(coefficients.shape[1]).to(data_factor).expand(len(data_factor), -1, -1)
        for strength in _PENALTY_STRENGTHS:
            # Solve by QR for the correction `d` to the coefficients `c` that minimizes
            # |penalty_factor @ (c - d)|^2 + |data_factor @ d|^2 + |ridge_factor @ d|^2.
            penalty_factor = roughness_factor * strength**0.5
            q, r = torch.linalg.qr(torch.cat([penalty_factor, data_factor, ridge_factor], dim=1))
            penalty_residual = penalty_factor @ coefficients.permute(2, 1, 0).double()
            right_hand_side = q[:, : penalty_factor.shape[1]].mT @ penalty_residual
            correction = torch.linalg.solve_triangular(r, right_hand_side, upper=True).permute(2, 1, 0)
            layer.set_coefficients(coefficients - correction)
            if objective.compute_data_loss() <= max_error:
                break
        else:
            layer.set_coefficients(coefficients)
