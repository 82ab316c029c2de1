"""`KANActivation` with registered bases and with the rational function."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import perturb_parameters
from numpy.polynomial.polynomial import polyval

import kanzoo
from kanzoo.bases import BASE_ACTIVATIONS


@pytest.mark.parametrize(
    ("init", "tolerance"), [("gelu", 0.003), ("gelu_tanh", 0.003), ("silu", 1e-4), ("relu", 0.06), ("identity", 1e-6)]
)
def test_rational_initially_approximates_init(init, tolerance):
    x = torch.linspace(-3, 3, 601)[:, None]
    assert (kanzoo.KANActivation(1, basis="rational", init=init)(x) - BASE_ACTIVATIONS[init](x)).abs().max() < tolerance


def test_rational_matches_formula_for_each_group():
    layer = perturb_parameters(kanzoo.KANActivation(6, basis="rational", groups=2, dtype=torch.float64), 3)
    x = 5 * np.random.default_rng(0).normal(size=(200, 6))
    for channel, coefficients in enumerate(layer.coefficients.detach().numpy().T.repeat(3, axis=0)):
        u = x[:, channel] / 4
        expected = polyval(u, coefficients[:6]) / (1 + np.abs(polyval(u, [0, *coefficients[6:]])))
        np.testing.assert_allclose(layer(torch.tensor(x)).detach()[:, channel], expected, rtol=1e-10)


def test_rational_stays_finite_and_constant_denominator_gets_gradients():
    x = torch.tensor([[-3e38], [-1e9], [0.0], [1e9], [3e38]], requires_grad=True)
    layer = kanzoo.KANActivation(1, basis="rational")
    results = layer(x), *torch.autograd.grad(layer(x).sum(), [x, layer.coefficients])
    assert all(result.isfinite().all() for result in results)
    identity = kanzoo.KANActivation(1, basis="rational", init="identity")
    identity(torch.rand(8, 1)).sum().backward()
    assert identity.coefficients.grad.all()


def test_rational_rejects_options_and_dense_layers():
    with pytest.raises(kanzoo.KanzooError, match="Unknown rational option 'degree'"):
        kanzoo.KANActivation(2, basis="rational", degree=3)
    with pytest.raises(kanzoo.KanzooError, match="Only for KANActivation"):
        kanzoo.KANLinear(2, 2, basis="rational")


@pytest.mark.parametrize("basis", kanzoo.list_bases())
@pytest.mark.parametrize(("init", "function"), [("gelu", F.gelu), ("silu", F.silu), ("identity", lambda x: x)])
def test_activation_initially_equals_init(basis, init, function):
    x = 4 * torch.randn(100, 4)
    torch.testing.assert_close(kanzoo.KANActivation(4, basis=basis, init=init)(x), function(x))


def test_activation_and_linear_reject_invalid_sizes_and_dtypes():
    with pytest.raises(kanzoo.KanzooError, match="floating-point input"):
        kanzoo.KANActivation(2)(torch.tensor([1, 2]))
    with pytest.raises(kanzoo.KanzooError, match="in_features must be a whole number of at least 1, not 0"):
        kanzoo.KANLinear(0, 2)
    with pytest.raises(kanzoo.KanzooError, match="groups=3 does not divide num_features=10"):
        kanzoo.KANActivation(10, groups=3)
