"""`plot_edge`, `plot_strongest` and `suggest_functions` on models other than a plain `KAN`."""

import pytest
import torch
import torch.nn.functional as F
from science_helpers import MODEL_FACTORIES
from torch import nn

import kanzoo
from kanzoo import science


def get_lines(axes):
    return [[torch.tensor(values) for values in line.get_data()] for line in axes.lines]


@pytest.mark.parametrize(("basis", "init"), [("bspline", "mish"), ("rational", "silu")])
def test_plot_strongest_shows_most_changed_function_and_initial_activation(basis, init):
    layer = kanzoo.KANActivation(4, basis=basis, init=init)
    layer.coefficients.detach()[:4, 2] *= 0.3
    model = nn.Sequential(nn.Linear(3, 4), layer)
    axes = science.plot_strongest(model, torch.randn(64, 3), count=1).axes[0]
    (x, learned), (_, initial) = get_lines(axes)
    assert axes.get_title() == "function 2"
    torch.testing.assert_close(learned, layer(x[:, None].expand(-1, 4))[:, 2], atol=1e-5, rtol=0)
    torch.testing.assert_close(initial, getattr(F, init)(x))


@pytest.mark.parametrize("name", ["gpt", "rnn", "convnet"])
def test_plot_edge_selects_layer_by_index_or_name(name):
    model, x = MODEL_FACTORIES[name]()
    layer_name = list(science.edge_scores(model, x))[1]
    by_index, by_name = (science.plot_edge(model, x, (layer, 1, 0)) for layer in (1, layer_name))
    assert by_index.get_suptitle() == layer_name
    torch.testing.assert_close(get_lines(by_index.axes[0]), get_lines(by_name.axes[0]))


@pytest.mark.parametrize("is_stack", [False, True])
def test_suggest_functions_recovers_edge_in_custom_model(is_stack):
    module = kanzoo.KAN([3, 2], basis="fourier") if is_stack else kanzoo.KANLinear(3, 2, basis="fourier")
    edges = module.layers[0].edges if is_stack else module
    # Basis features: the base activation, cos(x), sin(x), cos(2x), sin(2x), ...
    edges.get_coefficients().detach()[1, :, 2] = 3 * torch.eye(7)[4]
    model = nn.Sequential(nn.Tanh(), module)
    best, _ = science.suggest_functions(model, torch.randn(64, 3), (0, 2, 1), ["x^2", "sin"])
    assert best.name == "sin" and best.error < 1e-4
    assert [abs(best.affine[0]), abs(best.affine[2])] == pytest.approx([2, 3], abs=1e-3)


@pytest.mark.parametrize(
    ("edge", "message"),
    [
        ((1, 0, 0), "layer must be a whole number from 0 to 0"),
        (("head", 0, 0), "Unknown KAN layer 'head'"),
        ((0, 4, 0), "input in layer 0 must be a whole number from 0 to 3"),
        ((0, 0, 1), "output in layer 0 must be a whole number from 0 to 0"),
        ((0, 0), r"must be \(layer, input, output\)"),
    ],
)
def test_plot_edge_rejects_invalid_edge(edge, message):
    with pytest.raises(kanzoo.KanzooError, match=message):
        science.plot_edge(nn.Sequential(kanzoo.KANActivation(4)), torch.randn(8, 4), edge)
