import pytest
import torch
from helpers import compute_relative_error, perturb_parameters

import kanzoo

LAYER_FACTORIES = {
    "linear": lambda **options: kanzoo.KANLinear(4, 3, **options),
    "activation": lambda **options: kanzoo.KANActivation(4, groups=2, **options),
}


@pytest.mark.parametrize("layer_type", LAYER_FACTORIES)
@pytest.mark.parametrize(
    ("source_options", "target_options"),
    [
        ({"basis": "chebyshev", "degree": 4}, {"basis": "legendre", "degree": 4}),
        ({"basis": "monomial", "degree": 3}, {"basis": "bernstein", "degree": 5}),
        ({"basis": "bspline", "grid_size": 4}, {"basis": "bspline", "grid_size": 12}),
    ],
    ids=str,
)
def test_convert_basis_is_exact_within_same_function_space(layer_type, source_options, target_options):
    layer = perturb_parameters(LAYER_FACTORIES[layer_type](**source_options).double())
    converted, error = kanzoo.convert_basis(layer, x=torch.empty(500, 4).uniform_(-2.5, 2.5), **target_options)
    held_out_inputs = torch.empty(100, 4, dtype=torch.float64).uniform_(-2.4, 2.4)
    assert error < 1e-8 and compute_relative_error(converted(held_out_inputs), layer(held_out_inputs)) < 1e-8


@pytest.mark.parametrize("basis", kanzoo.list_bases())
def test_convert_basis_reports_error_on_held_out_inputs(basis):
    layer = kanzoo.KANLinear(4, 3, basis="rbf", grid_size=9)
    x = torch.randn(4096, 4)
    original_weight = layer.weight.clone()
    rng_state = torch.get_rng_state()
    converted, error = kanzoo.convert_basis(layer, basis)
    measured_error = (converted(x) - layer(x)).norm() / (layer(x) - layer(x).mean(0)).norm()
    assert error == pytest.approx(measured_error.item(), rel=0.15) and error < 0.6
    assert torch.equal(layer.weight, original_weight)
    assert torch.equal(torch.get_rng_state(), rng_state)


@pytest.mark.parametrize("layer", [kanzoo.WavKANLinear(4, 3), kanzoo.KANActivation(4, basis="rational")], ids=repr)
def test_convert_basis_converts_wavelet_and_rational_layers(layer):
    conversion = kanzoo.convert_basis(perturb_parameters(layer, 0.02), "bspline", grid_size=30, grid_range=(-5, 5))
    assert conversion.error < 1e-3


def test_convert_basis_accepts_degenerate_inputs_and_rejects_non_finite():
    layer = kanzoo.KANLinear(2, 2)
    x = torch.tensor([[1.0, 0.0], [1.0, 1.0], [1.0, 0.0]])
    assert kanzoo.convert_basis(layer, "chebyshev", x, degree=12).error < 1e-3
    with pytest.raises(kanzoo.KanzooError, match="finite"):
        kanzoo.convert_basis(layer, "rbf", x / 0)


@pytest.mark.parametrize("channel_dim", [1, -2])
def test_convert_basis_keeps_channel_dim(channel_dim):
    layer, x = kanzoo.KANActivation(4, channel_dim=channel_dim), torch.randn(50, 4, 4, 4)
    torch.nn.init.normal_(layer.coefficients, std=0.3)
    converted, _ = kanzoo.convert_basis(layer, "bspline", x, grid_size=40, grid_range=(-5, 5))
    assert layer.channel_dim == converted.channel_dim == channel_dim
    torch.testing.assert_close(converted(x), layer(x), atol=0.02, rtol=0)
