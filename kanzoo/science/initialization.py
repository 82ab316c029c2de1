"""A data-dependent initialization for `fit` that avoids most poor local minima."""

import math

import torch
from torch import Tensor

from kanzoo.layers.grids import has_spline_basis, plan_adaptation
from kanzoo.layers.least_squares import compute_ridge_inverse, evaluate_basis_features
from kanzoo.layers.linear import KANLinear
from kanzoo.layers.stack import StackLayer
from kanzoo.models.kan import KAN
from kanzoo.science.layer_types import get_linear_edges, get_spline_basis, get_stack_layers
from kanzoo.science.objective import compute_pooled_std
from kanzoo.tools.hooks import MAX_SAMPLE_COUNT

# The initial standard deviation of a hidden node, and that of the output relative to the targets.
_HIDDEN_STD = 0.5
_RELATIVE_OUTPUT_STD = 0.3
# The edge functions of a hidden node are linear from minus this value to plus this value.
_HIDDEN_BOUND = 2.5
# The weight of uniform knots against quantile knots in the first layer.
_KNOT_EVENNESS = 0.9


@torch.no_grad()
def initialize_linear_edges(model: KAN, x: Tensor, y: Tensor) -> None:
    """Make every edge function linear, and move the first layer's knots to the range of `x`.

    Random edge functions are not monotonic, which leads to local minima that small steps cannot leave. A model with
    symbolic, masked or frozen edges, or with a norm, a shortcut or node affine maps, is not changed.
    """
    layers = get_stack_layers(model)
    if not all(map(_can_reinitialize, layers)):
        return
    edge_layers = get_linear_edges(model)
    x = model.select_kept_inputs(x)
    if has_spline_basis(edge_layers[0]):
        grid_size = get_spline_basis(edge_layers[0]).grid_size
        plan_adaptation(edge_layers[0], x, _KNOT_EVENNESS, math.inf, grid_size).apply()
        model.update_config_from_layers()
    x = x[:: len(x) // MAX_SAMPLE_COUNT + 1]
    for layer, edges in zip(layers, edge_layers, strict=True):
        is_last_layer = layer is layers[-1]
        output_std = _RELATIVE_OUTPUT_STD * compute_pooled_std(y) if is_last_layer else _HIDDEN_STD
        _set_linear_functions(edges, x, output_std, is_first_layer=layer is layers[0])
        if edges.bias is not None:
            if is_last_layer and not layer.products:
                output_mean = y.mean(0)
            else:
                # The mean is 0 for a sum node, and 1 for each factor of a multiplication node.
                is_factor = torch.arange(edges.out_features, device=x.device) >= layer.sums
                output_mean = is_factor.to(x)
            edges.bias.add_(output_mean - edges(x).mean(0))
        x = layer(x)


def _can_reinitialize(layer: StackLayer) -> bool:
    optional_components = layer.norm, layer.shortcut, layer.symbolic, layer.node_affine, layer.edges.mask
    if any(component is not None for component in optional_components):
        return False
    return isinstance(layer.edges, KANLinear) and layer.edges.weight.requires_grad


def _set_linear_functions(edges: KANLinear, x: Tensor, output_std: float, is_first_layer: bool) -> None:
    """Set each edge function to a multiple of its standardized input.

    The multipliers are the layer's own random weights, normalized, so the result still depends on the seed.
    """
    random_weights = edges.get_coefficients()[:, 0]
    multipliers = random_weights * (output_std / random_weights.norm(dim=1, keepdim=True).clamp(min=1e-30))
    if is_first_layer:
        low, high = x.aminmax(dim=0)
    else:
        low, high = x.new_tensor([[-_HIDDEN_BOUND], [_HIDDEN_BOUND]]).expand(2, x.shape[1])
    points = torch.lerp(low, high, torch.linspace(0, 1, 4 * edges.basis.basis_feature_count).to(x)[:, None])
    features = evaluate_basis_features(edges.basis, edges.knots, points)
    input_std = x.std(0, correction=0).clamp(min=1e-30)
    standardized_points = ((points - x.mean(0)) / input_std).T[..., None]
    # Fit the line with the basis functions alone. The coefficient of the base activation is 0.
    base_count = int(edges.basis.base is not None)
    pseudoinverse = compute_ridge_inverse(features[..., base_count:], torch.float16)
    line_coefficients = (pseudoinverse @ standardized_points)[..., 0].T
    base_coefficients = line_coefficients.new_zeros(base_count, x.shape[1])
    edges.set_coefficients(multipliers[:, None] * torch.cat([base_coefficients, line_coefficients]))
