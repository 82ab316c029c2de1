import torch
from helpers import compute_relative_error

import kanzoo
from kanzoo import science


def test_scores_match_edge_standard_deviations_in_single_layer():
    model = kanzoo.KAN([3, 2]).double()
    x = torch.randn(1000, 3, dtype=torch.float64)
    edge_values = model.layers[0].edges.evaluate_edges(x)
    output_std = model(x).var(0, correction=0).sum().sqrt()
    expected_edge_scores = edge_values.std(0, correction=0) / output_std
    expected_input_scores = edge_values.std(0).norm(dim=0) / output_std
    assert compute_relative_error(science.edge_scores(model, x)["layers.0"], expected_edge_scores) < 1e-9
    assert compute_relative_error(science.input_scores(model, x), expected_input_scores) < 0.1
