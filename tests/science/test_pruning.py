import copy

import pytest
import sympy
import torch
from helpers import compute_relative_error, perturb_parameters
from science_helpers import MODEL_FACTORIES, compute_target, get_sparse_model, sample_points

import kanzoo
from kanzoo import science
from kanzoo.layers.stack import LayerSpec


@torch.no_grad()
def compute_output_change(original_model, pruned_model, x):
    """Return the RMS change of the output, relative to its standard deviation."""
    original_output = original_model(x)
    return ((pruned_model(x) - original_output).norm() / (original_output - original_output.mean(0)).norm()).item()


def test_prune_then_symbolic_fit_recovers_formula(tmp_path):
    model, x = get_sparse_model()
    y = compute_target(x)
    original_model = copy.deepcopy(model)
    assert science.prune(model, x) < 0.02
    assert compute_output_change(original_model, model, sample_points(500, 3)) < 0.02
    assert [layer.edges.weight.shape for layer in model.layers] == [(1, 2 * 9), (1, 9)]

    science.fit(model, x, y, grids=[10, 20])
    assert science.suggest_functions(model, x, (0, 0, 0))[0].name == "sin"
    with pytest.raises(kanzoo.KanzooError, match=r"Edge \(0, 0, 0\) is still a learn"):
        science.formula(model)
    assert [suggestion.name for suggestion in science.fix_all_edges(model, x).values()] == ["sin", "x^2", "exp"]

    science.fit(model, x, y)
    model.save_pretrained(tmp_path)
    # These names are also a SymPy constant and a SymPy function.
    E, gamma = sympy.symbols("E gamma")
    expression = science.formula(kanzoo.from_pretrained(tmp_path), ["E", "gamma", "unused"])
    assert expression == sympy.exp(sympy.sin(sympy.pi * E) + gamma**2)


def test_prune_adds_mean_of_removed_edge_to_bias():
    model = kanzoo.KAN([2, 1], bias=False)
    x = sample_points(300).float()
    # B-splines sum to one, so this edge function is the constant 5.
    model.layers[0].edges.get_coefficients().detach()[0, :, 0] = torch.tensor([0.0] + [5.0] * 7)
    original_model = copy.deepcopy(model)
    science.prune(model, x)
    assert model.config.kept_inputs == [1]
    assert compute_output_change(original_model, model, sample_points(300).float()) < 1e-4
    with pytest.raises(kanzoo.KanzooError, match="takes 2 features"):
        model(x[:, :1])


@pytest.mark.parametrize(
    "spec_options",
    [{}, {"basis": "wavkan"}, {"basis": "uneven_bspline", "node_affine": True}, {"norm": True, "shortcut": True}],
    ids=str,
)
@pytest.mark.parametrize("tolerance", [0.05, 0.6, 5])
def test_prune_keeps_stack_within_tolerance_after_reload(spec_options, tolerance, tmp_path):
    specs = [LayerSpec(5, 3, [2, 3], symbolic=[[1, 2, "sin"]], **spec_options), LayerSpec(5, 2, **spec_options)]
    model = perturb_parameters(kanzoo.KAN(kanzoo.KANConfig.from_specs(specs)))
    x = torch.randn(300, 5)
    original_model = copy.deepcopy(model)
    reported_change = science.prune(model, x, tolerance)
    model.save_pretrained(tmp_path)
    actual_change = compute_output_change(original_model, kanzoo.from_pretrained(tmp_path), x)
    assert actual_change == pytest.approx(reported_change, abs=1e-5)
    assert reported_change <= tolerance
    if tolerance >= 0.1:
        assert sum(layer.get_active_edges().sum() for layer in model.layers) < 50


def test_pruned_edges_stay_zero_during_training():
    model = kanzoo.KAN([4, 3, 2])
    x = torch.randn(200, 4)
    science.prune(model, x, 0.2)
    is_pruned = ~model.layers[0].get_active_edges()
    science.fit(model, x, torch.randn(200, 2), method="adam", steps=5)
    assert is_pruned.any()
    assert not model.layers[0].evaluate_edges(model.select_kept_inputs(x))[:, is_pruned].any()


@pytest.mark.parametrize("name", ["gpt", "convnet"])
def test_prune_zeroes_coefficients_outside_plain_kan(name):
    model, x = MODEL_FACTORIES[name]()
    original_model = copy.deepcopy(perturb_parameters(model).eval())
    assert 0 < science.prune(model, x, 0.1) <= 0.1
    assert compute_relative_error(model(x).logits, original_model(x).logits) < 0.1
    assert sum((parameter == 0).sum() for parameter in model.parameters()) > 20
