import pytest
import torch
from science_helpers import sample_points

import kanzoo
from kanzoo import science


def test_penalty_matches_analytic_values_for_parabola():
    layer = kanzoo.KANLinear(1, 1, grid_size=12, dtype=torch.float64)
    x = sample_points(2000, 1)
    science.fit(layer, x, x**2)
    assert science.Penalty(layer, x, l1=1)().item() == pytest.approx((x**2).std(correction=0).item(), rel=1e-4)
    # With the range [-1, 1] scaled to length 1, the second derivative is 8.
    assert science.Penalty(layer, x, smoothness=1)().item() == pytest.approx(8**2, rel=0.05)


@pytest.mark.parametrize("penalty_name", ["l1", "entropy", "smoothness"])
@pytest.mark.parametrize("basis", kanzoo.list_bases())
def test_penalty_gradient_is_finite_with_zero_edge(basis, penalty_name):
    layer = kanzoo.KANLinear(3, 2, basis=basis)
    layer.get_coefficients().detach()[0, :, 1] = 0
    science.Penalty(layer, torch.randn(50, 3), **{penalty_name: 1})().backward()
    assert layer.weight.grad.isfinite().all()
    assert layer.weight.grad.any()
