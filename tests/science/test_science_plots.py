import io

import pytest
import torch
from helpers import capture_output, compute_relative_error
from science_helpers import MODEL_FACTORIES, get_sparse_model

from kanzoo import science


def test_plot_network_does_not_parse_names_as_math_text():
    model, x = get_sparse_model()
    figure = science.plot_network(model, x, names=[r"$\bad{$", "=cmd", "E"])
    figure.savefig(io.BytesIO())
    assert r"$\bad{$" in [text.get_text() for text in figure.axes[0].texts]
    assert len(figure.axes[0].child_axes) == 16


def test_plot_edge_matches_edge_function():
    model, x = get_sparse_model()
    plotted_x, plotted_y = science.plot_edge(model, x, (0, 1, 2)).axes[0].lines[0].get_data()
    expected = model.layers[0].evaluate_edges(torch.tensor(plotted_x)[:, None].expand(-1, 3))[:, 2, 1]
    assert compute_relative_error(torch.tensor(plotted_y), expected) < 1e-9


@pytest.mark.parametrize("name", MODEL_FACTORIES)
def test_plot_command_and_plot_strongest_support_each_model(name, tmp_path, capsys):
    model, x = MODEL_FACTORIES[name]()
    model.save_pretrained(tmp_path)
    assert "Drew" in capture_output(capsys, "plot", tmp_path, "--out", tmp_path / "a.png")
    assert "layers" in capture_output(capsys, "plot", tmp_path, "--layer=1", "--out", tmp_path / "b.svg")
    # Each panel has one axes for the function and one for the histogram.
    assert len(science.plot_strongest(model, x, count=2).axes) == 4
