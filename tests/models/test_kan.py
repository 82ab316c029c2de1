import numpy as np
import pytest
import torch
from helpers import compute_relative_error, perturb_parameters
from transformers import AutoModel

import kanzoo


@pytest.mark.parametrize("basis", [*kanzoo.list_bases(), "wavkan"])
def test_kan_preserves_output_scale_and_reloads(basis, tmp_path):
    widths = [32] * 13
    x = torch.randn(128, 32)
    assert 0.2 < kanzoo.KAN(widths, basis=basis)(x).std(0).mean() < 5
    assert widths == [32] * 13
    model = perturb_parameters(kanzoo.KAN([32, (2, 1), np.int64(3)], basis=basis))
    model.save_pretrained(tmp_path)
    for load in (kanzoo.from_pretrained, kanzoo.KAN.from_pretrained, AutoModel.from_pretrained):
        assert compute_relative_error(load(tmp_path)(x), model(x)) < 1e-6


def test_multiplication_nodes_multiply_consecutive_sums():
    model = kanzoo.KAN([2, [1, 2]], mult_arity=3)
    x = torch.randn(4, 5, 2)
    sums = model.layers[0].edges(x)
    expected = torch.stack([sums[..., 0], sums[..., 1:4].prod(-1), sums[..., 4:].prod(-1)], dim=-1)
    torch.testing.assert_close(model(x), expected)


def test_kan_reloads_in_float64(tmp_path):
    model = perturb_parameters(kanzoo.KAN([2, 3, 1], basis="uneven_bspline").double())
    x = torch.randn(9, 2).double()
    model.layers[0].edges.set_knots(torch.randn(11, dtype=torch.float64).sort().values)
    model.save_pretrained(tmp_path)
    assert compute_relative_error(kanzoo.from_pretrained(tmp_path)(x), model(x)) < 1e-14


@pytest.mark.parametrize(
    ("widths", "options", "message"),
    [
        ([2], {}, "at least the inputs and the outputs"),
        ([2, 0, 1], {}, "Each width must be"),
        ([(1, 1), 1], {}, "inputs cannot be multiplication nodes"),
        ([2, (1, 1)], {"mult_arity": 1}, "arity must be"),
        ([2, 1], {"grid": 5}, "Unknown bspline option 'grid'"),
        ([2, 1], {"basis": "wavkan", "degree": 2}, "Unknown wavkan option 'degree'"),
    ],
)
def test_kan_rejects_invalid_arguments(widths, options, message):
    with pytest.raises(kanzoo.KanzooError, match=message):
        kanzoo.KAN(widths, **options)


def test_replace_edges_keeps_model_reloadable(tmp_path):
    model = kanzoo.KAN([2, 3, 1], basis="chebyshev", bias=False)
    x = torch.rand(200, 2)
    expected = model(x)
    knots = torch.linspace(-0.4, 1.4, 19)
    edges, _ = kanzoo.convert_basis(model.layers[0].edges, "uneven_bspline", x, knots=knots, grid_size=12)
    model.replace_edges(0, edges)
    model.save_pretrained(tmp_path)
    assert compute_relative_error(kanzoo.from_pretrained(tmp_path)(x), expected) < 1e-4
