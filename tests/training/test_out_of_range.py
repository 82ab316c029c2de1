import pytest
import torch
from helpers import run_training
from torch import nn

import kanzoo
from kanzoo.training.out_of_range import count_out_of_range


def test_count_out_of_range_pools_layers_and_excludes_padding_and_polynomials():
    activation = kanzoo.KANActivation(4, groups=2, basis="uneven_bspline", grid_size=1, degree=1)
    activation.set_knots([[-2, -1, 1, 2], [0, 1, 5, 6]])
    convolution = kanzoo.KANConv1d(1, 1, 3, padding=1, grid_range=(1, 4))
    layers = nn.ModuleList([activation, convolution, kanzoo.KANLinear(4, 1, basis="chebyshev")])
    x = torch.tensor([[0.5, 2.0, 3.0, 4.5]])
    with count_out_of_range(layers) as counts:
        for layer in layers:
            layer(x)
    activation(x)
    # 2.0 is outside the activation's first grid, and 0.5 and 4.5 are outside the convolution's grid.
    assert counts.tolist() == [3, 8]


@pytest.mark.parametrize(("ffn", "expected"), [("gated", 1.0), ("gelu", None)])
def test_evaluation_row_reports_out_of_range_fraction(ffn, expected, story_file, tmp_path):
    options = '{"grid_range": [50, 60]}'
    rows = run_training(story_file, tmp_path, train__steps=1, model__ffn=ffn, model__basis_options=options)
    assert rows[-1].get("val_out_of_range") == expected
