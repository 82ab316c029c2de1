"""`KANBivariate` against SciPy splines, and its argument checks."""

import numpy as np
import pytest
import torch
from helpers import evaluate_scipy_splines, perturb_parameters

import kanzoo


@pytest.mark.parametrize(
    ("pairs", "expected_pairs"),
    [("adjacent", [(0, 1), (2, 0)]), ("all", [(0, 1), (0, 2), (1, 2)]), ([(2, 1)], [(2, 1)])],
)
def test_bivariate_matches_tensor_product_splines(pairs, expected_pairs):
    layer = perturb_parameters(
        kanzoo.KANBivariate(3, 2, pairs=pairs, grid_size=2, grid_range=(-2, 2), dtype=torch.float64)
    )
    x = 2 * torch.randn(50, 3, dtype=torch.float64)
    splines = torch.tensor(evaluate_scipy_splines(np.arange(-8.0, 9, 2), 3, x.numpy()))
    silu = x * x.sigmoid()
    expected = layer.bias
    for weight, (a, b) in zip(layer.weight.view(2, 27, -1).unbind(2), expected_pairs, strict=True):
        surface = torch.einsum("rj,rk,ojk->ro", splines[:, a], splines[:, b], weight[:, 2:].view(2, 5, 5))
        expected = expected + silu[:, [a, b]] @ weight[:, :2].T + surface
    torch.testing.assert_close(layer(x), expected)


@pytest.mark.parametrize(
    ("pairs", "message"), [("each", "Unknown pairs"), ([(0, 3)], "0 to 2"), ([0, 1], "list pairs")]
)
def test_bivariate_rejects_invalid_pairs(pairs, message):
    with pytest.raises(kanzoo.KanzooError, match=message):
        kanzoo.KANBivariate(3, 1, pairs=pairs)
