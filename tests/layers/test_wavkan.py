"""`WavKANLinear` against the wavelet formulas."""

import pytest
import torch
from helpers import WAVELET_FORMULAS, perturb_parameters

import kanzoo


@pytest.mark.parametrize("wavelet", WAVELET_FORMULAS)
def test_wavkan_matches_formula(wavelet):
    layer = perturb_parameters(kanzoo.WavKANLinear(3, 4, wavelet, dtype=torch.float64), 0.5)
    x = 2 * torch.randn(100, 3, dtype=torch.float64)
    x[0] = layer.shift[0].detach()
    u = ((x[:, None] - layer.shift) * layer.inverse_scale).detach().numpy()
    expected = (layer.weight * torch.tensor(WAVELET_FORMULAS[wavelet](u))).sum(2) + layer.bias
    torch.testing.assert_close(layer(x), expected, rtol=0, atol=1e-12)


def test_wavkan_shannon_has_correct_second_derivative_at_zero():
    layer = kanzoo.WavKANLinear(1, 1, "shannon")
    second_derivative = torch.func.hessian(layer)(layer.shift[0].detach())
    torch.testing.assert_close(second_derivative.sum(), -layer.weight.sum() / 3)
